//! The Lease: it elects the one controller that writes, and tells commands whether any is at work.

mod election;
mod liveness;
#[cfg(test)]
mod tests;
mod timing;

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
pub use election::Election;
use http::header::DATE;
use k8s_openapi::{
    api::coordination::v1::Lease,
    jiff::{Timestamp, fmt::rfc2822},
};
use kube::{Client, Resource, core::Status};
pub use liveness::{Liveness, declare_unelected, live_leader, liveness};
use ring::digest::{SHA256, digest};
use serde::de::DeserializeOwned;

use crate::api::PROGRAM;

/// An annotation: a controller runs without election, so the Lease says nothing about it.
const UNELECTED: &str = "sdewan.akraino.org/election-off";
/// An annotation: why the holder cannot keep status true.
const BLIND: &str = "sdewan.akraino.org/blind";
/// An annotation that tells our Lease from a tenant's of the same name.
const SEAL: &str = "sdewan.akraino.org/seal";

const SLOWEST_READ: Duration = Duration::from_secs(12);
/// The API server gives a write 34 s, admission webhooks included.
const SLOWEST_WRITE: Duration = Duration::from_secs(35);

/// A tenant may not read the CRD, and a seal that is copied to another namespace does not fit there.
fn seal(crd_uid: &str, namespace: &str) -> String {
    BASE64_STANDARD.encode(digest(&SHA256, format!("{crd_uid}/{namespace}").as_bytes()))
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

fn duration(lease: &Lease) -> Duration {
    let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds).unwrap_or(0);
    Duration::from_secs(seconds.try_into().unwrap_or(0)).clamp(timing::DURATION, timing::LONGEST_DURATION)
}

async fn within<T>(limit: Duration, request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(limit, request).await.map_err(|elapsed| kube::Error::ReadEvents(elapsed.into()))?
}

/// The Lease in one namespace, if there is one.
async fn get(client: &Client, namespace: &str) -> kube::Result<(Option<Lease>, Timestamp)> {
    dated(client, format!("{}/{PROGRAM}", Lease::url_path(&(), Some(namespace)))).await
}

/// What is at `uri`, if anything is, and the reply's `Date`, which kube's own request methods drop.
async fn dated<T: DeserializeOwned>(client: &Client, uri: String) -> kube::Result<(Option<T>, Timestamp)> {
    let request = http::Request::get(uri).body(Vec::new().into()).map_err(kube::Error::HttpError)?;
    let (head, body) = client.send(request).await?.into_parts();
    let body = body.collect_bytes().await?;
    let date = head.headers.get(DATE).and_then(|date| rfc2822::DateTimeParser::new().parse_timestamp(date).ok());
    let date = date.unwrap_or_else(Timestamp::now);
    match head.status.as_u16() {
        200 => Ok((Some(serde_json::from_slice(&body).map_err(kube::Error::SerdeError)?), date)),
        404 => Ok((None, date)),
        code => {
            let status =
                serde_json::from_slice(&body).unwrap_or_else(|_| Status::failure(&head.status.to_string(), ""));
            Err(kube::Error::Api(status.with_code(code).boxed()))
        }
    }
}

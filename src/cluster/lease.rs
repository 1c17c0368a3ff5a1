//! The Lease: it elects the one controller that writes, and tells commands whether any is at work.

mod election;
mod liveness;
mod timing;

use std::time::Duration;

pub use election::Election;
use k8s_openapi::api::coordination::v1::Lease;
pub use liveness::{Liveness, declare_unelected, live_leader, liveness};

/// An annotation: a controller runs without election, so the Lease says nothing about it.
const UNELECTED: &str = "sdewan.akraino.org/election-off";

const SLOWEST_READ: Duration = Duration::from_secs(12);
/// The API server gives a write 34 s, admission webhooks included.
const SLOWEST_WRITE: Duration = Duration::from_secs(35);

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

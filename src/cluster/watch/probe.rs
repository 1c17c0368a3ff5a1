//! Notices for all watches what none of them would: a silent API server, a restored etcd and a frozen process.

use std::time::Duration;

use http::Request;
use kube::{Api, Client, api::ListParams, client::Body};
use tokio::{
    sync::watch::Sender,
    time::{Instant, sleep, timeout},
};
use tracing::warn;

use super::transport::{FIRST_PATIENCE, LONGEST_PATIENCE, more_patience, send_within};
use crate::{cluster::slim, model::Freezes};

/// With `FIRST_PATIENCE`, less than the time for which a standby that was cut off takes no Lease.
const PING_EVERY: Duration = Duration::from_secs(4);
const PING_AGAIN: Duration = Duration::from_secs(1);
const LONGEST_PING: Duration = Duration::from_secs(15);
const READ_VERSION_EVERY: Duration = Duration::from_secs(15);
const LOOK_FOR_FREEZE_EVERY: Duration = Duration::from_millis(250);

/// Never ends. It sends whether the API server answers, and sends `true` whenever every kind must be listed again.
///
/// `pinger` must be used for nothing else. Its one connection then dies when those of the watches do, as when a
/// gateway forgets them, and no other request replaces it unnoticed.
pub async fn run(client: &Client, pinger: &Client, answers: &Sender<bool>) {
    let list_again = || answers.send_modify(|_| {});
    tokio::join!(ping(pinger, answers), notice_restores(client, list_again), notice_freezes(list_again));
}

/// `/livez` is exempt from the API server's queues, so a server that is merely busy is given no lists to serve.
async fn ping(client: &Client, answers: &Sender<bool>) {
    let mut patience = FIRST_PATIENCE;
    loop {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = http::Uri::from_static("/livez/ping");
        let asked = Instant::now();
        let has_answered = match send_within(client, request, patience, || {}).await {
            // A refusal is an answer too, unless it is a load balancer's word that no server is behind it.
            Ok(reply) if !matches!(reply.status().as_u16(), 502..=504) => {
                timeout(patience, reply.into_body().collect_bytes()).await.is_ok()
            }
            _ => false,
        };
        if asked.elapsed() >= patience {
            patience = more_patience(patience).min(LONGEST_PING);
        } else if asked.elapsed() < FIRST_PATIENCE / 2 {
            patience = FIRST_PATIENCE;
        }
        answers.send_if_modified(|answered| std::mem::replace(answered, has_answered) != has_answered);
        sleep(if has_answered { PING_EVERY } else { PING_AGAIN }).await;
    }
}

/// A watch from a version that lies in the future gets no error: it only stays silent.
async fn notice_restores(client: &Client, list_again: impl Fn()) {
    let namespaces = Api::<slim::Namespace>::all(client.clone());
    let mut last_version = 0;
    loop {
        // The watch on namespaces reports whatever makes this fail.
        if let Ok(Ok(page)) = timeout(LONGEST_PATIENCE, namespaces.list(&ListParams::default().limit(1))).await
            && let Some(version) = page.metadata.resource_version.and_then(|it| it.parse::<u64>().ok())
        {
            if version < last_version {
                warn!("the cluster has gone back in time, as after a restore of etcd; listing it again");
                list_again();
            }
            last_version = version;
        }
        sleep(READ_VERSION_EVERY).await;
    }
}

/// The events that piled up during a freeze would replay states that are long gone.
async fn notice_freezes(list_again: impl Fn()) {
    let mut known = Freezes::so_far().count;
    loop {
        sleep(LOOK_FOR_FREEZE_EVERY).await;
        let count = Freezes::so_far().count;
        if count != known {
            list_again();
        }
        known = count;
    }
}

//! Leader election: a compare-and-swap on a Lease, timed on this process's monotonic clock alone.

use std::{
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant},
};

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, ObjectMeta, PostParams},
};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{LeadershipSource, client};
use crate::api::PROGRAM;

/// A standby takes a lease that it has seen unchanged for this long.
const DURATION: Duration = Duration::from_secs(15);
/// The leader stops starting writes this long after its last renewal, which leaves them time to finish.
const WRITE_WINDOW: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(750);
/// By then a watch that died in the same outage has been noticed.
const RECOVERY: Duration = Duration::from_secs(13);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Election {
    api: Api<Lease>,
    identity: String,
    /// The Lease's version, and when it was first seen.
    seen: Option<(Option<String>, Instant)>,
    /// When this process was last cut off or frozen. Its caches may lack pods that another leader has steered since.
    last_absence: Option<Instant>,
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

impl Election {
    pub fn new(client: Client, namespace: &str) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| PROGRAM.into());
        let identity = format!("{host}_{:016x}", RandomState::new().hash_one(std::process::id()));
        Self { api: Api::namespaced(client, namespace), identity, seen: None, last_absence: None }
    }

    /// Never ends. A leader that loses the lease becomes a standby.
    pub async fn campaign(&mut self, source: &LeadershipSource) {
        let leadership = source.subscribe();
        let (mut last_cause, mut start) = (None, Instant::now());
        loop {
            let was_frozen = std::mem::replace(&mut start, Instant::now()).elapsed() > ATTEMPT_TIMEOUT + RENEW_EVERY;
            if was_frozen || last_cause.is_some() {
                self.last_absence = Some(start);
            }
            let outcome = match timeout(ATTEMPT_TIMEOUT, self.acquire()).await {
                Ok(outcome) => outcome.map_err(|error| client::describe(&error)),
                Err(_) => Err("no answer in time".into()),
            };
            if outcome == Ok(true) && source.grant(Some(start + WRITE_WINDOW)) {
                info!(identity = self.identity, "leading");
            }
            let lapsed = leadership.term().is_none() && !leadership.is_stopping();
            if (outcome == Ok(false) || lapsed) && source.revoke() {
                warn!("lost the lease; writing nothing until it is regained");
            }
            let pause = if outcome == Ok(true) { RENEW_EVERY } else { LOOK_EVERY };
            if let Some(cause) = outcome.as_ref().err().filter(|&cause| last_cause.as_ref() != Some(cause)) {
                warn!("cannot take or renew the Lease {PROGRAM}, and will keep trying: {cause}");
            }
            last_cause = outcome.err();
            sleep(pause).await;
        }
    }

    /// Lets a standby take over at once. Call when no write is in flight.
    pub async fn resign(&self) {
        let release = async {
            loop {
                let Some(mut lease) = self.api.get_opt(PROGRAM).await? else { return Ok(()) };
                if holder(&lease) != Some(&self.identity) {
                    return Ok(());
                }
                lease.spec.get_or_insert_default().holder_identity = None;
                // A renewal that was in flight can land in between.
                match self.api.replace(PROGRAM, &PostParams::default(), &lease).await {
                    Err(error) if client::status_code(&error) == Some(409) => {}
                    outcome => return outcome.map(drop),
                }
            }
        };
        if !matches!(timeout(ATTEMPT_TIMEOUT, release).await, Ok(kube::Result::<()>::Ok(()))) {
            warn!("could not give up the lease; a standby takes over when it expires");
        }
    }

    async fn acquire(&mut self) -> kube::Result<bool> {
        let found = self.api.get_opt(PROGRAM).await?;
        let exists = found.is_some();
        let metadata = ObjectMeta { name: Some(PROGRAM.into()), ..ObjectMeta::default() };
        let mut lease = found.unwrap_or(Lease { metadata, spec: None });
        let is_ours = holder(&lease) == Some(&self.identity);
        if holder(&lease).is_some() && !is_ours {
            self.seen.take_if(|(version, _)| *version != lease.resource_version());
            self.seen.get_or_insert((lease.resource_version(), Instant::now()));
        } else if exists {
            self.seen = None;
        }
        // If the Lease was deleted, its last holder may be writing yet.
        if self.seen.as_ref().is_some_and(|(_, since)| since.elapsed() < DURATION) {
            return Ok(false);
        }
        if !is_ours && self.last_absence.is_some_and(|absence| absence.elapsed() < RECOVERY) {
            return Ok(false);
        }
        let (spec, now) = (lease.spec.get_or_insert_default(), Some(MicroTime(Timestamp::now())));
        if !is_ours {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.lease_duration_seconds = Some(DURATION.as_secs() as i32);
        spec.renew_time = now;
        let written = match exists {
            true => self.api.replace(PROGRAM, &PostParams::default(), &lease).await,
            false => self.api.create(&PostParams::default(), &lease).await,
        };
        match written {
            Err(error) if client::status_code(&error) == Some(409) => Ok(false),
            written => written.map(|_| true),
        }
    }
}

/// The namespace of a Lease of ours that is still being renewed, if there is one.
pub async fn live_leader(client: &Client) -> kube::Result<Option<String>> {
    let list = async || {
        let ours = ListParams::default().fields(&format!("metadata.name={PROGRAM}"));
        let mut leases = Api::<Lease>::all(client.clone()).list(&ours).await?.items;
        leases.retain(|lease| holder(lease).is_some());
        kube::Result::<_>::Ok(leases)
    };
    let before = list().await?;
    if before.is_empty() {
        return Ok(None);
    }
    sleep(RENEW_EVERY * 2).await;
    Ok(list().await?.into_iter().find(|lease| !before.contains(lease)).and_then(|lease| lease.namespace()))
}

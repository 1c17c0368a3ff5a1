//! Takes, renews and gives up the Lease, at the times that `timing` sets.

use std::{
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use kube::{
    Api, Client, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use tracing::{info, warn};

use super::{
    BLIND, SEAL, SLOWEST_READ, SLOWEST_WRITE, UNELECTED, duration, get, holder, seal,
    timing::{Holder, Timing},
    within,
};
use crate::{
    api::PROGRAM,
    cluster::{Sight, client},
    model::{Freezes, LeadershipSource},
};

const LOOK_EVERY: Duration = Duration::from_millis(750);
const SET_CLOCK_EVERY: Duration = Duration::from_secs(60);
/// A read that takes longer has probably met a dead connection, so it is tried again, with more patience.
const QUICK_READ: Duration = Duration::from_secs(4);
/// With the 30 s that a write to a CNF may take, this fits the chart's grace period of 45 s.
const RESIGN_TIMEOUT: Duration = Duration::from_secs(12);
/// A leader that a rollout is replacing with an unelected controller must leave that one's mark alone.
const MARK_KEPT_FOR: Duration = Duration::from_secs(60);

pub struct Election {
    api: Api<Lease>,
    namespace: String,
    identity: String,
    sight: watch::Receiver<Sight>,
    timing: Timing,
    suspensions: u64,
    /// The API server's time, and when it was read. Commands hold `renewTime` against that clock, and ours may be wrong.
    server_time: (Timestamp, Instant),
    read_timeout: Duration,
    marked_since: Option<Instant>,
    logged_cause: Option<String>,
}

impl Election {
    pub fn new(client: Client, namespace: &str, sight: watch::Receiver<Sight>) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| PROGRAM.into());
        Self {
            api: Api::namespaced(client, namespace),
            identity: format!("{host}_{:016x}", RandomState::new().hash_one(std::process::id())),
            timing: Timing::default(),
            namespace: namespace.into(),
            sight,
            suspensions: Freezes::so_far().suspensions,
            server_time: (Timestamp::now(), Instant::now()),
            read_timeout: QUICK_READ,
            marked_since: None,
            logged_cause: None,
        }
    }

    /// Never ends. A leader that loses the lease becomes a standby.
    pub async fn campaign(&mut self, source: &LeadershipSource) {
        let leadership = source.subscribe();
        loop {
            let mut lease = self.read(source).await;
            while let Some(known) = lease
                && (self.timing.is_holder() || self.timing.may_take(Instant::now()) && !leadership.is_stopping())
            {
                let asked = Instant::now();
                lease = self.write(known, source).await;
                if lease.is_some() {
                    sleep_until(self.timing.next_renewal(asked)).await;
                }
                // The next read sets our stamps by the API server's clock again.
                lease.take_if(|_| self.server_time.1.elapsed() > SET_CLOCK_EVERY);
            }
            sleep(LOOK_EVERY).await;
        }
    }

    /// Lets a standby take over at once. Call when no write is in flight.
    pub async fn resign(&self) {
        if !self.timing.may_give_up(Instant::now()) {
            return;
        }
        let release = async {
            loop {
                let Some(mut lease) = within(QUICK_READ, self.api.get_opt(PROGRAM)).await? else { return Ok(()) };
                if holder(&lease) != Some(&self.identity) {
                    return Ok(());
                }
                let spec = lease.spec.get_or_insert_default();
                spec.holder_identity = None;
                spec.renew_time = Some(self.server_now());
                // A renewal that was in flight can land in between.
                match self.api.replace(PROGRAM, &PostParams::default(), &lease).await {
                    Err(error) if client::status_code(&error) == Some(409) => {}
                    outcome => return outcome.map(drop),
                }
            }
        };
        if let Err(error) = within(RESIGN_TIMEOUT, release).await {
            warn!("could not give up the lease ({}); a standby takes over when it expires", client::describe(&error));
        }
    }

    /// A Lease that does not exist comes back with no version. None if there was no answer.
    async fn read(&mut self, source: &LeadershipSource) -> Option<Lease> {
        let asked = Instant::now();
        let found = within(self.read_timeout, get(&self.api.clone().into_client(), &self.namespace)).await;
        if let Ok((_, date)) = found {
            self.server_time = (date, Instant::now());
        }
        let found = found.map(|(lease, _)| lease);
        self.read_timeout = if asked.elapsed() < QUICK_READ / 2 { QUICK_READ } else { SLOWEST_READ };
        match &found {
            Ok(lease) => self.timing.read(self.holder_of(lease.as_ref()), asked, Instant::now()),
            Err(error) => {
                self.timing.read_failed(Instant::now());
                self.log_once(error);
            }
        }
        self.publish(source);
        let metadata = ObjectMeta { name: Some(PROGRAM.into()), ..ObjectMeta::default() };
        Some(found.ok()?.unwrap_or(Lease { metadata, spec: None }))
    }

    fn holder_of(&self, lease: Option<&Lease>) -> Holder {
        let Some(lease) = lease else { return Holder::NoLease };
        match holder(lease) {
            None => Holder::Nobody,
            Some(holder) if holder == self.identity => Holder::Us,
            Some(_) => {
                Holder::Other { version: lease.resource_version().unwrap_or_default(), duration: duration(lease) }
            }
        }
    }

    /// A compare-and-swap. While it is slow to answer, reads keep the leader at work.
    async fn write(&mut self, lease: Lease, source: &LeadershipSource) -> Option<Lease> {
        self.publish(source);
        let (api, lease, asked) = (self.api.clone(), self.renewed(lease), Instant::now());
        let request = async {
            match lease.resource_version() {
                Some(_) => api.replace(PROGRAM, &PostParams::default(), &lease).await,
                None => api.create(&PostParams::default(), &lease).await,
            }
        };
        let written = tokio::select! {
            written = within(SLOWEST_WRITE, request) => written,
            never = self.keep_reading(source) => match never {},
        };
        match &written {
            Ok(_) => {
                self.timing.wrote(asked, Instant::now());
                self.logged_cause = None;
            }
            Err(error) if matches!(client::status_code(error), Some(409)) => {}
            Err(error) => self.log_once(error),
        }
        self.publish(source);
        written.ok()
    }

    async fn keep_reading(&mut self, source: &LeadershipSource) -> Infallible {
        loop {
            sleep(LOOK_EVERY).await;
            self.read(source).await;
        }
    }

    fn renewed(&mut self, mut lease: Lease) -> Lease {
        let is_ours = holder(&lease) == Some(&self.identity);
        let annotations = lease.annotations_mut();
        let Sight { crd_uid, blindness } = self.sight.borrow().clone();
        annotations.remove(BLIND);
        annotations.extend(blindness.map(|cause| (BLIND.into(), cause)));
        annotations.extend(crd_uid.map(|uid| (SEAL.into(), seal(&uid, &self.namespace))));
        self.marked_since = annotations.contains_key(UNELECTED).then(|| self.marked_since.unwrap_or(Instant::now()));
        if !is_ours || self.marked_since.is_some_and(|since| since.elapsed() > MARK_KEPT_FOR) {
            annotations.remove(UNELECTED);
        }
        let (spec, now) = (lease.spec.get_or_insert_default(), Some(self.server_now()));
        if !is_ours {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.lease_duration_seconds = Some(self.timing.duration().as_secs() as i32);
        spec.renew_time = now;
        lease
    }

    fn server_now(&self) -> MicroTime {
        let (date, read_at) = self.server_time;
        MicroTime(date.saturating_add(read_at.elapsed()).unwrap_or(date))
    }

    fn publish(&mut self, source: &LeadershipSource) {
        let suspensions = Freezes::so_far().suspensions;
        if std::mem::replace(&mut self.suspensions, suspensions) != suspensions {
            self.timing.was_suspended(Instant::now());
        }
        match self.timing.deadline(Instant::now()) {
            Some(deadline) if source.grant(Some(deadline.into_std())) => info!(identity = self.identity, "leading"),
            None if source.revoke() => warn!("lost the lease; writing nothing until it is regained"),
            _ => {}
        }
    }

    fn log_once(&mut self, error: &kube::Error) {
        let cause = client::describe(error);
        if self.logged_cause.replace(cause.clone()).as_ref() != Some(&cause) {
            warn!("cannot take or renew the Lease {}/{PROGRAM}, and will keep trying: {cause}", self.namespace);
        }
    }
}

//! The task that keeps one pod's namespace as its role asks, and probes its links. Each pod has its own, so that none
//! waits for another.

use std::{
    future::pending,
    hash::{BuildHasher, RandomState},
    net::{Ipv4Addr, SocketAddrV4},
    sync::{Arc, LazyLock},
    time::Duration,
};

use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::{Instant, sleep_until},
};
use tracing::{Span, info, warn};

use super::{
    kernel::Kernel,
    plan::{ECHO_PORT, REPLICA_SIDE},
    probes::{Health, Probes},
    reconcile::{Outcome, Role, reconcile},
};
use crate::api::node::{AttachedPod, Link, LinkFault, LinkFaultReason, LinkResult, PodResult, ReplicaResult};

/// The kernel tells of what is taken away. This finds the rest, such as a route's new MTU.
const RESYNC: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// After a pass, the kernel's notices wait this many times as long as it took. A pod that changes its namespace
/// without end thus gets a bounded share of the agent.
const REST_FACTOR: u32 = 4;
const LONGEST_REST: Duration = Duration::from_millis(500);
/// How long a pod still takes packets from a replica that is no longer listed.
const DRAIN: Duration = Duration::from_secs(2);
const IP_AND_UDP_HEADERS: usize = 28;
/// A probe starts with the worker's token and the replica's address.
const PROBE_HEAD: usize = 12;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
/// Each pass takes a thread, and the kernel makes most changes under one lock anyway.
static PASSES: Semaphore = Semaphore::const_new(4);

/// What a worker says of the role that it was given.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Pod(PodResult),
    Replica(ReplicaResult),
    /// It has carried out this very `Role::Released`, and not an earlier one.
    Released(Arc<Role>),
}

pub struct Worker {
    uid: String,
    role: Arc<Role>,
    kernel: Option<Arc<Kernel>>,
    outcome: Outcome,
    probes: Probes,
    /// Tells this worker's probes from anything else that is sent to their port.
    token: [u8; 8],
    next_pass: Instant,
    rests_until: Instant,
    drains_until: Instant,
    retry: Duration,
}

impl Worker {
    /// Ends when `roles` is closed.
    pub async fn run(
        uid: String,
        mut roles: watch::Receiver<Arc<Role>>,
        reports: mpsc::UnboundedSender<(String, Report)>,
    ) {
        let mut worker = Self {
            token: RandomState::new().hash_one(&uid).to_ne_bytes(),
            uid,
            role: roles.borrow_and_update().clone(),
            kernel: None,
            outcome: Outcome::default(),
            probes: Probes::new(*EPOCH),
            next_pass: Instant::now(),
            rests_until: Instant::now(),
            drains_until: Instant::now(),
            retry: FIRST_RETRY,
        };
        let mut reported = None;
        loop {
            // A socket that is always readable would otherwise never let the other workers run.
            tokio::task::coop::consume_budget().await;
            worker.receive_probes();
            if worker.next_pass <= Instant::now() || worker.should_move() {
                worker.pass().await;
            }
            worker.send_probes();
            if let Some(report) = worker.report().filter(|it| reported.as_ref() != Some(it)) {
                reported = Some(report.clone());
                let _ = reports.send((worker.uid.clone(), report));
            }
            tokio::select! {
                changed = roles.changed() => {
                    if changed.is_err() {
                        return;
                    }
                    worker.role = roles.borrow_and_update().clone();
                    worker.next_pass = Instant::now();
                    worker.drains_until = Instant::now() + DRAIN;
                    worker.retry = FIRST_RETRY;
                    reported = None;
                }
                () = worker.wait() => {}
            }
        }
    }

    /// Until a pass or a probe is due, or a probe has come back.
    async fn wait(&mut self) {
        let move_now = self.should_move().then(Instant::now);
        let due = self.probes.next_due().into_iter().chain(move_now).fold(self.next_pass, Instant::min);
        let Some(kernel) = &self.kernel else { return sleep_until(due).await };
        let answer = async {
            match &kernel.probes {
                Some(socket) => socket.readable().await,
                None => pending().await,
            }
        };
        tokio::select! {
            () = sleep_until(due) => {}
            _ = answer => {}
            () = kernel.notices.changed(), if self.next_pass > self.rests_until => self.next_pass = self.rests_until,
        }
    }

    async fn pass(&mut self) {
        let _permit = PASSES.acquire().await;
        let started = Instant::now();
        let (uid, role, probes, span) = (self.uid.clone(), self.role.clone(), self.probes.clone(), Span::current());
        let may_drain = started < self.drains_until;
        let mut kernel = self.kernel.take();
        let pass = move || (span.in_scope(|| reconcile(&uid, &role, &probes, may_drain, &mut kernel)), kernel);
        // This fails only while the runtime shuts down.
        let Ok((outcome, kernel)) = tokio::task::spawn_blocking(pass).await else { return pending().await };
        self.log(&outcome);
        self.kernel = kernel;
        self.outcome = outcome;

        let now = Instant::now();
        self.rests_until = now + LONGEST_REST.min((now - started) * REST_FACTOR);
        if self.outcome.fault.is_some() {
            self.next_pass = now + self.retry;
            // A change that fails can itself raise a notice.
            self.rests_until = self.rests_until.max(now + self.retry.min(LONGEST_REST));
            self.retry = LONGEST_RETRY.min(self.retry * 3 / 2);
        } else {
            self.next_pass = if self.outcome.is_draining { self.drains_until } else { now + RESYNC };
            self.retry = FIRST_RETRY;
        }
        let replicas = self.working_links().flat_map(|(link, _)| &link.replicas).copied().collect();
        self.probes.aim_at(&replicas, &self.outcome.in_use, now);
    }

    fn log(&self, outcome: &Outcome) {
        match (&outcome.fault, &*self.role) {
            (Some(fault), _) if outcome.fault != self.outcome.fault => warn!("{}; will keep trying", fault.detail),
            (Some(_), _) => {}
            (None, Role::Attached { pod, .. })
                if outcome.in_use != self.outcome.in_use || self.outcome.fault.is_some() =>
            {
                for (link, replica) in pod.links.iter().zip(&outcome.in_use) {
                    match replica {
                        Some(replica) => info!(cnf = link.cnf, %replica, "linked"),
                        None => info!(cnf = link.cnf, "refusing the link's traffic, since it has no replica"),
                    }
                }
            }
            (None, Role::Replica { .. }) if outcome.mtu != self.outcome.mtu || self.outcome.fault.is_some() => {
                info!(mtu = outcome.mtu, "the replica takes links");
            }
            (None, Role::Released) => info!("let go"),
            (None, _) => {}
        }
    }

    /// Each link with the replica that it uses, unless the last pass failed.
    fn working_links(&self) -> impl Iterator<Item = (&Link, Option<Ipv4Addr>)> {
        let links = match &*self.role {
            Role::Attached { pod, .. } if self.outcome.fault.is_none() => &pod.links[..],
            _ => &[],
        };
        links.iter().zip(self.outcome.in_use.iter().copied())
    }

    fn should_move(&self) -> bool {
        self.working_links().any(|(link, in_use)| self.probes.choose(&link.replicas, in_use) != in_use)
    }

    fn send_probes(&mut self) {
        let due = self.probes.take_due(Instant::now());
        let Some(socket) = self.kernel.as_ref().and_then(|kernel| kernel.probes.as_ref()) else { return };
        for replica in due {
            let mut probe = [&self.token[..], &replica.octets()].concat();
            probe.resize((self.outcome.mtu as usize).saturating_sub(IP_AND_UDP_HEADERS), 0x55);
            // A probe that cannot be sent is lost like any other. tokio's own send would wait to be told that a new
            // socket is writable.
            let to = SocketAddrV4::new(replica, ECHO_PORT);
            let _ = rustix::net::sendto(socket, &probe, rustix::net::SendFlags::empty(), &to);
        }
    }

    fn receive_probes(&mut self) {
        let Some(socket) = self.kernel.as_ref().and_then(|kernel| kernel.probes.as_ref()) else { return };
        let mut head = [0; PROBE_HEAD];
        // Bounded, since anyone may send to the port.
        for _ in 0..64 {
            let Ok((length, from)) = socket.try_recv_from(&mut head) else { return };
            let [token @ .., a, b, c, d] = head;
            if length == PROBE_HEAD && token == self.token && from.ip() == REPLICA_SIDE {
                self.probes.answered(Ipv4Addr::new(a, b, c, d), Instant::now());
            }
        }
    }

    fn report(&self) -> Option<Report> {
        let fault = self.outcome.fault.clone();
        match &*self.role {
            Role::Attached { pod, .. } => Some(Report::Pod(self.pod_result(pod))),
            Role::Replica { .. } => Some(Report::Replica(ReplicaResult { uid: self.uid.clone(), fault })),
            Role::Released => fault.is_none().then(|| Report::Released(self.role.clone())),
        }
    }

    fn pod_result(&self, pod: &AttachedPod) -> PodResult {
        let result = |(index, link): (usize, &Link)| {
            let replica = self.outcome.in_use.get(index).copied().flatten().filter(|_| self.outcome.fault.is_none());
            let health = replica.map(|replica| self.probes.health(replica));
            let fault = self.outcome.fault.clone().or_else(|| match health {
                None => Some(LinkFault { reason: LinkFaultReason::NoReplica, detail: "no replica is listed".into() }),
                Some(Health::Silent) => Some(LinkFault {
                    reason: LinkFaultReason::ProbesLost,
                    detail: format!("probes of {} bytes do not come back", self.outcome.mtu),
                }),
                Some(Health::Answers | Health::Unknown) => None,
            });
            let answers = health == Some(Health::Answers);
            LinkResult { cnf: link.cnf.clone(), guarded: self.outcome.is_guarded, replica, answers, fault }
        };
        let links = pod.links.iter().enumerate().map(result).collect();
        PodResult { uid: self.uid.clone(), revision: pod.revision.clone(), links }
    }
}

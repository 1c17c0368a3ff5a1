//! One pass over one pod's namespace: find it, read it, plan, and make the changes. It blocks.

use std::{net::Ipv4Addr, sync::Arc};

use ipnet::Ipv4Net;
use tracing::{debug, warn};

use super::{
    kernel::Kernel,
    plan::{
        self, Change,
        pod::{MOST_RULES, PodEnd},
        state::{Observed, Wanted},
    },
    probes::Probes,
};
use crate::api::node::{AttachedPod, Link, LinkFault, LinkFaultReason, ServingReplica};

/// What a pod's namespace should hold.
#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    Attached {
        pod: AttachedPod,
        port: u16,
        excluded: Vec<Ipv4Net>,
    },
    Replica {
        replica: ServingReplica,
        port: u16,
    },
    /// Nothing of the agent's.
    Released,
}

/// How a pass left the namespace.
#[derive(Debug, Default)]
pub struct Outcome {
    pub fault: Option<LinkFault>,
    pub is_guarded: bool,
    /// The replica in use, for each of an attached pod's links.
    pub in_use: Vec<Option<Ipv4Addr>>,
    pub mtu: u32,
    /// Whether the pod still takes packets from a replica that is no longer listed.
    pub is_draining: bool,
}

/// `kernel` is the namespace that the last pass found, and is replaced if it is no longer the pod's. With
/// `may_drain` a pod goes on taking packets from the replicas that it has left, so that replies under way arrive.
pub fn reconcile(
    uid: &str,
    role: &Role,
    probes: &Probes,
    may_drain: bool,
    kernel: &mut Option<Arc<Kernel>>,
) -> Outcome {
    let outcome = match role {
        Role::Attached { pod, port, excluded } => attach(pod, *port, excluded, probes, may_drain, kernel),
        Role::Replica { replica, port } => serve(replica, *port, kernel),
        Role::Released => release(uid, kernel),
    };
    outcome.unwrap_or_else(|fault| Outcome { fault: Some(fault), ..Outcome::default() })
}

fn attach(
    pod: &AttachedPod,
    port: u16,
    excluded: &[Ipv4Net],
    probes: &Probes,
    may_drain: bool,
    known: &mut Option<Arc<Kernel>>,
) -> Result<Outcome, LinkFault> {
    let rules = plan::pod::count_rules(pod);
    if rules > MOST_RULES {
        let detail = format!("its ranges and ports need {rules} routing rules, and a pod may have {MOST_RULES}");
        return Err(LinkFault { reason: LinkFaultReason::Failed, detail });
    }
    let (kernel, observed) = find(&pod.uid, pod.address, true, known)?;
    let own = observed.device_with(pod.address).ok_or_else(no_namespace)?;
    let choose = |link: &Link| probes.choose(&link.replicas, plan::pod::replica_in_use(link, &observed));
    let chosen: Vec<_> = pod.links.iter().map(choose).collect();
    let mut wanted = PodEnd { pod, port, excluded, chosen: &chosen }.wanted(own, &observed);
    let is_draining = may_drain && !observed.peers.is_subset(&wanted.peers);
    if is_draining {
        wanted.peers.extend(&observed.peers);
    }
    Ok(Outcome { in_use: chosen, is_draining, ..converge(&kernel, &wanted, &observed) })
}

fn serve(replica: &ServingReplica, port: u16, known: &mut Option<Arc<Kernel>>) -> Result<Outcome, LinkFault> {
    let (kernel, observed) = find(&replica.uid, replica.address, false, known)?;
    let own = observed.device_with(replica.address).ok_or_else(no_namespace)?;
    Ok(converge(&kernel, &plan::replica::wanted(replica, port, own, &observed), &observed))
}

fn release(uid: &str, known: &mut Option<Arc<Kernel>>) -> Result<Outcome, LinkFault> {
    let open = || {
        // An agent that cannot enter a pod has put nothing there, and must not hold up a deletion for ever.
        let opened = Kernel::open(uid, false, Observed::has_link);
        opened.inspect_err(|fault| warn!(uid, "cannot look for a link to remove: {}", fault.detail)).ok()?.map(Arc::new)
    };
    if let Some(kernel) = known.take().or_else(open) {
        make_all(&kernel, &plan::release(&kernel.observe()?))?;
    }
    Ok(Outcome::default())
}

/// A sandbox that is made again has a new namespace, and the old one, which our sockets keep alive, loses its address.
fn find(
    uid: &str,
    address: Ipv4Addr,
    sends_probes: bool,
    known: &mut Option<Arc<Kernel>>,
) -> Result<(Arc<Kernel>, Observed), LinkFault> {
    let holds_address = |observed: &Observed| observed.device_with(address).is_some();
    if let Some(kernel) = known.take().filter(|kernel| kernel.probes.is_some() == sends_probes)
        && let Some(observed) = kernel.observe().ok().filter(holds_address)
    {
        return Ok((known.insert(kernel).clone(), observed));
    }
    let kernel = Kernel::open(uid, sends_probes, holds_address)?.ok_or_else(no_namespace)?;
    let observed = kernel.observe()?;
    Ok((known.insert(Arc::new(kernel)).clone(), observed))
}

fn no_namespace() -> LinkFault {
    let detail = "no process of the pod is in a network namespace of its own that holds its address";
    LinkFault { reason: LinkFaultReason::NoNamespace, detail: detail.into() }
}

fn converge(kernel: &Kernel, wanted: &Wanted, observed: &Observed) -> Outcome {
    let fault = make_all(kernel, &plan::changes(wanted, observed)).err();
    let is_guarded = fault.is_none() || kernel.observe().is_ok_and(|now| plan::is_guarded(wanted, &now));
    Outcome { fault, is_guarded, mtu: wanted.mtu, ..Outcome::default() }
}

/// Returns the first failure. After one, it makes only the changes that keep traffic from leaking.
fn make_all(kernel: &Kernel, changes: &[Change]) -> Result<(), LinkFault> {
    let mut outcome = Ok(());
    for change in changes {
        if outcome.is_ok() || change.prevents_leaks() {
            debug!(?change, "changing the namespace");
            outcome = outcome.and(kernel.make(change));
        }
    }
    outcome
}

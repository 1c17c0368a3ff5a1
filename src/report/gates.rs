//! The readiness gate and the annotation of pods that wait for their rules.

use std::{collections::BTreeSet, net::IpAddr};

use super::{
    facts::{Facts, ReplicaView},
    links::Verdict,
    routed, status,
};
use crate::{
    api,
    model::{
        DesiredState, Exclusion, Gate, GateCondition, Key, Labels, Lack, Membership, Placement, Pod, Problem, Reason,
        Surroundings, Tracked,
    },
    text::{excerpt, joined},
};

const LONGEST_MESSAGE: usize = 1000;
const NOT_SELECTED: &str = "No SdewanApplication selects this pod, so it waits. Run `sdewan-sync explain` on it. To \
                            start it unsteered, create it with the label sdewan.akraino.org/wait=false.";

/// What a pod should be told, and has not been.
#[derive(Debug, PartialEq)]
pub struct GatePatch {
    pub uid: String,
    pub gate: &'static str,
    pub condition: GateCondition,
    /// Whether the gate opens, shuts, or gets its first condition.
    pub is_transition: bool,
    /// For the gate `steered`.
    pub annotation: Option<String>,
}

impl GatePatch {
    pub(super) fn new(uid: &str, gate: &'static str, before: Option<&GateCondition>, condition: GateCondition) -> Self {
        let is_transition = before.is_none_or(|before| before.open != condition.open);
        Self { uid: uid.into(), gate, condition, is_transition, annotation: None }
    }

    pub fn is_release(&self) -> bool {
        Reason::Released.is(&self.condition.reason)
    }
}

pub(super) fn condition(open: bool, reason: Reason, message: &str) -> GateCondition {
    GateCondition { open, reason: reason.to_string(), message: excerpt(message, LONGEST_MESSAGE) }
}

pub(super) fn patch(gate: &Gate, condition: GateCondition, annotation: Option<String>) -> Option<GatePatch> {
    let is_told = gate.condition.as_ref() == Some(&condition) && gate.annotation == annotation;
    (!is_told).then(|| GatePatch {
        annotation,
        ..GatePatch::new(&gate.uid, api::STEERED, gate.condition.as_ref(), condition)
    })
}

/// Why a pod lists the gate, which decides what becomes of it if it is no member.
#[derive(Clone, Copy, PartialEq)]
enum Hold {
    /// By the label `true` or by hand. Its application may be yet to come, so it waits.
    Asked,
    /// Only because a selector matched it when it was created.
    BySelector,
    /// It has the init container and the label `false`, as the copy of an injected pod may.
    OptedOut,
}

impl Hold {
    fn of(gate: &Gate, pod: &Labels, namespace: Option<&Labels>) -> Self {
        let says = |labels: &Labels| labels.get(api::WAIT_LABEL)?.parse::<bool>().ok();
        match says(pod).or_else(|| says(namespace?)) {
            _ if gate.injected.is_none() => Self::Asked,
            Some(true) => Self::Asked,
            Some(false) => Self::OptedOut,
            None => Self::BySelector,
        }
    }

    fn release(self, gate: &Gate) -> Option<GatePatch> {
        let message = match self {
            Self::Asked => "The pod's last application was deleted, so it is released with no rule.",
            Self::BySelector => "The pod is a member of no application, so it is released with no rule.",
            Self::OptedOut => "The label sdewan.akraino.org/wait=false opts the pod out, so it waits for no rule.",
        };
        let annotation = joined(gate.primary.iter().map(IpAddr::to_string).chain([api::RELEASED.into()]), ",");
        patch(gate, condition(true, Reason::Released, message), Some(annotation))
    }
}

/// Whether it is known which applications select the pod. Its node and its networks are known once it has an address.
fn is_membership_known(state: &DesiredState, pod: &Pod, gate: &Gate, surroundings: Surroundings) -> bool {
    let is_node_unseen = pod.node.is_some() && surroundings.node.is_none() && !state.nodes.is_empty();
    gate.primary.is_some() && state.pauses.is_empty() && surroundings.namespace.is_some() && !is_node_unseen
}

/// Nothing, for a pod that does not list the gate or that has been told.
pub fn decide(facts: &Facts, key: &Key) -> Option<GatePatch> {
    let pod = facts.state.pods.get(key)?;
    let (gate, surroundings) = (&pod.gate()?, facts.state.surroundings(key, pod));
    let hold = Hold::of(gate, &pod.labels, surroundings.namespace);
    let open = gate.condition.clone().filter(|condition| condition.open);
    // An open gate stays open, so that a CNF's outage does not turn running pods unready.
    let shut = |reason, message: &str| open.clone().unwrap_or_else(|| condition(false, reason, message));

    let (leaving, mut staying): (Vec<_>, Vec<_>) =
        facts.state.selecting(key).into_iter().partition(|(_, tracked, _)| tracked.placement.is_leaving());
    let is_member = |(.., membership): &(&Key, &Tracked, &Membership)| match membership {
        // Whether the pod is on the network cannot be told, so it waits until the application is mended.
        Ok(_) | Err(Exclusion::SecondaryNetworksOff) => true,
        Err(Exclusion::NotOnNetwork) => false,
        // A pod that asked to wait is better served by hearing why it cannot be steered.
        Err(_) => hold == Hold::Asked,
    };
    if gate.primary.is_some() && (hold != Hold::Asked || staying.iter().any(is_member)) {
        staying.retain(is_member);
    }
    if staying.is_empty() {
        if facts.state.crd.pause_reason().is_some() {
            let message = "The applications' CRD is missing or not ours. The controller's log says what to do.";
            return open.is_none().then(|| patch(gate, shut(Reason::Waiting, message), None))?;
        }
        let was_released = open.as_ref().is_some_and(|open| Reason::Released.is(&open.reason));
        return match hold {
            _ if was_released => hold.release(gate),
            Hold::Asked if facts.state.abandoned.contains(key) || !leaving.is_empty() => hold.release(gate),
            Hold::Asked => patch(gate, shut(Reason::NotSelected, NOT_SELECTED), None),
            Hold::BySelector if !is_membership_known(facts.state, pod, gate, surroundings) => {
                let message = "It is not known yet whether an application selects the pod.";
                patch(gate, shut(Reason::Waiting, message), None)
            }
            Hold::BySelector | Hold::OptedOut => hold.release(gate),
        };
    }

    let Some(primary) = gate.primary else {
        return patch(gate, shut(Reason::NoAddress, "The pod has no address yet."), None);
    };
    let steered: BTreeSet<_> =
        staying.iter().flat_map(|(.., membership)| membership.as_deref().unwrap_or_default()).collect();
    let addresses = [primary].into_iter().chain(steered.into_iter().map(|&it| it.into()).filter(|&it| it != primary));
    let linked = staying.iter().any(|(_, tracked, _)| tracked.is_attached()).then(|| api::LINKED.into());
    let annotation = joined(addresses.map(|address| address.to_string()).chain(linked), ",");
    // A pod may be in hundreds of applications, and those that ask the same of the same replicas get the same answer.
    if staying.len() > 1 && facts.reports.values().all(|report| report.refused.is_empty()) {
        staying.dedup_by(|one, other| one.2 == other.2 && asks_the_same(&one.1.placement, &other.1.placement));
    }
    let link = |&(application, tracked, membership): &(&Key, &Tracked, &Membership)| {
        let addresses = membership.as_ref().ok().filter(|_| tracked.is_attached())?;
        Some(facts.links.verdict(application, tracked, key, addresses))
    };
    let holdup = |selecting @ &(application, tracked, membership)| {
        let problem = holdup(facts, application, tracked, membership).or_else(|| link(selecting)?.problem());
        Some((application, problem?))
    };
    let Some((application, problem)) = staying.iter().find_map(holdup) else {
        let message = "Every ready replica holds the pod's rule.";
        return patch(gate, condition(true, Reason::Steered, message), Some(annotation));
    };
    if hold == Hold::OptedOut {
        return hold.release(gate);
    }
    // Init containers run again after a node restarts, so the annotation goes when the last replica loses the rule,
    // or when the pod's link may be gone.
    let still_stands = open.is_some()
        && gate.annotation.as_ref() == Some(&annotation)
        && staying.iter().all(|(_, tracked, membership)| may_be_held(facts, tracked, membership))
        && !staying.iter().any(|selecting| matches!(link(selecting), Some(Verdict::Unguarded(_))));
    let message = format!("Application {application}: {}", problem.message);
    patch(gate, shut(problem.reason, &message), still_stands.then_some(annotation))
}

fn asks_the_same(one: &Placement, other: &Placement) -> bool {
    one.problem == other.problem && one.cnfs == other.cnfs && one.traffic() == other.traffic()
}

fn ready_replicas<'a>(facts: &Facts<'a>, tracked: &Tracked) -> Vec<ReplicaView<'a>> {
    tracked.placement.cnfs.iter().flat_map(|cnf| facts.replicas(cnf)).filter(|replica| replica.is_ready()).collect()
}

/// Why not every ready replica would send the pod's packets their way, for one of its applications.
fn holdup(facts: &Facts, application: &Key, tracked: &Tracked, membership: &Membership) -> Option<Problem> {
    let addresses = match membership {
        Ok(addresses) => addresses,
        Err(why) => return Some(Problem::new(why.reason(), why.to_string())),
    };
    let ready = ready_replicas(facts, tracked);
    let no_replica = || ready.is_empty().then(|| Problem::new(Reason::NoReadyReplica, "Its CNF has no ready replica."));
    let without_rules = |&replica: &ReplicaView| {
        let unsupported = status::unsupported(tracked, replica);
        let fault = unsupported.as_ref().or(replica.fault_for(application));
        let is_behind = unsupported.is_some() || !replica.steers(addresses);
        is_behind.then(|| Problem::new(fault.map_or(Reason::Waiting, |fault| fault.reason), replica.why_behind(fault)))
    };
    let without_route = |&replica: &ReplicaView| routed::holdup(replica, tracked.placement.traffic()?, addresses);
    let of_replicas = || ready.iter().find_map(without_rules).or_else(|| ready.iter().find_map(without_route));
    tracked.placement.problem.clone().or_else(no_replica).or_else(of_replicas)
}

/// Whether some ready replica holds rules for the pod, if only those from before an edit, or has yet to be read.
fn may_be_held(facts: &Facts, tracked: &Tracked, membership: &Membership) -> bool {
    let may_hold = |ReplicaView { report, .. }: ReplicaView| {
        let has_rules = |address| report.lacking.get(address).is_none_or(|lack| *lack == Lack::OtherRules);
        report.fault.is_none() && membership.as_ref().is_ok_and(|addresses| addresses.iter().all(has_rules))
    };
    ready_replicas(facts, tracked).into_iter().any(may_hold)
}

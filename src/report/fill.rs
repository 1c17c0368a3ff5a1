//! The readiness gate that keeps traffic off a CNF's pod until it holds every rule and its declared routes.
//!
//! It never waits for other routes, since upstream's manager may write those only to a pod that is ready.

use super::{
    facts::{Facts, ReplicaView},
    gates::{GatePatch, condition},
};
use crate::{
    api,
    model::{FillGate, Key, Problem, Reason, RouteLack},
};

fn patch(gate: &FillGate, open: bool, reason: Reason, message: &str) -> Option<GatePatch> {
    let condition = condition(open, reason, message);
    let before = gate.condition.as_ref();
    (before != Some(&condition)).then(|| GatePatch::new(&gate.uid, api::FILLED, before, condition))
}

/// Nothing, for a pod that does not list the gate or that has been told.
pub fn decide(facts: &Facts, key: &Key) -> Option<GatePatch> {
    let pod = facts.state.pods.get(key)?;
    let gate = pod.fill_gate()?;
    // An open gate stays open, unless the pod is unready anyway and a restart may have emptied it.
    if gate.condition.as_ref().is_some_and(|it| it.open) && (gate.life.ready || gate.life.restarts == 0) {
        return None;
    }
    if !gate.life.ready {
        return patch(gate, false, Reason::Starting, "The CNF's containers are not ready yet.");
    }
    let replicas = pod.replica().map(|replica| facts.replicas(&replica.identity.deployment)).unwrap_or_default();
    let Some(view) = replicas.iter().copied().find(|view| view.replica.identity.pod == *key) else {
        return patch(gate, true, Reason::NothingToFill, "The pod is no CNF's replica.");
    };
    let others = replicas.iter().copied().filter(|other| other.replica.identity.pod != *key);
    let serving = Vec::from_iter(others.filter(|&other| facts.takes_traffic(other)));
    if view.cnf.addresses.is_empty() && view.cnf.routes.by_destination.is_empty() {
        return patch(gate, true, Reason::NothingToFill, "No application has a pod for this CNF to steer.");
    }
    let route_problem = missing_route(view, &serving);
    if view.report.is_filled && (view.report.fault.is_none() || route_problem.is_none()) {
        return match route_problem.or_else(|| missing_link(facts, view, &serving)) {
            None => patch(gate, true, Reason::Filled, "It holds every rule, and every route that it can be given."),
            Some(problem) => patch(gate, false, problem.reason, &problem.message),
        };
    }
    // A wrong password must not keep the whole CNF down: other people's traffic passes it too.
    if let Some(fault) = &view.report.fault
        && serving.is_empty()
    {
        let message =
            format!("{} No other replica is ready, so it starts without its rules.", view.why_behind(Some(fault)));
        return patch(gate, true, fault.reason, &message);
    }
    let fault = view.any_fault();
    patch(gate, false, fault.map_or(Reason::Filling, |fault| fault.reason), &view.why_behind(fault))
}

/// A route that is failing is waited for only if a serving replica holds it, so a mistyped one never keeps a CNF down.
fn missing_route(view: ReplicaView, serving: &[ReplicaView]) -> Option<Problem> {
    let (wanted, declared) = (&view.cnf.routes.by_destination, &view.report.declared);
    if !wanted.is_empty() && declared.is_pending() {
        return Some(Problem::new(Reason::Filling, view.why_behind(None)));
    }
    let is_held_by = |other: &ReplicaView, range| {
        let report = &other.report.declared;
        other.is_in_contact() && report.is_read && report.fault.is_none() && !report.lacking.contains_key(range)
    };
    wanted.iter().find_map(|(range, declaration)| {
        let fault = match declared.lacking.get(range) {
            Some(RouteLack::Failing(fault)) => fault,
            None if declared.is_read && declared.has_leftovers => return None,
            _ => declared.fault.as_ref()?,
        };
        let holder = serving.iter().find(|other| is_held_by(other, range))?;
        let message = format!(
            "{} Replica {} has that route, which the SdewanRoute {} declares.",
            view.why_behind(Some(&Problem::new(fault.reason, format!("for {range}, {}", fault.message)))),
            holder.name(),
            declaration.owner
        );
        Some(Problem::new(fault.reason, message))
    })
}

/// A rollout must not take attached pods from a replica that has its end of the links to one that cannot get it.
fn missing_link(facts: &Facts, view: ReplicaView, serving: &[ReplicaView]) -> Option<Problem> {
    let end_of = |view: &ReplicaView| facts.links.end_of(&view.replica.identity.pod);
    serving.iter().find(|other| end_of(other) == Some(None))?;
    match end_of(&view) {
        Some(None) => None,
        Some(Some(fault)) if fault.reason != Reason::Syncing => Some(fault.clone()),
        _ => Some(Problem::new(Reason::Filling, view.why_behind(None))),
    }
}

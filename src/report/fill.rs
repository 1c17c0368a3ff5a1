//! The readiness gate that keeps traffic off a CNF's pod until it holds every rule.
//!
//! It never waits for routes, since upstream's manager may write those only to a pod that is ready.

use super::{
    facts::Facts,
    gates::{GatePatch, condition},
};
use crate::{
    api,
    model::{FillGate, Key, Reason},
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
    match replicas.into_iter().find(|view| view.replica.identity.pod == *key && !view.cnf.addresses.is_empty()) {
        None => patch(gate, true, Reason::NothingToFill, "No application has a pod for this CNF to steer."),
        Some(view) if view.report.is_filled => patch(gate, true, Reason::Filled, "It holds every rule."),
        Some(view) => {
            let fault = view.any_fault();
            patch(gate, false, fault.map_or(Reason::Filling, |fault| fault.reason), &view.holdup(fault))
        }
    }
}

//! What `release` leaves on applications, routes and pods.

use super::{
    gates::{self, GatePatch},
    status::condition,
};
use crate::{
    api::{self, Status},
    model::{Kind, Pod, Problem, Reason, Resource},
    text::joined,
};

/// Stands for whichever address the pod has when its init container next runs.
const ANY_ADDRESS: &str = "any";

pub fn released<S>(resource: &Resource<S>, kind: Kind, kept_rules: bool, now: &str) -> Status {
    let fate = match (kind, kept_rules) {
        (Kind::Routes, true) => "Its routes were left as they were, and nothing puts them back",
        (Kind::Routes, false) => "Its routes were removed",
        (_, true) => "Its rules were left as they were, and follow no pod",
        (_, false) => "Its rules were removed",
    };
    let why = Problem::new(Reason::NoController, format!("It was released. {fate}; start the controller to steer it."));
    let routed = (kind == Kind::Applications).then(|| condition(1, None, &why, resource, now));
    Status {
        message: Some(why.message.clone()),
        observed_generation: Some(resource.generation),
        conditions: [condition(0, Some(false), &why, resource, now)].into_iter().chain(routed).collect(),
        ..Status::default()
    }
}

pub fn release_pod(pod: &Pod) -> Vec<GatePatch> {
    let open = gates::condition(true, Reason::Released, "The controller was removed, so the pod waits for no rule.");
    let steered = pod.gate().and_then(|gate| {
        let words = gate.primary.iter().map(ToString::to_string).chain([ANY_ADDRESS.into(), api::RELEASED.into()]);
        gates::patch(&gate, open.clone(), Some(joined(words, ",")))
    });
    let filled = pod.fill_gate().map(|gate| GatePatch::new(&gate.uid, api::FILLED, gate.condition.as_ref(), open));
    steered.into_iter().chain(filled.filter(|patch| patch.is_transition)).collect()
}

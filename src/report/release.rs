//! What `release` leaves on applications and pods.

use super::{
    gates::{self, GatePatch},
    status::condition,
};
use crate::{
    api::{self, Status},
    model::{Application, Pod, Problem, Reason},
    text::joined,
};

/// Stands for whichever address the pod has when its init container next runs.
const ANY_ADDRESS: &str = "any";

pub fn released(application: &Application, kept_rules: bool, now: &str) -> Status {
    let rules =
        if kept_rules { "Its rules were left as they were, and follow no pod" } else { "Its rules were removed" };
    let why =
        Problem::new(Reason::NoController, format!("It was released. {rules}; start the controller to steer it."));
    Status {
        message: Some(why.message.clone()),
        observed_generation: Some(application.generation),
        conditions: vec![condition(0, Some(false), &why, application, now), condition(1, None, &why, application, now)],
        purpose: application.purpose().map(String::from),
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

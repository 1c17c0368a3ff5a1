//! The writes to pods' readiness gates.

use std::collections::HashMap;

use tracing::info;

use crate::{
    api,
    model::{DesiredState, Key, Pod},
    report::{
        Facts, fill,
        gates::{self, GatePatch},
    },
};

#[derive(Default)]
pub struct Pods {
    /// The uids of pods whose gate we may have opened, until the watch shows it. They must not be shut meanwhile.
    unseen_openings: HashMap<Key, String>,
}

impl Pods {
    /// Call when the watch shows a change to the pod. Its next turn may be far off, behind every other pod's.
    pub fn note_change(&mut self, key: &Key, state: &DesiredState) {
        if !state.pods.get(key).is_some_and(Pod::is_waiting) {
            self.unseen_openings.remove(key);
        }
    }

    pub fn next_write(&mut self, key: &Key, facts: &Facts) -> Option<GatePatch> {
        let may_be_open = |patch: &GatePatch| self.unseen_openings.get(key) == Some(&patch.uid);
        let steered = gates::decide(facts, key).filter(|patch| patch.condition.open || !may_be_open(patch));
        let patch = steered.or_else(|| fill::decide(facts, key))?;
        if patch.gate == api::STEERED && patch.condition.open && patch.is_transition {
            self.unseen_openings.insert(key.clone(), patch.uid.clone());
        }
        Some(patch)
    }

    pub fn note_refused(&mut self, key: &Key) {
        self.unseen_openings.remove(key);
    }
}

pub fn log(pod: &Key, patch: &GatePatch) {
    let GatePatch { gate, condition, annotation, .. } = patch;
    let annotation = annotation.as_deref();
    info!(%pod, gate, open = condition.open, reason = %condition.reason, annotation, "gate updated");
}

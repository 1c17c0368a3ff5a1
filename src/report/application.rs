//! What to write next to one application: its finalizer first, and then its status.

use super::{facts::Facts, gates, status::Summary};
use crate::{
    api::{self, State, Status},
    model::{Application, CrdState, Key, Tracked},
};

#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    /// It waits for something that will not wake it.
    LookAgain,
    Finalizers(Vec<String>),
    Status(Box<Status>),
}

pub fn finalizers_without(application: &Application, unwanted: &[&str]) -> Vec<String> {
    let kept = application.finalizers.split_whitespace().filter(|finalizer| !unwanted.contains(finalizer));
    kept.map(String::from).collect()
}

/// What the writer knows that the facts do not say.
#[derive(Clone, Copy, Default)]
pub struct Circumstances<'a> {
    /// At the start of a term the stored status stands, while the replicas are first read.
    pub has_just_begun: bool,
    /// Why the last write of the finalizers failed, and whether status has yet to try to say so.
    pub refusal: Option<(&'a str, bool)>,
    pub now: &'a str,
}

pub fn next_step(facts: &Facts, key: &Key, tracked: &Tracked, circumstances: Circumstances) -> Step {
    // A write would erase the fields that the CRD hides.
    if facts.state.crd != CrdState::Fits {
        return Step::Nothing;
    }
    let application = &tracked.application;
    let awaits_gates = tracked.placement.is_leaving() && has_pods_to_release(facts, tracked);
    let stored = finalizers_without(application, &[]);
    let mut wanted = stored.clone();
    if !application.deleting && !application.has_our_finalizer {
        wanted.push(api::FINALIZER.into());
    } else if application.deleting && !awaits_gates && Summary::new(facts, key, tracked, None).is_cleared() {
        wanted = finalizers_without(application, &[api::FINALIZER, api::UPSTREAM_FINALIZER]);
    }
    let finalizers = (wanted != stored).then_some(wanted);
    let refusal = circumstances.refusal.filter(|_| finalizers.is_some());
    let summary = Summary::new(facts, key, tracked, refusal.map(|(cause, _)| cause));
    let status = summary.status(circumstances.now);
    let is_stored = status.reported().digest == application.reported.digest;
    match finalizers {
        Some(finalizers) if is_stored || refusal.is_none_or(|(_, is_untold)| !is_untold) => {
            Step::Finalizers(finalizers)
        }
        _ if is_stored && awaits_gates => Step::LookAgain,
        _ if is_stored => Step::Nothing,
        // While a watch is behind, there may be pods that we have not seen.
        _ if status.state == State::InSync && !facts.state.pauses.is_empty() => Step::Nothing,
        _ if circumstances.has_just_begun && (summary.has_unread_replica() || summary.awaits_webhook()) => {
            Step::LookAgain
        }
        _ if status.state == State::InSync && summary.awaits_routes() => Step::LookAgain,
        _ => Step::Status(Box::new(status)),
    }
}

/// Once the application is gone, a restarted controller could not tell that these pods were its.
fn has_pods_to_release(facts: &Facts, tracked: &Tracked) -> bool {
    tracked.selected.keys().any(|pod| gates::decide(facts, pod).is_some_and(|patch| patch.is_release()))
}

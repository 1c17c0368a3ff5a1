//! What to write next to one application: its finalizer first, and then its status.

use super::{facts::Facts, gates, status::Summary};
use crate::{
    api::{self, State, Status},
    model::{Application, CrdState, Key, Tracked},
};

#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    /// Look again shortly: no event fires when what we await happens.
    Poll,
    Finalizers(Vec<String>),
    Status(Box<Status>),
}

pub fn finalizers_without(application: &Application, unwanted: &[&str]) -> Vec<String> {
    let kept = application.finalizers.split_whitespace().filter(|finalizer| !unwanted.contains(finalizer));
    kept.map(String::from).collect()
}

/// The API server has refused a change to the finalizers.
pub struct Refusal {
    pub cause: String,
    /// Whether a write of status has tried to say so since.
    pub is_reported: bool,
}

/// What the writer knows that the facts do not say.
#[derive(Clone, Copy, Default)]
pub struct Circumstances<'a> {
    /// At the start of a term the stored status stands, while the replicas are first read.
    pub has_just_begun: bool,
    pub refusal: Option<&'a Refusal>,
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
    let summary = Summary::new(facts, key, tracked, refusal.map(|refusal| refusal.cause.as_str()));
    let is_premature = circumstances.has_just_begun && (summary.has_unread_replica() || summary.awaits_webhook());
    // These come before the status is worked out, which takes a pass over the members.
    match &finalizers {
        Some(wanted) if refusal.is_none_or(|refusal| refusal.is_reported) => return Step::Finalizers(wanted.clone()),
        _ if is_premature => return Step::Poll,
        _ => {}
    }
    let status = summary.status(circumstances.now);
    let is_stored = status.reported().digest == application.reported.digest;
    match finalizers {
        Some(wanted) if is_stored => Step::Finalizers(wanted),
        _ if is_stored && awaits_gates => Step::Poll,
        _ if is_stored => Step::Nothing,
        // While a watch is behind, there may be pods that we have not seen.
        _ if status.state == State::InSync && !facts.state.pauses.is_empty() => Step::Nothing,
        _ if status.state == State::InSync && summary.awaits_routes() => Step::Poll,
        _ => Step::Status(Box::new(status)),
    }
}

/// Once the application is gone, a restarted controller could not tell that these pods were its.
fn has_pods_to_release(facts: &Facts, tracked: &Tracked) -> bool {
    tracked.selected.keys().any(|pod| gates::decide(facts, pod).is_some_and(|patch| patch.is_release()))
}

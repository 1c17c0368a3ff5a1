//! What to write next to one application: its finalizer first, and then its status.

use super::{facts::Facts, gates, status::Summary};
use crate::{
    api::{self, State, Status},
    model::{CrdState, Key, Problem, Reason, Resource, Tracked},
};

#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    /// Look again shortly: no event fires when what we await happens.
    Poll,
    Finalizers(Vec<String>),
    Status(Box<Status>),
}

impl Step {
    /// A change to the finalizers comes first. Once it has been refused, status says so, and the two take turns.
    ///
    /// `status` is called only if it is needed, since it may take a pass over many pods.
    pub(super) fn choose<S>(
        resource: &Resource<S>,
        finalizers: Option<Vec<String>>,
        circumstances: Circumstances,
        is_premature: bool,
        status: impl FnOnce(Option<Problem>) -> Status,
    ) -> Self {
        let refusal = circumstances.refusal.filter(|_| finalizers.is_some());
        match &finalizers {
            Some(wanted) if refusal.is_none_or(|refusal| refusal.is_reported) => {
                return Self::Finalizers(wanted.clone());
            }
            _ if is_premature => return Self::Poll,
            _ => {}
        }
        let status = status(refusal.map(|Refusal { cause, .. }| {
            let message = format!("The API server refuses a change to the finalizers: {cause}. Correct that cause.");
            Problem::new(Reason::FinalizerRefused, message)
        }));
        match status.reported().digest == resource.reported.digest {
            true => finalizers.map_or(Self::Nothing, Self::Finalizers),
            false => Self::Status(Box::new(status)),
        }
    }
}

pub fn finalizers_without<S>(resource: &Resource<S>, unwanted: &[&str]) -> Vec<String> {
    let kept = resource.finalizers.split_whitespace().filter(|finalizer| !unwanted.contains(finalizer));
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
    let awaits_gates = tracked.placement.is_leaving() && has_pods_to_release(facts, key, tracked);
    let summary = Summary::new(facts, key, tracked);
    let stored = finalizers_without(application, &[]);
    let mut wanted = stored.clone();
    if !application.deleting && !application.has_our_finalizer {
        wanted.push(api::FINALIZER.into());
    } else if application.deleting && !awaits_gates && summary.is_cleared() {
        wanted = finalizers_without(application, &[api::FINALIZER, api::UPSTREAM_FINALIZER]);
    }
    let finalizers = (wanted != stored).then_some(wanted);
    let is_premature = circumstances.has_just_begun
        && (summary.has_unread_replica() || summary.awaits_webhook() || facts.links.is_starting());
    let status = |refusal| summary.status(refusal, circumstances.now);
    match Step::choose(application, finalizers, circumstances, is_premature, status) {
        Step::Nothing if awaits_gates => Step::Poll,
        // While a watch is behind, there may be pods that we have not seen.
        Step::Status(status) if status.state == State::InSync && !facts.state.pauses.is_empty() => Step::Nothing,
        Step::Status(status) if status.state == State::InSync && summary.awaits_routes() => Step::Poll,
        step => step,
    }
}

/// Once the application is gone, a restarted controller could not tell that these pods were its.
fn has_pods_to_release(facts: &Facts, key: &Key, tracked: &Tracked) -> bool {
    let has_link = |pod| tracked.is_attached() && facts.links.is_letting_go(key, pod, facts.state);
    tracked
        .selected
        .keys()
        .any(|pod| has_link(pod) || gates::decide(facts, pod).is_some_and(|patch| patch.is_release()))
}

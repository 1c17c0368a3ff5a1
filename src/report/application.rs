//! What to write next to one application: its finalizer and mark first, and then its status.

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
    Metadata(Metadata),
    Status(Box<Status>),
}

#[derive(Debug, PartialEq)]
pub struct Metadata {
    pub finalizers: Vec<String>,
    pub is_marked: bool,
}

impl Metadata {
    pub fn without(application: &Application, unwanted: &[&str]) -> Self {
        let kept = application.finalizers.split_whitespace().filter(|finalizer| !unwanted.contains(finalizer));
        Self { finalizers: kept.map(String::from).collect(), is_marked: application.is_marked }
    }
}

/// What the writer knows that the facts do not say.
#[derive(Clone, Copy, Default)]
pub struct Circumstances<'a> {
    /// At the start of a term the stored status stands, while the replicas are first read.
    pub has_just_begun: bool,
    /// Why the last write of the metadata failed, and whether status has yet to try to say so.
    pub refusal: Option<(&'a str, bool)>,
    pub now: &'a str,
}

/// Whether a write would erase fields that the CRD hides.
pub fn hides_fields(application: &Application, crd: CrdState) -> bool {
    application.is_hidden || crd == CrdState::Old && (application.is_marked || application.needs_mark())
}

pub fn next_step(facts: &Facts, key: &Key, tracked: &Tracked, circumstances: Circumstances) -> Step {
    let (application, crd) = (&tracked.application, facts.state.crd);
    if crd == CrdState::Replaced {
        return Step::Nothing;
    }
    let awaits_gates = tracked.placement.is_leaving() && has_pods_to_release(facts, tracked);
    let metadata = if !application.deleting {
        let ours = (!application.has_our_finalizer).then(|| api::FINALIZER.into());
        let finalizers = application.finalizers.split_whitespace().map(String::from).chain(ours).collect();
        Metadata { finalizers, is_marked: application.needs_mark() }
    } else if !awaits_gates && Summary::new(facts, key, tracked, None).is_cleared() {
        Metadata::without(application, &[api::FINALIZER, api::UPSTREAM_FINALIZER])
    } else {
        Metadata::without(application, &[])
    };
    let metadata = Some(metadata).filter(|metadata| *metadata != Metadata::without(application, &[]));
    let idle = if awaits_gates { Step::LookAgain } else { Step::Nothing };
    if hides_fields(application, crd) {
        return metadata.filter(|_| application.deleting).map_or(idle, Step::Metadata);
    }
    let refusal = circumstances.refusal.filter(|_| metadata.is_some());
    let summary = Summary::new(facts, key, tracked, refusal.map(|(cause, _)| cause));
    let status = summary.status(circumstances.now);
    let is_stored = status.reported().digest == application.reported.digest;
    match metadata {
        Some(metadata) if is_stored || refusal.is_none_or(|(_, is_untold)| !is_untold) => Step::Metadata(metadata),
        _ if is_stored => idle,
        _ if circumstances.has_just_begun && summary.has_unread_replica() => Step::LookAgain,
        _ if status.state == State::InSync && summary.awaits_routes() => Step::LookAgain,
        _ => Step::Status(Box::new(status)),
    }
}

/// Once the application is gone, a restarted controller could not tell that these pods were its.
fn has_pods_to_release(facts: &Facts, tracked: &Tracked) -> bool {
    tracked.selected.keys().any(|pod| gates::decide(facts, pod).is_some_and(|patch| patch.is_release()))
}

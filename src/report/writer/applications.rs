//! The writes to applications and routes, and what must be remembered between them.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use tracing::info;

use super::{
    Write,
    queue::{Job, Kind, Queue},
};
use crate::{
    model::{DesiredState, Key, Resource},
    report::{
        Facts,
        application::{self, Circumstances, Refusal, Step},
        requests, route,
    },
};

/// Bounds the status writes of an application whose pods never stop changing.
const STATUS_PAUSE: Duration = Duration::from_millis(400);
/// Added for each other application with the same pods, since one pod's change rewrites the status of them all.
const PAUSE_FOR_OVERLAP: Duration = Duration::from_millis(10);
const LONGEST_STATUS_PAUSE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(200);
/// At the start of a term, the stored status stands this long while replicas are first read.
const FIRST_CONTACT: Duration = Duration::from_secs(5);
/// An application that selects no pod names the nearest labels that pods have. When labels change, such applications
/// are looked at again a few at a time, so that the cost does not grow with their number.
const REFRESH_EVERY: Duration = Duration::from_secs(5);
const REFRESHED_AT_A_TIME: usize = 8;

#[derive(Default)]
pub struct Applications {
    refusals: HashMap<Job, Refusal>,
    without_pods: BTreeSet<Key>,
    /// Those of `without_pods` that the present round of refreshes has yet to reach.
    to_refresh: Vec<Key>,
    have_labels_changed: bool,
    refresh_at: Option<Instant>,
}

impl Applications {
    pub fn next_write(&mut self, job: &Job, facts: &Facts, term_age: Duration, queue: &mut Queue) -> Option<Write> {
        let (kind, key) = job;
        let now = &requests::timestamp();
        let circumstances =
            Circumstances { has_just_begun: term_age < FIRST_CONTACT, refusal: self.refusals.get(job), now };
        let decided = if *kind == Kind::Route {
            let tracked = facts.state.routes.get(key);
            tracked.map(|it| (route::next_step(facts, key, it, circumstances), it.resource.without_spec()))
        } else {
            let tracked = facts.state.applications.get(key);
            self.without_pods.remove(key);
            self.without_pods.extend(tracked.filter(|it| it.selected.is_empty()).map(|_| key.clone()));
            tracked.map(|it| (application::next_step(facts, key, it, circumstances), it.application.without_spec()))
        };
        match decided {
            Some((Step::Finalizers(finalizers), before)) => {
                return Some(Write::Finalizers { before: before.into(), finalizers });
            }
            Some((Step::Status(status), before)) => return Some(Write::Status { before: before.into(), status }),
            Some((Step::Poll, _)) => queue.ask(job.clone(), Instant::now() + POLL),
            Some((Step::Nothing, _)) | None => {
                self.refusals.remove(job);
            }
        }
        None
    }

    pub fn note_finalizers_written(&mut self, job: &Job, before: &Resource<()>) {
        self.refusals.remove(job);
        match job {
            (Kind::Route, key) if before.deleting => info!(route = %key, "its routes are gone; finalizer removed"),
            (_, key) if before.deleting => info!(application = %key, "its rules are gone; finalizer removed"),
            _ => {}
        }
    }

    pub fn note_finalizers_refused(&mut self, job: &Job, cause: &str) {
        self.refusals.insert(job.clone(), Refusal { cause: cause.into(), is_reported: false });
    }

    /// Returns whether a refused change to the finalizers is still to be tried again.
    pub fn note_status_tried(&mut self, job: &Job) -> bool {
        let Some(refusal) = self.refusals.get_mut(job) else { return false };
        refusal.is_reported = true;
        true
    }

    pub fn note_new_labels(&mut self, now: Instant) {
        if !self.without_pods.is_empty() {
            self.have_labels_changed = true;
            self.refresh_at.get_or_insert(now + REFRESH_EVERY);
        }
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.refresh_at
    }

    pub fn refresh_advice(&mut self, queue: &mut Queue, now: Instant) {
        if self.refresh_at.is_none_or(|at| now < at) {
            return;
        }
        if self.to_refresh.is_empty() {
            self.to_refresh.extend(self.without_pods.iter().cloned());
            self.have_labels_changed = false;
        }
        for key in self.to_refresh.split_off(self.to_refresh.len().saturating_sub(REFRESHED_AT_A_TIME)) {
            queue.ask((Kind::Application, key), now);
        }
        self.refresh_at = (self.have_labels_changed || !self.to_refresh.is_empty()).then(|| now + REFRESH_EVERY);
    }
}

/// How long the application's status rests after a write. Its first member stands for all.
pub fn status_pause(key: &Key, state: &DesiredState) -> Duration {
    let others = || {
        let tracked = state.applications.get(key)?;
        let demand = state.cnfs.get(tracked.placement.cnf()?)?.addresses.get(&tracked.addresses().next()?)?;
        u32::try_from(demand.intents.len().saturating_sub(1)).ok()
    };
    LONGEST_STATUS_PAUSE.min(STATUS_PAUSE + PAUSE_FOR_OVERLAP * others().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_labels_refresh_each_application_with_no_pods_once_and_only_a_few_at_a_time() {
        let without_pods: BTreeSet<_> = (0..20).map(|n| Key::new("default", &n.to_string())).collect();
        let mut applications = Applications { without_pods: without_pods.clone(), ..Applications::default() };
        let mut queue = Queue::default();
        let mut rounds = Vec::new();
        applications.note_new_labels(Instant::now());
        while let Some(now) = applications.wake_at() {
            applications.refresh_advice(&mut queue, now);
            rounds.push(Vec::from_iter(std::iter::from_fn(|| queue.pop(now)).map(|(_, key)| key)));
        }
        assert_eq!(Vec::from_iter(rounds.iter().map(Vec::len)), [8, 8, 4]);
        assert_eq!(BTreeSet::from_iter(rounds.concat()), without_pods);
    }
}

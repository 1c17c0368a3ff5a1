//! A look over the whole backlog a few times a second: who is done, who has waited too long, and what is refused.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use tracing::{info, warn};

use super::{
    Desired, Machine,
    backlog::{Class, Source},
};
use crate::model::{Key, Overload, Problem};

const PERIOD: Duration = Duration::from_millis(250);
const PERIOD_WHILE_FAILING: Duration = Duration::from_secs(1);
/// A look costs in proportion to the backlog, so a long one is looked over less often. Otherwise many replicas that
/// fill at once would leave no time for their writes.
const PERIOD_PER_ADDRESS: Duration = Duration::from_micros(500);
const LONGEST_PERIOD: Duration = Duration::from_secs(3);
/// An application is not in sync once a rule that one of its pods left behind has waited this long.
const STALE_AFTER: Duration = Duration::from_secs(3);
/// A replica is overloaded from when a pod's change has waited this long, until none has waited half of it.
const OVERLOADED_AFTER: Duration = Duration::from_secs(5);
/// Each new figure rewrites the status of every application on the CNF.
const RESTATE_OVERLOAD: Duration = Duration::from_secs(10);

pub struct Review {
    at: Instant,
    /// Whether the backlog or the applications have changed since `has_confirmable` was worked out.
    has_progress: bool,
    /// Whether some application waits only for a reading.
    pub has_confirmable: bool,
    overload_stated: Instant,
}

impl Review {
    pub fn new(now: Instant) -> Self {
        Self { at: now, has_progress: false, has_confirmable: false, overload_stated: now }
    }

    pub fn note_progress(&mut self) {
        self.has_progress = true;
    }

    pub fn hurry(&mut self, now: Instant) {
        self.at = now;
    }
}

impl Machine {
    pub(super) fn review_at(&self) -> Option<Instant> {
        let is_busy = self.request.is_some() || self.quick_checks.since().is_some() || !self.backlog.is_empty();
        (is_busy || self.report.oldest_waiting.is_some()).then_some(self.review.at)
    }

    pub(super) fn review(&mut self, desired: Desired, now: Instant) {
        if now < self.review.at {
            return;
        }
        let shortest = if self.report.fault.is_some() { PERIOD_WHILE_FAILING } else { PERIOD };
        self.review.at = now + (PERIOD_PER_ADDRESS * self.backlog.len() as u32).clamp(shortest, LONGEST_PERIOD);
        self.check_patience(now);
        if self.report.is_read {
            if self.backlog.has(Class::Refused) {
                self.requeue_class(Class::Refused, desired, now);
            }
            self.find_confirmable(desired);
            self.report_waiting(desired, now);
            self.report_refusals(desired);
            self.report_overload(now);
        }
    }

    pub(super) fn find_confirmable(&mut self, desired: Desired) {
        if std::mem::take(&mut self.review.has_progress) {
            self.review.has_confirmable = !self.confirmable(desired).is_empty();
        }
    }

    /// The unconfirmed applications that have no work left of their own, but for pods that merely come and go.
    pub(super) fn confirmable(&self, desired: Desired) -> BTreeSet<Key> {
        let mut confirmable = self.report.unconfirmed.clone();
        let is_staying = |key: &Key| {
            desired.cnf.applications.contains(key)
                && desired.state.applications.get(key).is_some_and(|tracked| !tracked.placement.is_leaving())
        };
        for (address, entry) in self.backlog.entries() {
            if confirmable.is_empty() {
                break;
            }
            let cause = &entry.cause;
            let is_stray = cause.left.is_empty() && desired.cnf.desire(address).is_none();
            let left = cause.left.iter().filter(|&key| cause.is_bulk || !is_staying(key));
            let members = desired.cnf.applications_of(address).filter(|_| cause.is_bulk);
            let suspects = self.evidence.may_own_strays.iter().take_while(|_| is_stray);
            left.chain(members).chain(suspects).for_each(|application| _ = confirmable.remove(application));
        }
        confirmable
    }

    fn report_waiting(&mut self, desired: Desired, now: Instant) {
        let (mut overdue, mut stale) = (BTreeMap::<Key, usize>::new(), 0);
        for (address, entry) in self.backlog.entries().filter(|&(address, _)| self.planner.has_any_rule(address)) {
            let cause = &entry.cause;
            let was_seen_leaving = cause.source != Source::Reading && !cause.left.is_empty();
            stale += usize::from(was_seen_leaving || desired.cnf.desire(address).is_none());
            for application in cause.left.iter().filter(|_| was_seen_leaving && now - cause.since > STALE_AFTER) {
                *overdue.entry(application.clone()).or_default() += 1;
            }
        }
        self.report.stale = stale;
        self.report.oldest_waiting = self.backlog.entries().map(|(_, entry)| entry.cause.since).min();
        self.news.applications.extend(differing(&self.report.overdue, &overdue));
        self.report.overdue = overdue;
    }

    fn report_refusals(&mut self, desired: Desired) {
        let mut refused = BTreeMap::new();
        for (address, problem) in self.backoff.addresses().filter_map(|it| Some((it, self.backoff.problem(it)?))) {
            let entry = self.backlog.get(address);
            let left = entry.into_iter().flat_map(|entry| &entry.cause.left);
            let is_open = entry.is_some() || self.report.lacking.contains_key(&address);
            for application in desired.cnf.applications_of(address).chain(left).filter(|_| is_open) {
                let message = || format!("for {address}, {}", problem.message);
                refused.entry(application.clone()).or_insert_with(|| Problem::new(problem.reason, message()));
            }
        }
        for (application, problem) in refused.iter().filter(|(key, _)| !self.report.refused.contains_key(key)) {
            warn!(%application, reason = %problem.reason, "a write keeps failing: {}", problem.message);
        }
        self.news.every_application |= refused != self.report.refused;
        self.report.refused = refused;
    }

    fn report_overload(&mut self, now: Instant) {
        let (mut overload, mut oldest) = (Overload { additions: 0, removals: 0, oldest_seconds: 0 }, Duration::ZERO);
        let answered_until = self.request.as_ref().map_or(now, |request| request.since);
        for (address, entry) in
            self.backlog.entries().filter(|(_, it)| ![Class::Paused, Class::Refused].contains(&it.class))
        {
            *if self.report.lacking.contains_key(&address) {
                &mut overload.additions
            } else {
                &mut overload.removals
            } += 1;
            if entry.cause.source == Source::Pod {
                // A wait for a replica that was away, or that has yet to answer, is no sign of load.
                oldest = oldest.max(answered_until - entry.cause.since.max(self.link.working_since.unwrap_or(now)));
            }
        }
        overload.oldest_seconds = oldest.as_secs();
        let stated = self.report.advice.overload;
        let overload = match stated {
            _ if self.pacing.awaits_start_up || self.report.fault.is_some() || oldest < OVERLOADED_AFTER / 2 => None,
            Some(_) if now - self.review.overload_stated < RESTATE_OVERLOAD => stated,
            None if oldest < OVERLOADED_AFTER => None,
            _ => Some(overload),
        };
        if overload != stated {
            match overload {
                Some(Overload { additions, removals, oldest_seconds }) => {
                    warn!(additions, removals, oldest_seconds, "replica is overloaded");
                }
                None => info!("replica is no longer overloaded"),
            }
            (self.report.advice.overload, self.review.overload_stated) = (overload, now);
            self.news.every_application = true;
        }
    }
}

fn differing<T: PartialEq>(before: &BTreeMap<Key, T>, after: &BTreeMap<Key, T>) -> Vec<Key> {
    before.keys().chain(after.keys()).filter(|key| before.get(key) != after.get(key)).cloned().collect()
}

//! Keeps the backlog, and the report's account of each address, in step with changes and writes.

use std::{
    collections::BTreeSet,
    net::Ipv4Addr,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::info;

use super::{
    Desired, Machine,
    backlog::{Cause, Class, Source},
    backoff::Backoff,
};
use crate::{
    model::{CnfChange, Generation, Lack, Origin, Problem, Reason, Write},
    plan::{Need, Plan, Purpose},
    text::joined,
};

/// What decides an address's class besides the planner.
pub(super) struct Circumstances<'a> {
    pub backoff: &'a Backoff,
    pub is_paused: bool,
    pub is_fresh: bool,
    pub now: Instant,
}

impl Circumstances<'_> {
    /// Nothing, if the address needs nothing.
    pub fn classify(&self, plan: &mut Plan, address: Ipv4Addr, source: Source) -> Option<(Class, Need)> {
        let need @ (purpose, step) = plan.next_step(address, self.backoff.goes_alone(address))?;
        let class = match plan.is_shown_safe_by_reading(address, step) {
            _ if self.is_paused && !purpose.only_adds() => Class::Paused,
            _ if self.backoff.must_wait(address, self.now) => Class::Refused,
            Some(true) if self.is_fresh => Class::Verified,
            Some(_) => Class::Unverified,
            None if purpose.only_adds() && source == Source::Pod => Class::Arrival,
            None if purpose.only_adds() => Class::Fill,
            None if matches!(purpose, Purpose::Remove | Purpose::Evict) => Class::Removal,
            None => Class::Upkeep,
        };
        Some((class, need))
    }
}

impl Machine {
    pub(super) fn follow(&mut self, change: &CnfChange, desired: Desired, now: Instant) {
        if !change.applications.is_empty() {
            let unconfirmed = &mut self.report.unconfirmed;
            unconfirmed.extend(change.applications.iter().cloned());
            // A standby confirms nothing, and would otherwise remember every application that there ever was.
            for gone in change.applications.iter().filter(|key| !desired.state.applications.contains_key(key)) {
                unconfirmed.remove(gone);
            }
            self.evidence.has_new_applications = true;
            self.review.note_progress();
            // Pods do not hurry a retry, or their churn would defeat its delay.
            self.link.retry_at = None;
        }
        if !self.report.is_read && self.backlog.is_empty() {
            return;
        }
        let source = if change.origin == Origin::Pod { Source::Pod } else { Source::Edit };
        let mut shared = Cause::new(source, now, Vec::new());
        let causes = change.addresses.iter().map(|(&address, left)| {
            if shared.left != *left {
                shared = Cause::new(source, now, left.clone());
            }
            let earlier = self.backlog.get(address);
            (address, Some(earlier.map_or_else(|| shared.clone(), |earlier| shared.after(&earlier.cause))))
        });
        self.requeue(causes.collect::<Vec<_>>(), desired, now);
        self.recheck_block(desired);
    }

    pub(super) fn requeue_class(&mut self, class: Class, desired: Desired, now: Instant) {
        self.requeue(self.backlog.of(class).map(|address| (address, None)).collect::<Vec<_>>(), desired, now);
    }

    /// Looks again at what these addresses need. One that is given no cause keeps the one that it has.
    pub(super) fn requeue(
        &mut self,
        addresses: impl IntoIterator<Item = (Ipv4Addr, Option<Arc<Cause>>)>,
        desired: Desired,
        now: Instant,
    ) {
        let (mut plan, found) = (self.planner.plan(desired.cnf), Cause::new(Source::Reading, now, Vec::new()));
        let is_fresh = self.schedule.is_fresh(now);
        let circumstances = Circumstances { backoff: &self.backoff, is_paused: desired.is_paused(), is_fresh, now };
        for (address, cause) in addresses {
            let known = self.backlog.get(address).map(|entry| entry.cause.clone());
            let cause = cause.or(known).unwrap_or_else(|| found.clone());
            // Where writes have had no effect, only a reading can show that one has.
            let is_in_doubt = self.backoff.problem(address).is_some_and(|it| it.reason == Reason::WritesHaveNoEffect);
            let lack =
                plan.lack(address).or((is_in_doubt && desired.cnf.desire(address).is_some()).then_some(Lack::NoRule));
            let before = match lack {
                Some(lack) => self.report.lacking.insert(address, lack),
                None => self.report.lacking.remove(&address),
            };
            if before != lack {
                self.news.applications.extend(desired.cnf.applications_of(address).cloned());
                self.news.addresses.push(address);
            }
            let was_written = self.planner.written().contains(&address);
            let is_newly_steered = before.is_some() && lack.is_none() && desired.cnf.desire(address).is_some();
            if is_newly_steered && was_written && cause.source != Source::Reading {
                self.settings.counters.time_to_steer.observe((now - cause.since).as_secs_f64());
            }
            match circumstances.classify(&mut plan, address, cause.source) {
                Some((class, _)) => {
                    let application = desired.cnf.applications_of(address).next().or(cause.left.first()).cloned();
                    self.backlog.file(address, class, application.as_ref(), cause);
                }
                None => {
                    self.backlog.remove(address);
                    if was_written && !cause.left.is_empty() {
                        self.evidence.unverified_departures.insert(address, cause);
                    }
                }
            }
        }
        self.review.note_progress();
    }

    pub(super) fn confirm_write(
        &mut self,
        write: &Write,
        work: Option<(Class, Purpose)>,
        took: Duration,
        desired: Desired,
        now: Instant,
    ) {
        self.log(write, work.map_or(Purpose::Tidy, |(_, purpose)| purpose), desired);
        if self.settings.dry_run {
            self.planner.assume(write);
        } else {
            self.planner.confirm(write);
        }
        self.note_success(now);
        self.note_tables_named(write, now);
        if self.planner.generation() == Generation::ListsOnly && self.term.is_some() {
            self.pacing.note_list_write(write, took, now);
        }
        // An address that has failed before counts as mended only once a reading shows it.
        for &address in write.addresses().iter().filter(|&&address| self.backoff.problem(address).is_some()) {
            self.report.unconfirmed.extend(desired.cnf.applications_of(address).cloned());
        }
        if self.report.is_read {
            self.requeue(write.addresses().iter().map(|&address| (address, None)), desired, now);
        }
    }

    /// The write may have been made in full, in part or not at all.
    pub(super) fn fail_write(
        &mut self,
        write: &Write,
        problem: Problem,
        took: Duration,
        desired: Desired,
        now: Instant,
    ) {
        // A list of upstream's can name an address several times.
        self.evidence.failed = write.addresses().iter().copied().collect();
        self.evidence.failed.iter().for_each(|&address| self.backoff.note(address, &problem, took, now));
        self.pacing.note_failure(write, now);
        self.schedule.distrust();
        // A replica that has answered, if only to refuse, is still there and knows us.
        if problem.reason != Reason::BadReply {
            self.fail(problem, desired, now);
        }
    }

    fn log(&self, write: &Write, purpose: Purpose, desired: Desired) {
        let concerned = |&address: &Ipv4Addr| {
            let left = self.backlog.get(address).into_iter().flat_map(|entry| &entry.cause.left);
            desired.cnf.applications_of(address).chain(left)
        };
        let applications: BTreeSet<_> = write.addresses().iter().flat_map(concerned).collect();
        info!(
            application = %joined(applications, ","),
            replica = %self.pod,
            addresses = %joined(write.addresses(), ","),
            "{purpose}: {}{write}",
            if self.settings.dry_run { "would " } else { "" },
        );
    }
}

//! What a full reading sets off: repairs, takeovers, advice, and the confirmation of applications.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::{debug, info, warn};

use super::{
    Desired, Machine,
    backlog::{Cause, Source},
};
use crate::{
    model::{Force, Generation, Key, Lack, List, Notice, Reading, Rule, Tracked, repack},
    plan::{Claim, Drift},
    text::{joined, some_of},
};

const MOST_OTHER_RECORDS: usize = 200;

/// What is kept from one reading, or one write, for the next reading.
#[derive(Default)]
pub struct Evidence {
    /// A listing that seemed to lack rules, while a second is made.
    pub first_listing: Option<Vec<Rule>>,
    /// Departed addresses whose rules are believed removed, in case the reading shows otherwise.
    pub unverified_departures: BTreeMap<Ipv4Addr, Arc<Cause>>,
    /// Applications that left or were edited unseen, so that any rule which nothing wants may have been theirs.
    pub may_own_strays: BTreeSet<Key>,
    /// The addresses of a write that has failed since the last reading. That is counted against them already.
    pub failed: BTreeSet<Ipv4Addr>,
    pub has_new_applications: bool,
    /// In a dry run, a reading that shows nothing new must not undo the writes that were imagined.
    dry_reading: Option<Reading>,
}

/// Upstream names its list after the application, whatever the namespace.
fn namesakes<'a>(desired: Desired<'a>, list: &'a List) -> impl Iterator<Item = (&'a Key, &'a Tracked)> {
    desired.state.applications_on(desired.cnf).filter(|(key, _)| key.name() == list.name.as_str())
}

fn claim(tracked: &Tracked, list: &List) -> Claim {
    let placement = &tracked.placement;
    let has_only_members = || BTreeSet::from_iter(list.addresses.clone()).is_subset(&tracked.addresses().collect());
    match placement.intent.as_ref().map(|intent| intent.force) {
        _ if placement.cnf().is_none() => Claim::None,
        Some(Force::Keep | Force::Freeze) => Claim::None,
        _ if placement.confined && !has_only_members() => Claim::Denied,
        // Which addresses are stale is not known while the application has a fault.
        Some(Force::Steer) if placement.problem.is_some() => Claim::None,
        Some(Force::Steer) => Claim::TakeOver,
        None => Claim::Remove,
    }
}

/// A rule counts as lost only if neither listing has it.
fn merge(mut first: Vec<Rule>, second: &mut Vec<Rule>) {
    let present: BTreeSet<_> = second.iter().collect();
    first.retain(|rule| !present.contains(rule));
    second.extend(first);
    second.sort_by_key(|rule| rule.priority);
}

impl Machine {
    pub(super) fn finish_reading(&mut self, mut reading: Reading, took: Duration, desired: Desired, now: Instant) {
        match self.evidence.first_listing.take() {
            Some(first) => merge(first, &mut reading.rules),
            None if !self.settings.dry_run && self.planner.seems_lost(&reading) => {
                debug!("rules seem to be missing; reading again");
                self.evidence.first_listing = Some(reading.rules);
                return self.schedule.distrust();
            }
            None => {}
        }
        self.note_success(now);
        self.schedule.note_reading(took, now);
        let is_first = !std::mem::replace(&mut self.report.is_read, true);
        if is_first {
            self.begin_life(desired);
        }
        let is_news = std::mem::take(&mut self.evidence.has_new_applications) || is_first;
        if self.settings.dry_run
            && self.evidence.dry_reading.replace(reading.clone()).as_ref() == Some(&reading)
            && !is_news
        {
            self.requeue(self.backlog.entries().map(|(address, _)| (address, None)).collect::<Vec<_>>(), desired, now);
        } else {
            self.observe(reading, desired, now);
        }
        let is_blind = self.planner.generation() == Generation::ListsOnly;
        self.pacing.awaits_start_up =
            is_blind && !self.life.ready && !self.planner.has_records() && (is_first || self.pacing.awaits_start_up);
        self.recheck_block(desired);
        self.report.routes.is_unread |= is_first && self.has_quick_check();
        self.await_routes(self.planner.tables(), now);
        self.advise(desired);
        self.confirm(desired, now);
    }

    fn begin_life(&mut self, desired: Desired) {
        let has_changed = |(_, it): &(&Key, &Tracked)| it.placement.is_leaving() || it.application.has_unapplied_edit();
        let changed = desired.state.applications_on(desired.cnf).filter(has_changed).map(|(key, _)| key);
        let moved_off = self.report.unconfirmed.difference(&desired.cnf.applications);
        self.evidence.may_own_strays = changed.chain(moved_off).cloned().collect();
        self.report.unconfirmed.extend(desired.cnf.applications.iter().cloned());
        self.news.every_application = true;
    }

    fn observe(&mut self, reading: Reading, desired: Desired, now: Instant) {
        let mut belief = self.planner.plan(desired.cnf);
        // An address can be out of the backlog only because it was waiting for the others in its list.
        let is_done = |&address: &Ipv4Addr| {
            self.backlog.get(address).is_none() && belief.next_step(address, self.backoff.goes_alone(address)).is_none()
        };
        let failed = std::mem::take(&mut self.evidence.failed);
        let believed_done: Vec<_> = self.planner.written().difference(&failed).copied().filter(is_done).collect();
        let claim_of =
            |list: &List| namesakes(desired, list).map(|(_, it)| claim(it, list)).max().unwrap_or(Claim::None);
        let drift = self.planner.observe(reading, desired.cnf, claim_of);
        let owners = self.owners(desired);
        self.planner.own(owners.keys().copied());

        let mut plan = self.planner.plan(desired.cnf);
        self.backoff.forget_settled(now, |address| plan.next_step(address, false).is_none());
        for address in believed_done {
            if plan.next_step(address, self.backoff.goes_alone(address)).is_some() {
                self.backoff.note_no_effect(address, now);
            }
        }
        let mut departures = std::mem::take(&mut self.evidence.unverified_departures);
        let waiting = self.backlog.entries().map(|(address, _)| address).chain(self.report.lacking.keys().copied());
        let all: BTreeSet<_> =
            self.planner.addresses().chain(desired.cnf.addresses.keys().copied()).chain(waiting).collect();
        let cause_of = |address| {
            let found = || Some(Cause::new(Source::Reading, now, owners.get(&address)?.clone()));
            (address, self.backlog.get(address).is_none().then(|| departures.remove(&address).or_else(found)).flatten())
        };
        self.requeue(all.into_iter().map(cause_of).collect::<Vec<_>>(), desired, now);
        self.backlog.repack();
        repack(&mut self.report.lacking);
        if !self.settings.dry_run {
            self.note_drift(drift, desired);
        }
    }

    /// The applications that answer for addresses which they do not want: leaving ones, and those with upstream's list.
    fn owners(&self, desired: Desired) -> BTreeMap<Ipv4Addr, Vec<Key>> {
        let mut owners = BTreeMap::<_, Vec<Key>>::new();
        for (key, tracked) in desired.state.applications_on(desired.cnf) {
            if tracked.placement.is_leaving() && tracked.placement.cnf().is_some() {
                tracked.addresses().for_each(|address| owners.entry(address).or_default().push(key.clone()));
            }
        }
        for list in self.planner.lists_to_take_over() {
            for (key, _) in namesakes(desired, list) {
                list.addresses.iter().for_each(|&address| owners.entry(address).or_default().push(key.clone()));
            }
        }
        owners
    }

    fn note_drift(&mut self, drift: Drift, desired: Desired) {
        let lost = [drift.lost_rules.as_slice(), &drift.lost_records].concat();
        if lost.is_empty() {
            return;
        }
        warn!(addresses = %some_of(&lost), "{} addresses have lost their rule or record; repairing", lost.len());
        self.settings.counters.repairs.inc_by(lost.len() as u64);
        self.quick_checks.note_loss();
        // The CNF ignores the result of `ip rule`, so a repair is read back.
        self.report.unconfirmed.extend(lost.iter().flat_map(|&address| desired.cnf.applications_of(address)).cloned());
        let mut counts = BTreeMap::<&Key, usize>::new();
        for application in drift.lost_rules.iter().flat_map(|&address| desired.cnf.applications_of(address)) {
            *counts.entry(application).or_default() += 1;
        }
        let notice =
            |(application, addresses): (&Key, _)| Notice::RulesLost { application: application.clone(), addresses };
        self.news.notices.extend(counts.into_iter().map(notice));
    }

    fn advise(&mut self, desired: Desired) {
        let mut advice = self.report.advice.clone();
        advice.generation = Some(self.planner.generation());
        advice.unknown_rules = self.planner.unknown_rules(desired.cnf);
        advice.lists_not_adopted = self.planner.lists_not_adopted().to_vec();
        advice.other_records = self.planner.other_records().take(MOST_OTHER_RECORDS).cloned().collect();
        advice.rules_ahead = self.planner.rules_ahead(desired.cnf);
        let unknown = &advice.unknown_rules;
        if *unknown != self.report.advice.unknown_rules && !unknown.is_empty() {
            let addresses = if self.settings.dry_run { joined(unknown, ",") } else { some_of(unknown) };
            warn!(%addresses, "rules of no known owner are left alone; --prune-cidrs removes them");
        }
        self.news.every_application |= advice != self.report.advice;
        self.report.advice = advice;
    }

    /// Confirms each application for which this reading has found nothing left to do.
    fn confirm(&mut self, desired: Desired, now: Instant) {
        let lacks_rule = |address| self.report.lacking.get(&address).is_some_and(|lack| *lack != Lack::Unsupported);
        if !self.report.is_filled
            && !self.backlog.entries().any(|(address, it)| it.cause.is_bulk && lacks_rule(address))
        {
            (self.report.is_filled, self.news.every_application) = (true, true);
        }
        if self.empty_list(desired, now).is_none() {
            let confirmed = self.confirmable(desired);
            self.report.unconfirmed.retain(|application| !confirmed.contains(application));
            self.evidence.may_own_strays.retain(|application| !confirmed.contains(application));
            if self.settings.dry_run && !confirmed.is_empty() && self.is_settled() {
                info!("nothing more would be written");
            }
            self.news.applications.extend(confirmed);
        }
        self.review.has_confirmable = false;
        self.review.hurry(now);
    }
}

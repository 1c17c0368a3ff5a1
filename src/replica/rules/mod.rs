//! The work that a replica's rules need. It asks the planner about each address that something has happened to, keeps
//! the answer in the backlog, and turns an address's turn into a write.

pub mod backlog;
pub mod backoff;
mod pacing;
mod takeover;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::{Duration, Instant},
};

use backlog::{Backlog, Cause, Place, Source, Wait};
use backoff::Backoff;
use pacing::ListPacing;

use super::{Desired, Job, Jobs, Settings, progress::Progress, scheduler::Class};
use crate::{
    model::{CnfChange, Generation, Key, Lack, Origin, Problem, Reading, Reason, Write},
    plan::{Drift, Evidence, Need, Plan, Purpose, RulePlanner, Step},
};

/// How far into a class to look for addresses that can share a list.
const LOOK_AHEAD: usize = 200;
const EMPTY_LIST_RETRY: Duration = Duration::from_secs(30);

/// What the machine lends to this part for one call.
pub struct Context<'a> {
    pub desired: Desired<'a>,
    pub now: Instant,
    /// Whether a deletion may rely on the last reading.
    pub is_fresh: bool,
    pub jobs: &'a mut Jobs,
    pub progress: &'a mut Progress,
}

pub struct RuleWork {
    pub planner: RulePlanner,
    pub backlog: Backlog,
    pub backoff: Backoff,
    pub pacing: ListPacing,
    settings: Settings,
    /// Departed addresses whose rules we have removed, in case the next reading shows otherwise.
    removed: BTreeMap<Ipv4Addr, Arc<Cause>>,
    /// The addresses of a write that has failed since the last reading. That is counted against them already.
    failed: BTreeSet<Ipv4Addr>,
    empty_list_retry_at: Option<Instant>,
    /// In a dry run, the last reading. The same one again must not undo the writes that were imagined.
    pub dry_reading: Option<Reading>,
}

/// What a reading should show of an address, if the writes to it have had their effect.
struct Expectation {
    address: Ipv4Addr,
    rules: usize,
    is_done: bool,
}

/// The address's next step, and where it belongs until that is taken. Nothing, if it needs nothing.
fn classify(
    plan: &mut Plan,
    backoff: &Backoff,
    address: Ipv4Addr,
    source: Source,
    context: &Context,
) -> Option<(Place, Need)> {
    let need = plan.next_step(address, backoff.avoids_shared_lists(address))?;
    let (purpose, _) = need;
    let place = match plan.evidence(address, need, backoff.failures(address) > 0) {
        _ if context.desired.is_paused() && !purpose.removes_no_rule() => Place::Waiting(Wait::RemovalsToResume),
        _ if backoff.must_wait(address, context.now) => Place::Waiting(Wait::Backoff),
        Evidence::InLastReading if context.is_fresh => Place::Scheduled(Class::ExpiringCleanup),
        Evidence::InLastReading | Evidence::NeedsReading => Place::Waiting(Wait::Reading),
        Evidence::NotNeeded => Place::Scheduled(match purpose {
            Purpose::Steer | Purpose::Restore | Purpose::Adopt if source == Source::Pod => Class::Interactive,
            Purpose::Steer | Purpose::Restore | Purpose::Adopt => Class::Bulk,
            Purpose::Remove | Purpose::Evict => Class::Cleanup,
            Purpose::TakeOver | Purpose::Tidy => Class::Background,
        }),
    };
    Some((place, need))
}

impl RuleWork {
    pub fn new(own_address: IpAddr, settings: Settings) -> Self {
        Self {
            planner: RulePlanner::new(own_address, settings.prune.clone(), settings.max_rules_per_namespace),
            backlog: Backlog::default(),
            backoff: Backoff::default(),
            pacing: ListPacing::default(),
            settings,
            removed: BTreeMap::new(),
            failed: BTreeSet::new(),
            empty_list_retry_at: None,
            dry_reading: None,
        }
    }

    /// Takes a change of the desired state.
    pub fn follow(&mut self, change: &CnfChange, context: &mut Context) {
        let source = if change.origin == Origin::Pod { Source::Pod } else { Source::Edit };
        let mut shared = Cause::new(source, context.now, Vec::new());
        let mut changed = Vec::new();
        for (&address, left) in &change.addresses {
            if shared.left != *left {
                shared = Cause::new(source, context.now, left.clone());
            }
            let earlier = self.backlog.get(address);
            changed
                .push((address, Some(earlier.map_or_else(|| shared.clone(), |earlier| shared.after(&earlier.cause)))));
        }
        self.requeue(changed, context);
        self.recheck_block(context.desired);
    }

    /// Call when what some addresses wait for may have come.
    pub fn wake(&mut self, wait: Wait, context: &mut Context) {
        let waiting = Vec::from_iter(self.backlog.waiting_for(wait).iter().map(|&address| (address, None)));
        if !waiting.is_empty() {
            self.requeue(waiting, context);
        }
    }

    /// Takes a full reading, and looks again at every address.
    pub fn observe(&mut self, reading: Reading, context: &mut Context) -> Drift {
        let (desired, now) = (context.desired, context.now);
        if self.settings.dry_run {
            if self.dry_reading.as_ref() == Some(&reading) {
                self.wake(Wait::Reading, context);
                return Drift::default();
            }
            self.dry_reading = Some(reading.clone());
        }
        let expectations = self.expectations(desired);
        let drift = self.planner.observe(reading, desired.cnf, |list| takeover::decide(desired, list));
        let owners = takeover::assign_owners(&mut self.planner, desired);

        let mut plan = self.planner.plan(desired.cnf);
        self.backoff.forget_settled(now, |address| plan.next_step(address, false).is_none());
        for Expectation { address, rules, is_done } in expectations {
            let has_work = plan.next_step(address, self.backoff.avoids_shared_lists(address)).is_some();
            if has_work && (is_done || self.planner.count_rules(address) > rules) {
                self.backoff.note_no_effect(address, now);
            }
        }

        let mut removed = std::mem::take(&mut self.removed);
        let pending = self.backlog.entries().map(|(address, _)| address).chain(context.progress.reported_addresses());
        let all: BTreeSet<_> =
            self.planner.addresses().chain(desired.cnf.addresses.keys().copied()).chain(pending).collect();
        let with_cause = |address| {
            let of_owners = || Some(Cause::new(Source::Reading, now, owners.get(&address)?.clone()));
            let has_cause = self.backlog.get(address).is_some();
            (address, if has_cause { None } else { removed.remove(&address).or_else(of_owners) })
        };
        self.requeue(all.into_iter().map(with_cause).collect(), context);
        self.backlog.repack();
        self.recheck_block(desired);
        if self.settings.dry_run { Drift::default() } else { drift }
    }

    /// For each address whose writes since the last reading were all confirmed.
    fn expectations(&mut self, desired: Desired) -> Vec<Expectation> {
        let failed = std::mem::take(&mut self.failed);
        let mut plan = self.planner.plan(desired.cnf);
        let expect = |address| {
            // An address can be out of the backlog only because it was waiting for the others in its list.
            let is_done = self.backlog.get(address).is_none()
                && plan.next_step(address, self.backoff.avoids_shared_lists(address)).is_none();
            Expectation { address, rules: self.planner.count_rules(address), is_done }
        };
        self.planner.written().filter(|address| !failed.contains(address)).map(expect).collect()
    }

    /// Asks the planner again about these addresses, and brings the report, the backlog and the scheduler up to date.
    /// An address that is given no cause keeps the one that it has.
    fn requeue(&mut self, mut addresses: Vec<(Ipv4Addr, Option<Arc<Cause>>)>, context: &mut Context) {
        let cnf = context.desired.cnf;
        let let_in = self.planner.apply_limits(addresses.iter().map(|(address, _)| *address), cnf);
        addresses.extend(let_in.into_iter().map(|address| (address, None)));

        let mut plan = self.planner.plan(cnf);
        let found = Cause::new(Source::Reading, context.now, Vec::new());
        for (address, cause) in addresses {
            let known = self.backlog.get(address).map(|entry| entry.cause.clone());
            let cause = cause.or(known).unwrap_or_else(|| found.clone());
            let is_wanted = cnf.desire(address).is_some();
            let was_written = self.planner.was_written(address);

            // Where writes have had no effect, only a reading can show that one has.
            let has_no_effect = self.backoff.problem(address).is_some_and(|it| it.reason == Reason::WritesHaveNoEffect);
            let lack = plan.lack(address).or((has_no_effect && is_wanted).then_some(Lack::NoRule));
            let lack_before = context.progress.set_address(address, lack, plan.obstacle(address), context.desired);
            if lack_before.is_some() && lack.is_none() && is_wanted && was_written && cause.source != Source::Reading {
                self.settings.counters.time_to_steer.observe((context.now - cause.since).as_secs_f64());
            }

            let owner = cnf.applications_of(address).next().or(cause.left.first()).cloned();
            if let Some((place, _)) = classify(&mut plan, &self.backoff, address, cause.source, context) {
                self.backlog.put(address, place, owner, cause, context.jobs);
                continue;
            }
            self.backlog.remove(address, context.jobs);
            if cause.source == Source::Edit && !context.jobs.has_jobs_of(&owner) {
                context.progress.review_soon();
            }
            if was_written && !cause.left.is_empty() {
                self.removed.insert(address, cause);
            }
        }
        context.progress.note_change();
    }

    pub fn awaits_reading(&self, now: Instant) -> bool {
        !self.backlog.waiting_for(Wait::Reading).is_empty() && self.pacing.may_write(now)
    }

    /// The write that uses the address's turn. Nothing, if it had none to make in this class, and has been requeued.
    pub fn take_turn(&mut self, address: Ipv4Addr, class: Class, context: &mut Context) -> Option<(Write, Purpose)> {
        let mut plan = self.planner.plan(context.desired.cnf);
        let Some((purpose, step)) = self.need_in(class, address, &mut plan, context) else {
            self.requeue(vec![(address, None)], context);
            return None;
        };
        let batch = if step == Step::AddToList { self.batch(address, purpose, &mut plan, context) } else { Vec::new() };
        match plan.write(step, batch, context.desired.is_paused()) {
            Ok(Some(write)) => return Some((write, purpose)),
            Ok(None) => self.backlog.remove(address, context.jobs),
            Err(why) => self.pacing.blocked = Some(why),
        }
        None
    }

    /// What the address needs, if that still belongs in this class.
    fn need_in(&self, class: Class, address: Ipv4Addr, plan: &mut Plan, context: &Context) -> Option<Need> {
        let source = self.backlog.get(address)?.cause.source;
        let (place, need) = classify(plan, &self.backoff, address, source, context)?;
        (place == Place::Scheduled(class)).then_some(need)
    }

    /// The addresses that share a list with `first`. New pods come first in it, since its rules are added in order.
    fn batch(&self, first: Ipv4Addr, purpose: Purpose, plan: &mut Plan, context: &Context) -> Vec<Ipv4Addr> {
        let room = plan.list_room(purpose).min(self.backoff.list_room(first));
        let classes: &[_] =
            if purpose.removes_no_rule() { &[Class::Interactive, Class::Bulk] } else { &[Class::Cleanup] };
        let mut batch = Vec::new();
        for &class in classes {
            for job in context.jobs.upcoming(class, LOOK_AHEAD) {
                if let Job::RulesOf(address) = job
                    && batch.len() < room
                    && self.backoff.failures(address) == self.backoff.failures(first)
                    && self.need_in(class, address, plan, context) == Some((purpose, Step::AddToList))
                {
                    batch.push(address);
                }
            }
        }
        if !batch.contains(&first) {
            batch.truncate(room.saturating_sub(1));
            batch.push(first);
        }
        batch
    }

    /// The list that a lists-only CNF is owed, since its last one has just been deleted.
    pub fn take_owed_list(&mut self, desired: Desired) -> Option<Write> {
        if !std::mem::take(&mut self.pacing.owes_list) {
            return None;
        }
        self.planner.plan(desired.cnf).write(Step::ReplaceList, Vec::new(), desired.is_paused()).ok()?
    }

    /// The deletion of a list that names no address, and so is in no address's job.
    pub fn empty_list(&self, desired: Desired, now: Instant) -> Option<Write> {
        let may_delete = !desired.is_paused() && self.empty_list_retry_at.is_none_or(|at| now >= at);
        self.planner.empty_list().filter(|_| may_delete).cloned().map(Write::DeleteList)
    }

    /// A lists-only CNF stays blocked for as long as it needs a write that cannot be made.
    fn recheck_block(&mut self, desired: Desired) {
        if self.pacing.blocked.is_some() {
            let write = self.planner.plan(desired.cnf).write(Step::ReplaceList, Vec::new(), desired.is_paused());
            self.pacing.blocked = write.err().filter(|_| !self.backlog.is_empty());
        }
    }

    /// The applications that the write's addresses are in, or have just left.
    pub fn applications_of<'a>(&'a self, write: &'a Write, desired: Desired<'a>) -> BTreeSet<&'a Key> {
        let of_address = |&address: &Ipv4Addr| {
            let left = self.backlog.get(address).into_iter().flat_map(|entry| &entry.cause.left);
            desired.cnf.applications_of(address).chain(left)
        };
        write.addresses().iter().flat_map(of_address).collect()
    }

    pub fn confirm_write(&mut self, write: &Write, context: &mut Context) {
        if self.settings.dry_run {
            self.planner.assume(write);
        } else {
            self.planner.confirm(write);
        }
        // An address that has failed before counts as mended only once a reading shows it.
        for &address in write.addresses().iter().filter(|&&address| self.backoff.problem(address).is_some()) {
            context.progress.unconfirm(context.desired.cnf.applications_of(address));
        }
        if context.progress.report().is_read {
            self.requeue(write.addresses().iter().map(|&address| (address, None)).collect(), context);
        }
    }

    /// The write may have been made in full, in part or not at all, so a reading must come next.
    pub fn fail_write(&mut self, write: &Write, problem: &Problem, took: Duration, now: Instant) {
        // A list of upstream's can name an address several times, and one failure counts once.
        self.failed = write.addresses().iter().copied().collect();
        for &address in &self.failed {
            self.backoff.note_failure(address, problem, took, now);
        }
        self.pacing.owes_list = false;
        if write.addresses().is_empty() {
            self.empty_list_retry_at = Some(now + EMPTY_LIST_RETRY);
        }
    }

    pub fn is_lists_only(&self) -> bool {
        self.planner.generation() == Generation::ListsOnly
    }
}

//! Chooses the next request.

use std::{
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use super::{Action, Desired, Machine, backlog::Class, filing::Circumstances};
use crate::{
    model::Write,
    plan::{Need, Plan, Purpose, Step},
};

/// How far into a class to look for addresses that can share a list.
const LOOK_AHEAD: usize = 200;
const EMPTY_LIST_RETRY: Duration = Duration::from_secs(30);

/// An action, and for a write its class and purpose.
type Choice = (Action, Option<(Class, Purpose)>);

/// Holds some writes back.
pub struct Pacing {
    /// A lists-only CNF's list has been deleted, so nothing may come before making it again.
    pub owes_list: bool,
    /// No pod has a rule while that list is replaced, so it then stands for twice as long as the replacement took.
    pub rest_until: Instant,
    list_deletion_took: Duration,
    /// A lists-only CNF does not show its kernel, so a write that its start-up flushed would be lost unseen.
    pub awaits_start_up: bool,
    empty_list_at: Instant,
}

impl Pacing {
    pub fn new(now: Instant) -> Self {
        let list_deletion_took = Duration::ZERO;
        Self { owes_list: false, rest_until: now, list_deletion_took, awaits_start_up: false, empty_list_at: now }
    }

    pub fn note_list_write(&mut self, write: &Write, took: Duration, now: Instant) {
        self.owes_list = matches!(write, Write::DeleteList(_));
        match self.owes_list {
            true => self.list_deletion_took = took,
            false => self.rest_until = now + (std::mem::take(&mut self.list_deletion_took) + took) * 2,
        }
    }

    pub fn note_failure(&mut self, write: &Write, now: Instant) {
        self.owes_list = false;
        if write.addresses().is_empty() {
            self.empty_list_at = now + EMPTY_LIST_RETRY;
        }
    }
}

impl Machine {
    pub(super) fn choose(&mut self, desired: Desired, now: Instant) -> Option<Choice> {
        if std::mem::take(&mut self.pacing.owes_list) && self.link.is_open {
            let list = self.planner.plan(desired.cnf).write(Step::ReplaceList, Vec::new(), desired.is_paused());
            if let Ok(Some(list)) = list {
                return Some(self.begin(list, Class::Fill, Purpose::Steer));
            }
        }
        if self.is_stopping || Some(now) < self.link.retry_at {
            return None;
        }
        if !self.link.is_open || self.schedule.is_distrusted() {
            // A route's record must be put straight after it was read.
            self.routes.abandon_round();
        }
        if !self.link.is_open {
            self.link.has_new_secrets = false;
            return Some((Action::Connect, None));
        }
        if self.schedule.is_distrusted() {
            return Some((Action::Read, None));
        }
        if let Some(list) = self.empty_list(desired, now).filter(|_| self.schedule.is_fresh(now)) {
            return Some(self.begin(list, Class::Upkeep, Purpose::Tidy));
        }
        if let Some(action) = self.route_action(self.backlog.has(Class::Arrival)) {
            return Some((action, None));
        }
        if self.schedule.is_readings_turn(now) && self.wants_reading(now) {
            return Some(self.read_or_reconnect());
        }
        self.choose_write(desired, now).or_else(|| {
            self.find_confirmable(desired);
            (self.link.has_new_secrets || self.wants_reading(now)).then(|| self.read_or_reconnect())
        })
    }

    /// The deletion of a list that names no address.
    pub(super) fn empty_list(&self, desired: Desired, now: Instant) -> Option<Write> {
        let list = self.planner.empty_list().filter(|_| !desired.is_paused() && now >= self.pacing.empty_list_at)?;
        Some(Write::DeleteList(list.clone()))
    }

    /// A lists-only CNF stays blocked for as long as it needs a write that cannot be made.
    pub(super) fn recheck_block(&mut self, desired: Desired) {
        if self.link.blocked.is_some() {
            let write = self.planner.plan(desired.cnf).write(Step::ReplaceList, Vec::new(), desired.is_paused());
            self.link.blocked = write.err().filter(|_| !self.backlog.is_empty());
        }
    }

    fn wants_reading(&self, now: Instant) -> bool {
        let awaits_evidence = self.backlog.has(Class::Unverified) && self.may_write(now);
        now >= self.schedule.check_at() || self.review.has_confirmable || awaits_evidence
    }

    fn read_or_reconnect(&mut self) -> Choice {
        (if std::mem::take(&mut self.link.has_new_secrets) { Action::Connect } else { Action::Read }, None)
    }

    fn may_write(&self, now: Instant) -> bool {
        now >= self.pacing.rest_until && !self.pacing.awaits_start_up && self.link.blocked.is_none()
    }

    fn choose_write(&mut self, desired: Desired, now: Instant) -> Option<Choice> {
        // Each round writes, or requeues an address whose class no longer holds.
        while self.may_write(now) {
            let (class, address) =
                self.shares.order().find_map(|class| Some((class, self.backlog.of(class).next()?)))?;
            let mut plan = self.planner.plan(desired.cnf);
            let Some(need @ (purpose, step)) = self.need_in(class, address, &mut plan, desired, now) else {
                self.requeue([(address, None)], desired, now);
                continue;
            };
            let batch =
                if step == Step::AddToList { self.batch(address, need, &mut plan, desired, now) } else { Vec::new() };
            match plan.write(step, batch, desired.is_paused()) {
                Ok(Some(write)) => {
                    self.backlog.serve(address);
                    return Some(self.begin(write, class, purpose));
                }
                Ok(None) => self.backlog.remove(address),
                Err(why) => self.link.blocked = Some(why),
            }
        }
        None
    }

    /// What the address needs, if that still belongs in this class.
    fn need_in(
        &self,
        class: Class,
        address: Ipv4Addr,
        plan: &mut Plan,
        desired: Desired,
        now: Instant,
    ) -> Option<Need> {
        let is_fresh = self.schedule.is_fresh(now);
        let circumstances = Circumstances { backoff: &self.backoff, is_paused: desired.is_paused(), is_fresh, now };
        let (present, need) = circumstances.classify(plan, address, self.backlog.get(address)?.cause.source)?;
        (present == class).then_some(need)
    }

    /// The addresses that share a list with `first`. New pods come first in it, since its rules are added in order.
    fn batch(&self, first: Ipv4Addr, need: Need, plan: &mut Plan, desired: Desired, now: Instant) -> Vec<Ipv4Addr> {
        let room = plan.list_room(need.0).min(self.backoff.list_room(first));
        let classes = Class::RUNNABLE.into_iter().filter(|class| match class {
            Class::Arrival | Class::Fill => need.0.only_adds(),
            _ => !need.0.only_adds(),
        });
        let waiting = classes.flat_map(|class| self.backlog.of(class).take(LOOK_AHEAD).map(move |it| (class, it)));
        let mut batch: Vec<_> = waiting
            .filter(|&(_, address)| self.backoff.attempts(address) == self.backoff.attempts(first))
            .filter(|&(class, address)| self.need_in(class, address, plan, desired, now) == Some(need))
            .map(|(_, address)| address)
            .take(room)
            .collect();
        if !batch.contains(&first) {
            batch.truncate(room.saturating_sub(1));
            batch.push(first);
        }
        batch
    }

    fn begin(&mut self, write: Write, class: Class, purpose: Purpose) -> Choice {
        if !self.settings.dry_run {
            self.planner.begin(&write);
            self.quick_checks.note_write(&write);
        }
        (Action::Write(write), Some((class, purpose)))
    }
}

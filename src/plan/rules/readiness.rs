//! Whether an address has its rules, which is what gates and status go by, and if it cannot get them, why.

use std::net::Ipv4Addr;

use super::{
    limits::{Limit, Usage},
    next_step::{Goal, Plan},
};
use crate::model::{Desire, Generation, Lack, Pin, Pinned, Rule, Write};

/// Why no write of ours will give an address exactly its rules.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// They would take its namespace past `--max-rules-per-namespace`.
    NamespaceLimit,
    /// With them the replica would hold more than can be read back.
    ReplicaFull,
    /// It has a rule with no record that we could not claim.
    DoubtfulRule(Rule),
    /// They would override rules that are kept for another of its applications.
    KeptRules,
}

impl Plan<'_> {
    /// Nothing, if the address is not wanted, or has exactly its rules however the write in flight ends.
    pub fn lack(&self, address: Ipv4Addr) -> Option<Lack> {
        let observed = self.observed;
        let goal = self.desired_goal(address);
        let has_its_rules = match goal {
            Goal::Nothing => return None,
            Goal::AsItIs if self.needs_newer_cnf(address) => return Some(Lack::Unsupported),
            Goal::AsItIs => observed.steers(address) || observed.has_range_rule(address),
            Goal::Plain => observed.steers(address) && !observed.has_range_rule(address),
            Goal::Ranges(ranges) => {
                let difference = self.compare(address, ranges);
                difference.first_incomplete.is_none()
                    && difference.last_leftover.is_none()
                    && (!observed.has_plain_rule(address) || observed.is_foreign(address))
            }
            Goal::AtLeast(ranges) => {
                let beside = self.beside_kept(address, ranges);
                !beside.has_conflict && self.compare(address, &beside.free).first_incomplete.is_none()
            }
        };
        let is_certain = !self.is_unproven(address)
            && !self.may_be_diverted(address)
            && !self.may_be_changed_by_unsettled_write(address, goal);
        if has_its_rules && is_certain {
            None
        } else if observed.has_any_rule(address) {
            Some(Lack::OtherRules)
        } else {
            Some(Lack::NoRule)
        }
    }

    pub fn obstacle(&self, address: Ipv4Addr) -> Option<Obstacle> {
        let goal = self.desired_goal(address);
        if goal == Goal::Nothing {
            return None;
        }
        if let Some(waiter) = self.planner.limits.waiter(address) {
            return Some(match waiter.limit {
                Limit::Namespace => Obstacle::NamespaceLimit,
                Limit::Readable => Obstacle::ReplicaFull,
            });
        }
        if let Some(&rule) = self.observed.doubtful.get(&address) {
            return Some(Obstacle::DoubtfulRule(rule));
        }
        if matches!(goal, Goal::AtLeast(ranges) if self.beside_kept(address, ranges).has_conflict) {
            return Some(Obstacle::KeptRules);
        }
        let cannot_claim =
            self.planner.limits.is_full(&self.observed.size) && self.observed.has_unrecorded_rule(address);
        cannot_claim.then_some(Obstacle::ReplicaFull)
    }

    /// What the address has and asks for, as the limits count it.
    pub(super) fn usage(&self, address: Ipv4Addr) -> Usage {
        let held = self.observed.count_rules(address);
        let (wanted, missing) = match self.desired_goal(address) {
            Goal::Nothing => (0, 0),
            Goal::AsItIs => (held, 0),
            Goal::Plain => {
                let has_rule = self.observed.has_plain_rule(address) || self.observed.steers(address);
                (1, usize::from(!has_rule))
            }
            Goal::Ranges(ranges) => (ranges.len(), self.compare(address, ranges).missing),
            Goal::AtLeast(ranges) => {
                let missing = self.compare(address, &self.beside_kept(address, ranges).free).missing;
                (held + missing, missing)
            }
        };
        let tenant = self.cnf.addresses.get(&address).and_then(|demand| demand.tenant().cloned());
        Usage { address, tenant, held, wanted, missing }
    }

    fn needs_newer_cnf(&self, address: Ipv4Addr) -> bool {
        self.observed.generation == Generation::ListsOnly && self.cnf.desire(address) != Some(&Desire::Keep)
    }

    /// Whether a packet could meet a doubtful rule. One that comes after a plain rule is never reached.
    fn may_be_diverted(&self, address: Ipv4Addr) -> bool {
        let Some(doubtful) = self.observed.doubtful.get(&address) else { return false };
        self.observed.rules(address).first().is_none_or(|&plain| doubtful.priority <= plain)
    }

    /// A write that was right when it began can be wrong by now, as when a new pod has inherited its address.
    fn may_be_changed_by_unsettled_write(&self, address: Ipv4Addr, goal: Goal) -> bool {
        let Some(write) = &self.planner.since_reading.unsettled else { return false };
        let mentions = write.addresses().iter().filter(|&&named| named == address).count();
        if mentions == 0 {
            return false;
        }
        let has_plain_rule = self.observed.has_plain_rule(address) || self.observed.steers(address);
        let is_last_plain_rule = has_plain_rule && self.observed.rules(address).len() <= mentions;
        match *write {
            Write::AddPin(Pin { target: Pinned::Range(slot, table), .. }) => {
                !matches!(goal, Goal::Ranges(ranges) if ranges.contains(&(slot.destination, table)))
            }
            Write::DeletePin(Pin { target: Pinned::Range(slot, _), .. }) => {
                self.observed.slots.get(&slot).is_some_and(|content| content.has_rule)
            }
            Write::AddList(_) | Write::AddPin(_) => !has_plain_rule,
            Write::DeletePin(Pin { target: Pinned::Plain(rule), .. }) => {
                is_last_plain_rule && self.observed.taken_by(rule).is_some()
            }
            Write::DeleteList(_) => is_last_plain_rule,
        }
    }
}

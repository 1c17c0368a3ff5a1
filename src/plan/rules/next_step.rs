//! What one address needs next, and whether that write is safe without another reading.

use std::{collections::BTreeMap, net::Ipv4Addr};

use super::{
    Blocked, LIST_SIZE, RulePlanner,
    memory::Memory,
    observed::{ListId, Observed},
    plain::{PIN_PRIORITY, PlainState},
    ranges::{NO_RANGES, Ranges},
};
use crate::model::{Cnf, Desire, Generation, Pin, Pinned, PlainRule, Write};

/// The CNF's start-up ends by adding two rules with no priority. At 0 they would land in the wrong order.
const KEPT_FOR_START_UP: u32 = 4;

/// Why a write is made. To claim a rule is to make a record for it that adds nothing, since the rule is there already.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Purpose {
    /// Gives a wanted address a rule.
    Steer,
    /// Deletes a record whose rules are lost, so that they can be added again.
    Restore,
    /// Claims a wanted rule that has no record.
    Adopt,
    /// Removes rules or records that are not wanted.
    Remove,
    /// Claims an unwanted rule, so that deleting the claim removes that rule alone.
    Evict,
    /// Replaces a list of upstream's.
    TakeOver,
    /// Leaves a wanted address with one plain rule, ahead of strongSwan's and behind other people's exceptions.
    Tidy,
}

impl Purpose {
    /// Such a write goes on while removals are paused. `Restore` deletes only a record whose rule is gone already.
    pub fn removes_no_rule(self) -> bool {
        matches!(self, Self::Steer | Self::Restore | Self::Adopt)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Put the address in a new list, with others that have the same need.
    AddToList,
    DeleteList(ListId),
    AddPin(Pinned),
    DeletePin(Pin),
    /// Delete a lists-only CNF's one list, or make it again.
    ReplaceList,
    /// Only a reading can tell what is left to do.
    Read,
}

pub type Need = (Purpose, Step);

/// Whether a step relies on rules being where the observed state has them, and what shows that they are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    /// The step could do no harm even if the replica has changed since it was read.
    NotNeeded,
    /// The last reading showed them. That counts only while the reading is fresh.
    InLastReading,
    /// They have been written since, and the CNF confirms writes that have no effect.
    NeedsReading,
}

/// What an address should have.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Goal<'a> {
    Nothing,
    /// The rules that it has, and no other.
    AsItIs,
    /// One rule, which sends all of its traffic to table 40.
    Plain,
    Ranges(Ranges<'a>),
    /// The rules that it has, and rules for these ranges wherever those would override none of them.
    AtLeast(Ranges<'a>),
}

/// The desired state beside the observed state, to ask about one address at a time. It changes neither.
pub struct Plan<'a> {
    pub(super) planner: &'a RulePlanner,
    pub(super) observed: &'a Observed,
    pub(super) memory: &'a Memory,
    pub(super) cnf: &'a Cnf,
    /// Each address of a list asks the same questions about it, so the answers are cached.
    pub(super) deletable: BTreeMap<ListId, bool>,
    pub(super) mentions: BTreeMap<ListId, BTreeMap<Ipv4Addr, usize>>,
    list_evidence: BTreeMap<ListId, Evidence>,
}

impl<'a> Plan<'a> {
    pub(super) fn new(planner: &'a RulePlanner, cnf: &'a Cnf) -> Self {
        Self {
            planner,
            observed: &planner.observed,
            memory: &planner.memory,
            cnf,
            deletable: BTreeMap::new(),
            mentions: BTreeMap::new(),
            list_evidence: BTreeMap::new(),
        }
    }

    /// The one step that brings the address nearer to its goal. Nothing, if it is there or can get no nearer.
    ///
    /// No sequence of steps is stored: after each write the caller asks again, so a crash loses no plan. What is
    /// missing is added first, the narrowest range first. What is left over is then removed, the rule that the kernel
    /// tries last first. So after each step, every packet goes either the way that it went before or the way that it
    /// should (see `ranges`). A rule that no packet reaches may go early, to free its slot. A lists-only CNF cannot
    /// keep this promise.
    ///
    /// `avoid_shared_lists` is for an address whose writes keep failing. It then leaves alone any list that names other
    /// addresses too, in case the CNF refuses one of those.
    pub fn next_step(&mut self, address: Ipv4Addr, avoid_shared_lists: bool) -> Option<Need> {
        let goal = self.goal(address);
        if self.observed.generation == Generation::ListsOnly {
            return self.next_step_in_one_list(address, goal);
        }
        let plain = PlainState::new(self.observed, address, avoid_shared_lists);
        let need = match goal {
            Goal::Nothing if self.has_no_known_owner(address) => None,
            Goal::Nothing => self.remove_leftovers(&plain, &self.compare(address, NO_RANGES)),
            Goal::AsItIs => self.take_over(&plain),
            Goal::Plain => self
                .add_plain_rule(&plain)
                .or_else(|| self.remove_from_slots(address, &self.compare(address, NO_RANGES)))
                .or_else(|| self.tidy(&plain)),
            Goal::Ranges(ranges) => {
                let difference = self.compare(address, ranges);
                match difference.first_incomplete {
                    Some((range, table)) => self.add_range_rule(address, range, table),
                    None => self.remove_leftovers(&plain, &difference),
                }
            }
            Goal::AtLeast(ranges) => self.add_beside_kept_rules(address, ranges).or_else(|| self.take_over(&plain)),
        };
        let need = need.filter(|&need| self.has_room_for(need));
        let is_addition = need.is_some_and(|(purpose, _)| purpose.removes_no_rule());
        if self.is_unproven(address) && !is_addition {
            // A claim of unknown effect is confirmed first. As part of adopting, a pause does not hold the reading up.
            return Some((Purpose::Adopt, Step::Read));
        }
        need
    }

    /// The goal that the limits leave the address.
    pub(super) fn goal(&self, address: Ipv4Addr) -> Goal<'a> {
        match self.planner.limits.waiter(address) {
            Some(waiter) if waiter.has_only_stale_rules => Goal::Nothing,
            Some(_) => Goal::AsItIs,
            None => self.desired_goal(address),
        }
    }

    pub(super) fn desired_goal(&self, address: Ipv4Addr) -> Goal<'a> {
        // A pod that seems to have the replica's own address is long gone, and its rule would steer the CNF's traffic.
        let desire = self.cnf.desire(address).filter(|_| !self.memory.is_own_address(address));
        match desire {
            None => Goal::Nothing,
            Some(Desire::Keep) => Goal::AsItIs,
            Some(Desire::SteerIfUntouched(paths)) if paths.is_plain() && !self.observed.has_range_rule(address) => {
                Goal::Plain
            }
            Some(Desire::Steer(paths)) if paths.is_plain() => Goal::Plain,
            // An application that asks for more than this CNF can do must not cost another its rule.
            Some(_) if self.observed.generation == Generation::ListsOnly => {
                if self.cnf.has_plain_intent(address) {
                    Goal::Plain
                } else {
                    Goal::AsItIs
                }
            }
            Some(Desire::Steer(paths)) => Goal::Ranges(paths.entries()),
            Some(Desire::SteerIfUntouched(paths)) => Goal::AtLeast(paths.entries()),
        }
    }

    /// Whether nothing shows the address's rules to be ours, and `--prune-cidrs` does not cover them.
    pub(super) fn has_no_known_owner(&self, address: Ipv4Addr) -> bool {
        let is_removable =
            self.observed.is_recorded(address) || self.memory.ours.contains(&address) || self.memory.is_pruned(address);
        !is_removable && self.cnf.desire(address).is_none() && !self.observed.is_foreign(address)
    }

    /// Whether a write has met a rule of the address whose table was unknown, and no reading has shown the result.
    pub(super) fn is_unproven(&self, address: Ipv4Addr) -> bool {
        self.planner.since_reading.unproven.contains(&address)
    }

    /// A full replica gets no further pin, but for a rule that the limits have let in or a claim that is soon deleted.
    fn has_room_for(&self, (purpose, step): Need) -> bool {
        let is_extra_pin = matches!(step, Step::AddPin(_)) && !matches!(purpose, Purpose::Steer | Purpose::Evict);
        !is_extra_pin || !self.planner.limits.is_full(&self.observed.size)
    }

    /// How many addresses may go in one list for this purpose. With 0, a plain rule goes in a pin.
    pub fn list_room(&self, purpose: Purpose) -> usize {
        if purpose != Purpose::Steer {
            return LIST_SIZE;
        }
        let landing = self.observed.next_priority();
        let would_land_well = self.observed.exception.is_none() && landing < PIN_PRIORITY;
        let is_starting = !self.planner.is_replica_ready && !self.observed.has_own_rule;
        if self.observed.generation != Generation::Uci || !would_land_well {
            0
        } else if is_starting && landing > 0 {
            LIST_SIZE.min(landing.saturating_sub(KEPT_FOR_START_UP) as usize)
        } else {
            LIST_SIZE
        }
    }

    /// The write for a step, if it has one. `batch` is the addresses of a new list.
    pub fn write(&self, step: Step, batch: Vec<Ipv4Addr>, is_paused: bool) -> Result<Option<Write>, Blocked> {
        Ok(Some(match step {
            Step::AddToList => Write::AddList(self.observed.new_list(batch)),
            Step::DeleteList(id) => Write::DeleteList(self.observed.list(id).clone()),
            Step::AddPin(target) => Write::AddPin(self.observed.new_pin(target)),
            Step::DeletePin(pin) => Write::DeletePin(pin),
            Step::ReplaceList => return self.replace_list(is_paused),
            Step::Read => return Ok(None),
        }))
    }

    /// What the step relies on. `has_failed` is for an address whose last write failed or had no effect: its rule may
    /// be for another table, which shows only in a reading between the claim and the deletion.
    pub fn evidence(&mut self, address: Ipv4Addr, (purpose, step): Need, has_failed: bool) -> Evidence {
        let needs_new_reading_if =
            |is_outdated: bool| if is_outdated { Evidence::NeedsReading } else { Evidence::InLastReading };
        let is_written = self.planner.was_written(address);
        match step {
            Step::Read => Evidence::NeedsReading,
            Step::ReplaceList => needs_new_reading_if(self.planner.written().next().is_some()),
            Step::DeleteList(_) | Step::DeletePin(_) if has_failed && is_written => Evidence::NeedsReading,
            Step::DeleteList(id) => self.evidence_for_list(id),
            Step::DeletePin(Pin { target: Pinned::Plain(rule), .. }) if self.could_take_needed_rule(rule) => {
                needs_new_reading_if(is_written)
            }
            // The last reading showed this slot empty, and rules that were added since are in other slots.
            Step::DeletePin(Pin { target: Pinned::Range(..), .. }) if purpose == Purpose::Restore => {
                Evidence::InLastReading
            }
            // The rules that take over from this one must be there. Deleting other leftovers does not touch them.
            Step::DeletePin(Pin { target: Pinned::Range(..), .. }) if self.goal(address) != Goal::Nothing => {
                needs_new_reading_if(self.planner.was_added(address))
            }
            // If the rule has gone meanwhile, this claim would add one, perhaps for a table that it never had.
            Step::AddPin(Pinned::Range(slot, _))
                if purpose == Purpose::Evict && self.observed.slots[&slot].table.is_none() =>
            {
                needs_new_reading_if(is_written)
            }
            Step::AddToList | Step::AddPin(_) | Step::DeletePin(_) => Evidence::NotNeeded,
        }
    }

    fn evidence_for_list(&mut self, id: ListId) -> Evidence {
        if let Some(&known) = self.list_evidence.get(&id) {
            return known;
        }
        let list = self.observed.list(id);
        let is_harmless = self.observed.generation == Generation::Uci
            && list.name.is_ours()
            && !list.addresses.iter().any(|&address| self.could_take_needed_rule(PlainRule::lowest_of(address)));
        let evidence = if is_harmless {
            Evidence::NotNeeded
        } else if list.addresses.iter().any(|&address| self.planner.was_written(address)) {
            Evidence::NeedsReading
        } else {
            Evidence::InLastReading
        };
        self.list_evidence.insert(id, evidence);
        evidence
    }

    /// Whether deleting the pin, or a list, could take a rule that must stay if the kernel is not as observed.
    fn could_take_needed_rule(&self, pin: PlainRule) -> bool {
        let must_keep_a_rule = self.goal(pin.address) != Goal::Nothing || self.observed.is_foreign(pin.address);
        self.observed.lowest_at_risk(pin).is_some() || must_keep_a_rule && self.observed.taken_by(pin).is_some()
    }
}

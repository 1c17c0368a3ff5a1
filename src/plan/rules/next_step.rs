//! What one address needs next, and whether that write is safe on belief alone.

use std::{collections::BTreeMap, net::Ipv4Addr};

use ipnet::Ipv4Net;

use super::{
    Blocked, LIST_SIZE, RulePlanner,
    memory::Memory,
    observed::{ListId, Observed},
    plain::{Entry, HOME},
};
use crate::model::{Cnf, Desire, Generation, Lack, Pin, RangePin, Table, Write};

/// The CNF's start-up ends by adding two rules with no priority. At 0 they would land in the wrong order.
const KEPT_FOR_START_UP: u32 = 4;

/// Why a write is made.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Purpose {
    /// Gives a wanted address a rule.
    Steer,
    /// Clears a record whose rules are lost, so that they can be added again.
    Restore,
    /// Gives a wanted address's rule a record.
    Adopt,
    /// Removes rules or records that are not wanted.
    Remove,
    /// Claims such a rule, so that it can be removed alone.
    Evict,
    /// Replaces a list of upstream's.
    TakeOver,
    /// Leaves a wanted address with one plain rule, ahead of strongSwan's and behind other people's exceptions.
    Tidy,
}

impl Purpose {
    /// Whether it goes on while removals are paused.
    pub fn only_adds(self) -> bool {
        matches!(self, Self::Steer | Self::Restore | Self::Adopt)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Put the address in a new list, with others that have the same need.
    AddToList,
    DeleteList(ListId),
    Pin(Pin),
    Unpin(Pin),
    AddRange(RangePin),
    DeleteRange(RangePin),
    /// Delete a lists-only CNF's one list, or make it again.
    ReplaceList,
    /// Only a reading can tell what is left to do.
    Read,
}

pub type Need = (Purpose, Step);

/// What an address should have.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Goal<'a> {
    Nothing,
    AsItIs,
    Plain,
    /// Narrowest first.
    Ranges(&'a [(Ipv4Net, Table)]),
}

/// Holds for as long as nothing changes, and remembers what it has worked out about each list.
pub struct Plan<'a> {
    pub(super) observed: &'a Observed,
    pub(super) memory: &'a Memory,
    pub(super) cnf: &'a Cnf,
    planner: &'a RulePlanner,
    pub(super) deletable: BTreeMap<ListId, bool>,
    pub(super) mentions: BTreeMap<ListId, BTreeMap<Ipv4Addr, usize>>,
    evidence: BTreeMap<ListId, Option<bool>>,
}

impl<'a> Plan<'a> {
    pub(super) fn new(planner: &'a RulePlanner, cnf: &'a Cnf) -> Self {
        let (deletable, mentions, evidence) = Default::default();
        Self { observed: &planner.observed, memory: &planner.memory, cnf, planner, deletable, mentions, evidence }
    }

    /// An address that goes `alone` deletes no list, in case it is another address in it that the CNF refuses.
    pub fn next_step(&mut self, address: Ipv4Addr, alone: bool) -> Option<Need> {
        let goal = self.goal(address);
        if self.observed.generation == Generation::ListsOnly {
            return self.need_in_one_list(address, goal);
        }
        let entry = Entry::new(self.observed, address, alone);
        match goal {
            Goal::AsItIs => self.take_over(&entry),
            Goal::Nothing if self.is_unknown(address) => None,
            Goal::Nothing => self.retire(&entry, &[]),
            Goal::Ranges(ranges) => match self.complete(address, ranges) {
                Err(need) => need,
                Ok(()) => self.retire(&entry, ranges),
            },
            Goal::Plain => {
                self.establish(&entry).or_else(|| self.clear_slot(address, &[])).or_else(|| self.tidy(&entry))
            }
        }
    }

    /// Nothing, if the address is not wanted or has exactly its rules.
    pub fn lack(&self, address: Ipv4Addr) -> Option<Lack> {
        let observed = self.observed;
        let is_steered = match self.goal(address) {
            Goal::Nothing => true,
            Goal::AsItIs if self.is_unsupported(address) => return Some(Lack::Unsupported),
            Goal::AsItIs => observed.steers(address) || observed.has_range_rule(address),
            Goal::Plain => observed.steers(address) && !observed.has_range_rule(address),
            Goal::Ranges(ranges) => {
                self.complete(address, ranges).is_ok()
                    && self.last_leftover(address, ranges).is_none()
                    && (!observed.has_rule(address) || observed.is_foreign(address))
            }
        };
        (!is_steered).then(|| if observed.has_any_rule(address) { Lack::OtherRules } else { Lack::NoRule })
    }

    /// How many addresses may go in one list for this purpose.
    pub fn list_room(&self, purpose: Purpose) -> usize {
        let (observed, next) = (self.observed, self.observed.next_priority());
        let is_starting = !self.planner.is_ready && !observed.has_own_rule;
        match purpose {
            Purpose::Steer
                if observed.generation != Generation::Uci || observed.exception.is_some() || next >= HOME =>
            {
                0
            }
            Purpose::Steer if is_starting && next > 0 => LIST_SIZE.min(next.saturating_sub(KEPT_FOR_START_UP) as usize),
            _ => LIST_SIZE,
        }
    }

    /// Nothing, if there is nothing to write.
    pub fn write(&self, step: Step, batch: Vec<Ipv4Addr>, is_paused: bool) -> Result<Option<Write>, Blocked> {
        Ok(Some(match step {
            Step::AddToList => Write::AddList(self.observed.new_list(batch)),
            Step::DeleteList(id) => Write::DeleteList(self.observed.list(id).clone()),
            Step::Pin(pin) => Write::AddPin(pin),
            Step::Unpin(pin) => Write::DeletePin(pin),
            Step::AddRange(pin) => Write::AddRange(pin),
            Step::DeleteRange(pin) => Write::DeleteRange(pin),
            Step::ReplaceList => return self.replace_list(is_paused),
            Step::Read => return Ok(None),
        }))
    }

    /// Nothing, if the step could do no harm even if the replica has changed since it was read. Otherwise, whether the
    /// last reading came after every write to the addresses that are at stake.
    pub fn is_shown_safe_by_reading(&mut self, address: Ipv4Addr, step: Step) -> Option<bool> {
        let (observed, written) = (self.observed, &self.planner.written);
        let relies_on_belief = match step {
            Step::Read => return Some(false),
            Step::AddToList | Step::Pin(_) => false,
            Step::AddRange(pin) => pin.is_guess,
            Step::DeleteRange(pin) => !pin.is_guess && self.goal(address) != Goal::Nothing,
            Step::Unpin(pin) => self.is_at_stake(pin),
            Step::ReplaceList => return Some(written.is_empty()),
            Step::DeleteList(id) => {
                if let Some(&known) = self.evidence.get(&id) {
                    return known;
                }
                let list = observed.list(id);
                let relies = observed.generation != Generation::Uci
                    || !list.name.is_ours()
                    || list.addresses.iter().any(|&address| self.is_at_stake(Pin { address, priority: 0 }));
                let evidence = relies.then(|| !list.addresses.iter().any(|address| written.contains(address)));
                return *self.evidence.entry(id).or_insert(evidence);
            }
        };
        relies_on_belief.then(|| !written.contains(&address))
    }

    pub(super) fn is_unknown(&self, address: Ipv4Addr) -> bool {
        let is_removable = self.observed.is_recorded(address)
            || self.memory.ours.contains(&address)
            || self.planner.prune.iter().any(|range| range.contains(&address));
        !is_removable && self.cnf.desire(address).is_none() && !self.observed.is_foreign(address)
    }

    pub(super) fn goal(&self, address: Ipv4Addr) -> Goal<'a> {
        let (paths, is_frozen) = match self.cnf.desire(address) {
            None => return Goal::Nothing,
            Some(Desire::Keep) => return Goal::AsItIs,
            Some(Desire::Steer(paths)) => (paths, false),
            Some(Desire::SteerIfUntouched(paths)) => (paths, true),
        };
        match paths.is_plain() {
            true if is_frozen && self.observed.has_range_rule(address) => Goal::AsItIs,
            true => Goal::Plain,
            // An application that asks for more than this CNF can do must not cost another its rule.
            false if self.observed.generation == Generation::ListsOnly => match self.cnf.has_plain_intent(address) {
                true => Goal::Plain,
                false => Goal::AsItIs,
            },
            false if is_frozen && !self.is_on_its_way(address, paths.entries()) => Goal::AsItIs,
            false => Goal::Ranges(paths.entries()),
        }
    }

    fn is_unsupported(&self, address: Ipv4Addr) -> bool {
        self.observed.generation == Generation::ListsOnly && self.cnf.desire(address) != Some(&Desire::Keep)
    }

    /// Whether deleting the pin, or a list, could take a rule that must stay.
    fn is_at_stake(&self, pin: Pin) -> bool {
        let (observed, address) = (self.observed, pin.address);
        let must_keep_a_rule = self.cnf.desire(address).is_some() || observed.is_foreign(address);
        self.memory.survivors.contains(&address)
            || observed.lowest_at_risk(pin).is_some()
            || must_keep_a_rule && observed.taken_by(pin).is_some()
    }
}

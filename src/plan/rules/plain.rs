//! The steps for an address's plain rules: those that send all of its traffic to table 40.
//!
//! Deleting a list takes the lowest rule of each address in it, so a list of ours stays while any of its addresses
//! needs its rule. An address leaves alone: a second record claims that very rule, and is deleted.

use std::{collections::BTreeMap, net::Ipv4Addr};

use super::{
    next_step::{Goal, Need, Plan, Purpose, Step},
    observed::{ListId, Observed},
    ranges::{Difference, NO_RANGES},
};
use crate::model::{Generation, Pinned, PlainRule, Rule};

/// Where pins go: ahead of the ranges' slots and strongSwan's rule, and below the priorities that mwan3 wipes.
pub const PIN_PRIORITY: u32 = 100;

/// The plain rules and records of one address. Rules and pins are given by their priorities, lowest first.
pub struct PlainState {
    pub address: Ipv4Addr,
    pub rules: Vec<u32>,
    pins: Vec<u32>,
    /// The pins that can be deleted without taking a rule that is not plain.
    deletable_pins: Vec<u32>,
    lists: Vec<ListId>,
    /// Where its pin goes. The kernel would add no rule beside someone else's for the address.
    pin_priority: u32,
    avoid_shared_lists: bool,
}

impl PlainState {
    pub fn new(observed: &Observed, address: Ipv4Addr, avoid_shared_lists: bool) -> Self {
        let pins = observed.pins(address);
        let is_deletable = |&priority: &u32| observed.takes_only_plain(PlainRule { address, priority }, 1);
        let is_free = |priority: &u32| observed.at_risk_for(address).all(|rule| rule.priority != *priority);
        Self {
            address,
            rules: observed.rules(address),
            deletable_pins: pins.iter().copied().filter(is_deletable).collect(),
            pins,
            lists: observed.lists_naming(address),
            pin_priority: (PIN_PRIORITY..u32::MAX).find(is_free).unwrap_or(PIN_PRIORITY),
            avoid_shared_lists,
        }
    }

    fn at(&self, priority: u32) -> PlainRule {
        PlainRule { address: self.address, priority }
    }

    fn add_pin(&self, priority: u32) -> Step {
        Step::AddPin(Pinned::Plain(self.at(priority)))
    }

    /// A pin at 0 does not count: like a list, it stands for whichever rule is lowest.
    fn pin_without_rule(&self) -> Option<u32> {
        self.deletable_pins.iter().copied().find(|pin| *pin > 0 && !self.rules.contains(pin))
    }
}

impl Plan<'_> {
    /// The next step towards a plain rule with a record.
    pub(super) fn add_plain_rule(&self, state: &PlainState) -> Option<Need> {
        let Some(&lowest) = state.rules.first() else { return Some(self.steer(state)) };
        let has_record = !state.lists.is_empty()
            || state.pins.iter().any(|pin| *pin == 0 || state.rules.contains(pin))
            || self.observed.is_foreign(state.address);
        (!has_record).then(|| (Purpose::Adopt, self.claim(state, lowest)))
    }

    /// The next step towards just one plain rule, well placed and in a record of ours.
    pub(super) fn tidy(&mut self, state: &PlainState) -> Option<Need> {
        if self.upstreams_list(state).is_some() || self.observed.is_foreign(state.address) {
            return self.take_over(state);
        }
        let is_well_placed = |priority: u32| {
            let is_alone = self.observed.at_risk_for(state.address).all(|rule| rule.priority != priority);
            priority < Rule::AGENT_PRIORITY && Some(priority) > self.observed.exception && is_alone
        };
        let step = if let Some(pin) = state.pin_without_rule() {
            self.delete_pin(state, pin)
        } else if matches!(state.rules[..], [only] if is_well_placed(only)) {
            return None;
        } else if !state.pins.contains(&state.pin_priority) {
            state.add_pin(state.pin_priority)
        } else {
            let &extra = state.rules.iter().find(|&&priority| priority != state.pin_priority)?;
            if state.pins.contains(&extra) { self.delete_pin(state, extra) } else { state.add_pin(extra) }
        };
        Some((Purpose::Tidy, step))
    }

    /// Before upstream's list is deleted, the address gets a rule that will outlast it, and a record to mark it ours.
    pub(super) fn take_over(&mut self, state: &PlainState) -> Option<Need> {
        let list = self.upstreams_list(state).filter(|_| self.has_only_plain_rules(state.address))?;
        let taken = self.mentions(list).get(&state.address).copied()?;
        let step = if let Some(pin) = state.pin_without_rule() {
            self.delete_pin(state, pin)
        } else if !state.rules.is_empty() && state.rules.len() <= taken {
            let is_free = |&priority: &u32| {
                !state.rules.contains(&priority) && self.observed.lowest_at_risk(state.at(priority)).is_none()
            };
            state.add_pin((state.pin_priority..u32::MAX).find(is_free)?)
        } else if !state.rules.is_empty() && state.pins.is_empty() && !self.observed.is_foreign(state.address) {
            state.add_pin(*state.rules.last()?)
        } else {
            return self.delete_a_list(state, Purpose::TakeOver);
        };
        Some((Purpose::TakeOver, step))
    }

    /// The next step towards no plain rule or record of ours.
    pub(super) fn remove_plain_rule(&mut self, state: &PlainState) -> Option<Need> {
        if self.observed.is_foreign(state.address) {
            return self.leave_to_its_owner(state);
        }
        if let Some(&pin) = state.deletable_pins.last() {
            let taken = self.observed.taken_by(state.at(pin)).map(|rule| rule.priority);
            let is_last_record = state.pins.len() == 1 && state.lists.is_empty();
            // The last record goes with the last rule, or a crash would leave a rule of no known owner.
            return Some(match state.rules.iter().rfind(|&&priority| Some(priority) != taken) {
                Some(&other) if is_last_record => (Purpose::Evict, state.add_pin(other)),
                _ => (Purpose::Remove, self.delete_pin(state, pin)),
            });
        }
        let by_list = self.delete_a_list(state, Purpose::Remove);
        by_list.or_else(|| Some((Purpose::Evict, self.claim(state, *state.rules.last()?))))
    }

    /// The address has no plain rule. Records that have lost theirs go first, since a name is not used twice.
    fn steer(&self, state: &PlainState) -> Need {
        let observed = self.observed;
        let has_nothing_to_lose = |&address: &Ipv4Addr| {
            !observed.has_plain_rule(address) && observed.lowest_at_risk(PlainRule::lowest_of(address)).is_none()
        };
        let has_lost_every_rule =
            |&&id: &&ListId| !state.avoid_shared_lists && observed.list(id).addresses.iter().all(has_nothing_to_lose);
        let fits_a_list =
            state.lists.is_empty() && state.pins.is_empty() && observed.at_risk_for(state.address).next().is_none();
        if let Some(&pin) = state.deletable_pins.first() {
            (Purpose::Restore, self.delete_pin(state, pin))
        } else if let Some(&list) = state.lists.iter().find(has_lost_every_rule) {
            (Purpose::Restore, Step::DeleteList(list))
        } else if fits_a_list && self.list_room(Purpose::Steer) > 0 {
            (Purpose::Steer, Step::AddToList)
        } else {
            (Purpose::Steer, state.add_pin(state.pin_priority))
        }
    }

    /// Someone else's record gives the address a plain rule: ours go if that leaves it one.
    fn leave_to_its_owner(&mut self, state: &PlainState) -> Option<Need> {
        if self.upstreams_list(state).is_some() && self.has_only_plain_rules(state.address) {
            return self.take_over(state);
        }
        let is_spare = |&&pin: &&u32| state.rules.len() != 1 || self.observed.taken_by(state.at(pin)).is_none();
        match state.deletable_pins.iter().rfind(is_spare) {
            Some(&pin) => Some((Purpose::Remove, self.delete_pin(state, pin))),
            None => self.delete_a_list(state, Purpose::Remove),
        }
    }

    /// If it has others, deleting its lowest plain rule could uncover one of those.
    fn has_only_plain_rules(&self, address: Ipv4Addr) -> bool {
        !self.observed.has_range_rule(address) && !self.observed.doubtful.contains_key(&address)
    }

    fn upstreams_list(&self, state: &PlainState) -> Option<ListId> {
        state.lists.iter().copied().find(|&id| !self.observed.list(id).name.is_ours())
    }

    fn delete_pin(&self, state: &PlainState, priority: u32) -> Step {
        Step::DeletePin(self.observed.pin_of(state.at(priority)))
    }

    /// A record for a rule that is there already. At priority 0 one list claims many, since adding changes nothing.
    fn claim(&self, state: &PlainState, priority: u32) -> Step {
        let by_list = priority == 0 && self.observed.generation == Generation::Uci && !state.avoid_shared_lists;
        if by_list { Step::AddToList } else { state.add_pin(priority) }
    }

    fn delete_a_list(&mut self, state: &PlainState, purpose: Purpose) -> Option<Need> {
        let observed = self.observed;
        let is_shared = |list| observed.list(list).addresses.iter().any(|&address| address != state.address);
        let mut allowed = state.lists.iter().filter(|&&list| !state.avoid_shared_lists || !is_shared(list));
        let &list = allowed.find(|&&list| self.is_deletable(list))?;
        Some((purpose, Step::DeleteList(list)))
    }

    /// How many rules deleting the list takes from each address.
    fn mentions(&mut self, list: ListId) -> &BTreeMap<Ipv4Addr, usize> {
        self.mentions.entry(list).or_insert_with(|| {
            let mut mentions = BTreeMap::new();
            for &address in &self.observed.list(list).addresses {
                *mentions.entry(address).or_default() += 1;
            }
            mentions
        })
    }

    fn is_deletable(&mut self, list: ListId) -> bool {
        if let Some(&known) = self.deletable.get(&list) {
            return known;
        }
        self.mentions(list);
        let is_upstreams = !self.observed.list(list).name.is_ours();
        let deletable =
            self.mentions[&list].iter().all(|(&address, &taken)| self.can_spare(address, taken, is_upstreams));
        self.deletable.insert(list, deletable);
        deletable
    }

    /// Whether the address may lose this many of its lowest rules to the deletion of a list.
    fn can_spare(&self, address: Ipv4Addr, taken: usize, is_upstreams: bool) -> bool {
        let observed = self.observed;
        if self.is_unproven(address) || !observed.takes_only_plain(PlainRule::lowest_of(address), taken) {
            return false;
        }
        let rules = observed.rules(address);
        if rules.is_empty() {
            return true;
        }
        let is_foreign = observed.is_foreign(address);
        let keeps_one = rules.len() > taken;
        // Someone else's address must keep a rule. Any other must keep none, since that rule would have no record.
        let leaves_the_right_rules = if is_foreign { keeps_one } else { !keeps_one };
        let may_go = |difference: Difference| {
            difference.first_incomplete.is_none() && difference.is_plain_rules_turn(&rules) && leaves_the_right_rules
        };
        match self.goal(address) {
            Goal::Nothing => may_go(self.compare(address, NO_RANGES)),
            Goal::Ranges(ranges) => may_go(self.compare(address, ranges)),
            Goal::Plain | Goal::AsItIs | Goal::AtLeast(_) => {
                let keeps_a_record = is_foreign || !observed.pins(address).is_empty();
                is_upstreams && keeps_one && keeps_a_record && self.has_only_plain_rules(address)
            }
        }
    }
}

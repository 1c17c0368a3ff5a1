//! What one address needs next.
//!
//! Deleting a list takes the lowest rule of each address in it, so a list of ours stays while any of its addresses
//! needs its rule. An address leaves alone: a second record claims that very rule, and is deleted.

use std::{collections::BTreeMap, net::Ipv4Addr};

use ipnet::Ipv4Net;

use super::{
    Desire, Generation, Rule, Wanted,
    held::{Held, ListId},
    memory::Memory,
};

/// Where pins go: ahead of strongSwan's rule, and below the range that mwan3 wipes.
const HOME: u32 = 100;
const STRONGSWAN: u32 = 220;

/// Why a write is made, most urgent first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Purpose {
    /// Gives a wanted address its rule.
    Steer,
    /// Clears a record whose rules are lost, so that they can be added again.
    Restore,
    /// Removes the rules or records of addresses that are not wanted.
    Remove,
    /// Claims such a rule, so that it can be removed alone.
    Evict,
    /// Gives a wanted address's rule a record.
    Adopt,
    /// Replaces a list of upstream's.
    TakeOver,
    /// Leaves a wanted address with one rule, ahead of strongSwan's.
    Tidy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Put the address in a new list, with others that have the same need.
    Enlist,
    DeleteList(ListId),
    Pin(Rule),
    Unpin(Rule),
}

type Need = Option<(Purpose, Action)>;

/// All that a replica holds for one address. Priorities are lowest first.
struct Entry {
    address: Ipv4Addr,
    rules: Vec<u32>,
    pins: Vec<u32>,
    lists: Vec<ListId>,
}

impl Entry {
    fn rule(&self, priority: u32) -> Rule {
        Rule { address: self.address, priority }
    }

    fn pin(&self, priority: u32) -> Action {
        Action::Pin(self.rule(priority))
    }

    fn unpin(&self, priority: u32) -> Action {
        Action::Unpin(self.rule(priority))
    }

    /// A pin at 0 is never lost in this sense: like a list, it stands for whichever rule is lowest.
    fn lost_pin(&self) -> Option<u32> {
        self.pins.iter().copied().find(|pin| *pin > 0 && !self.rules.contains(pin))
    }
}

pub struct Judge<'a> {
    held: &'a Held,
    wanted: &'a Wanted,
    memory: &'a Memory,
    prune: &'a [Ipv4Net],
    deletable: BTreeMap<ListId, bool>,
    mentions: BTreeMap<ListId, BTreeMap<Ipv4Addr, usize>>,
}

impl<'a> Judge<'a> {
    pub fn new(held: &'a Held, wanted: &'a Wanted, memory: &'a Memory, prune: &'a [Ipv4Net]) -> Self {
        Self { held, wanted, memory, prune, deletable: BTreeMap::new(), mentions: BTreeMap::new() }
    }

    pub fn need(&mut self, address: Ipv4Addr) -> Need {
        let held = self.held;
        let entry =
            Entry { address, rules: held.rules(address), pins: held.pins(address), lists: held.lists_naming(address) };
        let upstreams = entry.lists.iter().copied().find(|&id| !held.list(id).name.is_ours());
        match (self.wanted.desire(address), held.is_foreign(address), upstreams) {
            (Some(Desire::Steer), ..) if entry.rules.is_empty() => Some(self.steer(&entry)),
            (None, false, _) => self.remove(&entry),
            (.., Some(list)) => self.take_over(&entry, list),
            (Some(Desire::Steer), false, None) => self.maintain(&entry),
            (None, true, None) => self.leave_to_its_owner(&entry),
            (Some(_), _, None) => None,
        }
    }

    pub fn is_unknown(&self, address: Ipv4Addr) -> bool {
        self.wanted.desire(address).is_none() && !self.held.is_foreign(address) && !self.may_remove(address)
    }

    fn may_remove(&self, address: Ipv4Addr) -> bool {
        self.held.is_recorded(address)
            || self.memory.was_ours(address)
            || self.prune.iter().any(|range| range.contains(&address))
    }

    fn steer(&self, entry: &Entry) -> (Purpose, Action) {
        let lost_every_rule = |&&id: &&ListId| !self.held.list(id).addresses.iter().any(|&a| self.held.has_rule(a));
        if let Some(&pin) = entry.pins.first() {
            (Purpose::Restore, entry.unpin(pin))
        } else if let Some(&list) = entry.lists.iter().find(lost_every_rule) {
            (Purpose::Restore, Action::DeleteList(list))
        } else if entry.lists.is_empty() && self.held.generation == Generation::Uci && self.held.next_priority() < HOME
        {
            (Purpose::Steer, Action::Enlist)
        } else {
            (Purpose::Steer, entry.pin(HOME))
        }
    }

    fn maintain(&self, entry: &Entry) -> Need {
        let &lowest = entry.rules.first()?;
        let has_record = !entry.lists.is_empty() || entry.pins.iter().any(|pin| *pin == 0 || entry.rules.contains(pin));
        if !has_record {
            return Some((Purpose::Adopt, self.claim(entry, lowest)));
        }
        let action = if let Some(pin) = entry.lost_pin() {
            entry.unpin(pin)
        } else if entry.rules.len() == 1 && lowest < STRONGSWAN {
            return None;
        } else if !entry.pins.contains(&HOME) {
            entry.pin(HOME)
        } else {
            let &extra = entry.rules.iter().find(|&&priority| priority != HOME)?;
            if entry.pins.contains(&extra) { entry.unpin(extra) } else { entry.pin(extra) }
        };
        Some((Purpose::Tidy, action))
    }

    fn remove(&mut self, entry: &Entry) -> Need {
        if !self.may_remove(entry.address) {
            return None;
        }
        if let Some(&pin) = entry.pins.last() {
            let taken = self.held.taken_by(entry.rule(pin)).map(|rule| rule.priority);
            let is_last_record = entry.pins.len() == 1 && entry.lists.is_empty();
            // The last record goes with the last rule, or a crash would leave a rule of no known owner.
            return Some(match entry.rules.iter().rfind(|&&priority| Some(priority) != taken) {
                Some(&other) if is_last_record => (Purpose::Evict, entry.pin(other)),
                _ => (Purpose::Remove, entry.unpin(pin)),
            });
        }
        self.delete_a_list(entry, Purpose::Remove)
            .or_else(|| Some((Purpose::Evict, self.claim(entry, *entry.rules.last()?))))
    }

    /// Before upstream's list is deleted, the address gets a rule that will survive, and a record to mark it ours.
    fn take_over(&mut self, entry: &Entry, list: ListId) -> Need {
        let action = if let Some(pin) = entry.lost_pin() {
            entry.unpin(pin)
        } else if !entry.rules.is_empty() && entry.rules.len() <= self.mentions(list).get(&entry.address).copied()? {
            entry.pin((HOME..u32::MAX).find(|priority| !entry.rules.contains(priority))?)
        } else if !entry.rules.is_empty() && entry.pins.is_empty() && !self.held.is_foreign(entry.address) {
            entry.pin(*entry.rules.last()?)
        } else {
            return self.delete_a_list(entry, Purpose::TakeOver);
        };
        Some((Purpose::TakeOver, action))
    }

    /// Someone else's record names an address that we no longer want: ours go if that leaves it a rule.
    fn leave_to_its_owner(&mut self, entry: &Entry) -> Need {
        let spare = |&&pin: &&u32| entry.rules.len() != 1 || self.held.taken_by(entry.rule(pin)).is_none();
        match entry.pins.iter().rfind(spare) {
            Some(&pin) => Some((Purpose::Remove, entry.unpin(pin))),
            None => self.delete_a_list(entry, Purpose::Remove),
        }
    }

    /// A record for a rule that is there already. At priority 0 one list claims many, since adding changes nothing.
    fn claim(&self, entry: &Entry, priority: u32) -> Action {
        if priority == 0 && self.held.generation == Generation::Uci { Action::Enlist } else { entry.pin(priority) }
    }

    fn delete_a_list(&mut self, entry: &Entry, purpose: Purpose) -> Need {
        let &list = entry.lists.iter().find(|&&list| self.is_deletable(list))?;
        Some((purpose, Action::DeleteList(list)))
    }

    /// How many rules deleting the list takes from each address.
    fn mentions(&mut self, list: ListId) -> &BTreeMap<Ipv4Addr, usize> {
        self.mentions.entry(list).or_insert_with(|| {
            let mut mentions = BTreeMap::new();
            for &address in &self.held.list(list).addresses {
                *mentions.entry(address).or_default() += 1;
            }
            mentions
        })
    }

    fn is_deletable(&mut self, list: ListId) -> bool {
        if let Some(&known) = self.deletable.get(&list) {
            return known;
        }
        let (held, wanted) = (self.held, self.wanted);
        let is_upstreams = !held.list(list).name.is_ours();
        let deletable = self.mentions(list).iter().all(|(&address, &taken)| {
            let rules = held.rules(address).len();
            match (wanted.desire(address), held.is_foreign(address)) {
                _ if rules == 0 => true,
                (None, false) => rules <= taken,
                (None, true) => rules > taken,
                (Some(_), foreign) => is_upstreams && rules > taken && (foreign || !held.pins(address).is_empty()),
            }
        });
        self.deletable.insert(list, deletable);
        deletable
    }
}

//! What an address needs done about its plain rules: those that send all of its traffic to table 40.
//!
//! Deleting a list takes the lowest rule of each address in it, so a list of ours stays while any of its addresses
//! needs its rule. An address leaves alone: a second record claims that very rule, and is deleted.

use std::{collections::BTreeMap, net::Ipv4Addr};

use super::{
    next_step::{Goal, Need, Plan, Purpose, Step},
    observed::{ListId, Observed},
};
use crate::model::{Generation, Pin};

/// Where pins go: ahead of the ranges' slots and strongSwan's rule, and below the priorities that mwan3 wipes.
pub const HOME: u32 = 100;
const STRONGSWAN: u32 = 220;

/// The plain rules and records of one address. Priorities are lowest first.
pub struct Entry {
    pub address: Ipv4Addr,
    pub rules: Vec<u32>,
    pins: Vec<u32>,
    /// The pins that can be deleted without taking a rule that is not plain.
    loose_pins: Vec<u32>,
    lists: Vec<ListId>,
    /// Where its pin goes. The kernel would add none beside someone else's rule for the address.
    home: u32,
    alone: bool,
}

impl Entry {
    pub fn new(observed: &Observed, address: Ipv4Addr, alone: bool) -> Self {
        let pins = observed.pins(address);
        let is_loose = |&priority: &u32| observed.takes_only_plain(Pin { address, priority }, 1);
        let is_free = |priority: &u32| observed.theirs_for(address).all(|rule| rule.priority != *priority);
        Self {
            address,
            rules: observed.rules(address),
            loose_pins: pins.iter().copied().filter(is_loose).collect(),
            pins,
            lists: observed.lists_naming(address),
            home: (HOME..u32::MAX).find(is_free).unwrap_or(HOME),
            alone,
        }
    }

    fn at(&self, priority: u32) -> Pin {
        Pin { address: self.address, priority }
    }

    fn pin(&self, priority: u32) -> Step {
        Step::Pin(self.at(priority))
    }

    fn unpin(&self, priority: u32) -> Step {
        Step::Unpin(self.at(priority))
    }

    /// A pin at 0 is never lost in this sense: like a list, it stands for whichever rule is lowest.
    fn lost_pin(&self) -> Option<u32> {
        self.loose_pins.iter().copied().find(|pin| *pin > 0 && !self.rules.contains(pin))
    }
}

impl Plan<'_> {
    /// Until the address has a plain rule with a record.
    pub(super) fn establish(&mut self, entry: &Entry) -> Option<Need> {
        let Some(&lowest) = entry.rules.first() else { return Some(self.steer(entry)) };
        let has_record = !entry.lists.is_empty()
            || entry.pins.iter().any(|pin| *pin == 0 || entry.rules.contains(pin))
            || self.observed.is_foreign(entry.address);
        (!has_record).then(|| (Purpose::Adopt, self.claim(entry, lowest)))
    }

    pub(super) fn tidy(&mut self, entry: &Entry) -> Option<Need> {
        if self.upstreams_list(entry).is_some() || self.observed.is_foreign(entry.address) {
            return self.take_over(entry);
        }
        let is_well_placed = |&priority: &u32| priority < STRONGSWAN && Some(priority) > self.observed.exception;
        let step = if let Some(pin) = entry.lost_pin() {
            entry.unpin(pin)
        } else if entry.rules.len() == 1 && entry.rules.iter().all(is_well_placed) {
            return None;
        } else if !entry.pins.contains(&entry.home) {
            entry.pin(entry.home)
        } else {
            let &extra = entry.rules.iter().find(|&&priority| priority != entry.home)?;
            if entry.pins.contains(&extra) { entry.unpin(extra) } else { entry.pin(extra) }
        };
        Some((Purpose::Tidy, step))
    }

    /// Before upstream's list is deleted, the address gets a rule that will survive, and a record to mark it ours.
    pub(super) fn take_over(&mut self, entry: &Entry) -> Option<Need> {
        let list = self.upstreams_list(entry).filter(|_| !self.observed.has_range_rule(entry.address))?;
        let step = if let Some(pin) = entry.lost_pin() {
            entry.unpin(pin)
        } else if !entry.rules.is_empty() && entry.rules.len() <= self.mentions(list).get(&entry.address).copied()? {
            let is_free =
                |&it: &u32| !entry.rules.contains(&it) && self.observed.lowest_at_risk(entry.at(it)).is_none();
            entry.pin((entry.home..u32::MAX).find(is_free)?)
        } else if !entry.rules.is_empty() && entry.pins.is_empty() && !self.observed.is_foreign(entry.address) {
            entry.pin(*entry.rules.last()?)
        } else {
            return self.delete_a_list(entry, Purpose::TakeOver);
        };
        Some((Purpose::TakeOver, step))
    }

    /// Until the address has no plain rule or record of ours.
    pub(super) fn remove_plain(&mut self, entry: &Entry) -> Option<Need> {
        if self.observed.is_foreign(entry.address) {
            return self.leave_to_its_owner(entry);
        }
        if let Some(&pin) = entry.loose_pins.last() {
            let taken = self.observed.taken_by(entry.at(pin)).map(|rule| rule.priority);
            let is_last_record = entry.pins.len() == 1 && entry.lists.is_empty();
            // The last record goes with the last rule, or a crash would leave a rule of no known owner.
            return Some(match entry.rules.iter().rfind(|&&priority| Some(priority) != taken) {
                Some(&other) if is_last_record => (Purpose::Evict, entry.pin(other)),
                _ => (Purpose::Remove, entry.unpin(pin)),
            });
        }
        let by_list = self.delete_a_list(entry, Purpose::Remove);
        by_list.or_else(|| Some((Purpose::Evict, self.claim(entry, *entry.rules.last()?))))
    }

    fn steer(&mut self, entry: &Entry) -> Need {
        let observed = self.observed;
        let is_bare = |&address: &Ipv4Addr| {
            !observed.has_rule(address) && observed.lowest_at_risk(Pin { address, priority: 0 }).is_none()
        };
        let lost_every_rule = |&&id: &&ListId| !entry.alone && observed.list(id).addresses.iter().all(is_bare);
        let fits_a_list =
            entry.lists.is_empty() && entry.pins.is_empty() && observed.theirs_for(entry.address).count() == 0;
        if let Some(&pin) = entry.loose_pins.first() {
            (Purpose::Restore, entry.unpin(pin))
        } else if let Some(&list) = entry.lists.iter().find(lost_every_rule) {
            (Purpose::Restore, Step::DeleteList(list))
        } else if fits_a_list && self.list_room(Purpose::Steer) > 0 {
            (Purpose::Steer, Step::AddToList)
        } else {
            (Purpose::Steer, entry.pin(entry.home))
        }
    }

    /// Someone else's record gives the address a plain rule: ours go if that leaves it one.
    fn leave_to_its_owner(&mut self, entry: &Entry) -> Option<Need> {
        if self.upstreams_list(entry).is_some() && !self.observed.has_range_rule(entry.address) {
            return self.take_over(entry);
        }
        let spare = |&&pin: &&u32| entry.rules.len() != 1 || self.observed.taken_by(entry.at(pin)).is_none();
        match entry.loose_pins.iter().rfind(spare) {
            Some(&pin) => Some((Purpose::Remove, entry.unpin(pin))),
            None => self.delete_a_list(entry, Purpose::Remove),
        }
    }

    fn upstreams_list(&self, entry: &Entry) -> Option<ListId> {
        entry.lists.iter().copied().find(|&id| !self.observed.list(id).name.is_ours())
    }

    /// A record for a rule that is there already. At priority 0 one list claims many, since adding changes nothing.
    fn claim(&self, entry: &Entry, priority: u32) -> Step {
        let by_list = priority == 0 && self.observed.generation == Generation::Uci && !entry.alone;
        if by_list { Step::AddToList } else { entry.pin(priority) }
    }

    fn delete_a_list(&mut self, entry: &Entry, purpose: Purpose) -> Option<Need> {
        let observed = self.observed;
        let is_allowed = |list| !entry.alone || observed.list(list).addresses.iter().all(|&it| it == entry.address);
        let &list = entry.lists.iter().find(|&&list| is_allowed(list) && self.is_deletable(list))?;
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
        let (observed, rules) = (self.observed, self.observed.rules(address));
        let (is_foreign, keeps_one) = (observed.is_foreign(address), rules.len() > taken);
        let may_go = |ranges| self.is_plain_next(address, &rules, ranges) && keeps_one == is_foreign;
        observed.takes_only_plain(Pin { address, priority: 0 }, taken)
            && match self.goal(address) {
                _ if rules.is_empty() => true,
                Goal::Nothing => may_go(&[]),
                Goal::Ranges(ranges) => self.complete(address, ranges).is_ok() && may_go(ranges),
                Goal::Plain | Goal::AsItIs => {
                    let is_marked_ours = is_foreign || !observed.pins(address).is_empty();
                    is_upstreams && keeps_one && is_marked_ours && !observed.has_range_rule(address)
                }
            }
    }
}

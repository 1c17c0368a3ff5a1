//! What an address needs done about its rules for ranges, and the order that leaves a packet no third way.
//!
//! The new rules are added narrowest first, so a packet that meets one has met the right one. Then the old rules are
//! removed from the last to the first, so a packet that meets one goes as it did before.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use super::{
    next_step::{Need, Plan, Purpose, Step},
    plain::Entry,
};
use crate::model::{RangePin, Slot, Table};

type Ranges<'a> = &'a [(Ipv4Net, Table)];

impl Plan<'_> {
    /// Fails with the next step while a rule or its record is missing, or with none if there is no slot to put it in.
    pub(super) fn complete(&self, address: Ipv4Addr, ranges: Ranges) -> Result<(), Option<Need>> {
        for &(range, table) in ranges {
            let add = |purpose, slot| (purpose, Step::AddRange(RangePin { slot, table, is_guess: false }));
            match self.slot_for(address, range, table) {
                Some(slot) if self.observed.slots[&slot].records.is_empty() => {
                    return Err(Some(add(Purpose::Adopt, slot)));
                }
                Some(_) => continue,
                None => {}
            }
            let usable = || Slot::pair(address, range).into_iter().filter(|&slot| !self.is_shared(slot));
            let lost =
                usable().filter_map(|slot| self.observed.slots.get(&slot).filter(|it| !it.has_rule)?.records.first());
            let restore = lost.map(|&pin| (Purpose::Restore, Step::DeleteRange(pin))).next();
            let steer =
                || usable().find(|slot| !self.observed.slots.contains_key(slot)).map(|it| add(Purpose::Steer, it));
            // With both slots taken, the second is hidden behind the first.
            return Err(restore.or_else(steer).or_else(|| Some(self.empty(usable().next_back()?, ranges))));
        }
        Ok(())
    }

    /// Until the address has no rule or record of ours but those for these ranges.
    pub(super) fn retire(&mut self, entry: &Entry, ranges: Ranges) -> Option<Need> {
        let is_plain_next = self.is_plain_next(entry.address, &entry.rules, ranges);
        let of_plain = is_plain_next.then(|| self.remove_plain(entry)).flatten();
        of_plain.or_else(|| self.clear_slot(entry.address, ranges))
    }

    /// Whether no range's rule that must go comes after the address's plain rules.
    pub(super) fn is_plain_next(&self, address: Ipv4Addr, rules: &[u32], ranges: Ranges) -> bool {
        self.last_leftover(address, ranges).is_none_or(|slot| rules.first().is_some_and(|&it| it > slot.priority))
    }

    /// Until the address has nothing in a slot but the rules for these ranges.
    pub(super) fn clear_slot(&self, address: Ipv4Addr, ranges: Ranges) -> Option<Need> {
        let without_rule = || self.observed.slots_of(address).find(|&(slot, it)| !it.has_rule && !self.is_shared(slot));
        Some(self.empty(self.last_leftover(address, ranges).or_else(|| Some(without_rule()?.0))?, ranges))
    }

    /// The last of the address's rules for ranges that is not one of these.
    pub(super) fn last_leftover(&self, address: Ipv4Addr, ranges: Ranges) -> Option<Slot> {
        let is_wanted = |slot: Slot| {
            wanted_table(slot, ranges)
                .is_some_and(|table| self.slot_for(address, slot.destination, table) == Some(slot))
        };
        self.observed
            .slots_of(address)
            .rfind(|&(slot, content)| content.has_rule && !is_wanted(slot))
            .map(|(slot, _)| slot)
    }

    /// Whether all that the address has is what adding these rules, in order, would have given it so far.
    pub(super) fn is_on_its_way(&self, address: Ipv4Addr, ranges: Ranges) -> bool {
        let added = ranges.iter().take_while(|&&(range, table)| self.slot_for(address, range, table).is_some()).count();
        !self.observed.has_rule(address) && self.last_leftover(address, &ranges[..added]).is_none()
    }

    fn slot_for(&self, address: Ipv4Addr, range: Ipv4Net, table: Table) -> Option<Slot> {
        let holds_it = |slot: &Slot| self.observed.slots.get(slot).is_some_and(|content| content.table == Some(table));
        Slot::pair(address, range).into_iter().find(holds_it)
    }

    /// Whether a write to the slot could hit a rule that is not the slot's.
    fn is_shared(&self, slot: Slot) -> bool {
        let (observed, is_widest) = (self.observed, slot.destination.prefix_len() == 0);
        let mut theirs = observed.theirs_for(slot.address).filter(|rule| rule.priority == slot.priority);
        theirs.any(|rule| is_widest || rule.destination == slot.destination)
            || is_widest
                && [observed.rules(slot.address), observed.pins(slot.address)].concat().contains(&slot.priority)
    }

    /// A rule with no record is claimed, so that deleting the claim takes it. A wrong guess sits behind it, unseen.
    fn empty(&self, slot: Slot, ranges: Ranges) -> Need {
        let content = &self.observed.slots[&slot];
        let claim = |table, is_guess| (Purpose::Evict, Step::AddRange(RangePin { slot, table, is_guess }));
        match (content.records.first(), content.table) {
            (Some(&pin), _) => (Purpose::Remove, Step::DeleteRange(pin)),
            (None, Some(table)) => claim(table, false),
            (None, None) => match self.memory.guess(slot, wanted_table(slot, ranges)) {
                Some(table) => claim(table, true),
                None => (Purpose::Remove, Step::Read),
            },
        }
    }
}

fn wanted_table(slot: Slot, ranges: Ranges) -> Option<Table> {
    ranges.iter().find(|(range, _)| *range == slot.destination).map(|&(_, table)| table)
}

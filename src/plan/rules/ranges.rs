//! The steps for an address's rules for ranges, in the order that leaves a packet no third way.
//!
//! The new rules are added narrowest first, so a packet that meets one has met the right one. Then the old rules are
//! removed from the last priority to the first, so a packet that still meets one goes as it did before.

use std::{collections::BTreeSet, net::Ipv4Addr};

use ipnet::Ipv4Net;

use super::{
    next_step::{Need, Plan, Purpose, Step},
    observed::SlotContent,
    plain::PlainState,
};
use crate::model::{Paths, Pinned, Slot, Table};

/// In the order of `Paths`.
pub type Ranges<'a> = &'a [(Ipv4Net, Table)];
/// Compared with this, each of an address's rules for ranges is a leftover.
pub const NO_RANGES: Ranges = &[];

/// How an address's slots differ from the ranges that it should have.
#[derive(Default)]
pub struct Difference {
    /// The narrowest wanted range that lacks its rule or its record.
    pub first_incomplete: Option<(Ipv4Net, Table)>,
    /// How many wanted ranges lack their rule.
    pub missing: usize,
    /// Of the rules that are not wanted, the one that the kernel tries last.
    pub last_leftover: Option<Slot>,
}

impl Difference {
    fn note_leftover(&mut self, slot: Slot, content: &SlotContent) {
        if content.has_rule && self.last_leftover.is_none_or(|last| last.priority <= slot.priority) {
            self.last_leftover = Some(slot);
        }
    }

    /// Whether the address's plain rules come after every leftover, so that it is their turn to be removed.
    pub fn is_plain_rules_turn(&self, plain_rules: &[u32]) -> bool {
        self.last_leftover.is_none_or(|slot| plain_rules.first().is_some_and(|&plain| plain > slot.priority))
    }
}

/// How the rules that an address must keep treat the ranges that its other applications want.
#[derive(Default)]
pub struct BesideKept {
    /// The ranges that can have a rule of their own without overriding a kept one.
    pub free: Vec<(Ipv4Net, Table)>,
    /// Whether a kept rule sends one of the other ranges to a table that is not the wanted one.
    pub has_conflict: bool,
}

impl Plan<'_> {
    /// Both sides are in one order, so this takes one pass however many ranges there are.
    pub(super) fn compare(&self, address: Ipv4Addr, wanted: Ranges) -> Difference {
        let mut difference = Difference::default();
        let mut slots = self.observed.slots_of(address).peekable();
        for &(range, table) in wanted {
            let mut found = None;
            let is_due = |(slot, _): &(Slot, _)| Paths::order(slot.destination) <= Paths::order(range);
            while let Some((slot, content)) = slots.next_if(is_due) {
                if found.is_none() && slot.destination == range && content.table == Some(table) {
                    found = Some(content);
                } else {
                    difference.note_leftover(slot, content);
                }
            }
            difference.missing += usize::from(found.is_none());
            if found.is_none_or(|content| content.records.is_empty()) {
                difference.first_incomplete.get_or_insert((range, table));
            }
        }
        for (slot, content) in slots {
            difference.note_leftover(slot, content);
        }
        difference
    }

    /// The next step towards a recorded rule for the range. Nothing, if other people's rules are in both of its slots.
    pub(super) fn add_range_rule(&self, address: Ipv4Addr, range: Ipv4Net, table: Table) -> Option<Need> {
        let add = |purpose, slot| Some((purpose, Step::AddPin(Pinned::Range(slot, table))));
        let pair = Slot::pair(address, range).map(|slot| (slot, self.observed.slots.get(&slot)));
        let usable = || pair.into_iter().filter(|&(slot, _)| !self.observed.is_shared(slot));
        let taken = || usable().filter_map(|(slot, content)| Some((slot, content?)));

        if let Some(&(slot, _)) = pair.iter().find(|(_, content)| content.is_some_and(|it| it.table == Some(table))) {
            return add(Purpose::Adopt, slot);
        }
        let may_be_wanted = |&(slot, content): &(Slot, &SlotContent)| {
            content.has_rule_of_unknown_table() && content.records.is_empty() && !self.memory.missed.contains_key(&slot)
        };
        if let Some((slot, _)) = taken().find(may_be_wanted) {
            return add(Purpose::Adopt, slot);
        }
        if let Some(&pin) = taken().filter(|(_, content)| !content.has_rule).find_map(|(_, it)| it.records.first()) {
            return Some((Purpose::Restore, Step::DeletePin(pin)));
        }
        if let Some((slot, _)) = usable().find(|(_, content)| content.is_none()) {
            return add(Purpose::Steer, slot);
        }
        // Both slots have other rules. No packet reaches the second of them, so it can go first.
        usable().next_back().map(|(slot, _)| self.empty_slot(slot))
    }

    /// The next step that removes what is not wanted, once every wanted rule is there.
    pub(super) fn remove_leftovers(&mut self, plain: &PlainState, difference: &Difference) -> Option<Need> {
        if difference.is_plain_rules_turn(&plain.rules)
            && let Some(need) = self.remove_plain_rule(plain)
        {
            return Some(need);
        }
        self.remove_from_slots(plain.address, difference)
    }

    /// The next step that removes a leftover rule, or else a record that has no rule.
    pub(super) fn remove_from_slots(&self, address: Ipv4Addr, difference: &Difference) -> Option<Need> {
        let is_bare_record =
            |&(slot, content): &(Slot, &SlotContent)| !content.has_rule && !self.observed.is_shared(slot);
        let bare_record = || self.observed.slots_of(address).find(is_bare_record).map(|(slot, _)| slot);
        difference.last_leftover.or_else(bare_record).map(|slot| self.empty_slot(slot))
    }

    /// A rule with no record is claimed, so that deleting the claim takes it. A claim for the wrong table adds a rule
    /// behind it, which no packet reaches.
    fn empty_slot(&self, slot: Slot) -> Need {
        let content = &self.observed.slots[&slot];
        if let Some(&pin) = content.records.first() {
            return (Purpose::Remove, Step::DeletePin(pin));
        }
        let likeliest = content.likely_table.unwrap_or(Table::WAN);
        match content.table.or_else(|| self.memory.table_to_claim(slot, likeliest)) {
            Some(table) => (Purpose::Evict, Step::AddPin(Pinned::Range(slot, table))),
            None => (Purpose::Remove, Step::Read),
        }
    }

    /// The next step that adds one of these ranges, where that changes no way that a rule of the address decides.
    pub(super) fn add_beside_kept_rules(&self, address: Ipv4Addr, wanted: Ranges) -> Option<Need> {
        let (range, table) = self.compare(address, &self.beside_kept(address, wanted).free).first_incomplete?;
        self.add_range_rule(address, range, table).filter(|(purpose, _)| purpose.removes_no_rule())
    }

    pub(super) fn beside_kept(&self, address: Ipv4Addr, wanted: Ranges) -> BesideKept {
        let rules = || self.observed.slots_of(address).filter(|(_, content)| content.has_rule);
        let lengths: BTreeSet<_> = rules().map(|(slot, _)| slot.destination.prefix_len()).collect();
        let first_rule_for = |range: Ipv4Net| {
            let wider = lengths.range(..=range.prefix_len()).rev();
            let holding = wider.filter_map(|&length| Ipv4Net::new(range.addr(), length).ok());
            let mut slots = holding.flat_map(|wider| Slot::pair(address, wider.trunc()));
            slots.find_map(|slot| Some((slot, self.observed.slots.get(&slot).filter(|content| content.has_rule)?)))
        };
        let mut beside = BesideKept::default();
        for &(range, table) in wanted {
            match first_rule_for(range) {
                _ if self.observed.has_plain_rule(address) => beside.has_conflict |= table != Table::WAN,
                Some((slot, content)) if slot.destination != range => {
                    beside.has_conflict |= content.table != Some(table)
                }
                Some((_, content)) if content.table != Some(table) => beside.has_conflict = true,
                _ => beside.free.push((range, table)),
            }
        }
        beside
    }
}

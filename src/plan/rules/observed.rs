//! What a replica is believed to hold: the last reading, moved on by each write as the kernel would be.
//!
//! A plain rule sends all of one address's traffic to table 40. Our other rules are in slots.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use ipnet::Ipv4Net;

use crate::model::{Generation, List, ListName, OtherRule, Pin, RangePin, Reading, Rule, Slot, Table, Write, repack};

pub type ListId = u32;

/// Pairs of an address and a number, to look up by address.
#[derive(Default)]
struct ByAddress(BTreeSet<(Ipv4Addr, u32)>);

impl ByAddress {
    fn of(&self, address: Ipv4Addr) -> impl Iterator<Item = u32> {
        self.0.range((address, 0)..=(address, u32::MAX)).map(|&(_, number)| number)
    }

    fn has(&self, address: Ipv4Addr) -> bool {
        self.of(address).next().is_some()
    }

    fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.0.iter().map(|&(address, _)| address)
    }
}

#[derive(Clone, Default)]
pub struct SlotContent {
    pub has_rule: bool,
    /// The rule's table, if there is just one rule and its table is known.
    pub table: Option<Table>,
    pub records: Vec<RangePin>,
}

#[derive(Default)]
pub struct Observed {
    pub generation: Generation,
    pub has_foreign_lists: bool,
    /// A list of ours that cannot be deleted without corrupting the others.
    pub has_stranded_list: bool,
    /// The rule for the replica's own address is the last thing that its start-up adds.
    pub has_own_rule: bool,
    /// The highest priority below the pins' that someone else has recorded. No rule of ours may come before it.
    pub exception: Option<u32>,
    pub slots: BTreeMap<Slot, SlotContent>,
    /// Addresses that someone else's record gives a plain rule.
    pub foreign: BTreeSet<Ipv4Addr>,
    /// Other people's rules for single addresses that are not plain. A careless DELETE can take them.
    pub theirs: BTreeMap<Ipv4Addr, Vec<Rule>>,
    /// The first few hundred of all that is other people's, to report.
    pub others: Vec<OtherRule>,
    rules: ByAddress,
    pins: ByAddress,
    /// Our lists, and those of upstream's that we are taking over.
    lists: BTreeMap<ListId, List>,
    listed: ByAddress,
    /// How many rules sit at each priority. The lowest decides where a list's next rule lands.
    priorities: BTreeMap<u32, u32>,
    last_serial: u32,
}

impl Observed {
    pub fn new(generation: Generation) -> Self {
        Self { generation, ..Self::default() }
    }

    /// The priorities of the address's plain rules, lowest first.
    pub fn rules(&self, address: Ipv4Addr) -> Vec<u32> {
        self.rules.of(address).collect()
    }

    pub fn pins(&self, address: Ipv4Addr) -> Vec<u32> {
        self.pins.of(address).collect()
    }

    pub fn lists_naming(&self, address: Ipv4Addr) -> Vec<ListId> {
        self.listed.of(address).collect()
    }

    pub fn lists(&self) -> impl Iterator<Item = (ListId, &List)> {
        self.lists.iter().map(|(&id, list)| (id, list))
    }

    pub fn list(&self, id: ListId) -> &List {
        &self.lists[&id]
    }

    /// Lowest priority first.
    pub fn slots_of(&self, address: Ipv4Addr) -> impl DoubleEndedIterator<Item = (Slot, &SlotContent)> {
        let at = |priority| Slot { address, priority, destination: Ipv4Net::default() };
        self.slots.range(at(0)..at(u32::MAX)).map(|(&slot, content)| (slot, content))
    }

    pub fn theirs_for(&self, address: Ipv4Addr) -> impl Iterator<Item = &Rule> {
        self.theirs.get(&address).into_iter().flatten()
    }

    pub fn has_rule(&self, address: Ipv4Addr) -> bool {
        self.rules.has(address)
    }

    pub fn has_range_rule(&self, address: Ipv4Addr) -> bool {
        self.slots_of(address).any(|(_, content)| content.has_rule)
    }

    pub fn has_any_rule(&self, address: Ipv4Addr) -> bool {
        self.steers(address) || self.has_rule(address) || self.has_range_rule(address)
    }

    pub fn has_plain_record(&self, address: Ipv4Addr) -> bool {
        self.pins.has(address) || self.listed.has(address)
    }

    pub fn is_recorded(&self, address: Ipv4Addr) -> bool {
        self.has_plain_record(address) || self.slots_of(address).any(|(_, content)| !content.records.is_empty())
    }

    pub fn is_foreign(&self, address: Ipv4Addr) -> bool {
        self.foreign.contains(&address)
    }

    /// Whether it has a plain rule. One with no record may be for another table, so it counts once it is adopted.
    pub fn steers(&self, address: Ipv4Addr) -> bool {
        let recorded = self.has_plain_record(address) || self.is_foreign(address);
        recorded && (self.generation == Generation::ListsOnly || self.has_rule(address))
    }

    pub fn loses_rule(&self, address: Ipv4Addr, after: &Self) -> bool {
        let is_gone = |slot| after.slots.get(&slot).is_none_or(|content| !content.has_rule);
        self.steers(address) && !after.steers(address) && !after.has_rule(address)
            || self.slots_of(address).any(|(slot, content)| content.table.is_some() && is_gone(slot))
    }

    /// Whether a rule at this priority comes before one that the address relies on.
    pub fn is_behind(&self, address: Ipv4Addr, priority: u32) -> bool {
        let last_range = self.slots_of(address).rfind(|(_, content)| content.has_rule).map(|(slot, _)| slot.priority);
        last_range.or_else(|| self.rules.of(address).next()).is_some_and(|ours| priority < ours)
    }

    pub fn has_records(&self) -> bool {
        let has_ranges = self.slots.values().any(|content| !content.records.is_empty());
        !self.pins.0.is_empty() || !self.lists.is_empty() || self.has_stranded_list || has_ranges
    }

    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        let recorded = self.pins.addresses().chain(self.listed.addresses());
        self.rules.addresses().chain(recorded).chain(self.slots.keys().map(|slot| slot.address))
    }

    pub fn tables(&self) -> BTreeSet<Table> {
        let plain = self.rules.addresses().any(|address| self.steers(address)).then_some(Table::WAN);
        self.slots.values().filter_map(|content| content.table).filter(|it| *it != Table::MAIN).chain(plain).collect()
    }

    /// Whether a plain rule or one in a slot is believed to be where this one is.
    pub fn accounts_for(&self, rule: &Rule) -> bool {
        let is_plain = |address| !rule.has_destination() && self.rules.0.contains(&(address, rule.priority));
        rule.address().is_some_and(is_plain)
            || Slot::of(rule).and_then(|slot| self.slots.get(&slot)).is_some_and(|content| content.has_rule)
    }

    pub fn is_missing_from(&self, listing: &[Rule], concerns: impl Fn(Ipv4Addr) -> bool) -> bool {
        let listed = places(listing);
        let plain = self.rules.0.iter().map(|&(address, priority)| (address, priority, Ipv4Net::default()));
        let ranges = self.slots.iter().filter(|(_, content)| content.table.is_some());
        let mut believed = plain.chain(ranges.map(|(slot, _)| (slot.address, slot.priority, slot.destination)));
        believed.any(|place| concerns(place.0) && !listed.contains(&place))
    }

    /// Whether the reading has a record with no rule, for an address that no record was known to name.
    pub fn finds_empty_records(&self, reading: &Reading) -> bool {
        let listed = places(&reading.rules);
        let plain: BTreeSet<_> = listed.iter().filter(|place| place.2.prefix_len() == 0).map(|place| place.0).collect();
        let is_new = |address| !self.is_recorded(address) && !self.is_foreign(address);
        let in_lists = reading.lists.iter().flat_map(|list| list.addresses.iter().copied());
        let pinned = reading.records.iter().filter_map(Pin::of).map(|pin| pin.address);
        let mut slots = reading.records.iter().filter_map(RangePin::of).map(|pin| pin.slot);
        in_lists.chain(pinned).any(|address| !plain.contains(&address) && is_new(address))
            || slots.any(|it| !listed.contains(&(it.address, it.priority, it.destination)) && is_new(it.address))
    }

    /// Where the kernel puts a rule that is given no priority.
    pub fn next_priority(&self) -> u32 {
        self.priorities.first_key_value().map_or(0, |(lowest, _)| lowest.saturating_sub(1))
    }

    /// The plain rule that deleting this pin would remove.
    pub fn taken_by(&self, pin: Pin) -> Option<Pin> {
        let priority = self.rules.of(pin.address).find(|&priority| pin.priority == 0 || priority == pin.priority)?;
        Some(Pin { priority, ..pin })
    }

    /// The lowest priority of a rule that is not plain, and that deleting this pin could take: a DELETE with no
    /// destination matches any. A list's DELETE is like that of a pin at 0.
    pub fn lowest_at_risk(&self, pin: Pin) -> Option<u32> {
        let theirs = self.theirs_for(pin.address).filter(|rule| rule.may_use(Table::WAN)).map(|rule| rule.priority);
        let ours =
            self.slots_of(pin.address).filter(|(_, it)| it.has_rule && it.table.is_none_or(|it| it == Table::WAN));
        theirs.chain(ours.map(|(slot, _)| slot.priority)).filter(|&it| [0, it].contains(&pin.priority)).min()
    }

    /// Whether deleting the pin this many times takes only plain rules. Of two at one priority the plain one is the
    /// older, and goes first: the kernel refuses to add it second.
    pub fn takes_only_plain(&self, pin: Pin, times: usize) -> bool {
        let last = self.rules.of(pin.address).filter(|&priority| [0, priority].contains(&pin.priority)).nth(times - 1);
        self.lowest_at_risk(pin).is_none_or(|at_risk| last.is_some_and(|last| last <= at_risk))
    }

    pub fn new_list(&self, addresses: Vec<Ipv4Addr>) -> List {
        List { name: ListName::numbered(u64::from(self.last_serial) + 1), addresses }
    }

    pub fn apply(&mut self, write: &Write) {
        match write {
            Write::AddList(list) => {
                for &address in
                    list.addresses.iter().filter(|_| self.generation != Generation::ListsOnly).collect::<Vec<_>>()
                {
                    self.insert_rule(Pin { address, priority: self.next_priority() });
                }
                self.insert_list(list.clone());
            }
            Write::DeleteList(list) => {
                let known = list.addresses.first().map(|&address| self.lists_naming(address));
                let candidates = known.unwrap_or_else(|| self.lists.keys().copied().collect());
                let Some(id) = candidates.into_iter().find(|&id| self.list(id).name == list.name) else { return };
                self.lists.remove(&id);
                for &address in &list.addresses {
                    self.listed.0.remove(&(address, id));
                    self.remove_rule(Pin { address, priority: 0 });
                }
            }
            Write::AddPin(pin) => {
                self.insert_pin(*pin);
                let priority = if pin.priority == 0 { self.next_priority() } else { pin.priority };
                self.insert_rule(Pin { priority, ..*pin });
            }
            Write::DeletePin(pin) => {
                self.pins.0.remove(&(pin.address, pin.priority));
                self.remove_rule(*pin);
            }
            Write::AddRange(pin) => {
                let content = self.slots.entry(pin.slot).or_default();
                content.records.push(*pin);
                if !std::mem::replace(&mut content.has_rule, true) {
                    content.table = Some(pin.table);
                    self.occupy(pin.slot.priority);
                }
            }
            Write::DeleteRange(pin) => self.remove_range(pin),
        }
    }

    pub fn repack(&mut self) {
        [&mut self.rules.0, &mut self.pins.0, &mut self.listed.0].into_iter().for_each(repack);
    }

    pub fn insert_list(&mut self, list: List) {
        let id = self.lists.last_key_value().map_or(0, |(last, _)| last + 1);
        self.last_serial = self.last_serial.max(list.name.serial().unwrap_or(0));
        self.listed.0.extend(list.addresses.iter().map(|&address| (address, id)));
        self.lists.insert(id, list);
    }

    pub fn insert_pin(&mut self, pin: Pin) {
        self.pins.0.insert((pin.address, pin.priority));
    }

    pub fn insert_rule(&mut self, rule: Pin) {
        if self.rules.0.insert((rule.address, rule.priority)) {
            self.occupy(rule.priority);
        }
    }

    pub fn occupy(&mut self, priority: u32) {
        *self.priorities.entry(priority).or_default() += 1;
    }

    fn vacate(&mut self, priority: u32) {
        match self.priorities.get_mut(&priority) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.priorities.remove(&priority)),
        }
    }

    fn remove_rule(&mut self, pin: Pin) {
        let Some(rule) = self.taken_by(pin) else { return };
        self.rules.0.remove(&(rule.address, rule.priority));
        self.vacate(rule.priority);
    }

    /// A rule of unknown table is taken to be there still, until a reading shows otherwise.
    fn remove_range(&mut self, pin: &RangePin) {
        let Some(mut content) = self.slots.remove(&pin.slot) else { return };
        content.records.retain(|record| record != pin);
        if content.table.take_if(|table| *table == pin.table).is_some() {
            content.has_rule = false;
            self.vacate(pin.slot.priority);
        }
        if content.has_rule || !content.records.is_empty() {
            self.slots.insert(pin.slot, content);
        }
    }
}

fn places(listing: &[Rule]) -> BTreeSet<(Ipv4Addr, u32, Ipv4Net)> {
    listing.iter().filter_map(|rule| Some((rule.address()?, rule.priority, rule.destination))).collect()
}

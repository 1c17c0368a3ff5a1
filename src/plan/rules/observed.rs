//! The observed state of a replica: the last reading, moved on by each confirmed write as the kernel would be.
//!
//! A plain rule sends all of one address's traffic to table 40. Our other rules are in slots.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    ops::RangeInclusive,
};

use ipnet::Ipv4Net;

use super::limits::Size;
use crate::model::{
    Generation, List, ListName, Naming, OtherRule, Pin, Pinned, PlainRule, Reading, RecordKind, Rule, Slot, Table,
    Write, repack,
};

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
    /// While the rule's table is unknown, the one to claim it with.
    pub likely_table: Option<Table>,
    pub records: Vec<Pin>,
}

impl SlotContent {
    pub fn has_rule_of_unknown_table(&self) -> bool {
        self.has_rule && self.table.is_none()
    }
}

#[derive(Default)]
pub struct Observed {
    pub generation: Generation,
    pub size: Size,
    pub has_foreign_lists: bool,
    /// A list of ours that cannot be deleted without corrupting the others.
    pub has_stranded_list: bool,
    /// The rule for the replica's own address is the last thing that its start-up adds.
    pub has_own_rule: bool,
    /// The highest priority below the pins' that someone else has recorded. No rule of ours may come before it.
    pub exception: Option<u32>,
    pub slots: BTreeMap<Slot, SlotContent>,
    /// The names that torn records have used up.
    pub torn: BTreeSet<Pin>,
    /// Addresses that someone else's record gives a plain rule.
    pub foreign: BTreeSet<Ipv4Addr>,
    /// Other people's rules for single addresses that are not plain. A careless DELETE can take them.
    pub at_risk: BTreeMap<Ipv4Addr, Vec<Rule>>,
    /// For each address that has any, its first rule with no record that we could not claim. It is in `at_risk` too.
    pub doubtful: BTreeMap<Ipv4Addr, Rule>,
    /// The first few hundred of all that is other people's, to report.
    pub others_to_report: Vec<OtherRule>,
    /// The priorities of the kernel's plain rules.
    rules: ByAddress,
    /// The priorities of our pins for plain rules, and the naming of those that do not have their first name.
    pins: ByAddress,
    renamed: BTreeMap<PlainRule, Naming>,
    /// Our lists, and those of upstream's that we are taking over.
    lists: BTreeMap<ListId, List>,
    listed: ByAddress,
    /// How many rules sit at each priority. The lowest decides where a list's next rule lands.
    priorities: BTreeMap<u32, u32>,
    last_serial: u32,
}

fn all_slots_of(address: Ipv4Addr) -> RangeInclusive<Slot> {
    let first = Slot { address, priority: 0, destination: Ipv4Addr::UNSPECIFIED.into() };
    first..=Slot { address, priority: u32::MAX, destination: Ipv4Net::default() }
}

/// The source, priority and destination of each rule for a single address.
fn places(listing: &[Rule]) -> BTreeSet<(Ipv4Addr, u32, Ipv4Net)> {
    listing.iter().filter_map(|rule| Some((rule.address()?, rule.priority, rule.destination))).collect()
}

/// What it holds.
impl Observed {
    /// The priorities of the address's plain rules, lowest first.
    pub fn rules(&self, address: Ipv4Addr) -> Vec<u32> {
        self.rules.of(address).collect()
    }

    /// The priorities of our pins for the address's plain rules, lowest first.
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

    /// The narrowest range first.
    pub fn slots_of(&self, address: Ipv4Addr) -> impl DoubleEndedIterator<Item = (Slot, &SlotContent)> {
        self.slots.range(all_slots_of(address)).map(|(&slot, content)| (slot, content))
    }

    pub fn at_risk_for(&self, address: Ipv4Addr) -> impl Iterator<Item = &Rule> {
        self.at_risk.get(&address).into_iter().flatten()
    }

    pub fn has_plain_rule(&self, address: Ipv4Addr) -> bool {
        self.rules.has(address)
    }

    pub fn has_range_rule(&self, address: Ipv4Addr) -> bool {
        self.slots_of(address).any(|(_, content)| content.has_rule)
    }

    pub fn has_any_rule(&self, address: Ipv4Addr) -> bool {
        self.steers(address) || self.has_plain_rule(address) || self.has_range_rule(address)
    }

    pub fn count_rules(&self, address: Ipv4Addr) -> usize {
        let plain = self.rules.of(address).count().max(self.steers(address).into());
        plain + self.slots_of(address).filter(|(_, content)| content.has_rule).count()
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

    /// Whether it has a plain rule. One with no record may be for another table, so it counts once it is claimed.
    pub fn steers(&self, address: Ipv4Addr) -> bool {
        let is_recorded = self.has_plain_record(address) || self.is_foreign(address);
        is_recorded && (self.generation == Generation::ListsOnly || self.has_plain_rule(address))
    }

    pub fn has_unrecorded_rule(&self, address: Ipv4Addr) -> bool {
        let is_unrecorded = |content: &SlotContent| content.table.is_none() || content.records.is_empty();
        self.has_plain_rule(address) && !self.steers(address)
            || self.slots_of(address).any(|(_, content)| content.has_rule && is_unrecorded(content))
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

    /// An address can come more than once.
    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        let recorded = self.pins.addresses().chain(self.listed.addresses());
        self.rules.addresses().chain(recorded).chain(self.slots.keys().map(|slot| slot.address))
    }

    pub fn tables(&self) -> BTreeSet<Table> {
        let plain = self.rules.addresses().any(|address| self.steers(address)).then_some(Table::WAN);
        self.slots.values().filter_map(|content| content.table).filter(|it| *it != Table::MAIN).chain(plain).collect()
    }
}

/// How it compares with a later look at the replica.
impl Observed {
    pub fn loses_rule(&self, address: Ipv4Addr, after: &Self) -> bool {
        let is_gone = |slot| after.slots.get(&slot).is_none_or(|content| !content.has_rule);
        self.steers(address) && !after.steers(address) && !after.has_plain_rule(address)
            || self.slots_of(address).any(|(slot, content)| content.table.is_some() && is_gone(slot))
    }

    /// Whether it has a plain rule, or one in a slot, where this rule is.
    pub fn accounts_for(&self, rule: &Rule) -> bool {
        let is_plain = |address| !rule.has_destination() && self.rules.0.contains(&(address, rule.priority));
        rule.address().is_some_and(is_plain)
            || Slot::of(rule).and_then(|slot| self.slots.get(&slot)).is_some_and(|content| content.has_rule)
    }

    pub fn is_missing_from(&self, listing: &[Rule], is_compared: impl Fn(Ipv4Addr) -> bool) -> bool {
        let listed = places(listing);
        let plain = self.rules.0.iter().map(|&(address, priority)| (address, priority, Ipv4Net::default()));
        let ranges = self.slots.iter().filter(|(_, content)| content.table.is_some());
        let mut expected = plain.chain(ranges.map(|(slot, _)| (slot.address, slot.priority, slot.destination)));
        expected.any(|place| is_compared(place.0) && !listed.contains(&place))
    }

    /// Whether the reading has a record with no rule, for an address that no record was known to name.
    pub fn finds_empty_records(&self, reading: &Reading) -> bool {
        let listed = places(&reading.rules);
        let plain: BTreeSet<_> = listed.iter().filter(|place| place.2.prefix_len() == 0).map(|place| place.0).collect();
        let is_new = |address| !self.is_recorded(address) && !self.is_foreign(address);
        let lacks_plain_rule = |address| !plain.contains(&address) && is_new(address);
        let lacks_its_rule = |record| match RecordKind::of(record) {
            RecordKind::Ours(Pin { target: Pinned::Plain(rule), .. }) => lacks_plain_rule(rule.address),
            RecordKind::Ours(Pin { target: Pinned::Range(slot, _), .. }) => {
                !listed.contains(&(slot.address, slot.priority, slot.destination)) && is_new(slot.address)
            }
            _ => false,
        };
        reading.lists.iter().flat_map(|list| &list.addresses).any(|&address| lacks_plain_rule(address))
            || reading.records.iter().any(lacks_its_rule)
    }
}

/// What a write would do to it.
impl Observed {
    /// Where the kernel puts a rule that is given no priority.
    pub fn next_priority(&self) -> u32 {
        self.priorities.first_key_value().map_or(0, |(lowest, _)| lowest.saturating_sub(1))
    }

    /// The plain rule that deleting this pin would remove. A pin at 0, like a list, takes the address's lowest.
    pub fn taken_by(&self, pin: PlainRule) -> Option<PlainRule> {
        let priority = self.rules.of(pin.address).find(|&priority| pin.priority == 0 || priority == pin.priority)?;
        Some(PlainRule { priority, ..pin })
    }

    /// The lowest priority of a rule that is not plain, and that deleting this pin could take: a DELETE with no
    /// destination matches any. A list's DELETE is like that of a pin at 0.
    pub fn lowest_at_risk(&self, pin: PlainRule) -> Option<u32> {
        let theirs = self.at_risk_for(pin.address).filter(|rule| rule.may_use(Table::WAN)).map(|rule| rule.priority);
        let may_use_wan = |content: &SlotContent| content.has_rule && content.table.is_none_or(|it| it == Table::WAN);
        let ours =
            self.slots_of(pin.address).filter(|(_, content)| may_use_wan(content)).map(|(slot, _)| slot.priority);
        theirs.chain(ours).filter(|&priority| pin.priority == 0 || priority == pin.priority).min()
    }

    /// Whether deleting the pin this many times takes only plain rules. Of two at one priority the plain one is the
    /// older, and goes first: the kernel refuses to add it second.
    pub fn takes_only_plain(&self, pin: PlainRule, times: usize) -> bool {
        let last = self.rules.of(pin.address).filter(|&priority| [0, priority].contains(&pin.priority)).nth(times - 1);
        self.lowest_at_risk(pin).is_none_or(|at_risk| last.is_some_and(|last| last <= at_risk))
    }

    /// Whether a write to the slot could hit a rule that is not the slot's.
    pub fn is_shared(&self, slot: Slot) -> bool {
        let has_no_destination = slot.destination.prefix_len() == 0;
        let place = (slot.address, slot.priority);
        let mut theirs = self.at_risk_for(slot.address).filter(|rule| rule.priority == slot.priority);
        theirs.any(|rule| has_no_destination || rule.destination == slot.destination)
            || has_no_destination && (self.rules.0.contains(&place) || self.pins.0.contains(&place))
    }

    /// Whether the write, for this one of its addresses, meets a rule whose table is not known.
    pub fn is_blind_write(&self, write: &Write, address: Ipv4Addr) -> bool {
        match write {
            Write::AddPin(Pin { target: Pinned::Range(slot, _), .. })
            | Write::DeletePin(Pin { target: Pinned::Range(slot, _), .. }) => {
                self.slots.get(slot).is_some_and(SlotContent::has_rule_of_unknown_table)
            }
            Write::AddList(_) | Write::AddPin(_) => self.has_plain_rule(address) && !self.steers(address),
            Write::DeleteList(_) | Write::DeletePin(_) => false,
        }
    }

    pub fn new_list(&self, addresses: Vec<Ipv4Addr>) -> List {
        List { name: ListName::numbered(u64::from(self.last_serial) + 1), addresses }
    }

    /// A pin with the first name that no torn record has used up.
    pub fn new_pin(&self, target: Pinned) -> Pin {
        let is_free = |&number: &u16| !self.torn.contains(&Pin { target, naming: Naming::Nth(number) });
        Pin { target, naming: Naming::Nth((1..u16::MAX).find(is_free).unwrap_or(u16::MAX)) }
    }

    /// Our pin for this plain rule, under the name that it has on the replica.
    pub fn pin_of(&self, rule: PlainRule) -> Pin {
        Pin { target: Pinned::Plain(rule), naming: self.renamed.get(&rule).copied().unwrap_or(Naming::Nth(1)) }
    }
}

/// How it is changed.
impl Observed {
    pub fn new(reading: &Reading) -> Self {
        Self { generation: reading.generation, size: Size::of_records(reading), ..Self::default() }
    }

    pub fn apply(&mut self, write: &Write) {
        self.size.apply_to_records(write);
        match write {
            Write::AddList(list) => self.add_list(list),
            Write::DeleteList(list) => self.delete_list(list),
            Write::AddPin(pin) => self.add_pin(*pin),
            Write::DeletePin(pin) => self.delete_pin(*pin),
        }
    }

    /// Like `apply`, but a DELETE also takes a rule of unknown table.
    pub fn assume(&mut self, write: &Write) {
        self.apply(write);
        if let Write::DeletePin(Pin { target: Pinned::Range(slot, _), .. }) = write {
            self.slots.remove(slot);
        }
    }

    pub fn suggest_table(&mut self, address: Ipv4Addr, table: Table) {
        for (_, content) in self.slots.range_mut(all_slots_of(address)) {
            content.likely_table.get_or_insert(table);
        }
    }

    /// Rebuilds the B-trees: inserting a sorted listing leaves their nodes half empty.
    pub fn repack(&mut self) {
        repack(&mut self.rules.0);
        repack(&mut self.pins.0);
        repack(&mut self.listed.0);
    }

    pub fn insert_list(&mut self, list: List) {
        let id = self.lists.last_key_value().map_or(0, |(last, _)| last + 1);
        self.last_serial = self.last_serial.max(list.name.serial().unwrap_or(0));
        self.listed.0.extend(list.addresses.iter().map(|&address| (address, id)));
        self.lists.insert(id, list);
    }

    pub fn insert_record(&mut self, pin: Pin) {
        match pin.target {
            Pinned::Plain(rule) => {
                self.pins.0.insert((rule.address, rule.priority));
                if pin.naming != Naming::Nth(1) {
                    self.renamed.insert(rule, pin.naming);
                }
            }
            Pinned::Range(slot, _) => {
                let records = &mut self.slots.entry(slot).or_default().records;
                if !records.contains(&pin) {
                    records.reserve_exact(1);
                    records.push(pin);
                }
            }
        }
    }

    pub fn insert_rule(&mut self, rule: PlainRule) {
        if self.rules.0.insert((rule.address, rule.priority)) {
            self.occupy(rule.priority);
        }
    }

    /// Counts one more rule in the kernel, whoever's it is.
    pub fn occupy(&mut self, priority: u32) {
        *self.priorities.entry(priority).or_default() += 1;
        self.size.rules += 1;
    }

    fn vacate(&mut self, priority: u32) {
        let Some(count) = self.priorities.get_mut(&priority) else { return };
        *count -= 1;
        self.size.rules -= 1;
        if *count == 0 {
            self.priorities.remove(&priority);
        }
    }

    fn add_list(&mut self, list: &List) {
        if self.generation != Generation::ListsOnly {
            for &address in &list.addresses {
                self.insert_rule(PlainRule { address, priority: self.next_priority() });
            }
        }
        self.insert_list(list.clone());
    }

    fn delete_list(&mut self, list: &List) {
        let candidates = match list.addresses.first() {
            Some(&address) => self.lists_naming(address),
            None => self.lists.keys().copied().collect(),
        };
        let Some(id) = candidates.into_iter().find(|&id| self.list(id).name == list.name) else { return };
        self.lists.remove(&id);
        for &address in &list.addresses {
            self.listed.0.remove(&(address, id));
            self.remove_rule(PlainRule::lowest_of(address));
        }
    }

    /// A claim is taken to have named the right table, until a reading shows otherwise.
    fn add_pin(&mut self, pin: Pin) {
        self.insert_record(pin);
        match pin.target {
            Pinned::Plain(rule) => {
                let priority = if rule.priority == 0 { self.next_priority() } else { rule.priority };
                self.insert_rule(PlainRule { priority, ..rule });
            }
            Pinned::Range(slot, table) => {
                let content = self.slots.entry(slot).or_default();
                content.table = Some(table);
                if !content.has_rule {
                    content.has_rule = true;
                    self.occupy(slot.priority);
                }
            }
        }
    }

    /// A rule of unknown table is taken to be there still, until a reading shows otherwise.
    fn delete_pin(&mut self, pin: Pin) {
        match pin.target {
            Pinned::Plain(rule) => {
                self.pins.0.remove(&(rule.address, rule.priority));
                self.renamed.remove(&rule);
                self.remove_rule(rule);
            }
            Pinned::Range(slot, table) => {
                let Some(mut content) = self.slots.remove(&slot) else { return };
                content.records.retain(|record| *record != pin);
                if content.table == Some(table) {
                    content.table = None;
                    content.has_rule = false;
                    self.vacate(slot.priority);
                }
                if content.has_rule || !content.records.is_empty() {
                    self.slots.insert(slot, content);
                }
            }
        }
    }

    fn remove_rule(&mut self, pin: PlainRule) {
        let Some(rule) = self.taken_by(pin) else { return };
        self.rules.0.remove(&(rule.address, rule.priority));
        self.vacate(rule.priority);
    }
}

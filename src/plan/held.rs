//! What a replica is believed to hold: the last reading, moved on by each write as the kernel would be.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use super::{Generation, List, ListName, Rule, Write};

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

#[derive(Default)]
pub struct Held {
    pub generation: Generation,
    pub has_foreign_lists: bool,
    /// A list of ours that cannot be deleted without corrupting the others.
    pub has_stranded_list: bool,
    rules: ByAddress,
    pins: ByAddress,
    /// Our lists, and those of upstream's that we are taking over.
    lists: BTreeMap<ListId, List>,
    listed: ByAddress,
    foreign: BTreeSet<Ipv4Addr>,
    /// How many rules sit at each priority. The lowest decides where a list's next rule lands.
    priorities: BTreeMap<u32, u32>,
    last_serial: u32,
}

impl Held {
    pub fn new(generation: Generation, floor: Option<u32>) -> Self {
        Self { generation, priorities: floor.map(|floor| (floor, 1)).into_iter().collect(), ..Self::default() }
    }

    /// The priorities of the address's rules, lowest first.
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

    pub fn has_rule(&self, address: Ipv4Addr) -> bool {
        self.rules.has(address)
    }

    pub fn is_recorded(&self, address: Ipv4Addr) -> bool {
        self.pins.has(address) || self.listed.has(address)
    }

    pub fn is_foreign(&self, address: Ipv4Addr) -> bool {
        self.foreign.contains(&address)
    }

    /// A rule with no record may be for another table, so it does not count until it is adopted.
    pub fn steers(&self, address: Ipv4Addr) -> bool {
        let recorded = self.is_recorded(address) || self.is_foreign(address);
        recorded && (self.generation == Generation::ListsOnly || self.has_rule(address))
    }

    pub fn record_count(&self) -> usize {
        self.pins.0.len() + self.lists.values().filter(|list| list.name.is_ours()).count()
    }

    pub fn has_records(&self) -> bool {
        !self.pins.0.is_empty() || !self.lists.is_empty() || self.has_stranded_list
    }

    pub fn recorded_addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.pins.addresses().chain(self.listed.addresses())
    }

    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.rules.addresses().chain(self.recorded_addresses())
    }

    /// Where the kernel puts a rule that is given no priority.
    pub fn next_priority(&self) -> u32 {
        self.priorities.first_key_value().map_or(0, |(lowest, _)| lowest.saturating_sub(1))
    }

    /// The rule that deleting this pin would remove.
    pub fn taken_by(&self, pin: Rule) -> Option<Rule> {
        let priority = self.rules.of(pin.address).find(|&priority| pin.priority == 0 || priority == pin.priority)?;
        Some(Rule { priority, ..pin })
    }

    pub fn new_list(&self, addresses: Vec<Ipv4Addr>) -> List {
        List { name: ListName::numbered(u64::from(self.last_serial) + 1), addresses }
    }

    pub fn apply(&mut self, write: &Write) {
        match write {
            Write::AddList(list) => {
                for &address in &list.addresses {
                    self.insert_rule(Rule { address, priority: self.next_priority() });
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
                    self.remove_rule(Rule { address, priority: 0 });
                }
            }
            Write::AddPin(pin) => {
                self.insert_pin(*pin);
                self.insert_rule(if pin.priority == 0 {
                    Rule { priority: self.next_priority(), ..*pin }
                } else {
                    *pin
                });
            }
            Write::DeletePin(pin) => {
                self.pins.0.remove(&(pin.address, pin.priority));
                self.remove_rule(*pin);
            }
        }
    }

    /// Frees the room that a B-tree wastes when it is filled in order.
    pub fn repack(&mut self) {
        for ByAddress(pairs) in [&mut self.rules, &mut self.pins, &mut self.listed] {
            *pairs = std::mem::take(pairs).into_iter().collect();
        }
    }

    pub fn insert_list(&mut self, list: List) {
        let id = self.lists.last_key_value().map_or(0, |(last, _)| last + 1);
        self.last_serial = self.last_serial.max(list.name.serial().unwrap_or(0));
        self.listed.0.extend(list.addresses.iter().map(|&address| (address, id)));
        self.lists.insert(id, list);
    }

    pub fn insert_pin(&mut self, pin: Rule) {
        self.pins.0.insert((pin.address, pin.priority));
    }

    pub fn insert_foreign(&mut self, addresses: Vec<Ipv4Addr>) {
        self.foreign.extend(addresses);
    }

    pub fn insert_rule(&mut self, rule: Rule) {
        if self.rules.0.insert((rule.address, rule.priority)) {
            self.occupy(rule.priority);
        }
    }

    pub fn occupy(&mut self, priority: u32) {
        *self.priorities.entry(priority).or_default() += 1;
    }

    fn remove_rule(&mut self, pin: Rule) {
        let Some(rule) = self.taken_by(pin) else { return };
        self.rules.0.remove(&(rule.address, rule.priority));
        match self.priorities.get_mut(&rule.priority) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.priorities.remove(&rule.priority)),
        }
    }
}

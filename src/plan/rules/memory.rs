//! What one reading of a replica cannot tell. Losing this memory never costs a running pod its rule.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use super::observed::Observed;
use crate::model::{Generation, List, ListName, NotAdopted, Pin, Slot, Table, Write};

#[derive(Default)]
pub struct Memory {
    /// Addresses that were members' or that a record or a write of ours named, and that may have a rule with no record.
    pub ours: BTreeSet<Ipv4Addr>,
    /// The plain rules that were removed since the last reading. Priority 0 stands for all of an address's.
    pub cleared: BTreeSet<Pin>,
    /// Addresses that had such a rule all the same. It may be for another table, which shows once it is claimed.
    pub survivors: BTreeSet<Ipv4Addr>,
    /// Rules that look plain and are not: the kernel showed them twice.
    pub immovable: BTreeSet<Pin>,
    /// The tables that each rule of unknown table has been found not to be for.
    pub ruled_out: BTreeMap<Slot, BTreeSet<Table>>,
    /// The tables that some rule on the replica names, once it has been asked.
    pub tables: Option<BTreeSet<Table>>,
    /// The tables that writes of ours have named, which it may not have shown yet.
    pub written_tables: BTreeSet<Table>,
    /// Takeovers under way. They finish even if a member leaves meanwhile.
    pub adopting: Vec<List>,
    pub adopted: BTreeSet<ListName>,
    pub not_adopted: Vec<(String, NotAdopted)>,
    /// On a lists-only CNF, the addresses of the list that was deleted to be made again.
    pub unlisted: BTreeSet<Ipv4Addr>,
}

impl Memory {
    pub fn immovable(&self) -> impl Iterator<Item = Ipv4Addr> {
        let given_up = self.ruled_out.keys().filter(|&&slot| self.has_given_up(slot));
        self.immovable.iter().map(|rule| rule.address).chain(given_up.map(|slot| slot.address))
    }

    pub fn has_given_up(&self, slot: Slot) -> bool {
        self.tables.is_some() && self.guess(slot, None).is_none()
    }

    /// The next table to try for a rule with no record.
    pub fn guess(&self, slot: Slot, likeliest: Option<Table>) -> Option<Table> {
        let named = self
            .written_tables
            .iter()
            .chain(self.tables.iter().flatten())
            .copied()
            .filter(|table| table.is_for_uplinks());
        let mut tables = likeliest.into_iter().chain([Table::WAN, Table::MAIN]).chain(named);
        tables.find(|table| self.ruled_out.get(&slot).is_none_or(|ruled_out| !ruled_out.contains(table)))
    }

    pub fn own(&mut self, addresses: impl Iterator<Item = Ipv4Addr>, observed: &Observed) {
        let has_stray = |&address: &Ipv4Addr| {
            observed.has_rule(address) && !observed.has_plain_record(address) && !observed.is_foreign(address)
                || observed.slots_of(address).any(|(_, content)| content.table.is_none() || content.records.is_empty())
        };
        self.ours.extend(addresses.filter(has_stray));
    }

    pub fn begin(&mut self, write: &Write, generation: Generation) {
        self.ours.extend(write.addresses());
        for &address in write.addresses() {
            let at = |priority| Pin { address, priority };
            let may_return = |rule: &Pin| match write {
                Write::AddPin(pin) if pin.priority > 0 => [0, pin.priority].contains(&rule.priority),
                Write::DeletePin(_) | Write::DeleteList(_) => false,
                _ => true,
            };
            self.cleared.extract_if(at(0)..=at(u32::MAX), may_return).for_each(drop);
        }
        if let Write::AddRange(pin) = write {
            self.written_tables.insert(pin.table);
        }
        if let (Write::DeleteList(list), Generation::ListsOnly) = (write, generation) {
            self.unlisted = list.addresses.iter().copied().collect();
        }
    }

    pub fn confirm(&mut self, write: &Write, after: &Observed) {
        for &address in write.addresses().iter().filter(|&&address| after.is_recorded(address)) {
            self.ours.remove(&address);
        }
        match write {
            Write::AddList(_) => self.unlisted.clear(),
            Write::DeleteList(list) if !list.name.is_ours() => {
                self.adopting.retain(|adopting| adopting.name != list.name);
                self.adopted.insert(list.name.clone());
            }
            Write::DeleteRange(pin) if after.slots.get(&pin.slot).is_some_and(|content| content.has_rule) => {
                self.ruled_out.entry(pin.slot).or_default().insert(pin.table);
            }
            _ => {}
        }
        if matches!(write, Write::DeleteList(_) | Write::DeletePin(_)) {
            let bare = write.addresses().iter().filter(|&&address| !after.has_rule(address));
            self.cleared.extend(bare.map(|&address| Pin { address, priority: 0 }));
        }
        if let Write::DeletePin(pin @ Pin { priority: 1.., .. }) = write {
            self.cleared.insert(*pin);
        }
    }
}

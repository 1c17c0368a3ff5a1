//! What one reading of a replica cannot tell. Losing this memory never costs a running pod its rule.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
};

use ipnet::Ipv4Net;

use super::observed::Observed;
use crate::model::{Generation, List, ListName, NotAdopted, Slot, Table, Write};

pub struct Memory {
    own_address: IpAddr,
    /// Rules of no known owner are removed where their address is in these.
    prune: Vec<Ipv4Net>,
    /// Addresses whose rules with no record we may claim: they were members', or a record or write of ours named them.
    pub ours: BTreeSet<Ipv4Addr>,
    /// Rules with no record that a claim has missed, with the tables that were tried. A claim for the wrong table adds
    /// a second rule in the same place, which the next reading shows.
    pub missed: BTreeMap<Slot, BTreeSet<Table>>,
    /// The tables that some rule on the replica names.
    pub named_tables: BTreeSet<Table>,
    /// Takeovers under way. They finish even if a member leaves meanwhile.
    pub adopting: Vec<List>,
    pub adopted: BTreeSet<ListName>,
    pub not_adopted: Vec<(String, NotAdopted)>,
    /// On a lists-only CNF, the addresses of the list that was deleted to be made again.
    pub unlisted: BTreeSet<Ipv4Addr>,
}

impl Memory {
    pub fn new(own_address: IpAddr, prune: Vec<Ipv4Net>) -> Self {
        Self {
            own_address,
            prune,
            ours: BTreeSet::new(),
            missed: BTreeMap::new(),
            named_tables: BTreeSet::new(),
            adopting: Vec::new(),
            adopted: BTreeSet::new(),
            not_adopted: Vec::new(),
            unlisted: BTreeSet::new(),
        }
    }

    pub fn is_own_address(&self, address: Ipv4Addr) -> bool {
        self.own_address == IpAddr::V4(address)
    }

    pub fn is_pruned(&self, address: Ipv4Addr) -> bool {
        self.prune.iter().any(|range| range.contains(&address))
    }

    pub fn wants_tables(&self) -> bool {
        self.missed.keys().any(|slot| self.is_pruned(slot.address))
    }

    /// The table to claim a rule of unknown table with. It gets one try, unless `--prune-cidrs` covers it.
    pub fn table_to_claim(&self, slot: Slot, likeliest: Table) -> Option<Table> {
        let Some(tried) = self.missed.get(&slot) else { return Some(likeliest) };
        let named = self.named_tables.iter().copied().filter(|table| table.is_for_uplinks());
        let mut tables = [Table::WAN, Table::MAIN].into_iter().chain(named);
        tables.find(|table| !tried.contains(table)).filter(|_| self.is_pruned(slot.address))
    }

    pub fn has_missed(&self, slot: Slot, table: Table) -> bool {
        self.missed.get(&slot).is_some_and(|tried| tried.contains(&table))
    }

    /// If the write is cut short, the rules that it leaves are still known to be ours.
    pub fn begin(&mut self, write: &Write, generation: Generation) {
        self.ours.extend(write.addresses());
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
            _ => {}
        }
    }
}

//! The kernel's `lookup 40` rules, and when each address gained its first or lost its last.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    ops::RangeBounds,
    time::Instant,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Steered,
    /// By a request.
    Removed,
    /// By a fault.
    Flushed,
}

#[derive(Clone, Copy, Debug)]
pub struct Transition {
    pub at: Instant,
    pub address: Ipv4Addr,
    pub change: Change,
}

#[derive(Default)]
pub struct Kernel {
    /// The lowest priority that others hold.
    pub floor: u32,
    /// In the kernel's order: by priority, then by age.
    rules: BTreeMap<(u32, u64), Ipv4Addr>,
    ages: BTreeMap<Ipv4Addr, BTreeMap<u32, u64>>,
    added: u64,
    pub history: Vec<Transition>,
    /// Rules for other tables, which the CNF's listing does not tell from these.
    pub lookalikes: Vec<(u32, Ipv4Addr)>,
}

impl Kernel {
    /// `ip rule add [prio P] from ADDRESS lookup 40`
    pub fn add(&mut self, address: Ipv4Addr, priority: Option<u32>) {
        let in_use = self.rules().take(1).chain(self.lookalikes.iter().copied()).map(|(priority, _)| priority);
        let priority = priority.unwrap_or(in_use.fold(self.floor, u32::min).saturating_sub(1));
        if !self.steers(address) {
            self.history.push(Transition { at: Instant::now(), address, change: Change::Steered });
        }
        self.added += 1;
        let age = *self.ages.entry(address).or_default().entry(priority).or_insert(self.added);
        self.rules.insert((priority, age), address);
    }

    /// `ip rule del [prio P] from ADDRESS lookup 40`
    pub fn remove(&mut self, address: Ipv4Addr, priority: Option<u32>) {
        self.take(address, priority, Change::Removed);
    }

    pub fn lose(&mut self, address: Ipv4Addr) {
        while self.steers(address) {
            self.take(address, None, Change::Flushed);
        }
    }

    pub fn flush(&mut self, priorities: impl RangeBounds<u32>) {
        for (priority, address) in self.rules().filter(|rule| priorities.contains(&rule.0)).collect::<Vec<_>>() {
            self.take(address, Some(priority), Change::Flushed);
        }
    }

    pub fn restart_mwan3(&mut self) {
        self.flush(1000..4000);
    }

    pub fn rules(&self) -> impl Iterator<Item = (u32, Ipv4Addr)> {
        self.rules.iter().map(|(&(priority, _), &address)| (priority, address))
    }

    pub fn priorities(&self, address: Ipv4Addr) -> Vec<u32> {
        self.ages.get(&address).into_iter().flat_map(BTreeMap::keys).copied().collect()
    }

    pub fn steers(&self, address: Ipv4Addr) -> bool {
        self.ages.contains_key(&address)
    }

    pub fn steered(&self) -> BTreeSet<Ipv4Addr> {
        self.ages.keys().copied().collect()
    }

    fn take(&mut self, address: Ipv4Addr, priority: Option<u32>, change: Change) {
        let Some(ages) = self.ages.get_mut(&address) else { return };
        let Some(rule) = priority.or(ages.keys().next().copied()).and_then(|it| ages.remove_entry(&it)) else { return };
        self.rules.remove(&rule);
        if ages.is_empty() {
            self.ages.remove(&address);
            self.history.push(Transition { at: Instant::now(), address, change });
        }
    }
}

//! Bounds the rules on a replica: those of each confined namespace, and all of them to what can be read back.
//!
//! An address is let in with all of its missing rules or with none. One that does not fit waits, and keeps the rules
//! that it has. Those that wait are let in, oldest first, as room comes free.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use crate::model::{Key, Reading, Write};

/// A tenth of a reply is left for the claims that removing rules needs, and for other people's next writes.
const READABLE_ENTRIES: usize = Reading::MOST_ENTRIES / 10 * 9;
const BYTES_PER_ENTRY: usize = Reading::LARGEST_REPLY / Reading::MOST_ENTRIES;
/// A pin's record is long, so it takes the room of this many entries in a reply.
const ENTRIES_PER_PIN: usize = 2;

/// The length of each of the replica's three listings, in entries.
#[derive(Default)]
pub struct Size {
    pub rules: usize,
    listed_addresses: usize,
    single_records: usize,
}

impl Size {
    pub fn of_records(reading: &Reading) -> Self {
        let for_name = |name: &str| name.len() / BYTES_PER_ENTRY;
        Self {
            rules: 0,
            listed_addresses: reading.lists.iter().map(|it| it.addresses.len() + for_name(it.name.as_str())).sum(),
            single_records: reading.records.iter().map(|record| ENTRIES_PER_PIN + for_name(&record.name)).sum(),
        }
    }

    pub fn apply_to_records(&mut self, write: &Write) {
        match write {
            Write::AddList(list) => self.listed_addresses += list.addresses.len(),
            Write::DeleteList(list) => {
                self.listed_addresses = self.listed_addresses.saturating_sub(list.addresses.len())
            }
            Write::AddPin(_) => self.single_records += ENTRIES_PER_PIN,
            Write::DeletePin(_) => self.single_records = self.single_records.saturating_sub(ENTRIES_PER_PIN),
        }
    }

    /// The longest listing, once this many more rules are added in whichever way.
    fn longest_with(&self, rules: usize) -> usize {
        (self.rules + rules).max(self.listed_addresses + rules).max(self.single_records + ENTRIES_PER_PIN * rules)
    }
}

/// What one address has and asks for, in rules.
#[derive(Clone)]
pub struct Usage {
    pub address: Ipv4Addr,
    /// The confined namespace that answers for it.
    pub tenant: Option<Key>,
    pub held: usize,
    pub wanted: usize,
    /// The wanted rules that it does not hold. During an edit, `held + missing` is more than `wanted`.
    pub missing: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Limit {
    Namespace,
    Readable,
}

pub struct Waiter {
    pub limit: Limit,
    /// Its rules are those of a pod that has left, so they are not kept.
    pub has_only_stale_rules: bool,
    usage: Usage,
    arrival: u64,
}

/// What is counted for one address.
#[derive(Default)]
struct Charge {
    tenant: Option<Key>,
    held: usize,
    /// The wanted rules that it has been let in with, and how many of those are missing.
    granted: usize,
    reserved: usize,
    is_unwanted: bool,
}

#[derive(Default)]
pub struct Limits {
    /// With 0 there is no such limit.
    per_namespace: usize,
    /// Counting costs memory for each address, so it starts only once a limit could be reached.
    is_counting: bool,
    charges: BTreeMap<Ipv4Addr, Charge>,
    /// The sums of the charges: `held + reserved` for each tenant, and `reserved` for all.
    used: BTreeMap<Key, usize>,
    reserved: usize,
    /// As of the last update, with what is reserved.
    longest_listing: usize,
    waiting: BTreeMap<Ipv4Addr, Waiter>,
    arrivals: u64,
    /// The addresses that another replica had no room for.
    last: BTreeSet<Ipv4Addr>,
}

impl Limits {
    pub fn new(per_namespace: usize) -> Self {
        Self { per_namespace, ..Self::default() }
    }

    pub fn is_counting(&self) -> bool {
        self.is_counting
    }

    pub fn counts(&self, address: Ipv4Addr) -> bool {
        self.charges.contains_key(&address) || self.waiting.contains_key(&address)
    }

    pub fn has_room_for_one_rule_each(&self, addresses: usize, size: &Size) -> bool {
        let is_within_namespace_limit = self.per_namespace == 0 || size.rules + addresses <= self.per_namespace;
        is_within_namespace_limit && size.longest_with(addresses) <= READABLE_ENTRIES
    }

    pub fn is_full(&self, size: &Size) -> bool {
        size.longest_with(self.reserved + 1) > READABLE_ENTRIES
    }

    pub fn waiter(&self, address: Ipv4Addr) -> Option<&Waiter> {
        self.waiting.get(&address)
    }

    pub fn waiting(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.waiting.keys().copied()
    }

    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.charges.keys().copied().chain(self.waiting())
    }

    pub fn put_last(&mut self, addresses: BTreeSet<Ipv4Addr>) {
        self.last = addresses;
    }

    /// Takes the present usage of some addresses. Returns the addresses that had been waiting and are now let in.
    pub fn update(&mut self, usages: Vec<Usage>, size: &Size) -> Vec<Ipv4Addr> {
        self.is_counting = true;
        let mut may_have_room = false;
        let mut newcomers = Vec::new();
        // All that is held is counted before anything is let in.
        for usage in usages {
            let before = self.remove_charge(usage.address);
            let is_unwanted = usage.wanted == 0;
            let asks_for_no_more = usage.tenant == before.tenant
                && usage.wanted <= before.granted
                && usage.held + usage.missing <= before.held + before.reserved;
            let is_let_in = usage.missing == 0 || asks_for_no_more;
            let (granted, reserved) = if is_let_in { (usage.wanted, usage.missing) } else { (0, 0) };
            let has_shrunk = usage.held + reserved < before.held + before.reserved;
            let has_changed_tenant = before.tenant.is_some() && usage.tenant != before.tenant;
            may_have_room |= has_shrunk || has_changed_tenant;
            // The rules of a pod that has left count against its namespace until they are gone.
            let tenant = if is_unwanted { before.tenant } else { usage.tenant.clone() };
            self.add_charge(usage.address, Charge { tenant, held: usage.held, granted, reserved, is_unwanted });

            if is_let_in {
                self.waiting.remove(&usage.address);
            } else if let Some(waiter) = self.waiting.get_mut(&usage.address) {
                waiter.has_only_stale_rules &= usage.held > 0;
                waiter.usage = usage;
                may_have_room = true;
            } else {
                newcomers.push((usage, before.is_unwanted));
            }
        }
        may_have_room |= size.longest_with(self.reserved) < self.longest_listing;
        let let_in = if may_have_room { self.let_waiters_in(size) } else { Vec::new() };
        // An address that has rules comes first, so that one which a restart found half done is finished.
        let last = std::mem::take(&mut self.last);
        newcomers.sort_by_key(|(usage, _)| (usage.held == 0, last.contains(&usage.address)));
        for (usage, has_only_stale_rules) in newcomers {
            match self.exceeded_limit(&usage, size) {
                None => self.reserve(&usage),
                Some(limit) => {
                    self.arrivals += 1;
                    let waiter = Waiter { limit, has_only_stale_rules, usage, arrival: self.arrivals };
                    self.waiting.insert(waiter.usage.address, waiter);
                }
            }
        }
        self.longest_listing = size.longest_with(self.reserved);
        let_in
    }

    fn let_waiters_in(&mut self, size: &Size) -> Vec<Ipv4Addr> {
        let fitting = self.waiting.values().filter(|waiter| self.exceeded_limit(&waiter.usage, size).is_none());
        let in_order: BTreeMap<_, _> = fitting.map(|waiter| (waiter.arrival, waiter.usage.clone())).collect();
        let mut let_in = Vec::new();
        for usage in in_order.into_values() {
            if self.exceeded_limit(&usage, size).is_none() {
                self.waiting.remove(&usage.address);
                self.reserve(&usage);
                let_in.push(usage.address);
            }
        }
        let_in
    }

    fn exceeded_limit(&self, usage: &Usage, size: &Size) -> Option<Limit> {
        if let Some(tenant) = usage.tenant.as_ref().filter(|_| self.per_namespace > 0) {
            let used = self.used.get(tenant).copied().unwrap_or(0);
            let fits = if usage.wanted > usage.held {
                used + usage.wanted - usage.held <= self.per_namespace
            } else {
                // An edit adds before it removes, so a namespace at its limit could otherwise never make one.
                used + usage.missing <= 2 * self.per_namespace
            };
            if !fits {
                return Some(Limit::Namespace);
            }
        }
        (size.longest_with(self.reserved + usage.missing) > READABLE_ENTRIES).then_some(Limit::Readable)
    }

    fn reserve(&mut self, usage: &Usage) {
        self.remove_charge(usage.address);
        let Usage { address, tenant, held, wanted, missing } = usage.clone();
        self.add_charge(address, Charge { tenant, held, granted: wanted, reserved: missing, is_unwanted: false });
    }

    fn add_charge(&mut self, address: Ipv4Addr, charge: Charge) {
        if charge.held + charge.reserved == 0 {
            return;
        }
        self.reserved += charge.reserved;
        if let Some(tenant) = &charge.tenant {
            *self.used.entry(tenant.clone()).or_default() += charge.held + charge.reserved;
        }
        self.charges.insert(address, charge);
    }

    fn remove_charge(&mut self, address: Ipv4Addr) -> Charge {
        let charge = self.charges.remove(&address).unwrap_or_default();
        self.reserved -= charge.reserved;
        if let Some(tenant) = &charge.tenant
            && let Some(used) = self.used.get_mut(tenant)
        {
            *used -= charge.held + charge.reserved;
            if *used == 0 {
                self.used.remove(tenant);
            }
        }
        charge
    }
}

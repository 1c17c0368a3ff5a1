//! Plans the writes that give each address its rules. docs/architecture.md gives the schemes and what they promise.
//!
//! A `RulePlanner` is used in this order:
//!
//! 1. `observe` takes a full reading of the replica, and keeps it as the observed state.
//! 2. `apply_limits` is told of each address whose desired or observed state has changed.
//! 3. `plan(..).next_step(address)` says what that address needs next. It is the main function: start reading there.
//! 4. `begin` and `confirm` are told of a write's start and its success. `confirm` moves the observed state on as the
//!    kernel would, so that the next step needs no reading. After a failure, go back to 1.

mod limits;
mod lists_only;
mod memory;
mod next_step;
mod observed;
mod ownership;
mod plain;
mod ranges;
mod readiness;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use ipnet::Ipv4Net;
use limits::Limits;
pub use lists_only::Blocked;
use memory::Memory;
pub use next_step::{Evidence, Need, Plan, Purpose, Step};
use observed::Observed;
pub use ownership::Takeover;
pub use readiness::Obstacle;

use crate::model::{Cnf, Desire, Generation, Key, List, NotAdopted, OtherRule, Reading, Rule, Table, Write};

/// Bounds how long a new pod waits behind a write, and keeps requests under the CNF's troublesome 4 KB.
pub const LIST_SIZE: usize = 20;
/// For one application, so that status stays short.
const MOST_RULES_AHEAD: usize = 10;
/// `explain` needs each rule that may override ours. This is above the 100 that status lists.
const MOST_OVERRIDING_RULES: usize = 200;

/// How a reading differs from the observed state before it.
#[derive(Default)]
pub struct Drift {
    /// Wanted addresses that have lost a rule.
    pub lost_rules: Vec<Ipv4Addr>,
    /// Wanted addresses that have lost only a record.
    pub lost_records: Vec<Ipv4Addr>,
}

/// What has been written since the last reading, and so is known only from the replies to those writes.
#[derive(Default)]
struct SinceReading {
    /// The addresses that any write has named, each with whether a POST has.
    written: BTreeMap<Ipv4Addr, bool>,
    /// Addresses with a write to a rule of unknown table. Only a reading can show what that write did.
    unproven: BTreeSet<Ipv4Addr>,
    /// The write that is in flight, or that has failed. It may have been made in full, in part or not at all.
    unsettled: Option<Write>,
}

pub struct RulePlanner {
    observed: Observed,
    since_reading: SinceReading,
    memory: Memory,
    limits: Limits,
    /// The rules of the last reading that cannot be ours.
    other_rules: BTreeSet<Rule>,
    is_replica_ready: bool,
}

impl RulePlanner {
    /// `prune` is `--prune-cidrs`, and `rules_per_namespace` is `--max-rules-per-namespace`.
    pub fn new(own_address: IpAddr, prune: Vec<Ipv4Net>, rules_per_namespace: usize) -> Self {
        Self {
            observed: Observed::default(),
            since_reading: SinceReading::default(),
            memory: Memory::new(own_address, prune),
            limits: Limits::new(rules_per_namespace),
            other_rules: BTreeSet::new(),
            is_replica_ready: false,
        }
    }

    /// Replaces the observed state with a reading. `takeover` says what to do with a list that is not ours.
    pub fn observe(&mut self, reading: Reading, cnf: &Cnf, takeover: impl Fn(&List) -> Takeover) -> Drift {
        let listing = reading.rules.clone();
        let unsettled = std::mem::take(&mut self.since_reading).unsettled;
        let after = ownership::interpret(reading, &self.observed, unsettled, &mut self.memory, takeover);
        self.other_rules = listing.into_iter().filter(|rule| !after.accounts_for(rule)).collect();
        let before = std::mem::replace(&mut self.observed, after);

        let mut drift = Drift::default();
        for (&address, demand) in &cnf.addresses {
            if let Desire::Steer(paths) = demand.desire() {
                self.own(address, paths.entries().first().map_or(Table::WAN, |&(_, table)| table));
            }
            let has_lost_record = before.is_recorded(address) && !self.observed.is_recorded(address);
            if before.loses_rule(address, &self.observed) {
                drift.lost_rules.push(address);
            } else if has_lost_record && before.has_any_rule(address) {
                drift.lost_records.push(address);
            }
        }
        drift
    }

    /// Takes a member's rules with no record for ours, so that they go even if it leaves before they are claimed.
    pub fn own(&mut self, address: Ipv4Addr, likely_table: Table) {
        if self.observed.has_unrecorded_rule(address) {
            self.memory.ours.insert(address);
            self.observed.suggest_table(address, likely_table);
        }
    }

    /// Decides which of these addresses may get their missing rules. Returns other addresses whose answer has changed.
    pub fn apply_limits(&mut self, addresses: impl Iterator<Item = Ipv4Addr> + Clone, cnf: &Cnf) -> Vec<Ipv4Addr> {
        let mut counted = Vec::new();
        if !self.limits.is_counting() {
            let has_ranges = |address| cnf.desire(address).and_then(Desire::paths).is_some_and(|it| !it.is_plain());
            let is_small = self.limits.has_room_for_one_rule_each(cnf.addresses.len(), &self.observed.size);
            if is_small && !addresses.clone().any(has_ranges) {
                return Vec::new();
            }
            let changed: BTreeSet<_> = addresses.clone().collect();
            counted.extend(cnf.addresses.keys().filter(|address| !changed.contains(address)));
        }
        let plan = self.plan(cnf);
        let is_counted = |&address: &Ipv4Addr| cnf.desire(address).is_some() || self.limits.counts(address);
        let usages =
            counted.into_iter().chain(addresses).filter(is_counted).map(|address| plan.usage(address)).collect();
        self.limits.update(usages, &self.observed.size)
    }

    pub fn plan<'a>(&'a self, cnf: &'a Cnf) -> Plan<'a> {
        Plan::new(self, cnf)
    }

    /// Call before sending a write. Until `confirm` or a reading, the write counts as possibly done.
    pub fn begin(&mut self, write: &Write) {
        for &address in write.addresses() {
            *self.since_reading.written.entry(address).or_default() |= write.added_table().is_some();
        }
        self.since_reading.unsettled = Some(write.clone());
        self.memory.begin(write, self.observed.generation);
    }

    /// Call when the replica has confirmed a write.
    pub fn confirm(&mut self, write: &Write) {
        let unproven = write.addresses().iter().filter(|&&address| self.observed.is_blind_write(write, address));
        self.since_reading.unproven.extend(unproven);
        self.since_reading.unsettled = None;
        self.observed.apply(write);
        self.memory.confirm(write, &self.observed);
    }

    /// In a dry run, changes the observed state as if the write had been made and had gone well.
    pub fn assume(&mut self, write: &Write) {
        self.observed.assume(write);
    }

    /// Whether the reading lacks rules that were not known to be missing. One such reading is not evidence enough.
    pub fn seems_lost(&self, reading: &Reading) -> bool {
        reading.generation != Generation::ListsOnly
            && (self.observed.is_missing_from(&reading.rules, |_| true) || self.observed.finds_empty_records(reading))
    }

    /// Whether the kernel's listing lacks a rule of the observed state, or has a new one, such as an exception.
    pub fn differs_from_kernel(&self, listing: &[Rule], is_compared: impl Fn(Ipv4Addr) -> bool) -> bool {
        let is_new = |rule: &Rule| !self.observed.accounts_for(rule) && !self.other_rules.contains(rule);
        listing.iter().any(|rule| rule.address().is_none_or(&is_compared) && is_new(rule))
            || self.observed.is_missing_from(listing, is_compared)
    }

    /// Whether pruning needs to be told the tables that the replica's rules name.
    pub fn wants_tables(&self) -> bool {
        self.memory.wants_tables()
    }

    /// Returns whether these give pruning a new table to try.
    pub fn learn_tables(&mut self, tables: BTreeSet<Table>) -> bool {
        let has_new = !tables.is_subset(&self.memory.named_tables);
        self.memory.named_tables = tables;
        has_new && self.wants_tables()
    }

    pub fn set_replica_ready(&mut self, is_ready: bool) {
        self.is_replica_ready = is_ready;
    }

    /// The addresses that a limit keeps from their rules.
    pub fn over_limit(&self) -> BTreeSet<Ipv4Addr> {
        self.limits.waiting().collect()
    }

    /// Makes these addresses the last to get room, so that a new replica steers the pods that the others do.
    pub fn put_last(&mut self, addresses: BTreeSet<Ipv4Addr>) {
        self.limits.put_last(addresses);
    }

    /// The addresses that a write has named since the last reading.
    pub fn written(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.since_reading.written.keys().copied()
    }

    pub fn was_written(&self, address: Ipv4Addr) -> bool {
        self.since_reading.written.contains_key(&address)
    }

    /// Whether a POST has named the address since the last reading.
    fn was_added(&self, address: Ipv4Addr) -> bool {
        self.since_reading.written.get(&address) == Some(&true)
    }

    pub fn generation(&self) -> Generation {
        self.observed.generation
    }

    pub fn has_records(&self) -> bool {
        self.observed.has_records()
    }

    pub fn has_any_rule(&self, address: Ipv4Addr) -> bool {
        self.observed.has_any_rule(address)
    }

    pub fn count_rules(&self, address: Ipv4Addr) -> usize {
        self.observed.count_rules(address)
    }

    /// Every address that has a rule or a record which may concern us, or that the limits still count.
    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        let stranded = self.observed.foreign.iter().copied().filter(|_| self.observed.has_stranded_list);
        self.observed.addresses().chain(stranded).chain(self.limits.addresses())
    }

    /// The tables that rules of ours send traffic to, other than `main`.
    pub fn tables(&self) -> BTreeSet<Table> {
        self.observed.tables()
    }

    /// The lists of upstream's that are being taken over.
    pub fn lists_to_take_over(&self) -> impl Iterator<Item = &List> {
        self.observed.lists().map(|(_, list)| list).filter(|list| !list.name.is_ours())
    }

    /// A list that names no address, and that no address's next step would therefore remove.
    pub fn empty_list(&self) -> Option<&List> {
        self.observed.lists().map(|(_, list)| list).find(|list| list.addresses.is_empty())
    }

    /// Addresses with a rule that no record explains and that we will leave alone.
    pub fn unknown_rules(&self, cnf: &Cnf) -> Vec<Ipv4Addr> {
        let plan = self.plan(cnf);
        let ownerless = self.observed.addresses().filter(|&address| plan.has_no_known_owner(address));
        let all: BTreeSet<_> = ownerless.chain(self.observed.doubtful.keys().copied()).collect();
        all.into_iter().filter(|&address| !self.memory.is_own_address(address)).collect()
    }

    pub fn lists_not_adopted(&self) -> &[(String, NotAdopted)] {
        &self.memory.not_adopted
    }

    pub fn other_records(&self) -> impl Iterator<Item = &OtherRule> {
        self.observed.others_to_report.iter().filter(|other| other.record.is_some())
    }

    /// For each application, other people's rules that a member's packets meet before ours.
    pub fn rules_ahead(&self, cnf: &Cnf) -> BTreeMap<Key, Vec<OtherRule>> {
        let mut ahead = BTreeMap::<Key, Vec<OtherRule>>::new();
        for other in &self.observed.others_to_report {
            let source = if other.rule.is_conditional { Ipv4Net::default() } else { other.rule.source };
            let covered = cnf.addresses.range(source.network()..=source.broadcast());
            let overtaken = covered.filter(|(address, _)| self.observed.is_behind(**address, other.rule.priority));
            let most = if other.takes_all_traffic() { MOST_OVERRIDING_RULES } else { MOST_RULES_AHEAD };
            for application in overtaken.flat_map(|(_, demand)| demand.applications()) {
                let rules = ahead.entry(application.clone()).or_default();
                if rules.len() < most && rules.last() != Some(other) {
                    rules.push(other.clone());
                }
            }
        }
        ahead
    }

    /// The application whose members have most rules, if all members together have more than `threshold`.
    pub fn largest_application<'a>(&self, cnf: &'a Cnf, threshold: usize) -> Option<&'a Key> {
        // Addresses with the same applications share a demand, so each demand's applications are visited once.
        let mut by_demand = BTreeMap::new();
        for (&address, demand) in &cnf.addresses {
            by_demand.entry(Arc::as_ptr(demand)).or_insert((demand, 0)).1 += self.observed.count_rules(address);
        }
        if by_demand.values().map(|(_, rules)| rules).sum::<usize>() <= threshold {
            return None;
        }
        let mut by_application = BTreeMap::<_, usize>::new();
        for (demand, rules) in by_demand.into_values() {
            for intent in &demand.intents {
                // Beside an application with ranges, one that steers everything accounts for one rule in each pod.
                let is_plain = intent.traffic.as_deref().is_none_or(|traffic| traffic.is_plain());
                let per_pod = demand.desire().paths().map_or(1, |paths| paths.entries().len().max(1));
                *by_application.entry(&intent.application).or_default() +=
                    if is_plain { rules / per_pod } else { rules };
            }
        }
        by_application.into_iter().max_by_key(|&(_, rules)| rules).map(|(application, _)| application)
    }
}

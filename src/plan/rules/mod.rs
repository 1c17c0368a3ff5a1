//! The desired state and a replica's contents in; what each address needs next out. No I/O and no clock. Uses `model`.
//!
//! docs/architecture.md gives the scheme and the invariants that the machine's tests hold it to.

mod lists_only;
mod memory;
mod next_step;
mod observed;
mod ownership;
mod plain;
mod ranges;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
};

use ipnet::Ipv4Net;
pub use lists_only::Blocked;
use memory::Memory;
pub use next_step::{Need, Plan, Purpose, Step};
use observed::Observed;
pub use ownership::Claim;

use crate::model::{Cnf, Desire, Generation, Key, List, NotAdopted, OtherRule, Reading, Rule, Table, Write};

/// Bounds how long a new pod waits behind a write, and keeps requests under the CNF's troublesome 4 KB.
pub const LIST_SIZE: usize = 20;
/// For one application, so that status stays short.
const MOST_RULES_AHEAD: usize = 10;

/// How a reading differs from what was believed.
#[derive(Default)]
pub struct Drift {
    /// Wanted addresses that have lost a rule.
    pub lost_rules: Vec<Ipv4Addr>,
    /// Wanted addresses that have lost only a record.
    pub lost_records: Vec<Ipv4Addr>,
}

pub struct RulePlanner {
    observed: Observed,
    memory: Memory,
    own_address: IpAddr,
    /// Rules of no known owner are removed where their address is in these.
    prune: Vec<Ipv4Net>,
    /// The addresses that a write has named since the last reading.
    written: BTreeSet<Ipv4Addr>,
    /// The rules of the last reading that cannot be ours.
    other_rules: BTreeSet<Rule>,
    is_ready: bool,
}

impl RulePlanner {
    pub fn new(own_address: IpAddr, prune: Vec<Ipv4Net>) -> Self {
        let (observed, memory, written, other_rules) = Default::default();
        Self { observed, memory, own_address, prune, written, other_rules, is_ready: false }
    }

    pub fn plan<'a>(&'a self, cnf: &'a Cnf) -> Plan<'a> {
        Plan::new(self, cnf)
    }

    /// Replaces belief with what was read.
    pub fn observe(&mut self, reading: Reading, cnf: &Cnf, claim: impl Fn(&List) -> Claim) -> Drift {
        let listing = reading.rules.clone();
        let read = self.memory.interpret(reading, self.own_address, &self.observed, claim);
        self.other_rules = listing.into_iter().filter(|rule| !read.accounts_for(rule)).collect();
        let believed = std::mem::replace(&mut self.observed, read);
        let steered = cnf.addresses.iter().filter(|(_, demand)| matches!(demand.desire, Desire::Steer(_)));
        self.own(steered.map(|(&address, _)| address));
        self.written.clear();
        let mut drift = Drift::default();
        for &address in cnf.addresses.keys() {
            if believed.loses_rule(address, &self.observed) {
                drift.lost_rules.push(address);
            } else if believed.is_recorded(address)
                && !self.observed.is_recorded(address)
                && believed.has_any_rule(address)
            {
                drift.lost_records.push(address);
            }
        }
        drift
    }

    /// Whether it shows rules missing that were not known to be. One such listing is not evidence enough.
    pub fn seems_lost(&self, reading: &Reading) -> bool {
        reading.generation != Generation::ListsOnly
            && (self.observed.is_missing_from(&reading.rules, |_| true) || self.observed.finds_empty_records(reading))
    }

    /// Whether the kernel's listing lacks a rule that is believed in, or has one that is new, such as an exception.
    pub fn differs_from_kernel(&self, listing: &[Rule], concerns: impl Fn(Ipv4Addr) -> bool) -> bool {
        let is_new = |rule: &Rule| !self.observed.accounts_for(rule) && !self.other_rules.contains(rule);
        listing.iter().any(|rule| rule.address().is_none_or(&concerns) && is_new(rule))
            || self.observed.is_missing_from(listing, concerns)
    }

    /// These are members' addresses, so their rules with no record are ours even if they leave before being adopted.
    pub fn own(&mut self, addresses: impl Iterator<Item = Ipv4Addr>) {
        self.memory.own(addresses, &self.observed);
    }

    /// The tables that some rule names, and so those that a rule with no record may be for.
    pub fn learn_tables(&mut self, tables: impl Iterator<Item = Table>) {
        self.memory.tables = Some(tables.collect());
    }

    pub fn awaits_tables(&self) -> bool {
        self.memory.tables.is_none() && !self.memory.ruled_out.is_empty()
    }

    pub fn set_ready(&mut self, is_ready: bool) {
        self.is_ready = is_ready;
    }

    /// Call before sending a write: if it is cut short, its rules are still known to be ours.
    pub fn begin(&mut self, write: &Write) {
        self.written.extend(write.addresses());
        self.memory.begin(write, self.observed.generation);
    }

    /// Call when the replica has confirmed a write.
    pub fn confirm(&mut self, write: &Write) {
        self.observed.apply(write);
        self.memory.confirm(write, &self.observed);
    }

    /// In a dry run, changes belief as the write would change the replica.
    pub fn assume(&mut self, write: &Write) {
        self.observed.apply(write);
        if let Write::DeleteRange(pin) = write {
            self.observed.slots.remove(&pin.slot);
        }
    }

    pub fn written(&self) -> &BTreeSet<Ipv4Addr> {
        &self.written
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

    /// Every address that has a rule or a record which may concern us.
    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.observed
            .addresses()
            .chain(self.observed.foreign.iter().copied().filter(|_| self.observed.has_stranded_list))
    }

    /// The tables that rules of ours send traffic to, other than `main`.
    pub fn tables(&self) -> BTreeSet<Table> {
        self.observed.tables()
    }

    /// The lists of upstream's that are being taken over.
    pub fn lists_to_take_over(&self) -> impl Iterator<Item = &List> {
        self.observed.lists().map(|(_, list)| list).filter(|list| !list.name.is_ours())
    }

    /// A list that names no address, and that no address's need would therefore remove.
    pub fn empty_list(&self) -> Option<&List> {
        self.observed.lists().map(|(_, list)| list).find(|list| list.addresses.is_empty())
    }

    /// Addresses with a rule that no record explains and that we will leave alone.
    pub fn unknown_rules(&self, cnf: &Cnf) -> Vec<Ipv4Addr> {
        let plan = self.plan(cnf);
        let unknown = self.observed.addresses().filter(|&address| plan.is_unknown(address));
        unknown.chain(self.memory.immovable()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn lists_not_adopted(&self) -> &[(String, NotAdopted)] {
        &self.memory.not_adopted
    }

    pub fn other_records(&self) -> impl Iterator<Item = &OtherRule> {
        self.observed.others.iter().filter(|other| other.record.is_some())
    }

    /// For each application, other people's rules that a member's packets meet before ours.
    pub fn rules_ahead(&self, cnf: &Cnf) -> BTreeMap<Key, Vec<OtherRule>> {
        let mut ahead = BTreeMap::<Key, Vec<OtherRule>>::new();
        for other in &self.observed.others {
            let source = if other.rule.is_conditional { Ipv4Net::default() } else { other.rule.source };
            let covered = cnf.addresses.range(source.network()..=source.broadcast());
            let overtaken = covered.filter(|(address, _)| self.observed.is_behind(**address, other.rule.priority));
            for application in overtaken.flat_map(|(_, demand)| demand.applications()) {
                let rules = ahead.entry(application.clone()).or_default();
                if rules.len() < MOST_RULES_AHEAD && rules.last() != Some(other) {
                    rules.push(other.clone());
                }
            }
        }
        ahead
    }
}

//! What is known of a replica, for status, gates and metrics to read.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::Instant,
};

use super::{Generation, Key, Problem, RouteReport, RouteTable, Routes, Rule, Table};

/// By the replica's pod.
pub type Reports<'a> = BTreeMap<&'a Key, &'a Report>;

#[derive(Debug, Default)]
pub struct Report {
    /// Whether it has been read since it last restarted or changed readiness, and since this process began to lead.
    pub is_read: bool,
    /// Whether such a reading has shown every rule.
    pub is_filled: bool,
    /// Why nothing at all can be done with it.
    pub fault: Option<Problem>,
    /// The wanted addresses that do not have exactly their rules.
    pub lacking: BTreeMap<Ipv4Addr, Lack>,
    /// The applications that have come, gone or been edited, until a reading shows that all of that is done.
    pub unconfirmed: BTreeSet<Key>,
    /// The applications that have an address whose writes keep failing, or that no write can give its rules.
    pub refused: BTreeMap<Key, Problem>,
    /// The applications whose pods have left rules behind for too long, and for how many addresses.
    pub overdue: BTreeMap<Key, usize>,
    /// How many addresses have rules that are waiting to be removed.
    pub stale: usize,
    pub oldest_waiting: Option<Instant>,
    /// While it is overloaded, the applications whose own pods wait long.
    pub delayed: BTreeSet<Key>,
    pub routes: RouteState,
    pub declared: RouteReport,
    pub advice: Advice,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lack {
    NoRule,
    /// It has rules, but not yet all that it should have, or not only those.
    OtherRules,
    /// It needs ranges or another table, and the CNF has only lists.
    Unsupported,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteState {
    /// Whether they are being read for the first time.
    pub is_unread: bool,
    /// Nothing, if the CNF cannot list them or has not been asked.
    pub tables: Option<Routes>,
    /// The tables that rules of ours name, and that the last listing did not show.
    pub pending: BTreeSet<Table>,
}

impl RouteState {
    pub fn table(&self, table: Table) -> Option<&RouteTable> {
        self.tables.as_ref()?.get(&table)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Advice {
    pub generation: Option<Generation>,
    pub needs_restart: bool,
    pub overload: Option<Overload>,
    pub unknown_rules: Vec<Ipv4Addr>,
    /// Lists that are named after an application, and were left as they are.
    pub lists_not_adopted: Vec<(String, NotAdopted)>,
    /// Other people's rules that have a record.
    pub other_records: Vec<OtherRule>,
    /// For each application, other people's rules that come before ours for one of its members.
    pub rules_ahead: BTreeMap<Key, Vec<OtherRule>>,
    /// If it holds over 1,000 rules of ours, the application that has most.
    pub largest_application: Option<Key>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Overload {
    pub additions: usize,
    pub removals: usize,
    pub oldest_seconds: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NotAdopted {
    /// It names addresses that the application may not touch.
    Denied,
    /// We took it over once, and it came back.
    Contested,
    /// Deleting it would corrupt the file store.
    SharedStore,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OtherRule {
    pub record: Option<Box<str>>,
    pub rule: Rule,
}

impl OtherRule {
    /// Whether it is known to match every packet from its source to its destination. The kernel's listing hides some
    /// conditions, such as the interface in mwan3's rules for all sources.
    pub fn goes_by_addresses_alone(&self) -> bool {
        let is_fully_known = self.record.is_some() || self.rule.source.prefix_len() > 0 || self.rule.has_destination();
        is_fully_known && !self.rule.is_conditional
    }

    /// Whether it is known to match all traffic from its source.
    pub fn takes_all_traffic(&self) -> bool {
        self.goes_by_addresses_alone() && !self.rule.has_destination()
    }
}

/// Whom the changes to a replica's report concern.
#[derive(Debug, Default, PartialEq)]
pub struct News {
    /// Also every route, and every gate.
    pub every_application: bool,
    pub applications: BTreeSet<Key>,
    /// Whether what it has made of the declared routes has changed.
    pub routes: bool,
    /// The addresses that have gained or lost their rules.
    pub addresses: Vec<Ipv4Addr>,
    pub notices: Vec<Notice>,
}

/// Something that happened once, and is worth an Event.
#[derive(Debug, PartialEq)]
pub enum Notice {
    RulesLost { application: Key, addresses: usize },
    RouteRestored { record: String },
}

//! The kernel's policy rules, and what has happened to them.
//!
//! A plain rule sends all of one address's traffic to table 40. The methods that take a bare address concern those.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::Ipv4Addr,
    ops::RangeBounds,
    time::Instant,
};

use ipnet::Ipv4Net;

pub const WAN_TABLE: u32 = 40;
pub const MAIN_TABLE: u32 = 254;
/// Where [`Kernel::lookalikes`] lead.
pub const LOOKALIKE_TABLE: u32 = 99;
/// Every address: `from all`, or a `default` route.
pub const ALL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rule {
    pub priority: u32,
    pub source: Ipv4Net,
    pub destination: Option<Ipv4Net>,
    pub table: u32,
}

impl Rule {
    pub fn applies_to(&self, source: Ipv4Addr, destination: Ipv4Addr) -> bool {
        self.source.contains(&source) && self.destination.is_none_or(|range| range.contains(&destination))
    }

    fn plain_address(&self) -> Option<Ipv4Addr> {
        let is_plain = self.source.prefix_len() == 32 && self.destination.is_none() && self.table == WAN_TABLE;
        is_plain.then_some(self.source.addr())
    }
}

/// As `ip rule` prints it.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let to = self.destination.map_or(String::new(), |range| format!(" to {}", range_name(range, "all")));
        write!(f, "{}: from {}{to} lookup {}", self.priority, range_name(self.source, "all"), table_name(self.table))
    }
}

pub(super) fn range_name(range: Ipv4Net, everything: &str) -> String {
    match range.prefix_len() {
        0 => everything.into(),
        32 => range.addr().to_string(),
        _ => range.to_string(),
    }
}

pub(super) fn parse_range(text: &str) -> Option<Ipv4Net> {
    text.parse().ok().or_else(|| text.parse::<Ipv4Addr>().ok().map(Ipv4Net::from))
}

pub(super) fn table_name(table: u32) -> String {
    match table {
        253 => "default".into(),
        MAIN_TABLE => "main".into(),
        255 => "local".into(),
        _ => table.to_string(),
    }
}

/// The arguments of `ip rule add` or `ip rule del`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pattern {
    pub source: Ipv4Net,
    pub destination: Option<Ipv4Net>,
    pub table: u32,
    pub priority: Option<u32>,
}

impl Pattern {
    pub fn plain(address: Ipv4Addr, priority: Option<u32>) -> Self {
        Self { source: address.into(), destination: None, table: WAN_TABLE, priority }
    }

    /// What the command leaves out matches anything, in a delete and in the test for a duplicate alike.
    fn matches(&self, rule: &Rule) -> bool {
        (self.source.prefix_len() == 0 || self.source == rule.source)
            && self.destination.is_none_or(|range| range.prefix_len() == 0 || Some(range) == rule.destination)
            && self.priority.is_none_or(|priority| priority == rule.priority)
            && self.table == rule.table
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Steered,
    /// By a request.
    Removed,
    /// By a fault.
    Flushed,
}

/// An address gained its first plain rule or lost its last.
#[derive(Clone, Copy, Debug)]
pub struct Transition {
    pub at: Instant,
    pub address: Ipv4Addr,
    pub change: Change,
}

/// A rule of any kind came (`Steered`) or went.
#[derive(Clone, Copy, Debug)]
pub struct Edit {
    pub at: Instant,
    pub rule: Rule,
    pub change: Change,
}

/// The kernel's order: by priority, then by age.
type Place = (u32, u64);

#[derive(Default)]
pub struct Kernel {
    /// The lowest priority that others hold.
    pub floor: u32,
    rules: BTreeMap<Place, Rule>,
    /// By source, with the host bits cleared.
    places: BTreeMap<Ipv4Net, BTreeSet<Place>>,
    added: u64,
    pub history: Vec<Transition>,
    pub edits: Vec<Edit>,
    /// Rules for another table, which outlast every flush. A listing without tables shows them as plain rules.
    pub lookalikes: Vec<(u32, Ipv4Addr)>,
}

impl Kernel {
    /// `ip rule add [prio P] from SOURCE [to DESTINATION] lookup TABLE`
    pub fn insert(&mut self, source: Ipv4Net, destination: Option<Ipv4Net>, table: u32, priority: Option<u32>) {
        let in_use = self.rules.values().take(1).copied().chain(self.lookalike_rules()).map(|rule| rule.priority);
        let priority = priority.unwrap_or(in_use.fold(self.floor, u32::min).saturating_sub(1));
        let pattern = Pattern { source, destination, table, priority: Some(priority) };
        if self.find(pattern).is_some() || self.lookalike_rules().any(|rule| pattern.matches(&rule)) {
            return;
        }
        let rule = Rule { priority, source, destination: destination.filter(|range| range.prefix_len() > 0), table };
        self.note(rule, Change::Steered);
        self.added += 1;
        self.places.entry(source.trunc()).or_default().insert((priority, self.added));
        self.rules.insert((priority, self.added), rule);
    }

    /// `ip rule del`, which takes the first rule that matches.
    pub fn delete(&mut self, pattern: Pattern) {
        let lookalike = self.lookalike_rules().position(|rule| pattern.matches(&rule));
        match (self.find(pattern), lookalike) {
            (Some(place), _) => self.take(place, Change::Removed),
            (None, Some(position)) => drop(self.lookalikes.remove(position)),
            (None, None) => {}
        }
    }

    /// `ip rule add [prio P] from ADDRESS lookup 40`
    pub fn add(&mut self, address: Ipv4Addr, priority: Option<u32>) {
        self.insert(address.into(), None, WAN_TABLE, priority);
    }

    /// `ip rule del [prio P] from ADDRESS lookup 40`
    pub fn remove(&mut self, address: Ipv4Addr, priority: Option<u32>) {
        self.delete(Pattern::plain(address, priority));
    }

    /// A fault that takes every rule of the address, plain or not.
    pub fn lose(&mut self, address: Ipv4Addr) {
        self.lose_if(|rule| rule.source == address.into());
    }

    pub fn lose_if(&mut self, test: impl Fn(&Rule) -> bool) {
        let lost: Vec<_> = self.rules.iter().filter(|(_, rule)| test(rule)).map(|(&place, _)| place).collect();
        lost.into_iter().for_each(|place| self.take(place, Change::Flushed));
    }

    pub fn flush(&mut self, priorities: impl RangeBounds<u32>) {
        self.lose_if(|rule| priorities.contains(&rule.priority));
    }

    /// Only its effect on rules. [`super::Router::restart_mwan3`] empties the tables too.
    pub fn restart_mwan3(&mut self) {
        self.flush(1000..4000);
    }

    /// In the kernel's order. Its own three rules and the one at the floor are left out.
    pub fn all(&self) -> Vec<Rule> {
        let mut rules: Vec<_> = self.rules.values().copied().chain(self.lookalike_rules()).collect();
        rules.sort_by_key(|rule| rule.priority);
        rules
    }

    /// The rules whose source is this one address, in the kernel's order.
    pub fn rules_of(&self, address: Ipv4Addr) -> impl Iterator<Item = Rule> {
        self.rules_from(address.into()).map(|(_, rule)| rule)
    }

    /// The table of the first rule that applies to such a packet, whether or not that table has a route for it.
    pub fn table_for(&self, source: Ipv4Addr, destination: Ipv4Addr) -> u32 {
        let candidates = (0..=32).flat_map(|length| self.rules_from(Ipv4Net::new_assert(source, length)));
        let lookalikes = self.lookalike_rules().map(|rule| ((rule.priority, u64::MAX), rule));
        let first = candidates.chain(lookalikes).filter(|(_, rule)| rule.applies_to(source, destination)).min();
        first.map_or(MAIN_TABLE, |(_, rule)| rule.table)
    }

    pub fn rules(&self) -> impl Iterator<Item = (u32, Ipv4Addr)> {
        self.rules.values().filter_map(|rule| Some((rule.priority, rule.plain_address()?)))
    }

    pub fn priorities(&self, address: Ipv4Addr) -> Vec<u32> {
        self.rules_of(address).filter(|rule| rule.plain_address().is_some()).map(|rule| rule.priority).collect()
    }

    pub fn steers(&self, address: Ipv4Addr) -> bool {
        self.rules_of(address).any(|rule| rule.plain_address().is_some())
    }

    pub fn steered(&self) -> BTreeSet<Ipv4Addr> {
        self.rules().map(|(_, address)| address).collect()
    }

    fn lookalike_rules(&self) -> impl Iterator<Item = Rule> {
        let rule = |&(priority, address): &(u32, Ipv4Addr)| Rule {
            priority,
            source: address.into(),
            destination: None,
            table: LOOKALIKE_TABLE,
        };
        self.lookalikes.iter().map(rule)
    }

    fn rules_from(&self, source: Ipv4Net) -> impl Iterator<Item = (Place, Rule)> {
        self.places.get(&source.trunc()).into_iter().flatten().map(|place| (*place, self.rules[place]))
    }

    fn find(&self, pattern: Pattern) -> Option<Place> {
        match pattern.source.prefix_len() {
            0 => self.rules.iter().find(|(_, rule)| pattern.matches(rule)).map(|(&place, _)| place),
            _ => self.rules_from(pattern.source).find(|(_, rule)| pattern.matches(rule)).map(|(place, _)| place),
        }
    }

    fn take(&mut self, place: Place, change: Change) {
        let rule = self.rules.remove(&place).unwrap();
        self.places.get_mut(&rule.source.trunc()).unwrap().remove(&place);
        self.note(rule, change);
    }

    /// Call it while the rule is not in the kernel: before it comes, or after it has gone.
    fn note(&mut self, rule: Rule, change: Change) {
        let at = Instant::now();
        self.edits.push(Edit { at, rule, change });
        if let Some(address) = rule.plain_address().filter(|&address| !self.steers(address)) {
            self.history.push(Transition { at, address, change });
        }
    }
}

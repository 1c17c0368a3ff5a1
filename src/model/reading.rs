//! What a replica holds, as it was read: every record and rule, whoever made it.

use std::{fmt, net::Ipv4Addr};

use ipnet::Ipv4Net;

use super::{List, RouteRecords, RouteTable, Routes, Table};

#[derive(Clone, Copy, Debug, Default, PartialEq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Generation {
    #[default]
    Uci,
    /// Its store holds one list safely, so we use pins alone.
    File,
    /// No single rules and no view of the kernel.
    ListsOnly,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    pub generation: Generation,
    pub lists: Vec<List>,
    /// A list has run into the next one in the file store, so what it hides is unknown.
    pub lists_are_garbled: bool,
    pub records: Vec<Record>,
    /// In the kernel's order.
    pub rules: Vec<Rule>,
}

impl Reading {
    /// The most that is read of one listing, which is far past what a CNF can serve. Entries are bounded as well as
    /// bytes, since one can take many times its length once it is decoded.
    pub const MOST_ENTRIES: usize = 40_000;
    pub const LARGEST_REPLY: usize = 4 << 20;
}

/// The record of a single rule.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub name: Box<str>,
    /// At priority 0, if the record gives none.
    pub rule: Rule,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Rule {
    pub priority: u32,
    /// `0.0.0.0/0` stands for all.
    pub source: Ipv4Net,
    pub destination: Ipv4Net,
    /// Newer CNFs leave it out of the kernel's listing.
    pub table: Option<Table>,
    /// It is negated, or matches on something more, such as a firewall mark. No rule of ours is.
    pub is_conditional: bool,
}

impl Rule {
    /// Of the kernel's own rule for the main table, which follows everyone else's.
    pub const MAIN_PRIORITY: u32 = 32766;
    /// Of the first of the agent's rules, which refuse what is left of a link's traffic. strongSwan's rule comes later.
    pub const AGENT_PRIORITY: u32 = 188;

    /// The one address that it is for, if it could be a rule of ours in that respect.
    pub fn address(&self) -> Option<Ipv4Addr> {
        (self.source.prefix_len() == 32 && !self.is_conditional).then(|| self.source.addr())
    }

    pub fn has_destination(&self) -> bool {
        self.destination.prefix_len() > 0
    }

    pub fn may_use(&self, table: Table) -> bool {
        self.table.is_none_or(|own| own == table)
    }

    /// Whether the kernel's `rule` could be the one that this record made.
    pub fn explains(&self, rule: &Self) -> bool {
        (self.source, self.destination, self.is_conditional) == (rule.source, rule.destination, rule.is_conditional)
            && [0, rule.priority].contains(&self.priority)
            && self.table.is_none_or(|table| rule.may_use(table))
    }

    /// As `ip rule` prints a range.
    pub fn range_text(range: Ipv4Net) -> String {
        match range.prefix_len() {
            0 => "all".into(),
            32 => range.addr().to_string(),
            _ => range.to_string(),
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "from {}", Self::range_text(self.source))?;
        if self.has_destination() {
            write!(formatter, " to {}", Self::range_text(self.destination))?;
        }
        if self.is_conditional {
            formatter.write_str(" (negated or marked)")?;
        }
        if let Some(table) = self.table {
            write!(formatter, " lookup {table}")?;
        }
        write!(formatter, " at priority {}", self.priority)
    }
}

/// The cheap read between full readings.
#[derive(Clone, Debug, Default)]
pub struct QuickCheck {
    /// Nothing, if the CNF cannot list them.
    pub routes: Option<Routes>,
    /// The kernel's rules, if they were asked for.
    pub rules: Option<Vec<Rule>>,
}

/// Table 40, and the records of its routes.
#[derive(Clone, Debug, Default)]
pub struct RouteReading {
    pub records: RouteRecords,
    /// Nothing, if the table was not asked for, or the CNF did not list it.
    pub table: Option<RouteTable>,
}

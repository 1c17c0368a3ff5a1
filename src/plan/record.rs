//! Records, rules and writes as plain values. The names made here are stored on CNFs: later releases must read them.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr},
};

const LIST_PREFIX: &str = "sdewansync_list_";
const PIN_PREFIX: &str = "sdewansync_pin_";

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

/// A kernel rule, or the pin that stands for it. A pin at priority 0 is sent with no priority.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Rule {
    pub address: Ipv4Addr,
    pub priority: u32,
}

impl Rule {
    /// The CNF accepts a name twice, so the name must follow from the rule.
    pub fn pin_name(self) -> String {
        let [a, b, c, d] = self.address.octets();
        format!("{PIN_PREFIX}{a}_{b}_{c}_{d}_at_{}", self.priority)
    }
}

/// Either read from a CNF or numbered by us, so a name that the CNF would mangle is never sent.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct ListName(String);

impl ListName {
    pub fn as_read(name: String) -> Self {
        Self(name)
    }

    pub(super) fn numbered(serial: u64) -> Self {
        Self(format!("{LIST_PREFIX}{serial}"))
    }

    pub(super) fn serial(&self) -> Option<u32> {
        self.0.strip_prefix(LIST_PREFIX)?.parse().ok()
    }

    pub fn is_ours(&self) -> bool {
        self.0.starts_with(LIST_PREFIX)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct List {
    pub name: ListName,
    /// Upstream's lists can name an address twice.
    pub addresses: Vec<Ipv4Addr>,
}

/// One reading of a replica.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    pub generation: Generation,
    pub lists: Vec<List>,
    /// A list has run into the next one in the file store, so what it hides is unknown.
    pub lists_are_garbled: bool,
    pub pins: Vec<Rule>,
    /// Addresses in others' single rules.
    pub foreign: Vec<Ipv4Addr>,
    /// Kernel rules from one address that may look up table 40.
    pub rules: Vec<Rule>,
    /// The lowest priority of any other kernel rule but the first.
    pub floor: Option<u32>,
}

impl Snapshot {
    /// The CNF's chart gives a replica's own address a rule for the main table.
    pub fn disregard(&mut self, own_address: IpAddr) {
        let own = self.rules.extract_if(.., |rule| rule.address == own_address);
        self.floor = own.map(|rule| rule.priority).chain(self.floor).min();
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Write {
    AddList(List),
    DeleteList(List),
    AddPin(Rule),
    DeletePin(Rule),
}

impl Write {
    pub fn addresses(&self) -> &[Ipv4Addr] {
        match self {
            Self::AddList(list) | Self::DeleteList(list) => &list.addresses,
            Self::AddPin(pin) | Self::DeletePin(pin) => std::slice::from_ref(&pin.address),
        }
    }
}

impl fmt::Display for Write {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::AddList(list) => write!(formatter, "add list {}", list.name.0),
            Self::DeleteList(list) => write!(formatter, "delete list {}", list.name.0.escape_debug()),
            Self::AddPin(pin) => write!(formatter, "add pin at {}", pin.priority),
            Self::DeletePin(pin) => write!(formatter, "delete pin at {}", pin.priority),
        }
    }
}

//! The writes that are made to a CNF. The names made here are stored there, so later releases must read them.

use std::{fmt, net::Ipv4Addr};

use ipnet::Ipv4Net;

use super::{Record, Rule, Table};

const LIST_PREFIX: &str = "sdewansync_list_";
/// The priority of a range's rule is this, less two for each bit of its prefix, so that the longest prefix wins.
const WIDEST_PRIORITY: u32 = 184;

fn underscored(address: Ipv4Addr) -> String {
    address.to_string().replace('.', "_")
}

/// A single rule of ours that sends all of an address's traffic to table 40, or such a rule in the kernel. A pin at
/// priority 0 is sent with no priority.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Pin {
    pub address: Ipv4Addr,
    pub priority: u32,
}

impl Pin {
    /// The CNF accepts a name twice, so the name must follow from the rule.
    pub fn name(self) -> String {
        format!("sdewansync_pin_{}_at_{}", underscored(self.address), self.priority)
    }

    pub fn of(record: &Record) -> Option<Self> {
        let pin = Self { address: record.rule.address()?, priority: record.rule.priority };
        (!record.rule.has_destination() && *record.name == pin.name()).then_some(pin)
    }
}

/// The place of a range's rule. The kernel's listing may not show tables, so a slot holds one rule.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Slot {
    pub address: Ipv4Addr,
    pub priority: u32,
    pub destination: Ipv4Net,
}

impl Slot {
    /// A range has two, so that a rule for another table can be added before the old one is removed.
    pub fn pair(address: Ipv4Addr, destination: Ipv4Net) -> [Self; 2] {
        let first = WIDEST_PRIORITY - 2 * u32::from(destination.prefix_len());
        [first, first + 1].map(|priority| Self { address, priority, destination })
    }

    pub fn of(rule: &Rule) -> Option<Self> {
        Self::pair(rule.address()?, rule.destination.trunc())
            .into_iter()
            .find(|slot| slot.priority == rule.priority && slot.destination == rule.destination)
    }
}

/// A single rule of ours that sends an address's traffic for one range to one table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RangePin {
    pub slot: Slot,
    pub table: Table,
    /// It is made only to be deleted, in the hope that it takes a rule of unknown table with it.
    pub is_guess: bool,
}

impl RangePin {
    pub fn name(self) -> String {
        let Slot { address, priority, destination } = self.slot;
        format!(
            "sdewansync_{}_{}_to_{}_{}_in_{}_at_{priority}",
            if self.is_guess { "guess" } else { "pin" },
            underscored(address),
            underscored(destination.addr()),
            destination.prefix_len(),
            self.table,
        )
    }

    pub fn of(record: &Record) -> Option<Self> {
        let is_guess = record.name.starts_with("sdewansync_guess_");
        let pin = Self { slot: Slot::of(&record.rule)?, table: record.rule.table?, is_guess };
        (*record.name == pin.name()).then_some(pin)
    }
}

/// Either read from a CNF or numbered by us, so a name that the CNF would mangle is never sent.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct ListName(String);

impl ListName {
    pub fn as_read(name: String) -> Self {
        Self(name)
    }

    pub fn numbered(serial: u64) -> Self {
        Self(format!("{LIST_PREFIX}{serial}"))
    }

    pub fn serial(&self) -> Option<u32> {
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

#[derive(Clone, Debug, PartialEq)]
pub enum Write {
    AddList(List),
    DeleteList(List),
    AddPin(Pin),
    DeletePin(Pin),
    AddRange(RangePin),
    DeleteRange(RangePin),
}

impl Write {
    pub fn addresses(&self) -> &[Ipv4Addr] {
        match self {
            Self::AddList(list) | Self::DeleteList(list) => &list.addresses,
            Self::AddPin(pin) | Self::DeletePin(pin) => std::slice::from_ref(&pin.address),
            Self::AddRange(pin) | Self::DeleteRange(pin) => std::slice::from_ref(&pin.slot.address),
        }
    }
}

impl fmt::Display for Write {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let range = |RangePin { slot, table, is_guess }: &RangePin| {
            let kind = if *is_guess { "guess" } else { "pin" };
            format!("{kind} to {} by table {table} at {}", slot.destination, slot.priority)
        };
        match self {
            Self::AddList(list) => write!(formatter, "add list {}", list.name.0),
            Self::DeleteList(list) => write!(formatter, "delete list {}", list.name.0.escape_debug()),
            Self::AddPin(pin) => write!(formatter, "add pin at {}", pin.priority),
            Self::DeletePin(pin) => write!(formatter, "delete pin at {}", pin.priority),
            Self::AddRange(pin) => write!(formatter, "add {}", range(pin)),
            Self::DeleteRange(pin) => write!(formatter, "delete {}", range(pin)),
        }
    }
}

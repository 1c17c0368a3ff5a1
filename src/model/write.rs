//! The writes that are made to a CNF. The names made here are stored there, so later releases must read them.

use std::{cmp::Ordering, fmt, net::Ipv4Addr};

use ipnet::Ipv4Net;

use super::{Paths, Record, Rule, Table};

const LIST_PREFIX: &str = "sdewansync_list_";
/// The priority of a range's rule is this, less two for each bit of its prefix, so that the longest prefix wins.
const WIDEST_PRIORITY: u32 = 184;

/// A rule that sends all of an address's traffic to table 40. In a pin, priority 0 is sent as no priority.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct PlainRule {
    pub address: Ipv4Addr,
    pub priority: u32,
}

impl PlainRule {
    /// What a DELETE with no priority asks for, as a list's does: the first of the address's rules, wherever that is.
    pub fn lowest_of(address: Ipv4Addr) -> Self {
        Self { address, priority: 0 }
    }
}

/// The place of a rule for a range. The kernel's listing may not show tables, so we keep one rule in a slot.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Slot {
    pub address: Ipv4Addr,
    pub priority: u32,
    pub destination: Ipv4Net,
}

impl Slot {
    /// A range has two slots, so that a rule for another table can be added before the old one is removed.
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

/// An address's slots sort as its `Paths` do, so that the two can be compared in one pass.
impl Ord for Slot {
    fn cmp(&self, other: &Self) -> Ordering {
        let key = |slot: &Self| (slot.address, Paths::order(slot.destination), slot.priority);
        key(self).cmp(&key(other))
    }
}

impl PartialOrd for Slot {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The rule that a pin stands for.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Pinned {
    Plain(PlainRule),
    Range(Slot, Table),
}

impl Pinned {
    pub fn table(self) -> Table {
        match self {
            Self::Plain(_) => Table::WAN,
            Self::Range(_, table) => table,
        }
    }

    pub fn rule(self) -> Rule {
        let (address, priority, destination) = match self {
            Self::Plain(PlainRule { address, priority }) => (address, priority, Ipv4Net::default()),
            Self::Range(Slot { address, priority, destination }, _) => (address, priority, destination),
        };
        Rule { priority, source: address.into(), destination, table: Some(self.table()), is_conditional: false }
    }
}

/// Which of a rule's possible names a pin has.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Naming {
    /// The first name, unless torn records have used up those before this one.
    Nth(u16),
    /// Format 2 made these to try a table on a rule with no record, so the table may be wrong. We only delete them.
    Guess,
}

/// A record of ours for a single rule. The CNF accepts one name twice, so the name spells out the whole rule.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Pin {
    pub target: Pinned,
    pub naming: Naming,
}

impl Pin {
    pub fn name(self) -> String {
        let underscored = |address: Ipv4Addr| address.to_string().replace('.', "_");
        let kind = if self.naming == Naming::Guess { "guess" } else { "pin" };
        let Rule { source, priority, .. } = self.target.rule();
        let range = match self.target {
            Pinned::Plain(_) => String::new(),
            Pinned::Range(Slot { destination, .. }, table) => {
                format!("_to_{}_{}_in_{table}", underscored(destination.addr()), destination.prefix_len())
            }
        };
        let suffix = match self.naming {
            Naming::Nth(number @ 2..) => format!("_try_{number}"),
            _ => String::new(),
        };
        format!("sdewansync_{kind}_{}{range}_at_{priority}{suffix}", underscored(source.addr()))
    }

    /// The pin that has this name, whatever the other fields of its record say.
    pub fn named(name: &str) -> Option<Self> {
        let address = |text: &str| text.replace('_', ".").parse::<Ipv4Addr>().ok();
        let (kind, rest) = name.strip_prefix("sdewansync_")?.split_once('_')?;
        let (rest, number) = rest.split_once("_try_").unwrap_or((rest, "1"));
        let (rest, priority) = rest.split_once("_at_")?;
        let priority = priority.parse().ok()?;
        let target = match rest.split_once("_to_") {
            None if kind == "pin" => Pinned::Plain(PlainRule { address: address(rest)?, priority }),
            None => return None,
            Some((source, rest)) => {
                let (range, table) = rest.split_once("_in_")?;
                let (network, length) = range.rsplit_once('_')?;
                let destination = Ipv4Net::new(address(network)?, length.parse().ok()?).ok()?.trunc();
                let slot = Slot::pair(address(source)?, destination).into_iter().find(|it| it.priority == priority)?;
                Pinned::Range(slot, table.parse().ok()?)
            }
        };
        let naming = if kind == "guess" { Naming::Guess } else { Naming::Nth(number.parse().ok()?) };
        Some(Self { target, naming }).filter(|pin| pin.name() == name)
    }
}

/// Whose a single rule's record is, and whether it is whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecordKind {
    Ours(Pin),
    /// A write of ours died while the CNF was storing the record's fields. A DELETE takes what is missing to match any
    /// rule, the CNF's own among them, so the name must never be deleted or used again.
    Torn(Pin),
    /// Someone's write died before even the name was stored.
    Nameless,
    Others,
}

impl RecordKind {
    pub fn of(record: &Record) -> Self {
        match Pin::named(&record.name) {
            Some(pin) if pin.target.rule() == record.rule => Self::Ours(pin),
            Some(pin) => Self::Torn(pin),
            None if record.name.is_empty() => Self::Nameless,
            None => Self::Others,
        }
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
}

impl Write {
    pub fn addresses(&self) -> &[Ipv4Addr] {
        match self {
            Self::AddList(list) | Self::DeleteList(list) => &list.addresses,
            Self::AddPin(pin) | Self::DeletePin(pin) => match &pin.target {
                Pinned::Plain(PlainRule { address, .. }) | Pinned::Range(Slot { address, .. }, _) => {
                    std::slice::from_ref(address)
                }
            },
        }
    }

    /// The table of the rules that it adds. Nothing, for a deletion.
    pub fn added_table(&self) -> Option<Table> {
        match self {
            Self::AddList(_) => Some(Table::WAN),
            Self::AddPin(pin) => Some(pin.target.table()),
            Self::DeleteList(_) | Self::DeletePin(_) => None,
        }
    }
}

impl fmt::Display for Write {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let describe = |pin: &Pin| match pin.target {
            Pinned::Plain(rule) => format!("pin at {}", rule.priority),
            Pinned::Range(slot, table) => format!("pin to {} by table {table} at {}", slot.destination, slot.priority),
        };
        match self {
            Self::AddList(list) => write!(formatter, "add list {}", list.name.0),
            Self::DeleteList(list) => write!(formatter, "delete list {}", list.name.0.escape_debug()),
            Self::AddPin(pin) => write!(formatter, "add {}", describe(pin)),
            Self::DeletePin(pin) => write!(formatter, "delete {}", describe(pin)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_of_every_format_are_read_and_no_other() {
        for (name, rule) in [
            ("pin_10_0_0_1_at_0", "from 10.0.0.1 lookup 40 at priority 0"),
            ("pin_10_0_0_1_at_100", "from 10.0.0.1 lookup 40 at priority 100"),
            ("pin_10_0_0_1_to_10_9_0_0_16_in_main_at_152", "from 10.0.0.1 to 10.9.0.0/16 lookup main at priority 152"),
            ("guess_10_0_0_1_to_0_0_0_0_0_in_2_at_185", "from 10.0.0.1 lookup 2 at priority 185"),
            ("pin_10_0_0_1_at_100_try_2", "from 10.0.0.1 lookup 40 at priority 100"),
            ("pin_10_0_0_1_to_10_9_0_0_16_in_2_at_153_try_3", "from 10.0.0.1 to 10.9.0.0/16 lookup 2 at priority 153"),
            ("pin_10_0_0_1_to_10_9_0_0_16_in_2_at_100", ""),
            ("pin_10_0_0_1_at_100_try_1", ""),
            ("guess_10_0_0_1_at_100", ""),
            ("pin_x", ""),
        ] {
            let pin = Pin::named(&format!("sdewansync_{name}"));
            assert_eq!(pin.map(|pin| pin.target.rule().to_string()).unwrap_or_default(), rule, "{name}");
        }
    }
}

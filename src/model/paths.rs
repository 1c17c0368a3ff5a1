//! Which of a pod's traffic goes by which routing table, once all of its applications are added up.

use std::{cmp::Reverse, collections::BTreeSet, fmt, str::FromStr};

use ipnet::Ipv4Net;

use super::Key;
use crate::text::some_of;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Table(pub u32);

impl Table {
    /// The one that the CNF's lists use.
    pub const WAN: Self = Self(40);
    pub const MAIN: Self = Self(254);
    const NAMED: [(Self, &str); 3] = [(Self(253), "default"), (Self::MAIN, "main"), (Self(255), "local")];

    /// Whether it is not one of the kernel's own.
    pub fn is_for_uplinks(self) -> bool {
        self.0 > 0 && Self::NAMED.iter().all(|(table, _)| *table != self)
    }
}

impl FromStr for Table {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = Self::NAMED.into_iter().find(|(_, name)| *name == text);
        named.map_or_else(|| text.parse().map(Self), |(table, _)| Ok(table))
    }
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match Self::NAMED.into_iter().find(|(table, _)| table == self) {
            Some((_, name)) => formatter.write_str(name),
            None => write!(formatter, "{}", self.0),
        }
    }
}

/// What one application steers. No range has host bits.
#[derive(Clone, Debug, PartialEq)]
pub struct Traffic {
    pub destinations: Vec<Ipv4Net>,
    pub excluded: Vec<Ipv4Net>,
    pub table: Table,
}

impl Default for Traffic {
    fn default() -> Self {
        Self { destinations: vec![Ipv4Net::default()], excluded: Vec::new(), table: Table::WAN }
    }
}

impl Traffic {
    /// The prefix length of the narrowest destination that holds the range. Nothing, if the range is not steered.
    pub fn precision(&self, range: Ipv4Net) -> Option<u8> {
        let narrowest = self.destinations.iter().filter(|it| it.contains(&range)).map(Ipv4Net::prefix_len).max();
        narrowest.filter(|_| !self.excluded.iter().any(|excluded| excluded.contains(&range)))
    }

    pub fn is_plain(&self) -> bool {
        self.table == Table::WAN && self.excluded.is_empty() && self.destinations.contains(&Ipv4Net::default())
    }

    /// The destinations that were listed, which "everywhere" was not.
    pub fn listed(&self) -> impl Iterator<Item = Ipv4Net> {
        self.destinations.iter().copied().filter(|range| range.prefix_len() > 0)
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.destinations.contains(&Ipv4Net::default()) {
            true => formatter.write_str("everywhere")?,
            false => formatter.write_str(&some_of(&self.destinations))?,
        }
        if !self.excluded.is_empty() {
            write!(formatter, " except {}", some_of(&self.excluded))?;
        }
        write!(formatter, " by table {}", self.table)
    }
}

/// One of a pod's applications.
pub struct Contender<'a> {
    pub application: &'a Key,
    pub traffic: &'a Traffic,
    pub is_in_cnf_namespace: bool,
    /// In seconds since 1970.
    pub created: i64,
}

/// Ranges with their tables, narrowest first. The first that holds a destination decides, and the rest goes by `main`.
#[derive(Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Paths(Vec<(Ipv4Net, Table)>);

impl Paths {
    /// Also returns each application that does not get its table somewhere, with the one that does.
    pub fn resolve(contenders: &[Contender]) -> (Self, BTreeSet<(Key, Key)>) {
        let named = contenders.iter().flat_map(|it| it.traffic.destinations.iter().chain(&it.traffic.excluded));
        let widest_first: BTreeSet<_> = named.map(|&range| (range.prefix_len(), range)).collect();
        let (mut paths, mut conflicts) = (Vec::<(Ipv4Net, Table)>::new(), BTreeSet::new());
        for (_, range) in widest_first {
            let steering = || contenders.iter().filter_map(|it| Some((it, it.traffic.precision(range)?)));
            let winner = steering().max_by_key(|&(it, precision)| {
                (it.is_in_cnf_namespace, precision, Reverse((it.created, it.application)))
            });
            let table = winner.map_or(Table::MAIN, |(winner, _)| winner.traffic.table);
            let losers = steering().filter(|(it, _)| it.traffic.table != table);
            conflicts
                .extend(losers.filter_map(|(it, _)| Some((it.application.clone(), winner?.0.application.clone()))));
            let inherited = paths.iter().rfind(|(wider, _)| wider.contains(&range)).map_or(Table::MAIN, |it| it.1);
            if table != inherited {
                paths.push((range, table));
            }
        }
        paths.reverse();
        (Self(paths), conflicts)
    }

    pub fn entries(&self) -> &[(Ipv4Net, Table)] {
        &self.0
    }

    /// Whether all traffic goes by table 40, which is all that the CNF's lists can say.
    pub fn is_plain(&self) -> bool {
        self.0 == [(Ipv4Net::default(), Table::WAN)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::joined;

    /// Each application is `namespace/name table destination... -excluded...`, the oldest first. The CNF is in `cnf`.
    fn resolve(applications: &[&str]) -> (String, String) {
        let parse = |text: &&str| {
            let words: Vec<_> = text.split(' ').collect();
            let (namespace, name) = words[0].split_once('/').unwrap();
            let traffic = Traffic {
                destinations: words[2..].iter().filter_map(|word| word.parse().ok()).collect(),
                excluded: words[2..].iter().filter_map(|word| word.strip_prefix('-')?.parse().ok()).collect(),
                table: words[1].parse().unwrap(),
            };
            (Key::new(namespace, name), traffic)
        };
        let parsed: Vec<_> = applications.iter().map(parse).collect();
        let contenders = parsed.iter().zip(0..).map(|((application, traffic), created)| Contender {
            application,
            traffic,
            is_in_cnf_namespace: application.namespace() == "cnf",
            created,
        });
        let (paths, conflicts) = Paths::resolve(&contenders.collect::<Vec<_>>());
        let conflicts = conflicts.iter().map(|(loser, winner)| format!("{}<{}", loser.name(), winner.name()));
        (joined(paths.0.iter().map(|(range, table)| format!("{range}:{table}")), " "), joined(conflicts, " "))
    }

    #[test]
    fn applications_add_up_and_the_winner_is_the_operators_then_the_narrower_then_the_older() {
        for (applications, paths, conflicts) in [
            (&["t/a 40 0.0.0.0/0", "t/b 40 10.0.0.0/8"][..], "0.0.0.0/0:40", ""),
            (&["t/a 40 10.0.0.0/8 -10.1.0.0/16 -192.168.0.0/16"], "10.1.0.0/16:main 10.0.0.0/8:40", ""),
            (&["t/a 40 10.0.0.0/8 10.1.1.0/24 -10.1.0.0/16"], "10.1.0.0/16:main 10.0.0.0/8:40", ""),
            (&["t/a 40 0.0.0.0/0 -10.0.0.0/8", "t/b 40 10.0.0.0/8"], "0.0.0.0/0:40", ""),
            (&["t/a 40 0.0.0.0/0 -10.0.0.0/8", "t/b 2 0.0.0.0/0"], "10.0.0.0/8:2 0.0.0.0/0:40", "b<a"),
            (&["t/a 40 0.0.0.0/0", "t/b 2 10.0.0.0/8"], "10.0.0.0/8:2 0.0.0.0/0:40", "a<b"),
            (&["t/b 2 0.0.0.0/0", "t/a 40 0.0.0.0/0"], "0.0.0.0/0:2", "a<b"),
            (&["t/a 2 10.0.0.0/8", "cnf/b 40 0.0.0.0/0"], "0.0.0.0/0:40", "a<b"),
        ] {
            assert_eq!(resolve(applications), (paths.into(), conflicts.into()), "{applications:?}");
        }
    }
}

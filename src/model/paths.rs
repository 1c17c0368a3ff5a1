//! Which of a pod's traffic goes by which routing table, once all of its applications are added up.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use ipnet::Ipv4Net;

use super::{Attach, Key, Ranges, halves};
use crate::text::some_of;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Table(pub u32);

impl Table {
    /// The one that the CNF's lists use.
    pub const WAN: Self = Self(40);
    pub const MAIN: Self = Self(254);
    /// No table has this number, so it stands for one that is known only not to be any that we use.
    pub const OTHER: Self = Self(0);
    const NAMED: [(Self, &str); 3] = [(Self(253), "default"), (Self::MAIN, "main"), (Self(255), "local")];

    /// Whether it is not one of the kernel's own.
    pub fn is_for_uplinks(self) -> bool {
        self != Self::OTHER && Self::NAMED.iter().all(|(table, _)| *table != self)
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
    /// Whether the spec has `destinations`. Each must then have a route, where otherwise any route will do.
    pub lists_destinations: bool,
    pub excluded: Vec<Ipv4Net>,
    pub table: Table,
    /// Nothing, if the pods' route to the CNF is the user's to make.
    pub attach: Option<Attach>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self {
            destinations: vec![Ipv4Net::default()],
            lists_destinations: false,
            excluded: Vec::new(),
            table: Table::WAN,
            attach: None,
        }
    }
}

impl Traffic {
    /// The destinations, less the exclusions.
    pub fn ranges(&self) -> Ranges {
        Ranges::from_iter(self.destinations.iter().copied()).without(&self.excluded.iter().copied().collect())
    }

    pub fn is_plain(&self) -> bool {
        self.table == Table::WAN && self.excluded.is_empty() && self.destinations.contains(&Ipv4Net::default())
    }
}

#[cfg(test)]
impl Traffic {
    /// From ranges with spaces between them. With no destinations it is all traffic.
    pub fn from_words(destinations: &str, excluded: &str) -> Self {
        let ranges = |text: &str| text.split_whitespace().map(|range| range.parse().unwrap()).collect();
        match destinations {
            "" => Self { excluded: ranges(excluded), ..Self::default() },
            _ => {
                Self { destinations: ranges(destinations), lists_destinations: true, ..Self::from_words("", excluded) }
            }
        }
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
        write!(formatter, " by table {}", self.table)?;
        self.attach.iter().try_for_each(|attach| write!(formatter, ", {attach}"))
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

/// Ranges with their tables, one for each rule that a pod needs: the narrowest first, and then by address.
///
/// The first range that holds a destination decides. No range holds a destination that is not steered, so that such
/// traffic meets no rule of ours, and goes as it would with no application.
#[derive(Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Paths(Vec<(Ipv4Net, Table)>);

/// Each application that does not get its table somewhere, with the one that does.
pub type Conflicts = BTreeSet<(Key, Key)>;

/// What one application says of a range.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Stance {
    Steers {
        prefix_length: u8,
    },
    /// It compares greatest, since an exclusion also holds against a narrower destination of the same application.
    Excludes,
}

/// A range that some application names, and the table that it gets apart from the named ranges inside it.
type Verdict = (Ipv4Net, Option<Table>);

impl Paths {
    /// All traffic, by table 40.
    pub fn plain() -> Self {
        Self(vec![(Ipv4Net::default(), Table::WAN)])
    }

    pub fn resolve(contenders: &[Contender]) -> (Self, Conflicts) {
        let (verdicts, conflicts) = decide(contenders);
        let mut paths = Self::default();
        paths.cover(Ipv4Net::default(), None, None, &verdicts);
        paths.0.sort_unstable_by_key(|&(range, _)| Self::order(range));
        paths.0.shrink_to_fit();
        (paths, conflicts)
    }

    /// The key by which entries are sorted.
    pub fn order(range: Ipv4Net) -> impl Ord {
        (Reverse(range.prefix_len()), range.addr())
    }

    pub fn entries(&self) -> &[(Ipv4Net, Table)] {
        &self.0
    }

    /// The destinations that go by this table.
    pub fn by_table(&self, table: Table) -> Ranges {
        Ranges::by_longest_prefix(self.0.iter().map(|&(range, own)| (range, own == table)))
    }

    /// Whether all traffic goes by table 40, which is all that the CNF's lists can say.
    pub fn is_plain(&self) -> bool {
        self.0 == [(Ipv4Net::default(), Table::WAN)]
    }

    /// Adds the entries for a range. One that has an unsteered part is halved until that part stands alone.
    ///
    /// `table` is what the range gets unless one of the verdicts `inside` it says otherwise. `covered_by` is the table
    /// of the nearest wider entry.
    fn cover(&mut self, range: Ipv4Net, table: Option<Table>, mut covered_by: Option<Table>, inside: &[Verdict]) {
        let (table, inside) = match inside {
            [(named, table), rest @ ..] if *named == range => (*table, rest),
            _ => (table, inside),
        };
        let is_all_steered = inside.iter().all(|(_, table)| table.is_some());
        if let Some(table) = table
            && is_all_steered
            && covered_by != Some(table)
        {
            self.0.push((range, table));
            covered_by = Some(table);
        }
        if inside.is_empty() {
            return;
        }
        let mut rest = inside;
        for half in halves(range) {
            let (in_half, after) = rest.split_at(rest.partition_point(|(named, _)| half.contains(named)));
            self.cover(half, table, covered_by, in_half);
            rest = after;
        }
    }
}

/// Finds the winner of each named range. The verdicts are in order of address, each before those inside its range.
fn decide(contenders: &[Contender]) -> (Vec<Verdict>, Conflicts) {
    let mut mentions = Vec::new();
    for (index, Contender { traffic, .. }) in contenders.iter().enumerate() {
        let steers = |&range: &Ipv4Net| (range, index, Stance::Steers { prefix_length: range.prefix_len() });
        mentions.extend(traffic.destinations.iter().map(steers));
        mentions.extend(traffic.excluded.iter().map(|&range| (range, index, Stance::Excludes)));
    }
    mentions.sort_unstable();

    let mut verdicts = Vec::new();
    let mut losses = BTreeSet::new();
    // The named ranges that hold the present one, widest first, each with the stances of the contenders on it.
    let mut enclosing = Vec::<(Ipv4Net, BTreeMap<usize, Stance>)>::new();
    for of_range in mentions.chunk_by(|first, second| first.0 == second.0) {
        let range = of_range[0].0;
        enclosing.retain(|(wider, _)| wider.contains(&range));
        let mut stances = enclosing.last().map(|(_, stances)| stances.clone()).unwrap_or_default();
        for &(_, index, stance) in of_range {
            let strongest = stances.entry(index).or_insert(stance);
            *strongest = stance.max(*strongest);
        }
        let steering = || stances.iter().filter(|(_, stance)| **stance != Stance::Excludes);
        let rank = |&(&index, &stance): &(&usize, &Stance)| {
            let Contender { application, is_in_cnf_namespace, created, .. } = contenders[index];
            (is_in_cnf_namespace, stance, Reverse((created, application)))
        };
        let table_of = |index: usize| contenders[index].traffic.table;
        let winner = steering().max_by_key(rank).map(|(&index, _)| index);
        if let Some(winner) = winner {
            let losers = steering().filter(|&(&index, _)| table_of(index) != table_of(winner));
            losses.extend(losers.map(|(&loser, _)| (loser, winner)));
        }
        verdicts.push((range, winner.map(table_of)));
        enclosing.push((range, stances));
    }
    let name = |index: usize| contenders[index].application.clone();
    (verdicts, losses.into_iter().map(|(loser, winner)| (name(loser), name(winner))).collect())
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
                ..Traffic::default()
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
            (&["t/a 40 0.0.0.0/0 -10.0.0.0/8", "t/b 40 10.0.0.0/8"], "0.0.0.0/0:40", ""),
            (&["t/a 40 0.0.0.0/0 -10.0.0.0/8", "t/b 2 0.0.0.0/0"], "10.0.0.0/8:2 0.0.0.0/0:40", "b<a"),
            (&["t/a 40 0.0.0.0/0", "t/b 2 10.0.0.0/8"], "10.0.0.0/8:2 0.0.0.0/0:40", "a<b"),
            (&["t/b 2 0.0.0.0/0", "t/a 40 0.0.0.0/0"], "0.0.0.0/0:2", "a<b"),
            (&["t/a 2 10.0.0.0/8", "cnf/b 40 0.0.0.0/0"], "0.0.0.0/0:40", "a<b"),
        ] {
            assert_eq!(resolve(applications), (paths.into(), conflicts.into()), "{applications:?}");
        }
    }

    #[test]
    fn an_exclusion_leaves_the_ranges_that_remain_and_no_rule_of_its_own() {
        for (applications, paths) in [
            (&["t/a 40 10.0.0.0/8 -10.64.0.0/10 -192.168.0.0/16"][..], "10.0.0.0/10:40 10.128.0.0/9:40"),
            (&["t/a 40 10.0.0.0/8 10.1.1.0/24 -10.0.0.0/9"], "10.128.0.0/9:40"),
            (&["t/a 40 10.0.0.0/8 -10.0.0.0/9", "t/b 40 10.1.0.0/16"], "10.1.0.0/16:40 10.128.0.0/9:40"),
            (&["t/a 40 10.0.0.0/8 -10.0.0.0/9", "t/b 2 10.200.0.0/16"], "10.200.0.0/16:2 10.128.0.0/9:40"),
            (&["t/a 40 10.0.0.0/31 -10.0.0.1/32"], "10.0.0.0/32:40"),
        ] {
            assert_eq!(resolve(applications).0, paths, "{applications:?}");
        }
        let all_but_the_cluster = resolve(&["t/a 40 0.0.0.0/0 -10.96.0.0/12 -10.244.0.0/16"]).0;
        assert_eq!(all_but_the_cluster.split(' ').count(), 18);
    }
}

//! Which destinations one pod's paths steer and another's do not.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::Ipv4Net;

use crate::model::{Ranges, Table};

/// Ranges with their tables. The narrowest that holds a destination decides.
type Entries<'a> = &'a [(Ipv4Net, Table)];

fn by_table(entries: Entries, table: Table) -> Ranges {
    Ranges::by_longest_prefix(entries.iter().map(|&(range, own)| (range, own == table)))
}

/// For each table, what `one` sends by it and `other` does not.
pub fn only_in(one: Entries, other: Entries) -> BTreeMap<Table, Ranges> {
    let tables = BTreeSet::from_iter(one.iter().map(|&(_, table)| table));
    let differences = tables.into_iter().map(|table| (table, by_table(one, table).without(&by_table(other, table))));
    differences.filter(|(_, ranges)| !ranges.is_empty()).collect()
}

/// Whether some destination that `before` steers is steered by none of `after`, by whatever table.
pub fn is_any_unsteered(before: Entries, after: &[Entries]) -> bool {
    let still_steered = Ranges::from_iter(after.iter().copied().flatten().map(|&(range, _)| range));
    before.iter().any(|&(range, _)| !still_steered.covers(range))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::joined;

    fn entries(text: &str) -> Vec<(Ipv4Net, Table)> {
        let parse = |(range, table): (&str, &str)| (range.parse().unwrap(), table.parse().unwrap());
        text.split(' ').filter_map(|entry| entry.split_once(':')).map(parse).collect()
    }

    #[test]
    fn what_is_lost_is_said_in_the_fewest_ranges() {
        for (before, after, lost, is_unsteered) in [
            ("0.0.0.0/0:40", "", "every destination:40", true),
            ("0.0.0.0/0:40", "0.0.0.0/1:40", "128.0.0.0/1:40", true),
            ("0.0.0.0/0:40", "10.20.0.0/16:40", "every destination but 10.20.0.0/16:40", true),
            ("10.0.0.0/8:2 0.0.0.0/0:40", "0.0.0.0/0:40", "10.0.0.0/8:2", false),
            ("255.255.255.255/32:40", "128.0.0.0/1:40", "", false),
        ] {
            let (before, after) = (entries(before), entries(after));
            let words = only_in(&before, &after).into_iter().map(|(table, it)| format!("{}:{table}", it.in_words()));
            assert_eq!((joined(words, " "), is_any_unsteered(&before, &[&after])), (lost.into(), is_unsteered));
        }
    }
}

//! Which destinations one pod's paths steer and another's do not.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::{Ipv4Net, Ipv4Subnets};

use crate::{model::Table, text::some_of};

/// Ranges with their tables, narrowest first. The first that holds a destination decides.
type Entries<'a> = &'a [(Ipv4Net, Table)];

fn table_of(entries: Entries, piece: Ipv4Net) -> Option<Table> {
    entries.iter().find(|(range, _)| range.contains(&piece)).map(|&(_, table)| table).filter(|it| *it != Table::MAIN)
}

/// Cuts all addresses into ranges, so that none of `ranges` starts or ends inside one.
fn pieces(ranges: impl Iterator<Item = Ipv4Net>) -> Vec<Ipv4Net> {
    let edges = ranges.flat_map(|it| [Some(it.network().to_bits()), it.broadcast().to_bits().checked_add(1)]);
    let starts: BTreeSet<u32> = edges.flatten().chain([0]).collect();
    let ends = starts.iter().skip(1).map(|next| next - 1).chain([u32::MAX]);
    starts.iter().zip(ends).flat_map(|(&start, end)| Ipv4Subnets::new(start.into(), end.into(), 0)).collect()
}

/// For each table, what `one` sends by it and `other` does not.
pub fn only_in(one: Entries, other: Entries) -> BTreeMap<Table, Vec<Ipv4Net>> {
    let mut by_table = BTreeMap::<_, Vec<_>>::new();
    for piece in pieces(one.iter().chain(other).map(|&(range, _)| range)) {
        if let Some(table) = table_of(one, piece).filter(|&table| Some(table) != table_of(other, piece)) {
            by_table.entry(table).or_default().push(piece);
        }
    }
    by_table.into_iter().map(|(table, pieces)| (table, Ipv4Net::aggregate(&pieces))).collect()
}

/// Whether some destination that `before` steers is steered by none of `after`, by whatever table.
pub fn is_any_unsteered(before: Entries, after: &[Entries]) -> bool {
    let ranges = after.iter().copied().flatten().chain(before).map(|&(range, _)| range);
    let is_lost = |piece| table_of(before, piece).is_some() && after.iter().all(|it| table_of(it, piece).is_none());
    pieces(ranges).into_iter().any(is_lost)
}

/// The ranges, or the ones that they leave out if those are fewer.
pub fn in_words(ranges: &[Ipv4Net]) -> String {
    let mut rest = pieces(ranges.iter().copied());
    rest.retain(|piece| !ranges.iter().any(|range| range.contains(piece)));
    match rest.len() {
        0 => "every destination".into(),
        count if count < ranges.len() => format!("every destination but {}", some_of(&rest)),
        _ => some_of(ranges),
    }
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
            ("0.0.0.0/0:40", "10.0.0.0/8:main 0.0.0.0/0:40", "10.0.0.0/8:40", true),
            ("0.0.0.0/0:40", "10.20.0.0/16:40", "every destination but 10.20.0.0/16:40", true),
            ("10.0.0.0/8:2 0.0.0.0/0:40", "0.0.0.0/0:40", "10.0.0.0/8:2", false),
            ("255.255.255.255/32:40", "128.0.0.0/1:40", "", false),
        ] {
            let (before, after) = (entries(before), entries(after));
            let words = only_in(&before, &after).into_iter().map(|(table, it)| format!("{}:{table}", in_words(&it)));
            assert_eq!((joined(words, " "), is_any_unsteered(&before, &[&after])), (lost.into(), is_unsteered));
        }
    }
}

//! Sets of IPv4 addresses, for asking which of some traffic has a route.

use std::{net::Ipv4Addr, ops::RangeInclusive};

use ipnet::{Ipv4Net, Ipv4Subnets};
use rangemap::RangeInclusiveSet;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ranges(RangeInclusiveSet<u32>);

fn span(range: Ipv4Net) -> RangeInclusive<u32> {
    range.network().to_bits()..=range.broadcast().to_bits()
}

/// The two halves of a range. A single address has none.
pub fn halves(range: Ipv4Net) -> impl Iterator<Item = Ipv4Net> {
    range.subnets(range.prefix_len() + 1).into_iter().flatten()
}

impl Ranges {
    /// The addresses whose narrowest entry says `true`. This is how a kernel reads a routing table.
    pub fn by_longest_prefix(entries: impl IntoIterator<Item = (Ipv4Net, bool)>) -> Self {
        let mut entries = Vec::from_iter(entries);
        entries.sort_by_key(|(range, _)| range.prefix_len());
        let mut ranges = Self::default();
        for (range, is_in) in entries {
            if is_in { ranges.0.insert(span(range)) } else { ranges.0.remove(span(range)) }
        }
        ranges
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, address: Ipv4Addr) -> bool {
        self.0.contains(&address.to_bits())
    }

    pub fn overlaps(&self, range: Ipv4Net) -> bool {
        self.0.overlaps(&span(range))
    }

    pub fn covers(&self, range: Ipv4Net) -> bool {
        self.0.gaps(&span(range)).next().is_none()
    }

    pub fn without(&self, other: &Self) -> Self {
        Self(self.0.iter().flat_map(|span| other.0.gaps(span)).collect())
    }

    pub fn within(&self, other: &Self) -> Self {
        Self(self.0.intersection(&other.0).collect())
    }

    pub fn add(&mut self, other: &Self) {
        self.0.extend(other.0.iter().cloned());
    }

    /// The fewest ranges that hold these addresses, in order.
    pub fn to_vec(&self) -> Vec<Ipv4Net> {
        self.0.iter().flat_map(|span| Ipv4Subnets::new((*span.start()).into(), (*span.end()).into(), 0)).collect()
    }

    /// The ranges, or the ones that they leave out if those are fewer.
    pub fn in_words(&self) -> String {
        let (ranges, rest) = (self.to_vec(), Self::from_iter([Ipv4Net::default()]).without(self).to_vec());
        match rest.len() {
            0 => "every destination".into(),
            count if count < ranges.len() => format!("every destination but {}", crate::text::some_of(&rest)),
            _ => crate::text::some_of(&ranges),
        }
    }
}

impl FromIterator<Ipv4Net> for Ranges {
    fn from_iter<I: IntoIterator<Item = Ipv4Net>>(ranges: I) -> Self {
        Self(ranges.into_iter().map(span).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(text: &str) -> Ranges {
        text.split_whitespace().map(|range| range.parse().unwrap()).collect()
    }

    #[test]
    fn what_remains_is_said_in_the_fewest_ranges() {
        for (all, taken, rest) in [
            ("0.0.0.0/0", "", "every destination"),
            ("0.0.0.0/0", "10.20.0.0/16", "every destination but 10.20.0.0/16"),
            ("10.0.0.0/8", "10.0.0.0/9 192.0.2.0/24", "10.128.0.0/9"),
            ("10.0.0.0/9 10.128.0.0/9", "", "10.0.0.0/8"),
            ("255.255.255.254/31", "255.255.255.254/32", "255.255.255.255/32"),
            ("255.255.255.255/32 0.0.0.0/32", "0.0.0.0/0", ""),
        ] {
            assert_eq!(ranges(all).without(&ranges(taken)).in_words(), rest, "{all} without {taken}");
        }
    }
}

//! The addresses that a CNF should steer: the union over its applications.

use std::{collections::BTreeMap, net::Ipv4Addr};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Desire {
    /// The address needs a rule.
    Steer,
    /// A rule that the address has must stay, but it may not be given one yet.
    Keep,
}

#[derive(Debug, Default)]
pub struct Wanted {
    /// How many memberships ask for each desire.
    votes: BTreeMap<Ipv4Addr, [u32; 2]>,
    /// The view of the cluster may be incomplete, so no rule may be removed.
    pub paused: bool,
}

impl Wanted {
    pub fn desire(&self, address: Ipv4Addr) -> Option<Desire> {
        let votes = self.votes.get(&address)?;
        Some(if votes[Desire::Steer as usize] > 0 { Desire::Steer } else { Desire::Keep })
    }

    pub fn addresses(&self) -> impl ExactSizeIterator<Item = Ipv4Addr> {
        self.votes.keys().copied()
    }

    /// Frees the room that a B-tree wastes when it is filled in order.
    pub fn repack(&mut self) {
        self.votes = std::mem::take(&mut self.votes).into_iter().collect();
    }

    /// Casts a vote (1) or takes one back (-1). Returns whether the address's desire changed.
    pub fn vote(&mut self, address: Ipv4Addr, desire: Desire, change: i32) -> bool {
        let before = self.desire(address);
        let votes = self.votes.entry(address).or_default();
        votes[desire as usize] = votes[desire as usize].saturating_add_signed(change);
        if *votes == [0, 0] {
            self.votes.remove(&address);
        }
        self.desire(address) != before
    }
}

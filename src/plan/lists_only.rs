//! The oldest CNFs: one list, deleted and made again on each change, gap and all.

use std::{collections::BTreeSet, net::Ipv4Addr};

use super::{Desire, Next, Purpose, Wanted, Write, held::Held};

/// The CNF refuses a body over 100 KiB, and an address takes up to 16 bytes.
const MOST_ADDRESSES: usize = 6000;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Blocked {
    #[error(
        "it can hold one list safely, and holds one that is not ours to delete; delete that list, or restart the \
         replica, or upgrade the CNF"
    )]
    ForeignList,
    #[error("it can hold {MOST_ADDRESSES} addresses at most; select fewer pods, or upgrade the CNF")]
    TooManyAddresses,
}

pub fn next(held: &Held, wanted: &Wanted) -> Next {
    let belongs = |&address: &Ipv4Addr| wanted.desire(address) == Some(Desire::Steer) || held.steers(address);
    let goal: BTreeSet<_> = wanted.addresses().filter(belongs).collect();
    let is_goal = |addresses: &[Ipv4Addr]| !goal.is_empty() && goal == addresses.iter().copied().collect();
    match held.lists().next() {
        Some((_, list)) if list.name.is_ours() && is_goal(&list.addresses) => Next::Rest,
        None if goal.is_empty() && !held.has_stranded_list => Next::Rest,
        _ if held.has_foreign_lists => Next::Blocked(Blocked::ForeignList),
        _ if goal.len() > MOST_ADDRESSES => Next::Blocked(Blocked::TooManyAddresses),
        // Addresses that may only be kept could not be put back.
        Some(_) if goal.iter().any(|&address| wanted.desire(address) == Some(Desire::Keep)) => Next::Paused,
        Some((_, list)) => Next::Write(Write::DeleteList(list.clone()), Purpose::Remove),
        None => Next::Write(Write::AddList(held.new_list(goal.into_iter().collect())), Purpose::Steer),
    }
}

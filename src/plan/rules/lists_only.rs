//! The oldest CNFs: one list, deleted and made again on each change, gap and all.

use std::{collections::BTreeSet, net::Ipv4Addr};

use super::next_step::{Goal, Need, Plan, Purpose, Step};
use crate::model::Write;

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

impl Plan<'_> {
    pub(super) fn next_step_in_one_list(&self, address: Ipv4Addr, goal: Goal) -> Option<Need> {
        let observed = self.observed;
        let list = observed.lists_naming(address).first().map(|&id| observed.list(id));
        let purpose = match (goal, list) {
            (Goal::Nothing, Some(_)) => Purpose::Remove,
            (Goal::Nothing, None) if observed.has_stranded_list && observed.is_foreign(address) => Purpose::Remove,
            (_, Some(list)) if !list.name.is_ours() => Purpose::TakeOver,
            (Goal::Plain, None) if !observed.is_foreign(address) => Purpose::Steer,
            (Goal::AsItIs, None) if self.memory.unlisted.contains(&address) => Purpose::Steer,
            _ => return None,
        };
        Some((purpose, Step::ReplaceList))
    }

    pub(super) fn replace_list(&self, is_paused: bool) -> Result<Option<Write>, Blocked> {
        let observed = self.observed;
        let unlisted = &self.memory.unlisted;
        let had_rule = |address| observed.has_plain_record(address) || unlisted.contains(&address);
        let belongs = |&address: &Ipv4Addr| match self.goal(address) {
            Goal::Plain => true,
            Goal::Nothing => is_paused && had_rule(address),
            Goal::AsItIs | Goal::Ranges(_) | Goal::AtLeast(_) => had_rule(address),
        };
        let candidates = self.cnf.addresses.keys().chain(unlisted).copied().chain(observed.addresses());
        let addresses: BTreeSet<_> = candidates.filter(belongs).collect();
        match observed.lists().next() {
            _ if observed.has_foreign_lists => Err(Blocked::ForeignList),
            _ if addresses.len() > MOST_ADDRESSES => Err(Blocked::TooManyAddresses),
            Some((_, list)) => Ok(Some(Write::DeleteList(list.clone()))),
            None if addresses.is_empty() => Ok(None),
            None => Ok(Some(Write::AddList(observed.new_list(addresses.into_iter().collect())))),
        }
    }
}

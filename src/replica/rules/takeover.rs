//! Which applications answer for rules that they do not want: those in upstream's lists, and those of their own past.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use crate::{
    model::{Force, Key, List, Table, Tracked},
    plan::{RulePlanner, Takeover},
    replica::Desired,
};

/// Upstream names its list after the application, whatever the namespace.
fn namesakes<'a>(desired: Desired<'a>, list: &'a List) -> impl Iterator<Item = (&'a Key, &'a Tracked)> {
    desired.state.applications_on(desired.cnf).filter(|(key, _)| key.name() == list.name.as_str())
}

/// What is to become of a list that is not ours.
pub fn decide(desired: Desired, list: &List) -> Takeover {
    namesakes(desired, list).map(|(_, tracked)| decide_for(tracked, list)).max().unwrap_or(Takeover::None)
}

fn decide_for(tracked: &Tracked, list: &List) -> Takeover {
    let placement = &tracked.placement;
    let has_only_members = || BTreeSet::from_iter(list.addresses.clone()).is_subset(&tracked.addresses().collect());
    match placement.intent.as_ref().map(|intent| intent.force) {
        _ if placement.cnf().is_none() => Takeover::None,
        Some(Force::Keep | Force::Freeze) => Takeover::None,
        _ if placement.confined && !has_only_members() => Takeover::Denied,
        // Which addresses are stale is not known while the application has a fault.
        Some(Force::Steer) if placement.problem.is_some() => Takeover::None,
        Some(Force::Steer) => Takeover::Allowed,
        None => Takeover::Forced,
    }
}

/// Tells the planner that the rules of leaving applications, and of lists that are being taken over, are ours to
/// remove. Returns the applications that answer for each of those addresses.
pub fn assign_owners(planner: &mut RulePlanner, desired: Desired) -> BTreeMap<Ipv4Addr, Vec<Key>> {
    let mut owners = BTreeMap::<_, Vec<Key>>::new();
    for list in planner.lists_to_take_over() {
        for (key, _) in namesakes(desired, list) {
            for &address in &list.addresses {
                owners.entry(address).or_default().push(key.clone());
            }
        }
    }
    for &address in owners.keys() {
        planner.own(address, Table::WAN);
    }
    let is_leaving = |(_, it): &(&Key, &Tracked)| it.placement.is_leaving() && it.placement.cnf().is_some();
    for (key, tracked) in desired.state.applications_on(desired.cnf).filter(is_leaving) {
        let traffic = tracked.application.spec.as_ref().ok().and_then(|spec| spec.traffic.as_ref().ok());
        for address in tracked.addresses() {
            planner.own(address, traffic.map_or(Table::WAN, |traffic| traffic.table));
            owners.entry(address).or_default().push(key.clone());
        }
    }
    owners
}

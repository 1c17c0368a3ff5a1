//! Which replicas a link may lead to, and what each replica's own end must let through.

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
    net::{IpAddr, Ipv4Addr},
};

use crate::{
    model::{Gaps, Lack, Table, Traffic},
    report::{
        facts::{Facts, ReplicaView},
        routed,
    },
};

pub fn address(replica: ReplicaView) -> Option<Ipv4Addr> {
    match replica.replica.identity.address {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    }
}

/// A replica that takes traffic, and how well it would carry that of one link.
pub struct Candidate<'a> {
    replica: ReplicaView<'a>,
    address: Ipv4Addr,
    /// How many of the link's applications lack a route there, and how many meet a dead end. Nothing, if not known yet.
    gaps: Option<(usize, usize)>,
}

pub fn candidates<'a>(facts: &Facts<'a>, replicas: Vec<ReplicaView<'a>>, traffic: &[&Traffic]) -> Vec<Candidate<'a>> {
    let candidate = |replica: ReplicaView<'a>| {
        let is_known = replica.is_in_contact() && !traffic.iter().any(|it| routed::is_unsettled(replica, it));
        let gaps = traffic.iter().filter_map(|&it| Some((it, replica.report.routes.table(it.table)?.gaps(it))));
        let count = |(leaks, drops), (it, gaps): (&Traffic, Gaps)| {
            (leaks + usize::from(gaps.leaks(it)), drops + usize::from(!gaps.dead_ends.is_empty()))
        };
        Some(Candidate { replica, address: address(replica)?, gaps: is_known.then(|| gaps.fold((0, 0), count)) })
    };
    replicas.into_iter().filter(|&replica| facts.takes_traffic(replica)).filter_map(candidate).collect()
}

/// The replicas that hold the pod's rule, and of those the ones with the fewest gaps in their routes.
///
/// A link must outlive the controller and its sight of a replica, so one that was listed `before` stays unless it is
/// known to be worse than another.
pub fn choose(candidates: &[Candidate], pod: Ipv4Addr, before: &[Ipv4Addr]) -> Vec<Ipv4Addr> {
    let was_listed = |candidate: &Candidate| before.contains(&candidate.address);
    let has_rule = |it: &&Candidate| {
        let is_without = it.replica.report.lacking.get(&pod).is_some_and(|lack| *lack != Lack::OtherRules);
        it.replica.steers(&[pod]) || was_listed(it) && !is_without
    };
    let fewest = candidates.iter().filter(has_rule).filter_map(|candidate| candidate.gaps).min();
    let is_best = |it: &&Candidate| it.gaps.map_or(was_listed(it), |gaps| Some(gaps) == fewest);
    let mut chosen = Vec::from_iter(candidates.iter().filter(has_rule).filter(is_best).map(|it| it.address));
    if chosen.is_empty() {
        // The replica refuses the traffic until its rule is back, and the link then works at once.
        chosen.extend(candidates.iter().filter(|it| was_listed(it)).map(|it| it.address));
    }
    // Each pod has an order of its own, which spreads the pods, and which no other replica's coming or going changes.
    let rank = |replica: Ipv4Addr| digest((pod, replica));
    chosen.sort_by_key(|&replica| rank(replica));
    // A pod stays with the first replica that it is offered. If that were whichever got the rule first, the quickest
    // would get every pod.
    let is_awaited = |it: &Candidate| {
        let is_catching_up = it.replica.is_in_contact() && it.replica.any_fault().is_none();
        let is_preferred = chosen.first().is_some_and(|&first| rank(it.address) < rank(first));
        is_preferred && is_catching_up && it.replica.report.lacking.get(&pod) == Some(&Lack::NoRule)
    };
    if before.is_empty() && candidates.iter().any(is_awaited) {
        chosen.clear();
    }
    chosen
}

pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The devices that these tables' routes use. While a table cannot be seen, those that were allowed `before` stay.
pub fn devices(replica: ReplicaView, tables: &BTreeSet<Table>, before: &[String]) -> Vec<String> {
    let mut devices = BTreeSet::new();
    for &table in tables {
        match replica.report.routes.table(table) {
            Some(listed) if !listed.routes().is_empty() => {
                let real = listed.routes().iter().filter(|route| !route.next_hop.is_dead_end());
                devices.extend(real.map(|route| route.next_hop.device.as_str()));
            }
            _ => devices.extend(before.iter().map(String::as_str)),
        }
    }
    // A declared route's device is allowed while it is down too, so that its return is not waited for.
    let declared = replica.cnf.routes.by_destination.values().filter(|_| tables.contains(&Table::WAN));
    devices.extend(declared.map(|declaration| declaration.uplink.next_hop.device.as_str()));
    devices.into_iter().map(String::from).collect()
}

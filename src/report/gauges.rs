//! The metrics that are read off the present state.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use strum::IntoEnumIterator;

use super::{
    attached,
    facts::{Facts, ReplicaView},
    routed,
};
use crate::model::{Cnf, Gauge, PauseReason, Pod, Reason, Reported, Traffic};

fn plain(name: &'static str, help: &'static str, value: u64) -> Gauge {
    Gauge { name, help, samples: vec![(None, value)] }
}

/// `seconds` is the time since 1970.
pub fn gauges(facts: &Facts, is_leading: bool, may_write: bool, now: Instant, seconds: i64) -> Vec<Gauge> {
    let pause = |it| (Some(("cause", <&str>::from(it).into())), u64::from(facts.state.pauses.contains(&it)));
    let of_routes = (Some(("cause", "routes_frozen".into())), u64::from(facts.state.route_sight.is_frozen()));
    let samples = PauseReason::iter().map(pause).chain([of_routes]).collect();
    let mut gauges = vec![
        plain("sdewan_leader", "Whether this process may write.", u64::from(is_leading && may_write)),
        Gauge { name: "sdewan_removals_paused", help: "Whether no rule is being removed, by cause.", samples },
    ];
    // A standby knows nothing of the replicas, and its zeros would look like an outage.
    if is_leading {
        let applications = facts.state.applications.values().map(|tracked| &tracked.application.reported);
        gauges.push(by_reason("sdewan_applications", "Applications by the reason of Ready.", applications));
        let routes = facts.state.routes.values().map(|tracked| &tracked.resource.reported);
        gauges.push(by_reason("sdewan_routes", "Declared routes by the reason of Ready.", routes));
        let unattached = facts.state.applications.iter().flat_map(|(key, it)| attached::unattached(facts, key, it));
        let unattached =
            BTreeSet::from_iter(unattached.filter(|(_, why)| why.reason != Reason::Syncing).map(|(pod, _)| pod));
        gauges.push(plain(
            "sdewan_unattached_pods",
            "Pods whose link should work and does not.",
            unattached.len() as u64,
        ));
        gauges.extend(held_pods(facts, seconds));
        gauges.extend(of_cnfs(facts, now));
    }
    gauges
}

fn by_reason<'a>(name: &'static str, help: &'static str, statuses: impl Iterator<Item = &'a Reported>) -> Gauge {
    let mut counts = BTreeMap::<Reason, u64>::new();
    for reported in statuses {
        // Anyone who may write status chooses the stored reason, so only the known ones become labels.
        let stored = reported.reason.as_ref().and_then(|reason| reason.parse().ok());
        if let Some(reason) = stored {
            *counts.entry(reason).or_default() += 1;
        }
    }
    let samples = counts.into_iter().map(|(reason, count)| (Some(("reason", reason.to_string())), count)).collect();
    Gauge { name, help, samples }
}

fn held_pods(facts: &Facts, seconds: i64) -> [Gauge; 2] {
    let gates = facts.state.pods.values().filter(|pod| pod.is_waiting()).filter_map(Pod::gate);
    // A pod with no address waits for its node, and not for us.
    let held = gates.filter(|gate| gate.primary.is_some());
    let ages: Vec<_> = held.map(|gate| u64::try_from(seconds - gate.created).unwrap_or(0)).collect();
    [
        plain("sdewan_held_pods", "Pods that have an address and a shut gate.", ages.len() as u64),
        plain("sdewan_longest_held_pod_seconds", "The age of the oldest of them.", ages.into_iter().max().unwrap_or(0)),
    ]
}

fn of_cnfs(facts: &Facts, now: Instant) -> Vec<Gauge> {
    let cnfs: Vec<_> = facts.state.cnfs.iter().map(|(key, cnf)| (key, cnf, facts.replicas(key))).collect();
    let gauge = |name, help, value: &dyn Fn(&Cnf, &[ReplicaView]) -> usize| {
        let samples =
            cnfs.iter().map(|(key, cnf, replicas)| (Some(("cnf", key.to_string())), value(cnf, replicas) as u64));
        Gauge { name, help, samples: samples.collect() }
    };
    let steered = |cnf: &Cnf, replicas: &[ReplicaView]| {
        let ready: Vec<_> = replicas.iter().filter(|replica| replica.is_ready()).collect();
        cnf.addresses
            .keys()
            .filter(|&&it| !ready.is_empty() && ready.iter().all(|replica| replica.steers(&[it])))
            .count()
    };
    let unrouted_tables = |cnf: &Cnf, replicas: &[ReplicaView]| {
        let traffic = facts.state.applications_on(cnf).filter_map(|(_, tracked)| tracked.placement.traffic());
        let is_unrouted =
            |traffic: &&Arc<Traffic>| replicas.iter().any(|&it| it.is_ready() && routed::fault(it, traffic).is_some());
        BTreeSet::from_iter(traffic.filter(is_unrouted).map(|traffic| traffic.table)).len()
    };
    let is_failing =
        |it: &&ReplicaView| !it.has_ended() && (it.report.fault.is_some() || !it.report.refused.is_empty());
    let waited = |it: &ReplicaView| it.report.oldest_waiting.map_or(0, |since| (now - since).as_secs() as usize);
    vec![
        gauge("sdewan_wanted_addresses", "Addresses that the CNF should steer.", &|cnf, _| cnf.addresses.len()),
        gauge("sdewan_steered_addresses", "Wanted addresses that every ready replica steers.", &steered),
        gauge("sdewan_failing_replicas", "Replicas that cannot be kept in sync.", &|_, all| {
            all.iter().filter(is_failing).count()
        }),
        gauge("sdewan_unknown_rules", "Addresses with a rule of no known owner, summed over replicas.", &|_, all| {
            all.iter().map(|replica| replica.report.advice.unknown_rules.len()).sum()
        }),
        gauge(
            "sdewan_stale_rules",
            "Addresses whose rules are waiting to be removed, summed over replicas.",
            &|_, all| all.iter().map(|replica| replica.report.stale).sum(),
        ),
        gauge(
            "sdewan_oldest_waiting_change_seconds",
            "How long the oldest change has waited for a replica.",
            &|_, all| all.iter().map(waited).max().unwrap_or(0),
        ),
        gauge("sdewan_tables_without_route", "Tables for whose sake some application is not Routed.", &unrouted_tables),
    ]
}

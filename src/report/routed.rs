//! Whether a replica's routing table carries an application's traffic. A packet that finds no route there falls through
//! to the next rule, and leaks.

use std::net::Ipv4Addr;

use super::facts::ReplicaView;
use crate::{
    api::TableRoutes,
    model::{Gaps, Problem, Ranges, Reason, RouteLack, RouteTable, Table, Traffic},
    text::{joined, some_of},
};

/// Nothing, if the table's routes are not known.
fn routes<'a>(replica: ReplicaView<'a>, table: Table) -> Option<&'a RouteTable> {
    replica.report.routes.table(table).filter(|_| replica.is_in_contact())
}

/// For status, from which `apply` and `explain` learn where packets would go.
pub fn listing(replica: ReplicaView, table: Table) -> Option<TableRoutes> {
    TableRoutes::new(table, routes(replica, table)?)
}

pub fn is_being_read(replica: ReplicaView, table: Table) -> bool {
    let routes = &replica.report.routes;
    replica.is_in_contact() && (routes.is_unread || routes.pending.contains(&table))
}

fn remedy(table: Table) -> &'static str {
    match table {
        Table::WAN => "Declare a route with an SdewanRoute, or see the status of the one that you have.",
        _ => "mwan3 keeps that table for the uplink of its number, so check that the uplink is up.",
    }
}

fn leak(routes: &RouteTable, gaps: &Gaps, traffic: &Traffic) -> Problem {
    let (table, remedy) = (traffic.table, remedy(traffic.table));
    if routes.routes().is_empty() {
        return Problem::new(
            Reason::NoRoute,
            format!("Routing table {table} is empty, so its rules steer nothing. {remedy}"),
        );
    }
    let message = format!(
        "No route in table {table} covers {}, so traffic there {}. {remedy} Or correct the \
         application's destinations.",
        gaps.unrouted.in_words(),
        if traffic.attach.is_some() { "is dropped" } else { "leaves the CNF unsteered" }
    );
    Problem::new(Reason::DestinationNotRouted, message)
}

fn dead_end(gaps: &Gaps, table: Table) -> Problem {
    let message = format!(
        "Traffic to {} is dropped in table {table}, because its uplink is down or its route is faulty. \
         `kubectl get sdewanroutes -A -o wide` says which.",
        gaps.dead_ends.in_words()
    );
    Problem::new(Reason::DeadEnd, message)
}

/// Why the application is not `Routed` on this replica.
pub fn fault(replica: ReplicaView, traffic: &Traffic) -> Option<Problem> {
    let routes = routes(replica, traffic.table)?;
    let gaps = routes.gaps(traffic);
    let leak = gaps.leaks(traffic).then(|| leak(routes, &gaps, traffic));
    leak.or_else(|| gaps.drops(traffic).then(|| dead_end(&gaps, traffic.table)))
}

/// The fault, or else what an application with no `destinations` should know of a table that carries only some traffic.
pub fn notes(replica: ReplicaView, traffic: &Traffic) -> Vec<Problem> {
    let Some(routes) = routes(replica, traffic.table) else { return Vec::new() };
    if let Some(fault) = fault(replica, traffic) {
        return vec![fault];
    }
    let gaps = routes.gaps(traffic);
    let partly = (!gaps.unrouted.is_empty()).then(|| {
        let routed = some_of(&routes.routed().within(&traffic.ranges()).to_vec());
        let message = format!(
            "Table {} has no default route. It routes {routed}, and the rest is {}. If that is meant, list \
             those as the application's destinations.",
            traffic.table,
            if traffic.attach.is_some() { "dropped" } else { "not steered" }
        );
        Problem::new(Reason::PartlyRouted, message)
    });
    partly.into_iter().chain((!gaps.dead_ends.is_empty()).then(|| dead_end(&gaps, traffic.table))).collect()
}

/// Whether a declared route that some of this traffic needs has yet to have its first try.
fn awaits_declared(replica: ReplicaView, traffic: &Traffic) -> bool {
    let declared = &replica.report.declared;
    if traffic.table != Table::WAN || !declared.is_pending() {
        return false;
    }
    let not_carried = routes(replica, Table::WAN).map(|routes| traffic.ranges().without(routes.routed()));
    let is_pending = |range| !declared.is_read || declared.lacking.get(range) == Some(&RouteLack::Pending);
    let mut pending = replica.cnf.routes.by_destination.keys().filter(|&range| is_pending(range));
    pending.any(|&range| not_carried.as_ref().is_some_and(|it| it.overlaps(range)))
}

/// Whether it is about to be known better which of this traffic the replica has routes for.
pub fn is_unsettled(replica: ReplicaView, traffic: &Traffic) -> bool {
    is_being_read(replica, traffic.table) || awaits_declared(replica, traffic)
}

/// Why a pod at these addresses must not start yet, for the sake of one application's traffic.
///
/// A dead end holds no pod: nothing can leak there, and a site's pods must start while its WAN is down.
pub fn holdup(replica: ReplicaView, traffic: &Traffic, addresses: &[Ipv4Addr]) -> Option<Problem> {
    // Where another application wins, the pod's packets never come to this table.
    let paths = || addresses.iter().filter_map(|&address| replica.cnf.desire(address)?.paths());
    paths().find(|paths| paths.entries().iter().any(|&(_, table)| table == traffic.table))?;
    if is_unsettled(replica, traffic) {
        return Some(Problem::new(Reason::Waiting, replica.why_behind(None)));
    }
    let routes = routes(replica, traffic.table)?;
    let gaps = Some(routes.gaps(traffic)).filter(|gaps| gaps.leaks(traffic))?;
    let is_sent_there =
        |unrouted: &Ranges| paths().any(|paths| !paths.by_table(traffic.table).within(unrouted).is_empty());
    let Problem { reason, message } = is_sent_there(&gaps.unrouted).then(|| leak(routes, &gaps, traffic))?;
    Some(Problem::new(reason, format!("Replica {}: {message}", replica.name())))
}

/// The condition `Routed`: whether it holds, if that is known, and why.
pub fn condition(ready: &[ReplicaView], traffic: Option<&Traffic>) -> (Option<bool>, Problem) {
    let unknown = |why: &str| (None, Problem::new(Reason::RoutesUnknown, why));
    let Some(traffic) = traffic.filter(|_| !ready.is_empty()) else { return unknown("There is no replica to ask.") };
    let table = traffic.table;
    let faults = Vec::from_iter(ready.iter().filter_map(|&replica| Some((replica, fault(replica, traffic)?))));
    let is_lasting = |(replica, _): &&(ReplicaView, Problem)| !awaits_declared(*replica, traffic);
    // A leak is worse than a dead end.
    if let Some((_, worst)) = faults.iter().filter(is_lasting).min_by_key(|(_, fault)| fault.reason == Reason::DeadEnd)
    {
        let names = Vec::from_iter(faults.iter().filter(|(_, fault)| fault == worst).map(|(it, _)| it.name()));
        let noun = if names.len() == 1 { "Replica" } else { "Replicas" };
        return (Some(false), Problem::new(worst.reason, format!("{noun} {}: {}", joined(names, ", "), worst.message)));
    }
    if let Some((replica, _)) = faults.first() {
        let message = format!("Replica {} is being given its declared routes.", replica.name());
        return (Some(false), Problem::new(Reason::Syncing, message));
    }
    match ready.iter().find(|&&replica| routes(replica, table).is_none()) {
        None => (
            Some(true),
            Problem::new(Reason::Routed, format!("Every ready replica routes its traffic in table {table}.")),
        ),
        Some(it) if !it.is_in_contact() => unknown(&format!("Replica {} cannot be asked just now.", it.name())),
        Some(it) if it.report.routes.tables.is_none() => unknown(&format!("Replica {} lists no routes.", it.name())),
        Some(_) => unknown(&format!("The CNF lists the routes of table {table} only once a rule names it.")),
    }
}

//! Whether the tables that rules name have routes. A packet that finds none falls through, and leaks by `main`.

use ipnet::Ipv4Net;

use super::facts::ReplicaView;
use crate::{
    api::TableRoutes,
    model::{Problem, Reason, Table, Traffic},
    text::{joined, some_of},
};

const LISTED_ROUTES: usize = 100;

/// The destinations of the table's routes on the replica. Nothing, if they are not known.
fn routes<'a>(replica: ReplicaView<'a>, table: Table) -> Option<&'a [Ipv4Net]> {
    Some(replica.report.routes.tables.as_ref().filter(|_| replica.is_in_contact())?.get(&table)?)
}

/// For status, from which `apply` learns whether a change would send pods where there is no route.
pub fn listing(replica: ReplicaView, table: Table) -> Option<TableRoutes> {
    let ranges = Ipv4Net::aggregate(&routes(replica, table)?.to_vec());
    let destinations = ranges.iter().map(ToString::to_string).collect();
    (ranges.len() <= LISTED_ROUTES).then(|| TableRoutes { table: table.0.into(), destinations })
}

pub fn is_being_read(replica: ReplicaView, table: Table) -> bool {
    let routes = &replica.report.routes;
    replica.is_in_contact() && (routes.is_unread || routes.pending.contains(&table))
}

/// What to say of a replica on which the table is empty.
pub fn no_route(replica: ReplicaView, table: Table) -> Option<String> {
    routes(replica, table).filter(|routes| routes.is_empty())?;
    let cure = match table {
        Table::WAN => "Add a route to it, for example with a CNFRoute that has `table: cnf`, or bring its device up.",
        _ => "mwan3 keeps that table for the uplink of its number, so check that the uplink is up.",
    };
    Some(format!("Routing table {table} is empty, so its rules steer nothing. {cure}"))
}

/// What to say of listed destinations that no route covers.
pub fn uncovered(replica: ReplicaView, traffic: &Traffic) -> Option<String> {
    let routes = Ipv4Net::aggregate(&routes(replica, traffic.table).filter(|routes| !routes.is_empty())?.to_vec());
    let missing: Vec<_> = traffic.listed().filter(|range| !routes.iter().any(|route| route.contains(range))).collect();
    let table = traffic.table;
    (!missing.is_empty()).then(|| {
        format!("No route in table {table} covers {}, so traffic there can leave by the main table.", some_of(&missing))
    })
}

/// The condition `Routed`: whether it holds, if that is known, and why.
pub fn condition(ready: &[ReplicaView], table: Option<Table>) -> (Option<bool>, Problem) {
    let unknown = |why: &str| (None, Problem::new(Reason::RoutesUnknown, why));
    let Some(table) = table.filter(|_| !ready.is_empty()) else { return unknown("There is no replica to ask.") };
    let empty: Vec<_> = ready.iter().filter(|&&replica| no_route(replica, table).is_some()).collect();
    if let Some(message) = empty.first().and_then(|&&replica| no_route(replica, table)) {
        let names = joined(empty.iter().map(|replica| replica.name()), ", ");
        return (Some(false), Problem::new(Reason::NoRoute, format!("Replica {names}: {message}")));
    }
    match ready.iter().find(|&&replica| routes(replica, table).is_none()) {
        None => {
            (Some(true), Problem::new(Reason::Routed, format!("Every ready replica has a route in table {table}.")))
        }
        Some(it) if !it.is_in_contact() => unknown(&format!("Replica {} cannot be asked just now.", it.name())),
        Some(it) if it.report.routes.tables.is_none() => unknown(&format!("Replica {} lists no routes.", it.name())),
        Some(_) => unknown(&format!("The CNF lists the routes of table {table} only once a rule names it.")),
    }
}

//! Follows one packet from a pod: its link, the application that decides, each replica's rule, and the route.

use std::{collections::BTreeMap, net::Ipv4Addr};

use ipnet::Ipv4Net;
use serde::Serialize;

use super::{Destination, Finding, covers, link, overriding_rule};
use crate::{
    api::{self, ReplicaStatus},
    inspect::Reported,
    model::{Contender, Key, Paths, Reason, Table, Traffic},
    text::some_of,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Stage {
    Link,
    Application,
    Rule,
    Route,
    /// All that lies beyond the CNF's device.
    Wan,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Ok,
    Failed,
    /// A fault keeps it from being known.
    Unknown,
    /// It is never known, even when all is well, so it does not count against the answer.
    Unseen,
}

/// No message names the pod or the hop's replica, so that like answers are equal.
#[derive(Clone, Debug, Serialize)]
pub struct Hop {
    pub hop: Stage,
    pub state: Outcome,
    pub reason: Option<String>,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub application: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range: Option<Ipv4Net>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub table: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<Ipv4Addr>,
    /// The ports that enter a link, where the question takes in others too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ports: Option<String>,
}

impl Stage {
    pub(super) fn is(self, state: Outcome, message: impl Into<String>) -> Hop {
        Hop {
            hop: self,
            state,
            reason: None,
            message: message.into(),
            application: None,
            replica: None,
            range: None,
            table: None,
            device: None,
            gateway: None,
            ports: None,
        }
    }
}

impl Hop {
    pub(super) fn because(self, reason: impl ToString) -> Self {
        Self { reason: Some(reason.to_string()), ..self }
    }

    pub fn stops(&self) -> bool {
        matches!(self.state, Outcome::Failed | Outcome::Unknown)
    }
}

/// An application that selects the pod.
#[derive(Clone, Copy)]
pub(super) struct Selecting<'a> {
    pub key: &'a Key,
    pub reported: &'a Reported,
    pub finding: &'a Finding,
}

/// An application whose rules are meant to take the packet.
#[derive(Clone, Copy)]
pub(super) struct Claim<'a> {
    pub of: Selecting<'a>,
    /// Empty for an attached application with no CNF, whose link still takes the packet, and drops it.
    pub cnf: &'a str,
    pub traffic: &'a Traffic,
    /// The narrowest of its destinations that holds the address.
    pub range: Ipv4Net,
}

fn narrowest(ranges: &[Ipv4Net], address: Ipv4Addr) -> Option<Ipv4Net> {
    ranges.iter().copied().filter(|range| range.contains(&address)).max_by_key(Ipv4Net::prefix_len)
}

impl<'a> Selecting<'a> {
    /// What the spec says, even where the controller refuses that.
    fn as_written(self) -> Option<&'a Traffic> {
        self.reported.application.spec.as_ref().ok()?.traffic.as_deref().ok()
    }

    /// Whether the application asks to steer traffic to the address. One whose ranges cannot be read may.
    pub fn asks_for(self, address: Ipv4Addr) -> bool {
        self.as_written().is_none_or(|traffic| traffic.ranges().contains(address))
    }

    pub fn is_attached(self) -> bool {
        self.as_written().is_some_and(|traffic| traffic.attach.is_some())
    }

    fn claim(self, address: Ipv4Addr) -> Option<Claim<'a>> {
        let is_in_force = !self.finding.addresses.is_empty() && !self.reported.application.deleting;
        let traffic = self.reported.traffic().filter(|_| is_in_force && self.asks_for(address))?;
        let range = narrowest(&traffic.destinations, address)?;
        let cnf = self.finding.cnf.as_deref().or(traffic.attach.as_ref().map(|_| ""))?;
        Some(Claim { of: self, cnf, traffic, range })
    }
}

/// The claim that the controller's precedence prefers. Each is given a table of its own, so that the table names it.
pub(super) fn winner<'a>(claims: &[Claim<'a>], address: Ipv4Addr) -> Option<Claim<'a>> {
    let narrowed = |(claim, number): (&Claim, u32)| Traffic {
        destinations: vec![claim.range],
        table: Table(number),
        ..Traffic::default()
    };
    let traffics = Vec::from_iter(claims.iter().zip(0..).map(narrowed));
    let contenders = claims.iter().zip(&traffics).map(|(Claim { of, .. }, traffic)| Contender {
        application: of.key,
        traffic,
        is_in_cnf_namespace: of.reported.cnf().is_some_and(|cnf| cnf.namespace() == of.key.namespace()),
        created: of.reported.application.created,
    });
    let (paths, _) = Paths::resolve(&Vec::from_iter(contenders));
    let (_, Table(number)) = paths.entries().iter().find(|(range, _)| range.contains(&address))?;
    claims.get(*number as usize).copied()
}

/// One claim for each CNF and address of the pod. Which of them a packet meets depends on the pod's own routes.
fn winners<'a>(claims: &[Claim<'a>], address: Ipv4Addr) -> Vec<Claim<'a>> {
    let mut contests = BTreeMap::<_, Vec<_>>::new();
    for claim in claims {
        for source in &claim.of.finding.addresses {
            contests.entry((claim.cnf, source)).or_default().push(*claim);
        }
    }
    let winners = contests.values().filter_map(|claims| winner(claims, address));
    BTreeMap::from_iter(winners.map(|claim| (claim.of.key, claim))).into_values().collect()
}

/// The hops up to the first that fails. `nearest` are the applications that nearly select the pod, if none does.
pub(super) fn follow(pod: &Key, selecting: &[Selecting], nearest: &[Finding], to: Destination) -> Vec<Hop> {
    let claims = Vec::from_iter(selecting.iter().filter_map(|it| it.claim(to.address)));
    let way = link::way(pod, selecting, &claims, to);
    let mut hops = Vec::from_iter(way.hop);
    if hops.iter().any(Hop::stops) {
        return hops;
    }
    let winners = winners(&way.claims, to.address);
    if winners.is_empty() {
        hops.extend(why_unclaimed(selecting, nearest, to.address));
        return hops;
    }
    for claim in winners {
        hops.push(decides(claim, &way.claims));
        let is_in_use = |replica: &&ReplicaStatus| way.replica.as_ref().map_or(replica.ready, |it| *it == replica.name);
        let replicas = Vec::from_iter(claim.of.reported.status.replicas.iter().filter(is_in_use));
        if replicas.is_empty() {
            hops.push(as_ready_says(Stage::Rule, claim.of));
        }
        for step in [rule, route] {
            for replica in &replicas {
                let table = Some(claim.traffic.table.to_string());
                hops.push(Hop { replica: Some(replica.name.clone()), table, ..step(claim, replica, to.address) });
            }
            if hops.iter().any(Hop::stops) {
                return hops;
            }
        }
    }
    hops.push(Stage::Wan.is(Outcome::Unseen, "The CNF's firewall, the WAN and the far end are not checked."));
    hops
}

/// A hop that fails for the cause in the application's condition `Ready`.
pub(super) fn as_ready_says(stage: Stage, of: Selecting) -> Hop {
    match of.reported.status.ready() {
        Some(ready) => stage.is(Outcome::Failed, &ready.message).because(&ready.reason),
        None => stage.is(Outcome::Unknown, &of.finding.message).because(&of.finding.reason),
    }
}

fn why_unclaimed(selecting: &[Selecting], nearest: &[Finding], address: Ipv4Addr) -> Vec<Hop> {
    let failed = |message: String| Stage::Application.is(Outcome::Failed, message);
    if selecting.is_empty() {
        let advice = match nearest.first() {
            Some(it) => format!("The nearest is {}/{}: {}", it.namespace, it.name, it.message),
            None => "Create one that does.".into(),
        };
        return vec![failed(format!("No application selects the pod. {advice}")).because(Reason::NotSelected)];
    }
    let faulty = |of: &Selecting| {
        let hop = match of.reported.current() {
            Some(_) if !of.finding.addresses.is_empty() => as_ready_says(Stage::Application, *of),
            Some(_) => failed(of.finding.message.clone()).because(&of.finding.reason),
            None => Stage::Application.is(Outcome::Unknown, &of.finding.message).because(&of.finding.reason),
        };
        Hop { message: format!("{}: {}", of.key, hop.message), ..hop }
    };
    let elsewhere = |of: &Selecting, traffic: &Traffic| match narrowest(&traffic.excluded, address) {
        Some(range) if narrowest(&traffic.destinations, address).is_some() => {
            let message =
                format!("{} excludes {range}. To steer {address}, take it out of spec.excludedDestinations.", of.key);
            Hop { range: Some(range), ..failed(message).because("Excluded") }
        }
        _ => {
            let listed = some_of(&traffic.destinations);
            failed(format!("{} steers only {listed}. To steer {address}, add it to spec.destinations.", of.key))
                .because("NotListed")
        }
    };
    // An application that asks for the address and cannot have it says more than one that does not ask.
    let is_asked_for = selecting.iter().any(|it| it.asks_for(address));
    let telling = selecting.iter().filter(|it| it.asks_for(address) == is_asked_for);
    let hop = |of: &Selecting| {
        let hop = of.as_written().filter(|_| !is_asked_for).map_or_else(|| faulty(of), |it| elsewhere(of, it));
        Hop { application: Some(of.key.to_string()), ..hop }
    };
    telling.map(hop).collect()
}

fn decides(claim: Claim, all: &[Claim]) -> Hop {
    let Claim { of, cnf, traffic, range } = claim;
    let mut message = format!("{} sends {range} by table {} of the CNF {cnf}.", of.key, traffic.table);
    let losers = all.iter().filter(|other| other.cnf == cnf && other.traffic.table != traffic.table);
    let losers = Vec::from_iter(losers.map(|other| other.of.key));
    if !losers.is_empty() {
        message += &format!(" It wins over {}.", some_of(&losers));
    }
    Hop { application: Some(of.key.to_string()), range: Some(range), ..Stage::Application.is(Outcome::Ok, message) }
}

fn note(replica: &ReplicaStatus, reason: Reason) -> Option<&api::Note> {
    replica.notes.iter().find(|note| reason.is(&note.reason))
}

fn rule(claim: Claim, replica: &ReplicaStatus, address: Ipv4Addr) -> Hop {
    let known = claim.of.finding.replicas.iter().find(|it| it.name == replica.name).and_then(|it| it.steered);
    let (state, fact) = match known {
        Some(true) => {
            let held = || Stage::Rule.is(Outcome::Ok, "It holds the pod's rule.");
            return rule_ahead(claim, replica, address).unwrap_or_else(held);
        }
        Some(false) => (Outcome::Failed, "It lacks the pod's rule."),
        None => (Outcome::Unknown, "It is not known to hold the pod's rule."),
    };
    match replica.reason.as_ref().zip(replica.message.as_ref()) {
        Some((reason, message)) => Stage::Rule.is(state, format!("{fact} {message}")).because(reason),
        None => {
            let message = format!("{fact} The controller is catching up. If that lasts, run `sdewan-sync check`.");
            Stage::Rule.is(state, message).because(Reason::Syncing)
        }
    }
}

/// What to say if someone else's rule meets the packet before ours, and may send it another way.
fn rule_ahead(claim: Claim, replica: &ReplicaStatus, address: Ipv4Addr) -> Option<Hop> {
    let sources = &claim.of.finding.addresses;
    let mut ahead = note(replica, Reason::RuleAhead).into_iter().flat_map(|note| &note.rules);
    let first = ahead.find(|rule| covers(rule, sources.iter().copied()) && leads_to(rule, address));
    let table = first.map(|rule| rule.table.parse::<Table>());
    if table == Some(Ok(claim.traffic.table)) {
        return None;
    }
    let describe = |rule: &api::OtherRecord| {
        let name = if rule.name.is_empty() { "with no record" } else { &rule.name };
        let (source, to) = (rule.source.trim_end_matches("/32"), rule.destination.as_deref().unwrap_or("all"));
        format!("It holds the pod's rule, but someone else's rule {name} (from {source} to {to}) comes first")
    };
    if let Some((rule, Ok(table))) = first.filter(|rule| rule.destination.is_some()).zip(table) {
        let message = format!("{}, and sends the packet by table {table}. Delete or narrow that rule.", describe(rule));
        return Some(Stage::Rule.is(Outcome::Failed, message).because(Reason::RuleAhead));
    }
    if let Some(message) = note(replica, Reason::Overridden).and_then(|note| overriding_rule(note, sources)) {
        return Some(Stage::Rule.is(Outcome::Failed, message).because(Reason::Overridden));
    }
    let message = format!("{}. The CNF does not show that rule's table; `ip rule` in its pod does.", describe(first?));
    Some(Stage::Rule.is(Outcome::Unseen, message).because(Reason::RuleAhead))
}

/// Whether someone else's rule is for packets to this address.
pub(super) fn leads_to(rule: &api::OtherRecord, address: Ipv4Addr) -> bool {
    rule.destination.as_ref().is_none_or(|text| {
        text.parse() == Ok(address) || text.parse().is_ok_and(|range: Ipv4Net| range.contains(&address))
    })
}

fn route(claim: Claim, replica: &ReplicaStatus, address: Ipv4Addr) -> Hop {
    let table = claim.traffic.table;
    let listed = replica.routes.as_ref().and_then(api::TableRoutes::parse).filter(|(listed, _)| *listed == table);
    let Some((_, routes)) = listed else { return unlisted_route(claim, replica) };
    let Some(route) = routes.route_to(address) else {
        let remedy = match table {
            Table::WAN => "Declare one with an SdewanRoute, or see the status of the one that you have.",
            _ => "mwan3 keeps that table for the uplink of its number, so check that the uplink is up.",
        };
        let reason = match claim.of.reported.status.routed() {
            Some(routed) if Reason::Syncing.is(&routed.reason) => Reason::Syncing,
            _ if routes.routes().is_empty() => Reason::NoRoute,
            _ => Reason::DestinationNotRouted,
        };
        let fate = if claim.traffic.attach.is_some() { "is dropped" } else { "falls through to the CNF's next rule" };
        let message = format!("Table {table} has no route to {address}, so the packet {fate}. {remedy}");
        return Stage::Route.is(Outcome::Failed, message).because(reason);
    };
    let range = Some(route.destination);
    if route.next_hop.is_dead_end() {
        let message = format!(
            "Table {table} drops traffic to {address}, because its uplink is down or its route is faulty. \
             `kubectl get sdewanroutes -A -o wide` says which."
        );
        return Hop { range, ..Stage::Route.is(Outcome::Failed, message).because(Reason::DeadEnd) };
    }
    let (device, gateway) = (Some(route.next_hop.device.to_string()), route.next_hop.gateway);
    Hop { range, device, gateway, ..Stage::Route.is(Outcome::Ok, format!("Table {table} routes {route}.")) }
}

/// Status lists no routes of a table that has too many, or that the CNF does not show.
fn unlisted_route(claim: Claim, replica: &ReplicaStatus) -> Hop {
    let unlisted =
        format!("Status does not list the routes of table {}; `sdewan-sync rules` may.", claim.traffic.table);
    let gaps = [Reason::NoRoute, Reason::DestinationNotRouted, Reason::DeadEnd, Reason::PartlyRouted];
    match gaps.into_iter().find_map(|reason| note(replica, reason)) {
        Some(gap) => Stage::Route.is(Outcome::Unknown, format!("{unlisted} {}", gap.message)).because(&gap.reason),
        None => Stage::Route.is(Outcome::Unseen, unlisted),
    }
}

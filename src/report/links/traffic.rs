//! What enters each of a pod's links, once its attached applications are added up.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    api::node::LinkTraffic,
    model::{Contender, Intent, Key, Paths, PortRange, Ranges, Table, Tracked, Traffic},
};

/// One of a pod's attached applications.
#[derive(Clone, Copy)]
pub struct Attached<'a> {
    pub tracked: &'a Tracked,
    pub intent: &'a Intent,
    pub traffic: &'a Arc<Traffic>,
}

/// The links of every pod that has just these applications.
#[derive(Debug, Default)]
pub struct LinkPlan {
    pub links: Vec<PlannedLink>,
    /// Each application, as it was when this was worked out.
    pub applications: BTreeMap<Key, Arc<Traffic>>,
    /// Each application whose traffic goes to another CNF somewhere, with the one that wins there.
    pub conflicts: BTreeSet<(Key, Key)>,
}

#[derive(Debug)]
pub struct PlannedLink {
    pub purpose: String,
    /// Nothing, while there is no CNF of that purpose. The link then stays, and drops its traffic.
    pub cnf: Option<Key>,
    /// The applications that name the CNF.
    pub own: Vec<Key>,
    /// The applications that have some traffic in the link, whichever CNF they name.
    pub carries: Vec<Key>,
    pub traffic: Vec<LinkTraffic>,
}

impl LinkPlan {
    /// The range chooses the CNF, by the precedence that chooses among tables. Ports decide only what enters a link.
    pub fn new(applications: &[Attached]) -> Self {
        let purpose = |it: &Attached| it.tracked.application.purpose().unwrap_or_default().to_owned();
        let purposes = Vec::from_iter(applications.iter().map(purpose).collect::<BTreeSet<_>>());
        let stand_in = |purpose: &String| Table(purposes.partition_point(|other| other < purpose) as u32);
        let by_cnf = Vec::from_iter(
            applications.iter().map(|it| Traffic { table: stand_in(&purpose(it)), ..Traffic::clone(it.traffic) }),
        );
        let contenders = applications.iter().zip(&by_cnf).map(|(Attached { intent, .. }, traffic)| Contender {
            application: &intent.application,
            traffic,
            is_in_cnf_namespace: intent.is_in_cnf_namespace,
            created: intent.created,
        });
        let (paths, conflicts) = Paths::resolve(&Vec::from_iter(contenders));
        let link = |name: &String| {
            let own = Vec::from_iter(applications.iter().filter(|it| purpose(it) == *name));
            let (traffic, carries) = entering(applications, &paths.by_table(stand_in(name)));
            PlannedLink {
                purpose: name.clone(),
                cnf: own.iter().find_map(|it| it.tracked.placement.cnfs.first()).cloned(),
                own: own.iter().map(|it| it.intent.application.clone()).collect(),
                carries,
                traffic,
            }
        };
        Self {
            links: purposes.iter().map(link).filter(|link| !link.traffic.is_empty()).collect(),
            applications: applications.iter().map(|it| (it.intent.application.clone(), it.traffic.clone())).collect(),
            conflicts,
        }
    }
}

/// The traffic to the ranges that a CNF has `won`, and the applications that it is of.
fn entering(applications: &[Attached], won: &Ranges) -> (Vec<LinkTraffic>, Vec<Key>) {
    let mut by_ports = BTreeMap::<BTreeSet<PortRange>, Ranges>::new();
    let mut carries = Vec::new();
    for Attached { intent, traffic, .. } in applications {
        let ranges = traffic.ranges().within(won);
        if !ranges.is_empty() {
            let ports = traffic.attach.iter().flat_map(|attach| &attach.ports).copied().collect();
            by_ports.entry(ports).or_default().add(&ranges);
            carries.push(intent.application.clone());
        }
    }
    let entry = |(ports, ranges): (BTreeSet<_>, Ranges)| LinkTraffic {
        destinations: ranges.to_vec(),
        ports: Vec::from_iter(ports),
    };
    (by_ports.into_iter().map(entry).collect(), carries)
}

//! What the soak has put in the cluster, and its own account of the way that each packet should take.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use crate::{
    cnf::{ALL, WAN_TABLE},
    ip,
};

pub const CNFS: [&str; 3] = ["cnf1", "cnf2", "cnf3"];
pub const NAMESPACES: [&str; 3] = ["default", "shop", "bank"];
pub const LABELS: [&str; 3] = ["web", "api", "db"];
pub const SECONDARY_RANGE: &str = "10.244.4.0/24";
const SECONDARY_OFFSET: u32 = 1024;
pub const SECOND_TABLE: u32 = 2;

/// Each is inside the one before. They are wide, since excluding a narrow range costs a pod dozens of rules.
const OUTER: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(0, 0, 0, 0), 1);
const MIDDLE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(64, 0, 0, 0), 2);
const INNER: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(96, 0, 0, 0), 3);
const SERVER: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 51, 100, 7), 32);
/// One destination in each of the parts that those ranges cut the addresses into.
pub const PROBES: [Ipv4Addr; 5] =
    [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(10, 1, 0, 1), MIDDLE.addr(), INNER.addr(), SERVER.addr()];

/// Destinations, and the exclusions from them.
pub type Ranges = (&'static [Ipv4Net], &'static [Ipv4Net]);
pub const EVERYWHERE: Ranges = (&[ALL], &[]);
pub const SOME_RANGES: [Ranges; 7] = [
    EVERYWHERE,
    (&[ALL], &[OUTER]),
    (&[ALL], &[INNER]),
    (&[OUTER], &[]),
    (&[OUTER], &[MIDDLE]),
    (&[MIDDLE, SERVER], &[INNER]),
    (&[INNER], &[]),
];

#[derive(Clone, PartialEq)]
pub struct Pod {
    pub namespace: &'static str,
    pub number: u32,
    pub label: &'static str,
    pub gated: bool,
    pub finished: bool,
}

impl Pod {
    pub fn changes(&self) -> Value {
        let networks = json!([{"name": "default/lan", "ips": [ip(self.number + SECONDARY_OFFSET)]}]);
        let gates = Vec::from_iter(self.gated.then(|| json!({"conditionType": "sdewan.akraino.org/steered"})));
        json!({
            "metadata": {"labels": {"app": self.label}, "annotations": {"k8s.v1.cni.cncf.io/network-status": networks.to_string()}},
            "spec": {"readinessGates": gates},
        })
    }
}

#[derive(Clone, PartialEq)]
pub struct Application {
    pub cnf: &'static str,
    pub label: &'static str,
    pub negated: bool,
    /// With none, the namespaces that have the label `wan=yes`.
    pub namespace: Option<&'static str>,
    pub secondary: bool,
    pub ranges: Ranges,
    pub table: u32,
}

impl Application {
    pub fn changes(&self) -> Value {
        let expression =
            json!({"key": "app", "operator": if self.negated { "NotIn" } else { "In" }, "values": [self.label]});
        let (destinations, excluded) = self.ranges;
        json!({"spec": {
            "cnfPurpose": self.cnf,
            "podSelector": {"matchLabels": null, "matchExpressions": [expression, {"key": "app", "operator": "Exists"}]},
            "appNamespace": self.namespace,
            "namespaceSelector": self.namespace.is_none().then(|| json!({"matchLabels": {"wan": "yes"}})),
            "network": self.secondary.then_some("default/lan"),
            "destinations": (destinations != [ALL]).then_some(destinations),
            "excludedDestinations": (!excluded.is_empty()).then_some(excluded),
            "routingTable": (self.table != WAN_TABLE).then_some(self.table),
        }})
    }

    pub fn address_of(&self, pod: &Pod) -> Ipv4Addr {
        ip(pod.number + if self.secondary { SECONDARY_OFFSET } else { 0 })
    }

    /// Whether it sends some of the range to this table.
    pub fn steers_part_of(&self, range: Ipv4Net, table: u32) -> bool {
        let holds_it = |ranges: &[Ipv4Net]| ranges.iter().any(|it| it.contains(&range));
        self.table == table && holds_it(self.ranges.0) && !holds_it(self.ranges.1)
    }

    /// The prefix length of the range by which it steers this destination, if it does.
    fn claim_on(&self, destination: Ipv4Addr) -> Option<u8> {
        let holding = |ranges: &[Ipv4Net]| ranges.iter().find(|it| it.contains(&destination)).map(Ipv4Net::prefix_len);
        holding(self.ranges.0).filter(|_| holding(self.ranges.1).is_none())
    }
}

/// Packets that pass a CNF, from a pod to one of the probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    pub cnf: &'static str,
    pub source: Ipv4Addr,
    pub destination: Ipv4Addr,
}

impl Flow {
    pub fn all_from(cnf: &'static str, source: Ipv4Addr) -> [Self; PROBES.len()] {
        PROBES.map(|destination| Self { cnf, source, destination })
    }
}

/// The table of each flow that is steered. The others take `main`.
pub type Ways = BTreeMap<Flow, u32>;
pub type Pods = BTreeMap<String, Pod>;

/// What decides which pods are steered, and how.
#[derive(Clone, Default, PartialEq)]
pub struct Policy {
    /// Their names sort by age.
    pub applications: BTreeMap<String, Application>,
    pub wan_namespaces: BTreeSet<&'static str>,
}

impl Policy {
    /// The oldest first.
    pub fn selecting(&self, pod: &Pod) -> impl Iterator<Item = &Application> {
        self.applications.values().filter(|application| {
            let in_reach =
                application.namespace.map_or(self.wan_namespaces.contains(pod.namespace), |it| it == pod.namespace);
            in_reach && !pod.finished && (application.label == pod.label) != application.negated
        })
    }

    /// The narrower range wins, and then the older application.
    pub fn ways_of(&self, pod: &Pod) -> Ways {
        let mut claims = BTreeMap::new();
        for (seniority, application) in self.selecting(pod).enumerate() {
            for flow in Flow::all_from(application.cnf, application.address_of(pod)) {
                if let Some(length) = application.claim_on(flow.destination) {
                    let claim = (length, Reverse(seniority), application.table);
                    claims.entry(flow).and_modify(|best| *best = claim.max(*best)).or_insert(claim);
                }
            }
        }
        claims.into_iter().map(|(flow, (.., table))| (flow, table)).collect()
    }

    pub fn ways(&self, pods: &Pods) -> Ways {
        pods.values().flat_map(|pod| self.ways_of(pod)).collect()
    }
}

#[derive(Clone, Default)]
pub struct Model {
    pub pods: Pods,
    pub policy: Policy,
}

impl Model {
    /// Each address that is selected on the CNF, with its applications.
    pub fn members(&self, cnf: &str) -> BTreeMap<Ipv4Addr, Vec<&Application>> {
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for pod in self.pods.values() {
            for application in self.policy.selecting(pod).filter(|application| application.cnf == cnf) {
                members.entry(application.address_of(pod)).or_default().push(application);
            }
        }
        members
    }
}

//! What the controller reports. Doc comments here are what `kubectl explain` prints.

use std::{
    collections::BTreeMap,
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    net::Ipv4Addr,
};

use ipnet::Ipv4Net;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    model::{Application, CrossNamespace, NextHop, Policy, Ranges, Reason, Reported, RouteTable, Table},
    text::excerpt,
};

/// How many members, and how many excluded pods, a status lists.
pub const LISTED_PODS: usize = 100;
/// How many rules a note lists.
pub const LISTED_RULES: usize = 100;
const LISTED_ROUTES: usize = 200;

/// Where the application stands on its CNF.
#[derive(Clone, Debug, Default, Deserialize, Hash, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
// GitOps tools take a resource with no status for ready.
#[schemars(extend("default" = {"observedGeneration": -1, "state": "Unknown status"}))]
pub struct Status {
    /// `In Sync`, `Trying to apply`, `Being delete`, or `Unknown status` until the controller has seen the resource.
    #[schemars(with = "String")]
    pub state: State,
    /// The cause of any state but `In Sync`, and what to do about it. With `In Sync`, advice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The last generation that was `In Sync`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub applied_generation: Option<i64>,
    /// When the state last became `In Sync`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = "date-time"))]
    pub applied_time: Option<String>,
    /// First `Ready`, which is `True` exactly when the state is `In Sync`. Then `Routed`: whether every ready replica has routes for the application's traffic. With spec.attach, then `Attached`: whether probes come back through every member's link.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The sdewanPurpose that this status describes. A change of label does not raise the generation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub purpose: Option<String>,
    /// The name of the CNF's Deployment.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cnf: Option<String>,
    /// The namespace of the CNF's Deployment.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cnf_namespace: Option<String>,
    /// Which traffic is steered by which table, for display.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<String>,
    /// steeredPods/selectedPods, for display.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pods: Option<String>,
    /// The same, without the pods that have finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live_pods: Option<String>,
    /// How many pods the selectors match: the members and the excluded ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selected_pods: Option<i64>,
    /// How many of the selected pods have an address to steer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member_pods: Option<i64>,
    /// How many members are known to have their rules on every ready replica.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steered_pods: Option<i64>,
    /// The members, those not steered or not attached first. At most 100 are listed; memberPods counts them all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<Member>,
    /// Selected pods that cannot be steered, and why. At most 100 are listed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub excluded: Vec<ExcludedPod>,
    /// Each replica of the CNF.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<ReplicaStatus>,
    /// What the controller's flags allow this application.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<StatusPolicy>,
}

impl Status {
    pub fn ready(&self) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == "Ready")
    }

    pub fn routed(&self) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == "Routed")
    }

    pub fn attached(&self) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == "Attached")
    }

    /// Whether the controller had seen the application as it is now, when it wrote this.
    pub fn describes(&self, application: &Application) -> bool {
        let is_same_purpose = self.purpose.is_none() || self.purpose.as_deref() == application.purpose();
        self.observed_generation == Some(application.generation) && is_same_purpose
    }

    pub fn reported(&self) -> Reported {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        Reported {
            digest: hasher.finish(),
            reason: self.ready().map(|ready| excerpt(&ready.reason, 64)),
            observed_generation: self.observed_generation,
            applied_generation: self.applied_generation,
            applied_time: self.applied_time.clone(),
            selects_pods: self.selected_pods > Some(0),
            transitions: [self.ready(), self.routed(), self.attached()]
                .map(|it| Some((it?.holds(), it?.last_transition_time.clone()))),
        }
    }
}

/// Upstream's words.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub enum State {
    #[serde(rename = "In Sync")]
    InSync,
    Idle,
    #[serde(rename = "Trying to apply")]
    Applying,
    #[serde(rename = "Being delete")]
    Deleting,
    #[default]
    #[serde(rename = "Unknown status", other)]
    Unknown,
}

impl State {
    pub fn of(is_in_sync: bool, is_deleting: bool) -> Self {
        match (is_in_sync, is_deleting) {
            (true, _) => Self::InSync,
            (false, true) => Self::Deleting,
            (false, false) => Self::Applying,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Debug, Deserialize, Hash, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The condition's name, such as `Ready`.
    #[serde(rename = "type")]
    pub kind: String,
    /// `True`, `False` or `Unknown`.
    pub status: String,
    /// The cause in one word. The troubleshooting page has an entry for each.
    pub reason: String,
    /// The cause, and what to do about it.
    pub message: String,
    /// The generation that this condition describes.
    pub observed_generation: i64,
    /// When `status` last changed.
    #[schemars(extend("format" = "date-time"))]
    pub last_transition_time: String,
}

impl Condition {
    /// Nothing, if it is unknown.
    pub fn holds(&self) -> Option<bool> {
        self.status.to_lowercase().parse().ok()
    }
}

#[derive(Clone, Debug, Deserialize, Hash, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub name: String,
    /// The addresses that get a rule.
    pub addresses: Vec<String>,
    /// Whether there is a ready replica and every ready one is known to hold the pod's rules.
    pub steered: bool,
    /// The replicas that are not known to hold the pod's rules.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_on: Vec<String>,
    /// The pod's link to the CNF, if the application has spec.attach.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<MemberLink>,
}

#[derive(Clone, Debug, Deserialize, Hash, JsonSchema, PartialEq, Serialize)]
pub struct MemberLink {
    /// Whether full-sized probes come back through it.
    pub attached: bool,
    /// The name of the replica that it leads to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<String>,
    /// Why it is not attached, in one word.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Why it is not attached, and what to do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Hash, JsonSchema, PartialEq, Serialize)]
pub struct ExcludedPod {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub name: String,
    /// The cause in one word.
    pub reason: String,
    /// The cause in full.
    pub message: String,
}

#[derive(Clone, Debug, Default, Deserialize, Hash, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaStatus {
    /// The name of the CNF's pod.
    pub name: String,
    /// The address at which the controller reaches it.
    pub address: String,
    /// Whether the pod is ready. Only ready replicas decide the application's state.
    pub ready: bool,
    /// `InSync`, `Syncing` or `Failing`.
    #[schemars(with = "String")]
    pub state: ReplicaState,
    /// The kind of API that it has: `uci`, `file` or `lists-only`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cnf_generation: Option<String>,
    /// Why it is failing, in one word.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Why it is failing, and what to do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// Its routes in the application's table, if they are known and at most 200.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routes: Option<TableRoutes>,
    /// Advice that does not change the state.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<Note>,
    /// Rules that someone else has recorded on it. At most 50 are listed: those for its members, and on the CNF's first three applications the rest that they may see.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_records: Vec<OtherRecord>,
}

#[derive(Clone, Debug, Deserialize, Hash, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TableRoutes {
    /// The routing table's number.
    pub table: i64,
    /// Its routes, by where they lead. The narrowest destination that fits a packet decides.
    #[serde(default)]
    next_hops: Vec<NextHopRoutes>,
}

#[derive(Clone, Debug, Deserialize, Hash, JsonSchema, PartialEq, Serialize)]
struct NextHopRoutes {
    /// The device that packets leave by. `lo` is a dead end, where they are dropped.
    device: String,
    /// The next router, if there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    gateway: Option<Ipv4Addr>,
    /// The ranges that go this way.
    #[schemars(with = "Vec<String>")]
    destinations: Vec<Ipv4Net>,
}

impl TableRoutes {
    /// Nothing, if the routes are too many to list.
    pub fn new(table: Table, routes: &RouteTable) -> Option<Self> {
        // Simplifying leaves at least a third.
        let simplified = (routes.routes().len() <= 3 * LISTED_ROUTES).then(|| routes.simplified());
        let mut by_next_hop = BTreeMap::<_, Vec<_>>::new();
        for route in simplified.filter(|routes| routes.len() <= LISTED_ROUTES)? {
            by_next_hop.entry(route.next_hop).or_default().push(route.destination);
        }
        let entry = |(NextHop { device, gateway }, destinations)| NextHopRoutes {
            device: device.to_string(),
            gateway,
            destinations,
        };
        Some(Self { table: table.0.into(), next_hops: by_next_hop.into_iter().map(entry).collect() })
    }

    pub fn parse(&self) -> Option<(Table, RouteTable)> {
        let mut routes = Vec::new();
        for NextHopRoutes { device, gateway, destinations } in &self.next_hops {
            let next_hop = NextHop { device: device.into(), gateway: *gateway };
            routes.extend(destinations.iter().map(|&destination| next_hop.to(destination)));
        }
        Some((Table(self.table.try_into().ok()?), RouteTable::new(routes)))
    }
}

#[derive(Clone, Debug, Deserialize, Hash, JsonSchema, PartialEq, Serialize)]
pub struct OtherRecord {
    /// The record's name on the CNF. Empty, for a rule that has no record.
    pub name: String,
    /// The range whose traffic it is for.
    pub source: String,
    /// The range that it is limited to, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub destination: Option<String>,
    /// The routing table that it sends the traffic to.
    pub table: String,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Hash, PartialEq, Serialize)]
pub enum ReplicaState {
    InSync,
    #[default]
    Syncing,
    #[serde(other)]
    Failing,
}

impl ReplicaState {
    pub fn of(is_failing: bool, is_in_sync: bool) -> Self {
        match (is_failing, is_in_sync) {
            (true, _) => Self::Failing,
            (false, true) => Self::InSync,
            (false, false) => Self::Syncing,
        }
    }
}

#[derive(Clone, Debug, Deserialize, Hash, JsonSchema, PartialEq, Serialize)]
pub struct Note {
    /// The subject in one word.
    pub reason: String,
    /// What was seen, and what to do.
    pub message: String,
    /// For `Overridden`, each rule that takes all of some member's traffic. For `RuleAhead`, each that matches by addresses alone, in the kernel's order. At most 100 are listed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<OtherRecord>,
}

impl Note {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason: reason.to_string(), message: message.into(), rules: Vec::new() }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Hash, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusPolicy {
    /// Whether the application may select pods in its own namespace only.
    pub confined: bool,
    /// The ranges in which addresses on spec.network count.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secondary_cidrs: Vec<String>,
    /// The controller's flags that decide which pods are steered. `diff` and `apply` read them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flags: Option<Flags>,
}

#[derive(Clone, Debug, Deserialize, Hash, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Flags {
    /// --cross-namespace: `any`, `cnf-namespace` or `none`.
    #[schemars(with = "String")]
    cross_namespace: CrossNamespace,
    /// --cnf-namespaces.
    cnf_namespaces: Vec<String>,
    /// --secondary-cidrs.
    #[schemars(with = "Vec<String>")]
    secondary_cidrs: Vec<Ipv4Net>,
    /// --routing-tables.
    routing_tables: Vec<i64>,
    /// The ranges that never enter a link: --cluster-cidrs, the API server's addresses, and link-local and multicast ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<String>")]
    unlinked: Vec<Ipv4Net>,
}

impl Flags {
    pub fn new(policy: &Policy, unlinked: &[Ipv4Net]) -> Self {
        Self {
            unlinked: unlinked.to_vec(),
            cross_namespace: policy.cross_namespace,
            cnf_namespaces: policy.cnf_namespaces.clone(),
            secondary_cidrs: policy.secondary_cidrs.clone(),
            routing_tables: policy.routing_tables.iter().map(|table| table.0.into()).collect(),
        }
    }

    pub fn unlinked(&self) -> Ranges {
        self.unlinked.iter().copied().collect()
    }

    pub fn policy(&self) -> Policy {
        Policy {
            cross_namespace: self.cross_namespace,
            cnf_namespaces: self.cnf_namespaces.clone(),
            secondary_cidrs: self.secondary_cidrs.clone(),
            routing_tables: self.routing_tables.iter().flat_map(|&number| number.try_into().map(Table)).collect(),
        }
    }
}

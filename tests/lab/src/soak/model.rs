//! What the soak has put in the cluster, and its own account of what each CNF should steer.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use serde_json::{Value, json};

use crate::ip;

pub const CNFS: [&str; 3] = ["cnf1", "cnf2", "cnf3"];
pub const NAMESPACES: [&str; 3] = ["default", "shop", "bank"];
pub const LABELS: [&str; 3] = ["web", "api", "db"];
pub const SECONDARY_RANGE: &str = "10.244.4.0/24";
const SECONDARY_OFFSET: u32 = 1024;

#[derive(Clone)]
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

#[derive(Clone)]
pub struct Application {
    pub cnf: &'static str,
    pub label: &'static str,
    pub negated: bool,
    /// With none, the namespaces that have the label `wan=yes`.
    pub namespace: Option<&'static str>,
    pub secondary: bool,
}

impl Application {
    pub fn changes(&self) -> Value {
        let expression =
            json!({"key": "app", "operator": if self.negated { "NotIn" } else { "In" }, "values": [self.label]});
        json!({"spec": {
            "cnfPurpose": self.cnf,
            "podSelector": {"matchLabels": null, "matchExpressions": [expression, {"key": "app", "operator": "Exists"}]},
            "appNamespace": self.namespace,
            "namespaceSelector": self.namespace.is_none().then(|| json!({"matchLabels": {"wan": "yes"}})),
            "network": self.secondary.then_some("default/lan"),
        }})
    }
}

/// An address on a CNF.
pub type Steering = (&'static str, Ipv4Addr);

#[derive(Clone, Default)]
pub struct Model {
    pub pods: BTreeMap<String, Pod>,
    pub applications: BTreeMap<String, Application>,
    pub wan_namespaces: BTreeSet<&'static str>,
}

impl Model {
    pub fn wanted_for(&self, pod: &Pod) -> BTreeSet<Steering> {
        let selects = |application: &&Application| {
            let in_reach =
                application.namespace.map_or(self.wan_namespaces.contains(pod.namespace), |it| it == pod.namespace);
            in_reach && !pod.finished && (application.label == pod.label) != application.negated
        };
        let steering = |it: &Application| (it.cnf, ip(pod.number + if it.secondary { SECONDARY_OFFSET } else { 0 }));
        self.applications.values().filter(selects).map(steering).collect()
    }

    pub fn wanted(&self) -> BTreeSet<Steering> {
        self.pods.values().flat_map(|pod| self.wanted_for(pod)).collect()
    }

    pub fn wanted_on(&self, cnf: &str) -> BTreeSet<Ipv4Addr> {
        self.wanted().into_iter().filter(|(on, _)| *on == cnf).map(|(_, address)| address).collect()
    }
}

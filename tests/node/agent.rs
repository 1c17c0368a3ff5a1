//! The agent on two nodes, with no controller. The tests write each `SdewanNode`, and the replicas' rules and routes, by hand.

mod chart;
mod faults;
mod networks;
mod steering;
mod strangers;

use std::{
    net::Ipv4Addr,
    ops::Deref,
    sync::atomic::{AtomicU32, Ordering},
};

use lab::{
    node::{Answer, CLUSTER_RANGES, NODES, Pod, TwoNodes},
    until, until_it,
};
use reqwest::Method;
use serde_json::{Value, json};

const RESOURCES: &str = "/apis/batch.sdewan.akraino.org/v1alpha1/namespaces/sdewan-system/sdewannodes";
const WAN_ROUTE: &str = "ip route replace default via 198.51.100.1 dev net1 table 40";
const PORT: u16 = 4790;
/// Every far end holds it, and it is outside `to_branch`.
const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);

/// The two nodes, each with a replica and a pod.
struct Lab<'a> {
    nodes: &'a TwoNodes,
    replicas: [Pod; 2],
    pods: [Pod; 2],
}

impl Deref for Lab<'_> {
    type Target = TwoNodes;

    fn deref(&self) -> &TwoNodes {
        self.nodes
    }
}

/// The test must leave the agents and the replicas at work.
fn on_two_nodes(test: impl FnOnce(&Lab)) {
    let mut shared = crate::SHARED.lock();
    *shared = None;
    let nodes = TwoNodes::take_kept().unwrap_or_else(|| TwoNodes::start("--set=replicaCount=0,webhook.enabled=false"));
    let lab = Lab { pods: nodes.start_pods(NODES), replicas: nodes.replicas(), nodes: &nodes };
    let untouched = lab.replicas.each_ref().map(|replica| replica.shell("ip rule; nft list tables"));
    lab.replicas.iter().for_each(|replica| lab.fill(replica));
    test(&lab);

    lab.write(&Wish { replicas: &[], ..lab.wish(vec![]) });
    lab.has_let_go();
    for (replica, untouched) in lab.replicas.iter().zip(untouched) {
        replica.shell("while ip rule delete priority 100 2>/dev/null; do :; done");
        assert_eq!(replica.shell("ip rule; nft list tables"), untouched);
    }
    nodes.delete("/api/v1/namespaces/shop/pods");
    nodes.keep();
}

/// What the controller would publish.
struct Wish<'a> {
    port: u16,
    /// Each with its links.
    pods: Vec<(&'a Pod, Value)>,
    replicas: &'a [Pod],
}

fn to_branch() -> Value {
    json!([{"destinations": ["10.20.0.0/16"], "ports": []}])
}

fn everywhere() -> Value {
    json!([{"destinations": ["0.0.0.0/0"], "ports": []}])
}

fn to_port(protocol: &str, port: u16, end_port: u16) -> Value {
    json!([{"destinations": ["10.20.0.0/16"], "ports": [{"protocol": protocol, "port": port, "endPort": end_port}]}])
}

/// A pod's links, which are one.
fn link(traffic: Value, replicas: &[&Pod]) -> Value {
    json!([{"cnf": "cnf1", "traffic": traffic, "replicas": replicas.iter().map(|it| it.address).collect::<Vec<_>>()}])
}

fn by_wan(pod: &Pod) -> Answer {
    Answer::From("wan".into(), pod.address)
}

impl Lab<'_> {
    /// Gives the replica the route into the WAN, and a rule for each pod.
    fn fill(&self, replica: &Pod) {
        replica.shell(WAN_ROUTE);
        for pod in &self.pods {
            replica.shell(&format!("ip rule add priority 100 from {} lookup 40", pod.address));
        }
    }

    fn wish<'a>(&'a self, pods: Vec<(&'a Pod, Value)>) -> Wish<'a> {
        Wish { port: PORT, pods, replicas: &self.replicas }
    }

    /// Returns the revision that it gave to every pod.
    fn write(&self, wish: &Wish) -> String {
        static REVISIONS: AtomicU32 = AtomicU32::new(0);
        let revision = REVISIONS.fetch_add(1, Ordering::Relaxed).to_string();
        let entry = |pod: &Pod, rest: Value| {
            let mut entry =
                json!({"uid": pod.uid, "namespace": pod.namespace, "name": pod.name, "address": pod.address});
            json_patch::merge(&mut entry, &rest);
            entry
        };
        let members: Vec<_> = wish.pods.iter().map(|(pod, _)| pod.address).collect();
        let excluded = [&CLUSTER_RANGES[..], &["169.254.0.0/16"]].concat();
        for node in NODES {
            let pods = wish.pods.iter().filter(|(pod, _)| pod.node == node);
            let pods: Vec<_> =
                pods.map(|(pod, links)| entry(pod, json!({"revision": revision, "links": links}))).collect();
            let replicas = wish.replicas.iter().filter(|replica| replica.node == node);
            let replicas: Vec<_> =
                replicas.map(|it| entry(it, json!({"devices": ["net1"], "pods": members}))).collect();
            let resource = json!({
                "apiVersion": "batch.sdewan.akraino.org/v1alpha1", "kind": "SdewanNode", "metadata": {"name": node},
                "spec": {"port": wish.port, "excluded": excluded, "pods": pods, "replicas": replicas},
            });
            if self.request(Method::PATCH, &format!("{RESOURCES}/{node}"), Some(&resource)).is_err() {
                self.post(RESOURCES, resource);
            }
        }
        revision
    }

    /// Writes the wish, and waits until probes come back through each link that has a replica.
    #[track_caller]
    fn carry_out(&self, wish: &Wish) {
        let revision = self.write(wish);
        let is_done = |link: &Value| link["answers"] == true || link["fault"]["reason"] == "NoReplica";
        for (pod, _) in &wish.pods {
            until_it(
                "the pod is linked",
                || self.result(pod),
                |it| it["revision"] == revision && it["links"].as_array().unwrap().iter().all(is_done),
            );
        }
    }

    #[track_caller]
    fn attach(&self, pod: &Pod, traffic: Value, replicas: &[&Pod]) {
        self.carry_out(&self.wish(vec![(pod, link(traffic, replicas))]));
    }

    fn resource(&self, node: &str) -> Value {
        self.get(&format!("{RESOURCES}/{node}")).unwrap_or_default()
    }

    fn result(&self, pod: &Pod) -> Value {
        let resource = self.resource(&pod.node);
        resource["status"]["pods"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|it| it["uid"] == pod.uid)
            .cloned()
            .unwrap_or_default()
    }

    /// Waits until the result of the pod's first link has these fields.
    #[track_caller]
    fn reports(&self, pod: &Pod, fields: Value) -> Value {
        let has_fields = |link: &Value| {
            let mut merged = link.clone();
            json_patch::merge(&mut merged, &fields);
            merged == *link
        };
        until_it(&format!("the link has {fields}"), || self.result(pod)["links"][0].clone(), has_fields)
    }

    /// Waits until no agent has anything left to remove.
    #[track_caller]
    fn has_let_go(&self) {
        for agent in self.agents_are_ready() {
            until("the agent has let go", || {
                let resource = self.resource(&agent.node);
                let status = &resource["status"];
                status["agentUid"] == agent.uid
                    && status["observedGeneration"] == resource["metadata"]["generation"]
                    && status["releasing"] == json!([])
            });
        }
    }
}

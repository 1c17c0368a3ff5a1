//! What each node's agent should be asked to do.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::Ipv4Addr,
    sync::Arc,
};

use super::{
    replicas::{self, Candidate},
    traffic::{Attached, LinkPlan},
};
use crate::{
    api::node::{AttachedPod, Link, NodeSpec, ServingReplica},
    model::{Cnf, Force, Intent, Key, Table},
    report::facts::Facts,
};

/// An object may take 1.5 MiB, and a replica's entry has 17 bytes for each attached pod of its CNF.
pub const MOST_ATTACHED: usize = 20_000;

#[derive(Default)]
pub struct Wanted {
    /// By the node's name. A node with no work has none.
    pub nodes: BTreeMap<String, NodeSpec>,
    pub pods: BTreeMap<Key, WantedPod>,
}

pub struct WantedPod {
    pub node: String,
    pub address: Ipv4Addr,
    pub plan: Arc<LinkPlan>,
    /// Its place among its node's pods. Nothing, if it is past `MOST_ATTACHED`.
    pub position: Option<usize>,
}

/// What was asked before, by uid.
struct Before<'a> {
    pods: HashMap<&'a str, (&'a str, &'a AttachedPod)>,
    replicas: HashMap<&'a str, (&'a str, &'a ServingReplica)>,
}

/// What a CNF's replicas serve.
#[derive(Default)]
struct Served {
    addresses: BTreeSet<Ipv4Addr>,
    tables: BTreeSet<Table>,
}

struct Builder<'a> {
    facts: &'a Facts<'a>,
    /// A node's spec with no work in it.
    blank: &'a NodeSpec,
    before: Before<'a>,
    wanted: Wanted,
    served: BTreeMap<Key, Served>,
}

/// A plan, and the candidates for each of its links.
type Shared<'a> = (Arc<LinkPlan>, Vec<Vec<Candidate<'a>>>);

impl Wanted {
    /// `before` is what each node was last asked.
    pub fn new<'a>(
        facts: &'a Facts<'a>,
        blank: &'a NodeSpec,
        before: impl Iterator<Item = (&'a str, &'a NodeSpec)>,
    ) -> Self {
        let mut known = Before { pods: HashMap::new(), replicas: HashMap::new() };
        for (node, spec) in before {
            known.pods.extend(spec.pods.iter().map(|pod| (pod.uid.as_str(), (node, pod))));
            known.replicas.extend(spec.replicas.iter().map(|replica| (replica.uid.as_str(), (node, replica))));
        }
        let mut builder = Builder { facts, blank, before: known, wanted: Self::default(), served: BTreeMap::new() };
        let mut shared = HashMap::new();
        for (pod, applications) in attached_pods(facts) {
            let names = Vec::from_iter(applications.iter().map(|it| &it.intent.application));
            let shared = shared.entry(names).or_insert_with(|| builder.share(&applications));
            builder.add_pod(pod, shared);
        }
        builder.keep_uncertain_pods();
        builder.add_replicas();
        builder.wanted
    }
}

fn attached_pods<'a>(facts: &Facts<'a>) -> BTreeMap<&'a Key, Vec<Attached<'a>>> {
    let mut pods = BTreeMap::<_, Vec<_>>::new();
    for tracked in facts.state.applications.values() {
        let Some((intent, traffic)) = tracked.placement.intent.as_deref().zip(tracked.placement.traffic()) else {
            continue;
        };
        for (pod, _) in tracked.members().take_while(|_| traffic.attach.is_some()) {
            pods.entry(pod).or_default().push(Attached { tracked, intent, traffic });
        }
    }
    pods
}

impl<'a> Builder<'a> {
    fn node(&mut self, name: &str) -> &mut NodeSpec {
        self.wanted.nodes.entry(name.into()).or_insert_with(|| self.blank.clone())
    }

    fn share(&mut self, applications: &[Attached]) -> Shared<'a> {
        let plan = LinkPlan::new(applications);
        let mut candidates = Vec::new();
        for link in &plan.links {
            let traffic =
                Vec::from_iter(link.own.iter().filter_map(|key| plan.applications.get(key)).map(AsRef::as_ref));
            let replicas = link.cnf.iter().flat_map(|cnf| self.facts.replicas(cnf)).collect();
            candidates.push(replicas::candidates(self.facts, replicas, &traffic));
            if let Some(cnf) = &link.cnf {
                self.served.entry(cnf.clone()).or_default().tables.extend(traffic.iter().map(|traffic| traffic.table));
            }
        }
        (Arc::new(plan), candidates)
    }

    fn add_pod(&mut self, key: &Key, (plan, candidates): &Shared) {
        let Some(pod) = self.facts.state.pods.get(key) else { return };
        let Some(((node, address), uid)) = pod.node.as_ref().zip(pod.address).zip(pod.uid()) else { return };
        let before = self.before.pods.get(uid.as_str()).map(|&(_, pod)| pod);
        if before.is_some() && self.is_frozen(key) {
            return;
        }
        let mut wanted = WantedPod { node: node.name().into(), address, plan: plan.clone(), position: None };
        // A pod that has a link keeps it, however many others come.
        if before.is_some() || self.before.pods.len().max(self.wanted.pods.len()) < MOST_ATTACHED {
            let mut links = Vec::new();
            for (link, candidates) in plan.links.iter().zip(candidates) {
                let listed = before.and_then(|pod| pod.links.iter().find(|it| it.cnf == link.purpose));
                let replicas = replicas::choose(candidates, address, listed.map_or(&[], |link| &link.replicas));
                links.push(Link { cnf: link.purpose.clone(), traffic: link.traffic.clone(), replicas });
                if let Some(served) = link.cnf.as_ref().and_then(|cnf| self.served.get_mut(cnf)) {
                    served.addresses.insert(address);
                }
            }
            let asked = Vec::from_iter(links.iter().map(|link| (&link.cnf, &link.traffic, &link.replicas)));
            let revision = format!("{:x}", replicas::digest((address, asked, self.blank.port, &self.blank.excluded)));
            let pods = &mut self.node(node.name()).pods;
            wanted.position = Some(pods.len());
            pods.push(AttachedPod {
                uid,
                namespace: key.namespace().into(),
                name: key.name().into(),
                address,
                revision,
                links,
            });
        }
        self.wanted.pods.insert(key.clone(), wanted);
    }

    /// Whether the pod is in an application of which it is not known what it asked for before.
    fn is_frozen(&self, pod: &Key) -> bool {
        let is_frozen = |intent: &Intent| intent.force == Force::Freeze;
        self.facts.state.selecting(pod).iter().any(|(_, it, _)| it.placement.intent.as_deref().is_some_and(is_frozen))
    }

    /// A pod that is let go leaks, so it keeps its link as it is while the reason to let it go may be a mistake.
    fn keep_uncertain_pods(&mut self) {
        let state = self.facts.state;
        let mut kept = Vec::from_iter(self.before.pods.values().copied().filter(|(_, pod)| {
            let key = Key::new(&pod.namespace, &pod.name);
            let is_there =
                || state.pods.get(&key).is_some_and(|it| it.uid().as_ref() == Some(&pod.uid) && !it.finished);
            !self.wanted.pods.contains_key(&key) && is_there() && (!state.pauses.is_empty() || self.is_frozen(&key))
        }));
        kept.sort_by_key(|(_, pod)| &pod.uid);
        for (node, pod) in kept {
            self.node(node).pods.push(pod.clone());
            let is_its_cnf = |cnf: &&Cnf| pod.links.iter().any(|link| link.cnf == cnf.deployment.purpose);
            for (key, _) in state.cnfs.iter().filter(|(_, cnf)| is_its_cnf(cnf)) {
                let served = self.served.entry(key.clone()).or_default();
                served.addresses.insert(pod.address);
                served.tables.extend(&state.policy.routing_tables);
            }
        }
    }

    /// A replica gets its end before it is ready, and keeps it until its pod is gone.
    fn add_replicas(&mut self) {
        for (cnf, served) in std::mem::take(&mut self.served).into_iter().filter(|(_, it)| !it.addresses.is_empty()) {
            for replica in self.facts.replicas(&cnf) {
                let identity = &replica.replica.identity;
                let node = self.facts.state.pods.get(&identity.pod).and_then(|pod| pod.node.as_ref());
                let Some((node, address)) = node.zip(replicas::address(replica)) else { continue };
                let before = self.before.replicas.get(identity.uid.as_str()).map_or(&[][..], |(_, it)| &it.devices);
                let entry = ServingReplica {
                    uid: identity.uid.clone(),
                    namespace: identity.pod.namespace().into(),
                    name: identity.pod.name().into(),
                    address,
                    devices: replicas::devices(replica, &served.tables, before),
                    pods: served.addresses.iter().copied().collect(),
                };
                self.node(node.name()).replicas.push(entry);
            }
        }
    }
}

//! Which Deployments are CNFs, and which pods are their replicas.
//!
//! A deleted pod can linger in the API while a new one has its address. Only the one that can be there is a replica.

use std::net::IpAddr;

use super::Index;
use crate::model::{Cnf, Deployment, Key, Kind, Pod, Replica};

/// Of two pods that the API lists with one address, the one with the greater rank really has it.
fn rank(replica: &Replica) -> impl Ord {
    (!replica.terminating, replica.created, replica.life.ready, &replica.identity.pod)
}

/// Whether the pod is no replica, and has been given this address for itself.
fn holds(pod: &Pod, address: IpAddr) -> bool {
    pod.address.map(IpAddr::V4) == Some(address) && !pod.finished && !pod.host_network && pod.replica().is_none()
}

impl Index {
    pub(super) fn set_deployment(&mut self, key: Key, deployment: Option<Deployment>) {
        self.mark_seen(Kind::Deployments, &key);
        let deployment = deployment.filter(|_| self.state.policy.cnf_namespaces().contains(key.namespace()));
        let cnfs = &mut self.state.cnfs;
        if cnfs.get(&key).map(|cnf| &cnf.deployment) == deployment.as_ref() {
            return;
        }
        match (deployment, cnfs.get_mut(&key)) {
            (None, _) => {
                cnfs.remove(&key);
            }
            (Some(deployment), Some(cnf)) => cnf.deployment = deployment,
            (Some(deployment), None) => {
                cnfs.insert(key, Cnf::new(deployment));
            }
        }
        self.change.replicas = true;
        self.place_all();
        self.place_routes();
        self.find_replicas();
    }

    pub(super) fn track_replicas(&mut self, key: &Key, before: Option<&Pod>, pod: Option<&Pod>) {
        let [was, is] = [before, pod].map(|pod| pod?.replica());
        if was.map(|replica| &replica.identity) != is.map(|replica| &replica.identity) {
            self.displaced.remove(key);
            if is.is_some() {
                self.replica_pods.insert(key.clone());
            } else {
                self.replica_pods.remove(key);
            }
        }
        let terminating = self.state.cnfs.values().flat_map(|cnf| &cnf.replicas).filter(|replica| replica.terminating);
        let displaces = |pod: &Pod| terminating.into_iter().any(|replica| holds(pod, replica.identity.address));
        if was != is || pod.is_some_and(displaces) {
            self.find_replicas();
        }
    }

    fn find_replicas(&mut self) {
        let pods = &self.state.pods;
        let candidates: Vec<_> =
            self.replica_pods.iter().filter_map(|key| Some((pods.get(key)?, pods.get(key)?.replica()?))).collect();
        let mut present = Vec::new();
        for &(pod, replica) in &candidates {
            let (key, address) = (&replica.identity.pod, replica.identity.address);
            let mut rivals = candidates.iter().filter(|(_, other)| other.identity.address == address);
            let is_displaced = self.displaced.contains(key)
                || rivals.any(|(_, other)| rank(other) > rank(replica))
                || replica.terminating && pods.values().any(|other| holds(other, address));
            if !is_displaced {
                present.push((pod, replica));
            } else if replica.terminating {
                self.displaced.insert(key.clone());
            }
        }
        for (key, cnf) in &mut self.state.cnfs {
            let own = present.iter().filter(|(pod, replica)| {
                replica.identity.deployment == *key && cnf.deployment.selector.matches(&pod.labels)
            });
            let replicas: Vec<_> = own.map(|&(_, replica)| replica.clone()).collect();
            if cnf.replicas != replicas {
                cnf.replicas = replicas;
                self.change.replicas = true;
                self.change.applications.extend(cnf.applications.iter().cloned());
                self.change.routes.extend(cnf.routes.resources.iter().cloned());
            }
        }
    }
}

//! What a change to a pod, or to the labels of its namespace or node, changes.

use std::collections::{BTreeMap, BTreeSet};

use super::Index;
use crate::model::{Departure, Key, Kind, Labels, Pod, Selection, Surroundings};

fn replace<T>(map: &mut BTreeMap<Key, T>, key: &Key, value: Option<T>) -> Option<T> {
    match value {
        Some(value) => map.insert(key.clone(), value),
        None => map.remove(key),
    }
}

impl Index {
    pub(super) fn set_pod(&mut self, key: Key, mut pod: Option<Pod>) {
        self.mark_seen(Kind::Pods, &key);
        let known = self.state.pods.get_key_value(&key);
        // Most events, such as a probe's result or a new annotation, change nothing that is kept.
        if known.map(|(_, before)| before) == pod.as_ref() {
            return;
        }
        let key = known.map_or(key, |(shared, _)| shared.clone());
        if let Some(pod) = &mut pod {
            pod.labels = self.label_sets.intern(std::mem::take(&mut pod.labels));
            pod.node = pod.node.take().map(|node| self.node_names.intern(node));
            if let Some(gate) = &mut pod.gate {
                gate.share(&mut self.gates);
            }
        }
        let before = replace(&mut self.state.pods, &key, pod.clone());
        let (before, pod) = (before.as_ref(), pod.as_ref());
        self.change.labels |= before.map(|it| &it.labels) != pod.map(|it| &it.labels);

        self.track_gate(&key, before, pod);
        self.track_links(before, pod);
        if before.zip(pod).is_some_and(|(before, pod)| before.differs_only_in_gate(pod)) {
            return;
        }
        let versions = before.into_iter().chain(pod);
        let candidates = versions.flat_map(|version| self.state.lookup.candidates(&key, &version.labels));
        self.reselect(&candidates.cloned().collect(), &key, Departure::of_pod(before, pod));
        self.track_replicas(&key, before, pod);
        self.repack_during_first_list();
    }

    fn track_gate(&mut self, key: &Key, before: Option<&Pod>, after: Option<&Pod>) {
        if before.into_iter().chain(after).any(Pod::is_gated) {
            self.change.gated_pods.insert(key.clone());
        }
        for address in before.into_iter().flat_map(Pod::addresses) {
            self.state.gated_addresses.remove(&(address, key.clone()));
        }
        for address in after.filter(|pod| pod.gate.is_some()).into_iter().flat_map(Pod::addresses) {
            self.state.gated_addresses.insert((address, key.clone()));
        }
        let gates = before.and_then(|pod| pod.gate.as_ref()).zip(after.and_then(|pod| pod.gate.as_ref()));
        if !gates.is_some_and(|(before, after)| before.is_of_same_pod(after)) {
            self.state.abandoned.remove(key);
        }
    }

    pub(super) fn set_namespace(&mut self, key: Key, labels: Option<Labels>) {
        self.mark_seen(Kind::Namespaces, &key);
        let (before, name) = (replace(&mut self.state.namespaces, &key, labels.clone()), key.name());
        self.reselect_where(
            |selection| selection.covers(name, before.as_ref()) != selection.covers(name, labels.as_ref()),
            |pod, _| pod.namespace() == name,
            Departure::NamespaceRelabelled,
        );
        if before != labels {
            self.revisit_waiting_pods(|pod, _| pod.namespace() == name);
        }
    }

    pub(super) fn set_node(&mut self, key: Key, labels: Option<Labels>) {
        self.mark_seen(Kind::Nodes, &key);
        let before = replace(&mut self.state.nodes, &key, labels.clone());
        if before != labels {
            self.reselect_where(
                |selection| selection.covers_node(before.as_ref()) != selection.covers_node(labels.as_ref()),
                |_, pod| pod.node.as_ref() == Some(&key),
                if labels.is_some() { Departure::NodeRelabelled } else { Departure::NodeDeleted },
            );
        }
        if before.is_none() && self.listed.contains(&Kind::Nodes) {
            self.revisit_waiting_pods(|_, pod| pod.node.as_ref() == Some(&key));
        }
    }

    /// A pod is let go as no member only when its namespace and node are known and every watch is up to date.
    pub(super) fn revisit_waiting_pods(&mut self, is_concerned: impl Fn(&Key, &Pod) -> bool) {
        let waiting = self.state.pods.iter().filter(|(key, pod)| pod.is_waiting() && is_concerned(key, pod));
        self.change.gated_pods.extend(waiting.map(|(key, _)| key.clone()));
    }

    /// Reselects the pods that are `is_there`, for the applications whose selection `is_affected`.
    fn reselect_where(
        &mut self,
        is_affected: impl Fn(&Selection) -> bool,
        is_there: impl Fn(&Key, &Pod) -> bool,
        cause: Departure,
    ) {
        let affected = self.state.applications.iter().filter(|(_, it)| it.placement.selection.iter().any(&is_affected));
        let affected: BTreeSet<_> = affected.map(|(key, _)| key.clone()).collect();
        if affected.is_empty() {
            return;
        }
        let pods = self.state.pods.iter().filter(|(key, pod)| is_there(key, pod)).map(|(key, _)| key.clone());
        for pod in pods.collect::<Vec<_>>() {
            self.reselect(&affected, &pod, cause);
        }
    }

    /// Decides again whether the pod is a member of each of these applications.
    fn reselect(&mut self, applications: &BTreeSet<Key>, key: &Key, cause: Departure) {
        if applications.is_empty() {
            return;
        }
        let state = &mut self.state;
        let pod = state.pods.get(key);
        let around = pod.map(|pod| state.surroundings(key, pod)).unwrap_or_default();
        // Copies, so that the applications can be changed while these are in use.
        let (namespace, node) = (around.namespace.cloned(), around.node.cloned());
        let surroundings = Surroundings { namespace: namespace.as_ref(), node: node.as_ref() };
        let (mut has_changed, mut is_selected) = (false, false);
        for application in applications {
            let Some(tracked) = state.applications.get_mut(application) else { continue };
            let selection = tracked.placement.selection.as_ref();
            let after = selection.zip(pod).and_then(|(selection, pod)| selection.membership(key, pod, surroundings));
            is_selected |= after.is_some();
            let before = match after.clone() {
                // A list comes in order, so most pods need no search.
                Some(membership) => {
                    let out_of_order = tracked.selected.try_append(key.clone(), membership);
                    out_of_order.and_then(|(key, membership)| tracked.selected.insert(key, membership))
                }
                None => tracked.selected.remove(key),
            };
            if before == after {
                continue;
            }
            has_changed = true;
            if let Some(membership) = &before {
                self.demands.leave(&tracked.placement, membership);
            }
            if let Some(membership) = &after {
                self.demands.join(&tracked.placement, membership);
            }
            if !tracked.placement.is_leaving() {
                self.change.note_membership(application, key, before.as_ref(), after.as_ref(), cause);
            }
            self.change.applications.insert(application.clone());
        }
        if is_selected {
            state.abandoned.remove(key);
        }
        if has_changed && pod.is_some_and(Pod::is_gated) {
            self.change.gated_pods.insert(key.clone());
        }
    }
}

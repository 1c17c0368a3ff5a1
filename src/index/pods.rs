//! What a change to a pod, or to the labels of its namespace or node, changes.

use std::collections::{BTreeMap, BTreeSet};

use super::Index;
use crate::model::{GatedPod, Key, Kind, Labels, Membership, MembershipChange, Pod, Selection};

fn replace<T>(map: &mut BTreeMap<Key, T>, key: &Key, value: Option<T>) -> Option<T> {
    match value {
        Some(value) => map.insert(key.clone(), value),
        None => map.remove(key),
    }
}

fn gate_uid(pod: Option<&Pod>) -> Option<&String> {
    pod?.gate().map(|gate| &gate.uid).or(pod?.fill_gate().map(|gate| &gate.uid))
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
        }
        let before = replace(&mut self.state.pods, &key, pod.clone());
        let (before, pod) = (before.as_ref(), pod.as_ref());
        self.change.labels |= before.map(|it| &it.labels) != pod.map(|it| &it.labels);

        let candidates =
            before.into_iter().chain(pod).flat_map(|version| self.lookup.candidates(&key, &version.labels));
        for application in candidates.cloned().collect::<BTreeSet<_>>() {
            self.reselect(&application, &key);
        }
        if gate_uid(before) != gate_uid(pod) {
            replace(&mut self.state.gated_pods, &key, gate_uid(pod).map(|_| GatedPod::default()));
        }
        if gate_uid(before).or(gate_uid(pod)).is_some() {
            self.change.gated_pods.insert(key.clone());
        }
        self.track_replicas(&key, before, pod);
    }

    pub(super) fn set_namespace(&mut self, key: Key, labels: Option<Labels>) {
        self.mark_seen(Kind::Namespaces, &key);
        let (before, name) = (replace(&mut self.state.namespaces, &key, labels.clone()), key.name());
        self.reselect_where(
            |selection| selection.covers(name, before.as_ref()) != selection.covers(name, labels.as_ref()),
            |pod, _| pod.namespace() == name,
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
            );
        }
        if before.is_none() && self.listed.contains(&Kind::Nodes) {
            self.revisit_waiting_pods(|_, pod| pod.node.as_ref() == Some(&key));
        }
    }

    /// A pod is let go as no member only when its namespace and node are known and every watch is up to date.
    pub(super) fn revisit_waiting_pods(&mut self, is_concerned: impl Fn(&Key, &Pod) -> bool) {
        let is_waiting = |pod: &Pod| pod.gate().is_some_and(|gate| gate.condition.as_ref().is_none_or(|it| !it.open));
        let waiting = self.state.pods.iter().filter(|(key, pod)| is_waiting(pod) && is_concerned(key, pod));
        self.change.gated_pods.extend(waiting.map(|(key, _)| key.clone()));
    }

    /// Brings each gated pod that the event touched up to date with the applications that select it.
    pub(super) fn update_gated_pods(&mut self) {
        for key in &self.change.gated_pods {
            let Some((gated, pod)) = self.state.gated_pods.get_mut(key).zip(self.state.pods.get(key)) else { continue };
            let selects = |it: &&Key| self.state.applications.get(it).is_some_and(|it| it.selected.contains_key(key));
            let selecting: BTreeSet<_> = self.lookup.candidates(key, &pod.labels).filter(selects).collect();
            gated.is_abandoned &= selecting.is_empty();
            gated.applications = selecting.into_iter().cloned().collect();
        }
    }

    pub(super) fn note_membership(
        &mut self,
        application: &Key,
        pod: &Key,
        before: Option<&Membership>,
        after: Option<&Membership>,
    ) {
        if self.state.gated_pods.contains_key(pod) {
            self.change.gated_pods.insert(pod.clone());
        }
        for (membership, joined) in [(before, false), (after, true)].into_iter().filter(|_| before != after) {
            let Some(Ok(addresses)) = membership.cloned() else { continue };
            let (pod, application) = (pod.clone(), application.clone());
            self.change.memberships.push(MembershipChange { pod, application, addresses, joined });
        }
    }

    fn reselect_where(&mut self, is_affected: impl Fn(&Selection) -> bool, is_there: impl Fn(&Key, &Pod) -> bool) {
        let affected = self.state.applications.iter().filter(|(_, it)| it.placement.selection.iter().any(&is_affected));
        let affected: Vec<_> = affected.map(|(key, _)| key.clone()).collect();
        if affected.is_empty() {
            return;
        }
        let pods = self.state.pods.iter().filter(|(key, pod)| is_there(key, pod)).map(|(key, _)| key.clone());
        for pod in pods.collect::<Vec<_>>() {
            affected.iter().for_each(|application| self.reselect(application, &pod));
        }
    }

    fn reselect(&mut self, application: &Key, key: &Key) {
        let state = &mut self.state;
        let selection = state.applications.get(application).and_then(|tracked| tracked.placement.selection.as_ref());
        let both = selection.zip(state.pods.get(key));
        let after = both.and_then(|(selection, pod)| selection.membership(key, pod, state.surroundings(key, pod)));
        let Some(tracked) = state.applications.get_mut(application) else { return };
        if tracked.selected.get(key) == after.as_ref() {
            return;
        }
        let before = replace(&mut tracked.selected, key, after.clone());
        after.iter().for_each(|membership| self.demands.join(&mut state.cnfs, &tracked.placement, membership));
        before.iter().for_each(|membership| self.demands.leave(&mut state.cnfs, &tracked.placement, membership));
        let is_staying = !tracked.placement.is_leaving();
        let [before, after] = [&before, &after].map(|membership| membership.as_ref().filter(|_| is_staying));
        self.note_membership(application, key, before, after);
        self.change.applications.insert(application.clone());
    }
}

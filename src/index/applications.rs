//! What an application's coming, going or edit changes.

use std::collections::BTreeMap;

use super::Index;
use crate::model::{Application, Key, Kind, Membership, Placement, Selection, Tracked};

impl Index {
    pub(super) fn set_application(&mut self, key: Key, application: Option<Application>) {
        self.mark_seen(Kind::Applications, &key);
        self.change.applications.insert(key.clone());
        let Some(mut application) = application else { return self.remove_application(&key) };
        if let Some(Tracked { application: before, .. }) = self.state.applications.get_mut(&key) {
            let turned_unreadable = application.spec.is_err() && application.uid == before.uid;
            // An equal spec is dropped too, since the placement shares the earlier copy's selectors, which may be large.
            if turned_unreadable || application.spec == before.spec {
                application.spec = before.spec.clone();
            }
            *before = application;
        } else {
            let tracked = Tracked { application, placement: Placement::default(), selected: BTreeMap::new() };
            self.state.applications.insert(key.clone(), tracked);
        }
        self.place(&key);
    }

    pub(super) fn place_all(&mut self) {
        for key in self.state.applications.keys().cloned().collect::<Vec<_>>() {
            self.place(&key);
        }
    }

    fn place(&mut self, key: &Key) {
        let Some(tracked) = self.state.applications.get(key) else { return };
        let placement = self.placement(key, tracked);
        if placement != tracked.placement {
            self.replace_placement(key, placement);
        }
    }

    fn remove_application(&mut self, key: &Key) {
        self.replace_placement(key, Placement::default());
        self.state.applications.remove(key);
        if self.state.crd.pause_reason().is_none() {
            let had_only_this = self.state.gated_pods.values_mut().filter(|pod| pod.applications == [key.clone()]);
            had_only_this.for_each(|pod| pod.is_abandoned = true);
        }
    }

    fn replace_placement(&mut self, key: &Key, placement: Placement) {
        let Some(Tracked { application, placement: before, selected: was }) = self.state.applications.remove(key)
        else {
            return;
        };
        self.change.scopes |= placement.held_scope() != before.held_scope();
        let selected = match &placement.selection {
            selection if *selection == before.selection => was.clone(),
            Some(selection) => self.select(selection),
            None => BTreeMap::new(),
        };
        before.selection.iter().for_each(|selection| self.lookup.remove(key, &selection.scope));
        placement.selection.iter().for_each(|selection| self.lookup.insert(key, &selection.scope));
        was.values().for_each(|membership| self.demands.leave(&mut self.state.cnfs, &before, membership));
        selected.values().for_each(|membership| self.demands.join(&mut self.state.cnfs, &placement, membership));

        let (was_staying, is_staying) = (!before.is_leaving(), !placement.is_leaving());
        for pod in was.keys().chain(selected.keys().filter(|pod| !was.contains_key(pod))) {
            let (old, new) = (was.get(pod).filter(|_| was_staying), selected.get(pod).filter(|_| is_staying));
            self.note_membership(key, pod, old, new);
        }
        for name in before.cnfs.iter().chain(&placement.cnfs) {
            let Some(cnf) = self.state.cnfs.get_mut(name) else { continue };
            cnf.was_ever_named = true;
            cnf.applications.remove(key);
            cnf.applications.extend(placement.cnfs.contains(name).then(|| key.clone()));
            self.change.cnfs.entry(name.clone()).or_default().applications.insert(key.clone());
        }
        self.change.applications.insert(key.clone());
        self.state.applications.insert(key.clone(), Tracked { application, placement, selected });
    }

    fn select(&self, selection: &Selection) -> BTreeMap<Key, Membership> {
        let in_reach = self.state.pods.range(Key::range(selection.scope.namespace.as_deref()));
        let matching = in_reach.filter(|(_, pod)| selection.scope.pods.matches(&pod.labels));
        matching
            .filter_map(|(key, pod)| {
                Some((key.clone(), selection.membership(key, pod, self.state.surroundings(key, pod))?))
            })
            .collect()
    }
}

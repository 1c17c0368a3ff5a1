//! What an application's coming, going or edit changes.

use litemap::LiteMap;

use super::Index;
use crate::model::{Application, CrdState, Departure, Key, Kind, Membership, Placement, Selection, Tracked};

impl Index {
    pub(super) fn set_application(&mut self, key: Key, application: Option<Application>) {
        self.mark_seen(Kind::Applications, &key);
        self.change.applications.insert(key.clone());
        let Some(mut application) = application else { return self.remove_application(&key) };
        if let Some(Tracked { application: before, .. }) = self.state.applications.get_mut(&key) {
            let turned_unreadable = application.spec.is_err() && application.uid == before.uid;
            // A spec that cannot be read must not cost running pods their rules. For an equal spec the earlier copy is
            // kept as well, since the placement shares its selectors, which may be large.
            if turned_unreadable || application.spec == before.spec {
                application.spec = before.spec.clone();
            }
            *before = application;
        } else {
            let tracked = Tracked { application, placement: Placement::default(), selected: LiteMap::new() };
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
        // An application that goes with its CRD was not meant to go, so its pods go on waiting.
        if let Some(tracked) = self.state.applications.get(key).filter(|_| self.state.crd == CrdState::Fits) {
            let is_abandoned = |pod: &&Key| self.state.is_gated(pod) && self.state.is_selected_only_by(pod, key);
            let abandoned = Vec::from_iter(tracked.selected.keys().filter(is_abandoned).cloned());
            self.state.abandoned.extend(abandoned);
        }
        self.replace_placement(key, Placement::default());
        self.state.applications.remove(key);
    }

    fn replace_placement(&mut self, key: &Key, placement: Placement) {
        let Some(before) = self.state.applications.remove(key) else { return };
        self.change.scopes |= placement.held_scope() != before.placement.held_scope();
        let selected = match &placement.selection {
            selection if *selection == before.placement.selection => before.selected.clone(),
            Some(selection) => self.select(selection),
            None => LiteMap::new(),
        };
        if let Some(selection) = &before.placement.selection {
            self.state.lookup.remove(key, &selection.scope);
        }
        if let Some(selection) = &placement.selection {
            self.state.lookup.insert(key, &selection.scope);
        }
        for membership in before.selected.values() {
            self.demands.leave(&before.placement, membership);
        }
        for membership in selected.values() {
            self.demands.join(&placement, membership);
        }
        self.state.abandoned.retain(|pod| !selected.contains_key(pod));

        let cause = if placement.is_leaving() { Departure::ApplicationDeleted } else { Departure::ApplicationChanged };
        for pod in before.selected.keys().chain(selected.keys().filter(|pod| !before.selected.contains_key(pod))) {
            let old = before.selected.get(pod).filter(|_| !before.placement.is_leaving());
            let new = selected.get(pod).filter(|_| !placement.is_leaving());
            self.change.note_membership(key, pod, old, new, cause);
            if self.state.is_gated(pod) {
                self.change.gated_pods.insert(pod.clone());
            }
        }
        for name in before.placement.cnfs.iter().chain(&placement.cnfs) {
            let Some(cnf) = self.state.cnfs.get_mut(name) else { continue };
            cnf.was_ever_named = true;
            if placement.cnfs.contains(name) {
                cnf.applications.insert(key.clone());
            } else {
                cnf.applications.remove(key);
            }
            self.change.cnfs.entry(name.clone()).or_default().applications.insert(key.clone());
        }
        self.change.applications.insert(key.clone());
        self.state.applications.insert(key.clone(), Tracked { application: before.application, placement, selected });
    }

    fn select(&self, selection: &Selection) -> LiteMap<Key, Membership> {
        let in_reach = self.state.pods.range(Key::range(selection.scope.namespace.as_deref()));
        let matching = in_reach.filter(|(_, pod)| selection.scope.pods.matches(&pod.labels));
        matching
            .filter_map(|(key, pod)| {
                Some((key.clone(), selection.membership(key, pod, self.state.surroundings(key, pod))?))
            })
            .collect()
    }
}

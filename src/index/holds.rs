//! What the webhook asks of the index, and what it tells it.

use super::Index;
use crate::model::{Holding, Key, Labels, Placement, Scopes};

impl Index {
    /// Of the applications whose pods must wait. Nothing, until the cluster is listed.
    pub fn scopes(&self) -> Option<Scopes> {
        let applications = self.state.applications.iter();
        let scopes = applications.filter_map(|(key, it)| Some((key.clone(), it.placement.held_scope()?.clone())));
        self.has_listed().then(|| scopes.collect())
    }

    /// Whether an application might select a new pod. Its node is not known yet, so any node counts.
    pub fn may_select(&self, namespace: &str, labels: &Labels) -> bool {
        let Some(namespace_labels) = self.state.namespaces.get(&Key::cluster_wide(namespace)) else { return true };
        let selects = |placement: &Placement| {
            placement.held_scope().is_some_and(|scope| scope.pods.matches(labels))
                && placement.selection.iter().all(|selection| selection.covers(namespace, Some(namespace_labels)))
        };
        let pod = Key::new(namespace, "");
        let mut candidates =
            self.state.lookup.candidates(&pod, labels).filter_map(|key| self.state.applications.get(key));
        !self.has_listed() || candidates.any(|tracked| selects(&tracked.placement))
    }

    pub(super) fn set_holding(&mut self, holding: Holding) {
        let before = self.state.holding.take().unwrap_or_default();
        let is_affected =
            |key: &&Key| before.fault != holding.fault || before.scopes.get(key) != holding.scopes.get(key);
        self.change.applications.extend(self.state.applications.keys().filter(is_affected).cloned());
        self.state.holding = Some(holding);
    }
}

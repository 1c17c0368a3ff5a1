//! How complete the view of the cluster is, and so whether rules may be removed.

use std::collections::BTreeSet;

use super::Index;
use crate::model::{CrdState, Key, Kind, PauseReason, Pod, WatchState, repack};

pub const ALWAYS_WATCHED: [Kind; 4] = [Kind::Applications, Kind::Deployments, Kind::Namespaces, Kind::Pods];

impl Index {
    /// Until every kind has been listed, an empty index is not an empty cluster, and nothing may be written.
    pub fn has_listed(&self) -> bool {
        ALWAYS_WATCHED.iter().all(|kind| self.listed.contains(kind))
    }

    pub(super) fn set_watch(&mut self, kind: Kind, watch: WatchState) {
        match watch {
            WatchState::Listing => {
                self.unlisted.insert(kind, self.keys(kind));
            }
            WatchState::Listed => self.finish_list(kind),
            WatchState::Behind | WatchState::CaughtUp => {}
            WatchState::Stopped => {
                self.unlisted.remove(&kind);
                self.listed.remove(&kind);
                for key in self.keys(kind) {
                    self.remove(kind, key);
                }
            }
        }
        // Nodes that cannot be listed at all hold up only the applications that select by node.
        let pauses = match self.listed.contains(&kind) {
            true => watch == WatchState::Behind || self.unlisted.contains_key(&kind),
            false => ALWAYS_WATCHED.contains(&kind),
        };
        let was_listed = self.listed.contains(&kind);
        match kind.pause_reason() {
            Some(reason) => self.set_pause(reason, pauses),
            None => self.change_route_sight(|sight| {
                sight.was_listed = was_listed;
                sight.is_watched = was_listed && !pauses;
            }),
        }
    }

    pub(super) fn set_crd(&mut self, crd: CrdState) {
        let before = std::mem::replace(&mut self.state.crd, crd);
        if let Some(reason) = before.pause_reason() {
            self.state.pauses.remove(&reason);
        }
        self.state.pauses.extend(crd.pause_reason());
        self.change.applications.extend(self.state.applications.keys().cloned());
        self.change.gated_pods.extend(self.state.pods_where(Pod::is_gated).cloned());
    }

    pub(super) fn set_pause(&mut self, reason: PauseReason, pauses: bool) {
        if pauses {
            self.state.pauses.insert(reason);
        } else {
            self.state.pauses.remove(&reason);
        }
    }

    pub(super) fn mark_seen(&mut self, kind: Kind, key: &Key) {
        if let Some(unlisted) = self.unlisted.get_mut(&kind) {
            unlisted.remove(key);
        }
    }

    /// An object that was deleted while we were not watching gives no event: it is one that a new list leaves out.
    fn finish_list(&mut self, kind: Kind) {
        for key in self.unlisted.remove(&kind).unwrap_or_default() {
            self.remove(kind, key);
        }
        let is_first_list = self.listed.insert(kind);
        match kind {
            Kind::Pods if is_first_list => self.repack(),
            Kind::Nodes if is_first_list => self.place_all(),
            _ => {}
        }
    }

    fn keys(&self, kind: Kind) -> BTreeSet<Key> {
        match kind {
            Kind::Applications => self.state.applications.keys().cloned().collect(),
            Kind::Deployments => self.state.cnfs.keys().cloned().collect(),
            Kind::Namespaces => self.state.namespaces.keys().cloned().collect(),
            Kind::Nodes => self.state.nodes.keys().cloned().collect(),
            Kind::Pods => self.state.pods.keys().cloned().collect(),
            Kind::Routes => self.state.routes.keys().cloned().collect(),
        }
    }

    fn remove(&mut self, kind: Kind, key: Key) {
        match kind {
            Kind::Applications => self.set_application(key, None),
            Kind::Deployments => self.set_deployment(key, None),
            Kind::Namespaces => self.set_namespace(key, None),
            Kind::Nodes => self.set_node(key, None),
            Kind::Pods => self.set_pod(key, None),
            Kind::Routes => self.set_route(key, None),
        }
    }

    /// Call after adding a pod. The rest of a long list then reuses the room that is freed, which nothing else would.
    pub(super) fn repack_during_first_list(&mut self) {
        const EVERY: usize = 10_000;
        if !self.listed.contains(&Kind::Pods) && self.state.pods.len().is_multiple_of(EVERY) {
            self.repack();
        }
    }

    /// Rebuilds the B-trees: inserting a sorted API list leaves their nodes half empty.
    fn repack(&mut self) {
        repack(&mut self.state.pods);
        repack(&mut self.state.gated_addresses);
        repack(&mut self.state.applications);
        for cnf in self.state.cnfs.values_mut() {
            repack(&mut cnf.addresses);
        }
    }
}

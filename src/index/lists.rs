//! How complete the view of the cluster is, and so whether rules may be removed.

use std::collections::BTreeSet;

use super::Index;
use crate::model::{CrdState, Key, Kind, PauseReason, WatchState, repack};

pub const ALWAYS_WATCHED: [Kind; 4] = [Kind::Applications, Kind::Deployments, Kind::Namespaces, Kind::Pods];

impl Index {
    /// Until then an empty index is not an empty cluster, and nothing may be written.
    pub fn has_listed(&self) -> bool {
        ALWAYS_WATCHED.iter().all(|kind| self.listed.contains(kind))
    }

    pub(super) fn set_watch(&mut self, kind: Kind, watch: WatchState) {
        match watch {
            WatchState::Listing => drop(self.unlisted.insert(kind, self.keys(kind))),
            WatchState::Listed => self.finish_list(kind),
            WatchState::Behind | WatchState::CaughtUp => {}
            WatchState::Stopped => {
                self.unlisted.remove(&kind);
                self.listed.remove(&kind);
                self.keys(kind).into_iter().for_each(|key| self.remove(kind, key));
            }
        }
        // Nodes that cannot be listed at all hold up only the applications that select by node.
        let pauses = match self.listed.contains(&kind) {
            true => watch == WatchState::Behind || self.unlisted.contains_key(&kind),
            false => ALWAYS_WATCHED.contains(&kind),
        };
        self.set_pause(kind.pause_reason(), pauses);
    }

    pub(super) fn set_crd(&mut self, crd: CrdState) {
        let before = std::mem::replace(&mut self.state.crd, crd);
        before.pause_reason().into_iter().for_each(|reason| self.set_pause(reason, false));
        crd.pause_reason().into_iter().for_each(|reason| self.set_pause(reason, true));
        self.change.applications.extend(self.state.applications.keys().cloned());
        self.change.gated_pods.extend(self.state.gated_pods.keys().cloned());
    }

    pub(super) fn set_pause(&mut self, reason: PauseReason, pauses: bool) {
        let _ = if pauses { self.state.pauses.insert(reason) } else { self.state.pauses.remove(&reason) };
    }

    pub(super) fn mark_seen(&mut self, kind: Kind, key: &Key) {
        self.unlisted.get_mut(&kind).map(|unlisted| unlisted.remove(key));
    }

    /// An object that was deleted while we were not watching gives no event: it is one that a new list leaves out.
    fn finish_list(&mut self, kind: Kind) {
        self.unlisted.remove(&kind).into_iter().flatten().for_each(|key| self.remove(kind, key));
        match (kind, self.listed.insert(kind)) {
            (Kind::Pods, true) => self.repack(),
            (Kind::Nodes, true) => self.place_all(),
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
        }
    }

    fn remove(&mut self, kind: Kind, key: Key) {
        match kind {
            Kind::Applications => self.set_application(key, None),
            Kind::Deployments => self.set_deployment(key, None),
            Kind::Namespaces => self.set_namespace(key, None),
            Kind::Nodes => self.set_node(key, None),
            Kind::Pods => self.set_pod(key, None),
        }
    }

    /// A list comes sorted.
    fn repack(&mut self) {
        repack(&mut self.state.pods);
        repack(&mut self.state.applications);
        self.state.applications.values_mut().for_each(|tracked| repack(&mut tracked.selected));
        self.state.cnfs.values_mut().for_each(|cnf| repack(&mut cnf.addresses));
    }
}

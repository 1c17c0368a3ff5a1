//! Cluster events in; one net change of the desired state out, for each event. Does no I/O, and uses `model` alone.
//!
//! It is incremental: a pod event touches only the applications that might select the pod.

mod applications;
mod demands;
mod holds;
mod links;
mod lists;
mod placement;
mod pods;
mod replicas;
mod routes;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use crate::model::Policy;
use crate::model::{Change, DesiredState, Event, Gate, Interner, Key, Kind, Labels, Origin, PauseReason};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mode {
    #[default]
    Run,
    /// No finalizer will be put on, so none is waited for.
    DryRun,
    /// Every application is leaving.
    Release,
}

#[derive(Default)]
pub struct Index {
    state: DesiredState,
    mode: Mode,
    demands: demands::Demands,
    label_sets: Interner<Labels>,
    node_names: Interner<Key>,
    gates: Interner<Arc<Gate>>,
    /// The pods that may be some CNF's replica, by their label and owner.
    replica_pods: BTreeSet<Key>,
    /// Terminating replicas whose address another pod has been given.
    displaced: BTreeSet<Key>,
    /// For each list that is under way, the known objects that it has not shown yet.
    unlisted: BTreeMap<Kind, BTreeSet<Key>>,
    /// The kinds that have been listed whole at least once.
    listed: BTreeSet<Kind>,
    /// What the present event has changed so far.
    change: Change,
}

impl Index {
    pub fn new(policy: Policy, mode: Mode) -> Self {
        let pauses = lists::ALWAYS_WATCHED.into_iter().filter_map(Kind::pause_reason).collect();
        Self { mode, state: DesiredState { policy, pauses, ..DesiredState::default() }, ..Self::default() }
    }

    pub fn state(&self) -> &DesiredState {
        &self.state
    }

    pub fn apply(&mut self, event: Event) -> Change {
        let origin = if matches!(event, Event::Pod(..)) { Origin::Pod } else { Origin::Bulk };
        let was_paused = !self.state.pauses.is_empty();
        match event {
            Event::Pod(key, pod) => self.set_pod(key, pod),
            Event::Application(key, application) => self.set_application(key, application.map(|boxed| *boxed)),
            Event::Route(key, route) => self.set_route(key, route.map(|boxed| *boxed)),
            Event::Deployment(key, deployment) => self.set_deployment(key, deployment),
            Event::Namespace(key, labels) => self.set_namespace(key, labels),
            Event::Node(key, labels) => self.set_node(key, labels),
            Event::Watch(kind, state) => self.set_watch(kind, state),
            Event::Crd(Kind::Routes, crd) => self.change_route_sight(|sight| sight.crd = crd),
            Event::Crd(_, crd) => self.set_crd(crd),
            Event::Holding(holding) => self.set_holding(holding),
            Event::CrdUnreadable(Kind::Routes, is_so) => self.change_route_sight(|it| it.is_crd_unreadable = is_so),
            Event::CrdUnreadable(_, is_so) => self.set_pause(PauseReason::CrdUnreadable, is_so),
            Event::JustWoke(woke) => self.set_pause(PauseReason::JustWoke, woke),
            Event::Blind(cause) => {
                self.state.blindness = cause;
                self.change.routes.extend(self.state.routes.keys().cloned());
                self.change.applications.extend(self.state.applications.keys().cloned());
            }
        }
        if was_paused && self.state.pauses.is_empty() {
            self.change.scopes = true;
            self.revisit_waiting_pods(|_, _| true);
        }
        self.demands.apply(&mut self.state.cnfs, origin, &mut self.change);
        let is_paused = !self.state.pauses.is_empty();
        self.change.pause |= was_paused != is_paused;
        // No application turns `In Sync` during a pause.
        if was_paused && !is_paused {
            self.change.applications.extend(self.state.applications.keys().cloned());
        }
        if self.change.pause {
            self.change.routes.extend(self.state.routes.keys().cloned());
        }
        std::mem::take(&mut self.change)
    }
}

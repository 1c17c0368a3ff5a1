//! Finds each declared route's CNF, and adds up what each CNF's table 40 should have.

use std::sync::Arc;

use super::{Index, Mode};
use crate::{
    model::{
        Declaration, DeclaredRoutes, Key, Kind, MOST_DECLARED, Problem, Reason, RouteResource, RouteSight, TrackedRoute,
    },
    text::some_of,
};

impl Index {
    pub(super) fn set_route(&mut self, key: Key, resource: Option<RouteResource>) {
        self.mark_seen(Kind::Routes, &key);
        self.change.routes.insert(key.clone());
        let before = self.state.routes.remove(&key);
        if let Some(resource) = resource {
            let before = before.filter(|before| before.resource.uid == resource.uid);
            // Most events are our own writes of status, which change nothing on any CNF.
            let is_same =
                |it: &TrackedRoute| it.resource.spec == resource.spec && it.resource.deleting == resource.deleting;
            match before {
                Some(before) if is_same(&before) => {
                    self.state.routes.insert(key, TrackedRoute { resource, ..before });
                    return;
                }
                before => {
                    let tracked = self.track_route(resource, before);
                    self.state.routes.insert(key, tracked);
                }
            }
        }
        self.place_routes();
    }

    fn track_route(&self, resource: RouteResource, before: Option<TrackedRoute>) -> TrackedRoute {
        let uplink = resource.spec.as_ref().ok().and_then(|spec| spec.uplink.clone().ok());
        TrackedRoute {
            uplink: uplink.or_else(|| before?.uplink),
            is_leaving: resource.deleting || self.mode == Mode::Release,
            resource,
            cnfs: Vec::new(),
            problem: None,
            is_over_limit: false,
        }
    }

    pub(super) fn change_route_sight(&mut self, change: impl FnOnce(&mut RouteSight)) {
        let before = self.state.route_sight;
        change(&mut self.state.route_sight);
        if self.state.route_sight != before {
            self.change.pause = true;
        }
    }

    /// Call when a route or a CNF has come, gone or been edited.
    pub(super) fn place_routes(&mut self) {
        for key in self.state.routes.keys().cloned().collect::<Vec<_>>() {
            self.place_route(&key);
        }
        for cnf in self.state.cnfs.keys().cloned().collect::<Vec<_>>() {
            self.declare_routes(&cnf);
        }
    }

    fn place_route(&mut self, key: &Key) {
        let Some(TrackedRoute { resource, .. }) = self.state.routes.get(key) else { return };
        let (near, far) = self.cnfs_for(resource.purpose(), key.namespace());
        let of_spec = match &resource.spec {
            Ok(spec) => spec.uplink.clone().err(),
            Err(fault) => Some(Problem::new(Reason::InvalidSpec, format!("spec cannot be read: {fault}."))),
        };
        let misplaced = (near.is_empty() && !far.is_empty()).then(|| {
            let message = format!("A route counts only in its CNF's namespace. Create it beside {}.", some_of(&far));
            Problem::new(Reason::CrossNamespaceRefused, message)
        });
        let problem = of_spec.or(misplaced).or_else(|| self.cnf_problem(resource.purpose(), &near));
        let Some(tracked) = self.state.routes.get_mut(key) else { return };
        if tracked.cnfs != near || tracked.problem != problem {
            self.change.routes.insert(key.clone());
        }
        tracked.cnfs = near;
        tracked.problem = problem;
        tracked.is_over_limit = false;
    }

    /// Of two routes for one destination the older wins.
    fn declare_routes(&mut self, name: &Key) {
        let mut routes = Vec::from_iter(self.state.routes.iter_mut().filter(|(_, it)| it.cnfs.contains(name)));
        routes.sort_by_key(|(_, tracked)| tracked.resource.created);
        let mut declared = DeclaredRoutes::default();
        for (key, tracked) in routes {
            declared.resources.insert(key.clone());
            let Some(uplink) = &tracked.uplink else {
                declared.is_incomplete |= !tracked.is_leaving && tracked.resource.has_past();
                continue;
            };
            if tracked.is_leaving {
                declared.leaving.push(uplink.clone());
                continue;
            }
            let free =
                Vec::from_iter(uplink.destinations.iter().filter(|it| !declared.by_destination.contains_key(it)));
            tracked.is_over_limit = declared.by_destination.len() + free.len() > MOST_DECLARED;
            if !tracked.is_over_limit {
                let declaration = Declaration { owner: key.clone(), uplink: uplink.clone() };
                declared.by_destination.extend(free.into_iter().map(|&range| (range, declaration.clone())));
            }
        }
        let Some(cnf) = self.state.cnfs.get_mut(name).filter(|cnf| *cnf.routes != declared) else { return };
        cnf.was_ever_named = true;
        self.change.routes.extend(declared.resources.iter().cloned());
        self.change.cnfs.entry(name.clone()).or_default().routes = true;
        cnf.routes = Arc::new(declared);
    }
}

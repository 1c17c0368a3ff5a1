//! The writes that table 40 needs, in the order in which no packet leaks or goes a third way.

use std::cmp::Reverse;

use super::{failures::Failures, layout::Layout, observed::Observed};
use crate::model::{Route, RouteWrite};

pub struct Writes<'a> {
    pub layout: &'a Layout,
    pub observed: &'a Observed,
    pub failures: &'a Failures,
    pub may_remove: bool,
    pub restores_others: bool,
}

impl Writes<'_> {
    /// Every write that is needed and safe just now. The first that is not waiting out a failure is made.
    pub fn in_order(&self) -> Vec<RouteWrite> {
        let mut writes = self.additions();
        if self.may_remove {
            let mut leftovers = self.leftovers();
            // Widest first: a route's dead end is in place before its halves change, and a route that is deleted hands
            // its traffic straight to what is behind it.
            leftovers.sort_by_key(|route| (!self.is_in_the_way(route), route.destination.prefix_len()));
            let is_blocked = leftovers.iter().any(|route| self.is_in_the_way(route));
            // The routes that cover a change stay until it is done.
            leftovers.retain(|route| !is_blocked || self.is_in_the_way(route));
            writes
                .extend(leftovers.into_iter().take(if is_blocked { 1 } else { usize::MAX }).map(|it| self.removal(it)));
        }
        writes
    }

    /// First the dead ends that stop a leak. Then the narrowest first, so that no wider route takes their traffic.
    fn additions(&self) -> Vec<RouteWrite> {
        let observed = self.observed;
        let needs_write = |route: &&Route| match observed.holds(route) {
            true => observed.record_of(route).is_none(),
            false => observed.is_free(route.destination),
        };
        let wanted = self.layout.parts.values().map(|part| &part.route);
        let mut writes = Vec::from_iter(wanted.filter(needs_write).map(|route| self.addition(route)));
        let lost = observed.others().iter().filter(|other| {
            let destination = other.route.destination;
            let may_be_put = self.restores_others && other.json.is_some();
            may_be_put && observed.is_free(destination) && !self.layout.parts.contains_key(&destination)
        });
        writes.extend(lost.cloned().map(RouteWrite::Restore));
        writes.sort_by_cached_key(|write| {
            let Route { destination, next_hop } = write.route();
            let stops_leak = next_hop.is_dead_end() && observed.behind(*destination).is_none();
            // A route with no gateway may be what puts another's gateway on the link.
            (!stops_leak, Reverse(destination.prefix_len()), next_hop.gateway.is_some())
        });
        writes
    }

    fn addition(&self, route: &Route) -> RouteWrite {
        match self.observed.record_of(route) {
            Some(own) => RouteWrite::Renew(own.clone()),
            None => RouteWrite::Add(self.observed.new_record(route)),
        }
    }

    /// The routes and records of ours that are not wanted. A record whose deletion would take another route is left.
    pub fn leftovers(&self) -> Vec<&Route> {
        let recorded =
            self.observed.records().map(|own| &own.route).filter(|route| !self.observed.ours().contains(route));
        let all = self.observed.ours().iter().chain(recorded);
        all.filter(|route| !self.layout.wants(route) && !self.observed.is_risky_to_delete(route)).collect()
    }

    /// Whether the route has the place of one that is wanted.
    fn is_in_the_way(&self, route: &Route) -> bool {
        self.observed.holds(route) && self.layout.parts.contains_key(&route.destination)
    }

    fn removal(&self, route: &Route) -> RouteWrite {
        match (self.cover_for(route), self.observed.record_of(route)) {
            (Some(cover), _) => self.addition(&cover),
            (None, Some(own)) => RouteWrite::Delete(own.clone()),
            // The CNF deletes only through a record. Making one for a route that is there adds nothing else.
            (None, None) => self.addition(route),
        }
    }

    /// A route must go before another can have its place. Unless a dead end is behind it, its halves carry its traffic
    /// meanwhile. Returns one of those that is missing. A single address has none, and falls through for that moment.
    fn cover_for(&self, old: &Route) -> Option<Route> {
        let wanted = &self.layout.parts.get(&old.destination).filter(|_| self.observed.holds(old))?.route.next_hop;
        let behind = self.observed.behind(old.destination);
        if behind.is_some_and(|behind| behind.next_hop.is_dead_end() || behind.next_hop == *wanted) {
            return None;
        }
        // If the new way is down, the traffic may fall through, since no dead end was asked for.
        let may_take = |cover: &Route| wanted.is_dead_end() || self.failures.cause(cover).is_none();
        self.observed.free_halves(old.destination).map(|half| wanted.to(half)).find(may_take)
    }
}

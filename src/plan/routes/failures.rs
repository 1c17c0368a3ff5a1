//! The route writes that have had no effect, and when each is tried again.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::observed::Observed;
use crate::model::{NextHop, Problem, Reason, Route, RouteWrite};

/// Nothing tells us when a device returns, so a declared route is tried again this often for ever.
pub const RETRY: Duration = Duration::from_secs(3);
const FIRST_BACKOFF: Duration = Duration::from_secs(2);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// Once this many routes by one next hop have failed and none has taken, the next hop is the cause.
const ENOUGH_TO_BLAME_NEXT_HOP: usize = 2;

pub fn backoff(attempts: u32) -> Duration {
    FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(attempts.saturating_sub(1))).min(LONGEST_BACKOFF)
}

struct Failure {
    problem: Problem,
    at: Instant,
}

struct Attempts {
    count: u32,
    retry_at: Instant,
}

#[derive(Default)]
pub struct Failures {
    additions: BTreeMap<Route, Failure>,
    deletions: BTreeMap<Route, Failure>,
    /// Of other people's records, by name. These back off, since nobody has told us that they can work.
    restorations: BTreeMap<String, Attempts>,
    /// The next hops that take no route, each with its latest failure. One route at a time is tried for all of theirs.
    down: BTreeMap<NextHop, Route>,
}

/// The CNF confirms a route that its kernel refuses, and does not say why.
fn not_added(route: &Route) -> Problem {
    let device = &route.next_hop.device;
    let message = match route.next_hop.gateway {
        Some(gateway) => format!(
            "its kernel takes no route by {device} via {gateway}, so {device} is down or {gateway} is not on its link; \
             bring the device up, or correct spec.gateway"
        ),
        None => format!("its kernel takes no route by {device}, so that device is down; bring it up"),
    };
    Problem::new(Reason::RouteNotAdded, message)
}

impl Failures {
    /// `refusal` is the CNF's own, if it gave one.
    pub fn note_failure(&mut self, write: &RouteWrite, refusal: Option<Problem>, now: Instant) {
        let route = write.route();
        match write {
            RouteWrite::Add(_) | RouteWrite::Renew(_) => {
                self.additions
                    .insert(route.clone(), Failure { problem: refusal.unwrap_or_else(|| not_added(route)), at: now });
            }
            RouteWrite::Delete(_) => {
                let message = format!("it keeps the route to {route} although it confirms its deletion; restart it");
                let problem = refusal.unwrap_or_else(|| Problem::new(Reason::WritesHaveNoEffect, message));
                self.deletions.insert(route.clone(), Failure { problem, at: now });
            }
            RouteWrite::Restore(other) => {
                let count = self.restorations.get(&other.name).map_or(0, |attempts| attempts.count) + 1;
                self.restorations.insert(other.name.clone(), Attempts { count, retry_at: now + backoff(count) });
            }
        }
    }

    /// Call after each reading. Forgets the failures that it shows to be over, and finds the next hops that are down.
    pub fn review(&mut self, observed: &Observed) {
        let has_returned =
            |route: &Route| self.down.contains_key(&route.next_hop) && observed.has_next_hop(&route.next_hop);
        let is_in_place = |route: &Route| observed.holds(route) && observed.record_of(route).is_some();
        self.additions.retain(|route, _| !has_returned(route) && !is_in_place(route));
        self.deletions.retain(|route, _| observed.holds(route) || observed.record_of(route).is_some());
        let is_lost = |name: &String| {
            observed.others().iter().any(|it| it.name == *name && observed.is_free(it.route.destination))
        };
        self.restorations.retain(|name, _| is_lost(name));

        let mut by_next_hop = BTreeMap::<_, Vec<_>>::new();
        for (route, failure) in &self.additions {
            by_next_hop.entry(&route.next_hop).or_default().push((failure.at, route));
        }
        by_next_hop
            .retain(|next_hop, failed| failed.len() >= ENOUGH_TO_BLAME_NEXT_HOP && !observed.has_next_hop(next_hop));
        let latest = by_next_hop.into_values().filter_map(|failed| failed.into_iter().max());
        self.down = latest.map(|(_, route)| (route.next_hop.clone(), route.clone())).collect();
    }

    /// Call when the declared routes have changed, since the change may be the remedy.
    pub fn forget_ours(&mut self) {
        *self = Self { restorations: std::mem::take(&mut self.restorations), ..Self::default() };
    }

    fn of_addition(&self, route: &Route) -> Option<&Failure> {
        self.additions.get(self.down.get(&route.next_hop).unwrap_or(route))
    }

    /// Why the route cannot be added, if it or its next hop has been tried.
    pub fn cause(&self, route: &Route) -> Option<&Problem> {
        self.of_addition(route).map(|failure| &failure.problem)
    }

    pub fn cause_of_deletion(&self) -> Option<&Problem> {
        self.deletions.values().next().map(|failure| &failure.problem)
    }

    /// Nothing, if the write may be made at any time.
    pub fn retry_at(&self, write: &RouteWrite) -> Option<Instant> {
        let of_deletion = self.deletions.get(write.route());
        match write {
            RouteWrite::Restore(other) => self.restorations.get(&other.name).map(|attempts| attempts.retry_at),
            RouteWrite::Delete(_) => of_deletion.map(|failure| failure.at + RETRY),
            // A route that has lost its record is added again as the first step of its deletion.
            RouteWrite::Add(own) | RouteWrite::Renew(own) => {
                of_deletion.or(self.of_addition(&own.route)).map(|failure| failure.at + RETRY)
            }
        }
    }
}

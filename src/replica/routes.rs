//! Joins the route planner to the scheduler and to the report.

use std::time::Instant;

use super::{Desired, Job, Jobs, Ticket, progress::Progress, scheduler::Class};
use crate::{
    model::{Problem, Reason, RouteReport, RouteWrite},
    plan::{RoutePlanner, RouteSituation, RouteStep},
};

/// What the replica can tell of its table 40.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Listing {
    /// No rule names the table, or the CNF lists no routes. A route's record must then stand for it.
    #[default]
    Unavailable,
    Available,
    /// A lists-only CNF has no route API.
    NoRouteApi,
}

#[derive(Default)]
pub struct RouteWork {
    planner: RoutePlanner,
    /// The routes' place in the scheduler, while they need a request.
    ticket: Option<Ticket>,
    listing: Listing,
    is_reported: bool,
    /// When the last write ended.
    written_at: Option<Instant>,
}

impl RouteWork {
    /// For telling the planner something, which may change the report.
    pub fn planner(&mut self) -> &mut RoutePlanner {
        self.is_reported = false;
        &mut self.planner
    }

    /// Call after anything has happened. It costs next to nothing unless that concerns the routes.
    pub fn follow(&mut self, desired: Desired, situation: RouteSituation, listing: Listing, progress: &mut Progress) {
        let has_changed = self.planner.follow(&desired.cnf.routes, situation) || listing != self.listing;
        self.listing = listing;
        if !has_changed && self.is_reported {
            return;
        }
        self.is_reported = true;
        progress.set_declared(match listing {
            Listing::NoRouteApi => {
                let message = "it is a lists-only CNF, which takes no routes through its API; upgrade it";
                let fault = Some(Problem::new(Reason::RoutesUnsupported, message));
                RouteReport { is_read: true, fault, ..RouteReport::default() }
            }
            _ => self.planner.report(listing == Listing::Available),
        });
    }

    pub fn next_step(&mut self, now: Instant) -> Option<RouteStep> {
        (self.listing != Listing::NoRouteApi).then(|| self.planner.next_step(now))?
    }

    /// A write that must follow its reading at once. It bypasses the scheduler, so that no request comes between.
    pub fn write_after_reading(&mut self, now: Instant) -> Option<RouteWrite> {
        match self.next_step(now)? {
            RouteStep::Write(write) if write.needs_fresh_reading() => Some(write),
            _ => None,
        }
    }

    pub fn let_reading_age(&mut self) {
        self.planner.let_reading_age();
    }

    /// A missing route leaks the traffic of every pod, so it goes first. A deletion takes its turn with other work.
    pub fn schedule(&mut self, jobs: &mut Jobs, now: Instant) {
        let class = self.next_step(now).map(|_| if self.planner.is_urgent() { Class::Critical } else { Class::Bulk });
        if let Some(ticket) = self.ticket.take_if(|ticket| Some(ticket.class) != class) {
            jobs.remove(ticket);
        }
        if let Some(class) = class {
            self.ticket.get_or_insert_with(|| jobs.push(Job::Routes, class, None));
        }
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.planner.wake_at()
    }

    pub fn finish_write(&mut self, write: RouteWrite, failure: Option<Problem>, now: Instant) {
        self.written_at = Some(now);
        match failure {
            Some(problem) => self.planner().fail_write(&write, problem, now),
            None => self.planner().confirm_write(write),
        }
    }

    pub fn has_written_since(&self, time: Instant) -> bool {
        self.written_at.is_some_and(|at| at > time)
    }
}

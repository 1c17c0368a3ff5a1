//! Plans the writes to table 40: the declared routes, and other people's routes that are lost and still have a record.
//!
//! `layout` says which routes the table should hold, `observed` what it holds and whose that is, and `writes` what to
//! do about the difference. The CNF confirms a route that its kernel refuses, so every write is read back, and
//! `failures` keeps those that had no effect. This file says when to read and when to write.

mod failures;
mod layout;
mod observed;
#[cfg(test)]
mod tests;
mod writes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use self::{failures::Failures, layout::Layout, observed::Observed, writes::Writes};
use crate::model::{
    DeclaredRoutes, Problem, Reason, Route, RouteLack, RouteReading, RouteReport, RouteTable, RouteWrite,
};

/// A record can come or go with no sign in the table, so the records are also read this often.
const RECHECK: Duration = Duration::from_secs(60);

/// The next request that the routes need.
#[derive(Clone, Debug, PartialEq)]
pub enum RouteStep {
    Read,
    Write(RouteWrite),
}

/// What the planner must know beside the declared routes.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct RouteSituation {
    pub may_remove: bool,
    pub restores_others: bool,
    /// Whether the declared routes have ever been listed. Until then, routes of ours are kept as they were found.
    pub knows_declared: bool,
    /// Each write is taken to have been made, and no later reading is believed.
    pub is_dry_run: bool,
}

/// How far the observed state can be trusted.
#[derive(Clone, Copy, Default, PartialEq)]
enum Trust {
    #[default]
    Unread,
    /// The replica may hold something else by now, so nothing is written until it is read again.
    Doubtful,
    Good,
    /// No request has been made since the reading.
    Fresh,
}

#[derive(Default)]
pub struct RoutePlanner {
    declared: Arc<DeclaredRoutes>,
    situation: RouteSituation,
    observed: Observed,
    trust: Trust,
    kept: BTreeSet<Route>,
    layout: Layout,
    /// The writes since the last reading.
    unverified: Vec<RouteWrite>,
    failures: Failures,
    /// The write that comes next, as of the last `plan`.
    planned: Option<RouteWrite>,
    is_planned: bool,
    /// When a write that has failed may be tried again.
    retry_at: Option<Instant>,
    read_at: Option<Instant>,
    failed_requests: u32,
    /// Why the last reading failed.
    read_fault: Option<Problem>,
    /// No request is made before this, since the last one failed.
    resume_at: Option<Instant>,
}

impl RouteWrite {
    /// A DELETE can take a route that has come since the reading, and a PUT makes again a record that has gone since.
    pub fn needs_fresh_reading(&self) -> bool {
        matches!(self, Self::Delete(_) | Self::Restore(_))
    }
}

impl RoutePlanner {
    /// Call when the replica has restarted or turned ready, or another process has led.
    pub fn start_over(&mut self) {
        *self = Self { observed: std::mem::take(&mut self.observed), ..Self::default() };
    }

    /// Returns whether anything has changed.
    pub fn follow(&mut self, declared: &Arc<DeclaredRoutes>, situation: RouteSituation) -> bool {
        let is_edited = !Arc::ptr_eq(&self.declared, declared);
        if !is_edited && self.situation == situation {
            return false;
        }
        self.declared = declared.clone();
        self.situation = situation;
        if is_edited {
            self.failures.forget_ours();
            self.doubt();
        }
        self.lay_out();
        true
    }

    /// Takes the table as a quick check has listed it. That may be older than our last write, so it only prompts a reading.
    pub fn notice(&mut self, table: Option<&RouteTable>, now: Instant) {
        let is_due = table.is_some() && self.read_at.is_some_and(|at| now >= at + RECHECK);
        if is_due || !self.observed.has_same_routes(table.map(RouteTable::routes)) {
            self.doubt();
        }
    }

    pub fn next_step(&mut self, now: Instant) -> Option<RouteStep> {
        if self.resume_at.is_some_and(|at| now < at) {
            return None;
        }
        if matches!(self.trust, Trust::Unread | Trust::Doubtful) {
            return Some(RouteStep::Read);
        }
        if !self.is_planned || self.retry_at.is_some_and(|at| at <= now) {
            self.plan(now);
        }
        match &self.planned {
            Some(write) if self.trust == Trust::Fresh || !write.needs_fresh_reading() => {
                Some(RouteStep::Write(write.clone()))
            }
            None if self.unverified.is_empty() => None,
            _ => Some(RouteStep::Read),
        }
    }

    /// Whether the next step may stop a leak. The reading that comes before a deletion does not.
    pub fn is_urgent(&self) -> bool {
        self.trust == Trust::Doubtful || !matches!(self.planned, Some(RouteWrite::Delete(_)))
    }

    /// Call when the replica is given any request, or none.
    pub fn let_reading_age(&mut self) {
        if self.trust == Trust::Fresh {
            self.trust = Trust::Good;
        }
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.resume_at.or(self.retry_at)
    }

    /// Returns the names of other people's records whose routes the reading shows to be restored.
    pub fn observe(&mut self, reading: RouteReading, now: Instant) -> Vec<String> {
        let is_first = self.trust == Trust::Unread;
        if is_first || !self.situation.is_dry_run {
            self.observed.replace(reading);
        }
        if is_first {
            let recognisable = layout::recognisable(&self.declared);
            self.kept =
                self.observed.records().map(|own| own.route.clone()).filter(|it| !recognisable.contains(it)).collect();
        }
        let mut restored = Vec::new();
        for write in std::mem::take(&mut self.unverified) {
            match &write {
                _ if !self.observed.shows(&write) => self.failures.note_failure(&write, None, now),
                RouteWrite::Restore(other) => restored.push(other.name.clone()),
                _ => {}
            }
        }
        self.failures.review(&self.observed);
        self.trust = Trust::Fresh;
        self.read_at = Some(now);
        self.failed_requests = 0;
        self.read_fault = None;
        self.resume_at = None;
        self.lay_out();
        restored
    }

    pub fn fail_to_read(&mut self, problem: Problem, now: Instant) {
        self.failed_requests += 1;
        let backoff = failures::backoff(self.failed_requests);
        self.resume_at =
            Some(now + if self.declared.resources.is_empty() { backoff } else { backoff.min(failures::RETRY) });
        self.read_fault = Some(problem);
        self.doubt();
    }

    pub fn confirm_write(&mut self, write: RouteWrite) {
        // A next hop that some route has is likely to take another, so many such routes are read back together.
        let is_likely = matches!(write, RouteWrite::Delete(_)) || self.observed.has_next_hop(&write.route().next_hop);
        self.trust = if is_likely && self.trust != Trust::Doubtful { Trust::Good } else { Trust::Doubtful };
        self.observed.apply(&write);
        self.unverified.push(write);
        self.is_planned = false;
    }

    /// The write may have been made in full, in part or not at all.
    pub fn fail_write(&mut self, write: &RouteWrite, problem: Problem, now: Instant) {
        // Only the replica's own refusal says anything about the route.
        if matches!(problem.reason, Reason::BadReply | Reason::NoSuchDevice) {
            self.failures.note_failure(write, Some(problem), now);
        } else {
            self.resume_at = Some(now + Duration::from_secs(1));
        }
        self.doubt();
    }

    /// With `needs_listing`, rules name the table, so a route is not taken on the word of its record.
    pub fn report(&self, needs_listing: bool) -> RouteReport {
        let mut report = RouteReport { fault: self.read_fault.clone(), ..RouteReport::default() };
        if self.trust == Trust::Unread {
            return report;
        }
        let unverified: BTreeSet<_> = self.unverified.iter().map(RouteWrite::route).collect();
        let is_checked = self.observed.is_listed || !needs_listing;
        let is_in_place = |route: &Route| {
            is_checked
                && self.observed.holds(route)
                && self.observed.record_of(route).is_some()
                && !unverified.contains(route)
        };
        report.lacking = self.taken();
        for part in self.layout.parts.values().filter(|part| !is_in_place(&part.route)) {
            let Some(destination) = part.serves else { continue };
            let lack = self.failures.cause(&part.route).cloned().map_or(RouteLack::Pending, RouteLack::Failing);
            // A destination is failing only once each of its routes has had its try, and so its dead end is in place.
            if report.lacking.get(&destination) != Some(&RouteLack::Pending) {
                report.lacking.insert(destination, lack);
            }
        }
        report.is_read = true;
        report.advice = self.layout.shared.clone();
        let is_deleting = self.unverified.iter().any(|write| matches!(write, RouteWrite::Delete(_)));
        report.has_leftovers = is_deleting || !self.writes().leftovers().is_empty();
        report.fault = report.fault.or_else(|| self.failures.cause_of_deletion().cloned());
        report
    }

    fn taken(&self) -> BTreeMap<ipnet::Ipv4Net, RouteLack> {
        let lack = |rival: &String| {
            let message =
                format!("{rival} has the destination, and is left alone; delete it, or drop that destination");
            RouteLack::Failing(Problem::new(Reason::DestinationTaken, message))
        };
        self.layout.taken.iter().map(|(&destination, rival)| (destination, lack(rival))).collect()
    }

    fn doubt(&mut self) {
        if self.trust != Trust::Unread {
            self.trust = Trust::Doubtful;
        }
    }

    fn lay_out(&mut self) {
        if self.situation.knows_declared && !self.declared.is_incomplete {
            self.kept.clear();
        }
        self.observed.find_ours(&layout::recognisable(&self.declared));
        self.layout = Layout::new(&self.declared, &self.kept, &self.observed);
        self.is_planned = false;
    }

    fn writes(&self) -> Writes<'_> {
        let RouteSituation { may_remove, restores_others, .. } = self.situation;
        Writes { layout: &self.layout, observed: &self.observed, failures: &self.failures, may_remove, restores_others }
    }

    /// A write that has never failed goes before one that is tried again, so that one bad route delays no other.
    fn plan(&mut self, now: Instant) {
        let writes = self.writes().in_order();
        let is_due = |write: &&RouteWrite| self.failures.retry_at(write).is_none_or(|at| at <= now);
        let is_untried = |write: &&RouteWrite| self.failures.retry_at(write).is_none();
        self.planned = writes.iter().find(is_untried).or_else(|| writes.iter().find(is_due)).cloned();
        self.retry_at = writes.iter().filter_map(|write| self.failures.retry_at(write)).filter(|&at| at > now).min();
        self.is_planned = true;
    }
}

//! The only writer of a replica's `Report`, and of the `News` that says whom its changes concern.
//!
//! What gates wait for is set as it happens. What needs a look over the whole backlog is set by `review`, a few times a
//! second.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    ops::Range,
    time::{Duration, Instant},
};

use tracing::{info, warn};

use super::{
    Desired,
    review::{self, Load},
    rules::{RuleWork, backlog::Backlog},
};
use crate::{
    model::{
        Key, Lack, News, Notice, Overload, Problem, Report, RouteReport, RouteTable, Routes, Table, Tracked, repack,
    },
    plan::{Drift, Obstacle, RulePlanner},
    text::{joined, printable, some_of},
};

const REVIEW_PERIOD: Duration = Duration::from_millis(250);
const REVIEW_PERIOD_WHILE_FAILING: Duration = Duration::from_secs(1);
/// A review costs in proportion to the backlog, so a long one is reviewed less often. Otherwise many replicas that
/// fill at once would leave no time for their writes.
const REVIEW_PERIOD_PER_ADDRESS: Duration = Duration::from_micros(500);
const LONGEST_REVIEW_PERIOD: Duration = Duration::from_secs(3);
/// A replica is overloaded from when a pod's change has waited this long, until none has waited half of it.
const OVERLOADED_AFTER: Duration = Duration::from_secs(5);
/// Each new figure rewrites applications' status.
const RESTATE_OVERLOAD: Duration = Duration::from_secs(10);
const MOST_OTHER_RECORDS: usize = 200;
/// Past this, each request to a real CNF takes more than twice as long.
const MANY_RULES: usize = 1000;

pub struct Progress {
    report: Report,
    news: News,
    /// Applications that left or were edited unseen, so that any rule which nothing wants may have been theirs.
    may_own_strays: BTreeSet<Key>,
    obstacles: BTreeMap<Ipv4Addr, Obstacle>,
    /// Whether the backlog or the applications have changed since `has_confirmable` was worked out.
    has_changed: bool,
    /// Whether some application waits only for a reading.
    has_confirmable: bool,
    review_at: Instant,
    /// The earliest that the next review can be brought forward to.
    early_review_at: Instant,
    overload_stated_at: Instant,
}

impl Progress {
    pub fn new(now: Instant) -> Self {
        Self {
            report: Report::default(),
            news: News::default(),
            may_own_strays: BTreeSet::new(),
            obstacles: BTreeMap::new(),
            has_changed: false,
            has_confirmable: false,
            review_at: now,
            early_review_at: now,
            overload_stated_at: now,
        }
    }

    pub fn report(&self) -> &Report {
        &self.report
    }

    pub fn take_news(&mut self) -> News {
        std::mem::take(&mut self.news)
    }

    /// The addresses that are reported to lack rules, or to have met an obstacle.
    pub fn reported_addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.report.lacking.keys().chain(self.obstacles.keys()).copied()
    }

    /// Forgets what was read, and keeps what is still owed.
    pub fn start_over(&mut self) {
        let before = std::mem::take(&mut self.report);
        self.report.unconfirmed = before.unconfirmed;
        self.report.advice.needs_restart = before.advice.needs_restart;
        self.obstacles.clear();
        self.news.every_application = true;
    }

    pub fn set_fault(&mut self, fault: Option<Problem>) {
        if fault == self.report.fault {
            return;
        }
        match &fault {
            Some(fault) => warn!(reason = %fault.reason, "replica is failing: {}", fault.message),
            None => info!("replica has recovered"),
        }
        self.report.fault = fault;
        self.news.every_application = true;
    }

    pub fn set_needs_restart(&mut self, needs_restart: bool) {
        self.news.every_application |= needs_restart != self.report.advice.needs_restart;
        self.report.advice.needs_restart = needs_restart;
    }

    /// Returns what the address lacked before.
    pub fn set_address(
        &mut self,
        address: Ipv4Addr,
        lack: Option<Lack>,
        obstacle: Option<Obstacle>,
        desired: Desired,
    ) -> Option<Lack> {
        if set(&mut self.obstacles, address, obstacle) != obstacle {
            self.review_soon();
        }
        let before = set(&mut self.report.lacking, address, lack);
        if before != lack {
            self.news.applications.extend(desired.cnf.applications_of(address).cloned());
            self.news.addresses.push(address);
        }
        before
    }

    /// These applications have come, gone or been edited.
    pub fn note_applications(&mut self, applications: &BTreeSet<Key>, desired: Desired) {
        for application in applications {
            // A standby confirms nothing, and would otherwise remember every application that there ever was.
            if desired.state.applications.contains_key(application) {
                self.report.unconfirmed.insert(application.clone());
            } else {
                self.report.unconfirmed.remove(application);
            }
        }
        self.note_change();
        self.review_soon();
    }

    /// These applications are not in sync until a reading shows that they are.
    pub fn unconfirm<'a>(&mut self, applications: impl Iterator<Item = &'a Key>) {
        self.report.unconfirmed.extend(applications.cloned());
    }

    pub fn note_change(&mut self) {
        self.has_changed = true;
    }

    /// Whether a reading would now confirm some application, as of the last review or `find_confirmable`.
    pub fn has_confirmable(&self) -> bool {
        self.has_confirmable
    }

    pub fn find_confirmable(&mut self, backlog: &Backlog, desired: Desired) {
        if std::mem::take(&mut self.has_changed) {
            self.has_confirmable =
                !review::confirmable(&self.report, &self.may_own_strays, backlog, desired).is_empty();
        }
    }
}

/// What a full reading changes.
impl Progress {
    pub fn note_first_reading(&mut self, desired: Desired) {
        let has_changed = |(_, it): &(&Key, &Tracked)| it.placement.is_leaving() || it.application.has_unapplied_edit();
        let changed = desired.state.applications_on(desired.cnf).filter(has_changed).map(|(key, _)| key);
        let moved_off = self.report.unconfirmed.difference(&desired.cnf.applications);
        self.may_own_strays = changed.chain(moved_off).cloned().collect();
        self.unconfirm(desired.cnf.applications.iter());
        self.report.is_read = true;
        self.news.every_application = true;
    }

    pub fn note_drift(&mut self, drift: &Drift, desired: Desired) {
        let lost = [drift.lost_rules.as_slice(), &drift.lost_records].concat();
        warn!(addresses = %some_of(&lost), "{} addresses have lost their rule or record; repairing", lost.len());
        // The CNF ignores the result of `ip rule`, so a repair is read back.
        self.unconfirm(lost.iter().flat_map(|&address| desired.cnf.applications_of(address)));
        let mut counts = BTreeMap::<&Key, usize>::new();
        for application in drift.lost_rules.iter().flat_map(|&address| desired.cnf.applications_of(address)) {
            *counts.entry(application).or_default() += 1;
        }
        for (application, addresses) in counts {
            self.news.notices.push(Notice::RulesLost { application: application.clone(), addresses });
        }
    }

    pub fn advise(&mut self, planner: &RulePlanner, desired: Desired, is_dry_run: bool) {
        let mut advice = self.report.advice.clone();
        advice.generation = Some(planner.generation());
        advice.unknown_rules = planner.unknown_rules(desired.cnf);
        advice.lists_not_adopted = planner.lists_not_adopted().to_vec();
        advice.other_records = planner.other_records().take(MOST_OTHER_RECORDS).cloned().collect();
        advice.rules_ahead = planner.rules_ahead(desired.cnf);
        advice.largest_application = planner.largest_application(desired.cnf, MANY_RULES).cloned();
        let unknown = &advice.unknown_rules;
        if *unknown != self.report.advice.unknown_rules && !unknown.is_empty() {
            let addresses = if is_dry_run { joined(unknown, ",") } else { some_of(unknown) };
            warn!(%addresses, "rules of no known owner are left alone; --prune-cidrs removes them");
        }
        self.news.every_application |= advice != self.report.advice;
        self.report.advice = advice;
    }

    /// Confirms each application for which the reading has found nothing left to do. Returns whether there was one.
    pub fn confirm(&mut self, rules: &RuleWork, desired: Desired, now: Instant) -> bool {
        repack(&mut self.report.lacking);
        let lacks_rule = |address| self.report.lacking.get(&address).is_some_and(|lack| *lack != Lack::Unsupported);
        let is_filling = || rules.backlog.entries().any(|(address, entry)| entry.cause.is_bulk && lacks_rule(address));
        if !self.report.is_filled && !is_filling() {
            self.report.is_filled = true;
            self.news.every_application = true;
        }
        self.has_confirmable = false;
        self.review_at = now;
        if rules.empty_list(desired, now).is_some() {
            return false;
        }
        let confirmed = review::confirmable(&self.report, &self.may_own_strays, &rules.backlog, desired);
        self.report.unconfirmed.retain(|application| !confirmed.contains(application));
        self.may_own_strays.retain(|application| !confirmed.contains(application));
        self.news.applications.extend(confirmed.iter().cloned());
        !confirmed.is_empty()
    }
}

/// What is known of the routes.
impl Progress {
    pub fn note_routes_unread(&mut self) {
        self.report.routes.is_unread = true;
    }

    /// A table's routes can be read only once a rule names it, and the first pod's gate must wait for that.
    /// Returns whether one of these tables is newly waited for.
    pub fn await_routes(&mut self, mut tables: BTreeSet<Table>) -> bool {
        let routes = &mut self.report.routes;
        tables.retain(|table| routes.tables.as_ref().is_none_or(|listed| !listed.contains_key(table)));
        let is_new = !tables.is_subset(&routes.pending);
        routes.pending.extend(tables);
        is_new
    }

    /// `in_use` is the tables that rules of ours name, and `allowed` those that an application may.
    pub fn set_routes(&mut self, listed: Option<Routes>, in_use: BTreeSet<Table>, allowed: &[Table]) {
        for &table in &in_use {
            self.log_emptiness(table, listed.as_ref().and_then(|listed| listed.get(&table)));
        }
        let mut routes = self.report.routes.clone();
        routes.is_unread = false;
        // An unlisted table's first rule is newer than the listing, or has just been flushed. No gate may open yet.
        let is_unlisted = |table: &Table| listed.as_ref().is_some_and(|listed| !listed.contains_key(table));
        routes.pending = in_use.iter().copied().filter(is_unlisted).collect();
        // The main table changes with every neighbour, and the agent's with every pod. They are no application's.
        let is_of_use = |table: &Table| {
            *table == Table::WAN || allowed.contains(table) || in_use.contains(table) && table.is_for_uplinks()
        };
        routes.tables = listed.map(|tables| tables.into_iter().filter(|(table, _)| is_of_use(table)).collect());
        self.news.every_application |= routes != self.report.routes;
        self.report.routes = routes;
    }

    /// Takes table 40 as the route planner has read it, which is sooner after a write than a quick check does.
    pub fn set_wan_routes(&mut self, listed: &RouteTable) {
        if self.report.routes.table(Table::WAN).is_some_and(|known| known != listed) {
            self.log_emptiness(Table::WAN, Some(listed));
            self.report.routes.tables.get_or_insert_default().insert(Table::WAN, listed.clone());
            self.news.every_application = true;
        }
    }

    fn log_emptiness(&self, table: Table, listed: Option<&RouteTable>) {
        let is_empty = |routes: Option<&RouteTable>| routes.is_some_and(|it| it.routes().is_empty());
        match (is_empty(self.report.routes.table(table)), is_empty(listed)) {
            (false, true) => warn!("routing table {table} has no route, so its rules steer nothing"),
            (true, false) => info!("routing table {table} is no longer known to be empty"),
            _ => {}
        }
    }

    pub fn set_declared(&mut self, declared: RouteReport) {
        self.news.routes |= declared != self.report.declared;
        self.report.declared = declared;
    }

    pub fn note_restored_route(&mut self, record: String) {
        info!(record = %printable(&record), "route restored");
        self.news.notices.push(Notice::RouteRestored { record });
    }
}

/// The review.
impl Progress {
    pub fn review_at(&self) -> Instant {
        self.review_at
    }

    /// Whether the next review has something to report even though the replica is idle.
    pub fn has_unreviewed_news(&self) -> bool {
        self.report.oldest_waiting.is_some() || self.review_at <= self.early_review_at
    }

    /// Call when an application may be done, or may have met an obstacle.
    pub fn review_soon(&mut self) {
        self.review_at = self.review_at.min(self.early_review_at);
    }

    /// `answering` is the time through which the replica has been answering requests.
    pub fn review(&mut self, rules: &RuleWork, answering: Range<Instant>, desired: Desired, now: Instant) {
        let shortest = if self.report.fault.is_some() { REVIEW_PERIOD_WHILE_FAILING } else { REVIEW_PERIOD };
        let period = (REVIEW_PERIOD_PER_ADDRESS * rules.backlog.len() as u32).clamp(shortest, LONGEST_REVIEW_PERIOD);
        self.review_at = now + period;
        self.early_review_at = now + period / 10;
        if !self.report.is_read {
            return;
        }
        self.find_confirmable(&rules.backlog, desired);
        self.report_stale_rules(rules, desired, now);
        self.report_refused(rules, desired);
        self.report_overload(rules, answering, desired, now);
    }

    fn report_stale_rules(&mut self, rules: &RuleWork, desired: Desired, now: Instant) {
        let stale = review::stale(rules, desired, now);
        let (before, after) = (&self.report.overdue, &stale.overdue);
        let differing = before.keys().chain(after.keys()).filter(|key| before.get(key) != after.get(key));
        self.news.applications.extend(differing.cloned());
        self.report.stale = stale.addresses;
        self.report.overdue = stale.overdue;
        self.report.oldest_waiting = rules.backlog.entries().map(|(_, entry)| entry.cause.since).min();
    }

    fn report_refused(&mut self, rules: &RuleWork, desired: Desired) {
        let mut refused = review::obstructed(&self.obstacles, desired);
        refused.extend(review::failing(&self.report, rules, desired));
        for (application, problem) in refused.iter().filter(|(key, _)| !self.report.refused.contains_key(key)) {
            warn!(%application, reason = %problem.reason, "a pod cannot get its rules: {}", problem.message);
        }
        self.news.every_application |= refused != self.report.refused;
        self.report.refused = refused;
    }

    fn report_overload(&mut self, rules: &RuleWork, answering: Range<Instant>, desired: Desired, now: Instant) {
        let is_stated = self.report.advice.overload.is_some();
        let threshold = if is_stated { OVERLOADED_AFTER / 2 } else { OVERLOADED_AFTER };
        let is_serving = !rules.pacing.awaits_start_up && self.report.fault.is_none();
        let load = review::load(&self.report, &rules.backlog, desired, answering, threshold).filter(|_| is_serving);
        match &load {
            None if !is_stated => return,
            None => info!("replica is no longer overloaded"),
            Some(_) if is_stated && now - self.overload_stated_at < RESTATE_OVERLOAD => return,
            Some(Load { backlog: Overload { additions, removals, oldest_seconds }, .. }) => {
                warn!(additions, removals, oldest_seconds, "replica is overloaded");
            }
        }
        self.report.advice.overload = load.as_ref().map(|load| load.backlog);
        self.report.delayed = load.map(|load| load.delayed).unwrap_or_default();
        self.overload_stated_at = now;
        self.news.every_application = true;
    }
}

/// Returns the value that the address had.
fn set<T>(map: &mut BTreeMap<Ipv4Addr, T>, address: Ipv4Addr, value: Option<T>) -> Option<T> {
    match value {
        Some(value) => map.insert(address, value),
        None => map.remove(&address),
    }
}

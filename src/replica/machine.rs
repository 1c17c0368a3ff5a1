//! All that is decided about one replica. It does no I/O: events and the time go in, and actions come out.
//!
//! The driver calls it in this order, over and over:
//!
//! 1. `handle`, for each thing that has happened;
//! 2. `next`, until it returns nothing, starting each action and later handing its outcome to `handle`;
//! 3. `take_news`, and `report`, to tell the cluster;
//! 4. `wake_at`, to learn when to go on from 2 even if nothing happens.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
    time::{Duration, Instant},
};

use tracing::{debug, info, warn};

use super::{
    Desired, Job, Jobs, Settings, Ticket,
    connection::{Connection, RETRY, Unanswered},
    progress::Progress,
    reads::{Checked, Reads},
    routes::{Listing, RouteWork},
    rules::{Context, RuleWork, backlog::Wait, backoff::Backoff},
};
use crate::{
    model::{
        CnfChange, Key, Life, News, Problem, QuickCheck, Reading, Reason, Report, RouteReading, RouteTable, RouteWrite,
        Routes, Table, Term, Write,
    },
    plan::{Purpose, RouteSituation, RouteStep},
    text::joined,
};

/// One is under way at a time, but for a quick check, which runs beside the others.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Connect,
    Read,
    Write(Write),
    ReadRoutes { with_table: bool },
    WriteRoute(RouteWrite),
    QuickCheck { with_rules: bool },
}

/// How an action ended.
#[derive(Debug)]
pub enum Outcome {
    /// With whether the replica still uses credentials that its Secrets no longer hold.
    Connected(bool),
    Read(Reading),
    Written,
    Routes(RouteReading),
    Failed(Problem),
    QuickChecked(Option<QuickCheck>),
}

pub enum Event<'a> {
    Desire(&'a CnfChange),
    /// Removals were paused or resumed.
    Pause,
    Pod {
        life: Life,
        terminating: bool,
    },
    /// Nothing, while another process leads.
    Term(Option<Term>),
    SecretsChanged,
    Stop,
    Done(Outcome),
}

/// The one action that is under way.
struct Request {
    action: Action,
    /// Nothing, if the scheduler did not choose it.
    turn: Option<Ticket>,
    /// Of a write, for the log.
    purpose: Option<Purpose>,
    since: Instant,
    /// The replica has restarted or turned ready since, or another process has led.
    is_obsolete: bool,
}

impl Request {
    fn new(action: Action, now: Instant) -> Self {
        Self { action, turn: None, purpose: None, since: now, is_obsolete: false }
    }
}

pub struct Machine {
    pod: Key,
    settings: Settings,
    life: Life,
    term: Option<Term>,
    is_stopping: bool,
    request: Option<Request>,
    connection: Connection,
    reads: Reads,
    jobs: Jobs,
    rules: RuleWork,
    routes: RouteWork,
    progress: Progress,
}

impl Machine {
    pub fn new(pod: Key, address: IpAddr, settings: Settings, now: Instant) -> Self {
        Self {
            pod,
            life: Life::default(),
            term: None,
            is_stopping: false,
            request: None,
            connection: Connection::default(),
            reads: Reads::new(settings.check_interval, now),
            jobs: Jobs::default(),
            rules: RuleWork::new(address, settings.clone()),
            routes: RouteWork::default(),
            progress: Progress::new(now),
            settings,
        }
    }

    pub fn handle(&mut self, event: Event, desired: Desired, now: Instant) {
        match event {
            Event::Desire(change) => self.follow(change, desired, now),
            Event::Pause => self.with_rules(desired, now, |rules, context| rules.wake(Wait::RemovalsToResume, context)),
            Event::Pod { life, terminating } => self.follow_pod(life, terminating, now),
            Event::Term(term) => self.follow_term(term, now),
            Event::SecretsChanged => self.connection.note_new_secrets(),
            Event::Stop => self.is_stopping = true,
            Event::Done(Outcome::QuickChecked(found)) => self.finish_quick_check(found, desired, now),
            Event::Done(outcome) => self.finish(outcome, desired, now),
        }
        self.follow_routes(desired);
        self.report_fault();
    }

    pub fn next(&mut self, desired: Desired, now: Instant) -> Option<Action> {
        self.term?;
        if now >= self.progress.review_at() {
            self.review(desired, now);
        }
        let mut action = self.begin_quick_check(desired, now);
        if action.is_none() && self.request.is_none() {
            self.request = self.choose(desired, now);
            self.routes.let_reading_age();
            action = self.request.as_ref().map(|request| request.action.clone());
        }
        if let Some(action) = &action {
            self.begin(action);
        }
        self.report_fault();
        action
    }

    pub fn wake_at(&self, desired: Desired, now: Instant) -> Option<Instant> {
        self.term?;
        let has_backlog = !self.rules.backlog.is_empty();
        let is_busy = has_backlog || self.request.is_some() || self.reads.quick_check_since().is_some();
        let timers = [
            self.connection.retry_at(),
            Some(self.reads.periodic_reading_at()),
            self.quick_check_at(desired),
            self.routes.wake_at(),
            (is_busy || self.progress.has_unreviewed_news()).then(|| self.progress.review_at()),
            self.rules.pacing.rest_until.filter(|_| has_backlog),
        ];
        timers.into_iter().flatten().filter(|&at| at > now).min()
    }

    pub fn report(&self) -> &Report {
        self.progress.report()
    }

    pub fn take_news(&mut self) -> News {
        self.progress.take_news()
    }

    /// Whether ending now would cut a write short, or leave a lists-only CNF without its list.
    pub fn is_writing(&self) -> bool {
        let action = self.request.as_ref().map(|request| &request.action);
        matches!(action, Some(Action::Write(_) | Action::WriteRoute(_))) || self.rules.pacing.owes_list
    }

    /// Whether a reading has shown that nothing is left to do.
    pub fn is_settled(&self) -> bool {
        let report = self.report();
        let are_rules_done = report.is_read && report.unconfirmed.is_empty() && self.rules.backlog.is_empty();
        are_rules_done && report.declared.is_read && !report.declared.has_leftovers && !self.is_writing()
    }

    /// The addresses that a limit keeps from their rules.
    pub fn over_limit(&self) -> BTreeSet<Ipv4Addr> {
        self.rules.planner.over_limit()
    }

    /// Call on a new machine with another's `over_limit`, so that both replicas steer the same pods.
    pub fn put_last(&mut self, addresses: BTreeSet<Ipv4Addr>) {
        self.rules.planner.put_last(addresses);
    }

    fn with_rules<T>(
        &mut self,
        desired: Desired,
        now: Instant,
        work: impl FnOnce(&mut RuleWork, &mut Context) -> T,
    ) -> T {
        let is_fresh = self.reads.is_fresh(now);
        work(
            &mut self.rules,
            &mut Context { desired, now, is_fresh, jobs: &mut self.jobs, progress: &mut self.progress },
        )
    }

    // What has changed in the cluster.

    fn follow(&mut self, change: &CnfChange, desired: Desired, now: Instant) {
        if change.routes {
            self.connection.retry_now();
        }
        if !change.applications.is_empty() {
            self.progress.note_applications(&change.applications, desired);
            self.rules.dry_reading = None;
            // Pods do not hurry a retry, or their churn would defeat its delay.
            self.connection.retry_now();
        }
        // The first reading looks at every address anyway.
        if self.report().is_read || !self.rules.backlog.is_empty() {
            self.with_rules(desired, now, |rules, context| rules.follow(change, context));
        }
    }

    fn follow_routes(&mut self, desired: Desired) {
        let sight = desired.state.route_sight;
        let situation = RouteSituation {
            may_remove: !desired.is_paused() && !sight.is_frozen(),
            restores_others: self.settings.restore_routes && self.life.ready,
            knows_declared: sight.was_listed,
            is_dry_run: self.settings.dry_run,
        };
        let routes = &self.report().routes;
        let is_named = routes.pending.contains(&Table::WAN) || routes.table(Table::WAN).is_some();
        let listing = match self.report().is_read && self.rules.is_lists_only() {
            true => Listing::NoRouteApi,
            false if is_named => Listing::Available,
            false => Listing::Unavailable,
        };
        self.routes.follow(desired, situation, listing, &mut self.progress);
    }

    /// A restart loses the records and the session, and start-up flushes the rules before it ends.
    fn follow_pod(&mut self, life: Life, terminating: bool, now: Instant) {
        self.connection.is_terminating = terminating;
        self.rules.planner.set_replica_ready(life.ready);
        if life != self.life {
            self.connection.is_open &= life.restarts == self.life.restarts;
            self.life = life;
            self.start_over(now);
        }
    }

    /// Another leader may have written anything.
    fn follow_term(&mut self, term: Option<Term>, now: Instant) {
        if term != self.term {
            self.term = term;
            self.connection.is_open = false;
            self.rules.backlog.clear(&mut self.jobs);
            self.rules.pacing.owes_list = false;
            self.start_over(now);
        }
    }

    fn start_over(&mut self, now: Instant) {
        if let Some(request) = &mut self.request {
            request.is_obsolete = true;
        }
        self.connection.forget_failures();
        self.reads.start_over(now);
        self.rules.backoff = Backoff::default();
        self.rules.pacing.blocked = None;
        self.rules.dry_reading = None;
        self.routes.planner().start_over();
        self.progress.start_over();
    }

    // What to do next.

    /// The next request, by the first of these cases that holds.
    fn choose(&mut self, desired: Desired, now: Instant) -> Option<Request> {
        let write = |write, purpose| Request { purpose: Some(purpose), ..Request::new(Action::Write(write), now) };
        // No pod of a lists-only CNF has a rule until its list is made again, so that is done even while stopping.
        if let Some(list) = self.rules.take_owed_list(desired).filter(|_| self.connection.is_open) {
            return Some(write(list, Purpose::Steer));
        }
        if self.is_stopping || self.connection.retry_at().is_some_and(|at| now < at) {
            return None;
        }
        if !self.connection.is_open || self.reads.is_reading_required() {
            return Some(Request::new(if self.connection.is_open { Action::Read } else { Action::Connect }, now));
        }
        if let Some(write) = self.routes.write_after_reading(now) {
            return Some(Request::new(Action::WriteRoute(write), now));
        }
        if let Some(list) = self.rules.empty_list(desired, now).filter(|_| self.reads.is_fresh(now)) {
            return Some(write(list, Purpose::Tidy));
        }
        let is_readings_turn =
            self.wants_reading(now) && self.reads.may_go_first(now) && !self.jobs.is_interactive_due();
        if !is_readings_turn {
            if let Some(request) = self.take_turn(desired, now) {
                return Some(request);
            }
            self.progress.find_confirmable(&self.rules.backlog, desired);
        }
        if self.connection.has_new_secrets() {
            return Some(Request::new(Action::Connect, now));
        }
        self.wants_reading(now).then(|| Request::new(Action::Read, now))
    }

    fn wants_reading(&self, now: Instant) -> bool {
        now >= self.reads.periodic_reading_at() || self.progress.has_confirmable() || self.rules.awaits_reading(now)
    }

    /// The request of the job whose turn it is. A job that turns out to have none is requeued, and the next is asked.
    fn take_turn(&mut self, desired: Desired, now: Instant) -> Option<Request> {
        self.routes.schedule(&mut self.jobs, now);
        while self.rules.pacing.may_write(now) {
            let (job, ticket) = self.jobs.next()?;
            let (action, purpose) = match job {
                Job::Routes => match self.routes.next_step(now)? {
                    RouteStep::Read => (Action::ReadRoutes { with_table: !self.reads.cannot_list_routes() }, None),
                    RouteStep::Write(write) => (Action::WriteRoute(write), None),
                },
                Job::RulesOf(address) => {
                    let chosen = self.with_rules(desired, now, |rules, it| rules.take_turn(address, ticket.class, it));
                    let Some((write, purpose)) = chosen else { continue };
                    (Action::Write(write), Some(purpose))
                }
            };
            return Some(Request { turn: Some(ticket), purpose, ..Request::new(action, now) });
        }
        None
    }

    fn begin(&mut self, action: &Action) {
        debug!(?action, "starting");
        match action {
            Action::Connect => self.connection.begin_login(),
            Action::Write(write) if !self.settings.dry_run => {
                self.rules.planner.begin(write);
                self.reads.note_write(write);
            }
            _ => {}
        }
    }

    // How a request has ended.

    fn finish(&mut self, outcome: Outcome, desired: Desired, now: Instant) {
        let Some(Request { action, turn, purpose, since, is_obsolete }) = self.request.take() else { return };
        let took = now - since;
        self.jobs.end_turn(turn.as_ref(), took, !self.report().overdue.is_empty());
        if !matches!(outcome, Outcome::Failed(_)) {
            self.connection.note_answer(took);
        }
        match (action, outcome) {
            (Action::Write(write), Outcome::Failed(problem)) => self.fail_write(&write, problem, took, desired, now),
            (Action::Write(write), _) => self.confirm_write(&write, purpose, took, desired, now),
            _ if is_obsolete => {}
            (Action::Connect | Action::Read, Outcome::Failed(problem)) => self.fail(problem, desired, now),
            (_, Outcome::Connected(needs_restart)) => {
                self.connection.is_open = true;
                self.progress.set_needs_restart(needs_restart);
            }
            (_, Outcome::Read(reading)) => self.finish_reading(reading, took, desired, now),
            (_, Outcome::Routes(reading)) => self.finish_route_reading(reading, now),
            (Action::WriteRoute(write), outcome) => self.finish_route_write(write, outcome, now),
            (_, Outcome::Failed(problem)) => {
                debug!("cannot read the routes, and will try again: {}", problem.message);
                self.routes.planner().fail_to_read(problem, now);
            }
            (_, Outcome::Written | Outcome::QuickChecked(_)) => {}
        }
    }

    fn fail(&mut self, problem: Problem, desired: Desired, now: Instant) {
        // A Deployment that no application has named may be no CNF at all, so it is not pressed.
        let is_of_interest = desired.cnf.was_ever_named || self.rules.planner.has_records();
        self.connection.note_failure(problem, now + if is_of_interest { RETRY } else { self.settings.check_interval });
        self.reads.note_failure();
    }

    fn fail_write(&mut self, write: &Write, problem: Problem, took: Duration, desired: Desired, now: Instant) {
        self.rules.fail_write(write, &problem, took, now);
        self.reads.require_reading();
        // A replica that has answered, if only to refuse, is still there and knows us.
        if problem.reason != Reason::BadReply {
            self.fail(problem, desired, now);
        }
    }

    fn confirm_write(
        &mut self,
        write: &Write,
        purpose: Option<Purpose>,
        took: Duration,
        desired: Desired,
        now: Instant,
    ) {
        info!(
            application = %joined(self.rules.applications_of(write, desired), ","),
            replica = %self.pod,
            addresses = %joined(write.addresses(), ","),
            "{}: {}{write}",
            purpose.unwrap_or(Purpose::Tidy),
            if self.settings.dry_run { "would " } else { "" },
        );
        self.connection.note_success(now);
        if self.rules.is_lists_only() && self.term.is_some() {
            self.rules.pacing.note_write(write, took, now);
        }
        self.await_routes(write.added_table().filter(|table| table.is_for_uplinks()).into_iter().collect(), now);
        self.with_rules(desired, now, |rules, context| rules.confirm_write(write, context));
    }

    fn finish_reading(&mut self, reading: Reading, took: Duration, desired: Desired, now: Instant) {
        let seems_lost = |reading: &Reading| !self.settings.dry_run && self.rules.planner.seems_lost(reading);
        let Some(reading) = self.reads.finish_reading(reading, seems_lost, took, now) else { return };
        self.connection.note_success(now);
        let is_first = !self.report().is_read;
        if is_first {
            self.progress.note_first_reading(desired);
        }
        let drift = self.with_rules(desired, now, |rules, context| rules.observe(reading, context));
        let lost = drift.lost_rules.len() + drift.lost_records.len();
        if lost > 0 {
            self.settings.counters.repairs.inc_by(lost as u64);
            self.reads.note_lost_rules();
            self.progress.note_drift(&drift, desired);
        }
        let may_be_starting = self.rules.is_lists_only() && !self.life.ready && !self.rules.planner.has_records();
        self.rules.pacing.awaits_start_up = may_be_starting && (is_first || self.rules.pacing.awaits_start_up);
        if is_first && self.has_quick_checks() {
            self.progress.note_routes_unread();
        }
        self.await_routes(self.rules.planner.tables(), now);
        self.progress.advise(&self.rules.planner, desired, self.settings.dry_run);
        let has_confirmed = self.progress.confirm(&self.rules, desired, now);
        if self.settings.dry_run && has_confirmed && self.is_settled() {
            info!("nothing more would be written");
        }
    }

    fn finish_route_reading(&mut self, mut reading: RouteReading, now: Instant) {
        // Some CNFs leave an empty table out, which a quick check has then found out.
        let known_empty = self.report().routes.table(Table::WAN).filter(|table| table.routes().is_empty());
        reading.table = reading.table.or_else(|| known_empty.cloned());
        match &reading.table {
            Some(table) => self.progress.set_wan_routes(table),
            // The rules may have been flushed.
            None if self.report().routes.table(Table::WAN).is_some() => self.reads.hurry_quick_check(now),
            None => {}
        }
        for record in self.routes.planner().observe(reading, now) {
            self.progress.note_restored_route(record);
        }
    }

    fn finish_route_write(&mut self, write: RouteWrite, outcome: Outcome, now: Instant) {
        let failure = if let Outcome::Failed(problem) = outcome { Some(problem) } else { None };
        // The report tells of a route that keeps failing, so the log need not tell of each try.
        let is_retry = self.report().declared.is_failing(write.route().destination);
        match &failure {
            _ if is_retry => debug!("route: {write}, again"),
            Some(problem) => warn!("route: cannot {write}, and will try again: {}", problem.message),
            None => info!(replica = %self.pod, "route: {}{write}", if self.settings.dry_run { "would " } else { "" }),
        }
        self.routes.finish_write(write, failure, now);
    }

    // Quick checks, which run beside the other requests.

    fn has_quick_checks(&self) -> bool {
        self.report().is_read && !self.rules.is_lists_only() && !self.settings.dry_run
    }

    fn quick_check_at(&self, desired: Desired) -> Option<Instant> {
        let is_possible = self.has_quick_checks() && self.connection.is_open && !self.is_stopping;
        let is_of_use = !desired.cnf.applications.is_empty()
            || !desired.cnf.routes.resources.is_empty()
            || self.rules.planner.wants_tables();
        self.reads.quick_check_at().filter(|_| is_possible && is_of_use)
    }

    fn begin_quick_check(&mut self, desired: Desired, now: Instant) -> Option<Action> {
        self.quick_check_at(desired).filter(|&at| at <= now)?;
        let in_flight = match self.request.as_ref().map(|request| &request.action) {
            Some(Action::Write(write)) => Some(write),
            // The CNF runs three handlers at once, and a full reading takes them all.
            Some(Action::Read | Action::Connect) => return None,
            _ => None,
        };
        Some(Action::QuickCheck { with_rules: self.reads.begin_quick_check(in_flight, &self.rules.planner, now) })
    }

    fn finish_quick_check(&mut self, found: Option<QuickCheck>, desired: Desired, now: Instant) {
        let is_writing_route = matches!(self.request, Some(Request { action: Action::WriteRoute(_), .. }));
        let has_written_route =
            self.reads.quick_check_since().is_some_and(|since| self.routes.has_written_since(since));
        let checked = self.reads.finish_quick_check(found, &self.rules.planner, now);
        if !matches!(checked, Checked::Nothing) && self.request.is_none() && !self.connection.has_failed() {
            self.connection.note_success(now);
        }
        let Checked::Routes(mut routes) = checked else { return };
        let of_wan = routes.as_mut().and_then(|tables| tables.get_mut(&Table::WAN));
        match (of_wan, self.progress.report().routes.table(Table::WAN)) {
            // The listing may be from before that write, and the planner reads the table back anyway.
            (Some(listed), Some(known)) if is_writing_route || has_written_route => listed.clone_from(known),
            (listed, _) => self.routes.planner().notice(listed.map(|table: &mut RouteTable| &*table), now),
        }
        self.observe_routes(routes, desired, now);
    }

    fn observe_routes(&mut self, routes: Option<Routes>, desired: Desired, now: Instant) {
        if self.rules.planner.learn_tables(routes.iter().flat_map(Routes::keys).copied().collect()) {
            self.reads.require_reading();
        }
        self.progress.set_routes(routes, self.rules.planner.tables(), &desired.state.policy.routing_tables);
        if !self.report().routes.pending.is_empty() {
            self.reads.hurry_quick_check(now);
        }
    }

    /// Has gates wait for the routes of these tables, and asks for them at once, unless they are known.
    fn await_routes(&mut self, tables: BTreeSet<Table>, now: Instant) {
        if self.has_quick_checks() && !self.reads.cannot_list_routes() && self.progress.await_routes(tables) {
            self.reads.hurry_quick_check(now);
        }
    }

    // The report.

    fn review(&mut self, desired: Desired, now: Instant) {
        if let Some(Request { action, since, .. }) = &self.request {
            let request = match action {
                Action::Write(write) => Unanswered::Write { addresses: write.addresses().len() },
                _ => Unanswered::Read,
            };
            self.connection.check_silence(request, now - *since);
        }
        if let Some(since) = self.reads.quick_check_since() {
            self.connection.check_silence(Unanswered::QuickCheck, now - since);
        }
        if self.report().is_read {
            self.with_rules(desired, now, |rules, context| rules.wake(Wait::Backoff, context));
        }
        let answering_since = self.connection.working_since().unwrap_or(now);
        let answering_until = self.request.as_ref().map_or(now, |request| request.since);
        self.progress.review(&self.rules, answering_since..answering_until, desired, now);
    }

    fn report_fault(&mut self) {
        let blocked = || self.rules.pacing.blocked.map(|why| Problem::new(Reason::ListBlocked, why.to_string()));
        self.progress.set_fault(self.connection.fault().cloned().or_else(blocked));
    }
}

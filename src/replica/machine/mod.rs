//! All that is decided about one replica: events and the time go in, and actions come out.

mod backlog;
mod backoff;
mod choice;
mod filing;
mod quick_check;
mod readings;
mod review;
mod routes;
mod schedule;
mod shares;

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use ipnet::Ipv4Net;
use tracing::{debug, info, warn};

use self::{
    backlog::{Backlog, Class},
    backoff::Backoff,
    quick_check::QuickChecks,
    schedule::Schedule,
    shares::Shares,
};
use crate::{
    model::{
        Cnf, CnfChange, Counters, DesiredState, Key, Life, News, Problem, QuickCheck, Reading, Reason, Report,
        RouteRecord, Term, Write,
    },
    plan::{Blocked, Purpose, RoutePlanner, RulePlanner},
};

/// Fixed, so that a replica is caught up soon after its return however long it was away.
const RETRY: Duration = Duration::from_secs(1);
/// A request that takes longer than these shows in status, but is still waited for.
const WRITE_PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_PER_ADDRESS: Duration = Duration::from_millis(10);
const READ_PATIENCE: Duration = Duration::from_secs(10);
/// A terminating replica that does not answer is soon taken for gone.
const TERMINATING_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Settings {
    pub check_interval: Duration,
    /// Rules of no known owner are removed where their address is in these.
    pub prune: Vec<Ipv4Net>,
    pub restore_routes: bool,
    pub dry_run: bool,
    pub counters: Arc<Counters>,
}

/// The desired state, as it concerns this replica.
#[derive(Clone, Copy)]
pub struct Desired<'a> {
    pub state: &'a DesiredState,
    pub cnf: &'a Cnf,
}

impl Desired<'_> {
    fn is_paused(self) -> bool {
        !self.state.pauses.is_empty()
    }
}

/// One is under way at a time, but for a quick check, which runs beside the others.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Connect,
    Read,
    Write(Write),
    ReadRouteRecords,
    PutRoute(RouteRecord),
    QuickCheck { with_rules: bool },
}

/// How an action ended.
#[derive(Debug)]
pub enum Outcome {
    /// With whether the replica still uses credentials that its Secrets no longer hold.
    Connected(bool),
    Read(Reading),
    Written,
    RouteRecords(Vec<RouteRecord>),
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

struct Request {
    action: Action,
    /// For a write, the class that it was taken from and its purpose.
    work: Option<(Class, Purpose)>,
    since: Instant,
    /// The replica has restarted or turned ready since, or another process has led.
    is_obsolete: bool,
}

pub struct Machine {
    pod: Key,
    settings: Settings,
    life: Life,
    terminating: bool,
    term: Option<Term>,
    is_stopping: bool,
    link: Link,
    request: Option<Request>,
    planner: RulePlanner,
    backlog: Backlog,
    shares: Shares,
    backoff: Backoff,
    schedule: Schedule,
    quick_checks: QuickChecks,
    routes: RoutePlanner,
    has_just_put_route: bool,
    evidence: readings::Evidence,
    pacing: choice::Pacing,
    review: review::Review,
    report: Report,
    news: News,
}

/// How the conversation with the replica stands.
#[derive(Default)]
struct Link {
    is_open: bool,
    has_new_secrets: bool,
    failures: u32,
    working_since: Option<Instant>,
    retry_at: Option<Instant>,
    fault: Option<Problem>,
    blocked: Option<Blocked>,
}

impl Machine {
    pub fn new(pod: Key, address: IpAddr, settings: Settings, now: Instant) -> Self {
        Self {
            pod,
            life: Life::default(),
            terminating: false,
            term: None,
            is_stopping: false,
            link: Link::default(),
            request: None,
            planner: RulePlanner::new(address, settings.prune.clone()),
            backlog: Backlog::default(),
            shares: Shares::default(),
            backoff: Backoff::default(),
            schedule: Schedule::new(settings.check_interval, now),
            quick_checks: QuickChecks::new(now),
            routes: RoutePlanner::default(),
            has_just_put_route: false,
            evidence: readings::Evidence::default(),
            pacing: choice::Pacing::new(now),
            review: review::Review::new(now),
            report: Report::default(),
            news: News::default(),
            settings,
        }
    }

    pub fn report(&self) -> &Report {
        &self.report
    }

    pub fn take_news(&mut self) -> News {
        std::mem::take(&mut self.news)
    }

    /// Whether ending now would cut a write short, or leave a lists-only CNF without its list.
    pub fn is_writing(&self) -> bool {
        let action = self.request.as_ref().map(|request| &request.action);
        matches!(action, Some(Action::Write(_) | Action::PutRoute(_))) || self.pacing.owes_list
    }

    /// Whether a reading has shown that nothing is left to do.
    pub fn is_settled(&self) -> bool {
        self.report.is_read && self.report.unconfirmed.is_empty() && self.backlog.is_empty() && !self.is_writing()
    }

    pub fn handle(&mut self, event: Event, desired: Desired, now: Instant) {
        match event {
            Event::Desire(change) => self.follow(change, desired, now),
            Event::Pause => self.requeue_class(Class::Paused, desired, now),
            Event::Pod { life, terminating } => {
                self.terminating = terminating;
                self.planner.set_ready(life.ready);
                if life != self.life {
                    // A restart loses the records and the session, and start-up flushes the rules before it ends.
                    self.link.is_open &= life.restarts == self.life.restarts;
                    self.life = life;
                    self.start_over(now);
                }
            }
            // Another leader may have written anything.
            Event::Term(term) if term != self.term => {
                (self.term, self.link.is_open, self.backlog) = (term, false, Backlog::default());
                self.pacing.owes_list = false;
                self.start_over(now);
            }
            Event::Term(_) => {}
            Event::SecretsChanged => (self.link.has_new_secrets, self.link.retry_at) = (true, None),
            Event::Stop => self.is_stopping = true,
            Event::Done(Outcome::QuickChecked(quick_check)) => self.finish_quick_check(quick_check, now),
            Event::Done(outcome) => self.finish(outcome, desired, now),
        }
        self.publish_fault();
    }

    /// Call until it returns nothing, after each event and at `wake_at`.
    pub fn next(&mut self, desired: Desired, now: Instant) -> Option<Action> {
        self.term?;
        self.review(desired, now);
        if let Some(quick_check) = self.start_quick_check(desired, now) {
            return Some(quick_check);
        }
        let action = self.request.is_none().then(|| self.choose(desired, now)).flatten();
        if let Some((action, work)) = &action {
            debug!(?action, "starting");
            self.request = Some(Request { action: action.clone(), work: *work, since: now, is_obsolete: false });
        }
        self.publish_fault();
        action.map(|(action, _)| action)
    }

    /// When `next` may have something new to say with no event.
    pub fn wake_at(&self, desired: Desired, now: Instant) -> Option<Instant> {
        self.term?;
        let timers = [
            self.link.retry_at,
            Some(self.schedule.check_at()),
            self.review_at(),
            self.quick_check_at(desired),
            Some(self.pacing.rest_until).filter(|_| !self.backlog.is_empty()),
        ];
        timers.into_iter().flatten().filter(|&at| at > now).min()
    }

    fn start_over(&mut self, now: Instant) {
        self.request.iter_mut().for_each(|request| request.is_obsolete = true);
        self.link = Link { is_open: self.link.is_open, ..Link::default() };
        self.backoff = Backoff::default();
        self.evidence.first_listing = None;
        self.schedule.distrust();
        self.quick_checks.start_over(now);
        let (unconfirmed, advice) =
            (std::mem::take(&mut self.report.unconfirmed), std::mem::take(&mut self.report.advice));
        self.report = Report { unconfirmed, ..Report::default() };
        self.report.advice.needs_restart = advice.needs_restart;
        self.news.every_application = true;
    }

    fn finish(&mut self, outcome: Outcome, desired: Desired, now: Instant) {
        let Some(Request { action, work, since, is_obsolete }) = self.request.take() else { return };
        let took = now - since;
        self.shares.charge(work.map(|(class, _)| class), took, &self.backlog, !self.report.overdue.is_empty());
        if !matches!(outcome, Outcome::Failed(_)) {
            self.schedule.note_answer(took);
        }
        match (action, outcome) {
            (Action::Write(write), Outcome::Failed(problem)) => self.fail_write(&write, problem, took, desired, now),
            (Action::Write(write), _) => self.confirm_write(&write, work, took, desired, now),
            _ if is_obsolete => self.routes.abandon_round(),
            (Action::Connect, Outcome::Connected(needs_restart)) => {
                self.link.is_open = true;
                let advice = &mut self.report.advice;
                self.news.every_application |=
                    std::mem::replace(&mut advice.needs_restart, needs_restart) != needs_restart;
            }
            (Action::Read, Outcome::Read(reading)) => self.finish_reading(reading, took, desired, now),
            (Action::Connect | Action::Read, Outcome::Failed(problem)) => self.fail(problem, desired, now),
            (action, outcome) => self.finish_route_step(action, outcome, now),
        }
    }

    /// A first failure is most often an expired login or a closed connection, so it is retried at once and in silence.
    fn fail(&mut self, problem: Problem, desired: Desired, now: Instant) {
        debug!(reason = %problem.reason, "{}", problem.message);
        self.schedule.distrust();
        self.evidence.first_listing = None;
        self.link.is_open = false;
        self.link.failures += 1;
        if self.link.failures > 1 {
            let is_of_interest = desired.cnf.was_ever_named || self.planner.has_records();
            self.link.retry_at = Some(now + if is_of_interest { RETRY } else { self.settings.check_interval });
            // These two can be worded anew on each attempt, and status should not follow that.
            let may_be_reworded = matches!(problem.reason, Reason::Unreachable | Reason::BadReply);
            self.link.fault.take_if(|fault| fault.reason != problem.reason || !may_be_reworded);
            self.link.fault.get_or_insert(problem);
        }
    }

    fn note_success(&mut self, now: Instant) {
        self.link.working_since.take_if(|_| self.link.fault.is_some());
        self.link.working_since.get_or_insert(now);
        (self.link.failures, self.link.retry_at, self.link.fault) = (0, None, None);
    }

    /// Says that the replica is silent, while the request goes on: hanging up would leave a write half done.
    fn check_patience(&mut self, now: Instant) {
        let slowest = self.schedule.slowest_answer() * 3;
        let patience = |action: &Action| match action {
            _ if self.terminating => TERMINATING_PATIENCE,
            Action::Write(write) => {
                (WRITE_PATIENCE + PATIENCE_PER_ADDRESS * write.addresses().len() as u32).max(slowest)
            }
            _ => READ_PATIENCE.max(slowest),
        };
        let is_late = self.request.as_ref().is_some_and(|request| now - request.since > patience(&request.action))
            || self.quick_checks.since().is_some_and(|since| now - since > READ_PATIENCE.max(slowest) * 2);
        if is_late {
            let message = "it does not answer; check the pod, and any NetworkPolicy between it and the controller";
            self.link.fault.get_or_insert_with(|| Problem::new(Reason::Unreachable, message));
        }
    }

    fn publish_fault(&mut self) {
        let blocked = || self.link.blocked.map(|why| Problem::new(Reason::ListBlocked, why.to_string()));
        let fault = self.link.fault.clone().or_else(blocked);
        if fault != self.report.fault {
            match &fault {
                Some(fault) => warn!(reason = %fault.reason, "replica is failing: {}", fault.message),
                None => info!("replica has recovered"),
            }
            self.report.fault = fault;
            self.news.every_application = true;
        }
    }
}

//! The loop that keeps one replica equal to its CNF's goal.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tracing::{info, warn};

use super::{
    Context, News, adviser::Adviser, journal::Journal, keyring::Keyring, reporter::Reporter, schedule::Schedule,
};
use crate::{
    api::Reason,
    cluster::Term,
    cnf::Session,
    index::{Goal, Identity, Life, Problem},
    plan::{Generation, Next, Planner, Purpose, Snapshot, Write},
};

/// Fixed, so that a replica is caught up soon after its return however long it was away.
const RETRY: Duration = Duration::from_secs(1);
/// This many readings that lack what was just written, with no rest between them, are no coincidence.
const FUTILE_ROUNDS: u32 = 3;

/// Ends when the replica is gone or the process stops, and never in the middle of a write.
pub async fn run(context: Arc<Context>, identity: Identity, goal: watch::Receiver<Goal>) {
    let (keyring, fetch_secrets) = Keyring::new(context.clone(), identity.clone());
    let journal = Journal::from_now(&goal.borrow());
    let mut worker = Worker {
        planner: Planner::new(context.prune.clone()),
        schedule: Schedule::new(context.check_interval),
        replica: Reporter { context: context.clone(), identity, life: Life::default() },
        context,
        goal,
        keyring,
        journal,
        session: None,
        term: None,
        read_at_epoch: None,
        settled: 0,
        failures: 0,
        futile_rounds: 0,
        adviser: Adviser::default(),
        awaits_start_up: false,
        dry_reading: None,
    };
    tokio::select! {
        () = worker.run() => {}
        () = fetch_secrets => {}
    }
    worker.context.reports.withdraw(&worker.replica.identity);
}

struct Worker {
    context: Arc<Context>,
    replica: Reporter,
    goal: watch::Receiver<Goal>,
    keyring: Keyring,
    planner: Planner,
    journal: Journal,
    schedule: Schedule,
    session: Option<Arc<Session>>,
    term: Option<Term>,
    /// The goal's epoch when the replica was last read. With none, belief is not to be trusted.
    read_at_epoch: Option<u64>,
    settled: u64,
    failures: u32,
    futile_rounds: u32,
    adviser: Adviser,
    /// A CNF that does not show its kernel would lose an early write to its start-up unseen.
    awaits_start_up: bool,
    /// In a dry run, a reading that shows nothing new must not undo the writes that were imagined.
    dry_reading: Option<(u64, Snapshot)>,
}

impl Worker {
    async fn run(&mut self) {
        let mut leadership = self.context.leadership.clone();
        while let Some(life) = self.present_life().filter(|_| !leadership.is_stopping()) {
            self.notice(life, leadership.term());
            let pause = match self.term {
                None => Some(Instant::now() + self.context.check_interval),
                Some(_) => self.step().await.unwrap_or_else(|fault| self.fail(fault)),
            };
            let Some(until) = pause else { continue };
            let (mut goal, epoch) = (self.goal.clone(), self.goal.borrow().epoch);
            // Pods must not hurry the retries, but an application or the replica itself may.
            let can_wait = |goal: &Goal| {
                self.read_at_epoch.is_none()
                    && goal.epoch == epoch
                    && life_in(goal, &self.replica.identity) == Some(life)
            };
            let news = async { while goal.changed().await.is_ok() && can_wait(&goal.borrow()) {} };
            tokio::select! {
                () = news => {}
                () = sleep_until(until) => {}
                () = leadership.changed() => {}
                () = self.keyring.changed() => {}
            }
            self.planner.age();
        }
    }

    fn present_life(&self) -> Option<Life> {
        self.goal.has_changed().ok()?;
        life_in(&self.goal.borrow(), &self.replica.identity)
    }

    /// A restart loses the records and flushes the rules, and another leader may have written anything.
    fn notice(&mut self, life: Life, term: Option<Term>) {
        if life.restarts != self.replica.life.restarts || term != self.term {
            self.session = None;
        }
        if life != self.replica.life || term != self.term {
            self.context.reports.withdraw(&self.replica.identity);
            (self.replica.life, self.term, self.read_at_epoch) = (life, term, None);
            (self.settled, self.futile_rounds) = (0, 0);
        }
    }

    /// Makes one request or none. Returns until when there is nothing more to do.
    async fn step(&mut self) -> Result<Option<Instant>, Problem> {
        let Some(session) = self.session.clone() else {
            self.session = Some(Arc::new(self.replica.reading(self.keyring.open()).await?));
            return Ok(None);
        };
        let Some(read_at_epoch) = self.read_at_epoch else { return self.check(&session).await.map(|()| None) };
        let (next, epoch) = self.plan();
        let is_confirmed = read_at_epoch == epoch && !self.schedule.has_unread_writes();
        match next {
            Next::Write(write, purpose @ Purpose::Steer) => self.write(&session, write, purpose).await?,
            _ if self.schedule.is_check_due() => self.check(&session).await?,
            Next::Write(write, purpose) => self.write(&session, write, purpose).await?,
            Next::Read if self.context.dry_run => self.planner.trust(),
            Next::Read => self.check(&session).await?,
            _ if self.settled < epoch && !is_confirmed => self.check(&session).await?,
            _ if self.keyring.has_untried() => self.session = None,
            _ if self.schedule.take_routes_if_due() => self.read_routes(&session).await,
            idle => {
                self.rest(&idle, is_confirmed.then_some(epoch));
                return Ok(Some(self.schedule.next_read()));
            }
        }
        Ok(None)
    }

    fn plan(&mut self) -> (Next, u64) {
        let goal = self.goal.borrow_and_update();
        match self.journal.catch_up(&goal) {
            Some(changed) => {
                self.replica.publish(&self.planner, &goal, &changed);
                self.planner.reconsider(changed);
            }
            None => {
                self.replica.publish_all(&self.planner, &goal);
                self.planner.reconsider_all(&goal.wanted);
            }
        }
        (if self.awaits_start_up { Next::Paused } else { self.planner.next(&goal.wanted) }, goal.epoch)
    }

    async fn write(&mut self, session: &Session, write: Write, purpose: Purpose) -> Result<(), Problem> {
        if self.context.dry_run {
            self.planner.assume(&write);
        } else {
            if self.context.leadership.term() != self.term {
                return Ok(());
            }
            self.planner.begin(&write);
            let request = self.replica.patiently(session.write(&write), write.addresses().len());
            let Some(outcome) = self.context.leadership.while_sole_writer(request).await else {
                self.read_at_epoch = None;
                return Ok(());
            };
            outcome?;
            self.planner.confirm(&write);
            self.schedule.wrote();
            self.recover();
            self.replica.publish(&self.planner, &self.goal.borrow(), write.addresses());
        }
        self.journal.record(&self.context, &self.replica.identity, &write, purpose);
        Ok(())
    }

    async fn check(&mut self, session: &Session) -> Result<(), Problem> {
        let epoch = self.goal.borrow().epoch;
        let mut snapshot = self.replica.reading(async { Ok(session.read().await?) }).await?;
        snapshot.disregard(self.replica.identity.address);
        let follows_writes = self.schedule.has_unread_writes() && self.read_at_epoch.is_some();
        let is_first = self.read_at_epoch.replace(epoch).is_none();
        self.schedule.checked();
        if self.context.dry_run {
            let reading = Some((epoch, snapshot.clone()));
            if std::mem::replace(&mut self.dry_reading, reading) == self.dry_reading && !is_first {
                return Ok(());
            }
        }
        let has_rules = !snapshot.rules.is_empty();
        let drift = self.observe(snapshot);
        let is_blind = self.planner.generation() == Generation::ListsOnly;
        self.awaits_start_up =
            is_blind && !self.replica.life.ready && !self.planner.has_records() && (is_first || self.awaits_start_up);
        if is_first || drift {
            self.schedule.set_repairing(true);
        }
        let was_futile = follows_writes && drift;
        self.futile_rounds += u32::from(was_futile);
        if has_rules && !self.adviser.has_read_routes {
            // At once, or a restart would write status without the advice and again with it.
            self.read_routes(session).await;
            self.planner.age();
        }
        self.adviser.publish(&self.keyring, &self.replica);
        self.replica.publish_all(&self.planner, &self.goal.borrow());
        if was_futile && self.futile_rounds >= FUTILE_ROUNDS {
            let message = "it confirms writes that do not show when it is read again; check the CNF's log, and that \
                           its container may run `ip rule` (NET_ADMIN)";
            return Err(Problem::new(Reason::WritesHaveNoEffect, message));
        }
        Ok(())
    }

    /// Returns whether the replica differs from what was believed.
    fn observe(&mut self, snapshot: Snapshot) -> bool {
        let (index, goal, replica) = (self.context.index.lock(), self.goal.borrow(), &self.replica.identity);
        let drift = self.planner.observe(snapshot, &goal.wanted, |list| index.claim(&replica.deployment, list));
        self.planner.own(index.leaving_members(&replica.deployment));
        if drift.lost > 0 && !self.context.dry_run {
            warn!(replica = %replica.pod, "{} addresses have lost their rule or record; repairing", drift.lost);
            self.context.metrics.repairs.inc_by(drift.lost as u64);
        }
        self.adviser.note_reading(&self.planner, &goal.wanted, &self.replica);
        drift.lost + drift.undeleted > 0
    }

    async fn read_routes(&mut self, session: &Session) {
        let steers_any = self.goal.borrow().wanted.addresses().any(|address| self.planner.steers(address));
        self.adviser.read_routes(session, steers_any).await;
    }

    fn rest(&mut self, idle: &Next, confirmed_epoch: Option<u64>) {
        self.journal.rest();
        self.adviser.publish(&self.keyring, &self.replica);
        if confirmed_epoch.is_some() {
            self.futile_rounds = 0;
            self.schedule.set_repairing(false);
        }
        match idle {
            Next::Blocked(why) => self.replica.set_fault(Some(Problem::new(Reason::ListBlocked, why.to_string()))),
            _ => self.recover(),
        }
        let has_nothing_to_remove = *idle == Next::Rest || !self.planner.has_records();
        if let Some(epoch) = confirmed_epoch.filter(|&epoch| epoch > self.settled && has_nothing_to_remove) {
            self.settled = epoch;
            if self.context.dry_run {
                info!(replica = %self.replica.identity.pod, "nothing more would be written");
            }
            self.replica.update(|report| {
                report.settled = epoch;
                Some(News::Progress)
            });
        }
    }

    fn recover(&mut self) {
        self.failures = 0;
        if self.futile_rounds < FUTILE_ROUNDS {
            self.replica.set_fault(None);
        }
    }

    /// A first failure is most often an expired login or a closed connection, so it is retried at once and in silence.
    fn fail(&mut self, fault: Problem) -> Option<Instant> {
        (self.session, self.read_at_epoch) = (None, None);
        self.failures += 1;
        if self.failures == 1 && fault.reason != Reason::WritesHaveNoEffect || self.context.leadership.is_stopping() {
            return None;
        }
        self.replica.set_fault(Some(fault));
        // A Deployment that has a purpose but that no application has named may be no CNF of ours at all.
        let is_of_interest = self.goal.borrow().was_ever_named || self.planner.has_records();
        Some(Instant::now() + if is_of_interest { RETRY } else { self.context.check_interval })
    }
}

fn life_in(goal: &Goal, identity: &Identity) -> Option<Life> {
    goal.replicas.iter().find(|replica| replica.identity == *identity).map(|replica| replica.life)
}

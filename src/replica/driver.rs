//! Carries out one machine's actions, each as a task that sends its outcome back. Decides nothing.

use std::{sync::Arc, time::Instant};

use tokio::{sync::mpsc, task::JoinSet};
use tracing::{Instrument, Span, info_span};

use super::{
    Desired, Environment,
    keyring::Keyring,
    machine::{Action, Event, Machine, Outcome},
};
use crate::{
    cnf::{Endpoint, Session},
    model::{Identity, Problem, Reason},
};

/// What a driver's tasks send back.
pub enum Message {
    Connected(Arc<Session>, bool),
    Done(Outcome),
    SecretsChanged,
}

pub struct Driver {
    pub identity: Identity,
    pub machine: Machine,
    pub wake_at: Option<Instant>,
    environment: Arc<Environment>,
    endpoint: Arc<Endpoint>,
    keyring: Arc<Keyring>,
    session: Option<Arc<Session>>,
    outbox: Outbox,
    /// Dropping these ends them, so a driver is kept for as long as its machine is writing.
    tasks: JoinSet<()>,
    span: Span,
}

/// Sends a message with the number of the driver that it is for.
#[derive(Clone)]
pub struct Outbox(pub u64, pub mpsc::UnboundedSender<(u64, Message)>);

impl Outbox {
    fn send(&self, message: Message) {
        // The receiver goes only as the process ends.
        let _ = self.1.send((self.0, message));
    }
}

impl Driver {
    pub fn new(identity: Identity, environment: Arc<Environment>, outbox: Outbox) -> Self {
        let keyring = Arc::<Keyring>::default();
        let read = environment.read_secrets.clone();
        let interval = environment.settings.check_interval;
        let following = keyring.clone();
        let replica = identity.clone();
        let changes = outbox.clone();
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            following.follow(read, replica, interval, || changes.send(Message::SecretsChanged)).await
        });
        Self {
            machine: Machine::new(identity.pod.clone(), identity.address, environment.settings.clone(), Instant::now()),
            wake_at: None,
            endpoint: Arc::new(environment.dialling.endpoint(identity.address, identity.pod.namespace())),
            span: info_span!("replica", pod = %identity.pod, address = %identity.address),
            session: None,
            identity,
            environment,
            keyring,
            outbox,
            tasks,
        }
    }

    pub fn handle(&mut self, event: Event, desired: Desired) {
        self.span.in_scope(|| self.machine.handle(event, desired, Instant::now()));
    }

    pub fn receive(&mut self, message: Message, desired: Desired) {
        let event = match message {
            Message::Connected(session, needs_restart) => {
                self.session = Some(session);
                Event::Done(Outcome::Connected(needs_restart))
            }
            Message::Done(outcome) => Event::Done(outcome),
            Message::SecretsChanged => Event::SecretsChanged,
        };
        self.handle(event, desired);
    }

    /// Starts whatever the machine wants done now.
    pub fn act(&mut self, desired: Desired) {
        // While the process stops it has no term, and yet may finish what it has begun.
        let leadership = &self.environment.leadership;
        let event = if leadership.is_stopping() { Event::Stop } else { Event::Term(leadership.term()) };
        self.handle(event, desired);
        let now = Instant::now();
        let span = self.span.clone();
        while let Some(action) = span.in_scope(|| self.machine.next(desired, now)) {
            let request = self.perform(action);
            let outbox = self.outbox.clone();
            self.tasks.spawn(async move { outbox.send(request.await) }.instrument(span.clone()));
        }
        while self.tasks.try_join_next().is_some() {}
        self.wake_at = self.machine.wake_at(desired, now);
    }

    fn perform(&self, action: Action) -> impl Future<Output = Message> + use<> {
        let environment = self.environment.clone();
        let session = self.session.clone();
        let keyring = self.keyring.clone();
        let endpoint = self.endpoint.clone();
        async move {
            let leadership = &environment.leadership;
            let as_leader = |sent: Option<Result<(), _>>| match sent {
                Some(outcome) => outcome.map(|()| Outcome::Written).map_err(Problem::from),
                None => Err(Problem::new(Reason::Unreachable, "the write was dropped, since another process may lead")),
            };
            let outcome = match (action, session) {
                (Action::Connect, _) | (_, None) => match keyring.open(&endpoint, &environment.settings.counters).await
                {
                    Ok((session, needs_restart)) => return Message::Connected(Arc::new(session), needs_restart),
                    Err(problem) => Err(problem),
                },
                (Action::Write(_) | Action::WriteRoute(_), _) if environment.settings.dry_run => Ok(Outcome::Written),
                (Action::Write(write), Some(it)) => as_leader(leadership.while_sole_writer(it.write(&write)).await),
                (Action::WriteRoute(write), Some(it)) => {
                    as_leader(leadership.while_sole_writer(it.write_route(&write)).await)
                }
                (Action::Read, Some(it)) => it.read().await.map(Outcome::Read).map_err(Problem::from),
                (Action::ReadRoutes { with_table }, Some(it)) => {
                    it.read_routes(with_table).await.map(Outcome::Routes).map_err(Problem::from)
                }
                (Action::QuickCheck { with_rules }, Some(it)) => {
                    Ok(Outcome::QuickChecked(it.quick_check(with_rules).await.ok()))
                }
            };
            Message::Done(outcome.unwrap_or_else(Outcome::Failed))
        }
    }
}

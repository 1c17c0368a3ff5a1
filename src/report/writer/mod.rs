//! Looks at each object that a change may concern, and sends what differs from what is stored.
//!
//! `concerns` says which objects those are, and `queue` whose turn it is. `applications`, `pods` and `outbox` each give
//! the next write for one kind of object, and are told how it ended. This file runs the writes.

mod applications;
mod concerns;
mod outbox;
mod pods;
mod queue;

use std::time::{Duration, Instant};

use kube::Client;
use tokio::task::JoinSet;
use tracing::{Instrument, debug, info_span, warn};

use self::{
    applications::Applications,
    outbox::Outbox,
    pods::Pods,
    queue::{Job, Kind, Queue},
};
use super::{
    events::{Event, EventFilter},
    facts::Facts,
    gates::GatePatch,
    links::{LinkNews, NodeWrite},
    requests,
};
use crate::{
    api::Status,
    cluster::client,
    go_ahead::{CurrentSigner, Signer},
    model::{self, Change, DesiredState, Identity, News, Resource, Term},
};

const CONFLICT_PAUSE: Duration = Duration::from_millis(400);
const NODE_PAUSE: Duration = Duration::from_millis(10);
const ERROR_PAUSE: Duration = Duration::from_secs(2);
/// So that a new pod's rule does not wait behind the status of thousands.
const JOBS_AT_A_TIME: usize = 32;

/// `before` is the application or route as it was when the write was decided.
enum Write {
    Finalizers { before: Box<Resource<()>>, finalizers: Vec<String> },
    Status { before: Box<Resource<()>>, status: Box<Status> },
    Gate(GatePatch),
    Node(NodeWrite),
    Event(Event),
}

struct Ended {
    job: Job,
    write: Write,
    outcome: kube::Result<()>,
}

/// What `Writer::wake` has waited for.
pub struct Wake(Option<Ended>);

pub struct Writer {
    client: Client,
    signer: Option<CurrentSigner>,
    /// Nothing, while this process does not lead.
    term: Option<Term>,
    queue: Queue,
    in_flight: JoinSet<Ended>,
    /// Whether `advance` stopped with jobs still ready.
    has_more: bool,
    applications: Applications,
    pods: Pods,
    event_filter: EventFilter,
    outbox: Outbox,
}

impl Kind {
    /// The kind of resource that a job's finalizers and status are of.
    fn of_resource(self) -> model::Kind {
        if self == Self::Route { model::Kind::Routes } else { model::Kind::Applications }
    }
}

impl Write {
    async fn send(&self, client: &Client, (kind, key): &Job, signer: Option<&Signer>) -> kube::Result<()> {
        match self {
            Self::Finalizers { before, finalizers } => {
                requests::set_finalizers(client, kind.of_resource(), key, &before.resource_version, finalizers).await
            }
            Self::Status { before, status } => {
                requests::set_status(client, kind.of_resource(), key, &before.resource_version, status).await
            }
            Self::Gate(patch) => requests::set_gate(client, key, patch, signer).await,
            Self::Node(write) => requests::write_node(client, key, write).await,
            Self::Event(event) => requests::record(client, event).await,
        }
    }
}

impl Writer {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            signer: None,
            term: None,
            queue: Queue::default(),
            in_flight: JoinSet::new(),
            has_more: false,
            applications: Applications::default(),
            pods: Pods::default(),
            event_filter: EventFilter::default(),
            outbox: Outbox::default(),
        }
    }

    pub fn give_go_aheads(&mut self, signer: CurrentSigner) {
        self.signer = Some(signer);
    }

    /// A new term begins with a look at everything.
    pub fn set_term(&mut self, term: Option<Term>, state: &DesiredState) {
        if term.is_some() && term != self.term {
            concerns::of_new_term(&mut self.queue, state);
        }
        self.term = term;
    }

    pub fn note_change(&mut self, change: &Change, state: &DesiredState) {
        for pod in &change.gated_pods {
            self.pods.note_change(pod, state);
        }
        if self.term.is_none() {
            return;
        }
        concerns::of_change(&mut self.queue, change, state);
        if change.labels {
            self.applications.note_new_labels(Instant::now());
        }
    }

    pub fn note_news(&mut self, replica: &Identity, news: News, facts: &Facts) {
        if self.term.is_none() {
            return;
        }
        concerns::of_news(&mut self.queue, replica, &news, facts);
        for notice in &news.notices {
            for event in Event::of_notice(notice, replica, facts.state) {
                self.raise_unless_repeated(event);
            }
        }
    }

    pub fn note_links(&mut self, news: &LinkNews, facts: &Facts) {
        concerns::of_links(&mut self.queue, news, facts);
    }

    /// Waits until a write has ended or a job's time has come. Nothing is lost if it is dropped.
    pub async fn wake(&mut self) -> Wake {
        if self.has_more {
            tokio::task::yield_now().await;
            return Wake(None);
        }
        let at = self.queue.wake_at(Instant::now()).into_iter().chain(self.applications.wake_at()).min();
        tokio::select! {
            Some(ended) = self.in_flight.join_next() => Wake(ended.ok()),
            () = tokio::time::sleep_until(at.unwrap_or_else(Instant::now).into()), if at.is_some() => Wake(None),
            else => std::future::pending().await,
        }
    }

    pub fn advance(&mut self, Wake(ended): Wake, facts: &Facts) {
        let now = Instant::now();
        if let Some(ended) = ended {
            self.finish(ended, facts.state, now);
        }
        self.applications.refresh_advice(&mut self.queue, now);
        for _ in 0..JOBS_AT_A_TIME {
            let job = self.queue.pop(now);
            self.has_more = job.is_some();
            let Some(job) = job else { break };
            if let Some(write) = self.next_write(&job, facts, now) {
                self.start(job, write, now);
            }
        }
    }

    fn next_write(&mut self, job: &Job, facts: &Facts, now: Instant) -> Option<Write> {
        let (kind, key) = job;
        match kind {
            Kind::Application | Kind::Route => {
                if !facts.state.applications.contains_key(key) && !facts.state.routes.contains_key(key) {
                    self.event_filter.forget(kind.of_resource(), key);
                }
                self.applications.next_write(job, facts, now - self.term?.began, &mut self.queue)
            }
            Kind::Pod => self.term.and_then(|_| self.pods.next_write(key, facts)).map(Write::Gate),
            Kind::Node => self.term.and_then(|_| facts.links.next_write(key.name())).map(Write::Node),
            Kind::Event => self.outbox.take(key).map(Write::Event),
        }
    }

    fn start(&mut self, job: Job, write: Write, now: Instant) {
        self.queue.start(job.clone(), now);
        let span = info_span!("write", kind = ?job.0, object = %job.1);
        let client = self.client.clone();
        let signer = self.signer.as_ref().and_then(|current| current.borrow().clone());
        let sending = async move {
            let outcome = write.send(&client, &job, signer.as_deref()).await;
            debug!(is_done = outcome.is_ok(), "sent");
            Ended { job, write, outcome }
        };
        self.in_flight.spawn(sending.instrument(span));
    }

    fn finish(&mut self, Ended { job, write, outcome }: Ended, state: &DesiredState, now: Instant) {
        let (pause, must_retry) = match outcome {
            Ok(()) => self.note_success(&job, write, state, now),
            Err(error) => self.note_failure(&job, &write, &error, state, now),
        };
        self.queue.finish(job, now + pause, must_retry);
    }

    /// Returns how long the object rests, and whether it must be looked at again afterwards.
    fn note_success(&mut self, job: &Job, write: Write, state: &DesiredState, now: Instant) -> (Duration, bool) {
        let (kind, key) = job;
        match write {
            Write::Finalizers { before, .. } => self.applications.note_finalizers_written(job, &before),
            Write::Status { before, status } => {
                for event in self.event_filter.events_for_status(kind.of_resource(), key, &before, &status, now) {
                    self.outbox.add(event, &mut self.queue);
                }
                return match self.applications.note_status_tried(job) {
                    true => (ERROR_PAUSE, true),
                    false => (applications::status_pause(key, state), false),
                };
            }
            Write::Gate(patch) => {
                pods::log(key, &patch);
                if let Some(event) = Event::of_gate(key, &patch) {
                    self.raise_unless_repeated(event);
                }
            }
            // The watch is about to show the write, and until then it would be made again.
            Write::Node(_) => return (NODE_PAUSE, false),
            Write::Event(_) => {}
        }
        (Duration::ZERO, false)
    }

    /// Returns the same as `note_success`.
    fn note_failure(
        &mut self,
        job: &Job,
        write: &Write,
        error: &kube::Error,
        state: &DesiredState,
        now: Instant,
    ) -> (Duration, bool) {
        let key = &job.1;
        let cause = client::describe(error);
        let code = client::status_code(error);
        // After a timeout, a write may have been made all the same.
        let was_refused = code.is_some_and(|code| code != 504);
        if let Write::Status { .. } = write {
            self.applications.note_status_tried(job);
        }
        match (write, code) {
            (Write::Event(_), _) => {
                if !cause.contains("being terminated") && self.event_filter.is_new(key.namespace(), "Event failed", now)
                {
                    warn!(namespace = key.namespace(), "cannot record an Event: {cause}");
                }
                return (Duration::ZERO, false);
            }
            // The watch is about to bring a newer version or to say that the object is gone, unless it is behind.
            (_, Some(404 | 409)) => return (if state.pauses.is_empty() { CONFLICT_PAUSE } else { ERROR_PAUSE }, true),
            // The client has already waited for as long as the server asked, and the write is to be decided afresh.
            (Write::Finalizers { .. }, Some(429)) => {}
            (Write::Finalizers { .. }, _) if was_refused => self.applications.note_finalizers_refused(job, &cause),
            (Write::Gate(_), _) if was_refused => self.pods.note_refused(key),
            _ => {}
        }
        if self.event_filter.is_new(&key.to_string(), "write failed", now) {
            warn!(object = %key, "cannot write, and will keep trying: {cause}");
        }
        (ERROR_PAUSE, true)
    }

    fn raise_unless_repeated(&mut self, event: Event) {
        if self.event_filter.is_new(&event.uid, &event.reason, Instant::now()) {
            self.outbox.add(event, &mut self.queue);
        }
    }
}

//! Looks at whatever a change may concern, and sends what differs from what is stored.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use kube::Client;
use tokio::task::JoinSet;
use tracing::{Instrument, debug, info, info_span, warn};

use super::{
    application::{self, Circumstances, Step},
    events::{Announcer, Event},
    facts::Facts,
    fill,
    gates::{self, GatePatch},
    queue::{Job, Kind, Queue},
    requests,
};
use crate::{
    api::{self, Status},
    cluster::client,
    go_ahead::CurrentSigner,
    model::{Application, Change, DesiredState, Identity, Key, News, Notice, Reason, Table, Term},
    text::{counted, excerpt},
};

/// Longer than a new pod's rule takes, so that one write goes from `In Sync` to `In Sync`, or opens a new pod's gate.
const STATUS_DELAY: Duration = Duration::from_millis(100);
const GATE_DELAY: Duration = Duration::from_millis(60);
/// Bounds the status writes of an application whose pods never stop changing.
const STATUS_PAUSE: Duration = Duration::from_millis(400);
const LOOK_AGAIN: Duration = Duration::from_millis(200);
const ERROR_PAUSE: Duration = Duration::from_secs(2);
/// At the start of a term, the stored status stands this long while replicas are first read.
const FIRST_CONTACT: Duration = Duration::from_secs(5);
/// How often at most an application that selects no pod looks for the nearest labels again.
const NEAREST_LABELS: Duration = Duration::from_secs(5);
/// So that a new pod's rule does not wait behind the status of thousands.
const JOBS_AT_A_TIME: usize = 32;
const MOST_UNSENT_EVENTS: usize = 5000;

enum Sent {
    Finalizers(Box<Application>),
    Status(Box<Application>, Box<Status>),
    Gate(GatePatch),
    Event,
}

/// What `Writer::wake` has waited for.
pub struct Wake(Option<(Job, Sent, kube::Result<()>)>);

pub struct Writer {
    client: Client,
    signer: Option<CurrentSigner>,
    term: Option<Term>,
    queue: Queue,
    in_flight: JoinSet<(Job, Sent, kube::Result<()>)>,
    has_more: bool,
    announcer: Announcer,
    events: HashMap<Key, Event>,
    event_count: u64,
    /// Why each application's finalizers could not be written, and whether status has yet to try to say so.
    refusals: HashMap<Key, (String, bool)>,
    /// The applications that select no pod, and when they may next be looked at for that.
    podless: BTreeSet<Key>,
    podless_at: Option<Instant>,
    gated_at: BTreeMap<Ipv4Addr, Vec<Key>>,
    /// The uids of pods whose gate we may have opened, until the watch shows it. They must not be shut meanwhile.
    unseen_openings: HashMap<Key, String>,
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
            announcer: Announcer::default(),
            events: HashMap::new(),
            event_count: 0,
            refusals: HashMap::new(),
            podless: BTreeSet::new(),
            podless_at: None,
            gated_at: BTreeMap::new(),
            unseen_openings: HashMap::new(),
        }
    }

    pub fn give_go_aheads(&mut self, signer: CurrentSigner) {
        self.signer = Some(signer);
    }

    /// A new term begins with a look at everything.
    pub fn set_term(&mut self, term: Option<Term>, state: &DesiredState) {
        if std::mem::replace(&mut self.term, term) != term {
            self.ask(Kind::Application, state.applications.keys(), STATUS_DELAY);
            self.ask(Kind::Pod, state.gated_pods.keys(), GATE_DELAY);
        }
    }

    pub fn note_change(&mut self, change: &Change, state: &DesiredState) {
        self.ask(Kind::Application, &change.applications, STATUS_DELAY);
        self.ask(Kind::Pod, &change.gated_pods, GATE_DELAY);
        for key in &change.gated_pods {
            for &address in gates::selecting(state, key).into_iter().flat_map(|(.., it)| it.iter().flatten()) {
                let pods = self.gated_at.entry(address).or_default();
                pods.retain(|pod| pod != key && state.gated_pods.contains_key(pod));
                pods.reserve_exact(1);
                pods.push(key.clone());
            }
        }
        if change.replicas {
            self.ask(Kind::Pod, state.gated_pods.keys(), GATE_DELAY);
        }
        for cnf in change.cnfs.keys().filter_map(|key| state.cnfs.get(key)) {
            let unfilled =
                cnf.replicas.iter().map(|it| &it.identity.pod).filter(|it| state.gated_pods.contains_key(it));
            self.ask(Kind::Pod, unfilled, GATE_DELAY);
        }
        if change.labels && !self.podless.is_empty() {
            self.podless_at.get_or_insert(Instant::now() + NEAREST_LABELS);
        }
    }

    pub fn note_news(&mut self, replica: &Identity, news: News, facts: &Facts) {
        let state = facts.state;
        self.ask(Kind::Application, &news.applications, STATUS_DELAY);
        let pods = news.addresses.iter().filter_map(|address| self.gated_at.get(address)).flatten();
        for pod in pods.cloned().collect::<Vec<_>>() {
            // The kubelet takes a pod's annotations within 0.1 s of reporting its address, and then not for a second.
            let opens = gates::decide(facts, &pod).is_some_and(|patch| patch.condition.open);
            self.ask(Kind::Pod, [&pod], if opens { Duration::ZERO } else { GATE_DELAY });
        }
        let Some(cnf) = state.cnfs.get(&replica.deployment) else { return };
        if news.every_application {
            self.ask(Kind::Application, &cnf.applications, STATUS_DELAY);
            let on_cnf = state.gated_pods.iter().filter(|(key, pod)| {
                **key == replica.pod
                    || pod.applications.iter().any(|application| cnf.applications.contains(application))
            });
            self.ask(Kind::Pod, on_cnf.map(|(key, _)| key), Duration::ZERO);
        }
        for notice in news.notices {
            let (name, uses_wan) = (replica.pod.name(), |key: &Key| {
                state
                    .applications
                    .get(key)
                    .and_then(|it| it.placement.traffic())
                    .is_some_and(|it| it.table == Table::WAN)
            });
            let (applications, reason, message) = match notice {
                Notice::RulesLost { application, addresses } => {
                    let pods = counted(addresses, "pod");
                    let message = format!(
                        "Replica {name} had lost the rules of {pods}, which are being put back. Their traffic was not \
                         steered meanwhile. If the replica did not restart, find what changes its rules."
                    );
                    (vec![application], Reason::RulesLost, message)
                }
                Notice::RouteRestored { record } => {
                    let message =
                        format!("Replica {name} had lost the route {}, which was put back.", excerpt(&record, 80));
                    (
                        cnf.applications.iter().filter(|key| uses_wan(key)).cloned().collect(),
                        Reason::RoutesRestored,
                        message,
                    )
                }
            };
            for (key, tracked) in applications.iter().filter_map(|key| state.applications.get_key_value(key)) {
                self.raise_if_news(Event::new(key, &tracked.application.uid, true, reason, &message));
            }
        }
    }

    /// Waits until a write has ended or a job's time has come. Nothing is lost if it is dropped.
    pub async fn wake(&mut self) -> Wake {
        if self.has_more {
            tokio::task::yield_now().await;
            return Wake(None);
        }
        let at = self.queue.wake_at(Instant::now()).into_iter().chain(self.podless_at).min();
        tokio::select! {
            Some(ended) = self.in_flight.join_next() => Wake(ended.ok()),
            () = tokio::time::sleep_until(at.unwrap_or_else(Instant::now).into()), if at.is_some() => Wake(None),
            else => std::future::pending().await,
        }
    }

    pub fn advance(&mut self, Wake(ended): Wake, facts: &Facts) {
        let now = Instant::now();
        ended.into_iter().for_each(|(job, sent, outcome)| self.finish(job, sent, outcome, now));
        if self.podless_at.take_if(|at| *at <= now).is_some() {
            let podless = std::mem::take(&mut self.podless);
            self.ask(Kind::Application, &podless, Duration::ZERO);
        }
        self.has_more =
            (0..JOBS_AT_A_TIME).all(|_| self.queue.pop(now).map(|job| self.look_at(job, facts, now)).is_some());
    }

    fn ask<'a>(&mut self, kind: Kind, keys: impl IntoIterator<Item = &'a Key>, delay: Duration) {
        if self.term.is_some() {
            let at = Instant::now() + delay;
            keys.into_iter().for_each(|key| self.queue.ask((kind, key.clone()), at));
        }
    }

    fn look_at(&mut self, (kind, key): Job, facts: &Facts, now: Instant) {
        match (kind, self.term) {
            (Kind::Event, _) => {
                let Some(event) = self.events.remove(&key) else { return };
                self.send((kind, key), async move |client| (Sent::Event, requests::record(&client, &event).await));
            }
            (Kind::Application, Some(term)) => self.look_at_application(key, facts, now - term.began < FIRST_CONTACT),
            (Kind::Pod, Some(_)) => self.look_at_pod(key, facts),
            (_, None) => {}
        }
    }

    fn look_at_application(&mut self, key: Key, facts: &Facts, has_just_begun: bool) {
        let Some(tracked) = facts.state.applications.get(&key) else {
            self.announcer.forget(&key);
            self.refusals.remove(&key);
            return;
        };
        self.podless.extend(tracked.selected.is_empty().then(|| key.clone()));
        let refusal = self.refusals.get(&key).map(|(cause, is_untold)| (cause.as_str(), *is_untold));
        let circumstances = Circumstances { has_just_begun, refusal, now: &requests::timestamp() };
        let (job, before) = ((Kind::Application, key.clone()), || Box::new(tracked.application.clone()));
        match application::next_step(facts, &key, tracked, circumstances) {
            Step::Nothing => drop(self.refusals.remove(&key)),
            Step::LookAgain => self.queue.ask(job, Instant::now() + LOOK_AGAIN),
            Step::Finalizers(finalizers) => self.send_finalizers(job, before(), finalizers),
            Step::Status(status) => {
                let before = before();
                self.send(job, async move |client| {
                    let outcome = requests::set_status(&client, &key, &before, &status).await;
                    (Sent::Status(before, status), outcome)
                });
            }
        }
    }

    fn send_finalizers(&mut self, job: Job, before: Box<Application>, finalizers: Vec<String>) {
        let key = job.1.clone();
        self.send(job, async move |client| {
            let outcome = requests::set_finalizers(&client, &key, &before, &finalizers).await;
            (Sent::Finalizers(before), outcome)
        });
    }

    fn look_at_pod(&mut self, key: Key, facts: &Facts) {
        let gate = facts.state.pods.get(&key).and_then(|pod| pod.gate());
        if gate.is_none_or(|gate| gate.condition.as_ref().is_some_and(|condition| condition.open)) {
            self.unseen_openings.remove(&key);
        }
        let may_be_open = |patch: &GatePatch| self.unseen_openings.get(&key) == Some(&patch.uid);
        let steered = gates::decide(facts, &key).filter(|patch| patch.condition.open || !may_be_open(patch));
        let Some(patch) = steered.or_else(|| fill::decide(facts, &key)) else { return };
        if patch.gate == api::STEERED && patch.condition.open {
            self.unseen_openings.insert(key.clone(), patch.uid.clone());
        }
        let signer = self.signer.as_ref().and_then(|current| current.borrow().clone());
        self.send((Kind::Pod, key.clone()), async move |client| {
            let outcome = requests::set_gate(&client, &key, &patch, signer.as_deref()).await;
            (Sent::Gate(patch), outcome)
        });
    }

    fn send<F>(&mut self, job: Job, request: impl FnOnce(Client) -> F)
    where
        F: Future<Output = (Sent, kube::Result<()>)> + Send + 'static,
    {
        self.queue.start(job.clone(), Instant::now());
        let span = info_span!("write", kind = ?job.0, object = %job.1);
        let request = request(self.client.clone());
        let sending = async move {
            let (sent, outcome) = request.await;
            debug!(is_done = outcome.is_ok(), "sent");
            (job, sent, outcome)
        };
        self.in_flight.spawn(sending.instrument(span));
    }

    fn finish(&mut self, job: Job, sent: Sent, outcome: kube::Result<()>, now: Instant) {
        let (key, code) = (&job.1, outcome.as_ref().err().and_then(client::status_code));
        if let (Sent::Status(..), Some((_, is_untold))) = (&sent, self.refusals.get_mut(key)) {
            *is_untold = false;
        }
        let is_refused = self.refusals.contains_key(key) && job.0 == Kind::Application;
        let (pause, must_retry) = match (outcome, &sent) {
            (Ok(()), Sent::Status(..)) if is_refused => (ERROR_PAUSE, true),
            (Ok(()), Sent::Status(..)) => (STATUS_PAUSE, false),
            (Ok(()), _) => (Duration::ZERO, false),
            (Err(error), Sent::Event) => {
                let cause = client::describe(&error);
                if !cause.contains("being terminated") && self.announcer.is_news(key.namespace(), "Event failed", now) {
                    warn!(namespace = key.namespace(), "cannot record an Event: {cause}");
                }
                return self.queue.finish(job, now, false);
            }
            // The watch is about to bring a newer version, or to say that the object is gone.
            (Err(_), _) if matches!(code, Some(404 | 409)) => {
                return self.queue.finish(job, now + STATUS_PAUSE, true);
            }
            (Err(error), _) => {
                self.note_failure(key, &sent, &error, now);
                return self.queue.finish(job, now + ERROR_PAUSE, true);
            }
        };
        self.note_success(key, sent, now);
        self.queue.finish(job, now + pause, must_retry);
    }

    fn note_success(&mut self, key: &Key, sent: Sent, now: Instant) {
        match sent {
            Sent::Finalizers(before) => {
                self.refusals.remove(key);
                if before.deleting {
                    info!(application = %key, "its rules are gone; finalizer removed");
                }
            }
            Sent::Status(before, status) => {
                self.announcer.announce(key, &before, &status, now).into_iter().for_each(|event| self.raise(event));
            }
            Sent::Gate(patch) => {
                let (told, annotation) = (&patch.condition, patch.annotation.as_deref());
                info!(pod = %key, gate = patch.gate, open = told.open, reason = %told.reason, annotation, "gate updated");
                Event::of_gate(key, &patch).into_iter().for_each(|event| self.raise_if_news(event));
            }
            Sent::Event => {}
        }
    }

    fn note_failure(&mut self, key: &Key, sent: &Sent, error: &kube::Error, now: Instant) {
        let cause = client::describe(error);
        // After a timeout, a write may have been made all the same.
        let was_refused = client::status_code(error).is_some_and(|code| code != 504);
        match sent {
            Sent::Finalizers(_) if was_refused => drop(self.refusals.insert(key.clone(), (cause.clone(), true))),
            Sent::Gate(_) if was_refused => drop(self.unseen_openings.remove(key)),
            _ => {}
        }
        if self.announcer.is_news(&key.to_string(), "write failed", now) {
            warn!(object = %key, "cannot write, and will keep trying: {cause}");
        }
    }

    fn raise_if_news(&mut self, event: Event) {
        if self.announcer.is_news(&event.uid, &event.reason, Instant::now()) {
            self.raise(event);
        }
    }

    fn raise(&mut self, event: Event) {
        if self.events.len() < MOST_UNSENT_EVENTS {
            self.event_count += 1;
            let key = Key::new(event.object.namespace(), &format!("{:020}", self.event_count));
            self.events.insert(key.clone(), event);
            self.ask(Kind::Event, [&key], Duration::ZERO);
        }
    }
}

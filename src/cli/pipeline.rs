//! Joins the stages. Each is owned here, and is handed the values of the one before it, on one thread.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::FutureExt;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{info, warn};

use crate::{
    cluster::{self, LinkEvent, Sight, secrets},
    cnf::Dialling,
    go_ahead::CurrentSigner,
    index::{Index, Mode, Policy},
    inject::{Call, Calls},
    model::{Event, Freezes, Gauge, Holding, Identity, Leadership, MembershipChange},
    replica::{Environment, Replicas, Settings},
    report::{self, Facts, Links, Writer},
    text::{joined, some_of},
};

/// How far the watches may run ahead of the index.
const QUEUED_EVENTS: usize = 16;
/// The loop turns at least this often, so that the pause after a freeze ends in time.
const HEARTBEAT: Duration = Duration::from_millis(500);
/// By then each watch has said that it is behind.
const WAKING: Duration = Duration::from_secs(1);

type Scrape = oneshot::Sender<Vec<Gauge>>;

pub struct Setup {
    pub policy: Policy,
    pub mode: Mode,
    pub settings: Settings,
    pub dialling: Dialling,
    pub links: Links,
}

pub struct Pipeline {
    events: mpsc::Receiver<Event>,
    index: Index,
    replicas: Replicas,
    links: Links,
    link_events: mpsc::Receiver<LinkEvent>,
    /// Only the controller proper writes status.
    writer: Option<Writer>,
    leadership: Leadership,
    scrapes: mpsc::Receiver<Scrape>,
    webhook: Option<Calls>,
    sight: watch::Receiver<Sight>,
    freezes: u64,
    woke_at: Option<Instant>,
}

impl Pipeline {
    pub fn start(client: &Client, pinger: Client, setup: Setup, leadership: Leadership) -> Self {
        let Setup { policy, mode, settings, dialling, links } = setup;
        let (link_feed, link_events) = mpsc::channel(QUEUED_EVENTS);
        let (feed, events) = mpsc::channel(QUEUED_EVENTS);
        let reads_networks = !policy.secondary_cidrs.is_empty();
        let options = cluster::Options {
            pinger,
            reads_networks,
            links: links.namespace().map(|namespace| (namespace.into(), link_feed)),
            accepts_deleting_crd: mode == Mode::Release,
        };
        let (told, sight) = watch::channel(Sight::default());
        tokio::spawn(cluster::follow(client.clone(), options, feed, told));
        let for_secrets = client.clone();
        let read_secrets = Arc::new(move |replica: Identity| {
            let client = for_secrets.clone();
            async move { secrets::credentials(&client, &replica).await.map_err(|error| error.to_string()) }.boxed()
        });
        Self {
            events,
            index: Index::new(policy, mode),
            replicas: Replicas::new(Environment { settings, dialling, leadership: leadership.clone(), read_secrets }),
            links,
            link_events,
            writer: (mode == Mode::Run).then(|| Writer::new(client.clone())),
            leadership,
            scrapes: mpsc::channel(1).1,
            webhook: None,
            sight,
            freezes: Freezes::so_far().count,
            woke_at: None,
        }
    }

    pub fn answer(&mut self, scrapes: mpsc::Receiver<Scrape>) {
        self.scrapes = scrapes;
    }

    pub fn serve_webhook(&mut self, calls: Calls, signer: CurrentSigner, holds_selected_pods: bool) {
        self.webhook = Some(calls);
        if let Some(writer) = &mut self.writer {
            writer.give_go_aheads(signer);
        }
        if holds_selected_pods {
            self.apply(Event::Holding(Holding::default()));
        }
    }

    pub fn sight(&self) -> watch::Receiver<Sight> {
        self.sight.clone()
    }

    pub fn has_listed(&self) -> bool {
        self.index.has_listed()
    }

    pub fn facts(&self) -> Facts<'_> {
        Facts { state: self.index.state(), reports: self.replicas.reports(), links: &self.links }
    }

    pub fn is_settled(&self, replica: &Identity) -> bool {
        self.replicas.is_settled(replica)
    }

    /// False if it ended because the process is stopping, and no write is in flight. It may be dropped and run again.
    pub async fn run_until(&mut self, holds: impl Fn(&Self) -> bool) -> bool {
        let mut heartbeat = tokio::time::interval(HEARTBEAT);
        heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        while !holds(self) {
            if self.leadership.is_stopping() && !self.replicas.is_writing() {
                return false;
            }
            let links_due = self.refresh_links();
            let writer = async { Some(self.writer.as_mut()?.wake().await) };
            let webhook = async { self.webhook.as_mut()?.calls.recv().await };
            tokio::select! {
                Some(event) = self.events.recv() => self.notice_freeze().apply(event),
                wake = self.replicas.wake() => {
                    self.notice_freeze();
                    self.replicas.advance(wake, self.index.state());
                }
                Some(wake) = writer => self.notice_freeze().write(wake),
                Some(event) = self.link_events.recv() => self.links.note_event(event),
                () = tokio::time::sleep_until(links_due.unwrap_or_else(Instant::now).into()), if links_due.is_some() => {}
                Some(call) = webhook => self.answer_webhook(call),
                () = self.leadership.changed() => {
                    self.notice_freeze();
                    self.replicas.act(self.index.state());
                }
                Some(scrape) = self.scrapes.recv() => {
                    let (is_leading, seconds) = (self.leadership.term().is_some(), Timestamp::now().as_second());
                    let _ = scrape.send(report::gauges(&self.facts(), is_leading, self.writer.is_some(), Instant::now(), seconds));
                }
                _ = heartbeat.tick() => drop(self.notice_freeze()),
            }
            self.pass_on_news();
        }
        true
    }

    fn apply(&mut self, event: Event) {
        let change = self.index.apply(event);
        self.replicas.follow(&change, self.index.state());
        self.links.note_change(&change, self.index.state());
        self.writer.iter_mut().for_each(|writer| writer.note_change(&change, self.index.state()));
        if change.scopes
            && let Some(webhook) = &self.webhook
        {
            webhook.scopes_changed.notify_one();
        }
        log_memberships(&change.memberships);
    }

    /// A caller that has given up needs no answer.
    fn answer_webhook(&mut self, call: Call) {
        match call {
            Call::Scopes(answer) => {
                let _ = answer.send(self.index.scopes());
            }
            Call::MaySelect { namespace, labels, answer } => {
                let _ = answer.send(self.index.may_select(&namespace, &labels));
            }
            Call::Holding(holding) => self.apply(Event::Holding(holding)),
        }
    }

    fn write(&mut self, wake: report::Wake) {
        let Some(writer) = &mut self.writer else { return };
        writer.set_term(self.leadership.term(), self.index.state());
        writer
            .advance(wake, &Facts { state: self.index.state(), reports: self.replicas.reports(), links: &self.links });
    }

    fn pass_on_news(&mut self) {
        let (news, state) = (self.replicas.take_news(), self.index.state());
        let Some(writer) = &mut self.writer else { return };
        writer.set_term(self.leadership.term(), state);
        if !news.is_empty() {
            self.links.note_news();
            let facts = Facts { state, reports: self.replicas.reports(), links: &self.links };
            news.into_iter().for_each(|(replica, news)| writer.note_news(&replica, news, &facts));
        }
    }

    /// Returns when to call it again, if that is needed.
    fn refresh_links(&mut self) -> Option<Instant> {
        if self.leadership.term().is_none() || !self.has_listed() {
            self.links.stand_by();
            return None;
        }
        let (due, began) = (self.links.due_at()?, Instant::now());
        if due > began {
            return Some(due);
        }
        let outlook = self.links.look(&self.facts());
        let news = self.links.adopt(outlook, self.index.state(), began);
        let facts = Facts { state: self.index.state(), reports: self.replicas.reports(), links: &self.links };
        self.writer.as_mut()?.note_links(&news, &facts);
        None
    }

    /// Call before acting on anything: what was decided before a freeze may be long out of date.
    fn notice_freeze(&mut self) -> &mut Self {
        let freezes = Freezes::so_far().count;
        if std::mem::replace(&mut self.freezes, freezes) != freezes {
            warn!("the process stood still; removing no rule until the cluster is listed again");
            self.woke_at = Some(Instant::now());
            self.apply(Event::JustWoke(true));
        } else if self.woke_at.take_if(|at| at.elapsed() > WAKING).is_some() {
            self.apply(Event::JustWoke(false));
        }
        self
    }
}

/// One line for each pod that joins or leaves, however many applications that concerns.
fn log_memberships(changes: &[MembershipChange]) {
    // A pod's departure sorts ahead of its return with another address.
    let mut lines = BTreeMap::<_, Vec<_>>::new();
    for MembershipChange { pod, application, addresses, departure } in changes {
        lines.entry((pod, departure.is_none(), *departure, &addresses[..])).or_default().push(application);
    }
    for ((pod, _, departure, addresses), applications) in lines {
        let (address, application) = (joined(addresses, ","), some_of(&applications));
        match departure {
            None => info!(%pod, %address, %application, "pod joined"),
            Some(cause) => info!(%pod, %address, %application, cause = cause.to_string(), "pod left"),
        }
    }
}

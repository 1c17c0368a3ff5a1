//! Runs every watch, and passes on what they see as `Event`s.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use futures::StreamExt;
use kube::{Client, Resource, runtime::watcher::Config};
use tokio::sync::{mpsc, watch::Sender};

use super::{
    label_keys::LabelKeys,
    links::{self, LinkEvent},
    resources,
    sight::{Lag, Sight},
    slim,
    watch::{self, Change, Watched, probe},
};
use crate::model::{CrdState, Event, Key, Kind, Labels, Selector, WatchState};

/// Of an object with more labels than this, only those are kept that some selector names.
const LARGE_LABELS: usize = 4096;
const ROUTES_PATIENCE: Duration = Duration::from_secs(5);

/// What the events so far mean for the watches themselves.
#[derive(Default)]
struct Needs {
    lag: Lag,
    /// Whether the routes have been listed, or it is known that they cannot be.
    has_word_of_routes: bool,
    /// The applications that select by node, each with whether the latest list has shown it.
    node_selectors: HashMap<Key, bool>,
    label_keys: LabelKeys,
    /// The kinds of which some labels were left out, and those that must be listed again to get them.
    trimmed: BTreeSet<Kind>,
    incomplete: BTreeSet<Kind>,
}

pub struct Options {
    /// A client for the probe alone.
    pub pinger: Client,
    pub reads_networks: bool,
    /// Where the agents' objects are, and whom to tell of them. Nothing, if there is no agent.
    pub links: Option<(String, mpsc::Sender<LinkEvent>)>,
    /// For `release`, which clears away the applications that the deletion of a CRD waits for.
    pub accepts_deleting_crd: bool,
}

pub struct Feed {
    pub options: Options,
    events: mpsc::Sender<Event>,
    needs: Sender<Needs>,
    /// Whether the probe gets an answer from the API server.
    pub answers: Sender<bool>,
    pub sight: Sender<Sight>,
}

/// Never ends.
pub async fn follow(client: Client, options: Options, events: mpsc::Sender<Event>, sight: Sender<Sight>) {
    let feed = Feed { options, events, needs: Sender::default(), answers: Sender::new(true), sight };
    let deployments = feed.watch(&client, Kind::Deployments, |key, object: Option<slim::Deployment>| {
        Event::Deployment(key, object.and_then(slim::Deployment::project))
    });
    let namespaces = feed.watch(&client, Kind::Namespaces, |key, object: Option<slim::Namespace>| {
        Event::Namespace(key, object.map(slim::Namespace::project))
    });
    let pods = async {
        // With the selectors in place first, each pod is matched once, through the inverted index.
        let first = [Kind::Applications, Kind::Deployments, Kind::Namespaces];
        feed.until(|needs| first.iter().all(|kind| needs.lag.listed.contains(kind))).await;
        // No replica is called full before its routes are known, unless they cannot be had. Nothing else waits for them.
        let _ = tokio::time::timeout(ROUTES_PATIENCE, feed.until(|needs| needs.has_word_of_routes)).await;
        let slim_down = if feed.options.links.is_some() { slim::Pod::project_for_links } else { slim::Pod::project };
        let project =
            |key, pod: Option<slim::Pod>| Event::Pod(key, pod.map(|it| slim_down(it, feed.options.reads_networks)));
        feed.watch(&client, Kind::Pods, project).await;
    };
    let nodes = async {
        loop {
            feed.until(|needs| !needs.node_selectors.is_empty()).await;
            let project = |key, node: Option<slim::Node>| Event::Node(key, node.map(slim::Node::project));
            tokio::select! {
                () = feed.watch(&client, Kind::Nodes, project) => {}
                () = feed.until(|needs| needs.node_selectors.is_empty()) => {}
            }
            feed.send(Event::Watch(Kind::Nodes, WatchState::Stopped)).await;
        }
    };
    let links = async {
        let Some((namespace, events)) = &feed.options.links else { return };
        links::follow(&client, namespace, &feed.answers, events).await;
    };
    let probe = probe::run(&client, &feed.options.pinger, &feed.answers);
    tokio::join!(
        resources::follow::<slim::Application>(&client, &feed),
        resources::follow::<slim::Route>(&client, &feed),
        deployments,
        namespaces,
        pods,
        nodes,
        links,
        probe,
        feed.tell_blindness()
    );
}

pub fn event<K: Resource>(kind: Kind, change: Change<K>, project: impl Fn(Key, Option<K>) -> Event) -> Event {
    match change {
        Change::Applied(object) => project(slim::key(&object), Some(object)),
        Change::Deleted(object) => project(slim::key(&object), None),
        Change::Listing => Event::Watch(kind, WatchState::Listing),
        Change::Listed => Event::Watch(kind, WatchState::Listed),
        Change::Behind => Event::Watch(kind, WatchState::Behind),
        Change::CaughtUp => Event::Watch(kind, WatchState::CaughtUp),
    }
}

impl Feed {
    pub async fn send(&self, mut event: Event) {
        let mut incomplete = BTreeSet::new();
        self.needs.send_if_modified(|needs| {
            let is_news = needs.note(&mut event);
            incomplete.clone_from(&needs.incomplete);
            is_news
        });
        // The receiver goes only as the process ends.
        for kind in incomplete {
            let _ = self.events.send(Event::Watch(kind, WatchState::Behind)).await;
        }
        let _ = self.events.send(event).await;
    }

    async fn tell_blindness(&self) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.needs.send_modify(|needs| needs.lag.tick(*self.answers.borrow()));
            let blindness = self.needs.borrow().lag.blindness();
            if blindness != self.sight.borrow().blindness {
                self.sight.send_modify(|sight| sight.blindness.clone_from(&blindness));
                self.send(Event::Blind(blindness)).await;
            }
        }
    }

    async fn until(&self, holds: impl FnMut(&Needs) -> bool) {
        let _ = self.needs.subscribe().wait_for(holds).await;
    }

    async fn watch<K: Watched>(&self, client: &Client, kind: Kind, project: impl Fn(Key, Option<K>) -> Event) {
        loop {
            let changes = watch::follow(client, Config::default(), self.answers.subscribe());
            let mut changes = changes.take_until(self.until(|needs| needs.incomplete.contains(&kind))).boxed();
            while let Some(change) = changes.next().await {
                self.send(event(kind, change, &project)).await;
            }
            self.needs.send_modify(|needs| _ = needs.incomplete.remove(&kind));
        }
    }
}

impl Needs {
    /// Returns whether a watch may have to start or stop.
    fn note(&mut self, event: &mut Event) -> bool {
        self.lag.note(event);
        match event {
            Event::Pod(_, Some(pod)) => self.trim(Kind::Pods, &mut pod.labels),
            Event::Namespace(_, Some(labels)) => self.trim(Kind::Namespaces, labels),
            Event::Node(_, Some(labels)) => self.trim(Kind::Nodes, labels),
            Event::Deployment(_, Some(deployment)) => self.use_keys(&deployment.selector),
            Event::Application(key, application) => {
                let scope = application.as_ref().and_then(|application| application.scope());
                if let Some(scope) = scope {
                    self.use_keys(&scope.pods);
                    scope.namespaces.iter().for_each(|selector| self.use_keys(selector));
                    scope.nodes.iter().for_each(|selector| self.use_keys(selector));
                }
                self.node_selectors.remove(key);
                if scope.is_some_and(|scope| scope.nodes.is_some()) {
                    self.node_selectors.insert(key.clone(), true);
                }
            }
            Event::Watch(Kind::Applications, WatchState::Listing) => {
                self.node_selectors.values_mut().for_each(|is_shown| *is_shown = false);
            }
            Event::Watch(Kind::Applications, WatchState::Listed) => self.node_selectors.retain(|_, is_shown| *is_shown),
            Event::Watch(Kind::Routes, WatchState::Listed | WatchState::Behind)
            | Event::CrdUnreadable(Kind::Routes, true)
            | Event::Crd(Kind::Routes, CrdState::Unfit | CrdState::Deleting | CrdState::Missing) => {
                self.has_word_of_routes = true;
            }
            Event::Watch(kind, WatchState::Stopped) => drop((self.trimmed.remove(kind), self.incomplete.remove(kind))),
            _ => {}
        }
        !matches!(event, Event::Pod(..) | Event::Namespace(..) | Event::Node(..))
    }

    fn trim(&mut self, kind: Kind, labels: &mut Labels) {
        if labels.as_ref().len() > LARGE_LABELS {
            *labels = labels.only(|key| key == crate::api::WAIT_LABEL || self.label_keys.contains(key));
            self.trimmed.insert(kind);
        }
    }

    fn use_keys(&mut self, selector: &Selector) {
        for key in selector.keys() {
            if self.label_keys.insert(key) {
                self.incomplete.append(&mut self.trimmed);
            }
        }
    }
}

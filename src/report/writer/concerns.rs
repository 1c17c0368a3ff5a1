//! Which applications, routes and pods must be looked at after a change in the cluster or on a replica.

use std::time::{Duration, Instant};

use super::queue::{Kind, Queue};
use crate::{
    model::{Change, DesiredState, Identity, Key, News, Pod},
    report::{Facts, gates, links::LinkNews},
};

/// Longer than a new pod's rule takes, so that one write goes from `In Sync` to `In Sync`, or opens a new pod's gate.
const STATUS_DELAY: Duration = Duration::from_millis(100);
const GATE_DELAY: Duration = Duration::from_millis(60);
/// When one change concerns more pods than this, they give way to pods that change one at a time.
const FEW_PODS: usize = 64;
/// For a pod in more applications than this, finding out early whether its gate opens costs more than it saves.
const FEW_APPLICATIONS: usize = 16;

pub fn of_new_term(queue: &mut Queue, state: &DesiredState) {
    ask(queue, Kind::Application, state.applications.keys());
    ask(queue, Kind::Route, state.routes.keys());
    ask_pods(queue, state.pods_where(Pod::is_gated), GATE_DELAY);
    queue.repack();
}

pub fn of_change(queue: &mut Queue, change: &Change, state: &DesiredState) {
    ask(queue, Kind::Application, &change.applications);
    ask(queue, Kind::Route, &change.routes);
    ask_pods(queue, &change.gated_pods, GATE_DELAY);
    if change.replicas {
        ask_pods(queue, state.pods_where(|pod| pod.is_waiting() || pod.fill_gate().is_some()), GATE_DELAY);
        let affected = state.cnfs.values().filter(|cnf| !cnf.applications.is_disjoint(&change.applications));
        let addresses = affected.flat_map(|cnf| cnf.addresses.keys());
        ask_pods(queue, addresses.flat_map(|&address| state.gated_pods_at(address)), GATE_DELAY);
    }
    for cnf in change.cnfs.keys().filter_map(|key| state.cnfs.get(key)) {
        let replicas = cnf.replicas.iter().map(|replica| &replica.identity.pod);
        ask_pods(queue, replicas.filter(|key| state.is_gated(key)), GATE_DELAY);
    }
}

pub fn of_news(queue: &mut Queue, replica: &Identity, news: &News, facts: &Facts) {
    let state = facts.state;
    ask(queue, Kind::Application, &news.applications);
    let pods = news.addresses.iter().flat_map(|&address| state.gated_pods_at(address));
    let demands = || news.addresses.iter().filter_map(|it| state.cnfs.get(&replica.deployment)?.addresses.get(it));
    if news.addresses.len() > FEW_PODS || demands().any(|demand| demand.intents.len() > FEW_APPLICATIONS) {
        ask_pods(queue, pods, GATE_DELAY);
    } else {
        for pod in pods {
            ask_pod_that_may_open(queue, pod, facts);
        }
    }
    let Some(cnf) = state.cnfs.get(&replica.deployment).filter(|_| news.every_application || news.routes) else {
        return;
    };
    ask(queue, Kind::Route, &cnf.routes.resources);
    ask_pods(queue, cnf.replicas.iter().map(|it| &it.identity.pod).filter(|it| state.is_gated(it)), Duration::ZERO);
    if !news.every_application && cnf.routes.resources.is_empty() {
        return;
    }
    ask(queue, Kind::Application, &cnf.applications);
    let members = cnf.addresses.keys().flat_map(|&address| state.gated_pods_at(address));
    let (waiting, running): (Vec<_>, Vec<_>) =
        members.partition(|key| state.pods.get(key).is_some_and(Pod::is_waiting));
    ask_pods(queue, waiting, Duration::ZERO);
    if news.every_application {
        ask_pods(queue, running, Duration::ZERO);
    }
}

pub fn of_links(queue: &mut Queue, news: &LinkNews, facts: &Facts) {
    for node in &news.nodes {
        queue.ask((Kind::Node, Key::new(facts.links.namespace().unwrap_or_default(), node)), Instant::now());
    }
    ask(queue, Kind::Application, &news.applications);
    let gated = Vec::from_iter(news.pods.iter().filter(|pod| facts.state.is_gated(pod)));
    if gated.len() > FEW_PODS {
        return ask_pods(queue, gated, GATE_DELAY);
    }
    for pod in gated {
        ask_pod_that_may_open(queue, pod, facts);
    }
}

/// The kubelet takes a pod's annotations within 0.1 s of reporting its address, and then not for a second.
fn ask_pod_that_may_open(queue: &mut Queue, pod: &Key, facts: &Facts) {
    let opens = gates::decide(facts, pod).is_some_and(|patch| patch.condition.open);
    ask_pods(queue, [pod], if opens { Duration::ZERO } else { GATE_DELAY });
}

fn ask<'a>(queue: &mut Queue, kind: Kind, keys: impl IntoIterator<Item = &'a Key>) {
    let at = Instant::now() + STATUS_DELAY;
    for key in keys {
        queue.ask((kind, key.clone()), at);
    }
}

fn ask_pods<'a>(queue: &mut Queue, keys: impl IntoIterator<Item = &'a Key>, delay: Duration) {
    let keys = Vec::from_iter(keys);
    let at = Instant::now() + delay;
    for &key in &keys {
        match keys.len() > FEW_PODS {
            true => queue.ask_when_idle((Kind::Pod, key.clone())),
            false => queue.ask((Kind::Pod, key.clone()), at),
        }
    }
}

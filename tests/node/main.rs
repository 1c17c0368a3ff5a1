//! The files of `cargo xtask dist` on a real kubelet, with real packets. `cargo xtask test --node` runs these.

#![cfg(test)]

mod agent;
mod attached;
mod destinations;
mod explain;
mod getting_started;
mod leaks;
mod operating;
mod routes;
mod starting;
mod uninstalling;

use std::collections::BTreeSet;

use lab::{
    node::{APPLICATIONS, Edge, traffic::now},
    until, until_it,
};
use parking_lot::Mutex;
use serde_json::json;

const PODS: &str = "/api/v1/namespaces/shop/pods";
const CONTROLLERS: &str = "/api/v1/namespaces/sdewan-system/pods";
const FAR: &[&str] = &["203.0.113.1"];
/// Packets enough for a pod to send until the test ends.
const ENDLESS: u32 = 1_000_000;

/// Starting a node takes half a minute, so tests take turns on one. A test that fails takes it down.
static SHARED: Mutex<Option<Edge>> = Mutex::new(None);

/// The test must leave the release and the CNF at work. Its pods in `shop` are removed for it.
fn on_the_node(test: impl FnOnce(&Edge)) {
    let mut shared = SHARED.lock();
    let edge = shared.take().unwrap_or_else(Edge::start);
    edge.namespace("shop", json!({}));
    edge.forget_packets();
    test(&edge);
    edge.delete(PODS);
    until("its pods are gone", || edge.list(PODS).is_empty());
    *shared = Some(edge);
}

/// The CNF's tables by which packets have arrived from pods whose names start so.
fn tables(edge: &Edge, pods: &str) -> Vec<u32> {
    edge.packets(pods).iter().map(|packet| packet.table).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Waits for a packet that is sent from now on, and arrives by this table.
#[track_caller]
fn goes_by(edge: &Edge, pod: &str, table: u32) {
    let start = now();
    let last = || edge.packets(pod).pop().filter(|packet| packet.sent > start);
    until_it(&format!("{pod} goes by table {table}"), last, |last| last.as_ref().is_some_and(|it| it.table == table));
}

fn edit_web(edge: &Edge, spec: serde_json::Value) {
    edge.patch(&format!("{APPLICATIONS}/web"), json!({"spec": spec}));
}

#[track_caller]
fn all_in_sync(edge: &Edge) {
    let is_in_sync = |it: &serde_json::Value| {
        it["status"]["state"] == "In Sync"
            && it["status"]["observedGeneration"] == it["metadata"]["generation"]
            && it["metadata"]["deletionTimestamp"].is_null()
    };
    until_it("every application is in sync", || edge.list(APPLICATIONS), |all| all.iter().all(is_in_sync));
}

fn stop_the_controller(edge: &Edge) {
    edge.shell("kubectl scale --namespace=sdewan-system deployment/sdewan-sync --replicas=0");
    until("the controller is gone", || edge.list(CONTROLLERS).is_empty());
}

fn start_the_controller(edge: &Edge) {
    edge.shell("kubectl scale --namespace=sdewan-system deployment/sdewan-sync --replicas=1");
    edge.admits_pods();
}

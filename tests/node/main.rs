//! The files of `cargo xtask dist` on a real kubelet, with real packets. `cargo xtask test --node` runs these.

#![cfg(test)]

mod starting;
mod uninstalling;

use std::collections::BTreeSet;

use lab::node::{Edge, WAIT};
use parking_lot::Mutex;
use serde_json::json;

const FAR: &[&str] = &["203.0.113.1"];
/// Packets enough for a pod to send until the test ends.
const ENDLESS: u32 = 1_000_000;

/// Starting a node takes half a minute, so tests take turns on one. A test that fails takes it down.
static SHARED: Mutex<Option<Edge>> = Mutex::new(None);

/// The test must leave the release and the CNF at work. Its pods in `shop`, which has the label, are removed for it.
fn on_the_node(test: impl FnOnce(&Edge)) {
    let mut shared = SHARED.lock();
    let edge = shared.take().unwrap_or_else(Edge::start);
    edge.namespace("shop", json!({WAIT: "true"}));
    test(&edge);
    edge.delete("/api/v1/namespaces/shop/pods");
    *shared = Some(edge);
}

/// The CNF's tables by which packets have arrived from pods whose names start so.
fn tables(edge: &Edge, pods: &str) -> Vec<u32> {
    edge.packets(pods).iter().map(|packet| packet.table).collect::<BTreeSet<_>>().into_iter().collect()
}

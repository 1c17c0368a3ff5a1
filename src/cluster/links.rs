//! The two watches that links need: on the agents' objects, and on the API server's own addresses.

use std::net::Ipv4Addr;

use futures::StreamExt;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, Client, ResourceExt, runtime::watcher::Config};
use tokio::sync::{mpsc, watch::Sender};

use super::watch::{self, Change};
use crate::api::node::SdewanNode;

pub enum LinkEvent {
    /// `None` stands for an object that is gone.
    Node(String, Option<Box<SdewanNode>>),
    /// Every node's object follows. One that is left out by `NodesCurrent(true)` has been deleted.
    ListingNodes,
    NodesCurrent(bool),
    ApiServer(Vec<Ipv4Addr>),
}

/// Never ends.
pub async fn follow(client: &Client, namespace: &str, answers: &Sender<bool>, events: &mpsc::Sender<LinkEvent>) {
    let namespace = namespace.to_owned();
    let nodes = watch::follow_in(
        client,
        move |client| Api::namespaced(client, &namespace),
        Config::default(),
        answers.subscribe(),
    );
    let nodes = nodes.map(|change: Change<SdewanNode>| match change {
        Change::Applied(mut node) => {
            node.metadata.managed_fields = None;
            Some(LinkEvent::Node(node.name_any(), Some(node.into())))
        }
        Change::Deleted(node) => Some(LinkEvent::Node(node.name_any(), None)),
        Change::Listing => Some(LinkEvent::ListingNodes),
        Change::Listed | Change::CaughtUp => Some(LinkEvent::NodesCurrent(true)),
        Change::Behind => Some(LinkEvent::NodesCurrent(false)),
    });
    // Some network plugins translate the API server's Service before routing, so its own addresses must stay off links.
    let only_its_own = Config::default().fields("metadata.name=kubernetes");
    let api_server =
        watch::follow_in(client, |client| Api::namespaced(client, "default"), only_its_own, answers.subscribe());
    let mut has_addresses = false;
    let api_server = api_server.map(move |change: Change<EndpointSlice>| match change {
        Change::Applied(slice) => {
            has_addresses = true;
            let addresses = slice.endpoints.into_iter().flat_map(|endpoint| endpoint.addresses);
            Some(LinkEvent::ApiServer(addresses.filter_map(|address| address.parse().ok()).collect()))
        }
        Change::Listed if !has_addresses => Some(LinkEvent::ApiServer(Vec::new())),
        _ => None,
    });
    let mut all = futures::stream::select(nodes, api_server);
    while let Some(event) = all.next().await {
        if let Some(event) = event {
            // The receiver goes only as the process ends.
            let _ = events.send(event).await;
        }
    }
}

//! Reads what `explain` needs: the applications once, and after that only what is still being waited for.

use std::{
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use kube::Client;

use super::{Applications, Explanation, Subject, explain};
use crate::{
    api::SdewanApplication,
    cluster::{crd, lease::liveness, slim},
    fleet::{Failure, Fault, Link, found},
    inspect::{APPLICATIONS, PODS, Reported, Sight, addresses_of, each_in_sight, path, projected},
    model::{CrdState, Key, Pod},
};

/// Status follows a change by up to half a second, and this command often follows one too.
const WAIT_FOR_STATUS: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub enum Wanted {
    Name(String),
    Address(Ipv4Addr),
}

pub async fn ask(client: &Client, wanted: &Wanted, namespace: Option<&str>) -> anyhow::Result<Explanation> {
    let (link, mut notes) = (Link::quiet(client, PATIENCE), Vec::new());
    let (key, pod) = match wanted {
        Wanted::Name(name) => read_pod(link, &Key::new(namespace.unwrap_or(client.default_namespace()), name)).await?,
        Wanted::Address(address) => find_pod(link, *address, namespace, &mut notes).await?,
    };
    let mut applications = list_applications(link, key.namespace(), &mut notes).await?;
    let mut subject = Subject { key, pod, namespace_labels: None, node_labels: None };
    let (absence, start) = (why_status_is_stale(client).await, Instant::now());
    loop {
        read_labels(link, &mut subject, &applications).await;
        let explanation = explain(&subject, &applications, absence.as_deref(), notes.clone());
        if !explanation.is_pending() || start.elapsed() > WAIT_FOR_STATUS {
            return Ok(explanation);
        }
        tokio::time::sleep(POLL).await;
        subject.pod = read_pod(link, &subject.key).await?.1;
        for pending in explanation.applications.iter().filter(|finding| finding.is_pending()) {
            let path = format!("{}/{}", path(APPLICATIONS, Some(&pending.namespace)), pending.name);
            match found(link.get(&path).await) {
                Ok(Some(object)) => applications.extend([Reported::of(object)]),
                Ok(None) => drop(applications.remove(&Key::new(&pending.namespace, &pending.name))),
                // The right to list is not the right to get, and the answer so far is a true one.
                Err(_) => return Ok(explanation),
            }
        }
    }
}

async fn why_status_is_stale(client: &Client) -> Option<String> {
    let definition = crd::Definition::of::<SdewanApplication>();
    match tokio::time::timeout(PATIENCE, definition.state(client)).await {
        Ok(Ok(CrdState::Unfit)) => Some(format!("The CRD {}.", crd::meaning(CrdState::Unfit))),
        _ => liveness(client).await.absence(),
    }
}

async fn read_pod(link: Link<'_>, key: &Key) -> anyhow::Result<(Key, Pod)> {
    let (namespace, name) = (key.namespace(), key.name());
    let pod = found(link.get(&format!("{}/{name}", path(PODS, Some(namespace)))).await);
    let pod = pod.map_err(Fault::from).context("cannot read the pod")?;
    pod.map(projected)
        .with_context(|| format!("there is no pod {name} in namespace {namespace}; give its namespace with -n"))
}

/// The API server cannot search the annotations that hold secondary addresses, so every pod is looked at.
async fn find_pod(
    link: Link<'_>,
    address: Ipv4Addr,
    namespace: Option<&str>,
    notes: &mut Vec<String>,
) -> anyhow::Result<(Key, Pod)> {
    let (home, mut pods) = (namespace.unwrap_or(link.client.default_namespace()), Vec::new());
    let add = |object: slim::Pod| {
        let is_staying = kube::Resource::meta(&object).deletion_timestamp.is_none();
        let (key, pod) = projected(object);
        let (has_it, is_primary) = (addresses_of(&pod).any(|own| own == address), pod.address == Some(address));
        // A pod that has ended, or is on the host network, may still be the one that is meant.
        if (has_it || is_primary) && namespace.is_none_or(|only| only == key.namespace()) {
            pods.push(((has_it, is_primary, is_staying), key, pod));
        }
        Ok(())
    };
    let sight = each_in_sight(link, PODS, home, add).await.context("cannot list the pods")?;
    pods.sort_by_key(|(likelihood, ..)| *likelihood);
    let Some((_, key, pod)) = pods.pop() else {
        let within =
            if sight == Sight::Everywhere && namespace.is_none() { String::new() } else { format!(" in {home}") };
        bail!(match sight {
            Sight::Nowhere =>
                format!("you may not list the pods{within}; give the pod's name, or its namespace with -n"),
            _ => format!("no pod{within} has the address {address}; the controller's log says which had it before"),
        })
    };
    let rivals: Vec<_> = pods.iter().filter(|((has_it, ..), ..)| *has_it).map(|(_, key, _)| key).collect();
    if !rivals.is_empty() {
        notes
            .push(format!("The address is also given for {}, and rules go by address.", crate::text::some_of(&rivals)));
    }
    Ok((key, pod))
}

async fn list_applications(link: Link<'_>, namespace: &str, notes: &mut Vec<String>) -> anyhow::Result<Applications> {
    let mut applications = Applications::new();
    let mut add = |object| {
        applications.extend([Reported::of(object)]);
        Ok(())
    };
    let mut listed = link.each(&path(APPLICATIONS, None), &mut add).await;
    if listed.as_ref().is_err_and(|failure| failure.is(403)) {
        notes.push(format!("You may list applications only in {namespace}; one elsewhere may select the pod too."));
        listed = link.each(&path(APPLICATIONS, Some(namespace)), &mut add).await;
    }
    listed.map(|()| applications).map_err(|failure: Failure| match failure.is(404) {
        true => Fault::missing_crd().into(),
        false => anyhow!("cannot list the applications: {}", Fault::from(failure)),
    })
}

/// Those that some application selects by, and that are not known yet.
async fn read_labels(link: Link<'_>, subject: &mut Subject, applications: &Applications) {
    let scopes = || applications.values().filter_map(|reported| reported.application.scope());
    if subject.namespace_labels.is_none() && scopes().any(|scope| scope.namespaces.is_some()) {
        let namespace = link.get(&format!("/api/v1/namespaces/{}", subject.key.namespace())).await;
        subject.namespace_labels = namespace.ok().map(slim::Namespace::project);
    }
    let is_needed = subject.node_labels.is_none() && scopes().any(|scope| scope.nodes.is_some());
    if let Some(node) = subject.pod.node.as_ref().filter(|_| is_needed) {
        subject.node_labels = link.get(&format!("/api/v1/nodes/{}", node.name())).await.ok().map(slim::Node::project);
    }
}

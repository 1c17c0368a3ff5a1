//! Finds the pods that a question is about.

use std::{net::Ipv4Addr, str::FromStr};

use anyhow::{Context, bail};
use kube::{Resource, api::ListParams, core::Request};
use serde_json::value::RawValue;

use super::{
    Question, Subject,
    workload::{self, Kind, Owners, Workload},
};
use crate::{
    api::object_name,
    cluster::slim,
    fleet::{Fault, Link, found},
    inspect::{PODS, Sight, addresses_of, each_in_sight, path, projected},
    model::Key,
    text::some_of,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Wanted {
    Name(String),
    Address(Ipv4Addr),
    Workload(Workload),
    /// The pods that a label selector matches.
    Labelled(String),
    /// The pods whose traffic to the question's destination is meant to be steered.
    SteeredThere,
}

/// A pod can be named like an address, and `pod/` then says which is meant.
impl FromStr for Wanted {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('/') {
            Some((kind, name)) if ["po", "pod", "pods"].contains(&&*kind.to_lowercase()) => {
                Ok(Self::Name(object_name(name)?))
            }
            Some((kind, name)) => Ok(Self::Workload(Workload { kind: Kind::named(kind)?, name: object_name(name)? })),
            None => text
                .parse()
                .map(Self::Address)
                .or_else(|_| object_name(text).map(Self::Name))
                .map_err(|fault| format!("{fault}; or an IPv4 address, or a workload such as deploy/NAME")),
        }
    }
}

pub enum Found {
    Pods(Vec<Subject>),
    /// The site has no such pod or workload. The sentence says where it was looked for.
    Absent(String),
}

impl Subject {
    fn new(object: slim::Pod) -> Self {
        let owners = Vec::from_iter(workload::controller(object.meta()));
        let (key, pod) = projected(object);
        Self { key, pod, owners, namespace_labels: None, node_labels: None }
    }
}

pub async fn find(link: Link<'_>, question: &Question, notes: &mut Vec<String>) -> anyhow::Result<Found> {
    let given = question.namespace.as_deref().filter(|_| !question.all_namespaces);
    let namespace = (!question.all_namespaces).then(|| given.unwrap_or(link.client.default_namespace()));
    let absent = |what: String| {
        Found::Absent(match namespace {
            Some(namespace) => format!("there is no {what} in namespace {namespace}; give its namespace with -n"),
            None => format!("there is no {what} in any namespace"),
        })
    };
    let mut pods = match &question.wanted {
        Wanted::Name(name) => {
            let pods = match namespace {
                Some(namespace) => Vec::from_iter(read(link, &Key::new(namespace, name)).await?),
                None => list(link, None, ListParams::default().fields(&format!("metadata.name={name}"))).await?,
            };
            if pods.is_empty() {
                return Ok(absent(format!("pod {name}")));
            }
            pods
        }
        Wanted::Address(address) => match with_address(link, *address, given, notes).await? {
            Found::Pods(pods) => pods,
            absent => return Ok(absent),
        },
        Wanted::Workload(workload) => {
            let places = workload.find(link, namespace).await?;
            if places.is_empty() {
                return Ok(absent(workload.to_string()));
            }
            return Ok(Found::Pods(of_workload(link, workload, places).await?));
        }
        Wanted::Labelled(selector) => list(link, namespace, ListParams::default().labels(selector)).await?,
        Wanted::SteeredThere => {
            let mut pods = list(link, namespace, ListParams::default()).await?;
            pods.retain(|subject| addresses_of(&subject.pod).next().is_some());
            pods
        }
    };
    add_owners(link, &mut pods).await?;
    Ok(Found::Pods(pods))
}

pub async fn read(link: Link<'_>, key: &Key) -> anyhow::Result<Option<Subject>> {
    let pod = found(link.get(&format!("{}/{}", path(PODS, Some(key.namespace())), key.name())).await);
    Ok(pod.map_err(Fault::from).context("cannot read the pod")?.map(Subject::new))
}

async fn list(link: Link<'_>, namespace: Option<&str>, params: ListParams) -> anyhow::Result<Vec<Subject>> {
    let (collection, mut pods) = (Request::new(path(PODS, namespace)), Vec::new());
    let take = |page: &[&RawValue]| {
        for item in page {
            pods.push(Subject::new(serde_json::from_str(item.get())?));
        }
        Ok(())
    };
    let listed = link.pages(|params| collection.list(params), params, take).await;
    listed.map_err(Fault::from).context("cannot list the pods")?;
    Ok(pods)
}

async fn of_workload(
    link: Link<'_>,
    workload: &Workload,
    places: Vec<(String, Option<String>)>,
) -> anyhow::Result<Vec<Subject>> {
    let mut all = Vec::new();
    for (namespace, selector) in places {
        let has_selector = selector.is_some();
        let params = ListParams { label_selector: selector, ..ListParams::default() };
        let mut pods = list(link, Some(&namespace), params).await?;
        add_owners(link, &mut pods).await?;
        pods.retain(|pod| (has_selector || !pod.owners.is_empty()) && workload.may_own(&pod.owners));
        let name = workload.to_string();
        for pod in pods.iter_mut().filter(|pod| !pod.owners.contains(&name)) {
            pod.owners.push(name.clone());
        }
        all.append(&mut pods);
    }
    Ok(all)
}

/// Adds the controller of each pod's controller.
async fn add_owners(link: Link<'_>, pods: &mut [Subject]) -> anyhow::Result<()> {
    let mut cache = Owners::default();
    for Subject { key, pod, owners, .. } in pods {
        let Some(controller) = owners.first() else { continue };
        match pod.labels.get("pod-template-hash").and_then(|hash| workload::deployment_by_hash(controller, hash)) {
            Some(deployment) => owners.push(deployment),
            None => *owners = cache.of(link, key.namespace(), controller).await.context("cannot read a pod's owner")?,
        }
    }
    Ok(())
}

/// The API server cannot search the annotations that hold secondary addresses, so every pod is looked at.
async fn with_address(
    link: Link<'_>,
    address: Ipv4Addr,
    namespace: Option<&str>,
    notes: &mut Vec<String>,
) -> anyhow::Result<Found> {
    let (home, mut pods) = (namespace.unwrap_or(link.client.default_namespace()), Vec::new());
    let add = |object: slim::Pod| {
        let is_staying = object.meta().deletion_timestamp.is_none();
        let subject = Subject::new(object);
        let has_it = addresses_of(&subject.pod).any(|own| own == address);
        let is_primary = subject.pod.address == Some(address);
        // A pod that has ended, or is on the host network, may still be the one that is meant.
        if (has_it || is_primary) && namespace.is_none_or(|only| only == subject.key.namespace()) {
            pods.push(((has_it, is_primary, is_staying), subject));
        }
        Ok(())
    };
    let sight = each_in_sight(link, PODS, home, add).await.context("cannot list the pods")?;
    if sight == Sight::Nowhere {
        bail!("you may not list the pods in {home}; give the pod's name, or its namespace with -n");
    }
    pods.sort_by_key(|(likelihood, _)| *likelihood);
    let Some((_, subject)) = pods.pop() else {
        let within =
            if sight == Sight::Everywhere && namespace.is_none() { String::new() } else { format!(" in {home}") };
        let cause = format!("no pod{within} has the address {address}; the controller's log says which had it before");
        return Ok(Found::Absent(cause));
    };
    let rivals: Vec<_> = pods.iter().filter(|((has_it, ..), _)| *has_it).map(|(_, rival)| &rival.key).collect();
    if !rivals.is_empty() {
        notes.push(format!("The address is also given for {}, and rules go by address.", some_of(&rivals)));
    }
    Ok(Found::Pods(vec![subject]))
}

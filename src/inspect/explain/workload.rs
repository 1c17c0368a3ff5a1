//! Workloads as kubectl names them, and the workload that a pod belongs to.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
};

use anyhow::Context;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, OwnerReference};
use serde::Deserialize;

use crate::{
    fleet::{Failure, Fault, Link, found},
    inspect::path,
    model::Key,
};

#[derive(Debug, PartialEq)]
pub struct Kind {
    name: &'static str,
    short: &'static str,
    group: &'static str,
}

const DEPLOYMENT: Kind = Kind { name: "deployment", short: "deploy", group: "apps" };
const REPLICA_SET: Kind = Kind { name: "replicaset", short: "rs", group: "apps" };
const JOB: Kind = Kind { name: "job", short: "job", group: "batch" };
const KINDS: [&Kind; 7] = [
    &DEPLOYMENT,
    &Kind { name: "statefulset", short: "sts", group: "apps" },
    &Kind { name: "daemonset", short: "ds", group: "apps" },
    &REPLICA_SET,
    &JOB,
    &Kind { name: "cronjob", short: "cj", group: "batch" },
    &Kind { name: "replicationcontroller", short: "rc", group: "" },
];

impl Kind {
    /// From any of kubectl's spellings, such as `deploy`, `Deployments` or `deployment.v1.apps`.
    pub fn named(text: &str) -> Result<&'static Self, String> {
        let text = text.to_lowercase();
        let (word, group) = text.split_once('.').unwrap_or((&text, ""));
        let is_meant = |kind: &&Self| {
            ([kind.name, kind.short].contains(&word) || word.strip_suffix('s') == Some(kind.name))
                && ["", kind.group].contains(&group.strip_prefix("v1.").unwrap_or(group))
        };
        KINDS.into_iter().find(is_meant).ok_or_else(|| {
            let kinds = crate::text::joined(KINDS.map(|kind| kind.short), ", ");
            format!("expected a Kubernetes name, or one of pod, {kinds} before the slash; a namespace goes in -n")
        })
    }

    fn path(&self, namespace: Option<&str>) -> String {
        let root = if self.group.is_empty() { "/api/v1".into() } else { format!("/apis/{}/v1", self.group) };
        path((&root, &format!("{}s", self.name)), namespace)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub kind: &'static Kind,
    pub name: String,
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.kind.name, self.name)
    }
}

#[derive(Deserialize)]
struct Object {
    metadata: ObjectMeta,
    spec: Spec,
}

#[derive(Deserialize)]
struct Spec {
    /// A CronJob has none.
    selector: Option<Selector>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Selector {
    /// A ReplicationController's.
    Labels(BTreeMap<String, String>),
    Full(LabelSelector),
}

impl Selector {
    fn into_query(self) -> anyhow::Result<String> {
        let full = match self {
            Self::Labels(labels) => LabelSelector { match_labels: Some(labels), match_expressions: None },
            Self::Full(full) => full,
        };
        Ok(kube::core::Selector::try_from(full)?.to_string())
    }
}

impl Workload {
    /// Each namespace that has the workload, with the label selector of its pods there.
    pub async fn find(&self, link: Link<'_>, namespace: Option<&str>) -> anyhow::Result<Vec<(String, Option<String>)>> {
        let (collection, mut objects) = (self.kind.path(namespace), Vec::<Object>::new());
        let read = match namespace {
            Some(_) => found(link.get(&format!("{collection}/{}", self.name)).await).map(|it| objects.extend(it)),
            None => {
                let add = |object: Object| {
                    objects.extend(Some(object).filter(|it| it.metadata.name.as_ref() == Some(&self.name)));
                    Ok(())
                };
                link.each(&collection, add).await
            }
        };
        read.map_err(Fault::from).with_context(|| format!("cannot read {self}"))?;
        let place = |Object { metadata, spec }| {
            Ok((metadata.namespace.unwrap_or_default(), spec.selector.map(Selector::into_query).transpose()?))
        };
        objects.into_iter().map(place).collect()
    }

    /// Whether a pod with these owners is the workload's, given that its labels match. Selectors can overlap, as a
    /// canary's does. A pod with no owner is about to be adopted.
    pub fn may_own(&self, owners: &[String]) -> bool {
        match owners {
            [] => true,
            // The user may not read the ReplicaSet, or it is gone. A Deployment names its own after itself.
            [only] if *self.kind == DEPLOYMENT && only.starts_with(&format!("replicaset/{}-", self.name)) => true,
            _ => owners.contains(&self.to_string()),
        }
    }
}

/// An object's controller, as `kind/name`.
pub fn controller(metadata: &ObjectMeta) -> Option<String> {
    let is_controller = |owner: &&OwnerReference| owner.controller == Some(true);
    let owner = metadata.owner_references.iter().flatten().find(is_controller)?;
    Some(format!("{}/{}", owner.kind.to_lowercase(), owner.name))
}

/// A cache of the controllers of ReplicaSets and Jobs.
#[derive(Default)]
pub struct Owners(HashMap<Key, Option<String>>);

impl Owners {
    /// The pod's controller, and then that one's, such as a ReplicaSet and its Deployment.
    pub async fn of(&mut self, link: Link<'_>, namespace: &str, controller: &str) -> Result<Vec<String>, Fault> {
        let key = Key::new(namespace, controller);
        if !self.0.contains_key(&key) {
            self.0.insert(key.clone(), read_controller(link, namespace, controller).await?);
        }
        Ok([controller.to_owned()].into_iter().chain(self.0.get(&key).cloned().flatten()).collect())
    }
}

/// The Deployment of a pod's ReplicaSet, where the pod's label `pod-template-hash` tells it. That saves a request.
pub fn deployment_by_hash(controller: &str, hash: &str) -> Option<String> {
    let name = controller.strip_prefix("replicaset/")?.strip_suffix(hash)?.strip_suffix('-')?;
    Some(format!("{}/{name}", DEPLOYMENT.name))
}

async fn read_controller(link: Link<'_>, namespace: &str, of: &str) -> Result<Option<String>, Fault> {
    #[derive(Deserialize)]
    struct Owned {
        metadata: ObjectMeta,
    }
    let Some((kind, name)) = of.split_once('/') else { return Ok(None) };
    // A pod's owner can write any text as the name, and it goes into a URL.
    let (Some(kind), Ok(name)) =
        ([REPLICA_SET, JOB].into_iter().find(|it| it.name == kind), crate::api::object_name(name))
    else {
        return Ok(None);
    };
    let owned: Result<Owned, Failure> = link.get(&format!("{}/{name}", kind.path(Some(namespace)))).await;
    match owned {
        Err(failure) if failure.is(403) || failure.is(404) => Ok(None),
        owned => Ok(controller(&owned?.metadata)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_known_by_each_of_kubectls_spellings() {
        for text in ["deploy", "deployment", "Deployments", "deployment.apps", "deployments.v1.apps"] {
            assert_eq!(Kind::named(text), Ok(&DEPLOYMENT), "{text}");
        }
        for text in ["shop", "deployment.batch", ""] {
            assert!(Kind::named(text).unwrap_err().contains("deploy, sts, ds"), "{text}");
        }
    }
}

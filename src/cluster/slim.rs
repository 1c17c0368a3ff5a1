//! Objects cut down at the door: only the fields that matter are decoded, and then projected into `model`'s values.

mod ours;

use std::{collections::BTreeMap, fmt, net::IpAddr};

use k8s_openapi::{
    api::{apps::v1 as apps, core::v1 as core},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time},
};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Deserializer, de};

pub use self::ours::{Application, Ours, Route};
use super::network;
use crate::{
    api::{self, LabelSelector, node},
    model::{
        self, Attachments, Extras, FillGate, ForLinks, Gate, GateCondition, Identity, Injected, Key, Labels, Life,
        NetworkAnnotation, PackedGate, Replica,
    },
};

/// Longer than anything that we write in a pod's condition or annotation. Its owner can write far more.
const LONGEST_TEXT: usize = 2048;
/// The kubelet's reasons for a container whose image it cannot get.
const PULL_FAILURES: [&str; 4] = ["ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"];

pub fn key(object: &impl Resource) -> Key {
    let meta = object.meta();
    Key::new(meta.namespace.as_deref().unwrap_or(""), meta.name.as_deref().unwrap_or(""))
}

fn created(meta: &ObjectMeta) -> i64 {
    meta.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second())
}

fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(LONGEST_TEXT)].into()
}

/// Those that the controller reads. The rest can take 256 KiB.
#[derive(Default)]
struct Annotations(BTreeMap<String, String>);

impl<'de> Deserialize<'de> for Annotations {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> de::Visitor<'de> for Annotations {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("annotations")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            if key.starts_with("sdewan.akraino.org/") || key.parse::<NetworkAnnotation>().is_ok() {
                self.0.insert(key, map.next_value()?);
            } else {
                map.next_value::<de::IgnoredAny>()?;
            }
        }
        Ok(self)
    }
}

/// Leaves out `managedFields`, which is often half of an object.
fn metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Kept {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        generation: Option<i64>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        finalizers: Option<Vec<String>>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<Annotations>,
        owner_references: Option<Vec<OwnerReference>>,
    }
    let kept = Kept::deserialize(deserializer)?;
    Ok(ObjectMeta {
        name: kept.name,
        namespace: kept.namespace,
        uid: kept.uid,
        resource_version: kept.resource_version,
        generation: kept.generation,
        creation_timestamp: kept.creation_timestamp,
        deletion_timestamp: kept.deletion_timestamp,
        finalizers: kept.finalizers,
        labels: kept.labels,
        annotations: kept.annotations.map(|kept| kept.0),
        owner_references: kept.owner_references,
        ..ObjectMeta::default()
    })
}

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = core::Pod)]
pub struct Pod {
    #[serde(deserialize_with = "metadata")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: PodSpec,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: String,
    host_network: bool,
    readiness_gates: Vec<core::PodReadinessGate>,
    init_containers: Vec<InitContainer>,
}

/// An entry in the spec or in the status. Only the latter has a state.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct InitContainer {
    name: Box<str>,
    state: ContainerState,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct ContainerState {
    waiting: Option<Waiting>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Waiting {
    reason: Box<str>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: String,
    #[serde(rename = "podIP")]
    pod_ip: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<core::PodIP>,
    conditions: Vec<PodCondition>,
    container_statuses: Vec<ContainerStatus>,
    init_container_statuses: Vec<InitContainer>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct PodCondition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    restart_count: i64,
}

impl Pod {
    pub fn project(self, reads_networks: bool) -> model::Pod {
        self.project_with(reads_networks, ForLinks::default())
    }

    /// The same, with what the links need.
    pub fn project_for_links(self, reads_networks: bool) -> model::Pod {
        let is_terminating = self.metadata.deletion_timestamp.is_some();
        let is_agent = self.labels().get(node::COMPONENT_LABEL).is_some_and(|it| it == node::AGENT_COMPONENT);
        let for_links = ForLinks {
            uid: self.uid().filter(|_| !self.lists_gate(api::STEERED)).map(Into::into),
            is_terminating,
            is_ready_agent: is_agent && !is_terminating && self.life().ready,
        };
        self.project_with(reads_networks, for_links)
    }

    fn project_with(self, reads_networks: bool, for_links: ForLinks) -> model::Pod {
        let texts = std::iter::once(&self.status.pod_ip).chain(self.status.pod_ips.iter().map(|entry| &entry.ip));
        let primary = self.status.pod_ip.parse::<IpAddr>().ok();
        let finished = matches!(self.status.phase.as_str(), "Succeeded" | "Failed");
        let node = (!self.spec.node_name.is_empty()).then(|| Key::cluster_wide(&self.spec.node_name));
        // A pod that was restored from a backup has its old annotations before it has been anywhere.
        let is_attached = reads_networks && (node.is_some() || primary.is_some());
        let extras = Extras {
            for_links,
            replica: primary.filter(|_| !finished).and_then(|address| self.replica(address)).map(Box::new),
            fill_gate: self.fill_gate().filter(|_| !finished).map(Box::new),
            attachments: match is_attached {
                true => network::attachments(self.annotations(), self.metadata.namespace.as_deref().unwrap_or("")),
                false => Attachments::default(),
            },
        };
        let address = texts.into_iter().find_map(|text| text.parse().ok());
        model::Pod {
            labels: Labels::new(self.labels()),
            node,
            address,
            gate: self.gate(primary).filter(|_| !finished).map(|gate| PackedGate::new(gate, address)),
            host_network: self.spec.host_network,
            finished,
            finished_by_deletion: finished && self.metadata.deletion_timestamp.is_some(),
            extras: (extras != Extras::default()).then(|| Box::new(extras)),
        }
    }

    fn condition(&self, kind: &str) -> Option<GateCondition> {
        let condition = self.status.conditions.iter().find(|condition| condition.r#type == kind)?;
        let (reason, message) = (shortened(&condition.reason), shortened(&condition.message));
        Some(GateCondition { open: condition.status == "True", reason, message })
    }

    fn lists_gate(&self, kind: &str) -> bool {
        self.spec.readiness_gates.iter().any(|gate| gate.condition_type == kind)
    }

    fn life(&self) -> Life {
        let restarts = self.status.container_statuses.iter().map(|container| container.restart_count).sum::<i64>();
        let readiness = if self.lists_gate(api::FILLED) { "ContainersReady" } else { "Ready" };
        Life { ready: self.condition(readiness).is_some_and(|ready| ready.open), restarts: restarts as u32 }
    }

    /// Labels alone do not make a pod a replica, or any pod could ask for the CNF's password.
    fn replica(&self, address: IpAddr) -> Option<Replica> {
        self.labels().get(api::PURPOSE_LABEL)?;
        let mut owners = self.owner_references().iter();
        let replica_set = owners.find(|owner| owner.controller == Some(true) && owner.kind == "ReplicaSet")?;
        let (deployment, _template_hash) = replica_set.name.rsplit_once('-')?;
        let (pod, secret) = (key(self), |label| self.labels().get(label).filter(|name| !name.is_empty()).cloned());
        let identity = Identity {
            deployment: Key::new(pod.namespace(), &shortened(deployment)),
            pod,
            uid: self.uid()?,
            address,
            account_secret: secret(api::ACCOUNT_SECRET_LABEL),
            cert_secret: secret(api::CERT_SECRET_LABEL),
        };
        let terminating = self.metadata.deletion_timestamp.is_some();
        Some(Replica { identity, life: self.life(), terminating, created: created(&self.metadata) })
    }

    fn gate(&self, primary: Option<IpAddr>) -> Option<Gate> {
        Some(Gate {
            uid: self.uid().filter(|_| self.lists_gate(api::STEERED))?,
            created: created(&self.metadata),
            primary,
            condition: self.condition(api::STEERED),
            annotation: self.annotations().get(api::STEERED).map(|text| shortened(text)),
            injected: self.injected(),
        })
    }

    fn injected(&self) -> Option<Injected> {
        let is_ours = |container: &&InitContainer| container.name.starts_with(api::WAIT_CONTAINER);
        self.spec.init_containers.iter().find(is_ours)?;
        let waiting = self.status.init_container_statuses.iter().find(is_ours).and_then(|it| it.state.waiting.as_ref());
        let cannot_pull = waiting.is_some_and(|waiting| PULL_FAILURES.contains(&&*waiting.reason));
        Some(if cannot_pull { Injected::CannotPullImage } else { Injected::InOrder })
    }

    fn fill_gate(&self) -> Option<FillGate> {
        let uid = self.uid().filter(|_| self.lists_gate(api::FILLED))?;
        Some(FillGate { uid, life: self.life(), condition: self.condition(api::FILLED) })
    }
}

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = apps::Deployment)]
pub struct Deployment {
    #[serde(deserialize_with = "metadata")]
    metadata: ObjectMeta,
    spec: DeploymentSpec,
}

#[derive(Clone, Debug, Deserialize)]
struct DeploymentSpec {
    selector: LabelSelector,
    template: Template,
}

#[derive(Clone, Debug, Deserialize)]
struct Template {
    #[serde(default, deserialize_with = "metadata")]
    metadata: ObjectMeta,
}

impl Deployment {
    pub fn project(self) -> Option<model::Deployment> {
        let purpose = |meta: &ObjectMeta| meta.labels.as_ref()?.get(api::PURPOSE_LABEL).cloned();
        let purpose = purpose(&self.metadata).or_else(|| purpose(&self.spec.template.metadata))?;
        Some(model::Deployment { purpose, selector: self.spec.selector.parse().ok()? })
    }
}

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = core::Namespace)]
pub struct Namespace {
    #[serde(deserialize_with = "metadata")]
    metadata: ObjectMeta,
}

impl Namespace {
    pub fn project(self) -> Labels {
        Labels::new(self.labels())
    }
}

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = core::Node)]
pub struct Node {
    #[serde(deserialize_with = "metadata")]
    metadata: ObjectMeta,
}

impl Node {
    pub fn project(self) -> Labels {
        Labels::new(self.labels())
    }
}

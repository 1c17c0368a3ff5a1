//! Objects cut down at the door: only the fields that matter are decoded, and then projected for `index`.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::{
    api::{apps::v1 as apps, core::v1 as core},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time},
};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::{
    api::{self, LabelSelector, SdewanApplication},
    index::{self, Attachments, Extras, Gate, GateCondition, Identity, Key, Labels, Life, Replica, Reported, Selector},
    text::excerpt,
};

pub fn key(object: &impl Resource) -> Key {
    let meta = object.meta();
    Key::new(meta.namespace.as_deref().unwrap_or(""), meta.name.as_deref().unwrap_or(""))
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
        deletion_timestamp: Option<Time>,
        finalizers: Option<Vec<String>>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
        owner_references: Option<Vec<OwnerReference>>,
    }
    let kept = Kept::deserialize(deserializer)?;
    Ok(ObjectMeta {
        name: kept.name,
        namespace: kept.namespace,
        uid: kept.uid,
        resource_version: kept.resource_version,
        generation: kept.generation,
        deletion_timestamp: kept.deletion_timestamp,
        finalizers: kept.finalizers,
        labels: kept.labels,
        annotations: kept.annotations,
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
    host_network: bool,
    readiness_gates: Vec<core::PodReadinessGate>,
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
    pub fn project(self, reads_networks: bool) -> index::Pod {
        let texts = std::iter::once(&self.status.pod_ip).chain(self.status.pod_ips.iter().map(|entry| &entry.ip));
        let primary = self.status.pod_ip.parse::<IpAddr>().ok();
        let finished = matches!(self.status.phase.as_str(), "Succeeded" | "Failed");
        let namespace = self.metadata.namespace.as_deref().unwrap_or("");
        let extras = Extras {
            replica: primary.filter(|_| !finished).and_then(|address| self.replica(address)),
            gate: self.gate(primary).filter(|_| !finished),
            attachments: match reads_networks {
                true => Attachments::read(self.annotations(), namespace),
                false => Attachments::default(),
            },
        };
        index::Pod {
            labels: Labels::new(self.labels()),
            address: texts.into_iter().find_map(|text| text.parse().ok()),
            host_network: self.spec.host_network,
            finished,
            extras: (extras != Extras::default()).then(|| Box::new(extras)),
        }
    }

    fn condition(&self, kind: &str) -> Option<&PodCondition> {
        self.status.conditions.iter().find(|condition| condition.r#type == kind)
    }

    /// Labels alone do not make a pod a replica, or any pod could ask for the CNF's password.
    fn replica(&self, address: IpAddr) -> Option<Replica> {
        self.labels().get(api::PURPOSE_LABEL)?;
        let mut owners = self.owner_references().iter();
        let replica_set = owners.find(|owner| owner.controller == Some(true) && owner.kind == "ReplicaSet")?;
        let (deployment, _template_hash) = replica_set.name.rsplit_once('-')?;
        let (pod, secret) = (key(self), |label| self.labels().get(label).filter(|name| !name.is_empty()).cloned());
        let identity = Identity {
            deployment: Key::new(pod.namespace(), deployment),
            pod,
            uid: self.uid()?,
            address,
            account_secret: secret("cnf-account-secret"),
            cert_secret: secret("cnf-cert-secret"),
        };
        let restarts = self.status.container_statuses.iter().map(|container| container.restart_count).sum::<i64>();
        let ready = self.condition("Ready").is_some_and(|ready| ready.status == "True");
        Some(Replica { identity, life: Life { ready, restarts: restarts as u32 } })
    }

    fn gate(&self, primary: Option<IpAddr>) -> Option<Gate> {
        self.spec.readiness_gates.iter().find(|gate| gate.condition_type == api::STEERED)?;
        let condition = self.condition(api::STEERED).map(|condition| GateCondition {
            open: condition.status == "True",
            reason: condition.reason.clone(),
            message: condition.message.clone(),
        });
        Some(Gate { uid: self.uid()?, primary, condition, annotation: self.annotations().get(api::STEERED).cloned() })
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
    pub fn project(self) -> Option<index::Deployment> {
        let purpose = |meta: &ObjectMeta| meta.labels.as_ref()?.get(api::PURPOSE_LABEL).cloned();
        let purpose = purpose(&self.metadata).or_else(|| purpose(&self.spec.template.metadata))?;
        Some(index::Deployment { purpose, selector: Selector::new(&self.spec.selector).ok()? })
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

/// Spec and status are decoded apart, so that one resource that does not fit cannot break the watch.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = SdewanApplication)]
pub struct Application {
    #[serde(deserialize_with = "metadata")]
    pub metadata: ObjectMeta,
    #[serde(default, deserialize_with = "apart")]
    spec: Option<Result<api::Spec, String>>,
    #[serde(default, deserialize_with = "apart")]
    status: Option<Result<api::Status, String>>,
}

fn apart<'de, D: Deserializer<'de>, T: serde::de::DeserializeOwned>(
    deserializer: D,
) -> Result<Option<Result<T, String>>, D::Error> {
    let value = Option::<Value>::deserialize(deserializer)?;
    Ok(value.map(|value| serde_json::from_value(value).map_err(|error| excerpt(&error.to_string(), 200))))
}

impl Application {
    pub fn status(&self) -> Option<&api::Status> {
        self.status.as_ref()?.as_ref().ok()
    }

    pub fn project(self) -> index::Application {
        index::Application {
            uid: self.uid().unwrap_or_default(),
            resource_version: self.resource_version().unwrap_or_default(),
            generation: self.metadata.generation.unwrap_or(0),
            deleting: self.metadata.deletion_timestamp.is_some(),
            finalizers: self.finalizers().to_vec(),
            purpose_label: self.labels().get(api::PURPOSE_LABEL).cloned(),
            reported: self.status().map(Reported::of).unwrap_or_default(),
            spec: self.spec.unwrap_or_else(|| Ok(api::Spec::default())),
        }
    }
}

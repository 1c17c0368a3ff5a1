//! The parts of a pod that the patch depends on. Long ones are borrowed from the request, so a large pod costs little.

use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::value::RawValue;

#[derive(Deserialize)]
pub struct Pod<'a> {
    #[serde(default)]
    pub metadata: Metadata,
    #[serde(borrow)]
    pub spec: Spec<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub labels: Labels,
    pub annotations: Annotations,
}

#[derive(Default, Deserialize)]
pub struct Labels {
    #[serde(rename = "sdewan.akraino.org/wait")]
    pub wait: Option<String>,
    #[serde(rename = "sdewanPurpose")]
    pub purpose: Option<IgnoredAny>,
    #[serde(rename = "app.kubernetes.io/name")]
    pub program: Option<String>,
}

#[derive(Default, Deserialize)]
pub struct Annotations {
    /// Marks the API's copy of a static pod, which runs as its file says.
    #[serde(rename = "kubernetes.io/config.mirror")]
    pub mirror: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec<'a> {
    pub host_network: bool,
    pub security_context: SecurityContext,
    pub readiness_gates: Vec<Gate>,
    pub image_pull_secrets: Vec<Named>,
    #[serde(borrow)]
    pub init_containers: Vec<Container<'a>>,
    pub containers: Vec<Container<'a>>,
    pub volumes: Vec<Volume<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SecurityContext {
    pub run_as_user: Option<i64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gate {
    pub condition_type: Box<str>,
}

#[derive(Deserialize)]
pub struct Named {
    #[serde(default)]
    pub name: Box<str>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Container<'a> {
    pub name: Box<str>,
    #[serde(borrow)]
    pub command: Option<&'a RawValue>,
    pub args: Option<&'a RawValue>,
    pub resources: Option<&'a RawValue>,
    #[serde(default)]
    pub env: Box<[Variable]>,
    #[serde(default)]
    pub volume_mounts: Box<[Named]>,
    #[serde(default)]
    pub lifecycle: Lifecycle,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Variable {
    #[serde(default)]
    pub name: Box<str>,
    pub value: Option<IgnoredAny>,
    pub value_from: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    pub post_start: Option<IgnoredAny>,
}

#[derive(Deserialize)]
pub struct Volume<'a> {
    pub name: Box<str>,
    #[serde(borrow, rename = "downwardAPI")]
    pub downward_api: Option<&'a RawValue>,
    pub projected: Option<&'a RawValue>,
}

/// Devices and huge pages are left out: `wait` needs none, and no QoS class counts them.
#[derive(Default, Deserialize, Serialize)]
pub struct Resources {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests: Option<Quantities>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<Quantities>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Quantities {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ephemeral_storage: Option<String>,
}

//! The parts of a pod that the patch depends on. Long ones are borrowed from the request, so a large pod costs little.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, value::RawValue};

use super::resources::Resources;

/// The labels by which a pod asks for a node's operating system.
const OS_LABELS: [&str; 2] = ["kubernetes.io/os", "beta.kubernetes.io/os"];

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
    pub labels: BTreeMap<String, String>,
    pub annotations: Annotations,
}

#[derive(Default, Deserialize)]
pub struct Annotations {
    /// Marks the API's copy of a static pod, which runs as its file says.
    #[serde(rename = "kubernetes.io/config.mirror")]
    pub mirror: Option<IgnoredAny>,
    #[serde(rename = "sdewan.akraino.org/steered")]
    pub steered: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec<'a> {
    pub host_network: bool,
    pub os: Option<Named>,
    pub node_selector: BTreeMap<String, String>,
    pub affinity: Affinity,
    pub security_context: SecurityContext,
    pub readiness_gates: Vec<Gate>,
    pub image_pull_secrets: Vec<Named>,
    #[serde(borrow)]
    pub init_containers: Vec<Container<'a>>,
    pub containers: Vec<Container<'a>>,
    pub volumes: Vec<Volume<'a>>,
}

impl Spec<'_> {
    /// Whether it can run on Windows nodes only.
    pub fn is_for_windows(&self) -> bool {
        let asks_for_windows = |term: &Value| {
            let mut expressions = term["matchExpressions"].as_array().into_iter().flatten();
            expressions.any(|it| {
                let names_os = OS_LABELS.iter().any(|label| it["key"] == *label);
                names_os && it["operator"] == "In" && it["values"] == Value::from_iter(["windows"])
            })
        };
        let terms = self.affinity.node_affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
            .as_array()
            .filter(|terms| !terms.is_empty());
        self.os.as_ref().is_some_and(|os| &*os.name == "windows")
            || OS_LABELS.iter().any(|label| self.node_selector.get(*label).is_some_and(|os| os == "windows"))
            || terms.is_some_and(|terms| terms.iter().all(asks_for_windows))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Affinity {
    node_affinity: Value,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SecurityContext {
    pub run_as_user: Option<i64>,
    pub run_as_group: Option<i64>,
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
    #[serde(default)]
    pub resources: Resources,
    #[serde(default)]
    pub security_context: SecurityContext,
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

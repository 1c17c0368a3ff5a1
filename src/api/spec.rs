//! What a user writes. Doc comments here are what `kubectl explain` prints.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::Status;

pub const LABEL_KEY: &str = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";
pub(super) const LABEL_VALUE: &str = r"^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$";
pub const NETWORK: &str = r"^(([a-z0-9]([-a-z0-9]*[a-z0-9])?/)?[A-Za-z0-9][-A-Za-z0-9_.]*)?$";
pub(super) const ADDRESS: &str =
    r"((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])[.]){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
/// In each of the two lists. A range costs one rule for every pod.
pub const MOST_RANGES: usize = 64;
pub const MOST_PORTS: usize = 16;

/// Which pods belong to the application, and which CNF steers them.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "batch.sdewan.akraino.org",
    version = "v1alpha1",
    kind = "SdewanApplication",
    namespaced,
    shortname = "sdapp",
    status = "Status",
    doc = "A set of pods whose traffic an SD-WAN CNF steers into the WAN.",
    printcolumn = r#"{"name": "State", "type": "string", "jsonPath": ".status.state"}"#,
    printcolumn = r#"{"name": "CNF", "type": "string", "jsonPath": ".status.cnf"}"#,
    printcolumn = r#"{"name": "Pods", "type": "string", "jsonPath": ".status.livePods", "description": "Steered of selected, without finished pods"}"#,
    printcolumn = r#"{"name": "Routed", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Routed\")].status", "description": "Whether its traffic has routes"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Attached", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Attached\")].status", "description": "With attach, whether its pods' links work"}"#,
    printcolumn = r#"{"name": "Traffic", "type": "string", "jsonPath": ".status.traffic", "priority": 1}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.namespaceSelector) || !has(self.appNamespace) || size(self.appNamespace) == 0",
    "message": "set appNamespace or namespaceSelector, not both",
}, {
    "rule": "!has(self.attach) || !self.attach || !has(self.network) || size(self.network) == 0",
    "message": "set attach or network, not both: a link starts from the pod's primary address",
}, {
    "rule": "!has(self.ports) || size(self.ports) == 0 || (has(self.attach) && self.attach)",
    "message": "ports needs attach: true, since the CNF's rules cannot match a port",
}]))]
pub struct Spec {
    /// The application's pods, by label. `{}` selects every pod. Left out, it selects none and status says so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_selector: Option<LabelSelector>,

    /// The namespace of the pods. Left out, it is every namespace that this resource may select from.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern(r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$"))]
    pub app_namespace: Option<String>,

    /// The namespaces of the pods, by label, in place of appNamespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,

    /// The sdewanPurpose of the CNF. It wins over this resource's sdewanPurpose label. Upstream's manager leaves a resource alone that has this field and no such label.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern(LABEL_VALUE))]
    pub cnf_purpose: Option<String>,

    /// A Multus or Nodus network, as `name` or `namespace/name`. The pods' addresses on it are steered in place of their primary ones. Needs the controller's --secondary-cidrs.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 317), pattern(NETWORK))]
    pub network: Option<String>,

    /// IPv4 ranges or addresses, such as 10.20.0.0/16. Only traffic to these is steered. Left out, all traffic is. One to 64; without attach, each costs a rule for every pod.
    #[serde(default, deserialize_with = "null_as_empty", skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = MOST_RANGES), extend("items" = range_schema()))]
    pub destinations: Option<Vec<String>>,

    /// Ranges inside the destinations that this application does not steer. Another application still may. At most 64.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MOST_RANGES), extend("items" = range_schema()))]
    pub excluded_destinations: Option<Vec<String>>,

    /// The CNF's routing table for this traffic, 40 if left out. It must be one of the controller's --routing-tables.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 4294967295i64))]
    pub routing_table: Option<i64>,

    /// Have the agent link each pod to the CNF, so that its traffic to the destinations goes by the WAN or nowhere. Needs the chart value agent.enabled. Left out, the pod's route to the CNF is yours to make.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attach: Option<bool>,

    /// With attach, only traffic to these ports enters the link. Left out, every protocol and port does. At most 16.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MOST_PORTS))]
    pub ports: Option<Vec<Port>>,

    /// The nodes whose pods are selected, by label. Left out, it is every node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<LabelSelector>,

    /// Accepted and kept for existing manifests. It has no effect.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_port: Option<String>,

    /// Accepted and kept for existing manifests. It has no effect.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cnf_port: Option<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.endPort) || (has(self.port) && self.endPort >= self.port)",
    "message": "endPort needs a port, and must not be below it",
}]))]
pub struct Port {
    /// TCP, which is the default, UDP or SCTP.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("enum" = ["TCP", "UDP", "SCTP"]))]
    pub protocol: Option<String>,

    /// The destination port's number. Left out, it is every port of the protocol.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<i64>,

    /// The last of a range that starts at port.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65535))]
    pub end_port: Option<i64>,
}

/// A rule in place of a pattern, since the API server would show the pattern to someone who wrote an IPv6 range or a name.
pub(super) fn range_schema() -> serde_json::Value {
    serde_json::json!({"type": "string", "maxLength": 253, "x-kubernetes-validations": [{
        "rule": format!("self.matches('^{ADDRESS}(/(3[0-2]|[12]?[0-9]))?$')"),
        "message": "must be an IPv4 range or address, such as 10.20.0.0/16; IPv6 and host names are not steered",
    }]})
}

/// `destinations:` with nothing after it is a list that someone meant to fill, and must not pass for "everywhere".
fn null_as_empty<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    Ok(Some(Option::deserialize(deserializer)?.unwrap_or_default()))
}

// Kubernetes' own selector type has no bounds, and the API server refuses CEL rules over unbounded lists.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
// Server-side apply would otherwise store `null` for a selector that is widened to `{}`.
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct LabelSelector {
    /// Labels that must all be present with these values. At most 64.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend(
        "maxProperties" = 64,
        "additionalProperties" = {"type": "string", "maxLength": 63, "pattern": LABEL_VALUE},
        "x-kubernetes-validations" = [{
            "rule": format!("self.all(key, key.matches('{LABEL_KEY}'))"),
            "message": "each key must be a valid label key, such as app or example.com/tier",
        }],
    ))]
    pub match_labels: Option<BTreeMap<String, String>>,

    /// Requirements that must all hold. At most 64.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub match_expressions: Option<Vec<LabelRequirement>>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!(self.operator in ['In', 'NotIn']) || (has(self.values) && size(self.values) > 0)",
    "message": "In and NotIn need at least one value",
}, {
    "rule": "!(self.operator in ['Exists', 'DoesNotExist']) || !has(self.values) || size(self.values) == 0",
    "message": "Exists and DoesNotExist take no values",
}]))]
pub struct LabelRequirement {
    /// The label's key.
    #[schemars(length(max = 317), pattern(LABEL_KEY))]
    pub key: String,

    /// In, NotIn, Exists or DoesNotExist. NotIn also matches where the label is absent.
    #[schemars(extend("enum" = ["In", "NotIn", "Exists", "DoesNotExist"]))]
    pub operator: String,

    /// One to 1024 values for In and NotIn; none for Exists and DoesNotExist.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024), inner(length(max = 63), pattern(LABEL_VALUE)))]
    pub values: Option<Vec<String>>,
}

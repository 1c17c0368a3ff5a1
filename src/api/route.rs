//! The `SdewanRoute` resource. Doc comments here are what `kubectl explain` prints.

use std::{net::Ipv4Addr, sync::Arc};

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Condition, ReplicaState, ReplicaStatus, State, Status,
    parse::{fault_of_ranges, host_bits, invalid, ranges},
    spec::{ADDRESS, LABEL_VALUE, MOST_RANGES, range_schema},
};
use crate::{
    model::{self, NextHop, Problem, Uplink},
    text::excerpt,
};

pub const DEVICE: &str = r"^[A-Za-z0-9_][-A-Za-z0-9_.]{0,14}$";

/// Which destinations a CNF sends out by which of its devices.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "batch.sdewan.akraino.org",
    version = "v1alpha1",
    kind = "SdewanRoute",
    namespaced,
    shortname = "sdroute",
    status = "RouteStatus",
    doc = "A way into the WAN, which is kept in routing table 40 of every replica of an SD-WAN CNF.",
    printcolumn = r#"{"name": "State", "type": "string", "jsonPath": ".status.state"}"#,
    printcolumn = r#"{"name": "CNF", "type": "string", "jsonPath": ".status.cnf"}"#,
    printcolumn = r#"{"name": "Device", "type": "string", "jsonPath": ".spec.device"}"#,
    printcolumn = r#"{"name": "Gateway", "type": "string", "jsonPath": ".spec.gateway"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Destinations", "type": "string", "jsonPath": ".spec.destinations", "priority": 1}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1}"#
)]
#[serde(rename_all = "camelCase")]
pub struct RouteSpec {
    /// The sdewanPurpose of the CNF, which must be in this resource's namespace.
    #[schemars(length(min = 1, max = 63), pattern(LABEL_VALUE))]
    pub cnf_purpose: String,

    /// One to 64 IPv4 ranges or addresses, such as 10.20.0.0/16. 0.0.0.0/0 is the default route.
    #[schemars(length(min = 1, max = MOST_RANGES), extend("items" = range_schema()))]
    pub destinations: Vec<String>,

    /// The name of the CNF's network device that the traffic leaves by, such as net1.
    #[schemars(length(max = 15), pattern(DEVICE))]
    pub device: String,

    /// The next router's IPv4 address, which must be on the device's link. Left out, the destinations are on the link themselves, as for a tunnel.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), extend("x-kubernetes-validations" = [{
        "rule": format!("self == '' || self.matches('^{ADDRESS}$')"),
        "message": "must be one IPv4 address, such as 198.51.100.1",
    }]))]
    pub gateway: Option<String>,

    /// What becomes of steered traffic while the device is down. With Drop, the default, it fails at once. With FallThrough it takes a wider route, or else leaves the CNF unsteered. A single address always falls through.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("enum" = ["Drop", "FallThrough"]))]
    pub when_down: Option<String>,
}

/// Where the route stands on its CNF.
// Its fields are among those of an application's `Status`, so that the commands read both kinds alike.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1, "state": "Unknown status"}))]
pub struct RouteStatus {
    /// `In Sync`, `Trying to apply`, `Being delete`, or `Unknown status` until the controller has seen the resource.
    #[schemars(with = "String")]
    pub state: State,
    /// The cause of any state but `In Sync`, and what to do about it. With `In Sync`, advice.
    pub message: Option<String>,
    /// The generation that this status describes.
    pub observed_generation: Option<i64>,
    /// The last generation that was `In Sync`.
    pub applied_generation: Option<i64>,
    /// `Ready`, which is `True` exactly when the state is `In Sync`.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The name of the CNF's Deployment.
    pub cnf: Option<String>,
    /// Each replica of the CNF.
    #[serde(default)]
    pub replicas: Vec<RouteOnReplica>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct RouteOnReplica {
    /// The name of the CNF's pod.
    pub name: String,
    /// The address at which the controller reaches it.
    pub address: String,
    /// Whether the pod is ready. Only ready replicas decide the route's state.
    pub ready: bool,
    /// `InSync`, `Syncing` or `Failing`.
    #[schemars(with = "String")]
    pub state: ReplicaState,
    /// Why it is failing, in one word.
    pub reason: Option<String>,
    /// Why it is failing, and what to do.
    pub message: Option<String>,
}

impl From<RouteStatus> for Status {
    fn from(status: RouteStatus) -> Self {
        let RouteStatus { state, message, observed_generation, applied_generation, conditions, cnf, replicas } = status;
        let replica = |RouteOnReplica { name, address, ready, state, reason, message }| ReplicaStatus {
            name,
            address,
            ready,
            state,
            reason,
            message,
            ..ReplicaStatus::default()
        };
        let replicas = replicas.into_iter().map(replica).collect();
        Self { state, message, observed_generation, applied_generation, conditions, cnf, replicas, ..Self::default() }
    }
}

impl RouteSpec {
    pub fn parse(&self) -> model::RouteSpec {
        model::RouteSpec {
            purpose: self.cnf_purpose.clone(),
            uplink: self.uplink().map(Arc::new),
            advice: host_bits(&self.destinations),
        }
    }

    fn uplink(&self) -> Result<Uplink, Problem> {
        let mut faults = Vec::from_iter(fault_of_ranges("destinations", &self.destinations));
        if self.destinations.is_empty() {
            faults.push("spec.destinations is empty. List a range; 0.0.0.0/0 is the default route.".into());
        }
        let gateway = self.gateway.as_deref().filter(|text| !text.is_empty());
        let next_hop = NextHop { device: self.device.as_str().into(), gateway: gateway.and_then(router_address) };
        if !NextHop::is_device_name(&self.device) || next_hop.is_dead_end() {
            let device = excerpt(&self.device, 40);
            faults
                .push(format!("spec.device \"{device}\" is no uplink's name. Name a device of the CNF, such as net1."));
        }
        if let Some(text) = gateway.filter(|_| next_hop.gateway.is_none()) {
            let text = excerpt(text, 40);
            faults.push(format!("spec.gateway \"{text}\" is no router's IPv4 address. Correct it, or leave it out."));
        }
        let when_down = self.when_down.as_deref().unwrap_or("Drop");
        if !["Drop", "FallThrough"].contains(&when_down) {
            faults.push("spec.whenDown must be Drop or FallThrough.".into());
        }
        if !faults.is_empty() {
            return Err(invalid(faults.join(" ")));
        }
        Ok(Uplink { destinations: ranges(&self.destinations), next_hop, drops_when_down: when_down == "Drop" })
    }
}

fn router_address(text: &str) -> Option<Ipv4Addr> {
    let is_special = |it: &Ipv4Addr| it.is_unspecified() || it.is_loopback() || it.is_multicast() || it.is_broadcast();
    text.parse().ok().filter(|address| !is_special(address))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_was_parsed_can_reach_the_cnfs_shell() {
        for (changes, fault) in [
            (json!({}), ""),
            (json!({"device": "vti_10.10.10.35", "gateway": "", "whenDown": "FallThrough"}), ""),
            (json!({"device": "net1; reboot"}), "spec.device"),
            (json!({"device": "-net1"}), "spec.device"),
            (json!({"device": "#default"}), "spec.device"),
            (json!({"device": "lo"}), "spec.device"),
            (json!({"device": ""}), "spec.device"),
            (json!({"gateway": "198.51.100.1/24"}), "spec.gateway"),
            (json!({"gateway": "010.0.0.1"}), "spec.gateway"),
            (json!({"gateway": "0.0.0.0"}), "spec.gateway"),
            (json!({"destinations": []}), "spec.destinations"),
            (json!({"destinations": ["default"]}), "spec.destinations"),
            (json!({"whenDown": "drop"}), "spec.whenDown"),
        ] {
            let mut spec = json!({"cnfPurpose": "cnf1", "destinations": ["10.20.0.0/16"], "device": "net1"});
            json_patch::merge(&mut spec, &changes);
            let message = RouteSpec::deserialize(spec).unwrap().parse().uplink.err().map(|problem| problem.message);
            assert_eq!(message.as_deref().map_or("", |it| it.split(' ').next().unwrap()), fault, "{changes}");
        }
    }
}

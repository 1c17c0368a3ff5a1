//! `SdewanNode`: what the controller asks of one node's agent, and what the agent answers. Doc comments on the
//! resource's fields are what `kubectl explain` prints.

use std::{net::Ipv4Addr, ops::RangeInclusive};

use ipnet::Ipv4Net;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::Rule;
pub use crate::model::{PortRange, Protocol};

/// The port that is registered for VXLAN-GPE. Network plugins use, and drop pods' packets to, 4789, 8472 and 6081.
pub const DEFAULT_LINK_PORT: u16 = 4790;
/// The link's device, in each attached pod and each replica.
pub const LINK_DEVICE: &str = "sdewan0";
/// The agent's rules in a replica. The CNF lists each as `from all`, and none overrides a rule of the controller's.
pub const AGENT_RULE_PRIORITIES: RangeInclusive<u32> = Rule::AGENT_PRIORITY..=Rule::AGENT_PRIORITY + 3;
/// The agent's routing table in a replica, which leads back to the attached pods.
pub const AGENT_TABLE: u32 = 21316;
/// On the agent's pods, with the value `AGENT_COMPONENT`.
pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
pub const AGENT_COMPONENT: &str = "agent";

// No list of the spec has a default. A CRD that hid one would otherwise read as "let go of everything".
/// The links that end on this node. The agent lets go at once of a pod or replica that is not listed. It takes a missing resource for an empty one only after 10 s, since deleting the CRD deletes its resources too.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "batch.sdewan.akraino.org",
    version = "v1alpha1",
    kind = "SdewanNode",
    namespaced,
    status = "NodeStatus",
    derive = "PartialEq",
    doc = "The work of one node's agent, named after the node. The controller writes it, and users do not.",
    printcolumn = r#"{"name": "Port", "type": "integer", "jsonPath": ".spec.port"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct NodeSpec {
    /// The links' UDP port, at both ends.
    #[schemars(range(min = 1))]
    pub port: u16,
    /// Ranges that never enter a link: the cluster's, the API server's addresses and link-local ones.
    #[schemars(with = "Vec<String>")]
    pub excluded: Vec<Ipv4Net>,
    /// The attached pods on this node.
    pub pods: Vec<AttachedPod>,
    /// The replicas on this node that serve attached pods. One that is terminating stays until its pod is gone.
    pub replicas: Vec<ServingReplica>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct AttachedPod {
    /// The pod's uid, by which the agent finds its network namespace.
    pub uid: String,
    /// The pod's namespace, for the log.
    pub namespace: String,
    /// The pod's name, for the log.
    pub name: String,
    /// The pod's primary IPv4 address.
    pub address: Ipv4Addr,
    /// Any text that changes with what is asked for this pod. The agent repeats it in the pod's status.
    pub revision: String,
    /// One for each CNF. The destinations of different links do not overlap.
    pub links: Vec<Link>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Link {
    /// The CNF's sdewanPurpose.
    pub cnf: String,
    /// What enters the link: whatever matches any of these.
    pub traffic: Vec<LinkTraffic>,
    /// The addresses of the replicas that may be used, best first. With none, the traffic is refused.
    pub replicas: Vec<Ipv4Addr>,
}

#[derive(Clone, Debug, Deserialize, Eq, Hash, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
pub struct LinkTraffic {
    /// IPv4 ranges, from which the applications' exclusions have been taken. Everywhere is 0.0.0.0/0.
    #[schemars(with = "Vec<String>")]
    pub destinations: Vec<Ipv4Net>,
    /// Destination ports. With none, every protocol and port enters.
    pub ports: Vec<PortRange>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ServingReplica {
    /// The uid of the replica's pod, by which the agent finds its network namespace.
    pub uid: String,
    /// The pod's namespace, for the log.
    pub namespace: String,
    /// The pod's name, for the log.
    pub name: String,
    /// The pod's primary IPv4 address.
    pub address: Ipv4Addr,
    /// The devices that the attached applications' tables use. What comes from a link is forwarded only by these, and never by lo.
    pub devices: Vec<String>,
    /// The addresses of all the attached pods of this CNF, on any node. The replica takes packets from no other.
    pub pods: Vec<Ipv4Addr>,
}

/// What the node's agent has done, and what its probes show. Only that agent writes it.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    /// The uid of the agent's pod that wrote this. It holds only while that pod is ready.
    pub agent_uid: String,
    /// The generation that the agent has read. Its work on that may still be under way.
    pub observed_generation: i64,
    /// The pods of the spec that the agent has worked on.
    pub pods: Vec<PodResult>,
    /// The replicas of the spec that the agent has worked on.
    pub replicas: Vec<ReplicaResult>,
    /// The uids of pods that are not in the observed generation, and may still hold a part of a link.
    pub releasing: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct PodResult {
    /// The pod's uid.
    pub uid: String,
    /// The revision of the pod's entry that this answers.
    pub revision: String,
    /// One for each link of that entry.
    pub links: Vec<LinkResult>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct LinkResult {
    /// The CNF's sdewanPurpose.
    pub cnf: String,
    /// Whether the link's traffic enters the link or is dropped, so that none can leak.
    pub guarded: bool,
    /// The address of the replica in use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<Ipv4Addr>,
    /// Whether full-sized probes come back from that replica. False with no fault means that the first are under way.
    pub answers: bool,
    /// Why the link does not work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<LinkFault>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ReplicaResult {
    /// The uid of the replica's pod.
    pub uid: String,
    /// Why the replica's end of the links is not set up. With none, it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<LinkFault>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct LinkFault {
    /// NoReplica, ProbesLost, NoNamespace, Unsupported, Forbidden, PortInUse or Failed.
    pub reason: LinkFaultReason,
    /// What failed, in a few words.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
pub enum LinkFaultReason {
    // The link lists no replica, so its traffic is refused.
    NoReplica,
    // No listed replica answers, as under a NetworkPolicy, or while its own node has no agent.
    ProbesLost,
    // No process of the pod is in a network namespace that holds its address, as in a sandbox such as gVisor.
    NoNamespace,
    // The kernel lacks VXLAN, nftables or another part.
    Unsupported,
    // The agent lacks a capability, or AppArmor or SELinux refuses it.
    Forbidden,
    // A program in the pod has the links' UDP port.
    PortInUse,
    // Anything else, which the detail names.
    Failed,
}

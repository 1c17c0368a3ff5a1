//! All that is kept of a pod. An event that leaves this unchanged causes no work.

use std::net::{IpAddr, Ipv4Addr};

use super::{Gate, GateCondition, Key, Labels, PackedGate};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub labels: Labels,
    pub node: Option<Key>,
    pub address: Option<Ipv4Addr>,
    pub host_network: bool,
    pub finished: bool,
    /// The kubelet marks a pod that is being deleted as finished, just before the pod goes.
    pub finished_by_deletion: bool,
    pub gate: Option<PackedGate>,
    /// Boxed, since most pods have none.
    pub extras: Option<Box<Extras>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Extras {
    /// Set on a running pod that has the purpose label and belongs to a Deployment.
    pub replica: Option<Box<Replica>>,
    pub fill_gate: Option<Box<FillGate>>,
    pub attachments: Attachments,
    /// All empty, unless there is an agent.
    pub for_links: ForLinks,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ForLinks {
    /// Nothing, for a gated pod, since its gate has it.
    pub uid: Option<Box<str>>,
    pub is_terminating: bool,
    pub is_ready_agent: bool,
}

impl Pod {
    pub fn for_links(&self) -> Option<&ForLinks> {
        self.extras.as_ref().map(|extras| &extras.for_links)
    }

    /// Known for a gated pod, and for any other if there is an agent.
    pub fn uid(&self) -> Option<String> {
        self.for_links().and_then(|it| it.uid.as_deref()).map(String::from).or_else(|| Some(self.gate()?.uid))
    }

    pub fn replica(&self) -> Option<&Replica> {
        self.extras.as_ref()?.replica.as_deref()
    }

    pub fn gate(&self) -> Option<Gate> {
        Some(self.gate.as_ref()?.unpack(self.address))
    }

    /// Whether the two are the same but for the gate `steered`, on which no membership depends.
    pub fn differs_only_in_gate(&self, other: &Self) -> bool {
        let Self { labels, node, address, host_network, finished, finished_by_deletion: _, gate: _, extras } = self;
        (labels, node, address, extras) == (&other.labels, &other.node, &other.address, &other.extras)
            && (*host_network, *finished) == (other.host_network, other.finished)
    }

    /// Whether it lists either readiness gate of ours.
    pub fn is_gated(&self) -> bool {
        self.gate.is_some() || self.fill_gate().is_some()
    }

    /// Whether it lists the gate `steered`, and that is not open.
    pub fn is_waiting(&self) -> bool {
        self.gate.as_ref().is_some_and(|gate| !gate.is_open())
    }

    /// On any network, whether or not some application steers them.
    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        let secondary = self.extras.iter().flat_map(|extras| &extras.attachments.addresses);
        self.address.into_iter().chain(secondary.map(|&(_, address)| address))
    }

    pub fn fill_gate(&self) -> Option<&FillGate> {
        self.extras.as_ref()?.fill_gate.as_deref()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Replica {
    pub identity: Identity,
    pub life: Life,
    pub terminating: bool,
    /// In seconds since 1970.
    pub created: i64,
}

/// A change to any of this makes it another replica.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Identity {
    pub pod: Key,
    pub uid: String,
    pub deployment: Key,
    pub address: IpAddr,
    pub account_secret: Option<String>,
    pub cert_secret: Option<String>,
}

/// A change to this means that the replica may have lost its rules.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Life {
    /// On a pod that has our gate this is `ContainersReady`, since its `Ready` waits for us.
    pub ready: bool,
    pub restarts: u32,
}

/// What a replica's Secrets hold. Has no `Debug`, so that it cannot reach a log.
#[derive(Clone, Default, PartialEq)]
pub struct Credentials {
    pub password: String,
    /// PEM. With none, the API is plain HTTP.
    pub ca: Option<Vec<u8>>,
}

/// A CNF's pod that lists the readiness gate `filled`.
#[derive(Clone, Debug, PartialEq)]
pub struct FillGate {
    pub uid: String,
    pub life: Life,
    pub condition: Option<GateCondition>,
}

/// A pod's addresses on secondary networks. Its owner can write these.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attachments {
    pub addresses: Vec<(Network, Ipv4Addr)>,
    /// The annotation that could not be read.
    pub garbled: Option<NetworkAnnotation>,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString, strum::IntoStaticStr)]
pub enum NetworkAnnotation {
    #[strum(serialize = "k8s.v1.cni.cncf.io/network-status")]
    Multus,
    #[strum(serialize = "k8s.v1.cni.cncf.io/networks-status")]
    OldMultus,
    #[strum(serialize = "k8s.v1.cni.cncf.io/networks")]
    MultusRequests,
    #[strum(serialize = "k8s.plugin.opnfv.org/nfn-network")]
    NodusNetworks,
    #[strum(serialize = "k8s.plugin.opnfv.org/ovnInterfaces")]
    NodusInterfaces,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    /// Nothing, if the annotations do not tell. Nodus' networks belong to none.
    pub namespace: Option<String>,
    pub name: String,
}

impl Attachments {
    /// A bare name means the network of that name in any of `namespaces`.
    pub fn on<'a>(&'a self, network: &'a str, namespaces: [&'a str; 2]) -> impl Iterator<Item = Ipv4Addr> {
        let (namespaces, name) =
            network.split_once('/').map_or((namespaces, network), |(given, name)| ([given; 2], name));
        let is_it = move |network: &Network| {
            network.name == name && network.namespace.as_deref().is_none_or(|namespace| namespaces.contains(&namespace))
        };
        self.addresses.iter().filter(move |(network, _)| is_it(network)).map(|&(_, address)| address)
    }
}

//! Whether one pod is a member of one application. The controller, `explain` and `diff` all decide by this.

use std::{fmt, net::Ipv4Addr, ops::Deref, sync::Arc};

use ipnet::Ipv4Net;

use super::{Key, Labels, NetworkAnnotation, Pod, Problem, Reason, Scope, Selector, Spec};

/// An application's scope, within what the controller's flags allow it.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    pub scope: Scope,
    /// The ranges in which addresses on the scope's network count. Empty, if it has none.
    pub secondary_ranges: Vec<Ipv4Net>,
    home: String,
    cnf: Option<Key>,
}

/// The labels of a pod's namespace and node. Labels that are not known match no selector.
#[derive(Clone, Copy, Default)]
pub struct Surroundings<'a> {
    pub namespace: Option<&'a Labels>,
    pub node: Option<&'a Labels>,
}

/// A `Vec` would double the size of each membership, and nearly all have one address.
#[derive(Clone, Debug, PartialEq)]
pub enum Addresses {
    Primary(Ipv4Addr),
    Secondary(Arc<Vec<Ipv4Addr>>),
}

impl Deref for Addresses {
    type Target = [Ipv4Addr];

    fn deref(&self) -> &[Ipv4Addr] {
        match self {
            Self::Primary(address) => std::slice::from_ref(address),
            Self::Secondary(addresses) => addresses,
        }
    }
}

/// A selected pod's addresses, or why it has none to steer.
pub type Membership = Result<Addresses, Exclusion>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exclusion {
    HostNetwork,
    Finished,
    NoAddress,
    CnfPod,
    SecondaryNetworksOff,
    NotOnNetwork,
    BadAnnotation(NetworkAnnotation),
    OutsideSecondaryCidrs,
}

fn admits(selector: &Option<Selector>, labels: Option<&Labels>) -> bool {
    selector.as_ref().is_none_or(|selector| labels.is_some_and(|labels| selector.matches(labels)))
}

impl Selection {
    /// A `confined` application selects in its own namespace, `home`, and nowhere else.
    pub fn new(spec: &Spec, home: &str, confined: bool, cnf: Option<Key>, ranges: &[Ipv4Net]) -> Result<Self, Problem> {
        let selection = Self::on_any_network(spec, home, confined, cnf, ranges)?;
        selection.network_problem().map_or(Ok(selection), Err)
    }

    /// The same, but it succeeds despite a `network_problem`, so that the application's pods can wait for it.
    pub fn on_any_network(
        spec: &Spec,
        home: &str,
        confined: bool,
        cnf: Option<Key>,
        ranges: &[Ipv4Net],
    ) -> Result<Self, Problem> {
        let mut scope = spec.scope.clone()?;
        if confined && scope.namespace.get_or_insert_with(|| home.into()) != home {
            let message = format!(
                "This application may select pods only in its own namespace, {home}. Move it to the namespace of its \
                 pods, or ask the operator about --cross-namespace (chart value crossNamespace)."
            );
            return Err(Problem::new(Reason::CrossNamespaceRefused, message));
        }
        let secondary_ranges = if scope.network.is_some() { ranges.into() } else { Vec::new() };
        Ok(Self { scope, secondary_ranges, home: home.into(), cnf })
    }

    pub fn network_problem(&self) -> Option<Problem> {
        let why = Exclusion::SecondaryNetworksOff;
        self.has_no_network().then(|| Problem::new(why.reason(), why.to_string()))
    }

    fn has_no_network(&self) -> bool {
        self.scope.network.is_some() && self.secondary_ranges.is_empty()
    }

    pub fn covers(&self, namespace: &str, labels: Option<&Labels>) -> bool {
        self.scope.namespace.as_deref().is_none_or(|only| only == namespace) && admits(&self.scope.namespaces, labels)
    }

    pub fn covers_node(&self, labels: Option<&Labels>) -> bool {
        admits(&self.scope.nodes, labels)
    }

    /// Nothing, if the pod is not selected.
    pub fn membership(&self, key: &Key, pod: &Pod, surroundings: Surroundings) -> Option<Membership> {
        let is_in_reach = self.covers(key.namespace(), surroundings.namespace) && self.covers_node(surroundings.node);
        (is_in_reach && self.scope.pods.matches(&pod.labels)).then(|| self.addresses(key, pod))
    }

    // Pending and terminating pods send traffic too, so they count.
    fn addresses(&self, key: &Key, pod: &Pod) -> Membership {
        if pod.finished {
            Err(Exclusion::Finished)
        } else if pod.host_network {
            Err(Exclusion::HostNetwork)
        } else if pod.replica().is_some_and(|replica| Some(&replica.identity.deployment) == self.cnf.as_ref()) {
            Err(Exclusion::CnfPod)
        } else if self.has_no_network() {
            Err(Exclusion::SecondaryNetworksOff)
        } else if let Some(network) = &self.scope.network {
            self.addresses_on(network, key, pod)
        } else {
            pod.address.map(Addresses::Primary).ok_or(Exclusion::NoAddress)
        }
    }

    fn addresses_on(&self, network: &str, key: &Key, pod: &Pod) -> Membership {
        let attachments = &pod.extras.as_ref().ok_or(Exclusion::NotOnNetwork)?.attachments;
        let mut addresses: Vec<_> = attachments.on(network, [key.namespace(), &self.home]).collect();
        if addresses.is_empty() {
            return Err(attachments.garbled.map_or(Exclusion::NotOnNetwork, Exclusion::BadAnnotation));
        }
        addresses.retain(|address| self.secondary_ranges.iter().any(|range| range.contains(address)));
        addresses.sort_unstable();
        addresses.dedup();
        if addresses.is_empty() {
            Err(Exclusion::OutsideSecondaryCidrs)
        } else {
            Ok(Addresses::Secondary(addresses.into()))
        }
    }
}

impl Exclusion {
    pub fn reason(self) -> Reason {
        match self {
            Self::HostNetwork => Reason::HostNetwork,
            Self::Finished => Reason::Finished,
            Self::NoAddress => Reason::NoAddress,
            Self::CnfPod => Reason::CnfPod,
            Self::SecondaryNetworksOff => Reason::SecondaryNetworksOff,
            Self::NotOnNetwork => Reason::NotOnNetwork,
            Self::BadAnnotation(_) => Reason::BadAnnotation,
            Self::OutsideSecondaryCidrs => Reason::OutsideSecondaryCidrs,
        }
    }
}

impl fmt::Display for Exclusion {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::HostNetwork => "The pod is on the host network, so its address is the node's.",
            Self::Finished => "The pod has finished, and its address may be another pod's by now.",
            Self::NoAddress => "The pod has no IPv4 address. It is steered as soon as it has one.",
            Self::CnfPod => "The pod is a replica of the CNF itself.",
            Self::SecondaryNetworksOff => {
                "spec.network is set, but the controller steers no secondary network. Give it the network's range in \
                 --secondary-cidrs (chart value secondaryCidrs)."
            }
            Self::NotOnNetwork => "The pod's Multus and Nodus annotations give no IPv4 address on spec.network.",
            Self::OutsideSecondaryCidrs => "The pod's address on spec.network is outside --secondary-cidrs.",
            Self::BadAnnotation(key) => {
                return write!(
                    formatter,
                    "The pod's annotation {key} is garbled, or lists over 32 addresses. Recreate the pod."
                );
            }
        })
    }
}

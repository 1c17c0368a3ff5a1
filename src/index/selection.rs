//! Whether one pod is a member of one application. The controller and `explain` both decide by this.

use std::{fmt, net::Ipv4Addr};

use ipnet::Ipv4Net;
use smallvec::SmallVec;

use super::{Key, Labels, Pod, Selector};
use crate::{
    api::{Reason, Spec},
    text::excerpt,
};

/// Why an application selects nothing, or has no CNF.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

impl Problem {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    pub pods: Selector,
    /// The one namespace to look in.
    pub namespace: Option<String>,
    pub namespaces: Option<Selector>,
    network: Option<SecondaryNetwork>,
    cnf: Option<Key>,
}

#[derive(Clone, Debug, PartialEq)]
struct SecondaryNetwork {
    name: String,
    application_namespace: String,
    ranges: Vec<Ipv4Net>,
}

pub type Addresses = SmallVec<[Ipv4Addr; 4]>;
/// A selected pod's addresses, or why it has none to steer.
pub type Standing = Result<Addresses, Exclusion>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exclusion {
    HostNetwork,
    Finished,
    NoAddress,
    CnfPod,
    NotOnNetwork,
    BadAnnotation(&'static str),
    OutsideSecondaryCidrs,
}

fn given(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|text| !text.is_empty())
}

impl Selection {
    /// A `confined` application selects in its own namespace, `home`, and nowhere else.
    pub fn new(spec: &Spec, home: &str, confined: bool, cnf: Option<Key>, ranges: &[Ipv4Net]) -> Result<Self, Problem> {
        let invalid = |message: &str| Problem::new(Reason::InvalidSpec, message);
        let selector = |field: &str, selector| {
            Selector::new(selector).map_err(|fault| invalid(&format!("spec.{field} is not valid: {fault}.")))
        };
        let Some(pods) = &spec.pod_selector else {
            return Err(invalid("spec.podSelector is missing, so no pod is selected. Add one; {} selects every pod."));
        };
        let pods = selector("podSelector", pods)?;
        let namespaces =
            spec.namespace_selector.as_ref().map(|given| selector("namespaceSelector", given)).transpose()?;
        let namespace = match given(&spec.app_namespace) {
            Some(_) if namespaces.is_some() => {
                return Err(invalid("Set spec.appNamespace or spec.namespaceSelector, not both."));
            }
            Some(name) if !name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-') => {
                return Err(invalid(&format!("spec.appNamespace \"{}\" is no namespace name.", excerpt(name, 63))));
            }
            Some(other) if confined && other != home => {
                let message = format!(
                    "This application may select pods only in its own namespace, {home}. Move it to the namespace of \
                     its pods, or ask the operator about --cross-namespace (chart value crossNamespace)."
                );
                return Err(Problem::new(Reason::CrossNamespaceRefused, message));
            }
            asked => asked.or(confined.then_some(home)).map(String::from),
        };
        let network = given(&spec.network).map(|name| SecondaryNetwork {
            name: name.into(),
            application_namespace: home.into(),
            ranges: ranges.into(),
        });
        if network.is_some() && ranges.is_empty() {
            let message = "spec.network is set, but the controller steers no secondary network. Give it the \
                           network's range in --secondary-cidrs (chart value secondaryCidrs).";
            return Err(Problem::new(Reason::SecondaryNetworksOff, message));
        }
        Ok(Self { pods, namespace, namespaces, network, cnf })
    }

    /// As if the controller's flags allowed everything.
    pub fn as_written(spec: &Spec, home: &str) -> Result<Self, Problem> {
        Self::new(spec, home, false, None, &[Ipv4Net::default()])
    }

    /// A namespace whose labels are not known yet matches no selector.
    pub fn covers(&self, namespace: &str, labels: Option<&Labels>) -> bool {
        self.namespace.as_deref().is_none_or(|only| only == namespace)
            && self.namespaces.as_ref().is_none_or(|selector| labels.is_some_and(|labels| selector.matches(labels)))
    }

    /// Nothing, if the pod is not selected.
    pub fn judge(&self, key: &Key, pod: &Pod, namespace_labels: Option<&Labels>) -> Option<Standing> {
        let selected = self.pods.matches(&pod.labels) && self.covers(key.namespace(), namespace_labels);
        selected.then(|| self.addresses(key, pod))
    }

    // Pending and terminating pods send traffic too, so they count.
    fn addresses(&self, key: &Key, pod: &Pod) -> Standing {
        if pod.finished {
            Err(Exclusion::Finished)
        } else if pod.host_network {
            Err(Exclusion::HostNetwork)
        } else if pod.replica().is_some_and(|replica| Some(&replica.identity.deployment) == self.cnf.as_ref()) {
            Err(Exclusion::CnfPod)
        } else if let Some(network) = &self.network {
            network.addresses(key, pod)
        } else {
            pod.address.map(|address| Addresses::from_slice(&[address])).ok_or(Exclusion::NoAddress)
        }
    }
}

impl SecondaryNetwork {
    fn addresses(&self, key: &Key, pod: &Pod) -> Standing {
        let attachments = &pod.extras.as_ref().ok_or(Exclusion::NotOnNetwork)?.attachments;
        let mut addresses: Addresses =
            attachments.on(&self.name, [key.namespace(), &self.application_namespace]).collect();
        if addresses.is_empty() {
            return Err(attachments.garbled.map_or(Exclusion::NotOnNetwork, Exclusion::BadAnnotation));
        }
        addresses.retain(|address| self.ranges.iter().any(|range| range.contains(&*address)));
        addresses.sort_unstable();
        addresses.dedup();
        if addresses.is_empty() { Err(Exclusion::OutsideSecondaryCidrs) } else { Ok(addresses) }
    }
}

impl Exclusion {
    pub fn reason(self) -> Reason {
        match self {
            Self::HostNetwork => Reason::HostNetwork,
            Self::Finished => Reason::Finished,
            Self::NoAddress => Reason::NoAddress,
            Self::CnfPod => Reason::CnfPod,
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

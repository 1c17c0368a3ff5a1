//! A pod's addresses on secondary networks, from the annotations of Multus and Nodus. Pod owners can write these.

use std::{collections::BTreeMap, net::Ipv4Addr};

use serde::{Deserialize, de::DeserializeOwned};

const MULTUS: &str = "k8s.v1.cni.cncf.io/network-status";
const OLD_MULTUS: &str = "k8s.v1.cni.cncf.io/networks-status";
const NODUS_NETWORKS: &str = "k8s.plugin.opnfv.org/nfn-network";
const NODUS_INTERFACES: &str = "k8s.plugin.opnfv.org/ovnInterfaces";
/// Keeps one pod from filling a CNF with rules.
const MOST_ADDRESSES: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attachments {
    addresses: Vec<(Network, Ipv4Addr)>,
    /// The annotation that could not be read.
    pub garbled: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq)]
struct Network {
    /// Nodus' networks belong to no namespace.
    namespace: Option<String>,
    name: String,
}

#[derive(Deserialize)]
struct MultusStatus {
    name: String,
    ips: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct NodusNetworks {
    interface: Vec<NodusNetwork>,
}

#[derive(Deserialize)]
struct NodusNetwork {
    name: String,
    interface: Option<String>,
}

#[derive(Deserialize)]
struct NodusInterface {
    interface: String,
    ip_address: OneOrMore,
}

/// Nodus wrote one address before it supported dual stack, and a list since.
#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMore {
    One(String),
    More(Vec<String>),
}

type Annotations = BTreeMap<String, String>;
type Found = Result<Vec<(Network, Vec<String>)>, &'static str>;

fn parse<T: DeserializeOwned>(annotations: &Annotations, key: &'static str) -> Result<Option<T>, &'static str> {
    let text = annotations.get(key).filter(|text| !text.trim().is_empty());
    text.map_or(Ok(None), |text| serde_json::from_str(text).map_err(|_| key))
}

fn multus(annotations: &Annotations, key: &'static str, pod_namespace: &str) -> Found {
    let attach = |status: MultusStatus| {
        let (namespace, name) = status.name.split_once('/').unwrap_or((pod_namespace, &status.name));
        (Network { namespace: Some(namespace.into()), name: name.into() }, status.ips.unwrap_or_default())
    };
    Ok(parse::<Vec<MultusStatus>>(annotations, key)?.into_iter().flatten().map(attach).collect())
}

fn nodus(annotations: &Annotations) -> Found {
    let networks = parse::<NodusNetworks>(annotations, NODUS_NETWORKS)?.map_or(Vec::new(), |all| all.interface);
    let attach = |interface: NodusInterface| {
        // Nodus writes `*` for a network that was asked for with no interface.
        let uses_it = |network: &&NodusNetwork| network.interface.as_deref().unwrap_or("*") == interface.interface;
        let network = Network { namespace: None, name: networks.iter().find(uses_it)?.name.clone() };
        Some(match interface.ip_address {
            OneOrMore::One(address) => (network, vec![address]),
            OneOrMore::More(addresses) => (network, addresses),
        })
    };
    Ok(parse::<Vec<NodusInterface>>(annotations, NODUS_INTERFACES)?.into_iter().flatten().filter_map(attach).collect())
}

fn ipv4_addresses(found: Found, key: &'static str) -> Result<Vec<(Network, Ipv4Addr)>, &'static str> {
    let mut addresses = Vec::new();
    for (network, texts) in found? {
        for text in texts.iter().filter(|text| !text.contains(':')) {
            let address = text.split('/').next().and_then(|address| address.parse().ok()).ok_or(key)?;
            addresses.push((network.clone(), address));
        }
    }
    if addresses.len() > MOST_ADDRESSES { Err(key) } else { Ok(addresses) }
}

impl Attachments {
    pub fn read(annotations: &Annotations, pod_namespace: &str) -> Self {
        let multus_key = if annotations.contains_key(MULTUS) { MULTUS } else { OLD_MULTUS };
        let mut attachments = Self::default();
        for source in [
            ipv4_addresses(multus(annotations, multus_key, pod_namespace), multus_key),
            ipv4_addresses(nodus(annotations), NODUS_INTERFACES),
        ] {
            match source {
                Ok(addresses) => attachments.addresses.extend(addresses),
                Err(key) => attachments.garbled = Some(key),
            }
        }
        attachments
    }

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

#[cfg(test)]
mod tests {
    use super::*;

    fn read(annotations: &[(&str, &str)]) -> Attachments {
        Attachments::read(&annotations.iter().map(|&(key, value)| (key.into(), value.into())).collect(), "shop")
    }

    fn on(attachments: &Attachments, network: &str) -> String {
        crate::text::joined(attachments.on(network, ["shop", "edge"]), " ")
    }

    #[test]
    fn multus_names_are_matched_with_their_namespace() {
        let status = r#"[{"name": "lan", "ips": ["10.0.0.1", "fd00::1"]}, {"name": "other/lan", "ips": ["10.0.0.2"]},
                         {"name": "edge/wan", "ips": ["10.0.0.3"]}, {"name": "shop/bare"}]"#;
        for key in [MULTUS, OLD_MULTUS] {
            let pod = read(&[(key, status)]);
            let found = ["lan", "shop/lan", "other/lan", "wan", "shop/wan", "bare"].map(|network| on(&pod, network));
            assert_eq!(found, ["10.0.0.1", "10.0.0.1", "10.0.0.2", "10.0.0.3", "", ""]);
        }
    }

    #[test]
    fn nodus_addresses_come_alone_or_in_a_list() {
        let networks = r#"{"type": "ovn4nfv", "interface": [{"name": "lan", "interface": "net1"}]}"#;
        for address in [r#""10.0.0.1/24""#, r#"["10.0.0.1/24", "fd00::1/64"]"#] {
            let interfaces = format!(
                r#"[{{"ip_address": "10.9.9.9/16", "interface": "*"}}, {{"ip_address": {address}, "interface": "net1"}}]"#
            );
            assert_eq!(on(&read(&[(NODUS_NETWORKS, networks), (NODUS_INTERFACES, &interfaces)]), "lan"), "10.0.0.1");
        }
    }

    #[test]
    fn a_garbled_annotation_is_named() {
        let flood = format!(r#"[{{"name": "lan", "ips": {:?}}}]"#, ["10.0.0.1"; MOST_ADDRESSES + 1]);
        for text in ["{", "7", r#"[{"name": "lan", "ips": ["10.0.0.1; reboot"]}]"#, &flood] {
            assert_eq!(read(&[(MULTUS, text)]), Attachments { addresses: vec![], garbled: Some(MULTUS) }, "{text}");
        }
    }
}

//! A pod's addresses on secondary networks, from the annotations of Multus and Nodus. Pod owners can write these.

use std::{collections::BTreeMap, net::Ipv4Addr};

use serde::{Deserialize, de::DeserializeOwned};

use crate::model::{Attachments, Network, NetworkAnnotation as Annotation};

/// That of `spec.network`, so a network with a longer name is no application's.
const LONGEST_NAME: usize = 317;
/// Keeps one pod from filling a CNF with rules.
const MOST_ADDRESSES: usize = 32;

#[derive(Deserialize)]
struct MultusStatus {
    name: String,
    interface: Option<String>,
    ips: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct MultusRequest {
    name: String,
    namespace: Option<String>,
    interface: Option<String>,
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
type Found = Result<Vec<(Network, Vec<String>)>, Annotation>;

fn text(annotations: &Annotations, key: Annotation) -> Option<&str> {
    annotations.get(<&str>::from(key)).map(String::as_str)
}

fn parse<T: DeserializeOwned>(annotations: &Annotations, key: Annotation) -> Result<Option<T>, Annotation> {
    let text = text(annotations, key).filter(|text| !text.trim().is_empty());
    text.map_or(Ok(None), |text| serde_json::from_str(text).map_err(|_| key))
}

/// Either JSON, or `[namespace/]name[@interface]` separated by commas.
fn multus_requests(annotations: &Annotations) -> Vec<MultusRequest> {
    let text = text(annotations, Annotation::MultusRequests).unwrap_or_default();
    let short_form = |word: &str| {
        let (network, interface) = word.split_once('@').map_or((word, None), |(it, on)| (it, Some(on.trim().into())));
        let (namespace, name) =
            network.split_once('/').map_or((None, network), |(of, it)| (Some(of.trim().into()), it));
        MultusRequest { name: name.trim().into(), namespace, interface }
    };
    serde_json::from_str(text).unwrap_or_else(|_| text.split_terminator(',').map(short_form).collect())
}

/// Old Multus writes a network's name with no namespace, so that is taken from what the pod asked for.
fn multus(annotations: &Annotations, key: Annotation, pod_namespace: &str) -> Found {
    let statuses = parse::<Vec<MultusStatus>>(annotations, key)?.unwrap_or_default();
    let mut requests = multus_requests(annotations);
    let is_told = !requests.is_empty() || statuses.iter().any(|status| status.name.contains('/'));
    let attach = |status: MultusStatus| {
        let network = match status.name.split_once('/') {
            Some((namespace, name)) => Network { namespace: Some(namespace.into()), name: name.into() },
            None => {
                let fits = |request: &mut MultusRequest| {
                    let interfaces = request.interface.as_ref().zip(status.interface.as_ref());
                    request.name == status.name && interfaces.is_none_or(|(asked, given)| asked == given)
                };
                let asked = requests.extract_if(.., fits).next().and_then(|request| request.namespace);
                let namespace = asked.filter(|it| !it.is_empty()).or(is_told.then(|| pod_namespace.into()));
                Network { namespace, name: status.name }
            }
        };
        (network, status.ips.unwrap_or_default())
    };
    Ok(statuses.into_iter().map(attach).collect())
}

fn nodus(annotations: &Annotations) -> Found {
    let networks =
        parse::<NodusNetworks>(annotations, Annotation::NodusNetworks)?.map_or(Vec::new(), |all| all.interface);
    let attach = |interface: NodusInterface| {
        // Nodus writes `*` for a network that was asked for with no interface.
        let uses_it = |network: &&NodusNetwork| network.interface.as_deref().unwrap_or("*") == interface.interface;
        let network = Network { namespace: None, name: networks.iter().find(uses_it)?.name.clone() };
        Some(match interface.ip_address {
            OneOrMore::One(address) => (network, vec![address]),
            OneOrMore::More(addresses) => (network, addresses),
        })
    };
    Ok(parse::<Vec<NodusInterface>>(annotations, Annotation::NodusInterfaces)?
        .into_iter()
        .flatten()
        .filter_map(attach)
        .collect())
}

fn ipv4_addresses(found: Found, key: Annotation) -> Result<Vec<(Network, Ipv4Addr)>, Annotation> {
    let mut addresses = Vec::new();
    let is_nameable = |it: &Network| it.name.len() + it.namespace.as_ref().map_or(0, String::len) <= LONGEST_NAME;
    for (network, texts) in found?.into_iter().filter(|(network, _)| is_nameable(network)) {
        for text in texts.iter().filter(|text| !text.contains(':')) {
            let address = text.split('/').next().and_then(|address| address.parse().ok()).ok_or(key)?;
            addresses.push((network.clone(), address));
        }
    }
    if addresses.len() > MOST_ADDRESSES { Err(key) } else { Ok(addresses) }
}

pub fn attachments(annotations: &Annotations, pod_namespace: &str) -> Attachments {
    let multus_key =
        if text(annotations, Annotation::Multus).is_some() { Annotation::Multus } else { Annotation::OldMultus };
    let mut attachments = Attachments::default();
    for source in [
        ipv4_addresses(multus(annotations, multus_key, pod_namespace), multus_key),
        ipv4_addresses(nodus(annotations), Annotation::NodusInterfaces),
    ] {
        match source {
            Ok(addresses) => attachments.addresses.extend(addresses),
            Err(key) => attachments.garbled = Some(key),
        }
    }
    attachments
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(annotations: &[(Annotation, &str)]) -> Attachments {
        attachments(&annotations.iter().map(|&(key, value)| (key.to_string(), value.into())).collect(), "shop")
    }

    fn on(attachments: &Attachments, network: &str) -> String {
        crate::text::joined(attachments.on(network, ["shop", "edge"]), " ")
    }

    #[test]
    fn multus_names_are_matched_with_their_namespace() {
        let status = r#"[{"name": "lan", "ips": ["10.0.0.1", "fd00::1"]}, {"name": "other/lan", "ips": ["10.0.0.2"]},
                         {"name": "edge/wan", "ips": ["10.0.0.3"]}, {"name": "shop/bare"}]"#;
        for key in [Annotation::Multus, Annotation::OldMultus] {
            let pod = read(&[(key, status)]);
            let found = ["lan", "shop/lan", "other/lan", "wan", "shop/wan", "bare"].map(|network| on(&pod, network));
            assert_eq!(found, ["10.0.0.1", "10.0.0.1", "10.0.0.2", "10.0.0.3", "", ""]);
        }
    }

    #[test]
    fn old_multus_names_take_their_namespace_from_the_request() {
        let status = r#"[{"name": "lan", "interface": "net1", "ips": ["10.0.0.1"]},
                         {"name": "lan", "interface": "net2", "ips": ["10.0.0.2"]}]"#;
        let json = r#"[{"name": "lan", "interface": "net2"}, {"name": "lan", "namespace": "other"}]"#;
        for request in ["other/lan, lan", "lan@net2,other/lan@net1", json] {
            let pod = read(&[(Annotation::OldMultus, status), (Annotation::MultusRequests, request)]);
            assert_eq!(
                ["other/lan", "lan", "third/lan"].map(|it| on(&pod, it)),
                ["10.0.0.1", "10.0.0.2", ""],
                "{request}"
            );
        }
        assert_eq!(
            on(&read(&[(Annotation::OldMultus, status)]), "other/lan"),
            "10.0.0.1 10.0.0.2",
            "nothing tells otherwise"
        );
    }

    #[test]
    fn nodus_addresses_come_alone_or_in_a_list() {
        let networks = r#"{"type": "ovn4nfv", "interface": [{"name": "lan", "interface": "net1"}]}"#;
        for address in [r#""10.0.0.1/24""#, r#"["10.0.0.1/24", "fd00::1/64"]"#] {
            let interfaces = format!(
                r#"[{{"ip_address": "10.9.9.9/16", "interface": "*"}}, {{"ip_address": {address}, "interface": "net1"}}]"#
            );
            assert_eq!(
                on(&read(&[(Annotation::NodusNetworks, networks), (Annotation::NodusInterfaces, &interfaces)]), "lan"),
                "10.0.0.1"
            );
        }
    }

    #[test]
    fn a_garbled_annotation_is_named() {
        let flood = format!(r#"[{{"name": "lan", "ips": {:?}}}]"#, ["10.0.0.1"; MOST_ADDRESSES + 1]);
        for text in ["{", "7", r#"[{"name": "lan", "ips": ["10.0.0.1; reboot"]}]"#, &flood] {
            assert_eq!(
                read(&[(Annotation::Multus, text)]),
                Attachments { addresses: vec![], garbled: Some(Annotation::Multus) },
                "{text}"
            );
        }
    }
}

//! The controller's end. It goes by the pod as the API server returns it once the annotation is stored.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use serde::{Deserialize, de::IgnoredAny};
use tokio::net::UdpSocket;

use super::{KEY_VARIABLE, PORT, Signer};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    init_containers: Vec<Container>,
    containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Container {
    name: Box<str>,
    env: Vec<Variable>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Variable {
    name: Box<str>,
    value: Box<str>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    #[serde(rename = "podIP")]
    pod_ip: Box<str>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: Box<str>,
    state: State,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct State {
    running: Option<IgnoredAny>,
}

impl Signer {
    /// The pod's address, if a container that has our key is running there. No other pod is ever sent anything.
    pub fn listener(&self, spec: &PodSpec, status: &PodStatus) -> Option<IpAddr> {
        let is_our_key = |it: &Variable| *it.name == *KEY_VARIABLE && *it.value == self.public_key;
        let statuses = || status.init_container_statuses.iter().chain(&status.container_statuses);
        let runs = |container: &Container| statuses().any(|it| it.name == container.name && it.state.running.is_some());
        let mut containers = spec.init_containers.iter().chain(&spec.containers);
        containers.any(|it| it.env.iter().any(is_our_key) && runs(it)).then(|| status.pod_ip.parse().ok())?
    }

    pub async fn send(&self, to: IpAddr, uid: &str, annotation: &str) -> io::Result<()> {
        let from: IpAddr = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        UdpSocket::bind((from, 0)).await?.send_to(&self.datagram(uid, annotation), (to, PORT)).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_running_container_that_has_the_key_listens() {
        let signer = Signer::derived_from("secret").unwrap();
        let ours = signer.public_key();
        for (list, statuses, key, name, state, listens) in [
            ("initContainers", "initContainerStatuses", ours, "wait", "running", true),
            ("containers", "containerStatuses", ours, "wait", "running", true),
            ("initContainers", "initContainerStatuses", ours, "wait", "terminated", false),
            ("initContainers", "initContainerStatuses", ours, "sidecar", "running", false),
            ("initContainers", "initContainerStatuses", "older", "wait", "running", false),
            ("containers", "containerStatuses", "", "wait", "running", false),
        ] {
            let spec = json!({list: [{"name": "wait", "env": [{"name": "A"}, {"name": KEY_VARIABLE, "value": key}]}]});
            let status = json!({"podIP": "10.0.0.1", statuses: [{"name": name, "state": {state: {}}}]});
            let listener = signer.listener(&from_value(spec).unwrap(), &from_value(status).unwrap());
            assert_eq!(listener, listens.then_some([10, 0, 0, 1].into()), "{list} {key} {name} {state}");
        }
    }
}

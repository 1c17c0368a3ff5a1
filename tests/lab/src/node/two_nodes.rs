//! Two nodes on a network that helps no link: a VXLAN overlay, masquerade, strict reverse-path checks, and a firewall
//! that drops what conntrack calls invalid. The first node has the `bridge` plugin, and the second `ptp`.
//!
//! Nothing routes pods to the CNF. What a pod sends to the far ranges comes out at one of the [`far_end`]s.

use std::{
    fs,
    net::{Ipv4Addr, UdpSocket},
    ops::Deref,
    path::PathBuf,
};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{CNF_PODS, Edge, Inside, Node, PAUSE_IMAGE, far_end, has_condition};
use crate::{until, until_it};

pub const NODES: [&str; 2] = ["node", "second"];
/// The pods', Services' and nodes' ranges.
pub const CLUSTER_RANGES: [&str; 3] = ["10.244.0.0/16", "10.96.0.0/24", "192.0.2.0/24"];
/// An address that every far end holds.
pub const BRANCH: Ipv4Addr = Ipv4Addr::new(10, 20, 0, 1);
const AGENTS: &str = "/api/v1/namespaces/sdewan-system/pods?labelSelector=app.kubernetes.io/component=agent";
const PODS: &str = "/api/v1/namespaces/shop/pods";
const OVERLAY_MTU: u32 = 1450;

static KEPT: Mutex<Option<TwoNodes>> = Mutex::new(None);

/// Derefs to the first node, which has the control plane.
pub struct TwoNodes {
    second: Option<Node>,
    first: Edge,
}

/// A running pod. Derefs to its network namespace.
#[derive(Clone, Debug)]
pub struct Pod {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub node: String,
    pub address: Ipv4Addr,
    pub inside: Inside,
}

impl Deref for TwoNodes {
    type Target = Edge;

    fn deref(&self) -> &Edge {
        &self.first
    }
}

impl Deref for Pod {
    type Target = Inside;

    fn deref(&self) -> &Inside {
        &self.inside
    }
}

fn network_plugin(index: usize) -> Value {
    let addresses = json!({"type": "host-local", "subnet": format!("10.244.{index}.0/24")});
    let mut plugin = json!({"ipMasq": true, "mtu": OVERLAY_MTU, "ipam": addresses});
    let kind = match index {
        0 => json!({"type": "bridge", "bridge": "cni0", "isDefaultGateway": true}),
        _ => json!({"type": "ptp", "ipam": {"routes": [{"dst": "0.0.0.0/0"}]}}),
    };
    json_patch::merge(&mut plugin, &kind);
    plugin
}

impl TwoNodes {
    /// With the CNF `cnf1`, which has a replica on each node, and nothing installed.
    pub fn bare() -> Self {
        let mut nodes = Self { second: None, first: Edge::on(Node::start_with(&network_plugin(0))) };
        nodes.set_up_network(&nodes.first, 0);
        nodes.start_second();
        let selector = json!({"matchLabels": {"sdewanPurpose": "cnf1"}});
        let spread = json!({"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": selector, "matchLabelKeys": ["pod-template-hash"]});
        let container =
            json!({"args": ["router", "/secret", "/node/packets"], "securityContext": {"privileged": true}});
        nodes.deploy_cnf(
            2,
            &container,
            &json!({"topologySpreadConstraints": [spread], "terminationGracePeriodSeconds": 2}),
        );
        nodes
    }

    /// The same, with the chart and its agent installed by these further options, and the namespace `shop`.
    pub fn start(helm_options: &str) -> Self {
        let nodes = Self::bare();
        let agent = format!("--set=agent.enabled=true --set='agent.clusterCidrs={{{}}}'", CLUSTER_RANGES.join(","));
        nodes.helm("install", &format!("--create-namespace {agent} {helm_options}"));
        nodes.namespace("shop", json!({"pod-security.kubernetes.io/enforce": "baseline"}));
        nodes.agents_are_ready();
        nodes
    }

    /// Keeps the nodes for the next test, until that takes them or any other node is started.
    pub fn keep(self) {
        *KEPT.lock() = Some(self);
    }

    pub fn take_kept() -> Option<Self> {
        KEPT.lock().take()
    }

    pub(super) fn stop_kept() {
        drop(Self::take_kept());
    }

    pub fn start_second(&mut self) {
        let second = Node::launch(&network_plugin(1), Some(&self.first));
        self.first.network().shell(&format!(
            "ip link delete wire 2>/dev/null || true
            ip link add wire master node0 up type veth peer name wire netns {}",
            second.pid
        ));
        second.shell("ip link set wire master node0 up");
        self.set_up_network(&second, 1);
        second.comes_up();
        second.load_release();
        self.second = Some(second);
    }

    /// As when its power is cut: its processes and pods end, and the API server is not told.
    pub fn kill_second(&mut self) {
        self.second = None;
    }

    fn set_up_network(&self, node: &Node, index: usize) {
        let other = 1 - index;
        let (address, other_address) = (index + 1, other + 1);
        node.shell(&format!(
            "ip link add overlay address 02:00:00:00:02:0{address} mtu {OVERLAY_MTU} up type vxlan id 1 dstport 8472 \
                local 192.0.2.{address} remote 192.0.2.{other_address}
            ip address add 10.244.{index}.0/32 dev overlay
            ip route add 10.244.{other}.0/24 via 10.244.{other}.0 dev overlay onlink
            echo 1 >/proc/sys/net/ipv4/ip_forward
            echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
            iptables -A FORWARD -m conntrack --ctstate INVALID -j DROP
            # The plugins masquerade all that leaves the node's own range, and pods must see each other's addresses.
            iptables -t nat -A POSTROUTING -s 10.244.0.0/16 -d 10.244.0.0/16 -j ACCEPT
            '{}' outside '{}' >/var/log/outside.log 2>&1 </dev/null &",
            self.file("bin/lab-pod").display(),
            self.packet_log().display(),
        ));
        until("the node has a way out", || node.shell("ip route").contains("default"));
    }

    /// Every far end writes down its datagrams here.
    pub fn packet_log(&self) -> PathBuf {
        self.file("packets")
    }

    pub fn node(&self, name: &str) -> &Node {
        if name == NODES[0] { &self.first } else { self.second.as_ref().unwrap() }
    }

    /// The far end behind a node's default route.
    pub fn outside(&self, node: &str) -> Inside {
        Inside::at(self.node(node).inside(&far_end::OUTSIDE.namespace()))
    }

    /// The far end behind a replica's table 40.
    pub fn wan_of(&self, replica: &Pod) -> Inside {
        Inside::at(self.process_of(replica, "router").join(format!("root{}", far_end::WAN.namespace())))
    }

    /// The folder in the node's `/proc` of the pod's process that has this first argument.
    pub fn process_of(&self, pod: &Pod, argument: &str) -> PathBuf {
        let processes = fs::read_dir(self.node(&pod.node).inside("/proc")).unwrap().map(|entry| entry.unwrap().path());
        let read = |process: &PathBuf, file| fs::read_to_string(process.join(file)).unwrap_or_default();
        let mut of_pod = processes.filter(|process| read(process, "cgroup").contains(&pod.uid));
        of_pod.find(|process| read(process, "cmdline").split('\0').nth(1) == Some(argument)).unwrap()
    }

    /// A pod of `web` that only sleeps, with no privilege.
    pub fn sleeper(name: &str, node: &str) -> Value {
        let rights = json!({"runAsUser": 1500, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
        json!({
            "metadata": {"name": name, "labels": {"app": "web"}},
            "spec": {
                "nodeName": node,
                "containers": [{"name": "main", "image": PAUSE_IMAGE, "securityContext": rights}],
                "terminationGracePeriodSeconds": 1,
            },
        })
    }

    /// Starts a sleeper in `shop` on each of these nodes.
    pub fn start_pods<const N: usize>(&self, nodes: [&str; N]) -> [Pod; N] {
        let names = nodes.map(|node| {
            let name = format!("on-{node}-{:04x}", fastrand::u16(..));
            self.create("shop", Self::sleeper(&name, node));
            name
        });
        names.map(|name| self.running(&name))
    }

    /// Waits for a pod of `shop`.
    pub fn running(&self, name: &str) -> Pod {
        let look = || self.get(&format!("{PODS}/{name}")).filter(|pod| pod["status"]["phase"] == "Running");
        until_it(&format!("{name} runs"), || look().and_then(|pod| self.enter(&pod)), Option::is_some).unwrap()
    }

    pub fn delete_pods(&self) {
        self.delete(PODS);
        until("the pods are gone", || self.list(PODS).is_empty());
    }

    /// Waits until the CNF has two ready replicas and no other, and returns them with the first node's first.
    pub fn replicas(&self) -> [Pod; 2] {
        self.two_ready("replicas", CNF_PODS)
    }

    /// The same for the agents.
    pub fn agents_are_ready(&self) -> [Pod; 2] {
        self.two_ready("agents", AGENTS)
    }

    fn two_ready(&self, what: &str, path: &str) -> [Pod; 2] {
        let mut found = Vec::new();
        until(&format!("two {what} are ready"), || {
            let pods = self.list(path);
            let ready =
                pods.iter().filter(|it| has_condition(it, "Ready") && it["metadata"]["deletionTimestamp"].is_null());
            found = ready.filter_map(|pod| self.enter(pod)).collect();
            pods.len() == 2 && found.len() == 2
        });
        found.sort_by(|one, other| one.node.cmp(&other.node));
        [found[0].clone(), found[1].clone()]
    }

    pub fn stop_agents(&self) {
        self.place_agents(json!("nowhere"));
        until("the agents are gone", || self.list(AGENTS).is_empty());
    }

    pub fn start_agents(&self) -> [Pod; 2] {
        self.place_agents(Value::Null);
        self.agents_are_ready()
    }

    fn place_agents(&self, label: Value) {
        let patch = json!({"spec": {"template": {"spec": {"nodeSelector": {"runs-on": label}}}}});
        self.patch("/apis/apps/v1/namespaces/sdewan-system/daemonsets/sdewan-sync-agent", patch);
    }

    /// Kills the pod's first container, which the kubelet then starts again.
    pub fn kill(&self, pod: &Pod) {
        let path = format!("/api/v1/namespaces/{}/pods/{}", pod.namespace, pod.name);
        let status = || self.get(&path).unwrap()["status"]["containerStatuses"][0].take();
        let before = status();
        let container = before["containerID"].as_str().unwrap().trim_start_matches("containerd://");
        self.node(&pod.node).shell(&format!("ctr --namespace=k8s.io tasks kill --signal=KILL {container}"));
        until_it("it is back", status, |it| it["restartCount"] != before["restartCount"] && it["ready"] == true);
    }

    /// The runtime keeps each pod's namespace under /run/netns.
    pub fn enter(&self, pod: &Value) -> Option<Pod> {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let address: Ipv4Addr = pod["status"]["podIP"].as_str()?.parse().unwrap();
        let node = text(&pod["spec"]["nodeName"])?;
        let files = fs::read_dir(self.node(&node).inside("/run/netns")).ok()?.flatten();
        let holds_address = |inside: &Inside| inside.try_run(|| UdpSocket::bind((address, 0)).is_ok()).unwrap_or(false);
        let inside = files.filter_map(|file| Inside::try_at(file.path()).ok()).find(holds_address)?;
        let [name, namespace, uid] = ["name", "namespace", "uid"].map(|field| text(&pod["metadata"][field]).unwrap());
        Some(Pod { name, namespace, uid, node, address, inside })
    }
}

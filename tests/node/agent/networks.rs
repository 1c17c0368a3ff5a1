//! What real networks, runtimes and CNFs do to a tunnel.

use lab::{
    node::{Answer, BRANCH, Pod},
    until, until_it,
};
use serde_json::json;

use super::{Wish, by_wan, link, on_two_nodes, to_branch, to_port};

fn link_mtu(pod: &Pod) -> String {
    pod.shell("ip link show sdewan0").split_whitespace().nth(4).unwrap().into()
}

#[test]
fn a_replicas_icmp_errors_reach_the_pod_past_a_node_that_drops_invalid_packets() {
    on_two_nodes(|lab| {
        let (pod, replica) = (&lab.pods[0], &lab.replicas[1]);
        lab.attach(pod, to_branch(), &[replica]);
        // The CNF's start-up adds this rule.
        replica.shell(&format!(
            "ip rule add priority 100 from {} lookup main; ip link set net1 mtu 1200",
            replica.address
        ));
        let socket = pod.udp(0);
        socket.connect((BRANCH, 7)).unwrap();
        until("the pod learns the WAN's MTU", || {
            let _ = socket.send(&[b' '; 1300]);
            pod.shell(&format!("ip route get {BRANCH}")).contains("mtu 1200")
        });
        replica.shell(&format!("ip link set net1 mtu 1500; ip rule delete from {}", pod.address));
        assert_eq!(pod.call(BRANCH, 7), Answer::Refused);
    });
}

#[test]
fn tcp_that_is_steered_by_port_fits_a_narrow_wan() {
    on_two_nodes(|lab| {
        let (pod, replica) = (&lab.pods[1], &lab.replicas[0]);
        replica.shell("ip link set net1 mtu 1200");
        lab.attach(pod, to_port("TCP", 5432, 5432), &[replica]);
        pod.transfer(BRANCH, 5432).unwrap();
        replica.shell("ip link set net1 mtu 1500");
    });
}

#[test]
fn the_mtu_is_the_routes_and_both_ends_may_check_reverse_paths_strictly() {
    on_two_nodes(|lab| {
        let (pod, replica) = (&lab.pods[0], &lab.replicas[1]);
        let check = |value| format!("echo {value} >/proc/sys/net/ipv4/conf/all/rp_filter");
        pod.shell(&format!("{}; ip route change default via 10.244.0.1 mtu 1300", check(1)));
        replica.shell(&check(1));
        lab.attach(pod, to_branch(), &[replica]);
        assert_eq!([link_mtu(pod), link_mtu(replica)], ["1264", "1414"]);
        pod.transfer(BRANCH, 7).unwrap();
        replica.shell(&check(0));
    });
}

#[test]
fn mwan3_does_not_take_the_tunnel_and_its_port_can_change() {
    on_two_nodes(|lab| {
        let (pod, replica) = (&lab.pods[0], &lab.replicas[1]);
        // As mwan3 does, by a mark, with all that is not for a connected network. Readiness probes are TCP.
        let mwan3 = "priority 2001 ipproto udp lookup 40";
        replica.shell(&format!("ip rule add {mwan3}"));
        for port in [super::PORT, 14790] {
            lab.carry_out(&Wish { port, ..lab.wish(vec![(pod, link(to_branch(), &[replica]))]) });
            pod.goes("wan", BRANCH, 7);
            assert!(pod.shell("ip -details link show sdewan0").contains(&format!("dstport {port} ")));
        }
        replica.shell(&format!("ip rule delete {mwan3}"));
    });
}

#[test]
fn a_path_that_loses_full_sized_packets_in_either_direction_is_reported() {
    on_two_nodes(|lab| {
        let (pod, replica) = (&lab.pods[1], &lab.replicas[0]);
        lab.attach(pod, to_branch(), &[replica]);
        for direction in ["saddr", "daddr"] {
            let node = lab.node(&pod.node).network();
            node.shell(&format!(
                "nft 'table ip narrow {{ chain drops {{ type filter hook forward priority 0; \
                 ip {direction} {} ip length 1450 drop; }}; }}'",
                pod.address
            ));
            lab.reports(pod, json!({"guarded": true, "answers": false, "fault": {"reason": "ProbesLost"}}));
            assert_eq!(pod.call(BRANCH, 7), by_wan(pod));
            node.shell("nft delete table ip narrow");
            lab.reports(pod, json!({"answers": true, "fault": null}));
        }
    });
}

#[test]
fn a_process_of_the_pod_in_the_nodes_namespace_does_not_lead_there() {
    on_two_nodes(|lab| {
        let (pod, replica) = (&lab.pods[1], &lab.replicas[1]);
        let node = lab.node(&pod.node);
        // As CRI-O's conmon is: in the node's network namespace, and in the pod's cgroup.
        let id = node.shell("sleep 600 >/dev/null 2>&1 </dev/null & echo $!");
        let id = id.trim();
        node.shell(&format!(
            "find /sys/fs/cgroup -path '*pod{}/*/cgroup.procs' | while read -r it; do echo {id} >$it; done",
            pod.uid
        ));
        assert!(node.shell(&format!("cat /proc/{id}/cgroup")).contains(&pod.uid));

        let as_node = Pod { address: "192.0.2.2".parse().unwrap(), ..pod.clone() };
        lab.write(&lab.wish(vec![(&as_node, link(to_branch(), &[replica]))]));
        lab.reports(pod, json!({"guarded": false, "fault": {"reason": "NoNamespace"}}));
        lab.attach(pod, to_branch(), &[replica]);
        assert_eq!(pod.call(BRANCH, 7), by_wan(pod));
        assert!(!node.shell("ip link").contains("sdewan0"));
        node.shell(&format!("kill {id}"));
    });
}

#[test]
fn an_agent_that_may_not_enter_pods_says_so_and_a_privileged_one_may() {
    on_two_nodes(|lab| {
        let (pod, replica) = (&lab.pods[0], &lab.replicas[0]);
        let rights = "/spec/template/spec/containers/0/securityContext/capabilities/add";
        let patch = json!([{"op": "replace", "path": rights, "value": ["NET_ADMIN", "SYS_PTRACE"]}]);
        lab.shell(&format!(
            "kubectl patch -n sdewan-system daemonset/sdewan-sync-agent --field-manager=helm --type=json -p '{patch}'
            kubectl rollout status -n sdewan-system daemonset/sdewan-sync-agent --timeout=60s"
        ));
        lab.write(&lab.wish(vec![(pod, link(to_branch(), &[replica]))]));
        lab.reports(pod, json!({"guarded": false, "fault": {"reason": "Forbidden"}}));

        for privileged in [true, false] {
            let uid = lab.resource(&pod.node)["status"]["agentUid"].clone();
            lab.helm("upgrade", &format!("--reuse-values --force-conflicts --set=agent.privileged={privileged}"));
            until_it("a new agent reports", || lab.resource(&pod.node), |it| it["status"]["agentUid"] != uid);
            lab.reports(pod, json!({"answers": true}));
        }
    });
}

//! The controller and the agents together, on two nodes.

use std::net::Ipv4Addr;

use lab::{
    node::{APPLICATIONS, Answer, BRANCH, Edge, Flow, NODES, Pod, TwoNodes},
    until, until_it,
};
use serde_json::json;

use crate::{ENDLESS, SHARED, edit_web, explain};

#[test]
fn pods_go_by_the_wan_from_their_first_packet_and_through_a_rollout_and_a_dead_node_holds_up_no_deletion() {
    let mut shared = SHARED.lock();
    *shared = None;
    let mut nodes = TwoNodes::start_attached();
    for node in NODES {
        let name = format!("first-{node}");
        nodes.create(
            "shop",
            Edge::sender(
                &name,
                ENDLESS,
                &[&BRANCH.to_string()],
                json!({"spec": {"nodeName": node, "restartPolicy": "Always"}}),
            ),
        );
        let address = nodes.running(&name).address.to_string();
        until("it sends", || !nodes.datagrams(&name).is_empty());
        let first = &nodes.datagrams(&name)[0];
        assert_eq!([&first[2], &first[4], &first[5]], ["0", "wan", &address]);
    }
    a_new_sandbox_with_the_old_address_waits_for_its_link(&nodes, &nodes.running(&format!("first-{}", NODES[1])));
    nodes.delete_pods();

    let pods = nodes.start_pods(NODES);
    nodes.is_attached();
    explain_agrees_with_packets_at_each_fault_of_a_link(&nodes, &pods[0]);
    let flows = pods.each_ref().map(|pod| Flow::start(&nodes, pod));
    nodes.roll_out();
    let [on_first, on_second] = flows;
    on_second.never_leaked();

    let [_, stranded] = nodes.replicas();
    nodes.kill_second();
    on_first.never_leaked();
    // As the cluster does after five minutes. Until then the replica might come back with its rules. With no kubelet to
    // confirm the eviction, it stays terminating.
    nodes.delete(&format!("/api/v1/namespaces/default/pods/{}", stranded.name));
    nodes.delete(&format!("{APPLICATIONS}/web"));
    until("web is gone", || nodes.web().is_null());
    pods[0].goes("node", BRANCH, 7);
}

/// As after a quick restart of the node, before the controller has withdrawn the annotation or the agent has started.
fn a_new_sandbox_with_the_old_address_waits_for_its_link(nodes: &TwoNodes, pod: &Pod) {
    nodes.shell("kubectl scale --namespace=sdewan-system deployment/sdewan-sync --replicas=0");
    nodes.shell("kubectl wait --namespace=sdewan-system --for=delete pods -l app.kubernetes.io/name=sdewan-sync");
    nodes.stop_agents();
    let pause = nodes.process_of(pod, "sleep");
    // The network plugin hands out the address after this one next.
    let previous = Ipv4Addr::from_bits(pod.address.to_bits() - 1);
    nodes.node(&pod.node).shell(&format!(
        "printf {previous} >/var/lib/cni/networks/pods/last_reserved_ip.0; kill -KILL {}",
        pause.file_name().unwrap().display()
    ));
    let log = || nodes.run("kubectl", &["logs", "--namespace=shop", &pod.name, "--container=sdewan-wait"]).stdout;
    until_it("it waits again", log, |log| log.contains("waiting") && !log.contains("steered: "));

    let sent_before = nodes.datagrams(&pod.name).len();
    nodes.start_agents();
    until("it sends again", || nodes.datagrams(&pod.name).len() > sent_before);
    assert!(nodes.datagrams(&pod.name).iter().all(|words| words[4..] == ["wan".into(), pod.address.to_string()]));
    crate::start_the_controller(nodes);
}

fn explain_agrees_with_packets_at_each_fault_of_a_link(nodes: &TwoNodes, pod: &Pod) {
    let says = |state, reason| explain::says_of_link(nodes, &pod.name, &format!("{BRANCH}:7"), state, reason);
    let is_sound = || {
        says("ok", None);
        pod.goes("wan", BRANCH, 7);
        nodes.is_attached();
    };
    is_sound();

    let replicas = nodes.replicas();
    let cut = "nft 'table ip cut { chain drops { type filter hook input priority 0; udp dport 4790 drop; }; }'";
    replicas.iter().for_each(|replica| _ = replica.shell(cut));
    says("failed", Some("ProbesLost"));
    assert!(matches!(pod.call(BRANCH, 7), Answer::Silence | Answer::Refused));
    replicas.iter().for_each(|replica| _ = replica.shell("nft delete table ip cut"));
    is_sound();

    edit_web(nodes, json!({"ports": [{"port": 443}]}));
    pod.goes("node", BRANCH, 7);
    says("failed", Some("PortNotListed"));
    edit_web(nodes, json!({"ports": null}));
    is_sound();

    // The link outlives its agent, and nothing is left that could tell so.
    nodes.stop_agents();
    says("unknown", Some("NoAgent"));
    pod.goes("wan", BRANCH, 7);
    nodes.start_agents();
    is_sound();
}

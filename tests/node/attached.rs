//! The controller and the agents together, on two nodes.

use lab::{
    node::{APPLICATIONS, BRANCH, Edge, Flow, NODES, TwoNodes},
    until,
};
use serde_json::json;

use crate::{ENDLESS, SHARED};

#[test]
fn pods_go_by_the_wan_from_their_first_packet_and_through_a_rollout_and_a_dead_node_holds_up_no_deletion() {
    let mut shared = SHARED.lock();
    *shared = None;
    let mut nodes = TwoNodes::start_attached();
    for node in NODES {
        let name = format!("first-{node}");
        nodes.create("shop", Edge::sender(&name, ENDLESS, &[&BRANCH.to_string()], json!({"spec": {"nodeName": node}})));
        let address = nodes.running(&name).address.to_string();
        until("it sends", || !nodes.datagrams(&name).is_empty());
        let first = &nodes.datagrams(&name)[0];
        assert_eq!([&first[2], &first[4], &first[5]], ["0", "wan", &address]);
    }
    nodes.delete_pods();

    let pods = nodes.start_pods(NODES);
    nodes.is_attached();
    let flows = pods.each_ref().map(|pod| Flow::start(&nodes, pod));
    nodes.roll_out();
    let [on_first, on_second] = flows;
    on_second.never_leaked();

    nodes.kill_second();
    on_first.never_leaked();
    nodes.delete(&format!("{APPLICATIONS}/web"));
    until("web is gone", || nodes.web().is_null());
    pods[0].goes("node", BRANCH, 7);
}

//! A declared route, with real packets.

use lab::{
    cnf::WAN_TABLE,
    manifest_of_route,
    node::{
        Edge,
        traffic::{SECOND_UPLINK, now},
    },
    route_path, until_it,
};
use serde_json::json;

use crate::{
    ENDLESS, FAR,
    explain::{self, Fate},
    goes_by, on_the_node, tables,
};

#[track_caller]
fn reports(edge: &Edge, reason: &str) {
    let route = || edge.get(&route_path("wan")).unwrap();
    until_it(&format!("the route reports {reason}"), route, |route| {
        route["status"]["conditions"][0]["reason"] == reason
            && route["status"]["observedGeneration"] == route["metadata"]["generation"]
    });
}

#[track_caller]
fn arrives_by(edge: &Edge, table: u32) {
    goes_by(edge, "member", table);
    explain::agrees(edge, "member", FAR[0], Fate::Arrives(table));
}

#[test]
fn no_packet_leaks_while_a_device_is_down_or_through_a_change_of_uplink() {
    on_the_node(|edge| {
        edge.cnf_suffers("empty-table 40");
        edge.post(route_path("wan").rsplit_once('/').unwrap().0, manifest_of_route("wan", &json!({})));
        edge.create("shop", Edge::sender("member", ENDLESS, FAR, json!({})));
        arrives_by(edge, WAN_TABLE);

        edge.cnf_suffers("down net1");
        let down_at = now();
        reports(edge, "RouteNotAdded");
        explain::agrees(edge, "member", FAR[0], Fate::Dropped);
        assert!(
            edge.packets("member").iter().all(|packet| packet.sent < down_at),
            "packets pass a device that is down"
        );
        edge.cnf_suffers("up net1");
        arrives_by(edge, WAN_TABLE);

        edge.patch(&route_path("wan"), json!({"spec": {"device": "net2", "gateway": "192.0.2.1"}}));
        reports(edge, "InSync");
        arrives_by(edge, SECOND_UPLINK);
        assert_eq!(tables(edge, "member"), [SECOND_UPLINK, WAN_TABLE]);

        edge.shell("kubectl delete sdewanroute/wan --timeout=30s");
        edge.cnf_suffers("add-route 40 0.0.0.0/0");
    });
}

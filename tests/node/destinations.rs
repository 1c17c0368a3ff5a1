//! Where packets go by their destination, and while an application is edited.

use lab::{
    cnf::{MAIN_TABLE as MAIN, WAN_TABLE as WAN},
    manifest_of_app,
    node::{
        APPLICATIONS, Edge,
        traffic::{SECOND_UPLINK as SECOND, now},
    },
    until,
};
use serde_json::json;

use crate::{
    ENDLESS, all_in_sync, edit_web,
    explain::{self, Fate},
    on_the_node,
};

const LISTED: &str = "203.0.113.0/25";
const EXCLUDED: &str = "203.0.113.64/26";
/// One that is listed, one that is excluded, and one of the rest.
const DESTINATIONS: [&str; 3] = ["203.0.113.1", "203.0.113.65", "203.0.113.129"];
const SENDERS: [&str; 3] = ["ranged-1", "ranged-2", "ranged-3"];

/// For each destination, the tables that the pod's packets have taken, in order.
fn ways(edge: &Edge, pod: &str) -> [Vec<u32>; 3] {
    let mut packets = edge.packets(pod);
    packets.sort_by_key(|packet| packet.number);
    DESTINATIONS.map(|destination| {
        let to_it = packets.iter().filter(|packet| packet.destination.to_string() == destination);
        let mut tables: Vec<_> = to_it.map(|packet| packet.table).collect();
        tables.dedup();
        tables
    })
}

fn each_sends_a_round(edge: &Edge) {
    let start = now();
    for pod in SENDERS {
        until(&format!("{pod} sends"), || edge.packets(pod).iter().filter(|it| it.sent > start).count() >= 9);
    }
}

#[test]
fn each_destination_takes_its_way_and_no_third_one_during_an_edit() {
    on_the_node(|edge| {
        edit_web(edge, json!({"destinations": [LISTED], "excludedDestinations": [EXCLUDED]}));
        all_in_sync(edge);
        SENDERS.iter().for_each(|pod| edge.create("shop", Edge::sender(pod, ENDLESS, &DESTINATIONS, json!({}))));
        each_sends_a_round(edge);
        let mut old = [WAN, MAIN, MAIN];
        for pod in SENDERS {
            assert_eq!((ways(edge, pod), edge.packets(pod)[0].number), (old.map(|table| vec![table]), 0), "{pod}");
        }

        let mut moves_to = |new: [u32; 3], edit: &dyn Fn()| {
            edge.forget_packets();
            each_sends_a_round(edge);
            edit();
            all_in_sync(edge);
            each_sends_a_round(edge);
            let expected = [0, 1, 2].map(|n| if old[n] == new[n] { vec![old[n]] } else { vec![old[n], new[n]] });
            SENDERS.iter().for_each(|pod| assert_eq!(ways(edge, pod), expected, "{pod}"));
            for (destination, table) in DESTINATIONS.into_iter().zip(new) {
                explain::agrees(edge, SENDERS[0], destination, Fate::Arrives(table));
            }
            old = new;
        };
        for (new, spec) in [
            ([SECOND, MAIN, MAIN], json!({"routingTable": SECOND})),
            ([SECOND, MAIN, SECOND], json!({"destinations": null})),
            ([WAN, WAN, WAN], json!({"excludedDestinations": null, "routingTable": null})),
            ([WAN, MAIN, MAIN], json!({"destinations": [LISTED], "excludedDestinations": [EXCLUDED]})),
            (
                [MAIN, SECOND, MAIN],
                json!({"destinations": [EXCLUDED], "excludedDestinations": null, "routingTable": SECOND}),
            ),
            ([SECOND, SECOND, SECOND], json!({"destinations": null})),
        ] {
            moves_to(new, &|| edit_web(edge, spec.clone()));
        }
        let narrower = json!({"spec": {"appNamespace": "shop", "destinations": [EXCLUDED]}});
        moves_to([SECOND, WAN, SECOND], &|| edge.post(APPLICATIONS, manifest_of_app("narrower", &narrower)));
        moves_to([SECOND, SECOND, SECOND], &|| edge.delete(&format!("{APPLICATIONS}/narrower")));
        moves_to([WAN, WAN, WAN], &|| edit_web(edge, json!({"routingTable": null})));
    });
}

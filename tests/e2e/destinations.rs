//! Steering by destination, table and node, and beside other people's rules.

use std::{net::Ipv4Addr, sync::Arc};

use lab::{
    Replica, Site, app_path,
    cnf::{Generation, Options, Route, Router, SINGLE_RULES},
    ip, until, until_it,
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    gates::{gated, opens},
    running, running_with,
};

const TWO_TABLES: &str = "--routing-tables=40,2";
const MAIN: u32 = 254;
/// A branch, a part of it, and the rest of the world.
const DESTINATIONS: [[u8; 4]; 3] = [[10, 20, 0, 1], [10, 20, 9, 1], [203, 0, 113, 1]];

pub fn ways(router: &Router, n: u32) -> [u32; 3] {
    DESTINATIONS.map(|destination| router.kernel.table_for(ip(n), Ipv4Addr::from(destination)))
}

#[track_caller]
pub fn goes(cnf: &Replica, n: u32, expected: [u32; 3]) {
    until_it(&format!("its ways are {expected:?}"), || ways(&cnf.router(), n), |ways| *ways == expected);
}

fn edit(site: &Site, fields: &Value) {
    let spec =
        Value::from_iter(["destinations", "excludedDestinations", "routingTable"].map(|it| (it, fields[it].clone())));
    site.patch(&app_path("web"), json!({"spec": spec}));
}

#[test]
fn through_each_edit_every_packet_goes_its_old_way_or_its_new() {
    for generation in [Generation::Uci, Generation::File] {
        let (site, cnf, _controller) = running_with(Options::of(generation), &[TWO_TABLES], 1..4);
        let seen = Arc::new(Mutex::new(Vec::new()));
        let watcher = seen.clone();
        cnf.router().on_change = Some(Box::new(move |router| watcher.lock().push(ways(router, 2))));
        let mut old = [40; 3];
        for (fields, new) in [
            (json!({"destinations": ["10.20.0.0/16"], "excludedDestinations": ["10.20.9.0/24"]}), [40, MAIN, MAIN]),
            (json!({"destinations": ["10.20.0.0/16"], "routingTable": 2}), [2, 2, MAIN]),
            (json!({"excludedDestinations": ["10.20.9.0/24"], "routingTable": 2}), [2, MAIN, 2]),
            (json!({}), [40; 3]),
        ] {
            edit(&site, &fields);
            site.reports("web", "InSync");
            assert_eq!(ways(&cnf.router(), 2), new, "{fields}");
            for ways in std::mem::take(&mut *seen.lock()) {
                assert!((0..3).all(|n| [old[n], new[n]].contains(&ways[n])), "{ways:?} on the way to {fields}");
            }
            old = new;
        }
        site.delete_app("web");
        assert_eq!(cnf.between_writes(|it| (it.kernel.all(), it.record_count())), (vec![], 0));
    }
}

#[test]
fn applications_add_up_the_loser_is_told_and_the_gate_waits_for_every_rule() {
    let (site, cnf, _controller) = running_with(Options::default(), &[TWO_TABLES], []);
    cnf.router().routes.add(2, Route::default_by("net2"));
    site.app_with("uplink", json!({"spec": {"destinations": ["10.20.9.0/24"], "routingTable": 2}}));
    assert_eq!(site.reports("uplink", "InSync")["traffic"], "10.20.9.0/24 by table 2");
    site.pod_with("gated", 1, gated());
    opens(&site, "gated", "Steered");
    assert_eq!(ways(&cnf.router(), 1), [40, 2, 40]);
    site.status_says("web", "as default/uplink asks");
}

#[test]
fn a_faulty_range_or_table_is_refused_and_costs_no_rule() {
    let (site, cnf, _controller) = running([1]);
    for destinations in [json!([]), json!(["10.0.0.0/8; reboot"]), json!(["fd00::/8"]), json!(vec!["10.0.0.1"; 65])] {
        let patch = json!({"spec": {"destinations": destinations}}).to_string();
        site.kubectl(&["patch", "sdapp/web", "--type=merge", "--patch", &patch]).fails_with("spec.destinations");
    }
    cnf.take_requests();
    edit(&site, &json!({"routingTable": 2}));
    assert!(site.reports("web", "TableNotAllowed")["message"].to_string().contains("--routing-tables"));
    cnf.rests();
    assert_eq!(cnf.writes(), 0);
}

#[test]
fn a_tenant_is_held_to_its_limit_and_check_names_the_application_that_has_most_rules() {
    let site = crate::site();
    let cnf = site.cnf("cnf1");
    let ranges = Vec::from_iter((0..64).map(|n| format!("172.20.{n}.0/24")));
    site.namespace("tenant");
    site.app_with("tenant/hog", json!({"spec": {"destinations": ranges}}));
    // All pods but the first have their rules already, which saves a thousand requests.
    for n in 1..17 {
        for (third, range) in ranges.iter().enumerate() {
            let name = format!("sdewansync_pin_10_244_0_{n}_to_172_20_{third}_0_24_in_40_at_136");
            let record = json!({"name": name, "src": ip(n), "dst": range, "prio": "136", "table": "40"});
            cnf.router().call("POST", SINGLE_RULES, &record.to_string());
        }
    }
    (0..17).for_each(|n| site.pod(&format!("tenant/hog-{n}"), n));
    site.app("web");
    site.pod("web-20", 20);

    let _controller = site.controller(&[crate::NO_CHECKS, "--max-rules-per-namespace=1050"]);
    assert!(site.reports("tenant/hog", "TooManyRules")["message"].to_string().contains("--max-rules-per-namespace"));
    site.status_says("tenant/hog", "16/17");
    assert_eq!(site.reports("web", "InSync")["pods"], "1/1");
    until_it("check warns", || site.cli(&["check"]).stdout, |said| said.contains("tenant/hog has most"));
    assert_eq!((cnf.writes(), cnf.router().kernel.rules_of(ip(0)).count()), (1, 0));
}

#[test]
fn a_lists_only_cnf_says_that_it_cannot_steer_by_destination() {
    let (site, cnf, _controller) = running_with(Options::of(Generation::Oldest), &[], [1]);
    site.pod_with("split", 2, json!({"metadata": {"labels": {"app": "split"}}}));
    let spec = json!({"podSelector": {"matchLabels": {"app": "split"}}, "destinations": ["10.20.0.0/16"]});
    site.app_with("split", json!({"spec": spec}));
    site.reports("split", "RangesUnsupported");
    cnf.steers([1]);
}

#[test]
fn the_rule_follows_the_labels_of_the_pods_node() {
    let (site, cnf, _controller) = running([]);
    for (n, node) in [(1, "edge"), (2, "core")] {
        site.node(node, json!({"role": node}));
        site.pod_with(&format!("web-{n}"), n, json!({"spec": {"nodeName": node}}));
    }
    cnf.steers([1, 2]);
    site.patch(&app_path("web"), json!({"spec": {"nodeSelector": {"matchLabels": {"role": "edge"}}}}));
    cnf.steers([1]);
    site.node("core", json!({"role": "edge"}));
    cnf.steers([1, 2]);
    cnf.never_dropped([1]);
}

#[test]
fn an_operators_exception_holds_is_named_and_outlives_the_pod() {
    let (site, cnf, _controller) = running(1..30);
    for (name, source, destination, table, priority) in [
        ("services", "10.244.0.0/16", "10.20.9.0/24", "main", "90"),
        ("audit", "10.244.0.1", "10.20.0.0/16", "40", "95"),
    ] {
        let rule = json!({"name": name, "src": source, "dst": destination, "table": table, "prio": priority});
        cnf.between_writes(|router| router.call("POST", SINGLE_RULES, &rule.to_string()));
    }
    site.pod("web-30", 30);
    (1..=30).for_each(|n| goes(&cnf, n, [40, MAIN, 40]));
    site.status_says("web", "services (from 10.244.0.0/16 to 10.20.9.0/24 lookup main at priority 90)");
    cnf.never_dropped(1..30);
    site.delete_app("web");
    until("only the operator's rules are left", || cnf.router().kernel.all().len() == 2);
    assert_eq!(ways(&cnf.router(), 1), [40, MAIN, MAIN]);
}

#[test]
fn release_removes_the_rules_for_ranges_too() {
    let (site, cnf, controller) = running([1]);
    edit(&site, &json!({"excludedDestinations": ["10.20.0.0/16"]}));
    goes(&cnf, 1, [MAIN, MAIN, 40]);
    drop(controller);
    site.cli(&["release", "--remove-rules"]).succeeds();
    let rules = cnf.router().kernel.all();
    assert_eq!((rules, &site.reports("web", "NoController")["state"]), (vec![], &json!("Unknown status")));
}

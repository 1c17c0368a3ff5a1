//! What earlier releases stored.

use std::{collections::BTreeSet, sync::Arc};

use lab::{
    app_path,
    cnf::{Options, SINGLE_RULES},
    ip,
};
use parking_lot::Mutex;
use serde_json::json;

use crate::{
    destinations::{goes, ways},
    gates::{gate, gated},
    site,
};

#[test]
fn format_1_opens_whole_with_no_write_to_the_cnf_or_the_pod() {
    let site = site();
    let cnf = site.cnf_with("cnf1", Options { floor: 220, ..Options::default() });
    // A pin at 100, a list that still names a departed address, and a pin with no priority.
    let pin = json!({"name": "sdewansync_pin_10_244_0_1_at_100", "src": ip(1), "table": "40", "prio": "100"});
    cnf.router().call("POST", SINGLE_RULES, &pin.to_string());
    cnf.router().add_list("sdewansync_list_7", [2, 3, 9].map(ip));
    cnf.router().kernel.lose(ip(9));
    cnf.router().kernel.floor = 1;
    let pin = json!({"name": "sdewansync_pin_10_244_0_4_at_0", "src": ip(4), "table": "40"});
    cnf.router().call("POST", SINGLE_RULES, &pin.to_string());

    let (steered, time) = ("sdewan.akraino.org/steered", "2026-01-01T00:00:00Z");
    let mut pod = gated();
    pod["metadata"] = json!({"annotations": {steered: ip(1)}});
    let message = "Every ready replica holds the pod's rule.";
    pod["status"]["conditions"] = json!([{"type": steered, "status": "True", "reason": "Steered", "message": message}]);
    site.pod_with("web-1", 1, pod);
    (2..5).for_each(|n| site.pod(&format!("web-{n}"), n));
    site.app_with("web", json!({"metadata": {"finalizers": ["sdewan.akraino.org/steering"]}}));
    let ready = json!({"type": "Ready", "status": "True", "reason": "InSync", "message": "", "observedGeneration": 1, "lastTransitionTime": time});
    let status = json!({"state": "In Sync", "observedGeneration": 1, "appliedGeneration": 1, "appliedTime": time, "conditions": [ready]});
    site.patch(&format!("{}/status", app_path("web")), json!({"status": status}));
    let before = site.get(&lab::pod_path("web-1"));

    let _controller = site.controller(&[]);
    let status = site.status_says("web", r#""pods":"4/4""#);
    assert_eq!([&status["appliedTime"], &status["conditions"][0]["lastTransitionTime"]], [time; 2]);
    cnf.rests();
    assert_eq!((cnf.writes(), site.get(&lab::pod_path("web-1"))), (0, before));
    site.delete_app("web");
    assert_eq!(cnf.between_writes(|it| (it.kernel.all(), it.record_count())), (vec![], 0));
    assert_eq!(gate(&site, "web-1")[1], "Released");
}

#[test]
fn the_exclusions_guesses_and_torn_records_of_format_2_send_no_packet_a_third_way_and_leave_no_rule() {
    let site = site();
    let cnf = site.cnf("cnf1");
    for (name, destination, priority, table) in [
        ("pin_10_244_0_1_to_10_20_9_0_24_in_main_at_136", "10.20.9.0/24", "136", "main"),
        ("pin_10_244_0_1_to_10_20_0_0_16_in_40_at_152", "10.20.0.0/16", "152", "40"),
        ("guess_10_244_0_1_to_10_30_0_0_16_in_main_at_152", "10.30.0.0/16", "152", "main"),
    ] {
        let name = format!("sdewansync_{name}");
        let record = json!({"name": name, "src": ip(1), "dst": destination, "prio": priority, "table": table});
        cnf.router().call("POST", SINGLE_RULES, &record.to_string());
    }
    let torn = "sdewansync_pin_10_244_0_1_to_10_20_0_0_21_in_40_at_142";
    cnf.router().single_rules.push(json!({"name": torn}));
    let seen = Arc::new(Mutex::new(BTreeSet::new()));
    let watcher = seen.clone();
    cnf.router().on_change = Some(Box::new(move |router| _ = watcher.lock().insert(ways(router, 1))));
    site.pod("web-1", 1);
    site.app_with("web", json!({"spec": {"destinations": ["10.20.0.0/16"], "excludedDestinations": ["10.20.9.0/24"]}}));

    let _controller = site.controller(&[]);
    site.reports("web", "InSync");
    assert_eq!(*seen.lock(), [[40, 254, 254]].into());
    assert_eq!(Vec::from_iter(cnf.router().kernel.all().iter().map(|rule| rule.table)), [40; 8]);
    let listing = site.cli(&["rules", "--cnf=cnf1", "--direct"]).stdout;
    assert!(
        listing.contains(&format!("{torn}_try_2")) && listing.contains(&format!("torn record {torn},")),
        "{listing}"
    );
    site.delete_app("web");
    assert_eq!(cnf.between_writes(|it| (it.kernel.all(), it.record_count())), (vec![], 1));
}

#[test]
fn the_annotations_of_format_2_are_passed_over() {
    let site = site();
    let cnf = site.cnf("cnf1");
    let annotations = json!({"sdewan.akraino.org/needs-newer-crd": "true"});
    let metadata = json!({"annotations": annotations, "finalizers": ["sdewan.akraino.org/steering"]});
    site.pod("web-1", 1);
    site.app_with("web", json!({"metadata": metadata, "spec": {"destinations": ["10.20.0.0/16"]}}));
    let metadata = json!({"name": "sdewan-sync", "annotations": {"sdewan.akraino.org/controller-version": "0.2.0"}});
    site.post("/apis/coordination.k8s.io/v1/namespaces/default/leases", json!({"metadata": metadata}));

    let _controller = site.controller(&["--leader-elect"]);
    site.reports("web", "InSync");
    goes(&cnf, 1, [40, 40, 254]);
    site.patch(&app_path("web"), json!({"spec": {"destinations": null}}));
    goes(&cnf, 1, [40; 3]);
    site.reports("web", "InSync");
    site.cli(&["check"]).succeeds();
}

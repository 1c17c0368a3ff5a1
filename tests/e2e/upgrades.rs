//! What the first release stored, and its CRD.

use lab::{
    Site, app_path,
    cluster::CRD,
    cnf::{Options, SINGLE_RULES},
    ip, until,
};
use serde_json::json;

use crate::{
    destinations::{goes, ways},
    gates::{gate, gated},
    routes::warns,
    running, site,
};

/// Takes out of the schema what the first release lacked.
fn install_first_crd(site: &Site) {
    let mut crd = site.get(CRD).unwrap();
    let fields = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"];
    let newer = ["destinations", "excludedDestinations", "routingTable", "nodeSelector", "traffic", "otherRecords"];
    for part in ["/spec/properties", "/status/properties", "/status/properties/replicas/items/properties"] {
        fields.pointer_mut(part).unwrap().as_object_mut().unwrap().retain(|name, _| !newer.contains(&name.as_str()));
    }
    site.patch(CRD, json!({"spec": {"versions": crd["spec"]["versions"]}}));
}

#[test]
fn format_1_opens_whole_with_no_write_to_the_cnf_or_the_pod() {
    let site = site();
    install_first_crd(&site);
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

    let controller = site.controller(&[]);
    let status = site.status_says("web", r#""pods":"4/4""#);
    assert_eq!([&status["appliedTime"], &status["conditions"][0]["lastTransitionTime"]], [time; 2]);
    cnf.rests();
    assert_eq!((cnf.writes(), site.get(&lab::pod_path("web-1"))), (0, before));
    assert_eq!(controller.log().matches("is old").count(), 1, "{}", controller.log());
    site.delete_app("web");
    assert_eq!(cnf.between_writes(|it| (it.kernel.all(), it.record_count())), (vec![], 0));
    assert_eq!(gate(&site, "web-1")[1], "Released");
}

#[test]
fn fields_that_the_first_crd_hides_are_neither_erased_nor_read_as_everywhere() {
    let (site, cnf, controller) = running([1]);
    site.patch(&app_path("web"), json!({"spec": {"destinations": ["10.20.0.0/16"]}}));
    site.reports("web", "InSync");
    drop(controller);
    install_first_crd(&site);
    until("the field is hidden", || {
        site.get(&app_path("web")).is_some_and(|web| web["spec"]["destinations"].is_null())
    });
    site.pod("web-2", 2);

    let _controller = site.controller(&[]);
    warns(&site, "FieldsHidden");
    cnf.rests();
    assert_eq!(
        [1, 2].map(|n| ways(&cnf.router(), n)).map(|ways| ways.map(|table| table == 40)),
        [[true, true, false], [false; 3]]
    );
    let (status, explanation) = (site.cli(&["status"]).stdout, site.cli(&["explain", "web-1", "-o=json"]).succeeds());
    assert!(status.contains("Unknown status") && status.contains("old CRD"), "{status}");
    assert_eq!(serde_json::from_str::<serde_json::Value>(&explanation).unwrap()["steered"], false);
    site.install_crd();
    goes(&cnf, 2, [40, 40, 254]);
}

//! `SdewanRoute`, from its creation to its deletion, and in each command.

use std::sync::Arc;

use lab::{
    Controller, Ran, Replica, Site,
    cnf::{Cnf, Generation, Options, ROUTE_RECORDS, WAN_TABLE},
    ip, manifest_of_app, manifest_of_route, pod_path, route_path, until, until_it,
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    NO_CHECKS,
    gates::{gated, opens},
    routes::routed,
    running_with,
};

const INTERNET: [u8; 4] = [203, 0, 113, 1];
const BRANCH: [u8; 4] = [10, 20, 0, 1];
const CRD: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/sdewanroutes.batch.sdewan.akraino.org";
const FILLED: &str = "sdewan.akraino.org/filled";

/// The pod `web-1` is steered, and the route `wan` is all that table 40 has.
fn with_default_route() -> (Site, Replica, Controller) {
    let (site, cnf, controller) = running_with(Options::default(), &[NO_CHECKS], [1]);
    cnf.router().routes.clear(WAN_TABLE);
    site.route("wan", json!({}));
    site.route_reports("wan", "InSync");
    assert_eq!(cnf.router().device_for(ip(1), INTERNET.into()), "net1", "In Sync was not true");
    (site, cnf, controller)
}

#[track_caller]
fn leaves_by(cnf: &Cnf, destination: [u8; 4], device: &str) {
    until_it(
        &format!("packets leave by {device}"),
        || cnf.router().device_for(ip(1), destination.into()).to_owned(),
        |it| it == device,
    );
}

fn empty_replica(generation: Generation) -> Cnf {
    let cnf = Cnf::start(Options::of(generation));
    cnf.router().routes.clear(WAN_TABLE);
    cnf
}

fn run_on(site: &Site, arguments: &[&str], objects: &[Value]) -> Ran {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
    site.binary().run_with_input(&[arguments, &["-f", "-"]].concat(), list.as_bytes())
}

fn to_branch(name: &str, changes: Value) -> Value {
    let mut route = manifest_of_route(name, &json!({"spec": {"destinations": ["10.20.0.0/16"]}}));
    json_patch::merge(&mut route["spec"], &changes);
    route
}

#[test]
fn a_route_is_kept_on_every_replica_through_restarts_and_goes_alone() {
    let (site, cnf, _controller) = with_default_route();
    let second = site.replica_with("cnf1", empty_replica(Generation::File), json!({}));
    let theirs = json!({"name": "wan", "dst": "10.9.0.0/16", "dev": "net2", "table": "cnf"});
    cnf.router().call("POST", ROUTE_RECORDS, &theirs.to_string());
    leaves_by(&second, INTERNET, "net1");
    cnf.router().restart_mwan3();
    site.restart_container(&second, || second.between_writes(|router| router.routes.clear(WAN_TABLE)));
    for (replica, destination, device) in
        [(&cnf, INTERNET, "net1"), (&cnf, [10, 9, 0, 1], "net2"), (&second, INTERNET, "net1")]
    {
        leaves_by(replica, destination, device);
    }

    site.delete_route("wan");
    let left = |cnf: &Cnf| cnf.between_writes(|router| (router.routes.of(WAN_TABLE).len(), router.route_records.len()));
    assert_eq!([left(&cnf), left(&second)], [(1, 1), (0, 0)]);
}

#[test]
fn neither_a_device_that_is_down_nor_a_change_of_uplink_leaks_and_pods_still_start() {
    let (site, cnf, controller) = with_default_route();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let ways = seen.clone();
    cnf.router().on_change =
        Some(Box::new(move |router| ways.lock().push(router.device_for(ip(1), INTERNET.into()).to_owned())));
    cnf.router().routes.take_down("net1");
    assert!(site.route_reports("wan", "RouteNotAdded")["message"].as_str().unwrap().contains("net1 is down"));
    // The application says `Syncing` until its own status has followed the route's.
    until_it("it meets a dead end", || routed(&site, "False"), |it| it["conditions"][1]["reason"] == "DeadEnd");
    controller.exports(r#"sdewan_routes{reason="RouteNotAdded"} 1"#);
    site.pod_with("gated", 2, gated());
    opens(&site, "gated", "Steered");

    cnf.router().routes.down.clear();
    site.route_reports("wan", "InSync");
    site.patch(&route_path("wan"), json!({"spec": {"device": "net2", "gateway": "192.0.2.1"}}));
    site.route_reports("wan", "InSync");
    assert!(seen.lock().last().unwrap() == "net2" && !seen.lock().contains(&"eth0".into()), "{:?}", seen.lock());
}

#[test]
fn each_route_that_cannot_be_had_says_why_and_check_names_it() {
    let (site, cnf, _controller) = with_default_route();
    cnf.router().call(
        "POST",
        ROUTE_RECORDS,
        r#"{"name": "cnfroute", "dst": "10.3.0.0/16", "dev": "net2", "table": "cnf"}"#,
    );
    let cases = [
        ("far", json!({"destinations": ["10.1.0.0/16"], "gateway": "203.0.113.77"}), "RouteNotAdded", "203.0.113.77"),
        ("typo", json!({"destinations": ["10.2.0.0/16"], "device": "net9"}), "NoSuchDevice", "net9"),
        ("taken", json!({"destinations": ["10.3.0.0/16"]}), "DestinationTaken", "cnfroute"),
        ("younger", json!({"device": "net2", "gateway": null}), "RouteConflict", "default/wan"),
        ("tenant/theirs", json!({}), "CrossNamespaceRefused", "default/cnf1"),
    ];
    cases.iter().for_each(|(name, spec, ..)| site.route(name, spec.clone()));
    for (name, _, reason, word) in &cases {
        assert!(site.route_reports(name, reason)["message"].as_str().unwrap().contains(word), "{name}");
    }
    let findings = site.cli(&["check"]).fails_with("5 errors");
    assert!(cases.iter().all(|(name, _, reason, _)| findings.contains(&format!("{name} ({reason})"))), "{findings}");
    leaves_by(&cnf, INTERNET, "net1");
    assert!(site.cli(&["status"]).succeeds().contains("route/typo"));
    assert!(
        site.cli(&["rules", "--cnf=cnf1", "--direct", "-o", "json"])
            .succeeds()
            .contains("sdewansync_route_0_0_0_0_0_dev_lo")
    );
}

#[test]
fn a_rollout_to_a_replica_that_cannot_take_a_route_stops() {
    let (site, _cnf, _controller) = with_default_route();
    let broken = empty_replica(Generation::Uci);
    broken.router().routes.take_down("net1");
    let new = site.replica_with("cnf1", broken, json!({"spec": {"readinessGates": [{"conditionType": FILLED}]}}));
    let gate = || {
        let conditions = site.get(&pod_path(&new.pod)).unwrap()["status"]["conditions"].take();
        conditions.as_array().unwrap().iter().find(|it| it["type"] == FILLED).cloned().unwrap_or_default()
    };
    assert_eq!(
        until_it("the gate says why", gate, |it| it["reason"] == "RouteNotAdded" || it["status"] == "True")["status"],
        "False"
    );
    new.router().routes.down.clear();
    until("the gate opens", || gate()["status"] == "True");
    assert_eq!(new.router().device_for(ip(1), INTERNET.into()), "net1");
}

#[test]
fn without_their_crd_routes_are_frozen_and_applications_go_on() {
    let (site, cnf, controller) = with_default_route();
    site.delete(CRD);
    controller.logs("is being deleted, so no route is removed");
    site.patch(&route_path("wan"), json!({"metadata": {"finalizers": null}}));
    until("the CRD is gone", || site.get(CRD).is_none());
    drop(controller);

    let controller = site.controller(&[NO_CHECKS]);
    controller.exports(r#"sdewan_removals_paused{cause="routes_frozen"} 1"#);
    cnf.router().restart_mwan3();
    site.pod("web-2", 2);
    cnf.steers([1, 2]);
    leaves_by(&cnf, INTERNET, "net1");
    site.delete_pod("web-2");
    cnf.steers([1]);
    site.cli(&["check"]).fails_with("sdewan-sync crd | kubectl apply");
}

#[test]
fn apply_counts_the_routes_of_its_input_and_waits_for_them() {
    let (site, cnf, _controller) = running_with(Options::default(), &[NO_CHECKS], [1]);
    cnf.router().routes.clear(WAN_TABLE);
    routed(&site, "False");
    let app = |ranges: &[&str]| manifest_of_app("web", &json!({"spec": {"destinations": ranges}}));
    let (branch, wider) = (app(&["10.20.0.0/16"]), app(&["10.20.0.0/15"]));
    let apply = |objects: &[Value]| run_on(&site, &["apply", "--group=g", "--prune"], objects);
    assert!(apply(&[branch.clone(), to_branch("a", json!({}))]).succeeds().contains("1 route In Sync"));
    assert_eq!(cnf.router().device_for(ip(1), BRANCH.into()), "net1");

    apply(&[wider.clone(), to_branch("a", json!({}))]).fails_with("nothing was written, since");
    apply(std::slice::from_ref(&branch)).fails_with("table 40 is empty");
    apply(&[branch.clone(), to_branch("a", json!({"device": "net1; reboot"}))]).fails_with("spec.device");
    let moved = to_branch("b", json!({"device": "net2", "gateway": "192.0.2.1"}));
    run_on(&site, &["diff", "--group=g", "--prune"], &[branch.clone(), moved.clone()])
        .fails_with("1 pod to gain the route to 10.20.0.0/16 by net2 via 192.0.2.1");
    apply(&[branch, moved]).succeeds();
    assert_eq!(cnf.router().device_for(ip(1), BRANCH.into()), "net2");
    apply(&[wider, to_branch("b", json!({"destinations": ["10.20.0.0/15"], "gateway": "203.0.113.77"}))])
        .fails_with("203.0.113.77");

    site.cli(&["delete", "--group=g"]).succeeds();
    assert_eq!(cnf.between_writes(|router| (router.routes.of(WAN_TABLE).len(), router.route_records.len())), (0, 0));
}

#[test]
fn release_frees_a_route_and_removes_it_only_if_asked() {
    for (flag, routes_left) in [("--keep-rules", 3), ("--remove-rules", 0)] {
        let (site, cnf, controller) = with_default_route();
        drop(controller);
        assert!(site.cli(&["release", flag]).succeeds().contains("released default/route/wan"));
        assert_eq!(cnf.router().routes.of(WAN_TABLE).len(), routes_left);
        assert_eq!(site.get(&route_path("wan")).unwrap()["metadata"]["finalizers"], Value::Null);
        site.route_reports("wan", "NoController");
    }
}

//! Lost routes and silent flushes, with no periodic check to find them.

use lab::{
    Site,
    cnf::{Options, ROUTE_RECORDS, WAN_TABLE},
    until, until_it,
};
use serde_json::{Value, json};

use crate::{
    NO_CHECKS,
    gates::{gate, gated, opens},
    running_with,
};

#[track_caller]
pub fn routed(site: &Site, expected: &str) -> Value {
    until_it(&format!("Routed is {expected}"), || site.status("web"), |it| it["conditions"][1]["status"] == expected)
}

#[track_caller]
pub fn warns(site: &Site, reason: &str) {
    let events = || site.get("/api/v1/events?fieldSelector=type=Warning").unwrap().to_string();
    until_it(&format!("there is a Warning {reason}"), events, |events| events.contains(&format!("\"{reason}\"")));
}

fn branch_route() -> Value {
    json!({"name": "branch", "dst": "10.20.0.0/16", "dev": "#default", "table": "cnf"})
}

#[test]
fn an_empty_table_shows_everywhere_and_holds_new_pods_and_no_route_is_written() {
    let (site, cnf, controller) = running_with(Options::default(), &[NO_CHECKS, "--restore-routes=false"], [1]);
    cnf.router().call("POST", ROUTE_RECORDS, &branch_route().to_string());
    routed(&site, "True");
    cnf.router().restart_mwan3();
    assert_eq!(routed(&site, "False")["state"], "In Sync");
    warns(&site, "NoRoute");
    controller.exports(r#"sdewan_tables_without_route{cnf="default/cnf1"} 1"#);
    site.pod_with("gated", 2, gated());
    until("the gate says why it is shut", || gate(&site, "gated") == ["False", "NoRoute", ""]);
    controller.exports("sdewan_held_pods 1");

    cnf.router().routes.unreadable = true;
    routed(&site, "Unknown");
    opens(&site, "gated", "Steered");
    assert!(cnf.take_requests().iter().all(|request| !request.is_write() || !request.path.starts_with(ROUTE_RECORDS)));
}

#[test]
fn by_default_a_route_is_restored_from_its_record_as_it_was() {
    let (site, cnf, _controller) = running_with(Options::default(), &[NO_CHECKS], [1]);
    cnf.router().call("POST", ROUTE_RECORDS, &branch_route().to_string());
    let records = cnf.router().route_records.clone();
    cnf.router().restart_mwan3();
    warns(&site, "RoutesRestored");
    assert_eq!(cnf.between_writes(|it| (it.routes.of(WAN_TABLE).len(), it.route_records.clone())), (1, records));
    routed(&site, "True");
}

#[test]
fn a_silent_flush_is_mended_even_if_a_new_pods_rule_hides_it() {
    let (site, cnf, _controller) = running_with(Options::default(), &[NO_CHECKS], 1..4);
    cnf.router().kernel.flush(..);
    cnf.steers(1..4);
    warns(&site, "RulesLost");
    cnf.between_writes(|router| router.kernel.flush(..));
    site.pod("web-4", 4);
    cnf.steers(1..5);
}

//! What upstream's manager left behind, or is still writing.

use lab::{
    app_path,
    cnf::{Generation, Options},
    ip, until,
};
use serde_json::json;

use crate::site;

fn as_upstream_left_it() -> serde_json::Value {
    json!({"metadata": {"finalizers": ["rule.finalizers.sdewan.akraino.org"]}})
}

#[test]
fn upstreams_list_is_adopted_with_no_gap_and_other_records_are_not_touched() {
    let site = site();
    let uci = site.cnf("cnf1");
    uci.router().add_list("theirs", [ip(2), ip(9)]);
    let file = site.replica("cnf1", Options { floor: 3, ..Options::of(Generation::File) });
    [&uci, &file].into_iter().for_each(|cnf| _ = cnf.router().add_list("web", [1, 2, 3, 1, 4].map(ip)));
    (1..4).for_each(|n| site.pod(&format!("web-{n}"), n));
    site.app_with("web", as_upstream_left_it());
    let _controller = site.controller(&[]);
    site.reports("web", "InSync");
    assert_eq!((uci.steered(), file.steered()), ([1, 2, 3, 9].map(ip).into(), [1, 2, 3].map(ip).into()));
    [&uci, &file].into_iter().for_each(|cnf| cnf.never_dropped(1..4));
    site.delete_app("web");
    assert_eq!((uci.steered(), file.steered()), ([2, 9].map(ip).into(), [].into()));
    assert_eq!(uci.router().lists(), [("theirs".into(), format!("{},{}", ip(2), ip(9)))]);
}

#[test]
fn a_list_that_comes_back_is_reported_and_not_fought() {
    let site = site();
    let cnf = site.cnf("cnf1");
    cnf.router().add_list("web", [ip(1)]);
    site.pod("web-1", 1);
    site.app("web");
    let _controller = site.controller(&[]);
    site.reports("web", "InSync");
    cnf.router().add_list("web", [ip(1)]);
    site.status_says("web", "another controller is writing");
    until("there is an Event", || site.events().to_string().contains("AnotherController"));
    cnf.rests();
    assert_eq!(cnf.router().lists().len(), 1);
}

#[test]
fn duplicate_rules_with_no_record_are_adopted() {
    let site = site();
    let cnf = site.cnf("cnf1");
    (0..3).for_each(|_| _ = cnf.router().add_list("my-app", [ip(1), ip(2)]));
    (1..3).for_each(|n| site.pod(&format!("web-{n}"), n));
    site.app("my-app");
    let _controller = site.controller(&[]);
    site.reports("my-app", "InSync");
    assert_eq!(cnf.router().kernel.rules().count(), 2);
    site.delete_pod("web-1");
    cnf.steers([2]);
    cnf.never_dropped([2]);
}

#[test]
fn a_resource_that_was_deleted_before_the_handover_still_goes() {
    let site = site();
    let cnf = site.cnf("cnf1");
    cnf.router().add_list("web", [ip(1)]);
    site.app_with("web", as_upstream_left_it());
    site.delete(&app_path("web"));
    let _controller = site.controller(&[]);
    site.app_goes("web");
    assert!(cnf.steered().is_empty());
}

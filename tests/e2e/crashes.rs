//! A controller that is stopped or killed.

use std::time::Duration;

use lab::{
    app_path,
    cnf::{Costs, Options},
    until,
};
use serde_json::json;

use crate::{running, running_with};

fn slow(request: u64, rule: u64) -> Costs {
    Costs { request: Duration::from_millis(request), rule: Duration::from_millis(rule), as_measured: false }
}

#[test]
fn a_restart_with_nothing_changed_writes_nothing_anywhere() {
    let (site, cnf, controller) = running(0..30);
    site.delete_pod("web-5");
    site.status_says("web", "29/29");
    cnf.rests();
    drop(controller);
    let before = site.get(&app_path("web"));
    cnf.take_requests();
    let _controller = site.controller(&[]);
    cnf.rests();
    site.app_with("witness", json!({}));
    site.reports("witness", "InSync");
    assert_eq!((cnf.writes(), site.get(&app_path("web"))), (0, before));
}

#[test]
fn killed_during_its_writes_it_converges_with_no_gap() {
    let (site, cnf, mut controller) = running_with(Options { costs: slow(20, 20), ..Options::default() }, &[], 0..20);
    for n in 0..6 {
        site.delete_pod(&format!("web-{n}"));
        (0..3).for_each(|k| site.pod(&format!("new-{n}-{k}"), 100 + 3 * n + k));
        until("a write is in flight", || cnf.is_writing());
        drop(controller);
        controller = site.controller(&[]);
    }
    cnf.steers((6..20).chain(100..118));
    cnf.never_dropped((6..20).chain(100..118));
    site.delete(&app_path("web"));
    until("a rule is gone", || cnf.steered().len() < 32);
    drop(controller);
    let _controller = site.controller(&[]);
    site.app_goes("web");
    assert_eq!((cnf.steered().len(), cnf.router().record_count()), (0, 0));
}

#[test]
fn sigterm_lets_a_write_in_flight_finish() {
    let (site, cnf, mut controller) = running([1]);
    cnf.options().costs = slow(0, 1500);
    site.pod("web-2", 2);
    until("a write is in flight", || cnf.is_writing());
    controller.process.signal("TERM");
    assert!(controller.process.ends().success());
    assert_eq!(cnf.steered().len(), 2);
}

#[test]
fn records_that_nothing_wants_go_even_from_a_cnf_that_nothing_names() {
    let (site, cnf, controller) = running(1..4);
    drop(controller);
    site.patch(&app_path("web"), json!({"metadata": {"finalizers": null}}));
    site.delete_app("web");
    let _controller = site.controller(&[]);
    cnf.steers([]);
    assert_eq!(cnf.router().record_count(), 0);
}

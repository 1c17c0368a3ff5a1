//! Declared routes on a replica, beside its rules.

use super::*;
use crate::model::{CrdState, Kind, RouteLack};

fn with_default_route() -> Bench {
    let mut bench = Bench::steering(Uci, 0..1);
    bench.router.routes.clear(cnf::WAN_TABLE);
    bench.route("wan", json!({}));
    bench.run_for(seconds(1));
    assert_eq!(way(&bench), "net1");
    bench.actions.clear();
    bench
}

fn way(bench: &Bench) -> &str {
    bench.router.device_for(ip(0), [203, 0, 113, 1].into())
}

fn route_writes(bench: &Bench) -> usize {
    bench.actions.iter().filter(|action| matches!(action, Action::WriteRoute(_))).count()
}

fn many_ranges() -> Value {
    (0..64).map(|n| format!("172.16.{n}.0/24")).collect()
}

#[test]
fn a_route_is_back_within_five_seconds_of_an_mwan3_restart_or_its_devices_return() {
    let mut bench = with_default_route();
    bench.router.restart_mwan3();
    assert!(bench.run_until(seconds(5), |bench| way(bench) == "net1").is_some());
    bench.run_for(seconds(1));
    bench.router.routes.take_down("net1");
    assert_eq!(bench.run_until(seconds(600), |bench| way(bench) != "lo"), None);
    assert!(matches!(bench.report().declared.lacking.values().next(), Some(RouteLack::Failing(_))));
    bench.router.routes.down.clear();
    assert!(bench.run_until(seconds(4), |it| way(it) == "net1" && it.report().declared.lacking.is_empty()).is_some());
}

#[test]
fn a_device_that_is_down_is_tried_with_one_route_for_all_of_its_own() {
    let mut bench = with_default_route();
    bench.router.routes.take_down("net2");
    bench.route("branch", json!({"destinations": many_ranges(), "device": "net2", "gateway": null}));
    bench.run_for(seconds(10));
    assert!(!bench.report().declared.is_pending() && bench.report().declared.lacking.len() == 64);
    bench.actions.clear();
    bench.run_for(seconds(30));
    assert!(route_writes(&bench) <= 10, "{} writes", route_writes(&bench));
}

#[test]
fn a_new_pod_waits_for_one_route_at_most() {
    let mut bench = with_default_route();
    bench.route("branch", json!({"destinations": many_ranges()}));
    bench.run_until(seconds(1), |bench| route_writes(bench) == 10);
    bench.want(1, true);
    bench.run_until(seconds(1), |bench| bench.steers(1)).unwrap();
    assert!(route_writes(&bench) <= 11);
}

#[test]
fn a_route_that_no_rule_lets_us_see_stands_on_its_record_until_one_does() {
    let mut bench = Bench::steering(Uci, 0..0);
    bench.router.routes.clear(cnf::WAN_TABLE);
    bench.route("wan", json!({"gateway": "203.0.113.77"}));
    bench.run_for(seconds(10));
    assert!(bench.report().declared.is_read && bench.report().declared.lacking.is_empty());
    bench.want(0, true);
    let is_called_good = |bench: &mut Bench| bench.steers(0) && bench.report().declared.lacking.is_empty();
    assert_eq!(bench.run_until(seconds(10), is_called_good), None);
    assert!(!bench.report().declared.is_pending());
}

#[test]
fn frozen_routes_are_put_back_and_never_removed_even_by_a_controller_that_has_never_seen_them() {
    let mut bench = with_default_route();
    bench.routes.clear();
    bench.restart();
    bench.world = World::without_routes_crd();
    bench.app(UPSTREAMS, json!({}));
    bench.want(0, true);
    bench.run_for(seconds(10));
    bench.router.restart_mwan3();
    bench.run_for(seconds(10));
    assert_eq!((way(&bench), bench.router.route_records.len()), ("net1", 3));

    bench.change(|world| world.index.apply(model::Event::Crd(Kind::Routes, CrdState::Fits)));
    bench.change(|world| world.index.apply(model::Event::Watch(Kind::Routes, model::WatchState::Listed)));
    bench.run_for(seconds(1));
    assert_eq!((way(&bench), bench.router.route_records.len()), ("eth0", 0));
}

#[test]
fn a_faulty_edit_costs_no_route_even_after_a_restart_and_holds_up_no_other() {
    let mut bench = with_default_route();
    bench.route("wan", json!({"gateway": "0.0.0.0"}));
    bench.restart();
    bench.route("branch", json!({"destinations": ["10.20.0.0/16"]}));
    bench.run_for(seconds(1));
    assert_eq!((way(&bench), bench.router.route_records.len()), ("net1", 6));
    bench.delete_route("branch");
    bench.run_for(seconds(1));
    assert_eq!((way(&bench), bench.router.route_records.len()), ("net1", 3));
}

#[test]
fn routes_whose_records_were_lost_are_still_ours_after_an_edit() {
    let mut bench = with_default_route();
    bench.router.lose_records();
    bench.route("wan", json!({"device": "net2", "gateway": null}));
    bench.run_for(seconds(1));
    assert_eq!((way(&bench), bench.router.routes.of(cnf::WAN_TABLE).len()), ("net2", 3));
}

#[test]
fn a_dry_run_names_each_route_once() {
    let mut bench = Bench::steering(Uci, 0..1);
    bench.router.routes.clear(cnf::WAN_TABLE);
    bench.settings.dry_run = true;
    bench.route("wan", json!({}));
    bench.restart();
    bench.router.routes.down.extend(["net1", "lo"].map(String::from));
    bench.run_for(seconds(120));
    assert_eq!(route_writes(&bench), 3);
}

//! A CNF or an API server that is away, hung or talking nonsense.

use lab::{
    app_path,
    cnf::{LISTS, Nonsense, Options},
};
use serde_json::json;

use crate::{NO_CHECKS, running, running_with};

#[test]
fn an_unreachable_replica_shows_in_status_and_is_caught_up_on_its_return() {
    let (site, cnf, _controller) = running_with(Options::default(), &[NO_CHECKS], [1, 2]);
    cnf.stop();
    site.pod("web-3", 3);
    site.delete_pod("web-1");
    let status = site.reports("web", "Unreachable");
    assert_eq!(
        (&status["replicas"][0]["state"], &status["members"][0]["missingOn"]),
        (&json!("Failing"), &json!([cnf.pod]))
    );
    cnf.resume();
    cnf.steers([2, 3]);
    site.reports("web", "InSync");
}

#[test]
fn a_hung_replica_holds_up_no_other_and_is_not_hung_up_on() {
    let (site, hung, _controller) = running_with(Options::default(), &[NO_CHECKS], [1]);
    let healthy = site.replica("cnf1", Options::default());
    hung.hang(true);
    hung.take_requests();
    site.pod("web-2", 2);
    site.reports("web", "Unreachable");
    site.pod("web-3", 3);
    healthy.steers(1..4);
    hung.hang(false);
    hung.steers(1..4);
    assert!(hung.take_requests().iter().all(|request| request.path != LISTS || request.is_write()), "it read again");
}

#[test]
fn nonsense_gets_a_typed_error_and_a_retry_and_costs_no_rule() {
    let (site, cnf, mut controller) = running([0]);
    for (nonsense, n) in Nonsense::ALL.into_iter().zip(1..) {
        cnf.talk(Some(nonsense));
        site.pod(&format!("web-{n}"), n);
        site.reports("web", "BadReply");
        cnf.talk(None);
        site.reports("web", "InSync");
        assert_eq!(cnf.steered().len() as u32, n + 1, "{nonsense:?}");
    }
    cnf.never_dropped(0..7);
    assert!(cnf.take_requests().iter().all(|request| !request.path.contains("redirected")));
    assert!(controller.process.exit_status().is_none());
}

#[test]
fn while_the_api_server_is_away_rules_are_repaired_and_none_is_removed() {
    let (site, cnf, controller) = running([1, 2]);
    site.stop_api();
    controller.logs("cannot watch pods");
    cnf.router().kernel.flush(..);
    cnf.steers([1, 2]);
    cnf.rests();
    cnf.never_dropped([1, 2]);

    // Frozen, it misses these, and must find them by listing again.
    controller.process.signal("STOP");
    site.start_api();
    site.delete_pod("web-1");
    site.pod("web-3", 3);
    site.stop_api();
    site.start_api();
    controller.process.signal("CONT");
    cnf.steers([2, 3]);
    cnf.never_dropped([2]);
    site.patch(&app_path("web"), json!({"spec": {"cnfPort": "1"}}));
    site.reports("web", "InSync");
}

#[test]
fn a_frozen_api_server_is_noticed() {
    let (site, cnf, controller) = running([1]);
    site.signal_api("STOP");
    controller.logs("cannot watch pods");
    site.signal_api("CONT");
    site.pod("web-2", 2);
    cnf.steers([1, 2]);
    cnf.never_dropped([1]);
}

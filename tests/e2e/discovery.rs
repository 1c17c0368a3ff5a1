//! Finding the CNF and its replicas.

use lab::{app_path, cnf::Options};
use serde_json::json;

use crate::{NO_CHECKS, running, running_with, site};

#[test]
fn the_cnf_may_come_later_with_the_label_on_its_pods_alone() {
    let site = site();
    site.pod("web-1", 1);
    site.app("web");
    let _controller = site.controller(&[NO_CHECKS]);
    assert!(site.reports("web", "NoCnf")["message"].as_str().unwrap().contains("sdewanPurpose=cnf1"));
    let cnf = site.cnf("cnf1");
    site.patch("/apis/apps/v1/namespaces/default/deployments/cnf1", json!({"metadata": {"labels": null}}));
    site.pod("web-2", 2);
    cnf.steers([1, 2]);
    site.reports("web", "InSync");
}

#[test]
fn every_replica_gets_every_rule_through_a_rollout() {
    let (site, old, _controller) = running_with(Options::default(), &[NO_CHECKS], [1]);
    let new = site.replica("cnf1", Options::default());
    site.set_ready(&new, false);
    site.pod("web-2", 2);
    old.steers([1, 2]);
    new.steers([1, 2]);
    old.stop();
    site.delete_pod(&old.pod);
    site.reports("web", "NoReadyReplica");
    site.set_ready(&new, true);
    assert_eq!(site.reports("web", "InSync")["replicas"].as_array().unwrap().len(), 1);
}

#[test]
fn an_ambiguous_purpose_is_reported_and_costs_no_rule() {
    let (site, cnf, _controller) = running([1]);
    let twin = site.cnf("twin");
    site.patch(
        "/apis/apps/v1/namespaces/default/deployments/twin",
        json!({"metadata": {"labels": {"sdewanPurpose": "cnf1"}}}),
    );
    let status = site.reports("web", "AmbiguousCnf");
    assert!(status["state"] == "Trying to apply" && status["message"].to_string().contains("default/twin"));
    cnf.rests();
    cnf.never_dropped([1]);
    assert_eq!(twin.writes(), 0);
}

#[test]
fn the_purpose_in_the_spec_wins_and_moves_the_rules() {
    let (site, one, _controller) = running([1]);
    let two = site.cnf("cnf2");
    site.patch(&app_path("web"), json!({"spec": {"cnfPurpose": "cnf2"}}));
    two.steers([1]);
    one.steers([]);
    site.patch(&app_path("web"), json!({"metadata": {"labels": null}, "spec": {"cnfPurpose": null}}));
    site.reports("web", "NoPurpose");
}

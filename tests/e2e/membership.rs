//! Which pods are steered.

use lab::{
    cnf::{KERNEL, Options, ROUTE_RECORDS, ROUTES},
    ip, pod_path,
};
use serde_json::json;

use crate::{NO_CHECKS, running, running_with, site};

#[test]
fn a_new_pod_costs_one_post_and_nothing_before_it() {
    let (site, cnf, controller) = running_with(Options::default(), &[NO_CHECKS], 0..50);
    assert!(cnf.router().record_count() < 6, "addresses that arrive together go as lists");
    cnf.take_requests();
    site.pod("new", 99);
    cnf.steers((0..50).chain([99]));
    // The quick check goes by its own clock, and so does the look at the routes' records that follows it.
    let requests = cnf
        .take_requests()
        .into_iter()
        .filter(|request| ![ROUTES, ROUTE_RECORDS, KERNEL].contains(&request.path.as_str()));
    assert_eq!(requests.map(|request| request.method).collect::<Vec<_>>(), ["POST"]);
    controller.logs(&format!("application=default/web replica=default/{} addresses={}", cnf.pod, ip(99)));
}

#[test]
fn bystanders_keep_their_rules_while_pods_are_replaced() {
    let (site, cnf, _controller) = running(0..40);
    for n in 0..10 {
        site.pod(&format!("web-{}", 100 + n), 100 + n);
        site.delete_pod(&format!("web-{n}"));
    }
    cnf.steers((10..40).chain(100..110));
    cnf.never_dropped((10..40).chain(100..110));
    assert_eq!(cnf.take_overlaps(), 0);
    assert!(cnf.take_requests().iter().all(|request| request.method != "PUT"));
}

#[test]
fn a_pod_is_steered_from_its_first_address_until_it_finishes_or_is_gone() {
    let (site, cnf, _controller) = running([1, 2]);
    site.pod_with("init", 3, json!({"status": {"phase": "Pending"}, "spec": {"nodeName": "node"}}));
    cnf.steers([1, 2, 3]);
    site.delete(&format!("{}?gracePeriodSeconds=300", pod_path("init")));
    site.pod_status("web-1", json!({"phase": "Succeeded"}));
    site.pod_status("web-2", json!({"phase": "Failed"}));
    cnf.steers([3]);
    cnf.never_dropped([3]);
    site.pod_status("init", json!({"podIP": ip(4)}));
    cnf.steers([4]);
    site.delete_pod("init");
    cnf.steers([]);
}

#[test]
fn an_address_that_a_new_member_inherits_outlives_the_finished_pod() {
    let (site, cnf, _controller) = running([1]);
    site.pod("heir", 1);
    site.pod_status("web-1", json!({"phase": "Succeeded"}));
    site.delete_pod("web-1");
    site.pod("witness", 2);
    cnf.steers([1, 2]);
    cnf.rests();
    cnf.never_dropped([1]);
}

#[test]
fn the_rule_follows_the_pods_labels_and_the_applications_selector() {
    let (site, cnf, _controller) = running([1, 2]);
    site.label_pod("web-2", json!({"app": "other"}));
    cnf.steers([1]);
    site.label_pod("web-2", json!({"app": "web", "tier": "db"}));
    cnf.steers([1, 2]);
    site.pod_with("unlabelled", 3, json!({"metadata": {"labels": null}}));
    let not_db =
        json!({"matchLabels": null, "matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["db"]}]});
    site.patch(&lab::app_path("web"), json!({"spec": {"podSelector": not_db}}));
    let status = site.reports("web", "InSync");
    assert_eq!(cnf.steered(), [ip(1), ip(3)].into());
    assert_eq!(status["excluded"][0]["reason"], "CnfPod");
    cnf.never_dropped([1]);
}

#[test]
fn a_pod_reaches_every_application_and_keeps_its_rule_when_one_goes() {
    let (site, one, _controller) = running([1]);
    let two = site.cnf("cnf2");
    site.app("again");
    site.app_with("elsewhere", json!({"metadata": {"labels": {"sdewanPurpose": "cnf2"}}}));
    site.reports("again", "InSync");
    site.pod("web-2", 2);
    one.steers([1, 2]);
    two.steers([1, 2]);
    site.delete_app("again");
    one.never_dropped([1, 2]);
}

#[test]
fn names_that_the_cnf_would_mangle_or_confuse_do_no_harm() {
    let site = site();
    let (cnf, _controller) = (site.cnf("cnf1"), site.controller(&[]));
    for (n, namespace) in [(1, "default"), (2, "shop")] {
        site.pod(&format!("{namespace}/web"), n);
        site.app_with(&format!("{namespace}/my-app.v2"), json!({"spec": {"servicePort": "80", "cnfPort": "8080"}}));
    }
    cnf.steers([1, 2]);
    site.delete_app("shop/my-app.v2");
    assert_eq!(cnf.steered(), [ip(1)].into());
    site.delete_app("my-app.v2");
    assert_eq!((cnf.steered().len(), cnf.router().record_count()), (0, 0));
}

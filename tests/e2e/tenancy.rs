//! Who may select what, and who may pose as a CNF.

use lab::{
    cnf::{Cnf, Options},
    ip,
};
use serde_json::json;

use crate::{running, site};

#[test]
fn a_tenant_cannot_reach_across_and_learns_nothing_by_trying() {
    let (site, cnf, controller) = running([1]);
    site.pod("bank/vault", 2);
    cnf.router().kernel.add(ip(7), None);
    site.app_with("tenant/grab", json!({"spec": {"appNamespace": "bank"}}));
    site.reports("tenant/grab", "CrossNamespaceRefused");
    let status = site.status_says("tenant/grab", "UnknownRules").to_string();
    assert!(["vault", "bank", "10.244."].iter().all(|secret| !status.contains(secret)), "{status}");
    assert!(!cnf.steered().contains(&ip(2)));
    drop(controller);
    let _controller = site.controller(&["--cross-namespace=any"]);
    cnf.steers([1, 2, 7]);
}

#[test]
fn a_confined_application_takes_over_only_a_list_of_its_own_members() {
    let site = site();
    let cnf = site.cnf("cnf1");
    site.pod("tenant/web-1", 1);
    site.pod_with("tenant/api-2", 2, json!({"metadata": {"labels": {"app": "api"}}}));
    cnf.router().add_list("web", [ip(1), ip(9)]);
    cnf.router().add_list("api", [ip(2)]);
    site.app("tenant/web");
    site.app_with("tenant/api", json!({"spec": {"podSelector": {"matchLabels": {"app": "api"}}}}));
    let _controller = site.controller(&[]);
    site.reports("tenant/api", "InSync");
    site.status_says("tenant/web", "RecordNotAdopted");
    site.delete_app("tenant/web");
    assert_eq!(cnf.router().lists().into_iter().map(|(name, _)| name).collect::<Vec<_>>(), ["web"]);
    cnf.never_dropped([1, 2, 9]);
}

#[test]
fn neither_a_tenants_deployment_nor_a_stray_pod_can_pose_as_the_cnf() {
    let (site, cnf, _controller) = running([1]);
    let (posing, stray) = (site.cnf("tenant/cnf1"), Cnf::start(Options::default()));
    let labels = site.get(&lab::pod_path(&cnf.pod)).unwrap()["metadata"]["labels"].take();
    site.pod_with("stray", 0, json!({"metadata": {"labels": labels}, "status": {"podIP": stray.address()}}));
    site.label_pod("stray", json!({"app": null}));
    site.pod("tenant/web", 2);
    site.app("tenant/web");
    assert_eq!(site.reports("tenant/web", "InSync")["cnfNamespace"], "default");
    cnf.rests();
    assert!(posing.take_requests().is_empty() && stray.take_requests().is_empty());
}

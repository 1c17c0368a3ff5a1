//! Selecting by secondary network and by namespace.

use lab::{cnf::Options, ip};
use serde_json::{Value, json};

use crate::{gates, running_with, site};

const MULTUS: &str = "k8s.v1.cni.cncf.io/network-status";

fn annotated(annotations: Value) -> Value {
    let mut changes = gates::gated();
    changes["metadata"] = json!({"annotations": annotations});
    changes
}

#[test]
fn only_addresses_on_the_network_and_inside_the_ranges_are_steered() {
    let site = site();
    let cnf = site.cnf("cnf1");
    let on_lan = |n| json!({MULTUS: json!([{"name": "default/lan", "ips": [ip(n)]}]).to_string()});
    site.pod_with("a-multus", 1, annotated(on_lan(300)));
    site.pod_with("b-outside", 2, annotated(on_lan(900)));
    site.pod_with("c-garbled", 3, annotated(json!({MULTUS: "{"})));
    site.pod("d-detached", 4);
    let nodus = json!({
        "k8s.plugin.opnfv.org/nfn-network": r#"{"type": "ovn4nfv", "interface": [{"name": "lan", "interface": "net2"}]}"#,
        "k8s.plugin.opnfv.org/ovnInterfaces": json!([{"interface": "net2", "ip_address": [format!("{}/24", ip(301))]}]).to_string(),
    });
    site.pod_with("e-nodus", 5, annotated(nodus));
    site.app_with("web", json!({"spec": {"network": "lan"}}));
    let controller = site.controller(&[]);
    site.reports("web", "SecondaryNetworksOff");
    drop(controller);

    let _controller = site.controller(&["--secondary-cidrs=10.244.1.0/24"]);
    let status = site.reports("web", "InSync");
    assert_eq!(cnf.steered(), [ip(300), ip(301)].into());
    assert_eq!(
        [0, 1, 2].map(|n| &status["excluded"][n]["reason"]),
        ["OutsideSecondaryCidrs", "BadAnnotation", "NotOnNetwork"]
    );
    assert_eq!(gates::opens(&site, "a-multus", "Steered"), format!("{},{}", ip(1), ip(300)));
    for (pod, words) in [("a-multus", "10.244.1.44"), ("b-outside", "outside --secondary-cidrs"), ("c-garbled", MULTUS)]
    {
        assert!(site.cli(&["explain", pod]).succeeds().contains(words), "{pod}");
    }
    site.patch(&lab::pod_path("c-garbled"), json!({"metadata": {"annotations": on_lan(302)}}));
    cnf.steers(300..303);
}

#[test]
fn a_namespace_selector_follows_labels_within_the_tenancy_rule() {
    let (site, cnf, _controller) = running_with(Options::default(), &[], []);
    let wan = json!({"spec": {"appNamespace": null, "namespaceSelector": {"matchLabels": {"wan": "yes"}}}});
    let label = |namespace, wan: Value| {
        site.patch(&format!("/api/v1/namespaces/{namespace}"), json!({"metadata": {"labels": {"wan": wan}}}))
    };
    site.pod("shop/a", 1);
    site.pod("bank/b", 2);
    label("shop", "yes".into());
    site.app_with("wide", wan.clone());
    site.app_with("shop/confined", wan);
    cnf.steers([1]);
    site.reports("wide", "InSync");
    assert!(site.cli(&["explain", "b", "-n", "bank"]).succeeds().contains("namespace bank has no label wan"));
    label("bank", "yes".into());
    cnf.steers([1, 2]);
    site.delete_app("wide");
    assert_eq!(cnf.steered(), [ip(1)].into());
    site.status_says("shop/confined", "no further than the application's own namespace");
    label("shop", Value::Null);
    cnf.steers([]);
}

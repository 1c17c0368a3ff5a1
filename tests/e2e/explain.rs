//! `sdewan-sync explain`.

use lab::{cnf::Options, ip};
use serde_json::{Value, json};

use crate::{running, running_with};

#[test]
fn it_says_where_a_pod_is_steered_or_exactly_why_not() {
    let (site, cnf, _controller) = running([1]);
    site.pod_with("host", 9, json!({"spec": {"hostNetwork": true}, "status": {"hostIP": ip(9)}}));
    site.pod_with("done", 8, json!({"status": {"phase": "Failed"}}));
    site.pod_with("six", 7, json!({"status": {"podIP": "fd00::7"}}));
    site.pod_with("typo", 6, json!({"metadata": {"labels": {"app": "wbe"}}}));
    site.pod("shop/away", 5);
    site.pod_with("bank/vault", 4, json!({"metadata": {"labels": {"app": "vault"}}}));
    site.app_with(
        "tenant/grab",
        json!({"spec": {"appNamespace": "bank", "podSelector": {"matchLabels": {"app": "vault"}}}}),
    );
    site.reports("tenant/grab", "CrossNamespaceRefused");
    for (pod, namespace, words) in [
        ("web-1", "default", format!("Replica {}: has the rule", cnf.pod).as_str()),
        ("pod/host", "default", "host network"),
        ("done", "default", "has finished"),
        ("six", "default", "no IPv4 address"),
        ("typo", "default", "app=web, but the pod has app=wbe"),
        ("away", "shop", "pods in namespace default, but the pod is in shop"),
        ("vault", "bank", "only in its own namespace"),
    ] {
        let answer = site.cli(&["explain", pod, "-n", namespace]).succeeds();
        assert!(answer.contains(words) && answer.contains("is steered.") == (pod == "web-1"), "{answer}");
    }
    site.cli(&["explain", "nobody"]).fails_with("no pod nobody in namespace default");
}

#[test]
fn with_no_report_it_names_the_cnf_and_does_not_guess() {
    let site = crate::site();
    site.pod("web-1", 1);
    site.app("web");
    let answer = site.cli(&["explain", "web-1"]).succeeds();
    assert!(answer.contains("is not yet known to be steered") && answer.contains("names the CNF cnf1"), "{answer}");
}

#[test]
fn its_json_names_the_replica_that_is_down() {
    let (site, up, _controller) = running([1]);
    let down = site.replica("cnf1", Options::default());
    down.stop();
    site.reports("web", "Unreachable");
    let answer: Value = serde_json::from_str(&site.cli(&["explain", "web-1", "-o", "json"]).succeeds()).unwrap();
    let finding = &answer["applications"][0];
    assert_eq!(
        [&answer["steered"], &finding["reason"], &finding["cnf"]],
        [&json!(false), &json!("Unreachable"), &json!("default/cnf1")]
    );
    let steered_on =
        |pod: &str| &finding["replicas"].as_array().unwrap().iter().find(|it| it["name"] == pod).unwrap()["steered"];
    assert_eq!([steered_on(&up.pod), steered_on(&down.pod)], [&json!(true), &Value::Null]);
}

#[test]
fn it_takes_an_address_and_a_context_and_names_someone_elses_record() {
    let (site, cnf, _controller) = running([1]);
    site.pod_with("shop/ended", 1, json!({"status": {"phase": "Succeeded"}}));
    site.pod_with("shop/printer", 2, json!({"metadata": {"labels": {"app": "printer"}}}));
    cnf.between_writes(|router| router.add_list("printers", [ip(2)]));
    site.status_says("web", "printers");
    let (program, file) =
        (site.binary().env("KUBECONFIG", "/absent"), format!("--kubeconfig={}", site.kubeconfig().display()));
    let explain = |n| program.run(&["explain", &ip(n).to_string(), "--context=lab", &file]);
    assert!(explain(1).succeeds().starts_with("Pod default/web-1 is steered."));
    let answer = explain(2).succeeds();
    assert!(
        answer.contains("shop/printer is selected by no application") && answer.contains("record printers"),
        "{answer}"
    );
    explain(3).fails_with("no pod has the address 10.244.0.3");
}

#[test]
fn a_tenants_application_tells_of_records_for_its_own_namespace_alone() {
    let (site, cnf, _controller) = running([]);
    site.delete_app("web");
    site.pod_with("shop/printer", 2, json!({"metadata": {"labels": {"app": "printer"}}}));
    site.pod("bank/teller", 3);
    cnf.between_writes(|router| [("printers", 2), ("tellers", 3)].map(|(name, n)| router.add_list(name, [ip(n)])));
    site.app("shop/web");
    assert!(!site.status_says("shop/web", "printers").to_string().contains("tellers"));
    let explain = |n| site.cli(&["explain", &ip(n).to_string()]).succeeds();
    assert!(explain(2).contains("record printers") && explain(3).contains("sdewan-sync rules"));
}

#[test]
fn it_knows_ranges_tables_nodes_and_who_wins() {
    let (site, cnf, _controller) = running_with(Options::default(), &["--routing-tables=40,7"], []);
    for (n, (node, role)) in (1..).zip([("a", "edge"), ("b", "core")]) {
        site.node(node, json!({"role": role}));
        site.pod_with(&format!("web-{n}"), n, json!({"spec": {"nodeName": node}}));
    }
    let spec =
        json!({"destinations": ["10.20.0.0/16"], "routingTable": 7, "nodeSelector": {"matchLabels": {"role": "edge"}}});
    site.app_with("video", json!({"spec": spec}));
    site.status_says("video", "NoRoute");
    let explain = |pod| site.cli(&["explain", pod]).succeeds();
    assert!(explain("web-1").contains("only some of its applications"));
    cnf.between_writes(|router| router.routes.add(7, lab::cnf::Route::default_by("net7")));
    let answer = lab::until_it("the route is seen", || explain("web-1"), |answer| answer.contains("is steered."));
    for words in ["to 10.20.0.0/16 by table 7", "to all by table 40", "goes by the table of default/video"] {
        assert!(answer.contains(words), "{answer}");
    }
    site.delete_app("web");
    assert!(explain("web-2").contains("role=edge, but node b has role=core"));
}

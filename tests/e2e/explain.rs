//! `sdewan-sync explain`.

use lab::{
    Site,
    cluster::{ADMIN_TOKEN, write_kubeconfig},
    cnf::{Options, Route, SINGLE_RULES, WAN_TABLE},
    ip, until_it,
};
use serde_json::{Value, json};

use crate::{running, running_with};

#[track_caller]
pub fn json_of(site: &Site, arguments: &[&str]) -> Value {
    serde_json::from_str(&site.cli(&[arguments, &["-o=json"]].concat()).succeeds()).unwrap()
}

/// One field of each item.
fn each(answer: &Value, field: &str) -> Value {
    answer["items"].as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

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

#[test]
fn it_follows_a_packet_to_the_first_hop_that_fails() {
    let (site, cnf, _controller) = running([1]);
    let ranges = json!({"destinations": ["10.20.0.0/16"], "excludedDestinations": ["10.20.1.0/24"]});
    site.patch(&lab::app_path("web"), json!({"spec": ranges}));
    let says = |to: &str, headline: &str, words: &str| {
        let ask = || site.cli(&["explain", "web-1", "--to", to]).succeeds();
        let is_it = |text: &String| text.lines().next().unwrap().contains(headline) && text.contains(words);
        until_it(&format!("explain says {words:?}"), ask, is_it);
    };
    says("10.20.0.1:443", "is steered to 10.20.0.1:443, by net1.", "unseen   link");
    says("10.20.1.1", "is not steered", "default/web excludes 10.20.1.0/24");
    says("203.0.113.1", "is not steered", "add it to spec.destinations");

    let detour = json!({"name": "detour", "src": ip(1), "dst": "10.20.9.0/24", "prio": "50", "table": "main"});
    cnf.between_writes(|router| router.call("POST", SINGLE_RULES, &detour.to_string()));
    says("10.20.9.1", "is not steered", "someone else's rule detour");
    says("10.20.0.1", "is steered", "by net1");

    cnf.between_writes(|router| {
        router.routes.clear(WAN_TABLE);
        router.routes.add(WAN_TABLE, Route::to("10.20.128.0/17".parse().unwrap(), "net2"));
    });
    says("10.20.0.1", "is not steered", "Table 40 has no route to 10.20.0.1");
    says("10.20.200.1", "is steered to 10.20.200.1, by net2.", "10.20.128.0/17");
}

#[test]
fn it_takes_a_workload_or_labels_and_shows_like_answers_once() {
    let (site, _cnf, _controller) = running([]);
    let owned = |app: &str, kind: &str, owner: &str| {
        let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": owner, "controller": true});
        json!({"metadata": {"labels": {"app": app, "pod-template-hash": "5d8f"}, "ownerReferences": [owner]}})
    };
    let template = |app: &str| {
        let spec = json!({"containers": [{"name": "main", "image": "web"}], "restartPolicy": "Always"});
        json!({"metadata": {"labels": {"app": app}}, "spec": spec})
    };
    let spec = json!({"selector": {"matchLabels": {"app": "web"}}, "template": template("web")});
    site.post("/apis/apps/v1/namespaces/default/deployments", json!({"metadata": {"name": "shop"}, "spec": spec}));
    let mut job = json!({"template": template("backup")});
    job["template"]["spec"]["restartPolicy"] = "Never".into();
    let nightly =
        json!({"metadata": {"name": "nightly"}, "spec": {"schedule": "@daily", "jobTemplate": {"spec": job}}});
    site.post("/apis/batch/v1/namespaces/default/cronjobs", nightly);
    let metadata =
        json!({"name": "nightly-1", "ownerReferences": owned("", "CronJob", "nightly")["metadata"]["ownerReferences"]});
    site.post("/apis/batch/v1/namespaces/default/jobs", json!({"metadata": metadata, "spec": job}));
    site.pod_with("shop-1", 1, owned("web", "ReplicaSet", "shop-5d8f"));
    site.pod_with("shop-2", 2, owned("web", "ReplicaSet", "shop-5d8f"));
    site.pod_with("canary", 3, owned("web", "ReplicaSet", "shop-canary-5d8f"));
    site.pod_with("backup", 4, owned("backup", "Job", "nightly-1"));
    site.status_says("web", "3/3");

    assert_eq!(each(&json_of(&site, &["explain", "deployment.apps/shop"]), "pod"), json!(["shop-1", "shop-2"]));
    assert_eq!(each(&json_of(&site, &["explain", "cj/nightly"]), "pod"), json!(["backup"]));
    let all = json_of(&site, &["explain", "-l", "app in (web,backup)", "--to=10.20.0.1"]);
    assert_eq!(
        each(&all, "workload"),
        json!(["cronjob/nightly", "deployment/shop-canary", "deployment/shop", "deployment/shop"])
    );
    assert_eq!(each(&all, "steered"), json!([false, true, true, true]));
    for arguments in [&["explain", "-l", "app"][..], &["explain", "--to=10.20.0.1"]] {
        let text = site.cli(arguments).succeeds();
        assert!(text.contains("3 pods are steered") && text.contains("deployment/shop: shop-1, shop-2"), "{text}");
        assert_eq!(text.matches("holds the pod's rule").count(), 1, "{text}");
    }
    site.cli(&["explain", "sts/shop"]).fails_with("no statefulset/shop in namespace default");
    assert!(site.cli(&["explain", "-l", "app=none"]).succeeds().contains("No pod"));
}

#[test]
fn it_lists_who_is_steered_to_an_address_on_each_site_and_names_a_site_that_is_down() {
    let (site, _cnf, _controller) = running([1]);
    site.pod("shop/api", 2);
    site.pod("bank/unselected", 3);
    site.app_with("shop/api", json!({"spec": {"destinations": ["10.20.0.0/16"]}}));
    site.reports("shop/api", "InSync");
    for (arguments, pods) in [
        (&["--to=10.20.0.1"][..], json!(["web-1"])),
        (&["--to=10.20.0.1", "-A"], json!(["web-1", "api"])),
        (&["--to=203.0.113.1", "-A"], json!(["web-1"])),
        (&["--to=203.0.113.1", "-n=shop"], json!([])),
        (&["api", "-A"], json!(["api"])),
        (&["web-1", "--context=*"], json!(["web-1"])),
    ] {
        assert_eq!(each(&json_of(&site, &[&["explain"], arguments].concat()), "pod"), pods, "{arguments:?}");
    }

    let mut down = site.context("down", ADMIN_TOKEN);
    down.cluster["server"] = format!("https://{}:16443", lab::own_address(16443)).into();
    write_kubeconfig(&site.kubeconfig(), &[down, site.context("a", ADMIN_TOKEN), site.context("b", ADMIN_TOKEN)]);
    let ran = site.cli(&["explain", "--to=10.20.0.1", "--all-contexts", "-o=json"]);
    let answer: Value = serde_json::from_str(&ran.stdout).unwrap();
    ran.fails_with("1 site could not be read\n  down: ");
    assert_eq!((each(&answer, "site"), &answer["sites"][0]["read"]), (json!(["a", "b"]), &json!(false)));
}

#[test]
fn a_pod_that_should_be_attached_and_is_not_is_not_steered() {
    let (site, _cnf, _controller) = running([1]);
    site.patch(&lab::app_path("web"), json!({"spec": {"attach": true}}));
    site.status_says("web", "AgentOff");
    for arguments in [&["explain", "web-1"][..], &["explain", "web-1", "--to=10.20.0.1:443"]] {
        let text = site.cli(arguments).succeeds();
        assert!(text.contains("is not steered") && text.matches("agent.enabled").count() == 1, "{text}");
        assert_eq!(json_of(&site, arguments)["steered"], false);
    }
}

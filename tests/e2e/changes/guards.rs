//! `apply` looks before it writes, and checks afterwards what it could not know.

use std::fs;

use lab::{
    app_path,
    cnf::{Options, Route, WAN_TABLE},
    ip, manifest_of_app,
};
use serde_json::{Value, json};

use super::{application, become_tenant, contexts, exits, says};
use crate::{running, running_with};

#[test]
fn nothing_is_written_where_an_application_would_lose_its_pods() {
    let (site, cnf, _controller) = running([1]);
    site.namespace("edge-1");
    [("edge-2/web", 2), ("edge-3/web", 3), ("hub/web", 4)].iter().for_each(|(name, n)| site.pod(name, *n));
    contexts(&site, &["hub", "edge-1", "edge-2", "edge-3"]);
    exits(0, &site, "apply --all-contexts --max-parallel=2", &[application("web", "web")]);
    let typo = [super::object("ConfigMap", "beside"), application("web", "wbe")];
    for _run in 0..2 {
        let output = exits(1, &site, "apply --context=edge-*,hub --max-parallel=1", &typo);
        says(&output, &["Done: edge-1\n", "Failed: edge-2\n", "Left untouched: edge-3, hub\n"]);
    }
    for flags in ["", " --no-wait", " --dry-run"] {
        says(&exits(1, &site, &format!("apply{flags}"), &typo), &["hub/web would steer no pod", "--allow-unsteering"]);
    }
    assert!(site.get("/api/v1/namespaces/hub/configmaps/beside").is_none());
    says(&exits(1, &site, "apply --max-parallel=1 --no-wait", &typo), &["drop --no-wait"]);

    // Other ways to the same loss: the purpose, a pod's label, and a namespace's label.
    let purpose = manifest_of_app("web", &json!({"spec": {"cnfPurpose": "cfn1"}}));
    let changes = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"labels": {"app": "wbe"}}});
    let shop =
        |labels| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop", "labels": labels}});
    site.pod("shop/web", 5);
    site.app_with("wan", json!({"spec": {"appNamespace": null, "namespaceSelector": {"matchLabels": {"wan": "on"}}}}));
    exits(0, &site, "apply", &[shop(json!({"wan": "on"}))]);
    cnf.steers(1..=5);
    for faulty in [purpose, lab::manifest_of_pod("web-1", 1, &changes), shop(json!({}))] {
        says(&exits(1, &site, "apply", &[faulty]), &["would steer no pod, which unsteers 1 pod"]);
    }
    // An application may be emptied while another steers its pods, from its own namespace or any other.
    site.app_with("over", json!({"spec": {"appNamespace": "edge-2"}}));
    exits(0, &site, "apply --context=edge-2", &typo);
    exits(0, &site, "apply", &[application("web", "wbe"), application("heir", "web")]);
    cnf.never_dropped(1..=5);
    exits(0, &site, "apply --context=edge-3 --allow-unsteering", &typo);
    assert_eq!(cnf.steered(), [1, 2, 4, 5].map(ip).into());
}

#[test]
fn no_pod_is_sent_where_there_is_no_route() {
    let (site, cnf, _controller) = running_with(Options::default(), &["--routing-tables=40,7"], [1]);
    let with = |name, spec: Value| manifest_of_app(name, &json!({"spec": spec}));
    let staged = "apply --max-parallel=1 --group=g --prune";
    exits(0, &site, staged, &[with("web", json!({}))]);

    // The CNF lists table 7 only once a rule names it.
    let video = [with("web", json!({})), with("video", json!({"routingTable": 7, "destinations": ["10.0.0.0/8"]}))];
    for _run in 0..2 {
        says(&exits(1, &site, staged, &video), &["video: its pods' traffic is not steered", "table 7 is empty"]);
    }
    let moved = [with("web", json!({"routingTable": 7}))];
    says(&exits(1, &site, "apply", &moved), &["nothing was written", "table 7 is empty"]);
    exits(0, &site, &format!("{staged} --allow-unsteering"), &video);
    exits(0, &site, &format!("{staged} --allow-unsteering"), &video[..1]);
    // A renamed application has no rule of its own until its older self is pruned.
    let renamed = [with("zeal", json!({"routingTable": 7}))];
    lab::until_it(
        "table 7 is no longer listed",
        || site.status("web"),
        |it| it["replicas"][0]["routes"]["table"] == 40,
    );
    assert!(exits(1, &site, staged, &renamed).contains("table 7 is empty"));
    exits(0, &site, staged, &video[..1]);

    cnf.between_writes(|router| {
        router.routes.clear(WAN_TABLE);
        router.routes.add(WAN_TABLE, Route::to("10.20.0.0/16".parse().unwrap(), "net1"));
    });
    site.status_says("web", "10.20.0.0/16");
    let to = |range| [with("web", json!({"destinations": [range]}))];
    exits(0, &site, "apply", &to("10.20.0.0/16"));
    says(&exits(1, &site, "apply", &to("10.2.0.0/16")), &["nothing was written", "no route for 10.2.0.0/16"]);
}

#[test]
fn a_user_who_may_not_list_pods_is_stopped_after_the_write_each_time() {
    let (site, cnf, _controller) = running([1]);
    site.pod("shop/web", 2);
    become_tenant(&site, "shop", "sdewanapplications");
    let (staged, right) = ("apply -n shop --max-parallel=1 --group=g --prune", [application("web", "web")]);
    exits(0, &site, staged, &right);
    let typo = [application("web", "wbe")];
    says(&exits(1, &site, "diff -n shop", &typo), &["may not list the pods in shop", "may not list every application"]);
    for _run in 0..2 {
        says(&exits(1, &site, staged, &typo), &["it had pods, and now steers none"]);
    }
    exits(0, &site, staged, &right);
    assert!(!site.get(&app_path("shop/web")).unwrap()["metadata"]["annotations"].to_string().contains("unchecked"));
    for _run in 0..2 {
        says(&exits(1, &site, staged, &[application("new", "wbe")]), &["pruning would unsteer shop/web"]);
    }
    says(&exits(0, &site, staged, &[application("new", "web")]), &["pruned SdewanApplication shop/web"]);
    cnf.steers([1, 2]);
}

#[test]
fn a_tenant_is_refused_before_the_write_and_can_preview_a_role_with_its_binding() {
    let (site, cnf, _controller) = running([1]);
    site.pod("shop/web", 2);
    site.app("shop/web");
    site.reports("shop/web", "InSync");
    become_tenant(&site, "shop", "pods,sdewanapplications");
    says(&exits(1, &site, "apply -n shop", &[application("web", "wbe")]), &["nothing was written"]);
    cnf.never_dropped([1, 2]);

    let rbac = "/apis/rbac.authorization.k8s.io/v1/namespaces/shop/roles/tenant";
    let mut rules = site.get(rbac).unwrap()["rules"].as_array().unwrap().clone();
    let verbs = ["get", "create", "patch"];
    rules.push(
        json!({"apiGroups": ["rbac.authorization.k8s.io"], "resources": ["roles", "rolebindings"], "verbs": verbs}),
    );
    site.patch(rbac, json!({"rules": rules}));
    let of_rbac =
        |kind| json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": {"name": "reader"}});
    let mut binding = of_rbac("RoleBinding");
    binding["roleRef"] = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "reader"});
    let both = [of_rbac("Role"), binding];
    says(&exits(1, &site, "diff -n shop", &both), &["create Role shop/reader", "create RoleBinding shop/reader"]);
    says(&exits(2, &site, "diff -n shop", &both[1..]), &["\"reader\" not found"]);
    exits(0, &site, "apply -n shop", &both);
}

#[test]
fn each_site_has_its_own_input_and_a_lasting_fault_is_not_waited_for() {
    let (site, _cnf, _controller) = running([1]);
    [("a/web", 2), ("b/web", 3)].iter().for_each(|(name, n)| site.pod(name, *n));
    contexts(&site, &["a", "b"]);
    let save = |name: &str, destination: &str| {
        let mut application = application("web", "web");
        application["spec"]["destinations"] = json!([destination]);
        application["spec"]["cnfPort"] = "80".into();
        fs::write(site.file(name), application.to_string()).unwrap();
    };
    let path = site.file("{context}.json").display().to_string();
    let apply = || site.cli(&["apply", "--all-contexts", "-f", &path]);
    save("a.json", "10.0.0.0/8");
    apply().fails_with("b.json");
    assert!(site.get(&app_path("a/web")).is_none());
    save("b.json", "10.20.0.0/16");
    assert!(apply().succeeds().contains("a: note: SdewanApplication web: spec.cnfPort has no effect"));
    let stored = ["a/web", "b/web"].map(|name| site.get(&app_path(name)).unwrap()["spec"]["destinations"][0].clone());
    assert_eq!(stored, ["10.0.0.0/8", "10.20.0.0/16"]);

    let mut nameless = manifest_of_app("nameless", &json!({"metadata": {"labels": null}}));
    says(&exits(1, &site, "apply", &[nameless.clone()]), &["No CNF is named"]);
    nameless["metadata"]["labels"] = json!({"sdewanPurpose": "cnf1"});
    exits(0, &site, "apply", &[nameless]);

    site.pod_with("done", 4, json!({"status": {"phase": "Succeeded"}}));
    assert_eq!(site.status_says("web", "Finished")["selectedPods"], 2);
    for table in [site.kubectl(&["get", "sdapp/web", "-n=default"]), site.cli(&["status", "web", "-n=default"])] {
        assert!(!table.succeeds().contains("1/2"));
    }

    let waits = manifest_of_app("waits", &json!({"spec": {"cnfPurpose": "coming"}}));
    let refused = manifest_of_app("refused", &json!({"spec": {"routingTable": 7}}));
    let output = exits(1, &site, "apply --timeout=1m", &[waits, refused]);
    assert!(output.contains("table 7 is not among") && !output.contains("timed out"), "{output}");
}

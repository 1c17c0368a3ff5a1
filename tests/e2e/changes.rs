//! Previewing, staging and pruning a change across sites.

mod guards;
mod ownership;

use std::fs;

use lab::{
    Site, app_path,
    cluster::{ADMIN_TOKEN, Context, write_kubeconfig},
    cnf::Options,
    manifest_of_app, until,
};
use serde_json::{Value, json};

use crate::{running, running_with, site};

/// Selects `app` in the context's namespace.
fn application(name: &str, app: &str) -> Value {
    let spec = json!({"appNamespace": null, "podSelector": {"matchLabels": {"app": app}}});
    manifest_of_app(name, &json!({"metadata": {"namespace": null}, "spec": spec}))
}

fn object(kind: &str, name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}})
}

fn deployment(name: &str, labels: Value) -> Value {
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "main"}]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec})
}

/// Becomes an account of this namespace that may do anything there to these resources, and nothing else.
fn become_tenant(site: &Site, namespace: &str, resources: &str) {
    for command in [
        "create serviceaccount tenant",
        &format!("create role tenant --verb=* --resource={resources}"),
        &format!("create rolebinding tenant --role=tenant --serviceaccount={namespace}:tenant"),
    ] {
        site.kubectl(&Vec::from_iter(command.split(' ').chain(["-n", namespace]))).succeeds();
    }
    fs::copy(site.kubeconfig_of(namespace, "tenant"), site.kubeconfig()).unwrap();
}

/// Makes each of these namespaces a context, and the first the current one.
fn contexts(site: &Site, names: &[&str]) {
    let context = |name: &&str| Context { namespace: Some(name.to_string()), ..site.context(name, ADMIN_TOKEN) };
    write_kubeconfig(&site.kubeconfig(), &Vec::from_iter(names.iter().map(context)));
}

/// Returns both outputs.
#[track_caller]
fn exits(code: i32, site: &Site, command: &str, objects: &[Value]) -> String {
    let (input, mut arguments) = (site.file("input.json"), Vec::from_iter(command.split(' ')));
    fs::write(&input, json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()).unwrap();
    arguments.extend(["-f", input.to_str().unwrap()]);
    let ran = site.binary().command(&arguments).output().unwrap();
    let output = String::from_utf8([ran.stdout, ran.stderr].concat()).unwrap();
    assert_eq!(ran.status.code(), Some(code), "{output}");
    output
}

#[track_caller]
fn says(output: &str, words: &[&str]) {
    // Lines of progress come only when a step is slow, and may give the same cause as the summary.
    let lasting: String = output.split_inclusive('\n').filter(|line| !line.contains(": waiting: ")).collect();
    assert!(words.iter().all(|words| lasting.matches(words).count() == 1), "expected once each {words:?}:\n{output}");
}

#[test]
fn diff_shows_fields_and_pods_once_for_like_sites_and_changes_nothing() {
    let (site, cnf, _controller) = running([1]);
    [("a/web", 2), ("b/web", 3), ("c/web-1", 4), ("c/web-2", 5)].iter().for_each(|(name, n)| site.pod(name, *n));
    contexts(&site, &["a", "b", "c"]);
    let (right, typo) = ([application("web", "web")], [application("web", "wbe")]);
    says(&exits(1, &site, "diff", &right), &["create SdewanApplication web", "1 pod would gain steering: a/web"]);
    exits(0, &site, "apply --all-contexts", &right);
    says(&exits(0, &site, "diff --all-contexts", &right), &["a: no change\n", "b: no change\n", "c: no change\n"]);
    let before = site.get(&app_path("a/web"));
    says(
        &exits(1, &site, "diff --all-contexts --max-parallel=1", &typo),
        &[
            ":\n  change SdewanApplication web\n    ~ spec.podSelector.matchLabels.app: \"web\" -> \"wbe\"\n  Effect",
            ": the same as ",
            ": the same changes as ",
            "    1 pod would lose steering: ",
            "    2 pods would lose steering: c/web-1, c/web-2\n      2 pods to lose every destination (table 40)\n",
            "SdewanApplication c/web would steer no pod",
        ],
    );
    assert_eq!(site.get(&app_path("a/web")), before);
    cnf.never_dropped(1..=5);

    contexts(&site, &["a", "nowhere"]);
    says(&exits(2, &site, "diff --all-contexts", &typo), &["would lose", "1 of 2 sites fell short"]);
    exits(2, &site, "diff", &[object("ConfigMap", "")]);
    exits(2, &site, "diff --context=b*", &typo);

    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut both = ["silent", "live"].map(|name| site.context(name, ADMIN_TOKEN));
    both[0].cluster["server"] = format!("https://{}", silent.local_addr().unwrap()).into();
    write_kubeconfig(&site.kubeconfig(), &both);
    let arguments = ["diff", "--all-contexts", "-f", "config/samples/application.yaml"];
    let mut diff = crate::fleet::Background::start(&site, &site.binary(), &arguments);
    diff.says(&["live:"]);
    assert!(diff.0.exit_status().is_none());
}

#[test]
fn diff_judges_pods_as_the_controller_would() {
    let (site, _cnf, _controller) = running_with(Options::default(), &["--cnf-namespaces=default,shop"], [1, 2]);
    let _other = site.cnf("cnf2");
    site.label_pod("web-2", json!({"tier": "front"}));
    site.pod_with("host", 3, json!({"spec": {"hostNetwork": true}}));
    site.pod("tenant/web", 4);
    let diff = |name, changes| exits(1, &site, "diff", &[manifest_of_app(name, &changes)]);
    says(&diff("web", json!({"spec": {"cnfPurpose": "cnf2"}})), &["2 pods would change steering", "CNF default/cnf2"]);
    says(&diff("web", json!({"spec": {"cnfPurpose": "cfn1"}})), &["2 pods would lose steering", "No Deployment has"]);
    says(&diff("web", json!({"spec": {"appNamespace": ""}})), &["1 pod would gain steering: tenant/web"]);
    says(&diff("tenant/all", json!({"spec": {"appNamespace": "default"}})), &["only in its own namespace"]);

    site.app_with("front", json!({"spec": {"podSelector": {"matchLabels": {"tier": "front"}}}}));
    says(&diff("web", json!({"spec": {"appNamespace": "empty"}})), &["1 pod would lose steering: default/web-1\n"]);

    site.app_with("wan", json!({"spec": {"appNamespace": null, "namespaceSelector": {"matchLabels": {"wan": "on"}}}}));
    let mut tenant = object("Namespace", "tenant");
    tenant["metadata"]["labels"] = json!({"wan": "on"});
    says(&exits(1, &site, "diff", &[tenant]), &["+ metadata.labels.wan", "1 pod would gain steering: tenant/web"]);

    // A CNF beside an application takes it over, but only in a namespace that the controller's flags name.
    for (n, namespace, effect) in
        [(5, "shop", "1 pod would lose steering: shop/web"), (6, "other", "no pod's steering")]
    {
        site.pod(&format!("{namespace}/web"), n);
        site.app(&format!("{namespace}/web"));
        site.reports(&format!("{namespace}/web"), "InSync");
        let mut cnf = deployment("own", json!({"sdewanPurpose": "cnf1"}));
        cnf["metadata"]["namespace"] = namespace.into();
        says(&exits(1, &site, "diff", &[cnf]), &[effect]);
    }
}

#[test]
fn diff_hides_secrets_and_shows_what_cannot_be_checked_yet() {
    let site = site();
    site.secret("account", "password", "Zq7old");
    let secret = |namespace: &str, password: &str| {
        let mut secret = object("Secret", "account");
        (secret["metadata"]["namespace"], secret["stringData"]) = (namespace.into(), json!({"password": password}));
        secret
    };
    exits(0, &site, "diff", &[secret("default", "Zq7old")]);
    let mut misfit = secret("default", "Zq7new");
    misfit["type"] = json!({"password": "Zq7new"});
    assert!(!exits(2, &site, "diff", &[misfit]).contains("Zq7"));
    let output =
        exits(1, &site, "diff", &[secret("default", "Zq7new"), secret("new", "Zq7"), object("Namespace", "new")]);
    says(&output, &["~ data.password", "create Namespace new", "create Secret new/account (as written"]);
    assert!(!output.contains("Zq7") && !output.contains("WnE3"), "{output}");
}

#[test]
fn diff_knows_destinations_tables_and_nodes() {
    let (site, cnf, _controller) = running_with(Options::default(), &["--routing-tables=40,2"], []);
    cnf.router().routes.add(2, lab::cnf::Route::default_by("net2"));
    for (n, (node, role)) in (1..).zip([("a", "edge"), ("b", "core")]) {
        site.node(node, json!({"role": role}));
        site.pod_with(&format!("web-{n}"), n, json!({"spec": {"nodeName": node}}));
    }
    let diff = |name, spec| exits(1, &site, "diff", &[manifest_of_app(name, &json!({"spec": spec}))]);
    let (branch, on_edge) =
        (json!({"destinations": ["10.20.0.0/16"]}), json!({"nodeSelector": {"matchLabels": {"role": "edge"}}}));
    says(&diff("web", branch.clone()), &["2 pods would change steering"]);
    says(&diff("web", json!({"excludedDestinations": ["10.0.0.0/8"]})), &["2 pods to lose 10.0.0.0/8 (table 40)"]);
    says(
        &diff("web", json!({"routingTable": 2})),
        &["2 pods would change steering", "2 pods to gain every destination (table 2)"],
    );
    says(&diff("web", on_edge.clone()), &["1 pod would lose steering: default/web-2"]);
    says(&diff("branch", branch), &["no pod's steering would change"]);
    says(&diff("a-latecomer", json!({"routingTable": 2})), &["no pod's steering would change"]);

    says(&diff("web", json!({"routingTable": 3})), &["no pod's steering would change", "table 3 is not among"]);

    let video = json!({"destinations": ["10.20.0.0/16"], "routingTable": 2, "nodeSelector": on_edge["nodeSelector"]});
    let video = [manifest_of_app("video", &json!({"spec": video}))];
    exits(0, &site, "apply", &video);
    assert_eq!(exits(0, &site, "diff", &video), "lab: no change\n");
    says(&exits(0, &site, "delete --dry-run", &video), &["1 pod would change steering: default/web-1"]);
    let mut node = object("Node", "b");
    node["metadata"]["labels"] = json!({"role": "edge"});
    says(&exits(1, &site, "diff", &[node]), &["1 pod would change steering: default/web-2"]);
}

#[test]
fn pruning_keeps_the_rule_of_a_pod_that_moves_and_spares_what_it_must() {
    let (site, cnf, _controller) = running([1]);
    [("a/web", 2), ("b/web", 3)].iter().for_each(|(name, n)| site.pod(name, *n));
    contexts(&site, &["a", "b"]);
    let first = [object("Namespace", "shop"), object("ConfigMap", "old"), application("old", "web")];
    exits(0, &site, "apply --all-contexts --group=g", &first);
    exits(0, &site, "apply --group=other", &[object("ConfigMap", "other")]);
    says(&exits(1, &site, "apply --group=g --prune", &[]), &["no objects"]);
    says(&exits(1, &site, "apply --prune", &first), &["needs --group"]);
    let reordered = [first[2].clone(), first[0].clone(), first[1].clone()];
    says(&exits(0, &site, "diff --group=g --prune", &reordered), &["a: no change\n", "ConfigMap b/old"]);

    let (renamed, everywhere) = ([application("new", "web")], "--all-contexts --group=g --prune");
    let output = exits(1, &site, &format!("diff {everywhere}"), &renamed);
    says(
        &output,
        &[": the same as ", "prune SdewanApplication old", "prune ConfigMap old", "no pod's steering would change"],
    );
    says(&exits(0, &site, &format!("apply {everywhere} --dry-run"), &renamed), &["b: would prune ConfigMap old"]);
    let output = exits(1, &site, &format!("apply {everywhere} --max-parallel=1"), &[application("new", "wbe")]);
    assert!(output.contains("a/old would be pruned") && site.get(&app_path("a/new")).is_none(), "{output}");

    exits(0, &site, "apply --context=a --group=g --prune", &renamed);
    assert!(site.get(&app_path("b/old")).is_some(), "a site that was not chosen was pruned");
    exits(0, &site, &format!("apply {everywhere} --max-parallel=1"), &renamed);
    cnf.never_dropped(1..=3);
    let left = ["a/old", "b/old", "a/new", "b/new"].map(|name| site.get(&app_path(name)).is_some());
    let maps = ["old", "other"].map(|name| site.get(&format!("/api/v1/namespaces/a/configmaps/{name}")).is_some());
    assert_eq!((left, maps), ([false, false, true, true], [false, true]));
    assert_eq!(site.get("/api/v1/namespaces/shop").unwrap()["status"]["phase"], "Active");
}

#[test]
fn a_pod_that_moves_from_an_edited_application_to_a_later_new_one_keeps_its_rule() {
    let (site, cnf, _controller) = running([1]);
    let between = (0..100).map(|n| object("ConfigMap", &format!("between-{n}")));
    let input =
        Vec::from_iter([application("web", "other")].into_iter().chain(between).chain([application("new", "web")]));
    exits(0, &site, "apply --group=g --prune", &input);
    cnf.never_dropped([1]);
}

#[test]
fn delete_previews_spares_namespaces_and_finds_kinds_of_every_version() {
    let (site, cnf, _controller) = running([1, 2]);
    let mut objects = vec![object("Namespace", "shop"), application("web", "web")];
    for (kind, version) in [("Gadget", "v1"), ("Widget", "v1alpha1")] {
        let (plural, schema) = (kind.to_lowercase() + "s", json!({"openAPIV3Schema": {"type": "object"}}));
        let spec = json!({
            "group": "example.com", "scope": "Namespaced", "names": {"plural": plural, "kind": kind},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        });
        let mut crd = object("CustomResourceDefinition", &format!("{plural}.example.com"));
        json_patch::merge(&mut crd, &json!({"apiVersion": "apiextensions.k8s.io/v1", "spec": spec}));
        objects.push(crd);
        objects.push(json!({"apiVersion": format!("example.com/{version}"), "kind": kind, "metadata": {"name": "it"}}));
    }
    exits(0, &site, "apply --group=g", &objects);
    let preview = site.cli(&["delete", "--group=g", "--dry-run"]).succeeds();
    says(&preview, &["Widget it", "Gadget it", "SdewanApplication web", "Namespace shop", "2 pods would lose"]);
    assert_eq!(exits(0, &site, "delete --dry-run", &objects), preview);
    cnf.never_dropped([1, 2]);
    let kept = ["kept Namespace shop", "kept CustomResourceDefinition widgets.example.com"];
    says(&site.cli(&["delete", "--group=g"]).succeeds(), &[kept[0], kept[1], "deleted 3 objects"]);
    assert!(cnf.steered().is_empty());
    assert_eq!(site.get("/api/v1/namespaces/shop").unwrap()["status"]["phase"], "Active");
    says(&exits(0, &site, "delete --keep-namespaces=false", &objects), &[kept[1], "deleted 1 object"]);
    assert_eq!(site.get("/api/v1/namespaces/shop").unwrap()["status"]["phase"], "Terminating");
}

#[test]
fn a_conversion_webhook_that_is_down_holds_up_no_deletion() {
    let (site, cnf, _controller) = running([1]);
    let crd = |kind: &str| {
        format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{}s.example.com", kind.to_lowercase())
    };
    let versions = |serves_stored: bool| {
        let schema = json!({"openAPIV3Schema": {"type": "object"}});
        json!([
            {"name": "v1", "served": true, "storage": false, "schema": schema},
            {"name": "v1beta1", "served": serves_stored, "storage": true, "schema": schema},
        ])
    };
    let mut objects = vec![application("web", "web")];
    for kind in ["Gadget", "Widget"] {
        let plural = kind.to_lowercase() + "s";
        let names = json!({"plural": plural, "kind": kind});
        let spec = json!({"group": "example.com", "scope": "Namespaced", "names": names, "versions": versions(true)});
        site.post(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            json!({"metadata": {"name": format!("{plural}.example.com")}, "spec": spec}),
        );
        until("the kind is listed", || {
            site.get("/apis/example.com/v1beta1").is_some_and(|it| it.to_string().contains(kind))
        });
        objects.push(json!({"apiVersion": "example.com/v1beta1", "kind": kind, "metadata": {"name": "it"}}));
    }
    exits(0, &site, "apply --group=g", &objects);
    // The gadget can still be read in the version that it is stored in. The widget cannot.
    let url = format!("https://{}:16444/", lab::own_address(16444));
    let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": {"url": url}});
    for (kind, serves_stored) in [("Gadget", true), ("Widget", false)] {
        let conversion = json!({"strategy": "Webhook", "webhook": webhook});
        site.patch(&crd(kind), json!({"spec": {"conversion": conversion, "versions": versions(serves_stored)}}));
    }
    let warning = "warning: any Widget of the group is passed over";
    lab::until_it(
        "the widget cannot be listed",
        || site.cli(&["delete", "--group=g", "--dry-run"]),
        |it| it.stdout.contains(warning),
    );
    says(&exits(1, &site, "diff --group=g --prune", &objects[..1]), &[warning, "prune Gadget it"]);
    says(&site.cli(&["delete", "--group=g"]).succeeds(), &[warning, "deleted 2 objects"]);
    assert!(cnf.steered().is_empty() && site.get("/apis/example.com/v1beta1/namespaces/default/gadgets/it").is_none());
}

#[test]
fn lists_that_are_long_or_large_are_read_whole_in_pages() {
    let site = site();
    let _cnf = site.cnf("cnf1");
    let padding = json!({"metadata": {"annotations": {"padding": "x".repeat(200_000)}}});
    (1..=30).for_each(|n| site.pod_with(&format!("web-{n}"), n, padding.clone()));
    says(&exits(1, &site, "diff", &[application("web", "web")]), &["30 pods would gain"]);
    (0..260).for_each(|n| site.app(&format!("app-{n}")));
    assert_eq!(site.cli(&["status"]).succeeds().lines().count(), 261);
    let rows: Value = serde_json::from_str(&site.cli(&["status", "-o=json"]).succeeds()).unwrap();
    assert_eq!(rows["items"].as_array().unwrap().len(), 260);
}

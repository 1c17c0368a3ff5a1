//! What `apply` takes over from other tools, and what `--prune` and `delete` leave to others.

use lab::{Site, app_path};
use serde_json::{Value, json};

use super::{application, contexts, deployment, exits, object, says};
use crate::{running, site};

#[track_caller]
fn kubectl(site: &Site, command: &str, object: &Value) {
    std::fs::write(site.file("kubectl.json"), object.to_string()).unwrap();
    let file = format!("--filename={}", site.file("kubectl.json").display());
    site.kubectl(&Vec::from_iter(command.split(' ').chain([&*file]))).succeeds();
}

fn with(mut object: Value, changes: Value) -> Value {
    json_patch::merge(&mut object, &changes);
    object
}

#[test]
fn an_applications_spec_is_the_inputs_whoever_wrote_it_before() {
    let (site, cnf, _controller) = running([1]);
    site.pod_with("api", 2, json!({"metadata": {"labels": {"app": "api"}}}));
    let (web, spec) = ([application("web", "web")], || site.get(&app_path("web")).unwrap()["spec"].clone());
    let more = json!({"spec": {"excludedDestinations": ["10.0.0.0/8"], "podSelector": {"matchLabels": {"tier": "x"}}}});
    for command in ["apply", "apply --server-side --force-conflicts", &format!("patch --type=merge -p={more}")] {
        kubectl(&site, command, &with(web[0].clone(), more.clone()));
        says(&exits(1, &site, "diff", &web), &["- spec.excludedDestinations", "- spec.podSelector.matchLabels.tier"]);
        exits(0, &site, "apply", &web);
        assert_eq!(spec(), web[0]["spec"], "{command}");
        exits(0, &site, "diff", &web);
    }
    let ipv6 = r#"{"spec": {"destinations": ["2001:db8:1234:5678::/64"]}}"#;
    assert!(
        !site.kubectl(&["patch", "sdapp/web", "--type=merge", "-p", ipv6]).fails_with("IPv4 range").contains("[0-9]")
    );
    for every_pod in [json!({}), json!({"matchLabels": {}})] {
        let mut wide = web[0].clone();
        wide["spec"]["podSelector"] = every_pod;
        site.delete_app("web");
        kubectl(&site, "apply --server-side", &web[0]);
        kubectl(&site, "apply --server-side", &wide);
        assert_eq!(spec(), wide["spec"]);
        exits(0, &site, "apply", &web);
        exits(0, &site, "apply", &[wide.clone()]);
        assert_eq!(spec(), wide["spec"]);
        assert!(cnf.steered().contains(&lab::ip(2)));
    }
}

#[test]
fn what_kubectl_apply_set_is_taken_over_and_what_was_set_by_hand_stays() {
    let site = site();
    for (name, command) in [("client", "apply"), ("server", "apply --server-side")] {
        let plain = deployment(name, json!({"app": "web"}));
        let mut earlier = with(plain.clone(), json!({"metadata": {"labels": {"team": "a"}}, "spec": {"replicas": 2}}));
        earlier["spec"]["template"]["spec"]["containers"][0]["env"] = json!([{"name": "OLD", "value": "1"}]);
        for command in [command, "label by=hand", "annotate by=hand", "scale --replicas=5"] {
            kubectl(&site, command, &earlier);
        }
        let input = [plain];
        let changes = exits(1, &site, "diff", &input);
        says(&changes, &["- metadata.labels.team", "OLD"]);
        assert_eq!(changes.matches("\n    - ").count() + changes.matches("\n    ~ ").count(), 2, "{changes}");
        exits(0, &site, "apply", &input);
        let stored = site.get(&format!("/apis/apps/v1/namespaces/default/deployments/{name}")).unwrap();
        let (metadata, by_hand) = (&stored["metadata"], json!({"by": "hand"}));
        assert_eq!((&metadata["labels"], &metadata["annotations"]), (&by_hand, &by_hand));
        assert!(stored["spec"]["replicas"] == 5 && !stored["spec"].to_string().contains("OLD"));
        exits(0, &site, "diff", &input);
    }

    // The first is how an earlier release applied it.
    let secret = |keys: Value| with(object("Secret", "login"), json!({"stringData": keys}));
    kubectl(
        &site,
        "apply --server-side --field-manager=sdewan-sync-apply",
        &secret(json!({"a": "1", "b": "2", "c": "3"})),
    );
    for (kept, dropped) in [(json!({"a": "1", "b": "2"}), "c"), (json!({"a": "1"}), "b")] {
        let input = [secret(kept)];
        says(&exits(1, &site, "diff", &input), &[&format!("- data.{dropped}")]);
        exits(0, &site, "apply", &input);
        assert!(site.get("/api/v1/namespaces/default/secrets/login").unwrap()["data"][dropped].is_null());
    }
}

#[test]
fn a_group_is_what_was_applied_from_its_namespace_and_no_copy_of_that() {
    let site = site();
    ["a", "b", "named", "far"].iter().for_each(|name| site.namespace(name));
    let map = |namespace: &str, name| with(object("ConfigMap", name), json!({"metadata": {"namespace": namespace}}));
    let path = |namespace: &str, name: &str| format!("/api/v1/namespaces/{namespace}/configmaps/{name}");
    let marks =
        json!({"labels": {"sdewan.akraino.org/group": "web"}, "annotations": {"sdewan.akraino.org/order": "0"}});
    for namespace in ["a", "named", "far"] {
        let earlier = with(map(namespace, "earlier"), json!({"metadata": marks}));
        kubectl(&site, "apply --server-side --field-manager=sdewan-sync-apply", &earlier);
    }
    for team in ["b", "a"] {
        contexts(&site, &[team]);
        exits(0, &site, "apply --group=web", &[object("ConfigMap", "old"), object("ConfigMap", "kept")]);
    }
    let original = site.get(&path("a", "old")).unwrap()["metadata"].clone();
    let clone = with(original, json!({"name": "clone", "uid": null, "resourceVersion": null}));
    site.post("/api/v1/namespaces/a/configmaps", json!({"metadata": clone}));
    site.post("/api/v1/namespaces/a/configmaps", json!({"metadata": with(marks, json!({"name": "copy"}))}));
    exits(0, &site, "diff", &[object("ConfigMap", "old")]);
    exits(0, &site, "apply", &[object("ConfigMap", "old")]);

    let output = exits(0, &site, "apply --group=web --prune", &[object("ConfigMap", "kept"), map("named", "new")]);
    says(&output, &["ConfigMap far/earlier", "ConfigMap b/old", "-A takes them too"]);
    let left = || {
        let all = site.get("/api/v1/configmaps?labelSelector=sdewan.akraino.org/group").unwrap();
        let name = |it: &Value| format!("{}/{}", it["metadata"]["namespace"], it["metadata"]["name"]).replace('"', "");
        all["items"].as_array().unwrap().iter().map(name).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(left(), "a/clone a/copy a/kept b/kept b/old far/earlier named/new");
    site.cli(&["delete", "--group=web"]).succeeds();
    assert_eq!(left(), "a/clone a/copy b/kept b/old far/earlier");
    site.cli(&["delete", "--group=web", "-A"]).succeeds();
    assert_eq!(left(), "a/clone a/copy");
}

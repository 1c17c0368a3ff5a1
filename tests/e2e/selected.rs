//! Pods that wait with no label, because an application selects them.

use lab::{Site, app_path, until, until_it};
use serde_json::{Value, json};

use crate::{
    gates::opens,
    injection::{CONFIGURATION, SELECTED, WAIT, admit, gate, injecting, label, labelled},
    install::{run_as_installed_at, webhook_address},
};

fn of_app(name: &str) -> Value {
    labelled(json!({"app": name}))
}

/// `held`, `free` or `refused`.
fn fate(site: &Site, namespace: &str, pod: Value) -> &'static str {
    match gate(site, namespace, pod).as_deref() {
        Ok("steered") => "held",
        Ok(_) => "free",
        Err(refusal) if refusal.contains("failed calling webhook") => "refused",
        Err(refusal) => panic!("{refusal}"),
    }
}

#[test]
fn selected_pods_are_held_or_refused_and_no_other_until_release_and_again_afterwards() {
    let (site, address, controller) = injecting(&[]);
    let _cnf = site.cnf("cnf1");
    label(&site, "legacy", json!({WAIT: "false"}));
    site.namespace("plain");
    site.app_with("web", json!({"spec": {"appNamespace": null}}));
    let values: Vec<_> = (0..1024).map(|n| format!("{n:063}")).collect();
    let huge = ["a", "b", "c"].map(|key| json!({"key": key, "operator": "NotIn", "values": values}));
    site.app_with(
        "tenant/huge",
        json!({"spec": {"podSelector": {"matchLabels": {"app": "db"}, "matchExpressions": huge}}}),
    );
    site.reports("tenant/huge", "InSync");
    site.reports("web", "InSync");

    let on_host = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"hostNetwork": true}});
    let cases = [
        ("plain", of_app("web"), ["held", "refused"]),
        ("plain", of_app("other"), ["free", "free"]),
        ("plain", labelled(json!({"app": "web", WAIT: "false"})), ["free", "free"]),
        ("plain", labelled(json!({"app": "web", "sdewanPurpose": "cnf1"})), ["held", "refused"]),
        ("default", labelled(json!({"app": "web", "sdewanPurpose": "cnf1"})), ["free", "free"]),
        ("plain", on_host, ["free", "free"]),
        ("legacy", of_app("web"), ["free", "free"]),
        ("legacy", labelled(json!({WAIT: "true"})), ["held", "refused"]),
        ("kube-system", of_app("web"), ["free", "free"]),
        ("sdewan-system", of_app("web"), ["free", "free"]),
        ("tenant", of_app("db"), ["held", "refused"]),
        ("tenant", of_app("other"), ["free", "refused"]),
    ];
    let all_go_as = |column: usize| {
        for (namespace, pod, expected) in &cases {
            assert_eq!(fate(&site, namespace, pod.clone()), expected[column], "{namespace}: {pod}");
        }
    };
    all_go_as(0);
    drop(controller);
    all_go_as(1);

    let as_account = site.binary().env("KUBECONFIG", site.kubeconfig_of("sdewan-system", "sdewan-sync"));
    let release = || as_account.run(&["release", "--keep-rules"]);
    until_it("the Lease has run out", release, |ran| ran.success);
    until("no pod is refused", || {
        cases.iter().all(|(namespace, pod, _)| fate(&site, namespace, pod.clone()) == "free")
    });

    let _controller = run_as_installed_at(&site, address);
    site.reports("tenant/huge", "InSync");
    site.reports("web", "InSync");
    all_go_as(0);
}

#[test]
fn the_entries_follow_edits_and_an_application_that_has_none_is_not_in_sync() {
    let (site, _, _controller) = injecting(&[]);
    let _cnf = site.cnf("cnf1");
    site.app("web");
    site.reports("web", "InSync");

    // As AKS does. The entry keeps its name, so the controller does not write it again.
    let mut entry = site.get(SELECTED).unwrap()["webhooks"][0].take();
    let added = json!({"key": "control-plane", "operator": "NotIn", "values": ["true"]});
    entry["namespaceSelector"]["matchExpressions"].as_array_mut().unwrap().push(added);
    let edited = site.patch(SELECTED, json!({"webhooks": [entry]}));
    site.app("same");
    site.reports("same", "InSync");
    assert_eq!(site.get(SELECTED).unwrap(), edited);
    site.delete_app("same");

    site.patch(&app_path("web"), json!({"spec": {"podSelector": {"matchLabels": {"app": "other"}}}}));
    site.reports("web", "InSync");
    assert_eq!(["web", "other"].map(|app| fate(&site, "default", of_app(app))), ["free", "held"]);

    site.delete(SELECTED);
    assert!(site.reports("web", "NotHeld")["message"].to_string().contains("apply the chart"));
    site.post(SELECTED.rsplit_once('/').unwrap().0, json!({"metadata": {"name": "sdewan-sync-selected"}}));
    site.reports("web", "InSync");
    site.delete_app("web");
    until("the entry is gone", || site.get(SELECTED).unwrap()["webhooks"].is_null());
}

#[test]
fn a_pod_that_is_no_member_after_all_is_let_go_and_so_is_a_copy_that_opts_out() {
    let (site, _, _controller) = injecting(&[]);
    let _cnf = site.cnf("cnf1");
    site.node("core", json!({"wan": "no"}));
    site.app_with("web", json!({"spec": {"nodeSelector": {"matchLabels": {"wan": "yes"}}}}));
    site.app_with("early", json!({"spec": {"cnfPurpose": "absent", "podSelector": {"matchLabels": {"app": "early"}}}}));
    site.reports("web", "InSync");
    site.pod_with("elsewhere", 1, json!({"spec": {"nodeName": "core"}}));
    assert_eq!(opens(&site, "elsewhere", "Released"), format!("{},released", lab::ip(1)));

    until("its pods are held", || fate(&site, "default", of_app("early")) == "held");
    let injected = admit(&site, "default", of_app("early")).unwrap()["spec"].take();
    site.pod_with("copy", 2, json!({"metadata": {"labels": {"app": "early", WAIT: "false"}}, "spec": injected}));
    opens(&site, "copy", "Released");

    site.pod_with("stuck", 3, of_app("early"));
    let waiting = json!({"waiting": {"reason": "ImagePullBackOff"}});
    let status = json!({"name": "sdewan-wait", "image": "a", "imageID": "", "ready": false, "restartCount": 0, "state": waiting});
    site.pod_status("stuck", json!({"initContainerStatuses": [status]}));
    let output = site.cli(&["check"]).fails_with("webhook.imagePullSecrets");
    assert!(output.lines().any(|line| line.contains("CannotPullImage") && line.contains("default/stuck")), "{output}");
}

#[test]
fn a_dry_run_serves_no_webhook_and_writes_to_none() {
    let site = crate::install::bare_site();
    crate::install::install(&site, &[]).succeeds();
    site.serves_applications();
    site.app("web");
    let stored =
        || [CONFIGURATION, SELECTED, "/api/v1/namespaces/default/secrets/sdewan-sync-webhook"].map(|it| site.get(it));
    let before = stored();
    let controller = site.controller(&[
        "--dry-run",
        "--webhook-configuration=sdewan-sync",
        "--webhook-selected-configuration=sdewan-sync-selected",
        &format!("--webhook-bind-address={}", webhook_address()),
    ]);
    // A controller with a webhook turns ready only once it has written the certificate.
    until("it is ready", || controller.probe("/readyz") == Some(200));
    assert_eq!(stored(), before);
}

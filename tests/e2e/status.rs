//! What status and kubectl say, and the finalizer.

use lab::{app_path, ip, until};
use serde_json::json;

use crate::{explain::json_of, running, site};

#[test]
fn status_counts_the_members_and_says_why_others_are_left_out() {
    let (site, cnf, _controller) = running([1]);
    site.pod_with("host", 9, json!({"spec": {"hostNetwork": true}, "status": {"hostIP": ip(9)}}));
    site.pod_with("done", 8, json!({"status": {"phase": "Succeeded"}}));
    site.pod_with("six", 7, json!({"status": {"podIP": "fd00::7"}}));
    site.pod_with("dual", 2, json!({"status": {"podIP": "fd00::2", "podIPs": [{"ip": "fd00::2"}, {"ip": ip(2)}]}}));
    let status = site.status_says("web", r#""pods":"2/5""#);
    assert_eq!(cnf.steered(), [ip(1), ip(2)].into());
    assert_eq!(
        status["members"][0],
        json!({"namespace": "default", "name": "dual", "addresses": [ip(2)], "steered": true})
    );
    assert_eq!([0, 1, 2].map(|n| &status["excluded"][n]["reason"]), ["HostNetwork", "NoAddress", "Finished"]);
    let replica = json!({
        "name": cnf.pod, "address": cnf.address(), "ready": true, "state": "InSync", "cnfGeneration": "uci",
        "routes": {"table": 40, "nextHops": [{"device": "net1", "destinations": ["0.0.0.0/0"]}]},
    });
    assert_eq!((&status["replicas"], &status["appliedGeneration"]), (&json!([replica]), &json!(1)));

    site.kubectl(&["wait", "--for=condition=Ready", "sdewanapplication/web"]).succeeds();
    let table = site.kubectl(&["get", "sdewanapplications"]).succeeds();
    assert!(
        table
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
            .starts_with("NAME STATE CNF PODS ROUTED AGE ATTACHED web In Sync cnf1 2/4 True")
    );
    until("kubectl explains", || {
        site.kubectl(&["explain", "sdewanapplication.spec.podSelector"]).stdout.contains("selects every pod")
    });
}

#[test]
fn the_list_of_members_is_capped_and_the_counts_are_not() {
    let (site, _cnf, _controller) = running(0..120);
    let status = site.status("web");
    assert_eq!((status["members"].as_array().unwrap().len(), &status["steeredPods"]), (100, &json!(120)));
    assert!(site.cli(&["explain", "web-99"]).succeeds().contains("is steered."), "it sorts past the cap");
    let row = json_of(&site, &["status"])["items"][0].take();
    assert_eq!([&row["membersTruncated"], &row["memberPods"]], [&json!(true), &json!(120)]);
    assert_eq!(json_of(&site, &["explain", "--to=10.20.0.1"])["items"].as_array().unwrap().len(), 120);
}

#[test]
fn an_absent_application_is_said_to_be_absent_from_the_namespace_that_was_searched() {
    let site = site();
    for (flag, namespace, words) in [
        ("--timeout=30s", json!("default"), "in namespace default"),
        ("-n=shop", json!("shop"), "in namespace shop"),
        ("-A", json!(null), "in any namespace"),
    ] {
        let row = json_of(&site, &["status", "web", flag])["items"][0].take();
        assert!(row["state"] == "Absent" && row["namespace"] == namespace, "{row}");
        assert!(row["message"].to_string().contains(words), "{row}");
    }
}

#[test]
fn the_log_says_why_each_pod_left() {
    let (site, cnf, controller) = running(1..=6);
    let left = |pod: &str, cause: &str| {
        let is_it = |line: &str| line.contains(&format!("pod left pod=default/{pod} ")) && line.contains(cause);
        until(&format!("the log says of {pod} that {cause}"), || controller.log().lines().any(is_it));
    };
    site.label_pod("web-1", json!({"app": "other"}));
    left("web-1", "its labels changed");
    site.pod_status("web-2", json!({"phase": "Succeeded"}));
    left("web-2", "it finished");
    // A kubelet reports that a pod which is being deleted has finished, and only then lets it go.
    site.linger("web-3");
    site.pod_status("web-3", json!({"phase": "Failed"}));
    left("web-3", "it was deleted");
    site.label_pod("web-4", json!({"tier": "canary"}));
    let stable = json!({"matchExpressions": [{"key": "tier", "operator": "DoesNotExist"}]});
    site.patch(&app_path("web"), json!({"spec": {"podSelector": stable}}));
    left("web-4", "its application changed");
    cnf.steers([5, 6]);
    site.delete_app("web");
    left("web-5", "its application was deleted");
}

#[test]
fn a_new_resource_is_not_taken_for_ready_and_a_bad_one_holds_up_no_other() {
    let site = site();
    let _cnf = site.cnf("cnf1");
    site.app("empty");
    site.app_with("bad", json!({"spec": {"podSelector": null}}));
    assert_eq!(site.status("empty"), json!({"observedGeneration": -1, "state": "Unknown status"}));
    let _controller = site.controller(&[]);
    assert_eq!(site.reports("empty", "InSync")["pods"], "0/0");
    let status = site.reports("bad", "InvalidSpec");
    assert!(status["state"] == "Trying to apply" && status["message"].to_string().contains("spec.podSelector"));
    site.delete_app("bad");
}

#[test]
fn status_converges_while_others_keep_writing_the_resource() {
    let (site, _cnf, _controller) = running([1]);
    site.pod("web-2", 2);
    let mut edits = 0..;
    until("status counts the new pod", || {
        site.patch(&app_path("web"), json!({"metadata": {"annotations": {"edit": edits.next().unwrap().to_string()}}}));
        site.status("web")["pods"] == "2/2"
    });
}

#[test]
fn a_status_write_leaves_labels_with_the_tool_that_applied_them() {
    let site = site();
    let (_cnf, _controller) = (site.cnf("cnf1"), site.controller(&[]));
    let apply = |changes| {
        let manifest = lab::manifest_of_app("web", &changes).to_string();
        site.binary().run_with_input(&["apply", "-f", "-"], manifest.as_bytes()).succeeds()
    };
    apply(json!({}));
    apply(json!({"metadata": {"labels": null}, "spec": {"cnfPurpose": "cnf1"}}));
    assert!(site.get(&app_path("web")).unwrap()["metadata"]["labels"].is_null());
}

#[test]
fn no_rule_is_written_before_the_finalizer_is_on() {
    let site = site();
    let cnf = site.cnf("cnf1");
    site.pod("web-1", 1);
    site.app("web");
    let rule = json!({"apiGroups": ["batch.sdewan.akraino.org"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["sdewanapplications"]});
    let webhook = json!({
        "name": "down.example.com", "rules": [rule], "sideEffects": "None", "admissionReviewVersions": ["v1"],
        "clientConfig": {"url": format!("https://{}:1/", cnf.address())},
    });
    let webhooks = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    site.post(webhooks, json!({"metadata": {"name": "down"}, "webhooks": [webhook]}));
    until("the webhook is in force", || {
        !site.kubectl(&["annotate", "--dry-run=server", "sdewanapplication/web", "a=b"]).success
    });

    let _controller = site.controller(&[]);
    assert!(site.reports("web", "FinalizerRefused")["message"].to_string().contains("down.example.com"));
    cnf.rests();
    assert_eq!(cnf.writes(), 0);
    site.delete(&format!("{webhooks}/down"));
    cnf.steers([1]);
}

#[test]
fn deletion_waits_for_an_unreachable_replica_and_not_for_one_that_is_gone() {
    let (site, cnf, _controller) = running([1]);
    site.app("other");
    site.reports("other", "InSync");
    cnf.stop();
    site.delete(&app_path("web"));
    let status =
        site.status_says("web", &format!("hold them to be deleted. Replica {}: it cannot be reached", cnf.pod));
    assert_eq!(status["state"], "Being delete");
    cnf.resume();
    site.app_goes("web");
    cnf.stop();
    site.delete_pod(&cnf.pod);
    site.delete_app("other");
}

#[test]
fn deletion_waits_for_the_cnf_that_the_application_has_left_and_then_says_what_still_holds_it() {
    let (site, old, _controller) = running([1]);
    let _new = site.cnf("cnf2");
    old.stop();
    let finalizers = ["sdewan.akraino.org/steering", "example.com/theirs"];
    site.patch(&app_path("web"), json!({"metadata": {"finalizers": finalizers}, "spec": {"cnfPurpose": "cnf2"}}));
    site.reports("web", "InSync");
    site.delete(&app_path("web"));
    site.status_says("web", &format!("Replica {}: it cannot be reached", old.pod));
    old.resume();
    assert_eq!(site.status_says("web", "The rules are gone")["state"], "Being delete");
    assert!(old.steered().is_empty());
}

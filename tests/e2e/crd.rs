//! The CRD: what it refuses, and what happens when it is missing, deleted or replaced.

use lab::{
    Cluster, Site, app_path,
    cluster::{APPLICATIONS, CRD},
    manifest_of_app,
};
use reqwest::Method;
use serde_json::{Value, json};

use crate::{BINARY, destinations::goes, running, site};

/// The shape of upstream's: none of our fields in spec or status.
pub fn older_crd() -> Value {
    let (text, any) =
        (json!({"type": "string"}), json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}));
    let spec = json!({"type": "object", "properties": {"appNamespace": text, "podSelector": any}});
    let status = json!({"type": "object", "properties": {"state": text, "message": text}});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec, "status": status}}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "sdewanapplications.batch.sdewan.akraino.org"},
        "spec": {
            "group": "batch.sdewan.akraino.org",
            "scope": "Namespaced",
            "names": {"kind": "SdewanApplication", "plural": "sdewanapplications"},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}}],
        },
    })
}

#[test]
fn mistakes_are_refused_and_every_valid_selector_is_accepted() {
    let site = site();
    let create = |spec: &Value| {
        let path = APPLICATIONS.replace("/sdewanapp", "/namespaces/default/sdewanapp") + "?dryRun=All";
        site.request(Method::POST, &path, Some(&manifest_of_app("web", &json!({"spec": spec}))))
    };
    let expression = |key: &str, operator: &str, values: Value| json!({"podSelector": {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}});
    let longest_key =
        format!("{}/{}", ["a".repeat(63), "b".repeat(63), "c".repeat(63), "d".repeat(61)].join("."), "K".repeat(63));
    let many = |count| Value::from_iter((0..count).map(|n| (format!("example.com/key-{n}"), "V".repeat(63))));
    for valid in [
        json!({"appNamespace": "", "podSelector": {"matchLabels": {"app": "", "a_b.C": "x-Y_z.0", &longest_key: "1"}}}),
        json!({"podSelector": {"matchLabels": many(63)}}),
        expression(&longest_key, "NotIn", Value::from_iter((0..1024).map(|n| n.to_string()))),
        expression("tier", "In", json!([""])),
        expression("tier", "Exists", json!([])),
        expression("tier", "DoesNotExist", Value::Null),
    ] {
        assert_eq!(create(&valid).0, 201, "{}", create(&valid).1["message"]);
    }
    for (mistake, cause) in [
        (expression("tier", "in", json!(["a"])), "Unsupported value"),
        (expression("tier", "In", json!([])), "at least one value"),
        (expression("tier", "NotIn", Value::Null), "at least one value"),
        (expression("tier", "Exists", json!(["a"])), "take no values"),
        (expression("bad key", "Exists", Value::Null), "should match"),
        (json!({"podSelector": {"matchLabels": {"bad key": "a"}}}), "valid label key"),
        (json!({"podSelector": {"matchLabels": many(64)}}), "64"),
        (json!({"appNamespace": "Shop_1"}), "spec.appNamespace"),
        (json!({"namespaceSelector": {}}), "not both"),
        (json!({"network": "a/b/c"}), "spec.network"),
    ] {
        let (status, reply) = create(&mistake);
        assert!(status == 422 && reply["message"].to_string().contains(cause), "{mistake}: {reply}");
    }
}

#[test]
fn a_missing_crd_names_the_fix_and_the_controller_goes_on_once_it_is_there() {
    let site = Site::new(Cluster::shared_without_crd(), BINARY);
    let (cnf, controller) = (site.cnf("cnf1"), site.controller(&[]));
    controller.logs("sdewan-sync crd | kubectl apply");
    assert_eq!([controller.probe("/healthz"), controller.probe("/readyz")], [Some(200), Some(503)]);
    let crd = site.cli(&["crd"]).succeeds();
    site.program(lab::tools::tool("kubectl"))
        .run_with_input(&["apply", "--server-side", "-f", "-"], crd.as_bytes())
        .succeeds();
    site.serves_applications();
    site.pod("web-1", 1);
    site.app("web");
    cnf.steers([1]);
    assert_eq!(controller.probe("/readyz"), Some(200));
}

#[test]
fn deleting_the_crd_removes_no_rule() {
    let (site, cnf, controller) = running([1]);
    site.delete(CRD);
    controller.logs("is being deleted, so no rule is removed");
    // The deletion raises the application's generation, and no status is written meanwhile. The pod keeps its rule.
    let answer = site.cli(&["explain", "web-1"]).succeeds();
    assert!(answer.contains("Application default/web") && !answer.contains("is not steered"), "{answer}");
    controller.exports(r#"sdewan_removals_paused{cause="crd_deleting"} 1"#);
    site.patch(&app_path("web"), json!({"metadata": {"finalizers": null}}));
    controller.exports(r#"sdewan_removals_paused{cause="crd_missing"} 1"#);
    cnf.rests();
    cnf.never_dropped([1]);
}

#[test]
fn under_a_crd_that_hides_fields_only_the_last_good_copies_steer() {
    let (site, cnf, controller) = running([1, 2]);
    let spec = json!({"cnfPurpose": "cnf1", "destinations": ["10.20.0.0/16"]});
    site.patch(&app_path("web"), json!({"metadata": {"labels": null}, "spec": spec}));
    site.reports("web", "InSync");
    site.patch(CRD, older_crd());
    controller.exports(r#"sdewan_removals_paused{cause="crd_replaced"} 1"#);
    site.delete_pod("web-2");
    site.pod("web-3", 3);
    goes(&cnf, 3, [40, 40, 254]);
    goes(&cnf, 2, [40, 40, 254]);
    site.cli(&["check"]).fails_with("sdewan-sync crd | kubectl apply");
    assert!(site.cli(&["explain", "web-1"]).succeeds().contains("sdewan-sync crd | kubectl apply"));
    drop(controller);

    site.cli(&["release", "--keep-rules"]).fails_with("a write could erase its fields");
    let controller = site.controller(&[]);
    controller.logs("lacks this controller's fields");
    assert_eq!(controller.probe("/readyz"), Some(503));
    site.install_crd();
    goes(&cnf, 2, [254; 3]);
    site.status_says("web", r#""pods":"2/2""#);
    goes(&cnf, 1, [40, 40, 254]);
}

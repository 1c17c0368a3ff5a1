use clap::Parser;

use super::*;
use crate::api::{FILLED, WAIT_CONTAINER as NAME};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    settings: InitContainer,
}

fn pod(changes: Value) -> Value {
    let mut pod = json!({"metadata": {"generateName": "web-"}, "spec": {"containers": [{"name": "main"}]}});
    json_patch::merge(&mut pod, &changes);
    pod
}

/// The CNF's namespace is `default`.
fn in_namespace(namespace: &str) -> Circumstances<'_> {
    let is_cnf_namespace = namespace == "default";
    Circumstances { namespace, is_cnf_namespace, minimums: Some(Quantities::default()), go_ahead_key: "key" }
}

fn admit(circumstances: &Circumstances, flags: &[&str], pod: &Value) -> Result<Value, CannotWait> {
    let settings = Flags::parse_from([&["run", "--inject-pull-secrets=pull"], flags].concat()).settings;
    let (text, mut pod) = (pod.to_string(), pod.clone());
    let patch = serde_json::from_str::<Pod>(&text).unwrap().patch(&settings, circumstances)?;
    json_patch::patch(&mut pod, &serde_json::from_value::<json_patch::Patch>(patch.into()).unwrap()).unwrap();
    Ok(pod)
}

fn admitted_in(namespace: &str, pod: &Value) -> Value {
    admit(&in_namespace(namespace), &[], pod).unwrap()
}

fn admitted(pod: &Value) -> Value {
    admitted_in("shop", pod)
}

fn names<'a>(pod: &'a Value, list: &str) -> Vec<&'a str> {
    pod["spec"][list].as_array().into_iter().flatten().map(|item| item["name"].as_str().unwrap()).collect()
}

#[test]
fn the_init_container_goes_first_and_all_else_stays() {
    let before = pod(json!({"spec": {
        "fieldOfTheFuture": {"a": 1},
        "initContainers": [{"name": "fetch", "alsoNew": true}],
        "readinessGates": [{"conditionType": "other"}],
        "volumes": [{"name": "data"}],
        "imagePullSecrets": [{"name": "own"}],
    }}));
    let mut after = admitted(&before);
    let mut take = |list: &str, index| after["spec"][list].as_array_mut().unwrap().remove(index);
    assert_eq!(take("initContainers", 0)["args"], json!(["wait", "--file=/etc/sdewan/steered", "--timeout=never"]));
    assert_eq!(take("readinessGates", 1)["conditionType"], api::STEERED);
    assert_eq!(take("volumes", 1)["name"], NAME);
    assert_eq!(take("imagePullSecrets", 1)["name"], "pull");
    assert_eq!(after, before);
}

#[test]
fn a_second_pass_adds_nothing_and_puts_ours_back_in_front() {
    let mut once = admitted(&pod(json!({})));
    assert_eq!(admitted(&once), once);
    once["spec"]["initContainers"].as_array_mut().unwrap().insert(0, json!({"name": "proxy"}));
    assert_eq!(names(&admitted(&once), "initContainers"), [NAME, "proxy"]);
}

#[test]
fn a_copy_loses_the_annotation_that_let_the_original_start() {
    let copy = pod(json!({"metadata": {"annotations": {api::STEERED: "any,released", "kept": "yes"}}}));
    assert_eq!(admitted(&copy)["metadata"]["annotations"], json!({"kept": "yes"}));
}

#[test]
fn exempt_pods_are_not_changed() {
    for changes in [
        json!({"metadata": {"labels": {"sdewan.akraino.org/wait": "false"}}}),
        json!({"metadata": {"labels": {"sdewan.akraino.org/wait": "false", "sdewanPurpose": "cnf1"}}}),
        json!({"metadata": {"labels": {"app.kubernetes.io/name": "sdewan-sync"}}}),
        json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "1"}}}),
        json!({"spec": {"hostNetwork": true}}),
    ] {
        assert_eq!(admitted(&pod(changes.clone())), pod(changes));
    }
    assert_eq!(admitted_in("kube-system", &pod(json!({}))), pod(json!({})));
}

#[test]
fn a_pod_with_a_purpose_is_a_cnfs_only_in_a_cnf_namespace() {
    let mut cnf = pod(json!({"metadata": {"labels": {api::PURPOSE_LABEL: "cnf1"}}}));
    assert_eq!(names(&admitted_in("shop", &cnf), "initContainers"), [NAME]);
    let once = admitted_in("default", &cnf);
    cnf["spec"]["readinessGates"] = json!([{"conditionType": FILLED}]);
    assert_eq!([&once, &admitted_in("default", &once)], [&cnf; 2]);
}

/// Each of `sizes` is `REQUESTS/LIMITS`, and each of those is `CPU MEMORY`, with `-` for none.
fn resources(sizes: &str) -> Value {
    let quantities = |text: &str| {
        let named = ["cpu", "memory"].into_iter().zip(text.split(' ')).filter(|(_, quantity)| *quantity != "-");
        Value::from_iter(named)
    };
    let parts = ["requests", "limits"].into_iter().zip(sizes.split('/'));
    parts.filter(|(_, text)| !text.is_empty()).map(|(part, text)| (part, quantities(text))).collect()
}

fn size_beside(containers: &[&str], minimums: Option<&str>) -> Value {
    let containers = containers.iter().map(|sizes| json!({"name": sizes, "resources": resources(sizes)}));
    let minimums = minimums.map(|it| serde_json::from_value(resources(it)["requests"].take()).unwrap());
    let pod = pod(json!({"spec": {"containers": Value::from_iter(containers)}}));
    let mut pod = admit(&Circumstances { minimums, ..in_namespace("shop") }, &[], &pod).unwrap();
    pod["spec"]["initContainers"][0]["resources"].take()
}

#[test]
fn the_size_is_small_and_fits_the_qos_class_and_the_limit_ranges() {
    for (why, containers, minimums, expected) in [
        ("best effort", &[""][..], Some("- -"), ""),
        ("burstable", &["1 1Gi"], Some("- -"), "50m 32Mi"),
        ("only memory is limited", &["1 1Gi/- 2Gi"], Some("- -"), "50m 32Mi/- 32Mi"),
        ("guaranteed", &["2 1G/2 1G"], Some("- -"), "50m 32Mi/50m 32Mi"),
        ("a later container has a size", &["", "1 1Gi/1 1Gi"], Some("- -"), "50m 32Mi/50m 32Mi"),
        ("a smaller pod is charged no more", &["10m 16Mi/0.02 1Gi"], Some("- -"), "10m 16Mi/0.02 32Mi"),
        ("a minimum", &["1 1Gi/1 1Gi"], Some("100m 6e7"), "100m 6e7/100m 6e7"),
        ("a low minimum", &["1 1Gi/1 1Gi"], Some("1m 4Mi"), "50m 32Mi/50m 32Mi"),
        ("LimitRanges cannot be read", &["1 1Gi/2 2Gi", "3 3Gi"], None, "1 1Gi/2 2Gi"),
    ] {
        assert_eq!(size_beside(containers, minimums), resources(expected), "{why}");
    }
}

#[test]
fn devices_are_left_out_and_a_later_webhooks_resize_is_followed() {
    let size = json!({"limits": {"ephemeral-storage": "2Gi", "example.com/gpu": "1"}, "claims": [{"name": "nic"}]});
    let mut once = admitted(&pod(json!({"spec": {"containers": [{"name": "main", "resources": size}]}})));
    assert_eq!(once["spec"]["initContainers"][0]["resources"], json!({"limits": {"ephemeral-storage": "2Gi"}}));
    once["spec"]["containers"][0]["resources"] = resources("1 1Gi/1 1Gi");
    assert_eq!(admitted(&once)["spec"]["initContainers"][0]["resources"], resources("50m 32Mi/50m 32Mi"));
}

#[test]
fn a_user_is_named_wherever_the_pods_containers_name_one() {
    for (of_pod, of_containers, expected) in [
        (None, [None, None], None),
        (Some(1000), [None, None], None),
        (Some(0), [None, None], Some(65532)),
        (None, [Some(1500), Some(1600)], Some(1500)),
        (Some(1000), [Some(0), Some(1600)], Some(1600)),
        (None, [None, Some(0)], Some(65532)),
    ] {
        let containers = of_containers.map(|id| json!({"name": "a", "securityContext": {"runAsUser": id}}));
        let pod = admitted(&pod(json!({"spec": {"securityContext": {"runAsUser": of_pod}, "containers": containers}})));
        let named = pod["spec"]["initContainers"][0]["securityContext"]["runAsUser"].as_i64();
        assert_eq!(named, expected, "{of_pod:?} {of_containers:?}");
    }
}

#[test]
fn the_flags_set_the_resources_and_amend_the_security_context() {
    let context = r#"--inject-security-context={"runAsUser": 7, "seccompProfile": null}"#;
    let flags = [r#"--inject-resources={"limits": {"cpu": "1"}}"#, context];
    let pod = admit(&in_namespace("shop"), &flags, &pod(json!({}))).unwrap();
    let Value::Object(context) = &pod["spec"]["initContainers"][0]["securityContext"] else { panic!("{pod}") };
    assert_eq!(pod["spec"]["initContainers"][0]["resources"], resources("/1 -"));
    assert_eq!((&context["runAsUser"], &context["runAsNonRoot"]), (&json!(7), &json!(true)));
    assert!(!context.contains_key("seccompProfile"));
}

#[test]
fn a_windows_pod_is_refused_with_the_label_that_opts_it_out() {
    let affinity = |systems: &[&str]| {
        let term = |os| json!({"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": [os]}]});
        let required = json!({"nodeSelectorTerms": Value::from_iter(systems.iter().map(term))});
        json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}})
    };
    for (spec, is_refused) in [
        (json!({"os": {"name": "windows"}}), true),
        (json!({"nodeSelector": {"kubernetes.io/os": "windows"}}), true),
        (affinity(&["windows"]), true),
        (affinity(&["windows", "linux"]), false),
        (json!({"os": {"name": "linux"}}), false),
    ] {
        let refusal = admit(&in_namespace("shop"), &[], &pod(json!({"spec": spec}))).err();
        assert_eq!(refusal.is_some_and(|it| it.to_string().contains("akraino.org/wait=false")), is_refused, "{spec}");
    }
}

#[test]
fn names_that_the_pod_uses_are_avoided() {
    let once = admitted(&pod(json!({"spec": {"containers": [{"name": NAME}], "volumes": [{"name": NAME}]}})));
    assert_eq!(names(&once, "initContainers"), ["sdewan-wait-2"]);
    assert_eq!(once["spec"]["initContainers"][0]["volumeMounts"][0]["name"], names(&once, "volumes")[1]);
    assert_eq!(admitted(&once), once);
}

#[test]
fn a_wait_written_by_hand_is_enough_only_if_nothing_runs_before_it() {
    let volumes = admitted(&pod(json!({})))["spec"]["volumes"].take();
    let waits =
        json!({"name": "own", "command": ["/sdewan-sync", "wait", "--", "app"], "volumeMounts": [{"name": NAME}]});
    let (plain, mut hooked) = (json!({"name": "plain"}), waits.clone());
    hooked["lifecycle"] = json!({"postStart": {}});
    for (spec, is_enough) in [
        (json!({"initContainers": [waits, plain]}), true),
        (json!({"containers": [waits]}), true),
        (json!({"initContainers": [plain, waits]}), false),
        (json!({"initContainers": [plain], "containers": [waits]}), false),
        (json!({"containers": [waits, plain]}), false),
        (json!({"containers": [hooked]}), false),
    ] {
        let mut pod = pod(json!({"spec": spec}));
        pod["spec"]["volumes"] = volumes.clone();
        let after = admitted(&pod);
        assert_eq!(names(&after, "initContainers").contains(&NAME), !is_enough, "{spec}");
        assert_eq!(after["spec"]["readinessGates"], json!([{"conditionType": api::STEERED}]));
    }
}

#[test]
fn the_go_aheads_key_goes_only_where_it_is_left_blank() {
    let (name, other) = (go_ahead::KEY_VARIABLE, json!({"name": "BLANK"}));
    let (blank, filled) = (json!({"name": name}), json!({"name": name, "value": "key"}));
    let own = [json!({"name": name, "value": "own"}), json!({"name": name, "valueFrom": {}})];
    for (before, after) in [(&blank, &filled), (&own[0], &own[0]), (&own[1], &own[1])] {
        let containers = json!([{"name": "first"}, {"name": "second", "env": [other, before]}]);
        let spec = &admitted(&pod(json!({"spec": {"initContainers": containers, "containers": containers}})))["spec"];
        assert_eq!(spec["initContainers"][0]["env"][2], filled);
        assert_eq!([&spec["initContainers"][2]["env"], &spec["containers"][1]["env"]], [&json!([other, after]); 2]);
    }
}

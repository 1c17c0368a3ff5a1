use super::*;

fn pod(changes: Value) -> Value {
    let mut pod = json!({"metadata": {"generateName": "web-"}, "spec": {"containers": [{"name": "main"}]}});
    json_patch::merge(&mut pod, &changes);
    pod
}

fn admitted_in(namespace: &str, pod: &Value) -> Value {
    let settings = InitContainer {
        inject_image: "example/sync:1".into(),
        inject_pull_policy: "IfNotPresent".into(),
        inject_pull_secrets: vec!["pull".into()],
        inject_timeout: "never".into(),
    };
    let (text, mut pod) = (pod.to_string(), pod.clone());
    let additions = serde_json::from_str::<Pod>(&text).unwrap().additions(namespace, &settings, "key");
    json_patch::patch(&mut pod, &serde_json::from_value::<json_patch::Patch>(additions.into()).unwrap()).unwrap();
    pod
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
fn adding_twice_adds_nothing_even_behind_another_webhooks_container() {
    let mut once = admitted(&pod(json!({})));
    assert_eq!(admitted(&once), once);
    once["spec"]["initContainers"].as_array_mut().unwrap().insert(0, json!({"name": "proxy"}));
    assert_eq!(admitted(&once), once);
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
fn a_cnfs_pod_gets_its_own_gate_and_nothing_else() {
    let mut cnf = pod(json!({"metadata": {"labels": {api::PURPOSE_LABEL: "cnf1"}}}));
    let once = admitted(&cnf);
    cnf["spec"]["readinessGates"] = json!([{"conditionType": FILLED}]);
    assert_eq!([&once, &admitted(&once)], [&cnf; 2]);
}

#[test]
fn resources_are_the_first_containers_without_its_devices() {
    let resources = |first: Value| {
        let pod = pod(json!({"spec": {"containers": [{"name": "main", "resources": first}, {"name": "other"}]}}));
        admitted(&pod)["spec"]["initContainers"][0]["resources"].take()
    };
    let plain = json!({"requests": {"cpu": "1"}, "limits": {"memory": "1Gi", "ephemeral-storage": "2Gi"}});
    let mut with_devices = plain.clone();
    with_devices["limits"]["example.com/gpu"] = "1".into();
    with_devices["claims"] = json!([{"name": "nic"}]);
    assert_eq!(resources(with_devices), plain);
    assert_eq!(resources(json!({})), json!({}));
}

#[test]
fn a_user_is_named_only_in_a_pod_that_runs_as_root() {
    let user = |id: u32| {
        let mut pod = admitted(&pod(json!({"spec": {"securityContext": {"runAsUser": id}}})));
        pod["spec"]["initContainers"][0]["securityContext"]["runAsUser"].take()
    };
    assert_eq!([0, 1000].map(user), [json!(USER), Value::Null]);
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

#[test]
fn a_timeout_that_wait_would_refuse_is_refused() {
    assert_eq!(
        ["never", "30", "5m", "0", "-1s", "soon"].map(|it| timeout(it).is_ok()),
        [true, true, true, false, false, false]
    );
}

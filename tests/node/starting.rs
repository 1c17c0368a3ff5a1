//! Where a pod's packets go, from its first instruction to its last.

use std::thread;

use lab::{
    cnf::{MAIN_TABLE, WAN_TABLE},
    manifest_of_app,
    node::{APPLICATIONS, Edge, WAIT, has_condition, traffic::FAR as FAR_RANGE},
    until, until_it,
};
use reqwest::Method;
use serde_json::{Value, json};

use crate::{CONTROLLERS, ENDLESS, FAR, PODS, all_in_sync, on_the_node, tables};

/// The kubelet reports the address only after the hook, so a pod that does not wait is sure to leak.
fn with_slow_hook(mut pod: Value) -> Value {
    pod["spec"]["containers"][0]["lifecycle"] = json!({"postStart": {"sleep": {"seconds": 1}}});
    pod
}

/// Starts twenty pods, ten at a time, while `trouble` runs. Returns how often one was refused.
fn start_twenty_during(edge: &Edge, batch: &str, trouble: impl FnOnce() + Send) -> u32 {
    let mut refusals = 0;
    thread::scope(|scope| {
        scope.spawn(trouble);
        for ten in [0..10, 10..20] {
            let names: Vec<_> = ten.map(|n| format!("selected-{batch}-{n}")).collect();
            for name in &names {
                let pod = Edge::sender(name, 50, FAR, json!({}));
                let create = || edge.request(Method::POST, PODS, Some(&pod)).inspect_err(|_| refusals += 1);
                let _ = until_it("the pod is admitted", create, Result::is_ok);
            }
            names.iter().for_each(|name| edge.hears_from(name));
        }
    });
    refusals
}

/// Moves the node's route to the new replica the moment that it is ready.
fn roll_the_cnf(edge: &Edge) {
    let old = edge.ready_cnf();
    edge.shell("kubectl rollout restart deployment/cnf1");
    until("the new replica is ready", || {
        let new = edge.ready_cnf().filter(|new| Some(new) != old.as_ref());
        new.inspect(|new| drop(edge.shell(&format!("ip route replace {FAR_RANGE} via {new}")))).is_some()
    });
}

#[test]
fn no_packet_of_a_selected_pod_leaks_through_starts_a_rollout_an_upgrade_and_kills() {
    on_the_node(|edge| {
        let opted_out = json!({"metadata": {"labels": {WAIT: "false"}}});
        edge.create("shop", with_slow_hook(Edge::sender("plain", ENDLESS, FAR, opted_out)));
        for name in ["selected-steady-1", "selected-steady-2", "selected-steady-3"] {
            edge.create("shop", with_slow_hook(Edge::sender(name, ENDLESS, FAR, json!({}))));
            edge.hears_from(name);
        }
        until("the plain pod leaks, and is then steered", || tables(edge, "plain") == [WAN_TABLE, MAIN_TABLE]);
        edge.delete(&format!("{PODS}/plain"));

        let certificate =
            || edge.get("/api/v1/namespaces/sdewan-system/secrets/sdewan-sync-webhook").unwrap()["data"].take();
        let before = certificate();
        assert_eq!(start_twenty_during(edge, "calm", || ()), 0);
        assert_eq!(start_twenty_during(edge, "rollout", || roll_the_cnf(edge)), 0);
        let upgrade = || {
            edge.helm("upgrade", "--reuse-values --set=checkInterval=20s");
            until("the old pod is gone", || edge.list(CONTROLLERS).len() == 1);
        };
        assert_eq!(start_twenty_during(edge, "upgrade", upgrade), 0);
        start_twenty_during(edge, "kill", || edge.kill_container(CONTROLLERS));
        start_twenty_during(edge, "again", || edge.kill_container(CONTROLLERS));
        assert!(certificate() == before, "the webhook's certificate changed");

        let (steered, astray): (Vec<_>, Vec<_>) =
            edge.packets("selected").into_iter().partition(|it| it.table == WAN_TABLE);
        assert!(astray.is_empty(), "{} packets went astray, first {:?}", astray.len(), astray[0]);
        // A CNF's rollout can lose a few, but the first packets are the ones that would leak.
        let first_packets = steered.iter().filter(|packet| packet.number == 0).count();
        assert!(first_packets >= 100, "only {first_packets} pods' first packets arrived");
        eprintln!("{} packets of 103 pods were steered, {first_packets} first ones among them", steered.len());
    });
}

#[test]
fn a_labelled_pod_that_nothing_selects_waits_and_says_why_until_it_is_selected() {
    on_the_node(|edge| {
        edge.create(
            "shop",
            Edge::sender("stray", 50, FAR, json!({"metadata": {"labels": {"app": "typo", WAIT: "true"}}})),
        );
        for command in ["kubectl logs -n shop stray -c sdewan-wait", "kubectl describe pod -n shop stray"] {
            let is_helpful =
                |it: &String| it.contains("SdewanApplication selects") && it.contains("sdewan.akraino.org/wait");
            until_it(command, || edge.run("sh", &["-c", command]).stdout, is_helpful);
        }
        assert!(edge.packets("stray").is_empty());
        edge.patch(&format!("{PODS}/stray"), json!({"metadata": {"labels": {"app": "web"}}}));
        edge.hears_from("stray");
        assert_eq!(tables(edge, "stray"), [WAN_TABLE]);
    });
}

#[test]
fn a_copy_runs_our_container_first_and_in_little_room_unless_it_opts_out() {
    on_the_node(|edge| {
        let copy_of = |name: &str| {
            let mut pod = Edge::sender(name, 50, FAR, json!({}));
            pod["spec"]["containers"][0]["resources"] = json!({"limits": {"cpu": "500m", "memory": "256Mi"}});
            edge.request(Method::POST, &format!("{PODS}?dryRun=All"), Some(&pod)).unwrap()
        };
        // As a restore or a later webhook does. The kubelet reports no address while this container runs.
        let mut restored = copy_of("restored");
        let mut ahead = Edge::sender("restored-ahead", 50, FAR, json!({}))["spec"]["containers"][0].take();
        ahead["name"] = "ahead".into();
        ahead["resources"] = restored["spec"]["containers"][0]["resources"].clone();
        restored["spec"]["initContainers"].as_array_mut().unwrap().insert(0, ahead);
        edge.create("shop", restored);

        let mut debug = copy_of("debug");
        debug["metadata"]["labels"] = json!({WAIT: "false"});
        debug["spec"]["containers"][0]["args"][2] = ENDLESS.to_string().into();
        edge.create("shop", debug);

        edge.hears_from("restored");
        assert_eq!((tables(edge, "restored"), edge.packets("restored-ahead")[0].number), (vec![WAN_TABLE], 0));
        let pod = edge.get(&format!("{PODS}/restored")).unwrap();
        assert_eq!(pod["spec"]["initContainers"][0]["resources"]["limits"], json!({"cpu": "50m", "memory": "32Mi"}));
        assert_eq!(pod["status"]["qosClass"], "Guaranteed");
        until("the copy that opted out is ready", || {
            has_condition(&edge.get(&format!("{PODS}/debug")).unwrap(), "Ready")
        });
    });
}

#[test]
fn a_pod_waits_for_a_faulty_application_and_one_that_is_no_member_after_all_starts() {
    on_the_node(|edge| {
        let apply = |name: &str, spec: Value| {
            let mut application = manifest_of_app(name, &json!({"spec": spec}));
            application["spec"]["appNamespace"] = "shop".into();
            edge.post(APPLICATIONS, application);
        };
        apply(
            "elsewhere",
            json!({"podSelector": {"matchLabels": {"app": "db"}}, "nodeSelector": {"matchLabels": {"wan": "yes"}}}),
        );
        all_in_sync(edge);
        apply("faulty", json!({"routingTable": 7}));
        edge.create("shop", Edge::sender("held", 50, FAR, json!({})));
        edge.create("shop", Edge::sender("no-member", 50, FAR, json!({"metadata": {"labels": {"app": "db"}}})));
        edge.hears_from("no-member");
        let pod = |name: &str| edge.get(&format!("{PODS}/{name}")).unwrap().to_string();
        assert!(pod("no-member").contains("sdewan-wait"));
        until("the other says why it waits", || pod("held").contains("TableNotAllowed"));
        assert!(edge.packets("held").is_empty());

        edge.shell("kubectl delete sdewanapplications faulty elsewhere");
        edge.hears_from("held");
        assert_eq!(tables(edge, "held"), [WAN_TABLE]);
    });
}

#[test]
fn wait_in_front_of_the_command_needs_no_init_container() {
    on_the_node(|edge| {
        edge.create("shop", Edge::wrapped_in_wait(Edge::sender("wrapped", 50, FAR, json!({}))));
        edge.hears_from("wrapped");
        assert!(edge.get(&format!("{PODS}/wrapped")).unwrap()["spec"]["initContainers"].is_null());
        assert_eq!((tables(edge, "wrapped"), edge.packets("wrapped")[0].number), (vec![WAN_TABLE], 0));
    });
}

#[test]
fn the_go_ahead_starts_a_pod_whose_file_the_kubelet_has_not_written() {
    on_the_node(|edge| {
        let mut pod = Edge::taking_go_ahead(Edge::wrapped_in_wait(Edge::sender("prompt", 50, FAR, json!({}))));
        pod["spec"]["containers"][0]["command"][2] = "--file=/never".into();
        edge.create("shop", pod);
        edge.hears_from("prompt");
        assert_eq!((tables(edge, "prompt"), edge.packets("prompt")[0].number), (vec![WAN_TABLE], 0));
    });
}

#[test]
fn a_deleted_pod_is_steered_to_its_end_unless_it_is_forced_out() {
    on_the_node(|edge| {
        for name in ["graceful", "forced"] {
            edge.create(
                "shop",
                Edge::sender(name, ENDLESS, FAR, json!({"spec": {"terminationGracePeriodSeconds": 3}})),
            );
            edge.hears_from(name);
        }
        edge.delete(&format!("{PODS}/graceful"));
        edge.delete(&format!("{PODS}/forced?gracePeriodSeconds=0"));
        until("the forced pod leaks", || tables(edge, "forced") == [WAN_TABLE, MAIN_TABLE]);
        until("the other has ended", || edge.get(&format!("{PODS}/graceful")).is_none());
        assert_eq!(tables(edge, "graceful"), [WAN_TABLE]);
    });
}

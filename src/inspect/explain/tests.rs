use lab::{ip, manifest_of_pod};
use serde_json::{Value, json};

use super::*;
use crate::{inspect::projected, text::joined};

/// `default/web-1`, on node `a`, whose label `role` is as given if it can be read.
fn subject(changes: Value, role: Option<&str>) -> Subject {
    let mut manifest = manifest_of_pod("web-1", 1, &json!({"spec": {"nodeName": "a"}}));
    json_patch::merge(&mut manifest, &changes);
    let (key, pod) = projected(serde_json::from_value(manifest).unwrap());
    let node_labels = role.map(|role| Labels::new(&[("role".into(), role.into())].into()));
    Subject { key, pod, namespace_labels: Some(Labels::default()), node_labels }
}

fn answer(subject: &Subject, applications: &[(&str, Value)], absence: Option<&str>) -> Explanation {
    let applications = applications.iter().map(|(name, changes)| Reported::example(name, changes)).collect();
    explain(subject, &applications, absence, Vec::new())
}

fn of_web(applications: &[(&str, Value)]) -> Explanation {
    answer(&subject(json!({}), Some("edge")), applications, None)
}

fn status(ready: &str, routed: &str, replica: Value) -> Value {
    let state = if ready == "InSync" { "In Sync" } else { "Trying to apply" };
    json!({"status": {"state": state, "conditions": Reported::conditions(ready, routed), "replicas": Reported::replicas(replica)}})
}

#[test]
fn a_miss_names_what_differs() {
    let nodes = json!({"spec": {"nodeSelector": {"matchLabels": {"role": "edge"}}}, "status": {"members": []}});
    let namespaces = json!({"spec": {"appNamespace": null, "namespaceSelector": {"matchLabels": {"wan": "on"}}}});
    for (pod, role, application, words) in [
        (json!({"metadata": {"labels": {"app": "wbe"}}}), None, json!({}), "app=web, but the pod has app=wbe"),
        (json!({"metadata": {"namespace": "shop"}}), None, json!({}), "but the pod is in shop"),
        (json!({}), None, namespaces, "wan=on, but namespace default has no label wan"),
        (json!({}), Some("core"), nodes.clone(), "role=edge, but node a has role=core"),
        (json!({}), None, nodes.clone(), "labels of node a, which could not be read"),
        (json!({"spec": {"nodeName": null}}), None, nodes, "has no node yet"),
        (json!({}), None, json!({"spec": {"podSelector": null}}), "spec.podSelector is missing"),
    ] {
        let answer = answer(&subject(pod, role), &[("web", application)], None);
        assert!(!answer.steered && answer.applications.is_empty(), "{words}");
        assert!(answer.nearest[0].message.contains(words), "{}", answer.nearest[0].message);
    }
}

#[test]
fn a_node_that_may_not_be_read_matches_if_status_lists_the_pod() {
    let application = [("web", json!({"spec": {"nodeSelector": {"matchLabels": {"role": "edge"}}}}))];
    let steered =
        [Some("edge"), None, Some("core")].map(|role| answer(&subject(json!({}), role), &application, None).steered);
    assert_eq!(steered, [true, true, false]);
}

#[test]
fn the_verdict_is_that_of_status_and_of_where_packets_go() {
    let lacking = |mut application: Value| {
        let member = json!({"namespace": "default", "name": "web-1", "addresses": [ip(1)], "steered": false, "missingOn": ["cnf1-a"]});
        application["status"]["members"] = json!([member]);
        application
    };
    let unlisted = |members: u32| {
        let other = json!({"namespace": "default", "name": "web-0", "addresses": [], "steered": true});
        json!({"status": {"memberPods": members, "members": [other]}})
    };
    let overridden = |sources: &[&str]| {
        let rules =
            Value::from_iter(sources.iter().map(|source| json!({"name": "", "source": source, "table": "main"})));
        status("InSync", "Routed", json!({"notes": [{"reason": "Overridden", "message": "", "rules": rules}]}))
    };
    let failing = json!({"state": "Failing"});
    let released = json!({"status": {"state": "Unknown status", "policy": null, "conditions": Reported::conditions("NoController", "")}});
    for (application, reason, on_replica) in [
        (json!({}), "Steered", Some(true)),
        (json!({"metadata": {"generation": 2}}), "Waiting", None),
        (released, "NoController", None),
        (unlisted(1), "Waiting", None),
        (unlisted(500), "Steered", Some(true)),
        (lacking(status("Syncing", "Routed", json!({"state": "Syncing"}))), "Syncing", Some(false)),
        (lacking(status("Unreachable", "RoutesUnknown", failing.clone())), "Unreachable", None),
        (status("BadReply", "Routed", failing), "Steered", Some(true)),
        (status("NoReadyReplica", "RoutesUnknown", json!({"ready": false})), "NoReadyReplica", Some(true)),
        (status("TableNotAllowed", "Routed", json!({})), "TableNotAllowed", Some(true)),
        (status("InSync", "RoutesUnknown", json!({})), "Steered", Some(true)),
        (status("InSync", "NoRoute", json!({})), "NoRoute", Some(true)),
        (overridden(&["10.244.0.2/32", "10.244.0.0/16"]), "Overridden", Some(true)),
        (overridden(&["10.244.0.2/32"; api::LISTED_RULES]), "Overridden", Some(true)),
        (overridden(&["10.244.0.2/32"]), "Steered", Some(true)),
    ] {
        let answer = of_web(&[("web", application.clone())]);
        let finding = &answer.applications[0];
        let seen = (answer.steered, &*finding.reason, finding.replicas.first().and_then(|replica| replica.steered));
        assert_eq!(seen, (reason == "Steered", reason, on_replica), "{application}");
    }
}

#[test]
fn with_no_controller_it_cannot_know_and_does_not_wait() {
    for application in [json!({}), json!({"metadata": {"generation": 2}})] {
        let answer = answer(&subject(json!({}), None), &[("web", application)], Some("None since noon."));
        assert!(!answer.steered && !answer.is_pending() && answer.notes == ["None since noon."]);
        assert!(answer.applications[0].replicas.iter().all(|replica| replica.steered.is_none()));
    }
}

#[test]
fn applications_add_up_and_the_loser_names_the_winner() {
    let with = |spec: Value| json!({"spec": spec});
    let video = json!({"destinations": ["10.20.0.0/16"], "routingTable": 2});
    let mut tenant = with(video.clone());
    tenant["spec"]["appNamespace"] = "default".into();
    tenant["status"] = status("InSync", "NoRoute", json!({}))["status"].take();
    let mut refused = with(video.clone());
    refused["status"] = status("TableNotAllowed", "Routed", json!({}))["status"].take();
    for (other, paths, losers, steered) in [
        (("video", with(video)), "10.20.0.0/16:2 all:40", "web<default/video", true),
        (("video", with(json!({"excludedDestinations": ["10.0.0.0/8"]}))), "all:40", "", true),
        (("tenant/video", tenant), "all:40", "video<default/web", true),
        (("video", refused), "all:40", "", false),
    ] {
        let answer = of_web(&[("web", json!({})), other]);
        let lost =
            answer.applications.iter().flat_map(|it| it.loses_to.iter().map(|winner| format!("{}<{winner}", it.name)));
        assert_eq!(joined(answer.paths.iter().map(|it| format!("{}:{}", it.destination, it.table)), " "), paths);
        assert_eq!((&*joined(lost, " "), answer.steered), (losers, steered));
    }
}

#[test]
fn someone_elses_record_is_named_once_even_for_a_pod_that_nothing_selects() {
    let record = |name, source| json!({"name": name, "source": source, "table": "40"});
    let records = json!({"otherRecords": [record("printers", "10.244.0.1/32"), record("elsewhere", "10.245.0.0/16")]});
    let application = status("InSync", "Routed", records);
    let stranger = subject(json!({"metadata": {"labels": {"app": "printer"}}}), None);
    let answer = answer(&stranger, &[("one", application.clone()), ("two", application)], None);
    let expected = json!([{
        "cnf": "default/cnf1", "name": "printers", "source": ip(1), "destination": null, "table": "40", "replicas": ["cnf1-a"],
    }]);
    assert_eq!((answer.steered, json!(answer.other_records)), (false, expected));
}

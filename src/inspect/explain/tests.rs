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
    Subject { key, pod, owners: Vec::new(), namespace_labels: Some(Labels::default()), node_labels }
}

fn answer(subject: &Subject, applications: &[(&str, Value)], absence: Option<&str>) -> Explanation {
    answer_to(subject, applications, absence, None)
}

fn answer_to(
    subject: &Subject,
    applications: &[(&str, Value)],
    absence: Option<&str>,
    to: Option<&str>,
) -> Explanation {
    let applications = applications.iter().map(|(name, changes)| Reported::example(name, changes)).collect();
    let notes = Vec::from_iter(absence.map(String::from));
    View::new("lab", &applications, absence.is_some(), &notes).explain(subject, to.map(|to| to.parse().unwrap()))
}

/// The verdict on a packet from `web-1`, and each hop with its state, and its reason or its device.
fn journey(applications: &[(&str, Value)], to: &str) -> (Option<bool>, String) {
    let answer = answer_to(&subject(json!({}), None), applications, None, Some(to));
    let words = |hop: &Hop| {
        let detail = hop.reason.iter().chain(&hop.device).chain(&hop.application).next();
        joined([hop.hop.to_string(), hop.state.to_string()].iter().chain(detail), ":")
    };
    (answer.steered, joined(answer.hops.iter().map(words), " "))
}

/// A replica's routes in one table, each as `RANGE DEVICE`.
fn routes(table: u32, routes: &[&str]) -> Value {
    let next_hop = |(range, device)| json!({"device": device, "destinations": [range]});
    let next_hops = Value::from_iter(routes.iter().map(|route| next_hop(route.split_once(' ').unwrap())));
    json!({"routes": {"table": table, "nextHops": next_hops}})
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
        assert!(answer.steered == Some(false) && answer.applications.is_empty(), "{words}");
        assert!(answer.nearest[0].message.contains(words), "{}", answer.nearest[0].message);
    }
}

#[test]
fn a_node_that_may_not_be_read_matches_if_status_lists_the_pod() {
    let application = [("web", json!({"spec": {"nodeSelector": {"matchLabels": {"role": "edge"}}}}))];
    let steered =
        [Some("edge"), None, Some("core")].map(|role| answer(&subject(json!({}), role), &application, None).steered);
    assert_eq!(steered, [true, true, false].map(Some));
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
        let seen = (
            answer.steered == Some(true),
            &*finding.reason,
            finding.replicas.first().and_then(|replica| replica.steered),
        );
        assert_eq!(seen, (reason == "Steered", reason, on_replica), "{application}");
    }
}

#[test]
fn with_no_controller_it_cannot_know_and_does_not_wait() {
    for application in [json!({}), json!({"metadata": {"generation": 2}})] {
        let answer = answer(&subject(json!({}), None), &[("web", application)], Some("None since noon."));
        assert!(answer.steered.is_none() && !answer.is_pending() && answer.notes == ["None since noon."]);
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
        assert_eq!((&*joined(lost, " "), answer.steered), (losers, Some(steered)));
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
    assert_eq!((answer.steered, json!(answer.other_records)), (Some(false), expected));
}

#[test]
fn a_near_miss_in_the_pods_own_namespace_comes_before_another_tenants() {
    let tenant = |spec: Value| json!({"spec": spec, "status": {"policy": {"confined": true}}});
    let applications = [
        ("bank/exact", tenant(json!({"appNamespace": null}))),
        ("shop/typo", tenant(json!({"podSelector": {"matchLabels": {"app": "wbe", "tier": "front"}}}))),
    ];
    let answer = answer(&subject(json!({"metadata": {"namespace": "shop"}}), None), &applications, None);
    assert_eq!(joined(answer.nearest.iter().map(|it| &it.name), " "), "typo");
}

#[test]
fn a_packet_is_followed_as_far_as_the_first_hop_that_fails() {
    let with = |spec: Value, replica: Value| {
        let mut application = status("InSync", "Routed", replica);
        application["spec"] = spec;
        application
    };
    let routed = |spec| with(spec, routes(40, &["0.0.0.0/0 net1"]));
    let on = |replica| with(json!({}), replica);
    let ahead = |destination: &str, table: &str| {
        let mut replica = routes(40, &["0.0.0.0/0 net1"]);
        let rule = json!({"name": "", "source": "10.244.0.0/16", "destination": destination, "table": table});
        replica["notes"] = json!([{"reason": "RuleAhead", "message": "", "rules": [rule]}]);
        on(replica)
    };
    let lacking = |replica| {
        let mut application = on(replica);
        application["status"]["members"] = json!([{"namespace": "default", "name": "web-1", "addresses": [ip(1)], "steered": false, "missingOn": ["cnf1-a"]}]);
        application
    };
    let passes = "rule:ok route:ok:net1 wan:unseen";
    for (application, steered, ending) in [
        (routed(json!({})), true, &*format!("link:unseen application:ok:default/web {passes}")),
        (routed(json!({"podSelector": {"matchLabels": {"app": "wbe"}}})), false, "application:failed:NotSelected"),
        (routed(json!({"destinations": ["10.21.0.0/16"]})), false, "application:failed:NotListed"),
        (routed(json!({"excludedDestinations": ["10.20.0.0/24"]})), false, "application:failed:Excluded"),
        (status("TableNotAllowed", "Routed", json!({})), false, "application:failed:TableNotAllowed"),
        (status("NoReadyReplica", "Routed", json!({"ready": false})), false, "rule:failed:NoReadyReplica"),
        (lacking(json!({"state": "Syncing"})), false, "rule:failed:Syncing"),
        (
            lacking(json!({"state": "Failing", "reason": "Unreachable", "message": ""})),
            false,
            "rule:unknown:Unreachable",
        ),
        (ahead("10.20.0.1", "main"), false, "rule:failed:RuleAhead"),
        (ahead("10.21.0.0/16", "main"), true, passes),
        (ahead("10.20.0.0/16", "40"), true, passes),
        (ahead("10.20.0.0/16", "unknown"), true, "rule:unseen:RuleAhead route:ok:net1 wan:unseen"),
        (on(routes(40, &[])), false, "route:failed:NoRoute"),
        (on(routes(40, &["10.20.128.0/17 net1"])), false, "route:failed:DestinationNotRouted"),
        (on(routes(40, &["0.0.0.0/0 net1", "10.20.0.0/16 lo"])), false, "route:failed:DeadEnd"),
        (on(routes(40, &["10.20.0.0/17 net1", "10.20.0.0/16 lo"])), true, passes),
        (on(json!({})), true, "route:unseen wan:unseen"),
        (on(json!({"notes": [{"reason": "PartlyRouted", "message": ""}]})), false, "route:unknown:PartlyRouted"),
    ] {
        let (verdict, hops) = journey(&[("web", application.clone())], "10.20.0.1");
        assert!(verdict == Some(steered) && hops.ends_with(ending), "{verdict:?} {hops} for {application}");
    }
}

#[test]
fn the_application_that_wins_the_address_decides_and_one_that_excludes_it_does_not_object() {
    let mut web = status("InSync", "Routed", routes(40, &["0.0.0.0/0 net1"]));
    web["spec"] = json!({"excludedDestinations": ["10.20.1.0/24"]});
    let mut video = status("InSync", "Routed", routes(2, &["0.0.0.0/0 net2"]));
    video["spec"] = json!({"destinations": ["10.20.0.0/16"], "routingTable": 2});
    let applications = [("web", web), ("video", video)];
    for (to, winner, device) in
        [("10.20.0.1", "video", "net2"), ("10.20.1.1", "video", "net2"), ("10.9.0.1", "web", "net1")]
    {
        let hops = format!("link:unseen application:ok:default/{winner} rule:ok route:ok:{device} wan:unseen");
        assert_eq!(journey(&applications, to), (Some(true), hops), "{to}");
    }
}

#[test]
fn with_no_controller_no_address_has_a_verdict() {
    let ranged = [("web", json!({"spec": {"destinations": ["10.20.0.0/16"]}}))];
    for to in ["10.20.0.1", "203.0.113.1"] {
        assert_eq!(answer_to(&subject(json!({}), None), &ranged, Some("None since noon."), Some(to)).steered, None);
    }
    assert_eq!(journey(&[("web", json!({"status": null}))], "10.20.0.1").0, None);
}

/// An attached application with a default route, whose member's link is as given.
fn attached(mut spec: Value, link: Value) -> Value {
    let mut application = status("InSync", "Routed", routes(40, &["0.0.0.0/0 net1"]));
    spec["attach"] = true.into();
    application["spec"] = spec;
    application["status"]["members"] =
        json!([{"namespace": "default", "name": "web-1", "addresses": [ip(1)], "steered": true, "link": link}]);
    application["status"]["policy"]["flags"] = json!({
        "crossNamespace": "any", "cnfNamespaces": [], "secondaryCidrs": [], "routingTables": [40], "unlinked": ["10.96.0.0/12"],
    });
    application
}

fn working_link() -> Value {
    json!({"attached": true, "replica": "cnf1-a"})
}

#[test]
fn only_listed_ports_and_addresses_outside_the_cluster_enter_a_link() {
    let ports = |protocol, port| attached(json!({"ports": [{"protocol": protocol, "port": port}]}), working_link());
    let applications = [("db", ports("TCP", 5432)), ("dns", ports("UDP", 53))];
    for (to, steered, first_hop, only) in [
        ("10.20.0.1:5432/tcp", true, "link:ok", None),
        ("10.20.0.1:53", true, "link:ok", Some("UDP 53")),
        ("10.20.0.1", true, "link:ok", Some("TCP 5432, UDP 53")),
        ("10.20.0.1:53/tcp", false, "link:failed:PortNotListed", None),
        ("10.20.0.1:443", false, "link:failed:PortNotListed", None),
        ("10.96.0.10:53", false, "link:failed:Unlinked", None),
    ] {
        let (verdict, hops) = journey(&applications, to);
        assert!(verdict == Some(steered) && hops.starts_with(first_hop), "{to}: {hops}");
        let answer = answer_to(&subject(json!({}), None), &applications, None, Some(to));
        assert_eq!(answer.hops[0].ports.as_deref(), only, "{to}");
    }
}

#[test]
fn an_attached_pod_is_steered_only_while_its_link_is_known_to_work() {
    let broken = json!({"attached": false, "reason": "ProbesLost", "message": ""});
    let past_the_list = |link: Value| {
        let mut application = attached(json!({}), link);
        application["status"]["members"][0]["name"] = "web-0".into();
        application["status"]["memberPods"] = 500.into();
        application
    };
    for (application, steered, first_hop) in [
        (attached(json!({}), working_link()), true, "link:ok"),
        (attached(json!({}), broken.clone()), false, "link:failed:ProbesLost"),
        (attached(json!({}), json!({"attached": false, "reason": "NoAgent"})), false, "link:unknown:NoAgent"),
        (past_the_list(working_link()), true, "link:ok"),
        (past_the_list(broken), false, "link:unknown"),
    ] {
        let applications = [("web", application)];
        let (verdict, hops) = journey(&applications, "10.20.0.1");
        assert!(verdict == Some(steered) && hops.starts_with(first_hop), "{hops}");
        assert_eq!(of_web(&applications).steered, Some(steered), "{hops}");
    }
}

#[test]
fn a_link_leads_to_one_replica_of_the_cnf_that_wins_the_range() {
    let mut wide = attached(json!({}), working_link());
    let spare = json!({"name": "cnf1-b", "address": "", "ready": true, "state": "InSync", "routes": {"table": 40}});
    wide["status"]["replicas"].as_array_mut().unwrap().push(spare);
    let mut narrow = attached(json!({"destinations": ["10.20.0.0/16"]}), working_link());
    narrow["status"]["cnf"] = "cnf2".into();
    let applications = [("wide", wide), ("narrow", narrow)];
    for (to, winner) in [("10.20.0.1", "narrow"), ("10.21.0.1", "wide")] {
        let hops = format!("link:ok:default/{winner} application:ok:default/{winner} rule:ok route:ok:net1 wan:unseen");
        assert_eq!(journey(&applications, to), (Some(true), hops));
    }
}

//! What status and gates say, for each state in which a replica can be.

mod links;
mod routes;

use lab::ip;
use serde_json::{Value, json};

use super::{
    application::{Circumstances, Step, next_step},
    status::Summary,
    *,
};
use crate::{
    api::{self, Status},
    index::Policy,
    model::{
        CrdState, Event, Generation, Holding, Kind, Lack, OtherRule, Overload, Problem, Reason, Report, RouteTable,
        Rule, Scopes, Table, WatchState,
    },
    world::{World, key},
};

const NOW: &str = "2026-01-01T00:00:00Z";
const REPLICA: &str = "cnf1-a";

/// The application `web` with the gated pod `a`, on one replica that is in sync.
struct Scene {
    world: World,
    report: Report,
    links: Links,
}

fn listing(gate: &str) -> Value {
    json!({"readinessGates": [{"conditionType": gate}]})
}

fn fault(reason: Reason) -> Problem {
    Problem::new(reason, "it fails")
}

impl Scene {
    fn new(edit: impl FnOnce(&mut Self)) -> Self {
        let mut scene =
            Self { world: World::new(Policy::default()), report: Report::default(), links: Links::default() };
        scene.world.replica(REPLICA, 900, json!({}));
        scene.world.pod("a", 1, json!({"spec": listing(api::STEERED)}));
        scene.world.app("web", json!({}));
        (scene.report.is_read, scene.report.is_filled) = (true, true);
        scene.routes(&["0.0.0.0/0"]);
        edit(&mut scene);
        scene
    }

    fn routes(&mut self, destinations: &[&str]) {
        self.table(&crate::text::joined(destinations.iter().map(|range| format!("{range} net1")), ","));
    }

    fn table(&mut self, routes: &str) {
        self.report.routes.tables = Some([(Table::WAN, RouteTable::from_words(routes))].into());
    }

    fn facts(&self) -> Facts<'_> {
        let state = self.world.state();
        Facts {
            state,
            links: &self.links,
            reports: state.pods.get_key_value(&key(REPLICA)).map(|(pod, _)| (pod, &self.report)).into_iter().collect(),
        }
    }

    fn status(&self, name: &str) -> Status {
        Summary::new(&self.facts(), &key(name), &self.world.state().applications[&key(name)]).status(None, NOW)
    }

    fn next_step(&self) -> Step {
        let circumstances = Circumstances { now: NOW, ..Circumstances::default() };
        next_step(&self.facts(), &key("web"), &self.world.state().applications[&key("web")], circumstances)
    }
}

type Edit = fn(&mut Scene);

#[test]
fn ready_routed_the_count_and_the_gate_follow_the_applications_own_addresses() {
    let cases: [(&str, Edit, &str); 14] = [
        ("all is well", |_| {}, "InSync Routed 1/1 Steered"),
        ("another's pod waits", |it| _ = it.report.lacking.insert(ip(2), Lack::NoRule), "InSync Routed 1/1 Steered"),
        ("another's rules are stale", |it| _ = it.report.overdue.insert(key("db"), 5), "InSync Routed 1/1 Steered"),
        (
            "another's write is refused",
            |it| _ = it.report.refused.insert(key("db"), fault(Reason::BadReply)),
            "InSync Routed 1/1 Steered",
        ),
        ("its pod waits", |it| _ = it.report.lacking.insert(ip(1), Lack::NoRule), "Syncing Routed 0/1 Waiting"),
        (
            "its pod has some of its rules",
            |it| _ = it.report.lacking.insert(ip(1), Lack::OtherRules),
            "Syncing Routed 0/1 Waiting",
        ),
        ("its edit is not read back", |it| _ = it.report.unconfirmed.insert(key("web")), "Syncing Routed 1/1 Steered"),
        ("its rules are stale", |it| _ = it.report.overdue.insert(key("web"), 5), "StaleRules Routed 1/1 Steered"),
        ("the replica is unread", |it| it.report.is_read = false, "Syncing RoutesUnknown 0/1 Waiting"),
        (
            "the replica fails",
            |it| it.report.fault = Some(fault(Reason::Unreachable)),
            "Unreachable RoutesUnknown 0/1 Unreachable",
        ),
        ("the table is empty", |it| it.routes(&[]), "InSync NoRoute 1/1 NoRoute"),
        ("routes cannot be listed", |it| it.report.routes.tables = None, "InSync RoutesUnknown 1/1 Steered"),
        (
            "the replica is gone",
            |it| _ = it.world.remove_pod(REPLICA),
            "NoReadyReplica RoutesUnknown 0/1 NoReadyReplica",
        ),
        (
            "a lists-only CNF is asked for ranges",
            |it| {
                it.report.advice.generation = Some(Generation::ListsOnly);
                it.world.app("web", json!({"destinations": ["10.0.0.0/8"]}));
            },
            "RangesUnsupported Routed 0/1 RangesUnsupported",
        ),
    ];
    for (case, edit, expected) in cases {
        let scene = Scene::new(edit);
        let (status, gate) = (scene.status("web"), gates::decide(&scene.facts(), &key("a")).unwrap());
        let (ready, routed) = (&status.ready().unwrap().reason, &status.routed().unwrap().reason);
        assert_eq!(
            format!("{ready} {routed} {} {}", status.pods.as_ref().unwrap(), gate.condition.reason),
            expected,
            "{case}"
        );
        assert_eq!([gate.condition.open, gate.annotation.is_some()], [expected.ends_with("Steered"); 2], "{case}");
    }
}

#[test]
fn what_in_sync_leaves_out_is_in_its_message() {
    let cases: [(Edit, &str); 8] = [
        (
            |it| _ = it.world.app("web", json!({"podSelector": {"matchLabels": {"app": "web", "teir": "front"}}})),
            "No pod within its reach has the label teir.",
        ),
        (|it| it.routes(&[]), "Routing table 40 is empty"),
        (
            |it| _ = it.world.pod("a", 1, json!({"metadata": {"labels": {"app": "wbe"}}})),
            "no pod. The nearest labels that pods have: app=wbe",
        ),
        (
            |it| {
                it.report.advice.overload = Some(Overload { additions: 70, removals: 9, oldest_seconds: 6 });
                it.report.delayed.insert(key("web"));
            },
            "70 pods to steer",
        ),
        (|it| _ = it.world.app("web", json!({"destinations": ["10.1.2.3/8"]})), "is read as 10.0.0.0/8"),
        (
            |it| _ = it.world.app("uplink", json!({"routingTable": 2, "destinations": ["10.0.0.0/8"]})),
            "as default/uplink asks",
        ),
        (
            |it| {
                it.routes(&["10.0.0.0/9", "10.128.0.0/9"]);
                it.world.app("web", json!({"destinations": ["10.0.0.0/8", "192.0.2.0/24"]}));
            },
            "No route in table 40 covers 192.0.2.0/24,",
        ),
        (|it| it.report.advice.needs_restart = true, "Restart it"),
    ];
    for (edit, words) in cases {
        let status = Scene::new(edit).status("web");
        assert!(status.state == api::State::InSync && status.message.as_ref().unwrap().contains(words), "{status:?}");
    }
}

#[test]
fn a_typo_is_found_among_many_labels_of_the_same_key() {
    let scene = Scene::new(|it| {
        for n in 0..200 {
            it.world.pod(&format!("a-{n}"), n, json!({"metadata": {"labels": {"app": format!("worker-{n}")}}}));
        }
        it.world.pod("a", 1, json!({"metadata": {"labels": {"app": "other"}}}));
        it.world.pod("z", 300, json!({"metadata": {"labels": {"app": "wbe"}}}));
    });
    assert!(scene.status("web").message.unwrap().contains("pods have: app=wbe;"));
}

fn rule_to_main(n: u32) -> OtherRule {
    let (source, destination, table) = (ip(n).into(), Default::default(), Some(Table::MAIN));
    let rule = Rule { priority: 10, source, destination, table, is_conditional: false };
    OtherRule { record: Some(format!("theirs{n}").into()), rule }
}

#[test]
fn a_foreign_rule_or_an_overload_changes_the_status_of_those_that_it_concerns_and_of_few_others() {
    let cases: [(Edit, &str); 4] = [
        (|it| it.report.advice.other_records.push(rule_to_main(1)), "a0 a1 a2 web"),
        (|it| it.report.advice.other_records.push(rule_to_main(2)), "a0 a1 a2"),
        (|it| it.report.advice.unknown_rules.push(ip(2)), "a0 a1 a2"),
        (
            |it| {
                it.report.advice.overload = Some(Overload { additions: 70, removals: 9, oldest_seconds: 6 });
                it.report.delayed.insert(key("web"));
            },
            "web",
        ),
    ];
    for (edit, expected) in cases {
        let mut scene = Scene::new(|_| {});
        let mut names = Vec::from_iter((0..10).map(|n| format!("a{n}")));
        for name in &names {
            scene.world.app(name, json!({"podSelector": {"matchLabels": {"app": name}}}));
        }
        names.push("web".into());
        let before = Vec::from_iter(names.iter().map(|name| scene.status(name)));
        edit(&mut scene);
        let changed = names.iter().zip(before).filter(|(name, before)| scene.status(name) != *before);
        assert_eq!(crate::text::joined(changed.map(|(name, _)| name), " "), expected);
    }
}

#[test]
fn each_overriding_rule_is_in_a_typed_field() {
    let scene = Scene::new(|it| _ = it.report.advice.rules_ahead.insert(key("web"), [1, 2].map(rule_to_main).into()));
    let notes = scene.status("web").replicas.remove(0).notes;
    let rules = &notes.iter().find(|note| note.reason == "Overridden").unwrap().rules;
    assert_eq!(Vec::from_iter(rules.iter().map(|rule| &rule.source)), ["10.244.0.1/32", "10.244.0.2/32"]);
}

#[test]
fn a_tenant_that_loses_is_not_told_a_name_from_another_namespace() {
    let scene = Scene::new(|it| {
        it.world.pod("shop/b", 2, json!({}));
        it.world.app("shop/web", json!({}));
        it.world.app("secret-plan", json!({"appNamespace": "shop", "routingTable": 2}));
    });
    let message = scene.status("shop/web").message.unwrap();
    assert!(
        message.contains("as an application in the CNF's namespace asks") && !message.contains("secret"),
        "{message}"
    );
}

#[test]
fn the_finalizer_goes_once_no_replica_that_can_still_answer_holds_rules() {
    let terminating = json!({"metadata": {"deletionTimestamp": NOW}});
    for (is_confirmed, is_failing, changes, goes) in [
        (true, false, json!({}), true),
        (false, false, json!({}), false),
        (false, true, json!({}), false),
        (false, false, terminating.clone(), false),
        (false, true, terminating, true),
    ] {
        let scene = Scene::new(|it| {
            it.world.remove_pod("a");
            it.world.replica(REPLICA, 900, changes.clone());
            it.world.begin_deleting("web", json!({}));
            it.report.unconfirmed.extend((!is_confirmed).then(|| key("web")));
            it.report.fault = is_failing.then(|| fault(Reason::Unreachable));
        });
        let step = scene.next_step();
        assert_eq!(
            matches!(&step, Step::Finalizers(it) if it.is_empty()),
            goes,
            "{is_confirmed} {is_failing} {changes}"
        );
    }
}

#[test]
fn nothing_is_written_to_an_application_unless_its_crd_fits() {
    let mut scene = Scene::new(|it| _ = it.world.app_with("web", json!({"metadata": {"finalizers": null}})));
    assert_eq!(scene.next_step(), Step::Finalizers(vec![api::FINALIZER.into()]));
    for state in [CrdState::Unfit, CrdState::Deleting, CrdState::Missing] {
        scene.world.index.apply(Event::Crd(Kind::Applications, state));
        assert_eq!(scene.next_step(), Step::Nothing, "{state:?}");
    }
}

#[test]
fn in_sync_is_not_said_while_a_watch_is_behind_and_is_taken_back_if_that_lasts() {
    let mut scene = Scene::new(|it| _ = it.world.index.apply(Event::Watch(Kind::Pods, WatchState::Behind)));
    assert_eq!(scene.next_step(), Step::Nothing);
    for (event, reason) in [
        (Event::Blind(Some("It cannot see pods.".into())), Some("ControllerBlind")),
        (Event::Blind(None), None),
        (Event::Watch(Kind::Pods, WatchState::CaughtUp), Some("InSync")),
    ] {
        assert!(scene.world.index.apply(event).applications.contains(&key("web")));
        let written = if let Step::Status(status) = scene.next_step() { status.reported().reason } else { None };
        assert_eq!(written.as_deref(), reason);
    }
}

#[test]
fn a_shut_gate_changes_its_reason_and_an_open_one_stays_open() {
    for (status, reason, expected) in [("False", "Unreachable", Some("NoRoute")), ("True", "Steered", None)] {
        let scene = Scene::new(|it| {
            let told = json!({"conditions": [{"type": api::STEERED, "status": status, "reason": reason}]});
            let metadata = json!({"annotations": {api::STEERED: expected.is_none().then(|| ip(1))}});
            it.world.pod("a", 1, json!({"metadata": metadata, "spec": listing(api::STEERED), "status": told}));
            it.routes(&[]);
        });
        assert_eq!(gates::decide(&scene.facts(), &key("a")).map(|it| it.condition.reason).as_deref(), expected);
    }
}

#[test]
fn a_replicas_own_gate_waits_for_its_containers_and_its_rules_but_not_for_undeclared_routes() {
    let cases: [(&str, Edit, (bool, Reason)); 5] = [
        ("False", |_| {}, (false, Reason::Starting)),
        ("True", |it| it.report.is_filled = false, (false, Reason::Filling)),
        (
            "True",
            |it| it.report = Report { refused: [(key("web"), fault(Reason::BadReply))].into(), ..Report::default() },
            (false, Reason::BadReply),
        ),
        ("True", |it| it.routes(&[]), (true, Reason::Filled)),
        ("True", |it| (it.report, _) = (Report::default(), it.world.remove_app("web")), (true, Reason::NothingToFill)),
    ];
    for (containers_ready, edit, expected) in cases {
        let mut scene = Scene::new(edit);
        let status = json!({"conditions": [{"type": "ContainersReady", "status": containers_ready}]});
        scene.world.replica(REPLICA, 900, json!({"spec": listing(api::FILLED), "status": status}));
        let told = fill::decide(&scene.facts(), &key(REPLICA)).unwrap().condition;
        assert_eq!((told.open, told.reason.parse().unwrap()), expected);
    }
}

/// The pod `a` as the webhook makes it.
fn injected(labels: Value) -> Value {
    let mut spec = listing(api::STEERED);
    spec["initContainers"] = json!([{"name": api::WAIT_CONTAINER}]);
    spec["nodeName"] = "edge".into();
    json!({"metadata": {"labels": labels}, "spec": spec})
}

#[test]
fn a_pod_waits_for_each_application_and_one_that_only_a_selector_held_is_let_go_if_it_is_no_member() {
    let elsewhere = json!({"nodeSelector": {"matchLabels": {"wan": "yes"}}});
    let (unlabelled, asked) = (json!({}), json!({api::WAIT_LABEL: "true"}));
    let opted_out = json!({api::WAIT_LABEL: "false"});
    for (labels, applications, expected) in [
        (&unlabelled, vec![json!({})], "Steered"),
        (&unlabelled, vec![json!({}), json!({"routingTable": 7})], "TableNotAllowed"),
        (&unlabelled, vec![json!({}), json!({"destinations": []})], "InvalidSpec"),
        (&unlabelled, vec![json!({}), json!({"cnfPurpose": "absent"})], "NoCnf"),
        (&unlabelled, vec![json!({}), elsewhere.clone()], "Steered"),
        (&unlabelled, vec![], "Released"),
        (&unlabelled, vec![elsewhere.clone()], "Released"),
        (&unlabelled, vec![json!({"network": "lan"})], "Released"),
        (&asked, vec![elsewhere.clone()], "NotSelected"),
        (&asked, vec![json!({"network": "lan"})], "NotOnNetwork"),
        (&asked, vec![json!({}), json!({"network": "lan"})], "Steered"),
        (&opted_out, vec![json!({"cnfPurpose": "absent"})], "Released"),
        (&opted_out, vec![], "Released"),
    ] {
        let scene = Scene::new(|it| {
            it.world =
                World::new(Policy { secondary_cidrs: vec!["172.16.0.0/16".parse().unwrap()], ..Policy::default() });
            it.world.replica(REPLICA, 900, json!({}));
            it.world.namespace("default", Some("no"));
            it.world.node("edge", Some("no"));
            it.world.pod("a", 1, injected(labels.clone()));
            for (n, spec) in applications.iter().enumerate() {
                it.world.app(&n.to_string(), spec.clone());
            }
        });
        let gate = gates::decide(&scene.facts(), &key("a")).unwrap();
        assert_eq!(gate.condition.reason, expected, "{labels} {applications:?}");
        assert_eq!(gate.annotation.is_some(), ["Steered", "Released"].contains(&expected));
    }
}

#[test]
fn a_pod_is_not_let_go_while_it_may_yet_turn_out_a_member() {
    let cases: [(&str, Edit, Edit); 4] = [
        (
            "it has no address",
            |it| {
                let mut pending = injected(json!({}));
                pending["status"] = json!({"podIP": null});
                it.world.pod("a", 1, pending);
            },
            |it| _ = it.world.pod("a", 1, injected(json!({}))),
        ),
        (
            "its namespace is unseen",
            |it| _ = it.world.namespace("default", None),
            |it| {
                assert!(it.world.namespace("default", Some("no")).gated_pods.contains(&key("a")));
            },
        ),
        (
            "its node is unseen",
            |it| _ = it.world.node("edge", None),
            |it| {
                assert!(it.world.node("edge", Some("no")).gated_pods.contains(&key("a")));
            },
        ),
        (
            "a watch is behind",
            |it| _ = it.world.index.apply(Event::Watch(Kind::Nodes, WatchState::Behind)),
            |it| {
                it.world.index.apply(Event::Watch(Kind::Nodes, WatchState::Listing));
                it.world.node("edge", Some("no"));
                assert!(
                    it.world.index.apply(Event::Watch(Kind::Nodes, WatchState::Listed)).gated_pods.contains(&key("a"))
                );
            },
        ),
    ];
    for (case, doubt, settle) in cases {
        let mut scene = Scene::new(|it| {
            it.world.namespace("default", Some("no"));
            it.world.node("edge", Some("no"));
            it.world.node("other", Some("yes"));
            it.world.app("web", json!({"nodeSelector": {"matchLabels": {"wan": "yes"}}}));
            it.world.pod("a", 1, injected(json!({})));
        });
        let is_open = |scene: &Scene| gates::decide(&scene.facts(), &key("a")).unwrap().condition.open;
        doubt(&mut scene);
        assert!(!is_open(&scene), "{case}");
        settle(&mut scene);
        assert!(is_open(&scene), "{case}");
    }
}

#[test]
fn a_pod_waits_for_an_application_whose_network_the_controller_cannot_see() {
    let scene = Scene::new(|it| {
        it.world.pod("a", 1, injected(json!({})));
        it.world.app("lan", json!({"network": "lan"}));
    });
    assert_eq!(gates::decide(&scene.facts(), &key("a")).unwrap().condition.reason, "SecondaryNetworksOff");
}

#[test]
fn an_application_is_in_sync_only_once_the_webhook_holds_the_pods_that_it_selects_now() {
    let mut scene = Scene::new(|_| {});
    let held = scene.world.index.scopes().unwrap();
    let reason_with = |scene: &mut Scene, scopes: &Scopes, fault: Option<&str>| {
        scene.world.index.apply(Event::Holding(Holding { scopes: scopes.clone(), fault: fault.map(String::from) }));
        scene.status("web").ready().unwrap().reason.clone()
    };
    assert_eq!(reason_with(&mut scene, &Scopes::new(), None), "Syncing");
    assert_eq!(reason_with(&mut scene, &Scopes::new(), Some("it is forbidden")), "NotHeld");
    assert_eq!(reason_with(&mut scene, &held, Some("it is forbidden")), "InSync");
    scene.world.app("web", json!({"podSelector": {"matchLabels": null}}));
    assert_eq!(reason_with(&mut scene, &held, None), "Syncing");
}

#[test]
fn a_replica_that_cannot_be_reached_stays_unready_only_while_another_is_ready() {
    let gated = |condition: &str| {
        let conditions =
            json!([{"type": "ContainersReady", "status": "True"}, {"type": api::FILLED, "status": condition}]);
        json!({"spec": listing(api::FILLED), "status": {"conditions": conditions}})
    };
    for (other, opens) in [
        (None, true),
        (Some(json!({})), false),
        (Some(gated("True")), false),
        (Some(gated("False")), true),
        (Some(json!({"status": {"conditions": []}})), true),
        (Some(json!({"metadata": {"deletionTimestamp": NOW}})), true),
    ] {
        let mut scene =
            Scene::new(|it| it.report = Report { fault: Some(fault(Reason::Unreachable)), ..Report::default() });
        scene.world.replica(REPLICA, 900, gated("False"));
        if let Some(other) = other.clone() {
            scene.world.replica("cnf1-b", 901, other);
        }
        let told = fill::decide(&scene.facts(), &key(REPLICA)).unwrap().condition;
        assert_eq!((told.open, told.reason.as_str()), (opens, "Unreachable"), "{other:?}");
    }
}

#[test]
fn the_gate_of_a_pod_that_is_no_replica_opens() {
    let status = json!({"conditions": [{"type": "ContainersReady", "status": "True"}]});
    let scene = Scene::new(|it| _ = it.world.pod("debug", 7, json!({"spec": listing(api::FILLED), "status": status})));
    assert!(fill::decide(&scene.facts(), &key("debug")).unwrap().condition.open);
}

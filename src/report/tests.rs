//! What status and gates say, for each state in which a replica can be.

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
    model::{CrdState, Event, Generation, Lack, Overload, Problem, Reason, Report, Table},
    world::{World, key},
};

const NOW: &str = "2026-01-01T00:00:00Z";
const REPLICA: &str = "cnf1-a";

/// The application `web` with the gated pod `a`, on one replica that is in sync.
struct Scene {
    world: World,
    report: Report,
}

fn listing(gate: &str) -> Value {
    json!({"readinessGates": [{"conditionType": gate}]})
}

fn fault(reason: Reason) -> Problem {
    Problem::new(reason, "it fails")
}

impl Scene {
    fn new(edit: impl FnOnce(&mut Self)) -> Self {
        let mut scene = Self { world: World::new(Policy::default()), report: Report::default() };
        scene.world.replica(REPLICA, 900, json!({}));
        scene.world.pod("a", 1, json!({"spec": listing(api::STEERED)}));
        scene.world.app("web", json!({}));
        (scene.report.is_read, scene.report.is_filled) = (true, true);
        scene.routes(&["0.0.0.0/0"]);
        edit(&mut scene);
        scene
    }

    fn routes(&mut self, destinations: &[&str]) {
        self.report.routes.tables =
            Some([(Table::WAN, destinations.iter().map(|it| it.parse().unwrap()).collect())].into());
    }

    fn facts(&self) -> Facts<'_> {
        let state = self.world.state();
        Facts {
            state,
            reports: state.pods.get_key_value(&key(REPLICA)).map(|(pod, _)| (pod, &self.report)).into_iter().collect(),
        }
    }

    fn status(&self, name: &str) -> Status {
        Summary::new(&self.facts(), &key(name), &self.world.state().applications[&key(name)], None).status(NOW)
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
    let cases: [(Edit, &str); 7] = [
        (|it| it.routes(&[]), "Routing table 40 is empty"),
        (
            |it| _ = it.world.pod("a", 1, json!({"metadata": {"labels": {"app": "wbe"}}})),
            "no pod. The nearest labels that pods have: app=wbe",
        ),
        (
            |it| it.report.advice.overload = Some(Overload { additions: 70, removals: 9, oldest_seconds: 6 }),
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
        scene.world.index.apply(Event::Crd(state));
        assert_eq!(scene.next_step(), Step::Nothing, "{state:?}");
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
fn a_replicas_own_gate_waits_for_its_containers_and_its_rules_but_not_for_routes() {
    let cases: [(&str, Edit, (bool, Reason)); 5] = [
        ("False", |_| {}, (false, Reason::Starting)),
        ("True", |it| it.report.is_filled = false, (false, Reason::Filling)),
        (
            "True",
            |it| it.report = Report { fault: Some(fault(Reason::LoginRefused)), ..Report::default() },
            (false, Reason::LoginRefused),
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

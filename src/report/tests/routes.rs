//! What a route's status, `Routed` and the two gates say of declared routes.

use super::*;
use crate::model::{RouteLack, RouteReport};

fn declaring(edit: Edit) -> Scene {
    Scene::new(|scene| {
        scene.world.route("wan", json!({}));
        scene.report.declared.is_read = true;
        edit(scene);
    })
}

fn lack(scene: &mut Scene, lack: RouteLack) {
    scene.report.declared.lacking.insert("0.0.0.0/0".parse().unwrap(), lack);
}

fn failing(scene: &mut Scene) {
    lack(scene, RouteLack::Failing(fault(Reason::RouteNotAdded)));
}

fn step_of(scene: &Scene, name: &str) -> String {
    let (key, circumstances) = (key(name), Circumstances { now: NOW, ..Circumstances::default() });
    match route::next_step(&scene.facts(), &key, &scene.world.state().routes[&key], circumstances) {
        Step::Status(status) => format!("{}: {}", status.ready().unwrap().reason, status.ready().unwrap().message),
        step => format!("{step:?}"),
    }
}

#[test]
fn a_routes_status_names_the_replica_and_the_cause() {
    fn delete(scene: &mut Scene) {
        scene.world.route("wan", json!({"metadata": {"deletionTimestamp": NOW}}));
    }
    let cases: [(Edit, &str, &str); 13] = [
        (|_| {}, "wan", "InSync"),
        (|it| lack(it, RouteLack::Pending), "wan", "Syncing"),
        (|it| it.report.declared = RouteReport::default(), "wan", "Syncing"),
        (failing, "wan", "RouteNotAdded: Replica cnf1-a: for 0.0.0.0/0, it fails."),
        (|it| it.report.fault = Some(fault(Reason::Unreachable)), "wan", "Unreachable"),
        (|it| _ = it.world.route("tenant/wan", json!({})), "tenant/wan", "CrossNamespaceRefused"),
        (|it| _ = it.world.route("lost", json!({"spec": {"cnfPurpose": "cnf2"}})), "lost", "NoCnf"),
        (
            |it| _ = it.world.route("a", json!({"spec": {"device": "net2"}})),
            "a",
            "RouteConflict: The older SdewanRoute default/wan",
        ),
        (|it| _ = it.world.route("a", json!({})), "a", "InSync: The older SdewanRoute default/wan"),
        (|it| _ = it.world.route("wan", json!({"metadata": {"finalizers": null}})), "wan", "Finalizers([\"sdewan"),
        (delete, "wan", "Finalizers([])"),
        (
            |it| {
                delete(it);
                it.report.declared.has_leftovers = true;
            },
            "wan",
            "Deleting",
        ),
        (|it| _ = it.world.index.apply(Event::Crd(Kind::Routes, CrdState::Unfit)), "wan", "Nothing"),
    ];
    for (edit, name, expected) in cases {
        let said = step_of(&declaring(edit), name);
        assert!(said.starts_with(expected), "{said}");
    }
}

#[test]
fn a_route_that_would_pass_the_limit_of_destinations_is_refused_whole() {
    let mut scene = declaring(|_| {});
    for n in 0..16 {
        let ranges = Value::from_iter((0..64).map(|third| format!("172.{n}.{third}.0/24")));
        scene.world.route(&format!("many-{n}"), json!({"spec": {"destinations": ranges}}));
    }
    assert!(
        step_of(&scene, "many-14").starts_with("InSync") && step_of(&scene, "many-15").starts_with("TooManyRoutes")
    );
    assert_eq!(scene.world.state().cnfs[&key("cnf1")].routes.by_destination.len(), 1 + 15 * 64);
}

#[test]
fn routed_and_the_gate_are_about_the_applications_own_traffic() {
    let (branch, both) =
        (json!({"destinations": ["10.20.0.0/16"]}), json!({"destinations": ["10.20.0.0/16", "10.1.0.0/16"]}));
    let less_one = json!({"destinations": ["10.20.0.0/15"], "excludedDestinations": ["10.21.0.0/16"]});
    for (spec, table, is_pending, expected) in [
        (&branch, "10.20.0.0/17 net1, 10.20.128.0/17 net1", false, "Routed Steered "),
        (&both, "10.20.0.0/16 net1", false, "DestinationNotRouted DestinationNotRouted DestinationNotRouted"),
        (&less_one, "10.20.0.0/16 net1", false, "Routed Steered "),
        (&branch, "10.20.0.0/16 lo", false, "DeadEnd Steered DeadEnd"),
        (&branch, "0.0.0.0/0 lo", true, "Syncing Waiting DeadEnd"),
        (&branch, "10.20.0.0/16 net1", true, "Routed Steered "),
        (&json!({}), "10.10.70.49/32 net2", false, "Routed Steered PartlyRouted"),
        (&json!({}), "10.10.70.49/32 net2", true, "Routed Waiting PartlyRouted"),
        (&json!({}), "0.0.0.0/0 net1, 10.20.0.0/16 lo", false, "Routed Steered DeadEnd"),
    ] {
        let mut scene = declaring(|_| {});
        scene.world.app("web", spec.clone());
        scene.table(table);
        if is_pending {
            lack(&mut scene, RouteLack::Pending);
        }
        let (status, gate) = (scene.status("web"), gates::decide(&scene.facts(), &key("a")).unwrap());
        let notes = crate::text::joined(status.replicas[0].notes.iter().map(|note| &note.reason), ",");
        assert_eq!(
            format!("{} {} {notes}", status.routed().unwrap().reason, gate.condition.reason),
            expected,
            "{spec} on {table}"
        );
    }
}

#[test]
fn a_new_replica_waits_only_for_routes_that_a_serving_one_holds() {
    let holds =
        Report { is_read: true, declared: RouteReport { is_read: true, ..Default::default() }, ..Default::default() };
    let lacks = declaring(failing).report;
    let cases: [(Edit, Option<&Report>, Reason); 6] = [
        (|_| {}, Some(&holds), Reason::Filled),
        (failing, Some(&holds), Reason::RouteNotAdded),
        (failing, Some(&lacks), Reason::Filled),
        (failing, None, Reason::Filled),
        (|it| lack(it, RouteLack::Pending), None, Reason::Filling),
        (|it| (it.report.declared, _) = (RouteReport::default(), it.world.remove_app("web")), None, Reason::Filling),
    ];
    for (edit, serving, expected) in cases {
        let (mut scene, old) = (declaring(edit), key("cnf1-b"));
        let status = json!({"conditions": [{"type": "ContainersReady", "status": "True"}]});
        scene.world.replica(REPLICA, 900, json!({"spec": listing(api::FILLED), "status": status}));
        if serving.is_some() {
            scene.world.replica(old.name(), 901, json!({}));
        }
        let mut facts = scene.facts();
        facts.reports.extend(serving.map(|report| (&old, report)));
        assert_eq!(fill::decide(&facts, &key(REPLICA)).unwrap().condition.reason, expected.to_string());
    }
}

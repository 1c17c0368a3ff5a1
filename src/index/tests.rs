//! The incremental index against one built from scratch, and its choices of CNF, scope and replica.

use std::collections::BTreeMap;

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::*;
use crate::{
    model::{CrossNamespace, Desire, Reason, WatchState},
    text::joined,
    world::{World, key},
};

fn world_with(cross_namespace: CrossNamespace) -> World {
    World::new(Policy { cross_namespace, ..Policy::default() })
}

fn world() -> World {
    world_with(CrossNamespace::CnfNamespace)
}

/// The last number of each address, with what is wanted for it.
fn wanted(world: &World, cnf: &str) -> String {
    let describe = |(address, desire): (std::net::Ipv4Addr, Desire)| {
        let what = match desire {
            Desire::Steer(paths) if paths.is_plain() => "plain",
            Desire::Steer(_) => "ranges",
            Desire::SteerIfUntouched(_) => "if-untouched",
            Desire::Keep => "keep",
        };
        format!("{}:{what}", address.octets()[3])
    };
    joined(world.desires(cnf).into_iter().map(describe), " ")
}

fn reason(world: &World, application: &str) -> Option<Reason> {
    Some(world.state().applications[&key(application)].placement.problem.as_ref()?.reason)
}

fn replicas(world: &World, cnf: &str) -> String {
    joined(world.state().cnfs[&key(cnf)].replicas.iter().map(|replica| replica.identity.pod.name()), " ")
}

#[test]
fn a_pod_event_that_changes_no_membership_causes_no_work() {
    let mut world = world();
    world.app("web", json!({}));
    world.pod("a", 1, json!({"status": {"phase": "Pending"}}));
    let ready =
        json!({"conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": [{"restartCount": 3}]});
    let change = world.pod("a", 1, json!({"metadata": {"annotations": {"a": "b"}}, "status": ready}));
    assert_eq!(change, Change::default());
}

#[test]
fn a_pod_that_moves_between_two_applications_is_no_change_to_the_cnf() {
    let mut world = world();
    world.app("web", json!({}));
    world.app("db", json!({"podSelector": {"matchLabels": {"app": "db"}}}));
    world.pod("a", 1, json!({}));
    let change = world.pod("a", 1, json!({"metadata": {"labels": {"app": "db"}}}));
    assert_eq!((change.cnfs.len(), change.applications), (0, [key("db"), key("web")].into()));
}

#[test]
fn a_pod_that_joins_and_leaves_many_applications_is_one_change_that_names_each_once() {
    let mut world = world();
    let names = BTreeSet::from_iter((0..50).map(|n| format!("web-{n:02}")));
    names.iter().for_each(|name| _ = world.app(name, json!({})));
    let departed = |change: Change| change.cnfs[&key("cnf1")].addresses[&lab::ip(1)].clone();
    assert_eq!(departed(world.pod("a", 1, json!({}))), []);
    world.pod("b", 2, json!({}));
    let demands = &world.state().cnfs[&key("cnf1")].addresses;
    assert!(Arc::ptr_eq(&demands[&lab::ip(1)], &demands[&lab::ip(2)]));
    assert_eq!(departed(world.remove_pod("a")), Vec::from_iter(names.iter().map(|name| key(name))));
}

#[test]
fn nothing_is_kept_of_a_gated_pods_earlier_address_or_once_it_has_gone() {
    let mut world = world();
    world.app("web", json!({}));
    let gated = json!({"spec": {"readinessGates": [{"conditionType": crate::api::STEERED}]}});
    world.pod("a", 1, gated.clone());
    world.pod("a", 2, gated);
    world.remove_app("web");
    assert_eq!(world.state().gated_addresses, [(lab::ip(2), key("a"))].into());
    assert_eq!(world.state().abandoned, [key("a")].into());
    world.remove_pod("a");
    assert!(world.state().gated_addresses.is_empty() && world.state().abandoned.is_empty());
}

#[test]
fn each_policy_decides_who_may_select_across_namespaces() {
    for (policy, allowed) in [
        (CrossNamespace::Any, [true, true]),
        (CrossNamespace::CnfNamespace, [true, false]),
        (CrossNamespace::None, [false, false]),
    ] {
        for (application, is_allowed) in ["admin", "tenant/grab"].into_iter().zip(allowed) {
            let everywhere = json!({"appNamespace": null, "namespaceSelector": {}});
            for spec in [json!({"appNamespace": "bank"}), json!({"appNamespace": null}), everywhere] {
                let mut world = world_with(policy);
                world.namespace("bank", Some("no"));
                world.pod("bank/vault", 1, json!({}));
                world.app(application, spec.clone());
                assert_eq!(world.desires("cnf1").len(), usize::from(is_allowed), "{policy:?} {application} {spec}");
            }
        }
    }
}

#[test]
fn only_a_namespace_that_is_named_can_hold_a_cnf_and_its_applications_select_before_the_cnf_is_there() {
    let named = |names: &[&str]| {
        World::new(Policy { cnf_namespaces: names.iter().map(|&it| it.into()).collect(), ..Policy::default() })
    };
    for (names, has_cnf, expected) in [
        (&["default"][..], true, (Some(Reason::NoCnf), false)),
        (&["default", "edge"], true, (None, true)),
        (&["default", "edge"], false, (Some(Reason::NoCnf), true)),
        (&["*"], true, (None, true)),
        (&["*"], false, (Some(Reason::NoCnf), false)),
    ] {
        let mut world = named(names);
        world.pod("bank/vault", 1, json!({}));
        world.cnf("edge/mine", has_cnf.then_some("mine"));
        world.app("edge/all", json!({"appNamespace": null, "cnfPurpose": "mine"}));
        let selects = !world.state().applications[&key("edge/all")].selected.is_empty();
        assert_eq!((reason(&world, "edge/all"), selects), expected, "{names:?} {has_cnf}");
    }
}

#[test]
fn a_second_cnf_of_the_same_purpose_keeps_the_rules_unless_one_is_at_home() {
    let mut world = world();
    world.pod("a", 1, json!({}));
    world.pod("shop/b", 2, json!({}));
    world.app("web", json!({}));
    world.app("shop/web", json!({}));
    world.cnf("elsewhere/cnf1", Some("cnf1"));
    assert_eq!(wanted(&world, "cnf1"), "1:plain 2:keep");
    assert_eq!([reason(&world, "web"), reason(&world, "shop/web")], [None, Some(Reason::AmbiguousCnf)]);
}

#[test]
fn an_application_that_turns_unreadable_keeps_its_members() {
    let mut world = world();
    world.cnf("cnf2", Some("cnf2"));
    world.pod("a", 1, json!({}));
    world.app("web", json!({"cnfPurpose": "cnf2"}));
    world.app_with("web", json!({"spec": {"podSelector": 7}}));
    assert_eq!(wanted(&world, "cnf2"), "1:plain");
    world.app("new", json!({"podSelector": 7}));
    assert_eq!(reason(&world, "new"), Some(Reason::InvalidSpec));
}

#[test]
fn faulty_traffic_keeps_the_rules_and_is_never_read_as_everywhere() {
    for (spec, why) in [
        (json!({"destinations": []}), Reason::InvalidSpec),
        (json!({"destinations": ["10.0.0.0/8; reboot"]}), Reason::InvalidSpec),
        (json!({"excludedDestinations": ["fd00::/8"]}), Reason::InvalidSpec),
        (json!({"routingTable": 3}), Reason::TableNotAllowed),
    ] {
        let mut world = world();
        world.pod("a", 1, json!({}));
        world.app("web", spec.clone());
        assert_eq!((wanted(&world, "cnf1").as_str(), reason(&world, "web")), ("1:keep", Some(why)), "{spec}");
    }
}

#[test]
fn an_application_that_waits_for_the_nodes_lets_no_other_widen_its_traffic() {
    let mut world = world();
    world.index.apply(Event::Watch(Kind::Nodes, WatchState::Stopped));
    world.pod("a", 1, json!({}));
    world.app("split", json!({"nodeSelector": {}}));
    assert_eq!((wanted(&world, "cnf1").as_str(), reason(&world, "split")), ("1:keep", Some(Reason::Syncing)));
    world.app("web", json!({}));
    assert_eq!(wanted(&world, "cnf1"), "1:if-untouched");
}

#[test]
fn a_pod_follows_the_labels_of_its_node() {
    let mut world = world();
    world.pod("a", 1, json!({"spec": {"nodeName": "edge"}}));
    world.app("web", json!({"nodeSelector": {"matchLabels": {"wan": "yes"}}}));
    for (label, expected) in [(Some("yes"), "1:plain"), (Some("no"), ""), (Some("yes"), "1:plain"), (None, "")] {
        world.node("edge", label);
        assert_eq!(wanted(&world, "cnf1"), expected);
    }
}

#[test]
fn removals_pause_while_a_watch_is_behind_or_lists_again() {
    let mut world = world();
    world.app("web", json!({}));
    world.pod("a", 1, json!({}));
    for (watch, is_paused, expected) in [
        (WatchState::Behind, true, "1:plain"),
        (WatchState::CaughtUp, false, "1:plain"),
        (WatchState::Listing, true, "1:plain"),
        (WatchState::Listed, false, ""),
    ] {
        let change = world.index.apply(Event::Watch(Kind::Pods, watch));
        assert!(change.pause, "{watch:?}");
        assert_eq!((!world.state().pauses.is_empty(), wanted(&world, "cnf1").as_str()), (is_paused, expected));
    }
}

#[test]
fn a_lingering_replica_gives_way_for_good_to_any_pod_that_has_its_address() {
    let terminating = json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}});
    for is_replica in [true, false] {
        let mut world = world();
        world.cnf("cnf2", Some("cnf2"));
        world.replica("cnf1-old", 9, terminating.clone());
        assert_eq!(replicas(&world, "cnf1"), "cnf1-old");
        let _ = if is_replica { world.replica("cnf2-new", 9, json!({})) } else { world.pod("cnf2-new", 9, json!({})) };
        assert_eq!((replicas(&world, "cnf1").as_str(), replicas(&world, "cnf2").is_empty()), ("", !is_replica));
        world.remove_pod("cnf2-new");
        assert_eq!(replicas(&world, "cnf1"), "");
    }
}

#[derive(Clone, Debug)]
enum Object {
    Pod(&'static str, Option<(u32, &'static str, &'static str, &'static str)>),
    Application(&'static str, Option<Value>),
    Cnf(&'static str, Option<&'static str>),
    Namespace(&'static str, Option<&'static str>),
    Node(&'static str, Option<&'static str>),
}

impl Object {
    fn name(&self) -> &'static str {
        let (Self::Pod(name, _)
        | Self::Application(name, _)
        | Self::Cnf(name, _)
        | Self::Namespace(name, _)
        | Self::Node(name, _)) = self;
        name
    }

    fn apply(self, world: &mut World) -> Change {
        match self {
            Self::Pod(name, Some((n, app, phase, node))) => {
                let (metadata, spec) = (json!({"labels": {"app": app}}), json!({"nodeName": node}));
                world.pod(name, n, json!({"metadata": metadata, "spec": spec, "status": {"phase": phase}}))
            }
            Self::Pod(name, None) => world.remove_pod(name),
            Self::Application(name, Some(spec)) => world.app(name, spec),
            Self::Application(name, None) => world.remove_app(name),
            Self::Cnf(name, purpose) => world.cnf(name, purpose),
            Self::Namespace(name, wan) => world.namespace(name, wan),
            Self::Node(name, wan) => world.node(name, wan),
        }
    }
}

fn object() -> impl Strategy<Value = Object> {
    use prop::{option::weighted, sample::select};
    let expression = |operator| json!({"podSelector": {"matchLabels": null, "matchExpressions": [{"key": "app", "operator": operator, "values": ["db", "api"]}]}});
    let specs = vec![
        json!({}),
        json!({"appNamespace": null}),
        json!({"appNamespace": "shop", "cnfPurpose": "cnf2"}),
        json!({"appNamespace": null, "namespaceSelector": {"matchLabels": {"wan": "yes"}}}),
        json!({"nodeSelector": {"matchLabels": {"wan": "yes"}}}),
        json!({"destinations": ["10.0.0.0/8"], "routingTable": 2}),
        json!({"podSelector": null}),
        expression("In"),
        expression("NotIn"),
    ];
    let phase = select(&["Running", "Running", "Failed"]);
    let pod = (0..4u32, select(&["web", "db", "api"]), phase, select(&["n1", "n2"]));
    let wan = || weighted(0.8, select(&["yes", "no"]));
    prop_oneof![
        4 => (select(&["a", "b", "shop/a", "shop-x/a"]), weighted(0.8, pod)).prop_map(|(name, it)| Object::Pod(name, it)),
        3 => (select(&["x", "y", "shop/x"]), weighted(0.8, select(specs))).prop_map(|(name, it)| Object::Application(name, it)),
        1 => (select(&["cnf1", "shop/cnf", "edge/cnf"]), weighted(0.8, select(&["cnf1", "cnf2"]))).prop_map(|(name, it)| Object::Cnf(name, it)),
        1 => (select(&["default", "shop"]), wan()).prop_map(|(name, it)| Object::Namespace(name, it)),
        1 => (select(&["n1", "n2"]), wan()).prop_map(|(name, it)| Object::Node(name, it)),
    ]
}

const CNFS: [&str; 3] = ["cnf1", "shop/cnf", "edge/cnf"];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_order_of_events_ends_where_a_fresh_start_would(events in prop::collection::vec(object(), 1..40)) {
        let (mut world, mut fresh) = (world(), world());
        events.iter().cloned().for_each(|event| drop(event.apply(&mut world)));
        // Applications go last, so that they find their pods by a scan and not through the inverted index.
        let last: BTreeMap<_, _> = events.into_iter().map(|it| ((matches!(it, Object::Application(..)), it.name()), it)).collect();
        last.into_values().for_each(|object| drop(object.apply(&mut fresh)));
        prop_assert_eq!(CNFS.map(|cnf| world.desires(cnf)), CNFS.map(|cnf| fresh.desires(cnf)));
        let selected = |world: &World| Vec::from_iter(world.state().applications.iter().map(|(key, it)| (key.clone(), it.selected.clone())));
        prop_assert_eq!(selected(&world), selected(&fresh));
    }

    #[test]
    fn a_change_names_exactly_the_addresses_whose_desire_differs(events in prop::collection::vec(object(), 1..40)) {
        let mut world = world();
        for event in events {
            let before = CNFS.map(|cnf| BTreeMap::from_iter(world.desires(cnf)));
            let change = event.apply(&mut world);
            for (cnf, before) in CNFS.into_iter().zip(before).filter(|(cnf, _)| world.state().cnfs.contains_key(&key(cnf))) {
                let after = BTreeMap::from_iter(world.desires(cnf));
                let differing = BTreeSet::from_iter(before.keys().chain(after.keys()).filter(|it| before.get(it) != after.get(it)));
                let named = change.cnfs.get(&key(cnf)).into_iter().flat_map(|change| change.addresses.keys());
                prop_assert_eq!(BTreeSet::from_iter(named), differing);
            }
        }
    }
}

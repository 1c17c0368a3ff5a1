//! The incremental index against one built from scratch, and its choices of CNF and scope.

use std::collections::BTreeMap;

use lab::{ip, manifest_of_app, manifest_of_pod};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{application::CrossNamespace, *};
use crate::{api, cluster::slim};

fn key(name: &str) -> Key {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    Key::new(namespace, name)
}

impl Index {
    fn with(cross_namespace: CrossNamespace) -> Self {
        let mut index = Self { policy: Policy { cross_namespace, ..Policy::default() }, ..Self::default() };
        index.cnf("cnf1", Some("cnf1"));
        index
    }

    fn cnf(&mut self, name: &str, purpose: Option<&str>) {
        let selector = Selector::new(&Default::default()).unwrap();
        self.set_deployment(key(name), purpose.map(|purpose| Deployment { purpose: purpose.into(), selector }));
    }

    fn pod(&mut self, name: &str, n: u32, changes: Value) {
        let pod: slim::Pod = serde_json::from_value(manifest_of_pod(name, n, &changes)).unwrap();
        self.set_pod(key(name), Some(pod.project(true)));
    }

    fn app(&mut self, name: &str, spec: Value) {
        let changes = json!({"metadata": {"finalizers": [api::FINALIZER]}, "spec": spec});
        let application: slim::Application = serde_json::from_value(manifest_of_app(name, &changes)).unwrap();
        self.set_application(key(name), Some(application.project()));
    }

    fn wanted(&self, cnf: &str) -> Vec<(Ipv4Addr, Desire)> {
        let Some(goal) = self.cnfs.get(&key(cnf)).map(|cnf| cnf.goal.borrow()) else { return Vec::new() };
        goal.wanted.addresses().map(|address| (address, goal.wanted.desire(address).unwrap())).collect()
    }

    fn reason(&self, application: &str) -> Option<api::Reason> {
        Some(self.applications[&key(application)].placement.problem.as_ref()?.reason)
    }
}

#[test]
fn a_pod_event_that_changes_no_membership_causes_no_work() {
    let mut index = Index::with(CrossNamespace::Any);
    index.app("web", json!({}));
    index.pod("a", 1, json!({"status": {"phase": "Pending"}}));
    index.take_changes();
    let goal = index.cnfs[&key("cnf1")].goal.subscribe();
    let ready =
        json!({"conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": [{"restartCount": 3}]});
    index.pod("a", 1, json!({"metadata": {"annotations": {"a": "b"}, "labels": {"other": "x"}}, "status": ready}));
    assert!(index.take_changes().applications.is_empty() && !goal.has_changed().unwrap());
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
                let mut index = Index::with(policy);
                index.set_namespace(Key::new("", "bank"), Some(Labels::default()));
                index.pod("bank/vault", 1, json!({}));
                index.app(application, spec.clone());
                assert_eq!(index.wanted("cnf1").len(), usize::from(is_allowed), "{policy:?} {application} {spec}");
            }
        }
    }
}

#[test]
fn a_second_cnf_of_the_same_purpose_keeps_the_rules_unless_one_is_at_home() {
    let mut index = Index::with(CrossNamespace::CnfNamespace);
    index.pod("a", 1, json!({}));
    index.pod("shop/b", 2, json!({}));
    index.app("web", json!({}));
    index.app("shop/web", json!({}));
    index.cnf("elsewhere/cnf1", Some("cnf1"));
    assert_eq!(index.wanted("cnf1"), [(ip(1), Desire::Steer), (ip(2), Desire::Keep)]);
    assert_eq!([index.reason("web"), index.reason("shop/web")], [None, Some(api::Reason::AmbiguousCnf)]);
}

#[test]
fn an_application_that_turns_unreadable_or_is_pruned_keeps_its_members() {
    let mut index = Index::with(CrossNamespace::Any);
    index.cnf("cnf2", Some("cnf2"));
    index.pod("a", 1, json!({}));
    index.app("web", json!({"cnfPurpose": "cnf2"}));
    for spec in [json!({"podSelector": 7}), json!({})] {
        index.app("web", spec);
        assert_eq!(index.wanted("cnf2"), [(ip(1), Desire::Steer)]);
    }
    index.app("new", json!({"podSelector": 7}));
    assert_eq!(index.reason("new"), Some(api::Reason::InvalidSpec));
}

#[derive(Clone, Debug)]
enum Object {
    Pod(&'static str, Option<(u32, &'static str, &'static str)>),
    Application(&'static str, Option<Value>),
    Cnf(&'static str, Option<&'static str>),
    Namespace(&'static str, Option<&'static str>),
}

impl Object {
    fn name(&self) -> &'static str {
        let (Self::Pod(name, _) | Self::Application(name, _) | Self::Cnf(name, _) | Self::Namespace(name, _)) = self;
        name
    }

    fn apply(self, index: &mut Index) {
        match self {
            Self::Pod(name, Some((n, app, phase))) => {
                index.pod(name, n, json!({"metadata": {"labels": {"app": app}}, "status": {"phase": phase}}));
            }
            Self::Pod(name, None) => index.set_pod(key(name), None),
            Self::Application(name, Some(spec)) => {
                // Stands for an edit's new generation, without which a lost field passes for pruning.
                index.applications.get_mut(&key(name)).into_iter().for_each(|it| it.application.generation = -1);
                index.app(name, spec);
            }
            Self::Application(name, None) => index.set_application(key(name), None),
            Self::Cnf(name, purpose) => index.cnf(name, purpose),
            Self::Namespace(name, wan) => {
                index.set_namespace(
                    Key::new("", name),
                    wan.map(|wan| Labels::new(&[("wan".into(), wan.into())].into())),
                );
            }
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
        json!({"podSelector": null}),
        expression("In"),
        expression("NotIn"),
    ];
    let pod = (0..4u32, select(&["web", "db", "api"]), select(&["Running", "Running", "Failed"]));
    prop_oneof![
        4 => (select(&["a", "b", "shop/a", "shop-x/a"]), weighted(0.8, pod)).prop_map(|(name, it)| Object::Pod(name, it)),
        3 => (select(&["x", "y", "shop/x"]), weighted(0.8, select(specs))).prop_map(|(name, it)| Object::Application(name, it)),
        1 => (select(&["cnf1", "shop/cnf", "edge/cnf"]), weighted(0.8, select(&["cnf1", "cnf2"]))).prop_map(|(name, it)| Object::Cnf(name, it)),
        1 => (select(&["default", "shop"]), weighted(0.8, select(&["yes", "no"]))).prop_map(|(name, it)| Object::Namespace(name, it)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_order_of_events_ends_where_a_fresh_start_would(events in prop::collection::vec(object(), 1..40)) {
        let (mut index, mut fresh) = (Index::with(CrossNamespace::CnfNamespace), Index::with(CrossNamespace::CnfNamespace));
        events.iter().cloned().for_each(|event| event.apply(&mut index));
        // Applications go last, so that they find their pods by a scan and not through the inverted index.
        let last: BTreeMap<_, _> = events.into_iter().map(|it| ((matches!(it, Object::Application(..)), it.name()), it)).collect();
        last.into_values().for_each(|object| object.apply(&mut fresh));
        for cnf in ["cnf1", "shop/cnf", "edge/cnf"] {
            prop_assert_eq!(index.wanted(cnf), fresh.wanted(cnf));
        }
        let selected = |index: Index| index.applications.into_iter().map(|(key, it)| (key, it.selected)).collect::<Vec<_>>();
        prop_assert_eq!(selected(index), selected(fresh));
    }
}

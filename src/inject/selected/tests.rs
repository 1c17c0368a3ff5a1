//! Which pods the entries catch, by the API server's own rules for selectors.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{entries::Plan, *};
use crate::{
    api::{self, LabelSelector},
    index::Policy,
    model::{CnfNamespaces, Labels},
    world::{World, key},
};

struct Site {
    scopes: Scopes,
    cnf_namespaces: CnfNamespaces,
    client_config: WebhookClientConfig,
}

impl Site {
    /// The CNF is in `default`, and the controller in `system`.
    fn with(applications: impl IntoIterator<Item = (String, Value)>) -> Self {
        let mut world = World::new(Policy::default());
        for (name, spec) in applications {
            world.app(&name, spec);
        }
        Self {
            scopes: world.index.scopes().unwrap(),
            cnf_namespaces: CnfNamespaces::Listed(vec!["default".into()]),
            client_config: WebhookClientConfig { url: Some("https://webhook/inject".into()), ..Default::default() },
        }
    }

    fn surroundings(&self) -> Surroundings<'_> {
        Surroundings {
            own_namespace: "system",
            cnf_namespaces: &self.cnf_namespaces,
            client_config: &self.client_config,
        }
    }

    fn plan(&self) -> Plan<'_> {
        Plan::new(&self.scopes, &self.surroundings())
    }

    fn entries(&self) -> Vec<Value> {
        self.plan().entries(&self.surroundings())
    }

    /// The paths at which the API server would call for a pod. A label that starts with `ns:` is its namespace's.
    fn calls(&self, namespace: &str, labels: &str) -> String {
        let pairs = || labels.split_whitespace().filter_map(|pair| pair.split_once('='));
        let of_namespace = pairs().filter_map(|(key, value)| Some((key.strip_prefix("ns:")?, value)));
        let of_namespace = owned(of_namespace.chain([("kubernetes.io/metadata.name", namespace)]));
        let of_pod = owned(pairs().filter(|(key, _)| !key.starts_with("ns:")));
        let entries = self.entries();
        let matching = entries
            .iter()
            .filter(|it| matches(&it["namespaceSelector"], &of_namespace) && matches(&it["objectSelector"], &of_pod));
        matching.map(|it| it["clientConfig"]["url"].as_str().unwrap().trim_start_matches("https://webhook")).collect()
    }
}

fn owned<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Labels {
    Labels::new(&pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect::<BTreeMap<_, _>>())
}

fn matches(selector: &Value, labels: &Labels) -> bool {
    serde_json::from_value::<LabelSelector>(selector.clone()).unwrap().parse().unwrap().matches(labels)
}

fn by_app(value: &str) -> Value {
    json!({"podSelector": {"matchLabels": {"app": value}}})
}

#[test]
fn the_api_server_calls_for_selected_pods_alone_and_never_for_those_that_a_cold_start_needs() {
    let site = Site::with([
        ("web".into(), json!({"appNamespace": null})),
        (
            "wan".into(),
            json!({"appNamespace": null, "namespaceSelector": {"matchLabels": {"wan": "yes"}}, "podSelector": {"matchLabels": null}}),
        ),
        ("shop/db".into(), by_app("db")),
        ("shop/faulty".into(), json!({"podSelector": {"matchLabels": {"app": "faulty"}}, "routingTable": 7})),
        ("shop/no-cnf".into(), json!({"podSelector": {"matchLabels": {"app": "early"}}, "cnfPurpose": "absent"})),
        ("shop/lan".into(), json!({"podSelector": {"matchLabels": {"app": "lan"}}, "network": "off"})),
        ("shop/grab".into(), json!({"podSelector": {"matchLabels": {"app": "ledger"}}, "appNamespace": "bank"})),
    ]);
    let (wait, purpose) = (api::WAIT_LABEL, api::PURPOSE_LABEL);
    for (namespace, labels, is_called) in [
        ("shop", "app=web".into(), true),
        ("default", "app=web".into(), true),
        ("shop", "app=other".into(), false),
        ("shop", "app=other ns:wan=yes".into(), true),
        ("shop", "app=db".into(), true),
        ("bank", "app=db".into(), false),
        ("shop", "app=faulty".into(), true),
        ("shop", "app=early".into(), true),
        ("shop", "app=lan".into(), true),
        ("bank", "app=ledger".into(), false),
        ("kube-system", "app=web".into(), false),
        ("system", "app=web".into(), false),
        ("shop", format!("app=web {wait}=false"), false),
        ("shop", format!("app=web ns:{wait}=false"), false),
        ("default", format!("app=web {purpose}=cnf1"), false),
        ("shop", format!("app=web {purpose}=cnf1"), true),
    ] {
        assert_eq!(site.calls(namespace, &labels), if is_called { "/inject" } else { "" }, "{namespace} {labels}");
    }
}

#[test]
fn applications_with_the_same_selectors_share_an_entry_and_an_edit_renames_it() {
    let site = Site::with([("shop/a".into(), by_app("web")), ("shop/b".into(), by_app("web"))]);
    let edited = Site::with([("shop/a".into(), by_app("web")), ("shop/b".into(), by_app("db"))]);
    assert_eq!([site.entries().len(), edited.entries().len()], [1, 2]);
    assert_eq!(Vec::from_iter(edited.plan().held_by(&site.plan().names()).into_keys()), [key("shop/a")]);
}

#[test]
fn a_tenants_selectors_crowd_only_its_own_namespace() {
    let values: Vec<_> = (0..1024).map(|n| format!("{n:063}")).collect();
    let expression = |key: &str| json!({"key": key, "operator": "NotIn", "values": values});
    let large = json!({"podSelector": {"matchExpressions": [expression("a"), expression("b"), expression("c")]}});
    let refused = json!({"podSelector": {"matchLabels": {format!("{}/app", "a".repeat(254)): "web"}}});
    for (why, of_tenant) in [
        ("many", Vec::from_iter((0..2000).map(|n| by_app(&n.to_string())))),
        ("large", vec![large]),
        ("refused by Kubernetes", vec![refused]),
    ] {
        let of_tenant = of_tenant.into_iter().enumerate().map(|(n, spec)| (format!("tenant/{n}"), spec));
        let site = Site::with(of_tenant.chain((0..40).map(|n| (format!("shop/{n}"), by_app(&format!("web-{n}"))))));
        let calls = [("tenant", "app=other"), ("shop", "app=web-7"), ("shop", "app=other"), ("bank", "app=web-7")];
        assert_eq!(calls.map(|(namespace, it)| site.calls(namespace, it)), ["/undecided", "/inject", "", ""], "{why}");
        assert_eq!(site.plan().held_by(&site.plan().names()), site.scopes, "{why}");
    }
}

#[test]
fn any_number_of_namespaces_fits_in_etcd_and_is_held() {
    for count in [1000, 4500] {
        let site = Site::with((0..count).map(|n| (format!("{n:063}/web"), by_app("web"))));
        let entries = site.entries();
        // Two certificates and the managed fields are stored with each entry too.
        assert!(json!(entries).to_string().len() + 1800 * entries.len() < 1_500_000, "{count}");
        assert_eq!(site.calls(&format!("{:063}", count - 1), "app=web"), "/undecided");
        assert_eq!(site.calls("elsewhere", "app=web").is_empty(), count == 1000);
    }
}

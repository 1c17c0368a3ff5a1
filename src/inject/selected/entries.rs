//! From the applications' selectors to webhook entries. Pure.
//!
//! All entries share one object in etcd, which takes 1.5 MiB, and one bad entry makes the API server refuse them all.
//! So the selectors are grouped by the namespace that they select in, and each group has a bounded share. A group that
//! exceeds its share, or has a selector that Kubernetes would refuse, is crowded: the API server then calls for every
//! pod of that namespace, and the controller decides. That costs no other namespace anything.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::admissionregistration::v1::WebhookClientConfig;
use serde_json::{Value, json};

use super::UNDECIDED_PATH;
use crate::{
    api,
    inject::{configurations::SELECTED_SUFFIX, fingerprint},
    model::{CnfNamespaces, Key, Requirement, Scope, Scopes, Selector},
};

/// What an entry takes in etcd besides its selectors: two certificates, its rules and its managed fields.
const ENTRY_BYTES: usize = 2500;
/// Leaves room for the list of crowded namespaces.
const ALL_BYTES: usize = 1_000_000;
const NAMESPACE_BYTES: usize = ALL_BYTES / 8;
/// For the applications that name no namespace. When those are crowded, every pod of the cluster needs the controller.
const CLUSTER_WIDE_BYTES: usize = ALL_BYTES / 2;
/// With more crowded namespaces than this, their list would not fit, and every namespace counts as crowded.
const MOST_CROWDED: usize = 4000;
const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";
const SYSTEM_NAMESPACES: [&str; 2] = ["kube-system", "kube-node-lease"];

pub struct Surroundings<'a> {
    pub own_namespace: &'a str,
    pub cnf_namespaces: &'a CnfNamespaces,
    /// Where the webhook is served.
    pub client_config: &'a WebhookClientConfig,
}

/// The part of an entry that differs from the next. Each list holds the requirements of a label selector.
#[derive(Clone, Default)]
struct Entry {
    namespaces: Vec<Value>,
    pods: Vec<Value>,
    is_undecided: bool,
}

/// The entries for the applications that select in one namespace, or for those that name none.
#[derive(Default)]
struct Group<'a> {
    entries: BTreeMap<String, Entry>,
    /// The names of each application's entries.
    needs: Vec<(&'a Key, Vec<String>)>,
    bytes: usize,
}

pub struct Plan<'a> {
    scopes: &'a Scopes,
    entries: BTreeMap<String, Entry>,
    /// The names of the entries that hold each application's pods. One that is left out has no pods to hold.
    needs: BTreeMap<&'a Key, Vec<String>>,
    /// `None` stands for every namespace.
    crowded: BTreeSet<Option<&'a str>>,
}

impl<'a> Plan<'a> {
    pub fn new(scopes: &'a Scopes, surroundings: &Surroundings) -> Self {
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for (key, scope) in scopes {
            let namespace = scope.namespace.as_deref();
            if namespace.is_none_or(|name| is_label_value(name) && !surroundings.exempt().contains(&name)) {
                by_namespace.entry(namespace).or_default().push((key, scope));
            }
        }
        let mut plan = Self { scopes, entries: BTreeMap::new(), needs: BTreeMap::new(), crowded: BTreeSet::new() };
        let mut groups = Vec::new();
        for (&namespace, applications) in &by_namespace {
            let share = if namespace.is_some() { NAMESPACE_BYTES } else { CLUSTER_WIDE_BYTES };
            match Group::within(share, applications, surroundings) {
                Some(group) => groups.push((namespace, group)),
                None => {
                    plan.crowded.insert(namespace);
                }
            }
        }
        // The smallest go first, so a namespace loses its entries only to namespaces that ask for less.
        groups.sort_by_key(|(namespace, group)| (namespace.is_some(), group.bytes));
        let mut bytes = 0;
        for (namespace, group) in groups {
            bytes += group.bytes;
            if bytes <= ALL_BYTES {
                plan.entries.extend(group.entries);
                plan.needs.extend(group.needs);
            } else {
                plan.crowded.insert(namespace);
            }
        }
        if !plan.crowded.is_empty() {
            let undecided = plan.undecided_entries(surroundings);
            let applications = plan.crowded.iter().filter_map(|namespace| by_namespace.get(namespace)).flatten();
            plan.needs.extend(applications.map(|&(key, _)| (key, undecided.keys().cloned().collect())));
            plan.entries.extend(undecided);
        }
        plan
    }

    pub fn names(&self) -> BTreeSet<&str> {
        self.entries.keys().map(String::as_str).collect()
    }

    /// The namespaces in which the controller decides, for a person to read.
    pub fn crowded(&self) -> Vec<&str> {
        self.crowded.iter().map(|namespace| namespace.unwrap_or("the cluster as a whole")).collect()
    }

    /// The applications whose pods are held by the entries of these names.
    pub fn held_by(&self, stored: &BTreeSet<&str>) -> Scopes {
        let is_held = |key| self.needs.get(key).into_iter().flatten().all(|name| stored.contains(name.as_str()));
        self.scopes.iter().filter(|(key, _)| is_held(*key)).map(|(key, scope)| (key.clone(), scope.clone())).collect()
    }

    pub fn entries(&self, surroundings: &Surroundings) -> Vec<Value> {
        let complete = |(name, entry): (&String, &Entry)| {
            let mut webhook = entry.webhook(surroundings);
            webhook["name"] = name.as_str().into();
            webhook["clientConfig"]["caBundle"] = json!(surroundings.client_config.ca_bundle);
            webhook
        };
        self.entries.iter().map(complete).collect()
    }

    fn undecided_entries(&self, surroundings: &Surroundings) -> BTreeMap<String, Entry> {
        let listed: Option<Vec<&str>> = self.crowded.iter().copied().collect();
        let listed = listed.filter(|names| names.len() <= MOST_CROWDED);
        let entries = Entry { is_undecided: true, ..Entry::default() }.in_namespaces(listed.as_deref(), surroundings);
        entries.into_iter().map(|entry| (entry.name(surroundings), entry)).collect()
    }
}

impl<'a> Group<'a> {
    /// Nothing, if the applications are crowded.
    fn within(share: usize, applications: &[(&'a Key, &Scope)], surroundings: &Surroundings) -> Option<Self> {
        let mut group = Self::default();
        for &(key, scope) in applications {
            let namespaces = scope.namespaces.clone().unwrap_or_default();
            let entry = Entry {
                namespaces: requirements(&namespaces, share)?,
                pods: requirements(&scope.pods, share)?,
                is_undecided: false,
            };
            let only = scope.namespace.as_deref().map(|name| [name]);
            let mut names = Vec::new();
            for entry in entry.in_namespaces(only.as_ref().map(|only| &only[..]), surroundings) {
                let (name, bytes) = (entry.name(surroundings), entry.bytes());
                if group.entries.insert(name.clone(), entry).is_none() {
                    group.bytes += bytes;
                }
                names.push(name);
            }
            group.needs.push((key, names));
            if group.bytes > share {
                return None;
            }
        }
        Some(group)
    }
}

impl Entry {
    /// Limits the entry to these namespaces, and leaves out the CNFs' pods: they must start with no controller. That
    /// can take two entries, since a selector cannot say "no purpose label, or no CNF namespace".
    fn in_namespaces(self, only: Option<&[&str]>, surroundings: &Surroundings) -> Vec<Self> {
        let with = |operator, names: &[&str], has_cnfs: bool| {
            let mut entry = self.clone();
            entry.namespaces.extend((!names.is_empty()).then(|| requirement(NAMESPACE_NAME, operator, names)));
            entry.pods.extend(has_cnfs.then(|| requirement(api::PURPOSE_LABEL, "DoesNotExist", &[])));
            entry
        };
        match (only, surroundings.cnf_namespaces.listed()) {
            (Some(only), _) => {
                let (of_cnfs, others): (Vec<&str>, Vec<&str>) =
                    only.iter().partition(|name| surroundings.cnf_namespaces.contains(name));
                let parts = [(of_cnfs, true), (others, false)].into_iter().filter(|(names, _)| !names.is_empty());
                parts.map(|(names, has_cnfs)| with("In", &names, has_cnfs)).collect()
            }
            (None, Some(of_cnfs)) => vec![with("In", &of_cnfs, true), with("NotIn", &of_cnfs, false)],
            (None, None) => vec![with("In", &[], true)],
        }
    }

    fn bytes(&self) -> usize {
        ENTRY_BYTES + json!([self.namespaces, self.pods]).to_string().len()
    }

    fn name(&self, surroundings: &Surroundings) -> String {
        fingerprint(&self.webhook(surroundings).to_string()) + SELECTED_SUFFIX
    }

    /// With no name and no caBundle.
    fn webhook(&self, surroundings: &Surroundings) -> Value {
        // A pod or a namespace that has the label is left to the chart's entries.
        let unlabelled = requirement(api::WAIT_LABEL, "NotIn", &["true", "false"]);
        let of_namespaces = [requirement(NAMESPACE_NAME, "NotIn", &surroundings.exempt()), unlabelled.clone()];
        let of_pods = [requirement(api::NAME_LABEL, "NotIn", &[api::PROGRAM]), unlabelled];
        json!({
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "reinvocationPolicy": "IfNeeded",
            "timeoutSeconds": 5,
            "clientConfig": surroundings.target(self.is_undecided),
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"], "scope": "Namespaced"},
            ],
            "namespaceSelector": {"matchExpressions": Vec::from_iter(of_namespaces.iter().chain(&self.namespaces))},
            "objectSelector": {"matchExpressions": Vec::from_iter(of_pods.iter().chain(&self.pods))},
            // An API server from before Kubernetes 1.28 drops this.
            "matchConditions": [
                {"name": "not-on-the-host-network", "expression": "!has(object.spec.hostNetwork) || !object.spec.hostNetwork"},
            ],
        })
    }
}

impl Surroundings<'_> {
    /// The namespaces whose pods no selector holds, so that a site can start from cold.
    fn exempt(&self) -> Vec<&str> {
        SYSTEM_NAMESPACES.into_iter().chain([self.own_namespace]).collect()
    }

    fn target(&self, is_undecided: bool) -> WebhookClientConfig {
        let mut target = WebhookClientConfig { ca_bundle: None, ..self.client_config.clone() };
        if is_undecided && let Some(service) = &mut target.service {
            service.path = Some(UNDECIDED_PATH.into());
        }
        if is_undecided && let Some(url) = &mut target.url {
            let origin: Vec<_> = url.split('/').take(3).collect();
            *url = origin.join("/") + UNDECIDED_PATH;
        }
        target
    }
}

fn requirement(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": operator, "values": values})
}

/// Nothing, if Kubernetes would refuse the selector, or if it has more than `most` bytes.
fn requirements(selector: &Selector, most: usize) -> Option<Vec<Value>> {
    let bytes: usize = selector.requirements().flat_map(Requirement::values).map(str::len).sum();
    let checked = |it: &Requirement| {
        let values: Vec<_> = it.values().collect();
        let is_valid = is_label_key(&it.key) && values.iter().all(|value| value.is_empty() || is_label_value(value));
        is_valid.then(|| requirement(&it.key, it.operator(), &values))
    };
    if bytes > most { None } else { selector.requirements().map(checked).collect() }
}

/// Whether the text starts and ends with a letter or a digit, and has only those and `inner` in between.
fn is_word(text: &str, inner: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_alphanumeric();
    text.starts_with(is_plain) && text.ends_with(is_plain) && text.chars().all(|it| is_plain(it) || inner.contains(it))
}

fn is_label_value(text: &str) -> bool {
    text.len() <= 63 && is_word(text, "-_.")
}

fn is_label_key(key: &str) -> bool {
    let Some((prefix, name)) = key.split_once('/') else { return is_label_value(key) };
    let is_domain = prefix.len() <= 253
        && !prefix.contains(|character: char| character.is_ascii_uppercase())
        && prefix.split('.').all(|part| is_word(part, "-"));
    is_domain && is_label_value(name)
}

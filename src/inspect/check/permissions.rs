//! What the controller's account must be allowed, by the list from which the chart makes its roles.

use std::{collections::BTreeSet, fmt};

use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::{api::PostParams, core::Request};
use serde::Deserialize;
use serde_json::json;

use crate::{
    fleet::{Failure, Link},
    model::Key,
};

const LIST: &str = include_str!("../../../deploy/helm/sdewan-sync/files/permissions.yaml");

/// A section that is not named here fails a test, so that none is left unchecked.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Sections {
    cluster: Vec<Rule>,
    webhook: Vec<Rule>,
    selected: Vec<Rule>,
    secrets: Vec<Rule>,
    lease: Vec<Rule>,
    certificate: Vec<Rule>,
    links: Vec<Rule>,
    endpoints: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Rule {
    api_groups: [String; 1],
    resources: Vec<String>,
    #[serde(default)]
    resource_names: Vec<String>,
    verbs: Vec<String>,
    #[serde(default)]
    optional: bool,
}

/// The controller's flags that decide which permissions it needs.
#[derive(Default)]
pub struct Setup {
    /// Nothing, if it runs without election.
    pub lease_namespace: Option<String>,
    /// The name of the webhook's configuration, in the namespace of its Secret.
    pub webhook: Option<Key>,
    pub holds_selected_pods: bool,
    /// Nothing, if there is no agent.
    pub agent_namespace: Option<String>,
}

/// One verb on one resource.
#[derive(Clone, Default)]
pub struct Need {
    verb: String,
    group: String,
    resource: String,
    namespace: Option<String>,
    name: Option<String>,
    pub is_optional: bool,
}

impl Rule {
    fn needs(&self, namespace: Option<&str>) -> Vec<Need> {
        let mut names: Vec<_> = self.resource_names.iter().cloned().map(Some).collect();
        if names.is_empty() {
            names.push(None);
        }
        let mut needs = Vec::new();
        for resource in &self.resources {
            for verb in &self.verbs {
                needs.extend(names.iter().map(|name| Need {
                    verb: verb.clone(),
                    group: self.api_groups[0].clone(),
                    resource: resource.clone(),
                    namespace: namespace.map(String::from),
                    name: name.clone(),
                    is_optional: self.optional,
                }));
            }
        }
        needs
    }
}

impl Setup {
    /// `secrets` are those that the CNFs name.
    pub fn needs(&self, secrets: &BTreeSet<Key>) -> Result<Vec<Need>, Box<serde_saphyr::Error>> {
        let list = LIST.replace("NAME", self.webhook.as_ref().map_or("", Key::name));
        let sections: Sections = serde_saphyr::from_str(&list)?;
        let of = |rules: &[Rule], namespace| Vec::from_iter(rules.iter().flat_map(|rule| rule.needs(namespace)));
        let mut needs = of(&sections.cluster, None);
        if let Some(namespace) = &self.lease_namespace {
            needs.extend(of(&sections.lease, Some(namespace)));
        }
        if let Some(webhook) = &self.webhook {
            needs.extend(of(&sections.webhook, None));
            needs.extend(of(&sections.certificate, Some(webhook.namespace())));
        }
        if self.holds_selected_pods {
            needs.extend(of(&sections.selected, None));
        }
        if let Some(namespace) = &self.agent_namespace {
            needs.extend(of(&sections.links, Some(namespace)));
            needs.extend(of(&sections.endpoints, Some("default")));
        }
        for secret in secrets {
            let in_namespace = of(&sections.secrets, Some(secret.namespace()));
            needs.extend(in_namespace.into_iter().map(|need| Need { name: Some(secret.name().into()), ..need }));
        }
        Ok(needs)
    }
}

impl Need {
    /// A review is a question, and nothing is stored.
    pub async fn is_granted(&self, link: Link<'_>, account: &Key) -> Result<bool, Failure> {
        let (resource, subresource) = self.resource.split_once('/').unwrap_or((&self.resource, ""));
        let everyone = "system:serviceaccounts";
        let review = json!({"spec": {
            "user": format!("system:serviceaccount:{}:{}", account.namespace(), account.name()),
            "groups": ["system:authenticated", everyone, format!("{everyone}:{}", account.namespace())],
            "resourceAttributes": {
                "verb": self.verb, "group": self.group, "resource": resource, "subresource": subresource,
                "namespace": self.namespace, "name": self.name,
            },
        }});
        let reviews = Request::new("/apis/authorization.k8s.io/v1/subjectaccessreviews");
        let request = reviews.create(&PostParams::default(), review.to_string().into())?;
        let answer: SubjectAccessReview = link.send(request, |reply| Ok(serde_json::from_slice(reply)?)).await?;
        Ok(answer.status.is_some_and(|status| status.allowed))
    }
}

impl fmt::Display for Need {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { verb, resource, .. } = self;
        match (&self.namespace, &self.name) {
            (Some(namespace), Some(name)) if resource == "secrets" => {
                write!(formatter, "{verb} the Secret {namespace}/{name}")
            }
            (Some(namespace), Some(name)) => write!(formatter, "{verb} {resource} {namespace}/{name}"),
            (Some(namespace), None) => write!(formatter, "{verb} {resource} in {namespace}"),
            (None, Some(name)) => write!(formatter, "{verb} {resource} {name}"),
            (None, None) => write!(formatter, "{verb} {resource}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_needs_follow_the_controllers_flags() {
        let words = |setup: Setup| {
            let needs = setup.needs(&[Key::new("edge", "cnf-cert")].into()).unwrap();
            Vec::from_iter(needs.iter().map(Need::to_string))
        };
        let least = words(Setup::default());
        let most = words(Setup {
            lease_namespace: Some("ops".into()),
            webhook: Some(Key::new("home", "sync")),
            holds_selected_pods: true,
            agent_namespace: Some("ops".into()),
        });
        for (need, is_always_needed) in [
            ("watch namespaces", true),
            ("get customresourcedefinitions sdewanapplications.batch.sdewan.akraino.org", true),
            ("get the Secret edge/cnf-cert", true),
            ("create leases in ops", false),
            ("patch sdewannodes in ops", false),
            ("update leases ops/sdewan-sync", false),
            ("patch mutatingwebhookconfigurations sync", false),
            ("patch mutatingwebhookconfigurations sync-selected", false),
            ("create the Secret home/sync-webhook", false),
        ] {
            assert_eq!([&least, &most].map(|all| all.contains(&need.into())), [is_always_needed, true], "{need}");
        }
    }
}

//! Which objects belong to a group: `apply --group` wrote them, from this namespace.

use std::{collections::BTreeSet, rc::Rc};

use kube::{api::ListParams, core::Request};
use serde_json::Value;

use super::{
    Manifests, Visit,
    fault::Fault,
    kind::{Kind, Target},
    link::{Failure, Link},
    marks::{APPLIED_AS, GROUP_LABEL, GROUP_NAMESPACE, Marks, ORDER},
    takeover::MANAGER,
};
use crate::text::some_of;

pub struct Group {
    pub name: String,
    /// The namespace that it belongs to. With none, the context's.
    pub namespace: Option<String>,
    /// Whether the groups of this name in every namespace count as one.
    pub all_namespaces: bool,
}

/// An object that `apply` wrote with a group's name.
struct Member {
    target: Target,
    namespace: Option<String>,
    /// Its place in the input.
    position: usize,
    /// Its group's. An earlier release did not record that.
    group_namespace: Option<String>,
    has_controller: bool,
}

fn identity(kind: &Kind, namespace: &str, name: &str) -> String {
    format!("{}/{}/{namespace}/{name}", kind.gvk.group, kind.gvk.kind)
}

/// Whether `apply` wrote this very object. Operators copy an object with its labels and annotations, and some APIs show
/// it again as another kind, as OpenShift shows a Namespace as a Project.
fn is_original(kind: &Kind, metadata: &Value) -> bool {
    let text = |field: &str| metadata[field].as_str().unwrap_or("");
    let applied_as = metadata["annotations"][APPLIED_AS].as_str();
    let is_our_write = |entry: &Value| {
        let group = entry["apiVersion"].as_str().and_then(|it| it.split_once('/')).map_or("", |(group, _)| group);
        entry["manager"] == MANAGER
            && group == kind.gvk.group
            && entry["fieldsV1"]["f:metadata"]["f:labels"][format!("f:{GROUP_LABEL}")].is_object()
    };
    applied_as.is_none_or(|it| it == identity(kind, text("namespace"), text("name")))
        && metadata["managedFields"].as_array().is_some_and(|entries| entries.iter().any(is_our_write))
}

/// The marks of the group that a stored object is in.
pub fn marks_of(kind: &Kind, metadata: &Value) -> Marks {
    if !is_original(kind, metadata) || metadata["annotations"][ORDER].is_null() {
        return Marks::new();
    }
    let all = [
        ("labels", GROUP_LABEL),
        ("annotations", ORDER),
        ("annotations", GROUP_NAMESPACE),
        ("annotations", APPLIED_AS),
    ];
    all.into_iter().filter_map(|(field, key)| Some((field, key, metadata[field][key].as_str()?.into()))).collect()
}

impl Group {
    fn home<'a>(&'a self, link: Link<'a>) -> &'a str {
        self.namespace.as_deref().unwrap_or(link.client.default_namespace())
    }

    pub(super) fn marks(&self, link: Link<'_>, target: &Target, position: usize) -> Marks {
        vec![
            ("labels", GROUP_LABEL, self.name.clone()),
            ("annotations", ORDER, position.to_string()),
            ("annotations", GROUP_NAMESPACE, self.home(link).into()),
            ("annotations", APPLIED_AS, identity(&target.kind, target.namespace(link), &target.name)),
        ]
    }

    /// What `--prune` removes of these kinds: the group's objects that the input lacks.
    pub(super) async fn stale(
        &self,
        visit: &Visit<'_>,
        link: Link<'_>,
        kinds: Vec<Vec<Kind>>,
        input: &Manifests,
    ) -> Result<Vec<Target>, Fault> {
        let is_in_input = |member: &Member| {
            input.iter().any(|it| {
                let namespace = it.namespace.as_deref().unwrap_or(link.client.default_namespace());
                it.name == member.target.name
                    && member.target.kind.is(&it.kind.group, &it.kind.kind)
                    && member.namespace.as_deref().is_none_or(|own| own == namespace)
            })
        };
        let is_stale = |member: &Member| {
            !member.target.kind.holds_other_objects() && !member.has_controller && !is_in_input(member)
        };
        self.members(visit, link, kinds, input, is_stale).await
    }

    pub(super) async fn everything(&self, visit: &Visit<'_>, link: Link<'_>) -> Result<Vec<Target>, Fault> {
        self.members(visit, link, Kind::all(link).await?, &[], |_| true).await
    }

    /// In the order in which they were applied. Warns of those that are wanted, but are another namespace's.
    async fn members(
        &self,
        visit: &Visit<'_>,
        link: Link<'_>,
        kinds: Vec<Vec<Kind>>,
        input: &Manifests,
        is_wanted: impl Fn(&Member) -> bool,
    ) -> Result<Vec<Target>, Fault> {
        let home = self.home(link);
        let named =
            input.iter().filter_map(|it| if it.is_namespace() { Some(&*it.name) } else { it.namespace.as_deref() });
        let near: BTreeSet<_> = named.chain([home]).collect();
        // Contexts can be namespaces of one cluster. Each of those that are chosen sees to its own.
        let neighbours = if self.namespace.is_none() { visit.site.chosen_neighbours() } else { Vec::new() };
        let (mut ours, mut others) = (Vec::new(), Vec::new());
        for versions in kinds {
            for member in self.list_kind(visit, link, versions, &near).await?.into_iter().filter(&is_wanted) {
                let owner = member.group_namespace.as_deref().or(member.namespace.as_deref());
                let is_ours = match &member.group_namespace {
                    Some(namespace) => namespace == home,
                    None => owner.is_some_and(|namespace| near.contains(namespace)),
                };
                match owner.is_some_and(|namespace| neighbours.contains(&namespace)) {
                    true => {}
                    false if is_ours || self.all_namespaces => ours.push(member),
                    false => others.push(member.target),
                }
            }
        }
        if !others.is_empty() {
            let warning = format!("objects of a group {} that was not applied from {home} are left", self.name);
            visit.warn(warning, format!("{}; -A takes them too", some_of(&others)));
        }
        ours.sort_by_key(|member| (!member.target.kind.is_namespace(), member.position));
        Ok(ours.into_iter().map(|member| member.target).collect())
    }

    /// A user who may not list the kind in every namespace may still do so in the `near` ones.
    async fn list_kind(
        &self,
        visit: &Visit<'_>,
        link: Link<'_>,
        versions: Vec<Kind>,
        near: &BTreeSet<&str>,
    ) -> Result<Vec<Member>, Fault> {
        let (name, is_application) = (versions[0].gvk.kind.clone(), versions[0].is_application());
        let mut listed = Ok(Vec::new());
        // The version that is stored needs no conversion.
        for kind in versions.into_iter().map(Rc::new) {
            listed = self.list(link, &kind, None).await;
            if listed.as_ref().is_err_and(|failure| failure.is(403)) && kind.namespaced {
                for namespace in near {
                    match (self.list(link, &kind, Some(namespace)).await, &mut listed) {
                        (Ok(more), Ok(members)) => members.extend(more),
                        (Err(failure), _) if failure.is(403) => {}
                        (_, Err(earlier)) if !earlier.is(403) => {}
                        (outcome, _) => listed = outcome,
                    }
                }
            }
            if !listed.as_ref().is_err_and(Failure::is_conversion_fault) {
                break;
            }
        }
        match listed {
            Err(failure) if failure.is(404) => Ok(Vec::new()),
            // Few users may list every kind.
            Err(failure) if (failure.is(403) || failure.is(405)) && !is_application => Ok(Vec::new()),
            Err(failure) if failure.is_conversion_fault() && !is_application => {
                visit.warn(format!("any {name} of the group is passed over"), Fault::from(failure).to_string());
                Ok(Vec::new())
            }
            listed => listed.map_err(|failure| Fault::from(failure).about(&name)),
        }
    }

    async fn list(&self, link: Link<'_>, kind: &Rc<Kind>, namespace: Option<&str>) -> Result<Vec<Member>, Failure> {
        let (collection, mut members) = (Request::new(kind.path(namespace)), Vec::new());
        let in_group = ListParams::default().labels(&format!("{GROUP_LABEL}={}", self.name));
        let take = |page: &[&serde_json::value::RawValue]| {
            for item in page {
                members.extend(Member::new(link, kind, &serde_json::from_str::<Value>(item.get())?["metadata"]));
            }
            Ok(())
        };
        link.pages(|params| collection.list_metadata(params), in_group, take).await?;
        Ok(members)
    }
}

impl Member {
    fn new(link: Link<'_>, kind: &Rc<Kind>, metadata: &Value) -> Option<Self> {
        let (annotations, namespace) = (&metadata["annotations"], metadata["namespace"].as_str());
        let name = metadata["name"].as_str().filter(|_| is_original(kind, metadata))?.into();
        let shown_namespace = namespace.filter(|it| *it != link.client.default_namespace()).map(Into::into);
        let mut owners = metadata["ownerReferences"].as_array().into_iter().flatten();
        Some(Self {
            target: Target { kind: kind.clone(), namespace: shown_namespace, name },
            namespace: namespace.map(String::from),
            position: annotations[ORDER].as_str()?.parse().ok()?,
            group_namespace: annotations[GROUP_NAMESPACE].as_str().map(String::from),
            has_controller: owners.any(|owner| owner["controller"] == true),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_copy_or_a_second_view_is_no_original() {
        let (namespace, project) = (Kind::built_in("", "Namespace"), Kind::built_in("project.openshift.io", "Project"));
        let metadata = |name: &str, manager: &str, applied_as: Option<&str>| {
            let fields = json!({"f:metadata": {"f:labels": {format!("f:{GROUP_LABEL}"): {}}}});
            let entry = json!({"manager": manager, "apiVersion": "v1", "fieldsV1": fields});
            json!({"name": name, "annotations": {APPLIED_AS: applied_as}, "managedFields": [entry]})
        };
        // An earlier release did not write the annotation.
        for applied_as in [Some("/Namespace//shop"), None] {
            assert!(is_original(&namespace, &metadata("shop", MANAGER, applied_as)));
            assert!(!is_original(&namespace, &metadata("shop", "copier", applied_as)));
            assert!(!is_original(&project, &metadata("shop", MANAGER, applied_as)));
        }
        assert!(!is_original(&namespace, &metadata("clone", MANAGER, Some("/Namespace//shop"))));
    }
}

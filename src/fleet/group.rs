//! Finds the objects that `apply --group` labelled, of whatever kind.

use std::{collections::HashSet, rc::Rc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{api::ListParams, core::Request};
use serde::Deserialize;

use super::{
    GROUP_LABEL, Manifest, ORDER_ANNOTATION, Visit,
    fault::Fault,
    kind::{Kind, Target},
    link::{Failure, Link},
};

pub struct Group {
    pub name: String,
    /// With none, wherever its objects are.
    pub namespace: Option<String>,
}

#[derive(Deserialize)]
struct Object {
    metadata: ObjectMeta,
}

/// What `--prune` removes: the group's objects but those with a `kept` uid.
pub(super) async fn stale(
    visit: &Visit<'_>,
    link: Link<'_>,
    group: &Group,
    input: &[Manifest],
    kept: &HashSet<u64>,
) -> Result<Vec<Target>, Fault> {
    let neighbours = if group.namespace.is_none() { visit.site.neighbours() } else { Vec::new() };
    // Contexts can be namespaces of one cluster. Each then has a copy of this input, or of an earlier one.
    let follows_context = input.iter().any(|it| it.namespace.is_none() && !it.is_namespace());
    let is_named = |namespace: &str| input.iter().any(|it| it.namespace.as_deref() == Some(namespace));
    let is_stale = |kind: &Kind, object: &ObjectMeta| {
        let is_copy = |it: &Manifest| {
            it.namespace.is_none() && kind.is(&it.kind.group, &it.kind.kind) && object.name.as_deref() == Some(&it.name)
        };
        let is_neighbours = |&(namespace, chosen): &(&str, bool)| {
            object.namespace.as_deref() == Some(namespace)
                && (chosen || follows_context && !is_named(namespace) || input.iter().any(is_copy))
        };
        !kind.is_namespace()
            && !kind.is("apiextensions.k8s.io", "CustomResourceDefinition")
            && !kept.contains(&visit.spool.digest(object.uid.as_deref().unwrap_or("")))
            // `apply` sets no owner, so this was made by a controller that copies labels and annotations.
            && !object.owner_references.iter().flatten().any(|owner| owner.controller == Some(true))
            && !neighbours.iter().any(is_neighbours)
    };
    group.find(visit, link, is_stale).await
}

impl Group {
    /// In the order in which they were applied.
    pub(super) async fn find(
        &self,
        visit: &Visit<'_>,
        link: Link<'_>,
        is_wanted: impl Fn(&Kind, &ObjectMeta) -> bool,
    ) -> Result<Vec<Target>, Fault> {
        let mut found = Vec::new();
        for versions in Kind::all(link).await?.into_iter().filter(|it| it[0].namespaced || self.namespace.is_none()) {
            let (name, is_application, mut listed) =
                (versions[0].gvk.kind.clone(), versions[0].is_application(), Ok(vec![]));
            // The version that is stored needs no conversion.
            for kind in versions.into_iter().map(Rc::new) {
                listed = self.list_in_sight(link, &kind, &is_wanted).await;
                if !listed.as_ref().is_err_and(Failure::is_of_conversion) {
                    break;
                }
            }
            match listed {
                Err(failure) if failure.is(404) => {}
                // Few users may list every kind.
                Err(failure) if (failure.is(403) || failure.is(405)) && !is_application => {}
                Err(failure) if failure.is_of_conversion() && !is_application => {
                    visit.warn(format!("any {name} of the group is passed over"), Fault::from(failure));
                }
                listed => found.extend(listed.map_err(|failure| Fault::from(failure).about(&name))?),
            }
        }
        found.sort_by_key(|(place, target)| (!target.kind.is_namespace(), *place));
        Ok(found.into_iter().map(|(_, target)| target).collect())
    }

    /// A user who may not list the kind in every namespace may still do so in the context's.
    async fn list_in_sight(
        &self,
        link: Link<'_>,
        kind: &Rc<Kind>,
        is_wanted: impl Fn(&Kind, &ObjectMeta) -> bool,
    ) -> Result<Vec<(usize, Target)>, Failure> {
        match self.list(link, kind, self.namespace.as_deref(), &is_wanted).await {
            Err(failure) if failure.is(403) && self.namespace.is_none() && kind.namespaced => {
                if kind.is_application() {
                    let advice = "you may not list applications in every namespace; give the group's with -n";
                    return Err(Fault::Final(advice.into()).into());
                }
                self.list(link, kind, Some(link.client.default_namespace()), &is_wanted).await
            }
            listed => listed,
        }
    }

    /// Each with its place in the input.
    async fn list(
        &self,
        link: Link<'_>,
        kind: &Rc<Kind>,
        namespace: Option<&str>,
        is_wanted: impl Fn(&Kind, &ObjectMeta) -> bool,
    ) -> Result<Vec<(usize, Target)>, Failure> {
        let (collection, mut found) = (Request::new(kind.path(namespace)), Vec::new());
        let in_group = ListParams::default().labels(&format!("{GROUP_LABEL}={}", self.name));
        link.pages(
            |params| collection.list_metadata(params),
            in_group,
            |page| {
                for item in page {
                    let Object { metadata } = serde_json::from_str(item.get())?;
                    // Controllers copy labels to what they make, such as a Service's Endpoints. Those have no place.
                    let place = metadata.annotations.as_ref().and_then(|it| it.get(ORDER_ANNOTATION)?.parse().ok());
                    if let Some(place) = place.filter(|_| is_wanted(kind, &metadata)) {
                        let namespace = metadata.namespace.filter(|it| it != link.client.default_namespace());
                        let name = metadata.name.unwrap_or_default().into();
                        found.push((place, Target { kind: kind.clone(), namespace: namespace.map(Into::into), name }));
                    }
                }
                Ok(())
            },
        )
        .await?;
        Ok(found)
    }
}

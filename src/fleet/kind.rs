//! The kinds that a site serves, and where their objects are.

use std::rc::Rc;

use arcstr::ArcStr;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroupList, APIResource, APIResourceList};
use kube::{Resource, core::GroupVersionKind};

use super::{
    fault::Fault,
    link::{Failure, Link, found},
};
use crate::api::{SdewanApplication, SdewanRoute, node::SdewanNode};

/// With applications and routes, these decide which pods are steered.
const STEERING: [(&str, &str); 4] = [("", "Namespace"), ("", "Node"), ("", "Pod"), ("apps", "Deployment")];

pub struct Kind {
    pub gvk: GroupVersionKind,
    plural: String,
    pub namespaced: bool,
}

/// One object on one site.
#[derive(Clone)]
pub struct Target {
    pub kind: Rc<Kind>,
    /// `None` for an object in the context's namespace, and for one of a cluster-wide kind.
    pub namespace: Option<ArcStr>,
    pub name: ArcStr,
}

fn root(group: &str, version: &str) -> String {
    if group.is_empty() { format!("/api/{version}") } else { format!("/apis/{group}/{version}") }
}

/// The resources of one API version, without subresources.
async fn served(link: Link<'_>, group: &str, version: &str) -> Result<Vec<APIResource>, Failure> {
    let list = found(link.get::<APIResourceList>(&root(group, version)).await)?.unwrap_or_default();
    Ok(list.resources.into_iter().filter(|resource| !resource.name.contains('/')).collect())
}

impl Kind {
    /// Of a namespaced kind that is compiled in.
    pub fn of<K: Resource<DynamicType = ()>>() -> Self {
        let gvk = GroupVersionKind::gvk(&K::group(&()), &K::version(&()), &K::kind(&()));
        Self { gvk, plural: K::plural(&()).into(), namespaced: true }
    }

    pub fn application() -> Self {
        Self::of::<SdewanApplication>()
    }

    /// One of Kubernetes' own kinds of version 1, whose plural ends in a plain `s`.
    pub fn built_in(group: &str, kind: &str) -> Self {
        let (gvk, plural) = (GroupVersionKind::gvk(group, "v1", kind), kind.to_lowercase() + "s");
        Self { gvk, plural, namespaced: !["Namespace", "Node"].contains(&kind) }
    }

    /// The kinds whose objects decide which pods are steered, in the form of `all`.
    pub fn all_that_steer() -> Vec<Vec<Self>> {
        STEERING
            .iter()
            .map(|(group, kind)| Self::built_in(group, kind))
            .chain([Self::application(), Self::of::<SdewanRoute>()])
            .map(|it| vec![it])
            .collect()
    }

    fn new(group: &str, version: &str, resource: APIResource) -> Self {
        let gvk = GroupVersionKind::gvk(group, version, &resource.kind);
        Self { gvk, plural: resource.name, namespaced: resource.namespaced }
    }

    pub async fn find(link: Link<'_>, gvk: &GroupVersionKind) -> Result<Option<Self>, Fault> {
        let resource = served(link, &gvk.group, &gvk.version).await?.into_iter().find(|it| it.kind == gvk.kind);
        Ok(resource.map(|resource| Self::new(&gvk.group, &gvk.version, resource)))
    }

    /// Each kind that can be listed and deleted, in each version that it is served in, its group's preferred one first.
    pub async fn all(link: Link<'_>) -> Result<Vec<Vec<Self>>, Fault> {
        let mut versions = vec![(String::new(), "v1".to_owned())];
        for mut group in link.get::<APIGroupList>("/apis").await?.groups {
            group.versions.sort_by_key(|version| Some(version) != group.preferred_version.as_ref());
            versions.extend(group.versions.into_iter().map(|it| (group.name.clone(), it.version)));
        }
        let mut kinds = vec![vec![Self::application()]];
        for (group, version) in versions {
            let resources = match served(link, &group, &version).await {
                // An add-on's API that is down, as the metrics server's often is, must not block every deletion.
                Err(failure) if failure.is(403) || failure.is(503) => continue,
                resources => resources?,
            };
            let is_usable =
                |it: &APIResource| ["list", "delete"].iter().all(|verb| it.verbs.iter().any(|it| it == verb));
            for kind in resources.into_iter().filter(is_usable).map(|it| Self::new(&group, &version, it)) {
                match kinds.iter_mut().find(|known| known[0].is(&group, &kind.gvk.kind)) {
                    Some(known) => known.push(kind),
                    None => kinds.push(vec![kind]),
                }
            }
        }
        Ok(kinds)
    }

    pub fn is(&self, group: &str, kind: &str) -> bool {
        self.gvk.group == group && self.gvk.kind == kind
    }

    fn is_of<K: Resource<DynamicType = ()>>(&self) -> bool {
        self.is(&K::group(&()), &K::kind(&()))
    }

    pub fn is_application(&self) -> bool {
        self.is_of::<SdewanApplication>()
    }

    pub fn is_route(&self) -> bool {
        self.is_of::<SdewanRoute>()
    }

    /// Whether the controller keeps its objects' status, and holds them with a finalizer.
    pub fn is_ours(&self) -> bool {
        self.is_application() || self.is_route()
    }

    pub fn is_namespace(&self) -> bool {
        self.is("", "Namespace") || self.is("project.openshift.io", "Project")
    }

    /// Whether deleting one of its objects deletes others too, whoever made those.
    pub fn holds_other_objects(&self) -> bool {
        self.is_namespace() || self.is_crd()
    }

    pub fn is_crd(&self) -> bool {
        self.is("apiextensions.k8s.io", "CustomResourceDefinition")
    }

    pub fn may_steer(&self) -> bool {
        self.is_ours() || STEERING.iter().any(|(group, kind)| self.is(group, kind))
    }

    /// Whether it is one of upstream's other kinds, such as CNFRoute, which fill or empty the CNF's routing tables.
    pub fn may_route(&self) -> bool {
        self.gvk.group == SdewanApplication::group(&()) && !self.is_ours() && !self.is_of::<SdewanNode>()
    }

    /// The URL path of the kind's objects in one namespace, or in all.
    pub fn path(&self, namespace: Option<&str>) -> String {
        let within = namespace.filter(|_| self.namespaced).map_or(String::new(), |it| format!("/namespaces/{it}"));
        format!("{}{within}/{}", root(&self.gvk.group, &self.gvk.version), self.plural)
    }
}

impl Target {
    /// The object's namespace, which is empty for a cluster-wide kind.
    pub fn namespace<'a>(&'a self, link: Link<'a>) -> &'a str {
        if self.kind.namespaced { self.namespace.as_deref().unwrap_or(link.client.default_namespace()) } else { "" }
    }

    pub fn collection(&self, link: Link<'_>) -> kube::core::Request {
        kube::core::Request::new(self.kind.path(Some(self.namespace(link))))
    }

    pub fn path(&self, link: Link<'_>) -> String {
        format!("{}/{}", self.collection(link).url_path, self.name)
    }
}

/// The context's own namespace is left out, so that sites which differ only in that read the same.
impl std::fmt::Display for Target {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let namespace = self.namespace.as_ref().map_or(String::new(), |namespace| format!("{namespace}/"));
        write!(formatter, "{} {namespace}{}", self.kind.gvk.kind, crate::text::printable(&self.name))
    }
}

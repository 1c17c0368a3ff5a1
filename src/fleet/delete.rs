//! Takes objects off one site in reverse order, and waits for the applications' rules to go.

use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, ListParams},
    core::GroupVersion,
    discovery::{self, Scope, verbs},
};

use super::{GROUP_LABEL, Manifest, ORDER_ANNOTATION, Visit, fault::Fault};
use crate::{api::SdewanApplication, cluster::client::status_code, text::counted};

pub enum Delete {
    Manifests(Vec<Manifest>),
    /// With no namespace, wherever its objects are.
    Group {
        name: String,
        namespace: Option<String>,
    },
}

struct Target {
    api: Api<DynamicObject>,
    name: String,
    title: String,
    is_application: bool,
}

impl Delete {
    pub async fn on(&self, visit: &Visit<'_>) -> Result<String, Fault> {
        let targets = visit.persist(async |client| self.targets(visit, client).await).await?;
        let (mut deleted, mut leaving) = (0, Vec::new());
        for target in targets.iter().rev() {
            // What came before an application may be its CNF, its controller or its namespace.
            if !target.is_application {
                wait_for(visit, leaving.drain(..)).await?;
            }
            let delete = async |_: &Client| match target.api.delete(&target.name, &DeleteParams::background()).await {
                Ok(_) => Ok(1),
                Err(error) if status_code(&error) == Some(404) => Ok(0),
                Err(error) => Err(Fault::from(error).about(&target.title)),
            };
            deleted += visit.persist(delete).await?;
            leaving.extend(target.is_application.then_some(target));
        }
        wait_for(visit, leaving).await?;
        Ok(if deleted == 0 { "nothing to delete".into() } else { format!("deleted {}", counted(deleted, "object")) })
    }

    /// In the order in which they were applied.
    async fn targets(&self, visit: &Visit<'_>, client: &Client) -> Result<Vec<Target>, Fault> {
        let manifests = match self {
            Self::Manifests(manifests) => manifests,
            Self::Group { name, namespace } => return group(client, name, namespace.as_deref()).await,
        };
        let mut targets = Vec::new();
        for manifest in manifests {
            let (name, title, is_application) =
                (manifest.name.clone(), manifest.to_string(), manifest.is_application());
            targets.extend(visit.api_for(client, manifest).await?.map(|api| Target {
                api,
                name,
                title,
                is_application,
            }));
        }
        Ok(targets)
    }
}

async fn wait_for(visit: &Visit<'_>, applications: impl IntoIterator<Item = &Target>) -> Result<(), Fault> {
    for Target { api, name, title, .. } in applications {
        let is_gone = async |_: &Client| {
            let found = match api.get(name).await {
                Err(error) if status_code(&error) == Some(404) => return Ok(()),
                found => found?,
            };
            let status = &found.data["status"];
            let message = status["message"].as_str().filter(|_| status["state"] == "Being delete");
            match found.metadata.deletion_timestamp {
                Some(_) => Err(Fault::Pending(
                    message.unwrap_or("its finalizers are still on; is the controller running?").into(),
                )),
                None => Err(Fault::Final("it was created again meanwhile; stop what applies it".into())),
            }
        };
        visit.persist(async |client| is_gone(client).await.map_err(|fault| fault.about(title))).await?;
    }
    Ok(())
}

async fn group(client: &Client, name: &str, namespace: Option<&str>) -> Result<Vec<Target>, Fault> {
    let in_group = ListParams::default().labels(&format!("{GROUP_LABEL}={name}"));
    let applications = ApiResource::erase::<SdewanApplication>(&());
    let mut kinds = listable_kinds(client).await?;
    kinds.retain(|(resource, scope)| *resource != applications && (namespace.is_none() || *scope == Scope::Namespaced));
    let mut found = Vec::new();
    for (resource, scope) in kinds.into_iter().chain([(applications.clone(), Scope::Namespaced)]) {
        let api = |namespace: Option<&str>| match namespace {
            Some(namespace) => Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource),
            None => Api::all_with(client.clone(), &resource),
        };
        let is_application = resource == applications;
        let mut list = api(namespace).list_metadata(&in_group).await;
        if namespace.is_none()
            && scope == Scope::Namespaced
            && list.as_ref().is_err_and(|it| status_code(it) == Some(403))
        {
            if is_application {
                return Err(Fault::Final(
                    "you may not list applications in every namespace; give the group's with -n".into(),
                ));
            }
            list = api(Some(client.default_namespace())).list_metadata(&in_group).await;
        }
        let objects = match list {
            Ok(list) => list.items,
            Err(error) if status_code(&error) == Some(404) => continue,
            // Few users may list every kind.
            Err(error) if matches!(status_code(&error), Some(403 | 405)) && !is_application => continue,
            Err(error) => return Err(error.into()),
        };
        for object in objects {
            // Controllers copy labels to what they make, such as a Service's Endpoints. Those have no place.
            let Some(place) = object.annotations().get(ORDER_ANNOTATION).and_then(|it| it.parse::<usize>().ok()) else {
                continue;
            };
            let (api, name) = (api(object.metadata.namespace.as_deref()), object.name_any());
            found.push((place, Target { api, title: format!("{} {name}", resource.kind), name, is_application }));
        }
    }
    found.sort_by_key(|(place, target)| (target.api.resource_url() != "/api/v1/namespaces", *place));
    Ok(found.into_iter().map(|(_, target)| target).collect())
}

async fn listable_kinds(client: &Client) -> Result<Vec<(ApiResource, Scope)>, Fault> {
    let groups = client.list_api_groups().await?.groups.into_iter();
    let versions = groups.filter_map(|group| Some(GroupVersion::gv(&group.name, &group.preferred_version?.version)));
    let mut kinds = Vec::new();
    for version in versions.chain([GroupVersion::gv("", "v1")]) {
        let resources = match discovery::pinned_group(client, &version).await {
            Ok(group) => group.recommended_resources(),
            // An add-on's API that is down, as the metrics server's often is, must not block every deletion.
            Err(error) if matches!(status_code(&error), Some(403 | 404 | 503)) => continue,
            Err(error) => return Err(error.into()),
        };
        let usable = resources
            .into_iter()
            .filter(|(_, can)| [verbs::LIST, verbs::DELETE].iter().all(|it| can.supports_operation(it)));
        kinds.extend(usable.map(|(resource, capabilities)| (resource, capabilities.scope)));
    }
    Ok(kinds)
}

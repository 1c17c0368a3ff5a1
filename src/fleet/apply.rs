//! Puts the manifests on one site, and waits for its applications.

use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, Patch, PatchParams},
};
use serde_json::Value;

use super::{GROUP_LABEL, Manifest, ORDER_ANNOTATION, Visit, fault::Fault, status};
use crate::{
    api::{self, State},
    cluster::slim,
    text::counted,
};

pub struct Apply {
    pub manifests: Vec<Manifest>,
    pub group: Option<String>,
    pub dry_run: bool,
    pub wait: bool,
}

impl Apply {
    pub async fn on(&self, visit: &Visit<'_>) -> Result<String, Fault> {
        let (mut applications, mut unchecked) = (Vec::new(), 0);
        for (position, manifest) in self.manifests.iter().enumerate() {
            let subject = format!("{manifest} ({})", manifest.place);
            let apply = async |client: &Client| {
                self.apply(visit, client, position, manifest).await.map_err(|it| it.about(&subject))
            };
            match visit.persist(apply).await? {
                Some(applied) if manifest.is_application() => {
                    applications.push((manifest, applied.namespace(), applied.metadata.generation))
                }
                Some(_) => {}
                None => unchecked += 1,
            }
        }
        let objects = counted(self.manifests.len(), "object");
        if self.dry_run {
            let caveat = format!("; {unchecked} could not be checked until their namespace or CRD exists");
            return Ok(format!("would apply {objects}{}", if unchecked > 0 { &caveat } else { "" }));
        }
        if !self.wait || applications.is_empty() {
            return Ok(format!("applied {objects}"));
        }
        for (manifest, namespace, generation) in &applications {
            let is_in_sync = async |client: &Client| {
                let api =
                    Api::<slim::Application>::namespaced(client.clone(), namespace.as_deref().unwrap_or_default());
                let found = api.get_opt(&manifest.name).await?.filter(|found| found.metadata.generation >= *generation);
                match found.as_ref().map(status::current_state) {
                    Some((State::InSync, _)) => Ok(()),
                    Some((state, message)) => Err(Fault::Pending(format!("{manifest}: {state}: {message}"))),
                    None => Err(Fault::Final(format!("{manifest} was deleted meanwhile; apply it again"))),
                }
            };
            visit.persist(is_in_sync).await?;
        }
        Ok(format!("applied {objects}; {} In Sync", counted(applications.len(), "application")))
    }

    /// Nothing, if a dry run cannot get at the object for want of another in the input.
    async fn apply(
        &self,
        visit: &Visit<'_>,
        client: &Client,
        position: usize,
        manifest: &Manifest,
    ) -> Result<Option<DynamicObject>, Fault> {
        let kind_is_missing = || match self.manifests[..position].iter().any(|earlier| earlier.defines(&manifest.kind))
        {
            true if self.dry_run => Ok(None),
            true => Err(Fault::Pending("its CRD is not served yet".into())),
            false if manifest.is_application() => Err(Fault::missing_crd()),
            false => Err(Fault::Final(format!(
                "the site has no such kind in {}; install its CRD",
                manifest.kind.api_version()
            ))),
        };
        let Some(api) = visit.api_for(client, manifest).await? else { return kind_is_missing() };
        // The input is the truth, as it is for a GitOps tool, whoever last set a field.
        let params = PatchParams { dry_run: self.dry_run, ..PatchParams::apply(&format!("{}-apply", api::PROGRAM)) };
        let patch = Patch::Apply(self.marked(position, manifest));
        match api.patch(&manifest.name, &params.force().validation_strict(), &patch).await {
            Ok(applied) if applied.metadata.deletion_timestamp.is_some() => {
                Err(Fault::Pending("it is still being deleted".into()))
            }
            Ok(applied) => Ok(Some(applied)),
            Err(kube::Error::Api(status)) if status.code == 404 => {
                let Some(namespace) = status.details.as_ref().filter(|it| it.kind == "namespaces").map(|it| &it.name)
                else {
                    return kind_is_missing();
                };
                match self.dry_run && self.manifests.iter().any(|it| it.is_namespace() && it.name == *namespace) {
                    true => Ok(None),
                    false => {
                        Err(Fault::Final(format!("the namespace {namespace} does not exist; add it to the input")))
                    }
                }
            }
            Err(error) => Err(error.into()),
        }
    }

    fn marked(&self, position: usize, manifest: &Manifest) -> Value {
        let mut object = manifest.object.clone();
        if let Some(group) = &self.group {
            object["metadata"]["labels"][GROUP_LABEL] = group.as_str().into();
            object["metadata"]["annotations"][ORDER_ANNOTATION] = position.to_string().into();
        }
        object
    }
}

//! Whether the cluster's copy of a CRD fits the one that is compiled in.
//!
//! A CRD that lacks a field hides it from every read, and any write erases it. Neither that nor the deletion of a CRD
//! may pass for a user's edit.

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{Api, Client, CustomResourceExt, Resource};
use serde::Deserialize;
use serde_json::{Value, json};

use super::client;
use crate::{api::SdewanRoute, model::CrdState};

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = CustomResourceDefinition)]
pub(super) struct Crd {
    pub metadata: ObjectMeta,
    spec: Value,
}

/// A CRD as it is compiled in.
pub struct Definition {
    pub name: &'static str,
    versions: Vec<Value>,
}

impl Definition {
    pub fn of<K: CustomResourceExt>() -> Self {
        Self { name: K::crd_name(), versions: K::crd().spec.versions.iter().map(|version| json!(version)).collect() }
    }

    pub async fn state(&self, client: &Client) -> kube::Result<CrdState> {
        Ok(self.state_of(self.installed(client).await?.as_ref()))
    }

    pub(super) async fn installed(&self, client: &Client) -> kube::Result<Option<Crd>> {
        Api::all(client.clone()).get_opt(self.name).await
    }

    pub(super) fn state_of(&self, installed: Option<&Crd>) -> CrdState {
        let Some(crd) = installed else { return CrdState::Missing };
        let is_served = |ours: &Value| crd.spec["versions"].as_array().into_iter().flatten().any(|it| serves(it, ours));
        if crd.metadata.deletion_timestamp.is_some() {
            CrdState::Deleting
        } else if self.versions.iter().all(is_served) {
            CrdState::Fits
        } else {
            CrdState::Unfit
        }
    }

    pub fn describe(&self, state: CrdState) -> String {
        let meaning = meaning(state);
        let is_of_routes = self.name == SdewanRoute::crd_name();
        format!("the CRD {} {}", self.name, if is_of_routes { meaning.replace("no rule", "no route") } else { meaning })
    }
}

/// What the state means and what to do, to follow "The CRD".
pub fn meaning(state: CrdState) -> String {
    match state {
        CrdState::Fits => "is in order".into(),
        CrdState::Unfit => "lacks this controller's fields, so no rule is removed and no resource is read or written; \
                            replace it with `sdewan-sync crd | kubectl apply --server-side --force-conflicts -f -`"
            .into(),
        CrdState::Deleting => "is being deleted, so no rule is removed; save its resources, stop the controller, \
                               run `sdewan-sync release --keep-rules --keep-waiting`, and apply `sdewan-sync crd` again"
            .into(),
        CrdState::Missing => format!("is missing, so no rule is removed; {}", client::INSTALL_CRD),
    }
}

/// Whether a version of the installed CRD can stand for this version of ours.
fn serves(installed: &Value, ours: &Value) -> bool {
    let has_status = |version: &Value| version["subresources"]["status"].is_object();
    installed["name"] == ours["name"]
        && installed["served"] == true
        && has_status(installed) == has_status(ours)
        && keeps_fields(&installed["schema"]["openAPIV3Schema"], &ours["schema"]["openAPIV3Schema"])
}

/// Whether the installed schema keeps every field of ours, at any depth.
fn keeps_fields(installed: &Value, ours: &Value) -> bool {
    let keeps = |installed_part: &Value, our_part: &Value| match installed_part {
        Value::Object(_) => keeps_fields(installed_part, our_part),
        _ => our_part.is_null() || installed["x-kubernetes-preserve-unknown-fields"] == true,
    };
    let mut fields = ours["properties"].as_object().into_iter().flatten();
    fields.all(|(name, field)| keeps(&installed["properties"][name], field))
        && ["items", "additionalProperties"].into_iter().all(|part| keeps(&installed[part], &ours[part]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::SdewanApplication;

    /// The state of our own CRD, once this patch is merged into its one version.
    fn state_with(patch: &Value) -> CrdState {
        let mut crd = json!(SdewanApplication::crd());
        json_patch::merge(&mut crd["spec"]["versions"][0], patch);
        Definition::of::<SdewanApplication>().state_of(Some(&serde_json::from_value(crd).unwrap()))
    }

    #[test]
    fn a_crd_fits_if_it_keeps_every_field() {
        let root = |fields: Value| json!({"schema": {"openAPIV3Schema": {"properties": fields}}});
        let replicas = json!({"replicas": {"items": {"properties": {"otherRecords": null}}}});
        let anything = json!({"properties": null, "x-kubernetes-preserve-unknown-fields": true});
        for (patch, expected) in [
            (json!({}), CrdState::Fits),
            (root(json!({"spec": {"description": "Other words.", "properties": {"later": {}}}})), CrdState::Fits),
            (root(json!({"spec": anything})), CrdState::Fits),
            (root(json!({"spec": {"properties": {"destinations": null}}})), CrdState::Unfit),
            (root(json!({"status": {"properties": replicas}})), CrdState::Unfit),
            (json!({"subresources": null}), CrdState::Unfit),
            (json!({"served": false}), CrdState::Unfit),
            (json!({"name": "v2"}), CrdState::Unfit),
        ] {
            assert_eq!(state_with(&patch), expected, "{patch}");
        }
    }
}

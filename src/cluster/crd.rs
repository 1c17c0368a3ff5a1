//! The state of the applications' CRD. Deleting or replacing it must not pass for a user's edits.

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{Api, Client, Resource};
use serde::Deserialize;
use serde_json::Value;

use super::client;
use crate::{api, model::CrdState};

const REPLACE: &str = "replace it with `sdewan-sync crd | kubectl apply --server-side --force-conflicts -f -`";

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = CustomResourceDefinition)]
pub(super) struct Crd {
    metadata: ObjectMeta,
    spec: Value,
}

pub async fn state(client: &Client) -> kube::Result<CrdState> {
    let Some(crd) = Api::<Crd>::all(client.clone()).get_opt(api::CRD_NAME).await? else { return Ok(CrdState::Missing) };
    let mut versions = crd.spec["versions"].as_array().into_iter().flatten();
    let version = versions.find(|version| version["name"] == "v1alpha1").unwrap_or(&Value::Null);
    let fields = &version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"];
    let has = |names: &[&str]| names.iter().all(|name| fields.get(name).is_some());
    Ok(match (has(&api::OWN_FIELDS), has(&api::NEWER_FIELDS)) {
        _ if crd.metadata.deletion_timestamp.is_some() => CrdState::Deleting,
        (true, true) => CrdState::Current,
        (true, false) => CrdState::Old,
        (false, _) => CrdState::Replaced,
    })
}

/// What the state means, and what to do.
pub fn describe(state: CrdState) -> String {
    let consequence = match state {
        CrdState::Current => "is in order".into(),
        CrdState::Old => format!(
            "is old: it lacks destinations, routing tables and node selectors, and an application that has used them \
             is left as it is; {REPLACE}"
        ),
        CrdState::Replaced => {
            format!("lacks this controller's fields, so no rule is removed and no application is written to; {REPLACE}")
        }
        CrdState::Deleting => "is being deleted, so no rule is removed; save the applications, stop the controller \
                               and run `sdewan-sync release --keep-rules --keep-waiting`"
            .into(),
        CrdState::Missing => format!("is missing, so no rule is removed; {}", client::INSTALL_CRD),
    };
    format!("the CRD {} {consequence}", api::CRD_NAME)
}

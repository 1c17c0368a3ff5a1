//! Our two MutatingWebhookConfigurations, and the writes to them.
//!
//! The chart writes the entries of the first, for pods that have a label. The controller writes those of the second,
//! for pods that an application selects. It may only patch the two by name, so an uninstall takes every entry along.

use k8s_openapi::{
    ByteString,
    api::admissionregistration::v1::{MutatingWebhook, MutatingWebhookConfiguration},
};
use kube::{Api, Client, ResourceExt, api::Patch};
use serde_json::{Value, json};

use crate::{cluster::client, text::excerpt};

/// How the names of the entries that refuse pods while no controller answers end: the chart's, and the controller's.
pub const LABELLED_SUFFIX: &str = ".wait.sdewan.akraino.org";
pub const SELECTED_SUFFIX: &str = ".selected.sdewan.akraino.org";
/// A match condition that never holds. Helm does not own it, so it can switch an entry off without a conflict.
const RELEASED: &str = "released";

pub type Configuration = MutatingWebhookConfiguration;

pub fn entries(configuration: &Configuration) -> &[MutatingWebhook] {
    configuration.webhooks.as_deref().unwrap_or_default()
}

/// The first that any entry has. An upgrade of the chart can add entries that have none yet.
pub fn ca_bundle(configuration: &Configuration) -> Option<&ByteString> {
    let mut bundles = entries(configuration).iter().filter_map(|entry| entry.client_config.ca_bundle.as_ref());
    bundles.find(|bundle| !bundle.0.is_empty())
}

pub fn is_switched_off(entry: &MutatingWebhook) -> bool {
    entry.match_conditions.iter().flatten().any(|condition| condition.name == RELEASED)
}

/// Each write fails if the configuration has changed since it was read.
#[derive(Clone)]
pub struct Configurations(pub Api<Configuration>);

impl Configurations {
    pub fn new(client: Client) -> Self {
        Self(Api::all(client))
    }

    pub async fn set_ca_bundle(&self, configuration: &Configuration, bundle: &ByteString) -> kube::Result<()> {
        let outdated = |entry: &MutatingWebhook| entry.client_config.ca_bundle.as_ref() != Some(bundle);
        self.edit_entries(configuration, outdated, json!({"clientConfig": {"caBundle": bundle}})).await
    }

    /// An API server from before Kubernetes 1.28 drops the condition, and the entries stay on.
    pub async fn switch_off(&self, configuration: &Configuration) -> kube::Result<()> {
        let is_on = |entry: &MutatingWebhook| entry.name.ends_with(LABELLED_SUFFIX) && !is_switched_off(entry);
        self.edit_entries(configuration, is_on, json!({"matchConditions": [{"name": RELEASED, "expression": "false"}]}))
            .await
    }

    pub async fn switch_on(&self, configuration: &Configuration) -> kube::Result<()> {
        let edit = json!({"matchConditions": [{"name": RELEASED, "$patch": "delete"}]});
        self.edit_entries(configuration, is_switched_off, edit).await
    }

    pub async fn replace_entries(&self, configuration: &Configuration, entries: Vec<Value>) -> kube::Result<()> {
        self.patch(configuration, Patch::Merge(patch_of(configuration, entries))).await
    }

    async fn edit_entries(
        &self,
        configuration: &Configuration,
        needs_edit: impl Fn(&MutatingWebhook) -> bool,
        edit: Value,
    ) -> kube::Result<()> {
        let named = |entry: &MutatingWebhook| {
            let mut edit = edit.clone();
            edit["name"] = entry.name.as_str().into();
            edit
        };
        let edits: Vec<_> = entries(configuration).iter().filter(|entry| needs_edit(entry)).map(named).collect();
        if edits.is_empty() {
            return Ok(());
        }
        self.patch(configuration, Patch::Strategic(patch_of(configuration, edits))).await
    }

    async fn patch(&self, configuration: &Configuration, patch: Patch<Value>) -> kube::Result<()> {
        self.0.patch(&configuration.name_any(), &client::signed(), &patch).await.map(drop)
    }
}

fn patch_of(configuration: &Configuration, entries: Vec<Value>) -> Value {
    json!({"metadata": {"resourceVersion": configuration.resource_version()}, "webhooks": entries})
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Api(#[from] kube::Error),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl Failure {
    /// The cause and the fix. Nothing, if someone else merely wrote first, so that the next try may well succeed.
    pub fn in_words(self) -> Option<String> {
        Some(match &self {
            Self::Api(kube::Error::Api(status)) if status.code == 409 => return None,
            Self::Api(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => {
                format!("{}; apply the chart or config/default again", excerpt(&status.message, 600))
            }
            Self::Api(error) => client::describe(error),
            Self::Other(error) => excerpt(&format!("{error:#}"), 600),
        })
    }
}

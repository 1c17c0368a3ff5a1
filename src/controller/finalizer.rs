//! Changing an application's finalizers.

use kube::{Api, Client, api::Patch};
use serde_json::json;

use crate::{
    cluster::{client, slim},
    index::Key,
};

/// Fails with 409 if the resource has changed since `resource_version`, so that no one else's finalizer is lost.
pub async fn set(client: &Client, key: &Key, resource_version: &str, finalizers: &[String]) -> kube::Result<()> {
    let patch = json!({"metadata": {"resourceVersion": resource_version, "finalizers": finalizers}});

    let api = Api::<slim::Application>::namespaced(client.clone(), key.namespace());
    api.patch(key.name(), &client::signed(), &Patch::Merge(patch)).await.map(drop)
}

pub fn without(finalizers: &[String], unwanted: &[&str]) -> Vec<String> {
    finalizers.iter().filter(|finalizer| !unwanted.contains(&finalizer.as_str())).cloned().collect()
}

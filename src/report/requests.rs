//! The writes to the API server.

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::ObjectMeta, jiff::Timestamp};
use kube::{
    Api, Client, Resource,
    api::{Patch, PostParams},
    core::Request,
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;
use tracing::debug;

use super::{events::Event, gates::GatePatch};
use crate::{
    api::{self, SdewanApplication, Status},
    cluster::client,
    go_ahead::{PodSpec, PodStatus, Signer},
    model::{Application, Key},
    text::excerpt,
};

/// The API server refuses a note over 1 kB.
const NOTE_BYTES: usize = 1000;
/// Leaves room in an Event's name for the time, by which `kubectl get events` then sorts it.
const NAME_PREFIX_BYTES: usize = 236;

// The replies hold the whole object, which may be large and is of little use.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = SdewanApplication)]
struct AnyApplication {
    #[serde(skip)]
    metadata: ObjectMeta,
}

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Pod)]
struct AnyPod {
    #[serde(skip)]
    metadata: ObjectMeta,
    spec: PodSpec,
    status: PodStatus,
}

pub fn timestamp() -> String {
    Timestamp::now().strftime("%FT%TZ").to_string()
}

/// Fails with 409 if the application has changed meanwhile, so that no one else's finalizer is lost.
pub async fn set_finalizers(client: &Client, key: &Key, application: &Application, new: &[String]) -> kube::Result<()> {
    let metadata = json!({"resourceVersion": application.resource_version, "finalizers": new});
    let api = Api::<AnyApplication>::namespaced(client.clone(), key.namespace());
    api.patch(key.name(), &client::signed(), &Patch::Merge(json!({"metadata": metadata}))).await.map(drop)
}

pub async fn set_status(client: &Client, key: &Key, application: &Application, status: &Status) -> kube::Result<()> {
    // A PUT without the metadata would strip its labels of their owners, and a merge would keep stale fields.
    let patch = json!([
        {"op": "replace", "path": "/metadata/resourceVersion", "value": application.resource_version},
        {"op": "add", "path": "/status", "value": status},
    ]);
    let patch = Patch::<()>::Json(serde_json::from_value(patch).map_err(kube::Error::SerdeError)?);
    let api = Api::<AnyApplication>::namespaced(client.clone(), key.namespace());
    api.patch_status(key.name(), &client::signed(), &patch).await.map(drop)
}

/// With a signer, a pod whose gate opens is also given the go-ahead.
pub async fn set_gate(client: &Client, pod: &Key, gate: &GatePatch, signer: Option<&Signer>) -> kube::Result<()> {
    let (status, told) = (if gate.condition.open { "True" } else { "False" }, &gate.condition);
    let mut condition = json!({"type": gate.gate, "status": status, "reason": told.reason, "message": told.message});
    if gate.is_transition {
        condition["lastTransitionTime"] = timestamp().into();
    }
    // The uid keeps the patch off a newer pod of the same name.
    let mut patch = json!({"metadata": {"uid": gate.uid}, "status": {"conditions": [condition]}});
    if gate.gate == api::STEERED {
        // The status subresource takes annotations too, so the controller needs no right to change a pod's spec.
        patch["metadata"]["annotations"] = json!({api::STEERED: gate.annotation});
    }
    let pods = Api::<AnyPod>::namespaced(client.clone(), pod.namespace());
    let stored = pods.patch_status(pod.name(), &client::signed(), &Patch::Strategic(patch)).await?;
    if let Some((signer, annotation)) = signer.zip(gate.annotation.as_ref()).filter(|_| gate.is_transition)
        && let Some(address) = signer.listener(&stored.spec, &stored.status)
    {
        let error = signer.send(address, &gate.uid, annotation).await.err().map(|error| error.to_string());
        debug!(%address, error, "go-ahead");
    }
    Ok(())
}

/// Creates an Event. kube's recorder would give the Event of an object with a long name a name that is too long, and
/// would count a new message as a repeat of an earlier one.
pub(super) async fn record(client: &Client, event: &Event) -> kube::Result<()> {
    let (namespace, name) = (event.object.namespace(), event.object.name());
    let (version, kind) = match event.is_about_pod {
        true => (Pod::api_version(&()), Pod::kind(&())),
        false => (SdewanApplication::api_version(&()), SdewanApplication::kind(&())),
    };
    let prefix = name[..name.floor_char_boundary(NAME_PREFIX_BYTES)].trim_end_matches(['.', '-']);
    let body = json!({
        "metadata": {"name": format!("{prefix}.{:x}", Timestamp::now().as_nanosecond())},
        "regarding": {"apiVersion": version, "kind": kind, "namespace": namespace, "name": name, "uid": event.uid},
        "eventTime": Timestamp::now().strftime("%FT%T%.6fZ").to_string(),
        "type": if event.is_warning { "Warning" } else { "Normal" },
        "reason": event.reason,
        "note": excerpt(&event.message, NOTE_BYTES),
        "action": "Steer",
        "reportingController": api::PROGRAM,
        "reportingInstance": api::PROGRAM,
    });
    let events = Request::new(format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events"));
    let request = events.create(&PostParams::default(), body.to_string().into()).map_err(kube::Error::BuildRequest)?;
    client.request::<IgnoredAny>(request).await.map(drop)
}

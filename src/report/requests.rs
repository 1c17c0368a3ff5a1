//! The writes to the API server.

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::ObjectMeta, jiff::Timestamp};
use kube::{
    Api, Client, Resource,
    api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, PostParams},
    core::Request,
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;
use tracing::debug;

use super::{events::Event, gates::GatePatch, links::NodeWrite};
use crate::{
    api::{self, SdewanApplication, SdewanRoute, Status, node::SdewanNode},
    cluster::client,
    go_ahead::{PodSpec, PodStatus, Signer},
    model::{Key, Kind},
    text::excerpt,
};

/// The API server refuses a note over 1 kB.
const NOTE_BYTES: usize = 1000;
/// Leaves room in an Event's name for the time, by which `kubectl get events` then sorts it.
const NAME_PREFIX_BYTES: usize = 236;

// The reply holds the whole pod, which may be large and is of little use.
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

/// The API version, kind and plural of the objects that are written to.
fn names(kind: Kind) -> ApiResource {
    match kind {
        Kind::Routes => ApiResource::erase::<SdewanRoute>(&()),
        Kind::Pods => ApiResource::erase::<Pod>(&()),
        _ => ApiResource::erase::<SdewanApplication>(&()),
    }
}

fn collection(kind: Kind, key: &Key) -> Request {
    Request::new(DynamicObject::url_path(&names(kind), Some(key.namespace())))
}

async fn send(
    client: &Client,
    request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
) -> kube::Result<()> {
    client.request::<IgnoredAny>(request.map_err(kube::Error::BuildRequest)?).await.map(drop)
}

/// Fails with 409 if the resource is no longer at `version`, so that no one else's finalizer is lost.
pub async fn set_finalizers(client: &Client, kind: Kind, key: &Key, version: &str, new: &[String]) -> kube::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version, "finalizers": new}}));
    send(client, collection(kind, key).patch(key.name(), &client::signed(), &patch)).await
}

pub async fn set_status(client: &Client, kind: Kind, key: &Key, version: &str, status: &Status) -> kube::Result<()> {
    // A PUT without the metadata would strip its labels of their owners, and a merge would keep stale fields.
    let patch = json!([
        {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
        {"op": "add", "path": "/status", "value": status},
    ]);
    let patch = Patch::<()>::Json(serde_json::from_value(patch).map_err(kube::Error::SerdeError)?);
    send(client, collection(kind, key).patch_subresource("status", key.name(), &client::signed(), &patch)).await
}

pub(super) async fn write_node(client: &Client, key: &Key, write: &NodeWrite) -> kube::Result<()> {
    let nodes = Request::new(SdewanNode::url_path(&(), Some(key.namespace())));
    let request = match write {
        NodeWrite::Apply(spec) => {
            let node = Patch::Apply(SdewanNode::new(key.name(), spec.clone()));
            nodes.patch(key.name(), &PatchParams::apply(api::PROGRAM).force(), &node)
        }
        NodeWrite::Delete => nodes.delete(key.name(), &DeleteParams::default()),
    };
    send(client, request).await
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
    let ApiResource { api_version: version, kind, .. } = names(event.kind);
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
    send(client, events.create(&PostParams::default(), body.to_string().into())).await
}

//! Answers one AdmissionReview.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::json;

use super::{
    Webhook,
    patch::{Circumstances, Pod},
    selected::UNDECIDED_PATH,
};
use crate::model::Labels;

#[derive(Deserialize)]
struct Review<'a> {
    #[serde(borrow)]
    request: Request<'a>,
}

#[derive(Deserialize)]
struct Request<'a> {
    uid: &'a str,
    /// Before Kubernetes 1.24 the pod itself may lack its namespace.
    #[serde(default)]
    namespace: &'a str,
    operation: &'a str,
    object: Pod<'a>,
}

pub async fn review(path: &str, body: &[u8], webhook: &Webhook) -> serde_json::Result<String> {
    let Review { request } = serde_json::from_slice(body)?;
    let Request { uid, namespace, operation, object: pod } = request;
    let must_wait =
        path != UNDECIDED_PATH || webhook.index.may_select(namespace, Labels::new(&pod.metadata.labels)).await;
    let mut response = json!({"uid": uid, "allowed": true});
    if operation == "CREATE" && must_wait {
        let signer = webhook.signer.borrow();
        let circumstances = Circumstances {
            namespace,
            is_cnf_namespace: webhook.cnf_namespaces.contains(namespace),
            minimums: webhook.limit_ranges.minimums(namespace),
            go_ahead_key: signer.as_ref().map_or("", |signer| signer.public_key()),
        };
        match pod.patch(&webhook.init_container, &circumstances) {
            Ok(patch) if patch.is_empty() => {}
            Ok(patch) => {
                response["patchType"] = "JSONPatch".into();
                response["patch"] = BASE64_STANDARD.encode(serde_json::to_vec(&patch)?).into();
            }
            Err(refusal) => {
                response["allowed"] = false.into();
                response["status"] = json!({"code": 403, "message": refusal.to_string()});
            }
        }
    }
    Ok(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}).to_string())
}

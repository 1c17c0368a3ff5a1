//! The init container that waits, and the flags that shape it.

use clap::builder::NonEmptyStringValueParser;
use k8s_openapi::api::core::v1::{ResourceRequirements, SecurityContext};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use super::{
    Circumstances,
    pod::{Container, Spec},
    resources::{self, Resources},
};
use crate::{api, go_ahead};

const MOUNT_PATH: &str = "/etc/sdewan";
/// The image's own user and group.
const NOBODY: i64 = 65532;

#[derive(clap::Args)]
pub struct InitContainer {
    /// The image of the init container that the webhook adds
    #[arg(long, value_name = "IMAGE", value_parser = NonEmptyStringValueParser::new())]
    #[arg(default_value = concat!("localhost/sdewan-sync:", env!("CARGO_PKG_VERSION")))]
    inject_image: String,

    /// That image's pull policy
    #[arg(long, value_name = "POLICY", default_value = "IfNotPresent", value_parser = ["Always", "IfNotPresent", "Never"])]
    inject_pull_policy: String,

    /// Secrets in each pod's own namespace to pull that image with
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = api::object_name)]
    inject_pull_secrets: Vec<String>,

    /// How long that container waits before it fails
    #[arg(long, value_name = "TIME", default_value = "never", value_parser = timeout)]
    inject_timeout: String,

    /// That container's resources [default: a small size, fitted to each pod and its namespace]
    #[arg(long, value_name = "JSON", value_parser = resource_requirements)]
    inject_resources: Option<Value>,

    /// Fields to merge into that container's security context
    #[arg(long, value_name = "JSON", value_parser = fields_of::<SecurityContext>)]
    inject_security_context: Option<Value>,
}

/// Refuses at start-up what `wait` would refuse in every pod.
fn timeout(text: &str) -> Result<String, &'static str> {
    let go_form = text.parse::<kube::core::Duration>().ok().filter(|it| !it.is_negative());
    let time = text.parse().ok().map(std::time::Duration::from_secs).or(go_form.map(Into::into));
    let is_time = time.is_some_and(|time| !time.is_zero() && time.as_secs() < 365 * 24 * 3600);
    (is_time || text == "never").then(|| text.into()).ok_or("expected never, or a time under a year such as 5m")
}

/// Refuses at start-up what the API server would refuse, or silently drop, in every pod.
fn fields_of<T: DeserializeOwned + Serialize>(text: &str) -> Result<Value, String> {
    let known = serde_json::from_str::<T>(text).and_then(serde_json::to_value).map_err(|error| error.to_string())?;
    let given: Map<String, Value> = serde_json::from_str(text).map_err(|error| error.to_string())?;
    match given.iter().find(|(name, value)| !value.is_null() && known.get(name).is_none()) {
        Some((name, _)) => Err(format!("Kubernetes has no field {name:?} there")),
        None => Ok(given.into()),
    }
}

fn resource_requirements(text: &str) -> Result<Value, String> {
    let given: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let mut with_strings = given.clone();
    let lists = with_strings.as_object_mut().into_iter().flat_map(Map::values_mut).filter_map(Value::as_object_mut);
    for quantity in lists.flat_map(Map::values_mut) {
        let text = quantity.as_str().map_or_else(|| quantity.to_string(), String::from);
        resources::amount(&text).ok_or_else(|| format!("{text:?} is no quantity, such as 50m or 32Mi"))?;
        *quantity = text.into();
    }
    fields_of::<ResourceRequirements>(&with_strings.to_string())
}

impl InitContainer {
    pub(super) fn pull_secrets(&self) -> impl Iterator<Item = &str> {
        self.inject_pull_secrets.iter().map(String::as_str)
    }

    pub(super) fn for_pod(&self, pod: &Spec, name: &str, volume: &str, circumstances: &Circumstances) -> Value {
        json!({
            "name": name,
            "image": self.inject_image,
            "imagePullPolicy": self.inject_pull_policy,
            "args": ["wait", format!("--file={MOUNT_PATH}/steered"), format!("--timeout={}", self.inject_timeout)],
            "env": [
                {"name": "POD_IPS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIPs"}}},
                {"name": go_ahead::UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
                {"name": go_ahead::KEY_VARIABLE, "value": circumstances.go_ahead_key},
            ],
            "volumeMounts": [{"name": volume, "mountPath": MOUNT_PATH, "readOnly": true}],
            "resources": self.resources(pod, circumstances),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": self.security_context(pod),
        })
    }

    pub(super) fn resources(&self, pod: &Spec, circumstances: &Circumstances) -> Value {
        if let Some(chosen) = &self.inject_resources {
            return chosen.clone();
        }
        let others: Vec<&Resources> = own_containers(pod).map(|container| &container.resources).collect();
        match &circumstances.minimums {
            Some(minimums) => json!(Resources::fitted(&others, minimums)),
            // A copy passes each LimitRange that the original does, and adds nothing to what the pod is charged.
            None => others.first().map_or(json!({}), |first| json!(first)),
        }
    }

    fn security_context(&self, pod: &Spec) -> Value {
        let mut context = json!({
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
            "runAsNonRoot": true,
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        let of_containers = || own_containers(pod).map(|container| &container.security_context);
        let inherits_root = pod.security_context.run_as_user.filter(|&user| user == 0);
        if let Some(user) = id_among(of_containers().filter_map(|it| it.run_as_user).chain(inherits_root).collect()) {
            context["runAsUser"] = user.into();
        }
        if let Some(group) = id_among(of_containers().filter_map(|it| it.run_as_group).collect()) {
            context["runAsGroup"] = group.into();
        }
        if let Some(chosen) = &self.inject_security_context {
            json_patch::merge(&mut context, chosen);
        }
        context
    }
}

/// The containers that the pod's owner or another webhook gave it, the main one first.
fn own_containers<'a>(pod: &'a Spec<'a>) -> impl Iterator<Item = &'a Container<'a>> {
    pod.containers.iter().chain(pod.init_containers.iter().filter(|container| !container.has_our_name()))
}

/// A policy may demand an id of every container, and allow each namespace only its own range. So ours takes one that
/// the pod names, unless that is root's.
fn id_among(named: Vec<i64>) -> Option<i64> {
    (!named.is_empty()).then(|| named.into_iter().find(|&id| id != 0).unwrap_or(NOBODY))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_that_wait_would_refuse_is_refused() {
        assert_eq!(
            ["never", "30", "5m", "0", "-1s", "soon"].map(|it| timeout(it).is_ok()),
            [true, true, true, false, false, false]
        );
    }

    #[test]
    fn a_setting_that_the_api_server_would_refuse_or_drop_is_named() {
        assert_eq!(resource_requirements(r#"{"limits": {"cpu": 1}}"#), Ok(json!({"limits": {"cpu": "1"}})));
        for (outcome, cause) in [
            (resource_requirements(r#"{"limits": {"memory": "32MB"}}"#), "\"32MB\" is no quantity"),
            (resource_requirements(r#"{"limit": {"memory": "32Mi"}}"#), "no field \"limit\""),
            (fields_of::<SecurityContext>(r#"{"runAsUser": "me"}"#), "expected i64"),
            (fields_of::<SecurityContext>(r#"{"fsGroup": 1}"#), "no field \"fsGroup\""),
        ] {
            assert!(outcome.as_ref().unwrap_err().contains(cause), "{outcome:?}");
        }
    }
}

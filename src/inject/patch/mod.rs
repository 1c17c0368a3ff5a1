//! What to add to a pod that asked to wait. Pure.
//!
//! The result is a JSON patch that only adds, so fields that this version does not know stay as they are.

mod pod;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use clap::builder::NonEmptyStringValueParser;
pub use pod::Pod;
use pod::{Container, Metadata, Resources, Spec, Variable};
use serde_json::{Value, json, value::RawValue};

use crate::{api, go_ahead};

/// The gate that keeps a CNF's pod unready until it holds every rule.
const FILLED: &str = "sdewan.akraino.org/filled";
/// Of both the init container and its volume.
const NAME: &str = "sdewan-wait";
const MOUNT_PATH: &str = "/etc/sdewan";
/// The image's own.
const USER: u32 = 65532;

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
}

/// Refuses at start-up what `wait` would refuse in every pod.
fn timeout(text: &str) -> Result<String, &'static str> {
    let go_form = text.parse::<kube::core::Duration>().ok().filter(|it| !it.is_negative());
    let time = text.parse().ok().map(std::time::Duration::from_secs).or(go_form.map(Into::into));
    let is_time = time.is_some_and(|time| !time.is_zero() && time.as_secs() < 365 * 24 * 3600);
    (is_time || text == "never").then(|| text.into()).ok_or("expected never, or a time under a year such as 5m")
}

impl Pod<'_> {
    pub fn additions(&self, namespace: &str, settings: &InitContainer, go_ahead_key: &str) -> Vec<Value> {
        let (Metadata { labels, annotations }, spec) = (&self.metadata, &self.spec);
        let is_exempt = labels.wait.as_deref() == Some("false")
            || labels.program.as_deref() == Some(api::PROGRAM)
            || namespace == "kube-system"
            || annotations.mirror.is_some()
            || spec.host_network;
        if is_exempt {
            return Vec::new();
        }
        let gate = if labels.purpose.is_some() { FILLED } else { api::STEERED };
        let has_gate = spec.readiness_gates.iter().any(|it| &*it.condition_type == gate);
        let gates = (!has_gate).then(|| json!({"conditionType": gate}));
        let mut additions = add("readinessGates", &spec.readiness_gates, "-", gates);
        if gate == FILLED {
            return additions;
        }
        // First, since adding an init container moves the others.
        additions.extend(spec.blank_keys().map(|path| json!({"op": "add", "path": path, "value": go_ahead_key})));
        if spec.waits_already() {
            return additions;
        }

        let volume = free_name(spec.volumes.iter().map(|volume| &*volume.name));
        let file =
            json!({"path": "steered", "fieldRef": {"fieldPath": format!("metadata.annotations['{}']", api::STEERED)}});
        let is_listed = |name: &&String| spec.image_pull_secrets.iter().any(|it| *it.name == ***name);
        let secrets = settings.inject_pull_secrets.iter().filter(|name| !is_listed(name));
        let container = spec.init_container(&volume, settings, go_ahead_key);
        additions.extend(add("initContainers", &spec.init_containers, "0", [container]));
        additions.extend(add(
            "volumes",
            &spec.volumes,
            "-",
            [json!({"name": volume, "downwardAPI": {"items": [file]}})],
        ));
        additions.extend(add("imagePullSecrets", &spec.image_pull_secrets, "-", secrets.map(|it| json!({"name": it}))));
        additions
    }
}

impl Spec<'_> {
    /// Whether it has our init container, or `wait` was put by hand ahead of all else that runs.
    fn waits_already(&self) -> bool {
        let has =
            |fields: [Option<&RawValue>; 2], text: &str| fields.iter().flatten().any(|it| it.get().contains(text));
        let annotated = self.volumes.iter().filter(|volume| has([volume.downward_api, volume.projected], api::STEERED));
        let annotated: HashSet<_> = annotated.map(|volume| &volume.name).collect();
        let waits = |container: &Container| {
            has([container.command, container.args], "\"wait\"")
                && container.volume_mounts.iter().any(|mount| annotated.contains(&mount.name))
        };
        match self.init_containers.first() {
            // Another webhook may have put its own ahead of ours.
            Some(first) => waits(first) || self.init_containers.iter().any(|it| it.name.starts_with(NAME) && waits(it)),
            // A hook runs beside its container's command, not after it.
            None => self.containers.iter().all(|it| waits(it) && it.lifecycle.post_start.is_none()),
        }
    }

    /// Where a `wait` that was written by hand asks for the go-ahead's key, by naming the variable with no value.
    fn blank_keys(&self) -> impl Iterator<Item = String> {
        let is_blank =
            |it: &Variable| *it.name == *go_ahead::KEY_VARIABLE && it.value.is_none() && it.value_from.is_none();
        let lists = [("initContainers", &self.init_containers), ("containers", &self.containers)];
        lists.into_iter().flat_map(move |(list, containers)| {
            containers.iter().enumerate().filter_map(move |(index, container)| {
                Some(format!("/spec/{list}/{index}/env/{}/value", container.env.iter().position(is_blank)?))
            })
        })
    }

    fn init_container(&self, volume: &str, settings: &InitContainer, go_ahead_key: &str) -> Value {
        // A pod is charged the larger of its containers' sum and any one init container, so a copy adds nothing to it.
        // It also passes each LimitRange that the original does, and keeps the QoS class.
        let resources = self.containers.first().and_then(|container| container.resources);
        let resources: Resources = resources.and_then(|it| serde_json::from_str(it.get()).ok()).unwrap_or_default();
        let mut container = json!({
            "name": free_name(self.init_containers.iter().chain(&self.containers).map(|it| &*it.name)),
            "image": settings.inject_image,
            "imagePullPolicy": settings.inject_pull_policy,
            "args": ["wait", format!("--file={MOUNT_PATH}/steered"), format!("--timeout={}", settings.inject_timeout)],
            "env": [
                {"name": "POD_IPS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIPs"}}},
                {"name": go_ahead::UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
                {"name": go_ahead::KEY_VARIABLE, "value": go_ahead_key},
            ],
            "volumeMounts": [{"name": volume, "mountPath": MOUNT_PATH, "readOnly": true}],
            "resources": resources,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": true,
                "runAsNonRoot": true,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        });
        // Any other user is left as it is, since a cluster may allow each namespace only its own range.
        if self.security_context.run_as_user == Some(0) {
            container["securityContext"]["runAsUser"] = USER.into();
        }
        container
    }
}

fn free_name<'a>(taken: impl Iterator<Item = &'a str>) -> String {
    let taken: HashSet<_> = taken.filter(|name| name.starts_with(NAME)).collect();
    let mut names = [NAME.to_owned()].into_iter().chain((2..).map(|n| format!("{NAME}-{n}")));
    names.find(|name| !taken.contains(name.as_str())).unwrap_or_default()
}

/// Puts `items` at `position` in a list of `spec`. The API server leaves an empty list out, so that must be made.
fn add<T>(field: &str, present: &[T], position: &str, items: impl IntoIterator<Item = Value>) -> Vec<Value> {
    let (items, operation): (Vec<_>, _) =
        (items.into_iter().collect(), |path: String, value: Value| json!({"op": "add", "path": path, "value": value}));
    if present.is_empty() && !items.is_empty() {
        return vec![operation(format!("/spec/{field}"), items.into())];
    }
    items.into_iter().map(|item| operation(format!("/spec/{field}/{position}"), item)).collect()
}

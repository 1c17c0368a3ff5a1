//! How to change a pod that must wait. Pure.
//!
//! The result is a JSON patch that touches only our own parts, so fields that this version does not know stay as they
//! are. A pod can pass through more than once: after a later webhook has changed it, or as the copy of another.

mod container;
mod pod;
mod resources;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

pub use container::InitContainer;
pub use pod::Pod;
use pod::{Container, Metadata, Spec, Variable};
pub use resources::Quantities;
use serde_json::{Value, json, value::RawValue};

use crate::{api, go_ahead};

/// What the patch depends on, besides the pod and the flags.
pub struct Circumstances<'a> {
    pub namespace: &'a str,
    pub is_cnf_namespace: bool,
    /// The least that the namespace's LimitRanges let a container ask for. Nothing, if they cannot be read.
    pub minimums: Option<Quantities>,
    pub go_ahead_key: &'a str,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "a Windows pod cannot wait until it is steered, because the init container that waits is for Linux; give the pod \
     or its namespace the label {}=false, and the pod starts before it has its rules",
    api::WAIT_LABEL
)]
pub struct CannotWait;

impl Pod<'_> {
    pub fn patch(&self, settings: &InitContainer, circumstances: &Circumstances) -> Result<Vec<Value>, CannotWait> {
        let (Metadata { labels, annotations }, spec) = (&self.metadata, &self.spec);
        let is_labelled = |key: &str, value: &str| labels.get(key).is_some_and(|it| it == value);
        let is_exempt = is_labelled(api::WAIT_LABEL, "false")
            || is_labelled(api::NAME_LABEL, api::PROGRAM)
            || circumstances.namespace == "kube-system"
            || annotations.mirror.is_some()
            || spec.host_network;
        if is_exempt {
            return Ok(Vec::new());
        }
        if circumstances.is_cnf_namespace && labels.contains_key(api::PURPOSE_LABEL) {
            return Ok(spec.add_gate(api::FILLED));
        }
        let mut patch = spec.add_gate(api::STEERED);
        if annotations.steered.is_some() {
            // A copy or a restored pod carries the word that was given to the original.
            let path = format!("/metadata/annotations/{}", api::STEERED.replace('/', "~1"));
            patch.push(json!({"op": "remove", "path": path}));
        }
        // These paths count containers, so they must be used before any container is added or moved.
        patch.extend(spec.blank_keys().map(|path| set(path, circumstances.go_ahead_key.into())));
        if let Some(position) = spec.injected_position() {
            patch.extend(spec.refit(position, settings, circumstances));
        } else if !spec.waits_by_hand() {
            if spec.is_for_windows() {
                return Err(CannotWait);
            }
            patch.extend(spec.inject(settings, circumstances));
        }
        Ok(patch)
    }
}

impl Spec<'_> {
    fn add_gate(&self, gate: &str) -> Vec<Value> {
        let is_listed = self.readiness_gates.iter().any(|it| &*it.condition_type == gate);
        add("readinessGates", &self.readiness_gates, "-", (!is_listed).then(|| json!({"conditionType": gate})))
    }

    fn inject(&self, settings: &InitContainer, circumstances: &Circumstances) -> Vec<Value> {
        let name = free_name(self.init_containers.iter().chain(&self.containers).map(|it| &*it.name));
        let volume = free_name(self.volumes.iter().map(|volume| &*volume.name));
        let container = settings.for_pod(self, &name, &volume, circumstances);
        let field = format!("metadata.annotations['{}']", api::STEERED);
        let file = json!({"path": "steered", "fieldRef": {"fieldPath": field}});
        let volume = json!({"name": volume, "downwardAPI": {"items": [file]}});
        let is_listed = |name: &str| self.image_pull_secrets.iter().any(|it| &*it.name == name);
        let secrets = settings.pull_secrets().filter(|name| !is_listed(name)).map(|name| json!({"name": name}));

        let mut patch = add("initContainers", &self.init_containers, "0", [container]);
        patch.extend(add("volumes", &self.volumes, "-", [volume]));
        patch.extend(add("imagePullSecrets", &self.image_pull_secrets, "-", secrets));
        patch
    }

    /// A later webhook or a restore may have put a container ahead of ours, or resized the others.
    fn refit(&self, position: usize, settings: &InitContainer, circumstances: &Circumstances) -> Vec<Value> {
        let ours = format!("/spec/initContainers/{position}");
        let resize = set(format!("{ours}/resources"), settings.resources(self, circumstances));
        let put_first = (position > 0).then(|| json!({"op": "move", "from": ours, "path": "/spec/initContainers/0"}));
        [resize].into_iter().chain(put_first).collect()
    }

    fn injected_position(&self) -> Option<usize> {
        let annotated = self.annotated_volumes();
        self.init_containers.iter().position(|it| it.has_our_name() && it.runs_wait(&annotated))
    }

    /// Whether `wait` was put by hand ahead of all else that runs.
    fn waits_by_hand(&self) -> bool {
        let annotated = self.annotated_volumes();
        match self.init_containers.first() {
            Some(first) => first.runs_wait(&annotated),
            // A hook runs beside its container's command, not after it.
            None => self.containers.iter().all(|it| it.runs_wait(&annotated) && it.lifecycle.post_start.is_none()),
        }
    }

    /// The names of the volumes that show the annotation `steered`.
    fn annotated_volumes(&self) -> HashSet<&str> {
        let annotated = self.volumes.iter().filter(|it| mentions([it.downward_api, it.projected], api::STEERED));
        annotated.map(|volume| &*volume.name).collect()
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
}

impl Container<'_> {
    fn has_our_name(&self) -> bool {
        self.name.starts_with(api::WAIT_CONTAINER)
    }

    fn runs_wait(&self, annotated_volumes: &HashSet<&str>) -> bool {
        mentions([self.command, self.args], "\"wait\"")
            && self.volume_mounts.iter().any(|mount| annotated_volumes.contains(&*mount.name))
    }
}

fn mentions(fields: [Option<&RawValue>; 2], text: &str) -> bool {
    fields.iter().flatten().any(|field| field.get().contains(text))
}

/// For the init container, or for its volume.
fn free_name<'a>(taken: impl Iterator<Item = &'a str>) -> String {
    let usual = api::WAIT_CONTAINER;
    let taken: HashSet<_> = taken.filter(|name| name.starts_with(usual)).collect();
    let mut names = [usual.to_owned()].into_iter().chain((2..).map(|n| format!("{usual}-{n}")));
    names.find(|name| !taken.contains(name.as_str())).unwrap_or_default()
}

fn set(path: String, value: Value) -> Value {
    json!({"op": "add", "path": path, "value": value})
}

/// Puts `items` at `position` in a list of `spec`. The API server leaves an empty list out, so that must be made.
fn add<T>(field: &str, present: &[T], position: &str, items: impl IntoIterator<Item = Value>) -> Vec<Value> {
    let items: Vec<_> = items.into_iter().collect();
    if present.is_empty() && !items.is_empty() {
        return vec![set(format!("/spec/{field}"), items.into())];
    }
    items.into_iter().map(|item| set(format!("/spec/{field}/{position}"), item)).collect()
}

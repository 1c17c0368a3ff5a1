//! Catches what a server would refuse, or a controller never sync, before any site is written to.

use std::sync::LazyLock;

use kube::CustomResourceExt;
use regex_lite::Regex;
use serde_json::{Value, json};

use super::Manifest;
use crate::{
    api::{self, SdewanApplication},
    index::Selection,
};

const NAME: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";

static SPEC_SCHEMA: LazyLock<Value> = LazyLock::new(|| {
    json!(SdewanApplication::crd())["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"].take()
});

/// Other kinds' own fields are left to the servers.
pub fn validate(manifest: &Manifest) -> Result<(), String> {
    let (object, fields) = (&manifest.object, &SPEC_SCHEMA["properties"]);
    let labels =
        json!({"additionalProperties": fields["podSelector"]["properties"]["matchLabels"]["additionalProperties"]});
    check(&object["metadata"]["labels"], &labels, "metadata.labels")?;
    check(&object["metadata"]["namespace"], &fields["appNamespace"], "metadata.namespace")?;
    only(
        &object["metadata"],
        "metadata.",
        &["name", "namespace", "labels", "annotations", "finalizers", "generateName"],
    )?;
    if !manifest.is_application() {
        return Ok(());
    }
    only(object, "", &["apiVersion", "kind", "metadata", "spec"])?;
    check(&object["metadata"]["name"], &json!({"pattern": NAME, "maxLength": 253}), "metadata.name")?;
    check(&object["spec"], &SPEC_SCHEMA, "spec")?;
    let spec: Option<api::Spec> = serde_json::from_value(object["spec"].clone())
        .map_err(|error| format!("spec: {error}; numbers, yes and no are text only in quotes"))?;
    Selection::as_written(&spec.unwrap_or_default(), "").map(drop).map_err(|problem| problem.message)
}

fn only(object: &Value, prefix: &str, known: &[&str]) -> Result<(), String> {
    let unknown = object.as_object().into_iter().flatten().find(|(name, _)| !known.contains(&name.as_str()));
    unknown.map_or(Ok(()), |(name, _)| {
        Err(format!("{prefix}{name} is not a known field; check its spelling and indentation"))
    })
}

/// Holds a value to the fields, sizes and patterns of the CRD's own schema. Each map in it is a map of labels.
fn check(value: &Value, schema: &Value, path: &str) -> Result<(), String> {
    let (size, limit) = match value {
        Value::String(text) => (text.len(), "maxLength"),
        Value::Array(items) => (items.len(), "maxItems"),
        Value::Object(fields) => (fields.len(), "maxProperties"),
        _ => return Ok(()),
    };
    if let Some(most) = schema[limit].as_u64().filter(|&most| size as u64 > most) {
        return Err(format!("{path} is longer than {most}"));
    }
    let pattern = schema["pattern"].as_str().and_then(|pattern| Regex::new(pattern).ok());
    if let Some((_, pattern)) = value.as_str().zip(pattern).filter(|(text, pattern)| !pattern.is_match(text)) {
        return Err(format!("{path}: {value} is malformed; it must match {pattern}"));
    }
    for (position, item) in value.as_array().into_iter().flatten().enumerate() {
        check(item, &schema["items"], &format!("{path}[{position}]"))?;
    }
    for (name, field) in value.as_object().into_iter().flatten() {
        let path = format!("{path}.{name}");
        if let Some(label_value) = schema.get("additionalProperties") {
            check(&name.as_str().into(), &json!({"pattern": api::LABEL_KEY}), &path)?;
            check(field, label_value, &path)?;
        } else {
            let unknown = || format!("{path} is not a known field; see `kubectl explain sdewanapplication.spec`");
            check(field, schema["properties"].get(name).ok_or_else(unknown)?, &path)?;
        }
    }
    Ok(())
}

//! One object from the input: checked, and rid of what ties it to the cluster that it was exported from.

use std::fmt;

use arcstr::ArcStr;
use hyper::body::Bytes;
use kube::{
    Resource,
    core::{GroupVersionKind, TypeMeta},
};
use serde_json::Value;

use super::{GROUP_LABEL, Intent, ORDER_ANNOTATION, validate::validate};
use crate::api::{self, SdewanApplication};

const SET_BY_THE_SERVER: [&str; 9] = [
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];

pub struct Manifest {
    /// File and line.
    pub place: String,
    pub kind: GroupVersionKind,
    pub name: ArcStr,
    /// Its own, or the one that `-n` gives.
    pub namespace: Option<ArcStr>,
    /// As text, since a parsed object can take a hundred times the room.
    pub json: Bytes,
    /// For a CRD, the group and kind that it defines.
    defined: Option<(String, String)>,
}

impl fmt::Display for Manifest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}", self.kind.kind, self.name)
    }
}

/// These all end up in a URL's path.
fn word(object: &Value, pointer: &str, allowed: &str) -> Result<Option<String>, String> {
    let field = pointer[1..].replace('/', ".");
    let is_sound = |text: &str| {
        !text.contains("..") && text != "." && text.chars().all(|c| c.is_ascii_alphanumeric() || allowed.contains(c))
    };
    match object.pointer(pointer) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(text)) if is_sound(text) => Ok(Some(text.clone()).filter(|text| !text.is_empty())),
        Some(text @ Value::String(_)) => Err(format!("{field} {text} may hold only letters, digits and {allowed}")),
        Some(other) => Err(format!("{field} is {other}, which is not text; quote it")),
    }
}

impl Manifest {
    pub(super) fn new(
        place: String,
        mut object: Value,
        asked_namespace: Option<&str>,
        intent: Intent,
    ) -> Result<Self, String> {
        if !object.is_object() {
            return Err("this is not a Kubernetes object, which starts with apiVersion and kind".into());
        }
        let required = |pointer: &str, allowed| {
            word(&object, pointer, allowed)?.ok_or_else(|| format!("{} is missing", pointer[1..].replace('/', ".")))
        };
        let types = TypeMeta { api_version: required("/apiVersion", "-./")?, kind: required("/kind", "-")? };
        let kind = GroupVersionKind::try_from(&types).map_err(|error| error.to_string())?;
        let (name, own_namespace) = (required("/metadata/name", "-._:@")?, word(&object, "/metadata/namespace", "-")?);
        if let Some((own, asked)) = own_namespace.as_deref().zip(asked_namespace).filter(|(own, asked)| own != asked) {
            return Err(format!("its namespace is {own}, but -n {asked} was given; drop one of them"));
        }
        for field in ["labels", "annotations"] {
            let mut entries = object["metadata"][field].as_object().into_iter().flatten();
            if let Some((key, value)) = entries.find(|(_, value)| !value.is_string()) {
                return Err(format!("metadata.{field}.{key} reads as {value}, which is not text; quote it"));
            }
            if !matches!(object["metadata"][field], Value::Null | Value::Object(_)) {
                return Err(format!("metadata.{field} must be a map of keys to values"));
            }
        }
        strip(&mut object);
        let namespace = own_namespace.as_deref().or(asked_namespace).map(ArcStr::from);
        let expected = SdewanApplication::api_version(&());
        if types.kind == SdewanApplication::kind(&()) && types.api_version != expected {
            return Err(format!("apiVersion must be {expected}"));
        }
        // Tools that keep every number as a float write 40.0, and kubectl takes that.
        if let Some(table) = object.pointer_mut("/spec/routingTable").filter(|_| types.api_version == expected) {
            let whole = table.as_f64().filter(|number| *number == f64::from(*number as u32));
            whole.into_iter().for_each(|number| *table = (number as u32).into());
        }
        if intent == Intent::Apply {
            validate(&object, types.kind == SdewanApplication::kind(&()))?;
        }
        let text = |pointer| Some(object.pointer(pointer)?.as_str()?.to_owned());
        let defined =
            text("/spec/group").zip(text("/spec/names/kind")).filter(|_| kind.kind == "CustomResourceDefinition");
        Ok(Self { place, kind, name: name.into(), namespace, json: object.to_string().into(), defined })
    }

    /// Marks it as the group's, with its place in the input.
    pub fn join(&mut self, group: &str, position: usize) -> serde_json::Result<()> {
        let mut object: Value = serde_json::from_slice(&self.json)?;
        object["metadata"]["labels"][GROUP_LABEL] = group.into();
        object["metadata"]["annotations"][ORDER_ANNOTATION] = position.to_string().into();
        self.json = object.to_string().into();
        Ok(())
    }

    pub fn is_application(&self) -> bool {
        self.kind.kind == SdewanApplication::kind(&())
    }

    pub fn is_namespace(&self) -> bool {
        self.kind.group.is_empty() && self.kind.kind == "Namespace"
    }

    pub fn defines(&self, kind: &GroupVersionKind) -> bool {
        self.defined.as_ref().is_some_and(|(group, name)| *group == kind.group && *name == kind.kind)
    }

    pub(super) fn is_same_object(&self, other: &Self) -> bool {
        (&self.name, &self.namespace, &self.kind.kind, &self.kind.group)
            == (&other.name, &other.namespace, &other.kind.kind, &other.kind.group)
    }
}

pub(super) fn strip(object: &mut Value) {
    object.as_object_mut().map(|object| object.remove("status"));
    let Some(metadata) = object["metadata"].as_object_mut() else { return };
    if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    // Each site's controller puts these on, and takes them off.
    if let Some(Value::Array(finalizers)) = metadata.get_mut("finalizers") {
        finalizers.retain(|finalizer| finalizer != api::FINALIZER && finalizer != api::UPSTREAM_FINALIZER);
    }
    let is_empty =
        |value: &Value| value.is_null() || *value == serde_json::json!([]) || *value == serde_json::json!({});
    metadata.retain(|field, value| !SET_BY_THE_SERVER.contains(&field.as_str()) && !is_empty(value));
}

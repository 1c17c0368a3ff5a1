//! One object from the input: checked, and rid of what ties it to the cluster that it was exported from.

use std::{collections::BTreeMap, fmt};

use arcstr::ArcStr;
use hyper::body::Bytes;
use kube::{
    Resource,
    core::{GroupVersionKind, TypeMeta},
};
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::{
    Intent,
    marks::{Marks, UNCHECKED},
    secret,
    validate::validate,
};
use crate::api::{self, SdewanApplication, SdewanRoute};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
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
    /// The object's own namespace, or the one that `-n` gives.
    pub namespace: Option<ArcStr>,
    /// As text, since a parsed object can take a hundred times the room.
    pub json: Bytes,
    /// For a CRD, the group and kind that it defines.
    defined: Option<(String, String)>,
    /// Whether it is the controller's own Deployment.
    pub is_controller: bool,
}

impl fmt::Display for Manifest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}", self.kind.kind, self.name)
    }
}

/// The text at `pointer`. It goes into a URL's path, so it may hold only letters, digits and the `allowed` marks.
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
    /// Fails with the object's faults.
    pub(super) fn new(
        place: String,
        mut object: Value,
        asked_namespace: Option<&str>,
        intent: Intent,
    ) -> Result<Self, Vec<String>> {
        let (kind, name, namespace) = identify(&object, asked_namespace).map_err(|fault| vec![fault])?;
        strip(&mut object);
        let is_application = kind.kind == SdewanApplication::kind(&());
        // Tools that keep every number as a float write 40.0, and kubectl takes that.
        if let Some(table) = object.pointer_mut("/spec/routingTable").filter(|_| is_application)
            && let Some(whole) = table.as_f64().filter(|number| *number == f64::from(*number as u32))
        {
            *table = (whole as u32).into();
        }
        if intent != Intent::Delete {
            validate(&object)?;
            if is_ours(&kind.kind) {
                drop_nulls(&mut object["spec"]);
            }
            if secret::is_secret(&kind) {
                secret::move_string_data(&mut object)?;
            }
        }
        let text = |pointer| Some(object.pointer(pointer)?.as_str()?.to_owned());
        let defined =
            text("/spec/group").zip(text("/spec/names/kind")).filter(|_| kind.kind == "CustomResourceDefinition");
        let is_controller = kind.kind == "Deployment"
            && object["spec"]["template"]["metadata"]["labels"][api::NAME_LABEL] == api::PROGRAM;
        Ok(Self { place, kind, name, namespace, json: object.to_string().into(), defined, is_controller })
    }

    /// The object with these labels and annotations added.
    pub(super) fn with(&self, marks: &Marks) -> serde_json::Result<Bytes> {
        if marks.is_empty() {
            return Ok(self.json.clone());
        }
        let mut fields: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(&self.json)?;
        let mut metadata: Value = serde_json::from_str(fields.get("metadata").map_or("{}", |it| it.get()))?;
        for (field, key, value) in marks {
            metadata[field][key] = value.as_str().into();
        }
        fields.insert("metadata".into(), to_raw_value(&metadata)?);
        Ok(serde_json::to_vec(&fields)?.into())
    }

    pub fn is_application(&self) -> bool {
        self.kind.kind == SdewanApplication::kind(&())
    }

    pub fn is_ours(&self) -> bool {
        is_ours(&self.kind.kind)
    }

    pub fn is_namespace(&self) -> bool {
        self.kind.group.is_empty() && self.kind.kind == "Namespace"
    }

    pub fn defines(&self, kind: &GroupVersionKind) -> bool {
        self.defined.as_ref().is_some_and(|(group, name)| *group == kind.group && *name == kind.kind)
    }
}

fn is_ours(kind: &str) -> bool {
    kind == SdewanApplication::kind(&()) || kind == SdewanRoute::kind(&())
}

/// Its kind, name and namespace.
fn identify(
    object: &Value,
    asked_namespace: Option<&str>,
) -> Result<(GroupVersionKind, ArcStr, Option<ArcStr>), String> {
    if !object.is_object() {
        return Err("this is not a Kubernetes object, which starts with apiVersion and kind".into());
    }
    if object["apiVersion"].as_str().is_some_and(|version| version.starts_with("kustomize.config.k8s.io/")) {
        return Err("this is for kustomize; render it, as in `kubectl kustomize DIR | sdewan-sync apply -f -`".into());
    }
    let required = |pointer: &str, allowed| {
        word(object, pointer, allowed)?.ok_or_else(|| format!("{} is missing", pointer[1..].replace('/', ".")))
    };
    let types = TypeMeta { api_version: required("/apiVersion", "-./")?, kind: required("/kind", "-")? };
    let kind = GroupVersionKind::try_from(&types).map_err(|error| error.to_string())?;
    let (name, own_namespace) = (required("/metadata/name", "-._:@")?, word(object, "/metadata/namespace", "-")?);
    if let Some((own, asked)) = own_namespace.as_deref().zip(asked_namespace).filter(|(own, asked)| own != asked) {
        return Err(format!("its namespace is {own}, but -n {asked} was given; drop one of them"));
    }
    let expected = SdewanApplication::api_version(&());
    if is_ours(&types.kind) && types.api_version != expected {
        return Err(format!("apiVersion must be {expected}"));
    }
    Ok((kind, name.into(), own_namespace.as_deref().or(asked_namespace).map(ArcStr::from)))
}

/// A field with no value means the same as none, and the server would store the difference.
fn drop_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, value| !value.is_null());
        fields.values_mut().for_each(drop_nulls);
    }
}

/// Takes out what ties an object to the cluster that it is stored in. It keeps its group.
pub(super) fn strip(object: &mut Value) {
    object.as_object_mut().map(|object| object.remove("status"));
    let Some(metadata) = object["metadata"].as_object_mut() else { return };
    if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
        annotations.retain(|key, _| key != LAST_APPLIED && key != UNCHECKED);
    }
    // Each site's controller puts these on, and takes them off.
    if let Some(Value::Array(finalizers)) = metadata.get_mut("finalizers") {
        finalizers.retain(|finalizer| finalizer != api::FINALIZER && finalizer != api::UPSTREAM_FINALIZER);
    }
    let is_empty =
        |value: &Value| value.is_null() || *value == serde_json::json!([]) || *value == serde_json::json!({});
    metadata.retain(|field, value| !SET_BY_THE_SERVER.contains(&field.as_str()) && !is_empty(value));
}

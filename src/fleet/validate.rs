//! Catches what a server would refuse, or a controller never sync, before any site is written to.

use std::sync::LazyLock;

use boon::{Compiler, ErrorKind, InstanceToken, SchemaIndex, Schemas, ValidationError};
use kube::CustomResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{self, SdewanApplication},
    model::Selection,
    text::joined,
};

const NAME: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";
const NAMESPACE: &str = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$";
const LABEL_VALUE: &str = r"^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$";

struct Validator {
    schemas: Schemas,
    any_kind: SchemaIndex,
    application: SchemaIndex,
}

static VALIDATOR: LazyLock<Result<Validator, String>> =
    LazyLock::new(|| Validator::new().map_err(|error| format!("the built-in schema is faulty: {error}")));

/// Other kinds' own fields are left to the servers.
pub fn validate(object: &Value, is_application: bool) -> Result<(), String> {
    let Validator { schemas, any_kind, application } = VALIDATOR.as_ref()?;
    schemas.validate(object, *any_kind).map_err(|error| in_words(&error))?;
    if !is_application {
        return Ok(());
    }
    schemas.validate(object, *application).map_err(|error| in_words(&error))?;
    let spec = Option::<api::Spec>::deserialize(&object["spec"]).map_err(|error| format!("spec: {error}"))?;
    Selection::as_written(&spec.unwrap_or_default().parse(), "").map(drop).map_err(|problem| problem.message)
}

impl Validator {
    fn new() -> Result<Self, Box<boon::CompileError>> {
        let mut metadata = json!({"properties": {
            "name": {}, "generateName": {}, "annotations": {}, "finalizers": {},
            "namespace": {"pattern": NAMESPACE, "maxLength": 63},
            "labels": {"additionalProperties": {"pattern": LABEL_VALUE, "maxLength": 63}},
        }});
        make_strict(&mut metadata);
        let mut application =
            json!(SdewanApplication::crd())["spec"]["versions"][0]["schema"]["openAPIV3Schema"].take();
        application["properties"] =
            json!({"apiVersion": {}, "kind": {}, "metadata": {}, "spec": application["properties"]["spec"]});
        make_strict(&mut application);
        application["properties"]["metadata"] = json!({"properties": {"name": {"pattern": NAME, "maxLength": 253}}});

        let (mut schemas, mut compiler) = (Schemas::new(), Compiler::new());
        let mut compile = |name, schema| {
            compiler.add_resource(name, schema)?;
            compiler.compile(name, &mut schemas).map_err(Box::new)
        };
        let any_kind = compile("urn:schema:any", json!({"properties": {"metadata": metadata}}))?;
        let application = compile("urn:schema:application", application)?;
        Ok(Self { schemas, any_kind, application })
    }
}

/// From a CRD's dialect to JSON Schema, with unknown fields refused. Each map in ours is a map of labels.
fn make_strict(schema: &mut Value) {
    if schema["nullable"] == true && schema["type"].is_string() {
        schema["type"] = json!([schema["type"], "null"]);
    }
    if schema["additionalProperties"].is_object() {
        schema["propertyNames"] = json!({"pattern": api::LABEL_KEY});
    }
    if let Some(Value::Object(fields)) = schema.get_mut("properties") {
        fields.values_mut().for_each(make_strict);
        schema["additionalProperties"] = false.into();
    }
    schema.get_mut("items").into_iter().for_each(make_strict);
}

fn in_words(error: &ValidationError) -> String {
    if let (Some(cause), false) = (error.causes.first(), matches!(error.kind, ErrorKind::PropertyName { .. })) {
        return in_words(cause);
    }
    let step = |token: &InstanceToken| match token {
        InstanceToken::Prop(name) => format!(".{name}"),
        InstanceToken::Item(position) => format!("[{position}]"),
    };
    let fault = match &error.kind {
        ErrorKind::AdditionalProperties { got } => {
            format!(".{} is not a known field; check its spelling and indentation", joined(got.iter().take(1), ""))
        }
        ErrorKind::PropertyName { prop } => format!(": the key {prop:?} is malformed; write app or example.com/tier"),
        ErrorKind::Pattern { got, want } => format!(": {got:?} is malformed; it must match {want}"),
        ErrorKind::MaxLength { want, .. } => format!(" is longer than {want}"),
        ErrorKind::Type { want, .. } if want.contains(boon::Type::String) => {
            ": expected a string; numbers, yes and no are text only in quotes".into()
        }
        ErrorKind::Type { want, .. } if want.contains(boon::Type::Integer) => {
            ": expected a whole number, with no quotes".into()
        }
        other => format!(": {other}"),
    };
    let path = joined(error.instance_location.tokens.iter().map(step), "");
    format!("{path}{fault}").trim_start_matches(['.', ':', ' ']).into()
}

//! Catches what a server would refuse, or a controller never sync, before any site is written to.

use std::sync::LazyLock;

use boon::{Compiler, ErrorKind, InstanceToken, SchemaIndex, Schemas, ValidationError};
use kube::CustomResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{self, SdewanApplication},
    text::{excerpt, joined},
};

const NAME: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";
const NAMESPACE: &str = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$";
const LABEL_VALUE: &str = r"^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$";

/// For one object.
const SHOWN_FAULTS: usize = 200;

struct Validator {
    schemas: Schemas,
    any_kind: SchemaIndex,
    application: SchemaIndex,
}

static VALIDATOR: LazyLock<Result<Validator, String>> =
    LazyLock::new(|| Validator::new().map_err(|error| format!("the built-in schema is faulty: {error}")));

/// Fails with every fault that the object has. Other kinds' own fields are left to the servers.
pub fn validate(object: &Value, is_application: bool) -> Result<(), Vec<String>> {
    let Validator { schemas, any_kind, application } = VALIDATOR.as_ref().map_err(|fault| vec![fault.clone()])?;
    let mut faults = Vec::new();
    for schema in [Some(any_kind), is_application.then_some(application)].into_iter().flatten() {
        if let Err(error) = schemas.validate(object, *schema) {
            collect(&error, &mut faults);
        }
    }
    if is_application {
        match Option::<api::Spec>::deserialize(&object["spec"]).map(|spec| spec.unwrap_or_default().parse()) {
            Ok(spec) => {
                // The schema has named the same faults of the selectors already, and more exactly.
                faults.extend(spec.scope.err().filter(|_| faults.is_empty()).map(|problem| problem.message));
                faults.extend(spec.traffic.err().map(|problem| problem.message));
            }
            Err(error) if faults.is_empty() => faults.push(format!("spec: {error}")),
            Err(_) => {}
        }
    }
    if faults.len() > SHOWN_FAULTS {
        let more = faults.drain(SHOWN_FAULTS..).count();
        faults.push(format!("and {more} more faults"));
    }
    if faults.is_empty() { Ok(()) } else { Err(faults) }
}

impl Validator {
    fn new() -> Result<Self, Box<boon::CompileError>> {
        let mut metadata = json!({"properties": {
            "name": {}, "generateName": {}, "finalizers": {},
            "namespace": {"pattern": NAMESPACE, "maxLength": 63},
            "labels": {"type": "object", "additionalProperties": {"type": "string", "pattern": LABEL_VALUE, "maxLength": 63}},
        }});
        make_strict(&mut metadata);
        metadata["properties"]["annotations"] = json!({"type": "object", "additionalProperties": {"type": "string"}});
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

fn collect(error: &ValidationError, faults: &mut Vec<String>) {
    if error.causes.is_empty() || matches!(error.kind, ErrorKind::PropertyName { .. }) {
        faults.push(in_words(error));
    } else {
        error.causes.iter().for_each(|cause| collect(cause, faults));
    }
}

fn in_words(error: &ValidationError) -> String {
    let step = |token: &InstanceToken| match token {
        InstanceToken::Prop(name) => format!(".{}", excerpt(name, 320)),
        InstanceToken::Item(position) => format!("[{position}]"),
    };
    let path = joined(error.instance_location.tokens.iter().map(step), "");
    let fault = match &error.kind {
        ErrorKind::AdditionalProperties { got } => {
            let verb = if got.len() == 1 { "is not a known field" } else { "are not known fields" };
            format!(".{} {verb}; check the spelling and indentation", joined(got, ", "))
        }
        ErrorKind::PropertyName { prop } => format!(": the key {:?} is malformed; {KEY_FORM}", excerpt(prop, 320)),
        ErrorKind::Pattern { got, want } => format!(": {:?} is malformed; {}", excerpt(got, 80), form(want)),
        ErrorKind::MaxLength { want, .. } => format!(" is longer than {want} characters"),
        ErrorKind::Type { want, .. } if want.contains(boon::Type::String) => {
            ": expected a string; quote it, since numbers, yes and no are text only in quotes".into()
        }
        ErrorKind::Type { want, .. } if want.contains(boon::Type::Integer) => {
            ": expected a whole number, with no quotes".into()
        }
        ErrorKind::Type { want, .. } if want.contains(boon::Type::Object) => {
            ": expected a map of keys to values".into()
        }
        ErrorKind::Type { want, .. } if want.contains(boon::Type::Array) => ": expected a list".into(),
        other => format!(": {other}"),
    };
    format!("{path}{fault}").trim_start_matches(['.', ':', ' ']).into()
}

const KEY_FORM: &str = "write a label's key, such as app or example.com/tier";

/// What a pattern of the schema asks for, in words.
fn form(pattern: &str) -> &'static str {
    match pattern {
        NAME => "use lower-case letters and digits, with '-' or '.' between them",
        NAMESPACE => "a namespace's name has lower-case letters and digits, with '-' between them",
        LABEL_VALUE => "a label's value has letters and digits, with '-', '_' or '.' between them",
        api::LABEL_KEY => KEY_FORM,
        api::NETWORK => "write a network as name or namespace/name",
        _ => "`kubectl explain` describes the field",
    }
}

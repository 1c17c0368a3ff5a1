//! Catches what a server would refuse, or a controller never sync, before any site is written to.

use std::sync::LazyLock;

use boon::{Compiler, ErrorKind, InstanceToken, SchemaIndex, Schemas, ValidationError};
use kube::{CustomResourceExt, Resource};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{self, SdewanApplication, SdewanRoute},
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
    route: SchemaIndex,
}

static VALIDATOR: LazyLock<Result<Validator, String>> =
    LazyLock::new(|| Validator::new().map_err(|error| format!("the built-in schema is faulty: {error}")));

/// Fails with every fault that the object has. Other kinds' own fields are left to the servers.
pub fn validate(object: &Value) -> Result<(), Vec<String>> {
    let Validator { schemas, any_kind, application, route } =
        VALIDATOR.as_ref().map_err(|fault| vec![fault.clone()])?;
    let is_application = object["kind"] == *SdewanApplication::kind(&());
    let is_route = object["kind"] == *SdewanRoute::kind(&());
    let mut faults = Vec::new();
    for schema in
        [Some(any_kind), is_application.then_some(application), is_route.then_some(route)].into_iter().flatten()
    {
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
    } else if is_route && faults.is_empty() {
        let spec = api::RouteSpec::deserialize(&object["spec"]).map_err(|error| format!("spec: {error}"));
        faults.extend(spec.and_then(|spec| spec.parse().uplink.map_err(|problem| problem.message)).err());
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

        let (mut schemas, mut compiler) = (Schemas::new(), Compiler::new());
        let mut compile = |name, schema| {
            compiler.add_resource(name, schema)?;
            compiler.compile(name, &mut schemas).map_err(Box::new)
        };
        let any_kind = compile("urn:schema:any", json!({"properties": {"metadata": metadata}}))?;
        let application = compile("urn:schema:application", schema_of::<SdewanApplication>())?;
        let route = compile("urn:schema:route", schema_of::<SdewanRoute>())?;
        Ok(Self { schemas, any_kind, application, route })
    }
}

fn schema_of<K: CustomResourceExt>() -> Value {
    let mut schema = json!(K::crd())["spec"]["versions"][0]["schema"]["openAPIV3Schema"].take();
    schema["properties"] = json!({"apiVersion": {}, "kind": {}, "metadata": {}, "spec": schema["properties"]["spec"]});
    make_strict(&mut schema);
    schema["properties"]["metadata"] = json!({"properties": {"name": {"pattern": NAME, "maxLength": 253}}});
    schema
}

/// From a CRD's dialect to JSON Schema, with unknown fields refused. Each map in ours is a map of labels.
fn make_strict(schema: &mut Value) {
    if schema["nullable"] == true && schema["type"].is_string() {
        schema["type"] = json!([schema["type"], "null"]);
    }
    if schema["nullable"] == true
        && let Some(Value::Array(choices)) = schema.get_mut("enum")
    {
        choices.push(Value::Null);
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
        api::DEVICE => "write the name of one of the CNF's devices, such as net1",
        api::NETWORK => "write a network as name or namespace/name",
        _ => "`kubectl explain` describes the field",
    }
}

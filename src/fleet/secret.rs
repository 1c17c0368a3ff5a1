//! What is particular to Secrets: `stringData`, and values that must never be printed.

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::core::GroupVersionKind;
use serde_json::{Map, Value};

use super::Spool;

const HIDDEN: &str = "(hidden)";

pub fn is_secret(kind: &GroupVersionKind) -> bool {
    kind.group.is_empty() && kind.kind == "Secret"
}

/// The server moves `stringData` to `data` without recording who set it, so a key that the input dropped would stay.
pub fn move_string_data(secret: &mut Value) -> Result<(), Vec<String>> {
    let (mut data, mut faults) = (Map::new(), Vec::new());
    for field in ["data", "stringData"] {
        let values = match secret.as_object_mut().and_then(|secret| secret.remove(field)) {
            None | Some(Value::Null) => continue,
            Some(Value::Object(values)) => values,
            Some(_) => return Err(vec![format!("{field}: expected a map of keys to values")]),
        };
        for (key, value) in values {
            let value = match value {
                Value::Null => String::new(),
                Value::String(encoded) if field == "data" => encoded,
                Value::String(text) => BASE64_STANDARD.encode(text),
                _ => {
                    faults.push(format!("{field}.{key}: expected a string; quote it"));
                    continue;
                }
            };
            data.insert(key, value.into());
        }
    }
    if !data.is_empty() {
        secret["data"] = data.into();
    }
    if faults.is_empty() { Ok(()) } else { Err(faults) }
}

/// Puts a digest in place of each value, so that a change still shows.
pub fn hide_values(secret: &mut Value, spool: &Spool) {
    for value in secret.get_mut("data").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut) {
        *value = format!("hidden {:016x}", spool.digest(&value.to_string())).into();
    }
}

/// A server's or a webhook's refusal of this Secret, without its values.
pub fn redact(message: &str, secret: &Value) -> String {
    // Past one of these comes a dump of the object, in any of Go's notations.
    let dump = ["{", "map["].iter().filter_map(|mark| message.find(mark)).min();
    let mut message = dump.map_or(message.to_owned(), |start| format!("{}{HIDDEN}", &message[..start]));
    let mut forms = Vec::new();
    for encoded in secret["data"].as_object().into_iter().flat_map(Map::values).filter_map(Value::as_str) {
        let decoded = BASE64_STANDARD.decode(encoded.replace(['\r', '\n'], "")).unwrap_or_default();
        for line in encoded.lines().chain(String::from_utf8_lossy(&decoded).lines()).map(str::trim) {
            forms.extend([line.to_owned(), line.replace('\\', "\\\\").replace('"', "\\\"")]);
        }
    }
    // A short value must not break up a longer one that holds it.
    forms.sort_by_key(|form| std::cmp::Reverse(form.len()));
    for form in forms.iter().filter(|form| !form.is_empty()) {
        message = message.replace(form, "\0");
    }
    message.replace('\0', HIDDEN)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_refusal_keeps_its_cause_and_loses_the_values() {
        let mut secret = json!({"stringData": {"a": "Zq7\"long", "b": "Zq7", "c": "first Zq8\nsecond Zq9"}});
        move_string_data(&mut secret).unwrap();
        for (message, shown) in [
            ("data: Forbidden: field is immutable", "data: Forbidden: field is immutable"),
            (r#"denied: "Zq7\"long" is weak"#, r#"denied: "(hidden)" is weak"#),
            ("denied: WnE3 and second Zq9", "denied: (hidden) and (hidden)"),
            (
                "expected string, got &value.valueUnstructured{Value:1}",
                "expected string, got &value.valueUnstructured(hidden)",
            ),
        ] {
            assert_eq!(redact(message, &secret), shown);
        }
    }
}

//! What an object loses when it is applied, beyond what server-side apply removes by itself.
//!
//! The server removes a field only if this program alone had set it. We also remove what `kubectl apply` set, and from
//! an application's `spec` what anyone set. `metadata.managedFields` says who set what. These functions do no I/O.

use serde_json::{Map, Value, json};

/// The field manager of `apply`.
pub const MANAGER: &str = "sdewan-sync-apply";

fn entries(object: &Value) -> impl Iterator<Item = &Value> {
    object["metadata"]["managedFields"].as_array().into_iter().flatten()
}

fn is_our_apply(entry: &Value) -> bool {
    entry["manager"] == MANAGER && entry["operation"] == "Apply"
}

/// Whether the input replaces what this entry of `managedFields` set. `kubectl scale` signs as `kubectl` too, but
/// updates a subresource.
fn is_replaced(entry: &Value) -> bool {
    let is_applier = match entry["manager"].as_str() {
        Some(MANAGER | "kubectl-client-side-apply" | "kubectl-last-applied") => true,
        Some("kubectl") => entry["operation"] == "Apply",
        _ => false,
    };
    is_applier && entry["subresource"].is_null()
}

/// The fields that the input replaces, in the notation of `fieldsV1`.
fn replaced_fields(live: &Value) -> Value {
    let mut fields = json!({});
    for entry in entries(live).filter(|entry| is_replaced(entry) && entry["fieldsV1"].is_object()) {
        json_patch::merge(&mut fields, &entry["fieldsV1"]);
    }
    // What was applied as a Secret's `stringData` is stored as its `data`.
    if live["kind"] == "Secret"
        && let Some(keys) = fields.as_object_mut().and_then(|fields| fields.remove("f:stringData"))
    {
        json_patch::merge(&mut fields, &json!({"f:data": keys}));
    }
    fields
}

/// A merge patch that makes those fields ours, so that the next apply removes the ones that it leaves out. Nothing, if
/// they are ours already.
pub fn handover(live: &Value) -> Option<Value> {
    let (replaced, mut kept): (Vec<_>, Vec<_>) = entries(live).cloned().partition(is_replaced);
    let fields = replaced_fields(live);
    if replaced.iter().all(|entry| is_our_apply(entry) && entry["fieldsV1"] == fields) {
        return None;
    }
    let mut ours = replaced.into_iter().max_by_key(is_our_apply)?;
    ours["manager"] = MANAGER.into();
    ours["operation"] = "Apply".into();
    ours["fieldsV1"] = fields;
    kept.push(ours);
    Some(json!({"metadata": {"resourceVersion": live["metadata"]["resourceVersion"], "managedFields": kept}}))
}

/// Turns the reply to a dry run of `apply`, for which there was no handover, into what a real one would store.
pub fn remove_leftovers(applied: &mut Value, live: &Value) {
    let stays = |entry: &&Value| is_our_apply(entry) || !is_replaced(entry);
    let kept: Vec<_> = entries(applied).filter(stays).map(|entry| entry["fieldsV1"].clone()).collect();
    remove(applied, &replaced_fields(live), &Vec::from_iter(&kept));
    applied["metadata"]["managedFields"] = live["metadata"]["managedFields"].clone();
}

/// What applying `input` would store, worked out with no request. It is exact for labels, annotations and the
/// `spec` of our own kinds. A list of the input replaces the stored one, where the server may merge the two.
pub fn predict(live: &Value, input: &Value, is_ours: bool) -> Value {
    let kept: Vec<_> = entries(live).filter(|entry| !is_replaced(entry)).map(|entry| &entry["fieldsV1"]).collect();
    let mut object = live.clone();
    remove(&mut object, &replaced_fields(live), &kept);
    json_patch::merge(&mut object, input);
    if is_ours {
        object["spec"] = input["spec"].clone();
    }
    object
}

/// A merge patch that gives a resource of ours the input's `spec`, labels and annotations in one step. Nothing, if the
/// resource is to lose none of them, since server-side apply then does it all.
pub fn spec_patch(live: &Value, input: &Value) -> Option<Value> {
    let parts = |object: &Value| {
        let map = |field: &str| object["metadata"][field].as_object().cloned().unwrap_or_default();
        json!({"spec": object["spec"], "metadata": {"labels": map("labels"), "annotations": map("annotations")}})
    };
    let (before, after) = (parts(live), parts(&predict(live, input, true)));
    let mut only_added_to = before.clone();
    json_patch::merge(&mut only_added_to, &after);
    (only_added_to != after).then(|| merge_patch(&before, &after))
}

/// The JSON merge patch that turns `before` into `after`.
pub fn merge_patch(before: &Value, after: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (before, after) else { return after.clone() };
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = new.iter().filter(|(key, value)| old.get(*key) != Some(value));
    Value::Object(removed.chain(changed.map(|(key, value)| (key.clone(), merge_patch(&before[key], value)))).collect())
}

/// Removes from `value` what is in `fields` and in none of `kept`. In that notation `f:NAME` is a field, and `k:KEYS`
/// and `v:VALUE` are items of a list.
fn remove(value: &mut Value, fields: &Value, kept: &[&Value]) {
    for (step, inner) in fields.as_object().into_iter().flatten() {
        let kept: Vec<_> = kept.iter().filter_map(|fields| fields.get(step)).collect();
        match (step.split_once(':'), &mut *value) {
            (Some(("f", name)), Value::Object(map)) => {
                let Some(child) = map.get_mut(name) else { continue };
                remove(child, inner, &kept);
                let is_leaf = inner.as_object().is_some_and(Map::is_empty);
                if kept.is_empty() && (is_leaf || *child == json!({}) || *child == json!([])) {
                    map.remove(name);
                }
            }
            (Some((form @ ("k" | "v"), text)), Value::Array(items)) => {
                let wanted: Value = serde_json::from_str(text).unwrap_or_default();
                let is_it = |item: &Value| match wanted.as_object().filter(|_| form == "k") {
                    Some(keys) => keys.iter().all(|(key, value)| item[key] == *value),
                    None => *item == wanted,
                };
                if kept.is_empty() {
                    items.retain(|item| !is_it(item));
                } else if let Some(item) = items.iter_mut().find(|item| is_it(item)) {
                    remove(item, inner, &kept);
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(manager: &str, operation: &str, fields: Value) -> Value {
        json!({"manager": manager, "operation": operation, "fieldsV1": fields})
    }

    #[test]
    fn only_what_an_apply_set_is_removed() {
        for (manager, operation, is_removed) in [
            (MANAGER, "Apply", true),
            ("kubectl", "Apply", true),
            ("kubectl-client-side-apply", "Update", true),
            ("kubectl", "Update", false),
            ("kubectl-label", "Update", false),
            ("helm", "Apply", false),
        ] {
            let managed = [entry(manager, operation, json!({"f:metadata": {"f:labels": {".": {}, "f:team": {}}}}))];
            let live = json!({"metadata": {"labels": {"team": "a", "unowned": "b"}, "managedFields": managed}});
            let labels = &predict(&live, &json!({}), false)["metadata"]["labels"];
            assert_eq!((labels["team"].is_null(), &labels["unowned"]), (is_removed, &json!("b")), "{manager}");
            assert_eq!(handover(&live).is_some(), is_removed && manager != MANAGER, "{manager}");
        }
    }

    #[test]
    fn keys_that_an_earlier_release_applied_as_string_data_become_ours() {
        let managed = [entry(MANAGER, "Apply", json!({"f:stringData": {"f:old": {}}}))];
        let patch = handover(&json!({"kind": "Secret", "metadata": {"managedFields": managed}})).unwrap();
        assert_eq!(patch["metadata"]["managedFields"][0]["fieldsV1"], json!({"f:data": {"f:old": {}}}));
    }

    #[test]
    fn an_applications_spec_is_replaced_whoever_set_it() {
        let live = json!({"spec": {"podSelector": {"matchLabels": {"app": "web"}}, "routingTable": 2}});
        let patch = spec_patch(&live, &json!({"spec": {"podSelector": {}}}));
        assert_eq!(patch, Some(json!({"spec": {"podSelector": {"matchLabels": null}, "routingTable": null}})));
        assert_eq!(spec_patch(&live, &live), None);
    }
}

//! The fields in which two versions of an object differ, a line for each.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::value::RawValue;

use crate::text::{excerpt, printable};

const MOST_LINES: usize = 200;
const MOST_VALUE_BYTES: usize = 160;

/// JSON is opened one level at a time, since a whole tree can take a hundred times its text.
pub fn changes(before: Option<&RawValue>, after: Option<&RawValue>) -> Vec<String> {
    let (mut lines, mut count) = (Vec::new(), 0);
    walk("", before.map(RawValue::get), after.map(RawValue::get), &mut |line| {
        count += 1;
        lines.extend((count <= MOST_LINES).then_some(line));
    });
    lines.extend((count > MOST_LINES).then(|| format!("and {} more fields", count - MOST_LINES)));
    lines
}

#[derive(Eq, Ord, PartialEq, PartialOrd)]
enum Step {
    Field(String),
    Item(usize),
}

/// A value's fields or items, or `None` if the value is shown whole. A list is split only if either version is long.
fn children(json: Option<&str>, is_long: bool) -> Option<BTreeMap<Step, &str>> {
    let Some(json) = json else { return Some(BTreeMap::new()) };
    if let Ok(fields) = serde_json::from_str::<BTreeMap<String, &RawValue>>(json) {
        return Some(fields.into_iter().map(|(name, value)| (Step::Field(name), value.get())).collect());
    }
    let items = serde_json::from_str::<Vec<&RawValue>>(json).ok().filter(|_| is_long)?;
    Some(items.into_iter().enumerate().map(|(position, item)| (Step::Item(position), item.get())).collect())
}

fn walk(path: &str, before: Option<&str>, after: Option<&str>, show: &mut impl FnMut(String)) {
    if before == after {
        return;
    }
    let is_long = before.iter().chain(&after).any(|json| json.len() > MOST_VALUE_BYTES);
    if let Some((old, new)) = children(before, is_long).zip(children(after, is_long))
        && !(old.is_empty() && new.is_empty())
    {
        for step in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
            let path = match step {
                Step::Field(name) => format!("{path}.{}", excerpt(name, 320)),
                Step::Item(position) => format!("{path}[{position}]"),
            };
            walk(&path, old.get(step).copied(), new.get(step).copied(), show);
        }
        return;
    }
    // Long values are shown from just before the place where they begin to differ.
    let same = before.unwrap_or("").bytes().zip(after.unwrap_or("").bytes()).take_while(|(a, b)| a == b).count();
    let shown = |json: &str| match json.floor_char_boundary(same.saturating_sub(40)) {
        start if is_long && start > 0 => format!("...{}", excerpt(&json[start..], MOST_VALUE_BYTES)),
        _ => excerpt(json, MOST_VALUE_BYTES),
    };
    let path = printable(path.trim_start_matches('.'));
    show(match (before.map(shown), after.map(shown)) {
        (Some(old), Some(new)) => format!("~ {path}: {old} -> {new}"),
        (Some(old), None) => format!("- {path}: {old}"),
        (None, new) => format!("+ {path}: {}", new.unwrap_or_default()),
    });
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json, value::to_raw_value};

    use super::*;

    fn between(before: Value, after: Value) -> Vec<String> {
        changes(Some(&to_raw_value(&before).unwrap()), Some(&to_raw_value(&after).unwrap()))
    }

    #[test]
    fn each_changed_field_has_a_line() {
        let before = json!({"a": {"b": 1, "same": 2}, "gone": {"x": "\u{9b}"}, "list": [1]});
        let after = json!({"a": {"b": "1", "same": 2}, "list": [0, 1], "new": {}});
        let lines = ["~ a.b: 1 -> \"1\"", "- gone.x: \"\\u{9b}\"", "~ list: [1] -> [0,1]", "+ new: {}"];
        assert_eq!(between(before, after), lines);
    }

    #[test]
    fn a_change_deep_in_a_long_value_is_shown() {
        let long = |end| json!({"list": [0, {"text": format!("{}{end}", "é".repeat(500))}]});
        let [line] = &between(long("old"), long("new"))[..] else { panic!() };
        assert!(line.starts_with("~ list[1].text: ...é") && line.contains("old\" -> ") && line.ends_with("new\""));
        let many = between(json!([]), json!(vec![7; 250]));
        assert_eq!(many[MOST_LINES..], ["and 50 more fields"]);
    }
}

//! Label selectors, checked once and matched against `Labels`.

use std::fmt;

use super::Labels;
use crate::{
    api::{LabelRequirement, LabelSelector},
    text::{excerpt, some_of},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Selector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq)]
pub struct Requirement {
    pub key: String,
    /// With none, any value will do.
    values: Vec<String>,
    negated: bool,
}

impl Selector {
    /// The CRD refuses these faults too, but a resource may be older than the CRD, or its API server than CEL.
    pub fn new(selector: &LabelSelector) -> Result<Self, String> {
        let equal = |(key, value): (&String, &String)| {
            Ok(Requirement { key: key.clone(), values: vec![value.clone()], negated: false })
        };
        let labels = selector.match_labels.iter().flatten().map(equal);
        let expressions = selector.match_expressions.iter().flatten().map(Requirement::new);
        let check = |requirement: Result<Requirement, String>| requirement?.checked();
        labels.chain(expressions).map(check).collect::<Result<_, _>>().map(Self)
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.unmet(labels).next().is_none()
    }

    pub fn unmet<'a>(&'a self, labels: &Labels) -> impl Iterator<Item = &'a Requirement> {
        self.0.iter().filter(|requirement| !requirement.holds(labels))
    }

    /// Sets of `key=value` pairs. Whatever matches has a label from each set.
    pub fn anchors(&self) -> impl Iterator<Item = Vec<String>> {
        let positive = self.0.iter().filter(|requirement| !requirement.negated && !requirement.values.is_empty());
        positive.map(|Requirement { key, values, .. }| values.iter().map(|value| format!("{key}={value}")).collect())
    }
}

impl Requirement {
    fn new(expression: &LabelRequirement) -> Result<Self, String> {
        let values = expression.values.clone().unwrap_or_default();
        let (key, operator) = (excerpt(&expression.key, 317), excerpt(&expression.operator, 40));
        match (operator.as_str(), values.is_empty()) {
            ("In" | "NotIn", true) => Err(format!("{operator} on \"{key}\" needs at least one value")),
            ("Exists" | "DoesNotExist", false) => Err(format!("{operator} on \"{key}\" takes no values")),
            ("In" | "Exists", _) => Ok(Self { key, values, negated: false }),
            ("NotIn" | "DoesNotExist", _) => Ok(Self { key, values, negated: true }),
            _ => Err(format!("\"{operator}\" is no operator; use In, NotIn, Exists or DoesNotExist")),
        }
    }

    fn checked(self) -> Result<Self, String> {
        let is_label_text = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
        match std::iter::once(&self.key).chain(&self.values).find(|text| !is_label_text(text)) {
            Some(bad) => Err(format!("\"{}\" has a character that no label can have", excerpt(bad, 63))),
            None if self.key.is_empty() => Err("a key is empty".into()),
            None => Ok(self),
        }
    }

    fn holds(&self, labels: &Labels) -> bool {
        let allowed = |value: &str| self.values.is_empty() || self.values.iter().any(|allowed| allowed == value);
        labels.get(&self.key).is_some_and(allowed) != self.negated
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let key = &self.key;
        match (self.values.as_slice(), self.negated) {
            ([], false) => write!(formatter, "a label {key}"),
            ([], true) => write!(formatter, "no label {key}"),
            ([value], false) => write!(formatter, "{key}={value}"),
            (values, false) => write!(formatter, "{key} in ({})", some_of(values)),
            (values, true) => write!(formatter, "{key} not in ({})", some_of(values)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn expression(operator: &str, values: Value) -> Result<Selector, String> {
        let selector = json!({"matchExpressions": [{"key": "tier", "operator": operator, "values": values}]});
        Selector::new(&serde_json::from_value(selector).unwrap())
    }

    #[test]
    fn operators_mean_what_they_do_in_kubernetes() {
        let pods = [json!({"tier": "db"}), json!({"tier": "web"}), json!({})];
        let pods = pods.map(|labels| Labels::new(&serde_json::from_value(labels).unwrap()));
        for (operator, values, expected) in [
            ("In", json!(["db", "cache"]), [true, false, false]),
            ("NotIn", json!(["db"]), [false, true, true]),
            ("Exists", json!([]), [true, true, false]),
            ("DoesNotExist", json!(null), [false, false, true]),
        ] {
            let selector = expression(operator, values).unwrap();
            assert_eq!(pods.each_ref().map(|labels| selector.matches(labels)), expected, "{operator}");
        }
    }

    #[test]
    fn a_faulty_expression_is_named() {
        for (operator, values, cause) in [
            ("NotIn", json!([]), "needs at least one value"),
            ("In", json!(null), "needs at least one value"),
            ("Exists", json!(["x"]), "takes no values"),
            ("in", json!(["x"]), "is no operator"),
            ("In", json!(["a,b"]), "no label can have"),
        ] {
            assert!(expression(operator, values).unwrap_err().contains(cause), "{operator}");
        }
    }
}

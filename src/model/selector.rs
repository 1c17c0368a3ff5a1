//! Label selectors, checked once and matched against `Labels`.

use std::{cmp::Ordering, fmt, sync::Arc};

use super::Labels;
use crate::text::{excerpt, some_of};

/// A requirement with more values than this is not worth an entry for each in the inverted index.
const MOST_INDEXED_VALUES: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector(Arc<[Requirement]>);

#[derive(Debug, PartialEq)]
pub struct Requirement {
    pub key: String,
    /// Sorted, each followed by a comma: a selector may have 65,536 values. With none, any value will do.
    values: Box<str>,
    negated: bool,
}

impl FromIterator<Requirement> for Selector {
    fn from_iter<I: IntoIterator<Item = Requirement>>(requirements: I) -> Self {
        Self(requirements.into_iter().collect())
    }
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.unmet(labels).next().is_none()
    }

    pub fn unmet<'a>(&'a self, labels: &Labels) -> impl Iterator<Item = &'a Requirement> {
        self.0.iter().filter(|requirement| !requirement.holds(labels))
    }

    pub fn requirements(&self) -> impl Iterator<Item = &Requirement> {
        self.0.iter()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|requirement| requirement.key.as_str())
    }

    /// Sets of `key=value` pairs. Whatever matches has a label from each set.
    pub fn required_labels(&self) -> impl Iterator<Item = Vec<String>> {
        let is_short = |it: &&Requirement| (1..=MOST_INDEXED_VALUES).contains(&it.values().count());
        let pairs = |it: &Requirement| it.values().map(|value| format!("{}={value}", it.key)).collect();
        self.0.iter().filter(|it| !it.negated).filter(is_short).map(pairs)
    }
}

impl Requirement {
    /// The CRD refuses these faults too, but a resource may be older than the CRD, or its API server than CEL.
    pub fn new(key: &str, operator: &str, values: &[String]) -> Result<Self, String> {
        let is_label_text = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
        let mut values: Vec<&str> = values.iter().map(String::as_str).collect();
        let (shown, operator) = (excerpt(key, 317), excerpt(operator, 40));
        let negated = match (operator.as_str(), values.is_empty()) {
            ("In" | "NotIn", true) => return Err(format!("{operator} on \"{shown}\" needs at least one value")),
            ("Exists" | "DoesNotExist", false) => return Err(format!("{operator} on \"{shown}\" takes no values")),
            ("In" | "Exists", _) => false,
            ("NotIn" | "DoesNotExist", _) => true,
            _ => return Err(format!("\"{operator}\" is no operator; use In, NotIn, Exists or DoesNotExist")),
        };
        match [key].iter().chain(&values).find(|text| !is_label_text(text)) {
            Some(bad) => return Err(format!("\"{}\" has a character that no label can have", excerpt(bad, 63))),
            None if key.is_empty() => return Err("a key is empty".into()),
            None => values.sort_unstable(),
        }
        values.dedup();
        Ok(Self { key: key.into(), values: values.into_iter().flat_map(|value| [value, ","]).collect(), negated })
    }

    pub fn values(&self) -> impl Iterator<Item = &str> {
        self.values.split_terminator(',')
    }

    pub fn operator(&self) -> &'static str {
        match (self.values.is_empty(), self.negated) {
            (false, false) => "In",
            (false, true) => "NotIn",
            (true, false) => "Exists",
            (true, true) => "DoesNotExist",
        }
    }

    fn holds(&self, labels: &Labels) -> bool {
        labels.get(&self.key).is_some_and(|value| self.values.is_empty() || self.lists(value)) != self.negated
    }

    /// A binary search over the bytes.
    fn lists(&self, value: &str) -> bool {
        let mut rest = &*self.values;
        while !rest.is_empty() {
            let (before, from) = rest.split_at(rest[..rest.len() / 2].rfind(',').map_or(0, |comma| comma + 1));
            let Some((middle, after)) = from.split_once(',') else { break };
            rest = match value.cmp(middle) {
                Ordering::Equal => return true,
                Ordering::Less => before,
                Ordering::Greater => after,
            };
        }
        false
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let key = &self.key;
        match (self.values().collect::<Vec<_>>().as_slice(), self.negated) {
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
    use super::*;

    fn tier(operator: &str, values: &[&str]) -> Result<Requirement, String> {
        Requirement::new("tier", operator, &values.iter().map(ToString::to_string).collect::<Vec<_>>())
    }

    fn labels(key: &str, value: &str) -> Labels {
        Labels::new(&[(key.into(), value.into())].into())
    }

    #[test]
    fn operators_mean_what_they_do_in_kubernetes() {
        let pods = [labels("tier", "db"), labels("tier", "web"), labels("tier", ""), labels("app", "db")];
        for (operator, values, expected) in [
            ("In", &["db", "cache"][..], [true, false, false, false]),
            ("In", &[""], [false, false, true, false]),
            ("NotIn", &["db"], [false, true, true, true]),
            ("Exists", &[], [true, true, true, false]),
            ("DoesNotExist", &[], [false, false, false, true]),
        ] {
            let requirement = tier(operator, values).unwrap();
            assert_eq!(pods.each_ref().map(|labels| requirement.holds(labels)), expected, "{operator}");
        }
    }

    #[test]
    fn every_value_of_a_long_list_is_found_and_no_other() {
        let values: Vec<_> = (0..1024).map(|n| (2 * n).to_string()).chain([String::new()]).collect();
        let requirement = Requirement::new("tier", "In", &values).unwrap();
        assert!(requirement.lists("") && (0..2048).all(|n| requirement.lists(&n.to_string()) == (n % 2 == 0)));
    }

    #[test]
    fn a_faulty_expression_is_named() {
        for (operator, values, cause) in [
            ("NotIn", &[][..], "needs at least one value"),
            ("Exists", &["x"], "takes no values"),
            ("in", &["x"], "is no operator"),
            ("In", &["a,b"], "no label can have"),
        ] {
            assert!(tier(operator, values).unwrap_err().contains(cause), "{operator}");
        }
    }
}

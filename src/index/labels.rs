//! A set of labels in one string, shared by the pods that have the same set.

use std::collections::{BTreeMap, HashSet};

use arcstr::ArcStr;

/// `key=value,key=value`. The API server allows neither separator in a label.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub struct Labels(ArcStr);

impl Labels {
    pub fn new(labels: &BTreeMap<String, String>) -> Self {
        Self(crate::text::joined(labels.iter().map(|(key, value)| format!("{key}={value}")), ",").into())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.pairs().find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    }

    /// Each label as `key=value`.
    pub fn pairs(&self) -> impl Iterator<Item = &str> {
        self.0.split_terminator(',')
    }
}

#[derive(Default)]
pub struct Interner {
    known: HashSet<Labels>,
    sweep_at: usize,
}

impl Interner {
    pub fn intern(&mut self, labels: Labels) -> Labels {
        if let Some(known) = self.known.get(&labels) {
            return known.clone();
        }
        if self.known.len() >= self.sweep_at {
            self.known.retain(|labels| ArcStr::strong_count(&labels.0) != Some(1));
            self.sweep_at = 2 * self.known.len() + 64;
        }
        self.known.insert(labels.clone());
        labels
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(key: &str, value: impl ToString) -> Labels {
        Labels::new(&[(key.to_owned(), value.to_string())].into())
    }

    #[test]
    fn a_key_does_not_match_a_longer_one() {
        assert_eq!(labels("application", "x").get("app"), None);
        assert_eq!(labels("app", "").get("app"), Some(""));
    }

    #[test]
    fn sets_that_no_pod_uses_are_forgotten() {
        let mut interner = Interner::default();
        let kept = interner.intern(labels("app", "kept"));
        (0..1000).for_each(|n| drop(interner.intern(labels("job", n))));
        assert!(interner.known.len() < 100);
        assert!(ArcStr::ptr_eq(&kept.0, &interner.intern(labels("app", "kept")).0));
    }
}

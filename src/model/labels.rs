//! A set of labels in one string, shared by the pods that have the same set.

use std::{
    collections::{BTreeMap, HashSet},
    hash::Hash,
    sync::Arc,
};

use arcstr::ArcStr;

use super::Key;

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

    pub fn only(&self, keeps: impl Fn(&str) -> bool) -> Self {
        let kept = self.pairs().filter(|pair| pair.split_once('=').is_some_and(|(key, _)| keeps(key)));
        Self(crate::text::joined(kept, ",").into())
    }

    /// Each label as `key=value`.
    pub fn pairs(&self) -> impl Iterator<Item = &str> {
        self.0.split_terminator(',')
    }
}

impl AsRef<ArcStr> for Labels {
    fn as_ref(&self) -> &ArcStr {
        &self.0
    }
}

/// A value whose clones share their memory.
pub trait Shared: Clone + Eq + Hash {
    fn has_other_owners(&self) -> bool;
}

impl Shared for Labels {
    fn has_other_owners(&self) -> bool {
        ArcStr::strong_count(&self.0) != Some(1)
    }
}

impl Shared for Key {
    fn has_other_owners(&self) -> bool {
        ArcStr::strong_count(self.as_ref()) != Some(1)
    }
}

impl<T: Eq + Hash> Shared for Arc<T> {
    fn has_other_owners(&self) -> bool {
        Arc::strong_count(self) > 1
    }
}

/// Makes equal values share their memory.
pub struct Interner<T> {
    known: HashSet<T>,
    sweep_at: usize,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { known: HashSet::new(), sweep_at: 0 }
    }
}

impl<T: Shared> Interner<T> {
    pub fn intern(&mut self, value: T) -> T {
        if let Some(known) = self.known.get(&value) {
            return known.clone();
        }
        if self.known.len() >= self.sweep_at {
            self.known.retain(T::has_other_owners);
            self.sweep_at = 2 * self.known.len() + 64;
        }
        self.known.insert(value.clone());
        value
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

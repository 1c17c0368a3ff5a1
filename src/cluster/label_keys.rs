//! The label keys that any selector has named, in a fixed room however many selectors come and go.

use std::hash::{BuildHasher, RandomState};

/// Pages that no key falls on are never touched.
const BYTES: usize = 1 << 20;

/// One bit for each key. Keys may share one, which only keeps a label that was not needed.
pub struct LabelKeys {
    bits: Vec<u8>,
    hasher: RandomState,
}

impl Default for LabelKeys {
    fn default() -> Self {
        Self { bits: vec![0; BYTES], hasher: RandomState::new() }
    }
}

impl LabelKeys {
    fn place(&self, key: &str) -> (usize, u8) {
        let hash = self.hasher.hash_one(key) as usize;
        (hash / 8 % BYTES, 1 << (hash % 8))
    }

    pub fn contains(&self, key: &str) -> bool {
        let (byte, bit) = self.place(key);
        self.bits[byte] & bit != 0
    }

    /// Whether `contains` denied it until now.
    pub fn insert(&mut self, key: &str) -> bool {
        let (is_new, (byte, bit)) = (!self.contains(key), self.place(key));
        self.bits[byte] |= bit;
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_is_remembered_and_few_others_seem_to_be() {
        let (mut keys, named) = (LabelKeys::default(), |prefix| (0..10_000).map(move |n| format!("{prefix}-{n}")));
        assert!(named("used").filter(|key| keys.insert(key)).count() > 9_900);
        assert!(named("used").all(|key| keys.contains(&key) && !keys.insert(&key)));
        assert!(named("other").filter(|key| keys.contains(key)).count() < 100);
    }
}

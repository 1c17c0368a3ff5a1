//! An inverted index over selectors: from a pod to the few applications that might select it.

use std::collections::HashMap;

use super::{Key, Labels, Scope};

/// Stands for every namespace, or for every label.
const ANY: &str = "";

#[derive(Default)]
pub struct Lookup {
    /// By namespace, then by `key=value`.
    buckets: HashMap<String, HashMap<String, Vec<Key>>>,
}

impl Lookup {
    pub fn insert(&mut self, application: &Key, scope: &Scope) {
        let buckets = self.buckets.entry(scope.namespace.as_deref().unwrap_or(ANY).into()).or_default();
        // Applications often share a label such as `tier=web`, so file each under the one that sets it most apart.
        let crowd =
            |pairs: &Vec<String>| pairs.iter().filter_map(|pair| buckets.get(pair)).map(Vec::len).sum::<usize>();
        for pair in scope.pods.required_labels().min_by_key(crowd).unwrap_or_else(|| vec![ANY.into()]) {
            // In order, so that sorting a pod's applications costs next to nothing.
            let bucket = buckets.entry(pair).or_default();
            bucket.insert(bucket.partition_point(|other| other < application), application.clone());
        }
    }

    pub fn remove(&mut self, application: &Key, scope: &Scope) {
        let namespace = scope.namespace.as_deref().unwrap_or(ANY);
        let Some(buckets) = self.buckets.get_mut(namespace) else { return };
        for pair in scope.pods.required_labels().flatten().chain([ANY.into()]) {
            let Some(bucket) = buckets.get_mut(&pair) else { continue };
            bucket.retain(|other| other != application);
            if bucket.is_empty() {
                buckets.remove(&pair);
            }
        }
        if buckets.is_empty() {
            self.buckets.remove(namespace);
        }
    }

    pub fn candidates<'a>(&'a self, pod: &'a Key, labels: &'a Labels) -> impl Iterator<Item = &'a Key> {
        let in_reach = [pod.namespace(), ANY].into_iter().filter_map(|namespace| self.buckets.get(namespace));
        in_reach.flat_map(|buckets| labels.pairs().chain([ANY]).filter_map(|pair| buckets.get(pair)).flatten())
    }
}

//! What to tell an application that selects no pod: the labels that come nearest to those that it asks for.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashSet},
};

use crate::{
    model::{DesiredState, Key, Labels, Requirement, Selection},
    text::{excerpt, joined, some_of},
};

const PODS_COMPARED: usize = 2000;
/// An edit distance takes far longer than the rough likeness, so it is worked out for this many of the likeliest alone.
const SHORTLIST: usize = 24;
const VALUES_COMPARED: usize = 8;
const SHOWN: usize = 3;

/// One set of labels that the selector does not match.
struct Miss<'a> {
    unmet: usize,
    /// The unmet requirements for whose key there is a label, each with that label's value.
    differences: Vec<(&'a Requirement, &'a str)>,
}

impl Miss<'_> {
    fn likeness(&self, measure: impl Fn(&str, &str) -> usize) -> Reverse<usize> {
        let best = |&(requirement, value): &(&Requirement, &str)| {
            requirement.values().take(VALUES_COMPARED).map(|wanted| measure(wanted, value)).max()
        };
        Reverse(self.differences.iter().filter_map(best).sum())
    }

    fn labels(&self) -> String {
        let pairs = self.differences.iter().map(|(requirement, value)| format!("{}={value}", requirement.key));
        excerpt(&joined(pairs, ","), 200)
    }
}

/// In thousandths, by how much of the two texts' beginnings and ends is the same. A typo leaves most of both.
fn rough_likeness(wanted: &str, value: &str) -> usize {
    let beginning = wanted.bytes().zip(value.bytes()).take_while(|(a, b)| a == b).count();
    let end = wanted.bytes().rev().zip(value.bytes().rev()).take_while(|(a, b)| a == b).count();
    1000 * (beginning + end) / wanted.len().max(value.len()).max(1)
}

/// In thousandths.
fn likeness(wanted: &str, value: &str) -> usize {
    (1000.0 * strsim::normalized_damerau_levenshtein(wanted, value)) as usize
}

/// Each once, since the pods of a Deployment share theirs.
fn labels_in_reach<'a>(state: &'a DesiredState, selection: &Selection) -> Vec<&'a Labels> {
    let scope = &selection.scope;
    let pods = state.pods.range(Key::range(scope.namespace.as_deref())).take(PODS_COMPARED);
    let in_reach = pods.filter(|(key, pod)| {
        scope.namespaces.is_none() || selection.covers(key.namespace(), state.surroundings(key, pod).namespace)
    });
    let mut seen = HashSet::new();
    in_reach.map(|(_, pod)| &pod.labels).filter(|labels| seen.insert(labels.as_ref().as_ptr())).collect()
}

pub fn advice(state: &DesiredState, selection: &Selection) -> String {
    let mut misses = Vec::new();
    let in_reach = labels_in_reach(state, selection);
    for labels in &in_reach {
        let unmet: Vec<_> = selection.scope.pods.unmet(labels).collect();
        if unmet.is_empty() {
            return "It selects no pod: those with its labels are on nodes that spec.nodeSelector leaves out.".into();
        }
        let differences: Vec<_> = unmet.iter().filter_map(|&it| Some((it, labels.get(&it.key)?))).collect();
        if !differences.is_empty() {
            misses.push(Miss { unmet: unmet.len(), differences });
        }
    }
    misses.sort_by_cached_key(|miss| (miss.unmet, miss.likeness(rough_likeness)));
    let mut seen = HashSet::new();
    let distinct = misses.iter().map(|miss| (miss, miss.labels())).filter(|(_, labels)| seen.insert(labels.clone()));
    let ranked: BTreeSet<_> =
        distinct.take(SHORTLIST).map(|(miss, labels)| (miss.unmet, miss.likeness(likeness), labels)).collect();
    let mut advice = "It selects no pod.".to_owned();
    let absent = absent_keys(selection, &in_reach);
    if !absent.is_empty() {
        advice += &format!(" No pod within its reach has the label {}.", some_of(&absent));
    }
    if !ranked.is_empty() {
        let nearest = ranked.into_iter().take(SHOWN).map(|(.., labels)| labels);
        advice += &format!(" The nearest labels that pods have: {}.", joined(nearest, "; "));
    }
    advice
}

/// The keys that the selector requires, and that none of these sets of labels has.
fn absent_keys<'a>(selection: &'a Selection, in_reach: &[&Labels]) -> Vec<&'a str> {
    let required: BTreeSet<_> = selection.scope.pods.unmet(&Labels::default()).map(|it| it.key.as_str()).collect();
    required.into_iter().filter(|key| in_reach.iter().all(|labels| labels.get(key).is_none())).collect()
}

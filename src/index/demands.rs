//! Adds up the applications' intents for each address of each CNF, and works out the net change.
//!
//! An event's joins and leaves are collected first and applied together. So a pod that joins 500 applications makes one
//! new demand and not 500, and an application that joins 1,500 like pods makes one and not 1,500.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::Ipv4Addr,
    sync::Arc,
};

use crate::model::{Change, Cnf, Demand, Intent, Key, Membership, Origin, Placement};

#[derive(Default)]
pub struct Demands {
    /// By the places of their intents in memory, which the demands themselves keep from being reused.
    shared: HashMap<Vec<usize>, Arc<Demand>>,
    sweep_at: usize,
    /// What the present event does to each address of each CNF.
    edits: BTreeMap<Key, BTreeMap<Ipv4Addr, Edit>>,
}

#[derive(Default)]
struct Edit {
    joined: Vec<Arc<Intent>>,
    left: Vec<Arc<Intent>>,
}

/// What an edit makes of a demand. Addresses with the same demand and the same edit have the same outcome.
struct Outcome {
    /// Also keeps the place in memory by which this outcome is found from being reused.
    _before: Option<Arc<Demand>>,
    after: Option<Arc<Demand>>,
    /// The applications that the address has left, if its desire is another now.
    departed: Option<Vec<Key>>,
}

fn places(intents: &[Arc<Intent>]) -> Vec<usize> {
    intents.iter().map(|intent| Arc::as_ptr(intent).addr()).collect()
}

impl Demands {
    pub fn join(&mut self, placement: &Placement, membership: &Membership) {
        self.note(placement, membership, |edit| &mut edit.joined);
    }

    pub fn leave(&mut self, placement: &Placement, membership: &Membership) {
        self.note(placement, membership, |edit| &mut edit.left);
    }

    fn note(&mut self, placement: &Placement, membership: &Membership, side: fn(&mut Edit) -> &mut Vec<Arc<Intent>>) {
        let (Some(intent), Ok(addresses)) = (&placement.intent, membership) else { return };
        for cnf in &placement.cnfs {
            let edits = self.edits.entry(cnf.clone()).or_default();
            for &address in addresses.iter() {
                side(edits.entry(address).or_default()).push(intent.clone());
            }
        }
    }

    /// Applies the joins and leaves since the last call, and adds what they change to `change`.
    pub fn apply(&mut self, cnfs: &mut BTreeMap<Key, Cnf>, origin: Origin, change: &mut Change) {
        for (key, edits) in std::mem::take(&mut self.edits) {
            let Some(cnf) = cnfs.get_mut(&key) else { continue };
            let mut outcomes = HashMap::new();
            for (&address, edit) in &edits {
                let before = cnf.addresses.get(&address);
                let case = (before.map(Arc::as_ptr), places(&edit.joined), places(&edit.left));
                let outcome = outcomes.entry(case).or_insert_with(|| self.outcome(before, edit, change));
                match &outcome.after {
                    Some(demand) => cnf.addresses.insert(address, demand.clone()),
                    None => cnf.addresses.remove(&address),
                };
                if let Some(departed) = &outcome.departed {
                    let of_cnf = change.cnfs.entry(key.clone()).or_default();
                    of_cnf.origin = origin;
                    of_cnf.addresses.insert(address, departed.clone());
                }
            }
        }
    }

    /// Also tells `change` of the applications whose conflicts may differ.
    fn outcome(&mut self, before: Option<&Arc<Demand>>, edit: &Edit, change: &mut Change) -> Outcome {
        let mut intents = before.map(|demand| demand.intents.clone()).unwrap_or_default();
        intents.extend(edit.joined.iter().cloned());
        intents.sort_by_key(Arc::as_ptr);
        for intent in &edit.left {
            if let Ok(position) = intents.binary_search_by_key(&Arc::as_ptr(intent), Arc::as_ptr) {
                intents.remove(position);
            }
        }
        let after = (!intents.is_empty()).then(|| self.share(intents));
        let both = || before.into_iter().chain(&after);
        if both().any(|demand| !demand.conflicts().is_empty()) {
            change.applications.extend(both().flat_map(|demand| demand.applications()).cloned());
        }
        let has_changed = before.map(|demand| demand.desire()) != after.as_ref().map(|demand| demand.desire());
        let departed = has_changed.then(|| {
            let mut departed: BTreeSet<_> = edit.left.iter().map(|intent| &intent.application).collect();
            for staying in after.iter().flat_map(|demand| demand.applications()) {
                departed.remove(staying);
            }
            departed.into_iter().cloned().collect()
        });
        Outcome { _before: before.cloned(), after, departed }
    }

    /// The intents must be sorted by their places in memory.
    fn share(&mut self, intents: Vec<Arc<Intent>>) -> Arc<Demand> {
        if self.shared.len() >= self.sweep_at {
            self.shared.retain(|_, demand| Arc::strong_count(demand) > 1);
            self.sweep_at = 2 * self.shared.len() + 64;
        }
        self.shared.entry(places(&intents)).or_insert_with(|| Arc::new(Demand::new(intents))).clone()
    }
}

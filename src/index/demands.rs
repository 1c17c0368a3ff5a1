//! Adds up the applications' intents for each address of each CNF, and works out the net change.

use std::{
    collections::{BTreeMap, HashMap},
    net::Ipv4Addr,
    sync::Arc,
};

use crate::model::{Change, Cnf, Demand, Intent, Key, Membership, Origin, Placement};

#[derive(Default)]
pub struct Demands {
    /// By the places of their intents in memory, which the demands themselves keep from being reused.
    shared: HashMap<Vec<usize>, Arc<Demand>>,
    sweep_at: usize,
    /// What each address that the present event has touched had before it.
    before: BTreeMap<(Key, Ipv4Addr), Option<Arc<Demand>>>,
}

impl Demands {
    pub fn join(&mut self, cnfs: &mut BTreeMap<Key, Cnf>, placement: &Placement, membership: &Membership) {
        self.edit(cnfs, placement, membership, |intents, intent| intents.push(intent.clone()));
    }

    pub fn leave(&mut self, cnfs: &mut BTreeMap<Key, Cnf>, placement: &Placement, membership: &Membership) {
        self.edit(cnfs, placement, membership, |intents, intent| {
            intents.extract_if(.., |other| Arc::ptr_eq(other, intent)).next();
        });
    }

    /// Adds to `change` what is different since the last call.
    pub fn report(&mut self, cnfs: &BTreeMap<Key, Cnf>, origin: Origin, change: &mut Change) {
        for ((key, address), before) in std::mem::take(&mut self.before) {
            let Some(cnf) = cnfs.get(&key) else { continue };
            let (before, after) = (before.as_ref(), cnf.addresses.get(&address));
            let applications = || before.into_iter().chain(after).flat_map(|demand| demand.applications());
            if before.iter().chain(&after).any(|demand| !demand.conflicts().is_empty()) {
                change.applications.extend(applications().cloned());
            }
            if before.map(|demand| demand.desire()) != after.map(|demand| demand.desire()) {
                let has_left = |application: &&Key| cnf.applications_of(address).all(|other| other != *application);
                let of_cnf = change.cnfs.entry(key).or_default();
                of_cnf.origin = origin;
                of_cnf.addresses.insert(address, applications().filter(has_left).cloned().collect());
            }
        }
    }

    fn edit(
        &mut self,
        cnfs: &mut BTreeMap<Key, Cnf>,
        placement: &Placement,
        membership: &Membership,
        edit: impl Fn(&mut Vec<Arc<Intent>>, &Arc<Intent>),
    ) {
        let (Some(intent), Ok(addresses)) = (&placement.intent, membership) else { return };
        for key in &placement.cnfs {
            let Some(cnf) = cnfs.get_mut(key) else { continue };
            for &address in addresses {
                let before = cnf.addresses.get(&address).cloned();
                let mut intents = before.as_ref().map(|demand| demand.intents.clone()).unwrap_or_default();
                edit(&mut intents, intent);
                self.before.entry((key.clone(), address)).or_insert(before);
                match intents.is_empty() {
                    true => cnf.addresses.remove(&address),
                    false => cnf.addresses.insert(address, self.share(intents)),
                };
            }
        }
    }

    fn share(&mut self, mut intents: Vec<Arc<Intent>>) -> Arc<Demand> {
        if self.shared.len() >= self.sweep_at {
            self.shared.retain(|_, demand| Arc::strong_count(demand) > 1);
            self.sweep_at = 2 * self.shared.len() + 64;
        }
        intents.sort_unstable_by_key(Arc::as_ptr);
        let places = intents.iter().map(|intent| Arc::as_ptr(intent).addr()).collect();
        self.shared.entry(places).or_insert_with(|| Arc::new(Demand::new(intents))).clone()
    }
}

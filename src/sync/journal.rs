//! A worker's place in its CNF's changes, and the record that it leaves in the log and the metrics.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use tracing::info;

use super::Context;
use crate::{
    index::{Change, Goal, Identity},
    plan::{Purpose, Write},
    text::joined,
};

pub struct Journal {
    version: u64,
    /// The last change to each address since the replica was at rest.
    causes: BTreeMap<Ipv4Addr, Change>,
}

impl Journal {
    pub fn from_now(goal: &Goal) -> Self {
        Self { version: goal.version, causes: BTreeMap::new() }
    }

    /// The addresses that changed since the last call, or nothing if there were too many to tell.
    pub fn catch_up(&mut self, goal: &Goal) -> Option<Vec<Ipv4Addr>> {
        let changes = goal.changes_since(std::mem::replace(&mut self.version, goal.version))?;
        let note = |change: &Change| {
            self.causes.insert(change.address, change.clone());
            change.address
        };
        Some(changes.map(note).collect())
    }

    pub fn rest(&mut self) {
        self.causes.clear();
    }

    pub fn record(&mut self, context: &Context, replica: &Identity, write: &Write, purpose: Purpose) {
        let (mut applications, mut unexplained) = (BTreeSet::new(), Vec::new());
        for address in write.addresses() {
            match self.causes.get(address) {
                Some(cause) => drop(applications.insert(cause.application.clone())),
                None => unexplained.push(*address),
            }
            if let Some(cause) = (purpose == Purpose::Steer).then(|| self.causes.remove(address)).flatten() {
                context.metrics.time_to_steer.observe(cause.at.elapsed().as_secs_f64());
            }
        }
        if !unexplained.is_empty() && (purpose != Purpose::Remove || applications.is_empty()) {
            applications.extend(context.index.lock().applications_with(&replica.deployment, &unexplained));
        }
        info!(
            application = %joined(applications, ","),
            replica = %replica.pod,
            addresses = %joined(write.addresses(), ","),
            "{purpose}: {}{write}",
            if context.dry_run { "would " } else { "" },
        );
    }
}

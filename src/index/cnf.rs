//! A CNF, and the goal that its replicas' workers follow.

use std::{
    collections::{BTreeSet, VecDeque},
    net::Ipv4Addr,
    time::Instant,
};

use tokio::sync::watch;

use super::{Key, Replica, Selector};
use crate::plan::{Desire, Wanted};

/// A worker that falls further behind than this looks at every address again.
const JOURNAL_LENGTH: usize = 512;

/// All that is kept of a Deployment that has a purpose.
#[derive(Clone, Debug, PartialEq)]
pub struct Deployment {
    pub purpose: String,
    pub selector: Selector,
}

pub struct Cnf {
    pub deployment: Deployment,
    pub applications: BTreeSet<Key>,
    pub goal: watch::Sender<Goal>,
}

#[derive(Default)]
pub struct Goal {
    pub wanted: Wanted,
    pub replicas: Vec<Replica>,
    /// Rises when an application comes, changes or leaves, but not with pods. It is never 0.
    pub epoch: u64,
    pub was_ever_named: bool,
    /// Rises with each change to `wanted`.
    pub version: u64,
    journal: VecDeque<Change>,
}

#[derive(Clone)]
pub struct Change {
    pub address: Ipv4Addr,
    pub application: Key,
    pub at: Instant,
}

impl Goal {
    /// Nothing, if the journal does not reach back that far.
    pub fn changes_since(&self, version: u64) -> Option<impl Iterator<Item = &Change>> {
        let start = self.journal.len().checked_sub(usize::try_from(self.version - version).ok()?)?;
        Some(self.journal.range(start..))
    }

    pub(super) fn vote(&mut self, application: &Key, address: Ipv4Addr, desire: Desire, change: i32) -> bool {
        let changed = self.wanted.vote(address, desire, change);
        if changed {
            if self.journal.len() == JOURNAL_LENGTH {
                self.journal.pop_front();
            }
            self.journal.push_back(Change { address, application: application.clone(), at: Instant::now() });
            self.version += 1;
        }
        changed
    }
}

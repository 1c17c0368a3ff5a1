//! Decides a replica's next write from what is wanted and what the replica holds. No I/O and no clock.
//!
//! docs/architecture.md gives the scheme and the invariants that its tests hold it to.

mod held;
mod lists_only;
mod memory;
mod need;
mod record;
#[cfg(test)]
mod tests;
mod wanted;

use std::{
    collections::{BTreeSet, VecDeque},
    net::Ipv4Addr,
};

use held::Held;
use ipnet::Ipv4Net;
pub use lists_only::Blocked;
use memory::Memory;
pub use memory::{Claim, Refusal};
pub use need::Purpose;
use need::{Action, Judge};
pub use record::{Generation, List, ListName, Rule, Snapshot, Write};
pub use wanted::{Desire, Wanted};

/// Bounds how long a new pod waits behind a write, and keeps requests under the CNF's troublesome 4 KB.
const LIST_SIZE: usize = 20;

#[derive(Debug, PartialEq)]
pub enum Next {
    Write(Write, Purpose),
    /// The next write is safe only if the replica is as we believe.
    Read,
    /// What is left to do is a removal, and removals are paused.
    Paused,
    Blocked(Blocked),
    Rest,
}

/// How a reading differs from what was believed.
pub struct Drift {
    /// Wanted addresses that have lost their rule or their record.
    pub lost: usize,
    /// Records and rules that were believed gone.
    pub undeleted: usize,
}

pub struct Planner {
    held: Held,
    memory: Memory,
    /// The addresses that may need a write. Looking at these alone keeps a change's cost apart from the CNF's size.
    unsettled: BTreeSet<Ipv4Addr>,
    /// The last few of them to change, newest first, so that a new pod does not queue behind a backlog.
    newest: VecDeque<Ipv4Addr>,
    just_read: bool,
    prune: Vec<Ipv4Net>,
}

impl Planner {
    /// Rules of no known owner are removed where their address is in `prune`.
    pub fn new(prune: Vec<Ipv4Net>) -> Self {
        Self {
            held: Held::default(),
            memory: Memory::default(),
            unsettled: BTreeSet::new(),
            newest: VecDeque::new(),
            just_read: false,
            prune,
        }
    }

    /// Replaces belief with what was read.
    pub fn observe(&mut self, snapshot: Snapshot, wanted: &Wanted, claim: impl Fn(&List) -> Claim) -> Drift {
        let read = self.memory.interpret(snapshot, &self.held, claim);
        let believed = std::mem::replace(&mut self.held, read);
        self.own(wanted.addresses().filter(|&address| wanted.desire(address) == Some(Desire::Steer)));
        self.reconsider_all(wanted);
        self.just_read = true;
        Drift {
            lost: wanted.addresses().filter(|&address| believed.steers(address) && !self.held.steers(address)).count(),
            undeleted: self.held.record_count().saturating_sub(believed.record_count())
                + self.memory.find_survivors(&self.held),
        }
    }

    /// These are members' addresses, so their rules with no record are ours even if they leave before being adopted.
    pub fn own(&mut self, addresses: impl Iterator<Item = Ipv4Addr>) {
        self.memory.own(addresses, &self.held);
    }

    pub fn reconsider_all(&mut self, wanted: &Wanted) {
        self.unsettled = self.held.addresses().chain(wanted.addresses()).collect();
    }

    pub fn reconsider(&mut self, addresses: impl IntoIterator<Item = Ipv4Addr>) {
        for address in addresses {
            self.unsettled.insert(address);
            self.newest.push_front(address);
            self.newest.truncate(LIST_SIZE);
        }
    }

    /// Time has passed since the last read, so others may have changed the replica.
    pub fn age(&mut self) {
        self.just_read = false;
    }

    /// Lets belief stand in for a read, in a dry run.
    pub fn trust(&mut self) {
        self.just_read = true;
    }

    pub fn next(&mut self, wanted: &Wanted) -> Next {
        let next = match self.held.generation {
            Generation::ListsOnly => {
                self.unsettled.clear();
                lists_only::next(&self.held, wanted)
            }
            Generation::Uci | Generation::File => self.most_urgent(wanted),
        };
        match next {
            Next::Write(_, purpose) if wanted.paused && purpose > Purpose::Restore => Next::Paused,
            Next::Write(write, _) if !self.just_read && self.relies_on_belief(&write, wanted) => Next::Read,
            next => next,
        }
    }

    /// Call before sending a write: if it is cut short, its rules are still known to be ours.
    pub fn begin(&mut self, write: &Write) {
        self.just_read = false;
        self.memory.begin(write);
    }

    /// Call when the replica has confirmed a write.
    pub fn confirm(&mut self, write: &Write) {
        self.assume(write);
        self.memory.confirm(write, &self.held);
    }

    /// Changes belief as the write would change the replica.
    pub fn assume(&mut self, write: &Write) {
        self.held.apply(write);
        self.unsettled.extend(write.addresses());
    }

    pub fn generation(&self) -> Generation {
        self.held.generation
    }

    pub fn has_records(&self) -> bool {
        self.held.has_records()
    }

    pub fn steers(&self, address: Ipv4Addr) -> bool {
        self.held.steers(address)
    }

    /// Addresses with a rule that no record explains and that we will leave alone.
    pub fn unknown_rules(&self, wanted: &Wanted) -> Vec<Ipv4Addr> {
        let judge = Judge::new(&self.held, wanted, &self.memory, &self.prune);
        let unknown = self.held.addresses().filter(|&address| judge.is_unknown(address));
        unknown.chain(self.memory.immovable()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Lists that are named after an application and were left as they are.
    pub fn refused_lists(&self) -> &[(String, Refusal)] {
        &self.memory.refused
    }

    fn most_urgent(&mut self, wanted: &Wanted) -> Next {
        let mut judge = Judge::new(&self.held, wanted, &self.memory, &self.prune);
        let mut best: Option<(Purpose, Action)> = None;
        let mut batch = Vec::new();
        let mut settled = Vec::new();
        for &address in self.newest.iter().chain(&self.unsettled) {
            let Some(need) = judge.need(address) else {
                settled.push(address);
                continue;
            };
            if best.is_none_or(|(purpose, _)| need.0 < purpose) {
                best = Some(need);
                batch.clear();
            }
            if best == Some(need) && batch.len() < LIST_SIZE && !batch.contains(&address) {
                batch.push(address);
            }
            let nothing_can_outrank = |action| action != Action::Enlist || batch.len() == LIST_SIZE;
            if matches!(best, Some((Purpose::Steer, action)) if nothing_can_outrank(action)) {
                break;
            }
        }
        self.newest.retain(|address| !settled.contains(address));
        for address in settled {
            self.unsettled.remove(&address);
        }
        let empty_list = || self.held.lists().find(|(_, list)| list.addresses.is_empty());
        let Some((purpose, action)) = best.or_else(|| Some((Purpose::Tidy, Action::DeleteList(empty_list()?.0))))
        else {
            return Next::Rest;
        };
        let write = match action {
            Action::Enlist => Write::AddList(self.held.new_list(batch)),
            Action::DeleteList(id) => Write::DeleteList(self.held.list(id).clone()),
            Action::Pin(rule) => Write::AddPin(rule),
            Action::Unpin(rule) => Write::DeletePin(rule),
        };
        Next::Write(write, purpose)
    }

    /// Whether the write could do harm if the replica has changed since it was read.
    fn relies_on_belief(&self, write: &Write, wanted: &Wanted) -> bool {
        let must_keep_a_rule = |address| wanted.desire(address).is_some() || self.held.is_foreign(address);
        match write {
            Write::AddPin(_) => false,
            Write::AddList(_) => self.held.generation == Generation::ListsOnly,
            _ if write.addresses().iter().any(|&address| self.memory.is_survivor(address)) => true,
            Write::DeletePin(pin) => must_keep_a_rule(pin.address) && self.held.taken_by(*pin).is_some(),
            Write::DeleteList(list) => {
                let at_risk = |&address: &Ipv4Addr| must_keep_a_rule(address) && self.held.has_rule(address);
                self.held.generation != Generation::Uci || !list.name.is_ours() || list.addresses.iter().any(at_risk)
            }
        }
    }
}

//! The addresses that need a write: why each does, and whether it is in the scheduler or waits for something else.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    sync::Arc,
    time::Instant,
};

use strum::EnumCount;

use crate::{
    model::{Key, repack},
    replica::{Job, Jobs, Ticket, scheduler::Class},
};

/// What an address's next write waits for, before it can wait for its turn.
#[derive(Clone, Copy, Debug, EnumCount, PartialEq)]
pub enum Wait {
    Reading,
    RemovalsToResume,
    Backoff,
}

/// Where an address belongs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Scheduled(Class),
    Waiting(Wait),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Pod,
    Edit,
    Reading,
}

/// Why an address needs a write. Those that came together share one.
#[derive(Debug)]
pub struct Cause {
    pub source: Source,
    pub since: Instant,
    /// The applications that it has left.
    pub left: Vec<Key>,
    /// Whether it is part of something larger than one pod's change, which an edited application must wait for.
    pub is_bulk: bool,
}

impl Cause {
    pub fn new(source: Source, since: Instant, left: Vec<Key>) -> Arc<Self> {
        Arc::new(Self { source, since, left, is_bulk: source != Source::Pod })
    }

    /// Keeps what is still owed for an earlier change to the same address.
    pub fn after(&self, earlier: &Self) -> Arc<Self> {
        let left: BTreeSet<_> = self.left.iter().chain(&earlier.left).cloned().collect();
        let since = if earlier.left.is_empty() { self.since } else { earlier.since };
        let is_bulk = self.is_bulk || earlier.is_bulk;
        Arc::new(Self { source: self.source, since, left: left.into_iter().collect(), is_bulk })
    }
}

pub struct Entry {
    pub cause: Arc<Cause>,
    ticket: Result<Ticket, Wait>,
}

impl Entry {
    pub fn place(&self) -> Place {
        match &self.ticket {
            Ok(ticket) => Place::Scheduled(ticket.class),
            Err(wait) => Place::Waiting(*wait),
        }
    }
}

#[derive(Default)]
pub struct Backlog {
    entries: BTreeMap<Ipv4Addr, Entry>,
    waiting: [BTreeSet<Ipv4Addr>; Wait::COUNT],
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, address: Ipv4Addr) -> Option<&Entry> {
        self.entries.get(&address)
    }

    pub fn entries(&self) -> impl Iterator<Item = (Ipv4Addr, &Entry)> {
        self.entries.iter().map(|(&address, entry)| (address, entry))
    }

    pub fn waiting_for(&self, wait: Wait) -> &BTreeSet<Ipv4Addr> {
        &self.waiting[wait as usize]
    }

    /// An address that stays in its class keeps its place in the queue, even if another application has it by now.
    pub fn put(&mut self, address: Ipv4Addr, place: Place, owner: Option<Key>, cause: Arc<Cause>, jobs: &mut Jobs) {
        if let Some(entry) = self.entries.get_mut(&address).filter(|entry| entry.place() == place) {
            entry.cause = cause;
            return;
        }
        self.remove(address, jobs);
        let ticket = match place {
            Place::Scheduled(class) => Ok(jobs.push(Job::RulesOf(address), class, owner)),
            Place::Waiting(wait) => {
                self.waiting[wait as usize].insert(address);
                Err(wait)
            }
        };
        self.entries.insert(address, Entry { cause, ticket });
    }

    pub fn remove(&mut self, address: Ipv4Addr, jobs: &mut Jobs) {
        match self.entries.remove(&address).map(|entry| entry.ticket) {
            Some(Ok(ticket)) => jobs.remove(ticket),
            Some(Err(wait)) => {
                self.waiting[wait as usize].remove(&address);
            }
            None => {}
        }
    }

    pub fn clear(&mut self, jobs: &mut Jobs) {
        for ticket in std::mem::take(self).entries.into_values().filter_map(|entry| entry.ticket.ok()) {
            jobs.remove(ticket);
        }
    }

    pub fn repack(&mut self) {
        repack(&mut self.entries);
    }
}

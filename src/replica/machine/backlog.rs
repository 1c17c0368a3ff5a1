//! The addresses that need a write, in classes. Within a class applications take turns, each with its oldest first.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::Ipv4Addr,
    sync::Arc,
    time::Instant,
};

use strum::EnumCount;

use crate::model::{Key, repack};

#[derive(Clone, Copy, Debug, EnumCount, PartialEq)]
pub enum Class {
    /// The rules of pods that came one by one.
    Arrival,
    /// The rules of pods that came all at once: on a new replica, by an edit, or after a loss.
    Fill,
    Removal,
    /// A deletion that a fresh reading has shown to be safe. It must be made before that reading grows old.
    Verified,
    /// Takeovers and tidying, which change no packet's way.
    Upkeep,
    /// The rest wait: for a reading, for removals to resume, or to be tried again.
    Unverified,
    Paused,
    Refused,
}

impl Class {
    pub const RUNNABLE: [Self; 5] = [Self::Arrival, Self::Fill, Self::Removal, Self::Verified, Self::Upkeep];
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Pod,
    Edit,
    Reading,
}

/// Why an address is waiting. Those that came together share one.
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
    pub class: Class,
    pub cause: Arc<Cause>,
    turn: u32,
}

#[derive(Default)]
struct Queue {
    order: BTreeSet<(u32, Ipv4Addr)>,
    /// The turn that is being served, and the last that each application has been given.
    turn: u32,
    last_turns: HashMap<Option<Key>, u32>,
}

#[derive(Default)]
pub struct Backlog {
    entries: BTreeMap<Ipv4Addr, Entry>,
    queues: [Queue; Class::COUNT],
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn has(&self, class: Class) -> bool {
        !self.queues[class as usize].order.is_empty()
    }

    pub fn get(&self, address: Ipv4Addr) -> Option<&Entry> {
        self.entries.get(&address)
    }

    pub fn entries(&self) -> impl Iterator<Item = (Ipv4Addr, &Entry)> {
        self.entries.iter().map(|(&address, entry)| (address, entry))
    }

    /// In the order in which they are served.
    pub fn of(&self, class: Class) -> impl Iterator<Item = Ipv4Addr> {
        self.queues[class as usize].order.iter().map(|&(_, address)| address)
    }

    /// An address that stays in its class keeps its place.
    pub fn file(&mut self, address: Ipv4Addr, class: Class, application: Option<&Key>, cause: Arc<Cause>) {
        if let Some(entry) = self.entries.get_mut(&address).filter(|entry| entry.class == class) {
            entry.cause = cause;
            return;
        }
        self.remove(address);
        let queue = &mut self.queues[class as usize];
        let last = queue.last_turns.entry(application.cloned());
        let turn = *last.and_modify(|last| *last = last.saturating_add(1).max(queue.turn)).or_insert(queue.turn);
        queue.order.insert((turn, address));
        self.entries.insert(address, Entry { class, cause, turn });
    }

    pub fn remove(&mut self, address: Ipv4Addr) {
        let Some(entry) = self.entries.remove(&address) else { return };
        let queue = &mut self.queues[entry.class as usize];
        queue.order.remove(&(entry.turn, address));
        if queue.order.is_empty() {
            *queue = Queue::default();
        }
    }

    pub fn repack(&mut self) {
        repack(&mut self.entries);
    }

    pub fn serve(&mut self, address: Ipv4Addr) {
        if let Some(entry) = self.entries.get(&address) {
            self.queues[entry.class as usize].turn = entry.turn;
        }
    }
}

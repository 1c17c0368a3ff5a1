//! The planner against the lab's model of the CNF, through the real wire format.

mod cases;
mod properties;

use std::{collections::BTreeSet, net::Ipv4Addr};

use lab::{
    cnf::{self, Router},
    ip,
};
use serde::de::DeserializeOwned;

use super::*;
use crate::cnf::wire;

/// The name of the one application, and so of upstream's list.
const UPSTREAMS: &str = "web";
const THEIRS: &str = "theirs";

/// A worker with no I/O, that asserts on each write that no address loses a rule which it must keep.
struct Bench {
    router: Router,
    planner: Planner,
    wanted: Wanted,
    must_read: bool,
    writes: Vec<Write>,
    reads: usize,
    /// Addresses whose rules no record explains, through no fault of the planner's. It need not remove them.
    orphans: BTreeSet<Ipv4Addr>,
    /// Others' addresses, as far as the planner has been shown them.
    foreign: BTreeSet<Ipv4Addr>,
}

fn is_ours(name: &str) -> bool {
    name.starts_with("sdewansync_")
}

impl Bench {
    fn new(generation: cnf::Generation, floor: u32) -> Self {
        Self {
            router: Router::new(generation, floor),
            planner: Planner::new(Vec::new()),
            wanted: Wanted::default(),
            must_read: true,
            writes: Vec::new(),
            reads: 0,
            orphans: BTreeSet::new(),
            foreign: BTreeSet::new(),
        }
    }

    fn steering(generation: cnf::Generation, numbers: std::ops::Range<u32>) -> Self {
        let mut bench = Self::new(generation, 220);
        numbers.for_each(|n| bench.want(n, true));
        bench.settle();
        bench.cost();
        bench
    }

    fn want(&mut self, n: u32, is_wanted: bool) {
        if self.wanted.desire(ip(n)).is_some() != is_wanted {
            self.wanted.vote(ip(n), Desire::Steer, if is_wanted { 1 } else { -1 });
            self.planner.reconsider([ip(n)]);
        }
    }

    fn get<T: DeserializeOwned>(&mut self, path: &str) -> T {
        serde_json::from_str(&self.router.call("GET", path, "").body).unwrap()
    }

    fn read(&mut self) {
        let lists = self.get(wire::LISTS);
        let snapshot = match self.router.generation {
            cnf::Generation::Oldest => {
                wire::decode(Generation::ListsOnly, lists, Default::default(), Default::default())
            }
            cnf::Generation::File => {
                wire::decode(Generation::File, lists, self.get(wire::SINGLE_RULES), self.get(wire::KERNEL))
            }
            cnf::Generation::Uci => {
                wire::decode(Generation::Uci, lists, self.get(wire::SINGLE_RULES), self.get(wire::KERNEL))
            }
        };
        let claim = |list: &List| if list.name.as_str() == UPSTREAMS { Claim::TakeOver } else { Claim::None };
        self.planner.observe(snapshot, &self.wanted, claim);
        let is_refused = !self.planner.refused_lists().is_empty();
        self.foreign = self.router.recorded(|name| name == THEIRS || name == UPSTREAMS && is_refused);
        (self.must_read, self.reads) = (false, self.reads + 1);
    }

    /// One write, cut short after `cut` of its steps. Returns whether there was one to make.
    fn step(&mut self, cut: Option<usize>) -> bool {
        if self.must_read {
            self.read();
        }
        let write = match self.planner.next(&self.wanted) {
            Next::Write(write, _) => write,
            Next::Read => {
                self.must_read = true;
                return self.step(cut);
            }
            _ => return false,
        };
        let is_recorded = |router: &Router| router.recorded(|name| is_ours(name) || name == UPSTREAMS);
        let (before, mark) = (self.router.lists(), self.router.kernel.history.len());
        let (method, path, body) = wire::encode(&write);
        let (steps, reply) = self.router.handle(method.as_str(), &path, &body.unwrap_or_default().to_string());
        self.planner.begin(&write);
        steps.into_iter().take(cut.unwrap_or(usize::MAX)).for_each(|step| self.router.perform(step));
        if cut.is_none() && reply.status < 300 {
            self.planner.confirm(&write);
        } else {
            self.must_read = true;
        }

        for lost in self.router.kernel.history[mark..].iter().filter(|it| it.change == cnf::Change::Removed) {
            let may_have_gap = self.router.generation == cnf::Generation::Oldest;
            assert!(may_have_gap || self.wanted.desire(lost.address).is_none(), "{write:?} made a gap");
            assert!(!self.foreign.contains(&lost.address), "{write:?} took someone else's last rule");
        }
        let theirs = |lists: Vec<(String, String)>| lists.into_iter().find(|(name, _)| name == THEIRS);
        assert_eq!(theirs(before), theirs(self.router.lists()), "{write:?} changed someone else's record");
        assert!(
            !matches!(&write, Write::AddList(list) if list.addresses.len() > LIST_SIZE)
                || self.planner.generation() == Generation::ListsOnly
        );
        self.orphans.extend(write.addresses().iter().filter(|_| cut.is_some() && self.router.records_last));
        let recorded = is_recorded(&self.router);
        // Claiming one rule of several does not yet explain the others.
        self.orphans
            .retain(|&address| !recorded.contains(&address) || self.router.kernel.priorities(address).len() > 1);
        self.writes.push(write);
        true
    }

    fn settle(&mut self) {
        for _ in 0..10 {
            let before = self.writes.len();
            self.read();
            while self.step(None) {
                assert!(self.writes.len() < before + 2000, "it never rests: {:?}", self.writes.last_chunk::<8>());
            }
            if self.writes.len() == before {
                return;
            }
        }
        panic!("each reading finds more to do: {:?}", self.writes.last_chunk::<8>());
    }

    fn restart(&mut self) {
        (self.planner, self.must_read) = (Planner::new(Vec::new()), true);
    }

    /// The writes and the readings that are made, with no periodic check, until there is nothing to do.
    fn cost(&mut self) -> (usize, usize) {
        while self.step(None) {}
        (std::mem::take(&mut self.writes).len(), std::mem::take(&mut self.reads))
    }

    fn assert_at_rest(&self) {
        let (kernel, ours) = (&self.router.kernel, self.router.recorded(is_ours));
        for address in self.wanted.addresses() {
            let priorities = kernel.priorities(address);
            if self.foreign.contains(&address) {
                assert!(!priorities.is_empty(), "{address} has no rule");
            } else {
                assert!(matches!(priorities[..], [0..220]) && ours.contains(&address), "{address} has {priorities:?}");
            }
        }
        let is_explained =
            |address: &Ipv4Addr| self.wanted.desire(*address).is_some() || self.foreign.contains(address);
        let stale: Vec<_> =
            kernel.steered().into_iter().filter(|it| !is_explained(it) && !self.orphans.contains(it)).collect();
        assert!(stale.is_empty(), "rules outlived their pods: {stale:?}");
    }
}

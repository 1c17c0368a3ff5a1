//! The planner against the lab's model of the CNF, through the real wire format.

use std::{collections::BTreeSet, net::Ipv4Addr};

use lab::{
    cnf::{self, Router},
    ip,
};
use proptest::{prelude::*, test_runner::RngSeed};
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

#[derive(Clone, Debug)]
enum Event {
    Want(Vec<u32>),
    Unwant(Vec<u32>),
    Work(usize),
    Check,
    /// The write is cut short, and the planner either restarts or remembers.
    Cut {
        after: usize,
        restart: bool,
    },
    LoseRule(u32),
    Flush,
    RestartMwan3,
    LoseRecords,
    /// Rules with no record, as upstream leaves them for `my-app`.
    Strays(Vec<u32>),
    ListOf(&'static str, Vec<u32>),
    TheirsDeleted,
}

fn event() -> impl Strategy<Value = Event> {
    let some = |most| prop::collection::vec(0..24u32, 1..most);
    prop_oneof![
        6 => some(3).prop_map(Event::Want),
        2 => some(30).prop_map(Event::Want),
        6 => some(3).prop_map(Event::Unwant),
        1 => some(30).prop_map(Event::Unwant),
        12 => (1..8usize).prop_map(Event::Work),
        2 => Just(Event::Check),
        5 => (0..6usize, any::<bool>()).prop_map(|(after, restart)| Event::Cut { after, restart }),
        2 => (0..24u32).prop_map(Event::LoseRule),
        1 => prop_oneof![Just(Event::Flush), Just(Event::RestartMwan3), Just(Event::LoseRecords)],
        1 => some(6).prop_map(Event::Strays),
        1 => (prop_oneof![Just(UPSTREAMS), Just(THEIRS)], some(8)).prop_map(|(name, list)| Event::ListOf(name, list)),
        1 => Just(Event::TheirsDeleted),
    ]
}

impl Bench {
    fn suffer(&mut self, event: Event) {
        self.planner.age();
        match event {
            Event::Want(numbers) => numbers.into_iter().for_each(|n| self.want(n, true)),
            Event::Unwant(numbers) => numbers.into_iter().for_each(|n| self.want(n, false)),
            Event::Work(writes) => (0..writes).for_each(|_| _ = self.step(None)),
            Event::Check => self.read(),
            Event::Cut { after, restart } => {
                self.step(Some(after));
                if restart {
                    self.restart();
                }
            }
            Event::LoseRule(n) => self.router.kernel.lose(ip(n)),
            Event::Flush => self.router.kernel.flush(..),
            Event::RestartMwan3 => self.router.kernel.restart_mwan3(),
            Event::LoseRecords => {
                self.orphans.extend(self.router.kernel.steered());
                self.router.lose_records();
                self.foreign.clear();
            }
            // Others' writes are respected once they have been read.
            Event::Strays(numbers) => {
                self.orphans.extend(numbers.iter().map(|&n| ip(n)));
                numbers.into_iter().for_each(|n| self.router.kernel.add(ip(n), None));
                self.read();
            }
            Event::ListOf(name, numbers) => {
                self.router.add_list(name, numbers.into_iter().map(ip));
                self.read();
            }
            Event::TheirsDeleted if self.router.generation == cnf::Generation::Uci => {
                self.orphans.extend(self.router.recorded(|name| name == THEIRS));
                self.router.call("DELETE", &format!("{}/{THEIRS}", wire::LISTS), "");
                self.read();
            }
            Event::TheirsDeleted => {}
        }
    }
}

proptest! {
    // PROPTEST_CASES asks for a longer run.
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn through_any_faults_it_makes_no_gap_and_comes_to_rest(
        generation in prop_oneof![3 => Just(cnf::Generation::Uci), 1 => Just(cnf::Generation::File)],
        floor in prop::sample::select(vec![1, 4, 30, 101, 220, 1001, 32766]),
        records_last: bool,
        events in prop::collection::vec(event(), 1..60),
    ) {
        let mut bench = Bench::new(generation, floor);
        bench.router.records_last = records_last;
        events.into_iter().for_each(|event| bench.suffer(event));
        bench.settle();
        bench.assert_at_rest();

        // That a list has come back once is known only until a restart.
        if bench.planner.refused_lists().is_empty() {
            bench.cost();
            bench.restart();
            prop_assert_eq!(bench.cost().0, 0, "a restart wrote");
        }

        (0..24).for_each(|n| bench.want(n, false));
        bench.settle();
        bench.assert_at_rest();
        prop_assert!(!bench.foreign.is_empty() || bench.router.record_count() == 0, "records are left");
    }
}

#[test]
fn a_new_address_costs_one_write_and_no_read() {
    for generation in [cnf::Generation::Uci, cnf::Generation::File] {
        let mut bench = Bench::steering(generation, 0..200);
        bench.want(200, true);
        assert_eq!(bench.cost(), (1, 0));
    }
}

#[test]
fn an_address_leaves_a_list_in_two_writes_and_returns_in_one() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..200);
    for n in [30, 150] {
        bench.want(n, false);
        assert_eq!((bench.cost(), bench.router.kernel.steers(ip(n))), ((2, 0), false));
        bench.want(n, true);
        assert_eq!((bench.cost(), bench.router.kernel.steers(ip(n))), ((1, 0), true));
    }
}

#[test]
fn addresses_scattered_over_many_lists_leave_together() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..600);
    (200..600).step_by(10).for_each(|n| bench.want(n, false));
    assert_eq!(bench.cost(), (4, 0));
    bench.assert_at_rest();
}

#[test]
fn new_addresses_go_before_removals() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..50);
    bench.want(3, false);
    bench.want(60, true);
    bench.step(None);
    assert_eq!(bench.writes[0].addresses(), [ip(60)]);
}

#[test]
fn while_paused_rules_are_added_and_restored_but_not_removed() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..3);
    bench.wanted.paused = true;
    bench.want(1, false);
    bench.want(3, true);
    bench.router.kernel.lose(ip(0));
    bench.settle();
    assert_eq!(bench.router.kernel.steered(), (0..4).map(ip).collect());
}

#[test]
fn an_address_that_is_only_kept_neither_gains_nor_loses_a_rule() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..2);
    for n in 0..3 {
        bench.want(n, false);
        bench.wanted.vote(ip(n), Desire::Keep, 1);
    }
    bench.settle();
    assert_eq!(bench.writes, []);
}

#[test]
fn rules_that_lost_their_records_go_with_their_pods_even_before_a_check() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..3);
    bench.router.lose_records();
    (0..3).for_each(|n| bench.want(n, false));
    bench.settle();
    assert!(bench.router.kernel.steered().is_empty());
}

#[test]
fn a_rule_of_no_known_owner_is_reported_and_stays_unless_it_is_pruned() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..1);
    [7, 300].into_iter().for_each(|n| bench.router.kernel.add(ip(n), None));
    bench.settle();
    assert_eq!(bench.planner.unknown_rules(&bench.wanted), [ip(7), ip(300)]);
    bench.planner = Planner::new(vec!["10.244.0.0/24".parse().unwrap()]);
    bench.settle();
    assert_eq!(bench.router.kernel.steered(), [ip(0), ip(300)].into());
}

#[test]
fn a_rule_for_another_table_is_found_out_and_not_fought() {
    for priority in [0, 50, 100, 5000] {
        let mut bench = Bench::new(cnf::Generation::Uci, 220);
        bench.router.kernel.lookalikes.push((priority, ip(1)));
        bench.want(1, true);
        bench.settle();
        bench.assert_at_rest();
        bench.want(1, false);
        bench.settle();
        assert!(!bench.router.kernel.steers(ip(1)), "at {priority}");
        assert_eq!(bench.planner.unknown_rules(&bench.wanted), [ip(1)], "at {priority}");
    }
}

#[test]
fn pruning_gives_up_on_a_rule_for_another_table() {
    for priority in [0, 50] {
        let mut bench = Bench::new(cnf::Generation::Uci, 220);
        bench.planner = Planner::new(vec!["10.244.0.0/24".parse().unwrap()]);
        bench.router.kernel.lookalikes.push((priority, ip(1)));
        bench.settle();
        assert_eq!((bench.planner.unknown_rules(&bench.wanted), bench.router.record_count()), (vec![ip(1)], 0));
    }
}

#[test]
fn the_oldest_generation_keeps_one_list_and_never_writes_beside_another() {
    let mut bench = Bench::steering(cnf::Generation::Oldest, 0..30);
    bench.want(0, false);
    bench.settle();
    assert_eq!((bench.router.lists().len(), bench.router.kernel.steered()), (1, (1..30).map(ip).collect()));
    bench.router.add_list(THEIRS, [ip(99)]);
    bench.want(1, false);
    bench.cost();
    assert_eq!(bench.planner.next(&bench.wanted), Next::Blocked(Blocked::ForeignList));
}

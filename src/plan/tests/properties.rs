//! The invariants, under random changes and faults.

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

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

//! The invariants, under random changes and faults.

use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use super::*;

const APPLICATIONS: [&str; 3] = [UPSTREAMS, "db", "api"];
const PODS: u32 = 12;
/// No application names it, so a rule for it is someone else's.
const THEIR_RANGE: &str = "172.16.0.0/12";

#[derive(Clone, Debug)]
enum Happening {
    Pods(Vec<u32>, Vec<&'static str>),
    Edit(&'static str, Value),
    Work(usize),
    Wait(u64),
    Pause(bool),
    /// The next write is cut short, and the controller either restarts or remembers.
    Cut {
        after: usize,
        restart: bool,
    },
    Restart,
    LoseRules(u32),
    LoseOneRule(usize),
    Flush,
    RestartMwan3,
    LoseRecords,
    /// Rules with no record, as upstream leaves them for `my-app`.
    Strays(Vec<u32>),
    ListOf(&'static str, Vec<u32>),
    TheirsDeleted,
    /// An operator's record, with a destination, for the address of a pod.
    TheirRule(u32, &'static str, u32),
    Lookalike(u32, u32),
}

/// Table 3 is not allowed, so that application's rules are only kept.
fn traffic() -> impl Strategy<Value = Value> {
    let ranges = |least| {
        prop::sample::subsequence(
            &["0.0.0.0/0", "10.0.0.0/8", "10.1.0.0/16", "10.1.1.0/24", "192.168.0.0/16"],
            least..3,
        )
    };
    let fields = (ranges(1), ranges(0), select(&[40, 40, 40, 2, 2, 3])).prop_map(|(listed, mut excluded, table)| {
        excluded.retain(|range| *range != "0.0.0.0/0");
        json!({"destinations": listed, "excludedDestinations": excluded, "routingTable": table})
    });
    prop_oneof![1 => Just(json!({})), 2 => fields]
}

/// What can happen to any CNF.
fn change() -> impl Strategy<Value = Happening> {
    let pods = |most| (prop::collection::vec(0..PODS, 1..most), prop::sample::subsequence(&APPLICATIONS, 0..3));
    prop_oneof![
        8 => pods(3).prop_map(|(pods, applications)| Happening::Pods(pods, applications)),
        3 => pods(20).prop_map(|(pods, applications)| Happening::Pods(pods, applications)),
        5 => (select(&APPLICATIONS), traffic()).prop_map(|(name, fields)| Happening::Edit(name, fields)),
        12 => (1..12usize).prop_map(Happening::Work),
        2 => select(&[1, 5, 31]).prop_map(Happening::Wait),
        2 => prop::bool::weighted(0.3).prop_map(Happening::Pause),
        1 => Just(Happening::Restart),
    ]
}

fn fault() -> impl Strategy<Value = Happening> {
    let some = |most| prop::collection::vec(0..PODS, 1..most);
    let priority = || select(&[1, 50, 100, 150, 168, 184, 185, 5000]);
    prop_oneof![
        10 => (0..4usize, any::<bool>()).prop_map(|(after, restart)| Happening::Cut { after, restart }),
        2 => (0..PODS).prop_map(Happening::LoseRules),
        2 => (0..50usize).prop_map(Happening::LoseOneRule),
        3 => Just(Happening::LoseRecords),
        2 => prop_oneof![Just(Happening::Flush), Just(Happening::RestartMwan3)],
        2 => some(4).prop_map(Happening::Strays),
        2 => (select(&[UPSTREAMS, THEIRS]), some(6)).prop_map(|(name, list)| Happening::ListOf(name, list)),
        1 => Just(Happening::TheirsDeleted),
        2 => (0..PODS, select(&["40", "main"]), priority()).prop_map(|(n, table, it)| Happening::TheirRule(n, table, it)),
        // With no record, one at 184 or 185 cannot be told from ours for "everywhere by another table".
        1 => (0..PODS, select(&[0, 1, 50, 100, 150, 5000])).prop_map(|(n, priority)| Happening::Lookalike(n, priority)),
    ]
}

impl Bench {
    fn with_applications(generation: cnf::Generation, floor: u32) -> Self {
        let mut bench = Self::new(generation, floor);
        APPLICATIONS.into_iter().for_each(|name| bench.app(name, json!({})));
        bench
    }

    fn with_rules(&self) -> Vec<Ipv4Addr> {
        self.router.kernel.all().into_iter().map(|rule| rule.source.addr()).collect()
    }

    fn lose(&mut self, fault: impl FnOnce(&mut cnf::Kernel)) {
        let before = self.router.kernel.edits.len();
        fault(&mut self.router.kernel);
        self.router.kernel.edits[before..].iter().for_each(|edit| self.excuses.note_loss(edit.rule.source.addr()));
    }

    /// Other people's writes are respected once they have been read, as they are when a replica turns ready.
    fn read_again(&mut self) {
        [Life::default(), READY].into_iter().for_each(|life| self.tell(Event::Pod { life, terminating: false }));
        self.run_until(seconds(5), |bench| bench.report().is_read);
    }

    fn suffer(&mut self, happening: Happening) {
        let is_by_others = matches!(
            happening,
            Happening::Strays(_)
                | Happening::ListOf(..)
                | Happening::TheirsDeleted
                | Happening::TheirRule(..)
                | Happening::Lookalike(..)
        );
        match happening {
            Happening::Pods(numbers, applications) => numbers.into_iter().for_each(|n| self.pod(n, &applications)),
            Happening::Edit(name, fields) => self.app(name, fields),
            Happening::Work(actions) => (0..actions).for_each(|_| _ = self.step()),
            Happening::Wait(time) => self.run_for(seconds(time)),
            Happening::Pause(is_paused) => self.pause(is_paused),
            Happening::Cut { after, restart } => {
                self.cut = Some(after);
                self.run_until(seconds(1), |bench| bench.cut.is_none());
                if self.cut.take().is_none() && restart {
                    self.restart();
                }
            }
            Happening::Restart => {
                // A lists-only CNF is never left without its list by a stop, but a crash cannot be helped.
                self.run_until(seconds(1), |bench| !bench.machine.is_writing());
                self.restart();
            }
            Happening::LoseRules(n) => self.lose(|kernel| kernel.lose(ip(n))),
            Happening::LoseOneRule(nth) => {
                let lost = self.router.kernel.all().into_iter().cycle().nth(nth);
                self.lose(|kernel| kernel.lose_if(|rule| Some(*rule) == lost));
            }
            Happening::Flush => self.lose(|kernel| kernel.flush(..)),
            Happening::RestartMwan3 => self.lose(cnf::Kernel::restart_mwan3),
            Happening::LoseRecords => {
                let with_rules = self.with_rules();
                self.excuses.orphans.extend(with_rules);
                self.router.lose_records();
            }
            Happening::Strays(numbers) => {
                self.excuses.orphans.extend(numbers.iter().map(|&n| ip(n)));
                numbers.into_iter().for_each(|n| self.router.kernel.add(ip(n), None));
            }
            Happening::ListOf(name, numbers) => drop(self.router.add_list(name, numbers.into_iter().map(ip))),
            Happening::TheirsDeleted if self.router.generation == Uci => {
                self.excuses.orphans.extend(self.router.recorded(|name| name == THEIRS));
                self.router.call("DELETE", &format!("{}/{THEIRS}", wire::LISTS), "");
            }
            Happening::TheirsDeleted => {}
            Happening::TheirRule(n, table, priority) => {
                self.excuses.shared.insert(ip(n));
                self.add_their_rule(&format!("operator_{n}"), ip(n), THEIR_RANGE, table, priority);
            }
            Happening::Lookalike(n, priority) => self.add_lookalike(n, priority),
        }
        if is_by_others {
            self.read_again();
        }
    }

    fn assert_comes_to_rest(&mut self) {
        self.pause(false);
        // After two setbacks, a list is left for a minute.
        self.run_until(seconds(65), |bench| bench.router.recorded(|name| name == UPSTREAMS).is_empty());
        self.settle();
        self.assert_at_rest();

        // That a list has come back, or that a rule is not what it seems, is known only until a restart.
        if self.report().advice.lists_not_adopted.is_empty() && self.excuses.shared.is_empty() {
            // So is the table of a kept rule that lost its record, for whose sake upstream's list may have stayed.
            let upstreams = self.router.recorded(|name| name == UPSTREAMS);
            let may_take_over = upstreams.iter().any(|address| self.excuses.orphans.contains(address));
            self.restart();
            assert!(self.cost().0 == 0 || may_take_over, "a restart wrote {:?}", self.writes());
        }

        (0..PODS).for_each(|n| self.want(n, false));
        self.settle();
        self.assert_at_rest();
        let left = self.router.recorded(|name| name.starts_with("sdewansync_"));
        let is_shared = !self
            .router
            .recorded(|name| name == THEIRS || name == UPSTREAMS && self.leaves_upstreams_list())
            .is_empty();
        let is_excused = |address| self.excuses.shared.contains(address);
        assert!(is_shared || left.iter().any(is_excused) || left.is_empty(), "records are left: {left:?}");
    }
}

#[test]
fn a_takeover_does_not_uncover_an_old_rule_for_another_table() {
    let mut bench = Bench::with_applications(Uci, 1);
    let happenings = [
        Happening::Edit("api", json!({"routingTable": 2})),
        Happening::Pods(vec![0], vec!["api"]),
        Happening::Work(4),
        Happening::LoseRecords,
        Happening::Edit("api", json!({"destinations": ["10.1.1.0/24"], "excludedDestinations": ["10.0.0.0/8"]})),
        Happening::ListOf(UPSTREAMS, vec![0]),
    ];
    happenings.into_iter().for_each(|happening| bench.suffer(happening));
    bench.restart();
    bench.settle();

    assert_eq!(bench.router.kernel.table_for(ip(0), [192, 0, 2, 1].into()), 40);
    bench.assert_comes_to_rest();
}

proptest! {
    // PROPTEST_CASES asks for a longer run.
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn through_any_faults_no_packet_takes_a_third_way_and_it_comes_to_rest(
        generation in prop_oneof![3 => Just(Uci), 1 => Just(File)],
        floor in select(&[1, 4, 30, 101, 186, 220, 1001, 32766]),
        records_last: bool,
        lists_tables in prop::bool::weighted(0.2),
        happenings in prop::collection::vec(prop_oneof![3 => change(), 1 => fault()], 1..60),
    ) {
        let mut bench = Bench::with_applications(generation, floor);
        (bench.router.records_last, bench.router.lists_tables) = (records_last, lists_tables);
        happenings.into_iter().for_each(|happening| bench.suffer(happening));
        bench.assert_comes_to_rest();
    }

    /// Its rules cannot be seen, so no fault that strands or loses one can be mended.
    #[test]
    fn through_any_changes_a_lists_only_cnf_keeps_one_list_and_comes_to_rest(happenings in prop::collection::vec(change(), 1..40)) {
        let mut bench = Bench::with_applications(Oldest, 220);
        for happening in happenings {
            bench.suffer(happening);
            prop_assert!(bench.router.lists().len() <= 1);
        }
        bench.assert_comes_to_rest();
    }
}

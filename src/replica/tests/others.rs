//! The weaker property: beside other people's rules, and through lost rules and records. `excuses` says what is asked.

use proptest::{prelude::*, sample::select};

use super::{
    changes::{Change, change, config},
    excuses::{THEIR_RANGE, is_ours},
    *,
};

const PODS: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

#[derive(Clone, Debug)]
enum Happening {
    Change(Change),
    Work(usize),
    Wait(u64),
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
    /// A rule with no record for another table, which the kernel's listing shows as a plain one.
    Lookalike(u32, u32),
}

/// What can happen to any CNF.
fn ordinary() -> impl Strategy<Value = Happening> {
    prop_oneof![
        18 => change(&PODS).prop_map(Happening::Change),
        12 => (1..12usize).prop_map(Happening::Work),
        2 => select(&[1, 5, 31]).prop_map(Happening::Wait),
        1 => Just(Happening::Restart),
    ]
}

fn fault() -> impl Strategy<Value = Happening> {
    let some = |most| prop::collection::vec(select(&PODS), 1..most);
    let priority = || select(&[1, 50, 100, 150, 182, 184, 185, 5000]);
    prop_oneof![
        10 => (0..4usize, any::<bool>()).prop_map(|(after, restart)| Happening::Cut { after, restart }),
        2 => select(&PODS).prop_map(Happening::LoseRules),
        2 => (0..50usize).prop_map(Happening::LoseOneRule),
        3 => Just(Happening::LoseRecords),
        2 => prop_oneof![Just(Happening::Flush), Just(Happening::RestartMwan3)],
        2 => some(4).prop_map(Happening::Strays),
        2 => (select(&[UPSTREAMS, THEIRS]), some(6)).prop_map(|(name, list)| Happening::ListOf(name, list)),
        1 => Just(Happening::TheirsDeleted),
        2 => (select(&PODS), select(&["40", "main"]), priority()).prop_map(|(n, table, it)| Happening::TheirRule(n, table, it)),
        // With no record, one at 184 or 185 cannot be told from ours for "everywhere by another table".
        1 => (select(&PODS), select(&[0, 1, 50, 100, 150, 5000])).prop_map(|(n, priority)| Happening::Lookalike(n, priority)),
    ]
}

impl Bench {
    fn lose(&mut self, fault: impl FnOnce(&mut cnf::Kernel)) {
        let before = self.router.kernel.edits.len();
        fault(&mut self.router.kernel);
        for edit in &self.router.kernel.edits[before..] {
            self.excuses.note_loss(edit.rule.source.addr());
        }
    }

    fn orphan_rules_of(&mut self, addresses: impl IntoIterator<Item = Ipv4Addr>) {
        let rules = addresses.into_iter().flat_map(|address| self.router.kernel.rules_of(address));
        self.excuses.orphans.extend(rules);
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
            Happening::Change(change) => self.undergo(change),
            Happening::Work(actions) => (0..actions).for_each(|_| _ = self.step()),
            Happening::Wait(time) => self.run_for(seconds(time)),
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
                self.orphan_rules_of(PODS.map(ip));
                self.router.lose_records();
            }
            Happening::Strays(numbers) => {
                for &n in &numbers {
                    self.router.kernel.add(ip(n), None);
                }
                self.orphan_rules_of(numbers.into_iter().map(ip));
            }
            Happening::ListOf(name, numbers) => drop(self.router.add_list(name, numbers.into_iter().map(ip))),
            Happening::TheirsDeleted if self.router.generation == Uci => {
                self.orphan_rules_of(self.router.recorded(|name| name == THEIRS));
                self.router.call("DELETE", &format!("{}/{THEIRS}", wire::LISTS), "");
            }
            Happening::TheirsDeleted => {}
            Happening::TheirRule(n, table, priority) => {
                self.add_their_rule(&format!("operator_{n}"), ip(n), THEIR_RANGE, table, priority);
            }
            Happening::Lookalike(n, priority) => self.add_lookalike(n, priority),
        }
        self.forget_settled_orphans();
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

        // That a list has come back, or that a claim has missed, is known only until a restart.
        let is_doubted = |address| self.has_their_rule(address) || self.has_orphan_in_a_slot(address);
        if self.report().advice.lists_not_adopted.is_empty() && !PODS.map(ip).into_iter().any(is_doubted) {
            let is_any_kept = self.oracle.applications.values().any(|application| application.is_refused);
            self.restart();
            assert!(self.cost().0 == 0 || is_any_kept, "a restart wrote {:?}", self.writes());
        }

        for n in PODS {
            self.want(n, false);
        }
        self.settle();
        self.assert_at_rest();
        // A list of ours stays for as long as deleting it could take a rule that is not ours.
        let (left, foreign) = (self.router.recorded(is_ours), self.foreign());
        let holds_it =
            |&it: &Ipv4Addr| foreign.contains(&it) || self.has_their_rule(it) || self.has_orphan_in_a_slot(it);
        let upstreams = self.router.recorded(|name| name == UPSTREAMS);
        assert!(left.is_empty() || left.iter().chain(&upstreams).any(holds_it), "records are left: {left:?}");
    }
}

#[test]
fn a_takeover_does_not_uncover_an_old_rule_for_another_table() {
    let mut bench = Bench::with_applications(Uci, 1);
    bench.app("api", json!({"routingTable": 2}));
    bench.pod(0, &["api"]);
    bench.suffer(Happening::Work(4));
    bench.suffer(Happening::LoseRecords);
    bench.app("api", json!({"routingTable": 3}));
    bench.suffer(Happening::ListOf(UPSTREAMS, vec![0]));
    bench.restart();
    bench.settle();

    assert_eq!(bench.router.kernel.table_for(ip(0), [192, 0, 2, 1].into()), 40);
    bench.assert_comes_to_rest();
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn beside_other_people_and_through_losses_no_packet_takes_a_third_way_and_it_comes_to_rest(
        generation in prop_oneof![3 => Just(Uci), 1 => Just(File)],
        floor in select(&[1, 4, 30, 101, 186, 220, 1001, 32766]),
        records_last: bool,
        lists_tables in prop::bool::weighted(0.2),
        happenings in prop::collection::vec(prop_oneof![3 => ordinary(), 1 => fault()], 1..60),
    ) {
        let mut bench = Bench::with_applications(generation, floor);
        (bench.router.records_last, bench.router.lists_tables) = (records_last, lists_tables);
        happenings.into_iter().for_each(|happening| bench.suffer(happening));
        bench.assert_comes_to_rest();
    }

    /// Its rules cannot be seen, so no fault that strands or loses one can be mended.
    #[test]
    fn through_any_changes_a_lists_only_cnf_keeps_one_list_and_comes_to_rest(happenings in prop::collection::vec(ordinary(), 1..40)) {
        let mut bench = Bench::with_applications(Oldest, 220);
        for happening in happenings {
            bench.suffer(happening);
            prop_assert!(bench.router.lists().len() <= 1);
        }
        bench.assert_comes_to_rest();
    }
}

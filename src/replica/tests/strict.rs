//! The strict property: through any changes, with our own writes cut at any step, every promise holds. No excuses.
//!
//! Nobody else writes to the CNF here, and it loses nothing. A write is in flight over several moments, so the cluster
//! can change in the middle of one. A restart builds the index and the machine anew.
//!
//! A torn record stays until its replica restarts, and steers nothing. A pod that gets an address while the rule of its
//! last owner is being deleted waits for that write and its own.

use std::collections::VecDeque;

use proptest::{prelude::*, sample::select};

use super::{
    changes::{APPLICATIONS, Change, change, config},
    oracle::{PLAIN, UNSTEERED, Wanted, ways_in},
    *,
};

/// One of the pods seems to have the replica's own address.
const PODS: [u32; 6] = [0, 1, 2, 3, 4, OWN];

#[derive(Clone, Debug)]
enum Happening {
    Change(Change),
    /// This many moments pass. In each, a request is made or a write in flight takes one step.
    Work(usize),
    /// Moments pass until a write is in flight and has taken this many steps.
    IntoWrite(usize),
    Wait(u64),
    /// The write in flight dies where it is, and the controller sees it fail.
    Cut,
    /// The controller dies, and the write in flight with it.
    Crash,
}

fn happenings() -> impl Strategy<Value = Vec<Happening>> {
    let into_write = || (0..8usize).prop_map(Happening::IntoWrite);
    let story = prop_oneof![
        10 => change(&PODS).prop_map(|change| vec![Happening::Change(change)]),
        6 => (1..60usize).prop_map(|moments| vec![Happening::Work(moments)]),
        3 => into_write().prop_map(|begin| vec![begin]),
        4 => (into_write(), select(&[Happening::Cut, Happening::Crash])).prop_map(|(begin, end)| vec![begin, end]),
        1 => select(&[1, 5, 31]).prop_map(|time| vec![Happening::Wait(time)]),
        1 => Just(vec![Happening::Crash]),
    ];
    prop::collection::vec(story, 1..30).prop_map(|stories| stories.concat())
}

struct Flight {
    write: Write,
    steps: VecDeque<cnf::Step>,
    /// A write is judged by what was wanted when it began.
    wanted: Vec<(Ipv4Addr, Wanted)>,
    is_paused: bool,
}

struct Strict {
    bench: Bench,
    flight: Option<Flight>,
    /// The CNF's own rule for its own address.
    own_rules: Vec<cnf::Rule>,
}

impl Strict {
    fn new(generation: cnf::Generation, floor: u32, first_field: usize, lists_tables: bool) -> Self {
        let mut bench = Bench::with_applications(generation, floor);
        bench.router.tears_records = Some(first_field);
        bench.router.lists_tables = lists_tables;
        bench.router.kernel.insert(ip(OWN).into(), None, cnf::MAIN_TABLE, None);
        Self { own_rules: bench.router.kernel.all(), bench, flight: None }
    }

    fn go_through(mut self, happenings: Vec<Happening>) {
        for happening in happenings {
            self.happen(happening);
            self.assert_gates_are_right();
        }
        self.assert_comes_to_rest();
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Change(change) => self.bench.undergo(change),
            Happening::Work(moments) => {
                for _ in 0..moments {
                    self.pass_a_moment();
                }
            }
            Happening::IntoWrite(steps) => {
                while self.flight.is_none() && self.pass_a_moment() {}
                for _ in 0..steps.min(self.flight.as_ref().map_or(0, |flight| flight.steps.len())) {
                    self.pass_a_moment();
                }
            }
            Happening::Wait(time) => {
                while self.flight.is_some() && self.pass_a_moment() {}
                self.bench.now += seconds(time);
            }
            Happening::Cut if self.flight.is_some() => {
                self.flight = None;
                self.bench.tell(Event::Done(Outcome::Failed(Problem::new(Reason::Unreachable, "cut short"))));
            }
            Happening::Cut => {}
            Happening::Crash => {
                self.flight = None;
                self.bench.restart();
            }
        }
    }

    /// Returns whether anything was done.
    fn pass_a_moment(&mut self) -> bool {
        let bench = &mut self.bench;
        bench.now += Duration::from_millis(4);
        match (bench.machine.next(desired(&bench.world), bench.now), self.flight.is_some()) {
            (Some(Action::Write(write)), _) => self.begin(write),
            (Some(action), _) => {
                let outcome = bench.perform(&action);
                bench.tell(Event::Done(outcome));
            }
            (None, true) => self.advance_write(),
            (None, false) => return false,
        }
        self.assert_gates_are_right();
        true
    }

    fn begin(&mut self, write: Write) {
        let bench = &mut self.bench;
        assert!(self.flight.is_none(), "`{write}` began beside another write");
        if let Write::AddPin(pin) | Write::DeletePin(pin) = write {
            let name = pin.name();
            assert!(!bench.router.torn_names().contains(&name.as_str()), "`{write}` has the name of a torn record");
            let is_taken = bench.router.single_rules.iter().any(|record| record["name"] == name);
            assert_eq!(is_taken, matches!(write, Write::DeletePin(_)), "`{write}` has the name {name}");
        }
        assert!(write.addresses().len() <= 20, "`{write}` would keep a new pod waiting");
        assert!(!write.addresses().contains(&ip(OWN)), "`{write}` names the replica's own address");
        let (steps, reply) = simulated::steps_of(&bench.router, &write);
        assert!(reply.status < 300, "`{write}` is refused: {reply:?}");
        let wanted = write.addresses().iter().map(|&address| (address, bench.oracle.wanted(address))).collect();
        bench.actions.push(Action::Write(write.clone()));
        self.flight = Some(Flight { write, steps: steps.into(), wanted, is_paused: bench.is_paused });
    }

    fn advance_write(&mut self) {
        let bench = &mut self.bench;
        let Some(Flight { write, steps, wanted, is_paused }) = &mut self.flight else { return };
        let Some(step) = steps.pop_front() else {
            self.flight = None;
            return bench.tell(Event::Done(Outcome::Written));
        };
        let before = Vec::from_iter(wanted.iter().map(|&(address, _)| ways_in(&bench.router.kernel, address)));
        let edits = bench.router.kernel.edits.len();
        bench.router.perform(step);
        for edit in &bench.router.kernel.edits[edits..] {
            assert!(write.addresses().contains(&edit.rule.source.addr()), "`{write}` touched {}", edit.rule);
            assert!(!*is_paused || edit.change == cnf::Change::Steered, "`{write}` removed a rule during a pause");
        }
        for (&(address, wanted), before) in wanted.iter().zip(before) {
            let after = ways_in(&bench.router.kernel, address);
            assert!(
                wanted.allows(before, after),
                "{before:?} became {after:?}, and {wanted:?}: {}",
                bench.story(address)
            );
        }
    }

    fn members(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.bench.oracle.pods.keys().copied().filter(|&address| address != ip(OWN))
    }

    /// A gate opens for an address that the report does not list as lacking.
    fn assert_gates_are_right(&self) {
        let Bench { oracle, router, .. } = &self.bench;
        let report = self.bench.report();
        for address in self.members().filter(|address| report.is_read && !report.lacking.contains_key(address)) {
            let (wanted, ways) = (oracle.wanted(address), ways_in(&router.kernel, address));
            assert!(
                wanted.is_met_by(ways),
                "a gate is open with {ways:?}, and {wanted:?}: {}",
                self.bench.story(address)
            );
        }
    }

    /// Works until a whole check, and the longest backoff, have brought no write. Returns how many there were.
    fn rest(&mut self) -> usize {
        let start = self.bench.actions.len();
        for round in 0..10 {
            let writes = self.bench.actions.len();
            for moment in 0.. {
                assert!(moment < 10_000, "it never rests: {:?}", self.bench.writes().last_chunk::<8>());
                if !self.pass_a_moment() {
                    break;
                }
            }
            if round > 0 && self.bench.actions.len() == writes && self.bench.machine.is_settled() {
                return writes - start;
            }
            self.bench.now += seconds(65);
        }
        panic!("each check finds more to do: {:?}", self.bench.writes().last_chunk::<8>());
    }

    fn assert_at_rest(&self) {
        let Bench { oracle, router, .. } = &self.bench;
        let recorded = router.recorded(|_| true);
        for address in PODS.map(ip).into_iter().filter(|&address| address != ip(OWN)) {
            let (wanted, rules) = (oracle.wanted(address), Vec::from_iter(router.kernel.rules_of(address)));
            let story = || format!("{wanted:?}: {}", self.bench.story(address));
            assert!(wanted.is_met_by(ways_in(&router.kernel, address)), "{}", story());
            assert!(rules.is_empty() || recorded.contains(&address), "no record: {}", story());
            if wanted.is_kept {
                continue;
            }
            let ranges = BTreeSet::from_iter(rules.iter().map(|rule| rule.destination));
            assert!(ranges.len() == rules.len() && rules.iter().all(|rule| rule.priority < 220), "untidy: {}", story());
            assert!(wanted.ways != UNSTEERED || rules.is_empty(), "a rule has outlived its pod: {}", story());
            let is_plain = rules.iter().any(|rule| rule.destination.is_none());
            assert!(wanted.ways != PLAIN || !is_plain || rules.len() == 1, "a spare rule: {}", story());
            assert!(!self.bench.report().lacking.contains_key(&address), "a gate stays shut: {}", story());
        }
        assert_eq!(Vec::from_iter(router.kernel.rules_of(ip(OWN))), self.own_rules);
        assert_eq!(self.bench.report().advice.unknown_rules, Vec::<Ipv4Addr>::new());
    }

    fn assert_comes_to_rest(&mut self) {
        self.bench.pause(false);
        self.rest();
        self.assert_at_rest();

        for name in APPLICATIONS {
            if self.bench.oracle.applications[name].is_refused {
                self.bench.app(name, json!({}));
                self.rest();
                self.assert_at_rest();
            }
        }
        assert!(self.bench.report().refused.is_empty(), "{:?}", self.bench.report().refused);
        self.bench.restart();
        assert_eq!(self.rest(), 0, "a restart wrote {:?}", self.bench.writes().last());

        for n in PODS {
            self.bench.want(n, false);
        }
        self.rest();
        self.assert_at_rest();
        assert_eq!(self.bench.router.record_count(), self.bench.router.torn_names().len(), "records are left");
    }
}

fn pods(numbers: &[u32], applications: &[&'static str]) -> Happening {
    Happening::Change(Change::Pods(numbers.into(), applications.into()))
}

fn edit(name: &'static str, listed: &str, excluded: &[&str]) -> Happening {
    Happening::Change(Change::Edit(name, json!({"destinations": [listed], "excludedDestinations": excluded})))
}

// Each of these is a case that the property found and shrank.

#[test]
fn a_write_that_tears_its_record_is_made_again_under_another_name() {
    Strict::new(File, 1, 4, false).go_through(vec![pods(&[0], &["web"]), Happening::IntoWrite(2), Happening::Cut]);
}

#[test]
fn excluded_traffic_meets_no_rule() {
    Strict::new(Uci, 1, 0, false).go_through(vec![edit("web", "0.0.0.0/1", &["0.0.0.0/2"]), pods(&[0], &["web"])]);
}

#[test]
fn a_refused_edit_keeps_its_rules_over_a_restart_beside_another_application() {
    Strict::new(Uci, 1, 0, false).go_through(vec![
        pods(&[0], &["db", "api"]),
        edit("db", "0.0.0.0/2", &["0.0.0.0/1"]),
        Happening::Work(7),
        edit("api", "192.0.0.0/2", &[]),
        Happening::Crash,
    ]);
}

#[test]
fn a_gate_stays_shut_while_an_inherited_rule_is_being_deleted() {
    Strict::new(Uci, 1, 0, false).go_through(vec![
        pods(&[2, 3], &["db"]),
        Happening::Work(6),
        pods(&[4], &["api"]),
        pods(&[2], &[]),
        pods(&[0, 1], &["web"]),
        Happening::Work(17),
        Happening::IntoWrite(0),
        pods(&[2], &["api"]),
    ]);
}

#[test]
fn a_stale_pod_at_the_replicas_own_address_gets_no_rule() {
    Strict::new(Uci, 1, 0, false).go_through(vec![pods(&[OWN], &["api"])]);
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn through_any_changes_and_writes_cut_short_every_promise_holds(
        generation in prop_oneof![3 => Just(Uci), 1 => Just(File)],
        floor in select(&[1, 4, 30, 101, 186, 220, 1001, 32766]),
        first_field in 0..5usize,
        lists_tables in prop::bool::weighted(0.2),
        happenings in happenings(),
    ) {
        Strict::new(generation, floor, first_field, lists_tables).go_through(happenings);
    }
}

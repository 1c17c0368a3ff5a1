//! The strict property for routes: through any edits, with a device that comes and goes and our own writes cut at any
//! step, no packet leaks or goes a third way, and other people's routes and records stay as they are.

use std::collections::VecDeque;

use ipnet::Ipv4Net;
use proptest::{
    prelude::*,
    sample::{select, subsequence},
};

use super::{changes::config, *};
use crate::model::{RouteLack, RouteWrite};

const NAMES: [&str; 3] = ["wan", "branch", "backup"];
/// Among these, one range's half is another's whole, several times over.
const RANGES: [&str; 6] = ["0.0.0.0/0", "0.0.0.0/1", "0.0.0.0/2", "128.0.0.0/1", "160.0.0.0/3", "160.0.0.1/32"];
/// The third has the device of the first, the fourth an unknown one, and the last one that is always down.
const NEXT_HOPS: [(&str, Option<&str>); 5] =
    [("net1", Some("198.51.100.1")), ("net2", Some("192.0.2.1")), ("net1", None), ("net9", None), ("eth0", None)];
/// The device that comes and goes.
const FLAKY: &str = "net2";
const DEAD_END: &str = "lo";
const LEAK: &str = "main";

#[derive(Clone, Debug)]
enum Happening {
    Declare(&'static str, Value),
    Delete(&'static str),
    Flaky {
        is_up: bool,
    },
    Pause(bool),
    Work(usize),
    /// Moments pass until a write is in flight and has taken this many steps.
    IntoWrite(usize),
    Wait(u64),
    Cut,
    Crash,
}

fn happenings() -> impl Strategy<Value = Vec<Happening>> {
    let next_hop = prop_oneof![4 => select(&NEXT_HOPS[..3]), 1 => select(&NEXT_HOPS[3..])];
    let spec = (subsequence(&RANGES, 1..4), next_hop, select(&["Drop", "Drop", "FallThrough"])).prop_map(
        |(ranges, (device, gateway), when_down)| json!({"destinations": ranges, "device": device, "gateway": gateway, "whenDown": when_down}),
    );
    let story = prop_oneof![
        8 => (select(&NAMES), spec).prop_map(|(name, spec)| vec![Happening::Declare(name, spec)]),
        2 => select(&NAMES).prop_map(|name| vec![Happening::Delete(name)]),
        1 => any::<bool>().prop_map(|is_up| vec![Happening::Flaky { is_up }]),
        1 => prop::bool::weighted(0.3).prop_map(|is_paused| vec![Happening::Pause(is_paused)]),
        8 => (1..200usize).prop_map(|moments| vec![Happening::Work(moments)]),
        4 => (0..10usize, select(&[Happening::Cut, Happening::Crash])).prop_map(|(steps, end)| vec![Happening::IntoWrite(steps), end]),
        1 => select(&[1, 5, 61]).prop_map(|time| vec![Happening::Wait(time)]),
    ];
    prop::collection::vec(story, 1..25).prop_map(|stories| stories.concat())
}

/// One address in each sixteenth of all, and the single address that can be declared.
fn probes() -> impl Iterator<Item = Ipv4Addr> {
    (0..16).map(|n| Ipv4Addr::new(16 * n, 9, 9, 9)).chain([Ipv4Addr::new(160, 0, 0, 1)])
}

/// The oracle's view of one declared range, or of someone else's route.
struct Wish {
    range: Ipv4Net,
    way: String,
    never_takes: bool,
    drops: bool,
}

fn way_of(device: &str, gateway: Option<impl std::fmt::Display>) -> String {
    gateway.map_or(device.into(), |gateway| format!("{device} via {gateway}"))
}

struct Flight {
    write: RouteWrite,
    steps: VecDeque<cnf::Step>,
    outcome: Outcome,
    /// For each probe, the ways that the write may give it. A write is judged by what was wanted when it began.
    allowed: Vec<Option<Vec<String>>>,
    is_paused: bool,
}

struct Strict {
    bench: Bench,
    flight: Option<Flight>,
    theirs: Option<cnf::Route>,
    their_records: Vec<Value>,
}

impl Strict {
    /// Someone else has a route for the range `theirs`, with a record or without.
    fn new(first_field: usize, theirs: Option<(&str, bool)>) -> Self {
        let mut bench = Bench::steering(Uci, 0..1);
        bench.router.routes.clear(cnf::WAN_TABLE);
        if let Some((range, has_record)) = theirs {
            let record = json!({"name": THEIRS, "dst": range, "dev": "net1", "gw": "198.51.100.9", "table": "cnf"});
            bench.router.call("POST", wire::ROUTE_RECORDS, &record.to_string());
            bench.router.route_records.retain(|_| has_record);
        }
        bench.router.routes.take_down("eth0");
        bench.router.tears_records = Some(first_field);
        bench.restart();
        let theirs = bench.router.routes.of(cnf::WAN_TABLE).first().cloned();
        Self { theirs, their_records: bench.router.route_records.clone(), bench, flight: None }
    }

    /// The narrowest first. Someone else's route has its range, and otherwise the oldest declaration does.
    fn wishes_for(&self, probe: Ipv4Addr) -> Vec<Wish> {
        let theirs = self.theirs.iter().map(|it| Wish {
            range: it.destination,
            way: way_of(&it.device, it.gateway),
            never_takes: false,
            drops: false,
        });
        let declared = self.bench.routes.iter().flat_map(|(_, spec)| {
            spec["destinations"].as_array().unwrap().iter().map(|range| {
                let range: Ipv4Net = range.as_str().unwrap().parse().unwrap();
                let next_hop = (spec["device"].as_str().unwrap(), spec["gateway"].as_str());
                let drops = spec["whenDown"] == "Drop" && range.prefix_len() < 32;
                Wish {
                    range,
                    way: way_of(next_hop.0, next_hop.1),
                    never_takes: NEXT_HOPS[3..].contains(&next_hop),
                    drops,
                }
            })
        });
        let mut wishes = Vec::from_iter(theirs.chain(declared).filter(|wish| wish.range.contains(&probe)));
        wishes.sort_by_key(|wish| std::cmp::Reverse(wish.range.prefix_len()));
        wishes.dedup_by_key(|wish| wish.range);
        wishes
    }

    fn way(&self, probe: Ipv4Addr) -> String {
        self.bench.router.routes.to(cnf::WAN_TABLE, probe).map_or(LEAK.into(), |it| way_of(&it.device, it.gateway))
    }

    /// Nothing, where the manual lets the packet fall through: a single address, or `FallThrough` by a way that may be down.
    fn allowed(&self, probe: Ipv4Addr) -> Option<Vec<String>> {
        let Some(wish) = self.wishes_for(probe).into_iter().next() else { return Some(vec![LEAK.into()]) };
        let may_be_down = wish.never_takes || wish.way.starts_with(FLAKY);
        (wish.drops || !may_be_down && wish.range.prefix_len() < 32).then(|| vec![wish.way, DEAD_END.into()])
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Declare(name, spec) => self.bench.route(name, spec),
            Happening::Delete(name) => self.bench.delete_route(name),
            Happening::Flaky { is_up: true } => self.bench.router.routes.down.retain(|device| device != FLAKY),
            Happening::Flaky { is_up: false } => self.bench.router.routes.take_down(FLAKY),
            Happening::Pause(is_paused) => self.bench.pause(is_paused),
            Happening::Work(moments) => _ = (0..moments).all(|_| self.pass_a_moment()),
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
            Happening::Cut if self.flight.take().is_some() => {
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
        bench.now += Duration::from_micros(100);
        match (bench.machine.next(desired(&bench.world), bench.now), self.flight.is_some()) {
            (Some(Action::WriteRoute(write)), _) => self.begin(write),
            (Some(action), _) => {
                let outcome = bench.perform(&action);
                bench.tell(Event::Done(outcome));
            }
            (None, true) => self.advance_write(),
            (None, false) => return false,
        }
        true
    }

    fn begin(&mut self, write: RouteWrite) {
        assert!(self.flight.is_none(), "`{write}` began beside another write");
        let (RouteWrite::Add(own) | RouteWrite::Renew(own) | RouteWrite::Delete(own)) = &write else {
            panic!("`{write}`, which was never lost");
        };
        let namesake = self.bench.router.route_records.iter().find(|record| record["name"] == own.name());
        assert_eq!(namesake.is_none(), matches!(write, RouteWrite::Add(_)), "`{write}` beside {namesake:?}");
        let fields = 5 + usize::from(own.route.next_hop.gateway.is_some());
        assert!(
            namesake.is_none_or(|it| it.as_object().unwrap().len() == fields),
            "`{write}` has a torn record's name"
        );
        let (steps, reply) = simulated::steps_of_route(&self.bench.router, &write);
        let allowed = probes().map(|probe| self.allowed(probe)).collect();
        self.bench.actions.push(Action::WriteRoute(write.clone()));
        let is_paused = self.bench.is_paused;
        self.flight = Some(Flight { write, steps: steps.into(), outcome: outcome_of(&reply), allowed, is_paused });
    }

    fn advance_write(&mut self) {
        let Some(mut flight) = self.flight.take() else { return };
        let Some(step) = flight.steps.pop_front() else { return self.bench.tell(Event::Done(flight.outcome)) };
        let before = Vec::from_iter(probes().map(|probe| self.way(probe)));
        let count = self.bench.router.routes.of(cnf::WAN_TABLE).len();
        self.bench.router.perform(step);
        let (write, table) = (&flight.write, self.bench.router.routes.of(cnf::WAN_TABLE));
        for ((probe, before), allowed) in probes().zip(before).zip(&flight.allowed) {
            let after = self.way(probe);
            let is_allowed = after == before || allowed.as_ref().is_none_or(|allowed| allowed.contains(&after));
            assert!(is_allowed, "`{write}` sent {probe} from {before} to {after}, and not {allowed:?}: {table:?}");
        }
        assert!(!flight.is_paused || table.len() >= count, "`{write}` removed a route during a pause");
        assert!(self.theirs.iter().all(|theirs| table.contains(theirs)), "`{write}` took someone else's route");
        assert!(
            self.bench.router.route_records.starts_with(&self.their_records),
            "`{write}` changed someone else's record"
        );
        self.flight = Some(flight);
    }

    fn rest(&mut self) {
        for _ in 0..4 {
            self.bench.now += seconds(5);
            assert!(
                (0..5000).any(|_| !self.pass_a_moment()),
                "it never rests: {:?}",
                self.bench.actions.last_chunk::<8>()
            );
        }
    }

    fn assert_at_rest(&self) {
        let is_down =
            |wish: &Wish| wish.never_takes || self.bench.router.routes.down.iter().any(|it| wish.way.starts_with(it));
        let report = &self.bench.report().declared;
        for probe in probes() {
            let wishes = self.wishes_for(probe);
            let deciding = wishes.iter().find(|wish| !is_down(wish) || wish.drops);
            let expected = deciding.map_or(LEAK, |wish| if is_down(wish) { DEAD_END } else { &wish.way });
            assert_eq!(self.way(probe), expected, "for {probe}: {:?}", self.bench.router.routes.of(cnf::WAN_TABLE));
            let Some(first) =
                wishes.first().filter(|it| self.theirs.as_ref().is_none_or(|theirs| theirs.destination != it.range))
            else {
                continue;
            };
            let is_failing = matches!(report.lacking.get(&first.range), Some(RouteLack::Failing(_)));
            assert_eq!(is_failing, is_down(first), "for {}: {report:?}", first.range);
        }
        assert!(!report.is_pending() && !report.has_leftovers && report.fault.is_none(), "{report:?}");
    }

    fn go_through(mut self, happenings: Vec<Happening>) {
        happenings.into_iter().for_each(|happening| self.happen(happening));
        self.bench.pause(false);
        self.rest();
        self.assert_at_rest();

        let table = self.bench.router.routes.of(cnf::WAN_TABLE).to_vec();
        self.bench.actions.clear();
        self.bench.restart();
        self.rest();
        for action in &self.bench.actions {
            let Action::WriteRoute(write) = action else { continue };
            let is_missing = table.iter().all(|route| route.destination != write.route().destination);
            assert!(is_missing && !matches!(write, RouteWrite::Delete(_)), "a restart planned `{write}`");
        }

        NAMES.into_iter().for_each(|name| self.bench.delete_route(name));
        self.rest();
        assert_eq!(self.bench.router.routes.of(cnf::WAN_TABLE), self.theirs.as_slice());
        assert_eq!(simulated::read_routes(&mut self.bench.router, false).unwrap().records.own, []);
    }
}

/// The property found this case.
#[test]
fn a_record_that_is_torn_before_it_has_a_name_is_nobodys_claim() {
    Strict::new(1, None).go_through(vec![
        Happening::Declare(
            "wan",
            json!({"destinations": [RANGES[4]], "device": "net1", "gateway": null, "whenDown": "Drop"}),
        ),
        Happening::IntoWrite(5),
        Happening::Cut,
    ]);
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn through_any_edits_and_writes_cut_short_no_packet_leaks(
        first_field in 0..6usize,
        theirs in prop::option::weighted(0.3, (select(&["0.0.0.0/0", "128.0.0.0/1", "64.0.0.0/2"]), any::<bool>())),
        happenings in happenings(),
    ) {
        Strict::new(first_field, theirs).go_through(happenings);
    }
}

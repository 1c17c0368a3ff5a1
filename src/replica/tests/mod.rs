//! The machine against the lab's model of the CNF, through the real index and wire format, on a clock of its own.

mod cases;
mod fairness;
mod invariants;
mod properties;

use std::{
    collections::BTreeSet,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use invariants::Excuses;
use lab::{
    cnf::{self, Generation::*, Router},
    ip,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    Settings,
    machine::{Action, Desired, Event, Machine, Outcome},
};
use crate::{
    cnf::wire,
    index::Policy,
    model::{self, Change, Generation, Life, Notice, Problem, QuickCheck, Reason, Report, Rule, Term, Write},
    world::{World, key},
};

/// The name of the first application, and so of upstream's list.
const UPSTREAMS: &str = "web";
const THEIRS: &str = "theirs";
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
const READY: Life = Life { ready: true, restarts: 0 };

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Stands in for the driver: it carries out each action on the model, and holds every write to the invariants.
struct Bench {
    world: World,
    router: Router,
    machine: Machine,
    settings: Settings,
    now: Instant,
    /// What each request takes.
    latency: Duration,
    is_down: bool,
    /// The next write is cut short after this many of its steps.
    cut: Option<usize>,
    actions: Vec<Action>,
    notices: Vec<Notice>,
    excuses: Excuses,
}

fn desired(world: &World) -> Desired<'_> {
    Desired { state: world.state(), cnf: &world.state().cnfs[&key("cnf1")] }
}

/// The spec of an application that selects the pods with the label `NAME=in`.
fn spec(name: &str, mut fields: Value) -> Value {
    fields["podSelector"] = json!({"matchLabels": {"app": null, name: "in"}});
    fields
}

fn machine(settings: &Settings, now: Instant) -> Machine {
    Machine::new(key("cnf1-a"), Ipv4Addr::LOCALHOST.into(), settings.clone(), now)
}

impl Bench {
    fn new(generation: cnf::Generation, floor: u32) -> Self {
        let (now, counters) = (Instant::now(), Default::default());
        let settings = Settings {
            check_interval: CHECK_INTERVAL,
            prune: Vec::new(),
            restore_routes: false,
            dry_run: false,
            counters,
        };
        let mut bench = Self {
            world: World::new(Policy::default()),
            router: Router::new(generation, floor),
            machine: machine(&settings, now),
            settings,
            now,
            latency: Duration::from_millis(20),
            is_down: false,
            cut: None,
            actions: Vec::new(),
            notices: Vec::new(),
            excuses: Excuses::default(),
        };
        bench.restart();
        bench.app(UPSTREAMS, json!({}));
        bench
    }

    fn steering(generation: cnf::Generation, numbers: std::ops::Range<u32>) -> Self {
        let mut bench = Self::new(generation, 220);
        numbers.for_each(|n| bench.want(n, true));
        bench.settle();
        bench.actions.clear();
        bench
    }

    /// As after a crash of the controller.
    fn restart(&mut self) {
        self.excuses.shared.clone().into_iter().for_each(|address| self.excuse_if_disguised(address));
        self.machine = machine(&self.settings, self.now);
        self.tell(Event::Term(Some(Term { began: self.now })));
        self.tell(Event::Pod { life: READY, terminating: false });
    }

    fn tell(&mut self, event: Event) {
        self.machine.handle(event, desired(&self.world), self.now);
        self.notices.extend(self.machine.take_news().notices);
    }

    fn change(&mut self, edit: impl FnOnce(&mut World) -> Change) {
        let change = edit(&mut self.world);
        change.cnfs.get(&key("cnf1")).into_iter().for_each(|change| self.tell(Event::Desire(change)));
        if change.pause {
            self.tell(Event::Pause);
        }
    }

    fn app(&mut self, name: &str, fields: Value) {
        self.change(|world| world.app(name, spec(name, fields)));
    }

    /// The pod at the nth address, as a member of these applications.
    fn pod(&mut self, n: u32, applications: &[&str]) {
        let labels = Value::from_iter(applications.iter().map(|&name| (name, "in")));
        self.change(|world| match applications {
            [] => world.remove_pod(&format!("pod-{n}")),
            _ => world.pod(&format!("pod-{n}"), n, json!({"metadata": {"labels": labels}})),
        });
    }

    fn want(&mut self, n: u32, is_wanted: bool) {
        self.pod(n, if is_wanted { &[UPSTREAMS] } else { &[] });
    }

    fn pause(&mut self, is_paused: bool) {
        self.change(|world| world.index.apply(model::Event::JustWoke(is_paused)));
    }

    fn report(&self) -> &Report {
        self.machine.report()
    }

    fn steers(&self, n: u32) -> bool {
        self.router.kernel.steers(ip(n))
    }

    fn get<T: DeserializeOwned>(&mut self, path: &str) -> Option<T> {
        serde_json::from_str(&self.router.call("GET", path, "").body).ok()
    }

    fn kernel(&mut self) -> Vec<Rule> {
        self.get::<wire::Kernel>(wire::KERNEL).unwrap().rules().unwrap()
    }

    fn read(&mut self) -> Outcome {
        self.excuses.note_reading();
        let lists = self.get(wire::LISTS).unwrap();
        let generation = match self.router.generation {
            Oldest => return Outcome::Read(wire::decode(Generation::ListsOnly, lists, Default::default(), Vec::new())),
            File => Generation::File,
            Uci => Generation::Uci,
        };
        Outcome::Read(wire::decode(generation, lists, self.get(wire::SINGLE_RULES).unwrap(), self.kernel()))
    }

    fn perform(&mut self, action: &Action) -> Outcome {
        match action {
            Action::QuickCheck { .. } if self.is_down => Outcome::QuickChecked(None),
            _ if self.is_down => Outcome::Failed(Problem::new(Reason::Unreachable, "refused")),
            Action::Connect => Outcome::Connected(false),
            Action::Read => self.read(),
            Action::Write(write) => self.write(write),
            Action::QuickCheck { with_rules } => {
                let routes = self.get::<wire::Routes>(wire::ROUTES).map(Into::into);
                let rules = (*with_rules || routes.is_none()).then(|| self.kernel());
                Outcome::QuickChecked(Some(QuickCheck { routes, rules }))
            }
            Action::ReadRouteRecords => {
                Outcome::RouteRecords(self.get::<wire::RouteRecords>(wire::ROUTE_RECORDS).unwrap().for_wan())
            }
            Action::PutRoute(record) => {
                self.router.call("PUT", &wire::path_of(wire::ROUTE_RECORDS, &record.name), &record.json);
                Outcome::Written
            }
        }
    }

    /// Carries out the next action, if the machine has one just now.
    fn step(&mut self) -> bool {
        let Some(action) = self.machine.next(desired(&self.world), self.now) else { return false };
        let outcome = self.perform(&action);
        if !matches!(action, Action::QuickCheck { .. }) {
            self.now += self.latency;
        }
        self.actions.push(action);
        self.tell(Event::Done(outcome));
        true
    }

    /// Runs until the condition holds, and returns how long that took. Nothing, if the time ran out first.
    fn run_until(&mut self, limit: Duration, mut holds: impl FnMut(&mut Self) -> bool) -> Option<Duration> {
        let (start, count) = (self.now, self.actions.len());
        while self.now < start + limit {
            if holds(self) {
                return Some(self.now - start);
            }
            assert!(self.actions.len() < count + 20_000, "it never rests: {:?}", self.actions.last_chunk::<8>());
            if !self.step() {
                self.now = self.machine.wake_at(desired(&self.world), self.now).unwrap().min(start + limit);
            }
        }
        None
    }

    fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    fn writes(&self) -> Vec<&Write> {
        self.actions
            .iter()
            .filter_map(|action| if let Action::Write(write) = action { Some(write) } else { None })
            .collect()
    }

    /// Runs until a whole check has found nothing to write.
    fn settle(&mut self) {
        for _ in 0..6 {
            let before = self.writes().len();
            self.run_for(CHECK_INTERVAL + seconds(1));
            if self.writes().len() == before {
                return;
            }
        }
        panic!("each check finds more to do: {:?}", self.writes().last_chunk::<8>());
    }

    /// The writes and the readings that are made from now until there is nothing to do.
    fn cost(&mut self) -> (usize, usize) {
        self.actions.clear();
        while self.step() {}
        (self.writes().len(), self.actions.iter().filter(|action| **action == Action::Read).count())
    }

    /// A rule for another table that the listing shows as a plain one.
    fn add_lookalike(&mut self, n: u32, priority: u32) {
        if self.excuses.shared.insert(ip(n)) {
            self.router.kernel.lookalikes.push((priority, ip(n)));
            self.excuse_if_disguised(ip(n));
        }
    }

    fn add_their_rule(&mut self, name: &str, source: Ipv4Addr, destination: &str, table: &str, priority: u32) {
        let rule =
            json!({"name": name, "src": source, "dst": destination, "table": table, "prio": priority.to_string()});
        self.router.call("POST", wire::SINGLE_RULES, &rule.to_string());
    }
}

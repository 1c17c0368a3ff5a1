//! The machine against the lab's model of the CNF, through the real index and wire format, on a clock of its own.

mod cases;
mod changes;
mod excuses;
mod fairness;
mod limits;
mod oracle;
mod others;
mod routes;
mod strict;
mod strict_routes;

use std::{
    collections::BTreeSet,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use excuses::Excuses;
use lab::{
    cnf::{self, Generation::*, Router},
    ip,
};
use oracle::Oracle;
use serde_json::{Value, json};

use super::{
    Desired, Settings,
    machine::{Action, Event, Machine, Outcome},
};
use crate::{
    cnf::{simulated, wire},
    index::Policy,
    model::{self, Life, Notice, Pin, Pinned, Problem, QuickCheck, Reason, Report, Term, Write},
    world::{World, key},
};

/// The name of the first application, and so of upstream's list.
const UPSTREAMS: &str = "web";
const THEIRS: &str = "theirs";
/// The number of the replica's own address.
const OWN: u32 = 60_000;
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
const READY: Life = Life { ready: true, restarts: 0 };

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Stands in for the driver: it carries out each action on the model, and checks every write.
struct Bench {
    world: World,
    oracle: Oracle,
    /// Each declared route's name and spec, the oldest first.
    routes: Vec<(&'static str, Value)>,
    is_paused: bool,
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
    fields["podSelector"] = json!({"matchLabels": {"app": null, key(name).name(): "in"}});
    fields
}

/// The pod is in the namespace of its first application.
fn pod_name(n: u32, application: &str) -> String {
    format!("{}/pod-{n}", key(application).namespace())
}

fn put_pod(world: &mut World, n: u32, applications: &[&str]) -> model::Change {
    let labels = Value::from_iter(applications.iter().map(|&name| (key(name).name().to_owned(), "in")));
    world.pod(&pod_name(n, applications[0]), n, json!({"metadata": {"labels": labels}}))
}

fn outcome_of(reply: &cnf::Reply) -> Outcome {
    match reply.status {
        ..300 => Outcome::Written,
        428 => Outcome::Failed(Problem::new(Reason::NoSuchDevice, "no such device")),
        _ => Outcome::Failed(Problem::new(Reason::BadReply, "refused")),
    }
}

fn machine(settings: &Settings, now: Instant) -> Machine {
    Machine::new(key("cnf1-a"), ip(OWN).into(), settings.clone(), now)
}

impl Bench {
    fn new(generation: cnf::Generation, floor: u32) -> Self {
        let (now, counters) = (Instant::now(), Default::default());
        let settings = Settings {
            check_interval: CHECK_INTERVAL,
            prune: Vec::new(),
            max_rules_per_namespace: 10_000,
            restore_routes: true,
            dry_run: false,
            counters,
        };
        let mut bench = Self {
            world: World::new(Policy::default()),
            oracle: Oracle::default(),
            routes: Vec::new(),
            is_paused: false,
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

    /// As after a crash of the controller: the index is built anew, and nothing is remembered.
    fn restart(&mut self) {
        self.world = World::new(Policy::default());
        for (name, application) in &self.oracle.applications {
            self.world
                .app_with(name, json!({"metadata": {"generation": 2}, "spec": spec(name, application.fields.clone())}));
        }
        for (n, applications) in self.oracle.pods.values() {
            put_pod(&mut self.world, *n, &Vec::from_iter(applications.iter().map(String::as_str)));
        }
        for (name, spec) in &self.routes {
            self.world.route(name, json!({"metadata": {"generation": 2}, "spec": spec}));
        }
        self.world.index.apply(model::Event::JustWoke(self.is_paused));
        self.machine = machine(&self.settings, self.now);
        self.tell(Event::Term(Some(Term { began: self.now })));
        self.tell(Event::Pod { life: READY, terminating: false });
    }

    fn tell(&mut self, event: Event) {
        self.machine.handle(event, desired(&self.world), self.now);
        self.notices.extend(self.machine.take_news().notices);
    }

    fn change(&mut self, edit: impl FnOnce(&mut World) -> model::Change) {
        let change = edit(&mut self.world);
        change.cnfs.get(&key("cnf1")).into_iter().for_each(|change| self.tell(Event::Desire(change)));
        if change.pause {
            self.tell(Event::Pause);
        }
    }

    fn app(&mut self, name: &str, fields: Value) {
        self.oracle.set_application(name, &fields);
        self.change(|world| world.app(name, spec(name, fields)));
    }

    fn route(&mut self, name: &'static str, spec: Value) {
        match self.routes.iter_mut().find(|(known, _)| *known == name) {
            Some((_, before)) => *before = spec.clone(),
            None => self.routes.push((name, spec.clone())),
        }
        self.change(|world| world.route(name, json!({"spec": spec})));
    }

    fn delete_route(&mut self, name: &str) {
        self.routes.retain(|(known, _)| *known != name);
        self.change(|world| world.remove_route(name));
    }

    /// The pod at the nth address, as a member of these applications.
    fn pod(&mut self, n: u32, applications: &[&str]) {
        let before = self.oracle.pods.get(&ip(n)).map(|(_, applications)| pod_name(n, &applications[0]));
        self.oracle.set_pod(n, applications);
        if !applications.is_empty() {
            self.change(|world| put_pod(world, n, applications));
        } else if let Some(name) = before {
            self.change(|world| world.remove_pod(&name));
        }
    }

    fn delete_app(&mut self, name: &str) {
        let fields = self.oracle.applications.remove(name).unwrap().fields;
        self.change(|world| world.begin_deleting(name, spec(name, fields)));
    }

    fn want(&mut self, n: u32, is_wanted: bool) {
        self.pod(n, if is_wanted { &[UPSTREAMS] } else { &[] });
    }

    fn pause(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        self.change(|world| world.index.apply(model::Event::JustWoke(is_paused)));
    }

    fn report(&self) -> &Report {
        self.machine.report()
    }

    fn steers(&self, n: u32) -> bool {
        self.router.kernel.steers(ip(n))
    }

    fn read(&mut self) -> Outcome {
        self.excuses.note_reading();
        Outcome::Read(simulated::read(&mut self.router))
    }

    fn perform(&mut self, action: &Action) -> Outcome {
        match action {
            Action::QuickCheck { .. } if self.is_down => Outcome::QuickChecked(None),
            _ if self.is_down => Outcome::Failed(Problem::new(Reason::Unreachable, "refused")),
            Action::Connect => Outcome::Connected(false),
            Action::Read => self.read(),
            Action::Write(write) => self.write(write),
            Action::QuickCheck { with_rules } => {
                let routes = simulated::get::<wire::Routes>(&mut self.router, wire::ROUTES).map(Into::into);
                let rules = (*with_rules || routes.is_none()).then(|| simulated::kernel(&mut self.router));
                Outcome::QuickChecked(Some(QuickCheck { routes, rules }))
            }
            Action::ReadRoutes { with_table } => match simulated::read_routes(&mut self.router, *with_table) {
                Some(reading) => Outcome::Routes(reading),
                None => Outcome::Failed(Problem::new(Reason::BadReply, "nonsense")),
            },
            Action::WriteRoute(write) => {
                let (steps, reply) = simulated::steps_of_route(&self.router, write);
                steps.into_iter().for_each(|step| self.router.perform(step));
                outcome_of(&reply)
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
        if !self.has_their_rule(ip(n)) {
            self.router.kernel.lookalikes.push((priority, ip(n)));
        }
    }

    fn add_their_rule(&mut self, name: &str, source: Ipv4Addr, destination: &str, table: &str, priority: u32) {
        let rule =
            json!({"name": name, "src": source, "dst": destination, "table": table, "prio": priority.to_string()});
        self.router.call("POST", wire::SINGLE_RULES, &rule.to_string());
    }
}

//! Pod churn, edits and faults in seeded rounds. Each round ends with everything healed, and the invariants checked
//! against the simulator's history of its rules.
//!
//! There are three CNFs of two replicas, of the uci and file generations. The lists-only one has gaps by its nature. A
//! round is 10 to 40 random steps, and every sixth is an overload. An odd seed runs two controllers with leader election.
//! The seed fixes the steps, but not their timing. Once a fault has taken a rule from an address with ranges or a second
//! table, that address is excused from the checks for gaps and third ways until the round ends.

mod changes;
mod checks;
mod faults;
mod model;
mod overload;
mod routes;
mod ways;

use std::{
    collections::BTreeMap,
    fmt,
    path::Path,
    rc::Rc,
    time::{Duration, Instant},
};

use checks::AwaitedGate;
use model::{CNFS, Model, NAMESPACES, SECOND_TABLE, SECONDARY_RANGE};
use ways::AllowedWays;

use crate::{
    Cluster, Controller, Replica, Site, SlowWebhook,
    cnf::{Costs, Generation, Options, WAN_TABLE},
};

/// One round in this many is an overload.
const OVERLOAD_EVERY: u32 = 6;

#[derive(Default)]
pub struct Tally {
    pub rounds: u32,
    pub pod_changes: u32,
    pub edits: u32,
    pub faults: BTreeMap<&'static str, u32>,
    pub writes: usize,
    pub gates_checked: u32,
    /// How often a write changed the table of a pod's packets to one of the probe addresses.
    pub turns_checked: u32,
    pub gaps: Vec<String>,
    pub third_ways: Vec<String>,
    pub starved: Vec<String>,
    pub wrong_at_rest: Vec<String>,
    pub early_gates: Vec<String>,
    pub overlapping_writes: u32,
}

impl Tally {
    pub fn is_clean(&self) -> bool {
        self.gaps.is_empty()
            && self.third_ways.is_empty()
            && self.starved.is_empty()
            && self.wrong_at_rest.is_empty()
            && self.early_gates.is_empty()
            && self.overlapping_writes == 0
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { rounds, pod_changes, edits, writes, gates_checked, turns_checked, .. } = self;
        writeln!(
            out,
            "{rounds} rounds: {pod_changes} pod changes, {edits} edits, {writes} CNF writes, {gates_checked} gates, \
             {turns_checked} changes of a packet's way"
        )?;
        writeln!(out, "{} faults:", self.faults.values().sum::<u32>())?;
        self.faults.iter().try_for_each(|(kind, count)| writeln!(out, "  {count:5}  {kind}"))?;
        for (title, cases) in [
            ("gaps", &self.gaps),
            ("packets sent a third way", &self.third_ways),
            ("quiet applications held up by an overload", &self.starved),
            ("stale, missing or misplaced rules at rest", &self.wrong_at_rest),
            ("gates ahead of their rules", &self.early_gates),
        ] {
            writeln!(out, "{title}: {}", cases.len())?;
            cases.iter().try_for_each(|case| writeln!(out, "  {case}"))?;
        }
        write!(out, "overlapping writes: {}", self.overlapping_writes)
    }
}

pub struct Soak {
    controllers: Vec<Controller>,
    replicas: Vec<(&'static str, Rc<Replica>)>,
    /// In front of every write that the controller makes in `default`, and of those in one tenant's namespace.
    slow_api: SlowWebhook,
    slow_tenant: SlowWebhook,
    site: Site,
    random: fastrand::Rng,
    elects: bool,
    /// So that short runs of several seeds cover every kind.
    first_overload: usize,
    model: Model,
    uplinks: routes::Uplinks,
    serial: u32,
    round: Round,
    pub tally: Tally,
}

struct Round {
    began: Instant,
    model: Model,
    allowed: AllowedWays,
    deleted_applications: Vec<String>,
    gates: Vec<AwaitedGate>,
    /// What was done, to show if a check fails.
    story: Vec<String>,
}

impl Round {
    fn new(model: &Model) -> Self {
        let (began, mut allowed) = (Instant::now(), AllowedWays::default());
        allowed.note(model);
        Self { began, model: model.clone(), allowed, deleted_applications: vec![], gates: vec![], story: vec![] }
    }
}

fn options(cnf: &str) -> Options {
    let (generation, floor) = match cnf {
        "cnf1" => (Generation::Uci, 220),
        "cnf2" => (Generation::File, 1001),
        _ => (Generation::Uci, 8),
    };
    // Slow enough that faults land inside writes.
    let costs = Costs { request: Duration::from_millis(6), rule: Duration::from_millis(2), as_measured: false };
    Options { floor, costs, ..Options::of(generation) }
}

impl Soak {
    /// An odd seed runs two controllers with leader election, and an even one a single controller.
    pub fn start(binary: &Path, seed: u64) -> Self {
        let (site, model) = (Site::new(Cluster::start(), binary), Model::default());
        NAMESPACES.into_iter().for_each(|namespace| site.namespace(namespace));
        let both =
            |cnf| [site.cnf_with(cnf, options(cnf)), site.replica(cnf, options(cnf))].map(|it| (cnf, Rc::new(it)));
        let webhook = |namespace| {
            let written = ["leases", "sdewanapplications", "sdewanapplications/status", "pods/status", "events"];
            site.slow_webhook(&written, &[namespace], Duration::ZERO)
        };
        let mut soak = Self {
            controllers: Vec::new(),
            replicas: CNFS.into_iter().flat_map(both).collect(),
            slow_api: webhook("default"),
            slow_tenant: webhook("bank"),
            site,
            random: fastrand::Rng::with_seed(seed),
            elects: seed % 2 == 1,
            first_overload: seed as usize / 2,
            round: Round::new(&model),
            model,
            uplinks: routes::Uplinks::default(),
            serial: 0,
            tally: Tally::default(),
        };
        soak.replicas.iter().for_each(|(_, replica)| replica.require_login());
        soak.heal();
        soak.declare_routes();
        soak.controllers = (0..=seed % 2).map(|_| soak.start_controller()).collect();
        (0..30).for_each(|_| soak.add_pod());
        (0..5).for_each(|_| soak.add_application(false));
        soak.settle_and_check();
        soak
    }

    pub fn round(&mut self) {
        self.tally.rounds += 1;
        match self.tally.rounds % OVERLOAD_EVERY {
            0 => self.overload(self.first_overload + (self.tally.rounds / OVERLOAD_EVERY - 1) as usize),
            _ => self.mix(),
        }
        self.settle_and_check();
    }

    fn mix(&mut self) {
        // Kubernetes orders events within one kind only, so a round re-selects through one kind.
        let reselect =
            self.pick(&[Self::relabel_pod, Self::edit_applications, Self::relabel_namespace] as &[fn(&mut Self); 3]);
        for _ in 0..self.random.u32(10..40) {
            match self.random.u32(..21) {
                0..12 => self.churn(),
                12..16 => reselect(self),
                16 => self.change_uplink(),
                _ => self.fault(),
            }
            self.check_gates();
            std::thread::sleep(Duration::from_millis(self.random.u64(..40)));
        }
    }

    fn start_controller(&self) -> Controller {
        let (elect, ranges) =
            (format!("--leader-elect={}", self.elects), format!("--secondary-cidrs={SECONDARY_RANGE}"));
        let tables = format!("--routing-tables={WAN_TABLE},{SECOND_TABLE}");
        self.site.controller(&["--check-interval=1s", &elect, &ranges, &tables])
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn tell(&mut self, what: String) {
        self.round.story.push(format!("{:7.3} {what}", self.round.began.elapsed().as_secs_f64()));
    }
}

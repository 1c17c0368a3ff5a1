//! A CNF that cannot keep up with one application's pods, and how a quiet application fares beside it.
//!
//! The busy application's pods are replaced, oldest first, for about 25 s. Beside it the quiet one gains pods at random
//! moments, and an application of one pod is made and deleted over and over. A pod that leaves before its turn has
//! waited all its life, and a rule is stale from its pod's deletion. Both loads are past what the file store can serve.

use std::{
    path::Path,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    thread::sleep,
    time::{Duration, Instant},
};

use lab::{
    Cluster, Replica, Site, app_path,
    cnf::{Change, Costs, Generation, Options},
    ip,
};
use serde_json::{Value, json};

use super::{
    Results,
    baseline::{self, millis},
    in_parallel, quantile,
};

const FIRST_QUIET: u32 = 30_000;
const VISITOR: u32 = 40_000;
const FLOOR_ADDRESS: u32 = 50_000;
const WARM_UP: Duration = Duration::from_secs(4);
const LENGTH: Duration = Duration::from_secs(20);
/// What the CNF gets to catch up once the churn has ended, on top of the lab's usual patience.
const LONGEST_DRAIN: Duration = Duration::from_secs(60);
/// What has not happened after this long counts as having taken this long.
const GIVE_UP: Duration = Duration::from_secs(45);
/// In seconds. Short of `GIVE_UP`, so that giving up misses it.
const STARVED: f64 = 30.0;

struct Case {
    name: String,
    generation: Generation,
    costs: Costs,
    /// Pods replaced a second, oldest first, among this many.
    rate: u32,
    members: u32,
    quiet_pods: u32,
    target: Option<f64>,
}

pub fn run(binary: &Path, results: &mut Results) {
    for (store, generation) in [("uci", Generation::Uci), ("file", Generation::File)] {
        let is_uci = generation == Generation::Uci;
        let (quiet_pods, target) = if is_uci { (100, Some(10.0)) } else { (10, None) };
        let name = format!("{store}, empty");
        let empty = Case { name, generation, costs: Costs::MEASURED, rate: 30, members: 300, quiet_pods, target };
        let name = format!("{store}, 3,000 records");
        let full = Case { name, costs: Costs::FULL, rate: 5, members: 75, quiet_pods: 10, target: None, ..empty };
        for case in [empty, full] {
            results.attempt(&case.name, |results| case.run(binary, results));
        }
    }
}

/// When pods of the busy application got their addresses, and when they were deleted.
#[derive(Default)]
struct Churn {
    arrivals: Vec<(u32, Instant)>,
    departures: Vec<(u32, Instant)>,
    seconds: f64,
}

fn labelled(app: &str) -> Value {
    json!({"metadata": {"labels": {"app": app}}})
}

fn selecting(app: &str) -> Value {
    json!({"spec": {"podSelector": {"matchLabels": {"app": app}}}})
}

/// In seconds.
fn time_until(limit: Duration, holds: impl Fn() -> bool) -> f64 {
    let start = Instant::now();
    while !holds() && start.elapsed() < limit {
        sleep(Duration::from_millis(50));
    }
    start.elapsed().as_secs_f64()
}

fn first(cnf: &Replica, n: u32, change: Change) -> Option<Instant> {
    cnf.router().kernel.history.iter().find(|it| it.address == ip(n) && it.change == change).map(|it| it.at)
}

impl Case {
    fn run(&self, binary: &Path, results: &mut Results) {
        let site = Site::new(Cluster::start(), binary);
        // It fills at no cost, and pays from then on.
        let costs = Costs { as_measured: true, ..Costs::default() };
        let cnf = site.cnf_with("cnf1", Options { floor: 220, costs, ..Options::of(self.generation) });
        in_parallel(self.members, |n| site.pod(&format!("web-{n}"), n));
        in_parallel(self.quiet_pods, |n| _ = site.pod_without_status(&format!("quiet-{n}"), 0, labelled("quiet")));
        site.pod_with("visitor", VISITOR, labelled("visitor"));
        site.app("web");
        site.app_with("quiet", selecting("quiet"));
        let _controller = site.controller(&["--check-interval=30s"]);
        cnf.steers(0..self.members);
        site.reports("web", "InSync");
        cnf.options().costs = self.costs;
        let floor = quantile((0..3).map(|_| baseline::floor(&cnf, FLOOR_ADDRESS..FLOOR_ADDRESS + 1)).collect(), 0.5);

        let is_over = AtomicBool::new(false);
        let (churn, waits, visits) = std::thread::scope(|scope| {
            let churn = scope.spawn(|| self.churn(&site, &is_over));
            sleep(WARM_UP);
            let (waits, visits) = (scope.spawn(|| self.quiet_waits(&site, &cnf)), scope.spawn(|| visits(&site)));
            let (waits, visits) = (waits.join(), visits.join());
            is_over.store(true, Relaxed);
            (churn.join().unwrap(), waits.unwrap(), visits.unwrap())
        });
        let replaced = churn.arrivals.len() as u32;
        let live = (replaced..replaced + self.members).chain(FIRST_QUIET..FIRST_QUIET + self.quiet_pods);

        let (name, p99, median) = (&self.name, quantile(waits.clone(), 0.99), quantile(waits, 0.5));
        let detail = format!("{p99:.0} ms; median {median:.0} ms; of {}; floor {floor:.1} ms", self.quiet_pods);
        results.add(format!("{name}: a quiet pod is steered, p99"), p99 / floor, "x floor", self.target, detail);
        let detail = format!("the longest of {}", visits.len());
        let (to_sync, to_delete) = visits.into_iter().unzip();
        for (what, times) in [("In Sync", to_sync), ("deleted", to_delete)] {
            results.add(
                format!("{name}: a quiet application is {what}"),
                quantile(times, 1.0),
                "s",
                Some(STARVED),
                detail.clone(),
            );
        }
        time_until(LONGEST_DRAIN, || cnf.steered().into_iter().eq(live.clone().map(ip)));
        cnf.steers(live);
        self.report_busy_pods(&cnf, &churn, results);
    }

    fn churn(&self, site: &Site, is_over: &AtomicBool) -> Churn {
        let (churn, steps, start) = (Mutex::new(Churn::default()), AtomicU32::new(0), Instant::now());
        // Several at once, so that a slow answer from the API server does not lower the rate.
        in_parallel(4, |_| {
            while !is_over.load(Relaxed) {
                let old = steps.fetch_add(1, Relaxed);
                sleep((start + Duration::from_secs(1) * old / self.rate).saturating_duration_since(Instant::now()));
                churn.lock().unwrap().departures.push((old, Instant::now()));
                site.delete_pod(&format!("web-{old}"));
                let new = old + self.members;
                site.pod(&format!("web-{new}"), new);
                churn.lock().unwrap().arrivals.push((new, Instant::now()));
            }
        });
        Churn { seconds: start.elapsed().as_secs_f64(), ..churn.into_inner().unwrap() }
    }

    /// In milliseconds. The pods come on a schedule of their own, however long each has to wait.
    fn quiet_waits(&self, site: &Site, cnf: &Replica) -> Vec<f64> {
        let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(1));
        let arrive = |n| {
            let due = start + (LENGTH / self.quiet_pods).mul_f64(f64::from(n) + random.f64());
            sleep(due.saturating_duration_since(Instant::now()));
            site.pod_status(&format!("quiet-{n}"), json!({"phase": "Running", "podIP": ip(FIRST_QUIET + n)}));
            (FIRST_QUIET + n, Instant::now())
        };
        let arrivals: Vec<_> = (0..self.quiet_pods).map(arrive).collect();
        time_until(GIVE_UP, || arrivals.iter().all(|&(n, _)| cnf.router().kernel.steers(ip(n))));
        arrivals
            .into_iter()
            .map(|(n, at)| millis(at, first(cnf, n, Change::Steered).unwrap_or_else(Instant::now)))
            .collect()
    }

    fn report_busy_pods(&self, cnf: &Replica, churn: &Churn, results: &mut Results) {
        let (name, mut never_steered) = (&self.name, 0);
        let departure = |n: u32| churn.departures.iter().find(|(old, _)| *old == n).map(|(_, at)| *at);
        let wait = |&(n, arrived): &(u32, Instant)| {
            let steered = first(cnf, n, Change::Steered).filter(|&at| departure(n).is_none_or(|left| at < left));
            never_steered += u32::from(steered.is_none());
            millis(arrived, steered.or(departure(n)).unwrap()) / 1000.0
        };
        let waits: Vec<_> = churn.arrivals.iter().map(wait).collect();
        let (count, rate) = (waits.len(), waits.len() as f64 / churn.seconds);
        let detail =
            format!("{never_steered} of {count} left unsteered; {rate:.1} came a second for {:.0} s", churn.seconds);
        results.add(format!("{name}: longest wait of any pod"), quantile(waits, 1.0), "s", None, detail);
        let life = |&(n, left): &(u32, Instant)| Some(millis(left, first(cnf, n, Change::Removed)?) / 1000.0);
        let lives: Vec<_> = churn.departures.iter().filter_map(life).collect();
        let detail = format!("median {:.1} s", quantile(lives.clone(), 0.5));
        results.add(format!("{name}: longest life of a stale rule"), quantile(lives, 1.0), "s", None, detail);
        let removals =
            cnf.router().kernel.history.iter().filter(|it| it.change == Change::Removed).copied().collect::<Vec<_>>();
        let left = |address| churn.departures.iter().find(|(n, _)| ip(*n) == address).map(|(_, at)| *at);
        let gaps =
            removals.iter().filter(|it| it.address < ip(VISITOR) && left(it.address).is_none_or(|left| it.at < left));
        results.add(
            format!("{name}: running pods that lost a rule"),
            gaps.count() as f64,
            "",
            Some(0.0),
            String::new(),
        );
    }
}

/// An application of one pod is made and deleted, over and over. Gives the seconds to `In Sync`, and to its end.
fn visits(site: &Site) -> Vec<(f64, f64)> {
    let start = Instant::now();
    let visit = |n| {
        let name = format!("visitor-{n}");
        site.app_with(&name, selecting("visitor"));
        let to_sync = time_until(GIVE_UP, || site.status(&name)["state"] == "In Sync");
        site.delete(&app_path(&name));
        let to_delete = time_until(GIVE_UP, || site.get(&app_path(&name)).is_none());
        sleep(Duration::from_secs(2));
        (to_sync, to_delete)
    };
    (0..).take_while(|_| start.elapsed() < LENGTH).map(visit).collect()
}

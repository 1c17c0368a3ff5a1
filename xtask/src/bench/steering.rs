//! How long a pod waits for its rule: alone, under churn, in a rollout and on a new replica.
//!
//! A time to steer runs from the API server's reply to the write of the pod's address, until the rule is in the kernel.
//! The watch can tell the controller before that reply is read, so a ratio to the floor can come out just under 1.
//! Medians are of 21 pods, each beside a floor of its own, and the p99 under churn is of 500. A rollout replaces 100 pods
//! in one second, and is timed from its last pod event. The CNF is of the uci kind, over TLS, with strongSwan's rule.

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use lab::{
    Cluster, Controller, Replica, Site,
    cnf::{Change, Cnf, Costs, Options},
    ip,
};
use serde_json::json;

use super::{
    Results,
    baseline::{self, IDLE, millis, moment},
    chart::Point,
    in_parallel, quantile,
};

const FIRST_NEW: u32 = 10_000;
const FLOOR_ADDRESS: u32 = 20_000;
const SAMPLES: u32 = 21;

pub fn as_measured() -> Options {
    Options { floor: 220, costs: Costs::MEASURED, ..Options::default() }
}

/// One application at rest, and pods that wait for their addresses.
struct Rig {
    _controller: Controller,
    cnf: Replica,
    site: Site,
    /// When each departed pod's deletion was sent.
    departures: BTreeMap<Ipv4Addr, Instant>,
}

impl Rig {
    fn start(binary: &Path, members: u32, waiting: u32) -> Self {
        let site = Site::new(Cluster::start(), binary);
        let cnf = site.cnf_with("cnf1", as_measured());
        in_parallel(members, |n| site.pod(&format!("web-{n}"), n));
        in_parallel(waiting, |n| _ = site.pod_without_status(&format!("web-{}", FIRST_NEW + n), 0, json!({})));
        site.app("web");
        let controller = site.controller(&["--check-interval=30s"]);
        cnf.steers(0..members);
        site.reports("web", "InSync");
        sleep(Duration::from_secs(1));
        Self { _controller: controller, cnf, site, departures: BTreeMap::new() }
    }

    /// Returns when the API server confirmed the address.
    fn arrive(&self, n: u32) -> Instant {
        self.site.pod_status(&format!("web-{n}"), json!({"phase": "Running", "podIP": ip(n)}));
        Instant::now()
    }

    fn depart(&mut self, n: u32) {
        self.departures.insert(ip(n), Instant::now());
        self.site.delete_pod(&format!("web-{n}"));
    }

    fn floor(&self) -> f64 {
        quantile((0..5).map(|_| baseline::floor(&self.cnf, FLOOR_ADDRESS..FLOOR_ADDRESS + 1)).collect(), 0.5)
    }

    fn wait_of(&self, n: u32, since: Instant) -> f64 {
        millis(since, moment(&self.cnf, ip(n), Change::Steered))
    }

    fn report_gaps(&self, run: &str, results: &mut Results) {
        let history = self.cnf.router().kernel.history.clone();
        let was_running =
            |address, at| address != ip(FLOOR_ADDRESS) && self.departures.get(&address).is_none_or(|&left| left > at);
        let gaps =
            history.iter().enumerate().filter(|(_, it)| it.change != Change::Steered && was_running(it.address, it.at));
        let length = |(position, lost): (usize, &lab::cnf::Transition)| {
            millis(
                lost.at,
                history[position + 1..]
                    .iter()
                    .find(|it| it.address == lost.address)
                    .map_or_else(Instant::now, |it| it.at),
            )
        };
        results.add(
            format!("Running pods with no rule, {run}"),
            gaps.map(length).fold(0.0, |a, b| a + b),
            "ms",
            Some(0.0),
            String::new(),
        );
    }
}

impl Rig {
    /// The medians of the floor and of a new pod's wait, taken in turn.
    fn sample(&self, pods: std::ops::Range<u32>) -> (f64, f64) {
        let sample = |n| {
            let floor = baseline::floor(&self.cnf, FLOOR_ADDRESS..FLOOR_ADDRESS + 1);
            sleep(IDLE);
            let wait = self.wait_of(n, self.arrive(n));
            // Lets the status be written, so that the next floor is taken on a quiet machine.
            sleep(Duration::from_millis(300));
            (floor, wait)
        };
        let (floors, waits) = pods.map(sample).unzip();
        (quantile(floors, 0.5), quantile(waits, 0.5))
    }
}

pub fn beside_routes(binary: &Path, results: &mut Results) {
    const ROUTES: u32 = 64;
    let rig = Rig::start(binary, 10, 2 * SAMPLES);
    let (_, without) = rig.sample(FIRST_NEW..FIRST_NEW + SAMPLES);
    let start = Instant::now();
    (0..ROUTES)
        .for_each(|n| rig.site.route(&format!("route-{n}"), json!({"destinations": [format!("172.16.{n}.0/24")]})));
    (0..ROUTES).for_each(|n| _ = rig.site.route_reports(&format!("route-{n}"), "InSync"));
    results.add(
        format!("{ROUTES} declared routes are In Sync"),
        start.elapsed().as_secs_f64(),
        "s",
        None,
        String::new(),
    );
    sleep(Duration::from_secs(1));
    let (_, beside) = rig.sample(FIRST_NEW + SAMPLES..FIRST_NEW + 2 * SAMPLES);
    let detail = format!("{beside:.1} ms; without {without:.1} ms");
    results.add(
        format!("Time to steer beside {ROUTES} declared routes, median"),
        beside / without,
        "x without",
        Some(1.1),
        detail,
    );
}

pub fn steer(binary: &Path, members: u32, results: &mut Results) -> Point {
    let rig = Rig::start(binary, members, SAMPLES);
    let (floor, ours) = rig.sample(FIRST_NEW..FIRST_NEW + SAMPLES);
    let detail = format!("{ours:.1} ms; floor {floor:.1} ms");
    results.add(format!("Time to steer among {members}, median"), ours / floor, "x floor", Some(1.2), detail);
    rig.report_gaps(&format!("among {members}"), results);
    if members == 1000 {
        catch_up(&rig, members + SAMPLES, results);
    }
    drop(rig);
    let upstream = baseline::upstreams_method(as_measured(), members);
    let detail = format!("{:.0} ms; each running pod has no rule for {:.0} ms", upstream.time_to_steer, upstream.gap);
    results.add(
        format!("Baseline (upstream's method) among {members}"),
        upstream.time_to_steer / floor,
        "x floor",
        None,
        detail,
    );
    Point { members, floor, ours, baseline: upstream.time_to_steer }
}

fn catch_up(rig: &Rig, addresses: u32, results: &mut Results) {
    let one_post = baseline::floor(&Cnf::start(as_measured()), 0..addresses);
    let (start, replica) = (Instant::now(), rig.site.replica("cnf1", as_measured()));
    let last = rig.cnf.steered().into_iter().map(|address| moment(&replica, address, Change::Steered)).max().unwrap();
    let detail = format!("{:.0} ms; one POST {one_post:.0} ms", millis(start, last));
    results.add(
        format!("A new replica catches up on {addresses}"),
        millis(start, last) / one_post,
        "x one POST",
        Some(1.5),
        detail,
    );
}

pub fn churn(binary: &Path, results: &mut Results) {
    const MEMBERS: u32 = 1000;
    const REPLACED: u32 = 500;
    let (mut rig, mut random) = (Rig::start(binary, MEMBERS, REPLACED), fastrand::Rng::with_seed(1));
    let (floor, mut live, start) = (rig.floor(), Vec::from_iter(0..MEMBERS), Instant::now());
    let mut arrivals = Vec::new();
    for n in 0..REPLACED {
        // The old pod goes at a random moment before the new one comes, so that some arrivals meet its removal.
        let due = start + Duration::from_millis(200) * (n + 1);
        sleep((due - Duration::from_millis(random.u64(..200))).saturating_duration_since(Instant::now()));
        rig.depart(live.swap_remove(random.usize(..live.len())));
        sleep(due.saturating_duration_since(Instant::now()));
        arrivals.push((FIRST_NEW + n, rig.arrive(FIRST_NEW + n)));
        live.push(FIRST_NEW + n);
    }
    rig.cnf.steers(live);
    let history = rig.cnf.router().kernel.history.clone();
    let first_rule = |n| history.iter().find(|it| it.address == ip(n)).map(|it| it.at);
    let waits: Vec<_> =
        arrivals.into_iter().map(|(n, at)| first_rule(n).map_or(f64::INFINITY, |rule| millis(at, rule))).collect();
    let (p99, median) = (quantile(waits.clone(), 0.99), quantile(waits, 0.5));
    let detail = format!("{p99:.1} ms; median {median:.1} ms; floor {floor:.1} ms before, {:.1} ms after", rig.floor());
    results.add("Time to steer, p99, 5 of 1000 replaced a second", p99 / floor, "x floor", Some(5.0), detail);
    let stale = rig.departures.iter().map(|(&address, &at)| millis(at, moment(&rig.cnf, address, Change::Removed)));
    results.add("Time to remove a rule, p99, in that run", quantile(stale.collect(), 0.99), "ms", None, String::new());
    rig.report_gaps("under churn", results);
}

pub fn rollout(binary: &Path, members: u32, results: &mut Results) {
    let mut rig = Rig::start(binary, members, 100);
    let (floor, mut old) = (rig.floor(), Vec::from_iter(0..members));
    fastrand::Rng::with_seed(1).shuffle(&mut old);
    let start = Instant::now();
    for (n, &leaving) in (0..100).zip(&old) {
        sleep((start + Duration::from_millis(10) * n).saturating_duration_since(Instant::now()));
        rig.depart(leaving);
        rig.arrive(FIRST_NEW + n);
    }
    let end = Instant::now();
    let steered = (0..100).map(|n| rig.wait_of(FIRST_NEW + n, end)).fold(0.0, f64::max);
    let cleared = old[..100].iter().map(|&n| millis(end, moment(&rig.cnf, ip(n), Change::Removed))).fold(0.0, f64::max);
    let detail = |wait: f64| format!("{wait:.0} ms; floor {floor:.1} ms; the events took {:.0} ms", millis(start, end));
    results.add(
        format!("Rollout of 100 among {members}: all steered"),
        steered / floor,
        "x floor",
        Some(10.0),
        detail(steered),
    );
    results.add(
        format!("Rollout of 100 among {members}: old rules gone"),
        cleared / floor,
        "x floor",
        Some(150.0),
        detail(cleared),
    );
    rig.report_gaps(&format!("in the rollout among {members}"), results);
}

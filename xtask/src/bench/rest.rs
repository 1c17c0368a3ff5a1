//! What the controller asks of a CNF and of the cluster while nothing changes.

use std::{path::Path, thread::sleep, time::Duration};

use lab::{
    Cluster, Site,
    cluster::APPLICATIONS,
    cnf::{LISTS, ROUTES},
};

use super::{Results, in_parallel};

const CHECK_INTERVAL: Duration = Duration::from_secs(6);
const CHECKS: u32 = 4;

pub fn run(binary: &Path, results: &mut Results) {
    let site = Site::new(Cluster::start(), binary);
    let cnf = site.cnf("cnf1");
    in_parallel(100, |n| site.pod(&format!("web-{n}"), n));
    site.app("web");
    let _controller = site.controller(&[&format!("--check-interval={}s", CHECK_INTERVAL.as_secs())]);
    site.reports("web", "InSync");
    // What follows the first writes is not rest yet.
    sleep(CHECK_INTERVAL * 3 / 2);

    let versions = || {
        let lists = [site.get(APPLICATIONS).unwrap()["items"].take(), site.events()];
        let objects = lists.iter().flat_map(|list| list.as_array().unwrap());
        objects.map(|object| object["metadata"]["resourceVersion"].to_string()).collect::<Vec<_>>()
    };
    let (before, length) = (versions(), CHECK_INTERVAL * CHECKS);
    cnf.take_requests();
    sleep(length);
    let (reads, writes): (Vec<_>, Vec<_>) = cnf.take_requests().into_iter().partition(|it| it.method == "GET");
    let changed = versions().iter().filter(|version| !before.contains(version)).count();
    let detail = format!("to the CNF, status or Events, in {length:?}");
    results.add("Writes at rest", (writes.len() + changed) as f64, "", Some(0.0), detail);

    // Only a check reads the lists, and only a pulse the routes.
    let [checks, pulses] = [LISTS, ROUTES].map(|path| reads.iter().filter(|read| read.path == path).count());
    assert!(checks > 0 && pulses > 0, "{checks} checks and {pulses} pulses");
    let (each, detail) = ((reads.len() - pulses) as f64 / checks as f64, format!("in {checks} checks"));
    results.add("Reads of a replica at rest, for each check", each, "", Some(4.0), detail);
    let rate = pulses as f64 * 60.0 / length.as_secs_f64();
    results.add("Reads of a replica at rest, between checks", rate, "a minute", None, "each lists the routes".into());
}

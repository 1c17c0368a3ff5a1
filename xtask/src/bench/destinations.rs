//! What ranges cost: each is a rule, and so a write, for every pod.
//!
//! A write is one POST of such a rule on an open and idle connection, until its reply. Medians are of 11 pods. A catch-up
//! runs from the creation of the replica's pod to its last rule.

use std::{
    ops::Range,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use lab::{Cluster, Site, cnf::Cnf, ip, until};
use serde_json::json;

use super::{
    Results,
    baseline::{self, IDLE, millis},
    in_parallel, quantile,
    steering::as_measured,
};

const SAMPLES: u32 = 11;

pub fn run(binary: &Path, results: &mut Results) {
    for (ranges, members) in [(4, 89), (16, 1)] {
        let site = Site::new(Cluster::start(), binary);
        let cnf = site.cnf_with("cnf1", as_measured());
        let (new, all) = (members..members + SAMPLES, 0..members + SAMPLES);
        in_parallel(members, |n| site.pod(&format!("web-{n}"), n));
        new.clone().for_each(|n| _ = site.pod_without_status(&format!("web-{n}"), n, json!({})));
        let destinations = Vec::from_iter((0..ranges).map(|n| format!("10.{}.0.0/16", 2 * n)));
        site.app_with("web", json!({"spec": {"destinations": destinations}}));
        let _controller = site.controller(&["--check-interval=30s"]);
        last_rule(&cnf, 0..members, ranges);
        site.reports("web", "InSync");

        let sample = |n| {
            // Lets the status be written, so that the write is timed on a quiet machine.
            sleep(Duration::from_millis(500));
            let write = baseline::one_rule(&cnf);
            sleep(IDLE);
            site.pod_status(&format!("web-{n}"), json!({"phase": "Running", "podIP": ip(n)}));
            (write, millis(Instant::now(), last_rule(&cnf, n..n + 1, ranges)))
        };
        let (writes, waits) = new.map(sample).unzip();
        let (write, wait) = (quantile(writes, 0.5), quantile(waits, 0.5));
        let (ratio, detail) = (wait / (write * ranges as f64), format!("{wait:.0} ms; one write {write:.1} ms"));
        results.add(
            format!("Time to steer a pod with {ranges} rules, median"),
            ratio,
            "x that many writes",
            Some(1.2),
            detail,
        );

        let (start, replica) = (Instant::now(), site.replica("cnf1", as_measured()));
        let (took, rules) = (millis(start, last_rule(&replica, all.clone(), ranges)), all.len() * ranges);
        let measure = format!("A new replica catches up on {} pods with {ranges} destinations", all.len());
        results.add(
            measure,
            took / 1000.0,
            "s",
            None,
            format!("{:.1} ms for each of {rules} rules", took / rules as f64),
        );
    }
}

/// Waits until each of these pods has all its rules, and says when the last came.
fn last_rule(cnf: &Cnf, pods: Range<u32>, rules: usize) -> Instant {
    until("the pods have their rules", || pods.clone().all(|n| cnf.router().kernel.rules_of(ip(n)).count() == rules));
    let addresses = ip(pods.start)..ip(pods.end);
    cnf.router().kernel.edits.iter().rfind(|edit| addresses.contains(&edit.rule.source.addr())).unwrap().at
}

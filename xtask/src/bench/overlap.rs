//! Processor time when many applications select the same pods.

use std::{
    path::Path,
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use lab::{
    Controller, Program,
    cnf::{Cnf, Options},
    manifest_of_app,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    Results,
    feed::{Feed, Kind},
    scale::{KUBECONFIG, kinds, member},
};

const PATIENCE: Duration = Duration::from_secs(300);

/// One CNF, and applications that all select every member.
struct Overlap {
    controller: Controller,
    feed: Arc<Feed>,
    cnfs: Arc<Vec<Cnf>>,
    _folder: TempDir,
}

impl Overlap {
    fn start(binary: &Path, pods: u32, applications: u32, destinations: fn(u32) -> Value) -> Self {
        let application = move |n| {
            let metadata =
                json!({"uid": format!("{n:036}"), "generation": 1, "finalizers": ["sdewan.akraino.org/steering"]});
            let selector = json!({"matchLabels": {"app": "app-0"}});
            let spec = json!({"cnfPurpose": "cnf0", "podSelector": selector, "destinations": destinations(n)});
            manifest_of_app(&format!("team-0/app-{n}"), &json!({"metadata": metadata, "spec": spec}))
        };
        let cnfs = Arc::new(vec![Cnf::start(Options { floor: 220, ..Options::default() })]);
        let usual = kinds(pods, 1, member, cnfs.clone()).into_iter().filter(|(name, _)| *name != "sdewanapplications");
        let folder = tempfile::tempdir().unwrap();
        let kubeconfig = folder.path().join(KUBECONFIG);
        let feed =
            Feed::serve(usual.chain([("sdewanapplications", Kind::new(applications, application))]), &kubeconfig);
        let controller = Controller::start(Program::new(binary).env("KUBECONFIG", kubeconfig), &["run"], folder.path());
        Self { controller, feed, cnfs, _folder: folder }
    }

    /// Waits until the metrics have these samples. It asks seldom, since a scrape costs processor time too.
    fn until(&self, samples: &[&str]) {
        let start = Instant::now();
        loop {
            sleep(Duration::from_secs(1));
            let metrics = self.controller.metrics();
            if samples.iter().all(|sample| metrics.lines().any(|line| line == *sample)) {
                return;
            }
            assert!(start.elapsed() < PATIENCE, "the metrics never said {samples:?}");
        }
    }
}

pub fn run(binary: &Path, results: &mut Results) {
    one_pod_in_many_applications(binary, results);
    let site = Overlap::start(binary, 1500, 500, |_| Value::Null);
    site.until(&[r#"sdewan_applications{reason="InSync"} 500"#, "sdewan_held_pods 0"]);
    assert_eq!(site.cnfs[0].steered().len(), 1500);
    let (seconds, detail) = (site.controller.process.cpu_time(), "until all are In Sync and every gate is open");
    results.add("CPU to start 500 applications over the same 1,500 pods", seconds, "s", Some(5.0), detail.into());
}

fn one_pod_in_many_applications(binary: &Path, results: &mut Results) {
    // No two ranges touch, so none is merged with another.
    let ranges = |application: u32| (0..64).map(|n| format!("11.{application}.{}.0/24", 2 * n)).collect();
    let site = Overlap::start(binary, 0, 100, ranges);
    site.until(&[r#"sdewan_applications{reason="InSync"} 100"#]);
    site.cnfs[0].stop();
    let before = site.controller.process.cpu_time();
    site.feed.publish("pods", "ADDED", member(1, 1));
    site.until(&[
        r#"sdewan_wanted_addresses{cnf="default/cnf0"} 1"#,
        r#"sdewan_applications{reason="Unreachable"} 100"#,
    ]);
    let (seconds, detail) = (site.controller.process.cpu_time() - before, "the replica is down, so no rule is written");
    results.add("CPU for one pod in 100 applications of 64 ranges", seconds, "s", Some(1.0), detail.into());
}

//! Memory and processor time as the cluster grows, and what is done at rest.

use std::{path::Path, sync::Arc, thread::sleep, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use lab::{
    Cluster, Controller, Program, Site,
    cnf::{Cnf, KERNEL, Options},
    manifest_of_app, manifest_of_pod,
};
use serde_json::{Value, json};

use super::{
    Results,
    feed::{Feed, Kind},
    in_parallel,
};

const NAMESPACES: u32 = 100;
/// Keeps each CNF at a size that the real one can serve.
const APPLICATIONS_PER_CNF: u32 = 100;

/// A pod of a Deployment, with the bulk that real ones have.
fn bulk(app: u32) -> Value {
    let env = Value::from_iter((0..30).map(|n| json!({"name": format!("SETTING_{n}"), "value": "x".repeat(30)})));
    let labels =
        json!({"app": format!("app-{app}"), "tier": "web", "pod-template-hash": format!("{:010x}", app * 7919)});
    json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "example/app:1", "env": env}]}})
}

pub fn memory_and_rest(binary: &Path, results: &mut Results) {
    let site = Site::new(Cluster::start(), binary);
    let cnf = site.cnf("cnf1");
    site.app_with("web", json!({"spec": {"podSelector": {"matchLabels": {"app": "app-0"}}}}));
    let peak = |members| {
        let controller = site.controller(&["--check-interval=1s"]);
        cnf.steers(0..members);
        site.reports("web", "InSync");
        cnf.rests();
        (controller.process.peak_memory().unwrap(), controller)
    };
    results.add("Peak RSS, idle", peak(0).0, "MiB", Some(16.0), "one CNF, one application".into());
    in_parallel(10_000, |n| site.pod_with(&format!("pod-{n}"), n, bulk(if n < 1000 { 0 } else { n / 20 })));
    let (memory, _controller) = peak(1000);
    results.add("Peak RSS, 10,000 pods", memory, "MiB", Some(24.0), "1,000 of them members".into());

    const CHECKS: u32 = 20;
    let versions = || {
        let lists =
            [lab::cluster::APPLICATIONS, "/api/v1/namespaces/default/events"].map(|path| site.get(path).unwrap());
        let objects = lists.iter().flat_map(|list| list["items"].as_array().unwrap());
        objects.map(|object| object["metadata"]["resourceVersion"].to_string()).collect::<Vec<_>>()
    };
    let before = versions();
    cnf.take_requests();
    sleep(Duration::from_secs(CHECKS.into()));
    let (writes, reads): (Vec<_>, Vec<_>) =
        cnf.take_requests().into_iter().partition(|request| request.method != "GET");
    let changed = versions().iter().filter(|version| !before.contains(version)).count();
    let detail = format!("to the CNF, status or Events, in {CHECKS} checks");
    results.add("Writes at rest", (writes.len() + changed) as f64, "writes", Some(0.0), detail);
    results.add("CNF reads at rest", reads.len() as f64 / f64::from(CHECKS), "a check", Some(4.0), String::new());
}

struct Cost {
    micros_per_event: f64,
    peak_memory: f64,
    peak_memory_after_restart: f64,
}

pub fn synthetic(binary: &Path, results: &mut Results) {
    let (small, large) = (on_feed(binary, 1000, 10), on_feed(binary, 150_000, 5000));
    let detail = "synthetic feed; all of them members, of 5,000 applications on 50 CNFs";
    results.add("Peak RSS, 150,000 pods, filling the CNFs", large.peak_memory, "MiB", Some(100.0), detail.into());
    let (memory, detail) = (large.peak_memory_after_restart, "the same; every CNF is read at once, and at two checks");
    results.add("Peak RSS, 150,000 pods, after a restart", memory, "MiB", Some(100.0), detail.into());
    let detail = format!("synthetic feed; {:.0} us, then {:.0} us", small.micros_per_event, large.micros_per_event);
    let growth = large.micros_per_event / small.micros_per_event;
    results.add("CPU for a pod event, from 1,000 pods to 150,000", growth, "x", Some(2.0), detail);
}

fn member(n: u32, applications: u32) -> Value {
    let app = n % applications;
    manifest_of_pod(&format!("team-{}/app-{app}-7d9f8b6c54-{n:06}", app % NAMESPACES), n, &bulk(app))
}

fn replica(n: u32, cnf: &Cnf) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("cnf{n}-a"), "uid": "1", "controller": true});
    let labels = json!({"sdewanPurpose": format!("cnf{n}"), "cnf-account-secret": "both", "cnf-cert-secret": "both"});
    let changes = json!({
        "metadata": {"uid": n.to_string(), "labels": labels, "ownerReferences": [owner]},
        "status": {"podIP": cnf.address(), "conditions": [{"type": "Ready", "status": "True"}]},
    });
    manifest_of_pod(&format!("cnf{n}-a-0"), 0, &changes)
}

fn kinds(pods: u32, applications: u32, cnfs: Arc<Vec<Cnf>>) -> [(&'static str, Kind); 6] {
    let (count, options) = (cnfs.len() as u32, Options::default());
    let crd: Value = serde_saphyr::from_str(include_str!("../../../crds/sdewanapplications.yaml")).unwrap();
    let data = json!({"password": BASE64_STANDARD.encode(options.password), "ca.crt": BASE64_STANDARD.encode(options.certificate.unwrap().ca)});
    let application = |n| {
        let spec = json!({"cnfPurpose": format!("cnf{}", n / APPLICATIONS_PER_CNF), "podSelector": {"matchLabels": {"app": format!("app-{n}"), "tier": "web"}}});
        let metadata =
            json!({"uid": format!("{n:036}"), "generation": 1, "finalizers": ["sdewan.akraino.org/steering"]});
        manifest_of_app(&format!("team-{}/app-{n}", n % NAMESPACES), &json!({"metadata": metadata, "spec": spec}))
    };
    let deployment = |n| {
        let labels = json!({"sdewanPurpose": format!("cnf{n}")});
        let metadata = json!({"namespace": "default", "name": format!("cnf{n}"), "labels": labels});
        json!({"metadata": metadata, "spec": {"selector": {"matchLabels": labels}, "template": {}}})
    };
    let pod =
        move |n: u32| n.checked_sub(pods).map_or_else(|| member(n, applications), |n| replica(n, &cnfs[n as usize]));
    [
        ("pods", Kind::new(pods + count, pod)),
        ("sdewanapplications", Kind::new(applications, application)),
        ("deployments", Kind::new(count, deployment)),
        ("namespaces", Kind::new(NAMESPACES, |n| json!({"metadata": {"name": format!("team-{n}")}}))),
        ("customresourcedefinitions", Kind::new(1, move |_| crd.clone())),
        ("secrets", Kind::new(1, move |_| json!({"apiVersion": "v1", "kind": "Secret", "data": data}))),
    ]
}

/// The CNFs cost nothing here. Periodic checks are left out of the time: their cost does not depend on events.
fn on_feed(binary: &Path, pods: u32, applications: u32) -> Cost {
    const REPLACED: u32 = 100;
    let folder = tempfile::tempdir().unwrap();
    let start = |_| Cnf::start(Options { floor: 220, ..Options::default() });
    let cnfs: Arc<Vec<_>> = Arc::new((0..applications.div_ceil(APPLICATIONS_PER_CNF)).map(start).collect());
    let kubeconfig = folder.path().join("kubeconfig");
    let feed = Feed::serve(kinds(pods, applications, cnfs.clone()), &kubeconfig);
    let run = |check_interval| {
        let program = Program::new(binary).env("KUBECONFIG", &kubeconfig);
        Controller::start(program, &["run", "--check-interval", check_interval], folder.path())
    };
    let controller = run("1h");
    let steered = || cnfs.iter().map(|cnf| cnf.steered().len()).sum::<usize>();
    let rest = |controller: &Controller| loop {
        let before = (steered(), feed.events("sdewanapplications"));
        sleep(Duration::from_secs(3));
        assert!(controller.process.peak_memory().is_some(), "the controller exited");
        if before == (pods as usize, feed.events("sdewanapplications")) {
            return;
        }
        eprintln!("  {} of {pods} steered", steered());
    };
    rest(&controller);

    // Far enough apart that each event pays for its own CNF write and its own status write.
    let (before, stride) = (controller.process.cpu_time(), pods / REPLACED + 101);
    for step in 0..REPLACED {
        let old = (step * stride) % pods;
        for (change, n) in [("ADDED", pods + old), ("DELETED", old)] {
            feed.publish("pods", change, member(n, applications));
            sleep(Duration::from_millis(if change == "ADDED" { 550 } else { 150 }));
        }
    }
    let micros_per_event = (controller.process.cpu_time() - before) * 1e6 / f64::from(2 * REPLACED);
    rest(&controller);
    let peak_memory = controller.process.peak_memory().unwrap();
    drop(controller);

    cnfs.iter().for_each(|cnf| _ = cnf.take_requests());
    let restarted = run("30s");
    let mut readings = 0;
    while readings < 3 * cnfs.len() {
        sleep(Duration::from_secs(3));
        assert!(restarted.process.peak_memory().is_some(), "the controller exited");
        let requests = cnfs.iter().flat_map(Cnf::take_requests);
        readings += requests.filter(|request| request.path.ends_with(KERNEL)).count();
    }
    rest(&restarted);
    Cost { micros_per_event, peak_memory, peak_memory_after_restart: restarted.process.peak_memory().unwrap() }
}

//! Memory and processor time as the cluster grows.
//!
//! The large sizes use the synthetic `feed`, and each CNF has one replica. An event's processor time includes its CNF
//! write, its status write, and the read of the kernel that follows a write. Events on one CNF share those reads. It
//! leaves out the periodic checks and the load at rest, which do not follow events.

use std::{
    path::Path,
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use lab::{
    Cluster, Controller, Program, Site,
    cnf::{Cnf, LISTS, Options},
    manifest_of_app, manifest_of_pod,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    Results,
    feed::{Feed, Kind},
    in_parallel,
};

pub const KUBECONFIG: &str = "kubeconfig";
const STEERED: &str = "sdewan.akraino.org/steered";
/// For the whole of one synthetic cluster.
const PATIENCE: Duration = Duration::from_secs(1800);
/// The seconds of CPU that a controller at rest stays under, in one `let_it_work`.
const IDLE_CPU: f64 = 0.3;
const NAMESPACES: u32 = 100;
/// Keeps each CNF at a size that the real one can serve.
const APPLICATIONS_PER_CNF: u32 = 100;

fn settings() -> Value {
    Value::from_iter((0..30).map(|n| json!({"name": format!("SETTING_{n}"), "value": "x".repeat(30)})))
}

/// A pod of a Deployment, with the bulk that real ones have.
fn bulk(app: u32, env: Value) -> Value {
    let labels =
        json!({"app": format!("app-{app}"), "tier": "web", "pod-template-hash": format!("{:010x}", app * 7919)});
    json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "example/app:1", "env": env}]}})
}

/// With what the webhook adds to a member.
fn gated(mut pod: Value) -> Value {
    pod["spec"]["readinessGates"] = json!([{"conditionType": STEERED}]);
    pod["spec"]["initContainers"] = json!([{"name": "sdewan-wait", "image": "example/sdewan-sync"}]);
    pod
}

pub fn memory(binary: &Path, results: &mut Results) {
    let site = Site::new(Cluster::start(), binary);
    let cnf = site.cnf("cnf1");
    site.app_with("web", json!({"spec": {"podSelector": {"matchLabels": {"app": "app-0"}}}}));
    let peak = |members| {
        let controller = site.controller(&["--check-interval=1s"]);
        cnf.steers(0..members);
        site.reports("web", "InSync");
        cnf.rests();
        controller.process.peak_memory().unwrap()
    };
    results.add("Peak RSS, idle", peak(0), "MiB", Some(16.0), "one CNF, one application".into());
    let pod = |n| if n < 1000 { gated(bulk(0, settings())) } else { bulk(n / 20, settings()) };
    in_parallel(10_000, |n| site.pod_with(&format!("pod-{n}"), n, pod(n)));
    results.add("Peak RSS, 10,000 pods", peak(1000), "MiB", Some(24.0), "1,000 of them gated members".into());
}

pub fn synthetic(binary: &Path, results: &mut Results) {
    let ([small], _) = FedCluster::start(binary, 1000, 10).fill_and_churn([1]);
    let cluster = FedCluster::start(binary, 150_000, 5000);
    let ([large, spread], memory) = cluster.fill_and_churn([1, 3101]);
    let detail = "synthetic feed; all of them gated members, of 5,000 applications on 50 CNFs";
    results.add("Peak RSS, 150,000 pods, filling the CNFs", memory, "MiB", Some(100.0), detail.into());
    let (memory, detail) = (cluster.memory_after_restart(), "the same; every CNF is read at once, and at two checks");
    results.add("Peak RSS, 150,000 pods, after a restart", memory, "MiB", Some(100.0), detail.into());
    let detail = format!("synthetic feed, each pod on another CNF; {small:.0} us, then {spread:.0} us");
    results.add("CPU for a pod event, from 1,000 pods to 150,000", spread / small, "x", Some(2.0), detail);
    results.add("The same, with all events on one CNF", large / small, "x", Some(2.0), format!("{large:.0} us"));
}

/// One whose gate has been told nothing yet.
pub fn member(n: u32, applications: u32) -> Value {
    let app = n % applications;
    // As long as `settings`, and far quicker to make.
    let env = json!([{"name": "SETTINGS", "value": "x".repeat(1800)}]);
    let mut pod = gated(bulk(app, env));
    pod["metadata"]["uid"] = format!("{n:08x}-0000-4000-8000-000000000000").into();
    manifest_of_pod(&format!("team-{}/app-{app}-7d9f8b6c54-{n:06}", app % NAMESPACES), n, &pod)
}

fn steered_member(n: u32, applications: u32) -> Value {
    let mut pod = member(n, applications);
    let message = "Every ready replica holds the pod's rule.";
    pod["metadata"]["annotations"] = json!({STEERED: lab::ip(n)});
    pod["status"]["conditions"] = json!([{"type": STEERED, "status": "True", "reason": "Steered", "message": message}]);
    pod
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

/// The first pods are the replicas, and the members are numbered on from there.
pub fn kinds(
    pods: u32,
    applications: u32,
    member: fn(u32, u32) -> Value,
    cnfs: Arc<Vec<Cnf>>,
) -> [(&'static str, Kind); 6] {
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
    let pod = move |n: u32| cnfs.get(n as usize).map_or_else(|| member(n, applications), |cnf| replica(n, cnf));
    [
        ("pods", Kind::new(pods + count, pod)),
        ("sdewanapplications", Kind::new(applications, application)),
        ("deployments", Kind::new(count, deployment)),
        ("namespaces", Kind::new(NAMESPACES, |n| json!({"metadata": {"name": format!("team-{n}")}}))),
        ("customresourcedefinitions", Kind::new(1, move |_| crd.clone())),
        ("secrets", Kind::new(1, move |_| json!({"apiVersion": "v1", "kind": "Secret", "data": data}))),
    ]
}

/// The synthetic feed, and CNFs that cost nothing.
struct FedCluster<'a> {
    binary: &'a Path,
    pods: u32,
    applications: u32,
    feed: Arc<Feed>,
    cnfs: Arc<Vec<Cnf>>,
    folder: TempDir,
    started: Instant,
}

impl<'a> FedCluster<'a> {
    fn start(binary: &'a Path, pods: u32, applications: u32) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let start = |_| Cnf::start(Options { floor: 220, ..Options::default() });
        let cnfs: Arc<Vec<_>> = Arc::new((0..applications.div_ceil(APPLICATIONS_PER_CNF)).map(start).collect());
        let feed = Feed::serve(kinds(pods, applications, member, cnfs.clone()), &folder.path().join(KUBECONFIG));
        Self { binary, pods, applications, feed, cnfs, folder, started: Instant::now() }
    }

    fn controller(&self, check_interval: &str) -> Controller {
        let program = Program::new(self.binary).env("KUBECONFIG", self.folder.path().join(KUBECONFIG));
        Controller::start(program, &["run", "--check-interval", check_interval], self.folder.path())
    }

    fn rest(&self, controller: &Controller) {
        let steered = || self.cnfs.iter().map(|cnf| cnf.steered().len()).sum::<usize>();
        let writes = || ["sdewanapplications", "pods"].map(|kind| self.feed.events(kind));
        loop {
            let (before, cpu_before) = ((steered(), writes()), controller.process.cpu_time());
            self.let_it_work(controller);
            // After its last write the controller still looks at each gate once more, and that is no load at rest.
            let is_idle = controller.process.cpu_time() - cpu_before < IDLE_CPU;
            if is_idle && before == (self.pods as usize, writes()) {
                return;
            }
            eprintln!("  {} of {} steered", steered(), self.pods);
        }
    }

    /// Returns the microseconds of CPU for a pod event, with each of these strides between the pods that are replaced,
    /// and the peak memory. Periodic checks are left out, and so is what pulses cost at rest: neither follows events.
    fn fill_and_churn<const N: usize>(&self, strides: [u32; N]) -> ([f64; N], f64) {
        const REPLACED: u32 = 50;
        let controller = self.controller("1h");
        self.rest(&controller);
        let (before, start) = (controller.process.cpu_time(), Instant::now());
        sleep(Duration::from_secs(12));
        let load_at_rest = (controller.process.cpu_time() - before) / start.elapsed().as_secs_f64();

        let micros_per_event = strides.map(|stride| {
            let (before, start) = (controller.process.cpu_time(), Instant::now());
            // Far enough apart that each event pays for its own writes to the CNF, to status and to the gate.
            for old in (1..=REPLACED).map(|step| self.cnfs.len() as u32 + step * stride % self.pods) {
                for (change, n) in [("ADDED", self.pods + old), ("DELETED", old)] {
                    self.feed.publish("pods", change, member(n, self.applications));
                    sleep(Duration::from_millis(if change == "ADDED" { 550 } else { 150 }));
                }
            }
            let for_events = controller.process.cpu_time() - before - load_at_rest * start.elapsed().as_secs_f64();
            assert!(for_events > 0.0, "the load at rest was measured while the controller was at work");
            for_events * 1e6 / f64::from(2 * REPLACED)
        });
        self.rest(&controller);
        (micros_per_event, controller.process.peak_memory().unwrap())
    }

    /// Call once the CNFs are full.
    fn memory_after_restart(mut self) -> f64 {
        let kinds = kinds(self.pods, self.applications, steered_member, self.cnfs.clone());
        self.feed = Feed::serve(kinds, &self.folder.path().join(KUBECONFIG));
        self.cnfs.iter().for_each(|cnf| _ = cnf.take_requests());
        let controller = self.controller("30s");
        let mut readings = 0;
        while readings < 3 * self.cnfs.len() {
            self.let_it_work(&controller);
            let requests = self.cnfs.iter().flat_map(Cnf::take_requests);
            readings += requests.filter(|request| request.path == LISTS).count();
        }
        self.rest(&controller);
        controller.process.peak_memory().unwrap()
    }

    fn let_it_work(&self, controller: &Controller) {
        sleep(Duration::from_secs(3));
        assert!(controller.process.peak_memory().is_some(), "the controller exited");
        assert!(self.started.elapsed() < PATIENCE, "the controller has not come to rest in {PATIENCE:?}");
    }
}

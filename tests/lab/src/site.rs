//! One cluster with its CNFs, and what the kubelet and the Deployment controller would write there.
//!
//! Objects are named `name`, in `default`, or `namespace/name`. A `_with` method merges JSON over the usual manifest.

use std::{
    collections::HashSet,
    ops::Deref,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    Cluster, Controller, Program, Ran,
    cnf::{self, Cnf, Options},
    ip, until, until_it,
};

pub struct Site {
    cluster: Cluster,
    binary: PathBuf,
    namespaces: Mutex<HashSet<String>>,
}

impl Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

/// A simulated CNF with its pod.
pub struct Replica {
    pub cnf: Arc<Cnf>,
    pub pod: String,
    restarts: AtomicU32,
}

impl Deref for Replica {
    type Target = Cnf;

    fn deref(&self) -> &Cnf {
        &self.cnf
    }
}

fn split(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or(("default", name))
}

fn path(api: &str, kind: &str, name: &str) -> String {
    let (namespace, name) = split(name);
    format!("{api}/namespaces/{namespace}/{kind}/{name}")
}

pub fn pod_path(name: &str) -> String {
    path("/api/v1", "pods", name)
}

pub fn app_path(name: &str) -> String {
    path("/apis/batch.sdewan.akraino.org/v1alpha1", "sdewanapplications", name)
}

pub fn route_path(name: &str) -> String {
    path("/apis/batch.sdewan.akraino.org/v1alpha1", "sdewanroutes", name)
}

fn merged(mut manifest: Value, changes: &Value) -> Value {
    json_patch::merge(&mut manifest, changes);
    manifest
}

/// Running at the nth address, with the label `app=web`.
pub fn manifest_of_pod(name: &str, n: u32, changes: &Value) -> Value {
    let (namespace, name) = split(name);
    let pod = json!({
        "metadata": {"name": name, "namespace": namespace, "labels": {"app": "web"}},
        "spec": {"containers": [{"name": "main", "image": "example/app:1"}]},
        "status": {"phase": "Running", "podIP": ip(n)},
    });
    merged(pod, changes)
}

/// Selects `app=web` in its own namespace, for `cnf1`.
pub fn manifest_of_app(name: &str, changes: &Value) -> Value {
    let (namespace, name) = split(name);
    let application = json!({
        "apiVersion": "batch.sdewan.akraino.org/v1alpha1",
        "kind": "SdewanApplication",
        "metadata": {"name": name, "namespace": namespace, "labels": {"sdewanPurpose": "cnf1"}},
        "spec": {"appNamespace": namespace, "podSelector": {"matchLabels": {"app": "web"}}},
    });
    merged(application, changes)
}

/// The default route of `cnf1`, by `net1`.
pub fn manifest_of_route(name: &str, changes: &Value) -> Value {
    let (namespace, name) = split(name);
    let route = json!({
        "apiVersion": "batch.sdewan.akraino.org/v1alpha1",
        "kind": "SdewanRoute",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"cnfPurpose": "cnf1", "destinations": ["0.0.0.0/0"], "device": "net1", "gateway": "198.51.100.1"},
    });
    merged(route, changes)
}

pub fn running_container(name: &str, ready: bool, restarts: u32) -> Value {
    json!({"name": name, "image": name, "imageID": "", "ready": ready, "restartCount": restarts, "state": {"running": {}}})
}

impl Site {
    pub fn new(cluster: Cluster, binary: impl Into<PathBuf>) -> Self {
        Self { cluster, binary: binary.into(), namespaces: Mutex::default() }
    }

    pub fn binary(&self) -> Program {
        cnf::with_lab_ports(self.program(&self.binary))
    }

    pub fn cli(&self, arguments: &[&str]) -> Ran {
        self.binary().run(arguments)
    }

    /// Checks its replicas several times a second, unless `flags` say otherwise.
    pub fn controller(&self, flags: &[&str]) -> Controller {
        self.controller_as(self.binary(), flags)
    }

    pub fn controller_as(&self, program: Program, flags: &[&str]) -> Controller {
        Controller::start(
            program.env("SDEWAN_SYNC_CHECK_INTERVAL", "300ms"),
            &[&["run"], flags].concat(),
            &self.file(""),
        )
    }

    pub fn namespace(&self, name: &str) {
        let mut known = self.namespaces.lock();
        if known.insert(name.into()) {
            let (status, _) =
                self.request(Method::POST, "/api/v1/namespaces", Some(&json!({"metadata": {"name": name}})));
            assert!(matches!(status, 201 | 409));
        }
    }

    #[track_caller]
    fn create(&self, path: &str, manifest: Value) -> Value {
        self.namespace(manifest["metadata"]["namespace"].as_str().unwrap());
        self.post(path.rsplit_once('/').unwrap().0, manifest)
    }

    pub fn pod(&self, name: &str, n: u32) {
        self.pod_with(name, n, json!({}));
    }

    pub fn pod_with(&self, name: &str, n: u32, changes: Value) {
        let status = self.pod_without_status(name, n, changes);
        self.pod_status(name, status);
    }

    /// Returns the status that the kubelet would report next.
    pub fn pod_without_status(&self, name: &str, n: u32, changes: Value) -> Value {
        let mut manifest = manifest_of_pod(name, n, &changes);
        let status = manifest["status"].take();
        self.create(&pod_path(name), manifest);
        status
    }

    pub fn pod_status(&self, name: &str, mut status: Value) {
        if status["podIP"].is_string() && status["podIPs"].is_null() {
            status["podIPs"] = json!([{"ip": status["podIP"]}]);
        }
        self.patch(&format!("{}/status", pod_path(name)), json!({"status": status}));
    }

    pub fn label_pod(&self, name: &str, labels: Value) {
        self.patch(&pod_path(name), json!({"metadata": {"labels": labels}}));
    }

    pub fn delete_pod(&self, name: &str) {
        self.delete(&format!("{}?gracePeriodSeconds=0", pod_path(name)));
    }

    /// Deletes the pod, which a finalizer then holds in the API until [`Self::stop_lingering`].
    pub fn linger(&self, name: &str) {
        self.patch(&pod_path(name), json!({"metadata": {"finalizers": ["lab.invalid/linger"]}}));
        self.delete(&pod_path(name));
    }

    pub fn stop_lingering(&self, name: &str) {
        self.patch(&pod_path(name), json!({"metadata": {"finalizers": null}}));
        // A pod on a node still waits out its grace period. Any other is gone already.
        self.request(Method::DELETE, &format!("{}?gracePeriodSeconds=0", pod_path(name)), None);
    }

    /// Makes the node, or merges these labels into those that it has.
    pub fn node(&self, name: &str, labels: Value) {
        let (path, node) = (format!("/api/v1/nodes/{name}"), json!({"metadata": {"name": name, "labels": labels}}));
        if self.get(&path).is_some() {
            self.patch(&path, node)
        } else {
            self.post("/api/v1/nodes", node)
        };
    }

    pub fn app(&self, name: &str) {
        self.app_with(name, json!({}));
    }

    pub fn app_with(&self, name: &str, changes: Value) {
        self.create(&app_path(name), manifest_of_app(name, &changes));
    }

    pub fn route(&self, name: &str, spec: Value) {
        self.create(&route_path(name), manifest_of_route(name, &json!({"spec": spec})));
    }

    /// Waits for the finalizer.
    #[track_caller]
    pub fn delete_route(&self, name: &str) {
        self.delete(&route_path(name));
        until("the route is gone", || self.request(Method::GET, &route_path(name), None).0 == 404);
    }

    /// Waits for the finalizer.
    #[track_caller]
    pub fn delete_app(&self, name: &str) {
        self.delete(&app_path(name));
        self.app_goes(name);
    }

    #[track_caller]
    pub fn app_goes(&self, name: &str) {
        until("the application is gone", || self.request(Method::GET, &app_path(name), None).0 == 404);
    }

    pub fn status(&self, app: &str) -> Value {
        self.get(&app_path(app)).unwrap_or_default()["status"].take()
    }

    /// The controller's Events, by namespace and name. The API server now and then records a Warning of its own.
    pub fn events(&self) -> Value {
        self.get("/api/v1/events?fieldSelector=reportingComponent=sdewan-sync").unwrap()["items"].take()
    }

    /// Waits for this reason in the `Ready` condition, at the present generation. Returns the status.
    #[track_caller]
    pub fn reports(&self, app: &str, reason: &str) -> Value {
        self.status_with_reason(&app_path(app), reason)
    }

    /// The same, of a route.
    #[track_caller]
    pub fn route_reports(&self, route: &str, reason: &str) -> Value {
        self.status_with_reason(&route_path(route), reason)
    }

    #[track_caller]
    fn status_with_reason(&self, path: &str, reason: &str) -> Value {
        let is_it = |object: &Value| {
            object["status"]["conditions"][0]["reason"] == reason
                && object["status"]["observedGeneration"] == object["metadata"]["generation"]
        };
        until_it(&format!("{path} reports {reason}"), || self.get(path).unwrap_or_default(), is_it)["status"].take()
    }

    /// Waits for these words anywhere in the status. Returns the status.
    #[track_caller]
    pub fn status_says(&self, app: &str, words: &str) -> Value {
        until_it(&format!("{app} says {words:?}"), || self.status(app), |status| status.to_string().contains(words))
    }

    pub fn secret(&self, name: &str, key: &str, value: &str) {
        let (path, (namespace, name)) = (path("/api/v1", "secrets", name), split(name));
        let secret =
            json!({"metadata": {"name": name, "namespace": namespace}, "data": {key: BASE64_STANDARD.encode(value)}});
        if self.get(&path).is_some() {
            self.patch(&path, secret)
        } else {
            self.create(&path, secret)
        };
    }

    pub fn cnf(&self, name: &str) -> Replica {
        self.cnf_with(name, Options::default())
    }

    /// A Deployment as upstream's chart makes it, with its name for its purpose, and one ready replica.
    pub fn cnf_with(&self, name: &str, options: Options) -> Replica {
        let (namespace, purpose) = split(name);
        let mut labels = json!({"sdewanPurpose": purpose});
        if let Some(certificate) = &options.certificate {
            self.secret(&format!("{name}-account"), "password", &options.password);
            self.secret(&format!("{name}-cert"), "ca.crt", &certificate.ca);
            labels["cnf-account-secret"] = format!("{purpose}-account").into();
            labels["cnf-cert-secret"] = format!("{purpose}-cert").into();
        }
        let template =
            json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "cnf", "image": "cnf"}]}});
        let deployment = json!({
            "metadata": {"name": purpose, "namespace": namespace, "labels": {"sdewanPurpose": purpose}},
            "spec": {"selector": {"matchLabels": {"sdewanPurpose": purpose}}, "template": template},
        });
        self.create(&path("/apis/apps/v1", "deployments", name), deployment);
        self.replica(name, options)
    }

    /// Each is of a ReplicaSet of its own, as in a rollout.
    pub fn replica(&self, deployment: &str, options: Options) -> Replica {
        self.replica_with(deployment, Cnf::start(options), json!({}))
    }

    /// A pod at the address of `cnf`, which may be another replica's. With readiness gates, only its containers are ready.
    pub fn replica_with(&self, deployment: &str, cnf: impl Into<Arc<Cnf>>, changes: Value) -> Replica {
        let template = self.get(&path("/apis/apps/v1", "deployments", deployment)).unwrap()["spec"]["template"].take();
        let (revision, cnf) = (format!("{:05x}", fastrand::u32(..1 << 20)), cnf.into());
        let replica_set = format!("{}-{revision}", split(deployment).1);
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": replica_set, "uid": revision, "controller": true});
        let mut pod =
            merged(template, &json!({"metadata": {"ownerReferences": [owner]}, "status": {"podIP": cnf.address()}}));
        pod["metadata"]["labels"]["app"] = Value::Null;
        let replica = Replica { cnf, pod: format!("{deployment}-{revision}-0"), restarts: AtomicU32::new(0) };
        self.pod_with(&replica.pod, 0, merged(pod, &changes));
        self.set_readiness(&replica, true, changes["spec"]["readinessGates"].is_null());
        replica
    }

    pub fn set_ready(&self, replica: &Replica, ready: bool) {
        self.set_readiness(replica, ready, ready);
    }

    /// Writes `ContainersReady` and `Ready`, and leaves the pod's other conditions as they are.
    pub fn set_readiness(&self, replica: &Replica, containers_ready: bool, ready: bool) {
        let container = running_container("cnf", containers_ready, replica.restarts.load(Relaxed));
        let conditions = [("Ready", ready), ("ContainersReady", containers_ready)]
            .map(|(kind, holds)| json!({"type": kind, "status": if holds { "True" } else { "False" }}));
        let status = json!({"status": {"conditions": conditions, "containerStatuses": [container]}});
        self.patch_strategically(&format!("{}/status", pod_path(&replica.pod)), status);
    }

    /// The API opens before start-up ends, so what is written during `start_up` is flushed as well.
    pub fn restart_container(&self, replica: &Replica, start_up: impl FnOnce()) {
        replica.stop();
        replica.router().lose_records();
        replica.router().kernel.flush(..);
        replica.expire_sessions();
        // A real container takes longer to listen than the kubelet takes to report it.
        replica.restarts.fetch_add(1, Relaxed);
        self.set_ready(replica, false);
        replica.resume();
        start_up();
        replica.between_writes(|router| router.kernel.flush(..));
        self.set_ready(replica, true);
    }
}

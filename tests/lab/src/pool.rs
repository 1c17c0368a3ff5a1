//! Control planes that tests use in turn, since starting one costs more than most tests do.
//!
//! A test has its control plane to itself. Before the next one gets it, etcd is put back as it was, behind the API
//! server's back, so no finalizer or terminating namespace is in the way. The API server follows through its watches.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{Arc, LazyLock},
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{ControlPlane, block_on};

/// The API server makes and keeps these by itself, some of them only after it has turned ready.
const ITS_OWN: [&str; 12] = [
    "apiregistration.k8s.io/apiservices/v1.",
    "configmaps/kube-system/",
    "flowschemas/",
    "ipaddresses/127.128.0.1",
    "leases/kube-system/apiserver-",
    "masterleases/",
    "namespaces/kube-",
    "prioritylevelconfigurations/",
    "ranges/",
    "servicecidrs/",
    "services/endpoints/default/kubernetes",
    "services/specs/default/kubernetes",
];
const CRDS: &str = "apiextensions.k8s.io/";

static IDLE: Mutex<Vec<Shared>> = Mutex::new(Vec::new());

pub struct Shared {
    pub control_plane: Arc<ControlPlane>,
    has_crd: bool,
    /// etcd's record of each key before any test, with its value and its revision.
    pristine: BTreeMap<String, Value>,
}

/// Where shared control planes keep their files. They outlive every test, so the folder is removed after this process.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
        let folder = crate::target_folder().join(format!("labs/shared-{:08x}", fastrand::u32(..)));
        fs::create_dir_all(&folder).unwrap();
        let mut janitor = Command::new("sh");
        janitor.args(["-c", "read -r _; sleep 1; rm -rf \"$0\""]).arg(&folder).process_group(0);
        (folder, janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    });
    &FOLDER.0
}

impl Shared {
    pub fn new(control_plane: Arc<ControlPlane>, has_crd: bool) -> Self {
        Self { pristine: records(&control_plane, false), control_plane, has_crd }
    }

    /// An idle one, or else a new one. Only two start at once: more would starve each other, and one may come free.
    pub fn take_or_start(has_crd: bool, start: impl FnOnce() -> Self) -> Self {
        static STARTING: [Mutex<()>; 2] = [Mutex::new(()), Mutex::new(())];
        loop {
            if let Some(idle) = Self::take(has_crd) {
                return idle;
            }
            if let Some(_turn) = STARTING.iter().find_map(Mutex::try_lock) {
                return start();
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// An idle one, as it was before any test.
    fn take(has_crd: bool) -> Option<Self> {
        loop {
            let mut idle = IDLE.lock();
            let position = idle.iter().position(|shared| shared.has_crd == has_crd)?;
            let shared = idle.remove(position);
            drop(idle);
            if shared.reset() {
                return Some(shared);
            }
        }
    }

    pub fn give_back(self) {
        if !self.control_plane.is_disturbed() && !std::thread::panicking() {
            IDLE.lock().push(self);
        }
    }

    /// False if our CRD was changed: the API server would go on serving the other schema for a while.
    fn reset(&self) -> bool {
        // The values that a test leaves can be more than etcd puts in one reply.
        let now = records(&self.control_plane, true);
        let is_changed = |(key, before): &(&String, &Value)| {
            now.get(*key).is_none_or(|record| record["mod_revision"] != before["mod_revision"])
        };
        let changed: Vec<_> = self.pristine.iter().filter(is_changed).collect();
        if changed.iter().any(|(key, _)| key.starts_with(CRDS)) {
            return false;
        }
        let is_its_own = |key: &String| ITS_OWN.iter().any(|prefix| key.starts_with(prefix));
        // A CRD goes after its objects, while the API server still watches them.
        let mut added: Vec<_> =
            now.keys().filter(|key| !self.pristine.contains_key(*key) && !is_its_own(key)).collect();
        added.sort_by_key(|key| key.starts_with(CRDS));
        for key in added {
            etcd(&self.control_plane, "deleterange", json!({"key": encoded(key)}));
        }
        for (key, record) in changed.into_iter().filter(|(key, _)| key.starts_with("namespaces/") || !is_its_own(key)) {
            etcd(&self.control_plane, "put", json!({"key": encoded(key), "value": record["value"]}));
        }
        true
    }
}

fn encoded(key: &str) -> String {
    BASE64_STANDARD.encode(format!("/registry/{key}"))
}

fn records(control_plane: &ControlPlane, keys_only: bool) -> BTreeMap<String, Value> {
    let mut reply =
        etcd(control_plane, "range", json!({"key": encoded(""), "range_end": encoded("~"), "keys_only": keys_only}));
    let entry = |pair: &mut Value| {
        let key = String::from_utf8(BASE64_STANDARD.decode(pair["key"].as_str().unwrap()).unwrap()).unwrap();
        (key.trim_start_matches("/registry/").to_owned(), pair.take())
    };
    reply["kvs"].as_array_mut().unwrap().iter_mut().map(entry).collect()
}

fn etcd(control_plane: &ControlPlane, operation: &str, request: Value) -> Value {
    let request = control_plane.client.post(format!("{}/v3/kv/{operation}", control_plane.etcd_url())).json(&request);
    block_on(async { request.send().await?.error_for_status()?.json().await }).unwrap()
}

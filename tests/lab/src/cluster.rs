//! One test's cluster: its control plane, its files, and the requests and programs that act on it.

use std::{
    fs,
    ops::Deref,
    path::{Path, PathBuf},
    sync::Arc,
};

use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    ControlPlane, Program, Ran, block_on,
    pool::{self, Shared},
    tools::tool,
    until,
};

pub const APPLICATIONS: &str = "/apis/batch.sdewan.akraino.org/v1alpha1/sdewanapplications";
pub const CRD: &str =
    "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/sdewanapplications.batch.sdewan.akraino.org";
pub const ADMIN_TOKEN: &str = "lab-admin";
/// Who the methods here act as, so that a webhook can tell their writes from the product's. It is also the token.
pub(crate) const LAB_USER: &str = "lab-fixture";

pub struct Cluster {
    control_plane: Arc<ControlPlane>,
    shared: Option<Shared>,
    folder: TempDir,
}

impl Deref for Cluster {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        &self.control_plane
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if let Some(shared) = self.shared.take() {
            shared.give_back();
        }
    }
}

fn labs() -> PathBuf {
    let labs = crate::target_folder().join("labs");
    fs::create_dir_all(&labs).unwrap();
    labs
}

impl Cluster {
    /// On a new control plane, as a measurement needs.
    pub fn start() -> Self {
        let cluster = Self::on(Arc::new(ControlPlane::start(&labs())));
        cluster.install_crd();
        cluster
    }

    /// On a control plane that earlier tests may have used. It holds nothing of theirs.
    pub fn shared() -> Self {
        Self::from_pool(true)
    }

    pub fn shared_without_crd() -> Self {
        Self::from_pool(false)
    }

    fn from_pool(has_crd: bool) -> Self {
        let shared = Shared::take_or_start(has_crd, || {
            let cluster = Self::on(Arc::new(ControlPlane::start(pool::folder())));
            if has_crd {
                cluster.install_crd();
                until("the CRD has settled", || cluster.get(CRD).is_some_and(|crd| is_established(&crd)));
            }
            Shared::new(cluster.control_plane.clone(), has_crd)
        });
        let mut cluster = Self::on(shared.control_plane.clone());
        until("the applications are served only with their CRD", || cluster.get(APPLICATIONS).is_some() == has_crd);
        cluster.shared = Some(shared);
        cluster
    }

    fn on(control_plane: Arc<ControlPlane>) -> Self {
        let folder = tempfile::Builder::new().prefix("lab-").tempdir_in(labs()).unwrap();
        let cluster = Self { control_plane, shared: None, folder };
        fs::copy(cluster.ca_file(), cluster.file("ca.crt")).unwrap();
        write_kubeconfig(&cluster.kubeconfig(), &[cluster.context("lab", ADMIN_TOKEN)]);
        cluster
    }

    pub fn install_crd(&self) {
        self.kubectl(&["apply", "--server-side", "--force-conflicts", "--validate=false", "-f", "crds"]).succeeds();
        self.serves_applications();
    }

    pub fn serves_applications(&self) {
        let routes = APPLICATIONS.replace("sdewanapplications", "sdewanroutes");
        until("applications and routes are served", || self.get(APPLICATIONS).and(self.get(&routes)).is_some());
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.file("kubeconfig")
    }

    pub fn context(&self, name: &str, token: &str) -> Context {
        let cluster = json!({"server": self.url(), "certificate-authority": self.file("ca.crt")});
        Context { name: name.into(), cluster, token: token.into(), namespace: None }
    }

    /// A kubeconfig for a ServiceAccount.
    pub fn kubeconfig_of(&self, namespace: &str, account: &str) -> PathBuf {
        let request = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let (token, path) = (self.post(&request, json!({"spec": {}})), self.file(&format!("{account}.kubeconfig")));
        write_kubeconfig(&path, &[self.context("lab", token["status"]["token"].as_str().unwrap())]);
        path
    }

    /// Runs in the project's root.
    pub fn kubectl(&self, arguments: &[&str]) -> Ran {
        self.program(tool("kubectl")).run(arguments)
    }

    pub fn helm(&self, arguments: &[&str]) -> Ran {
        self.program(tool("helm")).run(arguments)
    }

    pub fn program(&self, path: impl Into<PathBuf>) -> Program {
        Program::new(path).env("KUBECONFIG", self.kubeconfig()).env("HOME", self.folder.path())
    }

    /// Status 0 stands for no answer.
    pub fn request(&self, method: Method, path: &str, body: Option<&Value>) -> (u16, Value) {
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        self.send(method, path, kind, body)
    }

    fn send(&self, method: Method, path: &str, kind: &str, body: Option<&Value>) -> (u16, Value) {
        let request = self.client.request(method, self.url() + path).bearer_auth(LAB_USER).header("Content-Type", kind);
        let reply = block_on(async {
            let reply = request.body(body.map(Value::to_string).unwrap_or_default()).send().await?;
            reqwest::Result::Ok((reply.status().as_u16(), reply.bytes().await?))
        });
        reply.map_or((0, Value::Null), |(status, body)| (status, serde_json::from_slice(&body).unwrap_or_default()))
    }

    #[track_caller]
    fn must(&self, method: Method, path: &str, body: Option<&Value>) -> Value {
        let (status, reply) = self.request(method.clone(), path, body);
        assert!((200..300).contains(&status), "{method} {path}: {status} {}", reply["message"]);
        reply
    }

    pub fn get(&self, path: &str) -> Option<Value> {
        let (status, reply) = self.request(Method::GET, path, None);
        (status == 200).then_some(reply)
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        self.must(Method::POST, path, Some(&body))
    }

    #[track_caller]
    pub fn patch(&self, path: &str, body: Value) -> Value {
        self.must(Method::PATCH, path, Some(&body))
    }

    /// Merges lists by their keys, as the kubelet does with a pod's conditions.
    #[track_caller]
    pub fn patch_strategically(&self, path: &str, body: Value) {
        let (status, reply) = self.send(Method::PATCH, path, "application/strategic-merge-patch+json", Some(&body));
        assert_eq!(status, 200, "PATCH {path}: {}", reply["message"]);
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.must(Method::DELETE, path, None);
    }
}

fn is_established(crd: &Value) -> bool {
    crate::node::has_condition(crd, "Established")
}

pub struct Context {
    pub name: String,
    pub cluster: Value,
    pub token: String,
    pub namespace: Option<String>,
}

/// The first context is the current one.
pub fn write_kubeconfig(path: &Path, contexts: &[Context]) {
    let each = |entry: fn(&Context) -> Value| contexts.iter().map(entry).collect::<Vec<_>>();
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": each(|it| json!({"name": it.name, "cluster": it.cluster})),
        "users": each(|it| json!({"name": it.name, "user": {"token": it.token}})),
        "contexts": each(|it| json!({"name": it.name, "context": {"cluster": it.name, "user": it.name, "namespace": it.namespace}})),
        "current-context": contexts[0].name,
    });
    fs::write(path, kubeconfig.to_string()).unwrap();
}

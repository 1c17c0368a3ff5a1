//! A real etcd and kube-apiserver, with no controllers and no nodes.

use std::{
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::Command,
};

use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Process, Program, Ran, block_on, pki::Certificate, tools::tool, until};

pub const APPLICATIONS: &str = "/apis/batch.sdewan.akraino.org/v1alpha1/sdewanapplications";
pub const CRD: &str =
    "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/sdewanapplications.batch.sdewan.akraino.org";
pub const ADMIN_TOKEN: &str = "lab-admin";
/// Who the methods here act as, so that a webhook can tell their writes from the product's. It is also the token.
pub(crate) const LAB_USER: &str = "lab-fixture";
const API_PORT: u16 = 16443;

pub struct Cluster {
    api: Mutex<Option<Process>>,
    etcd: Mutex<Option<Process>>,
    address: Ipv4Addr,
    client: reqwest::Client,
    folder: TempDir,
}

impl Cluster {
    pub fn start_without_crd() -> Self {
        let (labs, address) = (crate::target_folder().join("labs"), crate::own_address(API_PORT));
        fs::create_dir_all(&labs).unwrap();
        let folder = tempfile::Builder::new().prefix("lab-").tempdir_in(labs).unwrap();
        let (certificate, accounts) = (Certificate::issue(&address.to_string()), rcgen::KeyPair::generate().unwrap());
        for (name, content) in [
            ("ca.crt", &certificate.ca),
            ("tls.crt", &certificate.leaf),
            ("tls.key", &certificate.key),
            ("accounts.key", &accounts.serialize_pem()),
            ("accounts.pub", &accounts.public_key_pem()),
            ("tokens.csv", &format!("{ADMIN_TOKEN},admin,1,system:masters\n{LAB_USER},{LAB_USER},2,system:masters\n")),
        ] {
            fs::write(folder.path().join(name), content).unwrap();
        }
        let cluster = Self {
            api: Mutex::new(None),
            etcd: Mutex::new(None),
            address,
            client: crate::http_client(Some(&certificate.ca)).build().unwrap(),
            folder,
        };
        write_kubeconfig(&cluster.kubeconfig(), &[cluster.context("lab", ADMIN_TOKEN)]);
        cluster.start_etcd();
        cluster.start_api();
        cluster
    }

    pub fn start() -> Self {
        let cluster = Self::start_without_crd();
        cluster.install_crd();
        cluster
    }

    pub fn install_crd(&self) {
        self.kubectl(&["apply", "--server-side", "--force-conflicts", "--validate=false", "-f", "crds"]).succeeds();
        self.serves_applications();
    }

    pub fn serves_applications(&self) {
        until("applications are served", || self.get(APPLICATIONS).is_some());
    }

    fn start_etcd(&self) {
        let (address, mut etcd) = (self.address, Command::new(tool("etcd")));
        etcd.current_dir(&self.folder).args(["--data-dir=etcd", "--unsafe-no-fsync"]);
        etcd.args(
            ["listen-client-urls", "advertise-client-urls"].map(|flag| format!("--{flag}=http://{address}:12379")),
        );
        etcd.arg(format!("--listen-peer-urls=http://{address}:12380"));
        *self.etcd.lock() = Some(Process::spawn(&mut etcd, &self.file("etcd.log")));
    }

    pub fn back_up_etcd(&self) {
        self.copy_while_stopped("etcd", "etcd-backup");
    }

    /// The cluster's version goes back with its content.
    pub fn restore_etcd(&self) {
        self.copy_while_stopped("etcd-backup", "etcd");
    }

    fn copy_while_stopped(&self, from: &str, to: &str) {
        self.stop_api();
        let mut etcd = self.etcd.lock().take().unwrap();
        etcd.signal("TERM");
        etcd.ends();
        let _ = fs::remove_dir_all(self.file(to));
        assert!(Command::new("cp").args(["-R", from, to]).current_dir(&self.folder).status().unwrap().success());
        self.start_etcd();
        self.start_api();
    }

    pub fn start_api(&self) {
        let address = self.address;
        let mut command = Command::new(tool("kube-apiserver"));
        command.current_dir(&self.folder).args([
            &format!("--etcd-servers=http://{address}:12379"),
            &format!("--bind-address={address}"),
            &format!("--advertise-address={address}"),
            &format!("--secure-port={API_PORT}"),
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=accounts.pub",
            "--service-account-signing-key-file=accounts.key",
            "--service-account-issuer=https://lab.invalid",
            "--service-cluster-ip-range=127.128.0.0/24",
            "--disable-admission-plugins=ServiceAccount",
            "--endpoint-reconciler-type=none",
        ]);
        let mut api = Process::spawn(&mut command, &self.file("api.log"));
        until("the API server is ready", || {
            assert!(api.exit_status().is_none(), "{}", fs::read_to_string(self.file("api.log")).unwrap());
            ["/readyz", "/api/v1/namespaces/default"].iter().all(|path| self.get(path).is_some())
        });
        *self.api.lock() = Some(api);
    }

    pub fn stop_api(&self) {
        self.api.lock().take();
    }

    pub fn signal_api(&self, signal: &str) {
        self.api.lock().as_ref().unwrap().signal(signal);
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.file("kubeconfig")
    }

    pub fn url(&self) -> String {
        format!("https://{}:{API_PORT}", self.address)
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

//! The processes of a cluster: a real etcd and kube-apiserver, with no controllers and no nodes.

use std::{
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::{
    Process, block_on,
    cluster::{ADMIN_TOKEN, LAB_USER},
    pki::Certificate,
    tools::tool,
    until,
};

const API_PORT: u16 = 16443;

pub struct ControlPlane {
    api: Mutex<Option<Process>>,
    etcd: Mutex<Option<Process>>,
    address: Ipv4Addr,
    /// Whether the API server has been stopped or signalled, so that no other test may have it.
    is_disturbed: AtomicBool,
    pub(crate) client: reqwest::Client,
    folder: TempDir,
}

impl ControlPlane {
    /// Keeps its files in a folder of its own under `parent`.
    pub(crate) fn start(parent: &Path) -> Self {
        let address = crate::own_address(API_PORT);
        let folder = tempfile::Builder::new().prefix("control-plane-").tempdir_in(parent).unwrap();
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
        let control_plane = Self {
            api: Mutex::new(None),
            etcd: Mutex::new(None),
            address,
            is_disturbed: false.into(),
            client: crate::http_client(Some(&certificate.ca)).build().unwrap(),
            folder,
        };
        control_plane.start_etcd();
        control_plane.start_api();
        control_plane
    }

    pub fn url(&self) -> String {
        format!("https://{}:{API_PORT}", self.address)
    }

    pub(crate) fn etcd_url(&self) -> String {
        format!("http://{}:12379", self.address)
    }

    pub(crate) fn ca_file(&self) -> PathBuf {
        self.own_file("ca.crt")
    }

    pub(crate) fn is_disturbed(&self) -> bool {
        self.is_disturbed.load(Relaxed)
    }

    fn own_file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn start_etcd(&self) {
        let mut etcd = Command::new(tool("etcd"));
        etcd.current_dir(&self.folder).args(["--data-dir=etcd", "--unsafe-no-fsync"]);
        etcd.args(["listen-client-urls", "advertise-client-urls"].map(|flag| format!("--{flag}={}", self.etcd_url())));
        etcd.arg(format!("--listen-peer-urls=http://{}:12380", self.address));
        // A single member has no one to wait for in its election.
        etcd.args(["--heartbeat-interval=20", "--election-timeout=100"]);
        *self.etcd.lock() = Some(Process::spawn(&mut etcd, &self.own_file("etcd.log")));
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
        let _ = fs::remove_dir_all(self.own_file(to));
        assert!(Command::new("cp").args(["-R", from, to]).current_dir(&self.folder).status().unwrap().success());
        self.start_etcd();
        self.start_api();
    }

    pub fn start_api(&self) {
        let address = self.address;
        let mut command = Command::new(tool("kube-apiserver"));
        command.current_dir(&self.folder).args([
            &format!("--etcd-servers={}", self.etcd_url()),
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
        let mut api = Process::spawn(&mut command, &self.own_file("api.log"));
        let serves = |path: &str| {
            let reply = block_on(async { self.client.get(self.url() + path).bearer_auth(LAB_USER).send().await });
            reply.is_ok_and(|reply| reply.status().is_success())
        };
        until("the API server is ready", || {
            assert!(api.exit_status().is_none(), "{}", fs::read_to_string(self.own_file("api.log")).unwrap());
            ["/readyz", "/api/v1/namespaces/default"].into_iter().all(serves)
        });
        *self.api.lock() = Some(api);
    }

    pub fn stop_api(&self) {
        self.is_disturbed.store(true, Relaxed);
        self.api.lock().take();
    }

    pub fn signal_api(&self, signal: &str) {
        self.is_disturbed.store(true, Relaxed);
        self.api.lock().as_ref().unwrap().signal(signal);
    }
}

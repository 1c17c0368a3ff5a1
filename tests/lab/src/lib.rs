//! A real kube-apiserver and etcd on loopback, with a simulated CNF and a stand-in for the kubelet.
//!
//! This is a test tool: it panics when something goes wrong, and what it starts ends with it.

pub mod cluster;
pub mod cnf;
mod control_plane;
mod controller;
mod listener;
pub mod node;
pub mod pki;
mod pool;
mod process;
mod site;
pub mod soak;
pub mod tools;
mod webhook;

use std::{
    fmt::Debug,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    sync::LazyLock,
    time::{Duration, Instant},
};

pub use cluster::Cluster;
pub use control_plane::ControlPlane;
pub use controller::{Controller, Program, Ran};
pub use process::Process;
pub use site::{
    Replica, Site, app_path, manifest_of_app, manifest_of_pod, manifest_of_route, pod_path, route_path,
    running_container,
};
pub use webhook::SlowWebhook;

/// Far beyond what anything takes, so that a loaded machine fails no test.
const PATIENCE: Duration = Duration::from_secs(60);

/// The nth address of an application's pod. It is data for the CNF, and no traffic is ever sent to it.
pub fn ip(n: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 244, 0, 0).to_bits() + n)
}

pub fn project_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

pub fn target_folder() -> PathBuf {
    project_root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Each server gets a loopback address of its own, so ports need not be negotiated and survive a restart.
pub fn own_address(port: u16) -> Ipv4Addr {
    let random = || Ipv4Addr::new(127, fastrand::u8(130..250), fastrand::u8(..), fastrand::u8(1..255));
    let free = std::iter::repeat_with(random).take(100).find(|&address| TcpListener::bind((address, port)).is_ok());
    free.unwrap_or_else(|| panic!("cannot listen on port {port} of any 127.x address; the lab needs Linux"))
}

/// Waits until what `look` returns passes `test`, and returns it.
#[track_caller]
pub fn until_it<T: Debug>(what: &str, mut look: impl FnMut() -> T, test: impl Fn(&T) -> bool) -> T {
    let start = Instant::now();
    loop {
        let seen = look();
        if test(&seen) {
            return seen;
        }
        assert!(start.elapsed() < PATIENCE, "waited in vain until {what}; last saw {seen:?}");
        std::thread::sleep((start.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(50)));
    }
}

#[track_caller]
pub fn until(what: &str, holds: impl FnMut() -> bool) {
    until_it(what, holds, |&holds| holds);
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());
    RUNTIME.block_on(future)
}

/// A client that uses no proxy and trusts `ca` alone.
pub fn http_client(ca: Option<&str>) -> reqwest::ClientBuilder {
    pki::choose_cryptography();
    let roots = ca.map(|pem| reqwest::Certificate::from_pem(pem.as_bytes()).unwrap());
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only(roots)
        .redirect(reqwest::redirect::Policy::none())
        .timeout(PATIENCE)
}

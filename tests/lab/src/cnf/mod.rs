//! A simulated CNF on a loopback address of its own: HTTP or TLS, records, kernel rules, costs and faults.

mod file;
mod kernel;
mod router;
mod routes;
mod server;
mod status;
mod uci;

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
    ops::{Deref, DerefMut},
    sync::{Arc, LazyLock},
    time::Duration,
};

pub use kernel::{ALL, Change, Edit, Kernel, LOOKALIKE_TABLE, MAIN_TABLE, Pattern, Rule, Transition, WAN_TABLE};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
pub use router::{Generation, Hook, KERNEL, LISTS, ROUTE_RECORDS, ROUTES, Reply, Router, SINGLE_RULES, Step};
pub use routes::{Route, Routes};
use server::State;
pub use server::{Nonsense, Request};

use crate::{Program, ip, listener::Listener, pki::Certificate, until, until_it};

/// Unprivileged, unlike the real ones.
const HTTPS_PORT: u16 = 18443;
const HTTP_PORT: u16 = 18080;
/// A name that the default certificate covers.
const SERVER_NAME: &str = "lab.default.pod.cluster.local";

pub fn with_lab_ports(program: Program) -> Program {
    program
        .env("SDEWAN_SYNC_CNF_HTTPS_PORT", HTTPS_PORT.to_string())
        .env("SDEWAN_SYNC_CNF_HTTP_PORT", HTTP_PORT.to_string())
}

#[derive(Clone, Copy, Default)]
pub struct Costs {
    pub request: Duration,
    pub rule: Duration,
    /// Adds what the real CNF pays for holding many records, and its 40 ms stall on back-to-back requests.
    pub as_measured: bool,
}

impl Costs {
    /// docs/cnf.md has the measurements.
    pub const MEASURED: Self =
        Self { request: Duration::from_millis(20), rule: Duration::from_micros(2900), as_measured: true };
    /// What a CNF with 3,000 records costs, with no need to give it those records.
    pub const FULL: Self = Self { request: Duration::from_millis(165), ..Self::MEASURED };

    /// 30 ms at 1,000 records, and 145 ms at 3,000.
    fn of_request(self, records: usize) -> Duration {
        let for_records = 30 * records + 55 * records.saturating_sub(1000) / 2;
        self.request + Duration::from_micros(if self.as_measured { for_records as u64 } else { 0 })
    }
}

#[derive(Clone)]
pub struct Options {
    pub generation: Generation,
    /// The lowest priority that others hold: mwan3's 1001, or strongSwan's 220.
    pub floor: u32,
    /// With none, it speaks plain HTTP.
    pub certificate: Option<Certificate>,
    pub password: String,
    pub costs: Costs,
    /// What a GET takes on top of the costs.
    pub read_delay: Duration,
    /// Every request gets uhttpd's 403 for a private address that calls a public one.
    pub refuses_private_callers: bool,
}

impl Default for Options {
    fn default() -> Self {
        static SHARED: LazyLock<Certificate> = LazyLock::new(|| Certificate::issue("*.default.pod.cluster.local"));
        let certificate = Some(SHARED.clone());
        Self {
            generation: Generation::Uci,
            floor: 1001,
            certificate,
            password: "root1".into(),
            costs: Costs::default(),
            read_delay: Duration::ZERO,
            refuses_private_callers: false,
        }
    }
}

impl Options {
    pub fn of(generation: Generation) -> Self {
        match generation {
            Generation::Oldest => Self { generation, certificate: None, password: String::new(), ..Self::default() },
            _ => Self { generation, ..Self::default() },
        }
    }
}

/// The router, locked. If it was changed, its hook is called as the lock is released.
pub struct RouterGuard<'a> {
    state: MutexGuard<'a, State>,
    is_changed: bool,
}

impl Deref for RouterGuard<'_> {
    type Target = Router;

    fn deref(&self) -> &Router {
        &self.state.router
    }
}

impl DerefMut for RouterGuard<'_> {
    fn deref_mut(&mut self) -> &mut Router {
        self.is_changed = true;
        &mut self.state.router
    }
}

impl Drop for RouterGuard<'_> {
    fn drop(&mut self) {
        if self.is_changed {
            self.state.router.changed();
        }
    }
}

pub struct Cnf {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    server: Mutex<Option<Listener>>,
}

impl Cnf {
    pub fn start(options: Options) -> Self {
        let port = if options.certificate.is_some() { HTTPS_PORT } else { HTTP_PORT };
        Self::listen((crate::own_address(port), port).into(), options)
    }

    pub fn listen(address: SocketAddr, options: Options) -> Self {
        let cnf = Self { address, state: Arc::new(Mutex::new(State::new(options))), server: Mutex::new(None) };
        cnf.resume();
        cnf
    }

    pub fn address(&self) -> std::net::IpAddr {
        self.address.ip()
    }

    pub fn socket_address(&self) -> SocketAddr {
        self.address
    }

    /// A client with one connection to it, and the URL that the API's paths go after.
    pub fn client(&self) -> (reqwest::Client, String) {
        let ca = self.options().certificate.as_ref().map(|certificate| certificate.ca.clone());
        let client = crate::http_client(ca.as_deref()).resolve(SERVER_NAME, self.address).build().unwrap();
        let scheme = if ca.is_some() { "https" } else { "http" };
        (client, format!("{scheme}://{SERVER_NAME}:{}/cgi-bin/luci/", self.address.port()))
    }

    pub fn router(&self) -> RouterGuard<'_> {
        RouterGuard { state: self.state.lock(), is_changed: false }
    }

    /// The password, certificate and costs can be changed while it runs.
    pub fn options(&self) -> MappedMutexGuard<'_, Options> {
        MutexGuard::map(self.state.lock(), |state| &mut state.options)
    }

    pub fn between_writes<T>(&self, change: impl FnOnce(&mut Router) -> T) -> T {
        loop {
            let mut router = self.router();
            if router.state.writing == 0 {
                return change(&mut router);
            }
            drop(router);
            std::thread::yield_now();
        }
    }

    /// Refuses connections and cuts the open ones. Records and rules stay.
    pub fn stop(&self) {
        self.server.lock().take();
    }

    pub fn resume(&self) {
        let state = self.state.clone();
        self.server
            .lock()
            .get_or_insert_with(|| Listener::start(self.address, move |socket| server::serve(socket, &state)));
    }

    /// While hung, it accepts requests and acts on none.
    pub fn hang(&self, hung: bool) {
        self.state.lock().hung = hung;
    }

    pub fn talk(&self, nonsense: Option<Nonsense>) {
        self.state.lock().nonsense = nonsense;
    }

    /// The real handlers do not check the cookie, but LuCI may be set up to.
    pub fn require_login(&self) {
        self.state.lock().requires_login = true;
    }

    pub fn expire_sessions(&self) {
        self.state.lock().sessions.clear();
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().requests)
    }

    /// How many there have been since `take_requests`.
    pub fn writes(&self) -> usize {
        self.state.lock().requests.iter().filter(|request| request.is_write()).count()
    }

    pub fn is_writing(&self) -> bool {
        self.state.lock().writing > 0
    }

    /// How often, since the last call, a write began while another was in flight.
    pub fn take_overlaps(&self) -> u32 {
        std::mem::take(&mut self.state.lock().overlaps)
    }

    pub fn steered(&self) -> BTreeSet<Ipv4Addr> {
        self.router().kernel.steered()
    }

    /// Waits until it steers these pod addresses and no others.
    #[track_caller]
    pub fn steers(&self, numbers: impl IntoIterator<Item = u32>) {
        let wanted: BTreeSet<_> = numbers.into_iter().map(ip).collect();
        let look = || (self.is_writing(), self.steered().symmetric_difference(&wanted).copied().collect::<Vec<_>>());
        until_it("no write is in flight and no address differs", look, |(writing, differing)| {
            !writing && differing.is_empty()
        });
    }

    /// Waits until the controller has read it twice more and found nothing to write.
    #[track_caller]
    pub fn rests(&self) {
        let start = self.state.lock().requests.len();
        until("the CNF is left in peace", || {
            let state = self.state.lock();
            let quiet = state.requests[start..].iter().rev().take_while(|request| !request.is_write());
            quiet.filter(|request| request.path == LISTS).count() >= 3
        });
    }

    /// Asserts that no request has ever taken the last rule of any of these.
    #[track_caller]
    pub fn never_dropped(&self, numbers: impl IntoIterator<Item = u32>) {
        let kept: BTreeSet<_> = numbers.into_iter().map(ip).collect();
        let history = self.router().kernel.history.clone();
        let gaps: Vec<_> =
            history.iter().filter(|it| it.change == Change::Removed && kept.contains(&it.address)).collect();
        assert!(gaps.is_empty(), "running pods lost their rules: {gaps:?}");
    }
}

//! A few kept-alive connections to one replica, taken in turn.
//!
//! The CNF sends a reply's head in several writes. On a connection that has just been used, its Nagle algorithm meets
//! our delayed ACK and each reply stalls for 40 ms. A connection that has rested does not stall.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use reqwest::{Certificate, Client, redirect};

use super::Error;

const LANES: usize = 4;
const REST_MILLIS: u64 = 50;
/// The CNF closes a connection that has been idle for 20 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(18);
/// How long a silent peer is waited for. A slow one still acknowledges packets, and is not hung up on.
const DEAD_PEER: Duration = Duration::from_secs(3);

const NEVER_USED: u64 = 0;
const IN_USE: u64 = u64::MAX;

pub struct Lanes {
    /// Each with the time of its last use, in milliseconds from `start`.
    lanes: Vec<(Client, AtomicU64)>,
    start: Instant,
}

pub struct Lane<'a> {
    pub client: &'a Client,
    last_used: &'a AtomicU64,
    lanes: &'a Lanes,
}

impl Lanes {
    /// Trusts `roots` alone, and dials `address` for `server_name`.
    pub fn new(server_name: &str, address: SocketAddr, roots: &[Certificate]) -> Result<Self, Error> {
        let lane = |_| {
            let builder = Client::builder()
                .resolve(server_name, address)
                .tls_certs_only(roots.to_vec())
                .no_proxy()
                .redirect(redirect::Policy::none())
                .retry(reqwest::retry::never())
                .pool_idle_timeout(IDLE_TIMEOUT)
                .connect_timeout(DEAD_PEER)
                .tcp_keepalive(Duration::from_secs(2))
                .tcp_keepalive_interval(Duration::from_secs(1));
            #[cfg(target_os = "linux")]
            let builder = builder.tcp_user_timeout(DEAD_PEER);
            let client = builder.build().map_err(|_| Error::Certificate("ca.crt is not a valid CA".into()))?;
            Ok((client, AtomicU64::new(NEVER_USED)))
        };
        Ok(Self { lanes: (0..LANES).map(lane).collect::<Result<_, Error>>()?, start: Instant::now() })
    }

    /// The most recently used of the rested lanes, as the likeliest to be open; or else the one nearest to rested.
    pub fn take(&self) -> Lane<'_> {
        let now = self.now();
        let rank = |lane: usize| match self.lanes[lane].1.load(Relaxed) {
            last_used if last_used <= now - REST_MILLIS => now - last_used,
            last_used => last_used.saturating_add(now),
        };
        let (client, last_used) = &self.lanes[(0..LANES).min_by_key(|&lane| rank(lane)).unwrap_or(0)];
        last_used.store(IN_USE, Relaxed);
        Lane { client, last_used, lanes: self }
    }

    /// Starts late enough that a lane which was never used counts as rested.
    fn now(&self) -> u64 {
        self.start.elapsed().as_millis() as u64 + REST_MILLIS
    }
}

impl Drop for Lane<'_> {
    fn drop(&mut self) {
        self.last_used.store(self.lanes.now(), Relaxed);
    }
}

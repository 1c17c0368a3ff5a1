//! A few kept-alive connections to one replica, taken in turn.
//!
//! The CNF sends a reply's head in several writes. On a connection that has just been used, its Nagle algorithm meets
//! our delayed ACK and each reply stalls for 40 ms. A connection that has rested does not stall.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use reqwest::{Client, redirect};
use rustls::ClientConfig;

use super::Error;

/// Three for the parts of a reading, and one for a quick check beside them.
const CONNECTIONS: usize = 4;
const REST_MILLIS: u64 = 50;
/// The CNF closes a connection that has been idle for 20 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(18);
/// How long a silent peer is waited for. A slow one still acknowledges packets, and is not hung up on.
const DEAD_PEER: Duration = Duration::from_secs(3);

const NEVER_USED: u64 = 0;
const IN_USE: u64 = u64::MAX;

pub struct Pool {
    /// Each with the time of its last use, in milliseconds from `start`.
    connections: Vec<(Client, AtomicU64)>,
    /// For large replies. A connection keeps the buffer that its largest reply needed, so this one keeps none open.
    pub single_use: Client,
    start: Instant,
}

pub struct Connection<'a> {
    pub client: &'a Client,
    last_used: &'a AtomicU64,
    pool: &'a Pool,
}

impl Pool {
    /// Dials `address` for `server_name`.
    pub fn new(server_name: &str, address: SocketAddr, tls: Option<&ClientConfig>) -> Result<Self, Error> {
        let client = |kept_open| {
            let builder = Client::builder()
                .resolve(server_name, address)
                .no_proxy()
                .redirect(redirect::Policy::none())
                .retry(reqwest::retry::never())
                .pool_idle_timeout(IDLE_TIMEOUT)
                .pool_max_idle_per_host(kept_open)
                .connect_timeout(DEAD_PEER)
                .tcp_keepalive(Duration::from_secs(2))
                .tcp_keepalive_interval(Duration::from_secs(1));
            #[cfg(target_os = "linux")]
            let builder = builder.tcp_user_timeout(DEAD_PEER);
            match tls {
                Some(tls) => builder.tls_backend_preconfigured(tls.clone()).build(),
                None => builder.tls_certs_only([]).build(),
            }
        };
        let connections = (0..CONNECTIONS).map(|_| Ok((client(1)?, AtomicU64::new(NEVER_USED))));
        Ok(Self {
            connections: connections.collect::<Result<_, Error>>()?,
            single_use: client(0)?,
            start: Instant::now(),
        })
    }

    /// The most recently used of the rested connections, as the likeliest to be open; or else the one nearest to rested.
    pub fn take(&self) -> Connection<'_> {
        let now = self.now();
        let rank = |connection: usize| match self.connections[connection].1.load(Relaxed) {
            last_used if last_used <= now - REST_MILLIS => now - last_used,
            last_used => last_used.saturating_add(now),
        };
        let (client, last_used) =
            &self.connections[(0..CONNECTIONS).min_by_key(|&connection| rank(connection)).unwrap_or(0)];
        last_used.store(IN_USE, Relaxed);
        Connection { client, last_used, pool: self }
    }

    /// Starts late enough that a connection which was never used counts as rested.
    fn now(&self) -> u64 {
        self.start.elapsed().as_millis() as u64 + REST_MILLIS
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        self.last_used.store(self.pool.now(), Relaxed);
    }
}

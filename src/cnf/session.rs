//! A logged-in conversation with one replica.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use reqwest::{
    Method, RequestBuilder, StatusCode,
    header::{self, HeaderValue},
};
use serde::Deserialize;

use super::{Endpoint, Error, pool::Pool, reply::Reply, tls, wire};
use crate::model::{
    Counters, Credentials, Generation, QuickCheck, Reading, RouteReading, RouteRecords, RouteWrite, Routes, Rule,
    Table, Write,
};

/// A peer that is gone is noticed far sooner, by TCP. This is for one that is there and slow.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// Gates wait for a table's routes to be read for the first time, so a CNF that never lists them is given up on soon.
const ROUTES_TIMEOUT: Duration = Duration::from_secs(8);
/// Long, because the CNF abandons a write half done when its caller hangs up.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
const WRITE_TIMEOUT_PER_ADDRESS: Duration = Duration::from_millis(30);
const LISTINGS: [&str; 3] = [wire::LISTS, wire::SINGLE_RULES, wire::KERNEL];
/// In the kernel's listing, some 700 rules.
const LARGE_LISTING: usize = 32 << 10;
const BYTES_PER_RULE: usize = 48;

/// Any JSON object, which is how the CNF confirms a write.
#[derive(Deserialize)]
struct Confirmation {}

pub struct Session {
    pool: Pool,
    base: String,
    cookie: Option<HeaderValue>,
    generation: Generation,
    /// For each of `LISTINGS`, its last length plus what writes have added since. It counts as large until it is read.
    expected_lengths: [AtomicUsize; 3],
    counters: Arc<Counters>,
}

impl Session {
    /// Logs in and finds out the generation, writing nothing.
    pub async fn open(endpoint: &Endpoint, credentials: &Credentials, counters: Arc<Counters>) -> Result<Self, Error> {
        let tls = credentials.ca.as_deref().map(tls::config).transpose()?;
        let (scheme, port) = (if tls.is_some() { "https" } else { "http" }, endpoint.port(credentials));
        let mut session = Self {
            pool: Pool::new(&endpoint.server_name, SocketAddr::new(endpoint.address, port), tls.as_ref())?,
            base: format!("{scheme}://{}:{port}/cgi-bin/luci/", endpoint.server_name),
            cookie: None,
            generation: Generation::default(),
            expected_lengths: LISTINGS.map(|_| LARGE_LISTING.into()),
            counters,
        };
        session.cookie = Some(session.log_in(&credentials.password).await?);
        session.generation = session.find_generation().await?;
        Ok(session)
    }

    /// The parts are read side by side, so that a new pod waits behind a reading no longer than behind a write.
    pub async fn read(&self) -> Result<Reading, Error> {
        let lists = async {
            let reply = self.get(wire::LISTS).await?;
            Some(reply.json()?)
                .filter(wire::Lists::is_within_limit)
                .ok_or_else(|| reply.nonsense("has too many addresses"))
        };
        if self.generation == Generation::ListsOnly {
            return Ok(wire::decode(self.generation, lists.await?, Default::default(), Vec::new()));
        }
        let single_rules = async { self.get(wire::SINGLE_RULES).await?.json() };
        let (lists, single_rules, rules) = tokio::try_join!(lists, single_rules, self.kernel())?;
        Ok(wire::decode(self.generation, lists, single_rules, rules))
    }

    /// A CNF that answers, but not with its routes, is one that cannot list them.
    pub async fn quick_check(&self, with_rules: bool) -> Result<QuickCheck, Error> {
        let routes = tokio::time::timeout(ROUTES_TIMEOUT, self.get(wire::ROUTES)).await;
        let routes = routes.ok().and_then(|reply| reply.ok()?.json::<wire::Routes>().ok()).map(Into::into);
        let rules = if with_rules || routes.is_none() { Some(self.kernel().await?) } else { None };
        Ok(QuickCheck { routes, rules })
    }

    /// Each table's routes in full, for people to read. Nothing, if the CNF cannot list them.
    pub async fn route_listing(&self) -> Option<Vec<(String, Vec<wire::Route>)>> {
        let reply = tokio::time::timeout(ROUTES_TIMEOUT, self.get(wire::ROUTES)).await.ok()?.ok()?;
        Some(reply.json::<wire::RouteListing>().ok()?.tables())
    }

    pub async fn route_records(&self) -> Result<RouteRecords, Error> {
        Ok(self.get(wire::ROUTE_RECORDS).await?.json::<wire::RouteRecords>()?.into())
    }

    pub async fn read_routes(&self, with_table: bool) -> Result<RouteReading, Error> {
        let table = async {
            if !with_table {
                return Ok(None);
            }
            let reply = self.send(Method::GET, wire::ROUTES, |request| request.timeout(ROUTES_TIMEOUT)).await?;
            Ok(Routes::from(reply.json::<wire::Routes>()?).remove(&Table::WAN))
        };
        let (records, table) = tokio::try_join!(self.route_records(), table)?;
        Ok(RouteReading { records, table })
    }

    /// Success does not mean that the kernel has taken the route. Only a reading tells.
    pub async fn write_route(&self, write: &RouteWrite) -> Result<(), Error> {
        let (method, path, body) = wire::encode_route(write);
        match self.change(method, &path, body, WRITE_TIMEOUT).await {
            Err(Error::Status { status: 428, .. }) => {
                Err(Error::NoSuchDevice(write.route().next_hop.device.to_string()))
            }
            outcome => outcome,
        }
    }

    /// After an error the write may have been made in full, in part or not at all.
    pub async fn write(&self, write: &Write) -> Result<(), Error> {
        let (method, path, body) = wire::encode(write);
        let body = body.map(|body| body.to_string());
        if let Some(record) = &body {
            self.expect_more(&path, record.len());
            self.expect_more(wire::KERNEL, BYTES_PER_RULE * write.addresses().len());
        }
        let timeout = WRITE_TIMEOUT + WRITE_TIMEOUT_PER_ADDRESS * write.addresses().len() as u32;
        self.change(method, &path, body, timeout).await
    }

    async fn kernel(&self) -> Result<Vec<Rule>, Error> {
        let reply = self.get(wire::KERNEL).await?;
        reply.json::<wire::Kernel>()?.rules().ok_or_else(|| reply.nonsense("does not list all of the kernel's rules"))
    }

    /// Nothing, if the path is no listing's.
    fn expected_length(&self, path: &str) -> Option<&AtomicUsize> {
        self.expected_lengths.get(LISTINGS.iter().position(|listing| *listing == path)?)
    }

    fn expect_more(&self, path: &str, bytes: usize) {
        if let Some(length) = self.expected_length(path) {
            length.fetch_add(bytes, Relaxed);
        }
    }

    async fn change(&self, method: Method, path: &str, body: Option<String>, timeout: Duration) -> Result<(), Error> {
        let send = async |padding: &str| {
            let complete = |request: RequestBuilder| match &body {
                Some(body) => request.header(header::CONTENT_TYPE, "application/json").body(format!("{body}{padding}")),
                None => request,
            };
            self.send(method.clone(), path, |request| complete(request.timeout(timeout))).await
        };
        let mut reply = send("").await?;
        // The CNF can refuse a request that ends exactly on a 4096-byte boundary.
        if reply.status == StatusCode::PAYLOAD_TOO_LARGE {
            reply = send(" ").await?;
        }
        if body.is_none() && reply.status.is_success() && reply.body.is_empty() {
            return Ok(());
        }
        reply.json::<Confirmation>().map(drop)
    }

    async fn log_in(&self, password: &str) -> Result<HeaderValue, Error> {
        let form = [("luci_username", "root"), ("luci_password", password)];
        let reply = self.send(Method::POST, "", |request| request.timeout(READ_TIMEOUT).form(&form)).await?;
        if reply.status.is_client_error() || reply.status.is_server_error() {
            return Err(reply.unexpected());
        }
        let cookies = reply.headers.get_all(header::SET_COOKIE).iter();
        let mut pairs = cookies.filter_map(|cookie| cookie.to_str().ok()?.split(';').next());
        let cookie = pairs.find(|pair| pair.starts_with("sysauth")).and_then(|pair| HeaderValue::from_str(pair).ok());
        let mut cookie = cookie.ok_or_else(|| reply.nonsense("has no session cookie"))?;
        cookie.set_sensitive(true);
        Ok(cookie)
    }

    /// The generations word a missing list differently, and the oldest have no single rules.
    async fn find_generation(&self) -> Result<Generation, Error> {
        let missing = format!("{}/sdewansync_absent", wire::LISTS);
        let (list, single_rules) = tokio::try_join!(self.get(&missing), self.get(wire::SINGLE_RULES))?;
        if list.status != StatusCode::NOT_FOUND || !list.says("Cannot find application") {
            return Err(list.nonsense("is not that of a known CNF"));
        }
        if matches!(single_rules.status, StatusCode::NOT_FOUND | StatusCode::BAD_REQUEST) {
            // This generation has gaps, so one stray 404 must not pass for it.
            let kernel = self.get(wire::KERNEL).await?;
            let lacks_both = matches!(kernel.status, StatusCode::NOT_FOUND | StatusCode::BAD_REQUEST);
            return if lacks_both { Ok(Generation::ListsOnly) } else { Err(single_rules.unexpected()) };
        }
        single_rules.json::<wire::SingleRules>()?;
        Ok(if list.says("Cannot find application CR") { Generation::File } else { Generation::Uci })
    }

    async fn get(&self, path: &str) -> Result<Reply, Error> {
        self.send(Method::GET, path, |request| request.timeout(READ_TIMEOUT)).await
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Reply, Error> {
        let expected_length = self.expected_length(path).filter(|_| method == Method::GET);
        let is_large = expected_length.is_some_and(|length| length.load(Relaxed) >= LARGE_LISTING);
        let connection = (!is_large).then(|| self.pool.take());
        let client = connection.as_ref().map_or(&self.pool.single_use, |connection| connection.client);
        let mut request = complete(client.request(method.clone(), format!("{}{path}", self.base)));
        if let Some(cookie) = &self.cookie {
            request = request.header(header::COOKIE, cookie);
        }
        let (kind, label) = match (path, &method) {
            ("", _) => ("login", "the login".to_owned()),
            (_, &Method::GET) => ("read", format!("GET {path}")),
            _ => ("write", format!("{method} {path}")),
        };
        let reply = Reply::receive(request, label, is_large).await;
        if let (Some(length), Ok(reply)) = (expected_length, &reply) {
            length.store(reply.body.len(), Relaxed);
        }
        let outcome = match &reply {
            Ok(reply) if reply.status == StatusCode::NOT_FOUND => "not_found",
            Ok(reply) if reply.status.as_u16() >= 400 => reply.unexpected().outcome(),
            Ok(_) => "ok",
            Err(error) => error.outcome(),
        };
        self.counters.count_request(kind, outcome);
        reply
    }
}

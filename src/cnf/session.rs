//! A logged-in conversation with one replica.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use reqwest::{
    Certificate, Method, RequestBuilder, StatusCode,
    header::{self, HeaderMap, HeaderValue},
};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Credentials, Endpoint, Error, lanes::Lanes, wire};
use crate::{
    observe::Metrics,
    plan::{Generation, Snapshot, Write},
};

/// Short, because every retry starts with a login, and one that is lost must not delay a replica's return.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(3);
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// Long, because the CNF abandons a write half done when its caller hangs up.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
const WRITE_TIMEOUT_PER_ADDRESS: Duration = Duration::from_millis(30);
/// Room for about 40,000 pins, far past what a CNF can serve.
const LARGEST_REPLY: usize = 4 << 20;

pub struct Session {
    lanes: Lanes,
    base: String,
    cookie: Option<HeaderValue>,
    generation: Generation,
    metrics: Arc<Metrics>,
}

struct Reply {
    request: String,
    status: StatusCode,
    headers: HeaderMap,
    body: Vec<u8>,
}

impl Reply {
    fn nonsense(&self, problem: &str) -> Error {
        Error::Nonsense { request: self.request.clone(), problem: problem.into() }
    }

    fn unexpected(&self) -> Error {
        Error::Status { request: self.request.clone(), status: self.status.as_u16() }
    }

    /// The reply's own text is never quoted: a server could echo the password or the cookie.
    fn json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        if !self.status.is_success() {
            return Err(self.unexpected());
        }
        serde_json::from_slice(&self.body).map_err(|_| self.nonsense("is not the JSON that a CNF sends"))
    }
}

impl Session {
    /// Logs in and finds out the generation, writing nothing.
    pub async fn open(endpoint: &Endpoint, credentials: &Credentials, metrics: Arc<Metrics>) -> Result<Self, Error> {
        let (scheme, port, roots) = match &credentials.ca {
            Some(pem) => match Certificate::from_pem_bundle(pem) {
                Ok(roots) if !roots.is_empty() => ("https", endpoint.https_port, roots),
                _ => return Err(Error::Certificate("ca.crt holds no PEM certificate".into())),
            },
            None => ("http", endpoint.http_port, Vec::new()),
        };
        let mut session = Self {
            lanes: Lanes::new(&endpoint.server_name, SocketAddr::new(endpoint.address, port), &roots)?,
            base: format!("{scheme}://{}:{port}/cgi-bin/luci/", endpoint.server_name),
            cookie: None,
            generation: Generation::default(),
            metrics,
        };
        session.cookie = Some(session.log_in(&credentials.password).await?);
        session.generation = session.find_generation().await?;
        Ok(session)
    }

    /// The parts are read side by side, so that a new pod waits behind a reading no longer than behind a write.
    pub async fn read(&self) -> Result<Snapshot, Error> {
        let lists = async { self.get(wire::LISTS).await?.json() };
        if self.generation == Generation::ListsOnly {
            return Ok(wire::decode(self.generation, lists.await?, Default::default(), Default::default()));
        }
        let single_rules = async { self.get(wire::SINGLE_RULES).await?.json() };
        let kernel = async {
            let reply = self.get(wire::KERNEL).await?;
            let kernel: wire::Kernel = reply.json()?;
            if kernel.is_credible() { Ok(kernel) } else { Err(reply.nonsense("does not list the kernel's rules")) }
        };
        let (lists, single_rules, kernel) = tokio::try_join!(lists, single_rules, kernel)?;
        Ok(wire::decode(self.generation, lists, single_rules, kernel))
    }

    pub async fn has_wan_route(&self) -> Result<bool, Error> {
        Ok(self.get(wire::ROUTES).await?.json::<wire::Routes>()?.has_wan_route())
    }

    /// After an error the write may have been made in full, in part or not at all.
    pub async fn write(&self, write: &Write) -> Result<(), Error> {
        let (method, path, body) = wire::encode(write);
        let timeout = WRITE_TIMEOUT + WRITE_TIMEOUT_PER_ADDRESS * write.addresses().len() as u32;
        let send = async |padding: &str| {
            let complete = |request: RequestBuilder| match &body {
                Some(body) => request.header(header::CONTENT_TYPE, "application/json").body(format!("{body}{padding}")),
                None => request,
            };
            self.send(method.clone(), &path, |request| complete(request.timeout(timeout))).await
        };
        let mut reply = send("").await?;
        // The CNF can refuse a request that ends exactly on a 4096-byte boundary.
        if reply.status == StatusCode::PAYLOAD_TOO_LARGE {
            reply = send(" ").await?;
        }
        if body.is_none() && reply.status.is_success() && reply.body.is_empty() {
            return Ok(());
        }
        reply.json::<Map<String, Value>>().map(drop)
    }

    async fn log_in(&self, password: &str) -> Result<HeaderValue, Error> {
        let form = [("luci_username", "root"), ("luci_password", password)];
        let reply = self.send(Method::POST, "", |request| request.timeout(LOGIN_TIMEOUT).form(&form)).await?;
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
        let says = |words| String::from_utf8_lossy(&list.body).contains(words);
        if list.status != StatusCode::NOT_FOUND || !says("Cannot find application") {
            return Err(list.nonsense("is not that of a known CNF"));
        }
        if matches!(single_rules.status, StatusCode::NOT_FOUND | StatusCode::BAD_REQUEST) {
            // This generation has gaps, so one stray 404 must not pass for it.
            let kernel = self.get(wire::KERNEL).await?;
            let lacks_both = matches!(kernel.status, StatusCode::NOT_FOUND | StatusCode::BAD_REQUEST);
            return if lacks_both { Ok(Generation::ListsOnly) } else { Err(single_rules.unexpected()) };
        }
        single_rules.json::<wire::SingleRules>()?;
        Ok(if says("Cannot find application CR") { Generation::File } else { Generation::Uci })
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
        let lane = self.lanes.take();
        let mut request = complete(lane.client.request(method.clone(), format!("{}{path}", self.base)));
        if let Some(cookie) = &self.cookie {
            request = request.header(header::COOKIE, cookie);
        }
        let (kind, label) = match (path, &method) {
            ("", _) => ("login", "the login".to_owned()),
            (_, &Method::GET) => ("read", format!("GET {path}")),
            _ => ("write", format!("{method} {path}")),
        };
        let reply = receive(request, label).await;
        let outcome = match &reply {
            Ok(reply) if reply.status == StatusCode::NOT_FOUND => "not_found",
            Ok(reply) if reply.status.as_u16() >= 400 => reply.unexpected().outcome(),
            Ok(_) => "ok",
            Err(error) => error.outcome(),
        };
        self.metrics.count_request(kind, outcome);
        reply
    }
}

async fn receive(request: RequestBuilder, label: String) -> Result<Reply, Error> {
    let mut response = request.send().await?;
    let headers = std::mem::take(response.headers_mut());
    let mut reply = Reply { request: label, status: response.status(), headers, body: Vec::new() };
    if matches!(reply.status, StatusCode::FORBIDDEN | StatusCode::UNAUTHORIZED) {
        return Err(Error::Login);
    }
    let cut_short = |reply: &Reply, error: reqwest::Error| {
        if error.is_timeout() { error.into() } else { reply.nonsense("breaks off before its end") }
    };
    while let Some(chunk) = response.chunk().await.map_err(|error| cut_short(&reply, error))? {
        if reply.body.len() + chunk.len() > LARGEST_REPLY {
            return Err(reply.nonsense(&format!("is longer than {} MiB", LARGEST_REPLY >> 20)));
        }
        // Many replicas may be read at once, so a reply takes no more room than it needs.
        reply.body.reserve_exact(chunk.len());
        reply.body.extend_from_slice(&chunk);
    }
    Ok(reply)
}

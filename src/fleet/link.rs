//! Requests to one site through kube's client, with what the manual promises on top: memory that does not grow with
//! the number of sites, and word of a server that has fallen silent.

use std::time::Duration;

use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::body::Bytes;
use kube::{
    Client,
    api::{GetParams, ListParams},
    client::Body,
    core::{self, ListMeta, Status},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::{
    sync::{Semaphore, mpsc},
    time::{sleep, timeout},
};

use super::fault::Fault;
use crate::cluster::client::{CONVERSION_FAULT, Pauses};

/// Every site may be reading this much at once. The rest of a longer reply waits for one of `LONG_REPLIES`.
const SHORT_REPLY: usize = 64 << 10;
static LONG_REPLIES: Semaphore = Semaphore::const_new(8);
/// Ends a reply that would never end.
const MOST_REPLY_BYTES: usize = 256 << 20;
const PAGE_SIZE: u32 = 250;
const PROBE_AFTER: Duration = Duration::from_secs(6);
const PROBE_PATIENCE: Duration = Duration::from_secs(6);

#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub client: &'a Client,
    /// How long the site may stay silent, or go on saying that it is busy.
    pub patience: Duration,
    /// Called with the cause when a request has to wait.
    pub on_wait: &'a dyn Fn(&str),
}

/// The server's refusal, which a caller may expect, or any other fault.
pub enum Failure {
    Refused(Box<Status>),
    Other(Fault),
}

impl Failure {
    pub fn is(&self, code: u16) -> bool {
        matches!(self, Self::Refused(status) if status.code == code)
    }

    /// Whether a conversion webhook is down. The server says so with a 500, or with a 429 while it cannot fill its cache.
    pub fn is_conversion_fault(&self) -> bool {
        matches!(self, Self::Refused(status) if status.message.contains(CONVERSION_FAULT))
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(status) => kube::Error::Api(status).into(),
            Failure::Other(fault) => fault,
        }
    }
}

impl<T: Into<Fault> + std::error::Error> From<T> for Failure {
    fn from(error: T) -> Self {
        Self::Other(error.into())
    }
}

/// Turns a 404 into `None`.
pub fn found<T>(outcome: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match outcome {
        Err(failure) if failure.is(404) => Ok(None),
        outcome => outcome.map(Some),
    }
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: ListMeta,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

impl<'a> Link<'a> {
    /// A link that reports no waits.
    pub fn quiet(client: &'a Client, patience: Duration) -> Self {
        Self { client, patience, on_wait: &|_| {} }
    }

    /// `read` takes what is needed from the reply, which is then let go. `Client::request` would need a copy of the body
    /// for each site, and read every site's reply at once.
    pub async fn send<T>(
        &self,
        request: Request<impl Into<Bytes>>,
        read: impl FnOnce(&[u8]) -> Result<T, Fault>,
    ) -> Result<T, Failure> {
        let (head, mut body) = self.response(request.map(|body| Body::from(body.into()))).await?.into_parts();
        let (mut reply, mut turn) = (Vec::new(), None);
        while let Some(frame) = self.with_timeout(body.frame()).await? {
            reply.extend_from_slice(&frame?.into_data().unwrap_or_default());
            if reply.len() > MOST_REPLY_BYTES {
                return Err(Fault::Final(format!("a reply is over {} MiB", MOST_REPLY_BYTES >> 20)).into());
            }
            if reply.len() > SHORT_REPLY && turn.is_none() {
                turn = Some(LONG_REPLIES.acquire().await);
            }
        }
        if head.status.is_success() {
            return Ok(read(&reply)?);
        }
        // A proxy, and the server's own rate limiter, answer in plain text.
        let plain = |_| Status::failure(String::from_utf8_lossy(&reply).trim(), "");
        let refusal = serde_json::from_slice(&reply).unwrap_or_else(plain);
        Err(Failure::Refused(refusal.with_code(head.status.as_u16()).boxed()))
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        let request = core::Request::new(folder).get(name, &GetParams::default())?;
        self.send(request, |reply| Ok(serde_json::from_slice(reply)?)).await
    }

    /// Lists the path a page at a time, and calls `take` with each object.
    pub async fn each<T: DeserializeOwned>(
        &self,
        path: &str,
        mut take: impl FnMut(T) -> Result<(), Fault>,
    ) -> Result<(), Failure> {
        let request = |params: &ListParams| core::Request::new(path).list(params);
        self.pages(request, ListParams::default(), |page| {
            page.iter().try_for_each(|item| take(serde_json::from_str(item.get())?))
        })
        .await
    }

    /// Like `each`, but returns false if the user may not list the path. A kind that the site lacks has no objects.
    pub async fn each_if_allowed<T: DeserializeOwned>(
        &self,
        path: &str,
        take: impl FnMut(T) -> Result<(), Fault>,
    ) -> Result<bool, Fault> {
        match found(self.each(path, take).await) {
            Err(failure) if failure.is(403) => Ok(false),
            outcome => Ok(outcome.map(|_| true)?),
        }
    }

    pub async fn pages(
        &self,
        request: impl Fn(&ListParams) -> Result<Request<Vec<u8>>, core::request::Error>,
        mut params: ListParams,
        mut take: impl FnMut(&[&RawValue]) -> Result<(), Fault>,
    ) -> Result<(), Failure> {
        params.limit = Some(PAGE_SIZE);
        loop {
            let read = |reply: &[u8]| {
                let page: Page = serde_json::from_slice(reply)?;
                take(&page.items.unwrap_or_default())?;
                Ok(page.metadata.continue_.filter(|token| !token.is_empty()))
            };
            params.continue_token = match self.send(request(&params)?, read).await {
                Ok(None) => return Ok(()),
                Err(failure) if failure.is(410) => return Err(Fault::Pending("a list took too long".into()).into()),
                token => token?,
            };
        }
    }

    /// The client waits for a busy server. That is no silence, so it is reported as what it is.
    async fn response(&self, mut request: Request<Body>) -> Result<Response<Body>, Fault> {
        let (listener, mut pauses) = mpsc::unbounded_channel();
        request.extensions_mut().insert(Pauses(listener));
        let (mut response, mut patience) = (Box::pin(self.client.send(request)), self.patience);
        loop {
            let pause = tokio::select! {
                response = self.with_timeout(&mut response) => return Ok(response??),
                Some(pause) = pauses.recv() => pause,
            };
            let busy = format!("the server is busy, and asks for a pause of {pause:.0?}");
            (self.on_wait)(&busy);
            patience = patience.checked_sub(pause).ok_or(Fault::Pending(busy))?;
            sleep(pause).await;
        }
    }

    async fn with_timeout<T>(&self, answer: impl Future<Output = T>) -> Result<T, Fault> {
        tokio::select! {
            biased;
            answer = answer => Ok(answer),
            () = sleep(self.patience) => Err(Fault::Unreachable(format!("no answer in {:?}", self.patience))),
            fault = self.until_unreachable() => Err(fault),
        }
    }

    /// Returns once the server stops answering a probe. A slow request proves nothing, since a policy webhook can hold
    /// one for a minute.
    pub async fn until_unreachable(&self) -> Fault {
        loop {
            sleep(PROBE_AFTER).await;
            let mut probe = Request::new(Body::empty());
            *probe.uri_mut() = Uri::from_static("/livez");
            match timeout(PROBE_PATIENCE, Box::pin(self.client.send(probe))).await {
                Ok(Ok(_)) => (self.on_wait)("the server is slow to answer"),
                Ok(Err(error)) => return error.into(),
                Err(_) => return Fault::Unreachable("no answer in time".into()),
            }
        }
    }
}

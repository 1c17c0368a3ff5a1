//! Requests to one site, in bounded memory however many sites answer at once and however much they hold.

use std::time::Duration;

use http::{Request, StatusCode, Uri, header::RETRY_AFTER};
use http_body_util::BodyExt;
use hyper::body::Bytes;
use kube::{
    Client,
    api::{GetParams, ListParams},
    client::Body,
    core::{self, Status},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::fault::Fault;

/// Every site may be reading this much at once. The rest of a longer reply waits for one of `LONG_REPLIES`.
const SHORT_REPLY: usize = 64 << 10;
static LONG_REPLIES: Semaphore = Semaphore::const_new(12);
/// A longer page is asked for again with fewer objects.
const MOST_PAGE_BYTES: usize = 2 << 20;
/// Far above what an API server stores.
const MOST_OBJECT_BYTES: usize = 16 << 20;
const PAGE_SIZE: u32 = 250;
const PROBE_AFTER: Duration = Duration::from_secs(6);
const PROBE_PATIENCE: Duration = Duration::from_secs(6);

#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub client: &'a Client,
    /// How long the site may stay silent, or go on saying that it is busy.
    pub patience: Duration,
    /// Told why a request is put off.
    pub put_off: &'a dyn Fn(&str),
}

/// The server's refusal, which a caller may expect, or any other fault.
pub enum Failure {
    Refused(Box<Status>),
    TooLong,
    Other(Fault),
}

impl Failure {
    pub fn is(&self, code: u16) -> bool {
        matches!(self, Self::Refused(status) if status.code == code)
    }

    /// The server says so with a 500, or with a 429 while its cache of the kind cannot be filled.
    pub fn is_of_conversion(&self) -> bool {
        matches!(self, Self::Refused(status) if status.message.contains("conversion webhook for"))
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(status) => kube::Error::Api(status).into(),
            Failure::TooLong => Self::Final(format!("a reply is over {} MiB", MOST_OBJECT_BYTES >> 20)),
            Failure::Other(fault) => fault,
        }
    }
}

impl<T: Into<Fault> + std::error::Error> From<T> for Failure {
    fn from(error: T) -> Self {
        Self::Other(error.into())
    }
}

/// Nothing, where the server has no such thing.
pub fn found<T>(outcome: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match outcome {
        Err(failure) if failure.is(404) => Ok(None),
        outcome => outcome.map(Some),
    }
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: PageMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
struct PageMetadata {
    #[serde(default)]
    r#continue: String,
}

impl<'a> Link<'a> {
    /// One that tells nobody when it waits.
    pub fn quiet(client: &'a Client, patience: Duration) -> Self {
        Self { client, patience, put_off: &|_| {} }
    }

    /// `read` takes what is needed from the reply, which is then let go.
    pub async fn send<T>(
        &self,
        request: Request<impl Into<Bytes>>,
        read: impl FnOnce(&[u8]) -> Result<T, Fault>,
    ) -> Result<T, Failure> {
        self.exchange(request.map(Into::into), MOST_OBJECT_BYTES, read).await
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        let request = core::Request::new(folder).get(name, &GetParams::default())?;
        self.send(request, |reply| Ok(serde_json::from_slice(reply)?)).await
    }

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

    /// False if the user may not list it. A kind that the site lacks has no objects.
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
        let mut size = PAGE_SIZE;
        loop {
            params.limit = Some(size);
            let read = |reply: &[u8]| {
                let page: Page = serde_json::from_slice(reply)?;
                take(&page.items.unwrap_or_default())?;
                Ok((page.metadata.r#continue, reply.len()))
            };
            let most = if size == 1 { MOST_OBJECT_BYTES } else { MOST_PAGE_BYTES };
            match self.exchange(request(&params)?.map(Bytes::from), most, read).await {
                Ok((next, _)) if next.is_empty() => return Ok(()),
                Ok((next, length)) => {
                    params.continue_token = Some(next);
                    size = if length < MOST_PAGE_BYTES / 4 { PAGE_SIZE.min(size * 2) } else { size };
                }
                Err(Failure::TooLong) if size > 1 => size = size.div_ceil(4),
                Err(failure) if failure.is(410) => return Err(Fault::Pending("a list took too long".into()).into()),
                Err(failure) => return Err(failure),
            }
        }
    }

    async fn exchange<T>(
        &self,
        request: Request<Bytes>,
        most: usize,
        read: impl FnOnce(&[u8]) -> Result<T, Fault>,
    ) -> Result<T, Failure> {
        let mut patience = self.patience;
        loop {
            let (head, mut body) = self.in_time(self.client.send(request.clone().map(Body::from))).await??.into_parts();
            let (mut reply, mut turn) = (Vec::new(), None);
            while let Some(frame) = self.in_time(body.frame()).await? {
                reply.extend_from_slice(&frame?.into_data().unwrap_or_default());
                if reply.len() > most {
                    return Err(Failure::TooLong);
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
            let refusal = serde_json::from_slice(&reply).unwrap_or_else(plain).with_code(head.status.as_u16());
            let refusal = Failure::Refused(refusal.boxed());
            drop((reply, turn));
            let asked = head.headers.get(RETRY_AFTER).and_then(|seconds| seconds.to_str().ok()?.parse::<u64>().ok());
            let pause = Duration::from_secs(asked.unwrap_or(1).max(1));
            // To give up on a later page would waste those before it.
            let is_later_page = request.uri().query().is_some_and(|query| query.contains("continue="));
            let is_passing = head.status == StatusCode::TOO_MANY_REQUESTS
                || head.status.is_server_error() && request.method().is_safe() && (asked.is_some() || is_later_page);
            if !is_passing || pause >= patience || refusal.is_of_conversion() {
                return Err(refusal);
            }
            (self.put_off)(&format!("the server is busy, and asks for a pause of {pause:?}"));
            patience -= pause;
            sleep(pause).await;
        }
    }

    async fn in_time<T>(&self, answer: impl Future<Output = T>) -> Result<T, Fault> {
        tokio::select! {
            biased;
            answer = answer => Ok(answer),
            () = sleep(self.patience) => Err(Fault::Unreachable(format!("no answer in {:?}", self.patience))),
            fault = self.until_dead() => Err(fault),
        }
    }

    /// A policy webhook can hold a request for a minute. A site that is only slow still answers another, if only to
    /// refuse it.
    pub async fn until_dead(&self) -> Fault {
        loop {
            sleep(PROBE_AFTER).await;
            let mut probe = Request::new(Body::empty());
            *probe.uri_mut() = Uri::from_static("/livez");
            match timeout(PROBE_PATIENCE, Box::pin(self.client.send(probe))).await {
                Ok(Ok(_)) => (self.put_off)("the server is slow to answer"),
                Ok(Err(error)) => return error.into(),
                Err(_) => return Fault::Unreachable("no answer in time".into()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use axum::{Router, response::IntoResponse};
    use parking_lot::Mutex;

    use super::*;

    #[tokio::test]
    async fn a_later_page_that_fails_is_asked_for_again_and_the_first_is_not() {
        let asked = Arc::new(Mutex::new(Vec::new()));
        let noted = asked.clone();
        let server = Router::new().fallback(async move |uri: Uri| {
            noted.lock().push(uri.to_string().contains("continue=next"));
            match noted.lock().len() {
                1 => r#"{"metadata": {"continue": "next"}, "items": [1]}"#.into_response(),
                2 => StatusCode::SERVICE_UNAVAILABLE.into_response(),
                _ => r#"{"metadata": {}, "items": [2]}"#.into_response(),
            }
        });
        let (client, mut items) = (Client::new(server, "default"), Vec::<u32>::new());
        let take = |item| {
            items.push(item);
            Ok(())
        };
        assert!(Link::quiet(&client, Duration::from_secs(60)).each("/api/v1/pods", take).await.is_ok());
        assert_eq!((items, asked.lock().clone()), (vec![1, 2], vec![false, true, true]));
    }
}

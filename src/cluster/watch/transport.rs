//! The client under one watcher. It adds three things that the manual promises and kube's watcher lacks.
//!
//! - Pages are bounded in bytes. kube holds a page whole, twice over, and 100 large pods would pass the memory limit.
//! - A request that meets a dead connection is sent again in seconds, and one failed page does not end a long list.
//! - It says when the watch is open, and when it is kept waiting.

use std::{
    io,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{Request, Response, request::Parts};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use kube::{Client, client::Body};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until, timeout},
};
use tower::BoxError;

use crate::cluster::client::Pauses;

pub const FIRST_PATIENCE: Duration = Duration::from_secs(5);
/// The API server gives up on a list by itself after this long.
pub const LONGEST_PATIENCE: Duration = Duration::from_secs(60);
const MOST_OBJECTS: usize = 250;
const LARGEST_PAGE: usize = 2 << 20;
/// etcd takes objects of 1.5 MB, which JSON's escapes can make six times as long.
const LARGEST_OBJECT: usize = 16 << 20;
const ATTEMPTS: u32 = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// After a timeout, the next try waits longer: the server may be slow rather than gone.
pub fn more_patience(patience: Duration) -> Duration {
    (patience * 5 / 2).min(LONGEST_PATIENCE)
}

/// A pause that the server asks for does not count against `patience`.
pub async fn send_within(
    client: &Client,
    mut request: Request<Body>,
    patience: Duration,
    on_pause: impl Fn(),
) -> Result<Response<Body>, BoxError> {
    let (listener, mut pauses) = mpsc::unbounded_channel();
    request.extensions_mut().insert(Pauses(listener));
    let mut reply = pin!(client.send(request));
    let mut deadline = Instant::now() + patience;
    loop {
        tokio::select! {
            biased;
            reply = &mut reply => return Ok(reply?),
            Some(pause) = pauses.recv() => {
                on_pause();
                deadline = Instant::now() + pause + patience;
            }
            () = sleep_until(deadline) => return Err(io::Error::from(io::ErrorKind::TimedOut).into()),
        }
    }
}

/// Also returns whether the watch is open. The watcher must leave the size of its pages unset.
pub fn wrap(client: Client) -> (Client, watch::Receiver<bool>) {
    let (is_watch_open, receiver) = watch::channel(false);
    let namespace = client.default_namespace().to_owned();
    let patience = FIRST_PATIENCE.into();
    let transport = Arc::new(Transport { client, is_watch_open, page_size: MOST_OBJECTS.into(), patience });
    let service = tower::service_fn(move |request: Request<Body>| transport.clone().send(request.into_parts().0));
    (Client::new(service, namespace), receiver)
}

struct Transport {
    client: Client,
    is_watch_open: watch::Sender<bool>,
    page_size: AtomicUsize,
    patience: parking_lot::Mutex<Duration>,
}

impl Transport {
    async fn send(self: Arc<Self>, head: Parts) -> Result<Response<Body>, BoxError> {
        let is_watch = head.uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
        for _ in 1..ATTEMPTS {
            let (asked, patience) = (Instant::now(), *self.patience.lock());
            match self.attempt(&head, is_watch).await {
                Err(_) if asked.elapsed() >= patience => *self.patience.lock() = more_patience(patience),
                // The server was away, which calls for a new list.
                outcome if is_watch => return outcome,
                Ok(reply) if !reply.status().is_server_error() => return Ok(reply),
                _ => sleep(RETRY_PAUSE).await,
            }
            self.is_watch_open.send_if_modified(std::mem::take);
        }
        self.attempt(&head, is_watch).await
    }

    async fn attempt(&self, head: &Parts, is_watch: bool) -> Result<Response<Body>, BoxError> {
        if !is_watch {
            return self.page(head.clone()).await;
        }
        let reply = self.ask(head.clone()).await?;
        self.is_watch_open.send_replace(reply.status().is_success());
        Ok(reply)
    }

    async fn page(&self, head: Parts) -> Result<Response<Body>, BoxError> {
        loop {
            let objects = self.page_size.load(Relaxed);
            let mut limited = head.clone();
            limited.uri = format!("{}&limit={objects}", head.uri).parse()?;
            let (reply, body) = self.ask(limited).await?.into_parts();
            let body = Limited::new(body, if objects == 1 { LARGEST_OBJECT } else { LARGEST_PAGE }).collect();
            match timeout(LONGEST_PATIENCE, body).await.map_err(io::Error::from)? {
                Ok(body) => {
                    let page = body.to_bytes();
                    let half_a_page = objects * LARGEST_PAGE / 2 / page.len().max(1);
                    self.page_size.store(half_a_page.clamp(1, MOST_OBJECTS), Relaxed);
                    return Ok(Response::from_parts(reply, page.into()));
                }
                Err(error) if error.is::<LengthLimitError>() && objects > 1 => {
                    self.page_size.store(objects.div_ceil(8), Relaxed);
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn ask(&self, head: Parts) -> Result<Response<Body>, BoxError> {
        let patience = *self.patience.lock();
        let on_pause = || _ = self.is_watch_open.send_if_modified(std::mem::take);
        send_within(&self.client, Request::from_parts(head, Body::empty()), patience, on_pause).await
    }
}

//! Takes the API server's calls. Any pod can reach the port, so what callers can make it hold is bounded.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use axum::response::{IntoResponse, Response};
use http::{HeaderValue, Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::{
    body::{Body, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{Webhook, review::review};
use crate::text::excerpt;

/// Above the 400 writes that an API server has in flight by default.
const MOST_CONNECTIONS: usize = 512;
/// Above the 3 MiB that an API server takes.
const LARGEST_REVIEW: u64 = 4 << 20;
/// Larger reviews take turns, and so hold up no ordinary pod.
const ORDINARY_REVIEW: u64 = 64 << 10;
static LARGE_REVIEWS: Semaphore = Semaphore::const_new(2);
const PATIENCE: Duration = Duration::from_secs(5);
/// Above the API server's 90 s, so that a connection is not closed just as it is reused.
const LONGEST_IDLE: Duration = Duration::from_secs(120);

pub async fn serve(listener: TcpListener, webhook: Arc<Webhook>) {
    let mut connections = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely there is no file descriptor to spare.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        // The oldest makes room, or idle connections could keep the API server out.
        if connections.len() >= MOST_CONNECTIONS {
            connections.pop_front().inspect(JoinHandle::abort);
        }
        connections.push_back(tokio::spawn(converse(stream, webhook.clone())));
    }
}

async fn converse(stream: TcpStream, webhook: Arc<Webhook>) -> Option<()> {
    let tls = webhook.tls.lock().clone()?;
    stream.set_nodelay(true).ok()?;
    let stream = timeout(PATIENCE, tls.accept(stream)).await.ok()?.ok()?;
    let service = service_fn(|request| async {
        let answer = timeout(PATIENCE, answer(request, &webhook)).await;
        let mut response = answer.unwrap_or_else(|_| StatusCode::REQUEST_TIMEOUT.into_response());
        if webhook.is_draining.load(Relaxed) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        Ok::<_, Infallible>(response)
    });
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(LONGEST_IDLE).max_buf_size(16 << 10);
    server.serve_connection(TokioIo::new(stream), service).await.ok()
}

async fn answer(request: Request<Incoming>, webhook: &Webhook) -> Response {
    let size = request.body().size_hint().exact().unwrap_or(LARGEST_REVIEW);
    if size > LARGEST_REVIEW {
        return (StatusCode::PAYLOAD_TOO_LARGE, "an AdmissionReview may be 4 MiB at most\n").into_response();
    }
    let _turn = if size > ORDINARY_REVIEW { LARGE_REVIEWS.acquire().await.ok() } else { None };
    let (head, body) = request.into_parts();
    let reply = async {
        let body = Limited::new(body, size as usize).collect().await?.to_bytes();
        Ok::<_, tower::BoxError>(review(head.uri.path(), &body, webhook).await?)
    };
    match reply.await {
        Ok(reply) => ([(header::CONTENT_TYPE, "application/json")], reply).into_response(),
        Err(error) => {
            let message = format!("expected an AdmissionReview of a pod: {}\n", excerpt(&error.to_string(), 200));
            (StatusCode::BAD_REQUEST, message).into_response()
        }
    }
}

//! Takes the API server's calls.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use axum::{
    Router,
    body::HttpBody,
    extract::Request,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, StatusCode, header};
use tokio::{net::TcpListener, sync::Semaphore};

use super::{Webhook, review::review};
use crate::{observe::server, text::excerpt};

/// Above the 400 writes that an API server has in flight by default.
const MOST_CONNECTIONS: usize = 512;
/// Above the 3 MiB that an API server takes.
const LARGEST_REVIEW: u64 = 4 << 20;
/// Larger reviews take turns, and so hold up no ordinary pod.
const ORDINARY_REVIEW: u64 = 64 << 10;
static LARGE_REVIEWS: Semaphore = Semaphore::const_new(2);

pub async fn serve(listener: TcpListener, webhook: Arc<Webhook>) {
    let answering = webhook.clone();
    let routes = Router::new().fallback(async move |request| {
        let mut response = answer(request, &answering).await;
        if answering.is_draining.load(Relaxed) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    });
    let handshake = |stream| {
        let tls = webhook.tls.lock().clone();
        async move { tls?.accept(stream).await.ok() }
    };
    server::serve(listener, MOST_CONNECTIONS, handshake, routes).await;
}

async fn answer(request: Request, webhook: &Webhook) -> Response {
    let size = request.body().size_hint().exact().unwrap_or(LARGEST_REVIEW);
    if size > LARGEST_REVIEW {
        return (StatusCode::PAYLOAD_TOO_LARGE, "an AdmissionReview may be 4 MiB at most\n").into_response();
    }
    let _turn = if size > ORDINARY_REVIEW { LARGE_REVIEWS.acquire().await.ok() } else { None };
    let (head, body) = request.into_parts();
    let reply = async {
        let body = axum::body::to_bytes(body, size as usize).await?;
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

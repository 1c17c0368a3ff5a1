//! The one way in which a port is served. Any pod can reach it, so what callers can make it hold is bounded.

use std::{collections::VecDeque, convert::Infallible, time::Duration};

use axum::{Router, response::IntoResponse};
use http::StatusCode;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tower::ServiceExt;

/// For a handshake, and for a request once its head has come.
const PATIENCE: Duration = Duration::from_secs(5);
/// Above the API server's 90 s, so that a connection is not closed just as it is reused.
const LONGEST_IDLE: Duration = Duration::from_secs(120);
const LARGEST_HEAD: usize = 16 << 10;

/// Never ends. `handshake` opens each connection, or turns it away.
pub async fn serve<S, F>(
    listener: TcpListener,
    most_connections: usize,
    handshake: impl Fn(TcpStream) -> F,
    routes: Router,
) where
    F: Future<Output = Option<S>> + Send + 'static,
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    let mut connections = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely there is no file descriptor to spare.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        // The oldest makes room, or idle connections could keep the API server and the kubelet out.
        if connections.len() >= most_connections
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
        }
        let _ = stream.set_nodelay(true);
        connections.push_back(tokio::spawn(converse(handshake(stream), routes.clone())));
        // Lets the aborted connection close before another is accepted.
        tokio::task::yield_now().await;
    }
}

async fn converse<S: AsyncRead + AsyncWrite + Unpin>(
    opening: impl Future<Output = Option<S>>,
    routes: Router,
) -> Option<()> {
    let stream = timeout(PATIENCE, opening).await.ok()??;
    let service = service_fn(|request| {
        let answer = timeout(PATIENCE, routes.clone().oneshot(request));
        async { Ok::<_, Infallible>(answer.await.map_err(|_| StatusCode::REQUEST_TIMEOUT).into_response()) }
    });
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(LONGEST_IDLE).max_buf_size(LARGEST_HEAD);
    server.serve_connection(TokioIo::new(stream), service).await.ok()
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    async fn reply(mut stream: TcpStream, request: &str) -> String {
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut head = [0; 12];
        let length = timeout(Duration::from_secs(30), stream.read(&mut head)).await.unwrap().unwrap();
        String::from_utf8_lossy(&head[..length]).into()
    }

    #[tokio::test]
    async fn idle_connections_make_room_and_a_large_head_is_refused() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let connect = async || TcpStream::connect(address).await.unwrap();
        tokio::spawn(serve(listener, 2, async |stream| Some(stream), Router::new().fallback(async || "ok")));
        let (oldest, _idle) = (connect().await, connect().await);
        assert_eq!(reply(connect().await, "GET / HTTP/1.1\r\n\r\n").await, "HTTP/1.1 200");
        assert_eq!(reply(oldest, "").await, "");
        let endless = format!("{:x<LARGEST_HEAD$}", "GET / HTTP/1.1\r\nA: ");
        assert_eq!(reply(connect().await, &endless).await, "HTTP/1.1 431");
    }
}

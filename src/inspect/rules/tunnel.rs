//! A port of a pod, brought to this machine's loopback by the API server's port-forward.
//!
//! Only bytes pass, so TLS runs from end to end and the replica's certificate is verified as ever.

use std::{
    cell::RefCell,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::try_join_all, stream::FuturesUnordered};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::Portforwarder};
use tokio::net::{TcpListener, TcpStream};

use crate::{cluster::client, model::Key, text::excerpt};

/// As many as a session uses. They are opened first, so that a distant API server does not count against the
/// replica's time to connect.
const OPENED_AHEAD: usize = 4;
/// The node's word on why a stream ended can follow the end.
const LAST_WORD: Duration = Duration::from_millis(200);

/// Runs `work` with the near end. An error completes "Replica X: ...".
pub async fn to<T>(
    client: &Client,
    pod: &Key,
    port: u16,
    work: impl AsyncFnOnce(SocketAddr) -> Result<T, String>,
) -> Result<T, String> {
    let (api, broken) = (Api::<Pod>::namespaced(client.clone(), pod.namespace()), RefCell::new(None));
    let open = async || api.portforward(pod.name(), &[port]).await.map_err(|error| refusal(&error));
    let mut spare = try_join_all((0..OPENED_AHEAD).map(|_| open())).await?;
    let unbound = |error: std::io::Error| format!("cannot listen on loopback for the port-forward ({error})");
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(unbound)?;
    let near_end = listener.local_addr().map_err(unbound)?;
    let relay = async |near: TcpStream, forward: Option<Portforwarder>| {
        let forward = if let Some(forward) = forward { Ok(forward) } else { open().await };
        let cause = match forward {
            Ok(forward) => carry(near, forward, port).await,
            Err(cause) => Some(cause),
        };
        cause.map(|cause| broken.replace(Some(cause)));
    };
    let serve = async {
        let mut relays = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((near, _)) => relays.push(relay(near, spare.pop())),
                    Err(error) => return unbound(error),
                },
                Some(()) = relays.next() => {}
            }
        }
    };
    tokio::select! {
        outcome = work(near_end) => outcome.map_err(|cause| broken.take().unwrap_or(cause)),
        cause = serve => Err(cause),
    }
}

/// Until either end hangs up. Returns the node's complaint, if it has one.
async fn carry(mut near: TcpStream, mut forward: Portforwarder, port: u16) -> Option<String> {
    let (mut far, complaint) = forward.take_stream(port).zip(forward.take_error(port))?;
    let mut complaint = std::pin::pin!(complaint.fuse());
    let (mut from_near, mut to_near) = near.split();
    let (mut from_far, mut to_far) = tokio::io::split(&mut far);
    let ends_unanswered = async {
        tokio::select! {
            sent = tokio::io::copy(&mut from_near, &mut to_far) => sent.is_err(),
            received = tokio::io::copy(&mut from_far, &mut to_near) => matches!(received, Ok(0)),
        }
    };
    let said = tokio::select! {
        Some(said) = &mut complaint => Some(said),
        is_unanswered = ends_unanswered => {
            let last_word = tokio::time::timeout(LAST_WORD, complaint).await.ok().flatten();
            last_word.or(is_unanswered.then(|| "the stream ends with no answer".into()))
        }
    };
    forward.abort();
    said.map(|said| format!("its node cannot forward port {port} ({}); check the pod", excerpt(&said, 300)))
}

fn refusal(error: &kube::Error) -> String {
    match client::status_code(error) {
        Some(403) => {
            "you may not forward its port; ask for `get` and `create` on pods/portforward, or use --direct".into()
        }
        _ => format!(
            "the API server cannot forward its port ({}); check its node, or use --direct where pods can be reached",
            client::describe(error)
        ),
    }
}

//! `sdewan-sync rules`, directly and through the API server's port-forward.

use std::{net::SocketAddr, sync::Arc};

use futures::{SinkExt, StreamExt};
use lab::{
    Site, block_on,
    cnf::{Cnf, Generation, Options},
    ip,
    pki::Certificate,
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::tungstenite::{
    Message,
    handshake::server::{Request, Response},
};

use crate::{running, running_with, site};

const KUBELET_PORT: u16 = 20250;
const PROTOCOL: &str = "v4.channel.k8s.io";

/// A kubelet's side of a port-forward: each message starts with its channel, 0 for data and 1 for an error.
#[allow(clippy::result_large_err, reason = "the library gives the callback its type")]
async fn forward(caller: TcpStream, tls: TlsAcceptor, pod: SocketAddr) -> anyhow::Result<()> {
    let agree = |request: &Request, mut response: Response| {
        assert!(request.uri().query().unwrap().contains(&pod.port().to_string()));
        response.headers_mut().insert("sec-websocket-protocol", PROTOCOL.parse().unwrap());
        Ok(response)
    };
    let mut socket = tokio_tungstenite::accept_hdr_async(tls.accept(caller).await?, agree).await?;
    let on = |channel: u8, bytes: &[u8]| Message::binary([&[channel], bytes].concat());
    for channel in [0, 1] {
        socket.send(on(channel, &pod.port().to_le_bytes())).await?;
    }
    let Ok(mut pod) = TcpStream::connect(pod).await else {
        return Ok(socket.send(on(1, b"connection refused")).await?);
    };
    let mut buffer = [0; 4096];
    loop {
        tokio::select! {
            message = socket.next() => match message.transpose()? {
                Some(Message::Binary(bytes)) => pod.write_all(&bytes[1..]).await?,
                _ => return Ok(()),
            },
            read = pod.read(&mut buffer) => match read? {
                0 => return Ok(socket.close(None).await?),
                length => socket.send(on(0, &buffer[..length])).await?,
            },
        }
    }
}

/// The node `a`, whose kubelet forwards to this CNF.
fn node_of(site: &Site, cnf: &Cnf) {
    let (address, pod) = (lab::own_address(KUBELET_PORT), cnf.socket_address());
    let tls = TlsAcceptor::from(Certificate::self_signed("a").server_config());
    block_on(async {
        let listener = TcpListener::bind((address, KUBELET_PORT)).await.unwrap();
        tokio::spawn(async move {
            while let Ok((caller, _)) = listener.accept().await {
                tokio::spawn(forward(caller, tls.clone(), pod));
            }
        });
    });
    site.node("a", json!({}));
    let addresses = json!([{"type": "InternalIP", "address": address}]);
    let status = json!({"addresses": addresses, "daemonEndpoints": {"kubeletEndpoint": {"Port": KUBELET_PORT}}});
    site.patch("/api/v1/nodes/a/status", json!({"status": status}));
}

fn row(rows: &Value, n: u32) -> &Value {
    rows.as_array().unwrap().iter().find(|row| row["source"] == ip(n).to_string()).unwrap_or(&Value::Null)
}

fn direct(site: &Site) -> Value {
    serde_json::from_str(&site.cli(&["rules", "--cnf=cnf1", "--direct", "-o=json"]).succeeds()).unwrap()
}

#[test]
fn it_shows_whose_each_rule_is_and_the_routes_and_writes_nothing() {
    let (site, cnf, controller) = running([1, 2]);
    site.pod_with("video", 3, json!({"metadata": {"labels": {"app": "video"}}}));
    site.app_with(
        "video",
        json!({"spec": {"podSelector": {"matchLabels": {"app": "video"}}, "destinations": ["10.20.0.0/16"]}}),
    );
    site.status_says("video", "1/1");
    cnf.rests();
    drop(controller);
    cnf.between_writes(|router| {
        router.add_list("printers", [ip(50)]);
        router.kernel.add(ip(60), None);
        router.kernel.lose(ip(2));
    });
    cnf.take_requests();
    let shown = direct(&site);
    let owners = [1, 2, 50, 60].map(|n| row(&shown["items"], n)["owner"].as_str());
    assert_eq!(owners, [Some("sdewan-sync"), None, Some("other"), Some("unknown")]);
    let video = row(&shown["items"], 3);
    assert_eq!([&video["destination"], &video["table"], &video["pod"]], ["10.20.0.0/16", "40", "default/video"]);
    assert_eq!(row(&shown["missing"], 2)["pod"], "default/web-2");
    let wan = shown["routes"].as_array().unwrap().iter().find(|it| it["table"] == "40").unwrap();
    assert_eq!(wan["routes"][0]["destination"], "default");
    assert!(!cnf.take_requests().iter().any(|request| request.is_write()));

    let down = site.replica("cnf1", Options::default());
    down.stop();
    let output =
        site.cli(&["rules", "--cnf=cnf1", "--direct"]).fails_with(&format!("{}: it cannot be reached", down.pod));
    assert!(output.contains("printers") && output.contains("not in the kernel"), "{output}");
    site.cli(&["rules", "--cnf=base"]).fails_with("the purposes that exist: cnf1");
}

#[test]
fn it_needs_the_cnfs_name_only_among_several() {
    let site = site();
    let rules = || site.cli(&["rules", "--direct"]);
    rules().fails_with("there is no CNF");
    let first = site.cnf("cnf1");
    assert!(rules().succeeds().contains("REPLICA"));
    assert!(!first.take_requests().is_empty());
    let _second = site.cnf("cnf2");
    rules().fails_with("give --cnf one of cnf1, cnf2");
}

#[test]
fn it_reads_the_older_generations_too() {
    for generation in [Generation::File, Generation::Oldest] {
        let (site, _cnf, _controller) = running_with(Options::of(generation), &[], [1]);
        let shown = direct(&site);
        assert_eq!(
            [&row(&shown["items"], 1)["owner"], &row(&shown["items"], 1)["pod"]],
            ["sdewan-sync", "default/web-1"]
        );
    }
}

#[test]
fn it_goes_through_the_api_server_and_still_verifies_the_certificate() {
    let site = site();
    site.delete_pod(&site.cnf("cnf1").pod);
    let cnf = Arc::new(Cnf::start(Options::default()));
    node_of(&site, &cnf);
    // Nothing listens at the pod's own address, so only the port-forward can reach it.
    let elsewhere =
        json!({"spec": {"nodeName": "a"}, "status": {"podIP": lab::own_address(cnf.socket_address().port())}});
    site.replica_with("cnf1", cnf.clone(), elsewhere);
    cnf.between_writes(|router| router.add_list("printers", (1..=600).map(ip)));
    let rules = || site.cli(&["rules", "--cnf=cnf1"]);
    assert_eq!(rules().succeeds().matches("printers").count(), 600);
    site.cli(&["rules", "--cnf=cnf1", "--direct"]).fails_with("cannot be reached");

    cnf.take_requests();
    site.secret("cnf1-cert", "ca.crt", &Certificate::issue("*.default.pod.cluster.local").ca);
    rules().fails_with("certificate does not verify");
    assert!(cnf.take_requests().is_empty());
    cnf.stop();
    rules().fails_with("its node cannot forward port");
}

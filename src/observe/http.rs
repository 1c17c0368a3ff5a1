//! The metrics and probe endpoints.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    str::FromStr,
    sync::Arc,
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, text::encode},
    metrics::{MetricType, gauge::ConstGauge},
};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
};

use super::server;
use crate::model::{Counters, Gauge};

/// For each port. With the webhook's, that leaves a quarter of the usual 1,024 file descriptors for steering.
const MOST_CONNECTIONS: usize = 128;

/// The addresses to try, in order. With none, the endpoint is off.
#[derive(Clone, Debug, PartialEq)]
pub struct BindAddress(Vec<SocketAddr>);

impl FromStr for BindAddress {
    type Err = &'static str;

    /// Go's forms, as upstream's manager takes them.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let addresses = match text.strip_prefix(':').map(str::parse::<u16>) {
            _ if text == "0" => Ok(Vec::new()),
            Some(Ok(port)) => Ok(vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]),
            _ => text.to_socket_addrs().map(Iterator::collect),
        };
        addresses.map(Self).map_err(|_| "expected HOST:PORT, :PORT, or 0 to turn it off")
    }
}

impl BindAddress {
    /// Nothing, if the endpoint is off.
    pub async fn bind(&self) -> std::io::Result<Option<TcpListener>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        TcpListener::bind(self.0.as_slice()).await.map(Some)
    }

    /// Binds, and serves in the background.
    pub async fn serve(&self, routes: Router) -> std::io::Result<()> {
        if let Some(listener) = self.bind().await? {
            tokio::spawn(server::serve(listener, MOST_CONNECTIONS, async |stream| Some(stream), routes));
        }
        Ok(())
    }
}

/// The process is alive for as long as it answers: a panic ends it.
pub fn probes(is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static) -> Router {
    let readyz = move || async move {
        match is_ready() {
            true => (StatusCode::OK, "ok\n"),
            false => {
                (StatusCode::SERVICE_UNAVAILABLE, "the cluster is not listed, or the webhook not set up; see the log\n")
            }
        }
    };
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(readyz))
}

/// Each scrape asks for the gauges through `scrapes`.
pub fn metrics(counters: Arc<Counters>, scrapes: mpsc::Sender<oneshot::Sender<Vec<Gauge>>>) -> Router {
    let scrape = move || async move {
        let (answer, gauges) = oneshot::channel();
        let _ = scrapes.send(answer).await;
        let (mut registry, mut text) = (counters.registry(), String::new());
        registry.register_collector(Box::new(Gauges(gauges.await.unwrap_or_default())));
        let encoded = encode(&mut text, &registry).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
        let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        encoded.map(|()| ([(CONTENT_TYPE, content_type)], text))
    };
    Router::new().route("/metrics", get(scrape))
}

#[derive(Debug)]
struct Gauges(Vec<Gauge>);

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        for Gauge { name, help, samples } in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            if let [(None, value)] = samples[..] {
                ConstGauge::new(value as i64).encode(family)?;
                continue;
            }
            for (label, value) in samples {
                ConstGauge::new(*value as i64).encode(family.encode_family(&Vec::from_iter(label.clone()))?)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gos_forms_of_address_are_understood() {
        let parse = |text: &str| text.parse::<BindAddress>().map(|it| crate::text::joined(it.0, " "));
        assert_eq!(parse(":8080").unwrap(), "[::]:8080 0.0.0.0:8080");
        assert_eq!(parse("127.0.0.1:9").unwrap(), "127.0.0.1:9");
        assert_eq!(parse("0").unwrap(), "");
        assert!(parse("8080").is_err());
    }
}

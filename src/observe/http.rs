//! The metrics and probe endpoints.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    str::FromStr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::net::TcpListener;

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
    /// Binds at once, and returns a server that never ends.
    pub async fn serve(&self, routes: Router) -> std::io::Result<impl Future<Output = ()> + use<>> {
        let listener = if self.0.is_empty() { None } else { Some(TcpListener::bind(self.0.as_slice()).await?) };
        Ok(async move {
            match listener {
                Some(listener) => drop(axum::serve(listener, routes).await),
                None => std::future::pending().await,
            }
        })
    }
}

#[derive(Default)]
pub struct Health {
    pub has_listed: AtomicBool,
    pub webhook: Option<Arc<crate::inject::Webhook>>,
    pub has_lost_a_task: AtomicBool,
}

pub fn probes(health: Arc<Health>) -> Router {
    let answer = |fault: Option<&'static str>| async move {
        fault.map_or((StatusCode::OK, "ok\n"), |fault| (StatusCode::SERVICE_UNAVAILABLE, fault))
    };
    let liveness = health.clone();
    let healthz = move || answer(liveness.has_lost_a_task.load(Relaxed).then_some("a core task has died\n"));
    let readyz = move || {
        answer(
            (!health.has_listed.load(Relaxed) || health.webhook.as_ref().is_some_and(|it| !it.is_ready()))
                .then_some("the cluster is not listed yet; see the log\n"),
        )
    };
    Router::new().route("/healthz", get(healthz)).route("/readyz", get(readyz))
}

pub fn metrics(registry: Registry) -> Router {
    let registry = Arc::new(registry);
    let scrape = move || {
        let mut text = String::new();
        let encoded = encode(&mut text, &registry).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
        let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        std::future::ready(encoded.map(|()| ([(CONTENT_TYPE, content_type)], text)))
    };
    Router::new().route("/metrics", get(scrape))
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

    #[tokio::test]
    async fn probes_follow_the_lists_and_the_tasks() {
        crate::choose_cryptography();
        let (health, listener) = (Arc::new(Health::default()), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (address, client) =
            (listener.local_addr().unwrap(), reqwest::Client::builder().no_proxy().build().unwrap());
        tokio::spawn(axum::serve(listener, probes(health.clone())).into_future());
        let probe = async |path| client.get(format!("http://{address}/{path}")).send().await.unwrap().status().as_u16();
        assert_eq!([probe("healthz").await, probe("readyz").await], [200, 503]);
        health.has_listed.store(true, Relaxed);
        health.has_lost_a_task.store(true, Relaxed);
        assert_eq!([probe("healthz").await, probe("readyz").await], [503, 200]);
    }
}

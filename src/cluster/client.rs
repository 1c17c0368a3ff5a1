//! Connecting to an API server, waiting while it is busy, and putting its errors into words that name the fix.

use std::{
    collections::HashMap,
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, anyhow};
use http::{Method, Request, Response, StatusCode, header::RETRY_AFTER};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::{
        self,
        connect::{HttpConnector, proxy::SocksV5},
    },
    rt::TokioExecutor,
};
use kube::{
    Client, Config,
    api::PatchParams,
    client::{Body, ConfigExt},
    config::Kubeconfig,
};
use tokio::{
    sync::{Mutex, mpsc},
    time::Instant,
};
use tower::{BoxError, ServiceBuilder};

use super::{credentials, kubeconfig, proxy::socks_account};
use crate::text::{causes, excerpt, root_cause};

pub const INSTALL_CRD: &str = "install the Helm chart, which brings it. To apply it ahead of the chart, run \
                               `sdewan-sync crd --for-helm | kubectl apply --server-side --field-manager=helm -f -`. \
                               With no Helm, run `sdewan-sync crd | kubectl apply --server-side -f -`";
/// In the refusal of a list whose objects cannot be converted. The server calls that "busy", but waiting does not help.
pub const CONVERSION_FAULT: &str = "conversion webhook for";

/// As many as client-go makes.
const MOST_ATTEMPTS: u32 = 10;
const SHORT_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

type Answer = Result<Response<Body>, BoxError>;

/// A request could not be sent for want of credentials.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unusable(String);

/// Put this in a request's extensions to be told of each pause that the server asks for.
#[derive(Clone)]
pub struct Pauses(pub mpsc::UnboundedSender<Duration>);

/// Decides what follows a pause that the server asked for.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Caller {
    /// Every request is sent again.
    Command,
    /// A read is sent again. A write fails with 429, since what it says may no longer be true.
    Controller,
}

/// The controller's client, from `KUBECONFIG`, `~/.kube/config` or the pod's service account.
pub async fn connect() -> anyhow::Result<Client> {
    let kubeconfig = kubeconfig::load(None)?;
    let name = kubeconfig.current_context.as_ref();
    let name = name.context("the kubeconfig has no current context; choose one with `kubectl config use-context`")?;
    let client = connect_as(Caller::Controller, &kubeconfig, name).await;
    client.with_context(|| format!("the kubeconfig's context {name:?} cannot be used"))
}

/// A command's client.
pub async fn connect_to(kubeconfig: &Kubeconfig, context: &str) -> anyhow::Result<Client> {
    connect_as(Caller::Command, kubeconfig, context).await
}

async fn connect_as(caller: Caller, kubeconfig: &Kubeconfig, context: &str) -> anyhow::Result<Client> {
    let config = kubeconfig::config(kubeconfig, context)?;
    let namespace = config.default_namespace.clone();
    let login = Mutex::new(Login::new(&config, None).await?);
    let connection = Arc::new(Connection { config, login, retry: Retry { caller, not_before: Default::default() } });
    let service = tower::service_fn(move |request| {
        let connection = connection.clone();
        async move { connection.retry.send(request, |request| connection.send(request)).await }
    });
    Ok(Client::new(service, namespace))
}

/// The one place where `Retry-After` is heeded. kube's own policy would send the controller's outdated writes again,
/// forget a pause when its caller gives up, and spend minutes on an add-on API that is down.
struct Retry {
    caller: Caller,
    /// By method and path, so that one namespace's busy webhook holds up no other's objects.
    not_before: parking_lot::Mutex<HashMap<(Method, String), Instant>>,
}

impl Retry {
    async fn send<F: Future<Output = Answer>>(
        &self,
        request: Request<Body>,
        send: impl Fn(Request<Body>) -> F,
    ) -> Answer {
        let (head, body) = request.into_parts();
        let (body, key) = (body.collect_bytes().await?, (head.method.clone(), head.uri.path().to_owned()));
        let mut attempts = 0;
        loop {
            let not_before = self.not_before.lock().get(&key).copied().filter(|&time| time > Instant::now());
            if let Some(time) = not_before {
                if let Some(Pauses(listener)) = head.extensions.get() {
                    let _ = listener.send(time - Instant::now());
                }
                tokio::time::sleep_until(time).await;
                if self.caller == Caller::Controller && !head.method.is_safe() {
                    return Ok(Response::builder().status(429).body(b"the server is busy".to_vec().into())?);
                }
            }
            let response = send(Request::from_parts(head.clone(), body.clone().into())).await?;
            attempts += 1;
            let Some(pause) = self.pause_after(&response, attempts) else { return Ok(response) };
            let (refusal, text) = response.into_parts();
            let text = text.collect_bytes().await?;
            let is_lasting = String::from_utf8_lossy(&text).contains(CONVERSION_FAULT);
            if !is_lasting {
                let mut not_before = self.not_before.lock();
                not_before.retain(|_, time| *time > Instant::now());
                not_before.insert(key.clone(), Instant::now() + pause);
            }
            if is_lasting || attempts == MOST_ATTEMPTS {
                return Ok(Response::from_parts(refusal, text.into()));
            }
        }
    }

    fn pause_after(&self, response: &Response<Body>, attempts: u32) -> Option<Duration> {
        let asked = response.headers().get(RETRY_AFTER).and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        match (response.status().as_u16(), asked) {
            (429, _) | (500.., Some(_)) => Some(Duration::from_secs(asked.unwrap_or(0).max(1)).min(LONGEST_PAUSE)),
            // A load balancer says this for a moment while a server restarts.
            (502..=504, None) if self.caller == Caller::Command && attempts <= 3 => Some(SHORT_PAUSE * attempts),
            _ => None,
        }
    }
}

/// Builds kube's client anew when the credentials expire or are refused. kube reads a certificate only once, and
/// takes no notice of a refusal.
struct Connection {
    config: Config,
    login: Mutex<Login>,
    retry: Retry,
}

struct Login {
    client: Client,
    since: Instant,
    expiry: SystemTime,
    was_refused: bool,
}

impl Login {
    async fn new(config: &Config, refused: Option<Instant>) -> anyhow::Result<Self> {
        let mut config = config.clone();
        let expiry = credentials::fill_in(&mut config.auth_info, refused).await?;
        // An auth-provider's command runs here, and one that hangs must not hold up the other sites.
        let client = tokio::task::spawn_blocking(|| with_timeouts(config)).await?.map_err(|error| refusal(&error))?;
        Ok(Self { client, since: Instant::now(), expiry, was_refused: false })
    }
}

impl Connection {
    async fn client(&self) -> Result<Client, Unusable> {
        let mut login = self.login.lock().await;
        if login.was_refused || login.expiry <= SystemTime::now() {
            match Login::new(&self.config, login.was_refused.then_some(login.since)).await {
                Ok(renewed) => *login = renewed,
                // A file may be missing for a moment while it is replaced.
                Err(_) if self.config.auth_info.exec.is_none() => {}
                Err(error) => return Err(Unusable(format!("{error:#}"))),
            }
        }
        Ok(login.client.clone())
    }

    async fn send(&self, request: Request<Body>) -> Answer {
        let response = self.client().await?.send(request).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            self.login.lock().await.was_refused = true;
        }
        Ok(response)
    }
}

/// What kubectl takes and rustls does not.
fn refusal(error: &kube::Error) -> anyhow::Error {
    match root_cause(error) {
        cause if cause.contains("UnsupportedCertVersion") => anyhow!(
            "the client certificate is X.509 v1, and only v3 can be used; reissue it with an extension, as by \
             `openssl x509 -req -extfile <(echo extendedKeyUsage=clientAuth)`, or use a token"
        ),
        cause if cause.contains("failed to parse private key") => anyhow!(
            "the client key cannot be used; reissue it as RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519, or use a \
             token"
        ),
        _ if matches!(error, kube::Error::Auth(kube::client::AuthError::AuthExecRun { .. })) => {
            anyhow!("the auth-provider's command failed; log in again")
        }
        _ => anyhow!(excerpt(&error.to_string(), 300)),
    }
}

/// kube's defaults would leave a dead server unnoticed for minutes.
fn with_timeouts(mut config: Config) -> kube::Result<Client> {
    config.connect_timeout = Some(Duration::from_secs(5));
    // Policy webhooks may hold a write for 30 s when it is mutated, and again when it is validated.
    config.read_timeout = Some(Duration::from_secs(70));
    config.write_timeout = Some(Duration::from_secs(15));
    config.reset_reader_on_write = true;
    config.default_retry = false;
    match config.proxy_url.as_ref().and_then(|proxy| Some((proxy.clone(), socks_account(proxy)?))) {
        Some((proxy, [user, password])) => {
            let mut tcp = HttpConnector::new();
            tcp.enforce_http(false);
            through(SocksV5::new(proxy, tcp).with_auth(user, password), &config)
        }
        None => Client::try_from(config),
    }
}

/// kube's own layers, on a connector of ours: the manual promises a SOCKS proxy's password, and kube drops it.
fn through(proxy: SocksV5<HttpConnector>, config: &Config) -> kube::Result<Client> {
    let mut connector = TimeoutConnector::new(config.rustls_https_connector_with_connector(proxy)?);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    connector.set_reset_reader_on_write(config.reset_reader_on_write);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(legacy::Client::builder(TokioExecutor::new()).build(connector));
    Ok(Client::new(service, &config.default_namespace))
}

/// Names this program as the manager of the fields that a patch sets.
pub fn signed() -> PatchParams {
    PatchParams { field_manager: Some(crate::api::PROGRAM.into()), ..PatchParams::default() }
}

pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

pub fn describe(error: &kube::Error) -> String {
    let is_timeout = |cause: &io::Error| cause.kind() == io::ErrorKind::TimedOut;
    if causes(error).filter_map(|cause| cause.downcast_ref()).any(is_timeout) {
        return "no answer in time".into();
    }
    if let Some(Unusable(cause)) = causes(error).find_map(|cause| cause.downcast_ref()) {
        return excerpt(cause, 600);
    }
    let kube::Error::Api(status) = error else {
        return match root_cause(error) {
            cause if cause.contains("CaUsedAsEndEntity") => {
                "the server's certificate is marked as a CA, which is not accepted; reissue it with CA:FALSE".into()
            }
            cause if cause.contains("UnsupportedCertVersion") => {
                "the server's certificate is X.509 v1, which is not accepted; reissue it as v3".into()
            }
            cause => cause,
        };
    };
    let message = excerpt(status.message.trim(), 600);
    match status.code {
        401 => format!("{message}; the API server refuses the credentials, so renew them"),
        403 if message.contains("cannot") => format!("{message}; grant that permission, as the chart's RBAC rules do"),
        _ => message,
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_busy_server_is_left_alone_for_as_long_as_it_asks() {
        use Caller::{Command, Controller};
        // The first answer's code, Retry-After and text; then the code that the caller gets, and after how many seconds.
        for (caller, method, (code, after, text), expected) in [
            (Command, "PATCH", (429, "30", ""), (200, 30)),
            (Command, "GET", (500, "2", ""), (200, 2)),
            (Command, "GET", (429, "soon", ""), (200, 1)),
            (Command, "GET", (429, "18446744073709551615", ""), (200, 600)),
            (Command, "PATCH", (503, "", ""), (200, 0)),
            (Command, "PATCH", (409, "5", ""), (409, 0)),
            (Command, "GET", (429, "30", "conversion webhook for it failed"), (429, 0)),
            (Controller, "GET", (429, "30", ""), (200, 30)),
            (Controller, "PATCH", (429, "30", ""), (429, 30)),
            (Controller, "GET", (503, "", ""), (503, 0)),
        ] {
            let (start, is_first) = (Instant::now(), &Cell::new(true));
            let server = |request: Request<Body>| async move {
                assert_eq!(request.into_body().collect_bytes().await?, "body");
                let answer = Response::builder().status(if is_first.take() { code } else { 200 });
                Ok(answer.header(RETRY_AFTER, after).body(text.as_bytes().to_vec().into())?)
            };
            let request = Request::builder().method(method).body(b"body".to_vec().into()).unwrap();
            let status = Retry { caller, not_before: Default::default() }.send(request, server).await.unwrap().status();
            assert_eq!((status.as_u16(), start.elapsed().as_secs()), expected, "{caller:?} {method} {code} {after}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_outlasts_a_caller_that_gives_up_and_holds_up_no_other_object() {
        let (retry, asked) = (Retry { caller: Caller::Controller, not_before: Default::default() }, &Cell::new(0));
        let server = |_| async move {
            asked.set(asked.get() + 1);
            Ok(Response::builder().status(429).header(RETRY_AFTER, "30").body(Body::empty())?)
        };
        for path in ["/a", "/a", "/b", "/a"] {
            let write = retry.send(Request::patch(path).body(Body::empty()).unwrap(), server);
            assert!(tokio::time::timeout(Duration::from_secs(5), write).await.is_err());
        }
        assert_eq!(asked.get(), 2);
    }
}

//! Connecting to an API server, and putting its errors into words that name the fix.

use std::{
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, anyhow};
use http::{Request, Response, StatusCode};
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
    client::{Body, ConfigExt, retry::RetryPolicy},
};
use tokio::sync::Mutex;
use tower::{BoxError, ServiceBuilder, retry::Retry};

use super::kubeconfig::{Access, Credential, Kubeconfig, socks_account};
use crate::text::{causes, excerpt, root_cause};

pub const INSTALL_CRD: &str = "install it with `sdewan-sync crd | kubectl apply --server-side -f -`";

/// A request could not be sent for want of credentials.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unusable(String);

/// From `KUBECONFIG`, `~/.kube/config` or the pod's service account.
pub async fn connect() -> anyhow::Result<Client> {
    let kubeconfig = Kubeconfig::load(None)?;
    let name = kubeconfig.current.as_ref();
    let name = name.context("the kubeconfig has no current context; choose one with `kubectl config use-context`")?;
    connect_to(&kubeconfig, name).await.with_context(|| format!("the kubeconfig's context {name:?} cannot be used"))
}

/// The client renews its credentials when they expire or are refused.
pub async fn connect_to(kubeconfig: &Kubeconfig, context: &str) -> anyhow::Result<Client> {
    let access = kubeconfig.access(context)?;
    let namespace = access.config.default_namespace.clone();
    let renewing = Arc::new(Renewing { access, current: Mutex::default() });
    renewing.client().await?;
    Ok(Client::new(tower::service_fn(move |request| renewing.clone().send(request)), namespace))
}

struct Renewing {
    access: Access,
    current: Mutex<Option<Login>>,
}

struct Login {
    client: Client,
    credential: Credential,
    expiry: Option<SystemTime>,
}

impl Renewing {
    async fn client(&self) -> anyhow::Result<Client> {
        let mut current = self.current.lock().await;
        if let Some(login) = current.as_ref().filter(|it| it.expiry.is_none_or(|expiry| SystemTime::now() < expiry)) {
            return Ok(login.client.clone());
        }
        let (credential, expiry) = self.access.credentials.fetch(current.as_ref().map(|it| &it.credential)).await?;
        let client = match current.as_ref().filter(|login| login.credential == credential) {
            Some(login) => login.client.clone(),
            None => {
                let mut config = self.access.config.clone();
                credential.fill_in(&mut config.auth_info);
                // An auth-provider's command runs here, and one that hangs must not hold up the other sites.
                tokio::task::spawn_blocking(|| with_timeouts(config)).await?.map_err(|error| refusal(&error))?
            }
        };
        Ok(current.insert(Login { client, credential, expiry }).client.clone())
    }

    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let client = self.client().await.map_err(|error| Unusable(format!("{error:#}")))?;
        let response = client.send(request).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            self.current.lock().await.iter_mut().for_each(|login| login.expiry = Some(SystemTime::UNIX_EPOCH));
        }
        Ok(response)
    }
}

/// The same client, asking again for about half a minute while the server says that it is busy.
pub fn persistent(client: &Client) -> anyhow::Result<Client> {
    let policy = RetryPolicy::new(Duration::from_millis(250), Duration::from_secs(4), 10, true)?;
    let inner = client.clone();
    let send = tower::service_fn(move |request| {
        let inner = inner.clone();
        async move { inner.send(request).await.map_err(BoxError::from) }
    });
    Ok(Client::new(Retry::new(policy, send), client.default_namespace()))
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

/// kube's defaults would leave a dead server unnoticed for minutes. Callers do their own retrying.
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

/// kube's own layers, on a connector that kube has no option for.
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
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use axum::Router;

    use super::*;

    #[tokio::test]
    async fn a_persistent_client_sends_a_write_again_only_while_the_server_is_busy() {
        for (first, expected) in [(429, (200, 2)), (503, (200, 2)), (409, (409, 1)), (403, (403, 1))] {
            let asked = Arc::new(AtomicUsize::new(0));
            let counted = asked.clone();
            let server = Router::new().fallback(async move |body: String| {
                let code = if counted.fetch_add(1, Relaxed) == 0 { first } else { 200 };
                (StatusCode::from_u16(code).unwrap(), body)
            });
            let client = persistent(&Client::new(server, "default")).unwrap();
            let reply = client.send(Request::patch("/it").body(b"patch".to_vec().into()).unwrap()).await.unwrap();
            assert_eq!((reply.status().as_u16(), asked.load(Relaxed)), expected);
            assert_eq!(reply.into_body().collect_bytes().await.unwrap(), "patch");
        }
    }
}

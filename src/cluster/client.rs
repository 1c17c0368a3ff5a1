//! Connecting to an API server, and putting its errors into words that name the fix.

use std::{io, time::Duration};

use anyhow::{Context, anyhow};
use kube::{
    Client, Config,
    api::PatchParams,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::json;

use crate::text::{causes, excerpt, root_cause};

pub const INSTALL_CRD: &str = "install it with `sdewan-sync crd | kubectl apply --server-side -f -`";

/// From `KUBECONFIG`, `~/.kube/config` or the pod's service account.
pub async fn connect() -> anyhow::Result<Client> {
    let config = match Kubeconfig::read() {
        Ok(kubeconfig) => Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?,
        Err(error) if std::env::var_os("KUBECONFIG").is_some_and(|it| !it.is_empty()) => {
            return Err(kubeconfig_error(&error));
        }
        Err(error) => in_cluster().await.map_err(|_| kubeconfig_error(&error))?,
    };
    with_timeouts(config).context("the kubeconfig's credentials cannot be used")
}

pub fn kubeconfig_error(error: &kube::config::KubeconfigError) -> anyhow::Error {
    // The parser quotes the lines around a fault, and they may hold a token.
    let cause = match error {
        kube::config::KubeconfigError::Parse(error) => {
            format!("it is not valid near line {}", error.location().map_or(1, |location| location.line()))
        }
        other => other.to_string(),
    };
    anyhow!("no usable kubeconfig ({cause}); set KUBECONFIG to one, or run in a pod with a service account")
}

async fn in_cluster() -> anyhow::Result<Config> {
    let mut config = Config::incluster()?;
    // kube applies HTTPS_PROXY and NO_PROXY only to a kubeconfig, so ask it through one.
    let kubeconfig = serde_json::from_value(json!({
        "clusters": [{"name": "it", "cluster": {"server": config.cluster_url.to_string()}}],
        "contexts": [{"name": "it", "context": {"cluster": "it"}}],
        "current-context": "it",
    }))?;
    config.proxy_url = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?.proxy_url;
    Ok(config)
}

/// kube's defaults would leave a dead server unnoticed for minutes. Callers do their own retrying.
pub fn with_timeouts(mut config: Config) -> kube::Result<Client> {
    config.connect_timeout = Some(Duration::from_secs(5));
    // Policy webhooks may hold a write for 30 s when it is mutated, and again when it is validated.
    config.read_timeout = Some(Duration::from_secs(70));
    config.write_timeout = Some(Duration::from_secs(15));
    config.reset_reader_on_write = true;
    config.default_retry = false;
    Client::try_from(config)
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
    let kube::Error::Api(status) = error else { return root_cause(error) };
    let message = excerpt(status.message.trim(), 600);
    match status.code {
        401 => format!("{message}; the API server refuses the credentials, so renew them"),
        403 if message.contains("cannot") => format!("{message}; grant that permission, as the chart's RBAC rules do"),
        _ => message,
    }
}

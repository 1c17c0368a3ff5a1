//! Exec plugins. kube would run one three times to connect, for each request in a token's last minute, and never again
//! for a certificate; a plugin may open a browser or ask for a hardware key each time.

use std::{
    collections::HashMap,
    io::{self, IsTerminal},
    process::{Command, Stdio},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, anyhow, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::config::{Cluster, ExecAuthCluster, ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;

use super::credentials::{Credential, Issued};

/// For this long even a failure, or a credential that has expired, serves the other contexts that were waiting for it.
const SHARED_FOR: Duration = Duration::from_secs(2);

/// Contexts that would run the same command share one run.
#[derive(Default)]
pub struct Plugins(parking_lot::Mutex<HashMap<String, Arc<Plugin>>>);

pub struct Plugin {
    exec: ExecConfig,
    last: Arc<tokio::sync::Mutex<Option<Run>>>,
}

struct Run {
    ended: Instant,
    outcome: Result<Issued, String>,
}

#[derive(Deserialize)]
struct Reply {
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Time>,
}

impl Plugins {
    pub fn shared(&self, mut exec: ExecConfig, cluster: &Cluster) -> anyhow::Result<Arc<Plugin>> {
        exec.cluster = exec.provide_cluster_info.then(|| ExecAuthCluster::try_from(cluster)).transpose()?;
        let identity = json!([exec, exec.cluster]).to_string();
        Ok(self.0.lock().entry(identity).or_insert_with(|| Arc::new(Plugin { exec, last: Arc::default() })).clone())
    }
}

impl Plugin {
    /// Runs the plugin, unless another context has already got a successor to `stale`.
    pub async fn credential(self: &Arc<Self>, stale: Option<&Credential>) -> anyhow::Result<Issued> {
        let (mut last, plugin) = (self.last.clone().lock_owned().await, self.clone());
        let serves = |run: &&Run| match (&run.outcome, run.ended.elapsed() < SHARED_FOR) {
            (Ok((credential, _)), _) if Some(credential) == stale => false,
            (Ok((_, expiry)), false) => expiry.is_none_or(|it| SystemTime::now() < it),
            (_, is_recent) => is_recent,
        };
        if let Some(run) = last.as_ref().filter(serves) {
            return run.outcome.clone().map_err(anyhow::Error::msg);
        }
        // The task holds the lock, so a caller that gives up neither loses the result nor starts a second run.
        let run = move || {
            let outcome = plugin.run().map_err(|error| format!("{error:#}"));
            last.insert(Run { ended: Instant::now(), outcome }).outcome.clone()
        };
        tokio::task::spawn_blocking(run).await?.map_err(anyhow::Error::msg)
    }

    /// No error quotes the plugin's arguments or output, which may hold secrets. Its own messages go to the user.
    fn run(&self) -> anyhow::Result<Issued> {
        let exec = &self.exec;
        let program = exec.command.as_deref().context("the user's exec has no command")?;
        let interactive = exec.interactive_mode != Some(ExecInteractiveMode::Never) && io::stdin().is_terminal();
        let spec = json!({"interactive": interactive, "cluster": exec.cluster});
        let request = json!({"apiVersion": exec.api_version, "kind": "ExecCredential", "spec": spec});
        let variables = exec.env.iter().flatten();
        let output = Command::new(program)
            .args(exec.args.iter().flatten())
            .envs(variables.filter_map(|it| Some((it.get("name")?, it.get("value").map_or("", String::as_str)))))
            .env("KUBERNETES_EXEC_INFO", request.to_string())
            .stdin(if interactive { Stdio::inherit() } else { Stdio::null() })
            .stderr(Stdio::inherit())
            .output()
            .map_err(|error| {
                let hint = exec.install_hint.as_deref().unwrap_or("install it, or correct the user's exec.command");
                anyhow!("cannot run the credential plugin {program}: {error}; {}", hint.trim())
            })?;
        ensure!(output.status.success(), "the credential plugin {program} failed ({}); log in again", output.status);
        let Reply { status } = serde_saphyr::from_slice(&output.stdout)
            .map_err(|_| anyhow!("the credential plugin {program} printed no ExecCredential with a status"))?;
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let credential = Credential {
            token: given(status.token),
            certificate: given(status.client_certificate_data).map(String::into_bytes),
            key: given(status.client_key_data).map(String::into_bytes),
        };
        ensure!(credential != Credential::default(), "the credential plugin {program} gave no token or certificate");
        Ok((credential, status.expiration_timestamp.map(|Time(time)| time.into())))
    }
}

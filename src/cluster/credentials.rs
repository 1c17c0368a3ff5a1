//! The two kinds of credential that kube does not read as the manual promises: token files and exec plugins.
//!
//! kube keeps a token file's last newline, and prefers an inline token to it. It runs a plugin three times for each
//! context, and for each request in a token's last minute; a plugin may open a browser each time.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, IsTerminal},
    process::{Command, Stdio},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use serde_json::{Value, json};
use tokio::time::Instant;

/// How often files are read again, as by kubectl.
const FILE_LIFETIME: Duration = Duration::from_secs(60);
/// For this long even a failure, or a credential that has expired, serves the other contexts that were waiting for it.
const SHARED_FOR: Duration = Duration::from_secs(2);

/// Each plugin's last run, by its command line.
static RUNS: parking_lot::Mutex<BTreeMap<String, LastRun>> = parking_lot::Mutex::new(BTreeMap::new());
type LastRun = Arc<tokio::sync::Mutex<Option<Run>>>;

struct Run {
    ended: Instant,
    /// The `status` of the ExecCredential that the plugin printed.
    outcome: Result<Value, String>,
}

/// Puts the credential inline, and returns when to do so again. What a plugin gave before `refused` is not used.
pub async fn fill_in(user: &mut AuthInfo, refused: Option<Instant>) -> anyhow::Result<SystemTime> {
    let in_a_minute = SystemTime::now() + FILE_LIFETIME;
    if let Some(path) = &user.token_file {
        match fs::read_to_string(path) {
            Ok(token) if !token.trim().is_empty() => user.token = Some(token.trim().into()),
            Err(error) if user.token.is_none() => bail!("cannot read tokenFile {path}: {error}"),
            _ => {}
        }
    }
    let Some(exec) = user.exec.take() else { return Ok(in_a_minute) };
    let status = shared_run(exec, refused).await?;
    user.token = field(&status, "token").map(Into::into);
    user.client_certificate_data = field(&status, "clientCertificateData").map(|pem| BASE64_STANDARD.encode(pem));
    user.client_key_data = field(&status, "clientKeyData").map(|pem| BASE64_STANDARD.encode(pem).into());
    Ok(expiry(&status).unwrap_or(in_a_minute))
}

fn field<'a>(status: &'a Value, name: &str) -> Option<&'a str> {
    status[name].as_str().filter(|text| !text.is_empty())
}

fn expiry(status: &Value) -> Option<SystemTime> {
    Some(field(status, "expirationTimestamp")?.parse::<Timestamp>().ok()?.into())
}

/// Runs the plugin, unless its last run, for this context or another, still serves.
async fn shared_run(exec: ExecConfig, refused: Option<Instant>) -> anyhow::Result<Value> {
    let last = RUNS.lock().entry(json!([exec, exec.cluster]).to_string()).or_default().clone();
    let mut last = last.lock_owned().await;
    if let Some(run) = last.as_ref().filter(|run| Some(run.ended) > refused) {
        let is_valid = run.outcome.as_ref().is_ok_and(|status| expiry(status).is_none_or(|it| SystemTime::now() < it));
        if is_valid || run.ended.elapsed() < SHARED_FOR {
            return run.outcome.clone().map_err(anyhow::Error::msg);
        }
    }
    // The task holds the lock, so a caller that gives up neither loses the result nor starts a second run.
    let task = move || {
        let outcome = run(&exec).map_err(|error| format!("{error:#}"));
        *last = Some(Run { ended: Instant::now(), outcome: outcome.clone() });
        outcome
    };
    tokio::task::spawn_blocking(task).await?.map_err(anyhow::Error::msg)
}

/// No error quotes the plugin's arguments or output, which may hold secrets. Its own messages go to the user.
fn run(exec: &ExecConfig) -> anyhow::Result<Value> {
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
    let status = serde_saphyr::from_slice::<Value>(&output.stdout).unwrap_or_default()["status"].clone();
    ensure!(
        field(&status, "token").or(field(&status, "clientCertificateData")).is_some(),
        "the credential plugin {program} printed no ExecCredential with a token or a certificate"
    );
    Ok(status)
}

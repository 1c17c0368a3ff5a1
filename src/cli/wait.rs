//! `wait`: holds a pod's start until its annotation says that it is steered. Needs no token, and sends nothing.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    net::IpAddr,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use futures::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{
    agent, api,
    go_ahead::{self, Listener},
    text::{excerpt, joined},
};

/// The kubelet swaps a link to update the file, so it is opened afresh each time.
const POLL: Duration = Duration::from_millis(10);
/// A pod that is not steered by then may wait for days, and should not keep a core awake.
const SLOW_AFTER: Duration = Duration::from_secs(30);
const SLOW_POLL: Duration = Duration::from_millis(250);
/// Stands for an address in a release that must hold in every sandbox, because no controller is left to renew it.
const ANY_ADDRESS: &str = "any";

#[derive(clap::Args)]
pub struct Args {
    /// The downward API file that holds the pod's sdewan.akraino.org/steered annotation
    #[arg(long, value_name = "PATH")]
    file: PathBuf,

    /// How long to wait: a time, or never to give up
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = timeout)]
    timeout: Duration,

    /// The pod's current addresses. A value that has none of them is from another sandbox, and is not accepted
    #[arg(long, value_name = "IP", env = "POD_IPS", value_delimiter = ',')]
    address: Vec<String>,

    /// Also take the annotation straight from the controller, signed with this key. The webhook supplies it
    #[arg(long, value_name = "KEY", env = go_ahead::KEY_VARIABLE)]
    go_ahead_key: Option<String>,

    /// The pod's uid, for which that must be signed
    #[arg(long, value_name = "UID", env = go_ahead::UID_VARIABLE)]
    pod_uid: Option<String>,

    /// On timeout, let the pod start anyway
    #[arg(long)]
    fail_open: bool,

    /// A command to become afterwards, in place of an init container
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn timeout(text: &str) -> Result<Duration, String> {
    if text == "never" {
        Ok(Duration::MAX)
    } else {
        super::duration(text).map_err(|fault| format!("{fault}; or never"))
    }
}

fn words(value: &str) -> impl Iterator<Item = &str> {
    value.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty())
}

fn accept(value: &str, addresses: &[IpAddr]) -> Result<(), String> {
    if words(value).next().is_none() {
        Err("is empty".into())
    } else if addresses.is_empty()
        || [ANY_ADDRESS, api::RELEASED].iter().all(|wanted| words(value).any(|word| word == *wanted))
        || words(value).filter_map(|word| word.parse().ok()).any(|it| addresses.contains(&it))
    {
        Ok(())
    } else {
        Err(format!("holds \"{}\", which is not for {}", excerpt(value.trim(), 100), joined(addresses, " or ")))
    }
}

/// A sandbox that is made again, as after a node's restart, can get its old address. The annotation then still holds,
/// but the link is gone.
fn has_its_link(value: String) -> Result<String, String> {
    match words(&value).any(|word| word == api::LINKED) && agent::is_own_pod_unlinked() {
        true => Err("says that the pod is attached, but the node's agent has not linked this sandbox".into()),
        false => Ok(value),
    }
}

/// A container's first process ignores each signal that it does not handle, and an image can name any as the one that
/// stops it: nginx's names QUIT, Apache's WINCH, PostgreSQL's INT, HAProxy's USR1 and systemd's a real-time one.
fn stop_signals() -> io::Result<Vec<Signal>> {
    const POWER_FAILURE: i32 = 30;
    const REAL_TIME: std::ops::RangeInclusive<i32> = 34..=64;
    let mut kinds = vec![
        SignalKind::terminate(),
        SignalKind::interrupt(),
        SignalKind::quit(),
        SignalKind::hangup(),
        SignalKind::user_defined1(),
        SignalKind::user_defined2(),
    ];
    // On a terminal, WINCH means only that the window was resized.
    kinds.extend((!io::stdin().is_terminal()).then(SignalKind::window_change));
    if cfg!(all(target_os = "linux", target_env = "gnu")) {
        kinds.extend(REAL_TIME.chain([POWER_FAILURE]).map(SignalKind::from_raw));
    }
    kinds.into_iter().map(signal).collect()
}

/// For whoever finds the pod stuck, and runs `kubectl logs`.
fn explanation() -> String {
    format!(
        "waiting until this pod is steered. If this lasts, then its application, its CNF or the controller is not \
         ready, or no SdewanApplication selects the pod: the condition {} in `kubectl describe pod`, or `sdewan-sync explain POD`, says \
         which. To opt out, put the label sdewan.akraino.org/wait=false in the pod's template, or take out a `wait` \
         that was written there by hand, and create the pod again",
        api::STEERED
    )
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        self.wait().await?;
        let Some((program, arguments)) = self.command.split_first() else { return Ok(()) };
        Err(Command::new(program).args(arguments).exec()).with_context(|| format!("cannot run {}", program.display()))
    }

    /// The file alone is enough, so a fault here costs only time.
    async fn listen(&self, addresses: &[IpAddr]) -> Option<Listener> {
        let key = self.go_ahead_key.as_deref().filter(|key| !key.is_empty())?;
        let listener = match addresses.first().zip(self.pod_uid.as_deref()) {
            Some((&address, uid)) => Listener::bind(address, key, uid).await,
            None => Err(anyhow!("a go-ahead needs POD_IPS and {}", go_ahead::UID_VARIABLE)),
        };
        listener
            .inspect_err(|fault| super::warn(&format!("warning: {fault:#}. Going by the file alone, which is slower")))
            .ok()
    }

    async fn wait(&self) -> anyhow::Result<()> {
        let parse =
            |word: &str| word.parse().with_context(|| format!("--address or POD_IPS: \"{word}\" is no address"));
        let addresses: Vec<IpAddr> =
            self.address.iter().flat_map(|it| words(it)).map(parse).collect::<Result<_, _>>()?;
        let mut stop_signals = stop_signals()?;
        let listener = self.listen(&addresses).await;
        let (start, mut has_explained, mut go_ahead) = (Instant::now(), false, None);
        let fault = loop {
            let read = || std::fs::read_to_string(&self.file).map_err(|error| format!("cannot be read ({error})"));
            let value = go_ahead.take().map_or_else(read, Ok);
            match value.and_then(|value| accept(&value, &addresses).map(|()| value)).and_then(has_its_link) {
                Ok(value) => {
                    let is_released = words(&value).any(|word| word == api::RELEASED);
                    let outcome = if is_released { "released with no rule" } else { "steered" };
                    super::warn(&format!("{outcome}: {}", excerpt(value.trim(), 100)));
                    return Ok(());
                }
                Err(fault) if start.elapsed() >= self.timeout => break fault,
                Err(_) if !std::mem::replace(&mut has_explained, true) => super::warn(&explanation()),
                Err(_) => {}
            }
            let pause = if start.elapsed() < SLOW_AFTER { POLL } else { SLOW_POLL };
            tokio::select! {
                _ = select_all(stop_signals.iter_mut().map(|it| Box::pin(it.recv()))) => bail!("stopped while waiting"),
                Some(value) = async { listener.as_ref()?.next().await } => go_ahead = Some(value),
                () = tokio::time::sleep(pause) => {}
            }
        };
        let message = format!(
            "the pod is not steered after {:?}: {} {fault}. Check that the pod lists the readiness gate {}, that the \
             file projects the annotation of that name, and what `sdewan-sync explain` says of the pod",
            self.timeout,
            self.file.display(),
            api::STEERED
        );
        if !self.fail_open {
            bail!(message);
        }
        super::warn(&format!("warning: {message}. Starting anyway, because of --fail-open"));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_value_for_this_sandbox_is_accepted() {
        let own: [IpAddr; 2] = ["10.0.0.1".parse().unwrap(), "fd00::1".parse().unwrap()];
        for value in ["10.0.0.1", "10.0.0.1\n", "fd00:0::1,192.168.0.9", "10.0.0.1,released", ",any,released"] {
            assert_eq!(accept(value, &own), Ok(()), "{value}");
        }
        for value in ["", " \n", "10.0.0.10", "110.0.0.1", "released", "10.0.0.2,released", "any"] {
            assert!(accept(value, &own).is_err(), "{value}");
        }
        assert_eq!(accept("10.0.0.2", &[]), Ok(()));
    }
}

//! `agent`: starts a node's agent.

use anyhow::Context;
use kube::Api;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};
use tracing::{info, level_filters::LevelFilter};

use crate::{
    agent::Agent,
    api::object_name,
    cluster::client,
    observe::{
        http::{self, BindAddress},
        logging,
    },
};

#[derive(clap::Args)]
pub struct Args {
    /// The node that the agent runs on. It follows the SdewanNode of that name, in its own pod's namespace
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    node_name: String,

    /// The uid of the agent's own pod, with which it signs the status
    #[arg(long, value_name = "UID")]
    pod_uid: String,

    /// Where /healthz and /readyz are served; 0 turns them off
    #[arg(long, value_name = "ADDR", default_value = ":8081")]
    health_probe_bind_address: BindAddress,

    /// The form of the log, which goes to standard error
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t)]
    log_format: logging::Format,

    /// The least severe level that is logged: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let log = logging::Log::start(self.log_format, self.log_level);
        let outcome = self.link().await;
        log.flush().await;
        outcome
    }

    async fn link(self) -> anyhow::Result<()> {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        // Each pod takes six descriptors, and some runtimes start a container with room for 1,024.
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })
            .context("cannot raise the file limit")?;

        let api = Api::default_namespaced(client::connect().await?);
        let (is_ready, readiness) = watch::channel(false);
        let probes = self.health_probe_bind_address.serve(http::probes(move || *readiness.borrow())).await;
        probes.context("cannot serve the probes; choose another --health-probe-bind-address")?;
        info!(version = env!("CARGO_PKG_VERSION"), "started");
        tokio::select! {
            () = Agent { api, node: self.node_name, uid: self.pod_uid, is_ready }.run() => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        info!("stopping; the links stay");
        Ok(())
    }
}

//! `run`: starts the controller's tasks, and stops them in order.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, anyhow};
use ipnet::Ipv4Net;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
    task::JoinSet,
};
use tracing::{info, level_filters::LevelFilter};

use crate::{
    cluster::{self, LeadershipSource, lease::Election},
    cnf::Dialling,
    controller::Controller,
    index::{Index, Mode, Policy},
    observe::{
        Metrics, StateCollector,
        http::{self, BindAddress, Health},
        logging,
    },
    sync::{self, Reports},
};

#[derive(clap::Args)]
pub struct Args {
    /// How often each replica is read to find drift: seconds, or a time such as 30s
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = super::duration)]
    check_interval: Duration,

    /// Where /metrics is served; 0 turns it off
    #[arg(long, value_name = "ADDR", default_value = ":8080")]
    metrics_bind_address: BindAddress,

    /// Where /healthz and /readyz are served; 0 turns them off
    #[arg(long, value_name = "ADDR", default_value = ":8081")]
    health_probe_bind_address: BindAddress,

    /// Write only while holding the Lease, so that several copies can run
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    #[arg(value_name = "BOOL", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    leader_elect: bool,

    /// The Lease's namespace [default: the pod's, or the kubeconfig context's]
    #[arg(long, value_name = "NAMESPACE", value_parser = crate::api::object_name)]
    leader_election_namespace: Option<String>,

    /// Log each write that would be made, and change nothing on any CNF or in the cluster
    #[arg(long)]
    dry_run: bool,

    /// Remove rules of no known owner whose address is in these ranges
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    prune_cidrs: Vec<Ipv4Net>,

    /// The form of the log, which goes to standard error
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t)]
    log_format: logging::Format,

    /// The least severe level that is logged: error, warn or info
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,

    #[command(flatten)]
    policy: Policy,

    #[command(flatten)]
    dialling: Dialling,

    #[command(flatten)]
    webhook: crate::inject::Options,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        logging::start(self.log_format, self.log_level);
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let client = cluster::client::connect().await?;
        let webhook = self.webhook.start(client.clone()).await?;
        let index = Index::shared(self.policy, if self.dry_run { Mode::DryRun } else { Mode::Run });
        let (reports, metrics, health) = (
            Arc::<Reports>::default(),
            Arc::<Metrics>::default(),
            Arc::new(Health { webhook: webhook.clone(), ..Health::default() }),
        );
        let source = LeadershipSource::default();
        let leadership = source.subscribe();

        let mut registry = metrics.registry();
        let state = StateCollector {
            index: index.clone(),
            reports: reports.clone(),
            leadership: leadership.clone(),
            dry_run: self.dry_run,
        };
        registry.register_collector(Box::new(state));
        let probes = self.health_probe_bind_address.serve(http::probes(health.clone())).await;
        let scrapes = self.metrics_bind_address.serve(http::metrics(registry)).await;
        let (listed, has_listed) = oneshot::channel();
        let mut tasks = JoinSet::new();
        tasks.spawn(probes.context("cannot serve the probes; choose another --health-probe-bind-address")?);
        tasks.spawn(scrapes.context("cannot serve the metrics; choose another --metrics-bind-address")?);
        tasks.spawn(cluster::follow(client.clone(), index.clone(), listed));
        if !self.dry_run {
            tasks.spawn(Controller::new(client.clone(), index.clone(), reports.clone(), leadership.clone()).run());
        }
        let workers = tokio::spawn(sync::run(sync::Context {
            client: client.clone(),
            index,
            reports,
            metrics,
            leadership,
            dialling: self.dialling,
            check_interval: self.check_interval,
            prune: self.prune_cidrs,
            dry_run: self.dry_run,
        }));
        info!(version = env!("CARGO_PKG_VERSION"), dry_run = self.dry_run, "started");

        let namespace = self.leader_election_namespace.as_deref().unwrap_or(client.default_namespace());
        let mut election = (self.leader_elect && !self.dry_run).then(|| Election::new(client.clone(), namespace));
        let lead = async {
            if has_listed.await.is_ok() {
                info!("the cluster is listed");
                health.has_listed.store(true, Relaxed);
                match &mut election {
                    Some(election) => election.campaign(&source).await,
                    None => drop(source.grant(None)),
                }
            }
            std::future::pending().await
        };
        let stop = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
                _ = tasks.join_next() => health.has_lost_a_task.store(true, Relaxed),
            }
            info!("stopping once the writes in flight have finished");
            source.stop();
            std::future::pending().await
        };
        // The lease is renewed until the last write has finished, so that no standby writes beside it.
        let workers = tokio::select! {
            ended = workers => ended,
            never = lead => never,
            never = stop => never,
        };
        if let Some(election) = election {
            election.resign().await;
        }
        if let Some(webhook) = webhook {
            webhook.drain().await;
        }
        match workers {
            Ok(Ok(())) if !health.has_lost_a_task.load(Relaxed) => Ok(()),
            _ => Err(anyhow!("a core task has died; this is a bug, and a restart picks up where it left off")),
        }
    }
}

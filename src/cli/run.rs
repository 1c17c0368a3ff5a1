//! `run`: starts the controller, and stops it in order.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use ipnet::Ipv4Net;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
};
use tracing::{info, level_filters::LevelFilter};

use super::pipeline::{Pipeline, Setup};
use crate::{
    cluster::{
        client,
        lease::{self, Election},
    },
    cnf::Dialling,
    index::{Mode, Policy},
    inject,
    model::{Counters, LeadershipSource},
    observe::{
        http::{self, BindAddress},
        logging,
    },
    replica::Settings,
    report::{LinkOptions, Links},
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

    /// Write only while holding the Lease, by which commands tell that a controller is at work
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    #[arg(value_name = "BOOL", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    leader_elect: bool,

    /// The namespace of the Lease and of the agents [default: the pod's, or the kubeconfig context's]
    #[arg(long, value_name = "NAMESPACE", value_parser = crate::api::object_name)]
    leader_election_namespace: Option<String>,

    /// Log each write that would be made, and change nothing on any CNF or in the cluster
    #[arg(long)]
    dry_run: bool,

    /// Remove rules of no known owner whose address is in these ranges
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    prune_cidrs: Vec<Ipv4Net>,

    /// The most rules that a confined namespace's applications may have on one CNF, or 0 for no such limit
    #[arg(long, value_name = "RULES", default_value_t = 10_000)]
    max_rules_per_namespace: usize,

    /// Put back other people's routes in table 40 that a replica has lost and still has the records of
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    #[arg(value_name = "BOOL", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    restore_routes: bool,

    /// The form of the log, which goes to standard error
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t)]
    log_format: logging::Format,

    /// The least severe level that is logged: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,

    #[command(flatten)]
    policy: Policy,

    #[command(flatten)]
    dialling: Dialling,

    #[command(flatten)]
    links: LinkOptions,

    #[command(flatten)]
    webhook: inject::Options,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let log = logging::Log::start(self.log_format, self.log_level);
        let outcome = self.control().await;
        log.flush().await;
        outcome
    }

    async fn control(self) -> anyhow::Result<()> {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let client = client::connect().await?;
        let (source, counters) = (LeadershipSource::default(), Arc::<Counters>::default());
        let holds_selected_pods = self.webhook.holds_selected_pods();
        // The webhook writes its certificate and its entries, and would hold pods that a dry run never lets go.
        let started = match self.dry_run {
            true => None,
            false => self.webhook.start(client.clone(), self.policy.cnf_namespaces(), source.subscribe()).await?,
        };
        let (webhook, calls) = started.unzip();
        let ((listed, mut has_listed), (scrapes, scrape_requests)) = (watch::channel(false), mpsc::channel(4));

        let (is_listed, admission) = (has_listed.clone(), webhook.clone());
        let probes = http::probes(move || *is_listed.borrow() && admission.as_ref().is_none_or(|it| it.is_ready()));
        let probes = self.health_probe_bind_address.serve(probes).await;
        probes.context("cannot serve the probes; choose another --health-probe-bind-address")?;
        let metrics = self.metrics_bind_address.serve(http::metrics(counters.clone(), scrapes)).await;
        metrics.context("cannot serve the metrics; choose another --metrics-bind-address")?;

        let Self { check_interval, max_rules_per_namespace, restore_routes, dry_run, .. } = self;
        let settings = Settings {
            check_interval,
            prune: self.prune_cidrs,
            max_rules_per_namespace,
            restore_routes,
            dry_run,
            counters,
        };
        let mode = if dry_run { Mode::DryRun } else { Mode::Run };
        let pinger = client::connect().await?;
        let namespace = self.leader_election_namespace.as_deref().unwrap_or(client.default_namespace());
        let links = if dry_run { Links::default() } else { Links::new(self.links, namespace) };
        let setup = Setup { policy: self.policy, mode, settings, dialling: self.dialling, links };
        let mut pipeline = Pipeline::start(&client, pinger, setup, source.subscribe());
        pipeline.answer(scrape_requests);
        if let Some((webhook, calls)) = webhook.as_ref().zip(calls) {
            pipeline.serve_webhook(calls, webhook.signer(), holds_selected_pods);
        }
        info!(version = env!("CARGO_PKG_VERSION"), dry_run, "started");

        let mut election =
            (self.leader_elect && !dry_run).then(|| Election::new(client.clone(), namespace, pipeline.sight()));
        let work = async {
            if pipeline.run_until(Pipeline::has_listed).await {
                info!("the cluster is listed");
                listed.send_replace(true);
                pipeline.run_until(|_| false).await;
            }
        };
        let lead = async {
            let _ = has_listed.wait_for(|&is_listed| is_listed).await;
            match &mut election {
                Some(election) => election.campaign(&source).await,
                None => drop(source.grant(None)),
            }
            if !dry_run {
                lease::declare_unelected(&client, namespace).await;
            }
            std::future::pending().await
        };
        let stop = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            info!("stopping once the writes in flight have finished");
            source.stop();
            std::future::pending().await
        };
        // The lease is renewed until the last write has finished, so that no standby writes beside it.
        tokio::select! {
            () = work => {}
            never = lead => never,
            never = stop => never,
        }
        if let Some(election) = election {
            election.resign().await;
        }
        if let Some(webhook) = webhook {
            webhook.drain().await;
        }
        Ok(())
    }
}

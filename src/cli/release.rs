//! `release`: frees applications of our finalizer when the controller is gone.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use anyhow::{anyhow, bail};
use kube::{Api, Client, ResourceExt, api::ListParams};
use tokio::{sync::oneshot, time::timeout};
use tracing::level_filters::LevelFilter;

use crate::{
    api,
    cluster::{self, LeadershipSource, client, lease, slim},
    cnf::Dialling,
    controller::finalizer,
    index::{Index, Key, Mode, Policy, Shared},
    observe::logging,
    sync::{self, Reports},
    text::joined,
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("rules").required(true))]
pub struct Args {
    /// Leave the rules on the CNFs. Needs only the API server
    #[arg(long, group = "rules")]
    keep_rules: bool,

    /// Remove the rules first. Must run where the CNFs' pods can be reached, with the controller's flags
    #[arg(long, group = "rules")]
    remove_rules: bool,

    /// How long to wait for the replicas. Applications with rules left keep their finalizer
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = super::duration)]
    timeout: Duration,

    #[command(flatten)]
    policy: Policy,

    #[command(flatten)]
    dialling: Dialling,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        logging::start(logging::Format::Text, LevelFilter::INFO);
        let client = client::connect().await?;
        // Someone who may not list Leases is taken at their word that the controller is stopped.
        if let Ok(Some(namespace)) = lease::live_leader(&client).await {
            bail!("a controller is still running in namespace {namespace}, and would undo this; stop it first");
        }
        let applications = match Api::<slim::Application>::all(client.clone()).list(&ListParams::default()).await {
            Ok(list) => list.items,
            Err(error) if client::status_code(&error) == Some(404) && self.keep_rules => Vec::new(),
            Err(error) if client::status_code(&error) == Some(404) => {
                bail!("the CRD is missing; {}", client::INSTALL_CRD)
            }
            Err(error) => bail!("cannot list the applications: {}", client::describe(&error)),
        };
        let mut faults = if self.remove_rules { self.clear_replicas(&client).await? } else { BTreeMap::new() };
        let mut released = 0;
        for application in applications {
            let key = slim::key(&application);
            if faults.contains_key(&key) {
                continue;
            }
            match free(&client, &key, application).await {
                Ok(false) => {}
                Ok(true) => {
                    writeln!(io::stdout(), "released {key}")?;
                    released += 1;
                }
                Err(error) => drop(faults.insert(key, client::describe(&error))),
            }
        }
        writeln!(io::stdout(), "{released} released")?;
        if !faults.is_empty() {
            let lines = joined(faults.iter().map(|(key, fault)| format!("{key}: {fault}")), "\n");
            bail!("not all is released; correct the causes and run this again\n{lines}");
        }
        Ok(())
    }

    /// Runs the controller's own workers with nothing wanted. Returns what is held up, and by what.
    async fn clear_replicas(self, client: &Client) -> anyhow::Result<BTreeMap<Key, String>> {
        let (index, reports) = (Index::shared(self.policy, Mode::Release), Arc::<Reports>::default());
        let (source, (listed, has_listed)) = (LeadershipSource::default(), oneshot::channel());
        tokio::spawn(cluster::follow(client.clone(), index.clone(), listed));
        timeout(self.timeout, has_listed).await.map_err(|_| anyhow!("the cluster cannot be listed; see above"))??;
        source.grant(None);
        let workers = tokio::spawn(sync::run(sync::Context {
            client: client.clone(),
            index: index.clone(),
            reports: reports.clone(),
            metrics: Arc::default(),
            leadership: source.subscribe(),
            dialling: self.dialling,
            check_interval: Duration::from_secs(5),
            prune: Vec::new(),
            dry_run: false,
        }));
        let cleared = async {
            while !holdups(&index, &reports).is_empty() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        let _ = timeout(self.timeout, cleared).await;
        let holdups = holdups(&index, &reports);
        source.stop();
        workers.await??;
        Ok(holdups)
    }
}

/// By application; and by CNF, for one that no application names but that may hold records of ours.
fn holdups(index: &Shared, reports: &Reports) -> BTreeMap<Key, String> {
    let (index, board) = (index.lock(), reports.board());
    let mut holdups = BTreeMap::new();
    for (key, cnf) in index.cnfs() {
        let epoch = cnf.goal.borrow().epoch;
        let behind = board.replicas(&index, key).into_iter().filter(|replica| !replica.has_settled(epoch));
        let holdup = joined(behind.map(|replica| replica.holdup()), " ");
        if !holdup.is_empty() {
            let concerned = cnf.applications.iter().chain(cnf.applications.is_empty().then_some(key));
            holdups.extend(concerned.map(|key| (key.clone(), holdup.clone())));
        }
    }
    holdups
}

/// Returns whether the application had our finalizer.
async fn free(client: &Client, key: &Key, mut application: slim::Application) -> kube::Result<bool> {
    loop {
        let rest = finalizer::without(application.finalizers(), &[api::FINALIZER]);
        if rest == application.finalizers() {
            return Ok(false);
        }
        match finalizer::set(client, key, &application.resource_version().unwrap_or_default(), &rest).await {
            Err(error) if matches!(client::status_code(&error), Some(404 | 409)) => {
                match Api::namespaced(client.clone(), key.namespace()).get_opt(key.name()).await? {
                    Some(newer) => application = newer,
                    None => return Ok(false),
                }
            }
            outcome => return outcome.map(|()| true),
        }
    }
}

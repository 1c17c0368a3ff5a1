//! One task for each replica, its only writer: read, plan, write, check. Joins `index`, `plan` and `cnf`.

mod adviser;
mod journal;
mod keyring;
mod report;
mod reporter;
mod schedule;
mod worker;

use std::{collections::HashSet, sync::Arc, time::Duration};

use ipnet::Ipv4Net;
use kube::Client;
pub use report::{Board, News, ReplicaView, Report, Reports};
use tokio::task::{JoinError, JoinSet};

use crate::{cluster::Leadership, cnf::Dialling, index::Shared, observe::Metrics};

/// What every worker shares.
pub struct Context {
    pub client: Client,
    pub index: Shared,
    pub reports: Arc<Reports>,
    pub metrics: Arc<Metrics>,
    pub leadership: Leadership,
    pub dialling: Dialling,
    pub check_interval: Duration,
    pub prune: Vec<Ipv4Net>,
    pub dry_run: bool,
}

/// Keeps a worker on every replica. Ends when told to stop and each write in flight has finished.
pub async fn run(context: Context) -> Result<(), JoinError> {
    let context = Arc::new(context);
    let replicas_changed = context.index.lock().replicas_changed.clone();
    let mut workers = JoinSet::new();
    // By address, so that a pod that inherits one waits for the last write to it.
    let mut attended = HashSet::new();
    while !context.leadership.is_stopping() {
        for cnf in context.index.lock().cnfs().values() {
            let mut replicas = cnf.goal.borrow().replicas.clone();
            replicas.sort_by_key(|replica| !replica.life.ready);
            for replica in replicas.into_iter().filter(|replica| attended.insert(replica.identity.address)) {
                let address = replica.identity.address;
                let work = worker::run(context.clone(), replica.identity, cnf.goal.subscribe());
                workers.spawn(async move {
                    work.await;
                    address
                });
            }
        }
        tokio::select! {
            () = replicas_changed.notified() => {}
            () = context.leadership.clone().stopping() => {}
            Some(ended) = workers.join_next() => drop(attended.remove(&ended?)),
        }
    }
    while let Some(ended) = workers.join_next().await {
        ended?;
    }
    Ok(())
}

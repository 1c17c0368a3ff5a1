//! A replica's credentials. A CNF reads its Secrets only as it starts, so the newest are not always the right ones.

use std::sync::Arc;

use tokio::sync::{Notify, watch};

use super::Context;
use crate::{
    api::Reason,
    cluster::secrets,
    cnf::{self, Credentials, Endpoint, Session},
    index::{Identity, Problem},
};

#[derive(Default)]
struct Fetched {
    /// The oldest that were read: a standby's best guess at what the replica started with.
    first: Option<Credentials>,
    latest: Option<Credentials>,
    error: Option<String>,
}

pub struct Keyring {
    context: Arc<Context>,
    endpoint: Endpoint,
    fetched: watch::Receiver<Fetched>,
    refresh: Arc<Notify>,
    working: Option<Credentials>,
    /// The Secrets' content, if the replica has refused it.
    refused: Option<Credentials>,
}

impl From<cnf::Error> for Problem {
    fn from(error: cnf::Error) -> Self {
        Self::new(error.reason(), error.to_string())
    }
}

impl Keyring {
    /// The future reads the Secrets for ever. It runs beside the worker, so that no write waits on the API server.
    pub fn new(context: Arc<Context>, replica: Identity) -> (Self, impl Future<Output = ()>) {
        let (sender, fetched) = watch::channel(Fetched::default());
        let refresh = Arc::new(Notify::new());
        let endpoint = context.dialling.endpoint(replica.address, replica.pod.namespace());
        let keyring = Self {
            context: context.clone(),
            endpoint,
            fetched,
            refresh: refresh.clone(),
            working: None,
            refused: None,
        };
        let fetch = async move {
            loop {
                let outcome = secrets::credentials(&context.client, &replica).await;
                sender.send_if_modified(|fetched| {
                    let before = (fetched.latest.clone(), fetched.error.take());
                    match outcome {
                        Ok(latest) => {
                            fetched.first.get_or_insert_with(|| latest.clone());
                            fetched.latest = Some(latest);
                        }
                        Err(error) => fetched.error = Some(error),
                    }
                    (&before.0, &before.1) != (&fetched.latest, &fetched.error)
                });
                let _ = tokio::time::timeout(context.check_interval, refresh.notified()).await;
            }
        };
        (keyring, fetch)
    }

    /// Tries what the Secrets hold now, and falls back on each part that worked before.
    pub async fn open(&mut self) -> Result<Session, Problem> {
        let _ = self.fetched.wait_for(|fetched| fetched.latest.is_some() || fetched.error.is_some()).await;
        let (first, latest, error) = {
            let fetched = self.fetched.borrow_and_update();
            (fetched.first.clone(), fetched.latest.clone(), fetched.error.clone())
        };
        let (Some(latest), Some(older)) = (latest, self.working.clone().or(first)) else {
            self.refresh.notify_one();
            return Err(Problem::new(Reason::SecretUnavailable, error.unwrap_or_default()));
        };
        let mut attempt = latest.clone();
        loop {
            match Session::open(&self.endpoint, &attempt, self.context.metrics.clone()).await {
                Ok(session) => {
                    self.refused = (attempt != latest).then_some(latest);
                    self.working = Some(attempt);
                    return Ok(session);
                }
                Err(cnf::Error::Certificate(_)) if attempt.ca != older.ca => attempt.ca.clone_from(&older.ca),
                Err(cnf::Error::Login) if attempt.password != older.password => {
                    attempt.password.clone_from(&older.password);
                }
                Err(error) => {
                    if matches!(error, cnf::Error::Certificate(_) | cnf::Error::Login) {
                        self.refresh.notify_one();
                    }
                    return Err(error.into());
                }
            }
        }
    }

    /// Whether the Secrets hold something that the replica has not been offered.
    pub fn has_untried(&self) -> bool {
        let latest = &self.fetched.borrow().latest;
        *latest != self.working && *latest != self.refused
    }

    pub fn needs_restart(&self) -> bool {
        self.refused.is_some() && self.refused == self.fetched.borrow().latest
    }

    /// Until the Secrets change.
    pub async fn changed(&mut self) {
        if self.fetched.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

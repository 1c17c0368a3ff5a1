//! A replica's credentials. A CNF reads its Secrets only as it starts, so the newest are not always the right ones.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use tokio::sync::{Notify, watch};

use crate::{
    cnf::{self, Endpoint, Session},
    model::{Counters, Credentials, Identity, Problem, Reason},
};

/// An error completes "Replica X: ...".
pub type ReadSecrets = Arc<dyn Fn(Identity) -> BoxFuture<'static, Result<Credentials, String>> + Send + Sync>;

#[derive(Clone, Default, PartialEq)]
struct Known {
    /// The last that worked. Until some have, the oldest that were read: a guess at what the replica started with.
    older: Option<Credentials>,
    latest: Option<Credentials>,
    error: Option<String>,
}

#[derive(Default)]
pub struct Keyring {
    known: watch::Sender<Known>,
    refresh: Notify,
}

impl Keyring {
    /// Reads the Secrets for ever, beside the writes, so that none waits on the API server.
    pub async fn follow(&self, read: ReadSecrets, replica: Identity, interval: Duration, on_change: impl Fn()) {
        loop {
            let outcome = read(replica.clone()).await;
            let mut is_changed = false;
            self.known.send_modify(|known| {
                let was_asked = known.latest.is_some() || known.error.is_some();
                known.error = outcome.as_ref().err().cloned();
                if let Ok(latest) = outcome {
                    known.older.get_or_insert_with(|| latest.clone());
                    is_changed = known.latest.replace(latest.clone()) != Some(latest) && was_asked;
                }
            });
            if is_changed {
                on_change();
            }
            let _ = tokio::time::timeout(interval, self.refresh.notified()).await;
        }
    }

    /// Tries what the Secrets hold now, and falls back on each part that worked before. Says whether it had to.
    pub async fn open(&self, endpoint: &Endpoint, counters: &Arc<Counters>) -> Result<(Session, bool), Problem> {
        let _ = self.known.subscribe().wait_for(|known| known.latest.is_some() || known.error.is_some()).await;
        let Known { older, latest, error } = self.known.borrow().clone();
        let Some((latest, older)) = latest.zip(older) else {
            self.refresh.notify_one();
            return Err(Problem::new(Reason::SecretUnavailable, error.unwrap_or_default()));
        };
        let mut attempt = latest.clone();
        loop {
            match Session::open(endpoint, &attempt, counters.clone()).await {
                Ok(session) => {
                    let fell_back = attempt != latest;
                    self.known.send_modify(|known| known.older = Some(attempt));
                    return Ok((session, fell_back));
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
}

//! Keeps a webhook entry for each application's selectors, so that the API server calls us for selected pods alone,
//! and refuses those alone while no controller answers.

mod entries;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Context;
use k8s_openapi::api::admissionregistration::v1::WebhookClientConfig;
use tokio::{sync::watch, time::sleep};
use tracing::{info, warn};

use self::entries::{Plan, Surroundings};
use super::{
    CHECK_INTERVAL, RETRY_DELAY, Webhook,
    configurations::{self, Configuration, Configurations, Failure},
};
use crate::{
    model::{Holding, Leadership, Scopes},
    text::some_of,
};

/// Where the API server calls for a pod that may or may not be selected.
pub const UNDECIDED_PATH: &str = "/undecided";
/// API servers learn of a new entry through a watch of their own, within a few milliseconds. The pause also gathers a
/// burst of edits into few writes.
const SETTLING: Duration = Duration::from_millis(100);

pub struct Keeper {
    pub api: Configurations,
    /// The name of the chart's configuration, which says where the webhook is served.
    pub labelled: String,
    /// The name of the configuration whose entries are kept. Nothing, if only labelled pods wait.
    pub selected: Option<String>,
    pub own_namespace: String,
    pub webhook: Arc<Webhook>,
    pub leadership: Leadership,
}

impl Keeper {
    /// Never ends. A standby writes nothing, but knows what is held when its turn comes.
    pub async fn run(mut self, mut changes: watch::Receiver<()>) {
        let mut holding = Holding::default();
        loop {
            changes.mark_unchanged();
            let mut pause = CHECK_INTERVAL;
            if let Some(scopes) = self.webhook.index.scopes().await {
                let outcome = self.keep(&scopes, &mut holding.scopes).await;
                if outcome.is_err() {
                    pause = RETRY_DELAY;
                }
                let fault = outcome.err().and_then(Failure::in_words);
                if let Some(fault) = fault.as_ref().filter(|_| fault != holding.fault) {
                    warn!("cannot keep the webhook's entries, and will keep trying: {fault}");
                }
                holding.fault = fault;
                if self.selected.is_some() {
                    self.webhook.index.tell(holding.clone()).await;
                }
            }
            tokio::select! {
                () = self.webhook.index.scopes_changed() => {}
                () = self.leadership.changed() => {}
                Ok(()) = changes.changed() => {}
                () = sleep(pause) => {}
            }
        }
    }

    /// Brings the entries in line, and `held` up to date. `held` stays as it was if the entries cannot be read.
    async fn keep(&self, scopes: &Scopes, held: &mut Scopes) -> Result<(), Failure> {
        // A renewal writes its caBundle to the chart's configuration first. Read in the other order, that is never the
        // older of the two.
        let selected = match &self.selected {
            Some(name) => Some(self.read_selected(name, held).await?),
            None => None,
        };
        let labelled = self.api.0.get(&self.labelled).await?;
        if self.leadership.term().is_some() {
            self.api.switch_on(&labelled).await?;
        }
        let Some(selected) = selected else { return Ok(()) };

        let client_config = client_config(&labelled)?;
        let surroundings = Surroundings {
            own_namespace: &self.own_namespace,
            cnf_namespaces: &self.webhook.cnf_namespaces,
            client_config: &client_config,
        };
        let plan = Plan::new(scopes, &surroundings);
        // Managed clusters add to our selectors, so entries are compared by name, which is a hash of what we wrote.
        let stored = configurations::entries(&selected);
        let names: BTreeSet<_> = stored.iter().map(|entry| entry.name.as_str()).collect();
        *held = plan.held_by(&names);
        let is_trusted = stored.iter().all(|entry| entry.client_config.ca_bundle == client_config.ca_bundle);
        if self.leadership.term().is_none() || is_trusted && plan.names() == names {
            return Ok(());
        }
        self.api.replace_entries(&selected, plan.entries(&surroundings)).await?;
        info!(entries = plan.names().len(), "the webhook's entries follow the applications");
        if let crowded @ [_, ..] = plan.crowded().as_slice() {
            warn!("there are too many selectors for {}, so every new pod there needs the controller", some_of(crowded));
        }
        sleep(SETTLING).await;
        held.clone_from(scopes);
        Ok(())
    }

    async fn read_selected(&self, name: &str, held: &mut Scopes) -> kube::Result<Configuration> {
        let read = self.api.0.get(name).await;
        if matches!(&read, Err(kube::Error::Api(status)) if status.code == 404) {
            held.clear();
        }
        read
    }
}

fn client_config(labelled: &Configuration) -> anyhow::Result<WebhookClientConfig> {
    let first = configurations::entries(labelled).first();
    let first = first.context("the chart's MutatingWebhookConfiguration has no entry; apply the chart again")?;
    Ok(WebhookClientConfig { ca_bundle: configurations::ca_bundle(labelled).cloned(), ..first.client_config.clone() })
}

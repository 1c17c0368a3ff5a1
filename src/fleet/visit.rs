//! Working on every site at once, each at its own pace.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::future::join_all;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject},
    core::{GroupVersionKind, Request},
    discovery::{self, Scope},
    error::DiscoveryError,
};
use tokio::sync::Semaphore;

use super::{Manifest, SITES_AT_ONCE, Site, fault::Fault};
use crate::{api::SdewanApplication, cluster::client};

/// A healthy site takes this long at most, and saying why it waits would only alarm.
const USUAL_WAIT: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

pub trait Progress {
    fn waiting(&self, site: &Site, cause: &str);
    fn finished(&self, site: &Site, outcome: &Result<String, String>);
}

pub struct Visit<'a> {
    site: &'a Site,
    slots: &'a Semaphore,
    progress: &'a dyn Progress,
    holdup: RefCell<Option<String>>,
    kinds: RefCell<Vec<(GroupVersionKind, ApiResource, Scope)>>,
}

/// For each site, in order, what was done there or why it fell short.
pub async fn visit_all(
    sites: &[Site],
    timeout: Duration,
    progress: &dyn Progress,
    work: impl AsyncFn(&Visit) -> Result<String, Fault>,
) -> Vec<Result<String, String>> {
    let slots = Semaphore::new(SITES_AT_ONCE);
    let visit = async |site| {
        let visit = Visit { site, slots: &slots, progress, holdup: RefCell::default(), kinds: RefCell::default() };
        let outcome = match tokio::time::timeout(timeout, work(&visit)).await {
            Ok(outcome) => outcome.map_err(|fault| fault.to_string()),
            Err(_) => Err(format!(
                "timed out after {timeout:?}: {}",
                visit.holdup.take().unwrap_or("it does not answer".into())
            )),
        };
        progress.finished(site, &outcome);
        outcome
    };
    join_all(sites.iter().map(visit)).await
}

impl Visit<'_> {
    /// Tries until it succeeds, or fails in a way that trying again cannot mend.
    pub(super) async fn persist<T>(&self, attempt: impl AsyncFn(&Client) -> Result<T, Fault>) -> Result<T, Fault> {
        let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_factor(1.5);
        let mut pauses = backoff.with_max_delay(LONGEST_PAUSE).without_max_times().build();
        let (start, mut shown) = (Instant::now(), None);
        loop {
            let slot = self.slots.acquire().await;
            let client = self.site.client().await?;
            let outcome = match attempt(client).await {
                // A server that is starting refuses requests, and lacks kinds, that it will have in a moment.
                Err(Fault::Final(cause)) if is_starting(client).await => {
                    Err(Fault::Pending(format!("not ready: {cause}")))
                }
                Err(Fault::Final(_)) => attempt(client).await,
                outcome => outcome,
            };
            drop(slot);
            let Err(fault @ (Fault::Unreachable(_) | Fault::Pending(_))) = outcome else {
                self.holdup.take();
                return outcome;
            };
            self.holdup.replace(Some(fault.to_string()));
            let is_news = matches!(fault, Fault::Unreachable(_)) || start.elapsed() > USUAL_WAIT;
            if is_news && shown.replace(fault.clone()).as_ref() != Some(&fault) {
                self.progress.waiting(self.site, &fault.to_string());
            }
            tokio::time::sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
        }
    }

    /// Nothing, if the site does not have the manifest's kind.
    pub(super) async fn api_for(
        &self,
        client: &Client,
        manifest: &Manifest,
    ) -> Result<Option<Api<DynamicObject>>, Fault> {
        let known = self.kinds.borrow().iter().find(|(kind, ..)| *kind == manifest.kind).cloned();
        let (resource, scope) = match known {
            _ if manifest.is_application() => (ApiResource::erase::<SdewanApplication>(&()), Scope::Namespaced),
            Some((_, resource, scope)) => (resource, scope),
            None => match discovery::pinned_kind(client, &manifest.kind).await {
                Ok((resource, capabilities)) => {
                    self.kinds.borrow_mut().push((manifest.kind.clone(), resource.clone(), capabilities.scope.clone()));
                    (resource, capabilities.scope)
                }
                Err(kube::Error::Discovery(DiscoveryError::MissingKind(_))) => return Ok(None),
                Err(error) if client::status_code(&error) == Some(404) => return Ok(None),
                Err(error) => return Err(error.into()),
            },
        };
        let namespace = manifest.namespace.as_deref().unwrap_or(client.default_namespace());
        Ok(Some(match scope {
            Scope::Cluster => Api::all_with(client.clone(), &resource),
            Scope::Namespaced => Api::namespaced_with(client.clone(), namespace, &resource),
        }))
    }
}

async fn is_starting(client: &Client) -> bool {
    let Ok(request) = Request::new("").get("readyz", &Default::default()) else { return false };
    client.request_text(request).await.is_err_and(|error| client::status_code(&error) == Some(500))
}

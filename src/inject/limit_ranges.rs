//! The least that each namespace's LimitRanges let a container ask for.

use std::{collections::BTreeMap, pin::pin, time::Duration};

use futures::StreamExt;
use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{
    Api, Client, Resource,
    runtime::watcher::{self, Event, watcher},
};
use parking_lot::Mutex;
use serde::Deserialize;
use tracing::warn;

use super::{WATCH_SECONDS, patch::Quantities};
use crate::{cluster::slim, model::Key, text::excerpt};

/// Pods are admitted meanwhile, only with a larger init container.
const RETRY: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = core::LimitRange)]
struct LimitRange {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Spec {
    limits: Option<Vec<Limit>>,
}

#[derive(Clone, Debug, Deserialize)]
struct Limit {
    r#type: String,
    #[serde(default)]
    min: Quantities,
}

impl LimitRange {
    fn minimums(&self) -> Quantities {
        let for_containers = self.spec.limits.iter().flatten().filter(|limit| limit.r#type == "Container");
        Quantities::largest(for_containers.map(|limit| &limit.min))
    }
}

/// Holds nothing while the LimitRanges are not listed.
#[derive(Default)]
pub struct LimitRanges(Mutex<Option<BTreeMap<Key, Quantities>>>);

impl LimitRanges {
    /// Nothing, if the LimitRanges cannot be read.
    pub fn minimums(&self, namespace: &str) -> Option<Quantities> {
        let known = self.0.lock();
        let in_namespace = known.as_ref()?.range(Key::range(Some(namespace)));
        Some(Quantities::largest(in_namespace.map(|(_, minimums)| minimums)))
    }

    /// Never ends.
    pub async fn follow(&self, client: Client) {
        loop {
            let error = self.follow_until_error(client.clone()).await;
            *self.0.lock() = None;
            // The other watches tell of an outage. Only a missing permission would go unnoticed.
            if let Some(watcher::Error::InitialListFailed(kube::Error::Api(status))) = error
                && status.code == 403
            {
                let cause = excerpt(&status.message, 600);
                warn!("the init container copies each pod's resources, since LimitRanges cannot be read: {cause}");
                tokio::time::sleep(20 * RETRY).await;
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn follow_until_error(&self, client: Client) -> Option<watcher::Error> {
        let config = watcher::Config::default().timeout(WATCH_SECONDS);
        let mut events = pin!(watcher(Api::<LimitRange>::all(client), config));
        let mut listed = BTreeMap::new();
        loop {
            let event = match events.next().await? {
                Ok(event) => event,
                Err(error) => return Some(error),
            };
            let mut known = self.0.lock();
            match event {
                Event::Init => listed.clear(),
                Event::InitApply(range) => {
                    listed.insert(slim::key(&range), range.minimums());
                }
                Event::InitDone => *known = Some(std::mem::take(&mut listed)),
                Event::Apply(range) => {
                    known.get_or_insert_default().insert(slim::key(&range), range.minimums());
                }
                Event::Delete(range) => {
                    known.get_or_insert_default().remove(&slim::key(&range));
                }
            }
        }
    }
}

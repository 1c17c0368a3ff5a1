//! The watch on applications, guarded by their CRD: deleting or replacing the CRD must not pass for a user's edits.

use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{Api, Client, Resource, runtime::watcher::Config};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::{
    client, feeder, slim,
    watch::{self, Change},
};
use crate::{
    api,
    index::{Doubt, Index, Shared},
};

/// API servers go on serving a replaced CRD's schema for a moment.
const SCHEMA_LAG: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = CustomResourceDefinition)]
struct Crd {
    metadata: ObjectMeta,
    spec: Value,
}

impl Crd {
    fn doubt(&self) -> Option<Doubt> {
        let has_our_fields = |version: &Value| {
            let fields = &version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"];
            version["name"] == "v1alpha1" && api::OWN_FIELDS.iter().all(|field| fields.get(field).is_some())
        };
        if self.metadata.deletion_timestamp.is_some() {
            Some(Doubt::CrdDeleting)
        } else {
            (!self.spec["versions"].as_array().into_iter().flatten().any(has_our_fields)).then_some(Doubt::CrdReplaced)
        }
    }
}

pub async fn follow(client: &Client, index: &Shared) {
    let mut guard = Guard { api: Api::all(client.clone()), index, doubt: None };
    let only_ours = Config::default().fields(&format!("metadata.name={}", api::CRD_NAME));
    let mut crd_events = watch::logged(guard.api.clone(), only_ours).boxed();
    let start = || watch::logged(Api::<slim::Application>::all(client.clone()), Config::default()).boxed();
    let mut events = start();
    let mut feeder = feeder::Feeder::new(
        Doubt::ListingApplications,
        |index: &Index| index.applications().keys().cloned().collect(),
        |index: &mut Index, key, object: Option<slim::Application>| {
            index.set_application(key, object.map(slim::Application::project));
        },
    );
    loop {
        let event = tokio::select! {
            Some(event) = events.next() => Some(event),
            _ = crd_events.next() => None,
        };
        // The watch on the CRD may trail the one on applications, so ask.
        let must_ask = event.as_ref().is_none_or(|event| may_remove_rules(event, &index.lock()));
        if must_ask && guard.has_recovered().await {
            // What was listed under the other CRD lacks our fields, and their return gives no event.
            events = start();
        } else if let Some(event) = event {
            feeder.apply(&mut index.lock(), event);
        }
    }
}

fn may_remove_rules(event: &Change<slim::Application>, index: &Index) -> bool {
    match event {
        Change::Listing | Change::Behind | Change::CaughtUp => false,
        Change::Listed | Change::Deleted(_) => true,
        Change::Applied(object) => {
            let known = index.applications().get(&slim::key(object));
            object.metadata.deletion_timestamp.is_some() && !known.is_some_and(|known| known.application.deleting)
                || known.is_some_and(|known| Some(known.application.generation) != object.metadata.generation)
        }
    }
}

struct Guard<'a> {
    api: Api<Crd>,
    index: &'a Shared,
    doubt: Option<Doubt>,
}

impl Guard<'_> {
    /// Reads the CRD and tells the index. True if it has just become sound again.
    async fn has_recovered(&mut self) -> bool {
        let doubt = self.read().await;
        if std::mem::replace(&mut self.doubt, doubt) == doubt {
            return false;
        }
        let crd = api::CRD_NAME;
        match doubt {
            Some(Doubt::CrdDeleting) => error!(
                "the CRD {crd} is being deleted, so no rule is removed; save the applications, stop the controller \
                 and run `sdewan-sync release --keep-rules`"
            ),
            Some(Doubt::CrdReplaced) => error!(
                "the CRD {crd} lacks this controller's fields, so no rule is removed and no application is written \
                 to; replace it with `sdewan-sync crd | kubectl apply --server-side --force-conflicts -f -`"
            ),
            Some(_) => error!("the CRD {crd} is missing, so no rule is removed; {}", client::INSTALL_CRD),
            None => {
                info!("the CRD {crd} is in order");
                sleep(SCHEMA_LAG).await;
            }
        }
        let mut index = self.index.lock();
        index.set_doubt(doubt.unwrap_or(Doubt::ListingApplications), true);
        for other in Doubt::CRD.into_iter().filter(|&other| Some(other) != doubt) {
            index.set_doubt(other, false);
        }
        doubt.is_none()
    }

    async fn read(&self) -> Option<Doubt> {
        let mut last_cause = None;
        loop {
            match self.api.get_opt(api::CRD_NAME).await {
                Ok(crd) => return crd.map_or(Some(Doubt::CrdMissing), |crd| crd.doubt()),
                Err(error) => {
                    let cause = client::describe(&error);
                    if last_cause.replace(cause.clone()).as_ref() != Some(&cause) {
                        warn!("cannot read the CRD, and will keep trying: {cause}");
                    }
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }
}

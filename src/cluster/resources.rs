//! The watch on applications, or on routes, which runs only while the kind's CRD fits. Meanwhile the index keeps its
//! last good copies.

use std::{collections::HashMap, time::Duration};

use futures::StreamExt;
use kube::{Client, ResourceExt, runtime::watcher::Config};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::{
    Feed, client,
    crd::{Crd, Definition},
    slim::{self, Ours},
    watch::{self, Change},
};
use crate::model::{CrdState, Event, Key, Kind, WatchState};

/// API servers go on serving a replaced CRD's schema for a moment.
const SCHEMA_LAG: Duration = Duration::from_secs(3);
const READ_TIMEOUT: Duration = Duration::from_secs(12);

/// A resource's generation, whether it is being deleted, and the length of its spec. A change to these may be a
/// user's edit, or the work of a change to the CRD.
type Version = (Option<i64>, bool, usize);

/// The CRD as it was last read.
#[derive(PartialEq)]
struct Installed {
    state: CrdState,
    /// Its uid and generation, which show a CRD that was replaced and put back between two reads.
    revision: Option<(Option<String>, Option<i64>)>,
}

pub async fn follow<K: Ours>(client: &Client, feed: &Feed) {
    let definition = K::definition();
    let only_ours = Config::default().fields(&format!("metadata.name={}", definition.name));
    let mut crd_changes = watch::follow::<Crd>(client, only_ours, feed.answers.subscribe());
    let mut crd = read(K::KIND, &definition, client, feed).await;
    loop {
        feed.send(Event::Crd(K::KIND, crd.state)).await;
        let mut changes = if crd.state == CrdState::Fits {
            info!("{}", definition.describe(crd.state));
            watch::follow::<K>(client, Config::default(), feed.answers.subscribe())
        } else {
            error!("{}", definition.describe(crd.state));
            futures::stream::pending().boxed()
        };
        let mut versions = HashMap::new();
        crd = loop {
            let change = tokio::select! {
                Some(change) = changes.next() => Some(change),
                _ = crd_changes.next() => None,
            };
            // The watch on the CRD may trail the one on its resources, so ask.
            if change.as_ref().is_none_or(|change| may_change_rules(change, &mut versions)) {
                let latest = read(K::KIND, &definition, client, feed).await;
                if latest != crd {
                    break latest;
                }
            }
            let Some(change) = change else { continue };
            feed.send(super::event(K::KIND, change, K::event)).await;
        };
        if crd.state == CrdState::Fits {
            feed.send(Event::Watch(K::KIND, WatchState::Listing)).await;
            sleep(SCHEMA_LAG).await;
        }
    }
}

fn may_change_rules(change: &Change<impl Ours>, versions: &mut HashMap<Key, Version>) -> bool {
    match change {
        Change::Behind | Change::CaughtUp => false,
        Change::Listing | Change::Listed => true,
        Change::Deleted(object) => {
            versions.remove(&slim::key(object));
            true
        }
        Change::Applied(object) => {
            let is_deleting = object.meta().deletion_timestamp.is_some();
            let version = (object.meta().generation, is_deleting, object.spec_length());
            versions.insert(slim::key(object), version).map_or(is_deleting, |before| before != version)
        }
    }
}

/// Keeps trying until the API server answers.
async fn read(kind: Kind, definition: &Definition, client: &Client, feed: &Feed) -> Installed {
    let mut last_cause = None;
    loop {
        let cause = match timeout(READ_TIMEOUT, definition.installed(client)).await {
            Ok(Ok(crd)) => {
                feed.send(Event::CrdUnreadable(kind, false)).await;
                if let Some(crd) = crd.as_ref().filter(|_| kind == Kind::Applications) {
                    feed.sight.send_modify(|sight| sight.crd_uid = crd.uid());
                }
                let state = match definition.state_of(crd.as_ref()) {
                    CrdState::Deleting if feed.options.accepts_deleting_crd => CrdState::Fits,
                    state => state,
                };
                return Installed { state, revision: crd.map(|crd| (crd.uid(), crd.metadata.generation)) };
            }
            Ok(Err(error)) => client::describe(&error),
            Err(_) => "no answer in time".into(),
        };
        feed.send(Event::CrdUnreadable(kind, true)).await;
        if last_cause.replace(cause.clone()).as_ref() != Some(&cause) {
            warn!("cannot read the CRD {}, and will keep trying: {cause}", definition.name);
        }
        sleep(Duration::from_secs(1)).await;
    }
}

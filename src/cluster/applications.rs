//! The watch on applications, which asks after their CRD before it passes on anything that could cost a rule.

use std::{collections::HashMap, time::Duration};

use futures::StreamExt;
use kube::{Api, Client, runtime::watcher::Config};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::{
    Feed, client,
    crd::{self, Crd},
    slim,
    watch::{self, Change},
};
use crate::{
    api,
    model::{CrdState, Event, Key, Kind, WatchState},
};

/// API servers go on serving a replaced CRD's schema for a moment.
const SCHEMA_LAG: Duration = Duration::from_secs(3);
const READ_TIMEOUT: Duration = Duration::from_secs(12);

/// A change to this may be a user's edit, or the work of a change to the CRD.
type Version = (Option<i64>, bool);

fn version(object: &slim::Application) -> Version {
    (object.metadata.generation, object.metadata.deletion_timestamp.is_some())
}

pub async fn follow(client: &Client, feed: &Feed) {
    let only_ours = Config::default().fields(&format!("metadata.name={}", api::CRD_NAME));
    let mut crd_changes = watch::logged(Api::<Crd>::all(client.clone()), only_ours).boxed();
    let start = || watch::logged(Api::<slim::Application>::all(client.clone()), Config::default()).boxed();
    let (mut changes, mut state, mut versions) = (start(), CrdState::Current, HashMap::new());
    loop {
        let change = tokio::select! {
            Some(change) = changes.next() => Some(change),
            _ = crd_changes.next() => None,
        };
        // The watch on the CRD may trail the one on applications, so ask.
        if change.as_ref().is_none_or(|change| may_change_rules(change, &mut versions)) {
            let before = std::mem::replace(&mut state, read(client, feed).await);
            if state != before && announce(state, before, feed).await {
                // What was listed under the other CRD lacks fields, and their return gives no event.
                changes = start();
                continue;
            }
        }
        let project = |object: slim::Application| Box::new(object.project_under(state));
        let Some(change) = change else { continue };
        feed.send(super::event(Kind::Applications, change, |key, it| Event::Application(key, it.map(project)))).await;
    }
}

fn may_change_rules(change: &Change<slim::Application>, versions: &mut HashMap<Key, Version>) -> bool {
    match change {
        Change::Behind | Change::CaughtUp => false,
        Change::Listing | Change::Listed => true,
        Change::Deleted(object) => {
            versions.remove(&slim::key(object));
            true
        }
        Change::Applied(object) => {
            let now @ (_, is_deleting) = version(object);
            versions.insert(slim::key(object), now).map_or(is_deleting, |before| before != now)
        }
    }
}

/// Returns whether the applications must be listed again.
async fn announce(state: CrdState, before: CrdState, feed: &Feed) -> bool {
    match state {
        CrdState::Current => info!("{}", crd::describe(state)),
        CrdState::Old => warn!("{}", crd::describe(state)),
        _ => error!("{}", crd::describe(state)),
    }
    let shows_more = state.pause_reason().is_none() && before != CrdState::Current;
    if shows_more {
        sleep(SCHEMA_LAG).await;
        feed.send(Event::Watch(Kind::Applications, WatchState::Listing)).await;
    }
    feed.send(Event::Crd(state)).await;
    shows_more
}

async fn read(client: &Client, feed: &Feed) -> CrdState {
    let mut last_cause = None;
    loop {
        let cause = match timeout(READ_TIMEOUT, crd::state(client)).await {
            Ok(Ok(state)) => {
                feed.send(Event::CrdUnreadable(false)).await;
                return state;
            }
            Ok(Err(error)) => client::describe(&error),
            Err(_) => "no answer in time".into(),
        };
        feed.send(Event::CrdUnreadable(true)).await;
        if last_cause.replace(cause.clone()).as_ref() != Some(&cause) {
            warn!("cannot read the CRD, and will keep trying: {cause}");
        }
        sleep(Duration::from_secs(1)).await;
    }
}

//! kube-runtime's watcher, set up to notice an outage in seconds and to come back from one in seconds.

use std::{collections::BTreeSet, fmt::Debug, time::Duration};

use futures::{Stream, StreamExt, stream};
use kube::{
    Api, Resource,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use tracing::{info, warn};

use super::{client, slim};
use crate::index::{Doubt, Index, Key, Shared};

/// Under the client's read timeout, which then tells a dead connection from a quiet one.
const WATCH_SECONDS: u32 = 8;
const RETRY: Duration = Duration::from_secs(1);
/// A page is held whole in memory while it is decoded.
const PAGE_SIZE: u32 = 100;

pub trait Watched: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static> Watched for K {}

/// Never ends. After an error it pauses, and lists again if the watch cannot be resumed.
pub fn events<K: Watched>(api: Api<K>, config: watcher::Config) -> impl Stream<Item = watcher::Result<Event<K>>> {
    let start =
        move || watcher::watcher(api.clone(), config.clone().timeout(WATCH_SECONDS).page_size(PAGE_SIZE)).boxed();
    stream::unfold((start(), start, false), |(mut events, start, failed)| async move {
        if failed {
            tokio::time::sleep(RETRY).await;
        }
        let event = events.next().await?;
        // kube lists again only on 410, but a server restored from a backup refuses the version with 504.
        if matches!(event, Err(watcher::Error::WatchError(_))) {
            events = start();
        }
        let failed = event.is_err();
        Some((event, (events, start, failed)))
    })
}

/// The request's own error, or else the watcher's in words.
pub fn client_error(error: watcher::Error) -> Result<kube::Error, String> {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => Ok(error),
        watcher::Error::WatchError(status) => Ok(kube::Error::Api(status)),
        other => Err(other.to_string()),
    }
}

/// The events alone. Each distinct error is logged once.
pub fn logged<K: Watched>(api: Api<K>, config: watcher::Config) -> impl Stream<Item = Event<K>> {
    let mut last_error = None;
    events(api, config).filter_map(move |event| {
        let kind = K::plural(&());
        std::future::ready(match event {
            // Routine: the server has let our place in the stream expire, and a new list follows.
            Err(watcher::Error::WatchError(status)) if status.code == 410 => None,
            Err(error) => {
                let cause = client_error(error).map_or_else(|cause| cause, |error| client::describe(&error));
                if last_error.replace(cause.clone()).as_ref() != Some(&cause) {
                    warn!("cannot watch {kind}, and will keep trying: {cause}");
                }
                None
            }
            Ok(event) => {
                if !matches!(event, Event::Init) && last_error.take().is_some() {
                    info!("watching {kind} again");
                }
                Some(event)
            }
        })
    })
}

/// Applies one kind's events to the index.
pub struct Feeder<Keys, Set> {
    list: Doubt,
    keys: Keys,
    set: Set,
    /// An object deleted while we were not watching gives no event: it is one that a new list leaves out.
    unlisted: BTreeSet<Key>,
}

impl<Keys: Fn(&Index) -> BTreeSet<Key>, Set> Feeder<Keys, Set> {
    pub fn new<K>(list: Doubt, keys: Keys, set: Set) -> Self
    where
        Set: Fn(&mut Index, Key, Option<K>),
    {
        Self { list, keys, set, unlisted: BTreeSet::new() }
    }

    pub fn apply<K: Resource>(&mut self, index: &mut Index, event: Event<K>)
    where
        Set: Fn(&mut Index, Key, Option<K>),
    {
        match event {
            Event::Init => {
                index.set_doubt(self.list, true);
                self.unlisted = (self.keys)(index);
            }
            Event::Apply(object) | Event::InitApply(object) => {
                let key = slim::key(&object);
                self.unlisted.remove(&key);
                (self.set)(index, key, Some(object));
            }
            Event::Delete(object) => (self.set)(index, slim::key(&object), None),
            Event::InitDone => {
                std::mem::take(&mut self.unlisted).into_iter().for_each(|key| (self.set)(index, key, None));
                index.set_doubt(self.list, false);
            }
        }
    }
}

pub async fn feed<K: Watched>(
    api: Api<K>,
    index: &Shared,
    list: Doubt,
    keys: impl Fn(&Index) -> BTreeSet<Key>,
    set: impl Fn(&mut Index, Key, Option<K>),
) {
    let mut feeder = Feeder::new(list, keys, set);
    let mut events = std::pin::pin!(logged(api, watcher::Config::default()));
    while let Some(event) = events.next().await {
        feeder.apply(&mut index.lock(), event);
    }
}

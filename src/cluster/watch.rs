//! kube-runtime's watcher, set up to notice an outage in seconds and to come back from one in seconds.

use std::{fmt::Debug, time::Duration};

use futures::{Stream, StreamExt, stream};
use kube::{
    Api, Resource,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use tracing::{info, warn};

use super::client;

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

/// What a watch tells its reader.
pub enum Change<K> {
    /// Every object follows as `Applied`, and then `Listed`. One that is left out has been deleted.
    Listing,
    /// The view is complete and up to date.
    Listed,
    Applied(K),
    Deleted(K),
    /// The view is known to lag, until `CaughtUp` or `Listed`.
    Behind,
    CaughtUp,
}

/// The events alone. Each distinct error is logged once.
pub fn logged<K: Watched>(api: Api<K>, config: watcher::Config) -> impl Stream<Item = Change<K>> {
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
                Some(match event {
                    Event::Init => Change::Listing,
                    Event::InitApply(object) | Event::Apply(object) => Change::Applied(object),
                    Event::Delete(object) => Change::Deleted(object),
                    Event::InitDone => Change::Listed,
                })
            }
        })
    })
}

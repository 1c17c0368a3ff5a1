//! Watches that notice an outage in seconds, come back from one in seconds, and say when their view lags.

mod follower;
mod freeze;
mod reply;
mod source;
#[cfg(test)]
mod tests;

use std::{fmt::Debug, time::Duration};

use futures::{Stream, StreamExt, stream};
use kube::{
    Api, Resource,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;

use self::{follower::Follower, freeze::Freezes, source::Source};

/// The server ends each watch after this long, so a longer silence is a dead connection.
const WATCH_LENGTH: Duration = Duration::from_secs(8);
const SILENCE: Duration = Duration::from_secs(12);
const RETRY: Duration = Duration::from_secs(1);
/// kube's watcher holds a page whole in memory while it is decoded.
const PAGE_SIZE: u32 = 100;

pub trait Watched: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static> Watched for K {}

/// kube's watcher, for commands, which show its errors. Never ends.
/// After an error it pauses, and lists again if the watch cannot be resumed.
pub fn events<K: Watched>(api: Api<K>, config: watcher::Config) -> impl Stream<Item = watcher::Result<Event<K>>> {
    let config = config.timeout(WATCH_LENGTH.as_secs() as u32).page_size(PAGE_SIZE);
    let start = move || watcher::watcher(api.clone(), config.clone()).boxed();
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
    /// The list may start over, and one that took long is followed by what changed meanwhile before it is `Listed`.
    Listing,
    /// The view is complete and up to date.
    Listed,
    Applied(K),
    Deleted(K),
    /// The view is known to lag, until `CaughtUp` or `Listed`.
    Behind,
    CaughtUp,
}

/// Never ends. Of `config`, only the selectors count. Each distinct error is logged once.
pub fn logged<K: Watched>(api: Api<K>, config: watcher::Config) -> impl Stream<Item = Change<K>> {
    let state = Box::new((Follower::new(Source::new(api, config)), Freezes::start()));
    stream::unfold(state, |mut state| async move { Some((state.0.next(&state.1).await, state)) })
}

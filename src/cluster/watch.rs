//! kube's watcher, with what removing rules needs beside it: word of when its view lags behind the cluster.
//!
//! An error means "behind" until the next whole list. So does word from the shared `probe`.

pub mod probe;
#[cfg(test)]
mod tests;
mod transport;

use std::{fmt::Debug, time::Duration};

use futures::{Stream, StreamExt, stream, stream::BoxStream};
use kube::{
    Api, Client, Resource,
    runtime::watcher::{self, Config, Event},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch::Receiver,
    time::{Instant, sleep_until, timeout},
};
use tracing::{debug, info, warn};

use super::client;

/// The watcher takes a longer silence for a dead connection. The probe finds one far sooner, unless it alone has died.
const WATCH_SECONDS: u32 = 45;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A watcher that ran this long before it failed is started again after the shortest pause.
const GOOD_RUN: Duration = Duration::from_secs(60);
const LONGEST_REPLAY: Duration = Duration::from_secs(2);

pub trait Watched: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static> Watched for K {}

/// The plain watcher, for commands, which show its errors. With no probe beside it, its watches are short.
/// A new list follows a `WatchError`. After any other error, the caller must start again.
pub fn events<K: Watched>(api: Api<K>, config: Config) -> impl Stream<Item = watcher::Result<Event<K>>> {
    watcher::watcher(api, config.timeout(8).page_size(100)).map(|event| match event {
        // kube lists again only after a 410. A restored server refuses the version with 504, for ever.
        Err(watcher::Error::WatchError(status)) if status.code != 410 => {
            Err(watcher::Error::WatchFailed(kube::Error::Api(status)))
        }
        event => event,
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
    /// The list may start over.
    Listing,
    /// The list is whole, and the watch that goes on from it is open.
    Listed,
    Applied(K),
    Deleted(K),
    /// The view is known to lag, until `CaughtUp` or `Listed`.
    Behind,
    CaughtUp,
}

/// Follows a kind in every namespace, and never ends. Each distinct error is logged once.
pub fn follow<K: Watched>(client: &Client, config: Config, probe: Receiver<bool>) -> BoxStream<'static, Change<K>> {
    follow_in(client, Api::all, config, probe)
}

/// The same, in the part of the cluster that `scope` gives.
pub fn follow_in<K: Watched>(
    client: &Client,
    scope: impl Fn(Client) -> Api<K> + Send + 'static,
    config: Config,
    probe: Receiver<bool>,
) -> BoxStream<'static, Change<K>> {
    let config = Config { page_size: None, ..config.timeout(WATCH_SECONDS) };
    let follower = Follower {
        client: client.clone(),
        scope: Box::new(scope),
        config,
        probe,
        run: None,
        pause: None,
        logged_cause: None,
    };
    stream::unfold(follower, async |mut follower| Some((follower.next().await, follower))).boxed()
}

struct Follower<K> {
    client: Client,
    scope: Box<dyn Fn(Client) -> Api<K> + Send>,
    config: Config,
    /// Whether the API server answers. Each `true` that is sent calls for a new list.
    probe: Receiver<bool>,
    run: Option<Run<K>>,
    /// Before the next run.
    pause: Option<Duration>,
    logged_cause: Option<String>,
}

/// One watcher, from its list to its first error.
struct Run<K> {
    events: BoxStream<'static, watcher::Result<Event<K>>>,
    is_watch_open: Receiver<bool>,
    began: Instant,
    is_listing: bool,
    behind_since: Option<Instant>,
    /// When the open watch will have replayed what happened while the view was behind.
    caught_up_at: Option<Instant>,
}

impl<K: Watched> Follower<K> {
    async fn next(&mut self) -> Change<K> {
        loop {
            let Some(run) = &mut self.run else {
                self.start().await;
                continue;
            };
            let caught_up_at = run.caught_up_at.filter(|_| *self.probe.borrow());
            tokio::select! {
                biased;
                Ok(()) = self.probe.changed() => return self.heed_probe(),
                Ok(()) = run.is_watch_open.changed() => {
                    if !*run.is_watch_open.borrow() {
                        run.behind_since.get_or_insert_with(Instant::now);
                        run.caught_up_at = None;
                        return Change::Behind;
                    }
                    // Nothing marks the end of a replay, but it takes far less time than the changes took to make.
                    run.caught_up_at = run.behind_since.map(|it| Instant::now() + LONGEST_REPLAY.min(it.elapsed() / 4));
                }
                () = sleep_until(caught_up_at.unwrap_or_else(Instant::now)), if caught_up_at.is_some() => {
                    run.behind_since = None;
                    run.caught_up_at = None;
                    if self.logged_cause.take().is_some() {
                        info!("watching {} again", K::plural(&()));
                    }
                    return if std::mem::take(&mut run.is_listing) { Change::Listed } else { Change::CaughtUp };
                }
                Some(event) = run.events.next() => match event {
                    Ok(Event::Init) => return Change::Listing,
                    Ok(Event::InitApply(object) | Event::Apply(object)) => return Change::Applied(object),
                    Ok(Event::Delete(object)) => return Change::Deleted(object),
                    Ok(Event::InitDone) => {}
                    Err(error) => return self.fail(error),
                },
            }
        }
    }

    async fn start(&mut self) {
        let _ = timeout(self.pause.unwrap_or_default(), self.probe.changed()).await;
        let _ = self.probe.wait_for(|&answers| answers).await;
        let (client, is_watch_open) = transport::wrap(self.client.clone());
        let events = watcher::watcher((self.scope)(client), self.config.clone()).boxed();
        let began = Instant::now();
        let behind_since = Some(began);
        self.run = Some(Run { events, is_watch_open, began, is_listing: true, behind_since, caught_up_at: None });
    }

    /// While the probe gets no answer the watcher runs on, since its own connection may still work.
    fn heed_probe(&mut self) -> Change<K> {
        if *self.probe.borrow() {
            self.run = None;
            self.pause = None;
        } else {
            self.log_once("the API server does not answer".into());
        }
        Change::Behind
    }

    /// kube would resume the watch, but etcd may have been restored meanwhile, and no watch shows that.
    fn fail(&mut self, error: watcher::Error) -> Change<K> {
        let fails_again = self.run.take().is_some_and(|run| run.began.elapsed() < GOOD_RUN);
        let longer = self.pause.filter(|_| fails_again).map(|pause| LONGEST_PAUSE.min(pause * 2));
        self.pause = Some(longer.unwrap_or(FIRST_PAUSE));
        match client_error(error) {
            Ok(error) if client::status_code(&error) == Some(410) => {
                debug!("the API server has let our version of {} expire", K::plural(&()));
            }
            Ok(error) => self.log_once(client::describe(&error)),
            Err(words) => self.log_once(words),
        }
        Change::Behind
    }

    fn log_once(&mut self, cause: String) {
        if self.logged_cause.as_ref() != Some(&cause) {
            warn!("cannot watch {}, and will keep trying: {cause}", K::plural(&()));
            self.logged_cause = Some(cause);
        }
    }
}

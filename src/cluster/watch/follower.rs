//! Lists a kind, watches it from there, and knows when the view that results lags behind the cluster.

use std::time::{Duration, Instant};

use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use kube::api::WatchEvent;
use serde::de::Error as _;
use tracing::{debug, info, warn};

use super::{
    Change, RETRY, SILENCE, WATCH_LENGTH, Watched,
    freeze::Freezes,
    reply::Failure,
    source::{Page, Source, Watch, more_patience},
};
use crate::cluster::client;

const FIRST_RETRY: Duration = Duration::from_millis(100);
/// While we are away, etcd could be restored and then pass our version again, which no watch would show. So an absence
/// that is longer than a list takes, within these bounds, is followed by a list.
const RESUMED_ABSENCE: (Duration, Duration) = (Duration::from_millis(1500), Duration::from_secs(15));
/// A list that took longer has a backlog of its own by the time that it ends.
const FRESH_LIST: Duration = Duration::from_secs(2);
/// A page that fails for longer may belong to a list that the server no longer has.
const LONGEST_PAGE_FAILURE: Duration = Duration::from_secs(20);
/// While catching up, watches are short: one that runs to its end with a quiet spell has no backlog left.
const SHORT_WATCH: Duration = Duration::from_secs(1);
const QUIET_SPELL: Duration = Duration::from_millis(500);

enum Setback {
    Failed(Failure),
    Frozen(Duration),
    /// The server ended a watch before its time, as it does when it stops or finds us too slow.
    CutOff,
    Restored,
    LongAbsence,
}

impl From<Failure> for Setback {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

#[derive(Default)]
struct List {
    page: Option<Page>,
    /// Names the page that is being read. The first has none.
    token: Option<String>,
    began: Option<Instant>,
    had_setback: bool,
    failing_since: Option<Instant>,
}

/// The way back from a lag. Versions are shared by all kinds, so a quiet kind's events may never reach the target.
#[derive(Default)]
struct CatchUp {
    /// The cluster's version, as read after the lag began.
    target: Option<u64>,
    has_drained: bool,
}

/// A request for the cluster's version, with the version that we had when it was sent.
type Probe = BoxFuture<'static, (Option<u64>, Option<u64>)>;

pub struct Follower {
    source: Source,
    list: Option<List>,
    watch: Option<Watch>,
    probe: Option<Probe>,
    catch_up: Option<CatchUp>,
    version: String,
    /// What the reader has been told: `Listing` and not yet `Listed`; `Behind` and no end to it.
    is_listing: bool,
    is_behind: bool,
    /// When the API server was last known to be there.
    last_contact: Instant,
    longest_absence: Duration,
    patience: Duration,
    /// Set from a setback until a watch runs its full time.
    retry_at: Option<Instant>,
    logged_cause: Option<String>,
}

impl Follower {
    pub fn new(source: Source) -> Self {
        Self {
            source,
            list: Some(List::default()),
            watch: None,
            probe: None,
            catch_up: None,
            version: String::new(),
            is_listing: false,
            is_behind: false,
            last_contact: Instant::now(),
            longest_absence: RESUMED_ABSENCE.0,
            patience: SILENCE,
            retry_at: None,
            logged_cause: None,
        }
    }

    pub async fn next<K: Watched>(&mut self, freezes: &Freezes) -> Change<K> {
        loop {
            let outcome = tokio::select! {
                biased;
                length = freezes.next() => Err(Setback::Frozen(length)),
                outcome = self.step() => outcome,
            };
            match outcome {
                Ok(Some(change)) => return change,
                Ok(None) => {}
                Err(setback) => {
                    self.log(&K::plural(&()), &setback);
                    self.recover(setback);
                    if !std::mem::replace(&mut self.is_behind, true) {
                        return Change::Behind;
                    }
                }
            }
        }
    }

    async fn step<K: Watched>(&mut self) -> Result<Option<Change<K>>, Setback> {
        if self.list.is_some() {
            return Ok(self.step_in_list().await?);
        }
        let version = self.version.parse::<u64>().ok();
        if self
            .catch_up
            .take_if(|it| it.target.is_some_and(|target| it.has_drained || version >= Some(target)))
            .is_some()
        {
            return Ok(Some(self.announce_up_to_date()));
        }
        let Some(watch) = &mut self.watch else { return self.open_watch().await.map(|()| None) };
        tokio::select! {
            event = watch.next() => self.take_event(event),
            Some((ours, present)) = OptionFuture::from(self.probe.as_mut()) => {
                self.probe = None;
                if present.is_some() && present < ours {
                    return Err(Setback::Restored);
                }
                if let Some(catch_up) = &mut self.catch_up {
                    catch_up.target = Some(present.unwrap_or(u64::MAX));
                }
                Ok(None)
            }
        }
    }

    async fn step_in_list<K: Watched>(&mut self) -> Result<Option<Change<K>>, Failure> {
        let list = self.list.get_or_insert_default();
        let Some(page) = &mut list.page else {
            wait_until(self.retry_at).await;
            let asked = Instant::now();
            list.page = Some(self.source.page(list.token.clone(), self.patience).await?);
            if list.token.is_some() {
                return Ok(None);
            }
            (list.began, list.had_setback, self.is_listing) = (Some(asked), false, true);
            return Ok(Some(Change::Listing));
        };
        if let Some(object) = page.next().await? {
            return Ok(Some(Change::Applied(object)));
        }
        self.version =
            page.metadata.resource_version.take().ok_or(serde_json::Error::custom("a list has no version"))?;
        list.token = page.metadata.continue_.take().filter(|token| !token.is_empty());
        (list.page, list.failing_since) = (None, None);
        if list.token.is_some() {
            return Ok(None);
        }
        let took = list.began.map(|began| began.elapsed()).unwrap_or_default();
        let is_fresh = took < FRESH_LIST && !list.had_setback;
        self.longest_absence = took.clamp(RESUMED_ABSENCE.0, RESUMED_ABSENCE.1);
        (self.list, self.patience, self.last_contact) = (None, SILENCE, Instant::now());
        self.catch_up = (!is_fresh).then(CatchUp::default);
        Ok(is_fresh.then(|| self.announce_up_to_date()))
    }

    async fn open_watch(&mut self) -> Result<(), Setback> {
        wait_until(self.retry_at).await;
        // With nothing amiss, a short absence is only the reader's pause.
        if self.last_contact.elapsed() > if self.catch_up.is_some() { self.longest_absence } else { SILENCE } {
            return Err(Setback::LongAbsence);
        }
        let length = if self.catch_up.is_some() { SHORT_WATCH } else { WATCH_LENGTH };
        self.watch = Some(self.source.watch(&self.version, length).await?);
        self.last_contact = Instant::now();
        if self.catch_up.as_ref().is_some_and(|catch_up| catch_up.target.is_none()) {
            self.start_probe();
        }
        Ok(())
    }

    fn take_event<K: Watched>(
        &mut self,
        event: Result<Option<WatchEvent<K>>, Failure>,
    ) -> Result<Option<Change<K>>, Setback> {
        if let Some(watch) = self.watch.as_ref().filter(|_| event.is_ok()) {
            self.last_contact = watch.ends.min(Instant::now());
        }
        let (object, change): (_, fn(K) -> Change<K>) = match event? {
            None => return self.end_watch().map(|()| None),
            Some(WatchEvent::Added(object) | WatchEvent::Modified(object)) => (object, Change::Applied),
            Some(WatchEvent::Deleted(object)) => (object, Change::Deleted),
            Some(WatchEvent::Bookmark(bookmark)) => {
                self.version = bookmark.metadata.resource_version;
                return Ok(None);
            }
            Some(WatchEvent::Error(status)) => return Err(Setback::Failed(kube::Error::Api(status).into())),
        };
        if let Some(version) = &object.meta().resource_version {
            self.version.clone_from(version);
        }
        Ok(Some(change(object)))
    }

    fn end_watch(&mut self) -> Result<(), Setback> {
        let watch =
            self.watch.take().filter(|watch| Instant::now() + QUIET_SPELL > watch.ends).ok_or(Setback::CutOff)?;
        self.retry_at = None;
        match &mut self.catch_up {
            Some(catch_up) => catch_up.has_drained |= watch.waiting_since.is_some_and(|it| it.elapsed() >= QUIET_SPELL),
            // A watch from a version that lies in the future gets no error: it only stays silent.
            None if watch.was_silent => self.start_probe(),
            None => {}
        }
        Ok(())
    }

    fn start_probe(&mut self) {
        let ours = self.version.parse().ok();
        self.probe.get_or_insert_with(|| self.source.clone().present_version().map(move |it| (ours, it)).boxed());
    }

    fn announce_up_to_date<K: Watched>(&mut self) -> Change<K> {
        self.is_behind = false;
        if self.logged_cause.take().is_some() {
            info!("watching {} again", K::plural(&()));
        }
        if std::mem::take(&mut self.is_listing) { Change::Listed } else { Change::CaughtUp }
    }

    /// Drops the requests in flight, and decides when to go on and whether from a new list.
    fn recover(&mut self, setback: Setback) {
        let (now, was_watching) = (Instant::now(), self.watch.take().is_some());
        let mut retry_at = now + if self.retry_at.is_some() { RETRY } else { FIRST_RETRY };
        let must_list = match setback {
            Setback::Restored | Setback::LongAbsence => {
                retry_at = now;
                true
            }
            Setback::CutOff => false,
            Setback::Frozen(length) => {
                retry_at = self.retry_at.unwrap_or(now);
                if was_watching {
                    self.last_contact = now;
                }
                self.list.is_none() && length > self.longest_absence
            }
            Setback::Failed(failure) => {
                retry_at = retry_at.max(now + failure.retry_after);
                if failure.is_timeout() && self.list.is_some() {
                    self.patience = more_patience(self.patience);
                }
                match (client::status_code(&failure.error), &mut self.list) {
                    (Some(410), _) => true,
                    // A server that is merely busy must not be given a whole list to serve.
                    (Some(429), _) => {
                        if now <= self.last_contact + self.longest_absence {
                            self.last_contact = retry_at;
                        }
                        false
                    }
                    (_, Some(list)) => now - *list.failing_since.get_or_insert(now) > LONGEST_PAGE_FAILURE,
                    // Resuming would meet the same event again.
                    _ => was_watching && matches!(failure.error, kube::Error::Api(_) | kube::Error::SerdeError(_)),
                }
            }
        };
        (self.retry_at, self.probe, self.catch_up) = (Some(retry_at), None, Some(CatchUp::default()));
        if must_list {
            self.list = Some(List::default());
        } else if let Some(list) = &mut self.list {
            (list.page, list.had_setback) = (None, true);
        }
    }

    fn log(&mut self, kind: &str, setback: &Setback) {
        match setback {
            Setback::Failed(failure) if client::status_code(&failure.error) == Some(410) => {
                debug!("the API server has let our version of {kind} expire");
            }
            Setback::Failed(failure) => {
                let cause = client::describe(&failure.error);
                if self.logged_cause.replace(cause.clone()).as_ref() != Some(&cause) {
                    warn!("cannot watch {kind}, and will keep trying: {cause}");
                }
            }
            Setback::Frozen(length) => warn!("this process stood still for {length:.0?}; catching up on {kind}"),
            Setback::Restored => warn!("the cluster has gone back in time, as after a restore of etcd; listing {kind}"),
            Setback::CutOff => debug!("the API server ended the watch on {kind} early"),
            Setback::LongAbsence => debug!("listing {kind} again after an absence"),
        }
    }
}

async fn wait_until(time: Option<Instant>) {
    if let Some(time) = time.filter(|&time| time > Instant::now()) {
        tokio::time::sleep_until(time.into()).await;
    }
}

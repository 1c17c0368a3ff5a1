//! Working on many sites: all at once, each at its own pace, or a few at a time.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    num::NonZeroUsize,
    rc::Rc,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{StreamExt, stream};
use serde::de::IgnoredAny;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    LEASE_POLL_INTERVAL, Manifest, SITES_AT_ONCE, Site, Spool,
    fault::Fault,
    kind::{Kind, Target},
    link::Link,
};
use crate::{cluster::lease::liveness, text::joined};

/// A healthy site is done in this time, so a shorter wait is not reported.
const USUAL_WAIT: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

pub trait Progress {
    fn waiting(&self, site: &Site, cause: &str);
    fn finished(&self, site: &Site, outcome: &Result<String, String>);
}

#[derive(Clone, Copy)]
pub struct Pace {
    /// For each site, from its start.
    pub timeout: Duration,
    /// When it is set, sites start in order, and none starts after a failure.
    pub max_parallel: Option<NonZeroUsize>,
}

pub enum Outcome {
    Done,
    Failed(String),
    /// Not started.
    Left,
}

/// One command's work on one site.
pub struct Visit<'a> {
    pub site: &'a Site,
    pub(super) spool: &'a Spool,
    slots: &'a Semaphore,
    /// Kept from one request to the next, so that no more sites are connected than there are slots.
    slot: Cell<Option<SemaphorePermit<'a>>>,
    progress: &'a dyn Progress,
    /// The cause of the present wait, for the message if the site times out.
    waiting_for: RefCell<Option<String>>,
    /// Each warning, with its cause.
    warnings: RefCell<BTreeMap<String, String>>,
    /// A cache of the kinds that discovery has found.
    kinds: RefCell<Vec<Rc<Kind>>>,
    /// When the Lease was last read and did not show the controller to be absent.
    controller_seen: Cell<Option<Instant>>,
}

/// The outcomes are in the order of the sites.
pub async fn visit_all(
    sites: &[Site],
    Pace { timeout, max_parallel }: Pace,
    spool: &Spool,
    progress: &dyn Progress,
    work: impl AsyncFn(&Visit) -> Result<String, Fault>,
) -> Vec<Outcome> {
    let (slots, has_failed) = (Semaphore::new(SITES_AT_ONCE), Cell::new(false));
    let visit = async |(position, site)| {
        if max_parallel.is_some() && has_failed.get() {
            return (position, Outcome::Left);
        }
        let kinds = RefCell::new(vec![Rc::new(Kind::application())]);
        let visit = Visit {
            site,
            spool,
            slots: &slots,
            slot: Cell::default(),
            progress,
            waiting_for: RefCell::default(),
            warnings: RefCell::default(),
            kinds,
            controller_seen: Cell::default(),
        };
        let outcome = match tokio::time::timeout(timeout, work(&visit)).await {
            Ok(outcome) => outcome.map(|done| visit.with_warnings(done)).map_err(|fault| fault.to_string()),
            Err(_) => Err(format!(
                "timed out after {timeout:?}: {}",
                visit.waiting_for.take().unwrap_or("it does not answer".into())
            )),
        };
        site.disconnect();
        progress.finished(site, &outcome);
        has_failed.set(has_failed.get() || outcome.is_err());
        (position, outcome.map_or_else(Outcome::Failed, |_| Outcome::Done))
    };
    let visits = stream::iter(sites.iter().enumerate()).map(visit);
    let mut outcomes: Vec<_> = visits.buffer_unordered(max_parallel.map_or(sites.len(), usize::from)).collect().await;
    outcomes.sort_by_key(|(position, _)| *position);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

impl Visit<'_> {
    /// Adds a warning to the site's result. A warning that is given twice is shown once.
    pub(super) fn warn(&self, warning: String, cause: String) {
        self.warnings.borrow_mut().insert(warning, cause);
    }

    fn with_warnings(&self, done: String) -> String {
        let warnings = self.warnings.take().into_iter().map(|(warning, cause)| format!("warning: {warning}: {cause}"));
        joined(warnings.chain((!done.is_empty()).then_some(done)), "\n")
    }

    /// Calls `attempt` until it succeeds, or fails in a way that trying again cannot mend.
    pub(super) async fn with_retries<T>(&self, attempt: impl AsyncFn(Link) -> Result<T, Fault>) -> Result<T, Fault> {
        let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_factor(1.5);
        let mut pauses = backoff.with_max_delay(LONGEST_PAUSE).without_max_times().build();
        let (start, shown) = (Instant::now(), RefCell::new(String::new()));
        let on_wait = |cause: &str| {
            self.waiting_for.replace(Some(cause.into()));
            if shown.replace(cause.into()) != cause {
                self.progress.waiting(self.site, cause);
            }
        };
        loop {
            let slot = match self.slot.take() {
                Some(slot) => Some(slot),
                None => self.slots.acquire().await.ok(),
            };
            let link = Link { client: &self.site.client().await?, patience: Duration::MAX, on_wait: &on_wait };
            let outcome = match attempt(link).await {
                // A server that is starting refuses requests, and lacks kinds, that it will have in a moment.
                Err(Fault::Final(cause)) if is_starting(link).await => {
                    Err(Fault::Pending(format!("not ready: {cause}")))
                }
                // The server may have finished starting between the fault and that question.
                Err(Fault::Final(_)) => attempt(link).await,
                outcome => outcome,
            };
            match outcome {
                Err(Fault::Pending(cause)) if start.elapsed() < USUAL_WAIT => {
                    self.waiting_for.replace(Some(cause));
                }
                Err(fault @ (Fault::Unreachable(_) | Fault::Pending(_))) => on_wait(&fault.to_string()),
                outcome => {
                    self.waiting_for.take();
                    self.slot.set(slot);
                    return outcome;
                }
            }
            // Another site is about to take this one's slot, and connect.
            if self.slots.available_permits() == 0 {
                self.site.disconnect();
            }
            drop(slot);
            tokio::time::sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
        }
    }

    /// Pending while the Lease says that no controller is at work, since a stored status then proves nothing.
    pub(super) async fn check_controller(&self, link: Link<'_>) -> Result<(), Fault> {
        if self.controller_seen.get().is_none_or(|seen| seen.elapsed() > LEASE_POLL_INTERVAL) {
            if let Some(absence) = Box::pin(liveness(link.client)).await.absence() {
                return Err(Fault::Pending(absence));
            }
            self.controller_seen.set(Some(Instant::now()));
        }
        Ok(())
    }

    /// Where the manifest's object is on this site. `None` if the site does not have its kind.
    pub(super) async fn target(&self, link: Link<'_>, manifest: &Manifest) -> Result<Option<Target>, Fault> {
        let known = self.kinds.borrow().iter().find(|kind| kind.gvk == manifest.kind).cloned();
        let kind = match known {
            Some(kind) => kind,
            None => {
                let Some(kind) = Kind::find(link, &manifest.kind).await?.map(Rc::new) else { return Ok(None) };
                self.kinds.borrow_mut().push(kind.clone());
                kind
            }
        };
        let namespace = manifest.namespace.clone().filter(|_| kind.namespaced);
        Ok(Some(Target { kind, namespace, name: manifest.name.clone() }))
    }
}

async fn is_starting(link: Link<'_>) -> bool {
    link.get::<IgnoredAny>("/readyz").await.is_err_and(|failure| failure.is(500))
}

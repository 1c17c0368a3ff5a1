//! Everything that is written to the cluster: finalizers, status, Events and readiness gates.
//!
//! Reads `index` and `sync`'s reports, and writes only what changed. No rule waits for a write made here, except the
//! first ones of an application, for its finalizer.

mod advice;
mod application;
mod events;
pub mod finalizer;
mod gate;
mod queue;
mod status;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kube::Client;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::{
    cluster::Leadership,
    index::{Key, Shared},
    sync::{News, Reports},
};

/// Longer than a new pod's rule takes, so that status goes from `In Sync` to `In Sync` in one write.
const STATUS_DELAY: Duration = Duration::from_millis(100);
const GATE_DELAY: Duration = Duration::from_millis(30);
/// Leaves the processor to the write that a change has just set off, and gathers a burst of changes.
const DISPATCH_DELAY: Duration = Duration::from_millis(10);

pub struct Controller {
    client: Client,
    index: Shared,
    reports: Arc<Reports>,
    leadership: Leadership,
    events: events::Events,
    /// The applications and the pods that any progress on a CNF may concern.
    waiting_applications: Mutex<BTreeSet<Key>>,
    waiting_pods: Mutex<BTreeSet<Key>>,
    /// The uids of pods whose gate we have opened, until the watch shows it. They must not be shut meanwhile.
    unseen_openings: Mutex<BTreeMap<Key, String>>,
}

impl Controller {
    pub fn new(client: Client, index: Shared, reports: Arc<Reports>, leadership: Leadership) -> Self {
        Self {
            events: events::Events::new(client.clone()),
            client,
            index,
            reports,
            leadership,
            waiting_applications: Mutex::default(),
            waiting_pods: Mutex::default(),
            unseen_openings: Mutex::default(),
        }
    }

    /// Never ends.
    pub async fn run(self) {
        let (applications, application_queue) = mpsc::unbounded_channel();
        let (pods, pod_queue) = mpsc::unbounded_channel();
        let dispatch = async {
            let (mut leadership, mut last_term) = (self.leadership.clone(), None);
            let index_changed = self.index.lock().changed.clone();
            loop {
                let is_new_term = std::mem::replace(&mut last_term, leadership.term()) != last_term;
                let (changed_applications, changed_pods) = self.take_work(is_new_term);
                if last_term.is_some() {
                    changed_applications.into_iter().for_each(|key| drop(applications.send(key)));
                    changed_pods.into_iter().for_each(|key| drop(pods.send(key)));
                }
                tokio::select! {
                    () = index_changed.notified() => {}
                    () = self.reports.changed.notified() => {}
                    () = leadership.changed() => {}
                }
                tokio::time::sleep(DISPATCH_DELAY).await;
            }
        };
        tokio::join!(
            dispatch,
            queue::serve(application_queue, STATUS_DELAY, |key| self.reconcile_application(key)),
            queue::serve(pod_queue, GATE_DELAY, |key| self.reconcile_gate(key)),
        );
    }

    fn take_work(&self, everything: bool) -> (BTreeSet<Key>, BTreeSet<Key>) {
        let mut index = self.index.lock();
        let changes = index.take_changes();
        let (mut applications, mut pods) = (changes.applications, changes.gated_pods);
        let news = self.reports.board().take_news();
        let waiting = self.waiting_applications.lock();
        for (cnf, news) in news.iter().filter_map(|(key, news)| Some((index.cnfs().get(key)?, news))) {
            match news {
                News::Anything => applications.extend(cnf.applications.iter().cloned()),
                News::Progress => applications.extend(cnf.applications.intersection(&waiting).cloned()),
            }
        }
        if everything {
            applications.extend(index.applications().keys().cloned());
        }
        if everything || news.values().any(|&news| news == News::Anything) {
            pods.extend(index.gated_pods().keys().cloned());
        } else if !news.is_empty() {
            pods.extend(self.waiting_pods.lock().iter().cloned());
        }
        (applications, pods)
    }
}

fn set_waiting(waiting: &Mutex<BTreeSet<Key>>, key: &Key, is_waiting: bool) {
    let _ = if is_waiting { waiting.lock().insert(key.clone()) } else { waiting.lock().remove(key) };
}

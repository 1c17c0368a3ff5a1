//! Follows this node's `SdewanNode`.

use std::time::Duration;

use futures::StreamExt;
use kube::{
    Api,
    api::ListParams,
    runtime::watcher::{
        self,
        Error::{InitialListFailed, WatchError, WatchStartFailed},
        Event,
    },
};
use tokio::{
    sync::watch::Sender,
    time::{Instant, sleep, timeout, timeout_at},
};
use tracing::{info, warn};

use crate::{api::node::SdewanNode, text::root_cause};

/// The watcher takes a slightly longer silence for a dead connection.
const WATCH_SECONDS: u32 = 20;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// How long the resource must be missing, and the CRD be served, before that counts. Deleting the CRD deletes its
/// resources a moment before the API server stops serving it.
const MISSING_FOR: Duration = Duration::from_secs(10);

pub struct Watch {
    pub api: Api<SdewanNode>,
    pub node: String,
    /// Is sent each version of the resource, and `None` once it is surely gone. While that is unknown nothing is sent.
    pub resource: Sender<Option<SdewanNode>>,
    pub is_current: Sender<bool>,
}

impl Watch {
    pub async fn run(self) {
        let mut pause = FIRST_PAUSE;
        let mut logged = None;
        loop {
            let began = Instant::now();
            let cause = self.follow().await;
            if self.is_current.send_replace(false) && began.elapsed() > MISSING_FOR {
                pause = FIRST_PAUSE;
                logged = None;
            }
            if logged.as_ref() != Some(&cause) {
                warn!("cannot watch sdewannodes, so the links stay as they are: {cause}");
                logged = Some(cause);
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// From a list to the first error. A new list follows each, since etcd may have been restored meanwhile.
    async fn follow(&self) -> String {
        let config = watcher::Config::default().fields(&format!("metadata.name={}", self.node)).timeout(WATCH_SECONDS);
        let mut events = watcher::watcher(self.api.clone(), config).boxed();
        let mut missing_until = None;
        let mut is_listed = false;
        loop {
            let next = match missing_until {
                Some(deadline) => timeout_at(deadline, events.next()).await,
                None => Ok(events.next().await),
            };
            match next {
                Ok(Some(Ok(Event::Init))) => is_listed = false,
                Ok(Some(Ok(Event::InitApply(resource) | Event::Apply(resource)))) => {
                    is_listed = true;
                    missing_until = None;
                    self.resource.send_replace(Some(resource));
                }
                Ok(Some(Ok(Event::InitDone))) => {
                    missing_until = (!is_listed).then(|| Instant::now() + MISSING_FOR);
                    info!(node = self.node, "watching the node's SdewanNode");
                    self.is_current.send_replace(true);
                }
                Ok(Some(Ok(Event::Delete(_)))) => missing_until = Some(Instant::now() + MISSING_FOR),
                // The server has let the version expire, as it does on a quiet node, and the watcher lists again.
                Ok(Some(Err(WatchError(status)))) if status.code == 410 => {}
                Ok(Some(Err(InitialListFailed(error) | WatchStartFailed(error)))) => return describe(&error),
                Ok(Some(Err(error))) => return root_cause(&error),
                Ok(None) => return "the watch has ended".into(),
                Err(_) => match self.confirm_missing().await {
                    Ok(()) => missing_until = None,
                    Err(cause) => return cause,
                },
            }
        }
    }

    /// A list, unlike a read by name, fails if the CRD is gone.
    async fn confirm_missing(&self) -> Result<(), String> {
        let only_ours = ListParams::default().fields(&format!("metadata.name={}", self.node));
        let listed = timeout(MISSING_FOR, self.api.list(&only_ours)).await;
        let listed = listed.map_err(|_| "the API server does not answer")?.map_err(|error| describe(&error))?;
        self.resource.send_replace(listed.items.into_iter().next());
        Ok(())
    }
}

fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(refusal) if refusal.code == 404 => {
            "the CRD is missing; install it with `sdewan-sync crd | kubectl apply --server-side -f -`".into()
        }
        error => root_cause(error),
    }
}

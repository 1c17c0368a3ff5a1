//! Kubernetes Events and log lines for changes of state, with repeats held back.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use kube::{
    Client, Resource,
    runtime::events::{Event, EventType, Recorder, Reporter},
};
use parking_lot::Mutex;
use tracing::{info, warn};

use super::advice;
use crate::{
    api::{self, Reason, SdewanApplication, Status},
    cluster::client,
    index::{Application, Key},
    text::excerpt,
};

/// One object gets one Event for each reason in this long, however it flaps.
const QUIET: Duration = Duration::from_secs(60);
/// Advice is in every status, so it is repeated far less often.
const QUIET_ADVICE: Duration = Duration::from_secs(1800);
/// The API server refuses a note over 1 kB.
const NOTE_BYTES: usize = 1000;

pub struct Events {
    client: Client,
    quiet_until: Mutex<HashMap<(Key, String), Instant>>,
    /// Applications whose last announced state was a fault.
    troubled: Mutex<HashSet<Key>>,
}

impl Events {
    pub fn new(client: Client) -> Self {
        Self { client, quiet_until: Mutex::default(), troubled: Mutex::default() }
    }

    pub fn is_news(&self, key: &Key, subject: &str) -> bool {
        self.is_news_for(key, subject, QUIET)
    }

    fn is_news_for(&self, key: &Key, subject: &str, quiet: Duration) -> bool {
        let (mut quiet_until, now) = (self.quiet_until.lock(), Instant::now());
        if quiet_until.len() == quiet_until.capacity() {
            quiet_until.retain(|_, until| *until > now);
        }
        let until = quiet_until.entry((key.clone(), subject.into())).or_insert(now);
        let is_news = *until <= now;
        if is_news {
            *until = now + quiet;
        }
        is_news
    }

    pub fn forget(&self, key: &Key) {
        self.troubled.lock().remove(key);
    }

    /// Call with a status that has just been written over `before`'s.
    pub async fn announce(&self, key: &Key, before: &Application, status: &Status) {
        let Some(ready) = status.ready() else { return };
        let is_fault = ![Reason::InSync, Reason::Syncing, Reason::Deleting].iter().any(|it| it.is(&ready.reason));
        let is_changed = before.reported.reason.as_ref() != Some(&ready.reason);
        // Pods that come and go pass through Syncing all day, and that is no change of state.
        let is_notable = if Reason::InSync.is(&ready.reason) {
            let has_recovered = self.troubled.lock().remove(key);
            has_recovered || before.reported.applied_generation != status.applied_generation
        } else {
            is_changed && !Reason::Syncing.is(&ready.reason)
        };
        if is_fault {
            self.troubled.lock().insert(key.clone());
        }
        if is_notable {
            info!(application = %key, state = %status.state, reason = %ready.reason, "{}", ready.message);
            let subject = format!("{} {}", ready.reason, before.uid);
            if self.is_news(key, &subject) {
                self.publish(key, before, is_fault, &ready.reason, &ready.message).await;
            }
        }
        for replica in &status.replicas {
            for note in replica.notes.iter().filter(|note| advice::needs_action(note)) {
                if self.is_news_for(key, &note.reason, QUIET_ADVICE) {
                    let message = format!("Replica {}: {}", replica.name, note.message);
                    self.publish(key, before, true, &note.reason, &message).await;
                }
            }
        }
    }

    async fn publish(&self, key: &Key, application: &Application, is_fault: bool, reason: &str, message: &str) {
        let mut object = SdewanApplication::new(key.name(), api::Spec::default());
        object.metadata.namespace = Some(key.namespace().into());
        object.metadata.uid = Some(application.uid.clone());
        let event = Event {
            type_: if is_fault { EventType::Warning } else { EventType::Normal },
            reason: reason.into(),
            note: Some(excerpt(message, NOTE_BYTES)),
            action: "Steer".into(),
            secondary: None,
        };
        // A recorder that is kept would file this under an earlier Event, with that one's note.
        let recorder = Recorder::new(self.client.clone(), Reporter::from(api::PROGRAM));
        let outcome = recorder.publish(&event, &object.object_ref(&())).await;
        let is_terminating = |error: &kube::Error| client::describe(error).contains("being terminated");
        if let Some(error) = outcome.err().filter(|error| !is_terminating(error)) {
            warn!(application = %key, "cannot record an Event: {}", client::describe(&error));
        }
    }
}

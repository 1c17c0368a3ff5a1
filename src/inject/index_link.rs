//! The webhook's line to the index, which another task owns.

use std::sync::Arc;

use tokio::sync::{Notify, mpsc, oneshot};

use crate::model::{Holding, Labels, Scopes};

pub enum Call {
    /// Which pods does each application select? There is no telling until the cluster is listed.
    Scopes(oneshot::Sender<Option<Scopes>>),
    /// Might some application select a new pod with these labels?
    MaySelect { namespace: String, labels: Labels, answer: oneshot::Sender<bool> },
    /// These applications' pods are held now.
    Holding(Holding),
}

/// The end that the index's owner keeps.
pub struct Calls {
    pub calls: mpsc::Receiver<Call>,
    /// To be notified when the answer to `Call::Scopes` changes.
    pub scopes_changed: Arc<Notify>,
}

pub struct IndexLink {
    calls: mpsc::Sender<Call>,
    scopes_changed: Arc<Notify>,
}

impl IndexLink {
    pub fn new() -> (Self, Calls) {
        let (sender, calls) = mpsc::channel(16);
        let scopes_changed = Arc::<Notify>::default();
        (Self { calls: sender, scopes_changed: scopes_changed.clone() }, Calls { calls, scopes_changed })
    }

    pub async fn scopes(&self) -> Option<Scopes> {
        self.ask(Call::Scopes).await?
    }

    pub async fn scopes_changed(&self) {
        self.scopes_changed.notified().await;
    }

    /// With no answer the pod is held: if it turns out to be no member, it is let go.
    pub async fn may_select(&self, namespace: &str, labels: Labels) -> bool {
        self.ask(|answer| Call::MaySelect { namespace: namespace.into(), labels, answer }).await.unwrap_or(true)
    }

    pub async fn tell(&self, holding: Holding) {
        // The receiver goes only as the process ends.
        let _ = self.calls.send(Call::Holding(holding)).await;
    }

    async fn ask<T>(&self, call: impl FnOnce(oneshot::Sender<T>) -> Call) -> Option<T> {
        let (answer, answered) = oneshot::channel();
        self.calls.send(call(answer)).await.ok()?;
        answered.await.ok()
    }
}

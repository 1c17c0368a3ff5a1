//! A work queue that throttles each key by itself.
//!
//! kube-runtime's `Controller` would cache every application whole, and its debounce starves under steady churn.

use std::{collections::HashSet, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, mpsc},
    time::sleep,
};

use crate::index::Key;

const CONCURRENT_JOBS: usize = 8;

pub enum Outcome {
    /// The key may run again after this long, if it is sent again.
    Pause(Duration),
    /// The key runs again after this long.
    Retry(Duration),
}

impl Outcome {
    pub const DONE: Self = Self::Pause(Duration::ZERO);
}

/// Runs `job` for a key `delay` after it is sent, however often it is sent meanwhile, and never twice at once.
pub async fn serve<F: Future<Output = Outcome>>(
    mut keys: mpsc::UnboundedReceiver<Key>,
    delay: Duration,
    job: impl Fn(Key) -> F,
) {
    let (slots, due, job) = (&Semaphore::new(CONCURRENT_JOBS), &Mutex::new(HashSet::new()), &job);
    let turn = |key: Key| async move {
        sleep(delay).await;
        let slot = slots.acquire().await;
        due.lock().remove(&key);
        // Boxed, so that the thousands of keys that may be waiting take little room.
        let outcome = Box::pin(job(key.clone())).await;
        drop(slot);
        let (Outcome::Pause(pause) | Outcome::Retry(pause)) = outcome;
        if matches!(outcome, Outcome::Retry(_)) {
            due.lock().insert(key.clone());
        }
        sleep(pause).await;
        key
    };
    let (mut running, mut turns) = (HashSet::new(), FuturesUnordered::new());
    loop {
        let key = tokio::select! {
            Some(key) = keys.recv() => {
                due.lock().insert(key.clone());
                key
            }
            Some(key) = turns.next() => {
                running.remove(&key);
                key
            }
            else => return,
        };
        if due.lock().contains(&key) && running.insert(key.clone()) {
            turns.push(turn(key));
        }
    }
}

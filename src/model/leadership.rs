//! Whether this process may write just now. Every writer asks before each write.

use std::{
    future::poll_fn,
    pin::pin,
    task::Poll,
    time::{Duration, Instant},
};

use tokio::sync::watch;

/// How long after the deadline a write may go on. It ends before a standby can take the lease.
const GRACE: Duration = Duration::from_secs(4);

/// An unbroken spell of leading. What was learnt in an earlier one may be out of date.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term {
    pub began: Instant,
}

#[derive(Default)]
struct State {
    term: Option<Term>,
    /// On the monotonic clock, so a process that was frozen finds it past. Without an election there is none.
    deadline: Option<Instant>,
    stopping: bool,
}

impl State {
    fn current(&self) -> Option<Term> {
        self.term.filter(|_| !self.stopping && self.deadline.is_none_or(|deadline| Instant::now() < deadline))
    }
}

#[derive(Clone, Default)]
pub struct LeadershipSource(watch::Sender<State>);

impl LeadershipSource {
    pub fn subscribe(&self) -> Leadership {
        Leadership(self.0.subscribe())
    }

    /// Extends the term, or begins one. Returns whether it began one.
    pub fn grant(&self, deadline: Option<Instant>) -> bool {
        self.0.send_if_modified(|state| {
            let current = state.current();
            state.term = Some(current.unwrap_or(Term { began: Instant::now() }));
            state.deadline = deadline;
            current.is_none() && !state.stopping
        })
    }

    /// Returns whether there was a term to end.
    pub fn revoke(&self) -> bool {
        self.0.send_if_modified(|state| state.term.take().is_some())
    }

    pub fn stop(&self) {
        self.0.send_modify(|state| state.stopping = true);
    }
}

#[derive(Clone)]
pub struct Leadership(watch::Receiver<State>);

impl Leadership {
    pub fn term(&self) -> Option<Term> {
        self.0.borrow().current()
    }

    /// Drops a write once another process may lead. A process that was frozen would otherwise send it on waking.
    pub async fn while_sole_writer<T>(&self, write: impl Future<Output = T>) -> Option<T> {
        let mut write = pin!(write);
        loop {
            let Some(limit) = self.0.borrow().deadline.map(|deadline| deadline + GRACE) else { break };
            if Instant::now() >= limit {
                return None;
            }
            let in_time =
                poll_fn(
                    |task| if Instant::now() < limit { write.as_mut().poll(task).map(Some) } else { Poll::Ready(None) },
                );
            if let Ok(Some(outcome)) = tokio::time::timeout_at(limit.into(), in_time).await {
                return Some(outcome);
            }
        }
        Some(write.await)
    }

    pub fn is_stopping(&self) -> bool {
        self.0.borrow().stopping
    }

    /// Until a term begins or ends, or the process is told to stop.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }

    pub async fn stopping(mut self) {
        let _ = self.0.wait_for(|state| state.stopping).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_write_is_not_resumed_after_a_freeze() {
        let (source, freeze) = (LeadershipSource::default(), Duration::from_millis(200));
        source.grant(Some(Instant::now() + freeze / 2 - GRACE));
        let write = async {
            std::thread::sleep(freeze);
            tokio::task::yield_now().await;
        };
        assert_eq!(source.subscribe().while_sole_writer(write).await, None);
        source.grant(Some(Instant::now() + GRACE));
        source.stop();
        assert_eq!(source.subscribe().while_sole_writer(async {}).await, Some(()), "stopping lets a write finish");
    }

    #[test]
    fn a_term_ends_at_its_deadline_with_no_one_to_end_it() {
        let source = LeadershipSource::default();
        let leadership = source.subscribe();
        assert!(source.grant(None) && !source.grant(Some(Instant::now())));
        assert_eq!(leadership.term(), None);
        assert!(source.grant(None), "after a lapse comes a new term");
    }
}

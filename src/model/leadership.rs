//! Whether this process may write just now. Every writer asks before each write.

use std::{
    future::poll_fn,
    pin::pin,
    task::Poll,
    time::{Duration, Instant, SystemTime},
};

use tokio::sync::watch;

/// An unbroken spell of leading. What was learnt in an earlier one may be out of date.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term {
    pub began: Instant,
}

/// On two clocks: the monotonic one stands still while the machine is suspended, and the wall clock can be set back.
#[derive(Clone, Copy)]
struct Deadline(Instant, SystemTime);

impl Deadline {
    fn at(time: Instant) -> Self {
        Self(time, SystemTime::now() + time.saturating_duration_since(Instant::now()))
    }

    fn is_past_by(self, margin: Duration) -> bool {
        Instant::now() >= self.0 + margin || SystemTime::now() >= self.1 + margin
    }
}

#[derive(Default)]
struct State {
    term: Option<Term>,
    /// A process that was frozen finds it past. Without an election there is none.
    deadline: Option<Deadline>,
    stopping: bool,
}

impl State {
    fn current(&self) -> Option<Term> {
        self.term.filter(|_| !self.stopping && !self.is_overdue_by(Duration::ZERO))
    }

    fn is_overdue_by(&self, margin: Duration) -> bool {
        self.deadline.is_some_and(|deadline| deadline.is_past_by(margin))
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
            state.deadline = deadline.map(Deadline::at);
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
    /// How long after the deadline a write may go on. It ends before a successor's first write.
    pub const GRACE: Duration = Duration::from_secs(4);

    pub fn term(&self) -> Option<Term> {
        self.0.borrow().current()
    }

    /// Drops a write once another process may lead. A process that was frozen would otherwise send it on waking.
    /// A process that is stopping may still write, so that it can finish a change that takes two requests.
    pub async fn while_sole_writer<T>(&self, write: impl Future<Output = T>) -> Option<T> {
        let mut write = pin!(write);
        loop {
            let Some(limit) = self.0.borrow().deadline.map(|deadline| deadline.0 + Self::GRACE) else { break };
            let in_time = poll_fn(|task| {
                let is_too_late = self.0.borrow().is_overdue_by(Self::GRACE);
                if is_too_late { Poll::Ready(None) } else { write.as_mut().poll(task).map(Some) }
            });
            if let Ok(outcome) = tokio::time::timeout_at(limit.into(), in_time).await {
                return outcome;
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
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_write_is_not_resumed_after_a_freeze() {
        let (source, freeze) = (LeadershipSource::default(), Duration::from_millis(200));
        source.grant(Some(Instant::now() + freeze / 2 - Leadership::GRACE));
        let write = async {
            std::thread::sleep(freeze);
            tokio::task::yield_now().await;
        };
        assert_eq!(source.subscribe().while_sole_writer(write).await, None);
        source.grant(Some(Instant::now() + Leadership::GRACE));
        source.stop();
        assert_eq!(source.subscribe().while_sole_writer(async {}).await, Some(()), "stopping lets a write finish");
    }

    #[tokio::test]
    async fn a_suspended_machine_finds_its_term_over() {
        let source = LeadershipSource::default();
        source.grant(None);
        let slept_through = Deadline(Instant::now() + Duration::from_secs(60), SystemTime::now() - Leadership::GRACE);
        source.0.send_modify(|state| state.deadline = Some(slept_through));
        let leadership = source.subscribe();
        assert_eq!((leadership.term(), leadership.while_sole_writer(async {}).await), (None, None));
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

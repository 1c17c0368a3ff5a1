//! Whether this process may write just now. Every writer asks before each write.

use std::time::Instant;

use tokio::sync::watch;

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
pub struct MandateSource(watch::Sender<State>);

impl MandateSource {
    pub fn subscribe(&self) -> Mandate {
        Mandate(self.0.subscribe())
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
pub struct Mandate(watch::Receiver<State>);

impl Mandate {
    pub fn term(&self) -> Option<Term> {
        self.0.borrow().current()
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

    #[test]
    fn a_term_ends_at_its_deadline_with_no_one_to_end_it() {
        let source = MandateSource::default();
        let mandate = source.subscribe();
        assert!(source.grant(None) && !source.grant(Some(Instant::now())));
        assert_eq!(mandate.term(), None);
        assert!(source.grant(None), "after a lapse comes a new term");
    }
}

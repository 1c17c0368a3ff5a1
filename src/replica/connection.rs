//! How the conversation with a replica stands: whether we are logged in, when to try again, and what its fault is.

use std::time::{Duration, Instant};

use tracing::debug;

use crate::model::{Problem, Reason};

/// Fixed, so that a replica is caught up soon after its return however long it was away.
pub const RETRY: Duration = Duration::from_secs(1);
/// A request that takes longer than these shows in status, but is still waited for.
const WRITE_PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_PER_ADDRESS: Duration = Duration::from_millis(10);
const READ_PATIENCE: Duration = Duration::from_secs(10);
/// A terminating replica that does not answer is soon taken for gone.
const TERMINATING_PATIENCE: Duration = Duration::from_secs(2);

/// A request that has had no answer yet.
#[derive(Clone, Copy)]
pub enum Unanswered {
    Write { addresses: usize },
    Read,
    QuickCheck,
}

#[derive(Default)]
pub struct Connection {
    pub is_open: bool,
    pub is_terminating: bool,
    /// The replica's Secrets have changed, and no login has been tried with them.
    has_new_secrets: bool,
    failures: u32,
    retry_at: Option<Instant>,
    fault: Option<Problem>,
    /// Since when it has answered with no fault.
    working_since: Option<Instant>,
    slowest_answer: Duration,
}

impl Connection {
    pub fn fault(&self) -> Option<&Problem> {
        self.fault.as_ref()
    }

    pub fn working_since(&self) -> Option<Instant> {
        self.working_since
    }

    pub fn retry_at(&self) -> Option<Instant> {
        self.retry_at
    }

    pub fn has_failed(&self) -> bool {
        self.failures > 0
    }

    pub fn has_new_secrets(&self) -> bool {
        self.has_new_secrets
    }

    pub fn retry_now(&mut self) {
        self.retry_at = None;
    }

    pub fn note_new_secrets(&mut self) {
        self.has_new_secrets = true;
        self.retry_now();
    }

    pub fn begin_login(&mut self) {
        self.has_new_secrets = false;
    }

    /// Call when the replica has restarted or turned ready, so that no fault from before is held against it.
    pub fn forget_failures(&mut self) {
        let Self { is_open, is_terminating, slowest_answer, .. } = *self;
        *self = Self { is_open, is_terminating, slowest_answer, ..Self::default() };
    }

    /// A slow answer is forgotten over the next few.
    pub fn note_answer(&mut self, took: Duration) {
        self.slowest_answer = took.max(self.slowest_answer * 3 / 4);
    }

    pub fn note_success(&mut self, now: Instant) {
        if self.fault.is_some() || self.working_since.is_none() {
            self.working_since = Some(now);
        }
        self.failures = 0;
        self.retry_at = None;
        self.fault = None;
    }

    /// A first failure is most often an expired login or a closed connection, so it is retried at once and in silence.
    pub fn note_failure(&mut self, problem: Problem, retry_at: Instant) {
        debug!(reason = %problem.reason, "{}", problem.message);
        self.is_open = false;
        self.failures += 1;
        if self.failures == 1 {
            return;
        }
        self.retry_at = Some(retry_at);
        // These two can be worded anew on each attempt, and status should not follow that.
        let is_reworded = matches!(problem.reason, Reason::Unreachable | Reason::BadReply)
            && self.fault.as_ref().is_some_and(|fault| fault.reason == problem.reason);
        if !is_reworded {
            self.fault = Some(problem);
        }
    }

    /// Makes a long silence a fault. The request goes on, since hanging up would leave a write half done.
    pub fn check_silence(&mut self, request: Unanswered, waited: Duration) {
        let at_least_usual = |patience: Duration| patience.max(self.slowest_answer * 3);
        let patience = match request {
            Unanswered::QuickCheck => at_least_usual(READ_PATIENCE) * 2,
            _ if self.is_terminating => TERMINATING_PATIENCE,
            Unanswered::Write { addresses } => at_least_usual(WRITE_PATIENCE + PATIENCE_PER_ADDRESS * addresses as u32),
            Unanswered::Read => at_least_usual(READ_PATIENCE),
        };
        if waited > patience && self.fault.is_none() {
            let message = "it does not answer; check the pod, and any NetworkPolicy between it and the controller";
            self.fault = Some(Problem::new(Reason::Unreachable, message));
        }
    }
}

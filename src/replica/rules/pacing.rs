//! Holds back the writes to a lists-only CNF, whose one list is deleted and made again on each change.

use std::time::{Duration, Instant};

use crate::{model::Write, plan::Blocked};

#[derive(Default)]
pub struct ListPacing {
    /// The list has been deleted, so nothing may come before making it again.
    pub owes_list: bool,
    /// No pod has a rule while the list is replaced, so it then stands for twice as long as the replacement took.
    pub rest_until: Option<Instant>,
    /// The CNF does not show its kernel, so a write that its start-up flushed would be lost unseen.
    pub awaits_start_up: bool,
    pub blocked: Option<Blocked>,
    deletion_took: Duration,
}

impl ListPacing {
    pub fn may_write(&self, now: Instant) -> bool {
        self.rest_until.is_none_or(|until| now >= until) && !self.awaits_start_up && self.blocked.is_none()
    }

    pub fn note_write(&mut self, write: &Write, took: Duration, now: Instant) {
        self.owes_list = matches!(write, Write::DeleteList(_));
        if self.owes_list {
            self.deletion_took = took;
        } else {
            self.rest_until = Some(now + (std::mem::take(&mut self.deletion_took) + took) * 2);
        }
    }
}

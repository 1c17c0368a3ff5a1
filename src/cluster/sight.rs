//! Whether the controller can see the cluster. A blind one says so in status and on its Lease.

use std::collections::BTreeSet;

use super::crd;
use crate::model::{CrdState, Event, Kind, WatchState};

/// Longer than a new list takes in all but the largest clusters.
const SECONDS_UNTIL_BLIND: u32 = 15;

/// What the Lease tells commands, beside who holds it.
#[derive(Clone, Default)]
pub struct Sight {
    pub crd_uid: Option<String>,
    /// Why status may be out of date, although a controller is at work.
    pub blindness: Option<String>,
}

#[derive(Default)]
pub(super) struct Lag {
    /// The kinds that have been listed whole. Nothing that needs another kind is `In Sync` before that one is.
    pub listed: BTreeSet<Kind>,
    behind: BTreeSet<Kind>,
    is_crd_unreadable: bool,
    crd: CrdState,
    seconds: u32,
}

impl Lag {
    pub fn note(&mut self, event: &Event) {
        match *event {
            // Applications go on whatever becomes of the routes.
            Event::Watch(Kind::Routes, _) => {}
            Event::Watch(kind, WatchState::Listing | WatchState::Behind) if self.listed.contains(&kind) => {
                self.behind.insert(kind);
            }
            Event::Watch(kind, WatchState::Listed | WatchState::CaughtUp) => {
                self.listed.insert(kind);
                self.behind.remove(&kind);
            }
            Event::Watch(kind, WatchState::Stopped) => {
                self.listed.remove(&kind);
                self.behind.remove(&kind);
            }
            Event::CrdUnreadable(Kind::Applications, is_so) => self.is_crd_unreadable = is_so,
            Event::Crd(Kind::Applications, state) => self.crd = state,
            _ => {}
        }
    }

    /// Call once a second. An outage of the API server does not count, or each would end with a write to every status.
    pub fn tick(&mut self, server_answers: bool) {
        if self.behind.is_empty() && !self.is_crd_unreadable {
            self.seconds = 0;
        } else if server_answers {
            self.seconds = self.seconds.saturating_add(1);
        }
    }

    pub fn blindness(&self) -> Option<String> {
        if self.crd != CrdState::Fits {
            return Some(format!("The CRD {}.", crd::meaning(self.crd)));
        }
        let unseen = match self.behind.last() {
            _ if self.is_crd_unreadable => "the CRD",
            kind => kind?.into(),
        };
        (self.seconds >= SECONDS_UNTIL_BLIND).then(|| {
            format!(
                "The controller cannot see {unseen} as of now, so what is steered cannot be known. Its log names the \
                 cause, and `sdewan-sync check` a permission that it lacks."
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watch_that_stays_behind_while_the_server_answers_makes_the_controller_blind() {
        let mut lag = Lag::default();
        for (event, seconds, server_answers, is_blind) in [
            (Event::Watch(Kind::Nodes, WatchState::Behind), 60, true, false),
            (Event::Watch(Kind::Pods, WatchState::Listed), 60, true, false),
            (Event::Watch(Kind::Pods, WatchState::Behind), 60, false, false),
            (Event::Watch(Kind::Pods, WatchState::Listing), 14, true, false),
            (Event::Watch(Kind::Pods, WatchState::Listing), 1, true, true),
            (Event::Watch(Kind::Pods, WatchState::Listed), 1, true, false),
            (Event::CrdUnreadable(Kind::Applications, true), 15, true, true),
            (Event::CrdUnreadable(Kind::Applications, false), 0, true, false),
            (Event::Crd(Kind::Applications, CrdState::Unfit), 0, true, true),
        ] {
            lag.note(&event);
            (0..seconds).for_each(|_| lag.tick(server_answers));
            assert_eq!(lag.blindness().is_some(), is_blind, "{event:?} for {seconds} s");
        }
    }
}

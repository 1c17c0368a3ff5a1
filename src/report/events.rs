//! Which Kubernetes Events a change is worth, with repeats held back.

use std::{
    collections::{BTreeSet, HashMap},
    hash::BuildHasher,
    time::{Duration, Instant},
};

use tracing::{field::display, info};

use super::{advice, gates::GatePatch};
use crate::{
    api::{Condition, Status},
    model::{DesiredState, Identity, Key, Kind, Notice, Reason, Resource, Table, Tracked},
    text::{counted, excerpt},
};

/// One object gets one Event for each reason in this long, however it flaps.
const QUIET: Duration = Duration::from_secs(60);
/// A replica's notes are in every status anyway, so their Events are repeated far less often.
const QUIET_ADVICE: Duration = Duration::from_secs(1800);

#[derive(Debug, PartialEq)]
pub struct Event {
    pub object: Key,
    pub uid: String,
    pub kind: Kind,
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
}

impl Event {
    pub fn new(object: &Key, uid: &str, is_warning: bool, reason: impl ToString, message: impl Into<String>) -> Self {
        let (object, reason, message) = (object.clone(), reason.to_string(), message.into());
        Self { object, uid: uid.into(), kind: Kind::Applications, is_warning, reason, message }
    }

    /// One for each application that the notice from this replica concerns.
    pub fn of_notice(notice: &Notice, replica: &Identity, state: &DesiredState) -> Vec<Self> {
        let name = replica.pod.name();
        let (applications, reason, message) = match notice {
            Notice::RulesLost { application, addresses } => {
                let pods = counted(*addresses, "pod");
                let message = format!(
                    "Replica {name} had lost the rules of {pods}, which are being put back. Their traffic was not \
                     steered meanwhile. If the replica did not restart, find what changes its rules."
                );
                (Vec::from_iter(state.applications.get_key_value(application)), Reason::RulesLost, message)
            }
            Notice::RouteRestored { record } => {
                let uses_wan = |it: &Tracked| it.placement.traffic().is_some_and(|traffic| traffic.table == Table::WAN);
                let on_cnf = state.cnfs.get(&replica.deployment).into_iter().flat_map(|cnf| state.applications_on(cnf));
                let message = format!("Replica {name} had lost the route {}, which was put back.", excerpt(record, 80));
                (on_cnf.filter(|(_, tracked)| uses_wan(tracked)).collect(), Reason::RoutesRestored, message)
            }
        };
        applications.into_iter().map(|(key, it)| Self::new(key, &it.application.uid, true, reason, &message)).collect()
    }

    /// `kubectl describe` shows no condition's message, so a pod that will be held for a while gets an Event.
    pub fn of_gate(pod: &Key, patch: &GatePatch) -> Option<Self> {
        let passing = [Reason::Waiting, Reason::NoAddress, Reason::Syncing, Reason::Starting, Reason::Filling];
        let (reason, message) = (&patch.condition.reason, &patch.condition.message);
        let is_held = !patch.condition.open && !passing.iter().any(|passing| passing.is(reason));
        is_held.then(|| Self { kind: Kind::Pods, ..Self::new(pod, &patch.uid, true, reason, message) })
    }
}

#[derive(Default)]
pub struct EventFilter {
    /// By a hash of the uid and the subject, since there may be an entry for each pod.
    quiet_until: HashMap<u64, Instant>,
    /// Resources whose last announced state was a fault.
    faulty: BTreeSet<(Kind, Key)>,
}

impl EventFilter {
    /// Whether the subject has not come up for this object lately. It counts as having come up now.
    pub fn is_new(&mut self, uid: &str, subject: &str, now: Instant) -> bool {
        self.is_new_within(uid, subject, QUIET, now)
    }

    fn is_new_within(&mut self, uid: &str, subject: &str, quiet: Duration, now: Instant) -> bool {
        if self.quiet_until.len() == self.quiet_until.capacity() {
            self.quiet_until.retain(|_, until| *until > now);
        }
        let hash = self.quiet_until.hasher().hash_one((uid, subject));
        let until = self.quiet_until.entry(hash).or_insert(now);
        let is_news = *until <= now;
        if is_news {
            *until = now + quiet;
        }
        is_news
    }

    pub fn forget(&mut self, kind: Kind, key: &Key) {
        self.faulty.remove(&(kind, key.clone()));
    }

    /// Call with a status that has just been written over `resource`'s.
    pub fn events_for_status<S>(
        &mut self,
        kind: Kind,
        key: &Key,
        resource: &Resource<S>,
        status: &Status,
        now: Instant,
    ) -> Vec<Event> {
        let (Some(ready), before, uid) = (status.ready(), &resource.reported, &resource.uid) else {
            return Vec::new();
        };
        let is_fault = ![Reason::InSync, Reason::Syncing, Reason::Deleting].iter().any(|it| it.is(&ready.reason));
        // Pods that come and go pass through Syncing all day, and that is no change of state.
        let is_notable = match Reason::InSync.is(&ready.reason) {
            true => self.faulty.remove(&(kind, key.clone())) || before.applied_generation != status.applied_generation,
            false => before.reason.as_ref() != Some(&ready.reason) && !Reason::Syncing.is(&ready.reason),
        };
        if is_fault {
            self.faulty.insert((kind, key.clone()));
        }
        let mut events = Vec::new();
        if is_notable {
            let [application, route] = [Kind::Applications, Kind::Routes].map(|it| (it == kind).then(|| display(key)));
            info!(application, route, state = %status.state, reason = %ready.reason, "{}", ready.message);
            events.push(Event { kind, ..Event::new(key, uid, is_fault, &ready.reason, &ready.message) });
        }
        for (condition, before) in [status.routed(), status.attached()].into_iter().zip(&before.transitions[1..]) {
            // One that was false while pods or routes were on their way can turn into a lasting fault.
            let is_fault = |it: &&Condition| it.holds() == Some(false) && !Reason::Syncing.is(&it.reason);
            let Some(fault) = condition.filter(is_fault) else { continue };
            let was_false = matches!(before, Some((Some(false), _)));
            if self.is_new_within(uid, &format!("lasting {}", fault.reason), QUIET_ADVICE, now) || !was_false {
                events.push(Event::new(key, uid, true, &fault.reason, &fault.message));
            }
        }
        let was_edited = before.observed_generation != status.observed_generation && !resource.deleting;
        if was_edited && before.selects_pods && status.selected_pods == Some(0) {
            let message = format!("After an edit it has lost all of its pods. {}", ready.message);
            events.push(Event::new(key, uid, true, Reason::NoPods, message));
        }
        events.retain(|event| self.is_new(uid, &event.reason, now));
        for replica in &status.replicas {
            for note in replica.notes.iter().filter(|note| advice::needs_action(note)) {
                let event =
                    Event::new(key, uid, true, &note.reason, format!("Replica {}: {}", replica.name, note.message));
                if self.is_new_within(uid, &note.reason, QUIET_ADVICE, now) {
                    events.push(event);
                }
            }
        }
        events
    }
}

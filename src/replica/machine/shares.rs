//! Divides a replica's time among the classes of work, so that none starves.

use std::time::Duration;

use super::backlog::{Backlog, Class};

/// A class goes ahead of new pods only once it is owed this much, so that one removal does not delay one new pod.
const DUE: f64 = 0.05;
/// Bounds both the run that a class gets after a slow request, and the wait that its own slow request costs it.
const MOST_OWED: f64 = 2.0;

/// What removals and upkeep are owed, in seconds.
#[derive(Default)]
pub struct Shares {
    removals: f64,
    upkeep: f64,
    last_addition: Option<Class>,
    last_deletion: Option<Class>,
}

impl Shares {
    /// Waiting removals get a third of the time, and half once they are overdue. Upkeep gets a ninth.
    pub fn charge(&mut self, class: Option<Class>, took: Duration, backlog: &Backlog, is_overdue: bool) {
        let settle = |owed: f64, own: &[Class], rate: f64| match class {
            _ if !own.iter().any(|&class| backlog.has(class)) => 0.0,
            // Time that no other work wanted is not held against it.
            Some(class) if own.contains(&class) && owed <= DUE => owed.min(0.0),
            Some(class) if own.contains(&class) => (owed - took.as_secs_f64()).max(-MOST_OWED),
            _ => (owed + rate * took.as_secs_f64()).min(MOST_OWED),
        };
        self.removals = settle(self.removals, &[Class::Removal, Class::Verified], if is_overdue { 1.0 } else { 0.5 });
        self.upkeep = settle(self.upkeep, &[Class::Upkeep], 0.125);
        match class {
            Some(Class::Arrival | Class::Fill) => self.last_addition = class,
            Some(Class::Removal | Class::Verified) => self.last_deletion = class,
            _ => {}
        }
    }

    /// The classes to serve, most deserving first.
    pub fn order(&self) -> impl Iterator<Item = Class> + use<> {
        let in_turn =
            |[first, second]: [Class; 2], last| if last == Some(first) { [second, first] } else { [first, second] };
        let additions = in_turn([Class::Arrival, Class::Fill], self.last_addition);
        let deletions = in_turn([Class::Verified, Class::Removal], self.last_deletion);
        let owed = (self.upkeep > DUE).then_some(Class::Upkeep).into_iter();
        let owed = owed.chain((self.removals > DUE).then_some(deletions).into_iter().flatten());
        owed.chain(additions).chain(deletions).chain([Class::Upkeep])
    }
}

//! What a worker notices about its replica that is no fault, but that an operator should know.

use tracing::warn;

use super::{
    News,
    keyring::Keyring,
    report::Advice,
    reporter::{PATIENCE, Reporter},
};
use crate::{
    cnf::Session,
    plan::{Generation, Planner, Wanted},
    text::{joined, some_of},
};

#[derive(Default)]
pub struct Adviser {
    advice: Advice,
    pub has_read_routes: bool,
}

impl Adviser {
    pub fn note_reading(&mut self, planner: &Planner, wanted: &Wanted, replica: &Reporter) {
        let unknown = planner.unknown_rules(wanted);
        if unknown != self.advice.unknown_rules && !unknown.is_empty() {
            let addresses = if replica.context.dry_run { joined(&unknown, ",") } else { some_of(&unknown) };
            let replica = &replica.identity.pod;
            warn!(%replica, %addresses, "rules of no known owner are left alone; --prune-cidrs removes them");
        }
        self.advice.unknown_rules = unknown;
        self.advice.refused_lists = planner.refused_lists().to_vec();
        self.advice.generation = Some(planner.generation());
    }

    /// A failed read means unknown. The CNF lists table 40 only while some rule names it.
    pub async fn read_routes(&mut self, session: &Session, steers_any: bool) {
        let has_route = match self.advice.generation {
            Some(Generation::ListsOnly) => None,
            _ => tokio::time::timeout(PATIENCE, session.has_wan_route()).await.ok().and_then(Result::ok),
        };
        self.advice.lacks_route = steers_any && has_route == Some(false);
        self.has_read_routes = true;
    }

    pub fn publish(&mut self, keyring: &Keyring, replica: &Reporter) {
        self.advice.needs_restart = keyring.needs_restart();
        replica.update(|report| {
            (report.advice != self.advice).then(|| {
                report.advice = self.advice.clone();
                News::Anything
            })
        });
    }
}

//! Keeps each replica equal to its CNF's desired state, as its only writer. Uses `plan`, `cnf` and `model`.
//!
//! `set` keeps one `driver` for each replica, which does the I/O that its `machine` asks for. The machine joins:
//!
//! - `connection`: the login, retries and faults;
//! - `reads`: when the replica is read, in full or by a quick check;
//! - `rules`: which addresses need a write, and what each of them waits for;
//! - `routes`: the same for table 40;
//! - `scheduler`: whose turn it is, of the work that waits for nothing else;
//! - `progress`: the report that status, gates and metrics are made from.

mod connection;
mod driver;
mod keyring;
mod machine;
mod progress;
mod reads;
mod review;
mod routes;
mod rules;
mod scheduler;
mod set;
#[cfg(test)]
mod tests;

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use ipnet::Ipv4Net;
pub use keyring::ReadSecrets;
pub use set::{Environment, Replicas};

use crate::model::{Cnf, Counters, DesiredState, Key};

#[derive(Clone)]
pub struct Settings {
    pub check_interval: Duration,
    /// Rules of no known owner are removed where their address is in these.
    pub prune: Vec<Ipv4Net>,
    /// With 0 there is no such limit.
    pub max_rules_per_namespace: usize,
    pub restore_routes: bool,
    pub dry_run: bool,
    pub counters: Arc<Counters>,
}

/// The desired state, as it concerns one replica.
#[derive(Clone, Copy)]
struct Desired<'a> {
    state: &'a DesiredState,
    cnf: &'a Cnf,
}

impl Desired<'_> {
    /// Whether the view of the cluster is too uncertain for any rule to be removed.
    fn is_paused(self) -> bool {
        !self.state.pauses.is_empty()
    }
}

/// What the scheduler gives turns to. A job's turn is its planner's next request.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Job {
    RulesOf(Ipv4Addr),
    Routes,
}

/// A job's owner is the application that it is done for, if there is one.
type Jobs = scheduler::Scheduler<Job, Option<Key>>;
type Ticket = scheduler::Ticket<Option<Key>>;

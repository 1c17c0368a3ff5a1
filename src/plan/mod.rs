//! Decides what to write to a replica. Does no I/O, reads no clock, and uses `model` alone.
//!
//! There is one planner for rules and one for routes. Each takes what was read from the replica, gives the next write,
//! and is told how that write ends. `replica` decides when they get their turn.

mod routes;
mod rules;

pub use routes::{RoutePlanner, RouteSituation, RouteStep};
pub use rules::{Blocked, Drift, Evidence, LIST_SIZE, Need, Obstacle, Plan, Purpose, RulePlanner, Step, Takeover};

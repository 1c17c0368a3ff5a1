//! `apply`, `diff`, `status` and `delete` across clusters, each a kubeconfig context. Uses `api`, `cluster`, `index`
//! and `model`.

pub mod apply;
mod comparison;
pub mod delete;
pub mod diff;
pub mod effect;
mod fault;
mod fields;
mod group;
mod health;
mod input;
mod kind;
mod link;
mod manifest;
mod marks;
mod preview;
mod ranges;
mod rerouting;
mod secret;
mod settle;
mod site;
mod spool;
pub mod status;
mod survey;
mod takeover;
mod validate;
mod visit;
mod write;
mod yaml;

pub use fault::Fault;
pub use group::Group;
pub use input::{Input, Intent, Manifests};
pub use link::{Failure, Link, found};
pub use manifest::Manifest;
pub use site::{Site, sites};
pub use spool::{Spool, Stored};
pub use visit::{Outcome, Pace, Progress, Visit, visit_all};

/// How many sites have requests in flight at once. A site that is waiting to be tried again does not count.
pub const SITES_AT_ONCE: usize = 256;
/// How often a command that waits asks whether a controller is at work.
const LEASE_POLL_INTERVAL: std::time::Duration = std::time::Duration::from_secs(2);

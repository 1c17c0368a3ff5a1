//! `apply`, `diff`, `status` and `delete` across clusters, each a kubeconfig context. Uses `api`, `cluster` and
//! `model`.

mod aftermath;
pub mod apply;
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
mod site;
mod spool;
pub mod status;
mod steering;
mod survey;
mod validate;
mod visit;

pub use fault::Fault;
pub use group::Group;
pub use input::{Intent, read_manifests};
pub use link::{Failure, Link, found};
pub use manifest::Manifest;
pub use site::{Site, sites};
pub use spool::{Spool, Stored};
pub use visit::{Outcome, Pace, Progress, Visit, visit_all};

/// A site counts toward this only while it is being asked, and not while it is waited for.
pub const SITES_AT_ONCE: usize = 256;
/// How often a command that waits asks whether a controller is at work.
const LOOK_AT_LEASE: std::time::Duration = std::time::Duration::from_secs(2);
/// `apply --group` puts this label on every object.
const GROUP_LABEL: &str = "sdewan.akraino.org/group";
/// And this annotation, with the object's place in the input, so that the group can be deleted in reverse.
const ORDER_ANNOTATION: &str = "sdewan.akraino.org/order";

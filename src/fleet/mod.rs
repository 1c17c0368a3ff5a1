//! `apply`, `status` and `delete` across clusters, each a kubeconfig context. Uses `api` and `cluster`'s client.

pub mod apply;
pub mod delete;
mod fault;
mod input;
mod manifest;
mod site;
pub mod status;
mod validate;
mod visit;

pub use fault::Fault;
pub use input::{Intent, read_manifests};
pub use manifest::Manifest;
pub use site::{Site, sites};
pub use visit::{Progress, Visit, visit_all};

/// A site counts toward this only while it is being asked, and not while it is waited for.
pub const SITES_AT_ONCE: usize = 256;
/// `apply --group` puts this label on every object.
const GROUP_LABEL: &str = "sdewan.akraino.org/group";
/// And this annotation, with the object's place in the input, so that the group can be deleted in reverse.
const ORDER_ANNOTATION: &str = "sdewan.akraino.org/order";

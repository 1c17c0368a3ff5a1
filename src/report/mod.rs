//! From the desired state and the replicas' reports to status, finalizers, gates, the agents' work, Events and gauges. Uses `api`,
//! `cluster`, `go_ahead` and `model`.
//!
//! What to say is worked out by pure functions over `Facts`. `Writer` sends what has changed, and no rule waits for it,
//! except the first ones of an application, for its finalizer.

mod advice;
mod application;
mod attached;
mod events;
mod facts;
mod fill;
mod gates;
mod gauges;
mod links;
mod nearest_labels;
mod release;
pub mod requests;
mod route;
mod routed;
mod status;
#[cfg(test)]
mod tests;
mod writer;

pub use application::finalizers_without;
pub use facts::Facts;
pub use gauges::gauges;
pub use links::{LinkOptions, Links};
pub use release::{release_pod, released};
pub use writer::{Wake, Writer};

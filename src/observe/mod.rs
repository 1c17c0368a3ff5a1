//! What an operator sees from outside: logs, metrics and probes.

pub mod http;
pub mod logging;
mod metrics;
mod state;

pub use metrics::Metrics;
pub use state::StateCollector;

//! What an operator sees from outside: logs, metrics and probes. Uses `model`.

pub mod http;
pub mod logging;
pub mod server;

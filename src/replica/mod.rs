//! Keeps each replica equal to its CNF's desired state, as its only writer. Uses `plan`, `cnf` and `model`.
//!
//! `machine` decides when to read, write, retry and report, with no I/O. `driver` carries out what it decides.

mod driver;
mod keyring;
mod machine;
mod set;
#[cfg(test)]
mod tests;

pub use keyring::ReadSecrets;
pub use machine::Settings;
pub use set::{Environment, Replicas};

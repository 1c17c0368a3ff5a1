//! Keeps every SD-WAN CNF replica's rules equal to the pods that `SdewanApplication`s select.
//!
//! An address passes through `cluster`, `index`, `replica` (which asks `plan`) and `cnf`, and `report` tells the
//! cluster how it went. docs/architecture.md has the map.

mod agent;
mod api;
mod cli;
mod cluster;
mod cnf;
mod fleet;
mod go_ahead;
mod index;
mod inject;
mod inspect;
mod model;
mod observe;
mod plan;
mod replica;
mod report;
mod text;
#[cfg(test)]
mod world;

use std::process::ExitCode;

fn main() -> ExitCode {
    choose_cryptography();
    let command = cli::parse();
    let failure = command.failure();
    match run(command) {
        Ok(code) => code,
        Err(error) if cli::is_closed_pipe(&error) => failure,
        Err(error) => {
            cli::warn(&format!("error: {}", text::joined(format!("{error:#}").lines().map(text::printable), "\n  ")));
            failure
        }
    }
}

fn run(command: cli::Command) -> anyhow::Result<ExitCode> {
    // One thread is ample: the CNFs and the API server are far slower.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command.run());
    // A hung credential plugin or name look-up must not keep the process alive.
    runtime.shutdown_background();
    outcome
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
fn choose_cryptography() {
    let mut provider = rustls::crypto::ring::default_provider();
    // The default starts with P-384, which costs both ends milliseconds for each new connection.
    provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    let _ = provider.install_default();
}

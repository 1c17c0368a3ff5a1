//! Keeps every SD-WAN CNF replica's rules equal to the pods that `SdewanApplication`s select.
//!
//! An address passes through `cluster`, `index`, `plan` and `cnf`, with `sync` driving the last two. `controller`
//! reports back to the cluster. docs/architecture.md has the map.

mod api;
mod cli;
mod cluster;
mod cnf;
mod controller;
mod explain;
mod index;
mod observe;
mod plan;
mod sync;
mod text;

use std::process::ExitCode;

// One thread is ample, and the index relies on nothing seeing it between two changes of one event.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    choose_cryptography();
    match cli::parse().run().await {
        Ok(code) => code,
        Err(error) if cli::is_closed_pipe(&error) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {}", text::joined(format!("{error:#}").lines().map(text::printable), "\n  "));
            ExitCode::FAILURE
        }
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
fn choose_cryptography() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

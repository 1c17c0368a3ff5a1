//! Where the log goes, and in what form.

use std::io::IsTerminal;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

pub fn start(format: Format, level: LevelFilter) {
    // Our own lines only: kube logs the whole of a reply that it cannot decode, and that could be a Secret.
    let ours = tracing_subscriber::registry().with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level));
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    match format {
        Format::Text => ours.with(lines.with_ansi(std::io::stderr().is_terminal())).init(),
        Format::Json => ours.with(lines.json().flatten_event(true)).init(),
    }
}

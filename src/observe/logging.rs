//! Where the log goes, and in what form.

use std::{io::IsTerminal, time::Duration};

use tracing::{level_filters::LevelFilter, warn};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::Targets, fmt::MakeWriter, layer::SubscriberExt, util::SubscriberInitExt};

const QUEUED_LINES: usize = 8192;
const REPORT_LOSS_EVERY: Duration = Duration::from_secs(10);
const LONGEST_FLUSH: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// The controller's log. A thread writes it, and lines are dropped while nobody reads them, so that steering goes on.
pub struct Log(WorkerGuard);

impl Log {
    pub fn start(format: Format, level: LevelFilter) -> Self {
        let (queue, guard) = NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES).finish(std::io::stderr());
        let losses = queue.error_counter();
        start_with(queue, format, level);
        tokio::spawn(async move {
            loop {
                let before = losses.dropped_lines();
                tokio::time::sleep(REPORT_LOSS_EVERY).await;
                if losses.dropped_lines() > before {
                    warn!(in_all = losses.dropped_lines(), "lines were dropped, since the log is read too slowly");
                }
            }
        });
        Self(guard)
    }

    /// The guard prints a complaint if the queue is full, and that can block as well.
    pub async fn flush(self) {
        let _ = tokio::time::timeout(LONGEST_FLUSH, tokio::task::spawn_blocking(|| drop(self.0))).await;
    }
}

/// A command's log, which loses no line.
pub fn start(format: Format, level: LevelFilter) {
    start_with(std::io::stderr, format, level);
}

fn start_with(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static, format: Format, level: LevelFilter) {
    // Our own lines only: kube logs the whole of a reply that it cannot decode, and that could be a Secret.
    let ours = tracing_subscriber::registry().with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level));
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(writer);
    match format {
        Format::Text => ours.with(lines.with_ansi(std::io::stderr().is_terminal())).init(),
        Format::Json => ours.with(lines.json().flatten_event(true)).init(),
    }
}

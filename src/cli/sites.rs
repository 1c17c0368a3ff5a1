//! What the commands for many sites share: the choice of sites, and how progress and the outcome are shown.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, bail};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::{
    fleet::{self, Fault, Outcome, Pace, Progress, Site, Spool, Visit},
    text::{counted, excerpt, joined, printable, some_of},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Sites")]
pub struct Sites {
    /// The kubeconfig contexts to work on: names or globs, between commas or repeated [default: the current one]
    #[arg(long, value_name = "NAME")]
    context: Vec<String>,

    /// Work on every context
    #[arg(long, conflicts_with = "context")]
    all_contexts: bool,

    /// The kubeconfig [default: KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "PATH")]
    kubeconfig: Option<PathBuf>,

    /// The namespace [default: each context's]
    #[arg(short, long, value_parser = crate::api::object_name)]
    pub namespace: Option<String>,
}

impl Sites {
    pub fn load(&self) -> anyhow::Result<Vec<Site>> {
        fleet::sites(self.kubeconfig.as_deref(), &self.context, self.all_contexts)
    }

    pub async fn visit(&self, pace: Pace, work: impl AsyncFn(&Visit) -> Result<String, Fault>) -> anyhow::Result<()> {
        let sites = self.load()?;
        visit(&sites, pace, &Spool::default(), Stream::Output, work).await?;
        Ok(writeln!(io::stdout(), "Done on {}.", counted(sites.len(), "site"))?)
    }
}

/// For the commands that ask one cluster.
#[derive(clap::Args)]
#[command(next_help_heading = "Site")]
pub struct OneSite {
    /// The kubeconfig context to ask [default: the current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,

    /// The kubeconfig [default: KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "PATH")]
    kubeconfig: Option<PathBuf>,
}

impl OneSite {
    pub async fn connect(&self) -> anyhow::Result<kube::Client> {
        match fleet::sites(self.kubeconfig.as_deref(), self.context.as_slice(), false)?.as_slice() {
            [site] => site.client().await.with_context(|| format!("context {:?}", site.name)),
            several => {
                let names: Vec<_> = several.iter().map(|site| &site.name).collect();
                bail!("this command asks one site, so give --context one of {}", some_of(&names))
            }
        }
    }
}

/// Where progress is shown.
#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Output,
    Error,
}

/// Fails with a summary, unless all succeed.
pub async fn visit(
    sites: &[Site],
    pace: Pace,
    spool: &Spool,
    stream: Stream,
    work: impl AsyncFn(&Visit) -> Result<String, Fault>,
) -> anyhow::Result<()> {
    let display = Display::new(sites.len(), stream)?;
    let outcomes = fleet::visit_all(sites, pace, spool, &display, work).await;
    display.live.iter().for_each(ProgressBar::finish_and_clear);
    let (mut lines, mut done, mut failed, mut left) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (Site { name, .. }, outcome) in sites.iter().zip(outcomes) {
        match outcome {
            Outcome::Done => done.push(name),
            Outcome::Left => left.push(name),
            Outcome::Failed(why) => {
                failed.push(name);
                lines.push(format!("{name}: {why}"));
            }
        }
    }
    if failed.is_empty() {
        return Ok(());
    }
    if pace.max_parallel.is_some() {
        for (title, names) in [("Done", &done), ("Failed", &failed), ("Left untouched", &left)] {
            lines.push(format!("{title}: {}", if names.is_empty() { "none".into() } else { joined(names, ", ") }));
        }
    }
    let lines = joined(lines.iter().map(|line| printable(line)), "\n");
    bail!("{} of {} fell short\n{lines}", failed.len(), counted(sites.len(), "site"))
}

/// On a terminal the waiting sites are redrawn in place. Elsewhere each change is a line.
struct Display {
    sites: usize,
    stream: Stream,
    live: Option<ProgressBar>,
    waiting: RefCell<BTreeMap<String, String>>,
}

impl Display {
    fn new(sites: usize, stream: Stream) -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("{spinner} {pos}/{len} sites, {elapsed}{msg}")?;
        let target = if stream == Stream::Output { ProgressDrawTarget::stdout() } else { ProgressDrawTarget::stderr() };
        let bar = ProgressBar::with_draw_target(Some(sites as u64), target).with_style(style);
        let live = (!bar.is_hidden()).then_some(bar);
        live.iter().for_each(|bar| bar.enable_steady_tick(Duration::from_millis(120)));
        Ok(Self { sites, stream, live, waiting: RefCell::default() })
    }

    /// A closed pipe must not stop the work half way.
    fn print(&self, line: &str) {
        match &self.live {
            Some(bar) => bar.println(printable(line)),
            None if self.stream == Stream::Error => drop(writeln!(io::stderr(), "{}", printable(line))),
            None => drop(writeln!(io::stdout(), "{}", printable(line))),
        }
    }

    fn redraw(&self, bar: &ProgressBar) {
        let waiting = self.waiting.borrow();
        let lines =
            waiting.iter().take(10).map(|(site, cause)| format!("\n  {}", excerpt(&format!("{site}: {cause}"), 160)));
        bar.set_message(joined(lines, ""));
    }
}

impl Progress for Display {
    fn waiting(&self, site: &Site, cause: &str) {
        let Some(bar) = &self.live else { return self.print(&format!("{}: waiting: {cause}", site.name)) };
        self.waiting.borrow_mut().insert(site.name.clone(), cause.into());
        self.redraw(bar);
    }

    fn finished(&self, site: &Site, outcome: &Result<String, String>) {
        match outcome {
            Ok(done) => done.lines().for_each(|line| self.print(&format!("{}: {line}", site.name))),
            // The summary comes next, and says the same.
            Err(_) if self.sites == 1 => {}
            Err(why) => self.print(&format!("{}: failed: {why}", site.name)),
        }
        if let Some(bar) = &self.live {
            self.waiting.borrow_mut().remove(&site.name);
            self.redraw(bar);
            bar.inc(1);
        }
    }
}

/// A group's name is a label's value.
pub fn group_name(text: &str) -> Result<String, &'static str> {
    let is_value = (1..=63).contains(&text.len())
        && text.trim_matches(['-', '_', '.']) == text
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    is_value.then(|| text.to_owned()).ok_or("expected up to 63 letters and digits, with '-', '_' or '.' between them")
}

//! What the commands for many sites share: the choice of sites, and how progress and the outcome are shown.

use std::{cell::RefCell, collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, bail};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::{say, warn};
use crate::{
    fleet::{self, Fault, Input, Intent, Outcome, Pace, Progress, Site, Spool, Visit},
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

    /// Whether the flags name one site, where a glob or `--all-contexts` may only happen to match one.
    pub fn name_one(&self, sites: &[Site]) -> bool {
        !self.all_contexts && matches!(sites, [site] if self.context.iter().all(|given| *given == site.name))
    }

    /// Reads the input of each site too. A fault in it is reported ahead of one in the kubeconfig.
    pub fn load_with(&self, paths: &[PathBuf], intent: Intent) -> anyhow::Result<(Input, Vec<Site>)> {
        let sites = self.load();
        let input = Input::read(paths, sites.as_deref().unwrap_or_default(), self.namespace.as_deref(), intent)?;
        Ok((input, sites?))
    }
}

/// Does the work on each site, with its progress on standard output.
pub async fn visit(
    sites: &[Site],
    pace: Pace,
    work: impl AsyncFn(&Visit) -> Result<String, Fault>,
) -> anyhow::Result<()> {
    Display::new(sites.len(), Stream::Output)?.visit(sites, pace, &Spool::default(), work).await?;
    say(&format!("Done on {}.", counted(sites.len(), "site")));
    Ok(())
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

/// Fails with a summary, unless all succeeded.
fn summarise(sites: &[Site], outcomes: Vec<Outcome>, pace: Pace) -> anyhow::Result<()> {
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
pub struct Display {
    sites: usize,
    stream: Stream,
    live: Option<ProgressBar>,
    waiting: RefCell<BTreeMap<String, String>>,
}

impl Display {
    pub fn new(sites: usize, stream: Stream) -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("{spinner} {pos}/{len} sites, {elapsed}{msg}")?;
        let target = if stream == Stream::Output { ProgressDrawTarget::stdout() } else { ProgressDrawTarget::stderr() };
        let bar = ProgressBar::with_draw_target(Some(sites as u64), target).with_style(style);
        let live = (!bar.is_hidden()).then_some(bar);
        if let Some(bar) = &live {
            bar.enable_steady_tick(Duration::from_millis(120));
        }
        Ok(Self { sites, stream, live, waiting: RefCell::default() })
    }

    pub async fn visit(
        &self,
        sites: &[Site],
        pace: Pace,
        spool: &Spool,
        work: impl AsyncFn(&Visit) -> Result<String, Fault>,
    ) -> anyhow::Result<()> {
        let outcomes = fleet::visit_all(sites, pace, spool, self, work).await;
        if let Some(bar) = &self.live {
            bar.finish_and_clear();
        }
        summarise(sites, outcomes, pace)
    }

    /// Keeps the progress off the terminal while `print` writes there.
    pub fn suspend(&self, print: impl FnOnce()) {
        match &self.live {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }

    fn print(&self, line: &str) {
        match &self.live {
            Some(bar) => bar.println(printable(line)),
            None if self.stream == Stream::Error => warn(&printable(line)),
            None => say(line),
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

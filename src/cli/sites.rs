//! What `apply`, `status` and `delete` share: the choice of sites, and how progress and the outcome are shown.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::bail;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::{
    fleet::{self, Fault, Progress, Site, Visit},
    text::{counted, excerpt, joined, printable},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Sites")]
pub struct Sites {
    /// A kubeconfig context to work on; repeat it for more [default: the current one]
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

    /// Fails, naming each site that fell short and why, unless all succeed.
    pub async fn visit(
        &self,
        timeout: Duration,
        work: impl AsyncFn(&Visit) -> Result<String, Fault>,
    ) -> anyhow::Result<()> {
        let sites = self.load()?;
        let display = Display::new(sites.len())?;
        let outcomes = fleet::visit_all(&sites, timeout, &display, work).await;
        display.live.iter().for_each(ProgressBar::finish_and_clear);
        let fault = |(site, outcome): (&Site, Result<_, String>)| {
            Some(printable(&format!("{}: {}", site.name, outcome.err()?)))
        };
        let faults: Vec<_> = sites.iter().zip(outcomes).filter_map(fault).collect();
        if !faults.is_empty() {
            bail!("{} of {} fell short\n{}", faults.len(), counted(sites.len(), "site"), faults.join("\n"));
        }
        Ok(writeln!(io::stdout(), "Done on {}.", counted(sites.len(), "site"))?)
    }
}

/// On a terminal the waiting sites are redrawn in place. Elsewhere each change is a line.
struct Display {
    sites: usize,
    live: Option<ProgressBar>,
    waiting: RefCell<BTreeMap<String, String>>,
}

impl Display {
    fn new(sites: usize) -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("{spinner} {pos}/{len} sites, {elapsed}{msg}")?;
        let bar = ProgressBar::with_draw_target(Some(sites as u64), ProgressDrawTarget::stdout()).with_style(style);
        let live = (io::stdout().is_terminal() && !bar.is_hidden()).then_some(bar);
        live.iter().for_each(|bar| bar.enable_steady_tick(Duration::from_millis(120)));
        Ok(Self { sites, live, waiting: RefCell::default() })
    }

    /// A closed pipe must not stop the work half way.
    fn print(&self, line: &str) {
        match &self.live {
            Some(bar) => bar.println(printable(line)),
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
            Ok(done) => self.print(&format!("{}: {done}", site.name)),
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

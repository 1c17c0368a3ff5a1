//! `apply`: puts manifests on many sites.

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use anyhow::ensure;

use super::sites::{self, Sites, group_name};
use crate::fleet::{Group, Intent, Pace, Site, apply::Apply};

#[derive(clap::Args)]
pub struct Args {
    /// A file, a folder of .yaml, .yml and .json files, or - for standard input; repeat it for more. {context} stands for each site's name
    #[arg(short, long, value_name = "FILE|DIR|-", required = true)]
    filename: Vec<PathBuf>,

    /// Label every object, so that `status` and `delete` can find them by this name
    #[arg(long, value_name = "NAME", value_parser = group_name)]
    group: Option<String>,

    /// Once the applications are In Sync, delete the group's objects that the input no longer has
    #[arg(long)]
    prune: bool,

    /// With --prune, also take the objects of groups of this name that were applied from other namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    /// Go through the sites in order, this many at a time, and start no more after a failure
    #[arg(long, value_name = "N")]
    max_parallel: Option<NonZeroUsize>,

    /// Write although an application would lose all its pods or be pruned, or its pods would have no route
    #[arg(long)]
    allow_unsteering: bool,

    /// Do not wait for the applications to be In Sync
    #[arg(long)]
    no_wait: bool,

    /// Ask the servers, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// How long each site is waited for
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = super::duration)]
    pub(super) timeout: Duration,

    #[command(flatten)]
    pub(super) sites: Sites,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        ensure!(
            !self.no_wait || self.dry_run || !self.prune && self.max_parallel.is_none(),
            "--prune and --max-parallel go by the applications being In Sync, so drop --no-wait"
        );
        let (apply, sites) = self.read()?;
        let pace = Pace { timeout: self.timeout, max_parallel: self.max_parallel };
        sites::visit(&sites, pace, async |visit| Box::pin(apply.on(visit)).await).await
    }

    pub(super) fn read(&self) -> anyhow::Result<(Apply, Vec<Site>)> {
        ensure!(!self.prune || self.group.is_some(), "--prune needs --group, which says what may be pruned");
        let intent = if self.prune { Intent::ApplyAndPrune } else { Intent::Apply };
        let (input, sites) = self.sites.load_with(&self.filename, intent)?;
        let group = |name| Group { name, namespace: self.sites.namespace.clone(), all_namespaces: self.all_namespaces };
        let apply = Apply {
            input,
            group: self.group.clone().map(group),
            prune: self.prune,
            dry_run: self.dry_run,
            wait: !self.no_wait,
            is_staged: self.max_parallel.is_some(),
            allow_unsteering: self.allow_unsteering,
        };
        Ok((apply, sites))
    }
}

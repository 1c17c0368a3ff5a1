//! `apply`: puts manifests on many sites.

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use anyhow::ensure;

use super::sites::{Sites, group_name};
use crate::fleet::{self, Group, Pace, apply::Apply};

#[derive(clap::Args)]
pub struct Args {
    /// A file, a folder of .yaml, .yml and .json files, or - for standard input; repeat it for more
    #[arg(short, long, value_name = "FILE|DIR|-", required = true)]
    filename: Vec<PathBuf>,

    /// Label every object, so that `status` and `delete` can find them by this name
    #[arg(long, value_name = "NAME", value_parser = group_name)]
    group: Option<String>,

    /// Once the applications are In Sync, delete the group's objects that the input no longer has
    #[arg(long)]
    prune: bool,

    /// Go through the sites in order, this many at a time, and start no more after a failure
    #[arg(long, value_name = "N")]
    max_parallel: Option<NonZeroUsize>,

    /// With --max-parallel, go on although an application loses all its pods, or Routed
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
        let (apply, pace) = (self.read()?, Pace { timeout: self.timeout, max_parallel: self.max_parallel });
        self.sites.visit(pace, async |visit| apply.on(visit).await).await
    }

    pub(super) fn read(&self) -> anyhow::Result<Apply> {
        ensure!(!self.prune || self.group.is_some(), "--prune needs --group, which says what may be pruned");
        let namespace = self.sites.namespace.clone();
        let mut manifests = fleet::read_manifests(&self.filename, namespace.as_deref(), fleet::Intent::Apply)?;
        if let Some(group) = &self.group {
            manifests.iter_mut().enumerate().try_for_each(|(position, manifest)| manifest.join(group, position))?;
        }
        Ok(Apply {
            manifests,
            prune: self.group.clone().filter(|_| self.prune).map(|name| Group { name, namespace }),
            dry_run: self.dry_run,
            wait: !self.no_wait,
            guarded: self.max_parallel.is_some() && !self.allow_unsteering,
        })
    }
}

//! `apply`: puts manifests on many sites.

use std::{path::PathBuf, time::Duration};

use super::sites::{Sites, group_name};
use crate::fleet::{self, apply::Apply};

#[derive(clap::Args)]
pub struct Args {
    /// A file, a folder of .yaml, .yml and .json files, or - for standard input; repeat it for more
    #[arg(short, long, value_name = "FILE|DIR|-", required = true)]
    filename: Vec<PathBuf>,

    /// Label every object, so that `status` and `delete` can find them by this name
    #[arg(long, value_name = "NAME", value_parser = group_name)]
    group: Option<String>,

    /// Do not wait for the applications to be In Sync
    #[arg(long)]
    no_wait: bool,

    /// Ask the servers, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// How long each site is waited for
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = super::duration)]
    timeout: Duration,

    #[command(flatten)]
    sites: Sites,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let manifests = fleet::read_manifests(&self.filename, self.sites.namespace.as_deref(), fleet::Intent::Apply)?;
        let apply = Apply { manifests, group: self.group, dry_run: self.dry_run, wait: !self.no_wait };
        self.sites.visit(self.timeout, async |visit| apply.on(visit).await).await
    }
}

//! `delete`: takes manifests, or a group, off many sites.

use std::{path::PathBuf, time::Duration};

use super::sites::{Sites, group_name};
use crate::fleet::{self, delete::Delete};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct Args {
    /// What was given to `apply`
    #[arg(short, long, value_name = "FILE|DIR|-", group = "what")]
    filename: Vec<PathBuf>,

    /// Everything that `apply --group` labelled, in every namespace unless -n is given
    #[arg(long, value_name = "NAME", value_parser = group_name, group = "what")]
    group: Option<String>,

    /// How long each site is waited for
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = super::duration)]
    timeout: Duration,

    #[command(flatten)]
    sites: Sites,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let delete = match self.group {
            Some(name) => Delete::Group { name, namespace: self.sites.namespace.clone() },
            None => Delete::Manifests(fleet::read_manifests(
                &self.filename,
                self.sites.namespace.as_deref(),
                fleet::Intent::Delete,
            )?),
        };
        self.sites.visit(self.timeout, async |visit| delete.on(visit).await).await
    }
}

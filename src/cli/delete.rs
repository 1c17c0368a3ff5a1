//! `delete`: takes manifests, or a group, off many sites.

use std::{path::PathBuf, time::Duration};

use super::sites::{Sites, group_name};
use crate::fleet::{
    self, Group, Pace,
    delete::{Delete, Objects},
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct Args {
    /// What was given to `apply`
    #[arg(short, long, value_name = "FILE|DIR|-", group = "what")]
    filename: Vec<PathBuf>,

    /// Everything that `apply --group` labelled, in every namespace unless -n is given
    #[arg(long, value_name = "NAME", value_parser = group_name, group = "what")]
    group: Option<String>,

    /// Leave Namespaces, and so whatever else they hold
    #[arg(long)]
    keep_namespaces: bool,

    /// Name what would go and count the pods that would lose their steering, and change nothing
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
        let objects = match self.group {
            Some(name) => Objects::Group(Group { name, namespace: self.sites.namespace.clone() }),
            None => Objects::Manifests(fleet::read_manifests(
                &self.filename,
                self.sites.namespace.as_deref(),
                fleet::Intent::Delete,
            )?),
        };
        let delete = Delete { objects, keep_namespaces: self.keep_namespaces, dry_run: self.dry_run };
        self.sites.visit(Pace { timeout: self.timeout, max_parallel: None }, async |visit| delete.on(visit).await).await
    }
}

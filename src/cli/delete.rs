//! `delete`: takes manifests, or a group, off many sites.

use std::{path::PathBuf, time::Duration};

use super::sites::{self, Sites, group_name};
use crate::fleet::{
    Group, Intent, Pace,
    delete::{Delete, Objects},
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct Args {
    /// What was given to `apply`
    #[arg(short, long, value_name = "FILE|DIR|-", group = "what")]
    filename: Vec<PathBuf>,

    /// Everything that `apply --group` wrote from this namespace, wherever it is
    #[arg(long, value_name = "NAME", value_parser = group_name, group = "what")]
    group: Option<String>,

    /// With --group, also take the objects of groups of this name that were applied from other namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    /// Leave Namespaces, and so whatever else they hold
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    #[arg(value_name = "BOOL", hide_possible_values = true)]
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
        let (objects, sites) = match self.group {
            Some(name) => {
                let group =
                    Group { name, namespace: self.sites.namespace.clone(), all_namespaces: self.all_namespaces };
                (Objects::Group(group), self.sites.load()?)
            }
            None => {
                let (input, sites) = self.sites.load_with(&self.filename, Intent::Delete)?;
                (Objects::Manifests(input), sites)
            }
        };
        let delete = Delete { objects, keep_namespaces: self.keep_namespaces, dry_run: self.dry_run };
        let pace = Pace { timeout: self.timeout, max_parallel: None };
        sites::visit(&sites, pace, async |visit| delete.on(visit).await).await
    }
}

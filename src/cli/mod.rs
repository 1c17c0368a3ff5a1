//! Arguments and output, a file for each command. May use every other module.

mod agent;
mod apply;
mod check;
mod delete;
mod diff;
mod explain;
mod pipeline;
mod release;
mod rules;
mod run;
mod sites;
mod status;
mod table;
mod wait;

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
    time::Duration,
};

use clap::{ArgAction, CommandFactory, FromArgMatches, builder::BoolishValueParser};

use crate::api;

/// Keeps an SD-WAN CNF's rules equal to the pods of each SdewanApplication
#[derive(clap::Parser)]
#[command(name = api::PROGRAM, version)]
pub enum Command {
    /// Run the controller
    Run(Box<run::Args>),
    /// Run a node's agent, which links attached pods to the CNF
    Agent(agent::Args),
    /// Apply manifests to one or many clusters, and wait until the applications are In Sync
    Apply(apply::Args),
    /// Show what `apply` would change, and which pods' steering; exit 0 for nothing, 1 for a change, 2 for an error
    Diff(apply::Args),
    /// Show where applications and routes stand on one or many clusters
    Status(status::Args),
    /// Delete manifests or a group from one or many clusters, and wait until the rules are gone
    Delete(delete::Args),
    /// Say what is wrong on one or many clusters; exit 1 for what stops steering now or at the next restart
    Check(check::Args),
    /// Show the rules and routes that each replica of a CNF really holds, and whose they are
    Rules(rules::Args),
    /// Say where pods are steered or why they are not, or follow a packet to one address
    Explain(explain::Args),
    /// In an init container: wait until the pod is steered
    Wait(wait::Args),
    /// Free every application and route of this controller's finalizer, once the controller is stopped
    Release(release::Args),
    /// Print the CustomResourceDefinitions
    Crd {
        /// Mark them as belonging to the Helm release sdewan-sync in sdewan-system, so that it can be installed later
        #[arg(long)]
        for_helm: bool,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Output {
    #[default]
    Text,
    Json,
}

/// Gives each flag that has no environment variable one: `--dry-run` has `SDEWAN_SYNC_DRY_RUN`.
fn command() -> clap::Command {
    let with_variable = |arg: clap::Arg| {
        let Some(flag) = arg.get_long().filter(|_| arg.get_env().is_none()) else { return arg };
        let variable = format!("SDEWAN_SYNC_{}", flag.to_uppercase().replace('-', "_"));
        let is_switch = matches!(arg.get_action(), ArgAction::SetTrue);
        if is_switch { arg.value_parser(BoolishValueParser::new()) } else { arg }.env(variable)
    };
    let command = Command::command().mut_subcommands(|subcommand| subcommand.mut_args(with_variable));
    // In a pipe each flag keeps to one line, so that grep finds all of it.
    if io::stdout().is_terminal() { command } else { command.term_width(0) }
}

pub fn parse() -> Command {
    Command::from_arg_matches(&command().get_matches()).unwrap_or_else(|error| error.exit())
}

impl Command {
    /// `diff` keeps 1 for a change, as kubectl's does.
    pub fn failure(&self) -> ExitCode {
        ExitCode::from(if matches!(self, Self::Diff(_)) { 2 } else { 1 })
    }

    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(args) => args.run().await?,
            Self::Agent(args) => args.run().await?,
            Self::Apply(args) => args.run().await?,
            Self::Diff(args) => return diff::run(args).await,
            Self::Status(args) => args.run().await?,
            Self::Delete(args) => args.run().await?,
            Self::Check(args) => return args.run().await,
            Self::Rules(args) => args.run().await?,
            Self::Explain(args) => args.run().await?,
            Self::Wait(args) => args.run().await?,
            Self::Release(args) => args.run().await?,
            Self::Crd { for_helm } => io::stdout().write_all(api::crd_yaml(for_helm)?.as_bytes())?,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command(), api::PROGRAM, &mut script);
                io::stdout().write_all(&script)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Prints a line of a command that has work to finish, which a closed pipe or a full disk must not stop.
fn say(line: &str) {
    let _ = writeln!(io::stdout(), "{}", crate::text::printable(line));
}

/// The same on standard error, for text that is printable. `eprintln!` would abort.
pub fn warn(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// JSON escapes only some control characters, and this may be read on a terminal.
fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", crate::text::printable_json(&serde_json::to_string_pretty(value)?))?)
}

/// As when the output is piped to `head`.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Plain seconds, as upstream's flags have, or Go's `1m30s`.
fn duration(text: &str) -> Result<Duration, &'static str> {
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
    let go_form = || text.parse::<kube::core::Duration>().ok().filter(|it| !it.is_negative()).map(Duration::from);
    let parsed = text.parse().ok().map(Duration::from_secs).or_else(go_form);
    parsed
        .filter(|it| !it.is_zero() && *it <= LONGEST)
        .ok_or("expected a time above zero and under a year, such as 30, 30s or 5m")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_has_an_environment_variable_and_is_in_the_manual() {
        let pages = std::fs::read_dir(lab::project_root().join("docs")).unwrap();
        let manual: String = pages.map(|page| std::fs::read_to_string(page.unwrap().path()).unwrap()).collect();
        command().debug_assert();
        for arg in command().get_subcommands().flat_map(clap::Command::get_arguments) {
            let Some(flag) = arg.get_long() else { continue };
            assert!(arg.get_env().is_some() && manual.contains(&format!("--{flag}")), "--{flag}");
        }
    }

    #[test]
    fn times_are_seconds_or_go_durations() {
        assert_eq!(["30", "30s", "0.5m"].map(duration), [Ok(Duration::from_secs(30)); 3]);
        for bad in ["0", "-5s", "soon", "", "18446744073709551615"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }
}

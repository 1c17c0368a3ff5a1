//! `explain`: reads one pod and the applications, and prints the verdict.

use std::io::{self, Write};

use super::{Output, sites::OneSite};
use crate::{
    inspect::explain::{self, Explanation, Finding, Wanted},
    model::Reason,
    text::{joined, printable},
};

#[derive(clap::Args)]
pub struct Args {
    /// The pod's name, or its IPv4 address
    #[arg(value_name = "POD|ADDRESS", value_parser = wanted)]
    pod: Wanted,

    /// The pod's namespace [default: the context's; for an address, every namespace]
    #[arg(short, long, value_parser = crate::api::object_name)]
    namespace: Option<String>,

    /// The form of the answer
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Output,

    #[command(flatten)]
    site: OneSite,
}

/// A pod can be named like an address, and `pod/` then says which is meant.
fn wanted(text: &str) -> Result<Wanted, String> {
    let name = |_| crate::api::object_name(text.strip_prefix("pod/").unwrap_or(text)).map(Wanted::Name);
    text.parse().map(Wanted::Address).or_else(name).map_err(|fault| format!("{fault}; or an IPv4 address"))
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let explanation = explain::ask(&self.site.connect().await?, &self.pod, self.namespace.as_deref()).await?;
        match self.output {
            Output::Json => super::print_json(&explanation),
            Output::Text => {
                Ok(lines(&explanation).iter().try_for_each(|it| writeln!(io::stdout(), "{}", printable(it)))?)
            }
        }
    }
}

fn lines(explanation: &Explanation) -> Vec<String> {
    let verdict = match explanation.applications.iter().any(|finding| finding.steered) {
        _ if explanation.steered => "is steered.",
        _ if explanation.is_pending() => "is not yet known to be steered.",
        _ if explanation.applications.iter().any(|it| Reason::NoController.is(&it.reason)) => {
            "is not known to be steered."
        }
        true => "is steered for only some of its applications.",
        false if explanation.applications.is_empty() && !explanation.other_records.is_empty() => {
            "is selected by no application, but someone else has a rule for it."
        }
        false if explanation.applications.is_empty() => "is not steered: no application selects it.",
        false => "is not steered.",
    };
    let mut lines = vec![format!("Pod {}/{} {verdict}", explanation.namespace, explanation.pod)];
    lines.extend(explanation.applications.iter().flat_map(|finding| finding_lines("Application", finding)));
    lines.extend(explanation.nearest.iter().flat_map(|finding| finding_lines("Nearest application", finding)));
    // One application's traffic has been said already.
    if explanation.applications.len() > 1 && !explanation.paths.is_empty() {
        lines.extend([String::new(), "Together they ask for this; the first line that fits a packet decides:".into()]);
        let paths = explanation.paths.iter();
        lines.extend(
            paths.map(|it| {
                format!("  from {} to {} by table {}, on CNF {}", it.source, it.destination, it.table, it.cnf)
            }),
        );
    }
    for record in &explanation.other_records {
        let (to, replicas) = (record.destination.as_deref().unwrap_or("all"), joined(&record.replicas, ", "));
        lines.extend([String::new(), format!("Someone else's record {}, on CNF {}", record.name, record.cnf)]);
        lines.push(format!(
            "  It sends traffic from {} to {to} by table {}, on {replicas}.",
            record.source, record.table
        ));
    }
    lines.extend(explanation.notes.iter().flat_map(|note| [String::new(), note.clone()]));
    lines
}

fn finding_lines(title: &str, finding: &Finding) -> Vec<String> {
    let cnf = finding.cnf.as_ref().map_or(String::new(), |cnf| format!(", on CNF {cnf}"));
    let heading = format!("{title} {}/{}{cnf}", finding.namespace, finding.name);
    let mut lines = vec![String::new(), heading, format!("  {}: {}", finding.reason, finding.message)];
    lines.extend(finding.traffic.iter().map(|traffic| format!("  Traffic: {traffic}")));
    if !finding.loses_to.is_empty() {
        lines.push(format!(
            "  Some of that goes by the table of {}: an application in the CNF's namespace wins, then the narrower \
             range, then the older application.",
            joined(&finding.loses_to, ", ")
        ));
    }
    for replica in &finding.replicas {
        let rule =
            replica.steered.map_or("not known", |steered| if steered { "has the rule" } else { "lacks the rule" });
        lines.push(format!("  Replica {}{}: {rule}", replica.name, if replica.ready { "" } else { " (not ready)" }));
        let is_new = |message: &&String| !finding.message.contains(*message);
        lines.extend(replica.message.iter().filter(is_new).map(|message| format!("    {message}")));
    }
    lines
}

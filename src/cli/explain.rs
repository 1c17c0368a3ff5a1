//! `explain`: reads one pod and the applications, and prints the verdict.

use std::{
    io::{self, Write},
    time::{Duration, Instant},
};

use anyhow::{anyhow, bail};
use kube::{Api, Client, api::ListParams};

use super::Output;
use crate::{
    cluster::{client, slim},
    inspect::explain::{self, Explanation, Finding, Subject},
    text::printable,
};

/// Status follows a change by up to half a second, and this command often follows one too.
const WAIT_FOR_STATUS: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// The pod's name
    #[arg(value_parser = |text: &str| crate::api::object_name(text.strip_prefix("pod/").unwrap_or(text)))]
    pod: String,

    /// The pod's namespace [default: the context's]
    #[arg(short, long, value_parser = crate::api::object_name)]
    namespace: Option<String>,

    /// The form of the answer
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Output,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let (client, start) = (client::connect().await?, Instant::now());
        let mut explanation = self.look(&client).await?;
        while explanation.is_pending() && start.elapsed() < WAIT_FOR_STATUS {
            tokio::time::sleep(POLL).await;
            explanation = self.look(&client).await?;
        }
        match self.output {
            Output::Json => super::print_json(&explanation)?,
            Output::Text => {
                lines(&explanation).iter().try_for_each(|line| writeln!(io::stdout(), "{}", printable(line)))?
            }
        }
        Ok(())
    }

    async fn look(&self, client: &Client) -> anyhow::Result<Explanation> {
        let namespace = self.namespace.as_deref().unwrap_or(client.default_namespace());
        let pod = match Api::<slim::Pod>::namespaced(client.clone(), namespace).get_opt(&self.pod).await {
            Ok(Some(pod)) => pod,
            Ok(None) => bail!("there is no pod {} in namespace {namespace}; give its namespace with -n", self.pod),
            Err(error) => bail!("cannot read the pod: {}", client::describe(&error)),
        };
        let mut notes = Vec::new();
        let applications = list_applications(client, namespace, &mut notes).await?;
        let applications: Vec<_> = applications
            .into_iter()
            .map(|object| (slim::key(&object), object.status().cloned().unwrap_or_default(), object))
            .map(|(key, status, object)| (key, object.project(), status))
            .collect();
        let namespace_labels =
            Api::<slim::Namespace>::all(client.clone()).get(namespace).await.ok().map(slim::Namespace::project);
        let selects_namespaces =
            applications.iter().filter_map(|(_, it, _)| it.scope()).any(|it| it.namespaces.is_some());
        if namespace_labels.is_none() && selects_namespaces {
            notes.push(format!(
                "The labels of namespace {namespace} could not be read, so no namespaceSelector matches."
            ));
        }
        let subject = Subject { key: slim::key(&pod), pod: pod.project(true), namespace_labels };
        Ok(explain::explain(&subject, applications, notes))
    }
}

/// A tenant may be allowed to list only their own namespace.
async fn list_applications(
    client: &Client,
    namespace: &str,
    notes: &mut Vec<String>,
) -> anyhow::Result<Vec<slim::Application>> {
    let mut list = Api::all(client.clone()).list(&ListParams::default()).await;
    if list.as_ref().is_err_and(|error| client::status_code(error) == Some(403)) {
        notes.push(format!("You may list applications only in {namespace}; one elsewhere may select the pod too."));
        list = Api::namespaced(client.clone(), namespace).list(&ListParams::default()).await;
    }
    list.map(|list| list.items).map_err(|error| match client::status_code(&error) {
        Some(404) => anyhow!("the CRD is missing; {}", client::INSTALL_CRD),
        _ => anyhow!("cannot list the applications: {}", client::describe(&error)),
    })
}

fn lines(explanation: &Explanation) -> Vec<String> {
    let verdict = match explanation.applications.iter().any(|finding| finding.steered) {
        _ if explanation.steered => "is steered.",
        _ if explanation.is_pending() => "is not yet known to be steered.",
        true => "is steered for only some of its applications.",
        false if explanation.applications.is_empty() => "is not steered: no application selects it.",
        false => "is not steered.",
    };
    let mut lines = vec![format!("Pod {}/{} {verdict}", explanation.namespace, explanation.pod)];
    lines.extend(explanation.applications.iter().flat_map(|finding| finding_lines("Application", finding)));
    lines.extend(explanation.nearest.iter().flat_map(|finding| finding_lines("Nearest application", finding)));
    lines.extend(explanation.notes.iter().flat_map(|note| [String::new(), note.clone()]));
    lines
}

fn finding_lines(title: &str, finding: &Finding) -> Vec<String> {
    let cnf = finding.cnf.as_ref().map_or(String::new(), |cnf| format!(", on CNF {cnf}"));
    let heading = format!("{title} {}/{}{cnf}", finding.namespace, finding.name);
    let mut lines = vec![String::new(), heading, format!("  {}: {}", finding.reason, finding.message)];
    for replica in &finding.replicas {
        let rule =
            replica.steered.map_or("not known", |steered| if steered { "has the rule" } else { "lacks the rule" });
        lines.push(format!("  Replica {}{}: {rule}", replica.name, if replica.ready { "" } else { " (not ready)" }));
        let is_new = |message: &&String| !finding.message.contains(*message);
        lines.extend(replica.message.iter().filter(is_new).map(|message| format!("    {message}")));
    }
    lines
}

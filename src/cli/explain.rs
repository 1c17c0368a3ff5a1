//! `explain`: asks each site about some pods, and prints the answers.

mod text;

use std::{
    cell::RefCell,
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::value::RawValue;

use super::{Output, sites::Sites};
use crate::{
    fleet::{Site, Spool, Stored},
    inspect::explain::{self, Answer, Destination, Question, Wanted},
    text::{counted, joined, printable, printable_json},
};

/// Each site's pods and applications are in memory while it is asked.
const SITES_AT_ONCE: usize = 32;
const PATIENCE_WITH_ONE_SITE: Duration = Duration::from_secs(30);
const PATIENCE_WITH_SEVERAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// A pod's name or IPv4 address, or a workload such as deploy/NAME. An address is looked for in every namespace
    #[arg(value_name = "POD|ADDRESS|KIND/NAME", required_unless_present_any = ["selector", "to"])]
    pod: Option<Wanted>,

    /// Follow a packet to this IPv4 address, with /tcp, /udp or /sctp after a port. With no pod, list who is steered there
    #[arg(long, value_name = "ADDRESS[:PORT]")]
    to: Option<Destination>,

    /// The pods whose labels match
    #[arg(short = 'l', long, conflicts_with = "pod")]
    selector: Option<String>,

    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    /// The form of the answer
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Output,

    /// How long a site may take to answer [default: 30s for one site, 5s for each of several]
    #[arg(long, value_name = "TIME", value_parser = super::duration)]
    timeout: Option<Duration>,

    #[command(flatten)]
    sites: Sites,
}

/// What became of the question on one site. The JSON form is part of the interface.
#[derive(Serialize)]
struct Asked<'a> {
    site: &'a str,
    /// False if the site could not be read, so that its pods are missing from the answer.
    read: bool,
    pods: usize,
    notes: Vec<String>,
    /// Whether it lacks the pod or workload that was named.
    #[serde(skip)]
    is_absent: bool,
    #[serde(skip)]
    items: Vec<Stored>,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let sites = self.sites.load()?;
        let names_one_site = self.sites.name_one(&sites);
        let usual_patience = if sites.len() == 1 { PATIENCE_WITH_ONE_SITE } else { PATIENCE_WITH_SEVERAL };
        let question = Question {
            wanted: self.pod.or(self.selector.map(Wanted::Labelled)).unwrap_or(Wanted::SteeredThere),
            to: self.to,
            namespace: self.sites.namespace,
            all_namespaces: self.all_namespaces,
            patience: self.timeout.unwrap_or(usual_patience),
        };
        // The form of the JSON follows from the arguments, and never from how many pods or sites they match.
        let names_one_pod = matches!(question.wanted, Wanted::Name(_) | Wanted::Address(_)) && !self.all_namespaces;
        match sites.as_slice() {
            [site] if names_one_site && names_one_pod => one_pod(site, &question, self.output).await,
            _ => many_pods(&sites, &question, self.output).await,
        }
    }
}

fn print(lines: &[String]) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout());
    lines.iter().try_for_each(|line| writeln!(out, "{}", printable(line)))?;
    out.flush()
}

async fn one_pod(site: &Site, question: &Question, output: Output) -> anyhow::Result<()> {
    let explanation = match explain::ask(site, question).await? {
        Answer::Pods { mut explanations, .. } => explanations.pop().context("the pod is gone")?,
        Answer::Absent(cause) => bail!(cause),
    };
    match output {
        Output::Json => super::print_json(&explanation),
        Output::Text => Ok(print(&text::of_pod(&explanation))?),
    }
}

async fn many_pods(sites: &[Site], question: &Question, output: Output) -> anyhow::Result<()> {
    let (spool, groups) = (Spool::default(), RefCell::new(text::Groups::default()));
    let ask = async |(position, site): (usize, _)| {
        let answer = explain::ask(site, question).await;
        site.disconnect();
        let (read, is_absent) = (answer.is_ok(), matches!(answer, Ok(Answer::Absent(_))));
        let (explanations, notes) = match answer {
            Ok(Answer::Pods { explanations, notes }) => (explanations, notes),
            Ok(Answer::Absent(cause)) => (Vec::new(), vec![cause]),
            Err(error) => (Vec::new(), vec![format!("{error:#}")]),
        };
        let mut items = Vec::new();
        for explanation in &explanations {
            match output {
                Output::Json => items.push(spool.put(explanation)?),
                Output::Text => groups.borrow_mut().add(explanation, sites.len() > 1),
            }
        }
        io::Result::Ok((position, Asked { site: &site.name, read, pods: explanations.len(), notes, is_absent, items }))
    };
    let asked = stream::iter(sites.iter().enumerate()).map(ask).buffer_unordered(SITES_AT_ONCE);
    let mut asked: Vec<_> = asked.try_collect().await?;
    asked.sort_by_key(|(position, _)| *position);
    let asked = Vec::from_iter(asked.into_iter().map(|(_, asked)| asked));

    let causes =
        |of: &[&Asked]| joined(of.iter().map(|it| printable(&format!("{}: {}", it.site, it.notes.join(" ")))), "\n");
    ensure!(asked.is_empty() || !asked.iter().all(|it| it.is_absent), causes(&Vec::from_iter(&asked)));
    match output {
        Output::Json => print_items(&asked, &spool)?,
        Output::Text => {
            let mut lines = groups.borrow().lines();
            let without_pods = Vec::from_iter(asked.iter().filter(|it| it.read && it.pods == 0));
            if !lines.is_empty() && !without_pods.is_empty() {
                lines.push(String::new());
            }
            lines.extend(without_pods.into_iter().map(|it| format!("{}: {}", it.site, why_no_pod(it, question))));
            print(&lines)?;
        }
    }
    let unread = Vec::from_iter(asked.iter().filter(|it| !it.read));
    ensure!(unread.is_empty(), "{} could not be read\n{}", counted(unread.len(), "site"), causes(&unread));
    Ok(())
}

fn why_no_pod(asked: &Asked, question: &Question) -> String {
    let within = match &question.namespace {
        _ if question.all_namespaces => "in any namespace".into(),
        Some(namespace) => format!("in namespace {namespace}"),
        None => "in the context's namespace (-A looks in all)".into(),
    };
    let lack = match (&question.wanted, question.to) {
        _ if asked.is_absent => None,
        (Wanted::Workload(workload), _) => Some(format!("{workload} has no pod.")),
        (Wanted::SteeredThere, Some(to)) => Some(format!("No application steers a pod {within} to {to}.")),
        _ => Some(format!("No pod {within} matches.")),
    };
    joined(lack.iter().chain(&asked.notes), " ")
}

/// One item at a time, since all the sites' answers need not fit in memory.
fn print_items(asked: &[Asked], spool: &Spool) -> anyhow::Result<()> {
    let mut out = io::BufWriter::new(io::stdout());
    write!(out, "{{\n  \"items\": [")?;
    for (position, &item) in asked.iter().flat_map(|it| &it.items).enumerate() {
        let separator = if position == 0 { "" } else { "," };
        write!(out, "{separator}\n    {}", printable_json(spool.get::<Box<RawValue>>(item)?.get()))?;
    }
    writeln!(out, "\n  ],\n  \"sites\": {}\n}}", printable_json(&serde_json::to_string(asked)?))?;
    Ok(out.flush()?)
}

//! `explain`'s answers in words.

use std::collections::BTreeMap;

use crate::{
    inspect::explain::{Explanation, Finding, Hop, Outcome, Stage},
    model::Reason,
    text::{counted, joined},
};

/// Whether an answer is for one pod, or must read the same for every pod that is in the same state.
#[derive(Clone, Copy, PartialEq)]
enum Detail {
    OnePod,
    Shared,
}

pub fn of_pod(explanation: &Explanation) -> Vec<String> {
    let headline = format!("Pod {}/{} is {}.", explanation.namespace, explanation.pod, verdict(explanation));
    let mut lines = [vec![headline], body(explanation, Detail::OnePod)].concat();
    if explanation.to.is_none() && explanation.steered == Some(true) {
        lines.extend([String::new(), "That holds for the traffic above. Ask about one address with --to.".into()]);
    }
    lines
}

/// What follows "The pod is" or "The pods are".
fn verdict(explanation: &Explanation) -> String {
    let Explanation { steered, hops, applications, other_records, .. } = explanation;
    let to = explanation.to.as_ref().map_or(String::new(), |to| format!(" to {to}"));
    let fails = hops.iter().any(|hop| hop.state == Outcome::Failed);
    let stop = hops.iter().find(|hop| if fails { hop.state == Outcome::Failed } else { hop.stops() });
    match (steered, stop) {
        (Some(true), _) => {
            let mut devices = Vec::from_iter(hops.iter().filter_map(|hop| hop.device.as_ref()));
            devices.sort();
            devices.dedup();
            let by = if devices.is_empty() { String::new() } else { format!(", by {}", joined(devices, " or ")) };
            let ports = hops.iter().find_map(|hop| hop.ports.as_ref());
            format!("steered{to}{by}{}", ports.map_or(String::new(), |ports| format!(", for {ports} only")))
        }
        (Some(false), _) if applications.is_empty() && !other_records.is_empty() => {
            "selected by no application, but someone else has a rule".into()
        }
        (Some(false), _) if applications.is_empty() => format!("not steered{to}: selected by no application"),
        _ if explanation.is_pending() && (to.is_empty() || !fails) => format!("not yet known to be steered{to}"),
        (None, _) => format!("not known to be steered{to}"),
        (_, Some(stop)) if !to.is_empty() && fails => format!("not steered{to}: see the {}", stop.hop),
        (_, Some(stop)) if !to.is_empty() => format!("not known to be steered{to}: see the {}", stop.hop),
        _ if applications.iter().any(|finding| finding.steered) => "steered for only some of its applications".into(),
        _ => "not steered".into(),
    }
}

fn body(explanation: &Explanation, detail: Detail) -> Vec<String> {
    let mut lines = Vec::new();
    if explanation.to.is_none() {
        lines.extend(explanation.applications.iter().flat_map(|it| finding_lines("Application", it, detail)));
        lines.extend(explanation.nearest.iter().flat_map(|it| finding_lines("Nearest application", it, detail)));
        lines.extend(path_lines(explanation, detail));
    }
    let is_said =
        |hop: &Hop| explanation.to.is_none() && explanation.applications.iter().any(|it| it.message == hop.message);
    let mut hops = Vec::from_iter(explanation.hops.iter().filter(|hop| !is_said(hop)).map(|hop| hop_line(hop, detail)));
    hops.dedup();
    if !hops.is_empty() {
        lines.push(String::new());
        lines.append(&mut hops);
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

fn hop_line(hop: &Hop, detail: Detail) -> String {
    // Replicas have other names on each site, so only one that needs attention is named in a shared answer.
    let subject = match &hop.replica {
        Some(replica) if hop.hop == Stage::Link && detail == Detail::OnePod => format!("To replica {replica}: "),
        Some(replica) if detail == Detail::OnePod || hop.stops() => format!("Replica {replica}: "),
        Some(_) if hop.hop != Stage::Link => "Each replica in use: ".into(),
        _ => String::new(),
    };
    let reason = hop.reason.as_ref().map_or(String::new(), |reason| format!(" ({reason})"));
    format!("{:8} {:12} {subject}{}{reason}", hop.state.to_string(), hop.hop.to_string(), hop.message)
}

fn path_lines(explanation: &Explanation, detail: Detail) -> Vec<String> {
    // One application's traffic has been said already.
    if explanation.applications.len() < 2 || explanation.paths.is_empty() {
        return Vec::new();
    }
    let mut lines =
        vec![String::new(), "Together they ask for this; the first line that fits a packet decides:".into()];
    for path in &explanation.paths {
        let from = if detail == Detail::OnePod { format!("from {} ", path.source) } else { String::new() };
        lines.push(format!("  {from}to {} by table {}, on CNF {}", path.destination, path.table, path.cnf));
    }
    lines
}

fn finding_lines(title: &str, finding: &Finding, detail: Detail) -> Vec<String> {
    let cnf = finding.cnf.as_ref().map_or(String::new(), |cnf| format!(", on CNF {cnf}"));
    let heading = format!("{title} {}/{}{cnf}", finding.namespace, finding.name);
    let is_shared_success = detail == Detail::Shared && Reason::Steered.is(&finding.reason);
    let message = if is_shared_success { "Every ready replica holds the pod's rule." } else { &finding.message };
    let mut lines = vec![String::new(), heading, format!("  {}: {message}", finding.reason)];
    lines.extend(finding.traffic.iter().map(|traffic| format!("  Traffic: {traffic}")));
    if !finding.loses_to.is_empty() {
        lines.push(format!(
            "  Some of that goes by the table of {}: an application in the CNF's namespace wins, then the narrower \
             range, then the older application.",
            joined(&finding.loses_to, ", ")
        ));
    }
    for replica in &finding.replicas {
        if detail == Detail::Shared && replica.steered == Some(true) && replica.message.is_none() {
            continue;
        }
        let rule =
            replica.steered.map_or("not known", |steered| if steered { "has the rule" } else { "lacks the rule" });
        lines.push(format!("  Replica {}{}: {rule}", replica.name, if replica.ready { "" } else { " (not ready)" }));
        let is_new = |message: &&String| !finding.message.contains(*message);
        lines.extend(replica.message.iter().filter(is_new).map(|message| format!("    {message}")));
    }
    lines
}

/// An answer without its pod. Those that need attention sort first.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct SharedAnswer {
    is_steered: bool,
    verdict: String,
    body: Vec<String>,
}

/// Many pods' answers, with like ones kept once. Each has its pods' names, by site, namespace and workload.
#[derive(Default)]
pub struct Groups(BTreeMap<SharedAnswer, BTreeMap<String, Vec<String>>>);

impl Groups {
    pub fn add(&mut self, explanation: &Explanation, names_site: bool) {
        let site = if names_site { format!("site {}, ", explanation.site) } else { String::new() };
        let workload = explanation.workload.as_ref().map_or(String::new(), |workload| format!(", {workload}"));
        let place = format!("{site}namespace {}{workload}", explanation.namespace);
        let answer = SharedAnswer {
            is_steered: explanation.steered == Some(true),
            verdict: verdict(explanation),
            body: body(explanation, Detail::Shared),
        };
        self.0.entry(answer).or_default().entry(place).or_default().push(explanation.pod.clone());
    }

    pub fn lines(&self) -> Vec<String> {
        let count = |places: &BTreeMap<_, Vec<_>>| places.values().map(Vec::len).sum::<usize>();
        let mut lines = Vec::new();
        if self.0.len() > 1 {
            let all: usize = self.0.values().map(count).sum();
            let steered: usize = self.0.iter().filter(|(it, _)| it.is_steered).map(|(_, places)| count(places)).sum();
            lines.push(format!("Steered: {steered} of {}.", counted(all, "pod")));
        }
        for (answer, places) in &self.0 {
            if !lines.is_empty() {
                lines.push(String::new());
            }
            let verb = if count(places) == 1 { "is" } else { "are" };
            lines.push(format!("{} {verb} {}.", counted(count(places), "pod"), answer.verdict));
            lines.extend(places.iter().map(|(place, pods)| format!("  In {place}: {}", joined(pods, ", "))));
            let indented = |line: &String| if line.is_empty() { String::new() } else { format!("  {line}") };
            lines.extend(answer.body.iter().map(indented));
        }
        lines
    }
}

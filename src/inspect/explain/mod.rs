//! Why one pod is steered or not. `look` reads, `finding` judges each application, and this file adds them up.

mod finding;
mod look;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::Ipv4Addr};

pub use finding::Finding;
use finding::Judgement;
use ipnet::Ipv4Net;
pub use look::{Wanted, ask};
use serde::Serialize;

use super::{Reported, addresses_of};
use crate::{
    api::{self, Status},
    model::{Contender, Key, Labels, Paths, Pod, Reason, Rule, Table},
};

/// How many applications that nearly select the pod are shown.
const NEAR_MISSES: usize = 3;

/// The JSON form is part of the interface: fields may be added, never changed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub namespace: String,
    pub pod: String,
    /// Some application selects the pod, and each that does has it steered.
    pub steered: bool,
    pub applications: Vec<Finding>,
    /// If none selects it, the applications that come closest.
    pub nearest: Vec<Finding>,
    /// What the applications add up to, narrowest first.
    pub paths: Vec<Path>,
    pub other_records: Vec<OtherRecord>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Path {
    pub cnf: String,
    pub source: Ipv4Addr,
    pub destination: String,
    pub table: String,
}

#[derive(Serialize)]
pub struct OtherRecord {
    pub cnf: String,
    pub name: String,
    pub source: String,
    pub destination: Option<String>,
    pub table: String,
    pub replicas: Vec<String>,
}

impl Explanation {
    pub fn is_pending(&self) -> bool {
        self.applications.iter().any(Finding::is_pending)
    }
}

/// The labels are nothing if they were not needed, or could not be read.
struct Subject {
    key: Key,
    pod: Pod,
    namespace_labels: Option<Labels>,
    node_labels: Option<Labels>,
}

type Applications = BTreeMap<Key, Reported>;

/// `absence` says that no controller is at work.
fn explain(
    subject: &Subject,
    applications: &Applications,
    absence: Option<&str>,
    mut notes: Vec<String>,
) -> Explanation {
    let (mut selecting, mut misses) = (BTreeMap::new(), Vec::new());
    for (key, reported) in applications {
        match subject.judge(key, reported) {
            Judgement::Selects(finding) => drop(selecting.insert(key, finding)),
            Judgement::Misses(distance, finding) => misses.push((distance, finding)),
        }
    }
    let least = misses.iter().map(|(distance, _)| *distance).min().filter(|_| selecting.is_empty());
    let nearest = misses.into_iter().filter(|(distance, _)| Some(*distance) == least).take(NEAR_MISSES);
    let paths = add_up(applications, &mut selecting);
    for (key, finding) in selecting.iter_mut().filter(|(_, finding)| finding.steered) {
        let leak = applications.get(key).and_then(|reported| leak(reported, finding, &paths));
        leak.into_iter().for_each(|(reason, message)| finding.fail(reason, message));
    }
    if let Some(absence) = absence {
        for finding in selecting.values_mut().filter(|it| !it.addresses.is_empty() || it.is_pending()) {
            finding.fail(Reason::NoController, "No controller keeps its status, so that cannot be believed.");
            finding.replicas.iter_mut().for_each(|replica| (replica.steered, replica.message) = (None, None));
        }
        notes.push(absence.into());
    }
    if applications.is_empty() {
        notes.push("There is no SdewanApplication. Create one that selects the pod.".into());
    }
    let sees_all = |it: &Reported| it.current().and_then(|it| it.policy.as_ref()).is_some_and(|it| !it.confined);
    if selecting.is_empty() && !applications.values().any(sees_all) {
        notes.push("Someone else's rule may steer it all the same: `sdewan-sync rules` shows what a CNF holds.".into());
    }
    if let Some(condition) = subject.pod.gate().and_then(|gate| gate.condition) {
        let state = if condition.open { "open" } else { "shut" };
        notes.push(format!("The readiness gate is {state} ({}): {}", condition.reason, condition.message));
    }
    Explanation {
        namespace: subject.key.namespace().into(),
        pod: subject.key.name().into(),
        steered: !selecting.is_empty() && selecting.values().all(|finding| finding.steered),
        applications: selecting.into_values().collect(),
        nearest: nearest.map(|(_, finding)| finding).collect(),
        paths,
        other_records: other_records(&subject.pod, applications),
        notes,
    }
}

/// Also tells each finding whom it loses to.
fn add_up<'a>(applications: &'a Applications, selecting: &mut BTreeMap<&'a Key, Finding>) -> Vec<Path> {
    let mut contests = BTreeMap::<_, Vec<_>>::new();
    for (application, reported) in applications.iter().filter(|(_, it)| !it.application.deleting) {
        let Some((cnf, traffic)) = reported.cnf().zip(reported.traffic()) else { continue };
        let (is_in_cnf_namespace, created) = (cnf.namespace() == application.namespace(), reported.application.created);
        for &address in selecting.get(application).into_iter().flat_map(|finding| &finding.addresses) {
            let contender = Contender { application, traffic, is_in_cnf_namespace, created };
            contests.entry((cnf.clone(), address)).or_default().push(contender);
        }
    }
    let mut all = Vec::new();
    for ((cnf, source), contenders) in contests {
        let (paths, conflicts) = Paths::resolve(&contenders);
        for (loser, winner) in conflicts {
            let loser = selecting.get_mut(&loser).filter(|it| !it.loses_to.contains(&winner.to_string()));
            loser.into_iter().for_each(|loser| loser.loses_to.push(winner.to_string()));
        }
        all.extend(paths.entries().iter().map(|&(range, table): &(_, Table)| Path {
            cnf: cnf.to_string(),
            source,
            destination: Rule::range_text(range),
            table: table.to_string(),
        }));
    }
    all
}

fn covers(record: &api::OtherRecord, mut addresses: impl Iterator<Item = Ipv4Addr>) -> bool {
    record.source.parse().is_ok_and(|source: Ipv4Net| addresses.any(|address| source.contains(&address)))
}

/// Why the pod's packets go another way, although every ready replica has its rules.
fn leak(reported: &Reported, finding: &Finding, paths: &[Path]) -> Option<(Reason, String)> {
    let Status { replicas, .. } = &reported.status;
    let table = reported.traffic().map(|traffic| traffic.table.to_string());
    let is_used =
        table.is_none_or(|table| paths.iter().any(|it| it.table == table && Some(&it.cnf) == finding.cnf.as_ref()));
    if let Some(routed) = reported.status.routed().filter(|routed| is_used && routed.holds() == Some(false)) {
        return Some((routed.reason.parse().unwrap_or(Reason::NoRoute), routed.message.clone()));
    }
    replicas.iter().filter(|replica| replica.ready).find_map(|replica| {
        let note = replica.notes.iter().find(|note| Reason::Overridden.is(&note.reason))?;
        Some((Reason::Overridden, format!("Replica {}: {}", replica.name, overriding_rule(note, &finding.addresses)?)))
    })
}

/// What to say, if one of the note's rules takes the traffic of these addresses, or may.
fn overriding_rule(note: &api::Note, addresses: &[Ipv4Addr]) -> Option<String> {
    let Some(rule) = note.rules.iter().find(|rule| covers(rule, addresses.iter().copied())) else {
        let is_complete = (1..api::LISTED_RULES).contains(&note.rules.len());
        return (!is_complete)
            .then(|| format!("Status does not list every rule that overrides ours. {}", note.message));
    };
    let name = if rule.name.is_empty() { "with no record" } else { &rule.name };
    Some(format!(
        "Someone else's rule {name} (from {} lookup {}) takes all of the pod's traffic before ours is tried. Delete it, \
         or limit it to some destinations.",
        rule.source.trim_end_matches("/32"),
        rule.table
    ))
}

/// Every application's status is asked, since the pod may be a member of none.
fn other_records(pod: &Pod, applications: &Applications) -> Vec<OtherRecord> {
    let mut found = BTreeMap::<_, std::collections::BTreeSet<_>>::new();
    for (cnf, reported) in applications.values().filter_map(|reported| Some((reported.cnf()?, reported))) {
        for replica in &reported.status.replicas {
            for it in replica.other_records.iter().filter(|record| covers(record, addresses_of(pod))) {
                let record = (cnf.to_string(), &it.name, &it.source, &it.destination, &it.table);
                found.entry(record).or_default().insert(replica.name.clone());
            }
        }
    }
    let records = found.into_iter().map(|((cnf, name, source, destination, table), replicas)| OtherRecord {
        cnf,
        name: name.clone(),
        source: source.trim_end_matches("/32").into(),
        destination: destination.clone(),
        table: table.clone(),
        replicas: replicas.into_iter().collect(),
    });
    records.collect()
}

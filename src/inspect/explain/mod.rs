//! Why a pod is steered or not.
//!
//! `pods` and `look` read a site, `finding` judges each application, and this file adds them up. With a destination,
//! `link` and `hops` then follow one packet.

mod destination;
mod finding;
mod hops;
mod link;
mod look;
mod pods;
#[cfg(test)]
mod tests;
mod workload;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::Duration,
};

pub use destination::Destination;
pub use finding::Finding;
use finding::Judgement;
use hops::Selecting;
pub use hops::{Hop, Outcome, Stage};
use ipnet::Ipv4Net;
pub use look::{Answer, ask};
pub use pods::Wanted;
use serde::Serialize;

use super::{Reported, addresses_of};
use crate::{
    api::{self, Status},
    model::{Contender, Key, Labels, Lookup, Paths, Pod, Reason, Rule, Table},
};

/// How many applications that nearly select the pod are shown.
const NEAR_MISSES: usize = 3;

pub struct Question {
    pub wanted: Wanted,
    pub to: Option<Destination>,
    /// Nothing stands for the context's.
    pub namespace: Option<String>,
    pub all_namespaces: bool,
    pub patience: Duration,
}

/// The JSON form is part of the interface: fields may be added, never changed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub site: String,
    pub namespace: String,
    pub pod: String,
    /// The pod's outermost controller, as `kind/name`.
    pub workload: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    /// With a destination, no hop stops the packet. Otherwise some application selects the pod, and each that does has
    /// it steered. Nothing, while no controller is at work.
    pub steered: Option<bool>,
    /// Without a destination, only the pod's links.
    pub hops: Vec<Hop>,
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
        !self.awaited().is_empty()
    }

    /// The applications whose next status is likely to change the answer.
    fn awaited(&self) -> Vec<Key> {
        let is_settling = self.hops.iter().any(|hop| hop.reason.as_ref().is_some_and(|it| Reason::Syncing.is(it)));
        let awaited = self.applications.iter().filter(|finding| is_settling || finding.is_pending());
        awaited.map(|finding| Key::new(&finding.namespace, &finding.name)).collect()
    }
}

/// The labels are nothing if they were not needed, or could not be read.
struct Subject {
    key: Key,
    pod: Pod,
    /// Its controller and that one's, each as `kind/name`.
    owners: Vec<String>,
    namespace_labels: Option<Labels>,
    node_labels: Option<Labels>,
}

type Applications = BTreeMap<Key, Reported>;

/// What one site says, arranged so that a pod's answer takes no pass over all of the applications.
struct View<'a> {
    site: &'a str,
    applications: &'a Applications,
    lookup: Lookup,
    /// Other people's records, each with its CNF and the replicas that have it.
    records: Vec<(Key, &'a api::OtherRecord, BTreeSet<&'a String>)>,
    is_controller_absent: bool,
    notes: &'a [String],
}

impl<'a> View<'a> {
    fn new(site: &'a str, applications: &'a Applications, is_controller_absent: bool, notes: &'a [String]) -> Self {
        let (mut lookup, mut records) = (Lookup::default(), BTreeMap::new());
        for (key, reported) in applications {
            if let Some(scope) = reported.application.scope() {
                lookup.insert(key, scope);
            }
            let Some(cnf) = reported.cnf() else { continue };
            for replica in &reported.status.replicas {
                for it in &replica.other_records {
                    let identity = (cnf.clone(), &it.name, &it.source, &it.destination, &it.table);
                    let (.., replicas) = records.entry(identity).or_insert((cnf.clone(), it, BTreeSet::new()));
                    replicas.insert(&replica.name);
                }
            }
        }
        Self { site, applications, lookup, records: records.into_values().collect(), is_controller_absent, notes }
    }

    fn explain(&self, subject: &Subject, to: Option<Destination>) -> Explanation {
        self.explain_with(subject, self.findings(subject), to)
    }

    /// Nothing, unless an application or someone else's record asks to steer the pod's traffic to this destination.
    fn explain_if_sent_to(&self, subject: &Subject, to: Destination) -> Option<Explanation> {
        let findings = self.findings(subject);
        let is_asked_for = self.selecting(&findings).iter().any(|it| it.asks_for(to.address));
        let records = self.other_records(&subject.pod, Some(to));
        let has_record = records.iter().any(|record| record.table.parse().is_ok_and(Table::is_for_uplinks));
        (is_asked_for || has_record).then(|| self.explain_with(subject, findings, Some(to)))
    }

    /// Those of the applications that select the pod.
    fn findings(&self, subject: &Subject) -> BTreeMap<&'a Key, Finding> {
        let candidates = self.lookup.candidates(&subject.key, &subject.pod.labels);
        let judge = |(key, reported)| match subject.judge(key, reported) {
            Judgement::Selects(finding) => Some((key, finding)),
            Judgement::Misses(..) => None,
        };
        candidates.filter_map(|key| self.applications.get_key_value(key)).filter_map(judge).collect()
    }

    fn selecting<'b>(&'b self, findings: &'b BTreeMap<&Key, Finding>) -> Vec<Selecting<'b>> {
        let join = |(&key, finding)| Some(Selecting { key, reported: self.applications.get(key)?, finding });
        findings.iter().filter_map(join).collect()
    }

    /// An application that is meant for the pod's namespace comes before another tenant's, however close that one is.
    fn nearest(&self, subject: &Subject) -> Vec<Finding> {
        let mut misses = Vec::new();
        for (key, reported) in self.applications {
            if let Judgement::Misses(distance, finding) = subject.judge(key, reported) {
                let is_elsewhere = key.namespace() != subject.key.namespace();
                let is_foreign = is_elsewhere && !subject.is_in_reach_of_operators(key, reported);
                misses.push(((is_foreign, distance, is_elsewhere), finding));
            }
        }
        let least = misses.iter().map(|(rank, _)| *rank).min();
        let nearest = misses.into_iter().filter(|(rank, _)| Some(*rank) == least);
        nearest.take(NEAR_MISSES).map(|(_, finding)| finding).collect()
    }

    fn explain_with(
        &self,
        subject: &Subject,
        mut findings: BTreeMap<&'a Key, Finding>,
        to: Option<Destination>,
    ) -> Explanation {
        let nearest = if findings.is_empty() { self.nearest(subject) } else { Vec::new() };
        let paths = add_up(self.applications, &mut findings);
        let selecting = self.selecting(&findings);
        let is_unkept = self.is_controller_absent || selecting.iter().any(|it| it.reported.is_unkept());
        let links = link::of_pod(&subject.key, &selecting);
        let hops = match to {
            _ if self.is_controller_absent => Vec::new(),
            Some(to) => hops::follow(&subject.key, &selecting, &nearest, to),
            None => links.clone(),
        };
        for (key, finding) in findings.iter_mut().filter(|(_, finding)| finding.steered) {
            let leak = self.applications.get(key).and_then(|reported| leak(reported, finding, &paths));
            let broken_link = links.iter().find(|link| link.stops() && link.application == Some(key.to_string()));
            if let Some(link) = broken_link {
                finding.fail(link.reason.as_deref().unwrap_or_default(), &link.message);
            } else if let Some((reason, message)) = leak {
                finding.fail(reason, message);
            }
        }
        if self.is_controller_absent {
            for finding in findings.values_mut().filter(|it| !it.addresses.is_empty() || it.is_pending()) {
                finding.fail(Reason::NoController, "No controller keeps its status, so that cannot be believed.");
                finding.replicas.iter_mut().for_each(|replica| (replica.steered, replica.message) = (None, None));
            }
        }
        let steered = match to {
            None if findings.is_empty() => Some(false),
            _ if is_unkept => None,
            None => Some(findings.values().all(|finding| finding.steered)),
            Some(_) => Some(!hops.iter().any(Hop::stops)),
        };
        Explanation {
            site: self.site.into(),
            namespace: subject.key.namespace().into(),
            pod: subject.key.name().into(),
            workload: subject.owners.last().cloned(),
            to: to.map(|to| to.to_string()),
            steered,
            hops,
            notes: self.notes_on(&subject.pod, !findings.is_empty()),
            applications: findings.into_values().collect(),
            nearest,
            paths,
            other_records: self.other_records(&subject.pod, to),
        }
    }

    fn notes_on(&self, pod: &Pod, is_selected: bool) -> Vec<String> {
        let mut notes = self.notes.to_vec();
        if self.applications.is_empty() {
            notes.push("There is no SdewanApplication. Create one that selects the pod.".into());
        }
        let sees_all = |it: &Reported| it.current().and_then(|it| it.policy.as_ref()).is_some_and(|it| !it.confined);
        if !is_selected && !self.applications.values().any(sees_all) {
            let note = "Someone else's rule may steer it all the same: `sdewan-sync rules` shows what a CNF holds.";
            notes.push(note.into());
        }
        match pod.gate().and_then(|gate| gate.condition) {
            Some(gate) if gate.open => notes.push(format!("The pod was let start ({}).", gate.reason)),
            Some(gate) => notes.push(format!("The pod waits to start ({}): {}", gate.reason, gate.message)),
            None => {}
        }
        notes
    }

    /// Every application's status is asked, since the pod may be a member of none.
    fn other_records(&self, pod: &Pod, to: Option<Destination>) -> Vec<OtherRecord> {
        let matching = self.records.iter().filter(|(_, record, _)| {
            covers(record, addresses_of(pod)) && to.is_none_or(|to| hops::leads_to(record, to.address))
        });
        let records = matching.map(|(cnf, record, replicas)| OtherRecord {
            cnf: cnf.to_string(),
            name: record.name.clone(),
            source: record.source.trim_end_matches("/32").into(),
            destination: record.destination.clone(),
            table: record.table.clone(),
            replicas: replicas.iter().map(ToString::to_string).collect(),
        });
        records.collect()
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

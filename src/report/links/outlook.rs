//! What is wanted of every link and how each stands, at one moment.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ipnet::Ipv4Net;

use super::{
    verdict::{self, Agent, Verdict},
    wanted::{MOST_ATTACHED, Wanted},
};
use crate::{
    api::node::LinkFaultReason,
    model::{DesiredState, Key, Problem, Reason},
};

/// What was wanted and what had been answered, at the last refresh.
#[derive(Default)]
pub struct Outlook {
    pub(super) wanted: Wanted,
    /// For each pod, one for each link of its plan.
    pub(super) verdicts: BTreeMap<Key, Vec<Verdict>>,
    /// For each replica that has an end, why that is not set up. `Syncing` stands for not yet.
    pub(super) ends: BTreeMap<Key, Option<Problem>>,
    pub(super) live_agents: BTreeSet<String>,
    pub(super) unlinked: Vec<Ipv4Net>,
}

/// Whom a refresh concerns.
#[derive(Default)]
pub struct LinkNews {
    pub nodes: Vec<String>,
    pub pods: Vec<Key>,
    pub applications: BTreeSet<Key>,
}

impl Outlook {
    pub(super) fn judge(&mut self, state: &DesiredState, agents: &HashMap<&str, Agent>, port: u16) {
        let agent = |node: &str| agents.get(node).unwrap_or(&Agent::Absent);
        let mut by_address = HashMap::new();
        for (node, replica) in
            self.wanted.nodes.iter().flat_map(|(node, it)| it.replicas.iter().map(move |it| (node, it)))
        {
            let result = match agent(node) {
                Agent::Answered(status, _) => status.replicas.iter().find(|result| result.uid == replica.uid),
                Agent::Absent | Agent::Silent => None,
            };
            let whose = format!("the replica {}", replica.name);
            let fault = match (agent(node), result) {
                (Agent::Absent, _) => {
                    let Problem { reason, message } = verdict::no_agent(node);
                    Some(Problem::new(reason, format!("{message} It must link {whose}, which runs there.")))
                }
                (_, Some(result)) => result.fault.as_ref().map(|fault| verdict::of_fault(fault, &whose, node, port)),
                (_, None) => Some(Problem::new(Reason::Syncing, format!("The agent on {node} is linking {whose}."))),
            };
            by_address.insert(replica.address, fault.clone());
            self.ends.insert(Key::new(&replica.namespace, &replica.name), fault);
        }
        let of_replica = |address| by_address.get(&address).cloned().flatten();
        for (key, wanted) in &self.wanted.pods {
            let entry = self.wanted.nodes.get(&wanted.node).zip(wanted.position).and_then(|(it, at)| it.pods.get(at));
            let verdicts = match entry {
                // The sandbox of a pod that is ending goes a moment before the pod does.
                Some(pod) if has_ended(state, key, agent(&wanted.node), &pod.uid) => {
                    vec![Verdict::Works(pod.address); pod.links.len()]
                }
                Some(pod) => pod
                    .links
                    .iter()
                    .map(|link| verdict::judge((pod, link), (&wanted.node, agent(&wanted.node)), port, of_replica))
                    .collect(),
                None => {
                    let message =
                        format!("{MOST_ATTACHED} pods are attached already, which is the most. Attach fewer.");
                    vec![Verdict::Unguarded(Problem::new(Reason::CannotAttach, message)); wanted.plan.links.len()]
                }
            };
            self.verdicts.insert(key.clone(), verdicts);
        }
    }

    pub(super) fn news_since(&self, before: &Self, state: &DesiredState) -> LinkNews {
        let mut news = LinkNews::default();
        for (key, wanted) in &self.wanted.pods {
            let was = before.wanted.pods.get(key).map(|it| (it.address, &it.plan.applications, &it.plan.conflicts));
            let is = (wanted.address, &wanted.plan.applications, &wanted.plan.conflicts);
            if was != Some(is) || before.verdicts.get(key) != self.verdicts.get(key) {
                news.pods.push(key.clone());
                news.applications.extend(wanted.plan.applications.keys().cloned());
            }
        }
        if self.ends != before.ends {
            news.pods.extend(self.ends.keys().cloned());
        }
        if self.unlinked != before.unlinked {
            news.applications.extend(state.applications.keys().cloned());
        }
        news
    }
}

fn has_ended(state: &DesiredState, key: &Key, agent: &Agent, uid: &str) -> bool {
    let Agent::Answered(_, answers) = agent else { return false };
    let mut faults =
        answers.get(uid).into_iter().flat_map(|answer| &answer.links).filter_map(|link| link.fault.as_ref());
    let is_terminating = state.pods.get(key).and_then(|pod| pod.for_links()).is_some_and(|pod| pod.is_terminating);
    is_terminating && faults.any(|fault| fault.reason == LinkFaultReason::NoNamespace)
}

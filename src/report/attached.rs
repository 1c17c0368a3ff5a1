//! What status says of an attached application's links.

use std::{collections::BTreeMap, net::Ipv4Addr};

use super::{facts::Facts, links::Verdict};
use crate::{
    api::MemberLink,
    model::{Key, Problem, Reason, Tracked},
    text::{counted, joined, some_of},
};

/// How many different causes the condition names.
const CAUSES_TOLD: usize = 3;

impl Verdict {
    /// Why the pod is not attached.
    pub fn problem(&self) -> Option<Problem> {
        match self {
            Self::Works(_) => None,
            Self::Pending => Some(Problem::new(Reason::Syncing, "The node's agent is setting up the link.")),
            Self::Broken(problem) | Self::Unguarded(problem) => Some(problem.clone()),
        }
    }
}

/// The members that are not attached, each with why.
pub fn unattached<'a>(facts: &Facts, key: &Key, tracked: &'a Tracked) -> BTreeMap<&'a Key, Problem> {
    let members = tracked.members().take_while(|_| is_told(tracked));
    members
        .filter_map(|(pod, addresses)| Some((pod, facts.links.verdict(key, tracked, pod, addresses).problem()?)))
        .collect()
}

/// Nothing, for an application with no `attach`.
pub fn member_link(
    facts: &Facts,
    key: &Key,
    tracked: &Tracked,
    pod: &Key,
    addresses: &[Ipv4Addr],
) -> Option<MemberLink> {
    let verdict = is_told(tracked).then(|| facts.links.verdict(key, tracked, pod, addresses))?;
    let cnfs = tracked.placement.cnfs.iter().filter_map(|cnf| facts.state.cnfs.get(cnf));
    let mut replicas = cnfs.flat_map(|cnf| &cnf.replicas).map(|replica| &replica.identity);
    let replica = match verdict {
        Verdict::Works(address) => replicas.find(|replica| replica.address == address),
        _ => None,
    };
    let (reason, message) = verdict.problem().map(|problem| (problem.reason.to_string(), problem.message)).unzip();
    Some(MemberLink { attached: reason.is_none(), replica: replica.map(|it| it.pod.name().into()), reason, message })
}

fn is_told(tracked: &Tracked) -> bool {
    tracked.is_attached() && !tracked.placement.is_leaving()
}

/// The condition `Attached`: whether it holds, and why. Nothing, for an application with no `attach`.
pub fn condition(facts: &Facts, tracked: &Tracked, unattached: &BTreeMap<&Key, Problem>) -> Option<(bool, Problem)> {
    if !is_told(tracked) {
        return None;
    }
    if let Some(no_agent) = facts.links.absence() {
        return Some((false, no_agent));
    }
    // Lasting faults come before the pods that are only on their way.
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    for (pod, Problem { reason, message }) in unattached {
        by_cause.entry((*reason == Reason::Syncing, *reason, message)).or_default().push(pod);
    }
    let Some(&(_, reason, _)) = by_cause.keys().next() else {
        return Some((
            true,
            Problem::new(Reason::Attached, "Full-sized probes come back through every member's link."),
        ));
    };
    let sentences = by_cause.iter().take(CAUSES_TOLD).map(|((_, reason, message), pods)| {
        let state = if *reason == Reason::NoAgent { "not known to be attached" } else { "not attached" };
        format!("{} {state} ({}). {message}", counted(pods.len(), "pod"), some_of(pods))
    });
    Some((false, Problem::new(reason, joined(sentences, " "))))
}

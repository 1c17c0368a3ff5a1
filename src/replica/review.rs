//! What a look over the whole backlog finds: who is done, who has waited too long, and whose writes cannot be made.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    ops::Range,
    time::{Duration, Instant},
};

use super::{
    Desired,
    rules::{
        RuleWork,
        backlog::{Backlog, Place, Source, Wait},
    },
};
use crate::{
    model::{Key, Overload, Problem, Reason, Report},
    plan::Obstacle,
};

/// An application is not in sync once a rule that one of its pods left behind has waited this long.
const STALE_AFTER: Duration = Duration::from_secs(3);

/// The unconfirmed applications that have no work left of their own, but for pods that merely come and go.
///
/// An application in `may_own_strays` also waits for every rule that nothing wants and that no application has left.
pub fn confirmable(
    report: &Report,
    may_own_strays: &BTreeSet<Key>,
    backlog: &Backlog,
    desired: Desired,
) -> BTreeSet<Key> {
    let mut confirmable = report.unconfirmed.clone();
    let is_staying = |key: &Key| {
        desired.cnf.applications.contains(key)
            && desired.state.applications.get(key).is_some_and(|tracked| !tracked.placement.is_leaving())
    };
    for (address, entry) in backlog.entries() {
        if confirmable.is_empty() {
            break;
        }
        let cause = &entry.cause;
        let is_stray = cause.left.is_empty() && desired.cnf.desire(address).is_none();
        let left = cause.left.iter().filter(|&key| cause.is_bulk || !is_staying(key));
        let members = desired.cnf.applications_of(address).take_while(|_| cause.is_bulk);
        let suspects = may_own_strays.iter().take_while(|_| is_stray);
        for application in left.chain(members).chain(suspects) {
            confirmable.remove(application);
        }
    }
    confirmable
}

/// The rules that wait to be removed.
#[derive(Default)]
pub struct Stale {
    pub addresses: usize,
    /// For each application, how many of its departed pods have had theirs for too long.
    pub overdue: BTreeMap<Key, usize>,
}

pub fn stale(rules: &RuleWork, desired: Desired, now: Instant) -> Stale {
    let mut stale = Stale::default();
    for (address, entry) in rules.backlog.entries().filter(|&(address, _)| rules.planner.has_any_rule(address)) {
        let cause = &entry.cause;
        let was_seen_leaving = cause.source != Source::Reading && !cause.left.is_empty();
        stale.addresses += usize::from(was_seen_leaving || desired.cnf.desire(address).is_none());
        if was_seen_leaving && now - cause.since > STALE_AFTER {
            for application in &cause.left {
                *stale.overdue.entry(application.clone()).or_default() += 1;
            }
        }
    }
    stale
}

/// The applications that have an address whose writes keep failing.
pub fn failing(report: &Report, rules: &RuleWork, desired: Desired) -> BTreeMap<Key, Problem> {
    let mut failing = BTreeMap::new();
    for (address, problem) in rules.backoff.problems() {
        let entry = rules.backlog.get(address);
        if entry.is_none() && !report.lacking.contains_key(&address) {
            continue;
        }
        let left = entry.into_iter().flat_map(|entry| &entry.cause.left);
        for application in desired.cnf.applications_of(address).chain(left) {
            let for_address = || Problem::new(problem.reason, format!("for {address}, {}", problem.message));
            failing.entry(application.clone()).or_insert_with(for_address);
        }
    }
    failing
}

/// The applications that have an address which no write can give its rules.
pub fn obstructed(obstacles: &BTreeMap<Ipv4Addr, Obstacle>, desired: Desired) -> BTreeMap<Key, Problem> {
    let mut obstructed = BTreeMap::new();
    for (&address, &obstacle) in obstacles {
        for application in desired.cnf.applications_of(address) {
            obstructed.entry(application.clone()).or_insert_with(|| describe(obstacle, address));
        }
    }
    obstructed
}

/// Each message completes "Replica X: ...".
fn describe(obstacle: Obstacle, address: Ipv4Addr) -> Problem {
    match obstacle {
        Obstacle::NamespaceLimit => Problem::new(
            Reason::TooManyRules,
            "the namespace's rules would pass the controller's --max-rules-per-namespace (chart value \
             maxRulesPerNamespace), so some pods get no new rule; select fewer pods or list fewer ranges, or ask the \
             operator to raise it",
        ),
        Obstacle::ReplicaFull => Problem::new(
            Reason::TooManyRules,
            "it holds as many rules as can be read back, so some pods get no new rule; select fewer pods, list fewer \
             ranges, spread the applications over more CNFs, or lower --max-rules-per-namespace",
        ),
        Obstacle::DoubtfulRule(rule) => Problem::new(
            Reason::UnknownRules,
            format!(
                "a member has a rule with no record and an unknown table ({rule}), which is left alone; delete it with \
                 `ip rule del`, restart the replica, or have --prune-cidrs cover it"
            ),
        ),
        Obstacle::KeptRules => Problem::new(
            Reason::RulesKept,
            format!(
                "for {address}, it keeps rules that send the traffic by another table, for the sake of another \
                 application of that pod which has a fault; correct or delete that application"
            ),
        ),
    }
}

/// How far the replica is behind.
pub struct Load {
    pub backlog: Overload,
    /// The applications that have a pod whose change has waited at least half as long as the oldest.
    pub delayed: BTreeSet<Key>,
}

/// Nothing, unless some pod's change has waited for `threshold`. Only the time in which the replica was `answering`
/// counts: one that was away, or has yet to answer, is not under load.
pub fn load(
    report: &Report,
    backlog: &Backlog,
    desired: Desired,
    answering: Range<Instant>,
    threshold: Duration,
) -> Option<Load> {
    let is_held_back = |place| matches!(place, Place::Waiting(Wait::RemovalsToResume | Wait::Backoff));
    let entries = || backlog.entries().filter(|(_, entry)| !is_held_back(entry.place()));
    let waits = || {
        let of_pods = entries().filter(|(_, entry)| entry.cause.source == Source::Pod);
        of_pods.map(|(address, entry)| (address, &entry.cause, answering.end - entry.cause.since.max(answering.start)))
    };
    let longest_wait = waits().map(|(.., wait)| wait).max().filter(|&wait| wait >= threshold)?;
    let mut delayed = BTreeSet::new();
    for (address, cause, _) in waits().filter(|&(.., wait)| wait >= longest_wait / 2) {
        delayed.extend(desired.cnf.applications_of(address).chain(&cause.left).cloned());
    }
    let additions = entries().filter(|(address, _)| report.lacking.contains_key(address)).count();
    let removals = entries().count() - additions;
    Some(Load { backlog: Overload { additions, removals, oldest_seconds: longest_wait.as_secs() }, delayed })
}

//! What status says that does not change the state.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    facts::{Facts, ReplicaView},
    routed,
};
use crate::{
    api::{Note, OtherRecord},
    model::{
        DesiredState, Generation, Key, NotAdopted, OtherRule, Overload, Reason, Requirement, Rule, Selection, Table,
        Tracked,
    },
    text::{counted, excerpt, joined, some_of},
};

const LISTED_RECORDS: usize = 50;
/// How many pods are looked at for labels that are near to a selector's.
const PODS_COMPARED: usize = 2000;

/// Notes that someone must act on are repeated in the application's message, and raised as Events.
pub fn needs_action(note: &Note) -> bool {
    let reasons = [Reason::AnotherController, Reason::RecordNotAdopted, Reason::RestartNeeded, Reason::Overloaded];
    reasons.iter().any(|reason| reason.is(&note.reason))
}

pub fn for_application(facts: &Facts, key: &Key, tracked: &Tracked, replicas: &[ReplicaView]) -> Vec<String> {
    let placement = &tracked.placement;
    let selection = placement.selection.as_ref().filter(|_| !placement.is_leaving());
    let is_narrowed = placement.confined && selection.is_some_and(|it| it.scope.namespaces.is_some());
    let narrowed = is_narrowed.then(|| {
        format!(
            "spec.namespaceSelector reaches no further than the application's own namespace, {}; see --cross-namespace.",
            key.namespace()
        )
    });
    let mut advice = Vec::from_iter(
        selection.filter(|_| tracked.selected.is_empty() && placement.cnf().is_some()).map(|it| no_pod(facts, it)),
    );
    advice.extend(narrowed);
    advice.extend(tracked.application.spec.as_ref().ok().and_then(|spec| spec.advice.clone()));
    advice.extend(conflicts(facts, key, tracked));
    for &replica in replicas {
        let is_about_packets = |note: &Note| match note.reason.parse() {
            Ok(Reason::NoRoute | Reason::DestinationNotRouted | Reason::Overridden) => replica.is_ready(),
            Ok(Reason::RuleAhead) => may_divert(key, tracked, replica),
            _ => false,
        };
        let notes =
            for_replica(key, tracked, replica).into_iter().filter(|it| needs_action(it) || is_about_packets(it));
        advice.extend(notes.map(|note| format!("Replica {}: {}", replica.name(), note.message)));
    }
    advice
}

pub fn for_replica(key: &Key, tracked: &Tracked, replica: ReplicaView) -> Vec<Note> {
    let advice = &replica.report.advice;
    let own_list = advice.lists_not_adopted.iter().filter(|(name, _)| name == key.name());
    let mut notes: Vec<_> = own_list.map(|&(_, why)| not_adopted(key.name(), why)).collect();
    let mut note = |reason, message: Option<String>| notes.extend(message.map(|it| Note::new(reason, it)));
    let restart = "It still uses the password or certificate that it started with. Restart it to take up the changed \
                   Secret; a restarted controller would be locked out until then.";
    note(Reason::RestartNeeded, advice.needs_restart.then(|| restart.into()));
    if let Some(traffic) = tracked.placement.traffic() {
        note(Reason::NoRoute, routed::no_route(replica, traffic.table));
        note(Reason::DestinationNotRouted, routed::uncovered(replica, traffic));
        note(Reason::Overridden, advice.rules_ahead.get(key).and_then(|rules| overridden(rules, traffic.table)));
    }
    note(Reason::Overloaded, advice.overload.map(overloaded));
    note(Reason::RuleAhead, advice.rules_ahead.get(key).map(|rules| rules_ahead(rules)));
    if !advice.unknown_rules.is_empty() {
        // The addresses may be other tenants'.
        let which = match tracked.placement.confined {
            true => format!("{} addresses", advice.unknown_rules.len()),
            false => some_of(&advice.unknown_rules),
        };
        let message =
            format!("It has rules of no known owner for {which}, which are left alone. --prune-cidrs removes them.");
        note(Reason::UnknownRules, Some(message));
    }
    note(Reason::ManyRules, (advice.largest_application.as_ref() == Some(key)).then(|| many_rules(key)));
    let lists_only = "This CNF has no single rules and does not show its kernel. Each change leaves every pod without \
                      its rule for a moment, a write that is cut short can strand rules, and a lost rule goes unseen. \
                      Upgrade the CNF.";
    note(Reason::ListsOnly, (advice.generation == Some(Generation::ListsOnly)).then(|| lists_only.into()));
    notes
}

/// Other people's records, as far as the application may know of them.
pub fn other_records(state: &DesiredState, key: &Key, tracked: &Tracked, replica: ReplicaView) -> Vec<OtherRecord> {
    // The address of a pod that has ended, or that is on the host's network, may be someone else's.
    let neighbours = || {
        let pods = state.pods.range(Key::range(Some(key.namespace()))).map(|(_, pod)| pod);
        pods.filter(|pod| !pod.finished && !pod.host_network).filter_map(|pod| pod.address)
    };
    let may_know = |it: &&OtherRule| {
        !tracked.placement.confined
            || tracked.addresses().chain(neighbours()).any(|address| it.rule.source.contains(&address))
    };
    let known = replica.report.advice.other_records.iter().filter(|it| !it.rule.is_conditional).filter(may_know);
    let record = |OtherRule { record, rule }: &OtherRule| OtherRecord {
        name: excerpt(record.as_deref().unwrap_or(""), 80),
        source: rule.source.to_string(),
        destination: rule.has_destination().then(|| Rule::range_text(rule.destination)),
        table: rule.table.unwrap_or(Table::MAIN).to_string(),
    };
    known.take(LISTED_RECORDS).map(record).collect()
}

fn overloaded(Overload { additions, removals, oldest_seconds }: Overload) -> String {
    format!(
        "It is overloaded: pods change faster than it takes writes. Its backlog is {} to steer and {removals} to clear, \
         and the oldest change has waited {oldest_seconds} s. Replace pods more slowly, or spread the applications \
         over more CNFs; more replicas do not help.",
        counted(additions, "pod")
    )
}

fn many_rules(largest: &Key) -> String {
    format!(
        "It holds over 1,000 rules, which slows each write to the CNF, and the application {largest} has most. Each \
         range costs a rule for every pod, and an exclusion costs many. List fewer, or spread the pods over more CNFs."
    )
}

fn rules_ahead(rules: &[OtherRule]) -> String {
    let describe = |OtherRule { record, rule }: &OtherRule| match record {
        Some(name) => format!("{} ({rule})", excerpt(name, 80)),
        None => format!("one with no record ({rule})"),
    };
    format!(
        "Someone else's rules come before ours for a member, and decide for the traffic that they match: {}.",
        joined(rules.iter().map(describe), "; ")
    )
}

/// A rule with a destination is an exception that someone meant. One with none leaves ours nothing to steer.
fn overridden(rules: &[OtherRule], table: Table) -> Option<String> {
    let takes_all = |rule: &Rule| !rule.has_destination() && !rule.is_conditional && !rule.may_use(table);
    // The kernel's listing hides some conditions, such as the interface in mwan3's rules for all sources.
    let is_fully_known = |other: &&OtherRule| other.record.is_some() || other.rule.source.prefix_len() > 0;
    let OtherRule { record, rule } = rules.iter().filter(is_fully_known).find(|other| takes_all(&other.rule))?;
    let name = record.as_deref().map_or("with no record".into(), |name| excerpt(name, 80));
    Some(format!(
        "Someone else's rule {name} ({rule}) takes all of a member's traffic before table {table} is tried. Delete \
         it, or limit it to some destinations."
    ))
}

/// The CNF's own chart puts a rule for table 40 ahead of ours, and that is harmless to one who wants just that.
fn may_divert(key: &Key, tracked: &Tracked, replica: ReplicaView) -> bool {
    let is_plain = tracked.placement.traffic().is_none_or(|traffic| traffic.is_plain());
    let mut rules = replica.report.advice.rules_ahead.get(key).into_iter().flatten();
    rules.any(|other| !is_plain || !other.rule.may_use(Table::WAN))
}

/// Names the applications that win over this one. A confined one learns no name from another namespace.
fn conflicts(facts: &Facts, key: &Key, tracked: &Tracked) -> Option<String> {
    let cnf = facts.state.cnfs.get(tracked.placement.cnf()?)?;
    let conflicts = tracked.addresses().filter_map(|address| cnf.addresses.get(&address)).flat_map(|it| it.conflicts());
    let name = |(_, winner): &(Key, Key)| match winner.namespace() {
        namespace if !tracked.placement.confined || namespace == key.namespace() => winner.to_string(),
        namespace if Some(namespace) == tracked.placement.cnf().map(Key::namespace) => {
            "an application in the CNF's namespace".into()
        }
        _ => "an application in another namespace".into(),
    };
    let winners: BTreeSet<_> = conflicts.filter(|(loser, _)| loser == key).collect();
    let names = Vec::from_iter(winners.into_iter().map(name).collect::<BTreeSet<_>>());
    (!names.is_empty()).then(|| {
        format!(
            "Some of its traffic goes by another table, as {} asks: an application in the CNF's namespace wins, then \
             the narrower range, then the older application.",
            some_of(&names)
        )
    })
}

fn no_pod(facts: &Facts, selection: &Selection) -> String {
    let pods = facts.state.pods.range(Key::range(selection.scope.namespace.as_deref())).take(PODS_COMPARED);
    let in_reach =
        pods.filter(|(key, pod)| selection.covers(key.namespace(), facts.state.surroundings(key, pod).namespace));
    let mut nearest = BTreeMap::new();
    for (_, pod) in in_reach {
        let unmet: Vec<_> = selection.scope.pods.unmet(&pod.labels).collect();
        if unmet.is_empty() {
            return "It selects no pod: those with its labels are on nodes that spec.nodeSelector leaves out.".into();
        }
        let labels = || unmet.iter().filter_map(|it| Some((*it, pod.labels.get(&it.key)?)));
        let likeness: f64 = labels().map(|(requirement, value)| likeness(requirement, value)).sum();
        let shown = joined(labels().map(|(requirement, value)| format!("{}={value}", requirement.key)), ",");
        nearest.extend(
            (!shown.is_empty()).then(|| ((unmet.len(), (-1000.0 * likeness) as i64, excerpt(&shown, 200)), ())),
        );
    }
    match Vec::from_iter(nearest.into_keys().take(3).map(|(.., labels)| labels)).as_slice() {
        [] => "It selects no pod, and none within its reach has a label of the keys that it asks for.".into(),
        labels => format!("It selects no pod. The nearest labels that pods have: {}.", joined(labels, "; ")),
    }
}

fn likeness(requirement: &Requirement, value: &str) -> f64 {
    requirement.values().take(8).map(|wanted| strsim::normalized_damerau_levenshtein(wanted, value)).fold(0.0, f64::max)
}

fn not_adopted(name: &str, why: NotAdopted) -> Note {
    match why {
        NotAdopted::Contested => Note::new(
            Reason::AnotherController,
            format!(
                "The record {name} came back after it was taken over, so another controller is writing it, and it is \
             left alone. Stop upstream's manager, or use spec.cnfPurpose in place of the label; then restart this \
             controller."
            ),
        ),
        NotAdopted::Denied => Note::new(
            Reason::RecordNotAdopted,
            format!(
                "The record {name} has addresses that are not this application's members, so it is left alone, and its \
             rules outlive their pods. Ask the operator to delete it."
            ),
        ),
        NotAdopted::SharedStore => Note::new(
            Reason::RecordNotAdopted,
            format!(
                "The record {name} cannot be deleted without corrupting the other lists in this CNF's file store, so it \
             is left alone, and its rules outlive their pods. Restart the replica to clear them all."
            ),
        ),
    }
}

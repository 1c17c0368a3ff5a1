//! The notes and advice in an application's status, which do not change its state.

use std::{collections::BTreeSet, net::Ipv4Addr};

use super::{
    facts::{Facts, ReplicaView},
    nearest_labels, routed,
};
use crate::{
    api::{LISTED_RULES, Note, OtherRecord},
    model::{DesiredState, Generation, Key, NotAdopted, OtherRule, Overload, Reason, Rule, Table, Tracked},
    text::{counted, excerpt, joined, some_of},
};

const LISTED_RECORDS: usize = 50;
const RULES_IN_A_MESSAGE: usize = 10;
/// What concerns a whole replica is told in the status of this many applications. Told in all of them, one stray rule
/// would rewrite hundreds.
const APPLICATIONS_TOLD: usize = 3;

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
        selection
            .filter(|_| tracked.selected.is_empty() && placement.cnf().is_some())
            .map(|it| nearest_labels::advice(facts.state, it)),
    );
    advice.extend(narrowed);
    advice.extend(tracked.application.spec.as_ref().ok().and_then(|spec| spec.advice.clone()));
    advice.extend(conflicts(facts, key, tracked));
    for &replica in replicas {
        let is_about_packets = |note: &Note| match note.reason.parse() {
            Ok(Reason::NoRoute | Reason::DestinationNotRouted | Reason::DeadEnd | Reason::Overridden) => {
                replica.is_ready()
            }
            Ok(Reason::RuleAhead) => may_divert(key, tracked, replica),
            _ => false,
        };
        let notes = for_replica(facts.state, key, tracked, replica)
            .into_iter()
            .filter(|it| needs_action(it) || is_about_packets(it));
        advice.extend(notes.map(|note| format!("Replica {}: {}", replica.name(), note.message)));
    }
    advice
}

pub fn for_replica(state: &DesiredState, key: &Key, tracked: &Tracked, replica: ReplicaView) -> Vec<Note> {
    let advice = &replica.report.advice;
    let own_list = advice.lists_not_adopted.iter().filter(|(name, _)| name == key.name());
    let mut notes: Vec<_> = own_list.map(|&(_, why)| not_adopted(key.name(), why)).collect();
    let mut note = |reason, message: Option<String>| notes.extend(message.map(|it| Note::new(reason, it)));
    let restart = "It still uses the password or certificate that it started with. Restart it to take up the changed \
                   Secret; a restarted controller would be locked out until then.";
    note(Reason::RestartNeeded, advice.needs_restart.then(|| restart.into()));
    for problem in tracked.placement.traffic().into_iter().flat_map(|traffic| routed::notes(replica, traffic)) {
        note(problem.reason, Some(problem.message));
    }
    let is_delayed = replica.report.delayed.contains(key) || replica.report.overdue.contains_key(key);
    note(Reason::Overloaded, advice.overload.filter(|_| is_delayed).map(overloaded));
    let is_told =
        || is_among_first(state, key, replica, |_, _| true) || is_among_first(state, key, replica, is_unconfined);
    if !advice.unknown_rules.is_empty() && is_told() {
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
    notes.extend(advice.rules_ahead.get(key).map(|rules| rules_ahead(rules)));
    if let Some((rules, traffic)) = advice.rules_ahead.get(key).zip(tracked.placement.traffic()) {
        notes.extend(overridden(rules, traffic.table));
    }
    notes
}

fn is_unconfined(_: &Key, tracked: &Tracked) -> bool {
    !tracked.placement.confined
}

/// Whether the application is one of the first few on the replica's CNF that are `of_its_kind`.
fn is_among_first(
    state: &DesiredState,
    key: &Key,
    replica: ReplicaView,
    of_its_kind: impl Fn(&Key, &Tracked) -> bool,
) -> bool {
    let has_replicas_in_status = |tracked: &Tracked| tracked.placement.cnf().is_some();
    let peers =
        state.applications_on(replica.cnf).filter(|(key, it)| has_replicas_in_status(it) && of_its_kind(key, it));
    peers.take(APPLICATIONS_TOLD).any(|(other, _)| other == key)
}

/// Other people's records for the application's members. The first few applications also list those for other
/// addresses, as far as they may know of them, so that `explain` can answer for a pod that nothing selects.
pub fn other_records(state: &DesiredState, key: &Key, tracked: &Tracked, replica: ReplicaView) -> Vec<OtherRecord> {
    let records = &replica.report.advice.other_records;
    if records.is_empty() {
        return Vec::new();
    }
    let covers = |addresses: &BTreeSet<Ipv4Addr>, other: &OtherRule| {
        addresses.range(other.rule.source.network()..=other.rule.source.broadcast()).next().is_some()
    };
    let members = tracked.addresses().collect();
    let (mut listed, rest): (Vec<_>, Vec<_>) =
        records.iter().filter(|other| !other.rule.is_conditional).partition(|other| covers(&members, other));
    if is_among_first(state, key, replica, is_unconfined) {
        listed.extend(rest);
    } else if is_among_first(state, key, replica, |other, it| {
        it.placement.confined && other.namespace() == key.namespace()
    }) {
        // The address of a pod that has ended, or that is on the host's network, may be someone else's.
        let pods = state.pods.range(Key::range(Some(key.namespace()))).map(|(_, pod)| pod);
        let neighbours = pods.filter(|pod| !pod.finished && !pod.host_network).filter_map(|pod| pod.address).collect();
        listed.extend(rest.into_iter().filter(|other| covers(&neighbours, other)));
    }
    listed.into_iter().take(LISTED_RECORDS).map(typed).collect()
}

fn typed(OtherRule { record, rule }: &OtherRule) -> OtherRecord {
    OtherRecord {
        name: excerpt(record.as_deref().unwrap_or(""), 80),
        source: rule.source.to_string(),
        destination: rule.has_destination().then(|| Rule::range_text(rule.destination)),
        table: rule.table.unwrap_or(Table::MAIN).to_string(),
    }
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

fn rules_ahead(rules: &[OtherRule]) -> Note {
    let describe = |OtherRule { record, rule }: &OtherRule| match record {
        Some(name) => format!("{} ({rule})", excerpt(name, 80)),
        None => format!("one with no record ({rule})"),
    };
    let message = format!(
        "Someone else's rules come before ours for a member, and decide for the traffic that they match: {}.",
        joined(rules.iter().take(RULES_IN_A_MESSAGE).map(describe), "; ")
    );
    let with_table = |other: &OtherRule| OtherRecord {
        table: other.rule.table.map_or("unknown".into(), |table| table.to_string()),
        ..typed(other)
    };
    let rules = rules.iter().filter(|other| other.goes_by_addresses_alone()).take(LISTED_RULES).map(with_table);
    Note { rules: rules.collect(), ..Note::new(Reason::RuleAhead, message) }
}

/// The note on rules ahead of ours that leave ours nothing to steer. A rule with a destination is not among them, since
/// it is an exception that someone meant.
fn overridden(rules: &[OtherRule], table: Table) -> Option<Note> {
    let overriding: Vec<_> = rules.iter().filter(|it| it.takes_all_traffic() && !it.rule.may_use(table)).collect();
    let OtherRule { record, rule } = overriding.first()?;
    let name = record.as_deref().map_or("with no record".into(), |name| excerpt(name, 80));
    let others = if overriding.len() > 1 { " Others do the same; `sdewan-sync rules` shows them." } else { "" };
    let message = format!(
        "Someone else's rule {name} ({rule}) takes all of a member's traffic before table {table} is tried. Delete \
         it, or limit it to some destinations.{others}"
    );
    let rules = overriding.into_iter().take(LISTED_RULES).map(typed).collect();
    Some(Note { rules, ..Note::new(Reason::Overridden, message) })
}

/// Whether a rule ahead of ours could send a member's packets another way than the application asks. The CNF's own chart
/// puts a rule for table 40 ahead of ours, which is harmless to an application that sends everything by table 40.
fn may_divert(key: &Key, tracked: &Tracked, replica: ReplicaView) -> bool {
    let is_plain = tracked.placement.traffic().is_none_or(|traffic| traffic.is_plain());
    let mut rules = replica.report.advice.rules_ahead.get(key).into_iter().flatten();
    rules.any(|other| !is_plain || !other.rule.may_use(Table::WAN))
}

/// Names the applications that win over this one. A confined application learns no name from another namespace.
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
    let winners: BTreeSet<_> =
        conflicts.filter(|(loser, _)| loser == key).chain(facts.links.winners_over(key, tracked)).collect();
    let names = Vec::from_iter(winners.into_iter().map(name).collect::<BTreeSet<_>>());
    (!names.is_empty()).then(|| {
        format!(
            "Some of its traffic goes by another table or CNF, as {} asks: an application in the CNF's namespace wins, then \
             the narrower range, then the older application.",
            some_of(&names)
        )
    })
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

//! What status says that does not change the state.

use crate::{
    api::{Note, Reason},
    index::{Key, Tracked},
    plan::{Generation, Refusal},
    sync::ReplicaView,
    text::some_of,
};

/// Notes that someone must act on are repeated in the application's message, and raised as Events.
pub fn needs_action(note: &Note) -> bool {
    [Reason::AnotherController, Reason::RecordNotAdopted, Reason::RestartNeeded].iter().any(|it| it.is(&note.reason))
}

pub fn for_application(key: &Key, tracked: &Tracked, replicas: &[ReplicaView]) -> Vec<String> {
    let placement = &tracked.placement;
    let is_narrowed = placement.confined && placement.selection.as_ref().is_some_and(|it| it.namespaces.is_some());
    let narrowed = is_narrowed.then(|| {
        format!(
            "spec.namespaceSelector reaches no further than the application's own namespace, {}; see --cross-namespace.",
            key.namespace()
        )
    });
    let of_replica = |replica| {
        let notes = for_replica(key, tracked, replica).into_iter().filter(needs_action);
        notes.map(move |note| format!("Replica {}: {}", replica.name(), note.message))
    };
    narrowed.into_iter().chain(replicas.iter().flat_map(of_replica)).collect()
}

pub fn for_replica(key: &Key, tracked: &Tracked, replica: &ReplicaView) -> Vec<Note> {
    let Some(advice) = replica.report.map(|report| &report.advice) else { return Vec::new() };
    let own_list = advice.refused_lists.iter().filter(|(name, _)| name == key.name());
    let mut notes: Vec<_> = own_list.map(|&(_, refusal)| refused_list(key.name(), refusal)).collect();
    if advice.needs_restart {
        notes.push(Reason::RestartNeeded.note(
            "It still uses the password or certificate that it started with. Restart it to take up the changed \
             Secret; a restarted controller would be locked out until then.",
        ));
    }
    if advice.lacks_route {
        notes.push(Reason::NoRoute.note(
            "Routing table 40 is empty, so its rules steer nothing. Add a route to that table, for example with a \
             CNFRoute that has `table: cnf`.",
        ));
    }
    if !advice.unknown_rules.is_empty() {
        // The addresses may be other tenants'.
        let which = match tracked.placement.confined {
            true => format!("{} addresses", advice.unknown_rules.len()),
            false => some_of(&advice.unknown_rules),
        };
        notes.push(Reason::UnknownRules.note(format!(
            "It has rules of no known owner for {which}, which are left alone. --prune-cidrs removes them."
        )));
    }
    if advice.generation == Some(Generation::ListsOnly) {
        notes.push(Reason::ListsOnly.note(
            "This CNF has no single rules and does not show its kernel. Each change leaves a gap for every pod, a \
             write that is cut short can strand rules, and a lost rule goes unseen. Upgrade the CNF.",
        ));
    }
    notes
}

fn refused_list(name: &str, refusal: Refusal) -> Note {
    match refusal {
        Refusal::Contested => Reason::AnotherController.note(format!(
            "The record {name} came back after it was taken over, so another controller is writing it, and it is \
             left alone. Stop upstream's manager, or use spec.cnfPurpose in place of the label; then restart this \
             controller."
        )),
        Refusal::Denied => Reason::RecordNotAdopted.note(format!(
            "The record {name} has addresses that are not this application's members, so it is left alone, and its \
             rules outlive their pods. Ask the operator to delete it."
        )),
        Refusal::SharedStore => Reason::RecordNotAdopted.note(format!(
            "The record {name} cannot be deleted without corrupting the other lists in this CNF's file store, so it \
             is left alone, and its rules outlive their pods. Restart the replica to clear them all."
        )),
    }
}

//! An application's status, summarised in one place.

use std::net::Ipv4Addr;

use super::{
    advice, attached,
    facts::{Facts, ReplicaView},
    routed,
};
use crate::{
    api::{
        Condition, ExcludedPod, Flags, LISTED_PODS, Member, ReplicaState, ReplicaStatus, State, Status, StatusPolicy,
    },
    model::{Exclusion, Generation, Key, Problem, Reason, Resource, Table, Tracked},
    text::{counted, joined},
};

pub struct Summary<'a> {
    facts: &'a Facts<'a>,
    key: &'a Key,
    tracked: &'a Tracked,
    replicas: Vec<ReplicaView<'a>>,
}

/// The condition `Ready`, `Routed` or `Attached`, by its position. Its `lastTransitionTime` stays while its status does.
pub fn condition<S>(
    position: usize,
    holds: Option<bool>,
    why: &Problem,
    resource: &Resource<S>,
    now: &str,
) -> Condition {
    let before = resource.reported.transitions[position].as_ref().filter(|(held, _)| *held == holds);
    Condition {
        kind: ["Ready", "Routed", "Attached"][position].into(),
        status: holds.map_or("Unknown", |holds| if holds { "True" } else { "False" }).into(),
        reason: why.reason.to_string(),
        message: why.message.clone(),
        observed_generation: resource.generation,
        last_transition_time: before.map_or(now, |(_, since)| since).into(),
    }
}

/// Why a lists-only replica cannot serve the application.
pub fn unsupported(tracked: &Tracked, replica: ReplicaView) -> Option<Problem> {
    tracked.placement.traffic().filter(|traffic| !traffic.is_plain() || traffic.attach.is_some())?;
    let message = "it is a lists-only CNF, which cannot steer by destinations, routingTable or attach; upgrade it, or remove \
                   those fields";
    (replica.report.advice.generation == Some(Generation::ListsOnly))
        .then(|| Problem::new(Reason::RangesUnsupported, message))
}

impl<'a> Summary<'a> {
    pub fn new(facts: &'a Facts<'a>, key: &'a Key, tracked: &'a Tracked) -> Self {
        let placement = &tracked.placement;
        let cnfs = placement.cnfs.iter().filter(|_| placement.cnf().is_some() || placement.is_leaving());
        Self { facts, key, tracked, replicas: cnfs.flat_map(|cnf| facts.replicas(cnf)).collect() }
    }

    /// Whether the application is leaving, and no replica, ready or not, holds a rule for its sake.
    pub fn is_cleared(&self) -> bool {
        self.tracked.placement.is_leaving() && self.replicas_with_rules().is_empty()
    }

    pub fn has_unread_replica(&self) -> bool {
        self.replicas.iter().any(|replica| !replica.report.is_read && replica.report.fault.is_none())
    }

    /// Whether a status written now would be followed at once by one that knows the routes.
    pub fn awaits_routes(&self) -> bool {
        self.table().is_some_and(|table| self.ready().any(|replica| routed::is_being_read(replica, table)))
    }

    /// `refusal` is the API server's, of a change to the finalizers.
    pub fn status(&self, refusal: Option<Problem>, now: &str) -> Status {
        let (application, placement) = (&self.tracked.application, &self.tracked.placement);
        let (generation, before) = (application.generation, &application.reported);
        let problem = refusal.or_else(|| self.problem());
        let is_ready = problem.is_none();
        let was_ready = matches!(before.transitions[0], Some((Some(true), _)));
        let is_newly_applied = is_ready && (!was_ready || before.applied_generation != Some(generation));
        let advice = advice::for_application(self.facts, self.key, self.tracked, &self.replicas);
        let messages = problem.iter().map(|problem| problem.message.clone()).chain(advice);
        let message = Some(joined(messages, " ")).filter(|message| !message.is_empty());
        let ready = Problem::new(
            problem.as_ref().map_or(Reason::InSync, |problem| problem.reason),
            message.as_deref().unwrap_or("Every ready replica holds the application's rules."),
        );
        let (is_routed, routed) =
            routed::condition(&self.ready().collect::<Vec<_>>(), placement.traffic().map(AsRef::as_ref));
        let (mut steered, unsteered): (Vec<_>, Vec<_>) =
            self.tracked.members().partition(|(_, addresses)| self.is_steered(addresses));
        let mut conditions = vec![
            condition(0, Some(is_ready), &ready, application, now),
            condition(1, is_routed, &routed, application, now),
        ];
        let unattached = attached::unattached(self.facts, self.key, self.tracked);
        let attached = attached::condition(self.facts, self.tracked, &unattached);
        conditions.extend(attached.map(|(holds, why)| condition(2, Some(holds), &why, application, now)));
        if !unattached.is_empty() {
            steered.sort_by_key(|(pod, _)| !unattached.contains_key(pod));
        }
        let selected = self.tracked.selected.len();
        let finished = self.tracked.selected.values().filter(|it| **it == Err(Exclusion::Finished)).count();
        let secondary_cidrs = placement.selection.iter().flat_map(|selection| &selection.secondary_ranges);
        Status {
            state: State::of(is_ready, application.deleting),
            message,
            observed_generation: Some(generation),
            applied_generation: if is_ready { Some(generation) } else { before.applied_generation },
            applied_time: if is_newly_applied { Some(now.into()) } else { before.applied_time.clone() },
            conditions,
            purpose: application.purpose().map(String::from),
            cnf: placement.cnf().map(|cnf| cnf.name().into()),
            cnf_namespace: placement.cnf().map(|cnf| cnf.namespace().into()),
            traffic: placement.traffic().map(ToString::to_string),
            pods: Some(format!("{}/{selected}", steered.len())),
            live_pods: Some(format!("{}/{}", steered.len(), selected - finished)),
            selected_pods: Some(selected as i64),
            member_pods: Some((steered.len() + unsteered.len()) as i64),
            steered_pods: Some(steered.len() as i64),
            members: unsteered.into_iter().chain(steered).take(LISTED_PODS).map(|member| self.member(member)).collect(),
            excluded: self.excluded(),
            replicas: self.replicas.iter().map(|&replica| self.replica(replica)).collect(),
            policy: Some(StatusPolicy {
                confined: placement.confined,
                secondary_cidrs: secondary_cidrs.map(ToString::to_string).collect(),
                flags: Some(Flags::new(&self.facts.state.policy, self.facts.links.unlinked())),
            }),
        }
    }

    fn table(&self) -> Option<Table> {
        self.tracked.placement.traffic().map(|traffic| traffic.table)
    }

    fn problem(&self) -> Option<Problem> {
        if self.tracked.application.deleting {
            return Some(Problem::new(Reason::Deleting, self.deletion_message()));
        }
        if let Some(cause) = &self.facts.state.blindness {
            return Some(Problem::new(Reason::ControllerBlind, cause));
        }
        let placement = &self.tracked.placement;
        let (None, Some(cnf)) = (&placement.problem, placement.cnf()) else { return placement.problem.clone() };
        if self.ready().next().is_none() {
            let message = format!(
                "The CNF {cnf} has no ready replica. Check its pods, which must carry the sdewanPurpose label too."
            );
            return Some(Problem::new(Reason::NoReadyReplica, message));
        }
        let behind = self.ready().filter(|&replica| !self.is_in_sync(replica));
        let faults: Vec<_> = behind.map(|it| (it, self.fault(it).or_else(|| self.stale_rules(it)))).collect();
        let reason = faults.iter().find_map(|(_, fault)| fault.as_ref()).map_or(Reason::Syncing, |fault| fault.reason);
        let holdups = faults.iter().map(|(replica, fault)| replica.why_behind(fault.as_ref()));
        (!faults.is_empty()).then(|| Problem::new(reason, joined(holdups, " "))).or_else(|| self.unheld())
    }

    /// Why a new pod of the application would start before it has its rules.
    fn unheld(&self) -> Option<Problem> {
        let holding = self.facts.state.holding.as_ref()?;
        if holding.scopes.get(self.key) == self.tracked.placement.held_scope() {
            return None;
        }
        Some(match &holding.fault {
            None => Problem::new(Reason::Syncing, "Waiting for the webhook to hold its new pods."),
            Some(fault) => {
                let message =
                    format!("Its new pods would start unsteered, since the webhook has no entry for it: {fault}.");
                Problem::new(Reason::NotHeld, message)
            }
        })
    }

    /// Whether the webhook is about to hold the application's pods, or to say why it cannot.
    pub fn awaits_webhook(&self) -> bool {
        self.unheld().is_some_and(|problem| problem.reason == Reason::Syncing)
    }

    fn fault(&self, replica: ReplicaView) -> Option<Problem> {
        replica.fault_for(self.key).cloned().or_else(|| unsupported(self.tracked, replica))
    }

    fn stale_rules(&self, replica: ReplicaView) -> Option<Problem> {
        let pods = counted(*replica.report.overdue.get(self.key)?, "departed pod");
        let why = match self.facts.state.pauses.first() {
            Some(pause) => format!("removals are paused ({}); the controller's log says why", <&str>::from(pause)),
            None => "they are waiting their turn; if this lasts, the replica is overloaded".into(),
        };
        Some(Problem::new(Reason::StaleRules, format!("it still has the rules of {pods}, since {why}")))
    }

    fn deletion_message(&self) -> String {
        if self.is_cleared() && !self.tracked.application.has_our_finalizer {
            "The rules are gone. Another controller's finalizer holds the resource; see metadata.finalizers.".into()
        } else if self.is_cleared() {
            "Waiting to release the pods that list the readiness gate or have a link. If this lasts, see the \
             controller's log, and the agents'."
                .into()
        } else {
            let holdup = |it: ReplicaView| {
                it.why_behind(it.fault_for(self.key).cloned().or_else(|| self.stale_rules(it)).as_ref())
            };
            let holdups = joined(self.replicas_with_rules().into_iter().map(holdup), " ");
            format!("Waiting for the rules to be removed, or for the replicas that hold them to be deleted. {holdups}")
        }
    }

    fn ready(&self) -> impl Iterator<Item = ReplicaView<'a>> {
        self.replicas.iter().copied().filter(|replica| replica.is_ready())
    }

    /// The replicas that may hold the application's rules, including those of a CNF that it has moved off.
    fn replicas_with_rules(&self) -> Vec<ReplicaView<'a>> {
        let may_hold = |replica: &ReplicaView| match replica.cnf.applications.contains(self.key) {
            true => !replica.has_confirmed(self.key),
            false => replica.report.unconfirmed.contains(self.key),
        };
        self.facts.all_replicas().filter(|replica| !replica.has_ended()).filter(may_hold).collect()
    }

    fn is_in_sync(&self, replica: ReplicaView) -> bool {
        let steers_all = || {
            replica.report.lacking.is_empty() || self.tracked.members().all(|(_, addresses)| replica.steers(addresses))
        };
        self.fault(replica).is_none()
            && replica.has_confirmed(self.key)
            && !replica.report.overdue.contains_key(self.key)
            && (self.tracked.placement.is_leaving() || steers_all())
    }

    fn steers(&self, replica: ReplicaView, addresses: &[Ipv4Addr]) -> bool {
        replica.steers(addresses) && unsupported(self.tracked, replica).is_none()
    }

    fn is_steered(&self, addresses: &[Ipv4Addr]) -> bool {
        self.ready().next().is_some() && self.ready().all(|replica| self.steers(replica, addresses))
    }

    fn member(&self, (pod, addresses): (&Key, &[Ipv4Addr])) -> Member {
        let missing_on = self.replicas.iter().filter(|&&replica| !self.steers(replica, addresses));
        Member {
            namespace: pod.namespace().into(),
            name: pod.name().into(),
            addresses: addresses.iter().map(ToString::to_string).collect(),
            steered: self.is_steered(addresses),
            missing_on: missing_on.map(|replica| replica.name().into()).collect(),
            link: attached::member_link(self.facts, self.key, self.tracked, pod, addresses),
        }
    }

    /// Finished pods come last, since a Job can leave enough of them to crowd out the ones that need attention.
    fn excluded(&self) -> Vec<ExcludedPod> {
        let all = self.tracked.selected.iter().filter_map(|(pod, membership)| Some((pod, *membership.as_ref().err()?)));
        let (finished, others): (Vec<_>, Vec<_>) = all.partition(|(_, why)| why.reason() == Reason::Finished);
        let listed = others.into_iter().chain(finished).take(LISTED_PODS);
        listed
            .map(|(pod, why)| ExcludedPod {
                namespace: pod.namespace().into(),
                name: pod.name().into(),
                reason: why.reason().to_string(),
                message: why.to_string(),
            })
            .collect()
    }

    fn replica(&self, view: ReplicaView) -> ReplicaStatus {
        let fault = self.fault(view);
        ReplicaStatus {
            name: view.name().into(),
            address: view.replica.identity.address.to_string(),
            ready: view.is_ready(),
            state: ReplicaState::of(fault.is_some(), self.is_in_sync(view)),
            cnf_generation: view.report.advice.generation.map(|generation| generation.to_string()),
            reason: fault.as_ref().map(|fault| fault.reason.to_string()),
            message: fault.as_ref().map(|fault| view.why_behind(Some(fault))),
            routes: self.table().and_then(|table| routed::listing(view, table)),
            notes: advice::for_replica(self.facts.state, self.key, self.tracked, view),
            other_records: advice::other_records(self.facts.state, self.key, self.tracked, view),
        }
    }
}

//! An application's status, summarised in one place and with no I/O.

use std::net::Ipv4Addr;

use super::advice;
use crate::{
    api::{
        Condition, ExcludedPod, LISTED_PODS, Member, Reason, ReplicaState, ReplicaStatus, State, Status, StatusPolicy,
    },
    index::{Index, Key, Problem, Tracked},
    sync::{Board, ReplicaView},
    text::joined,
};

pub struct Summary<'a> {
    index: &'a Index,
    key: &'a Key,
    tracked: &'a Tracked,
    replicas: Vec<ReplicaView<'a>>,
    /// Replicas of CNFs that it has moved off, which may still hold its rules.
    left_behind: Vec<ReplicaView<'a>>,
    /// Why the API server would not change the finalizers.
    refusal: Option<&'a str>,
}

impl<'a> Summary<'a> {
    pub fn new(
        index: &'a Index,
        board: &'a Board,
        key: &'a Key,
        tracked: &'a Tracked,
        refusal: Option<&'a str>,
    ) -> Self {
        let placement = &tracked.placement;
        let cnfs = placement.cnfs.iter().filter(|_| placement.cnf().is_some() || placement.is_leaving());
        let replicas = cnfs.flat_map(|cnf| board.replicas(index, cnf)).collect();
        let behind = |(cnf, &epoch)| board.replicas(index, cnf).into_iter().filter(move |it| !it.has_settled(epoch));
        Self { index, key, tracked, replicas, left_behind: tracked.former.iter().flat_map(behind).collect(), refusal }
    }

    /// Whether it is leaving and no replica, ready or not, holds a rule for its sake.
    pub fn is_cleared(&self) -> bool {
        self.tracked.placement.is_leaving() && self.unsettled().next().is_none()
    }

    pub fn has_unread_replica(&self) -> bool {
        self.replicas.iter().any(|replica| replica.report.is_none())
    }

    pub fn has_unsteered(&self) -> bool {
        !self.replicas.iter().all(|replica| self.is_in_sync(replica))
    }

    pub fn status(&self, now: &str) -> Status {
        let (application, placement) = (&self.tracked.application, &self.tracked.placement);
        let (generation, before) = (application.generation, &application.reported);
        let problem = self.problem();
        let is_ready = problem.is_none();
        let transition = before.transition.as_ref().filter(|(was_ready, _)| *was_ready == is_ready);
        let is_newly_applied = is_ready && (transition.is_none() || before.applied_generation != Some(generation));
        let advice = advice::for_application(self.key, self.tracked, &self.replicas);
        let messages = problem.iter().map(|problem| problem.message.clone()).chain(advice);
        let message = Some(joined(messages, " ")).filter(|message| !message.is_empty());
        let condition = Condition {
            kind: "Ready".into(),
            status: if is_ready { "True" } else { "False" }.into(),
            reason: problem.as_ref().map_or(Reason::InSync, |problem| problem.reason).to_string(),
            message: message.clone().unwrap_or_else(|| "Every ready replica holds the application's rules.".into()),
            observed_generation: generation,
            last_transition_time: transition.map_or(now, |(_, since)| since).into(),
        };
        let (steered, unsteered): (Vec<_>, Vec<_>) =
            self.members().partition(|(_, addresses)| self.is_steered(addresses));
        let selected = self.tracked.selected.len();
        let uses_network = application.spec.as_ref().is_ok_and(|spec| spec.network.is_some());
        let secondary_cidrs = self.index.policy().secondary_cidrs.iter().filter(|_| uses_network);
        Status {
            state: match problem {
                None => State::InSync,
                Some(_) if application.deleting => State::Deleting,
                Some(_) => State::Applying,
            },
            message,
            observed_generation: Some(generation),
            applied_generation: if is_ready { Some(generation) } else { before.applied_generation },
            applied_time: if is_newly_applied { Some(now.into()) } else { before.applied_time.clone() },
            conditions: vec![condition],
            purpose: application.purpose().map(String::from),
            cnf: placement.cnf().map(|cnf| cnf.name().into()),
            cnf_namespace: placement.cnf().map(|cnf| cnf.namespace().into()),
            pods: Some(format!("{}/{selected}", steered.len())),
            selected_pods: Some(selected as i64),
            member_pods: Some((steered.len() + unsteered.len()) as i64),
            steered_pods: Some(steered.len() as i64),
            members: unsteered.into_iter().chain(steered).take(LISTED_PODS).map(|member| self.member(member)).collect(),
            excluded: self.excluded(),
            replicas: self.replicas.iter().map(|replica| self.replica(replica)).collect(),
            policy: Some(StatusPolicy {
                confined: placement.confined,
                secondary_cidrs: secondary_cidrs.map(ToString::to_string).collect(),
            }),
        }
    }

    fn problem(&self) -> Option<Problem> {
        if let Some(refusal) = self.refusal {
            let message = format!("The API server refuses a change to the finalizers: {refusal}. Correct that cause.");
            return Some(Problem::new(Reason::FinalizerRefused, message));
        }
        if self.tracked.application.deleting {
            return Some(Problem::new(Reason::Deleting, self.deletion_holdup()));
        }
        let placement = &self.tracked.placement;
        let (None, Some(cnf)) = (&placement.problem, placement.cnf()) else { return placement.problem.clone() };
        if self.ready().next().is_none() {
            let message = format!(
                "The CNF {cnf} has no ready replica. Check its pods, which must carry the sdewanPurpose label too."
            );
            return Some(Problem::new(Reason::NoReadyReplica, message));
        }
        let behind: Vec<_> = self.ready().filter(|replica| !self.is_in_sync(replica)).collect();
        let reason = behind.iter().find_map(|replica| replica.fault()).map_or(Reason::Syncing, |fault| fault.reason);
        (!behind.is_empty()).then(|| Problem::new(reason, joined(behind.iter().map(|replica| replica.holdup()), " ")))
    }

    fn deletion_holdup(&self) -> String {
        if !self.tracked.placement.is_leaving() {
            "The CRD is being deleted, so the rules stay. Save the applications, stop the controller and run \
             `sdewan-sync release --keep-rules`; the troubleshooting page has the steps."
                .into()
        } else if self.is_cleared() && !self.tracked.application.has_finalizer() {
            "The rules are gone. Another controller's finalizer holds the resource; see metadata.finalizers.".into()
        } else if self.is_cleared() {
            "Waiting to release the pods that list the readiness gate. If this lasts, see the controller's log.".into()
        } else {
            let holdups = joined(self.unsettled().map(ReplicaView::holdup), " ");
            format!("Waiting for the rules to be removed, or for the replicas that hold them to be deleted. {holdups}")
        }
    }

    fn ready(&self) -> impl Iterator<Item = &ReplicaView<'a>> {
        self.replicas.iter().filter(|replica| replica.is_ready())
    }

    fn unsettled(&self) -> impl Iterator<Item = &ReplicaView<'a>> {
        self.replicas.iter().filter(|replica| !replica.has_settled(self.tracked.epoch)).chain(&self.left_behind)
    }

    fn members(&self) -> impl Iterator<Item = (&'a Key, &'a [Ipv4Addr])> {
        self.tracked.selected.iter().filter_map(|(pod, standing)| Some((pod, standing.as_deref().ok()?)))
    }

    fn is_in_sync(&self, replica: &ReplicaView) -> bool {
        replica.fault().is_none()
            && replica.has_settled(self.tracked.epoch)
            && (self.tracked.placement.is_leaving() || self.members().all(|(_, addresses)| replica.steers(addresses)))
    }

    fn is_steered(&self, addresses: &[Ipv4Addr]) -> bool {
        self.ready().next().is_some() && self.ready().all(|replica| replica.steers(addresses))
    }

    fn member(&self, (pod, addresses): (&Key, &[Ipv4Addr])) -> Member {
        let missing_on = self.replicas.iter().filter(|replica| !replica.steers(addresses));
        Member {
            namespace: pod.namespace().into(),
            name: pod.name().into(),
            addresses: addresses.iter().map(ToString::to_string).collect(),
            steered: self.is_steered(addresses),
            missing_on: missing_on.map(|replica| replica.name().into()).collect(),
        }
    }

    /// Finished pods come last, since a Job can leave enough of them to crowd out the ones that need attention.
    fn excluded(&self) -> Vec<ExcludedPod> {
        let all = self.tracked.selected.iter().filter_map(|(pod, standing)| Some((pod, *standing.as_ref().err()?)));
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

    fn replica(&self, view: &ReplicaView) -> ReplicaStatus {
        let advice = view.report.map(|report| &report.advice);
        ReplicaStatus {
            name: view.name().into(),
            address: view.replica.identity.address.to_string(),
            ready: view.is_ready(),
            state: match view.fault() {
                Some(_) => ReplicaState::Failing,
                None if self.is_in_sync(view) => ReplicaState::InSync,
                None => ReplicaState::Syncing,
            },
            cnf_generation: advice.and_then(|advice| advice.generation).map(|generation| generation.to_string()),
            reason: view.fault().map(|fault| fault.reason.to_string()),
            message: view.fault().map(|_| view.holdup()),
            notes: advice::for_replica(self.key, self.tracked, view),
        }
    }
}

//! What to write next to one `SdewanRoute`: its finalizer first, and then its status.

use std::collections::BTreeMap;

use ipnet::Ipv4Net;

use super::{
    application::{Circumstances, Step, finalizers_without},
    facts::{Facts, ReplicaView},
    status::condition,
};
use crate::{
    api::{self, ReplicaState, RouteOnReplica, RouteStatus, State, Status},
    model::{CrdState, Key, MOST_DECLARED, Problem, Reason, RouteLack, TrackedRoute},
    text::{joined, some_of},
};

struct Summary<'a> {
    facts: &'a Facts<'a>,
    key: &'a Key,
    tracked: &'a TrackedRoute,
    replicas: Vec<ReplicaView<'a>>,
}

pub fn next_step(facts: &Facts, key: &Key, tracked: &TrackedRoute, circumstances: Circumstances) -> Step {
    // A write would erase the fields that the CRD hides.
    if facts.state.route_sight.crd != CrdState::Fits {
        return Step::Nothing;
    }
    let replicas = tracked.cnfs.iter().flat_map(|cnf| facts.replicas(cnf)).filter(|it| !it.has_ended()).collect();
    let (summary, resource) = (Summary { facts, key, tracked, replicas }, &tracked.resource);
    let stored = finalizers_without(resource, &[]);
    let finalizers = match (resource.deleting, resource.has_our_finalizer) {
        (false, false) => Some([stored, vec![api::FINALIZER.into()]].concat()),
        (true, true) if summary.uncleared().next().is_none() => Some(finalizers_without(resource, &[api::FINALIZER])),
        _ => None,
    };
    let is_unread = |it: &ReplicaView| it.report.fault.is_none() && it.report.declared.is_pending();
    let is_premature = circumstances.has_just_begun && summary.replicas.iter().any(is_unread);
    let status = |refusal: Option<Problem>| summary.status(refusal, circumstances.now);
    Step::choose(resource, finalizers, circumstances, is_premature, status)
}

impl<'a> Summary<'a> {
    fn status(&self, refusal: Option<Problem>, now: &str) -> Status {
        let resource = &self.tracked.resource;
        let problem = refusal.or_else(|| self.problem());
        let messages = problem.iter().map(|problem| problem.message.clone()).chain(self.advice());
        let message = Some(joined(messages, " ")).filter(|message| !message.is_empty());
        let ready = Problem::new(
            problem.as_ref().map_or(Reason::InSync, |problem| problem.reason),
            message.as_deref().unwrap_or("Every ready replica holds the route."),
        );
        let status = RouteStatus {
            state: State::of(problem.is_none(), resource.deleting),
            message,
            observed_generation: Some(resource.generation),
            applied_generation: problem
                .as_ref()
                .map_or(Some(resource.generation), |_| resource.reported.applied_generation),
            conditions: vec![condition(0, Some(problem.is_none()), &ready, resource, now)],
            cnf: self.tracked.cnfs.first().filter(|_| self.tracked.cnfs.len() == 1).map(|cnf| cnf.name().into()),
            replicas: self.replicas.iter().map(|&replica| self.replica(replica)).collect(),
        };
        status.into()
    }

    fn problem(&self) -> Option<Problem> {
        if self.tracked.resource.deleting {
            return Some(Problem::new(Reason::Deleting, self.deletion_message()));
        }
        if let Some(cause) = &self.facts.state.blindness {
            return Some(Problem::new(Reason::ControllerBlind, cause));
        }
        let over_limit = self.tracked.is_over_limit.then(|| {
            let message = format!(
                "Its CNF would have over {MOST_DECLARED} declared destinations, so none of these is written. Merge \
                 ranges into wider ones."
            );
            Problem::new(Reason::TooManyRoutes, message)
        });
        self.tracked.problem.clone().or(over_limit).or_else(|| self.of_replicas()).or_else(|| self.conflict())
    }

    fn of_replicas(&self) -> Option<Problem> {
        let ready = Vec::from_iter(self.replicas.iter().copied().filter(|replica| replica.is_ready()));
        if ready.is_empty() {
            let message = "Its CNF has no ready replica. Check its pods, which must carry the sdewanPurpose label too.";
            return Some(Problem::new(Reason::NoReadyReplica, message));
        }
        let behind =
            Vec::from_iter(ready.into_iter().filter(|&it| !self.is_in_sync(it)).map(|it| (it, self.fault(it))));
        let reason = behind.iter().find_map(|(_, fault)| fault.as_ref()).map_or(Reason::Syncing, |fault| fault.reason);
        let holdups = behind.iter().map(|(replica, fault)| replica.why_behind(fault.as_ref())).chain(self.pause());
        (!behind.is_empty()).then(|| Problem::new(reason, joined(holdups, " ")))
    }

    fn pause(&self) -> Option<String> {
        let state = self.facts.state;
        let is_paused = !state.pauses.is_empty() || state.route_sight.is_frozen();
        is_paused.then(|| "No route is being removed or changed just now; the controller's log says why.".into())
    }

    /// The destinations that an older route has, by that route, with whether it sends them the same way.
    fn lost(&self) -> BTreeMap<(&'a Key, bool), Vec<Ipv4Net>> {
        let mut lost = BTreeMap::<_, Vec<_>>::new();
        let cnf = self.tracked.cnfs.first().and_then(|cnf| self.facts.state.cnfs.get(cnf));
        let Some((cnf, own)) = cnf.zip(self.tracked.uplink.as_ref()).filter(|_| !self.tracked.is_leaving) else {
            return lost;
        };
        for range in &own.destinations {
            let Some(winner) = cnf.routes.by_destination.get(range).filter(|it| it.owner != *self.key) else {
                continue;
            };
            let is_alike =
                winner.uplink.next_hop == own.next_hop && winner.uplink.drops_when_down == own.drops_when_down;
            lost.entry((&winner.owner, is_alike)).or_default().push(*range);
        }
        lost
    }

    fn conflict(&self) -> Option<Problem> {
        let sentences = self.lost().into_iter().filter(|((_, is_alike), _)| !is_alike).map(|((winner, _), ranges)| {
            format!(
                "The older SdewanRoute {winner} sends {} another way, and wins. Drop that from one of them.",
                some_of(&ranges)
            )
        });
        Some(joined(sentences, " ")).filter(|it| !it.is_empty()).map(|it| Problem::new(Reason::RouteConflict, it))
    }

    fn advice(&self) -> Vec<String> {
        let mut advice = Vec::from_iter(self.tracked.resource.spec.as_ref().ok().and_then(|spec| spec.advice.clone()));
        for ((winner, _), ranges) in self.lost().into_iter().filter(|((_, is_alike), _)| *is_alike) {
            advice.push(format!("The older SdewanRoute {winner} has {} already, by the same way.", some_of(&ranges)));
        }
        for replica in &self.replicas {
            let rival =
                self.destinations(*replica).find_map(|range| Some((range, replica.report.declared.advice.get(range)?)));
            advice.extend(rival.map(|(range, rival)| {
                format!("Replica {}: {rival} is for some or all of {range} too, and is left alone.", replica.name())
            }));
        }
        advice
    }

    /// Its destinations that the replica should send its way, whether for its sake or for an older route's.
    fn destinations(&self, replica: ReplicaView<'a>) -> impl Iterator<Item = &'a Ipv4Net> {
        let uplink = self.tracked.uplink.as_ref().filter(|_| !self.tracked.is_leaving);
        uplink.into_iter().flat_map(move |uplink| {
            let declared = &replica.cnf.routes.by_destination;
            uplink
                .destinations
                .iter()
                .filter(move |it| declared.get(it).is_some_and(|it| it.uplink.next_hop == uplink.next_hop))
        })
    }

    fn fault(&self, replica: ReplicaView<'a>) -> Option<Problem> {
        let declared = &replica.report.declared;
        let failing =
            Vec::from_iter(self.destinations(replica).filter_map(|range| match declared.lacking.get(range)? {
                RouteLack::Failing(problem) => Some((range, problem)),
                RouteLack::Pending => None,
            }));
        let of_destinations = failing.first().map(|&(_, first)| {
            let alike = Vec::from_iter(failing.iter().filter(|(_, problem)| *problem == first).map(|(range, _)| range));
            Problem::new(first.reason, format!("for {}, {}", some_of(&alike), first.message))
        });
        // A route that cannot be removed is the fault only of a resource that waits for removals.
        let of_table = declared.fault.clone().filter(|_| !declared.has_leftovers || self.awaits_removals());
        replica.report.fault.clone().or(of_destinations).or(of_table)
    }

    /// Whether a route that is left over on a replica may be from an earlier version of this resource.
    fn awaits_removals(&self) -> bool {
        let resource = &self.tracked.resource;
        resource.deleting
            || resource.generation > 1 && resource.reported.applied_generation != Some(resource.generation)
    }

    fn is_in_sync(&self, replica: ReplicaView<'a>) -> bool {
        let declared = &replica.report.declared;
        declared.is_read
            && self.fault(replica).is_none()
            && self.destinations(replica).all(|range| !declared.lacking.contains_key(range))
            && !(declared.has_leftovers && self.awaits_removals())
    }

    /// The replicas, ready or not, that may still hold a route for its sake.
    fn uncleared(&self) -> impl Iterator<Item = ReplicaView<'a>> {
        self.replicas.iter().copied().filter(|it| !it.report.declared.is_read || it.report.declared.has_leftovers)
    }

    fn deletion_message(&self) -> String {
        let holdups = self.uncleared().map(|replica| replica.why_behind(self.fault(replica).as_ref()));
        match joined(holdups.chain(self.pause()), " ").as_str() {
            "" => "The routes are gone. Another controller's finalizer holds the resource; see metadata.finalizers."
                .into(),
            holdups => format!(
                "Waiting for the routes to be removed, or for the replicas that hold them to be deleted. {holdups}"
            ),
        }
    }

    fn replica(&self, view: ReplicaView<'a>) -> RouteOnReplica {
        let fault = self.fault(view);
        RouteOnReplica {
            name: view.name().into(),
            address: view.replica.identity.address.to_string(),
            ready: view.is_ready(),
            state: ReplicaState::of(fault.is_some(), self.is_in_sync(view)),
            reason: fault.as_ref().map(|fault| fault.reason.to_string()),
            message: fault.as_ref().map(|fault| view.why_behind(Some(fault))),
        }
    }
}

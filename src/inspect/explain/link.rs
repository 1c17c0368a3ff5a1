//! The first hop: how a pod's packet gets to a CNF.

use super::{
    Destination,
    hops::{self, Claim, Hop, Outcome, Selecting, Stage},
};
use crate::{
    api::{Member, MemberLink},
    model::{Attach, Key, PortRange, Protocol, Reason},
    text::some_of,
};

pub(super) struct Way<'a> {
    /// Nothing, if the pod is attached and none of its applications asks for the address.
    pub hop: Option<Hop>,
    /// The claims that the packet can meet, having come this way.
    pub claims: Vec<Claim<'a>>,
    /// The one replica that the packet goes to, if that is known.
    pub replica: Option<String>,
}

fn by_hand() -> Hop {
    Stage::Link
        .is(Outcome::Unseen, "The pod's own route to the CNF is made by hand. Check it with `ip route get` in the pod.")
}

/// The pod's links, whatever is sent through them.
pub(super) fn of_pod(pod: &Key, selecting: &[Selecting]) -> Vec<Hop> {
    let members = selecting.iter().filter(|it| !it.finding.addresses.is_empty() && !it.reported.application.deleting);
    let (attached, others): (Vec<&Selecting>, Vec<_>) = members.partition(|it| it.is_attached());
    attached.into_iter().map(|of| state(pod, *of)).chain(others.first().map(|_| by_hand())).collect()
}

pub(super) fn way<'a>(pod: &Key, selecting: &[Selecting], claims: &[Claim<'a>], to: Destination) -> Way<'a> {
    let (attached, others): (Vec<Claim>, Vec<_>) = claims.iter().partition(|claim| claim.traffic.attach.is_some());
    let Some(winner) = hops::winner(&attached, to.address) else {
        let is_by_hand = !others.is_empty() || !selecting.iter().any(|it| it.is_attached());
        return Way { hop: is_by_hand.then(by_hand), claims: others, replica: None };
    };
    // The rules on a CNF are those of all of the address's applications there, attached or not.
    let beside = |chosen: &[Claim]| {
        let shares_rules = |claim: &&Claim| {
            chosen.iter().any(|it| it.cnf == claim.cnf && it.of.finding.addresses == claim.of.finding.addresses)
        };
        Vec::from_iter(claims.iter().filter(shares_rules).copied())
    };
    let hop = match entry(winner, &attached, to) {
        // What does not enter a link goes by the pod's own routes, on which another application relies.
        Err(_) if !others.is_empty() => return Way { hop: Some(by_hand()), claims: beside(&others), replica: None },
        Err(refusal) => *refusal,
        Ok(_) if winner.cnf.is_empty() => hops::as_ready_says(Stage::Link, winner.of),
        Ok(ports) => Hop { ports, ..state(pod, winner.of) },
    };
    let is_of_winner = |name: &String| winner.of.reported.status.replicas.iter().any(|replica| replica.name == *name);
    Way { replica: hop.replica.clone().filter(is_of_winner), hop: Some(hop), claims: beside(&[winner]) }
}

/// Whether the packet enters a link. If only some of the ports or protocols that were asked about do, it names those.
fn entry(winner: Claim, attached: &[Claim], to: Destination) -> Result<Option<String>, Box<Hop>> {
    let refused = |message: String, reason: &str| {
        let application = Some(winner.of.key.to_string());
        Err(Box::new(Hop { application, ..Stage::Link.is(Outcome::Failed, message).because(reason) }))
    };
    let flags = winner.of.reported.status.policy.as_ref().and_then(|policy| policy.flags.as_ref());
    let unlinked = flags.map(|flags| flags.unlinked().to_vec()).unwrap_or_default();
    if let Some(range) = unlinked.iter().find(|range| range.contains(&to.address)) {
        let message = format!(
            "Traffic to {range} never enters a link: it is the cluster's own, link-local or multicast. If the address \
             is in the WAN, correct the chart value agent.clusterCidrs."
        );
        return refused(message, "Unlinked");
    }
    // Ports add up across applications.
    let attaches = Vec::from_iter(attached.iter().filter_map(|claim| claim.traffic.attach.as_ref()));
    if attaches.iter().any(|attach| attach.ports.is_empty()) {
        return Ok(None);
    }
    let all = Attach { ports: attaches.iter().flat_map(|attach| attach.ports.clone()).collect() };
    let Some(port) = to.port else { return Ok(Some(some_of(&all.ports))) };
    let protocols = to.protocol.map_or(vec![Protocol::Tcp, Protocol::Udp, Protocol::Sctp], |protocol| vec![protocol]);
    let admitted = protocols.into_iter().filter(|&protocol| all.admits(protocol, port));
    let admitted = Vec::from_iter(admitted.map(|protocol| PortRange { protocol, port, end_port: port }));
    if admitted.is_empty() {
        let message = format!(
            "Only {} enters the link, so the packet leaves by the pod's own interface. To steer port {port}, add it \
             to spec.ports of {}.",
            some_of(&all.ports),
            winner.of.key
        );
        return refused(message, "PortNotListed");
    }
    Ok(to.protocol.is_none().then(|| some_of(&admitted)))
}

/// What an attached application's status says of the pod's link.
fn state(pod: &Key, of: Selecting) -> Hop {
    let status = &of.reported.status;
    let is_the_pod = |member: &&Member| {
        (&*member.namespace, &*member.name) == (pod.namespace(), pod.name())
            && member.addresses.iter().cloned().eq(of.finding.addresses.iter().map(ToString::to_string))
    };
    let works = || Stage::Link.is(Outcome::Ok, "Full-sized probes come back through the pod's link.");
    // Status lists only so many members, those with a fault first: past one that has none, the rest have none.
    let is_capped = status.member_pods > Some(status.members.len() as i64);
    let is_sound = |member: &Member| member.steered && member.link.as_ref().is_some_and(|link| link.attached);
    let are_all_attached = status.attached().is_some_and(|condition| condition.holds() == Some(true));
    let hop = match (status.members.iter().find(is_the_pod).and_then(|member| member.link.clone()), status.attached()) {
        (Some(MemberLink { attached: true, replica, .. }), _) => Hop { replica, ..works() },
        // A link outlives its agent, so packets may well be passing.
        (Some(MemberLink { reason: Some(reason), message, .. }), _)
            if Reason::NoAgent.is(&reason) || Reason::ControllerBlind.is(&reason) =>
        {
            Stage::Link.is(Outcome::Unknown, message.unwrap_or_default()).because(reason)
        }
        (Some(MemberLink { reason, message, .. }), _) => {
            let message = format!("The pod is not attached. {}", message.unwrap_or_default());
            Hop { reason, ..Stage::Link.is(Outcome::Failed, message) }
        }
        (None, _) if is_capped && (are_all_attached || status.members.last().is_some_and(is_sound)) => works(),
        (None, Some(condition)) if is_capped => {
            let message = format!("Status lists only 100 pods, and not this one. {}", condition.message);
            Stage::Link.is(Outcome::Unknown, message).because(&condition.reason)
        }
        (None, _) => {
            let message = "The controller has not reported on the pod's link. If that lasts, run `sdewan-sync check`.";
            Stage::Link.is(Outcome::Unknown, message).because(Reason::Syncing)
        }
    };
    Hop { application: Some(of.key.to_string()), ..hop }
}

//! A replica's end of the links. The CNF's own rules, which the controller keeps, choose the way into the WAN.

use std::{collections::BTreeSet, net::Ipv4Addr};

use super::{
    ECHO_PORT, LINK_MARK, REPLICA_SIDE,
    filter::{self, Chain, Field, FilterRule, Step},
    state::{Action, Device, DeviceSettings, Observed, Route, Rule, Target, Wanted},
};
use crate::api::node::{AGENT_RULE_PRIORITIES, AGENT_TABLE, LINK_DEVICE, PortRange, Protocol, ServingReplica};

const MAIN_TABLE: u32 = 254;
const TCP_AND_IP_HEADERS: u32 = 40;
/// Destination unreachable, time exceeded and parameter problem.
const ICMP_ERRORS: [u8; 3] = [3, 11, 12];

/// `own` is the device that holds the replica's address.
pub fn wanted(replica: &ServingReplica, port: u16, own: &Device, observed: &Observed) -> Wanted {
    let peers: BTreeSet<_> = replica.pods.iter().copied().collect();
    let mtu = observed.link_mtu(own, &peers);
    let back_to = |&peer: &Ipv4Addr| Route {
        table: AGENT_TABLE,
        to: peer.into(),
        target: Target::Peer { peer, source: replica.address },
    };
    Wanted {
        port,
        device: DeviceSettings { address: REPLICA_SIDE, accepts_local: true },
        mtu,
        loosened: None,
        filter: [guards(own, port), vec![echo(replica)], forwarding(replica, own, mtu, observed), errors()].concat(),
        routes: peers.iter().map(back_to).collect(),
        rules: rules(port).into(),
        peers,
    }
}

/// They lie behind the controller's rules, and ahead of strongSwan's and mwan3's.
fn rules(port: u16) -> [Rule; 4] {
    let first = *AGENT_RULE_PRIORITIES.start();
    let tunnel = PortRange { protocol: Protocol::Udp, port, end_port: port };
    [
        // mwan3 would send the tunnel's own packets out of the WAN.
        Rule { device: Some("lo".into()), ports: Some(tunnel), ..Rule::new(first, Action::Lookup(MAIN_TABLE)) },
        Rule { device: Some("lo".into()), mark: Some(LINK_MARK), ..Rule::new(first + 1, Action::Lookup(AGENT_TABLE)) },
        Rule { device: Some("lo".into()), is_negated: true, ..Rule::new(first + 2, Action::Lookup(AGENT_TABLE)) },
        // What no rule of the controller's has routed must not fall through to `main`.
        Rule { device: Some(LINK_DEVICE.into()), ..Rule::new(first + 3, Action::Unreachable) },
    ]
}

/// The outer source is handed to the inner packet as its mark, and must be the inner source too. Looking inside the
/// outer packet would not do: with segmentation offload it holds many inner ones, and the filter sees only the first.
fn guards(own: &Device, port: u16) -> Vec<FilterRule> {
    let from_link = |steps: &[Step]| Chain::Arriving.rule([&[filter::from_link()], steps].concat());
    let mut rules = vec![
        from_link(&[filter::not_ipv4(), Step::Drop]),
        from_link(&[Step::AreNotPeer(Field::Mark, Field::Source), Step::Drop]),
        from_link(&[Step::Set(Field::Mark, vec![0; 4])]),
        // The CNF's API checks no login.
        Chain::Input.rule([filter::from_link(), Step::Drop]),
    ];
    rules.extend(filter::admit_peers(&own.name, port, &[Step::Copy { from: Field::Source, to: Field::Mark }]));
    rules
}

/// Turns a probe round, so that it is forwarded back like a reply from the WAN. Since the kernel does this, a replica
/// goes on answering while its node's agent is down.
fn echo(replica: &ServingReplica) -> FilterRule {
    Chain::Arriving.rule([
        filter::from_link(),
        filter::address(Field::Destination, replica.address),
        filter::protocol(Protocol::Udp),
        filter::to_port(ECHO_PORT),
        Step::Copy { from: Field::Source, to: Field::Destination },
        Step::Set(Field::Source, REPLICA_SIDE.octets().into()),
        Step::SwapPorts,
        Step::DoNotTrack,
    ])
}

/// These hold while the routing rules are flushed.
fn forwarding(replica: &ServingReplica, own: &Device, link_mtu: u32, observed: &Observed) -> Vec<FilterRule> {
    let is_probe = filter::address(Field::Source, REPLICA_SIDE);
    let mut rules = vec![
        Chain::Forward.rule([filter::from_link(), filter::into_link(), is_probe, Step::Accept]),
        // One pod must not reach another past that one's NetworkPolicy.
        Chain::Forward.rule([filter::from_link(), Step::ArePeer(Field::Destination, Field::Destination), Step::Drop]),
    ];
    // A route by `lo` is a dead end, and refusing its packets here tells the sender at once.
    let uplinks = replica.devices.iter().filter(|&name| name != "lo").filter_map(|name| observed.device(name));
    for uplink in uplinks {
        let outward = [filter::from_link(), filter::device(Field::OutDevice, &uplink.name)];
        let inward = [filter::device(Field::InDevice, &uplink.name), filter::into_link()];
        // A pod files an MTU that it learns under the route for no port, where a rule by port never finds it.
        let mss = uplink.mtu.min(link_mtu).saturating_sub(TCP_AND_IP_HEADERS).try_into().unwrap_or(u16::MAX);
        let clamp = [filter::protocol(Protocol::Tcp), filter::has_syn(), Step::ClampMss(mss)];
        for way in [outward, inward] {
            rules.push(Chain::Forward.rule([&way[..], &clamp].concat()));
            rules.push(Chain::Forward.rule([&way[..], &[Step::Accept]].concat()));
        }
    }
    rules.push(Chain::Forward.rule([filter::from_link(), Step::Reject]));
    // Nor may a stranger in the cluster use the replica as its way into a pod.
    rules.push(Chain::Forward.rule([filter::device(Field::InDevice, &own.name), filter::into_link(), Step::Drop]));
    rules
}

/// ICMP errors return by the link. Outside it a node would drop them, as being about no connection that it knows.
/// Their source changes too, since the CNF has a rule that sends all from its own address to `main`.
fn errors() -> Vec<FilterRule> {
    let by_link = |kind| {
        Chain::Reroute.rule([
            filter::ipv4(),
            Step::Is(Field::Protocol, vec![filter::ICMP]),
            Step::Is(Field::IcmpType, vec![kind]),
            Step::ArePeer(Field::Destination, Field::Destination),
            Step::Set(Field::Source, REPLICA_SIDE.octets().into()),
            Step::SetBit(Field::Mark, LINK_MARK),
        ])
    };
    ICMP_ERRORS.map(by_link).into()
}

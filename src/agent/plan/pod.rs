//! An attached pod's end of its links.
//!
//! Rules send each link's traffic to a table of its own, whose one route names the replica. A move to another replica
//! is then one atomic replace.

use std::{collections::BTreeSet, net::Ipv4Addr};

use ipnet::Ipv4Net;

use super::{
    ECHO_PORT, LINK_MARK, OWN_MARK, POD_SIDE, REFUSING_GATEWAY, REPLICA_SIDE,
    filter::{self, Chain, Field, FilterRule, Step},
    state::{Action, Device, DeviceSettings, Observed, Route, Rule, Target, Wanted},
};
use crate::api::node::{AGENT_TABLE, AttachedPod, Link, PortRange, Protocol};

// The kernel takes what a deletion leaves out to match anything, so rules of different shapes need different priorities.
const PROBES: u32 = 90;
const REPLIES_BY_OWN_DEVICE: u32 = 91;
const EXCLUDED: u32 = 92;
const BY_PORT: u32 = 93;
const BY_RANGE: u32 = 94;
const BY_MARK: u32 = 95;
/// What must go as before jumps here, and so still meets the pod's own rules.
const END: u32 = 99;

/// The kernel tries rules one by one, for each connection and for each rule that is added.
pub const MOST_RULES: usize = 8192;
const MULTICAST: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 4);
const NEW_CONNECTION: u32 = 8;

/// A link's table depends on its CNF alone, so that it stays the same while other links come and go.
fn table_of(link: &Link) -> u32 {
    let digest = ring::digest::digest(&ring::digest::SHA256, link.cnf.as_bytes());
    digest.as_ref().iter().take(4).fold(0, |number, &byte| number << 8 | u32::from(byte)) >> 2 | 1 << 30
}

/// The replica to which the kernel sends this link's traffic.
pub fn replica_in_use(link: &Link, observed: &Observed) -> Option<Ipv4Addr> {
    let table = table_of(link);
    observed.routes.iter().find_map(|route| match route.target {
        Target::Peer { peer, .. } if route.table == table => Some(peer),
        _ => None,
    })
}

/// Whether the rule sends traffic to a link's table.
pub fn is_steering(rule: &Rule) -> bool {
    (BY_PORT..=BY_MARK).contains(&rule.priority)
}

/// At least as many as `wanted` would make for the pod's traffic, without making them.
pub fn count_rules(pod: &AttachedPod) -> usize {
    let traffic = pod.links.iter().flat_map(|link| &link.traffic);
    traffic.map(|it| it.destinations.len() * (it.ports.len() + 1)).sum()
}

pub struct PodEnd<'a> {
    pub pod: &'a AttachedPod,
    pub port: u16,
    pub excluded: &'a [Ipv4Net],
    /// The replica to use, for each of the pod's links.
    pub chosen: &'a [Option<Ipv4Addr>],
}

impl PodEnd<'_> {
    /// `own` is the device that holds the pod's address.
    pub fn wanted(&self, own: &Device, observed: &Observed) -> Wanted {
        let peers = self.pod.links.iter().flat_map(|link| &link.replicas).copied().collect();
        Wanted {
            port: self.port,
            device: DeviceSettings { address: POD_SIDE, accepts_local: false },
            mtu: observed.link_mtu(own, &peers),
            loosened: Some(own.name.clone()),
            filter: [self.guards(own), marks(), self.last_ports(), refusals()].concat(),
            routes: self.routes(&peers),
            rules: self.exemptions(&peers).chain(self.pod.links.iter().flat_map(|it| self.steering(it))).collect(),
            peers,
        }
    }

    fn routes(&self, peers: &BTreeSet<Ipv4Addr>) -> BTreeSet<Route> {
        let source = self.pod.address;
        let for_probes = peers.iter().map(|&peer| Route {
            table: AGENT_TABLE,
            to: peer.into(),
            target: Target::Peer { peer, source },
        });
        let for_links = self.pod.links.iter().zip(self.chosen).flat_map(|(link, chosen)| {
            let target = chosen.map_or(Target::Refused { source }, |peer| Target::Peer { peer, source });
            [target, Target::DeadEnd].map(|target| Route { table: table_of(link), to: Ipv4Net::default(), target })
        });
        for_probes.chain(for_links).collect()
    }

    fn exemptions(&self, peers: &BTreeSet<Ipv4Addr>) -> impl Iterator<Item = Rule> {
        let echo = PortRange { protocol: Protocol::Udp, port: ECHO_PORT, end_port: ECHO_PORT };
        let fixed = [
            Rule { ports: Some(echo), ..Rule::new(PROBES, Action::Lookup(AGENT_TABLE)) },
            Rule { mark: Some(OWN_MARK), ..Rule::new(REPLIES_BY_OWN_DEVICE, Action::Goto(END)) },
            Rule::new(END, Action::Nop),
        ];
        // The tunnel's own packets must not enter it, even if the cluster's ranges were given wrongly.
        let replicas = peers.iter().filter(|&peer| !self.excluded.iter().any(|range| range.contains(peer)));
        let excluded = self.excluded.iter().copied().chain([MULTICAST]).chain(replicas.map(|&peer| peer.into()));
        let jump = |range| Rule { to: Some(range), ..Rule::new(EXCLUDED, Action::Goto(END)) };
        fixed.into_iter().chain(excluded.flat_map(nameable).map(jump))
    }

    fn steering(&self, link: &Link) -> Vec<Rule> {
        let action = Action::Lookup(table_of(link));
        let rule = |priority, range| Rule { to: Some(range), ..Rule::new(priority, action) };
        let marked = |range| Rule { mark: Some(LINK_MARK), ..rule(BY_MARK, range) };
        // A caller that came in by the only link is answered by it, wherever the caller is. With several links, its
        // address must say which.
        let is_only_link = self.pod.links.len() == 1;
        let mut rules = Vec::new();
        if is_only_link {
            rules.extend(nameable(Ipv4Net::default()).into_iter().map(marked));
        }
        for traffic in &link.traffic {
            for range in traffic.destinations.iter().copied().flat_map(nameable) {
                let by_port = |ports| Rule { ports: Some(ports), ..rule(BY_PORT, range) };
                rules.extend(traffic.ports.iter().filter_map(without_last_port).map(by_port));
                if traffic.ports.is_empty() {
                    rules.push(rule(BY_RANGE, range));
                } else if !is_only_link {
                    rules.push(marked(range));
                }
            }
        }
        rules
    }

    fn guards(&self, own: &Device) -> Vec<FilterRule> {
        let from_link = |test, verdict| Chain::Arriving.rule([filter::from_link(), test, verdict]);
        let mut rules = vec![
            from_link(filter::not_ipv4(), Step::Drop),
            from_link(Step::IsNot(Field::Destination, self.pod.address.octets().into()), Step::Drop),
            from_link(filter::address(Field::Source, REPLICA_SIDE), Step::Accept),
        ];
        // Nothing in the WAN may pass for a part of the cluster.
        rules.extend(self.excluded.iter().map(|&range| from_link(filter::within(Field::Source, range), Step::Drop)));
        rules.extend(filter::admit_peers(&own.name, self.port, &[]));
        rules
    }

    /// No routing rule can name port 65535, so packets to it are marked for the link.
    fn last_ports(&self) -> Vec<FilterRule> {
        let mut wanted = BTreeSet::new();
        for traffic in self.pod.links.iter().flat_map(|link| &link.traffic) {
            for ports in traffic.ports.iter().filter(|ports| ports.end_port == u16::MAX) {
                wanted.extend(traffic.destinations.iter().map(|&range| (ports.protocol, range)));
            }
        }
        let mark = |(protocol, range)| {
            Chain::Reroute.rule([
                filter::protocol(protocol),
                filter::to_port(u16::MAX),
                filter::ipv4(),
                filter::within(Field::Destination, range),
                Step::SetBit(Field::Mark, LINK_MARK),
            ])
        };
        wanted.into_iter().map(mark).collect()
    }
}

/// A connection that comes in is marked with the way that it came, and its replies go back that way.
fn marks() -> Vec<FilterRule> {
    let is_new = filter::has_bit(Field::ConnectionState, NEW_CONNECTION);
    let mut rules = vec![
        Chain::Tracked.rule([filter::not_ipv4(), Step::Accept]),
        Chain::Tracked.rule([filter::device(Field::InDevice, "lo"), Step::Accept]),
        Chain::Tracked.rule([
            filter::from_link(),
            is_new.clone(),
            Step::SetBit(Field::ConnectionMark, LINK_MARK),
            Step::Accept,
        ]),
    ];
    // Conntrack also calls a connection new that is older than the link. The pod may have opened that one itself, and
    // must not go on with it outside the link.
    let tcp = filter::protocol(Protocol::Tcp);
    let mark_own = Step::SetBit(Field::ConnectionMark, OWN_MARK);
    rules.push(Chain::Tracked.rule([is_new.clone(), tcp.clone(), filter::is_first_syn(), mark_own.clone()]));
    rules.push(Chain::Tracked.rule([tcp, Step::Accept]));
    rules.push(Chain::Tracked.rule([is_new, mark_own]));
    let restore =
        |bit| Chain::Reroute.rule([filter::has_bit(Field::ConnectionMark, bit), Step::SetBit(Field::Mark, bit)]);
    rules.extend([OWN_MARK, LINK_MARK].map(restore));
    rules
}

/// With no replica a new TCP connection fails at once. An open one only loses packets, so it may outlast the gap.
fn refusals() -> Vec<FilterRule> {
    let is_refused = filter::address(Field::NextHop, REFUSING_GATEWAY);
    vec![
        Chain::Output.rule([is_refused.clone(), filter::protocol(Protocol::Tcp), filter::is_first_syn(), Step::Reset]),
        Chain::Output.rule([is_refused, Step::Drop]),
    ]
}

/// The range as rules can name it. A rule for 0.0.0.0/0 has no range, and deleting it could take any other.
fn nameable(range: Ipv4Net) -> Vec<Ipv4Net> {
    range.trunc().subnets(range.prefix_len().max(1)).into_iter().flatten().collect()
}

fn without_last_port(ports: &PortRange) -> Option<PortRange> {
    let end_port = ports.end_port.min(u16::MAX - 1);
    (ports.port <= end_port).then_some(PortRange { end_port, ..*ports })
}

//! Routing rules and routes, by netlink.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr},
    os::fd::OwnedFd,
};

use ipnet::Ipv4Net;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::{
    AddressFamily,
    RouteNetlinkMessage::{DelRoute, DelRule, GetRoute, GetRule, NewRoute, NewRule},
    route::{
        RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteIpTunnel, RouteLwEnCapType, RouteLwTunnelEncap,
        RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType,
    },
    rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage, RulePortRange},
};
use rustix::io::Errno;

use super::netlink::{allowing, dump, exchange};
use crate::{
    agent::plan::{
        REFUSING_GATEWAY,
        filter::protocol_number,
        state::{Action, MainRoute, Route, Rule, Target},
    },
    api::node::{PortRange, Protocol},
};

/// Tells the agent's rules and routes from everyone else's. `ip` shows it as `proto 94`.
const OURS: RouteProtocol = RouteProtocol::Other(94);
const DEAD_END_METRIC: u32 = 1000;

pub fn rules(socket: &OwnedFd) -> io::Result<BTreeSet<Rule>> {
    let mut request = RuleMessage::default();
    request.header.family = AddressFamily::Inet;
    let ours = dump(socket, GetRule(request))?.into_iter().filter_map(|reply| match reply {
        NewRule(message) if message.attributes.contains(&RuleAttribute::Protocol(OURS)) => Some(decode_rule(message)),
        _ => None,
    });
    Ok(ours.collect())
}

fn decode_rule(message: RuleMessage) -> Rule {
    let mut rule = Rule::new(0, Action::Nop);
    rule.is_negated = message.header.flags.contains(RuleFlags::Invert);
    if message.header.action == RuleAction::Unreachable {
        rule.action = Action::Unreachable;
    }
    let mut protocol = None;
    let mut ports = None;
    for attribute in message.attributes {
        match attribute {
            RuleAttribute::Priority(priority) => rule.priority = priority,
            RuleAttribute::Table(table) if table != 0 => rule.action = Action::Lookup(table),
            RuleAttribute::Goto(target) => rule.action = Action::Goto(target),
            RuleAttribute::Destination(IpAddr::V4(to)) => rule.to = Ipv4Net::new(to, message.header.dst_len).ok(),
            RuleAttribute::FwMark(mark) => rule.mark = Some(mark),
            RuleAttribute::Iifname(device) => rule.device = Some(device),
            RuleAttribute::IpProtocol(number) => {
                let known = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];
                protocol = known.into_iter().find(|&it| protocol_number(it) == u8::from(number));
            }
            RuleAttribute::DestinationPortRange(range) => ports = Some(range),
            _ => {}
        }
    }
    rule.ports = protocol.zip(ports).map(|(protocol, it)| PortRange { protocol, port: it.start, end_port: it.end });
    rule
}

fn encode_rule(rule: &Rule) -> RuleMessage {
    let mut message = RuleMessage::default();
    let (action, argument) = match rule.action {
        Action::Nop => (RuleAction::Nop, None),
        Action::Goto(target) => (RuleAction::Goto, Some(RuleAttribute::Goto(target))),
        Action::Lookup(table) => (RuleAction::ToTable, Some(RuleAttribute::Table(table))),
        Action::Unreachable => (RuleAction::Unreachable, None),
    };
    message.header.family = AddressFamily::Inet;
    message.header.action = action;
    message.header.dst_len = rule.to.map_or(0, |range| range.prefix_len());
    message.header.flags.set(RuleFlags::Invert, rule.is_negated);
    let attributes = &mut message.attributes;
    attributes.extend([RuleAttribute::Priority(rule.priority), RuleAttribute::Protocol(OURS)]);
    attributes.extend(argument);
    attributes.extend(rule.to.map(|range| RuleAttribute::Destination(range.network().into())));
    attributes.extend(rule.device.clone().map(RuleAttribute::Iifname));
    if let Some(bit) = rule.mark {
        attributes.extend([RuleAttribute::FwMark(bit), RuleAttribute::FwMask(bit)]);
    }
    if let Some(PortRange { protocol, port, end_port }) = rule.ports {
        attributes.push(RuleAttribute::IpProtocol(protocol_number(protocol).into()));
        attributes.push(RuleAttribute::DestinationPortRange(RulePortRange { start: port, end: end_port }));
    }
    message
}

/// A dump can miss a rule while someone else deletes theirs, so it is no error to find the rule there.
pub fn add_rule(socket: &OwnedFd, rule: &Rule) -> io::Result<()> {
    allowing(&[Errno::EXIST], exchange(socket, [(NewRule(encode_rule(rule)), NLM_F_CREATE | NLM_F_EXCL)]).map(drop))
}

pub fn delete_rule(socket: &OwnedFd, rule: &Rule) -> io::Result<()> {
    allowing(&[Errno::NOENT], exchange(socket, [(DelRule(encode_rule(rule)), 0)]).map(drop))
}

/// The agent's routes, and those of `main`.
pub fn routes(socket: &OwnedFd) -> io::Result<(BTreeSet<Route>, Vec<MainRoute>)> {
    let mut request = RouteMessage::default();
    request.header.address_family = AddressFamily::Inet;
    let mut ours = BTreeSet::new();
    let mut main = Vec::new();
    for reply in dump(socket, GetRoute(request))? {
        let NewRoute(message) = reply else { continue };
        let Some(to) = destination(&message) else { continue };
        if message.header.protocol == OURS {
            ours.insert(decode_route(to, &message));
        } else if message.header.table == RouteHeader::RT_TABLE_MAIN
            && !message.header.flags.contains(RouteFlags::Cloned)
        {
            main.push(decode_main_route(to, &message));
        }
    }
    Ok((ours, main))
}

fn destination(message: &RouteMessage) -> Option<Ipv4Net> {
    let address = message.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(RouteAddress::Inet(address)) => Some(*address),
        _ => None,
    });
    Ipv4Net::new(address.unwrap_or(Ipv4Addr::UNSPECIFIED), message.header.destination_prefix_length).ok()
}

fn decode_route(to: Ipv4Net, message: &RouteMessage) -> Route {
    let mut table = 0;
    let mut source = None;
    let mut peer = None;
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Table(number) => table = *number,
            RouteAttribute::PrefSource(RouteAddress::Inet(address)) => source = Some(*address),
            RouteAttribute::Encap(parts) => {
                peer = parts.iter().find_map(|part| match part {
                    RouteLwTunnelEncap::Ip(RouteIpTunnel::Destination(address)) => Some(*address),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    let target = match (source, peer) {
        (Some(source), Some(peer)) => Target::Peer { peer, source },
        (Some(source), None) => Target::Refused { source },
        (None, _) => Target::DeadEnd,
    };
    Route { table, to, target }
}

fn decode_main_route(to: Ipv4Net, message: &RouteMessage) -> MainRoute {
    let mut route = MainRoute { to, device: 0, mtu: None };
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Oif(index) => route.device = *index,
            RouteAttribute::Metrics(metrics) => {
                route.mtu = metrics.iter().find_map(|metric| match metric {
                    RouteMetric::Mtu(mtu) => Some(*mtu),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    route
}

/// What names a route's place, which is all that a deletion needs.
fn encode_place(route: &Route) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = AddressFamily::Inet;
    message.header.protocol = OURS;
    message.header.destination_prefix_length = route.to.prefix_len();
    message.header.kind = RouteType::Unicast;
    message.attributes.push(RouteAttribute::Table(route.table));
    message.attributes.push(RouteAttribute::Destination(RouteAddress::Inet(route.to.network())));
    if route.target == Target::DeadEnd {
        message.header.kind = RouteType::Unreachable;
        message.attributes.push(RouteAttribute::Priority(DEAD_END_METRIC));
    }
    message
}

pub fn put_route(socket: &OwnedFd, route: &Route, link_index: impl FnOnce() -> io::Result<u32>) -> io::Result<()> {
    let mut message = encode_place(route);
    if let Target::Peer { source, .. } | Target::Refused { source } = route.target {
        message.attributes.push(RouteAttribute::Oif(link_index()?));
        message.attributes.push(RouteAttribute::PrefSource(RouteAddress::Inet(source)));
    }
    match route.target {
        Target::Peer { peer, source } => {
            let tunnel = [RouteIpTunnel::Destination(peer), RouteIpTunnel::Source(source)];
            message.attributes.push(RouteAttribute::EncapType(RouteLwEnCapType::Ip));
            message.attributes.push(RouteAttribute::Encap(tunnel.map(RouteLwTunnelEncap::Ip).into()));
        }
        Target::Refused { .. } => {
            message.header.flags = RouteFlags::Onlink;
            message.attributes.push(RouteAttribute::Gateway(RouteAddress::Inet(REFUSING_GATEWAY)));
        }
        Target::DeadEnd => {}
    }
    exchange(socket, [(NewRoute(message), NLM_F_CREATE | NLM_F_REPLACE)]).map(drop)
}

pub fn delete_route(socket: &OwnedFd, route: &Route) -> io::Result<()> {
    let mut message = encode_place(route);
    message.header.scope = RouteScope::NoWhere;
    allowing(&[Errno::SRCH], exchange(socket, [(DelRoute(message), 0)]).map(drop))
}

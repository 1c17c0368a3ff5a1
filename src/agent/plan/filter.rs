//! The words in which each end's nftables rules are written. `kernel::nftables` encodes them.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    net::Ipv4Addr,
};

use ipnet::Ipv4Net;

use crate::api::node::{LINK_DEVICE, Protocol};

const IPV4: u8 = 2;
pub const ICMP: u8 = 1;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Chain {
    /// Packets as they arrive, before fragments are joined and connections tracked.
    Arriving,
    /// The same packets, once their connection is known.
    Tracked,
    /// Packets for the namespace itself, after every other firewall.
    Input,
    Forward,
    /// The namespace's own packets. One whose mark or source is changed here is routed again.
    Reroute,
    /// The same packets, with their final route.
    Output,
}

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Field {
    InDevice,
    OutDevice,
    Family,
    Protocol,
    Source,
    Destination,
    SourcePort,
    DestinationPort,
    IcmpType,
    TcpFlags,
    Mark,
    ConnectionMark,
    ConnectionState,
    NextHop,
}

/// A test, which ends the rule unless it holds, or an action. Values are bytes as the kernel holds them.
#[derive(Clone, Debug, Hash, PartialEq)]
pub enum Step {
    Is(Field, Vec<u8>),
    IsNot(Field, Vec<u8>),
    Masked {
        field: Field,
        mask: Vec<u8>,
        value: Vec<u8>,
    },
    /// Both fields hold the address of one and the same peer.
    ArePeer(Field, Field),
    AreNotPeer(Field, Field),
    Set(Field, Vec<u8>),
    SetBit(Field, u32),
    Copy {
        from: Field,
        to: Field,
    },
    SwapPorts,
    /// Lowers a TCP segment's MSS option to this.
    ClampMss(u16),
    DoNotTrack,
    Accept,
    Drop,
    /// Drops, and sends "host unreachable".
    Reject,
    /// Drops, and sends a TCP reset.
    Reset,
}

#[derive(Clone, Debug, Hash, PartialEq)]
pub struct FilterRule {
    pub chain: Chain,
    pub steps: Vec<Step>,
}

impl FilterRule {
    /// Stored as the rule's comment, so that a rule can be recognised without decoding it.
    pub fn digest(&self) -> String {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        format!("{:016x}", hasher.finish())
    }
}

impl Chain {
    pub fn rule(self, steps: impl Into<Vec<Step>>) -> FilterRule {
        FilterRule { chain: self, steps: steps.into() }
    }
}

pub fn protocol_number(protocol: Protocol) -> u8 {
    match protocol {
        Protocol::Tcp => 6,
        Protocol::Udp => 17,
        Protocol::Sctp => 132,
    }
}

pub fn ipv4() -> Step {
    Step::Is(Field::Family, vec![IPV4])
}

pub fn not_ipv4() -> Step {
    Step::IsNot(Field::Family, vec![IPV4])
}

pub fn protocol(protocol: Protocol) -> Step {
    Step::Is(Field::Protocol, vec![protocol_number(protocol)])
}

pub fn to_port(port: u16) -> Step {
    Step::Is(Field::DestinationPort, port.to_be_bytes().into())
}

/// The name's closing zero is compared too, so that `net1` does not match `net10`.
pub fn device(field: Field, name: &str) -> Step {
    Step::Is(field, [name.as_bytes(), &[0]].concat())
}

pub fn from_link() -> Step {
    device(Field::InDevice, LINK_DEVICE)
}

pub fn into_link() -> Step {
    device(Field::OutDevice, LINK_DEVICE)
}

pub fn address(field: Field, address: Ipv4Addr) -> Step {
    Step::Is(field, address.octets().into())
}

pub fn within(field: Field, range: Ipv4Net) -> Step {
    Step::Masked { field, mask: range.netmask().octets().into(), value: range.network().octets().into() }
}

pub fn has_bit(field: Field, bit: u32) -> Step {
    Step::Masked { field, mask: bit.to_ne_bytes().into(), value: bit.to_ne_bytes().into() }
}

/// Either of the two segments that open a TCP connection.
pub fn has_syn() -> Step {
    Step::Masked { field: Field::TcpFlags, mask: vec![SYN], value: vec![SYN] }
}

/// The caller's segment alone.
pub fn is_first_syn() -> Step {
    Step::Masked { field: Field::TcpFlags, mask: vec![SYN | ACK], value: vec![SYN] }
}

/// Tunnel packets are taken only from a peer, and only by the device on the cluster's network, where the network
/// plugin checks their source. The kernel listens on IPv6 too, so the last rule is for either family.
pub fn admit_peers(own_device: &str, port: u16, on_admission: &[Step]) -> [FilterRule; 2] {
    let tunnelled = [protocol(Protocol::Udp), to_port(port)];
    let from_peer = [ipv4(), device(Field::InDevice, own_device), Step::ArePeer(Field::Source, Field::Source)];
    [
        Chain::Input.rule([&tunnelled[..], &from_peer, on_admission, &[Step::Accept]].concat()),
        Chain::Input.rule([&tunnelled[..], &[Step::Drop]].concat()),
    ]
}

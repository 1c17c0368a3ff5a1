//! The steps of a filter rule, as instructions of the nftables machine. The numbers are those of `nf_tables.h`.

use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{
    Bitwise, ChecksumFlags, ChecksumType, Cmp, DataAttribute, Expressions, Immediate, Lookup, Meta, MetaKey, Operator,
    Payload, Register, Verdict, VerdictAttribute,
};

use crate::agent::plan::filter::{Field, Step};

/// The name of the set that holds the peers.
pub const PEERS: &str = "peers";

// Two registers of four bytes, side by side. A longer value, such as a device's name, runs on from the first.
const FIRST: Register = Register::Reg32_00;
const SECOND: Register = Register::Reg32_01;

const NF_DROP: u32 = 0;
const NF_ACCEPT: u32 = 1;
const NFT_LOOKUP_F_INV: u32 = 1;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const IP_CHECKSUM_OFFSET: u32 = 10;

const NFTA_CT_DREG: u16 = 1;
const NFTA_CT_KEY: u16 = 2;
const NFTA_CT_SREG: u16 = 4;
const NFT_CT_STATE: u32 = 0;
const NFT_CT_MARK: u32 = 3;

const NFTA_RT_DREG: u16 = 1;
const NFTA_RT_KEY: u16 = 2;
const NFT_RT_NEXTHOP4: u32 = 1;

const NFTA_EXTHDR_TYPE: u16 = 2;
const NFTA_EXTHDR_OFFSET: u16 = 3;
const NFTA_EXTHDR_LEN: u16 = 4;
const NFTA_EXTHDR_OP: u16 = 6;
const NFTA_EXTHDR_SREG: u16 = 7;
const NFT_EXTHDR_OP_TCPOPT: u32 = 1;
const TCPOPT_MSS: u8 = 2;

const NFTA_REJECT_TYPE: u16 = 1;
const NFTA_REJECT_ICMP_CODE: u16 = 2;
const NFT_REJECT_TCP_RST: u32 = 1;
const NFT_REJECT_ICMPX_UNREACH: u32 = 2;
const NFT_REJECT_ICMPX_HOST_UNREACH: u8 = 2;

/// Where the kernel keeps a field.
enum Place {
    Meta(MetaKey),
    Header { base: u32, offset: u32, length: u32 },
    Connection(u32),
    Route(u32),
}

fn place(field: Field) -> Place {
    match field {
        Field::InDevice => Place::Meta(MetaKey::Iifname),
        Field::OutDevice => Place::Meta(MetaKey::Oifname),
        Field::Family => Place::Meta(MetaKey::Nfproto),
        Field::Protocol => Place::Meta(MetaKey::L4Proto),
        Field::Mark => Place::Meta(MetaKey::Mark),
        Field::Source => Place::Header { base: NETWORK_HEADER, offset: 12, length: 4 },
        Field::Destination => Place::Header { base: NETWORK_HEADER, offset: 16, length: 4 },
        Field::SourcePort => Place::Header { base: TRANSPORT_HEADER, offset: 0, length: 2 },
        Field::DestinationPort => Place::Header { base: TRANSPORT_HEADER, offset: 2, length: 2 },
        Field::IcmpType => Place::Header { base: TRANSPORT_HEADER, offset: 0, length: 1 },
        Field::TcpFlags => Place::Header { base: TRANSPORT_HEADER, offset: 13, length: 1 },
        Field::ConnectionState => Place::Connection(NFT_CT_STATE),
        Field::ConnectionMark => Place::Connection(NFT_CT_MARK),
        Field::NextHop => Place::Route(NFT_RT_NEXTHOP4),
    }
}

pub fn of(step: &Step) -> Vec<Expressions> {
    match step {
        Step::Is(field, value) => vec![load(*field, FIRST), compare(Operator::Equal, value)],
        Step::IsNot(field, value) => vec![load(*field, FIRST), compare(Operator::NotEqual, value)],
        Step::Masked { field, mask, value } => {
            vec![load(*field, FIRST), and_xor(mask, &vec![0; mask.len()]), compare(Operator::Equal, value)]
        }
        Step::ArePeer(one, other) => vec![load(*one, FIRST), load(*other, SECOND), look_up(0)],
        Step::AreNotPeer(one, other) => vec![load(*one, FIRST), load(*other, SECOND), look_up(NFT_LOOKUP_F_INV)],
        Step::Set(field, value) => vec![constant(value), store(*field, FIRST)],
        Step::SetBit(field, bit) => {
            vec![load(*field, FIRST), and_xor(&(!bit).to_ne_bytes(), &bit.to_ne_bytes()), store(*field, FIRST)]
        }
        Step::Copy { from, to } => vec![load(*from, FIRST), store(*to, FIRST)],
        Step::SwapPorts => vec![
            load(Field::SourcePort, FIRST),
            load(Field::DestinationPort, SECOND),
            store(Field::DestinationPort, FIRST),
            store(Field::SourcePort, SECOND),
        ],
        Step::ClampMss(mss) => vec![constant(&mss.to_be_bytes()), store_mss()],
        Step::DoNotTrack => vec![other("notrack", [])],
        Step::Accept => vec![verdict(NF_ACCEPT)],
        Step::Drop => vec![verdict(NF_DROP)],
        Step::Reject => {
            let code = DefaultNla::new(NFTA_REJECT_ICMP_CODE, vec![NFT_REJECT_ICMPX_HOST_UNREACH]);
            vec![other("reject", [number(NFTA_REJECT_TYPE, NFT_REJECT_ICMPX_UNREACH), code])]
        }
        Step::Reset => vec![other("reject", [number(NFTA_REJECT_TYPE, NFT_REJECT_TCP_RST)])],
    }
}

fn load(field: Field, register: Register) -> Expressions {
    match place(field) {
        Place::Meta(key) => Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(register)]),
        Place::Header { base, offset, length } => Expressions::Payload(vec![
            Payload::DestinationRegister(register),
            Payload::Base(base),
            Payload::Offset(offset),
            Payload::Len(length),
        ]),
        Place::Connection(key) => other("ct", [number(NFTA_CT_KEY, key), number(NFTA_CT_DREG, register.into())]),
        Place::Route(key) => other("rt", [number(NFTA_RT_KEY, key), number(NFTA_RT_DREG, register.into())]),
    }
}

fn store(field: Field, register: Register) -> Expressions {
    match place(field) {
        Place::Meta(key) => Expressions::Meta(vec![Meta::Key(key), Meta::SourceRegister(register)]),
        Place::Header { base, offset, length } => {
            let mut parts = vec![
                Payload::SourceRegister(register),
                Payload::Base(base),
                Payload::Offset(offset),
                Payload::Len(length),
            ];
            // A new address changes both checksums. Ports are only ever swapped, which changes neither.
            if base == NETWORK_HEADER {
                parts.push(Payload::CsumType(ChecksumType::Inet));
                parts.push(Payload::CsumOffset(IP_CHECKSUM_OFFSET));
                parts.push(Payload::CsumFlags(ChecksumFlags::L4PseudoHeader));
            }
            Expressions::Payload(parts)
        }
        Place::Connection(key) => other("ct", [number(NFTA_CT_KEY, key), number(NFTA_CT_SREG, register.into())]),
        // A route cannot be written, and the kernel refuses this.
        Place::Route(key) => other("rt", [number(NFTA_RT_KEY, key)]),
    }
}

/// The kernel only ever lowers the option.
fn store_mss() -> Expressions {
    let attributes = [
        number(NFTA_EXTHDR_OP, NFT_EXTHDR_OP_TCPOPT),
        DefaultNla::new(NFTA_EXTHDR_TYPE, vec![TCPOPT_MSS]),
        number(NFTA_EXTHDR_OFFSET, 2),
        number(NFTA_EXTHDR_LEN, 2),
        number(NFTA_EXTHDR_SREG, FIRST.into()),
    ];
    other("exthdr", attributes)
}

fn compare(operator: Operator, value: &[u8]) -> Expressions {
    Expressions::Cmp(vec![Cmp::SourceRegister(FIRST), Cmp::Op(operator), Cmp::Data(DataAttribute::Value(value.into()))])
}

fn and_xor(mask: &[u8], xor: &[u8]) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(FIRST),
        Bitwise::DestinationRegister(FIRST),
        Bitwise::Length(mask.len() as u32),
        Bitwise::Mask(DataAttribute::Value(mask.into())),
        Bitwise::Xor(DataAttribute::Value(xor.into())),
    ])
}

fn look_up(flags: u32) -> Expressions {
    Expressions::Lookup(vec![Lookup::Set(PEERS.into()), Lookup::SourceRegister(FIRST), Lookup::Flags(flags)])
}

fn constant(value: &[u8]) -> Expressions {
    let data = DataAttribute::Value(value.into());
    Expressions::Immediate(vec![Immediate::DestinationRegister(FIRST), Immediate::Data(data)])
}

fn verdict(code: u32) -> Expressions {
    let data = DataAttribute::Verdict(vec![VerdictAttribute::Code(Verdict::Other(code))]);
    Expressions::Immediate(vec![Immediate::DestinationRegister(Register::Verdict), Immediate::Data(data)])
}

/// An instruction for which the library has no type.
fn other(name: &str, attributes: impl Into<Vec<DefaultNla>>) -> Expressions {
    Expressions::Other { expression_type: name.into(), attributes: attributes.into() }
}

fn number(kind: u16, value: u32) -> DefaultNla {
    DefaultNla::new(kind, value.to_be_bytes().into())
}

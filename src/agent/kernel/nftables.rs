//! The agent's nftables table, by netlink. Each change is one transaction, so no packet sees half of it.

use std::{collections::BTreeSet, io, net::Ipv4Addr, os::fd::OwnedFd};

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    nftables::{
        ChainAttribute, ChainMessage, DataAttribute, Hook, HookNumber, InetHookNumber, ListAttribute, NfTablesMessage,
        RuleAttribute, RuleMessage, SetAttribute, SetElementAttribute, SetElementList, SetElementMessage, SetMessage,
        TableAttribute, TableMessage,
    },
    none::ControlMessage,
};
use rustix::io::Errno;

use super::{
    expressions::{self, PEERS},
    netlink::{self, allowing},
};
use crate::agent::plan::filter::{Chain, FilterRule};

const TABLE: &str = "sdewan";
const NFNL_SUBSYS_NFTABLES: u16 = 10;
/// How `nft` names the type `ipv4_addr . ipv4_addr`. The kernel only stores it.
const TWO_ADDRESSES: u32 = 7 << 6 | 7;
/// An attribute holds 64 KiB at most.
const ELEMENTS_PER_MESSAGE: usize = 1000;

fn message(inner: NfTablesMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::Inet, 0, 0), inner)
}

fn dump(socket: &OwnedFd, request: NfTablesMessage) -> io::Result<Vec<NfTablesMessage>> {
    let replies = netlink::dump(socket, message(request))?.into_iter().filter_map(|reply| match reply.inner {
        NetfilterMessageInner::NfTables(inner) => Some(inner),
        _ => None,
    });
    Ok(replies.collect())
}

fn commit(socket: &OwnedFd, changes: impl IntoIterator<Item = (NfTablesMessage, u16)>) -> io::Result<()> {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, NFNL_SUBSYS_NFTABLES);
    let control = |word: ControlMessage| [(NetfilterMessage::new(header.clone(), word), 0)];
    let changes = changes.into_iter().map(|(change, flags)| (message(change), flags));
    let batch = control(ControlMessage::BatchBegin).into_iter().chain(changes).chain(control(ControlMessage::BatchEnd));
    netlink::exchange(socket, batch).map(drop)
}

fn table() -> TableMessage {
    TableMessage { attributes: vec![TableAttribute::Name(TABLE.into())] }
}

fn all_rules() -> RuleMessage {
    RuleMessage { attributes: vec![RuleAttribute::Table(TABLE.into())] }
}

fn peers_message(elements: Option<SetElementList>) -> SetElementMessage {
    let set = [SetElementList::Table(TABLE.into()), SetElementList::Set(PEERS.into())];
    SetElementMessage { attributes: set.into_iter().chain(elements).collect() }
}

/// The comment of each of the table's rules, sorted, if the table is there.
pub fn digests(socket: &OwnedFd) -> io::Result<Option<Vec<String>>> {
    let is_ours = |reply: &NfTablesMessage| matches!(reply, NfTablesMessage::NewTable(it) if it.attributes.contains(&TableAttribute::Name(TABLE.into())));
    if !dump(socket, NfTablesMessage::GetTable(table()))?.iter().any(is_ours) {
        return Ok(None);
    }
    let mut digests = Vec::new();
    for reply in dump(socket, NfTablesMessage::GetRule(all_rules()))? {
        let NfTablesMessage::NewRule(rule) = reply else { continue };
        let comment = rule.attributes.iter().find_map(|attribute| match attribute {
            RuleAttribute::UserData(bytes) => bytes.get(2..)?.strip_suffix(&[0]),
            _ => None,
        });
        digests.push(String::from_utf8_lossy(comment.unwrap_or_default()).into_owned());
    }
    digests.sort();
    Ok(Some(digests))
}

pub fn peers(socket: &OwnedFd) -> io::Result<BTreeSet<Ipv4Addr>> {
    let mut peers = BTreeSet::new();
    for reply in allowing(&[Errno::NOENT], dump(socket, NfTablesMessage::GetSetElement(peers_message(None))))? {
        let NfTablesMessage::NewSetElement(message) = reply else { continue };
        for attribute in &message.attributes {
            let SetElementList::Elements(elements) = attribute else { continue };
            peers.extend(elements.iter().filter_map(decode_peer));
        }
    }
    Ok(peers)
}

fn decode_peer(element: &ListAttribute<SetElementAttribute>) -> Option<Ipv4Addr> {
    let ListAttribute::Element(parts) = element else { return None };
    parts.iter().find_map(|part| match part {
        SetElementAttribute::Key(DataAttribute::Value(key)) => key.first_chunk::<4>().copied().map(Ipv4Addr::from),
        _ => None,
    })
}

/// A peer's element is its address twice. nftables cannot compare two fields, but it can look the pair of them up.
fn encode_peers(peers: &[Ipv4Addr]) -> SetElementMessage {
    let element = |peer: &Ipv4Addr| {
        ListAttribute::Element(vec![SetElementAttribute::Key(DataAttribute::Value(peer.octets().repeat(2)))])
    };
    peers_message(Some(SetElementList::Elements(peers.iter().map(element).collect())))
}

pub fn edit_peers(socket: &OwnedFd, added: &[Ipv4Addr], removed: &[Ipv4Addr]) -> io::Result<()> {
    let add = |peers| (NfTablesMessage::NewSetElement(encode_peers(peers)), NLM_F_CREATE);
    let remove = |peers| (NfTablesMessage::DeleteSetElement(encode_peers(peers)), 0);
    commit(socket, added.chunks(ELEMENTS_PER_MESSAGE).map(add).chain(removed.chunks(ELEMENTS_PER_MESSAGE).map(remove)))
}

/// The chain's name, type, hook and priority. Fragments are joined at -400, and connections tracked at -200.
fn describe(chain: Chain) -> (&'static str, &'static str, InetHookNumber, i32) {
    match chain {
        Chain::Arriving => ("arriving", "filter", InetHookNumber::PreRouting, -450),
        Chain::Tracked => ("tracked", "filter", InetHookNumber::PreRouting, -140),
        Chain::Input => ("incoming", "filter", InetHookNumber::LocalIn, 1000),
        Chain::Forward => ("forwarded", "filter", InetHookNumber::Forward, -10),
        Chain::Reroute => ("reroute", "route", InetHookNumber::LocalOut, -140),
        Chain::Output => ("outgoing", "filter", InetHookNumber::LocalOut, 10),
    }
}

fn encode_chain(chain: Chain) -> NfTablesMessage {
    let (name, kind, hook, priority) = describe(chain);
    let attributes = vec![
        ChainAttribute::Table(TABLE.into()),
        ChainAttribute::Name(name.into()),
        ChainAttribute::Type(kind.into()),
        ChainAttribute::Hook(vec![Hook::Number(HookNumber::Inet(hook)), Hook::Priority(priority.cast_unsigned())]),
    ];
    NfTablesMessage::NewChain(ChainMessage { attributes })
}

fn encode_rule(rule: &FilterRule) -> NfTablesMessage {
    let digest = rule.digest();
    // As `nft` stores a comment: the type 0, a length, and the text with a closing zero.
    let comment = [&[0, digest.len() as u8 + 1], digest.as_bytes(), &[0]].concat();
    let attributes = vec![
        RuleAttribute::Table(TABLE.into()),
        RuleAttribute::Chain(describe(rule.chain).0.into()),
        RuleAttribute::Expressions(rule.steps.iter().flat_map(expressions::of).map(Into::into).collect()),
        RuleAttribute::UserData(comment),
    ];
    NfTablesMessage::NewRule(RuleMessage { attributes })
}

/// Makes whatever is missing of the table, its set and its chains, and replaces their rules. The peers stay.
pub fn write(socket: &OwnedFd, rules: &[FilterRule]) -> io::Result<()> {
    let set = vec![
        SetAttribute::Table(TABLE.into()),
        SetAttribute::Name(PEERS.into()),
        SetAttribute::KeyType(TWO_ADDRESSES),
        SetAttribute::KeyLen(8),
        SetAttribute::Id(1),
    ];
    let mut changes = vec![
        (NfTablesMessage::NewTable(table()), NLM_F_CREATE),
        (NfTablesMessage::DeleteRule(all_rules()), 0),
        (NfTablesMessage::NewSet(SetMessage { attributes: set }), NLM_F_CREATE),
    ];
    let chains: BTreeSet<_> = rules.iter().map(|rule| rule.chain).collect();
    changes.extend(chains.into_iter().map(|chain| (encode_chain(chain), NLM_F_CREATE)));
    changes.extend(rules.iter().map(|rule| (encode_rule(rule), NLM_F_CREATE | NLM_F_APPEND)));
    commit(socket, changes)
}

pub fn delete(socket: &OwnedFd) -> io::Result<()> {
    allowing(&[Errno::NOENT], commit(socket, [(NfTablesMessage::DeleteTable(table()), 0)]))
}

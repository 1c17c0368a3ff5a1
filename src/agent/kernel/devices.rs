//! Network devices and their addresses, by netlink.

use std::{io, net::IpAddr, os::fd::OwnedFd};

use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::{
    AddressFamily,
    RouteNetlinkMessage::{DelLink, GetAddress, GetLink, NewAddress, NewLink, SetLink},
    address::{AddressAttribute, AddressMessage, AddressScope},
    link::{AfSpecInet, AfSpecUnspec, InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage},
};
use rustix::io::Errno;

use super::netlink::{dump, exchange};
use crate::{
    agent::plan::{
        LOOSE,
        state::{Device, DeviceSettings},
    },
    api::node::LINK_DEVICE,
};

const IFLA_INET_CONF: u16 = 1;
const IPV4_DEVCONF_RP_FILTER: u16 = 8;
const IPV4_DEVCONF_ACCEPT_LOCAL: u16 = 23;

pub fn list(socket: &OwnedFd) -> io::Result<Vec<Device>> {
    let mut devices = Vec::new();
    for reply in dump(socket, GetLink(LinkMessage::default()))? {
        let NewLink(link) = reply else { continue };
        devices.push(decode(link));
    }
    let mut request = AddressMessage::default();
    request.header.family = AddressFamily::Inet;
    for reply in dump(socket, GetAddress(request))? {
        let NewAddress(message) = reply else { continue };
        let Some(device) = devices.iter_mut().find(|device| device.index == message.header.index) else { continue };
        device.addresses.extend(message.attributes.iter().filter_map(|attribute| match attribute {
            AddressAttribute::Local(IpAddr::V4(address)) => Some(*address),
            _ => None,
        }));
    }
    Ok(devices)
}

fn decode(link: LinkMessage) -> Device {
    let is_up = link.header.flags.contains(LinkFlags::Up);
    let mut device = Device { index: link.header.index, is_up, ..Device::default() };
    for attribute in link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => device.name = name,
            LinkAttribute::IfAlias(alias) => device.alias = alias,
            LinkAttribute::Mtu(mtu) => device.mtu = mtu,
            LinkAttribute::LinkInfo(parts) => device.port = parts.iter().find_map(gpe_port),
            LinkAttribute::AfSpecUnspec(families) => {
                for family in &families {
                    if let AfSpecUnspec::Inet(parts) = family
                        && let Some(AfSpecInet::DevConf(settings)) = parts.first()
                    {
                        device.rp_filter = settings.rp_filter.unsigned_abs();
                        device.accepts_local = settings.accept_local != 0;
                    }
                }
            }
            _ => {}
        }
    }
    device
}

fn gpe_port(info: &LinkInfo) -> Option<u16> {
    let LinkInfo::Data(InfoData::Vxlan(options)) = info else { return None };
    options.iter().find_map(|option| match option {
        InfoVxlan::Port(port) if options.contains(&InfoVxlan::Gpe) => Some(*port),
        _ => None,
    })
}

fn message(name: &str, attributes: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes.push(LinkAttribute::IfName(name.into()));
    message.attributes.extend(attributes);
    message
}

pub fn link_index(socket: &OwnedFd) -> io::Result<u32> {
    match exchange(socket, [(GetLink(message(LINK_DEVICE, [])), 0)])?.first() {
        Some(NewLink(link)) => Ok(link.header.index),
        _ => Err(Errno::NODEV.into()),
    }
}

/// With GPE the device carries bare IP packets, and needs no ARP. Each route names the peer.
pub fn create(socket: &OwnedFd, port: u16) -> io::Result<()> {
    let options =
        vec![InfoVxlan::CollectMetadata(true), InfoVxlan::Gpe, InfoVxlan::Learning(false), InfoVxlan::Port(port)];
    let info = vec![LinkInfo::Kind(InfoKind::Vxlan), LinkInfo::Data(InfoData::Vxlan(options))];
    let request = NewLink(message(LINK_DEVICE, [LinkAttribute::LinkInfo(info)]));
    exchange(socket, [(request, NLM_F_CREATE | NLM_F_EXCL)]).map(drop)
}

pub fn configure(socket: &OwnedFd, settings: DeviceSettings) -> io::Result<()> {
    set_ipv4_option(socket, LINK_DEVICE, IPV4_DEVCONF_ACCEPT_LOCAL, settings.accepts_local.into())?;
    set_rp_filter(socket, LINK_DEVICE, LOOSE)?;
    let mut address = AddressMessage::default();
    address.header.family = AddressFamily::Inet;
    address.header.prefix_len = 32;
    // The kernel never chooses an address of this scope as the source of a packet that leaves.
    address.header.scope = AddressScope::Host;
    address.header.index = link_index(socket)?;
    address.attributes.push(AddressAttribute::Local(settings.address.into()));
    exchange(socket, [(NewAddress(address), NLM_F_CREATE | NLM_F_REPLACE)]).map(drop)
}

pub fn set_alias(socket: &OwnedFd, alias: &str) -> io::Result<()> {
    exchange(socket, [(SetLink(message(LINK_DEVICE, [LinkAttribute::IfAlias(alias.into())])), 0)]).map(drop)
}

pub fn bring_up(socket: &OwnedFd, mtu: u32) -> io::Result<()> {
    let mut request = message(LINK_DEVICE, [LinkAttribute::Mtu(mtu)]);
    request.header.flags = LinkFlags::Up;
    request.header.change_mask = LinkFlags::Up;
    exchange(socket, [(SetLink(request), 0)]).map(drop)
}

pub fn bring_down(socket: &OwnedFd) -> io::Result<()> {
    let mut request = message(LINK_DEVICE, []);
    request.header.change_mask = LinkFlags::Up;
    exchange(socket, [(SetLink(request), 0)]).map(drop)
}

pub fn delete(socket: &OwnedFd) -> io::Result<()> {
    exchange(socket, [(DelLink(message(LINK_DEVICE, [])), 0)]).map(drop)
}

pub fn set_rp_filter(socket: &OwnedFd, device: &str, value: u32) -> io::Result<()> {
    set_ipv4_option(socket, device, IPV4_DEVCONF_RP_FILTER, value)
}

/// The library's own type for these options cannot set one to zero.
fn set_ipv4_option(socket: &OwnedFd, device: &str, option: u16, value: u32) -> io::Result<()> {
    let setting = DefaultNla::new(option, value.to_ne_bytes().into());
    let mut bytes = vec![0; setting.buffer_len()];
    setting.emit(&mut bytes);
    let ipv4 = AfSpecUnspec::Inet(vec![AfSpecInet::Other(DefaultNla::new(IFLA_INET_CONF | NLA_F_NESTED, bytes))]);
    exchange(socket, [(SetLink(message(device, [LinkAttribute::AfSpecUnspec(vec![ipv4])])), 0)]).map(drop)
}

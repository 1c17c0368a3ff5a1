//! The parts of a network namespace that a link consists of, as they should be and as they are.

use std::{collections::BTreeSet, net::Ipv4Addr};

use ipnet::Ipv4Net;

use super::filter::FilterRule;
use crate::api::node::{LINK_DEVICE, PortRange};

/// What VXLAN-GPE adds to a packet: the IP, UDP and VXLAN headers.
const OVERHEAD: u32 = 36;

/// A line of `ip rule`. A field that is `None` matches anything.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Rule {
    /// First, so that rules sort in the order in which they can be added: a jump's target, jumps, and then the rest.
    pub action: Action,
    pub priority: u32,
    pub to: Option<Ipv4Net>,
    pub ports: Option<PortRange>,
    /// A bit that the packet's mark must have.
    pub mark: Option<u32>,
    /// The device that the packet came in by, which is `lo` for the namespace's own packets.
    pub device: Option<String>,
    pub is_negated: bool,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Action {
    Nop,
    Goto(u32),
    Lookup(u32),
    Unreachable,
}

impl Rule {
    pub fn new(priority: u32, action: Action) -> Self {
        Self { action, priority, to: None, ports: None, mark: None, device: None, is_negated: false }
    }
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Route {
    pub table: u32,
    pub to: Ipv4Net,
    pub target: Target,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Target {
    /// Through the link to the peer, from the namespace's own address.
    Peer { peer: Ipv4Addr, source: Ipv4Addr },
    /// To the gateway for which the filter refuses packets. With no route at all, the pod could not answer a caller
    /// from a steered range either, since the kernel routes a reply before the filter marks it.
    Refused { source: Ipv4Addr },
    /// `unreachable`, behind the table's other route. It stays when the device goes, and takes that route with it.
    DeadEnd,
}

impl Route {
    /// Whether the kernel would put the one in the other's place.
    pub fn replaces(&self, other: &Self) -> bool {
        let place = |route: &Self| (route.table, route.to, route.target == Target::DeadEnd);
        place(self) == place(other)
    }
}

/// One end of the links, whole.
#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    pub port: u16,
    pub device: DeviceSettings,
    pub mtu: u32,
    /// A device whose strict reverse-path check would drop callers from a steered range.
    pub loosened: Option<String>,
    pub filter: Vec<FilterRule>,
    /// The only addresses from which tunnel packets are taken.
    pub peers: BTreeSet<Ipv4Addr>,
    pub routes: BTreeSet<Route>,
    pub rules: BTreeSet<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceSettings {
    /// A loose reverse-path check acts as a strict one on a device that has no address.
    pub address: Ipv4Addr,
    /// Whether packets may come in with one of the namespace's own addresses as their source.
    pub accepts_local: bool,
}

/// What the kernel holds. Of rules, routes and filters, it has the agent's alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observed {
    pub devices: Vec<Device>,
    /// `conf/all/rp_filter`. The larger of it and a device's own value counts.
    pub shared_rp_filter: u32,
    pub main_routes: Vec<MainRoute>,
    /// The digests of the filter's rules, sorted, if its table is there.
    pub filter: Option<Vec<String>>,
    pub peers: BTreeSet<Ipv4Addr>,
    pub routes: BTreeSet<Route>,
    pub rules: BTreeSet<Rule>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    pub index: u32,
    pub name: String,
    pub alias: String,
    pub mtu: u32,
    pub is_up: bool,
    pub addresses: Vec<Ipv4Addr>,
    pub rp_filter: u32,
    pub accepts_local: bool,
    /// The UDP port, if it is a VXLAN-GPE device.
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MainRoute {
    pub to: Ipv4Net,
    pub device: u32,
    pub mtu: Option<u32>,
}

impl Observed {
    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.name == name)
    }

    pub fn device_with(&self, address: Ipv4Addr) -> Option<&Device> {
        self.devices.iter().find(|device| device.addresses.contains(&address))
    }

    /// The device is made first and deleted last. Rules are there without it only if the kernel could not make it.
    pub fn has_link(&self) -> bool {
        self.device(LINK_DEVICE).is_some() || !self.rules.is_empty() || !self.routes.is_empty()
    }

    /// The largest packet that fits through the link to every peer. Cilium puts its overlay's MTU on the route, and
    /// leaves the device's larger.
    pub fn link_mtu(&self, own: &Device, peers: &BTreeSet<Ipv4Addr>) -> u32 {
        let mtu_to = |peer: &Ipv4Addr| {
            let route =
                self.main_routes.iter().filter(|it| it.to.contains(peer)).max_by_key(|it| it.to.prefix_len())?;
            route.mtu.or_else(|| Some(self.devices.iter().find(|it| it.index == route.device)?.mtu))
        };
        peers.iter().filter_map(mtu_to).fold(own.mtu, u32::min).saturating_sub(OVERHEAD)
    }
}

//! What each end of a link should be, and the changes that lead there from what the kernel holds. No I/O and no clock.
//!
//! No plan is stored, so an agent that is stopped half way loses nothing: the next one plans from the kernel.

pub mod filter;
pub mod pod;
pub mod replica;
pub mod state;
#[cfg(test)]
mod tests;

use std::net::Ipv4Addr;

use filter::FilterRule;
use state::{Action, Device, DeviceSettings, Observed, Route, Rule, Target, Wanted};

use crate::api::node::LINK_DEVICE;

/// The device's address in a replica, and the source of its ICMP errors and of the probes that it returns.
pub const REPLICA_SIDE: Ipv4Addr = Ipv4Addr::new(169, 254, 94, 1);
/// The device's address in a pod. No packet carries it.
const POD_SIDE: Ipv4Addr = Ipv4Addr::new(169, 254, 94, 2);
/// The next hop of a link that has no replica. Nothing has this address.
pub const REFUSING_GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 94, 3);
/// A probe is a UDP datagram through the link to this port of the replica's address.
pub const ECHO_PORT: u16 = 7;

// Bits of packets' and connections' marks, clear of those that Istio, kube-proxy and mwan3 use.
/// A reply to a caller that came in by one of the pod's own devices.
const OWN_MARK: u32 = 1 << 28;
/// A packet that must go by a link, whatever its port.
const LINK_MARK: u32 = 1 << 29;

const STRICT: u32 = 1;
pub const LOOSE: u32 = 2;

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// It starts out down, and so takes no packet.
    CreateDevice {
        port: u16,
    },
    ConfigureDevice(DeviceSettings),
    SetAlias(String),
    BringUp {
        mtu: u32,
    },
    BringDown,
    DeleteDevice,
    SetRpFilter {
        device: String,
        value: u32,
    },
    /// Replaces all the filter's rules at once.
    WriteFilter(Vec<FilterRule>),
    EditPeers {
        added: Vec<Ipv4Addr>,
        removed: Vec<Ipv4Addr>,
    },
    DeleteFilter,
    /// Adds a route, or replaces the one in its place.
    PutRoute(Route),
    DeleteRoute(Route),
    AddRule(Rule),
    DeleteRule(Rule),
}

impl Change {
    /// Whether it is still made after an earlier change has failed. Traffic is then dropped, and does not leak.
    pub fn prevents_leaks(&self) -> bool {
        matches!(self, Self::AddRule(_) | Self::PutRoute(Route { target: Target::DeadEnd, .. }))
    }
}

/// The changes, in an order in which no packet goes a way that is neither the old one nor the new.
pub fn changes(wanted: &Wanted, observed: &Observed) -> Vec<Change> {
    let existing = observed.device(LINK_DEVICE);
    let kept = existing.filter(|device| device.port == Some(wanted.port));
    let mut changes = Vec::new();
    if kept.is_none() {
        changes.extend(existing.map(|_| Change::DeleteDevice));
        changes.push(Change::CreateDevice { port: wanted.port });
    }
    changes.extend(loosening(wanted, observed, kept));
    changes.extend(filtering(wanted, observed));
    if !kept.is_some_and(|device| has_settings(device, wanted.device)) {
        changes.push(Change::ConfigureDevice(wanted.device));
    }
    if !kept.is_some_and(|device| device.is_up && device.mtu == wanted.mtu) {
        changes.push(Change::BringUp { mtu: wanted.mtu });
    }

    let missing_rules = wanted.rules.difference(&observed.rules).cloned();
    let (jumps, lookups): (Vec<_>, Vec<_>) =
        missing_rules.partition(|rule| matches!(rule.action, Action::Nop | Action::Goto(_)));
    let is_there =
        |route: &Route| observed.routes.contains(route) && (kept.is_some() || route.target == Target::DeadEnd);
    changes.extend(jumps.into_iter().map(Change::AddRule));
    changes.extend(wanted.routes.iter().filter(|route| !is_there(route)).copied().map(Change::PutRoute));
    changes.extend(lookups.into_iter().map(Change::AddRule));

    let spare_rules = observed.rules.iter().rev().filter(|rule| !wanted.rules.contains(rule));
    changes.extend(spare_rules.cloned().map(Change::DeleteRule));
    let spare_routes = observed.routes.difference(&wanted.routes);
    let spare_routes = spare_routes.filter(|spare| !wanted.routes.iter().any(|route| route.replaces(spare)));
    changes.extend(spare_routes.copied().map(Change::DeleteRoute));
    changes
}

/// The changes that leave the namespace as it was before it had a link.
pub fn release(observed: &Observed) -> Vec<Change> {
    let device = observed.device(LINK_DEVICE);
    let mut changes: Vec<_> = observed.rules.iter().rev().cloned().map(Change::DeleteRule).collect();
    // The filter keeps strangers out for as long as the device listens. Routes by the device go when it goes down.
    changes.extend(device.map(|_| Change::BringDown));
    changes.extend(observed.routes.iter().filter(|it| it.target == Target::DeadEnd).copied().map(Change::DeleteRoute));
    changes.extend(observed.filter.as_ref().map(|_| Change::DeleteFilter));
    let former = device.and_then(|device| former_rp_filter(&device.alias));
    let former = former.filter(|(name, _)| observed.device(name).is_some());
    changes.extend(former.map(|(name, value)| Change::SetRpFilter { device: name.into(), value }));
    changes.extend(device.map(|_| Change::DeleteDevice));
    changes
}

/// Whether the wanted traffic can only enter a link or be dropped.
pub fn is_guarded(wanted: &Wanted, observed: &Observed) -> bool {
    let mut dead_ends = wanted.routes.iter().filter(|route| route.target == Target::DeadEnd);
    wanted.rules.is_subset(&observed.rules) && dead_ends.all(|route| observed.routes.contains(route))
}

fn has_settings(device: &Device, settings: DeviceSettings) -> bool {
    device.addresses.contains(&settings.address)
        && device.rp_filter == LOOSE
        && (device.accepts_local || !settings.accepts_local)
}

fn filtering(wanted: &Wanted, observed: &Observed) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut digests: Vec<_> = wanted.filter.iter().map(FilterRule::digest).collect();
    digests.sort();
    if observed.filter.as_ref() != Some(&digests) {
        changes.push(Change::WriteFilter(wanted.filter.clone()));
    }
    if wanted.peers != observed.peers {
        changes.push(Change::EditPeers {
            added: wanted.peers.difference(&observed.peers).copied().collect(),
            removed: observed.peers.difference(&wanted.peers).copied().collect(),
        });
    }
    changes
}

/// The value to put back is first written into the link device's alias, where a later agent finds it.
fn loosening(wanted: &Wanted, observed: &Observed, kept: Option<&Device>) -> Vec<Change> {
    let own = wanted.loosened.as_ref().and_then(|name| observed.device(name));
    let strict = own.filter(|device| device.rp_filter.max(observed.shared_rp_filter) == STRICT);
    let stored = observed.device(LINK_DEVICE).map(|device| device.alias.clone()).filter(|alias| !alias.is_empty());
    let alias = stored.or_else(|| strict.map(|device| format!("{}.rp_filter={}", device.name, device.rp_filter)));
    let store = alias.filter(|alias| kept.is_none_or(|device| device.alias != *alias)).map(Change::SetAlias);
    let loosen = strict.map(|device| Change::SetRpFilter { device: device.name.clone(), value: LOOSE });
    store.into_iter().chain(loosen).collect()
}

fn former_rp_filter(alias: &str) -> Option<(&str, u32)> {
    let (device, value) = alias.split_once(".rp_filter=")?;
    Some((device, value.parse().ok()?))
}

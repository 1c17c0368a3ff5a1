//! Reads and changes one pod's network namespace. All but `Notices` blocks, for as long as the kernel takes.

mod devices;
mod expressions;
mod namespaces;
mod netlink;
mod nftables;
mod notices;
mod routing;

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    net::{Ipv4Addr, UdpSocket},
    os::{fd::OwnedFd, unix::fs::FileExt},
};

use namespaces::Namespace;
pub use notices::Notices;
use rustix::{io::Errno, net::sockopt};

use super::plan::{
    Change,
    state::{Observed, Rule},
};
use crate::api::node::{LINK_DEVICE, LinkFault, LinkFaultReason};

/// Sockets that were opened inside a pod's namespace, and work on it from any thread.
pub struct Kernel {
    routing: OwnedFd,
    filter: OwnedFd,
    /// `conf/all/rp_filter`, as it was opened there.
    shared_rp_filter: File,
    pub notices: Notices,
    /// For probes. A replica needs none.
    pub probes: Option<tokio::net::UdpSocket>,
}

/// The uids of the pods on this node that hold any part of a link.
pub fn linked_pods() -> Result<BTreeSet<String>, LinkFault> {
    let all = namespaces::find(|_| true).map_err(|error| fault("read the node's processes", &error))?;
    let linked = all.into_iter().filter(|namespace| look_into(namespace).is_ok_and(|it| it.has_link()));
    Ok(linked.map(|namespace| namespace.pod_uid).collect())
}

/// The agent's rules in the caller's own namespace.
pub fn own_rules() -> io::Result<BTreeSet<Rule>> {
    routing::rules(&netlink::open(None, 0)?)
}

/// Leaves nftables alone, since asking would load it into a namespace that may never need it.
fn look_into(namespace: &Namespace) -> io::Result<Observed> {
    observe_routing(&namespace.enter(|| netlink::open(None, 0))?)
}

fn observe_routing(socket: &OwnedFd) -> io::Result<Observed> {
    let (routes, main_routes) = routing::routes(socket)?;
    Ok(Observed {
        devices: devices::list(socket)?,
        rules: routing::rules(socket)?,
        routes,
        main_routes,
        ..Observed::default()
    })
}

impl Kernel {
    /// The first of the pod's namespaces that passes the test, if any does. It must be called in a tokio runtime.
    pub fn open(uid: &str, sends_probes: bool, test: impl Fn(&Observed) -> bool) -> Result<Option<Self>, LinkFault> {
        let runtime = tokio::runtime::Handle::current();
        let open_sockets = || {
            let _runtime = runtime.enter();
            Ok(Self {
                routing: netlink::open(None, 0)?,
                filter: netlink::open(Some(rustix::net::netlink::NETFILTER), 0)?,
                shared_rp_filter: File::open("/proc/sys/net/ipv4/conf/all/rp_filter")?,
                notices: Notices::open()?,
                probes: sends_probes.then(probe_socket).transpose()?,
            })
        };
        let candidates =
            namespaces::find(|it| it == uid).map_err(|error| fault("read the node's processes", &error))?;
        for namespace in candidates {
            let opened =
                look_into(&namespace).and_then(|it| test(&it).then(|| namespace.enter(open_sockets)).transpose());
            match opened {
                Ok(Some(kernel)) => return Ok(Some(kernel)),
                Ok(None) => {}
                // Its process has just ended.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(fault("enter the pod's network namespace", &error)),
            }
        }
        Ok(None)
    }

    pub fn observe(&self) -> Result<Observed, LinkFault> {
        let reading_routes = |error| fault("read the pod's devices and routes", &error);
        let mut observed = observe_routing(&self.routing).map_err(reading_routes)?;
        let mut digit = [b'0'];
        self.shared_rp_filter.read_at(&mut digit, 0).map_err(reading_routes)?;
        observed.shared_rp_filter = digit[0].saturating_sub(b'0').into();

        let reading_filter = |error| filter_fault("read the pod's nftables", &error);
        observed.filter = nftables::digests(&self.filter).map_err(reading_filter)?;
        if observed.filter.is_some() {
            observed.peers = nftables::peers(&self.filter).map_err(reading_filter)?;
        }
        Ok(observed)
    }

    pub fn make(&self, change: &Change) -> Result<(), LinkFault> {
        let socket = &self.routing;
        let on_device = |verb, outcome: io::Result<()>| {
            outcome.map_err(|error| fault(&format!("{verb} the VXLAN device {LINK_DEVICE}"), &error))
        };
        let on_routing = |what, outcome: io::Result<()>| outcome.map_err(|error| fault(what, &error));
        let on_filter = |outcome: io::Result<()>| outcome.map_err(|error| filter_fault("write nftables", &error));
        match change {
            Change::CreateDevice { port } => on_device("create", devices::create(socket, *port)),
            Change::ConfigureDevice(settings) => on_device("configure", devices::configure(socket, *settings)),
            Change::SetAlias(alias) => on_device("configure", devices::set_alias(socket, alias)),
            Change::BringUp { mtu } => on_device("bring up", devices::bring_up(socket, *mtu)),
            Change::BringDown => on_device("bring down", devices::bring_down(socket)),
            Change::DeleteDevice => on_device("delete", devices::delete(socket)),
            Change::SetRpFilter { device, value } => {
                on_routing("set the reverse-path check", devices::set_rp_filter(socket, device, *value))
            }
            Change::WriteFilter(rules) => on_filter(nftables::write(&self.filter, rules)),
            Change::EditPeers { added, removed } => on_filter(nftables::edit_peers(&self.filter, added, removed)),
            Change::DeleteFilter => on_filter(nftables::delete(&self.filter)),
            Change::PutRoute(route) => {
                on_routing("add a route", routing::put_route(socket, route, || devices::link_index(socket)))
            }
            Change::DeleteRoute(route) => on_routing("delete a route", routing::delete_route(socket, route)),
            Change::AddRule(rule) => on_routing("add a routing rule", routing::add_rule(socket, rule)),
            Change::DeleteRule(rule) => on_routing("delete a routing rule", routing::delete_rule(socket, rule)),
        }
    }
}

fn probe_socket() -> io::Result<tokio::net::UdpSocket> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    // A probe is never fragmented, whatever MTU the kernel has learned.
    sockopt::set_ip_mtu_discover(&socket, sockopt::Ipv4PathMtuDiscovery::PROBE)?;
    socket.set_nonblocking(true)?;
    tokio::net::UdpSocket::from_std(socket)
}

fn fault(attempt: &str, error: &io::Error) -> LinkFault {
    let reason = match Errno::from_io_error(error) {
        Some(Errno::PERM | Errno::ACCESS) => LinkFaultReason::Forbidden,
        Some(Errno::OPNOTSUPP | Errno::AFNOSUPPORT | Errno::PROTONOSUPPORT) => LinkFaultReason::Unsupported,
        Some(Errno::ADDRINUSE) => LinkFaultReason::PortInUse,
        _ => LinkFaultReason::Failed,
    };
    LinkFault { reason, detail: format!("cannot {attempt}: {error}") }
}

/// The kernel says "no such file" for a part of nftables that it lacks, and "invalid" if it has none at all.
fn filter_fault(attempt: &str, error: &io::Error) -> LinkFault {
    match Errno::from_io_error(error) {
        Some(Errno::NOENT | Errno::INVAL) => {
            LinkFault { reason: LinkFaultReason::Unsupported, ..fault(attempt, error) }
        }
        _ => fault(attempt, error),
    }
}

//! Word from a namespace's kernel that a part of the link may have been taken away.

use std::io;

use rustix::{io::Errno, net::netlink::NETFILTER};
use tokio::net::UnixDatagram;

use super::netlink;

/// Devices, and IPv4's addresses, routes, rules and settings.
const ROUTING_GROUPS: [u32; 5] = [1, 5, 7, 8, 24];
const NFNLGRP_NFTABLES: u32 = 7;
/// The controller has the CNF add these all the time, and they take nothing away.
const RTM_NEWROUTE: u16 = 24;
const RTM_NEWRULE: u16 = 32;

/// These are netlink sockets. tokio has no type for those, and this one receives from any datagram socket.
pub struct Notices([UnixDatagram; 2]);

impl Notices {
    /// In the current thread's namespace, and the current runtime.
    pub(super) fn open() -> io::Result<Self> {
        let bit = |group: u32| 1 << (group - 1);
        let routing = netlink::open(None, ROUTING_GROUPS.into_iter().map(bit).sum())?;
        let filter = netlink::open(Some(NETFILTER), bit(NFNLGRP_NFTABLES))?;
        Ok(Self([UnixDatagram::from_std(routing.into())?, UnixDatagram::from_std(filter.into())?]))
    }

    /// Waits for a change that matters, and forgets all that have been told so far.
    pub async fn changed(&self) {
        let [routing, filter] = &self.0;
        loop {
            tokio::select! {
                _ = routing.readable() => {}
                _ = filter.readable() => {}
            }
            if drain(routing) | drain(filter) {
                return;
            }
        }
    }
}

/// Whether any of the waiting notices matters. Only each one's type is read, and the rest is discarded.
fn drain(socket: &UnixDatagram) -> bool {
    let mut matters = false;
    let mut header = [0; 6];
    loop {
        match socket.try_recv(&mut header) {
            Ok(_) => matters |= ![RTM_NEWROUTE, RTM_NEWRULE].contains(&u16::from_ne_bytes([header[4], header[5]])),
            // Notices were lost.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOBUFS) => matters = true,
            Err(_) => return matters,
        }
    }
}

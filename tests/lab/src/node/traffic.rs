//! Real packets, and the way that each took.
//!
//! The node routes [`FAR`] to the CNF's pod. Each of the CNF's routing tables leads to a far end of its own, which is a
//! network namespace on the pods' bridge that takes every packet and writes it down.

use std::{
    fs,
    net::Ipv4Addr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use super::Node;
use crate::cnf::{MAIN_TABLE, WAN_TABLE};

pub const FAR: &str = "203.0.113.0/24";
pub const PORT: u16 = 9;
pub const SECOND_UPLINK: u32 = 2;
/// Each table, and the address of its far end.
pub const FAR_ENDS: [(u32, Ipv4Addr); 3] = [
    (WAN_TABLE, Ipv4Addr::new(10, 244, 0, 251)),
    (SECOND_UPLINK, Ipv4Addr::new(10, 244, 0, 252)),
    (MAIN_TABLE, Ipv4Addr::new(10, 244, 0, 253)),
];
const LOG: &str = "/var/log/packets";

#[derive(Clone, Debug)]
pub struct Packet {
    /// The CNF's table that it left by.
    pub table: u32,
    pub pod: String,
    pub destination: Ipv4Addr,
    /// Counts from 0 for each pod and destination.
    pub number: u32,
    pub sent: Duration,
}

/// Pods share the machine's clock.
pub fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap()
}

impl Node {
    pub(super) fn start_far_ends(&self, lab_pod: &str) {
        for (table, address) in FAR_ENDS {
            self.shell(&format!(
                "ip netns add far{table}
                ip link add far{table} master cni0 up type veth peer name eth0 netns far{table}
                ip -n far{table} link set lo up
                ip -n far{table} link set eth0 up
                ip -n far{table} address add {address}/24 dev eth0
                ip -n far{table} route add local {FAR} dev lo
                ip netns exec far{table} '{lab_pod}' receive {table} >>{LOG} 2>/dev/null </dev/null &"
            ));
        }
    }

    pub fn forget_packets(&self) {
        fs::write(self.inside(LOG), "").unwrap();
    }

    /// Those that have arrived from pods whose names start so.
    pub fn packets(&self, pods: &str) -> Vec<Packet> {
        let parse = |line: &str| {
            let line = line.strip_suffix('\n').filter(|line| line.split_once(' ').unwrap().1.starts_with(pods))?;
            let [table, pod, destination, number, sent] = line.split(' ').collect::<Vec<_>>().try_into().unwrap();
            Some(Packet {
                table: table.parse().unwrap(),
                pod: pod.into(),
                destination: destination.parse().unwrap(),
                number: number.parse().unwrap(),
                sent: Duration::from_micros(sent.parse().unwrap()),
            })
        };
        fs::read_to_string(self.inside(LOG)).unwrap().split_inclusive('\n').filter_map(parse).collect()
    }
}

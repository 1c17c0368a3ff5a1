//! A way out: a network namespace behind a device, which holds the far ranges and says what reaches it.
//!
//! It greets each TCP connection with its name and the caller's address, and then echoes. It writes down each datagram.

use std::{
    fs::{self, File},
    io::{self, Write},
    net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket},
    path::Path,
    process::Command,
    thread,
};

use super::Inside;
use crate::tools;

pub const RANGES: [&str; 2] = ["10.20.0.0/16", "203.0.113.0/24"];
pub const ECHO_PORTS: [u16; 3] = [7, 5432, 65535];
/// TCP to this port is greeted, and then only read.
pub const DISCARD_PORT: u16 = 9;

#[derive(Clone, Copy)]
pub struct FarEnd {
    pub name: &'static str,
    pub device: &'static str,
    subnet: [u8; 3],
}

/// Where a replica's table 40 leads.
pub const WAN: FarEnd = FarEnd { name: "wan", device: "net1", subnet: [198, 51, 100] };
/// Where a replica's `main` leads.
pub const MAIN: FarEnd = FarEnd { name: "main", device: "net2", subnet: [198, 18, 0] };
/// Where a node's default route leads.
pub const OUTSIDE: FarEnd = FarEnd { name: "node", device: "out0", subnet: [198, 18, 1] };

impl FarEnd {
    pub fn gateway(self) -> Ipv4Addr {
        Ipv4Addr::new(self.subnet[0], self.subnet[1], self.subnet[2], 1)
    }

    /// The address of the device, on the replica or the node.
    pub fn near_address(self) -> Ipv4Addr {
        Ipv4Addr::new(self.subnet[0], self.subnet[1], self.subnet[2], 2)
    }

    /// As the replica or the node knows it.
    pub fn namespace(self) -> String {
        format!("/run/netns/far-{}", self.name)
    }
}

pub fn ip(words: &str) {
    tools::run(Command::new("ip").args(words.split(' ')));
}

/// Makes the far end beside the caller's namespace, and serves it on threads.
pub fn start(far_end: FarEnd, log: &Path) {
    let (device, namespace) = (far_end.device, format!("far-{}", far_end.name));
    fs::create_dir_all("/run/netns").unwrap();
    // A restarted container may find the last one's device.
    let _ = Command::new("ip").args(["link", "delete", device]).output();
    ip(&format!("netns add {namespace}"));
    ip(&format!("link add {device} up type veth peer name near netns {namespace}"));
    ip(&format!("address add {}/24 dev {device}", far_end.near_address()));
    Inside::at(far_end.namespace()).run(|| {
        ip("link set lo up");
        ip("link set near up");
        ip(&format!("address add {}/24 dev near", far_end.gateway()));
        ip(&format!("route add default via {}", far_end.near_address()));
        for range in RANGES {
            ip(&format!("route add local {range} dev lo"));
        }
        for port in ECHO_PORTS.into_iter().chain([DISCARD_PORT]) {
            let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).unwrap();
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    thread::spawn(move || greet(far_end, &stream, port != DISCARD_PORT));
                }
            });
            let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).unwrap();
            let log = File::options().create(true).append(true).open(log).unwrap();
            thread::spawn(move || write_down(far_end, &socket, log));
        }
    });
}

/// Gives a node its default route, and serves that for ever.
pub fn run_outside(log: &Path) {
    start(OUTSIDE, log);
    ip(&format!("route add default via {}", OUTSIDE.gateway()));
    loop {
        thread::park();
    }
}

fn greet(far_end: FarEnd, mut stream: &TcpStream, echoes: bool) -> io::Result<()> {
    stream.write_all(format!("{} {}\n", far_end.name, stream.peer_addr()?.ip()).as_bytes())?;
    let mut buffer = vec![0; 256 * 1024];
    loop {
        match io::Read::read(&mut stream, &mut buffer)? {
            0 => return Ok(()),
            length if echoes => stream.write_all(&buffer[..length])?,
            _ => {}
        }
    }
}

fn write_down(far_end: FarEnd, socket: &UdpSocket, mut log: File) {
    let mut datagram = [0; 100];
    loop {
        let (length, from) = socket.recv_from(&mut datagram).unwrap();
        let text = String::from_utf8_lossy(&datagram[..length]);
        // One write, since the far ends share a file.
        log.write_all(format!("{} {} {}\n", text.trim(), far_end.name, from.ip()).as_bytes()).unwrap();
    }
}

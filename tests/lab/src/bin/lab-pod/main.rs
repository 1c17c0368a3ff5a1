//! What runs in the node's pods and far ends.

mod cnf;
mod fault;
mod router;

use std::{
    io::Write,
    net::{Ipv4Addr, UdpSocket},
    path::Path,
    time::Duration,
};

use lab::node::{
    far_end,
    traffic::{PORT, now},
};

fn send(pod: &str, count: u32, destinations: &[&str]) {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).unwrap();
    for number in 0..count {
        for destination in destinations {
            let (address, packet) = (
                destination.parse::<Ipv4Addr>().unwrap(),
                format!("{pod} {destination} {number} {}", now().as_micros()),
            );
            // An attached pod's own kernel refuses the packet while its link has no replica.
            let _ = socket.send_to(packet.as_bytes(), (address, PORT));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn receive(table: &str) {
    let (socket, mut packet) = (UdpSocket::bind((Ipv4Addr::UNSPECIFIED, PORT)).unwrap(), [0; 512]);
    loop {
        let length = socket.recv(&mut packet).unwrap();
        // One write, since the far ends share a file.
        std::io::stdout().write_all(&[table.as_bytes(), b" ", &packet[..length], b"\n"].concat()).unwrap();
    }
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["send", pod, count, ref destinations @ ..] => send(pod, count.parse().unwrap(), destinations),
        ["receive", table] => receive(table),
        ["cnf", secret] => cnf::run(Path::new(secret)),
        ["router", secret, log] => router::run(Path::new(secret), Path::new(log)),
        ["outside", log] => far_end::run_outside(Path::new(log)),
        ["fault", ref words @ ..] => fault::cause(words),
        _ => {
            panic!(
                "usage: lab-pod send POD COUNT [DESTINATION...] | receive TABLE | cnf SECRET_FOLDER | fault WORD... \
                 | router SECRET_FOLDER LOG | outside LOG"
            )
        }
    }
}

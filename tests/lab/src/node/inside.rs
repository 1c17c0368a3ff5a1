//! A test's way into a network namespace of the lab's: a pod's, a far end's or a node's.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpStream, UdpSocket},
    os::fd::AsFd,
    path::Path,
    sync::Arc,
    thread,
    time::Duration,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{Program, until_it};

const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Debug)]
pub struct Inside(Arc<File>);

/// What came of a TCP call.
#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// The far end's name, and the caller's address as it saw it.
    From(String, Ipv4Addr),
    /// A reset or an ICMP error ended it.
    Refused,
    Silence,
}

impl Inside {
    pub fn at(path: impl AsRef<Path>) -> Self {
        Self::try_at(path).unwrap()
    }

    pub(super) fn try_at(path: impl AsRef<Path>) -> io::Result<Self> {
        File::open(path).map(|file| Self(Arc::new(file)))
    }

    /// The sockets that `work` opens, and the programs that it starts, are the namespace's.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.try_run(work).unwrap()
    }

    pub(super) fn try_run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        let inside = || {
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?;
            Ok(work())
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    /// With the machine's programs and files.
    pub fn shell(&self, script: &str) -> String {
        self.run(|| Program::new("sh").run(&["-ec", script])).succeeds()
    }

    /// Port 0 is any.
    pub fn udp(&self, port: u16) -> UdpSocket {
        let socket = self.run(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))).unwrap();
        socket.set_read_timeout(Some(TRANSFER_TIMEOUT)).unwrap();
        socket
    }

    pub fn connect(&self, to: Ipv4Addr, port: u16) -> io::Result<TcpStream> {
        let stream = self.run(|| TcpStream::connect_timeout(&(to, port).into(), CALL_TIMEOUT))?;
        stream.set_read_timeout(Some(TRANSFER_TIMEOUT))?;
        stream.set_write_timeout(Some(TRANSFER_TIMEOUT))?;
        Ok(stream)
    }

    /// Calls a far end.
    pub fn call(&self, to: Ipv4Addr, port: u16) -> Answer {
        match self.connect(to, port).and_then(|stream| greeting(&stream)) {
            Ok(answer) => answer,
            Err(error) if [io::ErrorKind::TimedOut, io::ErrorKind::WouldBlock].contains(&error.kind()) => {
                Answer::Silence
            }
            Err(_) => Answer::Refused,
        }
    }

    /// Waits until calls are answered by the far end of this name.
    #[track_caller]
    pub fn goes(&self, way: &str, to: Ipv4Addr, port: u16) {
        let is_that_way = |answer: &Answer| matches!(answer, Answer::From(name, _) if name == way);
        until_it(&format!("calls to {to}:{port} go to {way}"), || self.call(to, port), is_that_way);
    }

    /// Sends enough to a far end to fill many packets, and reads it all back.
    pub fn transfer(&self, to: Ipv4Addr, port: u16) -> io::Result<()> {
        let mut stream = self.connect(to, port)?;
        greeting(&stream)?;
        let sent: Vec<_> = (0..50_000).map(|_| fastrand::u8(..)).collect();
        stream.write_all(&sent)?;
        let mut echoed = vec![0; sent.len()];
        stream.read_exact(&mut echoed)?;
        assert!(echoed == sent, "the echo differs");
        Ok(())
    }

    /// All that the agent may change, to compare before and after.
    pub fn settings(&self) -> String {
        self.shell(
            "ip rule; ip -4 route show table all; ip -brief link; ip -4 -brief address; nft list tables
            grep -r . /proc/sys/net/ipv4/conf/*/rp_filter /proc/sys/net/ipv4/conf/*/accept_local",
        )
    }
}

fn greeting(mut stream: &TcpStream) -> io::Result<Answer> {
    let mut line = Vec::new();
    while line.last() != Some(&b'\n') {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        line.extend(byte);
    }
    let line = String::from_utf8(line).unwrap();
    let (name, source) = line.trim().split_once(' ').unwrap();
    Ok(Answer::From(name.into(), source.parse().unwrap()))
}

//! Datagrams that a pod sends without a pause, and where each came out.

use std::{
    fs,
    net::{Ipv4Addr, UdpSocket},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{BRANCH, Pod, TwoNodes, far_end::WAN};
use crate::until;

const PAUSE: Duration = Duration::from_millis(10);

/// It sends to the branch on one socket that stays open, and on a new one each time.
pub struct Flow {
    tag: String,
    source: Ipv4Addr,
    log: PathBuf,
    sent: Arc<AtomicUsize>,
    stops: Arc<AtomicBool>,
    /// Returns when each datagram was sent.
    sender: Option<JoinHandle<Vec<Instant>>>,
}

#[derive(Debug)]
pub struct Tally {
    pub sent: usize,
    pub arrived: usize,
    /// The far end and source of each datagram that came out anywhere but in the WAN, from the pod's address.
    pub strays: Vec<String>,
    /// From the first lost datagram to the next that arrived, summed over all the losses.
    pub time_lost: Duration,
}

impl Flow {
    pub fn start(nodes: &TwoNodes, pod: &Pod) -> Self {
        let tag = format!("{:08x}-", fastrand::u32(..));
        let (sent, stops) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
        let (inside, prefix, count, is_stopped) = (pod.inside.clone(), tag.clone(), sent.clone(), stops.clone());
        let send = move || {
            let open = || UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).unwrap();
            let old = open();
            let mut times = Vec::new();
            while !is_stopped.load(Ordering::Relaxed) {
                for socket in [&old, &open()] {
                    // A datagram that the pod's own kernel refuses is lost like any other.
                    let _ = socket.send_to(format!("{prefix}{}", times.len()).as_bytes(), (BRANCH, 7));
                    times.push(Instant::now());
                }
                count.store(times.len(), Ordering::Relaxed);
                thread::sleep(PAUSE);
            }
            times
        };
        let sender = Some(thread::spawn(move || inside.run(send)));
        Self { tag, source: pod.address, log: nodes.packet_log(), sent, stops, sender }
    }

    /// The number of each datagram that has arrived, and its far end and source.
    fn arrivals(&self) -> Vec<(usize, String)> {
        let parse = |line: &str| {
            let (number, way) = line.strip_prefix(&self.tag)?.strip_suffix('\n')?.split_once(' ')?;
            Some((number.parse().unwrap(), way.to_owned()))
        };
        fs::read_to_string(&self.log).unwrap().split_inclusive('\n').filter_map(parse).collect()
    }

    /// Waits until it has sent for a while longer.
    pub fn sends_more(&self) {
        let start = self.sent.load(Ordering::Relaxed);
        until("the flow goes on", || self.sent.load(Ordering::Relaxed) > start + 40);
    }

    /// Waits until a datagram that is sent from now on has come out somewhere.
    #[track_caller]
    pub fn arrives(&self) {
        let start = self.sent.load(Ordering::Relaxed);
        until("the flow arrives", || self.arrivals().iter().any(|(number, _)| *number > start));
    }

    pub fn stop(mut self) -> Tally {
        self.stops.store(true, Ordering::Relaxed);
        let times = self.sender.take().unwrap().join().unwrap();
        let mut arrivals = self.arrivals();
        arrivals.sort();
        let gaps = arrivals.windows(2).map(|pair| (pair[0].0 + 1, pair[1].0)).filter(|(lost, next)| lost < next);
        let time_lost = gaps.map(|(lost, next)| times[next] - times[lost]).sum();
        let right_way = format!("{} {}", WAN.name, self.source);
        let arrived = arrivals.len();
        let strays = arrivals.into_iter().map(|(_, way)| way).filter(|way| *way != right_way).collect();
        Tally { sent: times.len(), arrived, strays, time_lost }
    }

    /// Waits until it arrives again, and asserts that nothing ever went the wrong way.
    #[track_caller]
    pub fn never_leaked(self) -> Tally {
        self.arrives();
        let tally = self.stop();
        assert!(tally.strays.is_empty(), "{tally:?}");
        tally
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.stops.store(true, Ordering::Relaxed);
    }
}

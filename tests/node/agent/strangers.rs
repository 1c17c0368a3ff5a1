//! Tunnel packets that neither end may take. Each case ends with one that is taken, which shows that the packets are
//! well made, and that the others have had their time to arrive.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use lab::node::{BRANCH, Inside, far_end::WAN};

use super::{PORT, everywhere, link, on_two_nodes};

const SERVICE: u16 = 4000;

/// A VXLAN-GPE payload that holds a UDP datagram to `SERVICE`.
fn tunnelled(source: Ipv4Addr, destination: Ipv4Addr, text: &str) -> Vec<u8> {
    let udp_length = 8 + text.len() as u16;
    let mut ip = [&[0x45, 0][..], &(20 + udp_length).to_be_bytes(), &[0, 0, 0, 0, 64, 17, 0, 0]].concat();
    ip.extend(source.octets().into_iter().chain(destination.octets()));
    let sum: u32 = ip.chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    ip[10..12].copy_from_slice(&(!((folded + (folded >> 16)) as u16)).to_be_bytes());
    let udp = [SERVICE, SERVICE, udp_length, 0].map(u16::to_be_bytes).concat();
    [&[0x0c, 0, 0, 1, 0, 0, 0, 0], &ip[..], &udp, text.as_bytes()].concat()
}

fn send(from: &Inside, to: Ipv4Addr, payload: &[u8]) {
    from.udp(0).send_to(payload, (to, PORT)).unwrap();
}

/// All that has arrived up to the text "last".
fn heard(socket: &UdpSocket) -> Vec<(String, SocketAddr)> {
    let mut heard: Vec<(String, _)> = Vec::new();
    while heard.last().is_none_or(|(text, _)| text != "last") {
        let mut buffer = [0; 99];
        let (length, from) = socket.recv_from(&mut buffer).unwrap();
        heard.push((String::from_utf8_lossy(&buffer[..length]).into(), from));
    }
    heard
}

fn only_last(source: Ipv4Addr) -> [(String, SocketAddr); 1] {
    [("last".into(), (source, SERVICE).into())]
}

#[test]
fn a_replica_takes_only_an_attached_pods_own_packets_and_none_for_itself() {
    on_two_nodes(|lab| {
        let ([member, other], replica) = (&lab.pods, &lab.replicas[0]);
        let [stranger] = &lab.start_pods([&replica.node]);
        lab.carry_out(&lab.wish([member, other].map(|pod| (pod, link(everywhere(), &[replica]))).into()));
        // The stranger has a rule too, as a pod of an application that is not attached does.
        replica.shell(&format!("ip rule add priority 100 from {} lookup 40", stranger.address));
        let wan = lab.wan_of(replica);
        let [in_wan, in_replica, in_other] = [&wan, &replica.inside, &other.inside].map(|it| it.udp(SERVICE));

        send(stranger, replica.address, &tunnelled(member.address, BRANCH, "a stranger as a member"));
        send(stranger, replica.address, &tunnelled(stranger.address, BRANCH, "a stranger as itself"));
        send(member, replica.address, &tunnelled(other.address, BRANCH, "one member as another"));
        send(member, replica.address, &tunnelled(stranger.address, BRANCH, "a member as a stranger"));
        let forgery = format!("type filter hook postrouting priority 0; ip saddr set {};", member.address);
        wan.shell(&format!("nft 'table ip forgery {{ chain forges {{ {forgery} }}; }}'"));
        send(&wan, replica.address, &tunnelled(member.address, BRANCH, "the WAN as a member"));
        wan.shell("nft delete table ip forgery");
        for to in [replica.address, WAN.near_address(), other.address] {
            send(member, replica.address, &tunnelled(member.address, to, "not for the WAN"));
        }
        send(member, replica.address, &tunnelled(member.address, BRANCH, "last"));
        assert_eq!(heard(&in_wan), only_last(member.address));

        for (socket, pod) in [(in_replica, replica), (in_other, other)] {
            member.udp(0).send_to(b"last", (pod.address, SERVICE)).unwrap();
            assert_eq!(heard(&socket).len(), 1, "the link leads into {}", pod.name);
        }
    });
}

#[test]
fn a_pod_takes_only_its_replicas_packets_and_none_that_claim_to_be_the_clusters() {
    on_two_nodes(|lab| {
        let ([pod, neighbour], [replica, unlisted]) = (&lab.pods, &lab.replicas);
        let [stranger] = &lab.start_pods([&pod.node]);
        lab.attach(pod, everywhere(), &[unlisted]);
        lab.attach(pod, everywhere(), &[replica]);
        let former = format!("{0} . {0}", unlisted.address);
        lab::until("the former replica is shut out", || !pod.shell("nft list set inet sdewan peers").contains(&former));
        let socket = pod.udp(SERVICE);

        send(stranger, pod.address, &tunnelled(BRANCH, pod.address, "a stranger"));
        send(unlisted, pod.address, &tunnelled(BRANCH, pod.address, "a replica that is not listed"));
        send(replica, pod.address, &tunnelled(neighbour.address, pod.address, "as another pod"));
        stranger.shell(&format!("ip route add {} via {}", pod.address, replica.address));
        stranger.shell(&format!("ip address add {BRANCH} dev lo"));
        stranger
            .run(|| UdpSocket::bind((BRANCH, 0)))
            .unwrap()
            .send_to(b"through the replica", (pod.address, SERVICE))
            .unwrap();
        send(replica, pod.address, &tunnelled(BRANCH, pod.address, "last"));
        assert_eq!(heard(&socket), only_last(BRANCH));
    });
}

//! What enters a link, and what a pod is like once it is let go.

use std::net::{Ipv4Addr, TcpListener};

use lab::{
    node::{Answer, BRANCH, Flow, NODES},
    until_it,
};
use serde_json::json;

use super::{ELSEWHERE, Wish, by_wan, everywhere, link, on_two_nodes, to_branch, to_port};

#[test]
fn a_pod_on_either_plugin_reaches_the_wan_by_a_replica_on_either_node() {
    on_two_nodes(|lab| {
        let of_nodes = || {
            NODES.map(|it| {
                lab.node(it).network().shell("ip rule; ip link show type vxlan; ! nft list ruleset | grep sdewan0")
            })
        };
        let before = of_nodes();
        for pod in &lab.pods {
            pod.goes("node", BRANCH, 7);
            for replica in &lab.replicas {
                lab.attach(pod, to_branch(), &[replica]);
                lab.reports(pod, json!({"cnf": "cnf1", "guarded": true, "replica": replica.address, "fault": null}));
                assert_eq!(pod.call(BRANCH, 7), by_wan(pod));
                pod.transfer(BRANCH, 7).unwrap();
                pod.goes("node", ELSEWHERE, 7);
                let ends = || lab.resource(&replica.node)["status"]["replicas"].clone();
                until_it("the replica's end is reported", ends, |ends| *ends == json!([{"uid": replica.uid}]));
            }
        }
        assert_eq!(of_nodes(), before);
    });
}

#[test]
fn only_the_ports_enter_and_an_edit_lets_nothing_out() {
    on_two_nodes(|lab| {
        let (pod, replica) = (&lab.pods[0], &lab.replicas[1]);
        let steered = || [7, 5432, 65535].map(|port| pod.call(BRANCH, port) == by_wan(pod));
        lab.attach(pod, to_port("TCP", 5432, 5439), &[replica]);
        assert_eq!(steered(), [false, true, false]);
        pod.goes("node", BRANCH, 7);
        lab.attach(pod, to_port("TCP", 1024, 65535), &[replica]);
        assert_eq!(steered(), [false, true, true]);
        pod.transfer(BRANCH, 65535).unwrap();

        let udp = to_port("UDP", 7, 7);
        lab.attach(pod, udp.clone(), &[replica]);
        assert_eq!(steered(), [false; 3]);
        let flow = Flow::start(lab, pod);
        for traffic in [json!([udp[0], to_branch()[0]]), udp.clone(), everywhere(), to_branch(), udp] {
            lab.attach(pod, traffic, &[replica]);
            flow.arrives();
        }
        flow.never_leaked();
    });
}

#[test]
fn each_cnf_has_a_link_of_its_own() {
    on_two_nodes(|lab| {
        let (pod, [first, second]) = (&lab.pods[1], &lab.replicas);
        let other = |replicas| json!({"cnf": "cnf2", "traffic": [{"destinations": ["203.0.113.0/24"], "ports": []}], "replicas": replicas});
        let links = |other| json!([other, link(to_branch(), &[first])[0]]);
        lab.carry_out(&lab.wish(vec![(pod, links(other(json!([]))))]));
        assert_eq!([pod.call(BRANCH, 7), pod.call(ELSEWHERE, 7)], [by_wan(pod), Answer::Refused]);

        lab.carry_out(&lab.wish(vec![(pod, links(other(json!([second.address]))))]));
        for (to, replica) in [(BRANCH, first), (ELSEWHERE, second)] {
            let listener = lab.wan_of(replica).udp(4000);
            pod.udp(0).send_to(b"hello", (to, 4000)).unwrap();
            assert_eq!(listener.recv_from(&mut [0; 9]).unwrap().1.ip(), pod.address);
        }
    });
}

#[test]
fn everywhere_spares_the_cluster_and_a_caller_is_answered_the_way_that_it_came() {
    on_two_nodes(|lab| {
        let ([neighbour, pod], replica) = (&lab.pods, &lab.replicas[0]);
        pod.shell("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter");
        let _listener = pod.run(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, 8080))).unwrap();
        for replicas in [&[replica][..], &[]] {
            lab.attach(pod, everywhere(), replicas);
            assert_eq!(pod.call(ELSEWHERE, 7), if replicas.is_empty() { Answer::Refused } else { by_wan(pod) });
            pod.connect(Ipv4Addr::new(10, 96, 0, 1), 443).unwrap();
            neighbour.connect(pod.address, 8080).unwrap();
            lab.outside(&pod.node).connect(pod.address, 8080).unwrap();
        }
        // Neither the caller's address nor its port is one that enters the link.
        lab.attach(pod, to_port("TCP", 5432, 5432), &[replica]);
        lab.wan_of(replica).connect(pod.address, 8080).unwrap();
    });
}

#[test]
fn a_pod_that_is_let_go_is_as_it_was_even_if_no_agent_ran_at_the_time() {
    on_two_nodes(|lab| {
        lab.pods[0].shell("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter");
        let all = || [&lab.pods, &lab.replicas].map(|pods| pods.each_ref().map(|pod| pod.settings()));
        let before = all();
        let attached = || lab.wish(lab.pods.iter().map(|pod| (pod, link(everywhere(), &[&lab.replicas[0]]))).collect());
        let nothing = Wish { replicas: &[], ..lab.wish(vec![]) };

        lab.carry_out(&attached());
        lab.write(&nothing);
        lab.has_let_go();
        assert_eq!(all(), before);

        lab.carry_out(&attached());
        lab.stop_agents();
        lab.write(&nothing);
        assert_eq!(lab.pods[0].call(BRANCH, 7), by_wan(&lab.pods[0]));
        lab.start_agents();
        lab.has_let_go();
        assert_eq!(all(), before);
        lab.pods[0].goes("node", BRANCH, 7);
    });
}

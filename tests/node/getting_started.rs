//! docs/getting-started.md, followed as written on two nodes with nothing but a CNF.

use std::fs;

use lab::{
    node::{NODES, TwoNodes, busybox},
    tools::from_the_manual,
    until_it,
};

use crate::SHARED;

#[test]
fn the_manual_leads_from_nothing_to_a_steered_packet() {
    // One cluster runs at a time.
    let mut shared = SHARED.lock();
    *shared = None;
    let nodes = TwoNodes::bare();
    let (busybox, lab_pod) = (busybox(), nodes.file("bin/lab-pod"));
    for node in NODES {
        let programs = [(&*busybox, "bin/sleep"), (&*lab_pod, "lab-pod")];
        nodes.node(node).add_image("docker.io/library/busybox:1.37", &programs, &[]);
    }
    nodes.replicas();
    let follow = |words| nodes.shell(&from_the_manual("getting-started.md", words).replace("REGISTRY", "localhost"));

    assert_eq!(follow("--label-columns").matches("cnf1-").count(), 2);
    follow("helm install");
    nodes.admits_pods();
    follow("sdewan-sync apply");
    let answers = follow("sdewan-sync check");
    assert!(answers.contains("is steered to 203.0.113.1"), "{answers}");
    assert!(nodes.shell("kubectl logs web --container sdewan-wait").contains("steered: "), "the pod did not wait");

    nodes.shell("kubectl exec web --container web -- /lab-pod send web 10 203.0.113.1");
    let address = nodes.shell("kubectl get pod web --output 'jsonpath={.status.podIP}'");
    let heard = || fs::read_to_string(nodes.packet_log()).unwrap();
    let heard = until_it("all have arrived", heard, |log| log.matches('\n').count() == 10);
    assert!(heard.lines().all(|line| line.ends_with(&format!(" wan {address}"))), "{heard}");
}

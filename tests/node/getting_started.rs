//! docs/getting-started.md, followed as written on a node with nothing but a CNF.

use lab::{
    cnf::WAN_TABLE,
    node::{Edge, busybox},
    tools::from_the_manual,
    until_it,
};

use crate::{SHARED, tables};

#[test]
fn the_manual_leads_from_nothing_to_a_steered_packet() {
    // One node runs at a time.
    let mut shared = SHARED.lock();
    *shared = None;
    let edge = Edge::bare();
    let (busybox, lab_pod) = (busybox(), edge.file("bin/lab-pod"));
    let programs = [(&*busybox, "bin/ip"), (&*busybox, "bin/sleep"), (&*lab_pod, "lab-pod")];
    edge.add_image("docker.io/library/busybox:1.37", &programs, &[]);
    until_it("the CNF is ready", || edge.ready_cnf(), Option::is_some);
    edge.cnf_suffers("empty-table 40");
    let follow = |words| edge.shell(&from_the_manual("getting-started.md", words).replace("REGISTRY", "localhost"));

    assert_eq!(follow("--label-columns").matches(" cnf1").count(), 3);
    follow("helm install");
    edge.admits_pods();
    for step in ["samples/route.yaml", "samples/application.yaml", "kind: Pod"] {
        follow(step);
    }
    follow("sdewan-sync check");
    let answers = follow("ip route get");
    assert!(
        answers.contains(&format!("via {} ", edge.ready_cnf().unwrap())) && answers.contains("table 40"),
        "{answers}"
    );
    assert!(edge.shell("kubectl logs web --container sdewan-wait").contains("steered: "), "the pod did not wait");
    edge.shell("kubectl exec web --container web -- /lab-pod send web 10 203.0.113.1");
    edge.hears_from("web");
    assert_eq!(tables(&edge, "web"), [WAN_TABLE]);
}

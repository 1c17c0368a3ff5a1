//! By the WAN or nowhere, whatever fails.

use lab::{
    node::{Answer, BRANCH, Flow, NODES, Pod},
    until, until_it,
};
use serde_json::json;

use super::{RESOURCES, WAN_ROUTE, by_wan, link, on_two_nodes, to_branch};

const FLUSH: &str = "ip rule flush; ip rule add priority 32766 lookup main";

#[track_caller]
fn is_refused(pod: &Pod) {
    // The kernel limits the rate of its ICMP errors, and a flow may have used them up.
    until_it("calls are refused", || pod.call(BRANCH, 7), |answer| *answer == Answer::Refused);
}

#[test]
fn a_replica_that_loses_its_rules_or_routes_drops_and_the_agent_puts_its_own_back() {
    on_two_nodes(|lab| {
        let (pod, replica) = (&lab.pods[0], &lab.replicas[1]);
        lab.attach(pod, to_branch(), &[replica]);
        let agents_part =
            || replica.shell("ip rule | grep 'proto 94' || true; ip route show table all proto 94; nft list ruleset");
        let whole = agents_part();
        for fault in ["ip route flush table 40", "ip route replace default dev lo table 40", FLUSH] {
            replica.shell(fault);
            is_refused(pod);
            let flow = Flow::start(lab, pod);
            flow.sends_more();
            replica.shell(WAN_ROUTE);
            if fault == FLUSH {
                lab.fill(replica);
            }
            flow.never_leaked();
        }

        let flow = Flow::start(lab, pod);
        for fault in
            ["nft flush ruleset", "ip link delete sdewan0", "ip link set sdewan0 down", "ip route flush table 21316"]
        {
            replica.shell(fault);
            until_it("the agent's part is back", agents_part, |now| *now == whole);
            pod.goes("wan", BRANCH, 7);
        }
        pod.shell("ip link delete sdewan0");
        pod.goes("wan", BRANCH, 7);
        lab.kill(replica);
        lab.fill(replica);
        flow.never_leaked();
    });
}

#[test]
fn a_pod_leaves_a_replica_that_is_unlisted_or_silent_and_otherwise_stays_put() {
    on_two_nodes(|lab| {
        let (pod, [near, far]) = (&lab.pods[0], &lab.replicas);
        let uses = |replica: &Pod| lab.reports(pod, json!({"replica": replica.address, "answers": true}));
        lab.attach(pod, to_branch(), &[far, near]);
        uses(far);
        let flow = Flow::start(lab, pod);
        lab.attach(pod, to_branch(), &[near]);
        uses(near);
        lab.attach(pod, to_branch(), &[]);
        lab.reports(pod, json!({"guarded": true, "replica": null, "answers": false, "fault": {"reason": "NoReplica"}}));
        assert_eq!(pod.call(BRANCH, 7), Answer::Refused);
        lab.attach(pod, to_branch(), &[far]);
        lab.attach(pod, to_branch(), &[near, far]);
        uses(far);

        let cut = |verb| lab.node(&far.node).shell(&format!("iptables {verb} FORWARD -d {} -j DROP", far.address));
        cut("-I");
        uses(near);
        assert_eq!(pod.call(BRANCH, 7), by_wan(pod));
        cut("-D");
        flow.never_leaked();
    });
}

#[test]
fn links_and_their_guards_outlive_the_agents() {
    on_two_nodes(|lab| {
        let (pod, [near, far]) = (&lab.pods[0], &lab.replicas);
        lab.attach(pod, to_branch(), &[far]);
        lab.attach(pod, to_branch(), &[near, far]);
        let flow = Flow::start(lab, pod);
        lab.stop_agents();
        pod.transfer(BRANCH, 7).unwrap();
        let [agent, _] = lab.start_agents();
        until("the new agent reports", || lab.resource(&pod.node)["status"]["agentUid"] == agent.uid);
        assert_eq!(lab.reports(pod, json!({"answers": true}))["replica"], json!(far.address));
        let tally = flow.never_leaked();
        assert!(tally.time_lost.is_zero(), "{tally:?}");

        lab.stop_agents();
        let flow = Flow::start(lab, pod);
        far.shell(FLUSH);
        flow.sends_more();
        pod.shell("ip link delete sdewan0");
        flow.sends_more();
        lab.fill(far);
        lab.start_agents();
        flow.never_leaked();
    });
}

#[test]
fn a_pod_that_cannot_be_linked_is_reported_and_holds_up_no_other() {
    on_two_nodes(|lab| {
        let ([blocked, sound], replica) = (&lab.pods, &lab.replicas[0]);
        let socket = blocked.udp(super::PORT);
        // It has another pod's address, which must not lead the agent into that pod.
        let absent = Pod { uid: "00000000-0000-4000-8000-000000000000".into(), ..sound.clone() };
        let wish = lab.wish([&absent, blocked, sound].map(|pod| (pod, link(to_branch(), &[replica]))).into());
        lab.write(&wish);
        lab.reports(&absent, json!({"guarded": false, "answers": false, "fault": {"reason": "NoNamespace"}}));
        lab.reports(blocked, json!({"guarded": true, "answers": false, "fault": {"reason": "PortInUse"}}));
        lab.reports(sound, json!({"answers": true}));
        assert_eq!(blocked.call(BRANCH, 7), Answer::Refused);
        drop(socket);
        lab.reports(blocked, json!({"answers": true, "fault": null}));
    });
}

#[test]
fn a_missing_resource_lets_pods_go_but_a_missing_crd_does_not() {
    on_two_nodes(|lab| {
        let (pod, replica) = (&lab.pods[0], &lab.replicas[0]);
        lab.attach(pod, to_branch(), &[replica]);
        let flow = Flow::start(lab, pod);
        lab.shell("kubectl delete crd sdewannodes.batch.sdewan.akraino.org");
        lab.shell(
            "kubectl wait -n sdewan-system pods -l app.kubernetes.io/component=agent --for=condition=Ready=false --timeout=60s",
        );
        flow.never_leaked();

        lab.shell("sdewan-sync crd | kubectl apply --server-side --force-conflicts -f -");
        until("the CRD is served", || lab.get(RESOURCES).is_some());
        pod.goes("node", BRANCH, 7);
        assert!(NODES.iter().all(|node| lab.resource(node).is_null()));
    });
}

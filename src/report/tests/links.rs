//! What the agents are asked, and what status, gates and finalizers make of their answers.

use std::{net::Ipv4Addr, time::Instant};

use super::*;
use crate::{
    api::node::{self, LinkFault, LinkFaultReason, LinkResult, NodeSpec, NodeStatus, PodResult, SdewanNode},
    cluster::LinkEvent,
    report::links::NodeWrite,
    text::joined,
};

const NODE: &str = "n1";
const AGENT: &str = "ops/agent";
const API_SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

fn on_the_node(mut changes: Value) -> Value {
    changes["spec"]["nodeName"] = NODE.into();
    changes
}

fn to_branch(mut spec: Value) -> Value {
    json_patch::merge(&mut spec, &json!({"attach": true}));
    spec.as_object_mut().unwrap().entry("destinations").or_insert(json!(["10.20.0.0/16"]));
    spec
}

/// `web` attaches the pod `a`. It, the replica and a ready agent are on one node, whose object is not stored yet.
fn attaching() -> Scene {
    Scene::new(|scene| {
        let options = LinkOptions { cluster_cidrs: vec!["10.244.0.0/16".parse().unwrap()], link_port: 4790 };
        scene.links = Links::new(options, "ops");
        scene.links.note_event(LinkEvent::ApiServer(vec![API_SERVER]));
        scene.links.note_event(LinkEvent::NodesCurrent(true));
        let agent = json!({
            "metadata": {"labels": {"app": "agent", node::COMPONENT_LABEL: node::AGENT_COMPONENT}},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        scene.world.pod(AGENT, 800, on_the_node(agent));
        scene.world.replica(REPLICA, 900, on_the_node(json!({})));
        scene.world.pod("a", 1, on_the_node(json!({"spec": listing(api::STEERED)})));
        scene.world.app("web", to_branch(json!({})));
    })
}

fn works(link: &node::Link) -> LinkResult {
    let replica = link.replicas.first().copied();
    LinkResult { cnf: link.cnf.clone(), guarded: true, replica, answers: replica.is_some(), fault: None }
}

fn fails(link: &node::Link, reason: LinkFaultReason) -> LinkResult {
    let (guarded, fault) = (reason == LinkFaultReason::ProbesLost, LinkFault { reason, detail: "it fails".into() });
    LinkResult { guarded, answers: false, fault: Some(fault), ..works(link) }
}

impl Scene {
    fn refresh(&mut self) {
        let outlook = self.links.look(&self.facts());
        self.links.adopt(outlook, self.world.state(), Instant::now());
    }

    /// What the node's agent would be asked, if its object were not stored.
    fn asked(&mut self) -> NodeSpec {
        self.links.note_event(LinkEvent::Node(NODE.into(), None));
        self.refresh();
        match self.links.next_write(NODE) {
            Some(NodeWrite::Apply(spec)) => spec,
            _ => NodeSpec::default(),
        }
    }

    /// Stores what is asked, with this answer for each link.
    fn answer(&mut self, result: impl Fn(&node::Link) -> LinkResult) {
        let mut stored = SdewanNode::new(NODE, self.asked());
        let pod = |pod: &node::AttachedPod| PodResult {
            uid: pod.uid.clone(),
            revision: pod.revision.clone(),
            links: pod.links.iter().map(&result).collect(),
        };
        let replica = |it: &node::ServingReplica| node::ReplicaResult { uid: it.uid.clone(), fault: None };
        stored.metadata.generation = Some(1);
        stored.status = Some(NodeStatus {
            agent_uid: AGENT.into(),
            observed_generation: 1,
            pods: stored.spec.pods.iter().map(pod).collect(),
            replicas: stored.spec.replicas.iter().map(replica).collect(),
            releasing: Vec::new(),
        });
        self.links.note_event(LinkEvent::Node(NODE.into(), Some(Box::new(stored))));
        self.refresh();
    }

    /// The links of the pod `a`, in words.
    fn links_of_a(&mut self) -> String {
        let traffic = |it: &node::LinkTraffic| {
            let ports = it.ports.iter().map(|it| format!(" {:?}/{}-{}", it.protocol, it.port, it.end_port));
            format!("{}{}", joined(&it.destinations, " "), joined(ports, ""))
        };
        let link = |it: &node::Link| format!("{}: {}", it.cnf, joined(it.traffic.iter().map(traffic), ", "));
        joined(self.asked().pods.iter().flat_map(|pod| &pod.links).map(link), "; ")
    }
}

#[test]
fn attached_and_the_gate_follow_the_word_of_a_live_agent_on_what_it_was_last_asked() {
    let cases: [(&str, Edit, &str); 9] = [
        ("probes come back", |it| it.answer(works), "Attached Steered"),
        ("the agent has not answered", |_| {}, "Syncing Syncing"),
        ("probes are lost", |it| it.answer(|it| fails(it, LinkFaultReason::ProbesLost)), "ProbesLost ProbesLost"),
        ("it is a sandbox", |it| it.answer(|it| fails(it, LinkFaultReason::NoNamespace)), "CannotAttach CannotAttach"),
        ("there is no agent at all", |it| it.links = Links::default(), "AgentOff AgentOff"),
        (
            "the agent has died since",
            |it| {
                it.answer(works);
                it.world.remove_pod(AGENT);
            },
            "NoAgent NoAgent",
        ),
        (
            "the application has changed since",
            |it| {
                it.answer(works);
                it.world.app("web", to_branch(json!({"destinations": ["10.30.0.0/16"]})));
            },
            "Syncing Syncing",
        ),
        (
            "the agents' answers cannot be watched",
            |it| {
                it.answer(works);
                it.links.note_event(LinkEvent::NodesCurrent(false));
            },
            "ControllerBlind ControllerBlind",
        ),
        (
            "another pod's node has no agent",
            |it| {
                it.world.pod("b", 2, json!({"spec": {"nodeName": "n2"}}));
                it.answer(works);
            },
            "NoAgent Steered",
        ),
    ];
    for (case, edit, expected) in cases {
        let mut scene = attaching();
        edit(&mut scene);
        scene.refresh();
        let (status, gate) = (scene.status("web"), gates::decide(&scene.facts(), &key("a")).unwrap());
        assert_eq!(format!("{} {}", status.attached().unwrap().reason, gate.condition.reason), expected, "{case}");
        assert_eq!(gate.annotation.is_some(), expected.ends_with("Steered"), "{case}");
    }
    assert_eq!(Scene::new(|_| {}).status("web").attached(), None);
}

#[test]
fn ranges_choose_the_cnf_and_ports_add_up() {
    let tcp = |port: u16| json!([{"protocol": "TCP", "port": port}]);
    let cases = [
        (json!({"destinations": ["10.21.0.0/16"]}), "cnf1: 10.21.0.0/16, 10.20.0.0/16 Tcp/80-80"),
        (json!({"ports": tcp(443)}), "cnf1: 10.20.0.0/16 Tcp/80-80, 10.20.0.0/16 Tcp/443-443"),
        (json!({"ports": tcp(80), "destinations": ["10.21.0.0/16"]}), "cnf1: 10.20.0.0/15 Tcp/80-80"),
        (
            json!({"cnfPurpose": "cnf2", "ports": tcp(80), "destinations": ["10.20.0.0/17"]}),
            "cnf1: 10.20.128.0/17 Tcp/80-80; cnf2: 10.20.0.0/17 Tcp/80-80",
        ),
    ];
    for (other, expected) in cases {
        let mut scene = attaching();
        scene.world.cnf("cnf2", Some("cnf2"));
        scene.world.app("web", to_branch(json!({"ports": tcp(80)})));
        scene.world.app("other", to_branch(other));
        assert_eq!(scene.links_of_a(), expected);
        let names_the_winner = scene.status("web").message.unwrap_or_default().contains("other");
        assert_eq!(names_the_winner, expected.contains("cnf2"), "{expected}");
    }
}

#[test]
fn the_api_server_and_the_cluster_never_enter_a_link_and_a_replica_admits_only_its_pods() {
    let asked = attaching().asked();
    for address in [API_SERVER, ip(7), Ipv4Addr::new(169, 254, 169, 254)] {
        assert!(asked.excluded.iter().any(|range| range.contains(&address)), "{address}");
    }
    assert_eq!((&asked.replicas[0].pods[..], &asked.replicas[0].devices[..]), (&[ip(1)][..], &["net1".to_owned()][..]));
}

#[test]
fn a_replica_is_offered_once_it_holds_the_rule_and_stays_while_it_cannot_be_seen() {
    let mut scene = attaching();
    let offered = |scene: &mut Scene| scene.asked().pods[0].links[0].replicas.clone();
    scene.report.lacking.insert(ip(1), Lack::NoRule);
    assert!(offered(&mut scene).is_empty());
    scene.report.lacking.clear();
    assert_eq!(offered(&mut scene), [ip(900)]);
    scene.report.fault = Some(fault(Reason::Unreachable));
    assert_eq!(offered(&mut scene), [ip(900)]);
    scene.world.remove_pod(REPLICA);
    assert!(offered(&mut scene).is_empty());
}

#[test]
fn a_new_pod_waits_for_the_replica_that_it_prefers_unless_that_is_failing() {
    let replicas = [(REPLICA, ip(900)), ("cnf1-b", ip(901))];
    let offered = |behind: Option<Ipv4Addr>, fault: Option<Problem>| {
        let mut scene = attaching();
        scene.world.replica("cnf1-b", 901, on_the_node(json!({})));
        let mut lagging = Report { fault, ..attaching().report };
        lagging.lacking.insert(ip(1), Lack::NoRule);
        let state = scene.world.state();
        let report = |(name, address)| {
            let pod = state.pods.get_key_value(&key(name)).unwrap().0;
            (pod, if behind == Some(address) { &lagging } else { &scene.report })
        };
        let outlook = scene.links.look(&Facts { reports: replicas.map(report).into_iter().collect(), ..scene.facts() });
        scene.links.adopt(outlook, state, Instant::now());
        let Some(NodeWrite::Apply(spec)) = scene.links.next_write(NODE) else { panic!("nothing is asked") };
        spec.pods[0].links[0].replicas.clone()
    };
    let [preferred, other] = offered(None, None)[..] else { panic!("both should be offered") };
    assert_eq!(offered(Some(other), None), [preferred]);
    assert!(offered(Some(preferred), None).is_empty());
    assert_eq!(offered(Some(preferred), Some(fault(Reason::Unreachable))), [other]);
}

#[test]
fn a_faulty_edit_or_a_lost_cnf_takes_no_link_away() {
    let edits: [Edit; 2] = [
        |it| _ = it.world.app("web", to_branch(json!({"destinations": ["nonsense"]}))),
        |it| _ = it.world.cnf("cnf1", None),
    ];
    for edit in edits {
        let mut scene = attaching();
        scene.answer(works);
        edit(&mut scene);
        assert_eq!(scene.links_of_a(), "cnf1: 10.20.0.0/16");
    }
}

#[test]
fn a_deletion_waits_for_a_live_agent_to_let_go_and_not_for_a_dead_one() {
    let mut scene = attaching();
    scene.answer(works);
    scene.world.begin_deleting("web", to_branch(json!({})));
    let is_letting_go = |scene: &mut Scene| {
        scene.refresh();
        scene.links.is_letting_go(&key("web"), &key("a"), scene.world.state())
    };
    assert!(is_letting_go(&mut scene));
    assert!(matches!(scene.links.next_write(NODE), Some(NodeWrite::Apply(spec)) if spec.pods.is_empty()));
    scene.world.remove_pod(AGENT);
    assert!(!is_letting_go(&mut scene));
}

#[test]
fn attached_pods_have_one_rule_for_any_number_of_ranges_until_an_unattached_application_joins() {
    let mut scene = attaching();
    let rules = |scene: &Scene| scene.world.desires("cnf1")[0].1.paths().cloned().unwrap();
    scene.world.app("web", to_branch(json!({"destinations": ["10.20.0.0/16", "10.40.0.0/16"]})));
    assert_eq!(rules(&scene), crate::model::Paths::plain());
    scene.world.app("by-hand", json!({"destinations": ["10.60.0.0/16"]}));
    assert_eq!(rules(&scene).by_table(Table::WAN).to_vec().len(), 3);
}

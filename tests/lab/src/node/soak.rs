//! Attached pods send real packets on two nodes while one thing after another fails. None may go the wrong way.

use std::{collections::BTreeMap, fmt, fs, time::Duration};

use serde_json::json;

use super::{APPLICATIONS, BRANCH, CNF_PODS, Edge, Flow, NODES, Pod, TwoNodes, far_end, has_condition};
use crate::{until, until_it};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Fault {
    Rollout,
    NoReplica,
    FlushRules,
    EmptyTable,
    FlushFilter,
    KillReplica,
    KillAgent,
    KillController,
    /// Neither the agents nor the controller run while the replicas are replaced.
    UnattendedRollout,
    EditDestinations,
    KillNode,
    /// It is back before the cluster has noticed, and its pods may get their old addresses.
    RebootNode,
}

const FAULTS: [Fault; 12] = [
    Fault::Rollout,
    Fault::NoReplica,
    Fault::FlushRules,
    Fault::EmptyTable,
    Fault::FlushFilter,
    Fault::KillReplica,
    Fault::KillAgent,
    Fault::KillController,
    Fault::UnattendedRollout,
    Fault::EditDestinations,
    Fault::KillNode,
    Fault::RebootNode,
];

pub struct Soak {
    nodes: TwoNodes,
    random: fastrand::Rng,
    /// The names of the pods whose flows are watched.
    residents: Vec<String>,
    /// The faults that are left of this pass through all of them.
    coming: Vec<Fault>,
    pub summary: Summary,
}

#[derive(Default)]
pub struct Summary {
    /// For each fault, how often it came and the longest that a pod lost packets to it.
    faults: BTreeMap<Fault, (u32, Duration)>,
    arrived: usize,
    strays: Vec<String>,
}

impl Soak {
    pub fn start(seed: u64) -> Self {
        let nodes = TwoNodes::start_attached();
        let residents = nodes.start_pods([NODES[0], NODES[0], NODES[1], NODES[1]]).map(|pod| pod.name).into();
        // It sends from its first instruction on, each time that its node comes back.
        let restarting = json!({"spec": {"nodeName": NODES[1], "restartPolicy": "Always"}});
        nodes.create("shop", Edge::sender("restarting", u32::MAX, &[&BRANCH.to_string()], restarting));
        Self {
            nodes,
            random: fastrand::Rng::with_seed(seed),
            residents,
            coming: Vec::new(),
            summary: Summary::default(),
        }
    }

    /// One fault, with a new pod that starts in the middle of it. Returns once everything works again.
    pub fn round(&mut self) {
        if self.coming.is_empty() {
            self.coming = FAULTS.into();
            self.random.shuffle(&mut self.coming);
        }
        let fault = self.coming.pop().unwrap();
        eprintln!("{fault:?}");
        let mut flows: Vec<_> = self.residents().into_iter().map(|pod| (Flow::start(&self.nodes, &pod), pod)).collect();
        flows.iter().for_each(|(flow, _)| flow.arrives());
        let newcomer = format!("new-{:08x}", self.random.u32(..));
        let placed = json!({"spec": {"nodeName": NODES[self.random.usize(..2)], "restartPolicy": "Always"}});
        self.nodes.create("shop", Edge::sender(&newcomer, u32::MAX, &[&BRANCH.to_string()], placed));

        self.cause(fault);
        if matches!(fault, Fault::KillNode | Fault::RebootNode) {
            flows.retain(|(_, pod)| pod.node == NODES[0]);
        }
        self.nodes.replicas();
        self.nodes.is_attached();
        self.residents().iter().for_each(|pod| pod.goes(far_end::WAN.name, BRANCH, 7));
        until("the new pod sends", || !self.nodes.datagrams(&newcomer).is_empty());
        self.nodes.delete(&format!("/api/v1/namespaces/shop/pods/{newcomer}"));

        let (count, longest) = self.summary.faults.entry(fault).or_default();
        *count += 1;
        for (flow, _) in flows {
            flow.arrives();
            *longest = flow.stop().time_lost.max(*longest);
        }
        self.nodes.admits_pods();
        self.judge(fault);
    }

    fn residents(&self) -> Vec<Pod> {
        self.residents.iter().map(|name| self.nodes.running(name)).collect()
    }

    fn cause(&mut self, fault: Fault) {
        let which = self.random.usize(..2);
        let nodes = &mut self.nodes;
        let replica = &nodes.replicas()[which];
        let suffer = |words| nodes.shell(&format!("kubectl exec {} -- /lab-pod fault {words}", replica.name));
        let scale = |what, count| nodes.shell(&format!("kubectl scale {what} --replicas={count}"));
        let (cnf, controller) = ("deployment/cnf1", "--namespace=sdewan-system deployment/sdewan-sync");
        match fault {
            Fault::Rollout => nodes.roll_out(),
            Fault::NoReplica => {
                scale(cnf, 0);
                until("no replica is left", || nodes.list(CNF_PODS).is_empty());
                scale(cnf, 2);
            }
            Fault::FlushRules => {
                suffer("flush");
                replica.shell("for priority in 191 190 189 188; do ip rule delete priority $priority; done");
            }
            Fault::EmptyTable => drop(suffer("restart-mwan3")),
            Fault::FlushFilter => drop(replica.shell("nft flush ruleset")),
            Fault::KillReplica => nodes.kill(replica),
            Fault::KillAgent => nodes.kill(&nodes.agents_are_ready()[which]),
            Fault::KillController => nodes.kill(&nodes.controller()),
            Fault::UnattendedRollout => {
                nodes.stop_agents();
                scale(controller, 0);
                nodes.shell("kubectl delete pods --selector=sdewanPurpose");
                scale(controller, 1);
                nodes.start_agents();
            }
            Fault::EditDestinations => {
                let edits = [
                    json!({"destinations": null}),
                    json!({"destinations": far_end::RANGES, "ports": [{"protocol": "UDP", "port": 1, "endPort": 100}]}),
                    json!({"destinations": [far_end::RANGES[0]], "ports": null}),
                ];
                for spec in edits {
                    nodes.patch(&format!("{APPLICATIONS}/web"), json!({"spec": spec}));
                    let is_seen =
                        |web: &serde_json::Value| web["status"]["appliedGeneration"] == web["metadata"]["generation"];
                    until_it("the edit is applied", || nodes.web(), is_seen);
                    nodes.is_attached();
                }
            }
            Fault::RebootNode => {
                nodes.kill_second();
                nodes.start_second();
                nodes.agents_are_ready();
            }
            Fault::KillNode => {
                nodes.kill_second();
                let is_ready = || has_condition(&nodes.get(&format!("/api/v1/nodes/{}", NODES[1])).unwrap(), "Ready");
                until("the cluster has noticed", || !is_ready());
                until("web is not called attached", || !has_condition(&nodes.web(), "Attached"));
                nodes.start_second();
                nodes.agents_are_ready();
            }
        }
    }

    /// Every pod here is attached and waits, so any datagram that came out elsewhere than in the WAN has leaked.
    fn judge(&mut self, fault: Fault) {
        let datagrams = self.nodes.datagrams("");
        fs::write(self.nodes.packet_log(), "").unwrap();
        self.summary.arrived += datagrams.len();
        let is_right = |words: &&Vec<String>| matches!(&words[..], [.., way, source] if way == far_end::WAN.name && source.starts_with("10.244."));
        let strays = datagrams.iter().filter(|words| !is_right(words));
        self.summary.strays.extend(strays.map(|words| format!("{fault:?}: {}", words.join(" "))));
    }
}

impl Summary {
    pub fn is_clean(&self) -> bool {
        self.strays.is_empty()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "| Fault | Times | Longest loss of a pod's packets |\n|---|---|---|")?;
        for (fault, (count, longest)) in &self.faults {
            writeln!(f, "| {fault:?} | {count} | {:.2} s |", longest.as_secs_f64())?;
        }
        write!(f, "{} datagrams arrived, {} of them the wrong way", self.arrived, self.strays.len())?;
        self.strays.iter().take(10).try_for_each(|stray| write!(f, "\n  {stray}"))
    }
}

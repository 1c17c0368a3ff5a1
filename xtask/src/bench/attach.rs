//! On two real nodes: what a link costs in throughput, in a pod's start, in a rollout, and in the agent.

use std::{
    fs,
    io::{Read, Write},
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use lab::{
    manifest_of_app,
    node::{
        APPLICATIONS, BRANCH, Edge, Flow, NODES, Pod, TwoNodes,
        far_end::{DISCARD_PORT, RANGES, WAN},
        traffic::now,
    },
    until, until_it,
};
use serde_json::json;

use super::{Results, quantile};

const PODS: &str = "/api/v1/namespaces/shop/pods";
const ATTACHED_PODS: usize = 50;
const TRANSFER: Duration = Duration::from_secs(2);
const REST: Duration = Duration::from_secs(60);

/// Returns whether every target was met.
pub fn run(rounds: u32) -> bool {
    let (nodes, mut results) = (TwoNodes::start_attached(), Results::default());
    let plain =
        json!({"appNamespace": "shop", "podSelector": {"matchLabels": {"app": "plain"}}, "destinations": [RANGES[0]]});
    nodes.post(APPLICATIONS, manifest_of_app("plain", &json!({"spec": plain})));
    nodes.shell("kubectl wait --for=condition=Ready sdewanapplication/plain --timeout=60s");
    let mut pods = Vec::from(nodes.start_pods([NODES[0]; 10]));
    results.attempt("Throughput", |results| throughput(&nodes, &pods, rounds, results));
    results.attempt("A pod's start", |results| starts(&nodes, rounds, results));
    results.attempt("A rollout", |results| rollouts(&nodes, &pods, results));
    results.attempt("The agent", |results| {
        while pods.len() < ATTACHED_PODS {
            pods.extend(nodes.start_pods([NODES[0]; 10]));
        }
        agent(&nodes, results);
    });
    println!("{}\n\n{}", results.table(), json!({"results": results.0}));
    results.are_met()
}

/// In Gbit/s, of one connection into the WAN.
fn rate(pod: &Pod) -> f64 {
    let mut stream = pod.connect(BRANCH, DISCARD_PORT).unwrap();
    let mut way = [0; 3];
    stream.read_exact(&mut way).unwrap();
    assert_eq!(way, WAN.name.as_bytes());
    let (block, start) = (vec![0; 256 * 1024], Instant::now());
    let mut sent = 0;
    while start.elapsed() < TRANSFER {
        sent += stream.write(&block).unwrap();
    }
    sent as f64 * 8.0 / 1e9 / start.elapsed().as_secs_f64()
}

fn throughput(nodes: &TwoNodes, pods: &[Pod], rounds: u32, results: &mut Results) {
    let [near, far] = nodes.replicas();
    let served_by = |replica: &Pod| {
        let uses =
            |pod: &&Pod| pod.shell(&format!("ip route get {BRANCH}")).contains(&format!("dst {} ", replica.address));
        let users: Vec<_> = pods.iter().filter(uses).collect();
        eprintln!("  {} of {} pods use {}", users.len(), pods.len(), replica.name);
        *users.first().expect("the pods are not spread over the replicas")
    };
    let mut manifest = TwoNodes::sleeper("plain", NODES[0]);
    manifest["metadata"]["labels"]["app"] = "plain".into();
    nodes.create("shop", manifest);
    let plain = nodes.running("plain");
    plain.shell(&format!("ip route add {} via {}", RANGES[0], near.address));
    // The node would masquerade these packets as they cross its bridge, and the replica has no rule for its address.
    nodes.shell(&format!("iptables -t nat -I POSTROUTING -s {} -j ACCEPT", plain.address));

    let senders = [&plain, served_by(&near), served_by(&far)];
    let samples: Vec<_> = (0..rounds).map(|_| senders.map(rate)).collect();
    let [by_route, on_one_node, across] =
        [0, 1, 2].map(|kind| quantile(samples.iter().map(|it| it[kind]).collect(), 0.5));
    results.add("TCP by a plain route", by_route, "Gbit/s", None, String::new());
    let detail = |rate: f64| format!("{rate:.2} Gbit/s, or {:.2} times the plain route's", rate / by_route);
    let lost = |rate: f64| 100.0 * (1.0 - rate / by_route);
    results.add("TCP by a link on one node, slower by", lost(on_one_node), "%", Some(30.0), detail(on_one_node));
    results.add("TCP by a link across the overlay, slower by", lost(across), "%", None, detail(across));
}

/// Seconds from a waiting pod's creation to its first packet. `phase` is as in the benchmark of the single node.
fn start(nodes: &TwoNodes, application: &str, round: u32, phase: f64) -> f64 {
    let name = format!("{application}-{round:03}");
    let changes = json!({"metadata": {"labels": {"app": application}}, "spec": {"nodeName": NODES[0]}});
    sleep(Duration::from_secs_f64(1.0 + phase));
    let created = now();
    nodes.create("shop", Edge::sender(&name, 3000, &[&BRANCH.to_string()], changes));
    let datagrams = until_it("it sends", || nodes.datagrams(&name), |all| !all.is_empty());
    let [_, _, number, sent, ..] = &datagrams[0][..] else { panic!("{datagrams:?}") };
    assert_eq!(number, "0", "its first packet was lost");
    nodes.delete(&format!("{PODS}/{name}"));
    until("it is gone", || nodes.get(&format!("{PODS}/{name}")).is_none());
    fs::write(nodes.packet_log(), "").unwrap();
    (Duration::from_micros(sent.parse().unwrap()) - created).as_secs_f64()
}

fn starts(nodes: &TwoNodes, rounds: u32, results: &mut Results) {
    let pair = |round| ["plain", "web"].map(|it| start(nodes, it, round, f64::from(round) / f64::from(rounds)));
    let samples: Vec<_> = (0..rounds).map(pair).collect();
    let [plain, attached] = [0, 1].map(|kind| quantile(samples.iter().map(|it| it[kind]).collect(), 0.5));
    let detail = format!("first packet after {attached:.2} s, against {plain:.2} s");
    results.add("A waiting pod starts later by", attached - plain, "s", Some(0.2), detail);
}

fn rollouts(nodes: &TwoNodes, pods: &[Pod], results: &mut Results) {
    let longest_loss = |_| {
        let flows: Vec<_> = pods.iter().take(4).map(|pod| Flow::start(nodes, pod)).collect();
        flows.iter().for_each(Flow::arrives);
        nodes.roll_out();
        let losses = flows.into_iter().map(|flow| flow.never_leaked().time_lost.as_secs_f64());
        losses.fold(0.0, f64::max)
    };
    let worst = (0..3).map(longest_loss).fold(0.0, f64::max);
    results.add(
        "Packets lost to a rollout of two replicas",
        worst,
        "s",
        Some(0.5),
        "the worst of 4 pods in 3 rollouts".into(),
    );
}

fn agent(nodes: &TwoNodes, results: &mut Results) {
    nodes.is_attached();
    let process = nodes.process_of(&nodes.agents_are_ready()[0], "agent");
    let (before, start) = (cpu_time(&process), Instant::now());
    sleep(REST);
    let share = 100.0 * (cpu_time(&process) - before) / start.elapsed().as_secs_f64();
    results.add(
        format!("The agent's CPU, with {ATTACHED_PODS} pods and a replica"),
        share,
        "% of a core",
        Some(2.0),
        String::new(),
    );
    let status = fs::read_to_string(process.join("status")).unwrap();
    let mebibytes = |field| {
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
    };
    let detail = format!("{:.1} MiB at the end that is not the program's file", mebibytes("RssAnon:"));
    results.add("The agent's peak memory", mebibytes("VmHWM:"), "MiB", Some(24.0), detail);
}

/// In seconds, of all its threads and those that have ended. `stat` counts in hundredths.
fn cpu_time(process: &Path) -> f64 {
    let stat = fs::read_to_string(process.join("stat")).unwrap();
    let user_and_system = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
    user_and_system.map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
}

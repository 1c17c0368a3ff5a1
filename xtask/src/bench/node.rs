//! On a real node: how long a pod takes to its first packet, what admission costs, and the limits of waiting.
//!
//! Pods start one at a time, spread evenly across the kubelet's second, with their images on the node. Most of a start is
//! the kubelet's, which looks at a pod's containers once a second. Admission is 2,000 calls with a 9 KB pod, on one TLS
//! connection over loopback.

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    thread::sleep,
    time::{Duration, Instant, UNIX_EPOCH},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use lab::{
    Cluster, Site, block_on,
    cnf::WAN_TABLE,
    node::{Edge, WAIT, traffic::now},
    until, until_it,
};
use reqwest::Method;
use serde_json::{Value, json};

use super::{Results, quantile};

const FAR: &[&str] = &["203.0.113.1"];
const PODS: &str = "/api/v1/namespaces/default/pods";

impl crate::NodeBench {
    pub fn run(&self, binary: &Path) {
        let mut results = Results::default();
        admission(binary, &mut results);
        let edge = Edge::start();
        first_packets(&edge, self.rounds, &mut results);
        forced_deletions(&edge, self.rounds.min(5), &mut results);
        [1, 30].into_iter().for_each(|count| freed_addresses(&edge, count, &mut results));
        println!("{}\n\n{}", results.table(), json!({"results": results.0}));
    }
}

/// Calls the webhook as an API server does, on one connection, and with nothing else in the way.
fn admission(binary: &Path, results: &mut Results) {
    let (site, address) = (Site::new(Cluster::start(), binary), format!("{}:19443", lab::own_address(19443)));
    let url = format!("https://{address}/inject");
    let webhook = json!({"name": "a.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "clientConfig": {"url": url}});
    let configurations = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
    site.post(configurations, json!({"metadata": {"name": "bench"}, "webhooks": [webhook]}));
    let controller = site.controller(&["--webhook-configuration=bench", &format!("--webhook-bind-address={address}")]);
    until("it is ready", || controller.probe("/readyz") == Some(200));
    let idle = controller.process.peak_memory().unwrap();
    results.add("Memory at rest with the webhook", idle, "MiB", Some(16.0), String::new());

    let bundle =
        site.get(&format!("{configurations}/bench")).unwrap()["webhooks"][0]["clientConfig"]["caBundle"].take();
    let bundle = String::from_utf8(BASE64_STANDARD.decode(bundle.as_str().unwrap()).unwrap()).unwrap();
    let client = lab::http_client(Some(&bundle)).build().unwrap();
    let variables: Vec<_> =
        (0..100).map(|n| json!({"name": format!("VARIABLE_{n}"), "value": "a".repeat(60)})).collect();
    let pod = json!({"spec": {"containers": [{"name": "main", "env": variables}]}});
    let review =
        json!({"request": {"uid": "1", "namespace": "shop", "operation": "CREATE", "object": pod}}).to_string();
    let call = |_| {
        let start = Instant::now();
        let reply = block_on(async { client.post(&url).body(review.clone()).send().await?.text().await }).unwrap();
        assert!(reply.contains("JSONPatch"), "{reply}");
        start.elapsed().as_secs_f64() * 1000.0
    };
    let times: Vec<_> = (0..2000).map(call).collect();
    let detail = format!("median {:.2} ms, a pod of {} KB", quantile(times.clone(), 0.5), review.len() / 1000);
    results.add("Admission, p99", quantile(times, 0.99), "ms", Some(5.0), detail);
}

/// Seconds from a pod's creation.
struct Start {
    address_reported: f64,
    annotated: f64,
    wait_ended: f64,
    first_packet: f64,
    first_steered_packet: f64,
}

/// The kubelet looks at its containers once a second. `phase`, from 0 to 1, says when in that second the pod is made.
fn start(edge: &Edge, pod: Value, phase: f64) -> Start {
    let name = pod["metadata"]["name"].as_str().unwrap().to_owned();
    // The pod before went at one of those looks.
    sleep(Duration::from_secs_f64(1.0 + phase));
    let (created, mut address_reported, mut annotated) = (now(), None, None);
    let since = |time: Duration| time.saturating_sub(created).as_secs_f64();
    edge.create("default", pod);
    let look = || {
        let pod = edge.get(&format!("{PODS}/{name}")).unwrap();
        address_reported = address_reported.or(pod["status"]["podIP"].is_string().then(now));
        annotated = annotated.or(pod["metadata"]["annotations"]["sdewan.akraino.org/steered"].is_string().then(now));
        (pod["metadata"]["uid"].clone(), edge.packets(&name))
    };
    let (uid, packets) = until_it("it is steered", look, |(_, packets)| packets.iter().any(|it| it.table == WAN_TABLE));
    let log = edge.inside(&format!("/var/log/pods/default_{name}_{}/sdewan-wait/0.log", uid.as_str().unwrap()));
    let wait_ended = fs::metadata(log).ok().map(|log| log.modified().unwrap().duration_since(UNIX_EPOCH).unwrap());
    edge.delete(&format!("{PODS}/{name}"));
    until("it is gone", || edge.get(&format!("{PODS}/{name}")).is_none());
    edge.forget_packets();
    let [address_reported, annotated, wait_ended] =
        [address_reported, annotated, wait_ended].map(|it| it.map_or(0.0, since));
    let first_steered_packet = since(packets.iter().find(|it| it.table == WAN_TABLE).unwrap().sent);
    Start { address_reported, annotated, wait_ended, first_packet: since(packets[0].sent), first_steered_packet }
}

fn first_packets(edge: &Edge, rounds: u32, results: &mut Results) {
    let controller = edge.get("/apis/apps/v1/namespaces/sdewan-system/deployments/sdewan-sync").unwrap();
    let image = &controller["spec"]["template"]["spec"]["containers"][0]["image"];
    let idle = json!({"name": "idle", "image": image, "args": ["--version"]});
    // A CNF that steers no pod shows no routes, so the first pod alone waits for one more request.
    edge.create("default", Edge::sender("resident", u32::MAX, &[], json!({})));
    let mut starts: [Vec<Start>; 7] = Default::default();
    for round in 0..rounds {
        let sender = |kind, changes| Edge::sender(&format!("{kind}-{round:03}"), 3000, FAR, changes);
        let unheld = |kind, spec| sender(kind, json!({"metadata": {"labels": {WAIT: "false"}}, "spec": spec}));
        let mut keyless =
            edge.request(Method::POST, &format!("{PODS}?dryRun=All"), Some(&sender("keyless", json!({})))).unwrap();
        keyless["spec"]["initContainers"][0]["env"].as_array_mut().unwrap().truncate(1);
        // In a pod with limits, the injected container is held to its own small ones.
        let mut limited = sender("limited", json!({}));
        limited["spec"]["containers"][0]["resources"] = json!({"limits": {"cpu": "1", "memory": "256Mi"}});
        let pods = [
            unheld("plain", json!({})),
            unheld("idle", json!({"initContainers": [idle]})),
            sender("injected", json!({})),
            limited,
            Edge::taking_go_ahead(Edge::wrapped_in_wait(sender("wrapped", json!({})))),
            keyless,
            Edge::wrapped_in_wait(sender("unaided", json!({}))),
        ];
        let phase = f64::from(round) / f64::from(rounds);
        starts.iter_mut().zip(pods).for_each(|(starts, pod)| starts.push(start(edge, pod, phase)));
    }
    let [plain, idle, injected, limited, wrapped, keyless, unaided] = &starts;
    let median = |starts: &[Start], part: fn(&Start) -> f64| quantile(starts.iter().map(part).collect(), 0.5);
    let first_packet = |starts| median(starts, |it| it.first_packet);
    let leak = format!("unsteered for {:.2} s", median(plain, |it| it.first_steered_packet - it.first_packet));
    results.add("First packet, a plain pod", first_packet(plain), "s", None, leak);
    results.add("First packet, an idle init container", first_packet(idle), "s", None, String::new());
    let steps = format!(
        "{:.2} s: address reported at {:.2}, annotated at {:.2}, wait ends at {:.2}, first packet {:.2} later",
        first_packet(injected),
        median(injected, |it| it.address_reported),
        median(injected, |it| it.annotated),
        median(injected, |it| it.wait_ended),
        median(injected, |it| it.first_packet - it.wait_ended),
    );
    results.add("First packet, injected", first_packet(injected) / first_packet(idle), "x idle", Some(2.0), steps);
    for (name, starts, target) in [
        ("injected, within 50m and 32Mi", limited, Some(2.0)),
        ("wait -- COMMAND", wrapped, Some(1.3)),
        ("injected, with no go-ahead", keyless, None),
        ("wait -- COMMAND, with no go-ahead", unaided, None),
    ] {
        let (ratio, time) = (first_packet(starts) / first_packet(idle), format!("{:.2} s", first_packet(starts)));
        results.add(format!("First packet, {name}"), ratio, "x idle", target, time);
    }
    edge.delete(&format!("{PODS}/resident"));
}

/// A pod that is deleted by force loses its rule while it still runs.
fn forced_deletions(edge: &Edge, rounds: u32, results: &mut Results) {
    let leak = |round| {
        let name = format!("leaking-{round:03}");
        edge.create(
            "default",
            Edge::sender(&name, 100_000, FAR, json!({"spec": {"terminationGracePeriodSeconds": 30}})),
        );
        edge.hears_from(&name);
        edge.delete(&format!("{PODS}/{name}?gracePeriodSeconds=0"));
        until("it is silent", || edge.packets(&name).pop().unwrap().sent + Duration::from_secs(1) < now());
        let leaked: Vec<_> = edge.packets(&name).into_iter().filter(|it| it.table != WAN_TABLE).collect();
        edge.forget_packets();
        leaked.first().zip(leaked.last()).map_or(0.0, |(first, last)| (last.sent - first.sent).as_secs_f64())
    };
    results.add("A force-deleted pod leaks", quantile((0..rounds).map(leak).collect(), 0.5), "s", None, String::new());
}

/// The network plugin keeps a file for each address that it has handed out.
fn freed_addresses(edge: &Edge, count: u32, results: &mut Results) {
    let names: Vec<_> = (0..count).map(|n| format!("leaving-{count}-{n:03}")).collect();
    names.iter().for_each(|name| edge.create("default", Edge::sender(name, 100_000, &[], json!({}))));
    let address = |name: &String| {
        let look = || Some(edge.get(&format!("{PODS}/{name}"))?["status"]["podIP"].as_str()?.to_owned());
        until_it("it has an address", look, Option::is_some).unwrap()
    };
    let addresses: Vec<_> = names.iter().map(address).collect();
    let changes = |verb: &str| {
        let log = edge.shell("kubectl logs deployment/cnf1");
        let time = |address| {
            let line = log.lines().rfind(|line| line.contains(verb) && line.contains(&format!("from {address}/32")))?;
            Some(Duration::from_micros(line.split(' ').next()?.parse().ok()?))
        };
        addresses.iter().map(time).collect::<Option<Vec<_>>>()
    };
    until("all are steered", || changes("add").is_some());
    edge.delete(&format!("{PODS}?labelSelector=app%3Dweb"));
    let mut freed = BTreeMap::new();
    until("all addresses are free", || {
        for address in addresses.iter().filter(|it| !edge.inside(&format!("/var/lib/cni/networks/pods/{it}")).exists())
        {
            freed.entry(address).or_insert_with(now);
        }
        freed.len() == addresses.len()
    });
    let removed = until_it("all rules are gone", || changes("delete"), Option::is_some).unwrap();
    let lags: Vec<_> =
        addresses.iter().zip(removed).map(|(it, at)| at.saturating_sub(freed[it]).as_secs_f64()).collect();
    let median = format!("median {:.2} s", quantile(lags.clone(), 0.5));
    results.add(
        format!("A freed address keeps its rule, {count} at once, longest"),
        quantile(lags, 1.0),
        "s",
        None,
        median,
    );
}

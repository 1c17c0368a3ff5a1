//! Peak memory with the largest selectors, pods and CNF replies that are accepted.

use std::{
    collections::BTreeMap,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use lab::{
    Cluster, Controller, Replica, Site,
    cnf::{KERNEL, LISTS, Options, ROUTES, SINGLE_RULES},
    ip,
};
use serde_json::{Map, Value, json};

use super::Results;

/// The chart's limit, in MiB.
const LIMIT: f64 = 128.0;
const LARGEST_REPLY: usize = 4 << 20;
const MOST_ENTRIES: usize = 40_000;
const SELECTORS: u32 = 20;
const PODS: u32 = 90;

pub fn run(binary: &Path, results: &mut Results) {
    let site = Site::new(Cluster::start(), binary);
    let replicas = [site.cnf("cnf1"), site.replica("cnf1", Options::default())];
    site.pod("web-0", 0);
    site.app("web");
    let mut measure = |what: &str, detail: &str, load: &dyn Fn(&Controller)| {
        let measure = format!("Peak RSS, {what}");
        results.attempt(&measure, |results| {
            let controller = site.controller(&["--check-interval=3s"]);
            load(&controller);
            let peak = controller.process.peak_memory().expect("the controller exited");
            results.add(&measure, peak, "MiB", Some(LIMIT), detail.into());
        });
        replicas.iter().for_each(|replica| replica.router().canned.clear());
    };
    // A pod that comes after everything else is steered only once everything else has been taken in.
    let catch_up = |n| {
        site.pod(&format!("web-{n}"), n);
        patiently("a new pod is steered", || replicas.iter().all(|replica| replica.router().kernel.steers(ip(n))));
    };
    let selectors_settle = || {
        let is_in_sync = |n| site.status(&format!("tenant/large-{n}"))["state"] == "In Sync";
        (0..SELECTORS).for_each(|n| patiently("the large applications are In Sync", || is_in_sync(n)));
    };

    let detail = format!("{PODS} that nothing selects, large by arguments, annotations or labels");
    measure("largest pods", &detail, &|_| {
        (0..PODS).for_each(|n| site.pod_with(&format!("tenant/large-{n}"), 1000 + n, large_pod(n)));
        catch_up(1);
    });
    measure("those and the largest selectors", &format!("{SELECTORS} of 64 times 1,024 values, 1.3 MB each"), &|_| {
        (0..SELECTORS).for_each(|n| site.app_with(&format!("tenant/large-{n}"), large_selector(n)));
        selectors_settle();
    });
    for (n, whose, are_ours) in [(2, "someone else's", false), (3, "the controller's", true)] {
        let what = format!("those and the largest CNF replies, of {whose} records");
        measure(&what, "four kinds of 40,000 entries and 4 MiB, from two replicas", &|controller| {
            catch_up(n);
            serve_largest_replies(controller, &replicas, are_ours);
        });
    }
}

/// Near etcd's limit of 1.5 MB, which also has to hold the managed fields, or at the API server's for annotations.
fn large_pod(n: u32) -> Value {
    let many = |count: u32| Map::from_iter((0..count).map(|key| (format!("k{n}-{key:x}"), json!(""))));
    match n % 30 {
        0 => json!({"metadata": {"labels": many(45_000)}}),
        1 => json!({"metadata": {"annotations": many(28_000)}}),
        _ => json!({"spec": {"containers": [{"name": "main", "image": "app", "args": ["x".repeat(1_450_000)]}]}}),
    }
}

/// As many values as the CRD takes, all different, and as long as etcd then allows.
fn large_selector(n: u32) -> Value {
    let values = |key: u32| Value::from_iter((0..1024).map(|value| format!("v{n:04}-{key:04}-{value:06}")));
    let requirement = |key| json!({"key": format!("k{key}"), "operator": "In", "values": values(key)});
    json!({"spec": {"podSelector": {"matchLabels": null, "matchExpressions": Value::from_iter((0..64).map(requirement))}}})
}

/// `frame` with `count` entries in place of its `*`. An entry's own `*` is padded, so that the reply is as long as any may be.
fn filled(frame: &str, count: usize, entry: impl Fn(u32) -> String) -> String {
    let room = (LARGEST_REPLY - frame.len()) / count - 1;
    let padded = |entry: String| entry.replace('*', &"x".repeat(room.saturating_sub(entry.len())));
    frame.replace('*', &(100_000..).take(count).map(entry).map(padded).collect::<Vec<_>>().join(","))
}

/// Each kind of reply at both limits, with no address in two entries. The records are the controller's, or another's.
fn largest_replies(are_ours: bool) -> BTreeMap<&'static str, String> {
    let list = |n| {
        let name = if are_ours { format!(r#"sdewansync_list_{n}","note":"*"#) } else { format!("{n}*") };
        format!(r#"{{"name":"{name}","iplist":"{}"}}"#, ip(n + 100_000))
    };
    let record = |n| {
        let pin = format!("sdewansync_pin_{}_at_100", ip(n).to_string().replace('.', "_"));
        let name = if are_ours { pin } else { format!("{n}*") };
        format!(r#"{{"name":"{name}","src":"{}","prio":"100","table":"40"}}"#, ip(n))
    };
    let rule = |n| format!(r#"{{"src":"{}","prio":"100","note":"*"}}"#, ip(n + 300_000));
    let route = |n| format!(r#"{{"destination":"{}","note":"*"}}"#, ip(n));
    [
        (LISTS, filled(r#"{"applications":[*]}"#, MOST_ENTRIES, list)),
        (SINGLE_RULES, filled(r#"{"rules":[*]}"#, MOST_ENTRIES, record)),
        (KERNEL, filled(r#"{"status":[*,{"src":"all","prio":"32766","table":"main"}]}"#, MOST_ENTRIES - 1, rule)),
        (ROUTES, filled(r#"{"status":{"40":{"item":[*]}}}"#, MOST_ENTRIES - 1, route)),
    ]
    .into()
}

fn serve_largest_replies(controller: &Controller, replicas: &[Replica], are_ours: bool) {
    let serve = |replies: BTreeMap<_, _>| replicas.iter().for_each(|it| it.router().canned = replies.clone());
    let is_logged = |start: usize, words: &str| {
        let log = controller.log();
        replicas.iter().all(|it| log[start..].lines().any(|line| line.contains(&it.pod) && line.contains(words)))
    };
    // A reply past the limit comes first, so that the end of its fault proves that the next was accepted.
    serve([(SINGLE_RULES, filled(r#"{"rules":[*]}"#, LARGEST_REPLY / 4, |_| "{}".into()))].into());
    patiently("too many entries are refused", || is_logged(0, "or has over"));
    let start = controller.log().len();
    serve(largest_replies(are_ours));
    patiently("the largest replies are accepted", || is_logged(start, "replica has recovered"));
    replicas.iter().for_each(|replica| _ = replica.take_requests());
    for replica in replicas {
        let mut served = Vec::new();
        patiently("they have been read again", || {
            served.extend(replica.take_requests().into_iter().filter(|it| !it.is_write()).map(|it| it.path));
            [(LISTS, 2), (ROUTES, 1)].iter().all(|(path, n)| served.iter().filter(|it| it == path).count() >= *n)
        });
    }
}

/// A debug build takes longer over these replies than the lab waits.
fn patiently(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(150), "waited in vain until {what}");
        sleep(Duration::from_millis(100));
    }
}

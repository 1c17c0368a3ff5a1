//! `apply` across 200 contexts on two real API servers, with and without dead ones, and `diff`.
//!
//! Each context has a namespace of its own. Half of the dead ones refuse connections, and half hang. The times of `apply`
//! are medians of three runs. The `diff` changes a selector, so it lists each site's pods.

use std::{
    net::TcpListener,
    path::Path,
    time::{Duration, Instant},
};

use lab::{
    Cluster, Process, Site,
    cluster::{ADMIN_TOKEN, write_kubeconfig},
    manifest_of_app, until,
};
use serde_json::json;

use super::{Results, quantile};

const CONTEXTS: usize = 200;

pub fn run(binary: &Path, results: &mut Results) {
    let sites = [(); 2].map(|()| Site::new(Cluster::start(), binary));
    let _running = sites.each_ref().map(|site| (site.cnf("cnf1"), site.controller(&["--check-interval=30s"])));
    // Each context has a namespace of its own, so that each apply is a real write and a real wait.
    (0..CONTEXTS).for_each(|n| sites[n % 2].pod(&format!("site-{n}/web"), n as u32));
    // The first run warms the servers, and gives each context an application.
    let mut runs = vec![apply(&sites, 0, false)];
    let (seconds, memory) = diff(&sites);
    results.add("Peak RSS of diff over 200 contexts", memory, "MiB", Some(100.0), format!("{seconds:.1} s"));
    runs.extend((1..7).map(|run| apply(&sites, run, run % 2 == 1)));
    let median = |first| quantile(runs.iter().skip(first).step_by(2).map(|(seconds, _)| *seconds).collect(), 0.5);
    let (with_dead, all_live) = (median(1), median(2));
    let detail = format!("{with_dead:.2} s; {all_live:.2} s with none dead");
    results.add("apply to 200 contexts, 20 dead: the live ones done", with_dead / all_live, "x", Some(1.25), detail);
    let memory = runs.iter().map(|(_, memory)| *memory).fold(0.0, f64::max);
    results.add("Peak RSS of that apply", memory, "MiB", Some(100.0), String::new());
}

/// Seconds and peak memory, for a change that makes each site list its applications and pods.
fn diff(sites: &[Site; 2]) -> (f64, f64) {
    let [kubeconfig, manifest, log] = ["run-0.kubeconfig", "diff.json", "diff.log"].map(|name| sites[0].file(name));
    let typo = json!({"appNamespace": null, "podSelector": {"matchLabels": {"app": "wbe"}}});
    let typo = manifest_of_app("run-0", &json!({"metadata": {"namespace": null}, "spec": typo}));
    std::fs::write(&manifest, typo.to_string()).unwrap();
    let mut command = sites[0].binary().env("KUBECONFIG", kubeconfig).command(&["diff", "--all-contexts", "-f"]);
    let (start, mut memory) = (Instant::now(), 0.0);
    let mut process = Process::spawn(command.arg(manifest), &log);
    while process.exit_status().is_none() {
        memory = process.peak_memory().unwrap_or(memory);
        std::thread::sleep(Duration::from_millis(5));
    }
    let output = std::fs::read_to_string(&log).unwrap();
    assert!(process.ends().code() == Some(1) && output.matches("wbe").count() == 1, "{output}");
    (start.elapsed().as_secs_f64(), memory)
}

/// Seconds until the live sites are done, and peak memory.
fn apply(sites: &[Site; 2], run: usize, with_dead: bool) -> (f64, f64) {
    let hung = TcpListener::bind("127.0.0.1:0").unwrap();
    let refusing = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let context = |n: usize| {
        let mut context = sites[n % 2].context(&format!("site-{n}"), ADMIN_TOKEN);
        context.namespace = Some(context.name.clone());
        if with_dead && n.is_multiple_of(10) {
            context.cluster["server"] =
                format!("https://{}", if n.is_multiple_of(20) { refusing } else { hung.local_addr().unwrap() }).into();
        }
        context
    };
    let [kubeconfig, manifest, log] =
        ["kubeconfig", "json", "log"].map(|end| sites[0].file(&format!("run-{run}.{end}")));
    write_kubeconfig(&kubeconfig, &(0..CONTEXTS).map(context).collect::<Vec<_>>());
    let anywhere = json!({"metadata": {"namespace": null}, "spec": {"appNamespace": null}});
    std::fs::write(&manifest, manifest_of_app(&format!("run-{run}"), &anywhere).to_string()).unwrap();

    let mut command = sites[0].binary().env("KUBECONFIG", kubeconfig).command(&["apply", "--all-contexts", "-f"]);
    let (start, mut memory) = (Instant::now(), 0.0);
    let process = Process::spawn(command.arg(manifest), &log);
    until("the live sites are done", || {
        memory = process.peak_memory().unwrap_or(memory);
        std::fs::read_to_string(&log).unwrap().matches("application In Sync").count()
            == CONTEXTS - usize::from(with_dead) * 20
    });
    let seconds = start.elapsed().as_secs_f64();
    std::thread::sleep(Duration::from_secs(2));
    (seconds, memory)
}

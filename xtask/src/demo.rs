//! The real binary on a real API server, narrated.

use std::{path::Path, time::Duration};

use lab::{
    Cluster, Controller, Program, Replica, Site, block_on,
    cluster::{ADMIN_TOKEN, write_kubeconfig},
    cnf::{Change, MAIN_TABLE, WAN_TABLE},
    ip, pod_path, running_container, until,
};
use serde_json::{Value, json};

const ROUTE: &str = "config/samples/route.yaml";
const SAMPLE: &str = "config/samples/application.yaml";
const SPLIT_TUNNEL: &str = "config/samples/split-tunnel.yaml";
const STEERED: &str = "sdewan.akraino.org/steered";

struct Stage {
    controller: Controller,
    cnf: Replica,
    site: Site,
}

pub fn run(binary: &Path, sites: u32, keep: bool) {
    heading("Starting a real etcd and kube-apiserver for each site. The CNF and the kubelet are simulated");
    let start = |_| {
        let site = Site::new(Cluster::start(), binary);
        Stage { cnf: site.cnf("cnf1"), controller: site.controller(&["--check-interval=30s"]), site }
    };
    let stages: Vec<_> = (0..sites).map(start).collect();
    let contexts = stages.iter().zip(1..).map(|(stage, n)| stage.site.context(&format!("site-{n}"), ADMIN_TOKEN));
    let kubeconfig = stages[0].site.file("sites.kubeconfig");
    write_kubeconfig(&kubeconfig, &contexts.collect::<Vec<_>>());
    match &stages[..] {
        [stage] => one_site(stage),
        _ => many_sites(&stages, &stages[0].site.binary().env("KUBECONFIG", &kubeconfig)),
    }
    if keep {
        heading("Running until Ctrl-C. In another terminal:");
        let folders =
            [binary, &lab::tools::tool("kubectl")].map(|program| program.parent().unwrap().display().to_string());
        println!("  export KUBECONFIG={} PATH={}:$PATH", kubeconfig.display(), folders.join(":"));
        println!(
            "  kubectl apply -f {SAMPLE}\n  kubectl run mine --image=nginx --labels=app=web\n  sdewan-sync explain mine"
        );
        println!("The controller's log is {}", stages[0].controller.log_file().display());
        play_kubelet(&stages);
    }
}

fn heading(text: &str) {
    println!("\n== {text}");
}

fn show(program: &Program, name: &str, arguments: &str) -> bool {
    println!("$ {name} {arguments}");
    program.command(&arguments.split(' ').collect::<Vec<_>>()).status().unwrap().success()
}

impl Stage {
    fn show_rules(&self, numbers: impl IntoIterator<Item = u32>) {
        self.cnf.steers(numbers);
        let rules = self.cnf.router().kernel.all();
        println!("The CNF's rules:{}", if rules.is_empty() { " none" } else { "" });
        rules.iter().for_each(|rule| println!("  {rule}"));
    }

    /// Waits until the first pod's packets leave by this device.
    fn show_way(&self, device: &str) {
        until(&format!("packets leave by {device}"), || {
            self.cnf.router().device_for(ip(1), [203, 0, 113, 1].into()) == device
        });
        println!("The CNF's table 40:");
        self.cnf.router().routes.of(WAN_TABLE).iter().for_each(|route| println!("  {route}"));
    }

    fn kubectl(&self, arguments: &str) {
        assert!(show(&self.site.program(lab::tools::tool("kubectl")), "kubectl", arguments));
    }
}

fn one_site(stage: &Stage) {
    let Stage { site, cnf, .. } = stage;
    heading("Three pods start. The sample route leads into the WAN, and the sample application selects the pods");
    cnf.router().routes.clear(WAN_TABLE);
    stage.kubectl(&format!("apply -f {ROUTE}"));
    (1..=3).for_each(|n| site.pod(&format!("web-{n}"), n));
    stage.kubectl(&format!("apply -f {SAMPLE}"));
    stage.show_rules(1..=3);
    site.reports("web", "InSync");
    site.route_reports("wan", "InSync");
    stage.kubectl("get sdewanapplications,sdewanroutes");

    heading("The uplink goes down: steered packets are dropped, and none leaks. Then it returns");
    cnf.router().routes.take_down("net1");
    stage.show_way("lo");
    site.route_reports("wan", "RouteNotAdded");
    stage.kubectl("get sdewanroutes -o wide");
    cnf.router().routes.down.clear();
    stage.show_way("net1");

    heading("web-2 restarts at a new address, and web-3 is removed");
    site.delete_pod("web-2");
    site.pod("web-2", 4);
    site.delete_pod("web-3");
    stage.show_rules([1, 4]);

    heading("The CNF's container restarts and comes back empty");
    site.restart_container(cnf, || {});
    stage.show_rules([1, 4]);

    heading("The CNF hangs, and a pod that must not start unsteered is created");
    cnf.hang(true);
    site.pod_with(
        "gated",
        5,
        json!({"spec": {"readinessGates": [{"conditionType": STEERED}]}, "status": {"phase": "Pending"}}),
    );
    let file = site.file("steered");
    std::fs::write(&file, "").unwrap();
    println!("Its init container runs: sdewan-sync wait --file /etc/sdewan/steered --address {}", ip(5));
    let arguments = ["wait", "--file", file.to_str().unwrap(), "--address", &ip(5).to_string()];
    let mut init = site.binary().command(&arguments).spawn().unwrap();
    site.reports("web", "Unreachable");
    until("the gate says why", || site.get(&pod_path("gated")).unwrap().to_string().contains("Unreachable"));
    show(&site.binary(), "sdewan-sync", "explain gated");
    assert!(init.try_wait().unwrap().is_none());

    heading("The CNF answers again: the rule is added, and only then does the pod start");
    cnf.hang(false);
    until("the init container ends", || {
        let pod = site.get(&pod_path("gated")).unwrap();
        std::fs::write(&file, pod["metadata"]["annotations"][STEERED].as_str().unwrap_or("")).unwrap();
        init.try_wait().unwrap().is_some()
    });
    assert!(init.wait().unwrap().success());
    stage.show_rules([1, 4, 5]);
    cnf.never_dropped([1, 4, 5]);

    split_tunnel(stage);

    heading("The first application is deleted. Until now the controller took none of its running pods' rules");
    stage.kubectl(&format!("delete -f {SAMPLE}"));
    stage.show_rules([]);
}

fn split_tunnel(stage: &Stage) {
    let Stage { site, cnf, .. } = stage;
    heading("A second application steers only its pod's traffic to the branch ranges, less one subnet");
    site.pod_with("billing", 6, json!({"metadata": {"labels": {"app": "billing"}}}));
    stage.kubectl(&format!("apply -f {SPLIT_TUNNEL}"));
    site.reports("split-tunnel", "InSync");
    stage.show_rules([1, 4, 5]);
    for (destination, table) in [("10.20.1.1", WAN_TABLE), ("10.20.99.1", MAIN_TABLE), ("203.0.113.1", MAIN_TABLE)] {
        assert_eq!(cnf.router().kernel.table_for(ip(6), destination.parse().unwrap()), table);
        println!("From {} to {destination}: {}", ip(6), if table == WAN_TABLE { "steered" } else { "not steered" });
    }
    assert!(show(&site.binary(), "sdewan-sync", "explain billing"));
    stage.kubectl(&format!("delete -f {SPLIT_TUNNEL}"));
    cnf.never_dropped([1, 4, 5]);
}

fn many_sites(stages: &[Stage], program: &Program) {
    stages.iter().for_each(|stage| (1..=2).for_each(|n| stage.site.pod(&format!("web-{n}"), n)));
    let (down, up) = stages.split_last().unwrap();
    heading(&format!("site-{} is down. The others go ahead, and it is waited for", stages.len()));
    down.site.stop_api();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            up.iter().for_each(|stage| _ = stage.site.reports("web", "InSync"));
            down.site.start_api();
        });
        assert!(!show(program, "sdewan-sync", "status --all-contexts"));
        assert!(show(program, "sdewan-sync", &format!("apply -f {SAMPLE} --all-contexts --group demo")));
    });
    heading("It came back, and every site steers its pods");
    assert!(show(program, "sdewan-sync", "status --all-contexts"));
    down.show_rules([1, 2]);
    a_typo(stages, program);
    heading("Deleting succeeds once every CNF is clear");
    assert!(show(program, "sdewan-sync", "delete --group demo --all-contexts"));
    assert!(stages.iter().all(|stage| stage.cnf.steered().is_empty()));
    down.show_rules([]);
}

fn a_typo(stages: &[Stage], program: &Program) {
    let (sample, typo) =
        (std::fs::read_to_string(lab::project_root().join(SAMPLE)).unwrap(), stages[0].site.file("typo.yaml"));
    std::fs::write(&typo, sample.replace("app: web", "app: wbe")).unwrap();
    let typo = typo.strip_prefix(lab::project_root()).unwrap_or(&typo).display();
    let everywhere = "--context site-* --group demo";
    heading("The selector is mistyped. A diff shows what that would do");
    assert!(!show(program, "sdewan-sync", &format!("diff -f {typo} {everywhere}")));
    heading("Someone applies it all the same. It is refused, and every pod keeps its rule");
    assert!(!show(program, "sdewan-sync", &format!("apply -f {typo} {everywhere} --max-parallel 1")));
    stages[1..].iter().for_each(|stage| stage.cnf.never_dropped([1, 2]));
    stages[0].show_rules([1, 2]);
}

/// Reports its containers as running, at the address that it has or else at the nth.
fn start_pod(site: &Site, pod: &Value, n: u32) {
    let [namespace, name] = ["namespace", "name"].map(|field| pod["metadata"][field].as_str().unwrap());
    let address = pod["status"]["podIP"].as_str().map_or(ip(n).to_string(), String::from);
    let containers = pod["spec"]["containers"].as_array().into_iter().flatten();
    let containers = Vec::from_iter(containers.map(|it| running_container(it["name"].as_str().unwrap(), true, 0)));
    let status = json!({"status": {"phase": "Running", "podIP": address, "containerStatuses": containers}});
    // Its user may have deleted it meanwhile, so a refusal is no fault.
    site.request(reqwest::Method::PATCH, &(pod_path(&format!("{namespace}/{name}")) + "/status"), Some(&status));
}

/// Starts each new pod, and prints each change to the rules.
fn play_kubelet(stages: &[Stage]) {
    let (mut shown, mut next) =
        (stages.iter().map(|stage| stage.cnf.router().kernel.history.len()).collect::<Vec<_>>(), 10);
    let mut interrupt =
        block_on(async { tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt()).unwrap() });
    while block_on(async { tokio::time::timeout(Duration::from_millis(200), interrupt.recv()).await }).is_err() {
        for ((stage, shown), site) in stages.iter().zip(&mut shown).zip(1..) {
            let pods = stage.site.get("/api/v1/pods").unwrap_or_default();
            let is_new = |pod: &&Value| pod["status"]["containerStatuses"].is_null();
            for pod in pods["items"].as_array().into_iter().flatten().filter(is_new) {
                start_pod(&stage.site, pod, next);
                next += 1;
            }
            let history = &stage.cnf.router().kernel.history;
            for change in &history[std::mem::replace(shown, history.len())..] {
                let sign = if change.change == Change::Steered { '+' } else { '-' };
                println!("site-{site}: {sign} from {} lookup 40", change.address);
            }
        }
    }
}

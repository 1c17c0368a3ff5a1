//! Metrics, Events, logs, dry runs and `release`.

use lab::{app_path, cnf::Options, ip, until_it};
use serde_json::{Value, json};

use crate::{gates::gated, routes::warns, running, running_with, site};

#[test]
fn metrics_count_what_happens_and_cover_what_the_alerts_and_the_manual_name() {
    let (site, cnf, controller) = running_with(Options::default(), &["--log-format=json"], [1]);
    site.pod("web-2", 2);
    cnf.steers([1, 2]);
    controller.exports(r#"sdewan_steered_addresses{cnf="default/cnf1"} 2"#);
    controller.exports(r#"sdewan_cnf_requests_total{kind="write",outcome="ok"} 2"#);
    controller.exports(r#"sdewan_applications{reason="InSync"} 1"#);
    cnf.stop();
    site.pod("web-3", 3);
    controller.exports(r#"sdewan_wanted_addresses{cnf="default/cnf1"} 3"#);
    let metrics = controller.exports(r#"sdewan_failing_replicas{cnf="default/cnf1"} 1"#);
    assert!(metrics.contains(r#"outcome="unreachable""#) && !metrics.contains("sdewan_time_to_steer_seconds_count 0"));
    for text in
        [include_str!("../../deploy/helm/sdewan-sync/files/alerts.yaml"), include_str!("../../docs/reference.md")]
    {
        let names =
            text.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("sdewan_"));
        assert_eq!(names.filter(|name| !metrics.contains(name)).collect::<Vec<_>>(), [""; 0]);
    }
    let log = controller.log();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["addresses"] == ip(2).to_string() && line["application"] == "default/web"));
}

#[test]
fn events_mark_changes_of_state_and_do_not_flood() {
    let (site, cnf, _controller) = running([0]);
    for n in 1..4 {
        cnf.stop();
        site.pod(&format!("web-{n}"), n);
        site.reports("web", "Unreachable");
        cnf.resume();
        site.reports("web", "InSync");
    }
    site.app_with("witness", json!({"spec": {"cnfPurpose": "absent"}}));
    let events = until_it("the last Event is there", || site.events(), |events| events.to_string().contains("NoCnf"));
    let told = Value::from_iter(events.as_array().unwrap().iter().map(|it| json!([it["type"], it["reason"]])));
    assert_eq!(told, json!([["Normal", "InSync"], ["Warning", "Unreachable"], ["Warning", "NoCnf"]]));
}

#[test]
fn a_dry_run_logs_each_write_once_and_changes_nothing() {
    let site = site();
    let cnf = site.cnf("cnf1");
    cnf.router().add_list("web", [ip(1), ip(8)]);
    cnf.router().kernel.add(ip(9), None);
    site.pod("web-1", 1);
    site.pod_with("web-2", 2, gated());
    site.app("web");
    let everything = || (site.kubectl(&["get", "sdewanapplications,pods,leases", "-o=yaml"]).succeeds(), site.events());
    let before = everything();
    let controller = site.controller(&["--dry-run", "--leader-elect"]);
    controller.logs("would delete list web");
    controller.logs("nothing more would be written");
    controller.exports("sdewan_leader 0");
    cnf.rests();
    let log = controller.log();
    assert_eq!(log.matches(&format!("addresses={}\n", ip(2))).count(), 1, "{log}");
    assert!(log.lines().any(|line| line.contains("no known owner") && line.contains(&ip(9).to_string())));
    assert_eq!((cnf.writes(), everything()), (0, before));
}

#[test]
fn release_keeps_the_rules_and_waits_for_the_controller_to_be_stopped() {
    let (site, cnf, controller) = running_with(Options::default(), &["--leader-elect"], [1]);
    site.patch(
        &app_path("web"),
        json!({"metadata": {"finalizers": ["sdewan.akraino.org/steering", "example.com/theirs"]}}),
    );
    site.cli(&["release", "--keep-rules"]).fails_with("still running");
    drop(controller);
    assert!(site.cli(&["release", "--keep-rules"]).succeeds().contains("released default/web"));
    assert_eq!(site.get(&app_path("web")).unwrap()["metadata"]["finalizers"], json!(["example.com/theirs"]));
    cnf.steers([1]);
}

#[test]
fn release_removes_the_rules_and_frees_only_what_it_could_clear() {
    let (site, one, controller) = running(1..4);
    let two = site.cnf("cnf2");
    site.app_with("other", json!({"spec": {"cnfPurpose": "cnf2"}}));
    site.reports("other", "InSync");
    drop(controller);
    for _run in 0..2 {
        let elsewhere = site.cli(&["release", "--remove-rules", "--cnf-namespaces=edge"]);
        elsewhere.fails_with("default/web: any rules that it has on the CNF default/cnf1 are left");
        assert!(site.status("web")["message"].as_str().unwrap().contains("were left") && one.steered().len() == 3);
    }
    two.stop();
    site.cli(&["release", "--remove-rules", "--timeout=5s"]).fails_with(&format!("default/other: Replica {}", two.pod));
    let has_finalizer = |name| site.get(&app_path(name)).unwrap()["metadata"]["finalizers"].is_array();
    assert_eq!((one.steered().len(), has_finalizer("web"), has_finalizer("other")), (0, false, true));
    two.resume();
    let astray = site.binary().env("SDEWAN_SYNC_CONTEXT", "absent");
    astray.run(&["release", "--remove-rules"]).fails_with("no context \"absent\"");
    let (reader, closed) = std::io::pipe().unwrap();
    drop(reader);
    let mut unheard = site.binary().command(&["release", "--remove-rules"]);
    assert!(unheard.stdout(closed.try_clone().unwrap()).stderr(closed).status().unwrap().success());
    assert!(two.steered().is_empty() && !has_finalizer("other"));
}

#[test]
fn release_clears_a_cnf_that_nothing_names_and_members_rules_with_no_record() {
    let site = site();
    let (named, forgotten) = (site.cnf("cnf1"), site.cnf("cnf2"));
    named.router().add_list("my-app", [ip(1)]);
    (0..60).for_each(|n| _ = forgotten.router().add_list(&format!("sdewansync_list_{n}"), [ip(n)]));
    forgotten.options().costs.request = std::time::Duration::from_millis(20);
    site.pod("web-1", 1);
    site.app("my-app");
    site.cli(&["release", "--remove-rules"]).succeeds();
    assert!(named.steered().is_empty() && forgotten.steered().is_empty());
}

#[test]
fn an_edit_that_loses_every_pod_raises_a_warning_however_long_the_name() {
    let (site, _cnf, _controller) = running([1]);
    let name = vec!["a".repeat(62); 4].join(".");
    site.app(&name);
    site.reports(&name, "InSync");
    site.patch(&app_path(&name), json!({"spec": {"podSelector": {"matchLabels": {"app": "wbe"}}}}));
    warns(&site, "NoPods");
    assert!(site.reports(&name, "InSync")["message"].to_string().contains("app=web"));
}

#[test]
fn one_search_of_the_log_tells_who_had_an_address_and_when() {
    let (site, cnf, controller) = running([5]);
    site.delete_pod("web-5");
    cnf.steers([]);
    site.pod("heir", 5);
    cnf.steers([5]);
    controller.logs("pod=default/heir");
    let log = controller.log();
    let lines = log.lines().filter(|line| line.contains(&format!("address={} ", ip(5))));
    assert_eq!(
        lines.map(|line| line.split_once(" pod ").unwrap().1).collect::<Vec<_>>(),
        [("joined", "web-5", ""), ("left", "web-5", r#" cause="it was deleted""#), ("joined", "heir", "")].map(
            |(verb, pod, cause)| format!("{verb} pod=default/{pod} address={} application=default/web{cause}", ip(5))
        )
    );
}

#[test]
fn a_log_that_nobody_reads_stops_neither_steering_nor_the_exit() {
    let site = site();
    let (cnf, pipe) = (site.cnf("cnf1"), site.file("unread"));
    lab::tools::run(std::process::Command::new("mkfifo").arg(&pipe));
    let mut unread = std::fs::File::options().read(true).write(true).open(&pipe).unwrap();
    std::io::Write::write_all(&mut unread, &[b'.'; 64 << 10]).unwrap();
    let arguments = ["run", "--metrics-bind-address=0", "--health-probe-bind-address=0"];
    let mut controller = lab::Process::spawn(&mut site.binary().command(&arguments), &pipe);
    site.pod("web-1", 1);
    site.app("web");
    cnf.steers([1]);
    controller.signal("TERM");
    assert!(controller.ends().success());
}

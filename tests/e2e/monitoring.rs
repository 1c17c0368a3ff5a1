//! The chart's alerts and dashboard, held to promtool and to what the controller really exports.

use std::fs;

use lab::{
    Controller, Program, ip, project_root,
    tools::{debian_tool, tool},
    until_it,
};
use serde_json::{Value, json};

use crate::{gates::gated, install::CHART, running};

fn promtool() -> Program {
    Program::new(debian_tool("promtool", "prometheus"))
}

fn file_of(content: &Value) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content.to_string()).unwrap();
    file
}

/// Waits until these alerts and no others would fire, were the metrics to stay as they are for ten minutes.
#[track_caller]
fn would_fire(controller: &Controller, alerts: &[&str]) {
    let series = |line: &str| {
        let (series, value) = line.rsplit_once(' ').unwrap();
        let is_running_clock = series.split('{').next().unwrap().ends_with("_seconds") && value != "0";
        json!({"series": series, "values": format!("{value}+{}x10", if is_running_clock { 60 } else { 0 })})
    };
    let expected: Vec<_> =
        alerts.iter().map(|it| json!({"labels": format!("{{alertname={it:?}}}"), "value": 1})).collect();
    let query = json!({"expr": r#"group by (alertname) (ALERTS{alertstate="firing"})"#, "eval_time": "10m", "exp_samples": expected});
    let evaluate = || {
        let input: Vec<_> = controller.metrics().lines().filter(|line| !line.starts_with('#')).map(series).collect();
        let test = json!({"interval": "1m", "input_series": input, "promql_expr_test": [query]});
        let file =
            file_of(&json!({"rule_files": [project_root().join(CHART).join("files/alerts.yaml")], "tests": [test]}));
        promtool().run(&["test", "rules", file.path().to_str().unwrap()])
    };
    until_it(&format!("{alerts:?} would fire"), evaluate, |ran| ran.success);
}

#[test]
fn the_alerts_pass_their_tests_and_are_in_the_manual() {
    promtool().run(&["test", "rules", "deploy/alerts.test.yaml"]).succeeds();
    let read = |path: &str| fs::read_to_string(project_root().join(path)).unwrap();
    let alerts: Value = serde_saphyr::from_str(&read(&format!("{CHART}/files/alerts.yaml"))).unwrap();
    for rule in alerts["groups"][0]["rules"].as_array().unwrap() {
        let name = rule["alert"].as_str().unwrap();
        assert!(read("docs/operating.md").contains(name) && read("deploy/alerts.test.yaml").contains(name), "{name}");
    }
}

#[test]
fn real_faults_raise_their_alerts_and_a_healthy_site_none() {
    let (site, cnf, controller) = running([1, 2, 3]);
    would_fire(&controller, &[]);

    let routes = std::mem::take(&mut cnf.router().routes.tables);
    would_fire(&controller, &["SdewanNoRoute"]);
    cnf.router().routes.tables = routes;

    site.pod_with("held", 8, json!({"metadata": {"labels": {"app": "typo"}}, "spec": gated()["spec"]}));
    would_fire(&controller, &["SdewanPodsHeld"]);
    site.delete_pod("held");
    would_fire(&controller, &[]);

    cnf.stop();
    site.delete_pod("web-3");
    would_fire(&controller, &["SdewanReplicaFailing", "SdewanStaleRules", "SdewanPodsNotSteered"]);
    cnf.resume();
    would_fire(&controller, &[]);
    assert!(!cnf.steered().contains(&ip(3)));

    site.delete("/apis/apps/v1/namespaces/default/deployments/cnf1");
    would_fire(&controller, &["SdewanNoCnf"]);
}

#[test]
fn the_dashboards_queries_parse_and_name_only_metrics_that_exist() {
    let only = ["template", CHART, "--set=dashboard.enabled=true", "--show-only=templates/dashboard.yaml"];
    let map: Value = serde_saphyr::from_str(&Program::new(tool("helm")).run(&only).succeeds()).unwrap();
    let text = map["data"]["sdewan-sync.json"].as_str().unwrap();
    let dashboard: Value = serde_json::from_str(text).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let query = |target: &Value| target["expr"].as_str().unwrap().replace("$__rate_interval", "5m");
    let rules: Vec<_> = targets.map(|target| json!({"record": "query", "expr": query(target)})).collect();
    let file = file_of(&json!({"groups": [{"name": "dashboard", "rules": rules}]}));
    assert!(!promtool().run(&["check", "rules", file.path().to_str().unwrap()]).succeeds().contains(" 0 rules"));

    let (_site, _cnf, controller) = running([1]);
    let metrics = controller.exports(r#"sdewan_applications{reason="InSync"} 1"#);
    let exported: Vec<_> = metrics.lines().filter_map(|line| line.split(['{', ' ']).next()).collect();
    let named = text.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("sdewan_"));
    let (known, unknown): (Vec<_>, Vec<_>) = named.partition(|name| exported.contains(name));
    assert!(!known.is_empty() && unknown.is_empty(), "{unknown:?}");
}

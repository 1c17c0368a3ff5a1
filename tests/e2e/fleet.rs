//! `apply`, `status` and `delete` across clusters.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    time::{Duration, Instant},
};

use lab::{
    Cluster, Process, Program, Site, app_path,
    cluster::{ADMIN_TOKEN, Context, write_kubeconfig},
    ip, manifest_of_app, until, until_it,
};
use serde_json::{Value, json};

use crate::{BINARY, running, site};

const SAMPLE: &str = "config/samples/application.yaml";
const SHOP: &str = "
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  selector: {matchLabels: {app: web}}
  template: {metadata: {labels: {app: web}}, spec: {containers: [{name: web, image: web}]}}
---
apiVersion: batch.sdewan.akraino.org/v1alpha1
kind: SdewanApplication
metadata: {name: web, namespace: shop}
spec: {cnfPurpose: cnf1, podSelector: {}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: shop}}
";
const WORKLOAD: &str = "/apis/apps/v1/namespaces/shop/deployments/web";

fn across(site: &Site, contexts: &[Context]) -> Program {
    write_kubeconfig(&site.file("sites"), contexts);
    site.binary().env("KUBECONFIG", site.file("sites"))
}

/// Runs in the background, and `says` waits for words in its output.
pub struct Background(pub Process, std::path::PathBuf);

impl Background {
    pub fn start(site: &Site, program: &Program, arguments: &[&str]) -> Self {
        let log = site.file(&format!("{}.log", arguments[0]));
        Self(Process::spawn(&mut program.command(arguments), &log), log)
    }

    #[track_caller]
    pub fn says(&self, words: &[&str]) {
        let in_order = |output: &String| {
            words.iter().try_fold(output.as_str(), |rest, word| Some(rest.split_once(word)?.1)).is_some()
        };
        until_it(&format!("it says {words:?}"), || fs::read_to_string(&self.1).unwrap(), in_order);
    }
}

#[test]
fn an_unreachable_site_is_waited_for_and_holds_up_no_other() {
    let sites = [site(), site()];
    let cnfs = sites.each_ref().map(|site| site.cnf("cnf1"));
    sites.iter().for_each(|site| site.pod("web-1", 1));
    let _controllers = sites.each_ref().map(|site| site.controller(&[]));
    let [hub, edge] = &sites;
    let program = across(hub, &[edge.context("edge", ADMIN_TOKEN), hub.context("hub", ADMIN_TOKEN)]);
    edge.stop_api();
    let watch = Background::start(hub, &program, &["status", "--all-contexts", "--watch", "-o", "json"]);
    let mut apply = Background::start(hub, &program, &["apply", "-f", SAMPLE, "--all-contexts"]);
    apply.says(&["hub: applied 1 object; 1 application In Sync"]);
    let table =
        program.run(&["status", "--context", "hub", "--context", "edge"]).fails_with("1 site could not be read");
    assert!(
        table
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
            .contains("hub default web In Sync cnf1 1/1 1/1 True edge - - Unreachable")
    );

    edge.start_api();
    assert!(apply.0.ends().success());
    assert!(cnfs.iter().all(|cnf| cnf.steered() == [ip(1)].into()));
    let rows: Value = serde_json::from_str(&program.run(&["status", "web", "-o", "json"]).succeeds()).unwrap();
    let row = json!({
        "site": "edge", "read": true, "kind": "SdewanApplication", "namespace": "default", "name": "web",
        "state": "In Sync", "message": "", "cnf": "cnf1",
        "steeredPods": 1, "selectedPods": 1, "replicasInSync": 1, "replicas": 1, "routed": true,
        "members": [{"namespace": "default", "name": "web-1", "addresses": [ip(1)], "steered": true}],
    });
    assert_eq!(rows, json!({"items": [row]}));
    let on_edge = |state| {
        format!(r#""edge","read":true,"kind":"SdewanApplication","namespace":"default","name":"web","state":"{state}""#)
    };
    watch.says(&["Unreachable", &on_edge("In Sync")]);

    edge.stop_api();
    let mut delete = Background::start(hub, &program, &["delete", "-f", SAMPLE, "--all-contexts"]);
    delete.says(&["edge: waiting: unreachable"]);
    watch.says(&[&on_edge("In Sync"), "Unreachable"]);
    edge.start_api();
    assert!(delete.0.ends().success());
    assert!(cnfs.iter().all(|cnf| cnf.steered().is_empty()));
    watch.says(&[&on_edge("Deleted")]);
    assert!(program.run(&["delete", "-f", SAMPLE]).succeeds().contains("nothing to delete"));
}

#[test]
fn what_retrying_cannot_fix_fails_at_once_and_the_summary_names_each_site() {
    let (site, hung) = (Site::new(Cluster::shared_without_crd(), BINARY), TcpListener::bind("127.0.0.1:0").unwrap());
    site.post("/api/v1/namespaces/default/serviceaccounts", json!({"metadata": {"name": "nobody"}}));
    let powerless = site.post("/api/v1/namespaces/default/serviceaccounts/nobody/token", json!({"spec": {}}));
    let mut contexts = [
        site.context("bare", ADMIN_TOKEN),
        site.context("expired", "wrong"),
        site.context("powerless", powerless["status"]["token"].as_str().unwrap()),
        site.context("untrusted", ADMIN_TOKEN),
        site.context("hung", ADMIN_TOKEN),
    ];
    fs::write(site.file("other.crt"), lab::pki::Certificate::issue("other").ca).unwrap();
    contexts[3].cluster["certificate-authority"] = json!(site.file("other.crt"));
    contexts[4].cluster["server"] = format!("https://{}", hung.local_addr().unwrap()).into();
    let output = across(&site, &contexts)
        .run(&["apply", "-f", SAMPLE, "--all-contexts", "--timeout=4s"])
        .fails_with("5 of 5 sites");
    let summary: Vec<_> = output.lines().rev().take(5).collect();
    for (line, cause) in
        summary.iter().rev().zip(["CRD is missing", "credentials", "permission", "certificate", "timed out"])
    {
        assert!(line.contains(cause) && line.contains("timed out") == line.contains("hung"), "{output}");
    }
    assert!(output.contains("expired: failed: "), "{output}");
    let misfit = SHOP.replace("selector:", "selectr:");
    let fault = "Deployment web (standard input:2)";
    let alone = site.binary().run_with_input(&["apply", "-f", "-"], misfit.as_bytes()).fails_with(fault);
    assert_eq!(alone.matches(fault).count(), 1, "{alone}");
}

#[test]
fn a_group_is_applied_namespaces_first_and_deleted_in_reverse() {
    let (site, cnf, _controller) = running([1]);
    let apply = |input: &str, flags: &[&str]| {
        site.binary().run_with_input(&[&["apply", "-f", "-"], flags].concat(), input.as_bytes())
    };
    apply(&format!("{SHOP}---\nkind: Pod"), &[]).fails_with("standard input:16: apiVersion is missing");
    assert!(apply(SHOP, &["--dry-run"]).succeeds().contains("would apply 3 objects; 2 could not be checked"));
    assert!(site.get("/api/v1/namespaces/shop").is_none());

    apply(SHOP, &["--group=shop"]).succeeds();
    site.pod("shop/web-2", 2);
    site.status_says("shop/web", "1/1");
    let before = site.get(&app_path("shop/web"));
    apply(SHOP, &["--group=shop"]).succeeds();
    assert_eq!(site.get(&app_path("shop/web")), before);
    let listed = |flags: &[&str]| site.cli(&[&["status"], flags].concat()).succeeds().matches("In Sync").count();
    assert_eq!(
        [listed(&["--group=shop"]), listed(&["-A"]), listed(&["-A", "-l", "sdewanPurpose"]), listed(&["nobody"])],
        [1, 2, 1, 0]
    );

    cnf.stop();
    site.cli(&["delete", "--group=shop", "--timeout=20s"]).fails_with("Waiting for the rules to be removed");
    assert!(site.get(WORKLOAD).is_some());
    cnf.resume();
    site.cli(&["delete", "--group=shop"]).succeeds();
    assert!(site.get(WORKLOAD).is_none() && cnf.steered() == [ip(1)].into());
}

#[test]
fn apply_waits_for_the_new_generation_and_takes_what_kubectl_exports() {
    let (site, cnf, controller) = running([1]);
    drop(controller);
    let exported = site.kubectl(&["get", "sdewanapplications", "-o=yaml", "--show-managed-fields"]).succeeds();
    let folder = site.file("manifests");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("web.YAML"), exported.replace("app: web", "app: other")).unwrap();
    fs::write(folder.join("notes.txt"), "not a manifest").unwrap();
    let apply = |flag| site.cli(&["apply", "--allow-unsteering", "-f", folder.to_str().unwrap(), flag]);
    apply("--timeout=2s").fails_with("has not reported on this version");
    apply("--no-wait").succeeds();
    let _controller = site.controller(&[]);
    apply("--timeout=1m").succeeds();
    assert!(cnf.steered().is_empty());
}

#[test]
fn text_from_a_cluster_cannot_reach_the_terminal_as_control_codes() {
    let site = site();
    site.app("web");
    let hostile = "\u{1b}[2J\u{9b}\r\nforged";
    let status = json!({"state": "Trying to apply", "observedGeneration": 1, "message": hostile, "cnf": hostile});
    site.patch(&format!("{}/status", app_path("web")), json!({"status": status}));
    let manifest = manifest_of_app("web", &json!({})).to_string();
    for output in [
        site.cli(&["status"]).succeeds(),
        site.cli(&["status", "-o", "json"]).succeeds(),
        site.binary()
            .run_with_input(&["apply", "-f", "-", "--timeout=2s"], manifest.as_bytes())
            .fails_with("timed out"),
    ] {
        assert!(
            output.contains("forged") && !output.contains(['\u{1b}', '\u{9b}', '\r']) && !output.contains("\nforged"),
            "{output:?}"
        );
    }
}

#[test]
fn a_change_of_label_is_waited_for_and_an_invalid_application_can_be_deleted() {
    let (site, _cnf, _controller) = running([1]);
    let run = |arguments: &[&str], changes| {
        site.binary().run_with_input(arguments, manifest_of_app("web", &changes).to_string().as_bytes())
    };
    let typo = json!({"metadata": {"labels": {"sdewanPurpose": "cfn1"}}});
    run(&["apply", "-f", "-", "--timeout=5s", "--allow-unsteering"], typo).fails_with("No Deployment has the label");
    run(&["delete", "-f", "-"], json!({"spec": null})).succeeds();
    assert!(site.get(&app_path("web")).is_none());
}

#[test]
fn a_write_that_a_webhook_holds_succeeds_and_a_site_that_falls_silent_is_noticed() {
    let site = site();
    let webhook = site.slow_webhook(&["sdewanapplications"], &["default"], Duration::from_secs(14));
    let output = site.cli(&["apply", "-f", SAMPLE, "--no-wait"]).succeeds();
    assert!(output.contains("slow to answer") && !output.contains("unreachable") && webhook.delayed() == 1, "{output}");

    let mut delete = Background::start(&site, &site.binary(), &["delete", "-f", SAMPLE]);
    until("the request is with the webhook", || webhook.delayed() == 2);
    let watch = Background::start(&site, &site.binary(), &["status", "--watch"]);
    watch.says(&["web"]);
    site.signal_api("STOP");
    watch.says(&["web", "Unreachable"]);
    delete.says(&["unreachable: no answer in time"]);
    webhook.set_delay(Duration::ZERO);
    site.signal_api("CONT");
    assert!(delete.0.ends().success());
}

#[test]
fn a_busy_server_is_asked_again_no_sooner_than_it_says() {
    let refuse = |server: &TcpListener| {
        let (mut socket, _) = server.accept().unwrap();
        let (mut reader, asked) = (BufReader::new(socket.try_clone().unwrap()), Instant::now());
        let head: Vec<_> = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let answer =
            "HTTP/1.1 429 Too Many Requests\r\nRetry-After: 2\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
        socket.write_all(answer.as_bytes()).unwrap();
        std::io::copy(&mut reader, &mut std::io::sink()).unwrap();
        (head[0].clone(), asked)
    };
    for arguments in [&["status"][..], &["check"], &["apply", "-f", SAMPLE], &["delete", "-f", SAMPLE]] {
        let (folder, server) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let cluster = json!({"server": format!("http://{}", server.local_addr().unwrap())});
        let kubeconfig = folder.path().join("config");
        write_kubeconfig(
            &kubeconfig,
            &[Context { name: "busy".into(), cluster, token: "any".into(), namespace: None }],
        );
        let mut command = Program::new(BINARY).env("KUBECONFIG", &kubeconfig).command(arguments);
        let _process = Process::spawn(&mut command, &folder.path().join("log"));
        // A command may make several requests at once, so the wait is measured for the first one that is repeated.
        let mut refused = BTreeMap::new();
        let waited = std::iter::repeat_with(|| refuse(&server))
            .find_map(|(request, asked)| Some(asked - refused.insert(request, asked)?));
        assert!(waited >= Some(Duration::from_secs(2)));
    }
}

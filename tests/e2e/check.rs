//! `sdewan-sync check`, and what every command says of a dead controller.

use lab::{
    Program, Site,
    cluster::{ADMIN_TOKEN, write_kubeconfig},
    cnf::{MAIN_TABLE, Options},
    ip,
    pki::Certificate,
    until_it,
};
use serde_json::{Value, json};

use crate::{
    NO_CHECKS,
    fleet::Background,
    install::{bare_site, install, run_as_installed_at, webhook_address},
    running, running_with,
};

const ELECT: [&str; 2] = ["--leader-elect", "--leader-election-namespace=default"];

fn json_of(site: &Site, arguments: &[&str]) -> Value {
    serde_json::from_str(&site.cli(&[arguments, &["-o=json"]].concat()).stdout).unwrap()
}

/// Waits for a line of this severity with these words, and sees that the exit status follows the lines.
#[track_caller]
fn finds(program: &Program, severity: &str, words: &str) -> String {
    let has_it = |text: &str| text.lines().any(|line| line.starts_with(severity) && line.contains(words));
    let ran = until_it(&format!("check says {words:?}"), || program.run(&["check"]), |ran| has_it(&ran.stdout));
    assert_eq!(ran.success, !ran.stdout.lines().any(|line| line.starts_with("error")), "{ran:?}");
    ran.stdout
}

#[test]
fn nothing_is_green_while_the_controller_is_dead() {
    let (site, _cnf, controller) = running_with(Options::default(), &ELECT, [1]);
    let watch = Background::start(&site, &site.binary(), &["status", "--watch"]);
    watch.says(&["In Sync"]);
    site.cli(&["check"]).succeeds();
    site.cli(&["release", "--remove-rules"]).fails_with("still running in namespace default");
    drop(controller);

    finds(&site.binary(), "error", "no controller at work since 20");
    let row = json_of(&site, &["status"])["items"][0].take();
    assert_eq!([&row["state"], &row["routed"]], [&json!("Unknown status"), &Value::Null]);
    assert_eq!([&row["members"][0]["name"], &row["members"][0]["steered"]], [&json!("web-1"), &Value::Null]);
    let explanation = json_of(&site, &["explain", "web-1", "--to=10.20.0.1"]);
    assert!(explanation["steered"].is_null() && explanation["notes"].to_string().contains("cannot be known"));
    let input = site.file("web.json");
    std::fs::write(&input, lab::manifest_of_app("web", &json!({})).to_string()).unwrap();
    site.cli(&["apply", "-f", input.to_str().unwrap(), "--timeout=5s"]).fails_with("no controller at work");
    watch.says(&["In Sync", "Unknown status"]);

    // The Lease that is left says nothing of a controller that runs without election.
    let _controller = site.controller(&[]);
    watch.says(&["In Sync", "Unknown status", "In Sync"]);
    assert!(finds(&site.binary(), "warning", "no Lease to go by").contains("0 errors"));
}

#[test]
fn it_names_each_way_in_which_packets_leak_or_pods_wait() {
    let (site, cnf, _controller) = running([1, 2]);
    let program = site.binary();
    site.pod_with("held", 3, json!({"metadata": {"labels": {"app": "other"}}, "spec": crate::gates::gated()["spec"]}));
    site.app_with("typo", json!({"spec": {"podSelector": {"matchLabels": {"app": "wbe"}}}}));
    finds(&program, "warning", "1 pod: default/held");
    assert!(finds(&program, "warning", "default/typo: It selects no pod").contains("0 errors"));

    cnf.between_writes(|router| {
        router.lists_tables = true;
        router.kernel.insert(ip(2).into(), None, MAIN_TABLE, Some(5));
    });
    finds(&program, "error", "(from 10.244.0.2 lookup main at priority 5) takes all");
    let steered = ["web-1", "web-2"].map(|pod| json_of(&site, &["explain", pod])["steered"].take());
    assert_eq!(steered, [true, false]);
    cnf.between_writes(|router| router.kernel.insert(ip(1).into(), None, MAIN_TABLE, Some(6)));
    lab::until("explain sees the second rule", || json_of(&site, &["explain", "web-1"])["steered"] == false);

    cnf.between_writes(|router| router.restart_mwan3());
    finds(&program, "error", "Routing table 40 is empty");
    lab::until("status says so", || json_of(&site, &["status", "web"])["items"][0]["routed"] == false);

    site.delete("/api/v1/namespaces/default/secrets/cnf1-account");
    site.secret("cnf1-cert", "ca.crt", "not PEM");
    site.app_with("lost", json!({"spec": {"cnfPurpose": "base"}}));
    finds(&program, "error", "default/cnf1-account does not exist");
    finds(&program, "error", "default/cnf1-cert holds no PEM certificate");
    finds(&program, "error", "default/lost (NoCnf)");
}

#[test]
fn it_finds_a_certificate_that_the_next_replica_could_not_use() {
    let certificate = Certificate::issue("*.default.pod.cluster.local");
    let options = Options { certificate: Some(certificate.clone()), ..Options::default() };
    let (site, _cnf, _controller) = running_with(options, &[NO_CHECKS], [1]);
    site.secret("cnf1-cert", "tls.crt", &certificate.leaf);
    site.cli(&["check"]).succeeds();
    let expired = Certificate::expired_self_signed_ca("cnf");
    for (chain, words) in [(expired.leaf, "has expired"), (Certificate::issue("cnf").leaf, "is not signed by")] {
        site.secret("cnf1-cert", "tls.crt", &chain);
        finds(&site.binary(), "error", &format!("its Secret default/cnf1-cert {words}"));
    }
}

#[test]
fn it_checks_the_installation_and_a_permission_that_only_a_restart_would_miss() {
    let site = bare_site();
    let program = site.binary();
    finds(&program, "error", "crd: It is missing");
    install(&site, &[]).succeeds();
    let (_cnf, _controller) = (site.cnf("cnf1"), run_as_installed_at(&site, webhook_address()));
    site.pod("web-1", 1);
    site.app("web");
    site.reports("web", "InSync");
    assert!(finds(&program, "warning", "No pod is ready behind its Service").contains("0 errors"));
    let slice = json!({
        "metadata": {"name": "webhook", "labels": {"kubernetes.io/service-name": "sdewan-sync-webhook"}},
        "addressType": "IPv4", "endpoints": [{"addresses": [ip(9)], "conditions": {"ready": true}}],
    });
    site.post("/apis/discovery.k8s.io/v1/namespaces/sdewan-system/endpointslices", slice);
    finds(&program, "ok", "webhook sdewan-sync");

    site.kubectl(&["delete", "rolebinding", "sdewan-sync-secrets", "-n=default"]).succeeds();
    finds(&program, "error", "may not get the Secret default/cnf1-account");
    site.kubectl(&["delete", "clusterrolebinding", "sdewan-sync"]).succeeds();
    finds(&program, "error", "get customresourcedefinitions");
}

#[test]
fn nothing_is_green_while_the_controller_may_not_watch_pods() {
    let site = bare_site();
    install(&site, &["--set=webhook.enabled=false"]).succeeds();
    let (_cnf, controller) = (site.cnf("cnf1"), run_as_installed_at(&site, webhook_address()));
    site.app("web");
    site.reports("web", "InSync");
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/sdewan-sync";
    let rules = site.get(role).unwrap()["rules"].take();
    let mut blind: Value = serde_json::from_str(&rules.to_string().replace(r#""pods","#, "")).unwrap();
    blind.as_array_mut().unwrap().push(json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}));
    site.patch(role, json!({"rules": blind}));
    // An open watch outlives its permission, but not a freeze.
    controller.process.signal("STOP");
    std::thread::sleep(std::time::Duration::from_millis(2500));
    controller.process.signal("CONT");

    site.reports("web", "ControllerBlind");
    assert!(finds(&site.binary(), "error", "cannot see pods").contains("may not watch pods"));
    site.patch(role, json!({"rules": rules}));
    site.reports("web", "InSync");
    finds(&site.binary(), "ok", "It is at work");
}

#[test]
fn a_tenant_is_told_what_was_not_checked_and_a_dead_site_fails_alone() {
    let (site, _cnf, _controller) = running([1]);
    site.app("shop/web");
    site.reports("shop/web", "InSync");
    for command in [
        "create serviceaccount tenant",
        "create role tenant --verb=* --resource=pods,sdewanapplications",
        "create rolebinding tenant --role=tenant --serviceaccount=shop:tenant",
    ] {
        site.kubectl(&Vec::from_iter(command.split(' ').chain(["-n", "shop"]))).succeeds();
    }
    let tenant = site.binary().env("KUBECONFIG", site.kubeconfig_of("shop", "tenant"));
    let output = tenant.run(&["check", "-n=shop"]).succeeds();
    assert!(
        output.contains("application shop/web") && output.contains("You may not list every Deployment"),
        "{output}"
    );
    finds(&tenant, "error", "Give a namespace of yours with -n");

    let mut down = site.context("down", ADMIN_TOKEN);
    down.cluster["server"] = format!("https://{}:16443", lab::own_address(16443)).into();
    write_kubeconfig(&site.kubeconfig(), &[down, site.context("up", ADMIN_TOKEN)]);
    site.cli(&["check", "--all-contexts"]).fails_with("down  error    site down: It could not be checked");
    let items = json_of(&site, &["check", "--context=*"])["items"].take();
    let failed = items.as_array().unwrap().iter().filter(|it| it["severity"] == "error").map(|it| &it["site"]);
    assert_eq!(Vec::from_iter(failed), ["down"]);
    assert!(items.as_array().unwrap().iter().any(|it| it["site"] == "up" && it["name"] == "default/web"));
}

//! The webhook as the chart sets it up, called by a real API server. Only its Service is stood in for, by a URL.

use std::{
    fs,
    net::{SocketAddr, TcpStream, UdpSocket},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use lab::{Controller, Process, Program, Site, block_on, pod_path, until, until_it};
use reqwest::Method;
use serde_json::{Value, json};

use crate::install::{bare_site, install, run_as_installed_at, webhook_address};

pub const CONFIGURATION: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/sdewan-sync";
pub const SELECTED: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/sdewan-sync-selected";
const SECRET: &str = "/api/v1/namespaces/sdewan-system/secrets/sdewan-sync-webhook";
pub const WAIT: &str = "sdewan.akraino.org/wait";

pub fn set_client_config(site: &Site, config: &Value) {
    let names = site.get(CONFIGURATION).unwrap()["webhooks"].take();
    let webhooks: Vec<_> =
        names.as_array().unwrap().iter().map(|it| json!({"name": it["name"], "clientConfig": config})).collect();
    site.patch_strategically(CONFIGURATION, json!({"webhooks": webhooks}));
}

/// With the namespace `shop`, which has the label.
pub fn injecting(values: &[&str]) -> (Site, SocketAddr, Controller) {
    let (site, address) = (bare_site(), webhook_address());
    install(&site, values).succeeds();
    set_client_config(&site, &json!({"service": null, "url": format!("https://{address}/inject")}));
    label(&site, "shop", json!({WAIT: "true"}));
    let controller = run_as_installed_at(&site, address);
    injects(&site);
    (site, address, controller)
}

pub fn label(site: &Site, namespace: &str, labels: Value) {
    site.namespace(namespace);
    site.patch(&format!("/api/v1/namespaces/{namespace}"), json!({"metadata": {"labels": labels}}));
}

/// What the API server would make of the pod, or why it refuses.
pub fn admit(site: &Site, namespace: &str, changes: Value) -> Result<Value, String> {
    let mut pod =
        json!({"metadata": {"generateName": "web-"}, "spec": {"containers": [{"name": "main", "image": "a"}]}});
    json_patch::merge(&mut pod, &changes);
    match site.request(Method::POST, &format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"), Some(&pod)) {
        (201, pod) => Ok(pod),
        (_, refusal) => Err(refusal["message"].to_string()),
    }
}

pub fn gate(site: &Site, namespace: &str, changes: Value) -> Result<String, String> {
    let pod = admit(site, namespace, changes)?;
    let gate = pod["spec"]["readinessGates"][0]["conditionType"].as_str().unwrap_or("none");
    Ok(gate.trim_start_matches("sdewan.akraino.org/").into())
}

pub fn labelled(labels: Value) -> Value {
    json!({"metadata": {"labels": labels}})
}

#[track_caller]
fn injects(site: &Site) {
    injects_into(site, &json!({}));
}

#[track_caller]
fn injects_into(site: &Site, pod: &Value) {
    let _ = until_it("a pod is injected", || gate(site, "shop", pod.clone()), |gate| gate.as_deref() == Ok("steered"));
}

fn stored_certificate(site: &Site) -> Option<String> {
    let encoded = site.get(SECRET)?["data"]["tls.crt"].take();
    String::from_utf8(BASE64_STANDARD.decode(encoded.as_str()?).ok()?).ok()
}

/// On a new connection that trusts `certificate` alone.
fn call(address: SocketAddr, certificate: &str, body: Vec<u8>) -> Option<u16> {
    let request = lab::http_client(Some(certificate)).build().unwrap().post(format!("https://{address}/inject"));
    block_on(async { request.body(body).send().await }).ok().map(|reply| reply.status().as_u16())
}

#[test]
fn with_no_application_only_labelled_pods_and_cnfs_are_changed_and_only_the_former_are_refused_while_it_is_down() {
    let (site, _, controller) = injecting(&[]);
    for namespace in ["kube-system", "sdewan-system"] {
        label(&site, namespace, json!({WAIT: "true"}));
    }
    site.namespace("other");
    let cases = [
        ("shop", json!({}), "steered"),
        ("default", labelled(json!({WAIT: "true"})), "steered"),
        ("shop", labelled(json!({WAIT: "true"})), "steered"),
        ("shop", labelled(json!({"sdewanPurpose": "cnf1"})), "steered"),
        ("other", labelled(json!({"sdewanPurpose": "cnf1", WAIT: "true"})), "steered"),
        ("other", labelled(json!({"sdewanPurpose": "cnf1"})), "none"),
        ("default", labelled(json!({"sdewanPurpose": "cnf1", WAIT: "false"})), "none"),
        ("default", labelled(json!({"sdewanPurpose": "cnf1", WAIT: "true"})), "filled"),
        ("default", json!({}), "none"),
        ("default", labelled(json!({"sdewanPurpose": "cnf1"})), "filled"),
        ("shop", labelled(json!({WAIT: "false"})), "none"),
        ("shop", json!({"spec": {"hostNetwork": true}}), "none"),
        ("kube-system", labelled(json!({WAIT: "true"})), "none"),
        ("sdewan-system", labelled(json!({"app.kubernetes.io/name": "sdewan-sync"})), "none"),
    ];
    for (namespace, pod, expected) in cases.clone() {
        assert_eq!(gate(&site, namespace, pod.clone()).as_deref(), Ok(expected), "{namespace}: {pod}");
    }
    drop(controller);
    for (namespace, pod, while_up) in cases {
        match gate(&site, namespace, pod.clone()) {
            Err(refusal) => assert!(while_up == "steered" && refusal.contains("wait.sdewan"), "{pod}: {refusal}"),
            Ok(gate) => assert!(while_up != "steered" && gate == "none", "{namespace}: {pod}"),
        }
    }
}

#[test]
fn the_init_container_takes_the_charts_values_and_fits_a_strict_namespace() {
    let values = "--set=webhook.image=example/wait:2,webhook.imagePullSecrets[0].name=pull,webhook.waitTimeout=5m";
    let (site, _, _controller) = injecting(&[values]);
    label(&site, "shop", json!({"pod-security.kubernetes.io/enforce": "restricted"}));
    let size = json!({"cpu": "200m", "memory": "128Mi"});
    let range = json!({"limits": [{"type": "Container", "min": size, "max": size}]});
    site.post("/api/v1/namespaces/shop/limitranges", json!({"metadata": {"name": "exact"}, "spec": range}));
    let quotas = "/api/v1/namespaces/shop/resourcequotas";
    site.post(quotas, json!({"metadata": {"name": "all"}, "spec": {"hard": size}}));
    site.patch(&format!("{quotas}/all/status"), json!({"status": {"hard": size, "used": {"cpu": "0", "memory": "0"}}}));
    until("the level is enforced", || admit(&site, "shop", json!({})).is_err());

    let restricted = json!({
        "allowPrivilegeEscalation": false, "runAsNonRoot": true,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
    });
    let main = json!({"name": "main", "image": "a", "securityContext": restricted, "resources": {"limits": size}});
    let admitted = || admit(&site, "shop", json!({"spec": {"containers": [main]}}));
    let pod = until_it("the LimitRange is known", admitted, Result::is_ok).unwrap();
    let (spec, init) = (&pod["spec"], &pod["spec"]["initContainers"][0]);
    assert_eq!(pod["status"]["qosClass"], "Guaranteed");
    assert_eq!(
        [&init["image"], &init["args"][2], &spec["imagePullSecrets"][0]["name"]],
        ["example/wait:2", "--timeout=5m", "pull"]
    );
    assert_eq!(admit(&site, "shop", json!({"spec": spec})).unwrap()["spec"], *spec);

    label(&site, "roomy", json!({WAIT: "true"}));
    let large = json!({"name": "main", "image": "a", "resources": {"limits": {"cpu": "2", "memory": "1Gi"}}});
    let small = json!({"cpu": "50m", "memory": "32Mi"});
    let pod = admit(&site, "roomy", json!({"spec": {"containers": [large]}})).unwrap();
    assert_eq!(pod["spec"]["initContainers"][0]["resources"], json!({"requests": small, "limits": small}));
    assert!(admit(&site, "roomy", json!({"spec": {"os": {"name": "windows"}}})).unwrap_err().contains(WAIT));
}

#[test]
fn every_pod_serves_one_certificate_which_is_replaced_when_it_is_lost_or_expired() {
    let (site, address, leader) = injecting(&[]);
    site.namespace("plain");
    site.app("plain/web");
    let selected = labelled(json!({"app": "web"}));
    until("selected pods wait", || gate(&site, "plain", selected.clone()).as_deref() == Ok("steered"));
    let (first, other) = (stored_certificate(&site).unwrap(), webhook_address());
    let standby = run_as_installed_at(&site, other);
    until("the standby is ready", || standby.probe("/readyz") == Some(200));
    assert_eq!(stored_certificate(&site).unwrap(), first);

    set_client_config(&site, &json!({"caBundle": null}));
    until("the bundle is back", || {
        site.get(CONFIGURATION).unwrap()["webhooks"][3]["clientConfig"]["caBundle"].is_string()
    });
    assert_eq!(stored_certificate(&site).unwrap(), first);

    let mut known = vec![first];
    let mut is_replaced = || {
        let is_new_and_served = |it: &Option<String>| {
            it.as_ref().is_some_and(|it| !known.contains(it) && call(address, it, Vec::new()).is_some())
        };
        let look = || {
            assert_eq!(gate(&site, "shop", json!({})).as_deref(), Ok("steered"));
            assert_eq!(gate(&site, "plain", selected.clone()).as_deref(), Ok("steered"));
            stored_certificate(&site)
        };
        known.push(until_it("a new certificate is served", look, is_new_and_served).unwrap());
    };
    injects(&site);
    until("selected pods wait again", || gate(&site, "plain", selected.clone()).is_ok());
    site.delete(SECRET);
    is_replaced();
    let (key, mut expired) =
        (rcgen::KeyPair::generate().unwrap(), rcgen::CertificateParams::new([address.ip().to_string()]).unwrap());
    expired.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let fields = json!({"tls.crt": expired.self_signed(&key).unwrap().pem(), "tls.key": key.serialize_pem()});
    site.patch(SECRET, json!({"stringData": fields}));
    is_replaced();
    assert!(!standby.log().contains("PRIVATE KEY"));
    let made = [&leader, &standby].map(|it| it.log().matches("made a certificate").count());
    assert_eq!(made[0] + made[1], known.len(), "both pods made a certificate for one loss");
}

/// `wait` runs on this machine's loopback, and no kubelet writes its file.
#[test]
fn the_leader_gives_the_go_ahead_once_the_pod_is_steered_and_no_one_else_can() {
    let (site, _, _leader) = injecting(&[]);
    // The pod is admitted by a standby.
    let other = webhook_address();
    let standby = run_as_installed_at(&site, other);
    until("the standby is ready", || standby.probe("/readyz") == Some(200));
    set_client_config(&site, &json!({"url": format!("https://{other}/inject")}));
    injects(&site);

    let (cnf, address) = (site.cnf("cnf1"), lab::own_address(29443));
    site.pod_without_status("shop/web-1", 1, json!({}));
    let pod = site.get(&pod_path("shop/web-1")).unwrap();
    let (uid, key) = (&pod["metadata"]["uid"], &pod["spec"]["initContainers"][0]["env"][2]["value"]);
    let program = site.binary().env("POD_IPS", address.to_string()).env("POD_UID", uid.as_str().unwrap());
    let program = program.env("SDEWAN_GO_AHEAD_KEY", key.as_str().unwrap());
    let mut command = program.command(&["wait", "--file=/never", "--timeout=never"]);
    let log = site.file("wait.log");
    let mut wait = Process::spawn(&mut command, &log);
    until("it listens", || fs::read_to_string(&log).unwrap().contains("waiting"));
    let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
    for forgery in [format!("{address}"), format!("{}any,released", "0".repeat(64))] {
        stranger.send_to(forgery.as_bytes(), (address, 29443)).unwrap();
    }
    let running = json!({"name": "sdewan-wait", "image": "a", "imageID": "", "ready": false, "restartCount": 0, "state": {"running": {}}});
    site.pod_status("shop/web-1", json!({"podIP": address, "initContainerStatuses": [running]}));
    until("its gate is shut", || site.get(&pod_path("shop/web-1")).unwrap().to_string().contains("NotSelected"));
    assert_eq!(wait.exit_status(), None);

    site.app_with("web", json!({"spec": {"appNamespace": "shop"}}));
    assert!(wait.ends().success());
    assert_eq!(Vec::from_iter(cnf.steered()), [address]);
    assert!(fs::read_to_string(&log).unwrap().contains(&format!("steered: {address}\n")));
}

#[test]
fn a_wait_that_cannot_listen_says_why_and_goes_by_its_file() {
    let (file, address) = (tempfile::NamedTempFile::new().unwrap(), lab::own_address(29443));
    fs::write(&file, address.to_string()).unwrap();
    let _taken = UdpSocket::bind((address, 29443)).unwrap();
    let (file, address) = (format!("--file={}", file.path().display()), format!("--address={address}"));
    for (flags, cause) in [
        (["--go-ahead-key=AAAA", "--pod-uid=1"], "UDP port 29443"),
        (["--go-ahead-key=no key", "--pod-uid=1"], "is no key"),
        (["--go-ahead-key=AAAA", "--timeout=5"], "needs POD_IPS and POD_UID"),
    ] {
        let ran =
            Program::new(env!("CARGO_BIN_EXE_sdewan-sync")).run(&[&["wait", &file, &address], &flags[..]].concat());
        assert!(ran.stderr.contains(cause), "{}", ran.stderr);
        ran.succeeds();
    }
}

#[test]
fn odd_callers_are_refused_and_hold_up_no_pod() {
    let (site, address, _controller) = injecting(&[]);
    let certificate = stored_certificate(&site).unwrap();
    assert_eq!(call(address, &certificate, b"{\"request\": 1}".into()), Some(400));
    assert_ne!(call(address, &certificate, vec![b' '; 5 << 20]), Some(400), "it was read");
    let _idle: Vec<_> = (0..600).map(|_| TcpStream::connect(address).unwrap()).collect();
    assert_eq!(call(address, &certificate, Vec::new()), Some(400));
    let env = json!([{"name": "LARGE", "value": "a".repeat(1 << 20)}]);
    let large = json!({"spec": {"containers": [{"name": "main", "image": "a", "env": env}]}});
    injects_into(&site, &large);
}

#[test]
fn a_stopping_controller_still_admits_pods() {
    let (site, _, mut controller) = injecting(&[]);
    controller.process.signal("TERM");
    controller.logs("stopping");
    assert_eq!(gate(&site, "shop", json!({})).as_deref(), Ok("steered"));
    assert!(controller.process.ends().success());
}

//! The chart and the kustomization on a real API server, and the binary under what they render.

use std::fs;

use lab::{Cluster, Controller, Site, app_path, ip, project_root, until};
use serde_json::{Value, json};

use crate::{BINARY, crd::older_crd};

const CHART: &str = "deploy/helm/sdewan-sync";
const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/sdewan-system/deployments/sdewan-sync";

fn bare_site() -> Site {
    Site::new(Cluster::start_without_crd(), BINARY)
}

fn install(site: &Site, options: &[&str]) -> lab::Ran {
    site.helm(
        &[&["upgrade", "--install", "sdewan-sync", CHART, "-n", "sdewan-system", "--create-namespace"], options]
            .concat(),
    )
}

fn pod_spec(site: &Site) -> Value {
    site.get(DEPLOYMENT).unwrap()["spec"]["template"]["spec"].take()
}

/// With the rendered arguments, under the rendered ServiceAccount.
fn run_as_installed(site: &Site) -> Controller {
    site.serves_applications();
    let spec = pod_spec(site);
    let kubeconfig = site.kubeconfig_of("sdewan-system", spec["serviceAccountName"].as_str().unwrap());
    let arguments: Vec<_> =
        spec["containers"][0]["args"].as_array().unwrap().iter().map(|it| it.as_str().unwrap()).collect();
    Controller::start(site.binary().env("KUBECONFIG", kubeconfig), &arguments, &site.file(""))
}

fn does_the_whole_job(site: &Site) {
    let (cnf, mut controller) = (site.cnf("cnf1"), run_as_installed(site));
    site.pod_with("web-1", 1, crate::gates::gated());
    site.app_with("web", json!({"spec": {"appNamespace": null, "namespaceSelector": {}}}));
    crate::gates::opens(site, "web-1", "Steered");
    until("there is an Event", || site.get("/api/v1/events").unwrap().to_string().contains("InSync"));
    site.delete_app("web");
    assert!(cnf.steered().is_empty());
    controller.process.signal("TERM");
    assert!(controller.process.ends().success());
    assert!(!controller.log().contains("WARN"), "{}", controller.log());
}

#[test]
fn the_chart_runs_restricted_and_with_the_least_privilege() {
    let site = bare_site();
    install(&site, &["--set=replicaCount=2,networkPolicy.enabled=true,secondaryCidrs={10.0.0.0/8},checkInterval=10"])
        .succeeds();
    does_the_whole_job(&site);
    assert!(site.get("/apis/policy/v1/namespaces/sdewan-system/poddisruptionbudgets/sdewan-sync").is_some());

    let may = |request: &str| {
        let account = ["auth", "can-i", "--as=system:serviceaccount:sdewan-system:sdewan-sync"];
        site.kubectl(&[&account[..], &request.split(' ').collect::<Vec<_>>()].concat()).success
    };
    let requests =
        ["get secrets -n default", "list secrets -n default", "get secrets -n kube-system", "patch pods -n default"];
    assert_eq!(requests.map(may), [true, false, false, false]);

    let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    site.patch("/api/v1/namespaces/sdewan-system", restricted);
    let create = |spec| {
        let pod = json!({"metadata": {"name": "probe"}, "spec": spec});
        site.request(reqwest::Method::POST, "/api/v1/namespaces/sdewan-system/pods?dryRun=All", Some(&pod)).0
    };
    until("the level is enforced", || create(json!({"containers": [{"name": "a", "image": "a"}]})) == 403);
    assert_eq!(create(pod_spec(&site)), 201);

    site.helm(&["uninstall", "sdewan-sync", "-n", "sdewan-system"]).succeeds();
    assert!(site.get(lab::cluster::CRD).unwrap()["metadata"]["deletionTimestamp"].is_null());
}

#[test]
fn the_kustomization_runs_and_the_samples_apply() {
    let site = bare_site();
    site.kubectl(&["apply", "-k", "config/default"]).succeeds();
    does_the_whole_job(&site);
    site.kubectl(&["apply", "-f", "config/samples"]).succeeds();
}

#[test]
fn a_missing_permission_names_its_fix() {
    let site = bare_site();
    install(&site, &["--set=cnfNamespaces={default}"]).succeeds();
    site.serves_applications();
    let _cnf = site.cnf("edge/cnf1");
    site.app("web");
    let as_account = site.binary().env("KUBECONFIG", site.kubeconfig_of("sdewan-system", "sdewan-sync"));
    let _controller = site.controller_as(as_account, &[]);
    assert!(
        site.reports("web", "SecretUnavailable")["message"]
            .to_string()
            .contains("add edge to the chart value cnfNamespaces")
    );

    site.post("/api/v1/namespaces/default/serviceaccounts", json!({"metadata": {"name": "nobody"}}));
    let powerless = site.controller_as(site.binary().env("KUBECONFIG", site.kubeconfig_of("default", "nobody")), &[]);
    powerless.logs("grant that permission");
}

/// The steps of docs/migrating.md.
#[test]
fn the_crd_is_handed_over_from_another_chart_with_its_applications() {
    let (site, old) = (bare_site(), tempfile::tempdir().unwrap());
    fs::create_dir(old.path().join("templates")).unwrap();
    fs::write(old.path().join("Chart.yaml"), "{apiVersion: v2, name: controllers, version: 0.1.0}").unwrap();
    fs::write(old.path().join("templates/crd.yaml"), older_crd().to_string()).unwrap();
    site.helm(&["install", "old", old.path().to_str().unwrap()]).succeeds();
    site.serves_applications();
    let cnf = site.cnf("cnf1");
    cnf.router().add_list("web", [ip(1), ip(2)]);
    site.pod("web-1", 1);
    site.app_with("web", json!({"metadata": {"finalizers": ["rule.finalizers.sdewan.akraino.org"]}}));
    let uid = site.get(&app_path("web")).unwrap()["metadata"]["uid"].take();

    site.kubectl(&["annotate", "crd", "sdewanapplications.batch.sdewan.akraino.org", "helm.sh/resource-policy=keep"])
        .succeeds();
    fs::remove_file(old.path().join("templates/crd.yaml")).unwrap();
    site.helm(&["upgrade", "old", old.path().to_str().unwrap()]).succeeds();
    site.install_crd();
    install(&site, &["--take-ownership"]).succeeds();
    site.helm(&["uninstall", "old"]).succeeds();
    let _controller = run_as_installed(&site);
    cnf.steers([1]);
    cnf.never_dropped([1]);
    assert_eq!(site.get(&app_path("web")).unwrap()["metadata"]["uid"], uid);
}

#[test]
fn the_chart_lints_and_refuses_bad_values() {
    let helm = lab::Program::new(lab::tools::tool("helm"));
    let everything = "--set=alerts.enabled=true,serviceMonitor.enabled=true,networkPolicy.enabled=true,dryRun=true";
    helm.run(&["lint", "--strict", CHART, everything]).succeeds();
    let rendered = helm.run(&["template", CHART, everything, "--set=crd.install=false"]).succeeds();
    assert!(["PrometheusRule", "ServiceMonitor", "--dry-run"].iter().all(|it| rendered.contains(it)));
    assert!(!rendered.contains("kind: CustomResourceDefinition"));
    helm.run(&["template", CHART, "--set=crossNamespace=all"]).fails_with("crossNamespace");
    helm.run(&["template", CHART, "--set=replicaCount=2,leaderElection=false"]).fails_with("one writer");
}

#[test]
fn the_generated_files_are_up_to_date() {
    let read = |path: &str| fs::read_to_string(project_root().join(path)).unwrap();
    assert!(
        read("crds/sdewanapplications.yaml") == read(&format!("{CHART}/files/crd.yaml")),
        "run `cargo xtask generate`"
    );
    // Helm's versions differ in spacing and in order.
    let objects = |yaml: &str| {
        let mut objects: Vec<_> =
            serde_saphyr::from_multiple::<Value>(yaml).unwrap().iter().map(Value::to_string).collect();
        objects.sort();
        objects
    };
    assert!(
        objects(&read("config/default/chart.yaml")) == objects(&lab::tools::render_chart()),
        "run `cargo xtask generate`"
    );
}

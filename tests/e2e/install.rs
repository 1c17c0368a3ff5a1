//! The chart and the kustomization on a real API server, and the binary under what they render.

use std::{fs, net::SocketAddr, path::Path, process::Command};

use lab::{
    Cluster, Controller, Program, Site, app_path, ip, project_root,
    tools::{self, debian_tool, from_the_manual, helm_3, tool},
    until,
};
use serde_json::{Value, json};

use crate::{
    BINARY,
    crd::older_crd,
    injection::{CONFIGURATION, SELECTED},
};

pub const CHART: &str = "deploy/helm/sdewan-sync";
const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/sdewan-system/deployments/sdewan-sync";

pub fn bare_site() -> Site {
    Site::new(Cluster::shared_without_crd(), BINARY)
}

pub fn install(site: &Site, options: &[&str]) -> lab::Ran {
    install_with(&site.program(tool("helm")), CHART, options)
}

fn install_with(helm: &Program, chart: &str, options: &[&str]) -> lab::Ran {
    let command = ["upgrade", "--install", "sdewan-sync", chart, "-n", "sdewan-system", "--create-namespace"];
    helm.run(&[&command, options].concat())
}

fn copy_of_chart(destination: &Path) {
    tools::run(Command::new("cp").arg("-r").arg(project_root().join(CHART)).arg(destination));
}

pub fn webhook_address() -> SocketAddr {
    (lab::own_address(19443), 19443).into()
}

fn shell(site: &Site, script: &str) -> lab::Ran {
    let first = [tool("kubectl"), BINARY.into()].map(|program| program.parent().unwrap().to_owned());
    let path = format!("{}:{}:/usr/bin:/bin", first[0].display(), first[1].display());
    site.program("sh").env("PATH", path).run(&["-ec", script])
}

fn pod_spec(site: &Site) -> Value {
    site.get(DEPLOYMENT).unwrap()["spec"]["template"]["spec"].take()
}

fn run_as_installed(site: &Site) -> Controller {
    run_as_installed_at(site, webhook_address())
}

/// With the rendered arguments, under the rendered ServiceAccount.
pub fn run_as_installed_at(site: &Site, webhook: SocketAddr) -> Controller {
    site.serves_applications();
    let spec = pod_spec(site);
    let kubeconfig = site.kubeconfig_of("sdewan-system", spec["serviceAccountName"].as_str().unwrap());
    let arguments: Vec<_> =
        spec["containers"][0]["args"].as_array().unwrap().iter().map(|it| it.as_str().unwrap()).collect();
    let program =
        site.binary().env("KUBECONFIG", kubeconfig).env("SDEWAN_SYNC_WEBHOOK_BIND_ADDRESS", webhook.to_string());
    let variables = spec["containers"][0]["env"].as_array().into_iter().flatten();
    let program =
        variables.fold(program, |it, set| it.env(set["name"].as_str().unwrap(), set["value"].as_str().unwrap()));
    Controller::start(program, &arguments, &site.file(""))
}

fn does_the_whole_job(site: &Site) {
    let (cnf, mut controller) = (site.cnf("cnf1"), run_as_installed(site));
    site.pod_with("web-1", 1, crate::gates::gated());
    site.app_with("web", json!({"spec": {"appNamespace": null, "namespaceSelector": {}}}));
    crate::gates::opens(site, "web-1", "Steered");
    until("there is an Event", || site.events().to_string().contains("InSync"));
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
    for (request, is_allowed) in [
        ("get secrets -n default", true),
        ("list secrets -n default", false),
        ("get secrets -n kube-system", false),
        ("create secrets -n sdewan-system", false),
        ("patch pods -n default", false),
        ("list leases/sdewan-sync --all-namespaces", true),
        ("list leases --all-namespaces", false),
        ("patch mutatingwebhookconfigurations/other", false),
    ] {
        assert_eq!(may(request), is_allowed, "{request}");
    }

    let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    site.patch("/api/v1/namespaces/sdewan-system", restricted);
    let create = |spec| {
        let pod = json!({"metadata": {"name": "probe"}, "spec": spec});
        site.request(reqwest::Method::POST, "/api/v1/namespaces/sdewan-system/pods?dryRun=All", Some(&pod)).0
    };
    until("the level is enforced", || create(json!({"containers": [{"name": "a", "image": "a"}]})) == 403);
    assert_eq!(create(pod_spec(&site)), 201);
    let release = from_the_manual("operating.md", "kubectl run release").replace("--rm --attach", "--dry-run=server");
    shell(&site, &release).succeeds();

    site.helm(&["uninstall", "sdewan-sync", "-n", "sdewan-system"]).succeeds();
    assert!(site.get(lab::cluster::CRD).unwrap()["metadata"]["deletionTimestamp"].is_null());
}

#[test]
fn the_kustomization_runs_and_the_samples_apply() {
    let site = bare_site();
    site.kubectl(&["apply", "-k", "config/default"]).succeeds();
    does_the_whole_job(&site);
    // No pod serves the webhook here, so it would refuse the sample pod that waits.
    site.kubectl(&["delete", "mutatingwebhookconfigurations", "--all"]).succeeds();
    site.kubectl(&["apply", "-f", "config/samples"]).succeeds();
}

#[test]
fn an_overlay_that_names_the_image_names_the_injected_one_too() {
    let overlay = tempfile::tempdir().unwrap();
    tools::run(Command::new("cp").arg("-r").arg(project_root().join("config/default")).arg(overlay.path()));
    let images = json!([{"name": "localhost/sdewan-sync", "newName": "example/sync", "newTag": "2"}]);
    let kustomization = json!({"resources": ["default"], "images": images});
    fs::write(overlay.path().join("kustomization.yaml"), kustomization.to_string()).unwrap();
    let rendered = Program::new(tool("kubectl")).run(&["kustomize", overlay.path().to_str().unwrap()]).succeeds();
    assert_eq!(["example/sync:2", "localhost/"].map(|it| rendered.matches(it).count()), [2, 0]);
}

#[test]
fn a_missing_permission_names_its_fix() {
    let site = bare_site();
    install(&site, &["--set=cnfNamespaces={default}"]).succeeds();
    site.serves_applications();
    let _cnf = site.cnf("edge/cnf1");
    site.app("web");
    let as_account = site.binary().env("KUBECONFIG", site.kubeconfig_of("sdewan-system", "sdewan-sync"));
    let _controller = site.controller_as(as_account, &["--cnf-namespaces=default,edge"]);
    assert!(
        site.reports("web", "SecretUnavailable")["message"]
            .to_string()
            .contains("add edge to the chart value cnfNamespaces")
    );

    site.post("/api/v1/namespaces/default/serviceaccounts", json!({"metadata": {"name": "nobody"}}));
    let powerless = site.controller_as(site.binary().env("KUBECONFIG", site.kubeconfig_of("default", "nobody")), &[]);
    powerless.logs("grant that permission");
}

/// The controller's pod, less the priority class that the lab lacks.
fn probe(site: &Site) -> Value {
    let mut spec = pod_spec(site);
    spec["priorityClassName"] = Value::Null;
    json!({"metadata": {"name": "probe"}, "spec": spec})
}

/// Each value away from its default and back, and a CRD that differs as a later version's would.
fn changes_every_value(site: &Site, helm: &Program) {
    let later = site.file("later");
    copy_of_chart(&later);
    let crd = fs::read_to_string(later.join("files/crd.yaml")).unwrap();
    fs::write(later.join("files/crd.yaml"), crd.replace("name: State\n", "name: Later\n")).unwrap();
    let values = json!({
        "image": {"repository": "example/sync", "tag": "2", "pullPolicy": "Always"},
        "imagePullSecrets": [{"name": "pull"}], "leaderElection": false, "cnfNamespaces": ["kube-public"],
        "crossNamespace": "any", "secondaryCidrs": ["10.1.0.0/16"], "pruneCidrs": ["10.2.0.0/16"],
        "routingTables": [40, 2, 1_000_000], "restoreRoutes": false, "cnfServerName": "cnf", "checkInterval": 1_000_000,
        "logFormat": "json", "logLevel": "debug", "extraArgs": ["--cnf-http-port=81"],
        "extraEnv": [{"name": "A", "value": "b"}], "resources": {"limits": {"memory": null, "cpu": "1"}},
        "podAnnotations": {"a": "b"}, "podLabels": {"a": "b", "app.kubernetes.io/name": "other"},
        "nodeSelector": {"a": "b"}, "tolerations": [{"operator": "Exists"}], "priorityClassName": "high",
        "affinity": {"podAntiAffinity": {}}, "networkPolicy": {"enabled": true}, "dashboard": {"enabled": true},
        "webhook": {"image": "example/wait:1", "imagePullSecrets": [{"name": "pull"}], "waitTimeout": "5m",
            "selectedPods": false, "resources": {"limits": {"cpu": 1}}, "securityContext": {"runAsUser": 7}},
        "maxRulesPerNamespace": 0, "hostNetwork": true, "ports": {"metrics": 18080, "probes": 18081, "webhook": 19443},
    });
    let file = site.file("values.json");
    fs::write(&file, values.to_string()).unwrap();
    install_with(helm, later.to_str().unwrap(), &["--values", file.to_str().unwrap()]).succeeds();
    let deployment = site.get(DEPLOYMENT).unwrap().to_string();
    for words in [
        "Recreate",
        "--routing-tables=40,2,1000000",
        "--check-interval=1000000",
        "--max-rules-per-namespace=0",
        "--restore-routes=false",
        "=debug",
    ] {
        assert!(deployment.contains(words), "{words} is not in {deployment}");
    }
    let on_the_host = ["\"hostNetwork\":true", "--webhook-bind-address=:19443", "\"hostPort\":19443"];
    let of_pod =
        site.request(reqwest::Method::POST, "/api/v1/namespaces/sdewan-system/pods?dryRun=All", Some(&probe(site))).1;
    assert!(on_the_host.iter().all(|words| of_pod.to_string().contains(words)), "{of_pod}");
    assert!(site.get(SELECTED).is_none());
    assert!(site.get(lab::cluster::CRD).unwrap()["spec"].to_string().contains("\"Later\""));
    for values in [
        "replicaCount=2,crd.install=false,webhook.enabled=false",
        "hostNetwork=true,cnfNamespaces={*}",
        "dryRun=true",
        "leaderElection=false",
        "dryRun=false",
    ] {
        install_with(helm, CHART, &["--reset-values", "--set", values]).succeeds();
    }
    let nothing = "resources=null,podLabels=null,affinity=null,tolerations=null,extraArgs=null,extraEnv=null";
    for values in ["image.tag=20260101", nothing, "logLevel=warn"] {
        install_with(helm, CHART, &["--reuse-values", "--set", values]).succeeds();
    }
    assert!(pod_spec(site)["containers"][0]["image"].as_str().unwrap().ends_with(":20260101"));
}

#[test]
fn helm_3_and_4_can_change_every_value() {
    for helm in [helm_3(), tool("helm")] {
        let site = bare_site();
        install_with(&site.program(&helm), CHART, &[]).succeeds();
        changes_every_value(&site, &site.program(helm));
    }
}

/// `--reuse-values` goes by the values of the chart that is installed, and not by the new one's.
fn chart_with_released_values(folder: &Path) -> String {
    copy_of_chart(folder);
    fs::write(folder.join("values.yaml"), include_str!("values-0.2.0.yaml")).unwrap();
    folder.display().to_string()
}

#[test]
fn the_last_release_is_upgraded_with_its_own_values_and_entries_outlive_upgrades_but_not_the_uninstall() {
    let site = bare_site();
    let released = chart_with_released_values(&site.file("released"));
    for (helm, reuse) in [(helm_3(), "--reset-then-reuse-values"), (tool("helm"), "--reuse-values")] {
        let helm = site.program(helm);
        install_with(&helm, &released, &["--set=checkInterval=7s"]).succeeds();
        crate::injection::set_client_config(&site, &json!({"caBundle": "Y2E="}));
        install_with(&helm, CHART, &[reuse]).succeeds();
        let arguments = pod_spec(&site)["containers"][0]["args"].to_string();
        for words in ["--check-interval=7s", "--cnf-namespaces=default\"", "--webhook-selected-configuration"] {
            assert!(arguments.contains(words), "{words} is not in {arguments}");
        }
        assert_eq!(arguments.contains("--restore-routes=false"), reuse == "--reuse-values");

        let entry = site.get(CONFIGURATION).unwrap()["webhooks"][0].take();
        site.patch(SELECTED, json!({"webhooks": [entry]}));
        install_with(&helm, CHART, &[reuse, "--set=leaderElection=false"]).succeeds();
        assert_eq!(site.get(SELECTED).unwrap()["webhooks"], json!([entry]));
        assert_eq!(site.get(CONFIGURATION).unwrap()["metadata"]["annotations"]["admissions.enforcer/disabled"], "true");
        helm.run(&["uninstall", "sdewan-sync", "-n", "sdewan-system"]).succeeds();
        assert_eq!([CONFIGURATION, SELECTED].map(|path| site.get(path)), [None, None]);
        site.delete(lab::cluster::CRD);
        until("the CRD is gone", || site.get(lab::cluster::CRD).is_none());
    }
}

#[test]
fn checks_advice_for_a_missing_crd_leaves_helm_free_to_install_and_upgrade() {
    for helm in [helm_3(), tool("helm")] {
        let site = bare_site();
        let findings = site.cli(&["check"]).fails_with("is missing");
        shell(&site, findings.split('`').find(|it| it.starts_with("sdewan-sync crd")).unwrap()).succeeds();
        let helm = site.program(helm);
        install_with(&helm, CHART, &[]).succeeds();
        let later = tempfile::tempdir().unwrap();
        copy_of_chart(&later.path().join("chart"));
        let crds = later.path().join("chart/files/crd.yaml");
        fs::write(&crds, fs::read_to_string(&crds).unwrap().replace("name: State\n", "name: Later\n")).unwrap();
        install_with(&helm, later.path().join("chart").to_str().unwrap(), &[]).succeeds();
        assert!(site.get(lab::cluster::CRD).unwrap()["spec"].to_string().contains("\"Later\""));
    }
}

/// The steps of docs/migrating.md.
fn hands_the_crd_over(helm: &Path) {
    let (site, old) = (bare_site(), tempfile::tempdir().unwrap());
    fs::create_dir(old.path().join("templates")).unwrap();
    fs::write(old.path().join("Chart.yaml"), "{apiVersion: v2, name: controllers, version: 0.1.0}").unwrap();
    fs::write(old.path().join("templates/crd.yaml"), older_crd().to_string()).unwrap();
    site.program(helm_3()).run(&["install", "old", old.path().to_str().unwrap()]).succeeds();
    // The other chart has no CRD for routes.
    until("applications are served", || site.get(app_path("web").trim_end_matches("/web")).is_some());
    let cnf = site.cnf("cnf1");
    cnf.router().add_list("web", [ip(1), ip(2)]);
    site.pod("web-1", 1);
    site.app_with("web", json!({"metadata": {"finalizers": ["rule.finalizers.sdewan.akraino.org"]}}));
    let uid = site.get(&app_path("web")).unwrap()["metadata"]["uid"].take();

    let follow = |words| {
        shell(
            &site,
            &from_the_manual("migrating.md", words).replace("helm install", &format!("{} install", helm.display())),
        )
    };
    let helm = site.program(helm);
    follow("helm.sh/resource-policy=keep").succeeds();
    fs::remove_file(old.path().join("templates/crd.yaml")).unwrap();
    helm.run(&["upgrade", "old", old.path().to_str().unwrap()]).succeeds();
    follow("--take-ownership").succeeds();
    install_with(&helm, CHART, &["--reuse-values", "--set=dryRun=false"]).succeeds();
    helm.run(&["uninstall", "old"]).succeeds();
    let controller = run_as_installed(&site);
    cnf.steers([1]);
    cnf.never_dropped([1]);
    drop(controller);
    changes_every_value(&site, &helm);
    assert_eq!(site.get(&app_path("web")).unwrap()["metadata"]["uid"], uid);
}

#[test]
fn the_crd_is_handed_over_from_another_chart_with_its_applications() {
    [helm_3(), tool("helm")].iter().for_each(|helm| hands_the_crd_over(helm));
}

#[test]
fn the_chart_renders_as_a_dependency() {
    let parent = tempfile::tempdir().unwrap();
    fs::create_dir(parent.path().join("charts")).unwrap();
    copy_of_chart(&parent.path().join("charts"));
    let dependency = json!({"name": "sdewan-sync", "version": "*", "condition": "sdewan-sync.enabled"});
    let chart = json!({"apiVersion": "v2", "name": "site", "version": "1.0.0", "dependencies": [dependency]});
    fs::write(parent.path().join("Chart.yaml"), chart.to_string()).unwrap();
    for (helm, is_enabled) in [(helm_3(), true), (tool("helm"), true), (tool("helm"), false)] {
        let values = format!("--set=global.site=a,sdewan-sync.enabled={is_enabled}");
        let rendered = Program::new(helm).run(&["template", parent.path().to_str().unwrap(), &values]).succeeds();
        assert_eq!(rendered.contains("kind: Deployment"), is_enabled);
    }
}

#[test]
fn the_manuals_network_policy_is_accepted_and_isolates_no_cnf_pod() {
    let (site, policy) = (bare_site(), from_the_manual("security.md", "kind: NetworkPolicy"));
    site.namespace("shop");
    site.program(tool("kubectl")).run_with_input(&["create", "-f", "-"], policy.as_bytes()).succeeds();
    let policy = site.get("/apis/networking.k8s.io/v1/networkpolicies").unwrap()["items"][0]["spec"].take();
    let is_no_cnf = json!({"matchExpressions": [{"key": "sdewanPurpose", "operator": "DoesNotExist"}]});
    assert_eq!((&policy["podSelector"], &policy["policyTypes"]), (&is_no_cnf, &json!(["Egress"])));
    assert_eq!(policy["egress"][0]["to"][0]["ipBlock"]["cidr"], "0.0.0.0/0");
    assert!(policy["egress"][0]["ports"].is_null());
}

#[test]
fn the_manuals_argo_cd_check_waits_for_a_cnf_that_is_starting() {
    let settings: Value = serde_saphyr::from_str(&from_the_manual("install.md", "resource.customizations")).unwrap();
    let check = settings["data"].as_object().unwrap().values().next().unwrap().as_str().unwrap();
    let health = |status: &str| {
        let script = format!(
            "obj = {{metadata = {{generation = 2}}, status = {status}}} print((function() {check} end)().status)"
        );
        Program::new(debian_tool("lua5.1", "lua5.1")).run(&["-e", &script]).succeeds().trim().to_owned()
    };
    let with = |ready: &str, routed: &str| {
        let conditions = format!("{{type = 'Ready', reason = '{ready}'}}, {{type = 'Routed', status = '{routed}'}}");
        health(&format!("{{observedGeneration = 2, conditions = {{{conditions}}}}}"))
    };
    assert_eq!(["nil", "{observedGeneration = -1}"].map(health), ["Progressing"; 2]);
    assert_eq!(["NoCnf", "NoReadyReplica", "Syncing"].map(|it| with(it, "Unknown")), ["Progressing"; 3]);
    assert_eq!(["True", "Unknown", "False"].map(|it| with("InSync", it)), ["Healthy", "Healthy", "Degraded"]);
    assert_eq!(["LoginRefused", "InvalidSpec"].map(|it| with(it, "True")), ["Degraded"; 2]);
}

#[test]
fn the_chart_lints_and_refuses_bad_values() {
    let helm = lab::Program::new(lab::tools::tool("helm"));
    let everything = "--set=alerts.enabled=true,serviceMonitor.enabled=true,networkPolicy.enabled=true,dryRun=true";
    helm.run(&["lint", "--strict", CHART, everything]).succeeds();
    let rendered = helm.run(&["template", CHART, everything, "--set=crd.install=false"]).succeeds();
    assert!(["PrometheusRule", "ServiceMonitor", "--dry-run"].iter().all(|it| rendered.contains(it)));
    assert!(!rendered.contains("kind: CustomResourceDefinition"));
    let by_variable = r#"--set-json=extraEnv=[{"name": "SDEWAN_SYNC_DRY_RUN", "value": "true"}]"#;
    for off in ["--set=dryRun=true", "--set=webhook.enabled=false", "--set=extraArgs={--dry-run}", by_variable] {
        assert!(
            !helm.run(&["template", CHART, "--set=crd.install=false", off]).succeeds().contains("webhook"),
            "{off}"
        );
    }
    helm.run(&["template", CHART, "--set=crossNamespace=all"]).fails_with("crossNamespace");
    helm.run(&["template", CHART, "--set=replicaCount=2,leaderElection=false"]).fails_with("one writer");
}

#[test]
fn the_generated_files_are_up_to_date() {
    let read = |path: &str| fs::read_to_string(project_root().join(path)).unwrap();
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

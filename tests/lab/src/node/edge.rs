//! A node with a release installed from its files, and a CNF whose pod forwards real packets.

use std::{
    fs,
    ops::Deref,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::{Node, has_condition, traffic::FAR};
use crate::{manifest_of_app, pki::Certificate, until, until_it};

pub const WAIT: &str = "sdewan.akraino.org/wait";
pub const APPLICATIONS: &str = "/apis/batch.sdewan.akraino.org/v1alpha1/namespaces/default/sdewanapplications";
pub const CNF_PODS: &str = "/api/v1/namespaces/default/pods?labelSelector=sdewanPurpose";
pub(super) const LAB_IMAGE: &str = "localhost/lab:1";

pub struct Edge {
    node: Node,
    chart: PathBuf,
}

impl Deref for Edge {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

/// The file of `cargo xtask dist` whose name ends so.
pub fn released(ending: &str) -> PathBuf {
    let files = fs::read_dir(crate::target_folder().join("dist")).into_iter().flatten().map(|it| it.unwrap().path());
    files.into_iter().find(|path| path.to_str().unwrap().ends_with(ending)).expect("run `cargo xtask test --node`")
}

impl Node {
    pub(super) fn load_release(&self) {
        let (lab_pod, binary) = (self.file("bin/lab-pod"), self.file("bin/sdewan-sync"));
        fs::copy(crate::target_folder().join("debug/lab-pod"), &lab_pod).unwrap();
        self.import(&released("-image.tar"));
        self.shell(&format!("tar -xzf '{}' -C \"$HOME/bin\" sdewan-sync", released(".tar.gz").display()));
        let ip = self.shell("command -v ip");
        let programs = [(lab_pod.as_path(), "lab-pod"), (Path::new(ip.trim()), "bin/ip"), (&binary, "sdewan-sync")];
        self.add_image(LAB_IMAGE, &programs, &["/lab-pod"]);
    }
}

impl Edge {
    /// With the CNF `cnf1` in `default` and the release's image and command, but nothing installed and no route.
    pub fn bare() -> Self {
        let edge = Self::on(Node::start());
        edge.start_far_ends(edge.file("bin/lab-pod").to_str().unwrap());
        let sysctls = [("ip_forward", "1"), ("conf.all.send_redirects", "0"), ("conf.eth0.send_redirects", "0")];
        let sysctls = sysctls.map(|(name, value)| json!({"name": format!("net.ipv4.{name}"), "value": value}));
        let container =
            json!({"args": ["cnf", "/secret"], "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}});
        edge.deploy_cnf(1, &container, &json!({"securityContext": {"sysctls": sysctls}}));
        edge
    }

    /// Gives the node the release's image and command, and the lab's image.
    pub(super) fn on(node: Node) -> Self {
        node.load_release();
        Self { chart: released(".tgz"), node }
    }

    /// The application `web` selects `app=web` everywhere.
    pub fn start() -> Self {
        let edge = Self::bare();
        edge.helm("install", "--create-namespace --set='routingTables={40,2}'");
        edge.admits_pods();
        edge.post(APPLICATIONS, manifest_of_app("web", &json!({"spec": {"appNamespace": null}})));
        edge.route_to_cnf();
        edge.shell("kubectl wait --for=condition=Ready sdewanapplication/web --timeout=60s");
        edge
    }

    /// `lab-pod`'s `fault.rs` has the words.
    #[track_caller]
    pub fn cnf_suffers(&self, fault: &str) {
        self.shell(&format!("kubectl exec deployment/cnf1 -- /lab-pod fault {fault}"));
    }

    /// Kills the container of the first of these pods, and waits until it is ready again.
    pub fn kill_container(&self, pods: &str) {
        let status = || self.list(pods)[0]["status"]["containerStatuses"][0].take();
        let before = status();
        let container = before["containerID"].as_str().unwrap().trim_start_matches("containerd://");
        self.shell(&format!("ctr --namespace=k8s.io tasks kill --signal=KILL {container}"));
        until_it("it is back", status, |it| it["restartCount"] != before["restartCount"] && it["ready"] == true);
    }

    /// Installs or upgrades the packaged chart, and waits.
    #[track_caller]
    pub fn helm(&self, verb: &str, options: &str) {
        self.shell(&format!(
            "helm {verb} sdewan-sync --namespace=sdewan-system '{}' --wait --timeout=2m {options}",
            self.chart.display()
        ));
    }

    /// A ready pod is in its Service a moment before kube-proxy sends calls there.
    pub fn admits_pods(&self) {
        let pod = Self::sender("probe", 1, &[], json!({"metadata": {"labels": {WAIT: "true"}}}));
        let create = || self.request(reqwest::Method::POST, "/api/v1/namespaces/default/pods?dryRun=All", Some(&pod));
        let _ = until_it("the webhook answers", create, Result::is_ok);
    }

    /// The two patches are merged into its container and its pod's spec. The pod has the node's files at /node.
    pub(super) fn deploy_cnf(&self, replicas: u32, container_patch: &Value, pod_patch: &Value) {
        let certificate = Certificate::issue("*.default.pod.cluster.local");
        let files = json!({"ca.crt": certificate.ca, "tls.crt": certificate.leaf, "tls.key": certificate.key, "password": "root1"});
        self.post("/api/v1/namespaces/default/secrets", json!({"metadata": {"name": "cnf1"}, "stringData": files}));
        let purpose = json!({"sdewanPurpose": "cnf1"});
        let labels = json!({"sdewanPurpose": "cnf1", "cnf-account-secret": "cnf1", "cnf-cert-secret": "cnf1"});
        let mut container = json!({
            "name": "cnf", "image": LAB_IMAGE,
            "volumeMounts": [{"name": "secret", "mountPath": "/secret"}, {"name": "node", "mountPath": "/node"}],
            "readinessProbe": {"tcpSocket": {"port": 443}, "periodSeconds": 1},
        });
        json_patch::merge(&mut container, container_patch);
        let mut spec = json!({
            "volumes": [{"name": "secret", "secret": {"secretName": "cnf1"}}, {"name": "node", "hostPath": {"path": self.file("")}}],
            "containers": [container],
            // It ignores SIGTERM, and so forwards until the node's route has moved on.
            "terminationGracePeriodSeconds": 5,
        });
        json_patch::merge(&mut spec, pod_patch);
        let template = json!({"metadata": {"labels": labels}, "spec": spec});
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": purpose}, "template": template});
        self.post(
            "/apis/apps/v1/namespaces/default/deployments",
            json!({"metadata": {"name": "cnf1", "labels": purpose}, "spec": spec}),
        );
    }

    /// The address of the newest CNF pod that is ready, which is where a route's operator would send traffic.
    pub fn ready_cnf(&self) -> Option<String> {
        let pods = self.list(CNF_PODS);
        let ready =
            pods.iter().filter(|pod| has_condition(pod, "Ready") && pod["metadata"]["deletionTimestamp"].is_null());
        let newest = ready.max_by_key(|pod| pod["metadata"]["creationTimestamp"].as_str())?;
        Some(newest["status"]["podIP"].as_str()?.into())
    }

    pub fn route_to_cnf(&self) {
        let address = until_it("the CNF is ready", || self.ready_cnf(), Option::is_some).unwrap();
        self.shell(&format!("ip route replace {FAR} via {address}"));
    }

    /// A pod of `web` that sends to each destination from its first instruction on, `count` times, 10 ms apart.
    pub fn sender(name: &str, count: u32, destinations: &[&str], changes: Value) -> Value {
        let arguments = [&["send", name, &count.to_string()], destinations]
            .concat()
            .iter()
            .map(|&it| it.into())
            .collect::<Vec<Value>>();
        let mut pod = json!({
            "metadata": {"name": name, "labels": {"app": "web"}},
            "spec": {
                "containers": [{"name": "main", "image": LAB_IMAGE, "args": arguments}],
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 1,
            },
        });
        json_patch::merge(&mut pod, &changes);
        pod
    }

    /// Puts `wait --` in front of a sender's command, with the gate and the volume written by hand.
    pub fn wrapped_in_wait(mut pod: Value) -> Value {
        let gate = "sdewan.akraino.org/steered";
        let file = json!({"path": "steered", "fieldRef": {"fieldPath": format!("metadata.annotations['{gate}']")}});
        pod["spec"]["readinessGates"] = json!([{"conditionType": gate}]);
        pod["spec"]["volumes"] = json!([{"name": "steered", "downwardAPI": {"items": [file]}}]);
        let container = json!({
            "command": ["/sdewan-sync", "wait", "--file=/etc/sdewan/steered", "--", "/lab-pod"],
            "env": [{"name": "POD_IPS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIPs"}}}],
            "volumeMounts": [{"name": "steered", "mountPath": "/etc/sdewan"}],
        });
        json_patch::merge(&mut pod["spec"]["containers"][0], &container);
        pod
    }

    /// Asks the webhook for the key with which that `wait` takes the controller's go-ahead.
    pub fn taking_go_ahead(mut wrapped: Value) -> Value {
        wrapped["metadata"]["labels"][WAIT] = "true".into();
        wrapped["spec"]["containers"][0]["env"].as_array_mut().unwrap().extend([
            json!({"name": "POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}),
            json!({"name": "SDEWAN_GO_AHEAD_KEY"}),
        ]);
        wrapped
    }

    #[track_caller]
    pub fn create(&self, namespace: &str, pod: Value) {
        self.post(&format!("/api/v1/namespaces/{namespace}/pods"), pod);
    }

    #[track_caller]
    pub fn hears_from(&self, pod: &str) {
        until(&format!("{pod} sends"), || self.packets(pod).iter().any(|packet| packet.pod == pod));
    }
}

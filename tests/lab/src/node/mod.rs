//! A real node in namespaces of its own: a kubelet, containerd, runc, a CNI bridge, kube-proxy and a control plane.
//!
//! It needs root, and has no link to the outside. `run.sh` removes it when this process ends, however that comes.

mod attached;
mod edge;
pub mod far_end;
mod flow;
pub mod image;
mod inside;
pub mod soak;
pub mod traffic;
mod two_nodes;

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

pub use edge::{APPLICATIONS, CNF_PODS, Edge, WAIT, released};
pub use flow::{Flow, Tally};
pub use inside::{Answer, Inside};
use reqwest::Method;
use serde_json::{Value, json};
pub use two_nodes::{BRANCH, CLUSTER_RANGES, NODES, Pod, TwoNodes};

use crate::{
    Program, Ran, block_on,
    cluster::{ADMIN_TOKEN, Context, write_kubeconfig},
    tools::{debian_package, tool},
    until, until_it,
};

const ADDRESS: &str = "192.0.2.1";
const PAUSE_IMAGE: &str = "localhost/pause:1";
const KUBERNETES: [&str; 8] =
    ["etcd", "helm", "kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubectl", "kubelet"];

pub struct Node {
    script: Child,
    /// Of its first process.
    pid: u32,
    name: &'static str,
    folder: PathBuf,
    client: reqwest::Client,
}

/// Held for as long as a node is there, since a small machine has room for only one.
pub fn lock() -> fs::File {
    fs::create_dir_all(crate::target_folder()).unwrap();
    let lock = fs::File::create(crate::target_folder().join("node.lock")).unwrap();
    lock.lock().unwrap();
    lock
}

impl Node {
    /// One node, whose pods share a bridge and are not masqueraded.
    pub fn start() -> Self {
        // The addresses above the range are for the far ends.
        let addresses = json!({"type": "host-local", "subnet": "10.244.0.0/24", "rangeEnd": "10.244.0.250"});
        Self::start_with(&json!({"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "ipam": addresses}))
    }

    fn start_with(network_plugin: &Value) -> Self {
        TwoNodes::stop_kept();
        let node = Self::launch(network_plugin, None);
        node.comes_up();
        node.namespace("default", json!({}));
        node
    }

    /// Starts the node's processes. A node that joins `first` waits for a link to it.
    fn launch(network_plugin: &Value, first: Option<&Self>) -> Self {
        let is_root = Program::new("id").run(&["-u"]).succeeds().trim() == "0";
        let has = |program| Program::new("sh").run(&["-c", &format!("command -v {program}")]).success;
        assert!(is_root && has("ip") && has("iptables"), "the node needs root, and the packages iproute2 and iptables");
        let folder = crate::target_folder().join(format!("labs/node-{:08x}", fastrand::u32(..)));
        write_files(&folder, network_plugin);
        let (name, number, output) = match first {
            None => (NODES[0], "1", Stdio::from(lock())),
            Some(first) => {
                fs::copy(first.file("apiserver.crt"), folder.join("apiserver.crt")).unwrap();
                (NODES[1], "2", Stdio::null())
            }
        };
        let mut command = Command::new("sh");
        command.arg("run.sh").current_dir(&folder).env_clear().envs(environment(&folder));
        command.env("NODE_NAME", name).env("NODE_NUMBER", number);
        // The script inherits the lock, and has a process group of its own, so that Ctrl-C lets it clean up.
        let mut script = command.stdin(Stdio::piped()).stdout(output).process_group(0).spawn().unwrap();
        let read_pid = || {
            assert!(script.try_wait().unwrap().is_none(), "the node's namespaces could not be set up");
            fs::read_to_string(folder.join("pid")).ok()?.trim().parse::<u32>().ok()
        };
        let pid = until_it("the node has a first process", read_pid, Option::is_some).unwrap();
        let socket = format!("/proc/{pid}/root/run/api.sock");
        let client = crate::http_client(None).unix_socket(socket).build().unwrap();
        let node = Self { script, pid, name, folder, client };
        // By then it has its own /run, so no call reaches a socket of the machine's.
        until("the node has a network", || node.run("ip", &["link", "show", "node0"]).success);
        node
    }

    fn comes_up(&self) {
        until("the API server is ready", || self.get("/version").is_some());
        until("the runtime is ready", || self.run("ctr", &["version"]).success);
        self.add_image(PAUSE_IMAGE, &[(&busybox(), "busybox")], &["/busybox", "sleep", "9999999"]);
        until("the node takes pods", || {
            self.get(&format!("/api/v1/nodes/{}", self.name))
                .is_some_and(|it| has_condition(&it, "Ready") && it["spec"]["taints"].is_null())
        });
        until("Services are routed", || self.run("iptables-save", &[]).stdout.contains("KUBE-SVC"));
    }

    /// The node's own network namespace.
    pub fn network(&self) -> Inside {
        Inside::at(format!("/proc/{}/ns/net", self.pid))
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// A path as the node's processes know it.
    pub fn inside(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.pid).into()
    }

    /// Runs a program on the node, in the project's root.
    pub fn run(&self, program: &str, arguments: &[&str]) -> Ran {
        let nsenter = environment(&self.folder)
            .into_iter()
            .fold(Program::new("nsenter"), |it, (name, value)| it.env(name, value));
        let (target, root) = (format!("--target={}", self.pid), format!("--wdns={}", crate::project_root().display()));
        nsenter.run(&[&[&target, "--ipc", "--mount", "--net", "--pid", "--uts", &root, program], arguments].concat())
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.run("sh", &["-ec", script]).succeeds()
    }

    pub fn import(&self, archive: &Path) {
        self.run("ctr", &["--namespace=k8s.io", "images", "import", archive.to_str().unwrap()]).succeeds();
    }

    /// `programs` are as for [`image::write`].
    pub fn add_image(&self, name: &str, programs: &[(&Path, &str)], entrypoint: &[&str]) {
        image::write(&self.file("image.tar"), name, programs, &json!({"Entrypoint": entrypoint}));
        self.import(&self.file("image.tar"));
    }

    pub fn request(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value, String> {
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = self.client.request(method, format!("http://localhost{path}")).header("Content-Type", kind);
        block_on(async {
            let request = request.body(body.map(Value::to_string).unwrap_or_default());
            let reply = request.send().await.map_err(|error| error.to_string())?;
            let (is_success, body) = (reply.status().is_success(), reply.json::<Value>().await.unwrap_or_default());
            if is_success { Ok(body) } else { Err(format!("{path}: {}", body["message"])) }
        })
    }

    pub fn get(&self, path: &str) -> Option<Value> {
        self.request(Method::GET, path, None).ok()
    }

    pub fn list(&self, path: &str) -> Vec<Value> {
        self.get(path).and_then(|list| list["items"].as_array().cloned()).unwrap_or_default()
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) {
        self.request(Method::POST, path, Some(&body)).unwrap();
    }

    #[track_caller]
    pub fn patch(&self, path: &str, body: Value) {
        self.request(Method::PATCH, path, Some(&body)).unwrap();
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.request(Method::DELETE, path, None).unwrap();
    }

    /// Returns once pods can start in it.
    pub fn namespace(&self, name: &str, labels: Value) {
        let path = format!("/api/v1/namespaces/{name}");
        if self.get(&path).is_none() {
            self.post("/api/v1/namespaces", json!({"metadata": {"name": name, "labels": labels}}));
        }
        for part in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
            until("the namespace is set up", || self.get(&format!("{path}/{part}")).is_some());
        }
    }

    /// What a failed test leaves to go by, since the node goes with it.
    pub fn describe(&self) -> String {
        let script = "exec 2>&1; tail -n 8 /var/log/kubelet.log /var/log/containerd.log /var/log/kube-proxy.log
            kubectl get pods,sdewanapplications -A -o wide; kubectl events -A --types=Warning | tail -n 20
            kubectl logs -n sdewan-system -l app.kubernetes.io/name=sdewan-sync --tail=30
            kubectl logs -l sdewanPurpose --tail=8 --prefix
            kubectl logs -n sdewan-system -l app.kubernetes.io/component=agent --tail=30 --prefix
            kubectl get -n sdewan-system sdewannodes -o jsonpath='{.items[*].status}'";
        self.run("sh", &["-c", script]).stdout
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // Of two nodes the second goes first, and must describe the cluster while its pods' logs are there.
        if std::thread::panicking() {
            eprintln!("{}", self.describe());
        }
        // This closes its input first.
        let _ = self.script.wait();
    }
}

/// A static one.
pub fn busybox() -> PathBuf {
    let root = debian_package("busybox-static");
    ["bin/busybox", "usr/bin/busybox"].map(|it| root.join(it)).into_iter().find(|it| it.exists()).unwrap()
}

pub fn has_condition(object: &Value, kind: &str) -> bool {
    object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|it| it["type"] == kind && it["status"] == "True")
}

fn environment(folder: &Path) -> [(&'static str, String); 3] {
    let folder = folder.display();
    [
        ("PATH", format!("{folder}/bin:{}", env::var("PATH").unwrap())),
        ("HOME", folder.to_string()),
        ("KUBECONFIG", format!("{folder}/kubeconfig")),
    ]
}

fn write_files(folder: &Path, network_plugin: &Value) {
    let runtime = [("containerd", "usr/bin"), ("runc", "usr/sbin")];
    let runtime =
        runtime.into_iter().flat_map(|(package, path)| fs::read_dir(debian_package(package).join(path)).unwrap());
    let programs: Vec<_> = runtime.map(|entry| entry.unwrap().path()).chain(KUBERNETES.map(tool)).collect();
    let plugins = debian_package("containernetworking-plugins").join("usr/lib/cni");
    fs::create_dir_all(folder.join("bin")).unwrap();
    for program in programs {
        std::os::unix::fs::symlink(&program, folder.join("bin").join(program.file_name().unwrap())).unwrap();
    }

    // Lowering a score takes CAP_SYS_RESOURCE, which root in a container may lack.
    let containerd = format!(
        r#"version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE_IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni = {{ bin_dir = {plugins:?}, conf_dir = {folder:?} }}"#
    );
    let accounts = rcgen::KeyPair::generate().unwrap();
    for (name, content) in [
        ("run.sh", include_str!("run.sh")),
        ("init.sh", include_str!("init.sh")),
        ("kubelet.yaml", include_str!("kubelet.yaml")),
        ("containerd.toml", &containerd),
        ("pods.conflist", &json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [network_plugin]}).to_string()),
        ("accounts.key", &accounts.serialize_pem()),
        ("accounts.pub", &accounts.public_key_pem()),
        ("tokens.csv", &format!("{ADMIN_TOKEN},admin,1,system:masters\n")),
    ] {
        fs::write(folder.join(name), content).unwrap();
    }
    let cluster =
        json!({"server": format!("https://{ADDRESS}:6443"), "certificate-authority": folder.join("apiserver.crt")});
    let context = Context { name: "node".into(), cluster, token: ADMIN_TOKEN.into(), namespace: None };
    write_kubeconfig(&folder.join("kubeconfig"), &[context]);
}

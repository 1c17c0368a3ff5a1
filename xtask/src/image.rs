//! Builds the Dockerfile's final stage with no daemon and no registry, and steers a pod from inside it.

use lab::{Cluster, Controller, Site, cluster::ADMIN_TOKEN};
use serde_json::Value;

use crate::dist;

pub fn run() {
    let site = Site::new(Cluster::start(), "buildah");
    let (stage, folder) = (site.file("stage"), site.file("").display().to_string());
    std::fs::create_dir(&stage).unwrap();
    std::fs::copy(dist::static_binary(), stage.join("sdewan-sync")).unwrap();

    let storage = [format!("--root={folder}storage"), format!("--runroot={folder}run"), "--storage-driver=vfs".into()];
    let storage = storage.each_ref().map(String::as_str);
    let buildah = |arguments: &[&str]| site.cli(&[&storage, arguments].concat()).succeeds();
    let context = format!("--build-context=build={}", stage.display());
    buildah(&[
        "build",
        "--isolation=chroot",
        "--pull-never",
        &context,
        "--file=deploy/Dockerfile",
        "--tag=sdewan-sync",
        "deploy",
    ]);
    let image: Value = serde_json::from_str(&buildah(&["inspect", "sdewan-sync"])).unwrap();
    for (field, value) in dist::image_config().as_object().unwrap() {
        assert_eq!(image["OCIv1"]["config"][field], *value, "the Dockerfile and `dist` differ in {field}");
    }
    let container = buildah(&["from", "--pull-never", "sdewan-sync"]);

    let cnf = site.cnf("cnf1");
    site.pod("web-1", 1);
    site.app("web");
    // As in a pod: no kubeconfig, but a service account's files and the API server's address.
    let (account, server) = (site.file("account"), site.url());
    std::fs::create_dir(&account).unwrap();
    std::fs::copy(site.file("ca.crt"), account.join("ca.crt")).unwrap();
    std::fs::write(account.join("token"), ADMIN_TOKEN).unwrap();
    std::fs::write(account.join("namespace"), "default").unwrap();
    let (host, port) = server.trim_start_matches("https://").split_once(':').unwrap();
    let in_cluster = [
        format!("--volume={}:/var/run/secrets/kubernetes.io/serviceaccount:ro", account.display()),
        format!("--env=KUBERNETES_SERVICE_HOST={host}"),
        format!("--env=KUBERNETES_SERVICE_PORT={port}"),
    ];
    let lab_ports = site.binary().variables().filter(|variable| variable.starts_with("SDEWAN_"));
    let options: Vec<_> = lab_ports.map(|variable| format!("--env={variable}")).chain(in_cluster).collect();
    let options: Vec<_> = options.iter().map(String::as_str).collect();
    let command = [
        container.trim(),
        "--",
        "/sdewan-sync",
        "run",
        "--leader-elect",
        "--metrics-bind-address=0",
        "--health-probe-bind-address=0",
    ];
    let arguments = [&storage[..], &["run", "--isolation=chroot"], &options, &command].concat();
    let mut controller = Controller::start(site.binary(), &arguments, &site.file(""));
    cnf.steers([1]);
    site.delete_app("web");
    cnf.steers([]);
    controller.process.signal("TERM");
    controller.process.ends();
    let size = std::fs::metadata(stage.join("sdewan-sync")).unwrap().len() as f64 / f64::from(1 << 20);
    println!("The image holds one file of {size:.1} MiB. As user 65532 it steered a pod and cleared its rule.");
}

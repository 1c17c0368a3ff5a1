//! The files of a release, for this machine's architecture, in `target/dist`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use lab::{
    Program,
    node::image,
    project_root,
    tools::{self, tool},
};
use serde_json::{Value, json};

/// As the chart and the kustomization have it.
pub const REPOSITORY: &str = "localhost/sdewan-sync";

/// Builds the binary as the Dockerfile does.
pub fn static_binary() -> PathBuf {
    let binary = lab::target_folder().join("sdewan-sync-static");
    crate::run(Command::new("deploy/build-static").arg(&binary));
    binary
}

/// What the Dockerfile's final stage says. `cargo xtask image` compares the two.
pub fn image_config() -> Value {
    json!({"User": "65532:65532", "Entrypoint": ["/sdewan-sync"], "Cmd": ["run"]})
}

/// Whether the program names a dynamic loader, which an ELF file does in its first page.
fn is_dynamic(binary: &Path) -> bool {
    fs::read(binary).unwrap()[..4096].windows(4).any(|bytes| bytes == b"/ld-")
}

/// `binary` goes into the image, and `command` into the archive. A static glibc crashes as it loads a desktop's modules
/// for name lookups, such as `myhostname`, so the command must use the machine's own.
pub fn run(binary: &Path, command: &Path, repository: &str) {
    assert!(is_dynamic(command), "the archive's binary is static; build it without crt-static");
    let (dist, work, program) = (lab::target_folder().join("dist"), tempfile::tempdir().unwrap(), Program::new(binary));
    let _ = fs::remove_dir_all(&dist);
    fs::create_dir_all(&dist).unwrap();
    let version = program.run(&["--version"]).succeeds().split_whitespace().last().unwrap().to_owned();
    let file = |ending: &str| dist.join(format!("sdewan-sync-{version}{ending}"));
    let platform = format!("-linux-{}", image::architecture());

    let contents = work.path().join("archive");
    fs::create_dir_all(contents.join("completions")).unwrap();
    fs::copy(command, contents.join("sdewan-sync")).unwrap();
    fs::copy(project_root().join("LICENSE"), contents.join("LICENSE")).unwrap();
    for (shell, name) in [("bash", "sdewan-sync.bash"), ("fish", "sdewan-sync.fish"), ("zsh", "_sdewan-sync")] {
        fs::write(contents.join("completions").join(name), program.run(&["completions", shell]).succeeds()).unwrap();
    }
    image::tar(&contents, &file(&format!("{platform}.tar.gz")));

    let name = format!("{repository}:{version}");
    image::write(&file(&format!("{platform}-image.tar")), &name, &[(binary, "sdewan-sync")], &image_config());

    let chart = work.path().join("chart");
    tools::run(Command::new("cp").arg("-r").arg(project_root().join("deploy/helm/sdewan-sync")).arg(&chart));
    let values = fs::read_to_string(chart.join("values.yaml")).unwrap();
    fs::write(chart.join("values.yaml"), values.replace(REPOSITORY, repository)).unwrap();
    tools::run(Command::new(tool("helm")).arg("package").arg(&chart).arg("--destination").arg(&dist));

    let manifests = Program::new(tool("kubectl")).run(&["kustomize", "config/default"]).succeeds();
    let manifests = manifests.replace(REPOSITORY, repository);
    assert!(file(".tgz").exists() && manifests.contains(&name), "Chart.yaml and Cargo.toml differ in their version");
    fs::write(file("-install.yaml"), manifests).unwrap();
    fs::write(file("-crd.yaml"), program.run(&["crd"]).succeeds()).unwrap();

    let sums = tools::run(Command::new("sh").args(["-c", "sha256sum sdewan-sync-*"]).current_dir(&dist));
    fs::write(dist.join("SHA256SUMS"), &sums).unwrap();
    print!("In {}:\n{}", dist.display(), String::from_utf8(sums).unwrap());
}

//! Image archives of one layer, in the form that `docker load`, `podman load` and `ctr images import` take.

use std::{env, fs, path::Path, process::Command};

use serde_json::{Value, json};

use crate::tools;

/// As images name it.
pub fn architecture() -> &'static str {
    match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// Archives a folder's contents so that the same files give the same bytes. A name that ends in `.gz` is compressed.
pub fn tar(folder: &Path, archive: &Path) {
    let mut names: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    let same_every_time =
        ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner", "--mode=a+rX,go-w"];
    tools::run(Command::new("tar").args(same_every_time).arg("-caf").arg(archive).arg("-C").arg(folder).args(names));
}

/// `programs` are each a file and its path in the image. One that is not static brings its libraries.
pub fn write(archive: &Path, name: &str, programs: &[(&Path, &str)], config: &Value) {
    let work = tempfile::tempdir().unwrap();
    let (root, parts) = (work.path().join("root"), work.path().join("parts"));
    let add = |source: &Path, path: &str| {
        let path = root.join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::copy(source, path).unwrap_or_else(|error| panic!("cannot copy {}: {error}", source.display()));
    };
    for (source, path) in programs {
        add(source, path);
        let libraries = String::from_utf8(Command::new("ldd").arg(source).output().unwrap().stdout).unwrap();
        libraries.split_whitespace().filter(|word| word.starts_with('/')).for_each(|it| add(Path::new(it), it));
    }
    fs::create_dir(&parts).unwrap();
    tar(&root, &parts.join("layer.tar"));
    let sum = tools::run(Command::new("sha256sum").arg("layer.tar").current_dir(&parts));
    let layer = format!("sha256:{}", String::from_utf8_lossy(&sum[..64]));
    let rootfs = json!({"type": "layers", "diff_ids": [layer]});
    let config = json!({"architecture": architecture(), "os": "linux", "config": config, "rootfs": rootfs});
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    fs::write(parts.join("config.json"), config.to_string()).unwrap();
    fs::write(parts.join("manifest.json"), manifest.to_string()).unwrap();
    tar(&parts, archive);
}

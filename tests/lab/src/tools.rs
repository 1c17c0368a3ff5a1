//! Finds the programs that tests need, or installs them under `target/`.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use sha2::{Digest, Sha256, Sha512};

const CONDA_PACKAGES: [&str; 5] =
    ["kubernetes-server=1.34", "kubernetes-node=1.34", "kubernetes-client=1.34", "etcd", "kubernetes-helm=4"];
const ENVTEST: &str = "v1.30.0";
/// From envtest-releases.yaml in kubernetes-sigs/controller-tools.
const ENVTEST_SHA512: [(&str, &str); 2] = [
    (
        "amd64",
        "d53870e1a6c9b3b50366489a9387f4e254c664955e932e3e25e2088bb437b270bfab75d241b50849233f9a34bb1f08b41567ebb81ea29352104ae0f5b1cb9e88",
    ),
    (
        "arm64",
        "140748efaa394598f50175e809cd53896881ed046d93ebdfbd5442100f68b3d8d51fd22f8cf1ae06a6e43473897b789df0db6e0ae6c45c8320b000d5ee900005",
    ),
];
const HELM: &str = "v3.17.3";

fn find(name: &str, folders: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    folders.into_iter().map(|folder| folder.join(name)).find(|path| path.is_file())
}

fn on_path(name: &str) -> Option<PathBuf> {
    find(name, env::split_paths(&env::var_os("PATH")?))
}

/// Looks in `KUBEBUILDER_ASSETS`, among those installed before and on `PATH`; failing that, installs it.
pub fn tool(name: &str) -> PathBuf {
    let (prefix, assets) = (crate::target_folder().join("lab-tools"), env::var_os("KUBEBUILDER_ASSETS"));
    let _lock = lock();
    let folders = assets.map(PathBuf::from).into_iter().chain([prefix.join("bin")]);
    find(name, folders).or_else(|| on_path(name)).unwrap_or_else(|| install(name, &CONDA_PACKAGES, &prefix))
}

/// Helm 3 patches where Helm 4 applies on the server, so the chart is tested with both.
pub fn helm_3() -> PathBuf {
    let (prefix, _lock) = (crate::target_folder().join("lab-helm-3"), lock());
    find("helm", [prefix.join("bin")]).unwrap_or_else(|| install("helm", &["kubernetes-helm=3"], &prefix))
}

/// The root of a Debian package's files. It is unpacked and not installed, so no daemon starts and no root is needed.
pub fn debian_package(package: &str) -> PathBuf {
    let (packages, _lock) = (crate::target_folder().join("lab-debian"), lock());
    let root = packages.join(package);
    if !root.exists() {
        fs::create_dir_all(&packages).unwrap();
        let work = tempfile::tempdir_in(packages).unwrap();
        let script = "apt-get download --quiet -o APT::Sandbox::User=root \"$0\" && dpkg --extract ./*.deb root";
        eprintln!("unpacking {package} in {}; if apt does not know it, run `apt-get update`", root.display());
        run(Command::new("sh").args(["-c", script, package]).current_dir(&work));
        fs::rename(work.path().join("root"), &root).unwrap();
    }
    root
}

/// From `PATH`, or else from this Debian package.
pub fn debian_tool(name: &str, package: &str) -> PathBuf {
    let unpacked = || find(name, ["usr/bin", "usr/sbin", "bin"].map(|folder| debian_package(package).join(folder)));
    on_path(name).or_else(unpacked).unwrap_or_else(|| panic!("{package} has no {name}; put it on PATH"))
}

fn lock() -> fs::File {
    fs::create_dir_all(crate::target_folder()).unwrap();
    let lock = fs::File::create(crate::target_folder().join("lab-tools.lock")).unwrap();
    lock.lock().unwrap();
    lock
}

/// The code in the first fenced block of a page of the manual that has these words.
pub fn from_the_manual(page: &str, words: &str) -> String {
    let text = fs::read_to_string(crate::project_root().join("docs").join(page)).unwrap();
    let block = text.split("```").skip(1).step_by(2).find(|block| block.contains(words));
    block.unwrap_or_else(|| panic!("{page} has no example with {words:?}")).split_once('\n').unwrap().1.into()
}

/// With its default values, as the kustomization has it.
pub fn render_chart() -> String {
    let arguments = ["template", "sdewan-sync", "deploy/helm/sdewan-sync", "--namespace=sdewan-system"];
    crate::Program::new(tool("helm")).run(&arguments).succeeds()
}

fn install(name: &str, conda_packages: &[&str], prefix: &Path) -> PathBuf {
    eprintln!("installing {name} in {}", prefix.display());
    match ["micromamba", "mamba", "conda"].into_iter().find_map(on_path) {
        Some(conda) => {
            let _ = fs::remove_dir_all(prefix);
            let options = ["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"];
            run(Command::new(conda).args(options).arg(prefix).args(conda_packages));
        }
        None => install_release(name, prefix),
    }
    find(name, [prefix.join("bin")]).unwrap_or_else(|| panic!("{name} was not installed; put it or micromamba on PATH"))
}

fn install_release(name: &str, prefix: &Path) {
    let architecture = if env::consts::ARCH == "aarch64" { "arm64" } else { "amd64" };
    if name == "helm" {
        let url = format!("https://get.helm.sh/helm-{HELM}-linux-{architecture}.tar.gz");
        let published = String::from_utf8(download(&format!("{url}.sha256sum"))).unwrap();
        unpack::<Sha256>(&url, published.split(' ').next().unwrap(), 1, &prefix.join("bin"));
    } else {
        let releases = "https://github.com/kubernetes-sigs/controller-tools/releases/download";
        let url = format!("{releases}/envtest-{ENVTEST}/envtest-{ENVTEST}-linux-{architecture}.tar.gz");
        let (_, checksum) = ENVTEST_SHA512.into_iter().find(|(known, _)| *known == architecture).unwrap();
        unpack::<Sha512>(&url, checksum, 2, &prefix.join("bin"));
    }
}

fn download(url: &str) -> Vec<u8> {
    run(Command::new("curl").args(["--fail", "--silent", "--show-error", "--location", url]))
}

fn unpack<Hash: Digest>(url: &str, checksum: &str, depth: u32, folder: &Path) {
    let (archive, file) = (download(url), tempfile::NamedTempFile::new().unwrap());
    assert!(hex::encode(Hash::digest(&archive)) == checksum, "{url} does not match its checksum");
    fs::write(&file, archive).unwrap();
    fs::create_dir_all(folder).unwrap();
    run(Command::new("tar")
        .arg("-xzf")
        .arg(file.path())
        .arg(format!("--strip-components={depth}"))
        .arg("-C")
        .arg(folder));
}

/// Returns its output, and panics if it fails.
pub fn run(command: &mut Command) -> Vec<u8> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
    assert!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stdout));
    output.stdout
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_is_unpacked_only_if_it_matches_its_checksum() {
        let folder = tempfile::tempdir().unwrap();
        let (root, bin) = (folder.path(), folder.path().join("bin"));
        fs::create_dir_all(root.join("a/b")).unwrap();
        fs::write(root.join("a/b/etcd"), "program").unwrap();
        run(Command::new("tar").args(["-czf", "tools.tgz", "a"]).current_dir(root));
        let url = format!("file://{}/tools.tgz", root.display());

        assert!(std::panic::catch_unwind(|| unpack::<Sha512>(&url, "00", 2, &bin)).is_err() && !bin.exists());
        unpack::<Sha512>(&url, &hex::encode(Sha512::digest(download(&url))), 2, &bin);
        assert!(bin.join("etcd").is_file());
    }
}

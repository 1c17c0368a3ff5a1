//! Finds pods' network namespaces among the node's processes, and enters them.
//!
//! A pod is known by the uid in its processes' cgroups. An address alone would prove nothing, since a pod with
//! `NET_ADMIN` can give itself any.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

const UID_LENGTH: usize = 36;

/// A pod's network namespace, which is never the node's.
pub struct Namespace {
    pub pod_uid: String,
    /// The folder in `/proc` of a process that is in it.
    process: PathBuf,
    inode: u64,
}

/// The namespaces of the pods whose uids pass the test, oldest first: a pod's own comes before any that it has made.
pub fn find(is_wanted: impl Fn(&str) -> bool) -> io::Result<Vec<Namespace>> {
    // CRI-O keeps a process in each pod's cgroup that is in the node's namespace, as are pods on the host's network.
    let node = fs::metadata("/proc/1/ns/net")?.ino();
    let mut oldest = BTreeMap::new();
    let mut refusal = None;
    for entry in fs::read_dir("/proc")? {
        let process = entry?.path();
        if !process.file_name().is_some_and(|name| name.as_encoded_bytes().iter().all(u8::is_ascii_digit)) {
            continue;
        }
        // A process may end at any moment, and is then passed over.
        let Ok(cgroups) = fs::read_to_string(process.join("cgroup")) else { continue };
        let Some(pod_uid) = pod_uid(&cgroups).filter(|uid| is_wanted(uid)) else { continue };
        let Some(started) = start_time(&process) else { continue };
        match fs::metadata(process.join("ns/net")).map(|it| it.ino()) {
            Ok(inode) if inode != node => {
                let known = oldest.entry((pod_uid, inode)).or_insert((started, process.clone()));
                if started < known.0 {
                    *known = (started, process);
                }
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => refusal = Some(error),
            _ => {}
        }
    }
    if let Some(error) = refusal.filter(|_| oldest.is_empty()) {
        return Err(error);
    }
    let mut found: Vec<_> = oldest.into_iter().collect();
    found.sort_by_key(|(_, (started, _))| *started);
    Ok(found.into_iter().map(|((pod_uid, inode), (_, process))| Namespace { pod_uid, process, inode }).collect())
}

impl Namespace {
    /// Runs `open` inside, on a thread that then ends, so that nothing else can run there by mistake.
    pub fn enter<T: Send>(&self, open: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        let file = File::open(self.process.join("ns/net"))?;
        // The process may have ended, and another have been given its id.
        if file.metadata()?.ino() != self.inode {
            return Err(io::ErrorKind::NotFound.into());
        }
        std::thread::scope(|scope| {
            let inside = std::thread::Builder::new().spawn_scoped(scope, || {
                move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))?;
                open()
            })?;
            inside.join().unwrap_or_else(|_| Err(io::Error::other("the thread in the namespace failed")))
        })
    }
}

/// Only the outermost uid of a path counts. A pod may be able to name the cgroups below its own.
fn pod_uid(cgroups: &str) -> Option<String> {
    cgroups.match_indices("pod").find_map(|(start, word)| {
        // The systemd driver writes the uid's dashes as underscores.
        let uid = cgroups.get(start + word.len()..)?.get(..UID_LENGTH)?.replace('_', "-");
        let has_shape = uid.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
        (has_shape && uid.chars().all(|it| it == '-' || it.is_ascii_hexdigit())).then_some(uid)
    })
}

/// The 22nd field of `stat`. The second is the program's name in brackets, which may hold anything.
fn start_time(process: &Path) -> Option<u64> {
    let stat = fs::read(process.join("stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_known_by_its_cgroup_under_either_driver() {
        let uid = "0f3a7c1e-52b4-4d6a-9e01-7b8c2d4f6a10";
        let (systemd, other) = (uid.replace('-', "_"), uid.replace('0', "1"));
        for (cgroups, expected) in [
            (format!("5:pids:/kubepods/besteffort/pod{uid}/4be1\n4:cpu:/\n"), Some(uid)),
            (format!("0::/kubepods.slice/kubepods-pod{systemd}.slice/crio-conmon-4be1.scope\n"), Some(uid)),
            (format!("0::/../../kubepods-burstable-pod{systemd}.slice/cri-containerd-4be1.scope\n"), Some(uid)),
            (format!("0::/kubepods/pod{uid}/4be1/pod{other}\n"), Some(uid)),
            ("0::/system.slice/podman-and-a-name-that-is-long-enough-to-be-a-uid.service\n".into(), None),
            ("0::/kubepods/pod\n".into(), None),
        ] {
            assert_eq!(pod_uid(&cgroups).as_deref(), expected, "{cgroups}");
        }
    }
}

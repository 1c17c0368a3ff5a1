//! A child process that cannot outlive this one.

use std::{
    fs::File,
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
};

pub struct Process {
    child: Child,
    /// Kills the child when its input closes, which happens however this process ends.
    watchdog: Child,
}

impl Process {
    /// Both of its outputs are appended to `log`.
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let log = File::options().create(true).append(true).open(log).unwrap();
        let child = command.stdout(log.try_clone().unwrap()).stderr(log).stdin(Stdio::null()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        let mut watchdog = Command::new("sh");
        watchdog.args(["-c", &format!("read -r _; kill -9 {}", child.id())]).process_group(0);
        let watchdog = watchdog.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        Self { child, watchdog }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, name: &str) {
        assert!(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.id())]).status().unwrap().success());
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().unwrap()?;
        // The id may now be given to another process.
        let _ = self.watchdog.kill();
        Some(status)
    }

    pub fn ends(&mut self) -> ExitStatus {
        crate::until_it("the process ends", || self.exit_status(), Option::is_some).unwrap()
    }

    /// In MiB. Nothing, once the process has ended.
    pub fn peak_memory(&self) -> Option<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        Some(line.trim().trim_end_matches(" kB").parse::<f64>().ok()? / 1024.0)
    }

    /// Of the main thread, in seconds.
    pub fn cpu_time(&self) -> f64 {
        let counts = std::fs::read_to_string(format!("/proc/{}/schedstat", self.id())).unwrap();
        counts.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        for process in [&mut self.watchdog, &mut self.child] {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}

//! Running programs as a user would: to the end, or as the controller.

use std::{
    ffi::{OsStr, OsString},
    io::Write,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use crate::{Process, block_on, cnf, until_it};

const METRICS_PORT: u16 = 18090;
const PROBE_PORT: u16 = 18091;

/// Runs in the project's root, with nothing of the caller's environment but `PATH`.
#[derive(Clone)]
pub struct Program {
    path: PathBuf,
    environment: Vec<(OsString, OsString)>,
}

#[derive(Debug)]
pub struct Ran {
    pub success: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Program {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), environment: Vec::new() }.env("PATH", std::env::var_os("PATH").unwrap())
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.into(), value.as_ref().into()));
        self
    }

    /// Each as `NAME=value`.
    pub fn variables(self) -> impl Iterator<Item = String> {
        self.environment.into_iter().map(|(name, value)| format!("{}={}", name.display(), value.display()))
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.path);
        command.args(arguments).current_dir(crate::project_root()).env_clear().envs(self.environment.clone());
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        self.run_with_input(arguments, b"")
    }

    pub fn run_with_input(&self, arguments: &[&str], input: &[u8]) -> Ran {
        let mut command = self.command(arguments);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // A program may refuse its input before it has read it all.
        let _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
        Ran { success: output.status.success(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Ran {
    /// Returns standard output.
    #[track_caller]
    pub fn succeeds(self) -> String {
        assert!(self.success, "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Returns both outputs.
    #[track_caller]
    pub fn fails_with(self, words: &str) -> String {
        let output = self.stdout + &self.stderr;
        assert!(!self.success && output.contains(words), "expected a failure that says {words:?}:\n{output}");
        output
    }
}

/// Killed when dropped.
pub struct Controller {
    pub process: Process,
    address: Ipv4Addr,
    log: PathBuf,
}

impl Controller {
    /// `arguments` start with `run`. The lab's ports go in through the environment, so flags can override them.
    pub fn start(program: Program, arguments: &[&str], folder: &Path) -> Self {
        let address = crate::own_address(METRICS_PORT);
        let program = cnf::with_lab_ports(program)
            // A controller that is killed would keep its successor waiting for the Lease.
            .env("SDEWAN_SYNC_LEADER_ELECT", "false")
            .env("SDEWAN_SYNC_METRICS_BIND_ADDRESS", format!("{address}:{METRICS_PORT}"))
            .env("SDEWAN_SYNC_HEALTH_PROBE_BIND_ADDRESS", format!("{address}:{PROBE_PORT}"));
        let log = folder.join(format!("controller-{address}.log"));
        Self { process: Process::spawn(&mut program.command(arguments), &log), address, log }
    }

    pub fn log_file(&self) -> &Path {
        &self.log
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn log_tail(&self, count: usize) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        format!("The controller's log ends:\n{}", lines[lines.len().saturating_sub(count)..].join("\n"))
    }

    #[track_caller]
    pub fn logs(&self, words: &str) -> String {
        until_it(&format!("the log says {words:?}"), || self.log(), |log| log.contains(words))
    }

    pub fn probe(&self, path: &str) -> Option<u16> {
        self.fetch(PROBE_PORT, path).map(|(status, _)| status)
    }

    pub fn metrics(&self) -> String {
        self.fetch(METRICS_PORT, "/metrics").map(|(_, text)| text).unwrap_or_default()
    }

    pub fn leads(&self) -> bool {
        self.metrics().lines().any(|line| line == "sdewan_leader 1")
    }

    #[track_caller]
    pub fn exports(&self, sample: &str) -> String {
        until_it(
            &format!("the metrics say {sample}"),
            || self.metrics(),
            |text| text.lines().any(|line| line == sample),
        )
    }

    fn fetch(&self, port: u16, path: &str) -> Option<(u16, String)> {
        let request = crate::http_client(None).build().unwrap().get(format!("http://{}:{port}{path}", self.address));
        block_on(async {
            let reply = request.send().await.ok()?;
            Some((reply.status().as_u16(), reply.text().await.ok()?))
        })
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.log_tail(60));
        }
    }
}

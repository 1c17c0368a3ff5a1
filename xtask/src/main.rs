//! The project's tasks: `cargo xtask --help`.

mod bench;
mod demo;
mod dist;
mod generate;
mod image;

use std::{
    path::{Path, PathBuf},
    process::{Command, exit},
    time::{Duration, Instant},
};

use clap::Parser;
use lab::soak::Soak;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show the controller at work, on a real API server with a simulated CNF
    Demo {
        /// Leave it all running until Ctrl-C, and print a kubeconfig to play with
        #[arg(long)]
        keep: bool,
        /// Show apply, status and delete across this many clusters, one of them down at first
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=8))]
        sites: u32,
    },
    /// Run every test that needs no root, those that need a control plane included
    Test {
        /// Run the tests on a real node instead, from the files of `dist`. Needs root
        #[arg(long)]
        node: bool,
        /// With --node: put the debug binary in those files, which saves minutes
        #[arg(long, requires = "node")]
        debug: bool,
        /// Only the tests with this in their name
        filter: Option<String>,
    },
    /// Mix churn, edits and faults, and check the invariants
    Soak {
        /// An odd one runs two controllers with leader election
        #[arg(long, default_value_t = 1)]
        seed: u64,
        #[arg(long, default_value_t = 5.0)]
        minutes: f64,
        /// Soak this program, and build none
        #[arg(long, value_name = "PATH")]
        binary: Option<PathBuf>,
    },
    /// Fail one thing after another on two real nodes, while attached pods send. Needs root
    SoakNodes {
        #[arg(long, default_value_t = 1)]
        seed: u64,
        #[arg(long, default_value_t = 10.0)]
        minutes: f64,
    },
    /// Measure the release binary against its targets
    Bench(bench::Args),
    /// Measure a pod's start on a real node, and admission. Needs root
    BenchNode(NodeBench),
    /// Measure attached pods' links and the agent, on two real nodes. Needs root
    BenchAttach(NodeBench),
    /// Build the files of a release in target/dist
    Dist {
        /// The image's name in its archive, the chart and the manifests
        #[arg(long, default_value = dist::REPOSITORY)]
        repository: String,
    },
    /// Write the CRD from the Rust types, and the kustomization from the chart
    #[command(alias = "crds")]
    Generate,
    /// Build the image's final stage with buildah, and run the controller from it. Needs root
    Image,
}

#[derive(clap::Args)]
struct NodeBench {
    /// How many pods of each kind to start, or transfers to make
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..=50))]
    rounds: u32,
    /// Measure this binary, and build none
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

impl NodeBench {
    /// Makes the node's files from the binary to measure, and returns that.
    fn prepare(&self) -> PathBuf {
        let binary = self.binary.as_ref().map_or_else(dist::static_binary, |path| path.canonicalize().unwrap());
        prepare_node(&binary);
        binary
    }
}

fn succeeds(command: &mut Command) -> bool {
    // `cargo run` sets these for this program, and build scripts that watch them would run again.
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        command.env_remove(name);
    }
    command.current_dir(lab::project_root()).status().unwrap().success()
}

fn run(command: &mut Command) {
    if !succeeds(command) {
        exit(1);
    }
}

fn cargo(arguments: &[&str]) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(arguments);
    command
}

/// A debug build is of the whole workspace, so that it shares its libraries with the tests.
fn build(release: bool) -> PathBuf {
    let what: &[&str] = if release { &["--release"] } else { &["--workspace", "--bin=lab-pod"] };
    run(cargo(&["build", "--locked", "--bin=sdewan-sync"]).args(what));
    lab::target_folder().join(if release { "release" } else { "debug" }).join("sdewan-sync")
}

/// Builds what the node's pods run. The archive gets the debug build, which saves a second optimised one.
fn prepare_node(binary: &Path) {
    dist::run(binary, &build(false), dist::REPOSITORY);
}

fn test_on_node(filter: &str, debug: bool) -> bool {
    prepare_node(&if debug { build(false) } else { dist::static_binary() });
    let passed = succeeds(&mut cargo(&[
        "test",
        "--locked",
        "--workspace",
        "--test=node",
        "--",
        "--test-threads=1",
        "--nocapture",
        filter,
    ]));
    // The node removes itself once the tests have ended, and holds this until then.
    drop(lab::node::lock());
    passed
}

fn soak(program: &Path, seed: u64, minutes: f64) -> bool {
    // A copy, so that a build during the run does not change the program under test.
    let folder = tempfile::tempdir_in(lab::target_folder()).unwrap();
    let binary = folder.path().join("sdewan-sync");
    std::fs::copy(program, &binary).unwrap();
    let (mut soak, start) = (Soak::start(&binary, seed), Instant::now());
    while start.elapsed() < Duration::from_secs_f64(minutes * 60.0) && soak.tally.is_clean() {
        soak.round();
        eprintln!("round {} ended at {} s", soak.tally.rounds, start.elapsed().as_secs());
    }
    println!("Seed {seed}, {:.1} minutes\n{}", start.elapsed().as_secs_f64() / 60.0, soak.tally);
    println!("{}", if soak.tally.is_clean() { "It survived." } else { "It FAILED, and stopped at that round." });
    soak.tally.is_clean()
}

fn soak_nodes(seed: u64, minutes: f64) -> bool {
    prepare_node(&build(false));
    let (mut soak, start) = (lab::node::soak::Soak::start(seed), Instant::now());
    while start.elapsed() < Duration::from_secs_f64(minutes * 60.0) && soak.summary.is_clean() {
        soak.round();
    }
    println!("Seed {seed}, {:.1} minutes\n{}", start.elapsed().as_secs_f64() / 60.0, soak.summary);
    soak.summary.is_clean()
}

fn main() {
    match Task::parse() {
        Task::Demo { keep, sites } => demo::run(&build(false), sites, keep),
        Task::Test { node: true, debug, filter } => exit(i32::from(!test_on_node(&filter.unwrap_or_default(), debug))),
        Task::Test { filter, .. } => {
            let filter = filter.unwrap_or_default();
            run(&mut cargo(&["test", "--locked", "--workspace", "--", &filter]));
            // These tests spend most of their time waiting, so more run at once than there are cores.
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            let threads = format!("--test-threads={}", (4 * cores).min(16));
            run(&mut cargo(&["test", "--locked", "--workspace", "--test", "e2e", "--", &threads, &filter]));
            println!("Left out: the tests with a real kubelet and packets. As root, run `cargo xtask test --node`.");
        }
        Task::Soak { seed, minutes, binary } => {
            exit(i32::from(!soak(&binary.unwrap_or_else(|| build(false)), seed, minutes)))
        }
        Task::Bench(args) => exit(i32::from(!bench::run(&args.binary.clone().unwrap_or_else(|| build(true)), &args))),
        Task::SoakNodes { seed, minutes } => exit(i32::from(!soak_nodes(seed, minutes))),
        Task::BenchNode(bench) => bench.run(&bench.prepare()),
        Task::BenchAttach(bench) => {
            bench.prepare();
            exit(i32::from(!bench::attach::run(bench.rounds)))
        }
        Task::Dist { repository } => dist::run(&dist::static_binary(), &build(true), &repository),
        Task::Generate => generate::run(&build(false)),
        Task::Image => image::run(),
    }
}

//! The benchmark: the release binary against a real API server and the simulator at the real CNF's costs.
//!
//! Each part's file gives its method.

pub mod attach;
mod baseline;
mod chart;
mod destinations;
mod extremes;
mod feed;
mod fleet;
mod node;
mod overlap;
mod overload;
mod rest;
mod results;
mod scale;
mod steering;

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use clap::ValueEnum;
use results::Results;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Steer,
    Churn,
    Rollout,
    Overload,
    Destinations,
    Routes,
    Memory,
    Extremes,
    Rest,
    Scale,
    Overlap,
    Fleet,
}

#[derive(clap::Args)]
pub struct Args {
    /// The parts to run [default: all]
    #[arg(value_enum)]
    parts: Vec<Part>,

    /// Measure this program, and build none
    #[arg(long, value_name = "PATH")]
    pub binary: Option<PathBuf>,

    /// Draw the `steer` part as an SVG chart
    #[arg(long, value_name = "PATH")]
    chart: Option<PathBuf>,

    /// Write every figure here as JSON
    #[arg(long, value_name = "PATH")]
    json: Option<PathBuf>,
}

fn quantile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() as f64 * share).ceil() as usize).max(1) - 1]
}

fn in_parallel(count: u32, work: impl Fn(u32) + Sync) {
    let work = &work;
    std::thread::scope(|scope| {
        (0..4).for_each(|first| _ = scope.spawn(move || (first..count).step_by(4).for_each(work)))
    });
}

/// Prints each part's table as the part ends. Returns whether every part ran and met its targets.
pub fn run(binary: &Path, args: &Args) -> bool {
    let (binary, mut all) = (binary.canonicalize().expect("cannot find the program to measure"), Results::default());
    for part in Part::value_variants().iter().filter(|it| args.parts.is_empty() || args.parts.contains(it)) {
        let (name, start) = (part.to_possible_value().unwrap().get_name().to_owned(), Instant::now());
        eprintln!("{name}...");
        let mut results = Results::default();
        results.attempt(&name, |results| part.run(&binary, args, results));
        eprintln!("  took {:.0?}", start.elapsed());
        println!("## {name}\n\n{}\n", results.table());
        all.0.extend(results.0);
        let json = serde_json::json!({"results": all.0}).to_string();
        args.json.iter().for_each(|path| std::fs::write(path, &json).unwrap());
    }
    all.are_met()
}

impl Part {
    fn run(self, binary: &Path, args: &Args, results: &mut Results) {
        match self {
            Self::Steer => {
                let steer = |members| {
                    results.attempt(&format!("Among {members}"), |results| steering::steer(binary, members, results))
                };
                let points: Vec<_> = [10, 1000, 3000].into_iter().filter_map(steer).collect();
                args.chart.iter().for_each(|path| chart::draw(path, &points));
            }
            Self::Churn => steering::churn(binary, results),
            Self::Rollout => [100, 1000].into_iter().for_each(|members| steering::rollout(binary, members, results)),
            Self::Overload => overload::run(binary, results),
            Self::Destinations => destinations::run(binary, results),
            Self::Routes => steering::beside_routes(binary, results),
            Self::Memory => scale::memory(binary, results),
            Self::Extremes => extremes::run(binary, results),
            Self::Rest => rest::run(binary, results),
            Self::Scale => scale::synthetic(binary, results),
            Self::Overlap => overlap::run(binary, results),
            Self::Fleet => fleet::run(binary, results),
        }
    }
}

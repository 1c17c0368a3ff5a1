//! The benchmark: the release binary against a real API server and the simulator at the real CNF's costs.
//!
//! docs/performance.md gives the method of each row.

mod baseline;
mod chart;
mod feed;
mod fleet;
mod node;
mod scale;
mod steering;

use std::path::{Path, PathBuf};

use comfy_table::{Table, presets};
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Steer,
    Churn,
    Rollout,
    Memory,
    Scale,
    Fleet,
}

#[derive(clap::Args)]
pub struct Args {
    /// The parts to run [default: all, in about 15 minutes]
    #[arg(value_enum)]
    parts: Vec<Part>,

    /// Draw the `steer` part as an SVG chart
    #[arg(long, value_name = "PATH")]
    chart: Option<PathBuf>,
}

#[derive(Default)]
struct Results(Vec<Value>);

impl Results {
    /// `most` is the target, if there is one.
    fn add(&mut self, measure: impl Into<String>, value: f64, unit: &str, most: Option<f64>, detail: String) {
        let (measure, value) = (measure.into(), (value * 100.0).round() / 100.0);
        eprintln!("  {measure}: {value} {unit}  {detail}");
        let met = most.map(|most| value <= most);
        self.0.push(
            json!({"measure": measure, "value": value, "unit": unit, "target": most, "met": met, "detail": detail}),
        );
    }

    fn table(&self) -> Table {
        let mut table = Table::new();
        table.load_preset(presets::ASCII_MARKDOWN).set_header(["Measure", "Result", "Target", "Detail"]);
        for row in &self.0 {
            let text = |field: &str| row[field].as_str().unwrap().to_owned();
            let verdict = if row["met"] == true { "" } else { " MISSED" };
            let target = row["target"].as_f64().map_or(String::new(), |most| format!("{most}{verdict}"));
            table.add_row([
                text("measure"),
                format!("{} {}", row["value"].as_f64().unwrap(), text("unit")),
                target,
                text("detail"),
            ]);
        }
        table
    }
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

pub fn run(binary: &Path, args: &Args) {
    let mut results = Results::default();
    for part in
        <Part as clap::ValueEnum>::value_variants().iter().filter(|it| args.parts.is_empty() || args.parts.contains(it))
    {
        eprintln!("{}...", clap::ValueEnum::to_possible_value(part).unwrap().get_name());
        match part {
            Part::Steer => {
                let points = [10, 1000, 3000].map(|members| steering::steer(binary, members, &mut results));
                args.chart.iter().for_each(|path| chart::draw(path, &points));
            }
            Part::Churn => steering::churn(binary, &mut results),
            Part::Rollout => {
                [100, 1000].into_iter().for_each(|members| steering::rollout(binary, members, &mut results))
            }
            Part::Memory => scale::memory_and_rest(binary, &mut results),
            Part::Scale => scale::synthetic(binary, &mut results),
            Part::Fleet => fleet::run(binary, &mut results),
        }
    }
    println!("{}\n\n{}", results.table(), json!({"results": results.0}));
}

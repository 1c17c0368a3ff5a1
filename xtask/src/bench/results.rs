//! The benchmark's figures, as Markdown tables.

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::{Value, json};

#[derive(Default)]
pub struct Results(pub Vec<Value>);

impl Results {
    /// `most` is the target, if there is one.
    pub fn add(&mut self, measure: impl Into<String>, value: f64, unit: &str, most: Option<f64>, detail: String) {
        let met = most.map(|most| value <= most);
        let (measure, value) = (measure.into(), (value * 100.0).round() / 100.0);
        let row =
            json!({"measure": measure, "value": value, "unit": unit, "target": most, "met": met, "detail": detail});
        eprintln!("  {}", line(&row));
        self.0.push(row);
    }

    /// The lab panics when it waits in vain. That becomes a row, and the figures so far are kept.
    pub fn attempt<T>(&mut self, what: &str, measure: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(|| measure(self)));
        if let Err(panic) = &outcome {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            let cause: String = message.and_then(|text| text.lines().next()).unwrap_or("").chars().take(120).collect();
            self.0.push(json!({"measure": what, "failed": true, "met": false, "detail": cause}));
        }
        outcome.ok()
    }

    pub fn are_met(&self) -> bool {
        self.0.iter().all(|row| row["met"] != false)
    }

    pub fn table(&self) -> String {
        let head = ["| Measure | Result | At most | Verdict | Detail |", "|---|---|---|---|---|"].map(String::from);
        head.into_iter().chain(self.0.iter().map(line)).collect::<Vec<_>>().join("\n")
    }
}

fn line(row: &Value) -> String {
    let text = |field: &str| row[field].as_str().unwrap_or("").replace('|', "\\|");
    let number = |field: &str| row[field].as_f64().map_or(String::new(), |number| number.to_string());
    let verdict = match row["met"].as_bool() {
        _ if row["failed"] == true => "FAILED",
        Some(true) => "met",
        Some(false) => "MISSED",
        None => "",
    };
    let result = format!("{} {}", number("value"), text("unit"));
    format!("| {} | {} | {} | {verdict} | {} |", text("measure"), result.trim(), number("target"), text("detail"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_keeps_the_figures_around_it() {
        let mut results = Results::default();
        results.attempt("Case", |results| {
            results.add("Before", 1.0, "s", Some(1.2), String::new());
            assert!(results.are_met());
            panic!("waited in {}", "vain");
        });
        results.add("After", 1.204, "s", Some(1.2), "a|b".into());
        let rows = "| Before | 1 s | 1.2 | met |  |\n| Case |  |  | FAILED | waited in vain |\n\
                    | After | 1.2 s | 1.2 | MISSED | a\\|b |";
        assert!(results.table().ends_with(rows) && !results.are_met(), "{}", results.table());
    }
}

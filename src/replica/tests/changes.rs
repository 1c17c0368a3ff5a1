//! Random changes to the cluster, for the property tests.

use proptest::{
    prelude::*,
    sample::{select, subsequence},
    test_runner::RngSeed,
};

use super::*;

pub const APPLICATIONS: [&str; 3] = [UPSTREAMS, "db", "api"];
/// Wide ones, so that an exclusion leaves only a few ranges and a case stays short.
const RANGES: [&str; 5] = ["0.0.0.0/0", "0.0.0.0/1", "0.0.0.0/2", "32.0.0.0/3", "192.0.0.0/2"];

/// `PROPTEST_CASES` asks for a longer run, and `PROPTEST_RNG_SEED` for other cases.
pub fn config() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

#[derive(Clone, Debug)]
pub enum Change {
    /// The pods at these addresses are now members of just these applications.
    Pods(Vec<u32>, Vec<&'static str>),
    Edit(&'static str, Value),
    Pause(bool),
}

/// Table 3 is not allowed, so an edit to it is refused.
fn traffic() -> impl Strategy<Value = Value> {
    let fields = (subsequence(&RANGES, 1..3), subsequence(&RANGES[1..], 0..2), select(&[40, 40, 40, 2, 2, 3]));
    let to_spec = |(listed, excluded, table)| json!({"destinations": listed, "excludedDestinations": excluded, "routingTable": table});
    prop_oneof![1 => Just(json!({})), 2 => fields.prop_map(to_spec)]
}

pub fn change(pods: &'static [u32]) -> impl Strategy<Value = Change> {
    let some = |most| (prop::collection::vec(select(pods), 1..most), subsequence(&APPLICATIONS, 0..3));
    prop_oneof![
        8 => some(3).prop_map(|(pods, applications)| Change::Pods(pods, applications)),
        3 => some(2 * pods.len()).prop_map(|(pods, applications)| Change::Pods(pods, applications)),
        6 => (select(&APPLICATIONS), traffic()).prop_map(|(name, fields)| Change::Edit(name, fields)),
        1 => prop::bool::weighted(0.5).prop_map(Change::Pause),
    ]
}

impl Bench {
    pub(super) fn with_applications(generation: cnf::Generation, floor: u32) -> Self {
        let mut bench = Self::new(generation, floor);
        for name in APPLICATIONS {
            bench.app(name, json!({}));
        }
        bench
    }

    pub(super) fn undergo(&mut self, change: Change) {
        match change {
            Change::Pods(numbers, applications) => {
                for n in numbers {
                    self.pod(n, &applications);
                }
            }
            Change::Edit(name, fields) => self.app(name, fields),
            Change::Pause(is_paused) => self.pause(is_paused),
        }
    }
}

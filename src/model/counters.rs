//! Metrics: those that are counted as things happen, and the shape of the rest.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::{Registry, Unit},
};

const STEER_BUCKETS: [f64; 12] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];

/// A metric that is read off the present state at each scrape, so that no sample outlives what it describes.
#[derive(Debug)]
pub struct Gauge {
    pub name: &'static str,
    pub help: &'static str,
    /// Each with its one label, if it has one.
    pub samples: Vec<(Option<(&'static str, String)>, u64)>,
}

pub struct Counters {
    pub time_to_steer: Histogram,
    pub repairs: Counter,
    requests: Family<[(&'static str, &'static str); 2], Counter>,
}

impl Default for Counters {
    fn default() -> Self {
        Self { time_to_steer: Histogram::new(STEER_BUCKETS), repairs: Counter::default(), requests: Family::default() }
    }
}

impl Counters {
    pub fn count_request(&self, kind: &'static str, outcome: &'static str) {
        self.requests.get_or_create(&[("kind", kind), ("outcome", outcome)]).inc();
    }

    pub fn registry(&self) -> Registry {
        let mut registry = Registry::default();
        registry.register_with_unit(
            "sdewan_time_to_steer",
            "From the event that makes an address wanted until a replica confirms its rule",
            Unit::Seconds,
            self.time_to_steer.clone(),
        );
        registry.register("sdewan_cnf_requests", "Requests to CNF replicas", self.requests.clone());
        registry.register("sdewan_repairs", "Addresses found to have lost their rule or record", self.repairs.clone());
        registry
    }
}

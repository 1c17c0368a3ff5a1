//! The metrics that are read off the current state at each scrape, so that none outlives what it describes.

use std::{collections::BTreeMap, fmt, sync::Arc};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, gauge::ConstGauge},
};
use strum::IntoEnumIterator;

use crate::{
    api::Reason,
    cluster::Leadership,
    index::{Doubt, Shared},
    sync::Reports,
};

pub struct StateCollector {
    pub index: Shared,
    pub reports: Arc<Reports>,
    pub leadership: Leadership,
    pub dry_run: bool,
}

impl fmt::Debug for StateCollector {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("StateCollector")
    }
}

fn gauge(
    encoder: &mut DescriptorEncoder,
    (name, help): (&str, &str),
    label: &str,
    values: impl Iterator<Item = (String, usize)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
    for (labelled, value) in values {
        ConstGauge::new(value as i64).encode(family.encode_family(&[(label, labelled.as_str())])?)?;
    }
    Ok(())
}

impl Collector for StateCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (index, board) = (self.index.lock(), self.reports.board());
        let is_leading = self.leadership.term().is_some();
        let leader =
            encoder.encode_descriptor("sdewan_leader", "Whether this process may write.", None, MetricType::Gauge)?;
        ConstGauge::new(i64::from(is_leading && !self.dry_run)).encode(leader)?;

        let doubts = Doubt::iter().map(|doubt| (<&str>::from(doubt).into(), usize::from(index.doubts(doubt))));
        gauge(
            &mut encoder,
            ("sdewan_removals_paused", "Whether no rule is being removed, by cause."),
            "cause",
            doubts,
        )?;
        // A standby knows nothing of the replicas, and its zeros would look like an outage.
        if !is_leading {
            return Ok(());
        }

        // Anyone who may write status chooses the stored reason, so only the known ones become labels.
        let mut applications: BTreeMap<_, _> = Reason::iter().map(|reason| (reason.to_string(), 0)).collect();
        for reason in index.applications().values().filter_map(|tracked| tracked.application.reported.reason.as_ref()) {
            applications.get_mut(reason).into_iter().for_each(|count| *count += 1);
        }
        let applications = applications.into_iter().filter(|(_, count)| *count > 0);
        gauge(&mut encoder, ("sdewan_applications", "Applications by the reason of Ready."), "reason", applications)?;

        let (mut wanted, mut steered, mut failing, mut unknown) = (vec![], vec![], vec![], vec![]);
        for (key, cnf) in index.cnfs() {
            let (replicas, goal) = (board.replicas(&index, key), cnf.goal.borrow());
            let ready: Vec<_> = replicas.iter().filter(|replica| replica.is_ready()).collect();
            let is_steered = |&address: &_| !ready.is_empty() && ready.iter().all(|replica| replica.steers(&[address]));
            let reports = replicas.iter().filter_map(|replica| replica.report);
            wanted.push((key.to_string(), goal.wanted.addresses().len()));
            steered.push((key.to_string(), goal.wanted.addresses().filter(is_steered).count()));
            failing.push((key.to_string(), reports.clone().filter(|report| report.fault.is_some()).count()));
            unknown.push((key.to_string(), reports.map(|report| report.advice.unknown_rules.len()).sum()));
        }
        for (descriptor, values) in [
            (("sdewan_wanted_addresses", "Addresses that the CNF should steer."), wanted),
            (("sdewan_steered_addresses", "Wanted addresses that every ready replica steers."), steered),
            (("sdewan_failing_replicas", "Replicas that cannot be kept in sync."), failing),
            (("sdewan_unknown_rules", "Addresses with a rule of no known owner, summed over replicas."), unknown),
        ] {
            gauge(&mut encoder, descriptor, "cnf", values.into_iter())?;
        }
        Ok(())
    }
}

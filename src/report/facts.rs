//! The desired state beside what is known of each replica.

use std::{net::Ipv4Addr, sync::LazyLock};

use super::Links;
use crate::model::{Cnf, DesiredState, Key, Problem, Replica, Report, Reports};

static UNREAD: LazyLock<Report> = LazyLock::new(Report::default);

pub struct Facts<'a> {
    pub state: &'a DesiredState,
    pub reports: Reports<'a>,
    pub links: &'a Links,
}

/// One replica, with its CNF and its report.
#[derive(Clone, Copy)]
pub struct ReplicaView<'a> {
    pub cnf: &'a Cnf,
    pub replica: &'a Replica,
    pub report: &'a Report,
}

impl<'a> Facts<'a> {
    pub fn replicas(&self, cnf: &Key) -> Vec<ReplicaView<'a>> {
        let Some(cnf) = self.state.cnfs.get(cnf) else { return Vec::new() };
        let report = |replica: &Replica| self.reports.get(&replica.identity.pod).copied().unwrap_or(&UNREAD);
        cnf.replicas.iter().map(|replica| ReplicaView { cnf, replica, report: report(replica) }).collect()
    }

    /// Whether Kubernetes counts the replica ready, which takes an open gate as well as ready containers.
    pub fn takes_traffic(&self, view: ReplicaView) -> bool {
        let gate = self.state.pods.get(&view.replica.identity.pod).and_then(|pod| pod.fill_gate());
        let is_open = gate.is_none_or(|gate| gate.condition.as_ref().is_some_and(|condition| condition.open));
        view.replica.life.ready && !view.replica.terminating && is_open
    }

    pub fn all_replicas(&self) -> impl Iterator<Item = ReplicaView<'a>> {
        self.state.cnfs.keys().flat_map(|cnf| self.replicas(cnf))
    }
}

impl<'a> ReplicaView<'a> {
    pub fn name(self) -> &'a str {
        self.replica.identity.pod.name()
    }

    /// A terminating pod that no longer answers has ended, whatever the API still says of it.
    pub fn has_ended(self) -> bool {
        self.replica.terminating && self.report.fault.is_some()
    }

    pub fn is_ready(self) -> bool {
        self.replica.life.ready && !self.has_ended()
    }

    /// Whether the replica has been read and still answers, so that its rules are known.
    pub fn is_in_contact(self) -> bool {
        self.report.is_read && self.report.fault.is_none()
    }

    /// Whether the replica is known to hold exactly the wanted rules for each of these addresses.
    pub fn steers(self, addresses: &[Ipv4Addr]) -> bool {
        let has_rules =
            |address| self.cnf.addresses.contains_key(address) && !self.report.lacking.contains_key(address);
        self.is_in_contact() && addresses.iter().all(has_rules)
    }

    /// Whether a reading has shown that the application's last change is done.
    pub fn has_confirmed(self, application: &Key) -> bool {
        self.report.is_read && !self.report.unconfirmed.contains(application)
    }

    /// The replica's own fault, or else one that affects this application alone.
    pub fn fault_for(self, application: &Key) -> Option<&'a Problem> {
        self.report.fault.as_ref().or_else(|| self.report.refused.get(application))
    }

    /// The replica's own fault, or else one that affects any of its applications.
    pub fn any_fault(self) -> Option<&'a Problem> {
        self.report.fault.as_ref().or_else(|| self.report.refused.values().next())
    }

    /// A sentence that says why the replica is behind.
    pub fn why_behind(self, fault: Option<&Problem>) -> String {
        match fault {
            Some(fault) => format!("Replica {}: {}.", self.name(), fault.message),
            None => format!("Replica {} is catching up.", self.name()),
        }
    }
}

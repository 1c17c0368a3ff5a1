//! Which pods are members of which applications, and so what each CNF should steer.
//!
//! Incremental: a pod event touches only the applications that might select the pod. Depends on `api` and on `plan`'s
//! wanted set, and does no I/O.

mod application;
mod cnf;
mod labels;
mod lookup;
mod network;
mod pod;
mod selection;
mod selector;
#[cfg(test)]
mod tests;
mod update;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    sync::Arc,
};

pub use crate::model::Key;
pub use application::{Application, Placement, Policy, Reported, Tracked};
pub use cnf::{Change, Cnf, Deployment, Goal};
pub use labels::Labels;
pub use network::Attachments;
pub use pod::{Extras, Gate, GateCondition, Identity, Life, Pod, Replica};
pub use selection::{Exclusion, Problem, Selection, Standing};
pub use selector::Selector;
use tokio::sync::Notify;

use crate::plan::{Claim, Desire, List};

pub type Shared = Arc<parking_lot::Mutex<Index>>;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mode {
    #[default]
    Run,
    /// No finalizer will be put on, so none is waited for.
    DryRun,
    /// Every application is leaving.
    Release,
}

/// Why the applications in view may not be all there are.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Doubt {
    CrdMissing,
    CrdDeleting,
    CrdReplaced,
    ListingApplications,
    ListingDeployments,
    ListingNamespaces,
    ListingPods,
}

impl Doubt {
    pub const CRD: [Self; 3] = [Self::CrdMissing, Self::CrdDeleting, Self::CrdReplaced];
    pub const LISTS: [Self; 4] =
        [Self::ListingApplications, Self::ListingDeployments, Self::ListingNamespaces, Self::ListingPods];
}

/// What the controller has yet to look at.
#[derive(Default)]
pub struct Changes {
    pub applications: BTreeSet<Key>,
    pub gated_pods: BTreeSet<Key>,
}

#[derive(Default)]
pub struct Index {
    policy: Policy,
    mode: Mode,
    doubts: BTreeSet<Doubt>,
    epoch: u64,
    applications: BTreeMap<Key, Tracked>,
    lookup: lookup::Lookup,
    cnfs: BTreeMap<Key, Cnf>,
    /// Keyed as objects of no namespace.
    namespaces: BTreeMap<Key, Labels>,
    pods: BTreeMap<Key, Pod>,
    interner: labels::Interner,
    replica_pods: BTreeSet<Key>,
    /// Gated pods, each with whether the last application that selected it has gone.
    gated_pods: BTreeMap<Key, bool>,
    changes: Changes,
    /// Signalled when there are `Changes`.
    pub changed: Arc<Notify>,
    /// Signalled when a CNF's replicas change.
    pub replicas_changed: Arc<Notify>,
}

impl Index {
    pub fn shared(policy: Policy, mode: Mode) -> Shared {
        Arc::new(Self { policy, mode, doubts: Doubt::LISTS.into(), ..Self::default() }.into())
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn doubts(&self, doubt: Doubt) -> bool {
        self.doubts.contains(&doubt)
    }

    pub fn doubts_the_crd(&self) -> bool {
        Doubt::CRD.iter().any(|&doubt| self.doubts(doubt))
    }

    pub fn applications(&self) -> &BTreeMap<Key, Tracked> {
        &self.applications
    }

    pub fn cnfs(&self) -> &BTreeMap<Key, Cnf> {
        &self.cnfs
    }

    pub fn namespaces(&self) -> &BTreeMap<Key, Labels> {
        &self.namespaces
    }

    pub fn pods(&self) -> &BTreeMap<Key, Pod> {
        &self.pods
    }

    pub fn gated_pods(&self) -> &BTreeMap<Key, bool> {
        &self.gated_pods
    }

    pub fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    /// The applications that select the pod, with its standing in each.
    pub fn selecting(&self, pod: &Key) -> Vec<(&Key, &Tracked, &Standing)> {
        let Some((key, found)) = self.pods.get_key_value(pod) else { return Vec::new() };
        let candidates: BTreeSet<_> = self.lookup.candidates(key, &found.labels).collect();
        let standing = |application| {
            let tracked = self.applications.get(application)?;
            Some((application, tracked, tracked.selected.get(pod)?))
        };
        candidates.into_iter().filter_map(standing).collect()
    }

    /// Upstream names its list after the application, whatever the namespace.
    pub fn claim(&self, cnf: &Key, list: &List) -> Claim {
        let claim = |(_, tracked): (&Key, &Tracked)| {
            let placement = &tracked.placement;
            let is_members = |address| tracked.addresses().any(|member| member == address);
            match placement.desire {
                _ if placement.cnf().is_none() => Claim::None,
                Some(Desire::Keep) => Claim::None,
                _ if placement.confined && !list.addresses.iter().copied().all(is_members) => Claim::Denied,
                // Which addresses are stale is not known while the application has a fault.
                Some(Desire::Steer) if placement.problem.is_some() => Claim::None,
                Some(Desire::Steer) => Claim::TakeOver,
                None => Claim::Remove,
            }
        };
        self.applications_on(cnf)
            .filter(|(key, _)| key.name() == list.name.as_str())
            .map(claim)
            .max()
            .unwrap_or(Claim::None)
    }

    pub fn leaving_members(&self, cnf: &Key) -> impl Iterator<Item = Ipv4Addr> {
        let leaving =
            self.applications_on(cnf).filter(|(_, it)| it.placement.is_leaving() && it.placement.cnf().is_some());
        leaving.flat_map(|(_, tracked)| tracked.addresses())
    }

    /// Goes through every member on the CNF, so it is for logging the uncommon write.
    pub fn applications_with(&self, cnf: &Key, addresses: &[Ipv4Addr]) -> Vec<Key> {
        let has_one = |tracked: &Tracked| tracked.addresses().any(|address| addresses.contains(&address));
        self.applications_on(cnf).filter(|(_, tracked)| has_one(tracked)).map(|(key, _)| key.clone()).collect()
    }

    fn applications_on(&self, cnf: &Key) -> impl Iterator<Item = (&Key, &Tracked)> {
        let keys = self.cnfs.get(cnf).into_iter().flat_map(|cnf| &cnf.applications);
        keys.filter_map(|key| self.applications.get_key_value(key))
    }
}

impl Tracked {
    fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.selected.values().flatten().flatten().copied()
    }
}

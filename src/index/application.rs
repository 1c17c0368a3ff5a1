//! All that is kept of an application, and where that places it.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use ipnet::Ipv4Net;

use super::{Cnf, Key, Problem, Selection, Standing};
use crate::{
    api::{self, Reason, Spec, Status},
    plan::Desire,
    text::{excerpt, some_of},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Application {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub deleting: bool,
    pub finalizers: Vec<String>,
    pub purpose_label: Option<String>,
    pub spec: Result<Spec, String>,
    pub reported: Reported,
}

/// Enough of the stored status to tell whether a new one differs, and to carry its times over.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reported {
    pub digest: u64,
    pub reason: Option<String>,
    pub applied_generation: Option<i64>,
    pub applied_time: Option<String>,
    /// Whether it was ready, and since when.
    pub transition: Option<(bool, String)>,
}

impl Reported {
    pub fn of(status: &Status) -> Self {
        let mut hasher = DefaultHasher::new();
        status.hash(&mut hasher);
        Self {
            digest: hasher.finish(),
            reason: status.ready().map(|ready| ready.reason.clone()),
            applied_generation: status.applied_generation,
            applied_time: status.applied_time.clone(),
            transition: status.ready().map(|ready| (ready.status == "True", ready.last_transition_time.clone())),
        }
    }
}

impl Application {
    pub fn has_finalizer(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == api::FINALIZER)
    }

    pub fn purpose(&self) -> Option<&str> {
        let from_spec = self.spec.as_ref().ok().and_then(|spec| spec.cnf_purpose.as_deref());
        from_spec.into_iter().chain(self.purpose_label.as_deref()).find(|purpose| !purpose.is_empty())
    }

    /// Whether the controller had seen the application as it is now, when it wrote this status.
    pub fn is_described_by(&self, status: &Status) -> bool {
        let is_same_purpose = status.purpose.is_none() || status.purpose.as_deref() == self.purpose();
        status.observed_generation == Some(self.generation) && is_same_purpose
    }

    /// Whether a field that upstream's CRD lacks has gone with no edit, which only a change of CRD can do.
    pub(super) fn was_pruned_from(&self, before: &Self) -> bool {
        let own_fields = |spec: &Spec| {
            [spec.cnf_purpose.is_some(), spec.namespace_selector.is_some(), spec.network.is_some()].map(u8::from)
        };
        let count = |application: &Self| application.spec.as_ref().map_or(0, |spec| own_fields(spec).iter().sum());
        self.uid == before.uid && self.generation == before.generation && count(self) < count(before)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum CrossNamespace {
    /// Every application may, as with upstream's manager
    Any,
    /// Only those in their CNF's namespace may
    #[default]
    CnfNamespace,
    /// None may
    None,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Tenancy")]
pub struct Policy {
    /// Which applications may select pods outside their own namespace
    #[arg(long, value_enum, value_name = "WHO", default_value_t)]
    pub cross_namespace: CrossNamespace,

    /// The namespaces in which a Deployment can be a CNF [default: every namespace]
    #[arg(long, value_name = "NAMESPACES", value_delimiter = ',', value_parser = api::object_name)]
    pub cnf_namespaces: Vec<String>,

    /// The ranges in which an address on a secondary network counts. Without them spec.network steers nothing
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    pub secondary_cidrs: Vec<Ipv4Net>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Placement {
    /// More than one, if the purpose is ambiguous.
    pub cnfs: Vec<Key>,
    /// What its members ask of those CNFs. Nothing, once it is leaving.
    pub desire: Option<Desire>,
    pub confined: bool,
    pub selection: Option<Selection>,
    pub problem: Option<Problem>,
}

pub struct Tracked {
    pub application: Application,
    pub placement: Placement,
    pub selected: BTreeMap<Key, Standing>,
    /// A replica that has settled at this epoch has done all that the placement asks.
    pub epoch: u64,
    /// CNFs that it has moved off, each with the epoch at which its rules there are gone.
    pub former: BTreeMap<Key, u64>,
}

impl Placement {
    pub(super) fn new(
        key: &Key,
        application: &Application,
        desire: Option<Desire>,
        cnfs: &BTreeMap<Key, Cnf>,
        policy: &Policy,
    ) -> Self {
        let (home, purpose) = (key.namespace(), application.purpose());
        let with_purpose = cnfs.iter().filter(|(_, cnf)| Some(cnf.deployment.purpose.as_str()) == purpose);
        let (near, far): (Vec<_>, Vec<_>) =
            with_purpose.map(|(key, _)| key.clone()).partition(|cnf| cnf.namespace() == home);
        let confined = match policy.cross_namespace {
            CrossNamespace::Any => false,
            CrossNamespace::CnfNamespace => near.is_empty(),
            CrossNamespace::None => true,
        };
        let cnfs = if near.is_empty() { far } else { near };
        let selection = match &application.spec {
            Ok(spec) => Selection::new(spec, home, confined, only(&cnfs).cloned(), &policy.secondary_cidrs),
            Err(fault) => Err(Problem::new(Reason::InvalidSpec, format!("spec cannot be read: {fault}."))),
        };
        let of_cnf = cnf_problem(purpose, &cnfs, policy);
        let problem = match &selection {
            // With no CNF there is no telling whether the application would be confined.
            Err(problem) if problem.reason != Reason::CrossNamespaceRefused || of_cnf.is_none() => {
                Some(problem.clone())
            }
            _ => of_cnf,
        };
        // A second CNF with the same purpose must not cost running pods their rules on the first.
        let desire = desire.map(|desire| if cnfs.len() > 1 { Desire::Keep } else { desire });
        Self { cnfs, desire, confined, selection: selection.ok(), problem }
    }

    pub fn cnf(&self) -> Option<&Key> {
        only(&self.cnfs)
    }

    pub fn is_leaving(&self) -> bool {
        self.desire.is_none()
    }
}

fn only(cnfs: &[Key]) -> Option<&Key> {
    cnfs.first().filter(|_| cnfs.len() == 1)
}

fn cnf_problem(purpose: Option<&str>, cnfs: &[Key], policy: &Policy) -> Option<Problem> {
    let Some(purpose) = purpose else {
        let message = "No CNF is named. Set spec.cnfPurpose, or the label sdewanPurpose, to the CNF's sdewanPurpose.";
        return Some(Problem::new(Reason::NoPurpose, message));
    };
    let label = format!("{}={}", api::PURPOSE_LABEL, excerpt(purpose, 63));
    match cnfs {
        [_] => None,
        [] if policy.cnf_namespaces.is_empty() => {
            let message = format!("No Deployment has the label {label}. Deploy the CNF, or correct the purpose.");
            Some(Problem::new(Reason::NoCnf, message))
        }
        [] => {
            let message = format!(
                "No Deployment has the label {label} in the CNF namespaces ({}). Deploy the CNF, correct the \
                 purpose, or add its namespace to --cnf-namespaces (chart value cnfNamespaces).",
                some_of(&policy.cnf_namespaces)
            );
            Some(Problem::new(Reason::NoCnf, message))
        }
        several => {
            let message = format!(
                "Several Deployments have the label {label}: {}. Give each CNF its own purpose. Until then rules \
                 stay, and no new pod is steered.",
                some_of(several)
            );
            Some(Problem::new(Reason::AmbiguousCnf, message))
        }
    }
}

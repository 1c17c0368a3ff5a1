//! Finds an application's CNF, and holds it to what the controller's flags allow.

use std::{collections::BTreeSet, sync::Arc};

use super::{Index, Mode};
use crate::{
    model::{CrossNamespace, Force, Intent, Key, Kind, Placement, Problem, Reason, Selection, Tracked, Traffic},
    text::{excerpt, some_of},
};

/// Whether an application whose traffic is refused may have rules from a spec that only an earlier process has seen.
fn may_have_unknown_rules(Tracked { application, placement, .. }: &Tracked) -> bool {
    match &placement.intent {
        Some(before) => before.force == Force::Freeze,
        None => application.has_past(),
    }
}

impl Index {
    pub(super) fn placement(&self, key: &Key, tracked: &Tracked) -> Placement {
        let (application, home, policy) = (&tracked.application, key.namespace(), &self.state.policy);
        let (near, far) = self.cnfs_for(application.purpose(), home);
        let is_in_cnf_namespace = !near.is_empty();
        // While its CNF is yet to come, an operator's application still selects, so that its pods wait.
        let awaits_own_cnf = far.is_empty() && policy.cnf_namespaces().lists(home);
        let confined = match policy.cross_namespace {
            CrossNamespace::Any => false,
            CrossNamespace::CnfNamespace => !is_in_cnf_namespace && !awaits_own_cnf,
            CrossNamespace::None => true,
        };
        let cnfs = if is_in_cnf_namespace { near } else { far };
        let mut placement = Placement { cnfs, confined, ..Placement::default() };

        let mut selection = match &application.spec {
            Ok(spec) => {
                Selection::on_any_network(spec, home, confined, placement.cnf().cloned(), &policy.secondary_cidrs)
            }
            Err(fault) => Err(Problem::new(Reason::InvalidSpec, format!("spec cannot be read: {fault}."))),
        };
        let awaited_nodes = self.awaited_nodes(tracked);
        if let (Some(_), Ok(selection)) = (&awaited_nodes, &mut selection) {
            selection.scope.nodes = None;
        }
        let (traffic, of_cnf) = (self.traffic(tracked), self.cnf_problem(application.purpose(), &placement.cnfs));
        let force = match &awaited_nodes {
            Some(_) => Force::Freeze,
            None if traffic.is_err() && may_have_unknown_rules(tracked) => Force::Freeze,
            // Neither a faulty edit nor a second CNF with the same purpose may cost running pods their rules.
            None if traffic.is_err() || placement.cnfs.len() > 1 => Force::Keep,
            None if self.mode == Mode::Run && !application.has_our_finalizer => Force::Keep,
            None => Force::Steer,
        };
        if self.mode != Mode::Release && !application.deleting {
            let traffic =
                traffic.as_ref().ok().or(tracked.placement.traffic()).filter(|_| awaited_nodes.is_none()).cloned();
            let (application, created) = (key.clone(), application.created);
            placement.intent = Some(Arc::new(Intent {
                application,
                force,
                traffic,
                is_in_cnf_namespace,
                is_confined: confined,
                created,
            }));
        }
        // With no CNF there is no telling whether the application would be confined.
        let is_certain = |problem: &Problem| problem.reason != Reason::CrossNamespaceRefused || of_cnf.is_none();
        let of_selection = selection.as_ref().err().cloned().filter(is_certain);
        let of_network = selection.as_ref().ok().and_then(Selection::network_problem);
        placement.problem = of_selection.or(of_network).or(traffic.err()).or(of_cnf).or(awaited_nodes);
        placement.selection = selection.ok();
        placement
    }

    /// The CNFs that have the purpose: those in the namespace `home`, and the rest.
    pub(super) fn cnfs_for(&self, purpose: Option<&str>, home: &str) -> (Vec<Key>, Vec<Key>) {
        let with_purpose = self.state.cnfs.iter().filter(|(_, cnf)| Some(cnf.deployment.purpose.as_str()) == purpose);
        with_purpose.map(|(key, _)| key.clone()).partition(|cnf| cnf.namespace() == home)
    }

    /// The problem of an application that selects by node, until the nodes have been listed.
    fn awaited_nodes(&self, Tracked { application, .. }: &Tracked) -> Option<Problem> {
        let message = "Waiting for the list of nodes. If this lasts, see the controller's log: it needs `list` and \
                       `watch` on nodes.";
        let awaits_nodes = application.scope()?.nodes.is_some() && !self.listed.contains(&Kind::Nodes);
        awaits_nodes.then(|| Problem::new(Reason::Syncing, message))
    }

    fn traffic(&self, tracked: &Tracked) -> Result<Arc<Traffic>, Problem> {
        let traffic = tracked.application.spec.as_ref().map_or(Ok(Arc::default()), |spec| spec.traffic.clone())?;
        if self.state.policy.routing_tables.contains(&traffic.table) {
            return Ok(traffic);
        }
        let message = format!(
            "Routing table {} is not among the controller's --routing-tables ({}; chart value routingTables). Choose \
             one of those, or ask the operator to add it. Until then rules stay, and no new pod is steered.",
            traffic.table,
            some_of(&self.state.policy.routing_tables)
        );
        Err(Problem::new(Reason::TableNotAllowed, message))
    }

    pub(super) fn cnf_problem(&self, purpose: Option<&str>, cnfs: &[Key]) -> Option<Problem> {
        let Some(purpose) = purpose else {
            let message =
                "No CNF is named. Set spec.cnfPurpose, or the label sdewanPurpose, to the CNF's sdewanPurpose.";
            return Some(Problem::new(Reason::NoPurpose, message));
        };
        let label = format!("sdewanPurpose={}", excerpt(purpose, 63));
        match cnfs {
            [_] => None,
            [] => Some(Problem::new(Reason::NoCnf, self.no_cnf_message(&label))),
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

    fn no_cnf_message(&self, label: &str) -> String {
        let purposes: BTreeSet<_> = self.state.cnfs.values().map(|cnf| &cnf.deployment.purpose).collect();
        let existing = match purposes.is_empty() {
            true => "There is no CNF of any purpose.".into(),
            false => format!("The purposes that exist: {}.", some_of(&Vec::from_iter(purposes))),
        };
        match self.state.policy.cnf_namespaces().listed() {
            None => format!("No Deployment has the label {label}. {existing} Deploy the CNF, or correct the purpose."),
            Some(namespaces) => format!(
                "No Deployment has the label {label} in the CNF namespaces ({}). {existing} Deploy the CNF, correct \
                 the purpose, or add its namespace to --cnf-namespaces (chart value cnfNamespaces).",
                some_of(&namespaces)
            ),
        }
    }
}

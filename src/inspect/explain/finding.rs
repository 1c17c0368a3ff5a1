//! One application and one pod: the controller's own membership code, joined to what status last reported.

use std::net::Ipv4Addr;

use serde::Serialize;

use super::Subject;
use crate::{
    api::{ReplicaState, ReplicaStatus, State, Status},
    inspect::Reported,
    model::{Application, Key, Labels, Problem, Reason, Selection, Selector, Surroundings},
    text::{excerpt, joined},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    pub namespace: String,
    pub name: String,
    pub cnf: Option<String>,
    pub steered: bool,
    pub reason: String,
    pub message: String,
    pub addresses: Vec<Ipv4Addr>,
    /// What it asks for, if that is known and allowed.
    pub traffic: Option<String>,
    /// The applications whose table some of that traffic takes.
    pub loses_to: Vec<String>,
    pub replicas: Vec<OnReplica>,
}

#[derive(Serialize)]
pub struct OnReplica {
    pub name: String,
    pub ready: bool,
    /// Nothing, if status does not tell.
    pub steered: Option<bool>,
    pub message: Option<String>,
}

pub(super) enum Judgement {
    Selects(Finding),
    /// With how many things would have to change.
    Misses(usize, Finding),
}

impl Finding {
    /// Whether the controller has yet to report the outcome.
    pub fn is_pending(&self) -> bool {
        Reason::Waiting.is(&self.reason) || Reason::Syncing.is(&self.reason)
    }

    pub(super) fn fail(&mut self, reason: impl ToString, message: impl Into<String>) {
        (self.steered, self.reason, self.message) = (false, reason.to_string(), message.into());
    }
}

impl Subject {
    pub(super) fn judge(&self, key: &Key, reported: &Reported) -> Judgement {
        let (Reported { application, status }, cnf) = (reported, reported.cnf());
        let finding = |reason: &dyn ToString, message: String| Finding {
            namespace: key.namespace().into(),
            name: key.name().into(),
            cnf: cnf.as_ref().map(Key::to_string),
            steered: false,
            reason: reason.to_string(),
            message,
            addresses: Vec::new(),
            traffic: reported.traffic().map(ToString::to_string),
            loses_to: Vec::new(),
            replicas: Vec::new(),
        };
        let faulty = |problem: Problem| finding(&problem.reason, problem.message);
        let spec = match &application.spec {
            Ok(spec) => spec,
            Err(fault) => return Judgement::Misses(usize::MAX, finding(&Reason::InvalidSpec, fault.clone())),
        };
        // First as the application is written, then as the controller's flags allow it.
        let as_written = match Selection::new(spec, key.namespace(), false, None, &[Default::default()]) {
            Ok(selection) => self.within_sight(selection, status),
            Err(problem) => return Judgement::Misses(usize::MAX, faulty(problem)),
        };
        let differences = self.differences(&as_written);
        if !differences.is_empty() {
            // A pod in the wrong namespace is further off than one with a wrong label.
            let is_covered = as_written.covers(self.key.namespace(), self.namespace_labels.as_ref());
            let message = format!("It wants {}.", differences.join("; and "));
            return Judgement::Misses(
                2 * differences.len() + usize::from(!is_covered),
                finding(&Reason::NotSelected, message),
            );
        }
        if let Some(policy) = reported.current().and_then(|status| status.policy.as_ref()) {
            let ranges: Vec<_> = policy.secondary_cidrs.iter().filter_map(|range| range.parse().ok()).collect();
            let allowed = Selection::new(spec, key.namespace(), policy.confined, cnf.clone(), &ranges);
            let surroundings =
                Surroundings { namespace: self.namespace_labels.as_ref(), node: self.node_labels.as_ref() };
            return match allowed.map(|it| self.within_sight(it, status).membership(&self.key, &self.pod, surroundings))
            {
                Ok(Some(Ok(addresses))) => {
                    let (reason, message, replicas) = self.as_reported(&addresses, application, status);
                    let (steered, addresses) = (Reason::Steered.is(&reason), addresses.to_vec());
                    Judgement::Selects(Finding { steered, addresses, replicas, ..finding(&reason, message) })
                }
                Ok(Some(Err(why))) => Judgement::Selects(finding(&why.reason(), why.to_string())),
                _ if cnf.is_none() => {
                    let (reason, message) = cause(status);
                    Judgement::Misses(0, finding(&reason, message))
                }
                Err(problem) => Judgement::Misses(0, faulty(problem)),
                Ok(None) => {
                    let message =
                        "Its selectors match, but it may select pods only in its own namespace; see --cross-namespace.";
                    Judgement::Misses(0, finding(&Reason::CrossNamespaceRefused, message.into()))
                }
            };
        }
        if let Some(released) = reported.current().and_then(Status::ready) {
            return Judgement::Selects(finding(&released.reason, released.message.clone()));
        }
        let purpose = application.purpose().map_or("no CNF".into(), |it| format!("the CNF {}", excerpt(it, 63)));
        let message = format!(
            "It names {purpose}, but the controller has not reported on this version of it. Check that the controller \
             is running, and its log: it writes no status under a CRD that lacks its fields."
        );
        Judgement::Selects(finding(&Reason::Waiting, message))
    }

    /// Whether the application is in its CNF's namespace, and its scope takes in the pod's namespace.
    pub(super) fn is_in_reach_of_operators(&self, key: &Key, reported: &Reported) -> bool {
        let Ok(spec) = &reported.application.spec else { return false };
        let is_confined = reported.status.policy.as_ref().is_none_or(|policy| policy.confined);
        reported.cnf().is_some_and(|cnf| cnf.namespace() == key.namespace())
            && Selection::on_any_network(spec, key.namespace(), is_confined, None, &[])
                .is_ok_and(|selection| selection.covers(self.key.namespace(), self.namespace_labels.as_ref()))
    }

    /// A tenant may not read a node's labels, or a namespace's. They match if status says that the pod is selected.
    fn within_sight(&self, mut selection: Selection, status: &Status) -> Selection {
        let members = status.members.iter().map(|it| (&it.namespace, &it.name));
        let mut listed = members.chain(status.excluded.iter().map(|it| (&it.namespace, &it.name)));
        if listed.any(|(namespace, name)| Key::new(namespace, name) == self.key) {
            selection.scope.nodes.take_if(|_| self.node_labels.is_none() && self.pod.node.is_some());
            selection.scope.namespaces.take_if(|_| self.namespace_labels.is_none());
        }
        selection
    }

    fn differences(&self, Selection { scope, .. }: &Selection) -> Vec<String> {
        let differ = |selector: &Selector, labels: Option<&Labels>, whose: &str| -> Vec<String> {
            let Some(labels) = labels else { return vec![format!("labels of {whose}, which could not be read")] };
            let has = |key: &str| labels.get(key).map_or(format!("no label {key}"), |value| format!("{key}={value}"));
            selector.unmet(labels).map(|unmet| format!("{unmet}, but {whose} has {}", has(&unmet.key))).collect()
        };
        let (namespace, mut differences) =
            (self.key.namespace(), differ(&scope.pods, Some(&self.pod.labels), "the pod"));
        if let Some(selector) = &scope.namespaces {
            differences.extend(differ(selector, self.namespace_labels.as_ref(), &format!("namespace {namespace}")));
        }
        match (&scope.nodes, &self.pod.node) {
            (Some(selector), Some(node)) => {
                differences.extend(differ(selector, self.node_labels.as_ref(), &format!("node {}", node.name())));
            }
            (Some(_), None) => differences.push("pods on certain nodes, but the pod has no node yet".into()),
            (None, _) => {}
        }
        let elsewhere = scope.namespace.as_ref().filter(|only| *only != namespace);
        differences.extend(elsewhere.map(|only| format!("pods in namespace {only}, but the pod is in {namespace}")));
        differences
    }

    fn as_reported(
        &self,
        addresses: &[Ipv4Addr],
        application: &Application,
        status: &Status,
    ) -> (String, String, Vec<OnReplica>) {
        let addresses = joined(addresses, ", ");
        let listed = status.members.iter().find(|member| {
            Key::new(&member.namespace, &member.name) == self.key && member.addresses.join(", ") == addresses
        });
        // Status lists only so many members, the unsteered first: past a steered one, the rest are steered too.
        let is_capped = status.member_pods > Some(status.members.len() as i64);
        let rest_are_steered = is_capped && status.members.last().is_some_and(|last| last.steered);
        let on_replica = |replica: &ReplicaStatus| OnReplica {
            name: replica.name.clone(),
            ready: replica.ready,
            steered: match listed {
                // A replica can fail for another pod's rule, and hold this one's.
                Some(member) if !member.missing_on.contains(&replica.name) => Some(true),
                Some(_) => (replica.state != ReplicaState::Failing).then_some(false),
                None => (rest_are_steered && replica.ready || is_capped && replica.state == ReplicaState::InSync)
                    .then_some(true),
            },
            message: replica.message.clone().or_else(|| {
                (!replica.notes.is_empty()).then(|| joined(replica.notes.iter().map(|note| &note.message), " "))
            }),
        };
        let replicas: Vec<_> = status.replicas.iter().map(on_replica).collect();
        let ready: Vec<_> = replicas.iter().filter(|replica| replica.ready).collect();
        let (reason, message) = cause(status);
        // The rules that such an application leaves in place are not those that it asks for.
        let is_refused = Reason::TableNotAllowed.is(&reason) || Reason::InvalidSpec.is(&reason);
        if !is_refused && !ready.is_empty() && ready.iter().all(|it| it.steered == Some(true)) {
            let caveat = if application.deleting { format!(" {message}") } else { String::new() };
            (
                Reason::Steered.to_string(),
                format!("Every ready replica holds a rule for {addresses}.{caveat}"),
                replicas,
            )
        } else if status.state == State::InSync {
            let message = "The controller has not reported on this pod. If that lasts, check that it is running.";
            (Reason::Waiting.to_string(), message.into(), replicas)
        } else {
            (reason, message, replicas)
        }
    }
}

fn cause(status: &Status) -> (String, String) {
    status.ready().map(|ready| (ready.reason.clone(), ready.message.clone())).unwrap_or_default()
}

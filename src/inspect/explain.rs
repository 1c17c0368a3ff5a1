//! Why one pod is steered or not: the controller's own membership code, joined to what status last reported.

use std::net::Ipv4Addr;

use serde::Serialize;

use crate::{
    api::{ReplicaState, Status},
    model::{Application, Key, Labels, Pod, Reason, Selection, Surroundings},
    text::{excerpt, joined},
};

/// How many applications that nearly select the pod are shown.
const NEAR_MISSES: usize = 3;

/// The JSON form is part of the interface: fields may be added, never changed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub namespace: String,
    pub pod: String,
    /// Some application selects the pod, and each that does has it steered.
    pub steered: bool,
    pub applications: Vec<Finding>,
    /// If none selects it, the applications that come closest.
    pub nearest: Vec<Finding>,
    pub notes: Vec<String>,
}

impl Explanation {
    /// Whether the controller has yet to report the outcome.
    pub fn is_pending(&self) -> bool {
        self.applications.iter().any(|it| Reason::Waiting.is(&it.reason) || Reason::Syncing.is(&it.reason))
    }
}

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

pub struct Subject {
    pub key: Key,
    pub pod: Pod,
    pub namespace_labels: Option<Labels>,
}

enum Judgement {
    Selects(Finding),
    /// With how many things would have to change.
    Misses(usize, Finding),
}

pub fn explain(
    subject: &Subject,
    applications: Vec<(Key, Application, Status)>,
    mut notes: Vec<String>,
) -> Explanation {
    let (mut selecting, mut misses) = (Vec::new(), Vec::new());
    for (key, application, status) in &applications {
        match subject.judge(key, application, status) {
            Judgement::Selects(finding) => selecting.push(finding),
            Judgement::Misses(distance, finding) => misses.push((distance, finding)),
        }
    }
    let least = misses.iter().map(|(distance, _)| *distance).min().filter(|_| selecting.is_empty());
    let nearest = misses.into_iter().filter(|(distance, _)| Some(*distance) == least).take(NEAR_MISSES);
    if applications.is_empty() {
        notes.push("There is no SdewanApplication. Create one that selects the pod.".into());
    }
    if let Some(condition) = subject.pod.gate().and_then(|gate| gate.condition.as_ref()) {
        let state = if condition.open { "open" } else { "shut" };
        notes.push(format!("The readiness gate is {state} ({}): {}", condition.reason, condition.message));
    }
    Explanation {
        namespace: subject.key.namespace().into(),
        pod: subject.key.name().into(),
        steered: !selecting.is_empty() && selecting.iter().all(|finding| finding.steered),
        applications: selecting,
        nearest: nearest.map(|(_, finding)| finding).collect(),
        notes,
    }
}

impl Subject {
    fn judge(&self, key: &Key, application: &Application, status: &Status) -> Judgement {
        let cnf =
            status.cnf_namespace.as_ref().zip(status.cnf.as_ref()).map(|(namespace, name)| Key::new(namespace, name));
        let finding = |reason: &dyn ToString, message: String| Finding {
            namespace: key.namespace().into(),
            name: key.name().into(),
            cnf: cnf.as_ref().map(Key::to_string),
            steered: false,
            reason: reason.to_string(),
            message,
            addresses: Vec::new(),
            replicas: Vec::new(),
        };
        let spec = match &application.spec {
            Ok(spec) => spec,
            Err(fault) => return Judgement::Misses(usize::MAX, finding(&Reason::InvalidSpec, fault.clone())),
        };
        // First as the application is written, then as the controller's flags allow it.
        let as_written = match Selection::as_written(spec, key.namespace()) {
            Ok(selection) => selection,
            Err(problem) => return Judgement::Misses(usize::MAX, finding(&problem.reason, problem.message)),
        };
        let differences = self.differences(&as_written);
        if !differences.is_empty() {
            // A pod in the wrong namespace is further off than one with a wrong label.
            let distance = 2 * differences.len() + usize::from(!self.is_covered_by(&as_written));
            return Judgement::Misses(
                distance,
                finding(&Reason::NotSelected, format!("It wants {}.", differences.join("; and "))),
            );
        }
        let Some(policy) = status.policy.as_ref().filter(|_| status.describes(application)) else {
            let purpose = application.purpose().map_or("no CNF".into(), |it| format!("the CNF {}", excerpt(it, 63)));
            let message = format!(
                "It names {purpose}, but the controller has not reported on this version of it. Check that the \
                 controller is running, and its log: it writes no status under a CRD that lacks its fields."
            );
            return Judgement::Selects(finding(&Reason::Waiting, message));
        };
        let ranges: Vec<_> = policy.secondary_cidrs.iter().filter_map(|range| range.parse().ok()).collect();
        let allowed = Selection::new(spec, key.namespace(), policy.confined, cnf.clone(), &ranges);
        match allowed.map(|selection| {
            selection.membership(
                &self.key,
                &self.pod,
                Surroundings { namespace: self.namespace_labels.as_ref(), node: None },
            )
        }) {
            Ok(Some(Ok(addresses))) => {
                let (reason, message, replicas) = self.as_reported(&addresses, application, status);
                let steered = Reason::Steered.is(&reason);
                Judgement::Selects(Finding {
                    steered,
                    addresses: addresses.into_vec(),
                    replicas,
                    ..finding(&reason, message)
                })
            }
            Ok(Some(Err(why))) => Judgement::Selects(finding(&why.reason(), why.to_string())),
            _ if cnf.is_none() => {
                let (reason, message) = cause(status);
                Judgement::Misses(0, finding(&reason, message))
            }
            Err(problem) => Judgement::Misses(0, finding(&problem.reason, problem.message)),
            Ok(None) => {
                let message =
                    "Its selectors match, but it may select pods only in its own namespace; see --cross-namespace.";
                Judgement::Misses(0, finding(&Reason::CrossNamespaceRefused, message.into()))
            }
        }
    }

    fn is_covered_by(&self, selection: &Selection) -> bool {
        selection.covers(self.key.namespace(), self.namespace_labels.as_ref())
    }

    fn differences(&self, selection: &Selection) -> Vec<String> {
        let (namespace, unknown) = (self.key.namespace(), Labels::default());
        let differ = |selector: &crate::model::Selector, labels: &Labels, whose: &str| -> Vec<String> {
            let has = |key: &str| labels.get(key).map_or(format!("no label {key}"), |value| format!("{key}={value}"));
            selector.unmet(labels).map(|unmet| format!("{unmet}, but {whose} has {}", has(&unmet.key))).collect()
        };
        let mut differences = differ(&selection.scope.pods, &self.pod.labels, "the pod");
        if let Some(selector) = &selection.scope.namespaces {
            let labels = self.namespace_labels.as_ref().unwrap_or(&unknown);
            differences.extend(differ(selector, labels, &format!("namespace {namespace}")));
        }
        let elsewhere = selection.scope.namespace.as_ref().filter(|only| *only != namespace);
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
        let on_replica = |replica: &crate::api::ReplicaStatus| OnReplica {
            name: replica.name.clone(),
            ready: replica.ready,
            steered: match listed {
                _ if replica.state == ReplicaState::Failing => None,
                Some(member) => Some(!member.missing_on.contains(&replica.name)),
                None => (rest_are_steered && replica.ready || is_capped && replica.state == ReplicaState::InSync)
                    .then_some(true),
            },
            message: replica.message.clone().or_else(|| {
                (!replica.notes.is_empty()).then(|| joined(replica.notes.iter().map(|note| &note.message), " "))
            }),
        };
        let replicas: Vec<_> = status.replicas.iter().map(on_replica).collect();
        let ready: Vec<_> = replicas.iter().filter(|replica| replica.ready).collect();
        let (reason, message) = if !ready.is_empty() && ready.iter().all(|it| it.steered == Some(true)) {
            let caveat =
                status.message.as_ref().filter(|_| application.deleting).map_or(String::new(), |it| format!(" {it}"));
            (Reason::Steered.to_string(), format!("Every ready replica holds a rule for {addresses}.{caveat}"))
        } else if status.state == crate::api::State::InSync {
            let message = "The controller has not reported on this pod. If that lasts, check that it is running.";
            (Reason::Waiting.to_string(), message.into())
        } else {
            cause(status)
        };
        (reason, message, replicas)
    }
}

fn cause(status: &Status) -> (String, String) {
    status.ready().map(|ready| (ready.reason.clone(), ready.message.clone())).unwrap_or_default()
}

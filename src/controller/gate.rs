//! The readiness gate and the annotation of pods that asked to wait for their rules.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use k8s_openapi::jiff::Timestamp;
use kube::{Api, api::Patch};
use serde_json::json;
use tracing::{info, warn};

use super::{Controller, queue::Outcome, set_waiting};
use crate::{
    api::{self, Reason},
    cluster::{client, slim},
    index::{Exclusion, Gate, GateCondition, Index, Key, Problem, Standing, Tracked},
    sync::{Board, ReplicaView},
    text::joined,
};

/// What a pod should be told, beside what it has been.
pub struct Verdict {
    before: Gate,
    condition: GateCondition,
    annotation: Option<String>,
    is_waiting: bool,
}

impl Verdict {
    fn is_sent(&self) -> bool {
        self.before.condition.as_ref() == Some(&self.condition) && self.before.annotation == self.annotation
    }

    pub fn is_unsent_release(&self) -> bool {
        Reason::Released.is(&self.condition.reason) && !self.is_sent()
    }
}

/// Nothing, for a pod that did not ask.
pub fn decide(index: &Index, board: &Board, key: &Key) -> Option<Verdict> {
    let abandoned = *index.gated_pods().get(key)?;
    let gate = index.pods().get(key)?.gate()?;
    let open = gate.condition.clone().filter(|condition| condition.open);
    let verdict =
        |condition, annotation, is_waiting| Verdict { before: gate.clone(), condition, annotation, is_waiting };
    let condition = |open, reason: Reason, message: &str| GateCondition {
        open,
        reason: reason.to_string(),
        message: message.into(),
    };
    // An open gate stays open, so that a CNF's outage does not turn running pods unready.
    let shut = |problem: Problem| open.clone().unwrap_or_else(|| condition(false, problem.reason, &problem.message));

    let (leaving, mut staying): (Vec<_>, Vec<_>) =
        index.selecting(key).into_iter().partition(|(_, tracked, _)| tracked.placement.is_leaving());
    if staying.is_empty() {
        if index.doubts_the_crd() {
            return None;
        }
        if abandoned || !leaving.is_empty() || open.as_ref().is_some_and(|open| Reason::Released.is(&open.reason)) {
            let annotation = joined(gate.primary.iter().map(IpAddr::to_string).chain([api::RELEASED.into()]), ",");
            let message = "The pod's last application was deleted, so it is released with no rule.";
            return Some(verdict(condition(true, Reason::Released, message), Some(annotation), false));
        }
        let message = "No SdewanApplication selects this pod. Run `sdewan-sync explain` on it.";
        return Some(verdict(shut(Problem::new(Reason::NotSelected, message)), None, false));
    }

    // An application that can never give the pod a rule holds it back only if no other can either.
    let has_no_rule_to_give = |(_, tracked, standing): &(&Key, &Tracked, &Standing)| {
        tracked.placement.cnfs.is_empty() || **standing == Err(Exclusion::NotOnNetwork)
    };
    if !staying.iter().all(has_no_rule_to_give) {
        staying.retain(|selecting| !has_no_rule_to_give(selecting));
    }
    let Some(primary) = gate.primary else {
        return Some(verdict(shut(Problem::new(Reason::NoAddress, "The pod has no address yet.")), None, false));
    };
    let steered: BTreeSet<_> = staying.iter().flat_map(|(.., standing)| standing.iter().flatten()).collect();
    let annotation =
        joined([primary].into_iter().chain(steered.into_iter().map(|&it| it.into()).filter(|&it| it != primary)), ",");
    let holdings: Vec<_> =
        staying.iter().map(|&(key, tracked, standing)| holding(index, board, key, tracked, standing)).collect();
    let Some(problem) = holdings.iter().find_map(|holding| holding.problem.clone()) else {
        let message = "Every ready replica holds the pod's rule.";
        return Some(verdict(condition(true, Reason::Steered, message), Some(annotation), false));
    };
    // Init containers run again after a node restarts, so the annotation goes when the last replica loses the rule.
    let still_stands =
        open.is_some() && gate.annotation.as_ref() == Some(&annotation) && holdings.iter().all(|it| it.may_be_held);
    Some(verdict(shut(problem), still_stands.then_some(annotation), true))
}

/// Where the pod stands with one of its applications.
struct Holding {
    /// Why not every ready replica holds its rule.
    problem: Option<Problem>,
    /// Whether some ready replica does, or has yet to be read.
    may_be_held: bool,
}

fn holding(index: &Index, board: &Board, application: &Key, tracked: &Tracked, standing: &Standing) -> Holding {
    let problem = |reason, message: &str| Some(Problem::new(reason, format!("Application {application}: {message}")));
    let addresses = match standing {
        Ok(addresses) => addresses,
        Err(why) => return Holding { problem: problem(why.reason(), &why.to_string()), may_be_held: false },
    };
    let replicas = tracked.placement.cnfs.iter().flat_map(|cnf| board.replicas(index, cnf));
    let ready: Vec<_> = replicas.filter(ReplicaView::is_ready).collect();
    let holds = |replica: &ReplicaView| replica.fault().is_none() && replica.steers(addresses);
    Holding {
        problem: match (&tracked.placement.problem, ready.iter().find(|replica| !holds(replica))) {
            (Some(fault), _) => problem(fault.reason, &fault.message),
            (None, Some(behind)) => problem(behind.fault().map_or(Reason::Waiting, |it| it.reason), &behind.holdup()),
            (None, None) if ready.is_empty() => problem(Reason::NoReadyReplica, "Its CNF has no ready replica."),
            (None, None) => None,
        },
        may_be_held: ready.iter().any(|replica| replica.report.is_none() || holds(replica)),
    }
}

impl Controller {
    pub(super) async fn reconcile_gate(&self, key: Key) -> Outcome {
        let verdict = decide(&self.index.lock(), &self.reports.board(), &key);
        set_waiting(&self.waiting_pods, &key, verdict.as_ref().is_some_and(|verdict| verdict.is_waiting));
        if verdict.as_ref().is_none_or(|verdict| verdict.before.condition.as_ref().is_some_and(|it| it.open)) {
            self.unseen_openings.lock().remove(&key);
        }
        let Some(verdict) = verdict.filter(|verdict| !verdict.is_sent() && self.leadership.term().is_some()) else {
            return Outcome::DONE;
        };
        let GateCondition { open, reason, message } = &verdict.condition;
        if !open && self.unseen_openings.lock().get(&key) == Some(&verdict.before.uid) {
            return Outcome::DONE;
        }
        if *open {
            self.unseen_openings.lock().insert(key.clone(), verdict.before.uid.clone());
        }
        let mut condition = json!({"type": api::STEERED, "status": if *open { "True" } else { "False" }, "reason": reason, "message": message});
        if verdict.before.condition.as_ref().is_none_or(|before| before.open != *open) {
            condition["lastTransitionTime"] = Timestamp::now().strftime("%FT%TZ").to_string().into();
        }
        // The status subresource takes annotations too, so the controller needs no right to change a pod's spec.
        // The uid keeps the patch off a newer pod of the same name.
        let patch = json!({
            "metadata": {"uid": verdict.before.uid, "annotations": {api::STEERED: verdict.annotation}},
            "status": {"conditions": [condition]},
        });

        let pods = Api::<slim::Pod>::namespaced(self.client.clone(), key.namespace());
        match pods.patch_status(key.name(), &client::signed(), &Patch::Strategic(patch)).await {
            Ok(_) => {
                let annotation = verdict.annotation.as_deref().unwrap_or("");
                info!(pod = %key, open, %reason, annotation, "gate updated");
                Outcome::DONE
            }
            Err(error) if client::status_code(&error) == Some(404) => Outcome::DONE,
            Err(error) => {
                if self.events.is_news(&key, "gate failed") {
                    warn!(pod = %key, "cannot update the gate, and will keep trying: {}", client::describe(&error));
                }
                Outcome::Retry(Duration::from_secs(2))
            }
        }
    }
}

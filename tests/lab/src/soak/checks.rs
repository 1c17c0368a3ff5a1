//! The soak's invariants.

use std::{
    collections::BTreeSet,
    rc::Rc,
    time::{Duration, Instant},
};

use serde_json::Value;

use super::{
    Round, Soak,
    model::{Model, Steering},
};
use crate::{PATIENCE, Replica, app_path, cnf::Change, ip, pod_path};

const STEERED: &str = "sdewan.akraino.org/steered";

/// A new gated pod, and the rules that must be there before it is let go.
pub struct AwaitedGate {
    pod: String,
    needs: Vec<(Steering, Rc<Replica>)>,
}

impl AwaitedGate {
    pub fn new(pod: String, needs: BTreeSet<Steering>, replicas: &[(&'static str, Rc<Replica>)]) -> Self {
        let on_each = |need: Steering| {
            replicas.iter().filter(move |(cnf, _)| *cnf == need.0).map(move |(_, it)| (need, it.clone()))
        };
        Self { pod, needs: needs.into_iter().flat_map(on_each).collect() }
    }

    pub fn narrow(&mut self, model: &Model) {
        let still = model.pods.get(&self.pod).map(|pod| model.wanted_for(pod)).unwrap_or_default();
        self.needs.retain(|(need, _)| still.contains(need));
    }
}

fn annotation(pod: &Value) -> &str {
    pod["metadata"]["annotations"][STEERED].as_str().unwrap_or("")
}

fn is_open(pod: &Value) -> bool {
    pod["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|it| it["type"] == STEERED && it["status"] == "True")
}

impl Soak {
    /// A gate does not wait for a replica that is not ready.
    pub(super) fn excuse_from_gates(&mut self, replica: &Rc<Replica>) {
        self.round.gates.iter_mut().for_each(|gate| gate.needs.retain(|(_, other)| !Rc::ptr_eq(other, replica)));
    }

    pub(super) fn check_gates(&mut self) {
        for gate in std::mem::take(&mut self.round.gates).into_iter().filter(|gate| !gate.needs.is_empty()) {
            let pod = self.site.get(&pod_path(&gate.pod)).unwrap_or_default();
            if !is_open(&pod) && annotation(&pod).is_empty() {
                self.round.gates.push(gate);
                continue;
            }
            if annotation(&pod).contains("released") {
                continue;
            }
            self.tally.gates_checked += 1;
            for ((_, address), replica) in gate.needs {
                // A fault may have taken the rule again since.
                let kernel = &replica.router().kernel;
                let mut in_round = kernel.history.iter().rev().take_while(|it| it.at >= self.round.began);
                if !kernel.steers(address) && !in_round.any(|it| it.address == address) {
                    self.tally.early_gates.push(format!("{} before {address} on {}", gate.pod, replica.pod));
                }
            }
        }
    }

    pub(super) fn check_history(&mut self, cnf: &'static str, replica: &Replica) {
        let began = self.round.began;
        for lost in replica.router().kernel.history.iter().filter(|it| it.at >= began && it.change == Change::Removed) {
            if !self.round.released.contains(&(cnf, lost.address)) {
                self.tally.gaps.push(format!("{} on {} at {:.3?}", lost.address, replica.pod, lost.at - began));
            }
        }
        self.tally.overlapping_writes += replica.take_overlaps();
        self.tally.writes += replica.take_requests().iter().filter(|request| request.is_write()).count();
    }

    pub(super) fn settle_and_check(&mut self) {
        self.heal();
        let (deadline, mut calm_since) = (Instant::now() + PATIENCE, Instant::now());
        // A controller that has just started may still act on the round's changes, so the calm must last.
        while calm_since.elapsed() < Duration::from_millis(1500) {
            self.check_gates();
            let wrong = self.wrong_at_rest();
            if Instant::now() > deadline {
                self.tally.wrong_at_rest.extend(wrong);
                break;
            }
            if !wrong.is_empty() {
                calm_since = Instant::now();
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        for (cnf, replica) in self.replicas.clone() {
            self.check_history(cnf, &replica);
        }
        for controller in &mut self.controllers {
            assert!(controller.process.exit_status().is_none(), "the controller exited: {}", controller.log());
        }
        let round = std::mem::replace(&mut self.round, Round::new(&self.model));
        if !self.tally.is_clean() {
            eprintln!("The round that failed:\n{}", round.story.join("\n"));
            self.controllers.iter().for_each(|controller| eprintln!("{}", controller.log_tail(300)));
        }
    }

    fn wrong_at_rest(&self) -> Vec<String> {
        let mut wrong = Vec::new();
        for (cnf, replica) in &self.replicas {
            let (wanted, router) = (self.model.wanted_on(cnf), replica.router());
            let ours = router.recorded(|name| name.starts_with("sdewansync_"));
            for address in &wanted | &router.kernel.steered() {
                let priorities = router.kernel.priorities(address);
                if !wanted.contains(&address) || !matches!(priorities[..], [0..220]) || !ours.contains(&address) {
                    wrong.push(format!(
                        "{address} on {} has {priorities:?}; wanted: {}",
                        replica.pod,
                        wanted.contains(&address)
                    ));
                }
            }
            wrong.extend(
                (wanted.is_empty() && router.record_count() > 0).then(|| format!("{} has records", replica.pod)),
            );
            wrong.extend(
                (!router.recorded(|name| name.starts_with("app")).is_empty())
                    .then(|| format!("{} has upstream's list", replica.pod)),
            );
        }
        for name in self.model.applications.keys() {
            let status = self.site.status(name);
            wrong.extend((status["state"] != "In Sync").then(|| format!("{name} says {}", status["message"])));
        }
        let lingering = self.round.deleted_applications.iter().filter(|name| self.site.get(&app_path(name)).is_some());
        wrong.extend(lingering.map(|name| format!("{name} is still there")));
        for (name, pod) in self.model.pods.iter().filter(|(_, pod)| pod.gated && !self.model.wanted_for(pod).is_empty())
        {
            let found = self.site.get(&pod_path(name)).unwrap_or_default();
            let is_told = annotation(&found).split(',').next() == Some(&ip(pod.number).to_string());
            wrong.extend((!is_open(&found) || !is_told).then(|| format!("{name} is still held back")));
        }
        wrong
    }
}

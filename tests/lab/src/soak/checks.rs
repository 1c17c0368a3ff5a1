//! The soak's invariants.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::{Duration, Instant},
};

use serde_json::Value;

use super::{
    Round, Soak,
    model::{Flow, Model, Ways},
    overload::QUIET_ADDRESS,
    ways::{source, turns},
};
use crate::{
    PATIENCE, Replica, app_path,
    cnf::{ALL, MAIN_TABLE, Router},
    ip, pod_path,
};

const STEERED: &str = "sdewan.akraino.org/steered";

/// A new gated pod, and the ways that its packets must take before it is let go.
pub struct AwaitedGate {
    pod: String,
    needs: Vec<(Flow, u32, Rc<Replica>)>,
}

impl AwaitedGate {
    pub fn new(pod: String, needs: Ways, replicas: &[(&'static str, Rc<Replica>)]) -> Self {
        let on_each = |(flow, table): (Flow, u32)| {
            replicas.iter().filter(move |(cnf, _)| *cnf == flow.cnf).map(move |(_, it)| (flow, table, it.clone()))
        };
        Self { pod, needs: needs.into_iter().flat_map(on_each).collect() }
    }

    pub fn narrow(&mut self, model: &Model) {
        let still = model.pods.get(&self.pod).map(|pod| model.policy.ways_of(pod)).unwrap_or_default();
        self.needs.retain(|(flow, table, _)| still.get(flow) == Some(table));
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
        self.round.gates.iter_mut().for_each(|gate| gate.needs.retain(|(.., other)| !Rc::ptr_eq(other, replica)));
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
            for (flow, table, replica) in gate.needs {
                let kernel = &replica.router().kernel;
                if kernel.table_for(flow.source, flow.destination) == table {
                    continue;
                }
                // A fault may have taken the rule again since.
                let edits = kernel.edits.iter().filter(|edit| source(&edit.rule) == flow.source);
                if !turns(flow.cnf, edits, self.round.began).iter().any(|turn| turn.flow == flow && turn.from == table)
                {
                    self.tally
                        .early_gates
                        .push(format!("{} before {flow:?} took {table} on {}", gate.pod, replica.pod));
                }
            }
        }
    }

    pub(super) fn check_history(&mut self, cnf: &'static str, replica: &Replica) {
        let (began, mut by_address) = (self.round.began, BTreeMap::<_, Vec<_>>::new());
        for &edit in &replica.router().kernel.edits {
            by_address.entry(source(&edit.rule)).or_default().push(edit);
        }
        by_address.retain(|&address, edits| address != ip(QUIET_ADDRESS) && edits.iter().any(|edit| edit.at >= began));
        for edits in by_address.values() {
            let turns: Vec<_> = turns(cnf, edits, began).into_iter().filter(|turn| !turn.is_excused).collect();
            self.tally.turns_checked += turns.len() as u32;
            let Some(turn) = turns.iter().find(|turn| !self.round.allowed.allows(turn.flow, turn.to)) else { continue };
            let in_round = edits.iter().filter(|edit| edit.at >= began);
            let story = in_round.map(|edit| format!("\n    {:.3?} {:?} {}", edit.at - began, edit.change, edit.rule));
            let (Flow { source, destination, .. }, story) = (turn.flow, story.collect::<String>());
            let (from, to, at) = (turn.from, turn.to, turn.at - began);
            let found = if to == MAIN_TABLE { &mut self.tally.gaps } else { &mut self.tally.third_ways };
            found.push(format!(
                "{source} to {destination} on {} went from {from} to {to} at {at:.3?}{story}",
                replica.pod
            ));
        }
        self.tally.overlapping_writes += replica.take_overlaps();
        self.tally.writes += replica.take_requests().iter().filter(|request| request.is_write()).count();
    }

    pub(super) fn settle_and_check(&mut self) {
        self.heal();
        self.heal_api();
        let (deadline, mut calm_since) = (Instant::now() + PATIENCE, Instant::now());
        // A controller that has just started may still act on the round's changes, so the calm must last.
        while calm_since.elapsed() < Duration::from_millis(1500) {
            self.check_gates();
            self.check_route_history();
            let wrong = [self.wrong_at_rest(), self.wrong_routes()].concat();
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
            let router = replica.router();
            wrong.extend(self.wrong_rules(cnf, &router).into_iter().map(|what| format!("{}: {what}", replica.pod)));
            wrong.extend(
                (!router.recorded(|name| name.starts_with("app")).is_empty())
                    .then(|| format!("{} has upstream's list", replica.pod)),
            );
        }
        for name in self.model.policy.applications.keys() {
            let status = self.site.status(name);
            wrong.extend((status["state"] != "In Sync").then(|| format!("{name} says {}", status["message"])));
        }
        let lingering = self.round.deleted_applications.iter().filter(|name| self.site.get(&app_path(name)).is_some());
        wrong.extend(lingering.map(|name| format!("{name} is still there")));
        for (name, pod) in
            self.model.pods.iter().filter(|(_, pod)| pod.gated && !self.model.policy.ways_of(pod).is_empty())
        {
            let found = self.site.get(&pod_path(name)).unwrap_or_default();
            let is_told = annotation(&found).split(',').next() == Some(&ip(pod.number).to_string());
            wrong.extend((!is_open(&found) || !is_told).then(|| format!("{name} is still held back")));
        }
        wrong
    }

    fn wrong_rules(&self, cnf: &'static str, router: &Router) -> Vec<String> {
        let (members, ways) = (self.model.members(cnf), self.model.policy.ways(&self.model.pods));
        let ours = router.recorded(|name| name.starts_with("sdewansync_"));
        let addresses: BTreeSet<_> = router.kernel.all().iter().map(source).chain(members.keys().copied()).collect();
        let mut wrong = Vec::from_iter(
            (members.is_empty() && router.record_count() > router.torn_names().len()).then(|| "has records".into()),
        );
        for address in addresses {
            let (rules, applications) = (Vec::from_iter(router.kernel.rules_of(address)), members.get(&address));
            let flows = Flow::all_from(cnf, address);
            let wanted = flows.map(|flow| ways.get(&flow).copied().unwrap_or(MAIN_TABLE));
            // One rule at most for a range, ahead of strongSwan's, and only for what some application steers there.
            let mut ranges = BTreeSet::new();
            let is_tidy = rules.iter().all(|rule| {
                let range = rule.destination.unwrap_or(ALL);
                let is_asked_for = applications.into_iter().flatten().any(|it| it.steers_part_of(range, rule.table));
                rule.priority < 220 && is_asked_for && ranges.insert(range)
            });
            if flows.map(|flow| router.kernel.table_for(address, flow.destination)) != wanted
                || !is_tidy
                || !ours.contains(&address)
            {
                let rules: Vec<_> = rules.iter().map(ToString::to_string).collect();
                wrong
                    .push(format!("{address} has {rules:?}; wanted {wanted:?}; recorded: {}", ours.contains(&address)));
            }
        }
        wrong
    }
}

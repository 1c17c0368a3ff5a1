//! The ways that packets took during a round, by the simulator's history, and the ways that they were allowed.

use std::{collections::BTreeSet, net::Ipv4Addr, time::Instant};

use super::model::{Flow, Model, Pods, Policy, Ways};
use crate::cnf::{Change, Edit, MAIN_TABLE, Rule, WAN_TABLE};

/// The controller may see the pods of one moment beside the policy of another, and steer by that briefly.
#[derive(Default)]
pub struct AllowedWays {
    pods: Vec<Pods>,
    policies: Vec<Policy>,
    /// Each flow with every table that was wanted for it at some point.
    steered: BTreeSet<(Flow, u32)>,
    /// What was steered and later not, and so may go back to `main`.
    released: BTreeSet<Flow>,
}

impl AllowedWays {
    pub fn note(&mut self, now: &Model) {
        if self.pods.last() != Some(&now.pods) {
            self.pods.push(now.pods.clone());
            self.steered.extend(self.policies.iter().flat_map(|policy| policy.ways(&now.pods)));
        }
        if !self.policies.contains(&now.policy) {
            self.policies.push(now.policy.clone());
            self.steered.extend(self.pods.iter().flat_map(|pods| now.policy.ways(pods)));
        }
        let wanted = now.policy.ways(&now.pods);
        self.released.extend(self.steered.iter().map(|(flow, _)| *flow).filter(|flow| !wanted.contains_key(flow)));
    }

    /// For rules that the soak itself puts on a CNF.
    pub fn add(&mut self, ways: Ways) {
        self.steered.extend(ways);
    }

    pub fn allows(&self, flow: Flow, table: u32) -> bool {
        if table == MAIN_TABLE { self.released.contains(&flow) } else { self.steered.contains(&(flow, table)) }
    }
}

/// A flow changed its table.
#[derive(Debug, PartialEq)]
pub struct Turn {
    pub at: Instant,
    pub flow: Flow,
    pub from: u32,
    pub to: u32,
    /// By a fault, or by a write that counted on rules which a fault had just taken.
    pub is_excused: bool,
}

/// Replays the edits of one address's rules, and gives the turns from `since` on.
pub fn turns<'a>(cnf: &'static str, edits: impl IntoIterator<Item = &'a Edit>, since: Instant) -> Vec<Turn> {
    let table = |rules: &[Rule], flow: Flow| {
        let applying = rules.iter().filter(|rule| rule.applies_to(flow.source, flow.destination));
        applying.min_by_key(|rule| rule.priority).map_or(MAIN_TABLE, |rule| rule.table)
    };
    let (mut rules, mut turns) = (Vec::new(), Vec::new());
    let (mut was_flushed, mut had_ranges) = (false, false);
    for &Edit { at, rule, change } in edits {
        let before = rules.clone();
        match change {
            Change::Steered => rules.push(rule),
            Change::Removed | Change::Flushed => rules.retain(|known| *known != rule),
        }
        if at < since {
            continue;
        }
        was_flushed |= change == Change::Flushed;
        had_ranges |= rule.destination.is_some() || rule.table != WAN_TABLE;
        let is_excused = change == Change::Flushed || was_flushed && had_ranges;
        let turn = |flow| Turn { at, flow, from: table(&before, flow), to: table(&rules, flow), is_excused };
        turns.extend(Flow::all_from(cnf, source(&rule)).map(turn).into_iter().filter(|turn| turn.from != turn.to));
    }
    turns
}

pub fn source(rule: &Rule) -> Ipv4Addr {
    rule.source.addr()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cnf::Kernel,
        ip,
        soak::model::{Application, Pod, SOME_RANGES},
    };

    /// What the checks make of a pod that is to steer all but 0.0.0.0/1, if the CNF's rules go through this story.
    fn forbidden_turns(story: impl FnOnce(&mut Kernel)) -> Vec<(String, u32)> {
        let pod = Pod { namespace: "default", number: 1, label: "web", gated: false, finished: false };
        let (cnf, namespace, ranges) = ("cnf1", Some("default"), SOME_RANGES[1]);
        let application =
            Application { cnf, label: "web", negated: false, namespace, secondary: false, ranges, table: 40 };
        let policy = Policy { applications: [("app".into(), application)].into(), ..Policy::default() };
        let (mut allowed, mut kernel, start) = (AllowedWays::default(), Kernel::default(), Instant::now());
        allowed.note(&Model { pods: [("pod".into(), pod)].into(), policy });
        story(&mut kernel);
        let turns = turns(cnf, &kernel.edits, start).into_iter();
        let forbidden = turns.filter(|turn| !turn.is_excused && !allowed.allows(turn.flow, turn.to));
        forbidden.map(|turn| (turn.flow.destination.to_string(), turn.to)).collect()
    }

    #[test]
    fn a_third_way_and_a_gap_are_found_and_the_right_order_is_not() {
        let steer = |kernel: &mut Kernel| kernel.insert(ip(1).into(), "128.0.0.0/1".parse().ok(), WAN_TABLE, Some(182));
        assert_eq!(forbidden_turns(steer), []);
        assert!(forbidden_turns(|kernel| kernel.add(ip(1), Some(184))).contains(&("10.1.0.1".into(), 40)));
        let gap = forbidden_turns(|kernel| {
            steer(kernel);
            kernel.remove(ip(1), None);
        });
        assert!(gap.contains(&("192.0.2.1".into(), MAIN_TABLE)));
    }
}

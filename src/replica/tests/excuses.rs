//! What the bench asks of each write and of a replica at rest, when other people write to it and it can lose things.
//!
//! Less is asked of an address for as long as some cause for that lasts. Each cause is in the kernel or the records,
//! and is looked for there each time, but for a loss, which lasts until the replica has been read twice.
//!
//! These corners are known, and are why the manual asks for rules to be made through the CNF's API:
//!
//! - After records are lost and the controller restarts, a rule's table is unknown. A claim for the wrong table that is
//!   itself cut short can pass for a right one.
//! - Someone's rule with no record, for a pod's address and another table, is found out only when it is claimed. At
//!   priorities 120 to 185 it can be taken for ours, or be deleted with one of ours. It also passes for ours where a
//!   record of ours names the address and our rule is gone. A CNF that lists no tables then looks healthy.
//! - After records were lost, a rule of ours at priority 184 or 185 can pass for one of upstream's list. When that list
//!   is deleted, the address's packets take that rule's table.
//! - An address that someone else's record names keeps its last rule for as long as that record stays. If they remove
//!   the rule, ours comes at the next full reading.
//! - Upstream's list stays for as long as deleting it would take a pod's rule for a range.

use super::{
    oracle::{PLAIN, UNSTEERED, ways_in},
    *,
};
use crate::text::joined;

/// No application names it, so a rule for it is someone else's.
pub const THEIR_RANGE: &str = "172.16.0.0/12";

#[derive(Default)]
pub struct Excuses {
    /// The rules that have no record through no fault of ours. One leaves when it is claimed or gone.
    pub orphans: BTreeSet<cnf::Rule>,
    /// The addresses that have lost a rule since the last reading, and since the one before.
    just_lost: BTreeSet<Ipv4Addr>,
    lost: BTreeSet<Ipv4Addr>,
}

impl Excuses {
    pub fn note_reading(&mut self) {
        self.lost = std::mem::take(&mut self.just_lost);
    }

    pub fn note_loss(&mut self, address: Ipv4Addr) {
        self.just_lost.insert(address);
        self.lost.insert(address);
    }
}

pub fn is_ours(name: &str) -> bool {
    name.starts_with("sdewansync_")
}

fn is_theirs(rule: &cnf::Rule) -> bool {
    rule.table == cnf::LOOKALIKE_TABLE || rule.destination == THEIR_RANGE.parse().ok()
}

fn is_in_a_slot(rule: &cnf::Rule) -> bool {
    rule.destination.is_some() || [184, 185].contains(&rule.priority)
}

impl Bench {
    pub(super) fn story(&self, address: Ipv4Addr) -> String {
        let writes = self.writes().into_iter().filter(|write| write.addresses().contains(&address));
        let rules = self.router.kernel.all().into_iter().filter(|rule| rule.source.addr() == address);
        format!("{address} has [{}] after [{}]", joined(rules, "; "), joined(writes, "; "))
    }

    /// The addresses in lists that are not ours to take over. An application that has a fault takes over nothing.
    pub(super) fn foreign(&self) -> BTreeSet<Ipv4Addr> {
        let is_left = self.oracle.applications.get(UPSTREAMS).is_some_and(|application| application.is_refused)
            || !self.report().advice.lists_not_adopted.is_empty();
        self.router.recorded(|name| name == THEIRS || name == UPSTREAMS && is_left)
    }

    /// Other people's records, and their rules that are not plain.
    fn theirs(&self) -> (Vec<(String, String)>, Vec<Value>, Vec<cnf::Rule>) {
        let lists = self.router.lists().into_iter().filter(|(name, _)| name == THEIRS);
        let records = self.router.single_rules.iter().filter(|it| it["name"].as_str().is_some_and(|it| !is_ours(it)));
        let rules = self.router.kernel.all().into_iter().filter(is_theirs);
        (lists.collect(), records.cloned().collect(), rules.collect())
    }

    fn has_lookalike(&self, address: Ipv4Addr) -> bool {
        self.router.kernel.lookalikes.iter().any(|(_, it)| *it == address)
    }

    /// Someone else's rule can be in the place that ours needs, or be the one that our DELETE would take.
    pub(super) fn has_their_rule(&self, address: Ipv4Addr) -> bool {
        self.has_lookalike(address) || self.router.kernel.rules_of(address).any(|rule| is_theirs(&rule))
    }

    /// The table of a rule in a slot is known only from its record.
    pub(super) fn has_orphan_in_a_slot(&self, address: Ipv4Addr) -> bool {
        self.excuses.orphans.iter().any(|rule| rule.source.addr() == address && is_in_a_slot(rule))
    }

    fn has_pin_for(&self, rule: &cnf::Rule, is_table: impl Fn(&Value) -> bool) -> bool {
        let destination = rule.destination.map(|range| range.to_string());
        self.router.single_rules.iter().any(|record| {
            (record["src"] == rule.source.addr().to_string() && record["dst"].as_str() == destination.as_deref())
                && (record["prio"].as_str().unwrap_or("0") == rule.priority.to_string() && is_table(&record["table"]))
        })
    }

    /// Whether a rule for another table is where a record of ours has no rule. With no tables listed, it passes for ours.
    fn has_disguised_rule(&self, address: Ipv4Addr) -> bool {
        let is_listed = self.router.recorded(|_| true).contains(&address);
        let orphans = self.excuses.orphans.iter().filter(|rule| rule.source.addr() == address);
        let passes_for_plain = |rule: &cnf::Rule| rule.destination.is_none() && is_listed;
        let is_disguised = self.has_lookalike(address) && is_listed
            || orphans
                .into_iter()
                .any(|rule| passes_for_plain(rule) && rule.table != 40 || self.has_pin_for(rule, |_| true));
        is_disguised && !self.router.lists_tables
    }

    pub(super) fn forget_settled_orphans(&mut self) {
        let is_orphan = |rule: &&cnf::Rule| {
            self.router.kernel.rules_of(rule.source.addr()).any(|present| present == **rule)
                && !self.has_pin_for(rule, |table| table.as_str() == Some(&rule.table.to_string()))
        };
        self.excuses.orphans = self.excuses.orphans.iter().filter(is_orphan).copied().collect();
    }

    /// Carries out the write, or as much of it as `cut` allows, and checks each of its steps.
    pub(super) fn write(&mut self, write: &Write) -> Outcome {
        let (steps, reply) = simulated::steps_of(&self.router, write);
        let cut = self.cut.take();
        let edits = self.router.kernel.edits.len();
        if self.router.generation == Oldest {
            steps.into_iter().for_each(|step| self.router.perform(step));
        } else {
            self.check_steps(write, steps.into_iter().take(cut.unwrap_or(usize::MAX)));
        }
        if cut.is_some() && self.router.records_last {
            let added = self.router.kernel.edits[edits..].iter().filter(|edit| edit.change == cnf::Change::Steered);
            self.excuses.orphans.extend(added.map(|edit| edit.rule));
        }
        self.forget_settled_orphans();
        match (cut, reply.status) {
            (Some(_), _) => Outcome::Failed(Problem::new(Reason::Unreachable, "cut short")),
            (None, ..300) => Outcome::Written,
            (None, _) => Outcome::Failed(Problem::new(Reason::BadReply, "refused")),
        }
    }

    fn check_steps(&mut self, write: &Write, steps: impl Iterator<Item = cnf::Step>) {
        let (theirs, foreign) = (self.theirs(), self.foreign());
        // A DELETE that misses the rule which it was meant for can match someone else's.
        let may_miss = |address: &Ipv4Addr| {
            self.excuses.lost.contains(address) || self.has_lookalike(*address) || self.has_orphan_in_a_slot(*address)
        };
        let (unsure, sure): (Vec<Ipv4Addr>, Vec<_>) = write.addresses().iter().copied().partition(may_miss);
        let (shared, ours_alone): (Vec<Ipv4Addr>, Vec<_>) =
            sure.iter().copied().partition(|&address| foreign.contains(&address) || self.has_their_rule(address));
        let in_their_list = self.router.recorded(|name| name == THEIRS);
        for step in steps {
            let before = Vec::from_iter(ours_alone.iter().map(|&address| ways_in(&self.router.kernel, address)));
            let edits = self.router.kernel.edits.len();
            let had_rule = Vec::from_iter(
                shared.iter().filter(|&&it| in_their_list.contains(&it) && self.router.kernel.steers(it)),
            );
            self.router.perform(step);
            for (&address, before) in ours_alone.iter().zip(before) {
                let (wanted, after) = (self.oracle.wanted(address), ways_in(&self.router.kernel, address));
                assert!(
                    wanted.allows(before, after),
                    "{before:?} became {after:?}, and {wanted:?}: {}",
                    self.story(address)
                );
            }
            // Our own rule for the range 0.0.0.0/0 looks plain too, and is ours to remove.
            let is_for_a_range = matches!(write, Write::DeletePin(Pin { target: Pinned::Range(..), .. }));
            let keeps_rule = |&&address: &&Ipv4Addr| is_for_a_range || self.router.kernel.steers(address);
            assert!(had_rule.iter().all(keeps_rule), "`{write}` took someone else's last rule");
            let removes = self.router.kernel.edits[edits..].iter().any(|edit| edit.change == cnf::Change::Removed);
            assert!(!removes || !self.is_paused, "`{write}` removed a rule during a pause");
        }
        assert!(!unsure.is_empty() || theirs == self.theirs(), "`{write}` changed what is someone else's");
    }

    pub(super) fn assert_at_rest(&self) {
        let (kernel, foreign, report) = (&self.router.kernel, self.foreign(), self.report());
        let recorded = self.router.recorded(is_ours);
        let with_rules = kernel.all().into_iter().map(|rule| rule.source.addr());
        for address in BTreeSet::from_iter(self.oracle.pods.keys().copied().chain(with_rules)) {
            let (wanted, ways) = (self.oracle.wanted(address), ways_in(kernel, address));
            let story = || format!("{wanted:?}: {}", self.story(address));
            let rules = Vec::from_iter(kernel.rules_of(address).filter(|rule| !is_theirs(rule)));
            let is_reported = report.advice.unknown_rules.contains(&address);
            if self.router.generation == Oldest {
                assert!(self.oracle.wanted_of_one_list(address).is_none_or(|wanted| wanted == ways), "{}", story());
            } else if wanted.is_kept || self.has_disguised_rule(address) {
                continue;
            } else if foreign.contains(&address) {
                assert!(wanted.ways != PLAIN || ways == PLAIN || is_reported, "no rule: {}", story());
            } else if wanted.ways == UNSTEERED {
                let may_stay = |rule| self.excuses.orphans.contains(rule) && is_reported;
                assert!(rules.iter().all(may_stay), "rules have outlived their pod: {}", story());
            } else if self.has_their_rule(address) || self.has_orphan_in_a_slot(address) {
                let is_green = !report.lacking.contains_key(&address);
                let is_overtaken = self.has_their_rule(address) && !report.advice.rules_ahead.is_empty();
                assert!(!is_green || ways == wanted.ways || is_overtaken, "it is green: {}", story());
                assert!(wanted.ways != PLAIN || !ways.contains(&None), "no rule: {}", story());
            } else {
                assert_eq!(ways, wanted.ways, "{}", story());
                assert!(recorded.contains(&address) && !report.lacking.contains_key(&address), "{}", story());
                // Upstream's list must stay while its deletion would take another address's rule for a range.
                let awaits_takeover = self.router.recorded(|name| name == UPSTREAMS).contains(&address);
                let is_tidy = rules.iter().all(|rule| rule.priority < 220) && kernel.priorities(address).len() <= 1;
                assert!(is_tidy || awaits_takeover, "{}", story());
            }
        }
    }
}

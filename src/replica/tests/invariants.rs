//! What must hold after each step of each write, and at rest.

use std::collections::BTreeMap;

use super::*;
use crate::{
    model::{Desire, Table},
    text::joined,
};

/// One destination in each part into which the tests' ranges cut the world.
const PROBES: [[u8; 4]; 5] = [[10, 1, 1, 1], [10, 1, 2, 1], [10, 2, 0, 1], [192, 168, 0, 1], [203, 0, 113, 1]];

/// The addresses of which less is asked, for what the test did to them.
#[derive(Default)]
pub struct Excuses {
    /// They have rules that no record explains, through no fault of ours. Those may stay.
    pub orphans: BTreeSet<Ipv4Addr>,
    /// They have lost a rule, and two readings have yet to show it, so a write may meet a kernel that it does not expect.
    unread: BTreeSet<Ipv4Addr>,
    just_lost: BTreeSet<Ipv4Addr>,
    /// They have lost a rule, or missed one by a write cut short. A rule for another table that looks like it hides that for good.
    bereft: BTreeSet<Ipv4Addr>,
    /// Someone else has a rule for them that is not plain, which may decide their way.
    pub shared: BTreeSet<Ipv4Addr>,
    /// A write cut short has left them a guess, or a rule with no record that may need one.
    guessed: BTreeSet<Ipv4Addr>,
    /// The rules that our pins for ranges have made. One for "everywhere" looks plain, and is ours to remove all the same.
    range_rules: BTreeSet<cnf::Rule>,
}

impl Excuses {
    pub fn note_reading(&mut self) {
        self.unread = std::mem::take(&mut self.just_lost);
    }

    pub fn note_loss(&mut self, address: Ipv4Addr) {
        [&mut self.just_lost, &mut self.unread, &mut self.bereft].into_iter().for_each(|set| _ = set.insert(address));
    }
}

fn is_ours(name: &str) -> bool {
    name.starts_with("sdewansync_")
}

impl Bench {
    fn ways(&self, address: Ipv4Addr) -> [u32; 5] {
        PROBES.map(|probe| self.router.kernel.table_for(address, probe.into()))
    }

    /// Nothing, for an address whose rules are only kept.
    fn wanted_ways(&self, address: Ipv4Addr) -> Option<[u32; 5]> {
        let cnf = desired(&self.world).cnf;
        let paths = match cnf.desire(address) {
            None => &[][..],
            Some(Desire::Steer(paths)) if paths.is_plain() || self.router.generation != Oldest => paths.entries(),
            Some(_) => return (self.router.generation == Oldest && cnf.has_plain_intent(address)).then_some([40; 5]),
        };
        let table =
            |probe: Ipv4Addr| paths.iter().find(|(range, _)| range.contains(&probe)).map_or(Table::MAIN, |it| it.1);
        Some(PROBES.map(|probe| table(probe.into()).0))
    }

    /// The addresses in other people's lists.
    fn foreign(&self) -> BTreeSet<Ipv4Addr> {
        let is_refused = !self.report().advice.lists_not_adopted.is_empty();
        self.router.recorded(|name| name == THEIRS || name == UPSTREAMS && is_refused)
    }

    /// An application that has a fault takes over nothing.
    pub(super) fn leaves_upstreams_list(&self) -> bool {
        let has_fault = self.world.state().applications[&key(UPSTREAMS)].placement.problem.is_some();
        has_fault || !self.report().advice.lists_not_adopted.is_empty()
    }

    /// Other people's records, and their rules that are not plain.
    fn theirs(&self) -> (Vec<(String, String)>, Vec<Value>, Vec<cnf::Rule>) {
        let lists = self.router.lists().into_iter().filter(|(name, _)| name == THEIRS);
        let records = self.router.single_rules.iter().filter(|it| !is_ours(it["name"].as_str().unwrap()));
        let is_theirs = |rule: &cnf::Rule| rule.table == 99 || rule.destination.is_some_and(|it| it.prefix_len() == 12);
        (lists.collect(), records.cloned().collect(), self.router.kernel.all().into_iter().filter(is_theirs).collect())
    }

    pub(super) fn write(&mut self, write: &Write) -> Outcome {
        let (method, path, body) = wire::encode(write);
        let (steps, reply) = self.router.handle(method.as_str(), &path, &body.unwrap_or_default().to_string());
        let (cut, theirs, foreign) = (self.cut.take(), self.theirs(), self.foreign());
        for step in steps.into_iter().take(cut.unwrap_or(usize::MAX)) {
            let before: BTreeMap<_, _> =
                write.addresses().iter().map(|&address| (address, self.ways(address))).collect();
            let (edits, history) = (self.router.kernel.edits.len(), self.router.kernel.history.len());
            self.router.perform(step);
            if self.router.generation == Oldest {
                continue;
            }
            before.into_iter().for_each(|(address, ways)| self.assert_no_third_way(write, address, ways, &foreign));
            let edited = || self.router.kernel.edits[edits..].iter().map(|edit| edit.rule);
            self.excuses.range_rules.extend(edited().filter(|_| matches!(write, Write::AddRange(_))));
            let was_made_by_us = edited().all(|rule| self.excuses.range_rules.contains(&rule));
            for lost in self.router.kernel.history[history..].iter().filter(|it| it.change == cnf::Change::Removed) {
                // Where theirs was lost, ours for "everywhere" looks like it. A rule for another table can too.
                let is_ours = matches!(write, Write::DeleteRange(_))
                    && (was_made_by_us || self.excuses.bereft.contains(&lost.address));
                let is_excused = self.has_lookalike(lost.address) || self.excuses.unread.contains(&lost.address);
                assert!(
                    is_ours || is_excused || !foreign.contains(&lost.address),
                    "{write:?} took someone else's last rule"
                );
            }
            let removes = self.router.kernel.edits[edits..].iter().any(|edit| edit.change == cnf::Change::Removed);
            assert!(!removes || self.world.state().pauses.is_empty(), "{write:?} removed a rule during a pause");
        }
        // A guess with no destination matches whatever else the address has at that priority of ours.
        let is_blind =
            matches!(write, Write::DeleteRange(pin) if pin.is_guess && pin.slot.destination.prefix_len() == 0);
        // Beside a look-alike, someone's rule for table 40 is the one that a DELETE of that "plain" rule matches.
        let is_misled = |&address: &Ipv4Addr| {
            let is_theirs = |rule: &cnf::Rule| rule.source.addr() == address && rule.table == 40;
            self.has_lookalike(address) && theirs.2.iter().any(is_theirs)
        };
        if !is_blind
            && !write.addresses().iter().any(is_misled)
            && write.addresses().iter().all(|address| !self.excuses.unread.contains(address))
        {
            assert_eq!(theirs, self.theirs(), "{write:?} changed what is someone else's");
        }
        let is_too_long = matches!(write, Write::AddList(list) if list.addresses.len() > crate::plan::LIST_SIZE);
        assert!(!is_too_long || self.router.generation == Oldest, "{write:?} would keep a new pod waiting");
        if cut.is_some() {
            self.excuses.bereft.extend(write.addresses());
            self.excuses.orphans.extend(write.addresses().iter().filter(|_| self.router.records_last));
            self.excuses.guessed.extend(write.addresses().iter().filter(|_| is_guess(write)));
        }
        match (cut, reply.status) {
            (Some(_), _) => Outcome::Failed(Problem::new(Reason::Unreachable, "cut short")),
            (None, ..300) => Outcome::Written,
            (None, _) => Outcome::Failed(Problem::new(Reason::BadReply, "refused")),
        }
    }

    fn has_lookalike(&self, address: Ipv4Addr) -> bool {
        self.router.kernel.lookalikes.iter().any(|(_, it)| *it == address)
    }

    /// A list of ours outlasts a departed pod's rule. Unless that rule is remembered to be gone, a look-alike passes for it.
    pub(super) fn excuse_if_disguised(&mut self, address: Ipv4Addr) {
        let is_hole = self.router.recorded(is_ours).contains(&address) && !self.router.kernel.steers(address);
        if is_hole && self.has_lookalike(address) && !self.router.lists_tables {
            self.excuses.bereft.insert(address);
        }
    }

    fn story(&self, address: Ipv4Addr) -> String {
        let writes = self.writes().into_iter().filter(|write| write.addresses().contains(&address));
        format!(
            "{address} has [{}] after [{}]",
            joined(self.router.kernel.rules_of(address), "; "),
            joined(writes, "; ")
        )
    }

    /// Each packet goes as it did before the step, or as it should.
    fn assert_no_third_way(&self, write: &Write, address: Ipv4Addr, before: [u32; 5], foreign: &BTreeSet<Ipv4Addr>) {
        let Excuses { unread, shared, guessed, .. } = &self.excuses;
        if [unread, shared, guessed, foreign].iter().any(|excused| excused.contains(&address)) {
            return;
        }
        let (after, wanted) = (self.ways(address), self.wanted_ways(address).unwrap_or(before));
        // What our rules no longer take meets the rule of a list that is not ours to take over.
        let is_left_listed =
            self.leaves_upstreams_list() && self.router.recorded(|name| name == UPSTREAMS).contains(&address);
        let falls_through = |probe: usize| is_left_listed && (wanted[probe], after[probe]) == (Table::MAIN.0, 40);
        assert!(
            (0..PROBES.len())
                .all(|probe| [before[probe], wanted[probe]].contains(&after[probe]) || falls_through(probe)),
            "`{write}` sent it from {before:?} to {after:?}, and not to {wanted:?}: {}",
            self.story(address)
        );
    }

    pub(super) fn assert_at_rest(&self) {
        let (kernel, ours) = (&self.router.kernel, self.router.recorded(is_ours));
        let foreign = self.router.recorded(|name| name == THEIRS || name == UPSTREAMS && self.leaves_upstreams_list());
        let wanted = &desired(&self.world).cnf.addresses;
        let is_for_a_range = |rule: &cnf::Rule| rule.destination.is_some() || self.excuses.range_rules.contains(rule);
        let has_other_rules =
            kernel.all().iter().any(|rule| !kernel.steers(rule.source.addr()) || is_for_a_range(rule));
        let with_rules = kernel.all().into_iter().map(|rule| rule.source.addr());
        for address in wanted.keys().copied().chain(with_rules).chain(ours.iter().copied()) {
            let (Some(ways), rules) = (self.wanted_ways(address), Vec::from_iter(kernel.rules_of(address))) else {
                continue;
            };
            let is_plain = ways == [40; 5];
            if self.excuses.bereft.contains(&address) && self.has_lookalike(address) {
                continue;
            } else if foreign.contains(&address) {
                assert!(!is_plain || kernel.steers(address), "no rule: {}", self.story(address));
            } else if self.excuses.shared.contains(&address) {
                assert!(!is_plain || kernel.steers(address), "no rule: {}", self.story(address));
                assert!(
                    wanted.contains_key(&address) || !kernel.steers(address) || self.excuses.orphans.contains(&address)
                );
            } else if wanted.contains_key(&address) {
                assert_eq!(self.ways(address), ways, "{}", self.story(address));
                assert!(rules.is_empty() || ours.contains(&address), "{address} has no record");
                let is_tidy = matches!(kernel.priorities(address)[..], [0..220]) && rules.len() == 1;
                // Upstream's list must stay while its deletion would take another address's rule for a range.
                let awaits_takeover =
                    has_other_rules && self.router.recorded(|name| name == UPSTREAMS).contains(&address);
                assert!(
                    !is_plain || is_tidy || awaits_takeover || self.router.generation == Oldest,
                    "{}",
                    self.story(address)
                );
            } else {
                assert!(
                    rules.is_empty() || self.excuses.orphans.contains(&address),
                    "rules outlived their pod: {}",
                    self.story(address)
                );
            }
        }
    }
}

fn is_guess(write: &Write) -> bool {
    matches!(write, Write::AddRange(pin) | Write::DeleteRange(pin) if pin.is_guess)
}

//! Turns a reading into the observed state: what is ours, what is upstream's to take over, and what is other people's.
//!
//! The kernel does not say whose a rule is, and its listing may not show tables. So each rule is matched to a record.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    sync::Arc,
};

use ipnet::Ipv4Net;

use super::{memory::Memory, observed::Observed, plain::PIN_PRIORITY};
use crate::model::{
    Generation, List, Naming, NotAdopted, OtherRule, Pin, Pinned, PlainRule, Reading, Record, RecordKind, Rule, Slot,
    Table, Write,
};

const MOST_OTHERS: usize = 300;

/// What the applications on a CNF make of a list that is not ours.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Takeover {
    /// No application has its name.
    None,
    /// An application has its name, but may not touch all of its addresses.
    Denied,
    Allowed,
    /// Its application is being deleted, so it goes even if someone is still writing it.
    Forced,
}

/// The state of one pass over a reading.
struct Sorter<'a> {
    before: &'a Observed,
    memory: &'a mut Memory,
    observed: Observed,
    /// The name of a list that is not ours, for each address in one.
    foreign_lists: BTreeMap<Ipv4Addr, Arc<str>>,
    /// Other people's single-rule records that no rule has been matched to yet, by source and destination.
    unmatched: BTreeMap<(Ipv4Net, Ipv4Net), Vec<Record>>,
    /// The rules that look plain. One comes twice if the other of the two is for another table.
    plain: Vec<PlainRule>,
    /// The places in which the kernel has a rule that a claim of ours has missed.
    missed: BTreeMap<Slot, BTreeSet<Table>>,
}

/// `unsettled` is a write that has failed since the reading before.
pub fn interpret(
    reading: Reading,
    before: &Observed,
    unsettled: Option<Write>,
    memory: &mut Memory,
    takeover: impl Fn(&List) -> Takeover,
) -> Observed {
    let mut sorter = Sorter {
        before,
        memory,
        observed: Observed::new(&reading),
        foreign_lists: BTreeMap::new(),
        unmatched: BTreeMap::new(),
        plain: Vec::new(),
        missed: BTreeMap::new(),
    };
    let can_delete_lists =
        reading.generation == Generation::Uci || (reading.lists.len() == 1 && !reading.lists_are_garbled);
    sorter.sort_lists(reading.lists, can_delete_lists, takeover);
    sorter.sort_records(reading.records);
    sorter.sort_rules(reading.rules);
    sorter.sort_plain_rules();
    sorter.memory.missed = std::mem::take(&mut sorter.missed);
    sorter.set_doubtful_slots_aside();
    sorter.remember_our_rules(unsettled);
    sorter.observed.repack();
    sorter.observed
}

fn looks_plain(rule: &Rule) -> bool {
    rule.address().is_some() && !rule.has_destination() && rule.may_use(Table::WAN)
}

impl Sorter<'_> {
    fn sort_lists(&mut self, lists: Vec<List>, can_delete_lists: bool, takeover: impl Fn(&List) -> Takeover) {
        let adopting = std::mem::take(&mut self.memory.adopting);
        self.memory.not_adopted.clear();
        for list in lists {
            let is_ours = list.name.is_ours();
            let takeover = if is_ours || adopting.contains(&list) { Takeover::Forced } else { takeover(&list) };
            let refusal = match takeover {
                Takeover::None => None,
                Takeover::Denied => Some(NotAdopted::Denied),
                _ if !can_delete_lists => Some(NotAdopted::SharedStore),
                Takeover::Allowed if self.memory.adopted.contains(&list.name) => Some(NotAdopted::Contested),
                Takeover::Allowed | Takeover::Forced => {
                    if !is_ours {
                        self.memory.adopting.push(list.clone());
                    }
                    self.observed.insert_list(list);
                    continue;
                }
            };
            if let Some(refusal) = refusal {
                self.memory.not_adopted.push((list.name.as_str().to_owned(), refusal));
            }
            self.observed.has_foreign_lists = true;
            self.observed.has_stranded_list |= is_ours;
            let name = Arc::<str>::from(list.name.as_str());
            self.foreign_lists.extend(list.addresses.iter().map(|&address| (address, name.clone())));
            self.observed.foreign.extend(list.addresses);
        }
    }

    fn sort_records(&mut self, records: Vec<Record>) {
        let mut whole = Vec::new();
        for record in records {
            match RecordKind::of(&record) {
                RecordKind::Ours(pin) => whole.push(pin),
                RecordKind::Torn(pin) => {
                    self.observed.torn.insert(pin);
                }
                RecordKind::Nameless => {}
                RecordKind::Others => self.note_others_record(record),
            }
        }
        // A whole record that shares its name with a torn one cannot be deleted either.
        for pin in whole {
            if !self.observed.torn.contains(&pin) {
                self.observed.insert_record(pin);
            }
        }
    }

    fn note_others_record(&mut self, record: Record) {
        if looks_plain(&record.rule) {
            self.observed.foreign.insert(record.rule.source.addr());
        }
        if record.rule.priority > 0 {
            self.note_exception(record.rule.priority);
        }
        self.unmatched.entry((record.rule.source, record.rule.destination)).or_default().push(record);
    }

    fn note_exception(&mut self, priority: u32) {
        if priority < PIN_PRIORITY {
            self.observed.exception = self.observed.exception.max(Some(priority));
        }
    }

    fn sort_rules(&mut self, rules: Vec<Rule>) {
        let mut in_slots = BTreeMap::<Slot, Vec<Rule>>::new();
        // The first rule is the kernel's own, for local addresses.
        for mut rule in rules.into_iter().skip(1) {
            let record = self.take_others_record(&rule);
            if let Some(record) = &record {
                rule.table = record.rule.table;
                self.note_exception(rule.priority);
            }
            // An earlier release could steer the replica's own address. Its rules are sorted until that is undone.
            let is_own = |address| self.memory.is_own_address(address) && !self.observed.is_recorded(address);
            if rule.address().is_some_and(is_own) {
                self.observed.has_own_rule = true;
                self.observed.occupy(rule.priority);
            } else if let Some(slot) = Slot::of(&rule).filter(|_| record.is_none()) {
                in_slots.entry(slot).or_default().push(rule);
            } else {
                self.sort_rule_outside_slots(rule, record.as_ref().map(|record| &*record.name));
            }
        }
        for (slot, mut rules) in in_slots {
            if let Some(plain) = self.take_plain_rule(slot, &mut rules) {
                self.sort_rule_outside_slots(plain, None);
            }
            if !rules.is_empty() {
                self.fill_slot(slot, &rules);
            }
        }
    }

    /// A record with no priority could be that of any rule of its address, so it never explains away a plain rule.
    fn take_others_record(&mut self, rule: &Rule) -> Option<Record> {
        let explains = |record: &Record| {
            record.rule.explains(rule) && (record.rule.priority > 0 || !looks_plain(rule) || looks_plain(&record.rule))
        };
        let records = self.unmatched.get_mut(&(rule.source, rule.destination))?;
        // Of two that differ only in their table, take the one whose rule a DELETE of ours could remove.
        let at_risk = records.iter().position(|record| explains(record) && record.rule.may_use(Table::WAN));
        Some(records.remove(at_risk.or_else(|| records.iter().position(explains))?))
    }

    /// `record` is the name of someone else's single-rule record that explains the rule.
    fn sort_rule_outside_slots(&mut self, rule: Rule, record: Option<&str>) {
        let address = rule.source.addr();
        let is_for_one_address = rule.source.prefix_len() == 32;
        let list = self.foreign_lists.get(&address).filter(|_| is_for_one_address).cloned();
        let record = record.or(list.as_deref());
        if looks_plain(&rule) {
            self.plain.push(PlainRule { address, priority: rule.priority });
            if record.is_some() {
                self.report(Rule { table: Some(Table::WAN), ..rule }, record);
            }
            return;
        }
        self.observed.occupy(rule.priority);
        if is_for_one_address {
            self.observed.at_risk.entry(address).or_default().push(rule);
        }
        if rule.priority < Rule::MAIN_PRIORITY {
            self.report(rule, record);
        }
    }

    fn report(&mut self, rule: Rule, record: Option<&str>) {
        if self.observed.others_to_report.len() < MOST_OTHERS {
            self.observed.others_to_report.push(OtherRule { record: record.map(Into::into), rule });
        }
    }

    /// Someone else's list can put a plain rule in the slot of the range `0.0.0.0/0`. Our own lists never do.
    fn take_plain_rule(&mut self, slot: Slot, rules: &mut Vec<Rule>) -> Option<Rule> {
        let position = rules.iter().position(looks_plain)?;
        let observed = &self.observed;
        let has_plain_record = observed.pins(slot.address).contains(&slot.priority)
            || observed.lists_naming(slot.address).into_iter().any(|id| !observed.list(id).name.is_ours())
            || observed.is_foreign(slot.address);
        let has_range_rule = observed.slots.contains_key(&slot) || self.table_before(slot).is_some();
        if !has_plain_record {
            return None;
        }
        if rules.len() > 1 {
            // The kernel holds no rule twice, so the rest are for other tables.
            self.memory.missed.entry(slot).or_default().insert(Table::WAN);
        } else if has_range_rule || self.memory.has_missed(slot, Table::WAN) {
            return None;
        }
        Some(rules.remove(position))
    }

    fn table_before(&self, slot: Slot) -> Option<Table> {
        self.before.slots.get(&slot)?.table
    }

    /// Works out the table of the slot's rule, from its record, from the listing, or from what was known before.
    fn fill_slot(&mut self, slot: Slot, rules: &[Rule]) {
        let table_before = self.table_before(slot);
        let mut missed = self.memory.missed.remove(&slot).unwrap_or_default();
        let content = self.observed.slots.entry(slot).or_default();
        let recorded: BTreeSet<_> = content.records.iter().map(|pin| pin.target.table()).collect();
        if rules.len() > recorded.len() {
            missed.extend(&recorded);
        }
        let is_trusted = content.records.iter().all(|pin| pin.naming != Naming::Guess) && recorded.len() == 1;
        let table = match (rules, recorded.first()) {
            ([rule], None) => rule.table.or(table_before),
            ([rule], Some(&table)) if is_trusted && rule.may_use(table) => Some(table),
            _ => None,
        };
        content.has_rule = true;
        content.table = table.filter(|table| *table != Table::OTHER && !missed.contains(table));
        content.likely_table = self.before.slots.get(&slot).and_then(|content| content.likely_table);
        for _ in rules {
            self.observed.occupy(slot.priority);
        }
        if !missed.is_empty() {
            self.missed.insert(slot, missed);
        }
    }

    /// Of two rules that look plain and are at one priority, one is for another table. It stays when ours is deleted.
    fn sort_plain_rules(&mut self) {
        let mut rules = std::mem::take(&mut self.plain);
        rules.sort_unstable();
        for copies in rules.chunk_by(PlainRule::eq) {
            let PlainRule { address, priority } = copies[0];
            let place = Slot { address, priority, destination: Ipv4Net::default() };
            let has_other_table = copies.len() > 1 || self.memory.has_missed(place, Table::WAN);
            if has_other_table {
                self.missed.entry(place).or_default().insert(Table::WAN);
                self.observed.occupy(priority);
                self.note_doubtful(place, Some(Table::OTHER));
            }
            if copies.len() > 1 || !has_other_table {
                self.observed.insert_rule(copies[0]);
            }
        }
    }

    /// A rule of unknown table that cannot be claimed, or has had its try, is from now on treated as someone else's.
    fn set_doubtful_slots_aside(&mut self) {
        let slots = self.observed.slots.iter();
        let unclaimed = slots.filter(|(_, content)| content.has_rule_of_unknown_table() && content.records.is_empty());
        let is_doubtful =
            |&slot: &Slot| self.memory.table_to_claim(slot, Table::WAN).is_none() || self.observed.is_shared(slot);
        let doubtful: Vec<_> = unclaimed.map(|(&slot, _)| slot).filter(is_doubtful).collect();
        for slot in doubtful {
            self.observed.slots.remove(&slot);
            self.note_doubtful(slot, self.memory.has_missed(slot, Table::WAN).then_some(Table::OTHER));
        }
    }

    fn note_doubtful(&mut self, Slot { address, priority, destination }: Slot, table: Option<Table>) {
        let rule = Rule { priority, source: address.into(), destination, table: None, is_conditional: false };
        self.observed.at_risk.entry(address).or_default().push(Rule { table, ..rule });
        let first = self.observed.doubtful.entry(address).or_insert(rule);
        *first = rule.min(*first);
    }

    /// Brings up to date the addresses whose rules with no record are ours to claim.
    fn remember_our_rules(&mut self, unsettled: Option<Write>) {
        let (before, observed) = (self.before, &mut self.observed);
        let mut ours = std::mem::take(&mut self.memory.ours);
        ours.retain(|&address| observed.has_unrecorded_rule(address));
        let mut last = None;
        for address in before.addresses().filter(|&address| last.replace(address) != Some(address)) {
            if observed.has_unrecorded_rule(address) && before.is_recorded(address) {
                ours.insert(address);
            }
        }
        // The name of a torn record, or of a pin whose POST failed, still says which rule it may have made.
        let failed = unsettled.and_then(|write| if let Write::AddPin(pin) = write { Some(pin) } else { None });
        let named: Vec<Pin> = failed.into_iter().chain(observed.torn.iter().copied()).collect();
        for pin in named {
            match pin.target {
                Pinned::Plain(rule) if observed.taken_by(rule).is_some() && !observed.steers(rule.address) => {
                    ours.insert(rule.address);
                }
                Pinned::Plain(_) => {}
                Pinned::Range(slot, table) => {
                    if let Some(content) = observed.slots.get_mut(&slot).filter(|content| content.records.is_empty()) {
                        content.likely_table.get_or_insert(table);
                        ours.insert(slot.address);
                    }
                }
            }
        }
        self.memory.ours = ours;
    }
}

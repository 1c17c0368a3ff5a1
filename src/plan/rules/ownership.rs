//! Sorts a reading into what is ours, what is upstream's to take over, and what is other people's.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use ipnet::Ipv4Net;

use super::{memory::Memory, observed::Observed, plain::HOME};
use crate::model::{Generation, List, NotAdopted, OtherRule, Pin, RangePin, Reading, Record, Rule, Slot, Table};

const MOST_OTHERS: usize = 300;

/// What the applications on a CNF make of a list that is not ours.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Claim {
    /// No application has its name.
    None,
    /// An application has its name, but may not touch all of its addresses.
    Denied,
    TakeOver,
    /// Its application is being deleted, so it goes even if someone is still writing it.
    Remove,
}

/// Other people's single-rule records that no rule has been matched to yet, by source and destination.
type Unmatched = BTreeMap<(Ipv4Net, Ipv4Net), Vec<Record>>;

fn is_plain(rule: &Rule) -> bool {
    rule.address().is_some() && !rule.has_destination() && rule.may_use(Table::WAN)
}

fn report(observed: &mut Observed, record: Option<&str>, rule: Rule) {
    if observed.others.len() < MOST_OTHERS {
        observed.others.push(OtherRule { record: record.map(Into::into), rule });
    }
}

fn note_exception(observed: &mut Observed, priority: u32) {
    observed.exception = observed.exception.max(Some(priority).filter(|&priority| priority < HOME));
}

/// Files ours, and returns the rest.
fn sort_records(records: Vec<Record>, observed: &mut Observed) -> Unmatched {
    let mut unmatched = Unmatched::new();
    for record in records {
        if let Some(pin) = Pin::of(&record) {
            observed.insert_pin(pin);
        } else if let Some(pin) = RangePin::of(&record) {
            let records = &mut observed.slots.entry(pin.slot).or_default().records;
            records.extend((!records.contains(&pin)).then_some(pin));
        } else {
            observed.foreign.extend(record.rule.address().filter(|_| is_plain(&record.rule)));
            if record.rule.priority > 0 {
                note_exception(observed, record.rule.priority);
            }
            unmatched.entry((record.rule.source, record.rule.destination)).or_default().push(record);
        }
    }
    unmatched
}

/// A record with no priority could be that of any rule of its address, so it never explains away one that looks plain.
fn take_record(unmatched: &mut Unmatched, rule: &Rule) -> Option<Record> {
    let explains =
        |it: &Record| it.rule.explains(rule) && (it.rule.priority > 0 || !is_plain(rule) || is_plain(&it.rule));
    let records = unmatched.get_mut(&(rule.source, rule.destination))?;
    // Of two that differ only in their table, take the one whose rule a DELETE of ours could remove.
    let at_risk = records.iter().position(|it| explains(it) && it.rule.may_use(Table::WAN));
    Some(records.remove(at_risk.or_else(|| records.iter().position(explains))?))
}

impl Memory {
    pub fn interpret(
        &mut self,
        reading: Reading,
        own_address: IpAddr,
        believed: &Observed,
        claim: impl Fn(&List) -> Claim,
    ) -> Observed {
        let mut observed = Observed::new(reading.generation);
        let is_safe_to_delete =
            reading.generation == Generation::Uci || (reading.lists.len() == 1 && !reading.lists_are_garbled);
        let foreign_lists = self.sort_lists(reading.lists, is_safe_to_delete, &mut observed, claim);
        let mut unmatched = sort_records(reading.records, &mut observed);
        let (mut plain, mut in_slots) = (Vec::new(), BTreeMap::<Slot, Vec<Rule>>::new());
        // The first rule is the kernel's own, for local addresses.
        for mut rule in reading.rules.into_iter().skip(1) {
            let record = take_record(&mut unmatched, &rule);
            if let Some(record) = &record {
                rule.table = record.rule.table;
                note_exception(&mut observed, rule.priority);
            }
            if rule.address().map(IpAddr::V4) == Some(own_address) {
                observed.has_own_rule = true;
                observed.occupy(rule.priority);
            } else if let Some(slot) = Slot::of(&rule).filter(|_| record.is_none()) {
                in_slots.entry(slot).or_default().push(rule);
            } else {
                let name = record.as_ref().map(|record| &*record.name);
                Self::file(&mut observed, &mut plain, name.or_else(|| Some(foreign_lists.get(&rule.source)?)), rule);
            }
        }
        self.ruled_out.retain(|slot, _| in_slots.contains_key(slot));
        for (slot, rules) in in_slots {
            let name = foreign_lists.get(&Ipv4Net::from(slot.address)).map(|name| &**name);
            for rule in self.fill_slot(slot, rules, believed, &mut observed) {
                Self::file(&mut observed, &mut plain, name, rule);
            }
        }
        self.sort_plain_rules(plain, &mut observed);
        observed.repack();
        let before = std::mem::take(&mut self.ours);
        self.own(before.into_iter().chain(believed.addresses().filter(|&it| believed.is_recorded(it))), &observed);
        let surviving = std::mem::take(&mut self.cleared).into_iter().filter_map(|rule| observed.taken_by(rule));
        self.survivors.extend(surviving.map(|rule| rule.address));
        self.survivors.retain(|&address| observed.has_rule(address));
        observed
    }

    /// Files a rule that is in no slot of ours.
    fn file(observed: &mut Observed, plain: &mut Vec<Pin>, record: Option<&str>, rule: Rule) {
        let address = rule.address().filter(|_| is_plain(&rule));
        match address {
            Some(address) => plain.push(Pin { address, priority: rule.priority }),
            None => observed.occupy(rule.priority),
        }
        if address.is_none() && rule.source.prefix_len() == 32 {
            observed.theirs.entry(rule.source.addr()).or_default().push(rule);
        }
        match address {
            Some(_) if record.is_some() => report(observed, record, Rule { table: Some(Table::WAN), ..rule }),
            None if rule.priority < Rule::MAIN_PRIORITY => report(observed, record, rule),
            _ => {}
        }
    }

    /// Returns the rules there that are not the slot's. Someone else's list can put a plain rule where the widest
    /// range's slots are. Ours do not, and may name an address long after its plain rule has gone.
    fn fill_slot(&self, slot: Slot, mut rules: Vec<Rule>, believed: &Observed, observed: &mut Observed) -> Vec<Rule> {
        let records = observed.slots.get(&slot).map(|content| content.records.clone()).unwrap_or_default();
        let remembered = believed.slots.get(&slot).and_then(|content| content.table);
        let is_ours = !records.is_empty() || remembered.is_some();
        let may_be_plain = observed.pins(slot.address).contains(&slot.priority)
            || observed.lists_naming(slot.address).into_iter().any(|id| !observed.list(id).name.is_ours())
            || observed.is_foreign(slot.address);
        let mut rest = Vec::new();
        // The kernel holds no rule twice, so of several that look plain only one is.
        if may_be_plain && (!is_ours || rules.len() > 1) {
            rest.extend(rules.extract_if(.., |rule| is_plain(rule)).next());
        }
        let table = match (rules.as_slice(), records.as_slice()) {
            ([], _) => return rest,
            (_, []) if self.has_given_up(slot) => return [rest, rules].concat(),
            ([rule], []) if !self.ruled_out.contains_key(&slot) => rule.table.or(remembered),
            ([rule], [record]) if !record.is_guess && rule.may_use(record.table) => Some(record.table),
            _ => None,
        };
        let content = observed.slots.entry(slot).or_default();
        (content.has_rule, content.table) = (true, table.filter(|table| table.0 > 0));
        observed.occupy(slot.priority);
        rest
    }

    /// Returns the name of a list that is not ours for each address in one.
    fn sort_lists(
        &mut self,
        lists: Vec<List>,
        is_safe_to_delete: bool,
        observed: &mut Observed,
        claim: impl Fn(&List) -> Claim,
    ) -> BTreeMap<Ipv4Net, Arc<str>> {
        let (adopting, mut names) = (std::mem::take(&mut self.adopting), BTreeMap::new());
        self.not_adopted.clear();
        for list in lists {
            let claim = if list.name.is_ours() || adopting.contains(&list) { Claim::Remove } else { claim(&list) };
            let refusal = match claim {
                Claim::None => None,
                Claim::Denied => Some(NotAdopted::Denied),
                _ if !is_safe_to_delete => Some(NotAdopted::SharedStore),
                Claim::TakeOver if self.adopted.contains(&list.name) => Some(NotAdopted::Contested),
                Claim::TakeOver | Claim::Remove => {
                    self.adopting.extend((!list.name.is_ours()).then(|| list.clone()));
                    observed.insert_list(list);
                    continue;
                }
            };
            self.not_adopted.extend(refusal.map(|refusal| (list.name.as_str().to_owned(), refusal)));
            observed.has_foreign_lists = true;
            observed.has_stranded_list |= list.name.is_ours();
            let name = Arc::<str>::from(list.name.as_str());
            names.extend(list.addresses.iter().map(|&address| (address.into(), name.clone())));
            observed.foreign.extend(list.addresses);
        }
        names
    }

    fn sort_plain_rules(&mut self, mut rules: Vec<Pin>, observed: &mut Observed) {
        let immovable: BTreeSet<_> = std::mem::take(&mut self.immovable);
        rules.sort_unstable();
        for copies in rules.chunk_by(Pin::eq) {
            let rule = copies[0];
            let is_immovable = copies.len() > 1 || immovable.contains(&rule);
            if is_immovable {
                self.immovable.insert(rule);
                observed.occupy(rule.priority);
            }
            if copies.len() > 1 || !is_immovable {
                observed.insert_rule(rule);
            }
        }
    }
}

//! Who owns what, where one reading of a replica cannot tell. Losing this memory never costs a running pod its rule.

use std::{collections::BTreeSet, net::Ipv4Addr};

use super::{Generation, List, ListName, Rule, Snapshot, Write, held::Held};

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    Denied,
    /// We took it over once, and it came back.
    Contested,
    /// Deleting it would corrupt the file store.
    SharedStore,
}

#[derive(Default)]
pub struct Memory {
    /// Addresses that were members' or that a record or a write of ours named, and that may have a rule with no record.
    ours: BTreeSet<Ipv4Addr>,
    /// Addresses whose last rule was removed since the last reading.
    cleared: BTreeSet<Ipv4Addr>,
    /// Addresses that had a rule all the same. It may be for another table, which shows once it is claimed.
    survivors: BTreeSet<Ipv4Addr>,
    /// Rules that look like ours and are not: the kernel showed them twice.
    immovable: BTreeSet<Rule>,
    /// Takeovers under way. They finish even if a member leaves meanwhile.
    adopting: Vec<List>,
    adopted: BTreeSet<ListName>,
    pub refused: Vec<(String, Refusal)>,
}

impl Memory {
    pub fn was_ours(&self, address: Ipv4Addr) -> bool {
        self.ours.contains(&address)
    }

    pub fn immovable(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.immovable.iter().map(|rule| rule.address)
    }

    pub fn is_survivor(&self, address: Ipv4Addr) -> bool {
        self.survivors.contains(&address)
    }

    pub fn own(&mut self, addresses: impl Iterator<Item = Ipv4Addr>, held: &Held) {
        self.ours.extend(addresses.filter(|&it| held.has_rule(it) && !held.is_recorded(it) && !held.is_foreign(it)));
    }

    pub fn begin(&mut self, write: &Write) {
        self.ours.extend(write.addresses());
        write.addresses().iter().for_each(|address| _ = self.cleared.remove(address));
    }

    pub fn confirm(&mut self, write: &Write, after: &Held) {
        for &address in write.addresses().iter().filter(|&&address| after.is_recorded(address)) {
            self.ours.remove(&address);
        }
        self.cleared.extend(write.addresses().iter().filter(|&&address| !after.has_rule(address)));
        if let Write::DeleteList(list) = write
            && !list.name.is_ours()
        {
            self.adopting.retain(|adopting| adopting.name != list.name);
            self.adopted.insert(list.name.clone());
        }
    }

    /// Call after `interpret`. Returns how many addresses have a rule that was believed removed.
    pub fn find_survivors(&mut self, held: &Held) -> usize {
        let mut found = std::mem::take(&mut self.cleared);
        found.retain(|&address| held.has_rule(address));
        self.survivors.retain(|&address| held.has_rule(address));
        self.survivors.extend(&found);
        found.len()
    }

    pub fn interpret(&mut self, snapshot: Snapshot, believed: &Held, claim: impl Fn(&List) -> Claim) -> Held {
        let mut held = Held::new(snapshot.generation, snapshot.floor);
        let safe_to_delete =
            snapshot.generation == Generation::Uci || (snapshot.lists.len() == 1 && !snapshot.lists_are_garbled);
        self.sort_lists(snapshot.lists, safe_to_delete, &mut held, claim);
        self.sort_rules(snapshot.rules, &mut held);
        held.insert_foreign(snapshot.foreign);
        for pin in snapshot.pins {
            held.insert_pin(pin);
        }
        held.repack();
        let before = std::mem::take(&mut self.ours);
        self.own(before.into_iter().chain(believed.recorded_addresses()), &held);
        held
    }

    fn sort_lists(&mut self, lists: Vec<List>, safe_to_delete: bool, held: &mut Held, claim: impl Fn(&List) -> Claim) {
        let adopting = std::mem::take(&mut self.adopting);
        self.refused.clear();
        for list in lists {
            let claim = match list.name.is_ours() || adopting.contains(&list) {
                true => Claim::Remove,
                false => claim(&list),
            };
            let refusal = match claim {
                Claim::None => None,
                Claim::Denied => Some(Refusal::Denied),
                _ if !safe_to_delete => Some(Refusal::SharedStore),
                Claim::TakeOver if self.adopted.contains(&list.name) => Some(Refusal::Contested),
                Claim::TakeOver | Claim::Remove => {
                    self.adopting.extend((!list.name.is_ours()).then(|| list.clone()));
                    held.insert_list(list);
                    continue;
                }
            };
            self.refused.extend(refusal.map(|refusal| (list.name.as_str().to_owned(), refusal)));
            held.has_foreign_lists = true;
            held.has_stranded_list |= list.name.is_ours();
            held.insert_foreign(list.addresses);
        }
    }

    fn sort_rules(&mut self, mut rules: Vec<Rule>, held: &mut Held) {
        let immovable = std::mem::take(&mut self.immovable);
        rules.sort_unstable();
        for copies in rules.chunk_by(Rule::eq) {
            let rule = copies[0];
            let is_immovable = copies.len() > 1 || immovable.contains(&rule);
            if is_immovable {
                self.immovable.insert(rule);
                held.occupy(rule.priority);
            }
            if copies.len() > 1 || !is_immovable {
                held.insert_rule(rule);
            }
        }
    }
}

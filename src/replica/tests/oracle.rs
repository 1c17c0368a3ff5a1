//! The tests' own account of the cluster, and of the way that each packet should take. It uses none of the product.

use std::{cmp::Reverse, collections::BTreeMap, net::Ipv4Addr};

use ipnet::Ipv4Net;
use lab::{cnf::Kernel, ip};
use serde_json::Value;

/// The tests' ranges cut the world into parts, and each part has at least one of these.
const PROBES: [[u8; 4]; 7] =
    [[10, 1, 1, 1], [10, 2, 0, 1], [40, 0, 0, 1], [100, 0, 0, 1], [150, 0, 0, 1], [192, 168, 0, 1], [203, 0, 113, 1]];
const ALLOWED_TABLES: [u32; 2] = [40, 2];

/// For each probe, the table of the first rule of the address that applies. With none, the CNF's own rules decide.
pub type Ways = [Option<u32>; PROBES.len()];
pub const UNSTEERED: Ways = [None; PROBES.len()];
pub const PLAIN: Ways = [Some(40); PROBES.len()];

pub fn ways_in(kernel: &Kernel, address: Ipv4Addr) -> Ways {
    let rules = Vec::from_iter(kernel.rules_of(address));
    PROBES.map(|probe| rules.iter().find(|rule| rule.applies_to(address, probe.into())).map(|rule| rule.table))
}

#[derive(Clone)]
struct Traffic {
    destinations: Vec<Ipv4Net>,
    excluded: Vec<Ipv4Net>,
    table: u32,
}

impl Traffic {
    fn of(fields: &Value) -> Self {
        let ranges = |name| serde_json::from_value::<Vec<Ipv4Net>>(fields[name].clone()).ok();
        Self {
            destinations: ranges("destinations").unwrap_or(vec![Ipv4Net::default()]),
            excluded: ranges("excludedDestinations").unwrap_or_default(),
            table: fields["routingTable"].as_u64().unwrap_or(40) as u32,
        }
    }

    fn is_accepted(&self) -> bool {
        let is_all_excluded = |range| self.excluded.iter().any(|excluded: &Ipv4Net| excluded.contains(range));
        ALLOWED_TABLES.contains(&self.table) && !self.destinations.iter().all(is_all_excluded)
    }

    /// The prefix length of the narrowest range by which it steers the destination.
    fn claim_on(&self, destination: Ipv4Addr) -> Option<u8> {
        let narrowest =
            |ranges: &[Ipv4Net]| ranges.iter().filter(|it| it.contains(&destination)).map(Ipv4Net::prefix_len).max();
        narrowest(&self.destinations).filter(|_| narrowest(&self.excluded).is_none())
    }
}

pub struct Application {
    pub fields: Value,
    /// What it asked for in the last spec that was accepted.
    accepted: Option<Traffic>,
    pub is_refused: bool,
}

/// What is wanted for one address.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    /// By all of its applications, with the last accepted spec of a refused one.
    pub ways: Ways,
    /// By those that are not refused.
    pub of_sound: Ways,
    /// Whether a refused application selects it, so that its rules must stay.
    pub is_kept: bool,
}

impl Wanted {
    /// Whether each packet goes as it did before, or as it should.
    pub fn allows(&self, before: Ways, after: Ways) -> bool {
        let has_sound_application = self.of_sound != UNSTEERED;
        (0..PROBES.len()).all(|probe| {
            let is_right = after[probe] == self.ways[probe] && (has_sound_application || !self.is_kept);
            // A restart forgets what a refused application asked for, so the others get what no rule decides yet.
            let fills_a_gap = self.is_kept && before[probe].is_none() && after[probe] == self.of_sound[probe];
            after[probe] == before[probe] || is_right || fills_a_gap
        })
    }

    /// Whether the address may be called steered.
    pub fn is_met_by(&self, ways: Ways) -> bool {
        if !self.is_kept {
            return ways == self.ways;
        }
        (0..PROBES.len()).all(|probe| self.of_sound[probe].is_none() || ways[probe].is_some())
    }
}

#[derive(Default)]
pub struct Oracle {
    /// They are all of one age, so the first by name counts as the older.
    pub applications: BTreeMap<String, Application>,
    /// The applications that select the pod at each address.
    pub pods: BTreeMap<Ipv4Addr, (u32, Vec<String>)>,
}

impl Oracle {
    pub fn set_application(&mut self, name: &str, fields: &Value) {
        let traffic = Traffic::of(fields);
        let is_refused = !traffic.is_accepted();
        let before = self.applications.remove(name).and_then(|before| before.accepted);
        let accepted = if is_refused { before } else { Some(traffic) };
        self.applications.insert(name.into(), Application { fields: fields.clone(), accepted, is_refused });
    }

    /// With no application, the pod is gone.
    pub fn set_pod(&mut self, n: u32, applications: &[&str]) {
        self.pods.remove(&ip(n));
        if !applications.is_empty() {
            self.pods.insert(ip(n), (n, applications.iter().map(|&name| name.into()).collect()));
        }
    }

    pub fn wanted(&self, address: Ipv4Addr) -> Wanted {
        let selecting = || self.selecting(address);
        let ways = |with_refused: bool| {
            PROBES.map(|probe| {
                let counted = selecting().filter(|(_, application)| with_refused || !application.is_refused);
                let claims = counted.filter_map(|(name, application)| {
                    let traffic = application.accepted.as_ref()?;
                    Some((traffic.claim_on(probe.into())?, Reverse(name), traffic.table))
                });
                claims.max().map(|(.., table)| table)
            })
        };
        Wanted { ways: ways(true), of_sound: ways(false), is_kept: selecting().any(|(_, it)| it.is_refused) }
    }

    /// A lists-only CNF gives a plain rule for an application that asks for one, and leaves other members as they are.
    pub fn wanted_of_one_list(&self, address: Ipv4Addr) -> Option<Ways> {
        let is_plain =
            |it: &Traffic| it.table == 40 && it.excluded.is_empty() && it.destinations.contains(&Ipv4Net::default());
        let asks_for_plain = self.selecting(address).any(|(_, it)| !it.is_refused && it.accepted.iter().any(is_plain));
        if self.pods.contains_key(&address) { asks_for_plain.then_some(PLAIN) } else { Some(UNSTEERED) }
    }

    fn selecting(&self, address: Ipv4Addr) -> impl Iterator<Item = (&String, &Application)> {
        let names = self.pods.get(&address).into_iter().flat_map(|(_, names)| names);
        names.filter_map(|name| self.applications.get_key_value(name))
    }
}

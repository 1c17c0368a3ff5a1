//! The routes that table 40 should hold, given what is declared and what other people have there.
//!
//! A device that goes down takes its routes with it, and the CNF's API can make no route of a lower rank to stand behind
//! them. So a range is written as its two halves by the real device, with the whole range as a dead end behind them.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::Ipv4Net;

use super::observed::Observed;
use crate::model::{DeclaredRoutes, NextHop, Route, Uplink, halves};

/// One route of ours.
pub struct Part {
    pub route: Route,
    /// The declared destination that it is for. Nothing, if it is only kept as it was found.
    pub serves: Option<Ipv4Net>,
}

#[derive(Default)]
pub struct Layout {
    /// By destination, since a table holds one route for each.
    pub parts: BTreeMap<Ipv4Net, Part>,
    /// The declared destinations that someone else has, each with their route in words. We write nothing for these.
    pub taken: BTreeMap<Ipv4Net, String>,
    /// The declared destinations that are ours, but where someone else has a half or an idle record.
    pub shared: BTreeMap<Ipv4Net, String>,
}

impl Layout {
    /// `kept` are routes of ours whose declaration is not known, and that stay wherever nothing else is wanted.
    pub fn new(declared: &DeclaredRoutes, kept: &BTreeSet<Route>, observed: &Observed) -> Self {
        let mut layout = Self::default();
        // Widest first, since one range's half can be another's whole, and the narrower declaration then has the place.
        let mut declarations = Vec::from_iter(&declared.by_destination);
        declarations.sort_by_key(|(range, _)| range.prefix_len());
        for (&range, declaration) in declarations {
            match observed.rival_at(range) {
                Some(rival) if !observed.holds_ours_at(range) && !observed.was_first_at(range) => {
                    layout.taken.insert(range, rival);
                }
                rival => {
                    layout.shared.extend(rival.map(|rival| (range, rival)));
                    layout.add(range, &declaration.uplink);
                }
            }
        }
        // Someone else's half is narrower than the declared range, and would win against a plain route too.
        let is_half = |slot: &Ipv4Net, part: &Part| part.serves != Some(*slot);
        for (slot, part) in
            layout.parts.extract_if(.., |slot, it| is_half(slot, it) && observed.rival_at(*slot).is_some())
        {
            layout.shared.extend(part.serves.zip(observed.rival_at(slot)));
        }
        for route in kept.iter().filter(|route| observed.rival_at(route.destination).is_none()) {
            layout.parts.entry(route.destination).or_insert_with(|| Part { route: route.clone(), serves: None });
        }
        layout
    }

    fn add(&mut self, range: Ipv4Net, uplink: &Uplink) {
        let has_halves = range.prefix_len() < 32;
        // Where the range is a wider one's half, that half stays behind it, to be fallen through to.
        let is_split = has_halves && (uplink.drops_when_down || self.parts.contains_key(&range));
        let mut put = |route: Route| self.parts.insert(route.destination, Part { route, serves: Some(range) });
        if !is_split {
            put(uplink.next_hop.to(range));
            return;
        }
        for half in halves(range) {
            put(uplink.next_hop.to(half));
        }
        if uplink.drops_when_down {
            put(NextHop::DEAD_END.to(range));
        }
    }

    pub fn wants(&self, route: &Route) -> bool {
        self.parts.get(&route.destination).is_some_and(|part| part.route == *route)
    }
}

/// Every route that could stand for a declaration, present or leaving. One of these that has no record is ours.
pub fn recognisable(declared: &DeclaredRoutes) -> BTreeSet<Route> {
    let present = declared.by_destination.iter().map(|(&range, declaration)| (range, &declaration.uplink));
    let leaving = declared.leaving.iter().flat_map(|uplink| uplink.destinations.iter().map(move |&it| (it, uplink)));
    let mut routes = BTreeSet::new();
    for (range, uplink) in present.chain(leaving) {
        routes.extend(halves(range).chain([range]).map(|destination| uplink.next_hop.to(destination)));
        routes.extend(uplink.drops_when_down.then(|| NextHop::DEAD_END.to(range)));
    }
    routes
}

//! Table 40 and its records as they were last read, with each confirmed write applied, and whose each route is.

use std::collections::BTreeSet;

use ipnet::Ipv4Net;

use crate::{
    model::{NextHop, OtherRoute, OwnRoute, Route, RouteReading, RouteWrite, halves},
    text::excerpt,
};

#[derive(Default)]
pub struct Observed {
    /// Whether the CNF listed the table. If not, each record is taken to have its route.
    pub is_listed: bool,
    held: BTreeSet<Route>,
    own: BTreeSet<OwnRoute>,
    torn: BTreeSet<OwnRoute>,
    others: Vec<OtherRoute>,
    /// The routes that are ours, with a record or without. This outlasts a reading, since records can be lost.
    ours: BTreeSet<Route>,
}

fn at(routes: &BTreeSet<Route>, destination: Ipv4Net) -> impl Iterator<Item = &Route> {
    let first = NextHop { device: Default::default(), gateway: None }.to(destination);
    routes.range(first..).take_while(move |route| route.destination == destination)
}

fn records_of<'a>(records: &'a BTreeSet<OwnRoute>, route: &'a Route) -> impl Iterator<Item = &'a OwnRoute> {
    records.range(OwnRoute { route: route.clone(), attempt: 0 }..).take_while(move |own| own.route == *route)
}

impl Observed {
    pub fn replace(&mut self, RouteReading { records, table }: RouteReading) {
        self.own = records.own.into_iter().collect();
        self.torn = records.torn.into_iter().collect();
        self.others = records.others;
        self.others.sort_by_key(|other| other.route.destination);
        self.is_listed = table.is_some();
        self.held = match table {
            Some(table) => table.routes().iter().cloned().collect(),
            None => {
                self.own.iter().map(|own| &own.route).chain(self.others.iter().map(|it| &it.route)).cloned().collect()
            }
        };
    }

    /// Works out which routes are ours. One that someone else's record explains never is, whatever else does too.
    pub fn find_ours(&mut self, recognisable: &BTreeSet<Route>) {
        let is_ours = |route: &&Route| {
            let is_claimed =
                self.record_of(route).is_some() || self.ours.contains(route) || recognisable.contains(route);
            is_claimed && self.others_at(route.destination).all(|other| other.route != **route)
        };
        self.ours = self.held.iter().filter(is_ours).cloned().collect();
    }

    /// Does to the observed state what the write does to a CNF that takes it.
    pub fn apply(&mut self, write: &RouteWrite) {
        let route = write.route();
        match write {
            RouteWrite::Add(own) | RouteWrite::Renew(own) => {
                self.own.insert(own.clone());
                self.ours.insert(route.clone());
                self.held.insert(route.clone());
            }
            RouteWrite::Restore(_) => {
                self.held.insert(route.clone());
            }
            RouteWrite::Delete(own) => {
                self.own.remove(own);
                self.ours.remove(route);
                self.held.remove(route);
            }
        }
    }

    /// Whether the write has done what it should.
    pub fn shows(&self, write: &RouteWrite) -> bool {
        match write {
            RouteWrite::Add(own) | RouteWrite::Renew(own) => self.own.contains(own) && self.holds(&own.route),
            RouteWrite::Restore(other) => !self.is_free(other.route.destination),
            RouteWrite::Delete(own) => !self.own.contains(own) && !self.holds(&own.route),
        }
    }

    pub fn has_same_routes(&self, listed: Option<&[Route]>) -> bool {
        listed.map(|routes| routes.iter().cloned().collect()).as_ref() == self.is_listed.then_some(&self.held)
    }

    pub fn holds(&self, route: &Route) -> bool {
        self.held.contains(route)
    }

    pub fn is_free(&self, destination: Ipv4Net) -> bool {
        at(&self.held, destination).next().is_none()
    }

    pub fn has_next_hop(&self, next_hop: &NextHop) -> bool {
        self.held.iter().any(|route| route.next_hop == *next_hop)
    }

    pub fn ours(&self) -> &BTreeSet<Route> {
        &self.ours
    }

    pub fn holds_ours_at(&self, destination: Ipv4Net) -> bool {
        at(&self.ours, destination).next().is_some()
    }

    /// Whether we have a record for a destination whose route is lost. Someone else's record for it then comes second.
    pub fn was_first_at(&self, destination: Ipv4Net) -> bool {
        self.is_free(destination) && self.own.iter().any(|own| own.route.destination == destination)
    }

    /// Someone else's route or record for just this destination, in words.
    pub fn rival_at(&self, destination: Ipv4Net) -> Option<String> {
        let record =
            |other: &OtherRoute| format!("someone else's record {} ({})", excerpt(&other.name, 80), other.route);
        let route = || at(&self.held, destination).find(|route| !self.ours.contains(route));
        let unrecorded = || route().map(|route| format!("someone else's route with no record ({route})"));
        self.others_at(destination).next().map(record).or_else(unrecorded)
    }

    pub fn others(&self) -> &[OtherRoute] {
        &self.others
    }

    fn others_at(&self, destination: Ipv4Net) -> impl Iterator<Item = &OtherRoute> {
        let first = self.others.partition_point(|other| other.route.destination < destination);
        self.others.iter().skip(first).take_while(move |other| other.route.destination == destination)
    }

    pub fn records(&self) -> impl Iterator<Item = &OwnRoute> {
        self.own.iter()
    }

    pub fn record_of<'a>(&'a self, route: &'a Route) -> Option<&'a OwnRoute> {
        records_of(&self.own, route).next()
    }

    /// A record for the route, under the first name that no torn record has used up.
    pub fn new_record(&self, route: &Route) -> OwnRoute {
        let last_torn = records_of(&self.torn, route).last().map_or(0, |torn| torn.attempt);
        OwnRoute { route: route.clone(), attempt: last_torn.saturating_add(1) }
    }

    /// Whether deleting this route's record could take a route that is another, or is someone else's too.
    pub fn is_risky_to_delete(&self, route: &Route) -> bool {
        let is_bystander = |held: &Route| held != route || !self.ours.contains(held);
        at(&self.held, route.destination).any(|held| route.deletion_matches(held) && is_bystander(held))
    }

    /// The route that packets for this range would take if the table had none for the range itself.
    pub fn behind(&self, range: Ipv4Net) -> Option<&Route> {
        std::iter::successors(range.supernet(), Ipv4Net::supernet).find_map(|wider| at(&self.held, wider).next())
    }

    /// The halves of the range that have no route of their own.
    pub fn free_halves(&self, range: Ipv4Net) -> impl Iterator<Item = Ipv4Net> {
        halves(range).filter(|&half| self.is_free(half))
    }
}

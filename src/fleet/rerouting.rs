//! What a change does to the routes that one application's traffic finds.

use std::collections::BTreeMap;

use super::survey::Survey;
use crate::{
    index::Index,
    model::{DeclaredRoutes, Key, Ranges, Route, RouteTable, Table, Traffic, halves},
};

#[derive(Default)]
pub struct Rerouting {
    /// Whether status has told of the routes in its table.
    pub is_known: bool,
    /// Which route its traffic would lack, if any.
    pub lack: Option<String>,
    /// Whether it lacks all that already.
    pub is_old_lack: bool,
    /// What its link and the declared routes would do otherwise with its traffic. Each completes "3 pods to ...".
    pub lines: Vec<String>,
}

fn declared<'a>(index: &'a Index, cnf: &Key) -> Option<&'a DeclaredRoutes> {
    index.state().cnfs.get(cnf).map(|cnf| &*cnf.routes)
}

fn way<'a>(index: &'a Index, application: &Key) -> Option<(&'a Key, &'a Traffic)> {
    let placement = &index.state().applications.get(application)?.placement;
    Some((placement.cnf()?, placement.traffic()?))
}

fn routes_of(declared: Option<&DeclaredRoutes>) -> Vec<Route> {
    let declarations = declared.into_iter().flat_map(|declared| &declared.by_destination);
    declarations.map(|(&range, declaration)| declaration.uplink.next_hop.to(range)).collect()
}

/// The table as it would be, if every route that is declared afterwards takes.
fn edited(listed: &RouteTable, before: &[Route], after: &[Route]) -> RouteTable {
    let stands_for = |route: &Route, declared: &Route| {
        let is_in_place = halves(declared.destination).chain([declared.destination]).any(|it| it == route.destination);
        is_in_place && (route.next_hop.is_dead_end() || route.next_hop == declared.next_hop)
    };
    let others = listed.routes().iter().filter(|route| !before.iter().any(|declared| stands_for(route, declared)));
    RouteTable::new(others.chain(after).cloned().collect())
}

/// The parts of the traffic that would leak. A dead end is no leak.
fn leaking(tables: &[RouteTable], traffic: &Traffic) -> Ranges {
    let mut leaking = Ranges::default();
    for gaps in tables.iter().map(|table| table.gaps(traffic)).filter(|gaps| gaps.leaks(traffic)) {
        leaking.add(&gaps.unrouted);
    }
    leaking
}

impl Rerouting {
    pub fn new(survey: &Survey, [before, after]: [&Index; 2], application: &Key) -> Self {
        let Some((cnf, traffic)) = way(after, application) else { return Self::default() };
        let listed = |cnf: &Key, table| survey.routes.get(&(cnf.clone(), table)).map_or(&[][..], Vec::as_slice);
        let [old, new] =
            [before, after].map(|index| routes_of(declared(index, cnf).filter(|_| traffic.table == Table::WAN)));
        let tables = Vec::from_iter(listed(cnf, traffic.table).iter().map(|table| edited(table, &old, &new)));
        let leaks = leaking(&tables, traffic);
        let leaked = way(before, application).map(|(cnf, traffic)| leaking(listed(cnf, traffic.table), traffic));
        let lack = match tables.iter().any(|table| table.routes().is_empty()) {
            true => format!("table {} is empty", traffic.table),
            false => format!("table {} has no route for {}", traffic.table, leaks.in_words()),
        };
        let was_attached = way(before, application).and_then(|(_, traffic)| traffic.attach.as_ref());
        let link = (was_attached != traffic.attach.as_ref()).then(|| match &traffic.attach {
            Some(attach) => format!("be {attach}"),
            None => "lose the link to the CNF".into(),
        });
        Self {
            is_known: !tables.is_empty(),
            lack: (!leaks.is_empty()).then_some(lack),
            is_old_lack: leaked.is_some_and(|leaked| leaks.without(&leaked).is_empty()),
            lines: differences(&old, &new, &traffic.ranges()).into_iter().chain(link).collect(),
        }
    }
}

fn differences(old: &[Route], new: &[Route], steered: &Ranges) -> Vec<String> {
    let by_next_hop = |routes: &[Route]| {
        let ranges = |route: &Route| {
            Ranges::by_longest_prefix(routes.iter().map(|it| (it.destination, it.next_hop == route.next_hop)))
        };
        let mut all = BTreeMap::new();
        for route in routes {
            all.entry(route.next_hop.clone()).or_insert_with(|| ranges(route).within(steered));
        }
        all
    };
    let [old, new] = [old, new].map(by_next_hop);
    let mut lines = Vec::new();
    for (verb, one, other) in [("lose", &old, &new), ("gain", &new, &old)] {
        for (next_hop, ranges) in one {
            let changed = other.get(next_hop).map_or(ranges.clone(), |kept| ranges.without(kept));
            lines.extend(
                (!changed.is_empty()).then(|| format!("{verb} the route to {} by {next_hop}", changed.in_words())),
            );
        }
    }
    lines
}

//! Routes: those that a replica's kernel lists, their records, and the writes that change them.
//!
//! The names made here are stored on CNFs, so later releases must read them.

use std::{collections::BTreeMap, fmt, net::Ipv4Addr};

use arcstr::ArcStr;
use ipnet::Ipv4Net;

use super::{Ranges, Table, Traffic, halves};

const RECORD_PREFIX: &str = "sdewansync_route_";
/// The kernel drops a packet that is routed to the loopback device, and tells its sender.
const DEAD_END: ArcStr = arcstr::literal!("lo");

/// Where a route sends packets.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct NextHop {
    pub device: ArcStr,
    pub gateway: Option<Ipv4Addr>,
}

impl NextHop {
    pub const DEAD_END: Self = Self { device: DEAD_END, gateway: None };

    pub fn is_dead_end(&self) -> bool {
        self.device == DEAD_END
    }

    /// Whether the text is a name that Linux allows a device, and that a shell takes for one plain word.
    pub fn is_device_name(text: &str) -> bool {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        (1..=15).contains(&text.len()) && text.chars().all(is_allowed) && !text.starts_with(['.', '-'])
    }

    pub fn to(&self, destination: Ipv4Net) -> Route {
        Route { destination, next_hop: self.clone() }
    }
}

impl fmt::Display for NextHop {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.gateway {
            Some(gateway) => write!(formatter, "{} via {gateway}", self.device),
            None => formatter.write_str(&self.device),
        }
    }
}

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Route {
    pub destination: Ipv4Net,
    pub next_hop: NextHop,
}

impl Route {
    /// Whether deleting this route's record could take `other` from the kernel. With no gateway, it matches any.
    pub fn deletion_matches(&self, other: &Self) -> bool {
        let NextHop { device, gateway } = &self.next_hop;
        self.destination == other.destination
            && *device == other.next_hop.device
            && (gateway.is_none() || *gateway == other.next_hop.gateway)
    }
}

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} by {}", self.destination, self.next_hop)
    }
}

/// The CNF lists only the tables that some rule names.
pub type Routes = BTreeMap<Table, RouteTable>;

/// One routing table's routes, and what they come to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteTable {
    routes: Vec<Route>,
    /// The destinations that leave by a device.
    routed: Ranges,
    /// The destinations whose narrowest route is a dead end.
    dead_ends: Ranges,
}

/// The parts of an application's traffic that a table does not carry.
#[derive(Debug, PartialEq)]
pub struct Gaps {
    /// The table has no route for these, so they leak.
    pub unrouted: Ranges,
    /// These are dropped.
    pub dead_ends: Ranges,
    /// Whether the table carries any of the traffic.
    pub carries_some: bool,
}

impl RouteTable {
    pub fn new(routes: Vec<Route>) -> Self {
        let leading_to = |dead_end: bool| {
            Ranges::by_longest_prefix(routes.iter().map(|it| (it.destination, it.next_hop.is_dead_end() == dead_end)))
        };
        Self { routed: leading_to(false), dead_ends: leading_to(true), routes }
    }

    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    pub fn routed(&self) -> &Ranges {
        &self.routed
    }

    /// The route that a packet to this address takes.
    pub fn route_to(&self, address: Ipv4Addr) -> Option<&Route> {
        let fitting = self.routes.iter().filter(|route| route.destination.contains(&address));
        fitting.max_by_key(|route| route.destination.prefix_len())
    }

    pub fn gaps(&self, traffic: &Traffic) -> Gaps {
        let steered = traffic.ranges();
        let not_carried = steered.without(&self.routed);
        Gaps {
            unrouted: not_carried.without(&self.dead_ends),
            dead_ends: not_carried.within(&self.dead_ends),
            carries_some: not_carried != steered,
        }
    }

    /// Routes that send every packet the same way as these, with a declared range as one route in place of three.
    pub fn simplified(&self) -> Vec<Route> {
        let mut by_range: BTreeMap<_, _> = self.routes.iter().rev().map(|it| (it.destination, &it.next_hop)).collect();
        let mut wholes = Vec::from_iter(by_range.keys().copied());
        wholes.sort_by_key(|range| std::cmp::Reverse(range.prefix_len()));
        for whole in wholes {
            let hops = Vec::from_iter(halves(whole).filter_map(|half| by_range.get(&half).copied()));
            if let [first, second] = hops[..]
                && first == second
            {
                by_range.insert(whole, first);
                for half in halves(whole) {
                    by_range.remove(&half);
                }
            }
        }
        by_range.into_iter().map(|(range, next_hop)| next_hop.to(range)).collect()
    }
}

impl Gaps {
    /// Whether packets that the application asks to have steered leave by another table.
    ///
    /// An application that lists no destinations asks only for those that the table has routes for.
    pub fn leaks(&self, traffic: &Traffic) -> bool {
        match traffic.lists_destinations {
            true => !self.unrouted.is_empty(),
            false => !self.carries_some && self.dead_ends.is_empty(),
        }
    }

    /// Whether dead ends keep the application from being `Routed`.
    pub fn drops(&self, traffic: &Traffic) -> bool {
        !self.dead_ends.is_empty() && (traffic.lists_destinations || !self.carries_some)
    }
}

/// A record of ours for a route. The CNF accepts one name twice, so the name spells out the whole route.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct OwnRoute {
    pub route: Route,
    /// From 1. Each torn record uses up a name.
    pub attempt: u16,
}

impl OwnRoute {
    pub fn name(&self) -> String {
        let underscored = |address: Ipv4Addr| address.to_string().replace('.', "_");
        let Route { destination, next_hop } = &self.route;
        let attempt = if self.attempt > 1 { format!("_try_{}", self.attempt) } else { String::new() };
        let gateway = next_hop.gateway.map_or(String::new(), |gateway| format!("_via_{}", underscored(gateway)));
        let (network, length) = (underscored(destination.addr()), destination.prefix_len());
        format!("{RECORD_PREFIX}{network}_{length}{attempt}{gateway}_dev_{}", next_hop.device)
    }

    /// The record that has this name, whatever its other fields say.
    pub fn named(name: &str) -> Option<Self> {
        let address = |text: &str| text.replace('_', ".").parse::<Ipv4Addr>().ok();
        let (rest, device) = name.strip_prefix(RECORD_PREFIX)?.split_once("_dev_")?;
        let (rest, gateway) = rest.split_once("_via_").map_or((rest, None), |(rest, gateway)| (rest, address(gateway)));
        let (rest, attempt) = rest.split_once("_try_").unwrap_or((rest, "1"));
        let (network, length) = rest.rsplit_once('_')?;
        let destination = Ipv4Net::new(address(network)?, length.parse().ok()?).ok()?.trunc();
        let route = NextHop { device: device.into(), gateway }.to(destination);
        Some(Self { route, attempt: attempt.parse().ok()? })
            .filter(|it| NextHop::is_device_name(device) && it.name() == name)
    }
}

/// Someone else's record of a route in table 40.
#[derive(Clone, Debug, PartialEq)]
pub struct OtherRoute {
    pub name: String,
    pub route: Route,
    /// The record as the CNF sent it. Nothing, if a PUT of it could lose a record.
    pub json: Option<String>,
}

/// The records of table 40, by whose they are.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteRecords {
    pub own: Vec<OwnRoute>,
    /// Writes of ours died while the CNF was storing these. A DELETE of one fails, or takes another route, so their
    /// names are never sent again.
    pub torn: Vec<OwnRoute>,
    pub others: Vec<OtherRoute>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RouteWrite {
    /// Makes the record, and the route unless the table has one for that destination.
    Add(OwnRoute),
    /// Puts back the route of a record that is still there.
    Renew(OwnRoute),
    Delete(OwnRoute),
    /// The same as `Renew`, for someone else's record.
    Restore(OtherRoute),
}

impl RouteWrite {
    pub fn route(&self) -> &Route {
        match self {
            Self::Add(own) | Self::Renew(own) | Self::Delete(own) => &own.route,
            Self::Restore(other) => &other.route,
        }
    }
}

impl fmt::Display for RouteWrite {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let verb = match self {
            Self::Add(_) => "add",
            Self::Renew(_) => "put back",
            Self::Delete(_) => "delete",
            Self::Restore(_) => "put back someone else's",
        };
        write!(formatter, "{verb} route to {}", self.route())
    }
}

#[cfg(test)]
impl Route {
    /// From `RANGE DEVICE [GATEWAY]`.
    pub fn from_words(text: &str) -> Self {
        let words = Vec::from_iter(text.split_whitespace());
        let gateway = words.get(2).map(|gateway| gateway.parse().unwrap());
        NextHop { device: words[1].into(), gateway }.to(words[0].parse().unwrap())
    }
}

#[cfg(test)]
impl RouteTable {
    /// From routes as `Route::from_words` takes them, with commas between them.
    pub fn from_words(text: &str) -> Self {
        Self::new(text.split_terminator(',').map(Route::from_words).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::joined;

    #[test]
    fn a_records_name_spells_out_its_route_and_no_other_name_is_ours() {
        for (name, route) in [
            ("0_0_0_0_0_dev_lo", "0.0.0.0/0 by lo"),
            ("10_20_0_0_17_via_198_51_100_1_dev_net1", "10.20.0.0/17 by net1 via 198.51.100.1"),
            ("10_20_0_0_17_try_2_dev_vti_10.10.10.35", "10.20.0.0/17 by vti_10.10.10.35"),
            ("10_0_0_1_32_dev_a_dev_b_try_2", "10.0.0.1/32 by a_dev_b_try_2"),
            ("10_0_0_1_8_dev_net1", ""),
            ("10_0_0_0_8_try_1_dev_net1", ""),
            ("10_0_0_0_8_via_x_dev_net1", ""),
            ("10_0_0_0_8_dev_a;b", ""),
        ] {
            let own = OwnRoute::named(&format!("{RECORD_PREFIX}{name}"));
            assert_eq!(own.map(|own| own.route.to_string()).unwrap_or_default(), route, "{name}");
        }
    }

    #[test]
    fn traffic_leaks_or_is_dropped_by_what_the_table_has_for_it() {
        let declared = "10.20.0.0/16 lo, 10.20.0.0/17 net1, 10.20.128.0/17 net1";
        for (routes, destinations, excluded, expected) in [
            ("", "", "", "leaks"),
            ("10.10.70.49/32 net2", "", "", ""),
            ("10.10.70.49/32 net2", "", "10.0.0.0/8", "leaks"),
            ("10.10.70.49/32 net2", "0.0.0.0/0", "", "leaks"),
            ("10.20.0.0/16 lo", "", "", "drops"),
            ("10.20.0.0/16 lo, 0.0.0.0/0 net1", "", "", ""),
            ("10.20.0.0/16 lo, 0.0.0.0/0 net1", "10.0.0.0/8", "", "drops"),
            (declared, "10.20.0.0/16", "", ""),
            (declared, "10.20.0.0/15", "", "leaks"),
            (declared, "10.20.0.0/15", "10.21.0.0/16", ""),
            ("10.20.0.0/16 lo, 10.20.0.0/17 net1", "10.20.0.0/15", "", "leaks drops"),
        ] {
            let traffic = Traffic::from_words(destinations, excluded);
            let gaps = RouteTable::from_words(routes).gaps(&traffic);
            let verdicts = [gaps.leaks(&traffic).then_some("leaks"), gaps.drops(&traffic).then_some("drops")];
            assert_eq!(joined(verdicts.into_iter().flatten(), " "), expected, "{routes} for {traffic}");
        }
    }

    #[test]
    fn a_declared_range_is_shown_as_one_route() {
        let table = "0.0.0.0/0 lo, 0.0.0.0/1 net1, 128.0.0.0/1 net1, 10.0.0.0/8 lo, 10.0.0.0/9 net2";
        let simplified = joined(RouteTable::from_words(table).simplified(), ", ");
        assert_eq!(simplified, "0.0.0.0/0 by net1, 10.0.0.0/8 by lo, 10.0.0.0/9 by net2");
    }
}

//! What `SdewanRoute` resources ask of each CNF, and what each replica has made of that.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use ipnet::Ipv4Net;

use super::{CrdState, Key, NextHop, Problem, Resource};

/// All that is kept of an `SdewanRoute`.
pub type RouteResource = Resource<RouteSpec>;

#[derive(Debug, PartialEq)]
pub struct RouteSpec {
    pub purpose: String,
    pub uplink: Result<Arc<Uplink>, Problem>,
    /// What was read otherwise than it was written.
    pub advice: Option<String>,
}

/// Some destinations, and the way to them.
#[derive(Debug, PartialEq)]
pub struct Uplink {
    pub destinations: Vec<Ipv4Net>,
    pub next_hop: NextHop,
    /// Whether a dead end takes the traffic while the device is down.
    pub drops_when_down: bool,
}

impl RouteResource {
    pub fn purpose(&self) -> Option<&str> {
        self.spec.as_ref().ok().map(|spec| spec.purpose.as_str()).filter(|purpose| !purpose.is_empty())
    }
}

pub struct TrackedRoute {
    pub resource: RouteResource,
    /// From the last spec that was sound, so that a faulty edit costs no route.
    pub uplink: Option<Arc<Uplink>>,
    /// More than one, if the purpose is ambiguous.
    pub cnfs: Vec<Key>,
    pub is_leaving: bool,
    pub problem: Option<Problem>,
    /// Whether its destinations are left out, because the CNF has as many as it may.
    pub is_over_limit: bool,
}

/// How much is known of the routes that are declared.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RouteSight {
    pub crd: CrdState,
    pub is_crd_unreadable: bool,
    /// Whether they have been listed whole at least once.
    pub was_listed: bool,
    /// Whether their watch is up to date.
    pub is_watched: bool,
}

impl RouteSight {
    /// Whether what is in view may not be all there is, so that no route may be removed.
    pub fn is_frozen(self) -> bool {
        self.crd != CrdState::Fits || self.is_crd_unreadable || !self.is_watched
    }
}

/// The most destinations that are kept on one CNF. Each is three records there, and slows its every request.
pub const MOST_DECLARED: usize = 1024;

/// The resource that has a destination, of those that name it.
#[derive(Clone, Debug, PartialEq)]
pub struct Declaration {
    pub owner: Key,
    pub uplink: Arc<Uplink>,
}

/// What one CNF's table 40 should have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeclaredRoutes {
    /// The resources that name the CNF, including those that are leaving or faulty.
    pub resources: BTreeSet<Key>,
    pub by_destination: BTreeMap<Ipv4Net, Declaration>,
    /// What the resources that are leaving asked for. A route with no record that is one of these is still ours.
    pub leaving: Vec<Arc<Uplink>>,
    /// Whether a faulty resource may have routes from a spec that only an earlier process has seen.
    pub is_incomplete: bool,
}

/// Why a replica does not send a declared destination its way.
#[derive(Clone, Debug, PartialEq)]
pub enum RouteLack {
    /// It has yet to be written, or to be read back.
    Pending,
    /// It cannot be had just now.
    Failing(Problem),
}

/// What a replica has made of the declared routes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteReport {
    /// Whether the routes' records have been read since the replica last restarted or turned ready.
    pub is_read: bool,
    pub lacking: BTreeMap<Ipv4Net, RouteLack>,
    /// What other people have at or inside a declared destination that is in place all the same.
    pub advice: BTreeMap<Ipv4Net, String>,
    /// Whether a route or a record of ours is still to be removed.
    pub has_leftovers: bool,
    /// Why no route can be read or written at all, or why one cannot be removed.
    pub fault: Option<Problem>,
}

impl RouteReport {
    /// Whether a route to this range is part of a declared destination that is failing.
    pub fn is_failing(&self, range: Ipv4Net) -> bool {
        let mut declared = [Some(range), range.supernet()].into_iter().flatten();
        declared.any(|destination| matches!(self.lacking.get(&destination), Some(RouteLack::Failing(_))))
    }

    /// Whether some route has yet to have its first try.
    pub fn is_pending(&self) -> bool {
        self.fault.is_none() && (!self.is_read || self.lacking.values().any(|lack| *lack == RouteLack::Pending))
    }
}

//! The net effect of one event on the desired state.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use super::{Addresses, Key, Membership};

#[derive(Debug, Default, PartialEq)]
pub struct Change {
    pub cnfs: BTreeMap<Key, CnfChange>,
    /// Applications, routes and pods whose status may now differ.
    pub applications: BTreeSet<Key>,
    pub routes: BTreeSet<Key>,
    pub gated_pods: BTreeSet<Key>,
    pub memberships: Vec<MembershipChange>,
    /// Whether a replica came, went or changed.
    pub replicas: bool,
    /// Whether the pods that some application holds back are others now.
    pub scopes: bool,
    /// Whether removals of rules or of routes were paused or resumed.
    pub pause: bool,
    /// Whether an agent came or went, or a pod has changed in a way that only its link depends on.
    pub links: bool,
    /// Whether a pod came, went or was relabelled.
    pub labels: bool,
}

impl Change {
    /// Records the addresses with which the pod has left the application, and those with which it has joined.
    pub fn note_membership(
        &mut self,
        application: &Key,
        pod: &Key,
        old: Option<&Membership>,
        new: Option<&Membership>,
    ) {
        if old == new {
            return;
        }
        for (membership, joined) in [(old, false), (new, true)] {
            let Some(Ok(addresses)) = membership.cloned() else { continue };
            let (pod, application) = (pod.clone(), application.clone());
            self.memberships.push(MembershipChange { pod, application, addresses, joined });
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct CnfChange {
    /// The addresses whose desire is another now, each with the applications that it has left.
    pub addresses: BTreeMap<Ipv4Addr, Vec<Key>>,
    pub origin: Origin,
    /// The applications that came, went or were edited.
    pub applications: BTreeSet<Key>,
    /// Whether its declared routes are others now.
    pub routes: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Origin {
    /// One pod came, went or changed.
    Pod,
    /// Anything that can concern many pods at once: an edit, or what a reading found.
    #[default]
    Bulk,
}

#[derive(Debug, PartialEq)]
pub struct MembershipChange {
    pub pod: Key,
    pub application: Key,
    pub addresses: Addresses,
    pub joined: bool,
}

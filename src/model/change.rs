//! The net effect of one event on the desired state.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use super::{Addresses, Key, Membership, Pod};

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
        cause: Departure,
    ) {
        if old == new {
            return;
        }
        for (membership, departure) in [(old, Some(cause)), (new, None)] {
            let Some(Ok(addresses)) = membership.cloned() else { continue };
            let (pod, application) = (pod.clone(), application.clone());
            self.memberships.push(MembershipChange { pod, application, addresses, departure });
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
    /// Nothing, if the pod has joined.
    pub departure: Option<Departure>,
}

/// Why a pod has left an application, in the words of the log.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, strum::Display)]
pub enum Departure {
    #[strum(to_string = "it was deleted")]
    Deleted,
    #[strum(to_string = "it finished")]
    Finished,
    #[strum(to_string = "its labels changed")]
    Relabelled,
    #[strum(to_string = "its address changed")]
    Readdressed,
    #[strum(to_string = "the labels of its namespace changed")]
    NamespaceRelabelled,
    #[strum(to_string = "the labels of its node changed")]
    NodeRelabelled,
    #[strum(to_string = "its node was deleted")]
    NodeDeleted,
    #[strum(to_string = "its application changed")]
    ApplicationChanged,
    #[strum(to_string = "its application was deleted")]
    ApplicationDeleted,
}

impl Departure {
    /// The cause, should this change to a pod take it out of an application.
    pub fn of_pod(before: Option<&Pod>, after: Option<&Pod>) -> Self {
        match before.zip(after) {
            None => Self::Deleted,
            Some((_, after)) if after.finished_by_deletion => Self::Deleted,
            Some((_, after)) if after.finished => Self::Finished,
            Some((before, after)) if before.labels != after.labels => Self::Relabelled,
            Some(_) => Self::Readdressed,
        }
    }
}

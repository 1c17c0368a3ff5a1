//! How a pod is steered, given a set of applications. `diff` compares this before and after.

use std::{collections::BTreeSet, net::Ipv4Addr};

use crate::model::{Key, Labels, Pod, Selection, Surroundings};

/// An application that has a CNF and a valid spec.
pub struct Placed {
    pub cnf: Key,
    pub selection: Selection,
}

pub struct Subject<'a> {
    pub key: &'a Key,
    pub pod: &'a Pod,
    pub namespace_labels: Option<&'a Labels>,
}

/// Each address that has a rule, with the CNF that holds it. Empty if the pod is not steered.
pub type Steering = BTreeSet<(Key, Ipv4Addr)>;

pub fn steering<'a>(subject: &Subject, applications: impl IntoIterator<Item = &'a Placed>) -> Steering {
    let rules = |application: &'a Placed| {
        let addresses = application.selection.membership(
            subject.key,
            subject.pod,
            Surroundings { namespace: subject.namespace_labels, node: None },
        );
        addresses.into_iter().flatten().flatten().map(|address| (application.cnf.clone(), address))
    };
    applications.into_iter().flat_map(rules).collect()
}

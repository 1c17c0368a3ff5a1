//! How a pod is steered, given a set of applications. `diff` compares this before and after.

use std::{collections::BTreeMap, net::Ipv4Addr, sync::Arc};

use crate::model::{Contender, Key, Paths, Pod, Selection, Surroundings, Traffic};

/// An application that has a CNF and a valid spec.
pub struct Placed {
    pub application: Key,
    pub cnf: Key,
    pub selection: Selection,
    pub traffic: Arc<Traffic>,
    /// In seconds since 1970.
    pub created: i64,
}

/// Which traffic goes by which table, for each CNF and address that has rules. Empty if the pod is not steered.
pub type Steering<'a> = BTreeMap<(&'a Key, Ipv4Addr), Paths>;

pub fn steering<'a>(
    key: &Key,
    pod: &Pod,
    surroundings: Surroundings,
    applications: impl IntoIterator<Item = &'a Placed>,
) -> Steering<'a> {
    let mut contenders = BTreeMap::<_, Vec<_>>::new();
    for Placed { application, cnf, selection, traffic, created } in applications {
        let is_in_cnf_namespace = application.namespace() == cnf.namespace();
        for address in selection.membership(key, pod, surroundings).into_iter().flatten().flatten() {
            let contender = Contender { application, traffic, is_in_cnf_namespace, created: *created };
            contenders.entry((cnf, address)).or_default().push(contender);
        }
    }
    contenders.into_iter().map(|(place, contenders)| (place, Paths::resolve(&contenders).0)).collect()
}

//! What status says of an application's pods and routes. `In Sync` is also true of one that steers nothing.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::Ipv4Net;

use super::{Visit, fault::Fault, kind::Kind, link::Link};
use crate::{
    api::{Condition, Status},
    cluster::slim,
    model::{Key, Table, Traffic},
    text::some_of,
};

#[derive(Clone, Default)]
pub struct Health {
    pub pods: usize,
    /// Whether its table has a route, if that is known.
    pub routed: Option<bool>,
    /// Which route its pods lack, if that is known.
    pub missing_route: Option<String>,
}

impl Health {
    pub fn of(application: &slim::Application) -> Self {
        let Some(status) = application.status() else { return Self::default() };
        let traffic = application.spec().ok().and_then(|spec| spec.parse().traffic.ok());
        let by_routes = Self::routes(status).find_map(|(table, routes)| {
            missing_route(&routes, traffic.as_deref().filter(|traffic| traffic.table == table)?)
        });
        let by_condition = status.routed().filter(|it| it.holds() == Some(false)).map(|it| it.message.clone());
        Self {
            pods: status
                .member_pods
                .and_then(|pods| pods.try_into().ok())
                .filter(|_| status.cnf.is_some())
                .unwrap_or(0),
            routed: status.routed().and_then(Condition::holds),
            missing_route: by_routes.or(by_condition),
        }
    }

    /// The routes that each ready replica is known to have in the application's table.
    pub fn routes(status: &Status) -> impl Iterator<Item = (Table, Vec<Ipv4Net>)> {
        let tables = status.replicas.iter().filter(|replica| replica.ready).filter_map(|it| it.routes.as_ref());
        tables.filter_map(|it| {
            Some((Table(it.table.try_into().ok()?), it.destinations.iter().flat_map(|text| text.parse()).collect()))
        })
    }

    pub fn is_steering(&self) -> bool {
        self.pods > 0 && self.missing_route.is_none()
    }
}

/// Says which of the destinations has no route at all. One that has a route for a part is like "everywhere", for which
/// the table decides what goes by the WAN.
pub fn missing_route(routes: &[Ipv4Net], traffic: &Traffic) -> Option<String> {
    let is_routed = |range: &Ipv4Net| routes.iter().any(|route| route.contains(range) || range.contains(route));
    let missing: Vec<_> = traffic.listed().filter(|&it| traffic.precision(it).is_some() && !is_routed(&it)).collect();
    match (routes, missing.as_slice()) {
        ([], _) => Some(format!("table {} is empty", traffic.table)),
        (_, []) => None,
        _ => Some(format!("table {} has no route for {}", traffic.table, some_of(&missing))),
    }
}

/// What `read` takes from each application that is staying, and that the user may list in all or in these namespaces.
pub async fn read_all<T>(
    visit: &Visit<'_>,
    namespaces: &BTreeSet<&str>,
    read: impl Fn(&slim::Application) -> T,
) -> Result<BTreeMap<Key, T>, Fault> {
    let list = async |link: Link<'_>| {
        let (kind, mut all) = (Kind::application(), BTreeMap::new());
        let mut add = |object: slim::Application| {
            if object.metadata.deletion_timestamp.is_none() {
                all.insert(slim::key(&object), read(&object));
            }
            Ok(())
        };
        if !link.each_if_allowed(&kind.path(None), &mut add).await? {
            let mut namespaces = namespaces.clone();
            namespaces.insert(link.client.default_namespace());
            for namespace in namespaces {
                link.each_if_allowed(&kind.path(Some(namespace)), &mut add).await?;
            }
        }
        Ok(all)
    };
    visit.with_retries(list).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_lacks_a_route_only_if_none_meets_it() {
        let ranges = |text: &str| text.split_whitespace().map(|it| it.parse().unwrap()).collect::<Vec<_>>();
        for (routes, destinations, excluded, lack) in [
            ("", "0.0.0.0/0", "", Some("table 40 is empty")),
            ("10.20.0.0/16", "0.0.0.0/0", "", None),
            ("10.20.0.0/16", "10.0.0.0/8 10.20.1.0/24", "", None),
            ("10.20.0.0/16", "10.2.0.0/16 10.20.0.0/16", "", Some("table 40 has no route for 10.2.0.0/16")),
            ("10.20.0.0/16", "10.2.0.0/16 10.20.0.0/16", "10.2.0.0/15", None),
        ] {
            let traffic = Traffic { destinations: ranges(destinations), excluded: ranges(excluded), table: Table::WAN };
            assert_eq!(missing_route(&ranges(routes), &traffic).as_deref(), lack, "{destinations}");
        }
    }
}

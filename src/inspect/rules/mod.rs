//! What each replica of a CNF really holds, read from the replica itself. It logs in and reads, and writes nothing.

mod owners;
mod tunnel;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::Duration,
};

use anyhow::{anyhow, bail, ensure};
use futures::future::join_all;
use kube::Client;
use owners::Owner;
pub use owners::Row;
use serde::Serialize;

use super::{DEPLOYMENTS, PODS, Sight, addresses_of, each_in_sight, projected};
use crate::{
    cluster::{secrets, slim},
    cnf::{Dialling, Endpoint, Session, wire::Route},
    fleet::Link,
    index::Index,
    model::{Credentials, Event, Generation, Identity, Key, OwnRoute, Reading, Replica, RouteRecords, Table},
    text::some_of,
};

pub struct Query {
    /// Nothing stands for the only one.
    pub purpose: Option<String>,
    pub namespace: Option<String>,
    pub direct: bool,
    pub timeout: Duration,
    pub dialling: Dialling,
}

/// The JSON form is part of the interface: fields may be added, never changed.
#[derive(Default, Serialize)]
pub struct Holdings {
    /// Each replica's rules, in its kernel's order.
    pub items: Vec<Row>,
    /// Records whose rule the kernel lacks.
    pub missing: Vec<Row>,
    pub torn: Vec<TornRecord>,
    pub routes: Vec<RoutingTable>,
    pub replicas: Vec<Asked>,
    pub notes: Vec<String>,
}

/// A record that a write which died has left without some of its fields.
#[derive(Serialize)]
pub struct TornRecord {
    pub replica: String,
    pub record: String,
}

#[derive(Serialize)]
pub struct RoutingTable {
    pub replica: String,
    pub table: String,
    pub routes: Vec<HeldRoute>,
}

#[derive(Serialize)]
pub struct HeldRoute {
    #[serde(flatten)]
    pub route: Route,
    /// Nothing, outside table 40.
    pub owner: Option<Owner>,
    pub record: Option<String>,
}

#[derive(Serialize)]
pub struct Asked {
    pub namespace: String,
    pub name: String,
    pub ready: bool,
    pub error: Option<String>,
}

type Contents = (Reading, Option<Vec<(String, Vec<Route>)>>, RouteRecords);
type PodsByAddress = BTreeMap<Ipv4Addr, Key>;

impl Query {
    pub async fn on(&self, client: &Client) -> anyhow::Result<Holdings> {
        let mut holdings = Holdings::default();
        let (replicas, pods) = self.find(Link::quiet(client, self.timeout), &mut holdings.notes).await?;
        let read = async |replica: &Replica| {
            let contents = tokio::time::timeout(self.timeout, self.read(client, &replica.identity)).await;
            contents
                .unwrap_or_else(|_| Err(format!("no answer in {:?}; check the pod, or raise --timeout", self.timeout)))
        };
        for (replica, contents) in replicas.iter().zip(join_all(replicas.iter().map(read)).await) {
            let pod = &replica.identity.pod;
            let error = contents.map(|contents| holdings.add(pod.name(), contents, &pods)).err();
            let (namespace, name) = (pod.namespace().into(), pod.name().into());
            holdings.replicas.push(Asked { namespace, name, ready: replica.life.ready, error });
        }
        Ok(holdings)
    }

    /// The replicas are those that the controller would call, so no other pod is sent the password.
    async fn find(&self, link: Link<'_>, notes: &mut Vec<String>) -> anyhow::Result<(Vec<Replica>, PodsByAddress)> {
        let (mut index, mut deployments, mut pods) = (Index::default(), Vec::new(), PodsByAddress::new());
        let home = self.namespace.as_deref().unwrap_or(link.client.default_namespace());
        let add = |object: slim::Deployment| {
            let key = slim::key(&object);
            let cnf = object.project().filter(|_| self.namespace.as_ref().is_none_or(|only| only == key.namespace()));
            deployments.extend(cnf.map(|cnf| (key, cnf)));
            Ok(())
        };
        let sight = each_in_sight(link, DEPLOYMENTS, home, add).await?;
        ensure!(sight != Sight::Nowhere, "you may not list Deployments in {home}; give the CNF's namespace with -n");
        let within =
            if sight == Sight::Home || self.namespace.is_some() { format!(" in {home}") } else { String::new() };
        let purpose = self.choose(deployments.iter().map(|(_, cnf)| cnf.purpose.as_str()).collect(), &within)?;
        for (key, cnf) in deployments.into_iter().filter(|(_, cnf)| cnf.purpose == purpose) {
            index.apply(Event::Deployment(key, Some(cnf)));
        }
        let home = index.state().cnfs.keys().next().map_or(home, Key::namespace).to_owned();
        let add = |object| {
            let (key, pod) = projected(object);
            // A pod's owner can write any secondary address into its annotations, so a primary one counts for more.
            for address in addresses_of(&pod) {
                if pod.address == Some(address) || !pods.contains_key(&address) {
                    pods.insert(address, key.clone());
                }
            }
            index.apply(Event::Pod(key, Some(pod)));
            Ok(())
        };
        match each_in_sight(link, PODS, &home, add).await? {
            Sight::Everywhere => {}
            Sight::Home => notes.push(format!("You may list pods only in {home}, so no other pod is named.")),
            Sight::Nowhere => {
                return Err(anyhow!("you may not list the CNF's pods in {home}; ask for that permission"));
            }
        }
        let cnfs = &index.state().cnfs;
        let replicas: Vec<_> = cnfs.values().flat_map(|cnf| cnf.replicas.clone()).collect();
        ensure!(
            !replicas.is_empty(),
            "the CNF {} has no replica with an address; check its pods, which must carry the sdewanPurpose label too",
            some_of(&Vec::from_iter(cnfs.keys()))
        );
        Ok((replicas, pods))
    }

    /// The purpose to read, of those that exist. `within` says where they were looked for.
    fn choose(&self, purposes: BTreeSet<&str>, within: &str) -> anyhow::Result<String> {
        match (self.purpose.as_deref(), Vec::from_iter(purposes).as_slice()) {
            (None, []) => bail!("there is no CNF{within}: no Deployment has the label sdewanPurpose"),
            (None, &[only]) => Ok(only.into()),
            (None, several) => bail!("there are several CNFs{within}, so give --cnf one of {}", some_of(several)),
            (Some(given), purposes) if purposes.contains(&given) => Ok(given.into()),
            (Some(given), []) => {
                bail!("no Deployment{within} has the label sdewanPurpose={given}; there is no CNF of any purpose")
            }
            (Some(given), others) => bail!(
                "no Deployment{within} has the label sdewanPurpose={given}; the purposes that exist: {}",
                some_of(others)
            ),
        }
    }

    async fn read(&self, client: &Client, replica: &Identity) -> Result<Contents, String> {
        let credentials = secrets::credentials(client, replica).await.map_err(|error| match error {
            secrets::Error::Forbidden(secret) => format!("you may not read its Secret {secret}; ask for `get` on it"),
            other => other.to_string(),
        })?;
        let endpoint = self.dialling.endpoint(replica.address, replica.pod.namespace());
        if self.direct {
            return contents(&endpoint, &credentials).await;
        }
        let port = endpoint.port(&credentials);
        tunnel::to(client, &replica.pod, port, async |near_end| {
            contents(&endpoint.through(near_end), &credentials).await
        })
        .await
    }
}

async fn contents(endpoint: &Endpoint, credentials: &Credentials) -> Result<Contents, String> {
    let session = Session::open(endpoint, credentials, Default::default()).await.map_err(|error| error.to_string())?;
    let reading = session.read().await.map_err(|error| error.to_string())?;
    Ok((reading, session.route_listing().await, session.route_records().await.unwrap_or_default()))
}

impl Holdings {
    fn add(&mut self, replica: &str, (reading, tables, records): Contents, pods: &PodsByAddress) {
        let (held, missing) = owners::rows(replica, &reading, pods);
        self.items.extend(held);
        self.missing.extend(missing);
        let torn_routes = Vec::from_iter(records.torn.iter().map(OwnRoute::name));
        for record in owners::torn(&reading).into_iter().chain(torn_routes.iter().map(String::as_str)) {
            let name = if record.is_empty() { "with no name" } else { record };
            self.notes.push(format!(
                "Replica {replica} has a torn record {name}, from a write that was cut short. Do not delete it: that \
                 can take one of the CNF's own rules. It does no harm, and goes when the replica restarts."
            ));
            self.torn.push(TornRecord { replica: replica.into(), record: record.into() });
        }
        let mut note = |holds: bool, text: &str| self.notes.extend(holds.then(|| format!("Replica {replica} {text}")));
        note(reading.generation == Generation::ListsOnly, "does not show its kernel, so these are its records alone.");
        note(reading.lists_are_garbled, "has lists that have run into each other; restart it to clear them.");
        note(tables.is_none(), "does not list its routes.");
        let is_shown =
            |name: &str| name.parse().map_or(true, |table: Table| table.is_for_uplinks() || table == Table::MAIN);
        let mut tables: Vec<_> = tables.into_iter().flatten().filter(|(table, _)| is_shown(table)).collect();
        tables.sort_by_key(|(table, _)| table.parse::<Table>().ok());
        for (table, routes) in tables {
            let held = |route: Route| {
                let found = (table.parse() == Ok(Table::WAN)).then(|| owners::of_route(&route, &records));
                HeldRoute {
                    owner: found.as_ref().map(|(owner, _)| *owner),
                    record: found.and_then(|(_, name)| name),
                    route,
                }
            };
            let routes = routes.into_iter().map(held).collect();
            self.routes.push(RoutingTable { replica: replica.into(), table, routes });
        }
    }
}

//! For tests: an index that is fed manifests, as the watches would feed it. Objects are named as in the lab.

use std::net::Ipv4Addr;

use lab::{manifest_of_app, manifest_of_pod, manifest_of_route};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    api,
    cluster::slim::{self, Ours},
    index::{Index, Mode, Policy},
    model::{Change, CrdState, Deployment, Desire, DesiredState, Event, Key, Kind, Labels, Table, WatchState},
};

pub fn key(name: &str) -> Key {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    Key::new(namespace, name)
}

fn decode<T: DeserializeOwned>(manifest: Value) -> T {
    serde_json::from_str(&manifest.to_string()).unwrap()
}

fn labels(wan: Option<&str>) -> Option<Labels> {
    wan.map(|wan| Labels::new(&[("wan".into(), wan.into())].into()))
}

pub struct World {
    pub index: Index,
    generation: i64,
}

impl World {
    /// Everything is listed, `cnf1` has no replica yet, and tables 40 and 2 are allowed.
    pub fn new(policy: Policy) -> Self {
        Self::starting_with(policy, Event::Watch(Kind::Routes, WatchState::Listed))
    }

    pub fn without_routes_crd() -> Self {
        Self::starting_with(Policy::default(), Event::Crd(Kind::Routes, CrdState::Missing))
    }

    fn starting_with(policy: Policy, of_routes: Event) -> Self {
        let policy = Policy { routing_tables: vec![Table::WAN, Table(2)], ..policy };
        let mut world = Self { index: Index::new(policy, Mode::Run), generation: 0 };
        for kind in [Kind::Applications, Kind::Deployments, Kind::Namespaces, Kind::Nodes, Kind::Pods] {
            world.index.apply(Event::Watch(kind, WatchState::Listed));
        }
        world.index.apply(of_routes);
        world.cnf("cnf1", Some("cnf1"));
        world
    }

    pub fn state(&self) -> &DesiredState {
        self.index.state()
    }

    pub fn cnf(&mut self, name: &str, purpose: Option<&str>) -> Change {
        let selector = api::LabelSelector::default().parse().unwrap();
        self.index.apply(Event::Deployment(key(name), purpose.map(|it| Deployment { purpose: it.into(), selector })))
    }

    pub fn pod(&mut self, name: &str, n: u32, mut changes: Value) -> Change {
        changes["metadata"]["uid"] = name.into();
        let pod: slim::Pod = decode(manifest_of_pod(name, n, &changes));
        self.index.apply(Event::Pod(key(name), Some(pod.project_for_links(true))))
    }

    /// A ready pod of the Deployment that its name begins with: `cnf1-a` is of `cnf1`.
    pub fn replica(&mut self, name: &str, n: u32, changes: Value) -> Change {
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": "", "controller": true});
        let mut replica = json!({
            "metadata": {"labels": {"app": "cnf", api::PURPOSE_LABEL: "any"}, "ownerReferences": [owner]},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        json_patch::merge(&mut replica, &changes);
        self.pod(name, n, replica)
    }

    pub fn remove_pod(&mut self, name: &str) -> Change {
        self.index.apply(Event::Pod(key(name), None))
    }

    /// A new generation of the application, with our finalizer.
    pub fn app(&mut self, name: &str, spec: Value) -> Change {
        self.generation += 1;
        self.app_with(name, json!({"spec": spec}))
    }

    /// The same with no new generation.
    pub fn app_with(&mut self, name: &str, changes: Value) -> Change {
        let metadata = json!({"uid": name, "generation": self.generation, "finalizers": [api::FINALIZER]});
        let mut manifest = manifest_of_app(name, &json!({"metadata": metadata}));
        json_patch::merge(&mut manifest, &changes);
        let application = decode::<slim::Application>(manifest).project();
        self.index.apply(Event::Application(key(name), Some(Box::new(application))))
    }

    pub fn begin_deleting(&mut self, name: &str, spec: Value) -> Change {
        self.app_with(name, json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}, "spec": spec}))
    }

    pub fn remove_app(&mut self, name: &str) -> Change {
        self.index.apply(Event::Application(key(name), None))
    }

    /// A route by `net1` for `cnf1` with our finalizer, but for these changes. Each new one is the youngest.
    pub fn route(&mut self, name: &str, changes: Value) -> Change {
        self.generation += 1;
        let metadata = json!({"uid": name, "generation": self.generation, "finalizers": [api::FINALIZER]});
        let mut manifest = manifest_of_route(name, &json!({"metadata": metadata}));
        json_patch::merge(&mut manifest, &changes);
        let mut route = decode::<slim::Route>(manifest).project();
        route.created = self.state().routes.get(&key(name)).map_or(self.generation, |it| it.resource.created);
        self.index.apply(Event::Route(key(name), Some(Box::new(route))))
    }

    pub fn remove_route(&mut self, name: &str) -> Change {
        self.index.apply(Event::Route(key(name), None))
    }

    /// With this value of the label `wan`, or gone.
    pub fn namespace(&mut self, name: &str, wan: Option<&str>) -> Change {
        self.index.apply(Event::Namespace(Key::cluster_wide(name), labels(wan)))
    }

    pub fn node(&mut self, name: &str, wan: Option<&str>) -> Change {
        self.index.apply(Event::Node(Key::cluster_wide(name), labels(wan)))
    }

    pub fn desires(&self, cnf: &str) -> Vec<(Ipv4Addr, Desire)> {
        let addresses = self.state().cnfs.get(&key(cnf)).into_iter().flat_map(|cnf| &cnf.addresses);
        addresses.map(|(&address, demand)| (address, demand.desire().clone())).collect()
    }
}

//! Reads all that decides a site's steering, but for its pods, and puts it into the controller's own index.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::Ipv4Net;

use super::{
    Spool, Stored,
    fault::Fault,
    kind::{Kind, Target},
    link::Link,
};
use crate::{
    api::Flags,
    cluster::slim::{self, Ours},
    index::{Index, Mode},
    model::{
        self, Application, Deployment, Event, Key, Labels, Policy, RouteResource, RouteTable, Selector, Table,
        WatchState,
    },
};

/// The namespace of a CNF that is taken to exist, because the user may not list Deployments.
pub const UNSEEN: &str = "";

/// An object as it would be, or nothing if it would go.
pub struct Edit {
    pub target: Target,
    pub after: Option<Stored>,
}

/// Which applications a survey reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    EditedNamespaces,
    Site,
}

/// Edits as the index takes them. Pods are kept apart, since they pass through the index one at a time.
#[derive(Default)]
pub struct Changes {
    pub events: Vec<Event>,
    /// A pod's new labels, or nothing if it goes.
    pub pods: BTreeMap<Key, Option<Labels>>,
    pub deleted_namespaces: BTreeSet<String>,
}

#[derive(Default)]
pub struct Survey {
    applications: BTreeMap<Key, Application>,
    /// Empty, unless a route is edited.
    declared: BTreeMap<Key, RouteResource>,
    cnfs: BTreeMap<Key, Deployment>,
    /// Empty, if no application needs them or the user may not list them.
    namespaces: BTreeMap<Key, Labels>,
    /// Nothing, if no application needs them or the user may not list them.
    nodes: Option<BTreeMap<Key, Labels>>,
    /// Each set of the controller's flags, with how many statuses report it. There is one, but for outdated statuses.
    flags: Vec<(Flags, usize)>,
    /// The applications whose status says that they steer some pod.
    pub steering: BTreeSet<Key>,
    /// Each ready replica's routes, by CNF and table, as far as statuses report them.
    pub routes: BTreeMap<(Key, Table), Vec<RouteTable>>,
    pub hides_namespaces: bool,
    pub hides_nodes: bool,
    /// What could not be read.
    pub notes: Vec<String>,
}

impl Survey {
    pub async fn read(link: Link<'_>, spool: &Spool, edits: &[Edit], reach: Reach) -> Result<(Self, Changes), Fault> {
        let mut survey = Self::default();
        let homes: BTreeSet<_> =
            edits.iter().map(|edit| edit.target.namespace(link)).filter(|it| !it.is_empty()).collect();
        survey.read_applications(link, &homes, reach).await?;
        // A route counts only in its CNF's namespace, so no other can be its rival.
        let of_routes = edits.iter().filter(|edit| edit.target.kind.is_route()).map(|edit| edit.target.namespace(link));
        for namespace in BTreeSet::from_iter(of_routes) {
            let add = |object: slim::Route| {
                survey.declared.insert(slim::key(&object), object.project());
                Ok(())
            };
            link.each_if_allowed(&Kind::of::<slim::Route>().path(Some(namespace)), add).await?;
        }
        let sees_cnfs = survey.read_cnfs(link, &homes).await?;
        let changes = survey.changes(link, spool, edits)?;
        if !sees_cnfs {
            survey.assume_cnfs(&changes);
        }
        if survey.all_applications(&changes).any(|it| it.scope().is_some_and(|scope| scope.namespaces.is_some())) {
            let add = |object: slim::Namespace| {
                survey.namespaces.insert(slim::key(&object), object.project());
                Ok(())
            };
            survey.hides_namespaces = !link.each_if_allowed("/api/v1/namespaces", add).await?;
        }
        if survey.all_applications(&changes).any(|it| it.scope().is_some_and(|scope| scope.nodes.is_some())) {
            let mut nodes = BTreeMap::new();
            let add = |object: slim::Node| {
                nodes.insert(slim::key(&object), object.project());
                Ok(())
            };
            survey.hides_nodes = !link.each_if_allowed("/api/v1/nodes", add).await?;
            survey.nodes = (!survey.hides_nodes).then_some(nodes);
        }
        Ok((survey, changes))
    }

    async fn read_applications(&mut self, link: Link<'_>, homes: &BTreeSet<&str>, reach: Reach) -> Result<(), Fault> {
        let mut add = |object: slim::Application| {
            self.learn_from_status(&object);
            self.applications.insert(slim::key(&object), object.project());
            Ok(())
        };
        let kind = Kind::application();
        if reach == Reach::EditedNamespaces || !link.each_if_allowed(&kind.path(None), &mut add).await? {
            for home in homes {
                link.each_if_allowed(&kind.path(Some(home)), &mut add).await?;
            }
            self.notes.push("you may not list every application, and another may steer these pods too".into());
        }
        Ok(())
    }

    fn learn_from_status(&mut self, object: &slim::Application) {
        let Some(status) = object.status() else { return };
        if status.steered_pods > Some(0) {
            self.steering.insert(slim::key(object));
        }
        if let Some(flags) = status.policy.as_ref().and_then(|policy| policy.flags.as_ref()) {
            match self.flags.iter_mut().find(|(known, _)| known == flags) {
                Some((_, count)) => *count += 1,
                None => self.flags.push((flags.clone(), 1)),
            }
        }
        let (Some(namespace), Some(name), Some(purpose)) = (&status.cnf_namespace, &status.cnf, &status.purpose) else {
            return;
        };
        let cnf = Key::new(namespace, name);
        let ready = status.replicas.iter().filter(|replica| replica.ready);
        for (table, routes) in ready.filter_map(|replica| replica.routes.as_ref()?.parse()) {
            let known = self.routes.entry((cnf.clone(), table)).or_default();
            known.extend((!known.contains(&routes)).then_some(routes));
        }
        self.cnfs.insert(cnf, Deployment { purpose: purpose.clone(), selector: Selector::default() });
    }

    /// Returns whether the user may list them all. If not, the CNFs that statuses name stand in for the rest.
    async fn read_cnfs(&mut self, link: Link<'_>, homes: &BTreeSet<&str>) -> Result<bool, Fault> {
        let mut listed = BTreeMap::new();
        let mut add = |object: slim::Deployment| {
            let key = slim::key(&object);
            listed.extend(object.project().map(|cnf| (key, cnf)));
            Ok(())
        };
        if link.each_if_allowed("/apis/apps/v1/deployments", &mut add).await? {
            self.cnfs = listed;
            return Ok(true);
        }
        for home in homes {
            link.each_if_allowed(&format!("/apis/apps/v1/namespaces/{home}/deployments"), &mut add).await?;
        }
        self.cnfs.append(&mut listed);
        Ok(false)
    }

    /// Gives a CNF to each purpose that the edits name and that has no known one.
    fn assume_cnfs(&mut self, changes: &Changes) {
        for purpose in edited_applications(changes).filter_map(Application::purpose) {
            if self.cnfs.values().all(|cnf| cnf.purpose != purpose) {
                self.notes.push(format!("you may not list Deployments, so {purpose} is taken to have a CNF"));
                let cnf = Deployment { purpose: purpose.into(), selector: Selector::default() };
                self.cnfs.insert(Key::new(UNSEEN, purpose), cnf);
            }
        }
    }

    fn all_applications<'a>(&'a self, changes: &'a Changes) -> impl Iterator<Item = &'a Application> {
        self.applications.values().chain(edited_applications(changes))
    }

    fn changes(&self, link: Link<'_>, spool: &Spool, edits: &[Edit]) -> Result<Changes, Fault> {
        let mut changes = Changes::default();
        for Edit { target, after } in edits {
            let key = Key::new(target.namespace(link), &target.name);
            let json = after.map(|stored| spool.get::<Box<serde_json::value::RawValue>>(stored)).transpose()?;
            let json = json.as_ref().map(|json| json.get());
            match (target.kind.gvk.kind.as_str(), json) {
                ("Pod", _) => {
                    let pod = json.map(serde_json::from_str::<slim::Pod>).transpose()?;
                    changes.pods.insert(key, pod.map(|pod| pod.project(false).labels));
                }
                ("Node", _) => {
                    let node = json.map(serde_json::from_str::<slim::Node>).transpose()?;
                    changes.events.push(Event::Node(key, node.map(slim::Node::project)));
                }
                ("Deployment", _) => {
                    let cnf = json.and_then(|json| serde_json::from_str::<slim::Deployment>(json).ok()?.project());
                    changes.events.push(Event::Deployment(key, cnf));
                }
                ("Namespace", Some(json)) => {
                    let mut namespace: slim::Namespace = serde_json::from_str(json)?;
                    // The server always sets this label.
                    kube::ResourceExt::labels_mut(&mut namespace)
                        .insert("kubernetes.io/metadata.name".into(), key.name().into());
                    changes.events.push(Event::Namespace(key, Some(namespace.project())));
                }
                ("Namespace", None) => {
                    let applications = self.applications.range(Key::range(Some(key.name())));
                    changes.events.extend(applications.map(|(key, _)| Event::Application(key.clone(), None)));
                    let cnfs = self.cnfs.range(Key::range(Some(key.name())));
                    changes.events.extend(cnfs.map(|(key, _)| Event::Deployment(key.clone(), None)));
                    changes.deleted_namespaces.insert(key.name().into());
                }
                (_, json) if target.kind.is_route() => {
                    let mut route = json.map(serde_json::from_str::<slim::Route>).transpose()?.map(|it| it.project());
                    if let Some(route) = &mut route {
                        take_place_of(self.declared.get(&key), route);
                    }
                    changes.events.push(Event::Route(key, route.map(Box::new)));
                }
                (_, Some(json)) => {
                    let mut application = serde_json::from_str::<slim::Application>(json)?.project();
                    take_place_of(self.applications.get(&key), &mut application);
                    changes.events.push(Event::Application(key, Some(Box::new(application))));
                }
                (_, None) => changes.events.push(Event::Application(key, None)),
            }
        }
        Ok(changes)
    }

    pub fn knows_flags(&self) -> bool {
        !self.flags.is_empty()
    }

    /// The controller's flags. Until a status reports them, flags that allow all that the applications ask for.
    fn policy(&self, changes: &Changes) -> Policy {
        if let Some((flags, _)) = self.flags.iter().max_by_key(|(_, count)| count) {
            let mut policy = flags.policy();
            policy.cnf_namespaces.push(UNSEEN.into());
            return policy;
        }
        let table = |it: &Application| Some(it.spec.as_ref().ok()?.traffic.as_ref().ok()?.table);
        let routing_tables = self.all_applications(changes).filter_map(table).collect();
        Policy { routing_tables, secondary_cidrs: vec![Ipv4Net::default()], ..Policy::default() }
    }

    /// The index of the site as it is, and as it would be. Neither has a pod.
    pub fn indexes(&self, changes: &Changes) -> [Index; 2] {
        let mut indexes = [(); 2].map(|()| Index::new(self.policy(changes), Mode::DryRun));
        for index in &mut indexes {
            let cnfs = self.cnfs.iter().map(|(key, cnf)| Event::Deployment(key.clone(), Some(cnf.clone())));
            let namespaces = self.namespaces.iter().map(|(key, it)| Event::Namespace(key.clone(), Some(it.clone())));
            let nodes = self.nodes.iter().flatten().map(|(key, it)| Event::Node(key.clone(), Some(it.clone())));
            let nodes_listed = self.nodes.iter().map(|_| Event::Watch(model::Kind::Nodes, WatchState::Listed));
            let applications =
                self.applications.iter().map(|(key, it)| Event::Application(key.clone(), Some(Box::new(it.clone()))));
            let routes = self.declared.iter().map(|(key, it)| Event::Route(key.clone(), Some(Box::new(it.clone()))));
            for event in cnfs.chain(namespaces).chain(nodes).chain(nodes_listed).chain(applications).chain(routes) {
                index.apply(event);
            }
        }
        for event in &changes.events {
            indexes[1].apply(event.clone());
        }
        indexes
    }
}

/// Gives an edited resource the age and the uid of the stored one. A new resource is the youngest.
fn take_place_of<S>(stored: Option<&model::Resource<S>>, edited: &mut model::Resource<S>) {
    edited.created = stored.map_or(i64::MAX, |stored| stored.created);
    edited.uid = stored.map(|stored| stored.uid.clone()).unwrap_or_default();
}

fn edited_applications(changes: &Changes) -> impl Iterator<Item = &Application> {
    changes.events.iter().filter_map(|event| match event {
        Event::Application(_, application) => application.as_deref(),
        _ => None,
    })
}

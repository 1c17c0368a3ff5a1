//! All but the pods that decides a site's steering, as it is or as it would be after some edits.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::Ipv4Net;

use super::{
    Spool, Stored,
    fault::Fault,
    kind::{Kind, Target},
    link::Link,
    steering::Placed,
};
use crate::{
    api::{Spec, Status},
    cluster::slim,
    model::{self, Key, Labels, Pod, Reason, Selection, Surroundings, Table},
};

/// An object as it would be, or nothing if it would go.
pub struct Edit {
    pub target: Target,
    pub after: Option<Stored>,
}

impl Edit {
    pub fn may_steer(kind: &Kind) -> bool {
        kind.is_application()
            || kind.is_namespace()
            || kind.is("", "Node")
            || kind.is("", "Pod")
            || kind.is("apps", "Deployment")
    }
}

#[derive(Clone, Default)]
pub struct Survey {
    pub applications: BTreeMap<Key, Application>,
    /// Each with its purpose.
    cnfs: BTreeMap<Key, String>,
    pub namespaces: BTreeMap<String, Labels>,
    /// Empty until they are needed.
    pub nodes: BTreeMap<Key, Labels>,
    /// The labels of the pods that are edited, or nothing for one that goes.
    pub edited_pods: BTreeMap<Key, Option<Labels>>,
    flags: Flags,
    /// What could not be read.
    pub notes: Vec<String>,
}

#[derive(Clone)]
pub struct Application {
    pub purpose: Option<String>,
    spec: Stored,
    reported_cnf: Option<Key>,
    created: i64,
    selects_nodes: bool,
}

/// The controller's flags, as far as the applications' statuses show them. The rest are taken to be the defaults.
#[derive(Clone, Default)]
struct Flags {
    confines_all: bool,
    confines_none: bool,
    secondary_cidrs: Option<Vec<Ipv4Net>>,
    /// With their purposes. `--cnf-namespaces` may rule out the others.
    cnfs_in_use: BTreeMap<Key, String>,
    are_cnfs_hidden: bool,
    are_nodes_hidden: bool,
    /// Whether each is among `--routing-tables`.
    tables: BTreeMap<Table, bool>,
}

/// Equal placements select the same pods.
#[derive(PartialEq)]
pub struct Placement {
    pub cnf: Key,
    confined: bool,
    spec: Stored,
}

impl Application {
    fn new(spool: &Spool, object: slim::Application, reported_cnf: Option<Key>) -> Result<Self, Fault> {
        let (spec, application) = (spool.put(&object.spec().ok())?, object.project());
        let selects_nodes = application.scope().is_some_and(|scope| scope.nodes.is_some());
        let (purpose, created) = (application.purpose().map(String::from), application.created);
        Ok(Self { purpose, spec, reported_cnf, created, selects_nodes })
    }
}

impl Flags {
    /// Returns the CNF that the status names.
    fn learn(&mut self, key: &Key, application: &model::Application, status: &Status) -> Option<Key> {
        let table = application.spec.as_ref().ok().and_then(|spec| Some(spec.traffic.as_ref().ok()?.table));
        let verdict =
            status.ready().filter(|_| status.describes(application)).and_then(|ready| match ready.reason.parse() {
                Ok(Reason::TableNotAllowed) => Some(false),
                Ok(Reason::InSync) => Some(true),
                _ => None,
            });
        self.tables.extend(table.zip(verdict));
        let uses_network = application.scope().is_some_and(|scope| scope.network.is_some());
        let (cnf, policy) = (Key::new(status.cnf_namespace.as_ref()?, status.cnf.as_ref()?), status.policy.as_ref()?);
        let is_near = cnf.namespace() == key.namespace();
        self.confines_all |= is_near && policy.confined;
        self.confines_none |= !is_near && !policy.confined;
        if !policy.secondary_cidrs.is_empty() || uses_network && self.secondary_cidrs.is_none() {
            self.secondary_cidrs = Some(policy.secondary_cidrs.iter().filter_map(|it| it.parse().ok()).collect());
        }
        self.cnfs_in_use.insert(cnf.clone(), status.purpose.clone()?);
        Some(cnf)
    }
}

impl Survey {
    pub async fn read(link: Link<'_>, spool: &Spool, edits: &[Edit]) -> Result<Self, Fault> {
        let mut survey = Self::default();
        let mut add = |object: slim::Application| {
            let (key, status) = (slim::key(&object), object.status().cloned().unwrap_or_default());
            let application = object.clone().project();
            let reported_cnf = survey.flags.learn(&key, &application, &status);
            if !application.deleting {
                survey.applications.insert(key, Application::new(spool, object, reported_cnf)?);
            }
            Ok(())
        };
        let kind = Kind::application();
        if !link.each_if_allowed(&kind.path(None), &mut add).await? {
            let homes: BTreeSet<_> = edits.iter().map(|edit| edit.target.namespace(link)).collect();
            for home in homes.into_iter().filter(|home| !home.is_empty()) {
                link.each_if_allowed(&kind.path(Some(home)), &mut add).await?;
            }
            survey.notes.push("you may not list every application, and another may steer these pods too".into());
        }
        let add = |object: slim::Deployment| {
            let key = slim::key(&object);
            survey.cnfs.extend(object.project().map(|cnf| (key, cnf.purpose)));
            Ok(())
        };
        if !link.each_if_allowed("/apis/apps/v1/deployments", add).await? {
            (survey.cnfs, survey.flags.are_cnfs_hidden) = (survey.flags.cnfs_in_use.clone(), true);
            survey.notes.push("you may not list Deployments, so each purpose is taken to have a CNF".into());
        }
        let add = |object: slim::Namespace| {
            survey.namespaces.insert(slim::key(&object).name().into(), object.project());
            Ok(())
        };
        if !link.each_if_allowed("/api/v1/namespaces", add).await? {
            survey.notes.push("you may not list namespaces, so no namespaceSelector is taken to match".into());
        }
        Ok(survey)
    }

    pub fn selects_nodes(&self) -> bool {
        self.applications.values().any(|application| application.selects_nodes)
    }

    pub async fn read_nodes(&mut self, link: Link<'_>) -> Result<(), Fault> {
        let add = |object: slim::Node| {
            self.nodes.insert(slim::key(&object), object.project());
            Ok(())
        };
        if !link.each_if_allowed("/api/v1/nodes", add).await? {
            self.flags.are_nodes_hidden = true;
            self.notes.push("you may not list nodes, so each nodeSelector is taken to match".into());
        }
        Ok(())
    }

    pub fn surroundings(&self, key: &Key, pod: &Pod) -> Surroundings<'_> {
        let node = pod.node.as_ref().and_then(|node| self.nodes.get(node));
        Surroundings { namespace: self.namespaces.get(key.namespace()), node }
    }

    /// Nothing, if it would go.
    pub fn pod(&self, key: &Key, running: &Pod) -> Option<Pod> {
        let labels = self.edited_pods.get(key).map_or(Some(&running.labels), Option::as_ref)?;
        Some(Pod { labels: labels.clone(), ..running.clone() })
    }

    /// Whether the controller allows the table, if some application's status tells.
    pub fn allows(&self, table: Table) -> Option<bool> {
        self.flags.tables.get(&table).copied().or((table == Table::WAN).then_some(true))
    }

    pub fn edited(&self, link: Link<'_>, spool: &Spool, edits: &[Edit]) -> Result<Self, Fault> {
        let mut survey = self.clone();
        for Edit { target, after } in edits {
            let key = Key::new(target.namespace(link), &target.name);
            match *after {
                Some(after) if target.kind.is_application() => {
                    let before = self.applications.get(&key);
                    let edited =
                        Application::new(spool, spool.get(after)?, before.and_then(|it| it.reported_cnf.clone()))?;
                    // A new application is the youngest.
                    survey
                        .applications
                        .insert(key, Application { created: before.map_or(i64::MAX, |it| it.created), ..edited });
                }
                None if target.kind.is_application() => drop(survey.applications.remove(&key)),
                Some(after) if target.kind.is_namespace() => {
                    let labels = spool.get::<slim::Namespace>(after)?.project();
                    survey.namespaces.entry(key.name().into()).and_modify(|before| *before = labels);
                }
                None if target.kind.is_namespace() => {
                    survey.namespaces.remove(key.name());
                    survey.applications.retain(|application, _| application.namespace() != key.name());
                    survey.cnfs.retain(|cnf, _| cnf.namespace() != key.name());
                }
                Some(after) if target.kind.is("", "Node") => {
                    drop(survey.nodes.insert(key, spool.get::<slim::Node>(after)?.project()))
                }
                None if target.kind.is("", "Node") => drop(survey.nodes.remove(&key)),
                after if target.kind.is("", "Pod") => {
                    let labels =
                        after.map(|it| spool.get::<slim::Pod>(it)).transpose()?.map(|it| it.project(false).labels);
                    survey.edited_pods.insert(key, labels);
                }
                after => match after.and_then(|it| spool.get::<slim::Deployment>(it).ok()?.project()) {
                    Some(cnf) => drop(survey.cnfs.insert(key, cnf.purpose)),
                    None => drop(survey.cnfs.remove(&key)),
                },
            }
        }
        Ok(survey)
    }

    /// Nothing, if there is no such application, or not exactly one CNF for it.
    pub fn placement(&self, key: &Key) -> Option<Placement> {
        let Application { purpose, spec, reported_cnf, .. } = self.applications.get(key)?;
        let is_near = |cnf: &Key| cnf.namespace() == key.namespace();
        let rank =
            |cnf: &Key| (Some(cnf) == reported_cnf.as_ref(), is_near(cnf), self.flags.cnfs_in_use.contains_key(cnf));
        let mut cnfs: Vec<_> = self.cnfs.iter().filter(|it| Some(it.1) == purpose.as_ref()).map(|it| it.0).collect();
        cnfs.sort_by_key(|cnf| rank(cnf));
        let cnf = match cnfs[..] {
            [] if self.flags.are_cnfs_hidden => Key::new("", purpose.as_ref()?),
            [.., second, first] if rank(second) == rank(first) => return None,
            _ => cnfs.pop()?.clone(),
        };
        let confined = self.flags.confines_all || !self.flags.confines_none && !is_near(&cnf);
        Some(Placement { cnf, confined, spec: *spec })
    }

    /// Or else why the application steers nothing.
    pub fn placed(&self, spool: &Spool, key: &Key, placement: Placement) -> Result<Result<Placed, String>, Fault> {
        let Placement { cnf, confined, spec } = placement;
        let spec = spool.get::<Option<Spec>>(spec)?.unwrap_or_default().parse();
        let ranges = self.flags.secondary_cidrs.clone().unwrap_or(vec![Ipv4Net::default()]);
        let selection = Selection::new(&spec, key.namespace(), confined, Some(cnf.clone()), &ranges);
        let created = self.applications.get(key).map_or(i64::MAX, |it| it.created);
        let placed = selection.and_then(|mut selection| {
            selection.scope.nodes.take_if(|_| self.flags.are_nodes_hidden);
            Ok(Placed { application: key.clone(), cnf, selection, traffic: spec.traffic?, created })
        });
        Ok(placed.map_err(|problem| problem.message))
    }
}

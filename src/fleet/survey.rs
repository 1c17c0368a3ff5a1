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
    model::{Key, Labels, Selection},
};

/// An object as it would be, or nothing if it would go.
pub struct Edit {
    pub target: Target,
    pub after: Option<Stored>,
}

impl Edit {
    pub fn may_steer(kind: &Kind) -> bool {
        kind.is_application() || kind.is_namespace() || kind.is("apps", "Deployment")
    }
}

#[derive(Clone, Default)]
pub struct Survey {
    pub applications: BTreeMap<Key, Application>,
    /// Each with its purpose.
    cnfs: BTreeMap<Key, String>,
    pub namespaces: BTreeMap<String, Labels>,
    flags: Flags,
    /// What could not be read.
    pub notes: Vec<String>,
}

#[derive(Clone)]
pub struct Application {
    pub purpose: Option<String>,
    spec: Stored,
    reported_cnf: Option<Key>,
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
}

/// Equal placements select the same pods.
#[derive(PartialEq)]
pub struct Placement {
    pub cnf: Key,
    confined: bool,
    spec: Stored,
}

impl Flags {
    /// Returns the CNF that the status names.
    fn learn(&mut self, application: &Key, uses_network: bool, status: &Status) -> Option<Key> {
        let (cnf, policy) = (Key::new(status.cnf_namespace.as_ref()?, status.cnf.as_ref()?), status.policy.as_ref()?);
        let is_near = cnf.namespace() == application.namespace();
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
            let (spec, application) = (object.spec().ok(), object.project());
            let uses_network = application.scope().is_some_and(|scope| scope.network.is_some());
            let reported_cnf = survey.flags.learn(&key, uses_network, &status);
            if !application.deleting {
                let (purpose, spec) = (application.purpose().map(String::from), spool.put(&spec)?);
                survey.applications.insert(key, Application { purpose, spec, reported_cnf });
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

    pub fn edited(&self, link: Link<'_>, spool: &Spool, edits: &[Edit]) -> Result<Self, Fault> {
        let mut survey = self.clone();
        for Edit { target, after } in edits {
            let key = Key::new(target.namespace(link), &target.name);
            match *after {
                Some(after) if target.kind.is_application() => {
                    let object = spool.get::<slim::Application>(after)?;
                    let (spec, application) = (object.spec().ok(), object.project());
                    let (purpose, spec) = (application.purpose().map(String::from), spool.put(&spec)?);
                    let reported_cnf = self.applications.get(&key).and_then(|it| it.reported_cnf.clone());
                    survey.applications.insert(key, Application { purpose, spec, reported_cnf });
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
        let Application { purpose, spec, reported_cnf } = self.applications.get(key)?;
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
        Ok(selection.map(|selection| Placed { cnf, selection }).map_err(|problem| problem.message))
    }
}

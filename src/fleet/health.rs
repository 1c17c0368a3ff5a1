//! What status says of an application's pods and routes. `In Sync` is also true of one that steers nothing.

use std::collections::{BTreeMap, BTreeSet};

use super::{Visit, fault::Fault, kind::Kind, link::Link};
use crate::{
    api::Condition,
    cluster::slim::{self, Ours},
    model::{Key, Reason},
};

#[derive(Clone, Default)]
pub struct Health {
    pub pods: usize,
    /// Whether its traffic has routes, if that is known.
    pub routed: Option<bool>,
    /// Why it has not.
    pub missing_route: Option<String>,
    /// Whether those that it lacks are declared, and about to be written.
    pub awaits_routes: bool,
    /// The condition `Attached`, if it is false.
    pub unattached: Option<Condition>,
}

impl Health {
    pub fn of(application: &slim::Application) -> Self {
        let Some(status) = application.status() else { return Self::default() };
        let unrouted = status.routed().filter(|routed| routed.holds() == Some(false));
        Self {
            pods: status
                .member_pods
                .and_then(|pods| pods.try_into().ok())
                .filter(|_| status.cnf.is_some())
                .unwrap_or(0),
            routed: status.routed().and_then(Condition::holds),
            missing_route: unrouted.map(|routed| routed.message.clone()),
            unattached: status.attached().filter(|attached| attached.holds() == Some(false)).cloned(),
            awaits_routes: unrouted.is_some_and(|routed| Reason::Syncing.is(&routed.reason)),
        }
    }

    pub fn is_steering(&self) -> bool {
        self.why_not_steering().is_none()
    }

    pub fn why_not_steering(&self) -> Option<&str> {
        let unattached = self.unattached.as_ref().filter(|attached| !Reason::Syncing.is(&attached.reason));
        let unrouted = self.missing_route.as_deref().filter(|_| !self.awaits_routes);
        (self.pods == 0).then_some("it has no pods").or(unrouted).or(unattached.map(|it| it.message.as_str()))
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

//! All that is kept of an application.

use std::sync::Arc;

use super::{Problem, Selector, Traffic};

#[derive(Clone, Debug, PartialEq)]
pub struct Application {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    /// In seconds since 1970.
    pub created: i64,
    pub deleting: bool,
    /// Separated by spaces, since there may be tens of thousands.
    pub finalizers: Box<str>,
    pub has_our_finalizer: bool,
    /// Whether its annotation says that it uses fields which the first release's CRD lacks.
    pub is_marked: bool,
    /// Whether it is marked, and was read under a CRD that hides those fields. A write would erase them.
    pub is_hidden: bool,
    pub purpose_label: Option<String>,
    pub spec: Result<Arc<Spec>, String>,
    pub reported: Reported,
}

#[derive(Debug, PartialEq)]
pub struct Spec {
    pub purpose: Option<String>,
    pub scope: Result<Scope, Problem>,
    pub traffic: Result<Arc<Traffic>, Problem>,
    /// What was read otherwise than it was written.
    pub advice: Option<String>,
    /// How many fields it has that upstream's CRD lacks.
    pub own_fields: usize,
    /// Whether it has any that the first release's CRD lacks too.
    pub needs_mark: bool,
}

/// Which pods an application asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Scope {
    pub pods: Selector,
    /// The one namespace to look in.
    pub namespace: Option<String>,
    pub namespaces: Option<Selector>,
    pub nodes: Option<Selector>,
    pub network: Option<String>,
}

/// Enough of the stored status to tell whether a new one differs, and to carry its times over.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reported {
    pub digest: u64,
    pub reason: Option<String>,
    pub observed_generation: Option<i64>,
    pub applied_generation: Option<i64>,
    pub applied_time: Option<String>,
    pub selects_pods: bool,
    /// For `Ready` and `Routed`: whether it held, if that was known, and since when.
    pub transitions: [Option<(Option<bool>, String)>; 2],
}

impl Application {
    pub fn purpose(&self) -> Option<&str> {
        let from_spec = self.spec.as_ref().ok().and_then(|spec| spec.purpose.as_deref());
        from_spec.into_iter().chain(self.purpose_label.as_deref()).find(|purpose| !purpose.is_empty())
    }

    pub fn scope(&self) -> Option<&Scope> {
        self.spec.as_ref().ok()?.scope.as_ref().ok()
    }

    pub fn needs_mark(&self) -> bool {
        self.spec.as_ref().map_or(self.is_marked, |spec| spec.needs_mark)
    }

    /// What a reader who does not look at the CRD can tell: it is marked, and shows no field that needs the mark.
    pub fn seems_hidden(&self) -> bool {
        self.is_marked && !self.needs_mark()
    }

    /// Whether the CRD hides its newer fields, and no earlier copy has shown them.
    pub fn has_unseen_fields(&self) -> bool {
        self.is_hidden && !self.needs_mark()
    }

    /// Whether a field that some CRD lacks has gone with no edit, which only a change of CRD can do.
    pub fn was_pruned_from(&self, before: &Self) -> bool {
        let own_fields = |application: &Self| application.spec.as_ref().map_or(0, |spec| spec.own_fields);
        self.uid == before.uid && self.generation == before.generation && own_fields(self) < own_fields(before)
    }

    /// Whether it was in sync once, and has been edited since.
    pub fn has_unapplied_edit(&self) -> bool {
        self.reported.applied_generation.is_some_and(|applied| applied != self.generation)
    }
}

//! All that is kept of an application, and of any other resource of ours.

use std::sync::Arc;

use super::{Problem, Selector, Traffic};

pub type Application = Resource<Spec>;

#[derive(Debug, PartialEq)]
pub struct Resource<S> {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    /// In seconds since 1970.
    pub created: i64,
    pub deleting: bool,
    /// Separated by spaces, since there may be tens of thousands.
    pub finalizers: Box<str>,
    pub has_our_finalizer: bool,
    pub purpose_label: Option<String>,
    pub spec: Result<Arc<S>, String>,
    pub reported: Reported,
}

impl<S> Resource<S> {
    /// All that a write to the resource needs, whatever its kind.
    pub fn without_spec(&self) -> Resource<()> {
        self.with_spec(Err(String::new()))
    }

    fn with_spec<T>(&self, spec: Result<Arc<T>, String>) -> Resource<T> {
        Resource {
            uid: self.uid.clone(),
            resource_version: self.resource_version.clone(),
            generation: self.generation,
            created: self.created,
            deleting: self.deleting,
            finalizers: self.finalizers.clone(),
            has_our_finalizer: self.has_our_finalizer,
            purpose_label: self.purpose_label.clone(),
            spec,
            reported: self.reported.clone(),
        }
    }

    /// Whether an earlier process may have acted on a spec that this one has not seen.
    pub fn has_past(&self) -> bool {
        self.generation > 1 || self.reported.applied_generation.is_some()
    }
}

/// A derived one would ask that the spec can be cloned, where it is only shared.
impl<S> Clone for Resource<S> {
    fn clone(&self) -> Self {
        self.with_spec(self.spec.clone())
    }
}

#[derive(Debug, PartialEq)]
pub struct Spec {
    pub purpose: Option<String>,
    pub scope: Result<Scope, Problem>,
    pub traffic: Result<Arc<Traffic>, Problem>,
    /// What was read otherwise than it was written.
    pub advice: Option<String>,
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
    /// For `Ready`, `Routed` and `Attached`: whether it held, if that was known, and since when.
    pub transitions: [Option<(Option<bool>, String)>; 3],
}

impl Application {
    pub fn purpose(&self) -> Option<&str> {
        let from_spec = self.spec.as_ref().ok().and_then(|spec| spec.purpose.as_deref());
        from_spec.into_iter().chain(self.purpose_label.as_deref()).find(|purpose| !purpose.is_empty())
    }

    pub fn scope(&self) -> Option<&Scope> {
        self.spec.as_ref().ok()?.scope.as_ref().ok()
    }

    /// Whether it was in sync once, and has been edited since.
    pub fn has_unapplied_edit(&self) -> bool {
        self.reported.applied_generation.is_some_and(|applied| applied != self.generation)
    }
}

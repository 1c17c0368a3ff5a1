//! Applications and routes, as they are read from the API server.

use std::sync::Arc;

use k8s_openapi::{NamespaceResourceScope, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::{created, metadata};
use crate::{
    api::{self, SdewanApplication, SdewanRoute},
    cluster::{crd::Definition, watch::Watched},
    model::{self, Event, Key, Kind},
    text::excerpt,
};

/// Spec and status are decoded apart, so that one resource that does not fit cannot break the watch.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = SdewanApplication)]
pub struct Application {
    #[serde(deserialize_with = "metadata")]
    pub metadata: ObjectMeta,
    /// As text, since a large selector takes ten times the room once it is decoded.
    spec: Option<Box<RawValue>>,
    #[serde(default, deserialize_with = "apart")]
    status: Option<api::Status>,
}

/// Its status has some of the fields of an application's, and is read as one.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = SdewanRoute)]
pub struct Route {
    #[serde(deserialize_with = "metadata")]
    pub metadata: ObjectMeta,
    spec: Option<Box<RawValue>>,
    #[serde(default, deserialize_with = "apart")]
    status: Option<api::Status>,
}

fn apart<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<api::Status>, D::Error> {
    Ok(Option::<Box<RawValue>>::deserialize(deserializer)?.and_then(|text| serde_json::from_str(text.get()).ok()))
}

/// One of the two kinds that users write.
pub trait Ours: Watched<Scope = NamespaceResourceScope> {
    const KIND: Kind;
    type Written: DeserializeOwned + Default;
    type Checked;

    fn definition() -> Definition;
    fn spec_text(&self) -> Option<&RawValue>;
    fn status(&self) -> Option<&api::Status>;
    fn check(spec: &Self::Written) -> Self::Checked;
    fn event(key: Key, object: Option<Self>) -> Event;

    /// Its status, unless that is of an earlier version of it.
    fn current_status(&self) -> Option<&api::Status>;

    fn spec(&self) -> Result<Self::Written, String> {
        let decode = |text: &RawValue| serde_json::from_str(text.get()).map_err(|it| excerpt(&it.to_string(), 200));
        self.spec_text().map_or(Ok(Self::Written::default()), decode)
    }

    fn spec_length(&self) -> usize {
        self.spec_text().map_or(0, |text| text.get().len())
    }

    fn project(&self) -> model::Resource<Self::Checked> {
        model::Resource {
            uid: self.uid().unwrap_or_default(),
            resource_version: self.resource_version().unwrap_or_default(),
            generation: self.meta().generation.unwrap_or(0),
            created: created(self.meta()),
            deleting: self.meta().deletion_timestamp.is_some(),
            has_our_finalizer: self.finalizers().iter().any(|finalizer| finalizer == api::FINALIZER),
            finalizers: self.finalizers().join(" ").into(),
            purpose_label: self.labels().get(api::PURPOSE_LABEL).cloned(),
            reported: self.status().map(api::Status::reported).unwrap_or_default(),
            spec: self.spec().map(|spec| Arc::new(Self::check(&spec))),
        }
    }
}

impl Ours for Application {
    const KIND: Kind = Kind::Applications;
    type Written = api::Spec;
    type Checked = model::Spec;

    fn definition() -> Definition {
        Definition::of::<SdewanApplication>()
    }

    fn spec_text(&self) -> Option<&RawValue> {
        self.spec.as_deref()
    }

    fn status(&self) -> Option<&api::Status> {
        self.status.as_ref()
    }

    fn check(spec: &api::Spec) -> model::Spec {
        spec.parse()
    }

    fn event(key: Key, object: Option<Self>) -> Event {
        Event::Application(key, object.map(|object| object.project().into()))
    }

    fn current_status(&self) -> Option<&api::Status> {
        self.status().filter(|status| status.describes(&self.project()))
    }
}

impl Ours for Route {
    const KIND: Kind = Kind::Routes;
    type Written = api::RouteSpec;
    type Checked = model::RouteSpec;

    fn definition() -> Definition {
        Definition::of::<SdewanRoute>()
    }

    fn spec_text(&self) -> Option<&RawValue> {
        self.spec.as_deref()
    }

    fn status(&self) -> Option<&api::Status> {
        self.status.as_ref()
    }

    fn check(spec: &api::RouteSpec) -> model::RouteSpec {
        spec.parse()
    }

    fn event(key: Key, object: Option<Self>) -> Event {
        Event::Route(key, object.map(|object| object.project().into()))
    }

    fn current_status(&self) -> Option<&api::Status> {
        self.status().filter(|status| status.observed_generation == self.metadata.generation)
    }
}

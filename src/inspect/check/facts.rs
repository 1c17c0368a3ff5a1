//! All that `check` judges of one site.

use std::collections::{BTreeMap, BTreeSet};

use super::permissions::{Need, Setup};
use crate::{
    api,
    cluster::{lease::Liveness, secrets, slim},
    inspect::Reported,
    model::{CrdState, GateCondition, Key, Reason, Replica},
};

pub struct Facts {
    /// Nothing, here and below, if the user may not read it.
    pub crd: Option<CrdState>,
    pub route_crd: Option<CrdState>,
    pub liveness: Liveness,
    pub controllers: Option<Vec<Controller>>,
    pub webhooks: Option<Vec<Webhook>>,
    pub cnfs: Option<BTreeMap<Key, Cnf>>,
    pub applications: Option<BTreeMap<Key, Reported>>,
    pub routes: Vec<slim::Route>,
    /// What is wrong with each Secret and key that a CNF names. Each completes "Replica X: ...".
    pub secret_faults: BTreeMap<(Key, &'static str), String>,
    pub held: Vec<Held>,
    /// The pods whose node cannot pull the image of the injected init container.
    pub without_image: Vec<Key>,
    /// Each completes "You may not ...".
    pub forbidden: BTreeSet<String>,
}

/// The controller's Deployment.
pub struct Controller {
    pub key: Key,
    pub wanted: i32,
    /// Nothing, until Kubernetes has reported on the Deployment.
    pub available: Option<i32>,
    pub is_dry_run: bool,
    pub account: Key,
    pub lacks_account: bool,
    pub setup: Setup,
    /// What the chart grants, and its account may not do.
    pub denied: Vec<Need>,
}

pub struct Webhook {
    pub name: String,
    pub has_ca: bool,
    /// Its Service, if no pod is ready behind it.
    pub dead_service: Option<Key>,
    pub holds_selected_pods: bool,
    /// Whether `release` has switched it off.
    pub is_released: bool,
}

pub struct Cnf {
    pub purpose: String,
    pub wanted: i32,
    /// Of its pod template, which the next replica is made from.
    pub labels: BTreeMap<String, String>,
    pub replicas: Option<Vec<Replica>>,
}

pub struct Held {
    pub pod: Key,
    pub gate: &'static str,
    pub condition: Option<GateCondition>,
}

impl Reported {
    pub fn is_settling(&self) -> bool {
        self.current()
            .is_none_or(|status| status.conditions.iter().any(|condition| Reason::Syncing.is(&condition.reason)))
    }

    /// Where status names no CNF, any with its purpose may be meant.
    pub fn uses(&self, key: &Key, cnf: &Cnf) -> bool {
        match self.current().and(self.cnf()) {
            Some(reported) => reported == *key,
            None => self.application.purpose() == Some(&cnf.purpose),
        }
    }
}

impl Cnf {
    /// The account's and the certificate's, that the next replica will name.
    pub fn next_secrets(&self) -> [Option<&String>; 2] {
        [api::ACCOUNT_SECRET_LABEL, api::CERT_SECRET_LABEL].map(|it| self.labels.get(it).filter(|it| !it.is_empty()))
    }

    /// Every Secret that it names, with the key that is read from it.
    pub fn secrets(&self, namespace: &str) -> BTreeSet<(Key, &'static str)> {
        let present = self.replicas.iter().flatten().map(|it| [&it.identity.account_secret, &it.identity.cert_secret]);
        let named = present.map(|names| names.map(Option::as_ref)).chain([self.next_secrets()]);
        let keyed = named.flat_map(|names| names.into_iter().zip([secrets::PASSWORD_KEY, secrets::CA_KEY]));
        keyed.filter_map(|(name, key)| Some((Key::new(namespace, name?), key))).collect()
    }
}

impl Facts {
    pub fn new(crd: Option<CrdState>, liveness: Liveness) -> Self {
        Self {
            crd,
            route_crd: None,
            liveness,
            controllers: None,
            webhooks: None,
            cnfs: None,
            applications: None,
            routes: Vec::new(),
            secret_faults: BTreeMap::new(),
            held: Vec::new(),
            without_image: Vec::new(),
            forbidden: BTreeSet::new(),
        }
    }

    pub fn users<'a>(&'a self, key: &'a Key, cnf: &'a Cnf) -> impl Iterator<Item = (&'a Key, &'a Reported)> {
        self.applications.iter().flatten().filter(move |(_, application)| application.uses(key, cnf))
    }
}

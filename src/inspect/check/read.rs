//! Reads all that `check` judges. What the user may not read is noted, and passed over.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use futures::future::try_join_all;
use k8s_openapi::api::{admissionregistration::v1::MutatingWebhookConfiguration, apps::v1::Deployment};
use kube::{ResourceExt, api::ListParams, core::Request};
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::{
    facts::{Cnf, Controller, Facts, Held, Webhook},
    permissions::Setup,
    routes,
};
use crate::{
    api,
    cluster::{
        client::status_code,
        lease::liveness,
        secrets,
        slim::{self, Ours},
    },
    cnf,
    fleet::{Fault, Link, found},
    index::Index,
    inject::configurations::{LABELLED_SUFFIX, is_switched_off},
    inspect::{APPLICATIONS, DEPLOYMENTS, PODS, ROUTES, Reported, Sight, each_in_sight, path, projected},
    model::{CrdState, Event, Injected, Key, Pod},
};

/// A change that the controller is still working on is given this long, since `check` often follows one.
const SETTLING: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(500);
const REVIEWS_AT_ONCE: usize = 4;

impl Held {
    /// A pod that has no address yet waits for Kubernetes, and a CNF that is starting waits for itself.
    fn of(key: &Key, pod: &Pod) -> Option<Self> {
        let steered = pod.gate().filter(|gate| gate.primary.is_some()).map(|gate| (api::STEERED, gate.condition));
        let filled = pod.fill_gate().filter(|gate| gate.life.ready).map(|gate| (api::FILLED, gate.condition.clone()));
        let (gate, condition) =
            steered.into_iter().chain(filled).find(|(_, it)| it.as_ref().is_none_or(|it| !it.open))?;
        Some(Self { pod: key.clone(), gate, condition })
    }
}

impl Controller {
    fn of(deployment: &Deployment) -> Option<Self> {
        let spec = deployment.spec.as_ref()?;
        let labels = spec.template.metadata.as_ref()?.labels.as_ref()?;
        let pod =
            spec.template.spec.as_ref().filter(|_| labels.get(api::NAME_LABEL).is_some_and(|it| it == api::PROGRAM))?;
        let (key, status) = (slim::key(deployment), deployment.status.as_ref());
        let arguments: Vec<_> = pod.containers.iter().flat_map(|it| it.args.iter().flatten()).collect();
        let flag = |name: &str| arguments.iter().find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        let namespace = |name| flag(name).unwrap_or(key.namespace());
        let is_elected = flag("--leader-elect") != Some("false");
        let setup = Setup {
            lease_namespace: is_elected.then(|| namespace("--leader-election-namespace").into()),
            agent_namespace: flag("--cluster-cidrs").map(|_| namespace("--leader-election-namespace").into()),
            holds_selected_pods: flag("--webhook-selected-configuration").is_some(),
            webhook: flag("--webhook-configuration").map(|name| Key::new(namespace("--webhook-namespace"), name)),
        };
        Some(Self {
            setup,
            wanted: spec.replicas.unwrap_or(1),
            available: status
                .filter(|it| it.observed_generation.is_some())
                .map(|it| it.available_replicas.unwrap_or(0)),
            is_dry_run: arguments.iter().any(|it| *it == "--dry-run"),
            account: Key::new(key.namespace(), pod.service_account_name.as_deref().unwrap_or("default")),
            lacks_account: false,
            denied: Vec::new(),
            key,
        })
    }
}

impl Facts {
    pub async fn read(link: Link<'_>, namespace: Option<&str>) -> Result<Self, Fault> {
        let (crd, route_crd) = tokio::try_join!(read_crd::<slim::Application>(link), read_crd::<slim::Route>(link))?;
        let mut facts = Self::new(crd, liveness(link.client).await);
        facts.note(crd.is_some(), "read the CRD, so it was not checked");
        facts.route_crd = route_crd;
        facts.read_routes(link, namespace).await?;
        facts.read_applications(link, namespace).await?;
        facts.read_workloads(link, namespace).await?;
        facts.read_secrets(link).await?;
        facts.read_permissions(link).await?;
        facts.read_webhooks(link).await?;
        Ok(facts)
    }

    fn note(&mut self, is_allowed: bool, what: impl Into<String>) {
        self.forbidden.extend((!is_allowed).then(|| what.into()));
    }

    /// A tenant has no routes, so nothing is noted if the user may not list them.
    async fn read_routes(&mut self, link: Link<'_>, namespace: Option<&str>) -> Result<(), Fault> {
        let start = Instant::now();
        loop {
            self.routes.clear();
            let add = |route: slim::Route| {
                self.routes.extend(namespace.is_none_or(|only| only == slim::key(&route).namespace()).then_some(route));
                Ok(())
            };
            each_in_sight(link, ROUTES, namespace.unwrap_or(link.client.default_namespace()), add).await?;
            let may_settle = self.liveness.absence().is_none() && start.elapsed() < SETTLING;
            if !may_settle || !self.routes.iter().any(routes::is_settling) {
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn read_applications(&mut self, link: Link<'_>, namespace: Option<&str>) -> Result<(), Fault> {
        let start = Instant::now();
        let home = namespace.unwrap_or(link.client.default_namespace());
        loop {
            let mut applications = BTreeMap::new();
            let add = |object: slim::Application| {
                let (key, mut reported) = Reported::of(object);
                reported.status.members = Vec::new();
                reported.status.replicas.iter_mut().for_each(|replica| replica.other_records = Vec::new());
                applications.insert(key, reported);
                Ok(())
            };
            let sight = match namespace {
                None => each_in_sight(link, APPLICATIONS, home, add).await?,
                _ if link.each_if_allowed(&path(APPLICATIONS, namespace), add).await? => Sight::Everywhere,
                _ => Sight::Nowhere,
            };
            let may_settle = self.liveness.absence().is_none() && start.elapsed() < SETTLING;
            if !may_settle || !applications.values().any(Reported::is_settling) {
                self.note(sight != Sight::Home, format!("list applications outside {home}, so none there was checked"));
                self.applications = (sight != Sight::Nowhere).then_some(applications);
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// The index decides which pods are replicas, as it does for the controller.
    async fn read_workloads(&mut self, link: Link<'_>, namespace: Option<&str>) -> Result<(), Fault> {
        let (mut index, mut cnfs, mut controllers) = (Index::default(), BTreeMap::new(), Vec::new());
        let home = namespace.unwrap_or(link.client.default_namespace());
        let add = |text: Box<RawValue>| {
            let deployment: Deployment = serde_json::from_str(text.get())?;
            controllers.extend(Controller::of(&deployment));
            let Some(cnf) = serde_json::from_str::<slim::Deployment>(text.get())?.project() else { return Ok(()) };
            let (key, spec) = (slim::key(&deployment), deployment.spec.unwrap_or_default());
            let (purpose, labels) = (cnf.purpose.clone(), spec.template.metadata.and_then(|it| it.labels));
            let wanted = spec.replicas.unwrap_or(1);
            cnfs.insert(key.clone(), Cnf { purpose, wanted, labels: labels.unwrap_or_default(), replicas: None });
            index.apply(Event::Deployment(key, Some(cnf)));
            Ok(())
        };
        let sees_all = each_in_sight(link, DEPLOYMENTS, home, add).await? == Sight::Everywhere;
        self.note(sees_all, "list every Deployment, so the controller's and the CNFs' may not have been checked");
        cnfs.retain(|key, cnf| namespace.is_none() || self.users(key, cnf).next().is_some());

        let add = |object| {
            let (key, pod) = projected(object);
            let is_of_cnf = pod.replica().is_some_and(|replica| cnfs.contains_key(&replica.identity.deployment));
            let is_asked_for = is_of_cnf || namespace.is_none_or(|only| only == key.namespace());
            if pod.gate().is_some_and(|gate| gate.injected == Some(Injected::CannotPullImage)) {
                self.without_image.extend(is_asked_for.then(|| key.clone()));
            } else {
                self.held.extend(Held::of(&key, &pod).filter(|_| is_asked_for));
            }
            if is_of_cnf {
                index.apply(Event::Pod(key, Some(pod)));
            }
            Ok(())
        };
        let sight = each_in_sight(link, PODS, home, add).await?;
        self.note(sight == Sight::Everywhere, "list every pod, so replicas and held pods may not have been checked");
        for (key, cnf) in &mut cnfs {
            let is_seen = sight == Sight::Everywhere || sight == Sight::Home && key.namespace() == home;
            cnf.replicas = index.state().cnfs.get(key).filter(|_| is_seen).map(|cnf| cnf.replicas.clone());
        }
        self.cnfs = (sees_all || !cnfs.is_empty()).then_some(cnfs);
        self.controllers = (sees_all || !controllers.is_empty()).then_some(controllers);
        Ok(())
    }

    /// Of the CNFs that some application uses. Any other Deployment with a purpose may be no CNF of ours.
    fn secrets_in_use(&self) -> BTreeSet<(Key, &'static str)> {
        let used = self.cnfs.iter().flatten().filter(|(key, cnf)| self.users(key, cnf).next().is_some());
        used.flat_map(|(key, cnf)| cnf.secrets(key.namespace())).collect()
    }

    async fn read_secrets(&mut self, link: Link<'_>) -> Result<(), Fault> {
        for (secret, key) in self.secrets_in_use() {
            let read = async |key| {
                let value = secrets::read(link.client, secret.namespace(), secret.name(), key);
                let silence = |_| Fault::Unreachable(format!("no answer in {:?}", link.patience));
                tokio::time::timeout(link.patience, value).await.map_err(silence)
            };
            let fault = match read(key).await? {
                Ok(pem) if key == secrets::CA_KEY && !cnf::is_usable_ca(&pem) => {
                    format!("{key} in its Secret {secret} holds no PEM certificate; put the CNF's CA there")
                }
                Ok(ca) if key == secrets::CA_KEY => {
                    let chain = read(secrets::CHAIN_KEY).await?.unwrap_or_default();
                    let Some(fault) = cnf::fault_of_chain(&ca, &chain) else { continue };
                    format!("the certificate in its Secret {secret} {fault}; issue a new one, and restart the CNF")
                }
                Ok(password) if key == secrets::PASSWORD_KEY && str::from_utf8(&password).is_err() => {
                    format!("the password in its Secret {secret} is not UTF-8 text; set it again")
                }
                Ok(_) => continue,
                Err(secrets::Error::Faulty(fault)) => fault,
                Err(secrets::Error::Unreadable(_, cause)) => return Err(Fault::Pending(cause)),
                Err(secrets::Error::Forbidden(_)) => {
                    self.note(false, format!("read the Secrets in {}, so they were not checked", secret.namespace()));
                    continue;
                }
            };
            self.secret_faults.insert((secret, key), fault);
        }
        Ok(())
    }

    /// A running controller keeps its watches and the Secrets that it has read, so it hides the loss of a permission.
    async fn read_permissions(&mut self, link: Link<'_>) -> Result<(), Fault> {
        let secrets: BTreeSet<_> = self.secrets_in_use().into_iter().map(|(secret, _)| secret).collect();
        let mut is_allowed = true;
        for controller in self.controllers.iter_mut().flatten().filter(|it| !it.is_dry_run) {
            let account = &controller.account;
            let accounts = path(("/api/v1", "serviceaccounts"), Some(account.namespace()));
            let read = link.get::<IgnoredAny>(&format!("{accounts}/{}", account.name())).await;
            controller.lacks_account = read.is_err_and(|failure| failure.is(404));
            let needs = controller.setup.needs(&secrets).map_err(|error| Fault::Pending(error.to_string()))?;
            for some in needs.chunks(REVIEWS_AT_ONCE) {
                match try_join_all(some.iter().map(|need| need.is_granted(link, account))).await {
                    Ok(answers) => {
                        let denied = some.iter().zip(answers).filter(|(_, is_granted)| !is_granted);
                        controller.denied.extend(denied.map(|(need, _)| need.clone()));
                    }
                    Err(failure) if failure.is(403) => is_allowed = false,
                    Err(failure) => return Err(failure.into()),
                }
            }
        }
        self.note(is_allowed, "create SubjectAccessReviews, so the controller's permissions were not checked");
        Ok(())
    }

    async fn read_webhooks(&mut self, link: Link<'_>) -> Result<(), Fault> {
        let (mut configurations, mut names) = (Vec::new(), BTreeSet::new());
        let add = |mut configuration: MutatingWebhookConfiguration| {
            names.insert(configuration.name_any());
            let mut ours = configuration.webhooks.take().unwrap_or_default();
            ours.retain(|webhook| webhook.name.ends_with(LABELLED_SUFFIX));
            configurations.extend((!ours.is_empty()).then(|| (configuration.name_any(), ours)));
            Ok(())
        };
        let path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
        let is_allowed = link.each_if_allowed(path, add).await?;
        self.note(is_allowed, "list MutatingWebhookConfigurations, so the webhook was not checked");
        let mut webhooks = Vec::new();
        for (name, entries) in configurations {
            let has_ca =
                entries.iter().all(|it| it.client_config.ca_bundle.as_ref().is_some_and(|it| !it.0.is_empty()));
            let service = entries.iter().find_map(|it| it.client_config.service.as_ref());
            let mut dead_service = service.map(|service| Key::new(&service.namespace, &service.name));
            if let Some(service) = &dead_service {
                let is_served = is_served(link, service).await?;
                self.note(is_served.is_some(), "list EndpointSlices, so the webhook's Service was not checked");
                dead_service.take_if(|_| is_served != Some(false));
            }
            let holds_selected_pods = names.contains(&format!("{name}-selected"));
            let is_released = entries.iter().any(is_switched_off);
            webhooks.push(Webhook { name, has_ca, dead_service, holds_selected_pods, is_released });
        }
        self.webhooks = is_allowed.then_some(webhooks);
        Ok(())
    }
}

/// Nothing, if the user may not read it.
async fn read_crd<K: Ours>(link: Link<'_>) -> Result<Option<CrdState>, Fault> {
    match tokio::time::timeout(link.patience, K::definition().state(link.client)).await {
        Err(_) => Err(Fault::Unreachable(format!("no answer in {:?}", link.patience))),
        Ok(Err(error)) if status_code(&error) == Some(403) => Ok(None),
        Ok(state) => Ok(Some(state?)),
    }
}

/// Nothing, if the user may not know.
async fn is_served(link: Link<'_>, service: &Key) -> Result<Option<bool>, Fault> {
    let slices = Request::new(path(("/apis/discovery.k8s.io/v1", "endpointslices"), Some(service.namespace())));
    let of_service = ListParams::default().labels(&format!("kubernetes.io/service-name={}", service.name()));
    let mut is_served = false;
    let take = |page: &[&RawValue]| {
        for text in page {
            let slice = serde_json::from_str::<serde_json::Value>(text.get())?;
            is_served |=
                slice["endpoints"].as_array().into_iter().flatten().any(|it| it["conditions"]["ready"] != false);
        }
        Ok(())
    };
    match found(link.pages(|params| slices.list(params), of_service, take).await) {
        Err(failure) if failure.is(403) => Ok(None),
        outcome => Ok(outcome.map(|_| Some(is_served))?),
    }
}

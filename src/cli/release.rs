//! `release`: frees applications, routes and pods of a controller that is gone.

use std::{collections::BTreeMap, marker::PhantomData, sync::Arc, time::Duration};

use anyhow::{anyhow, bail, ensure};
use futures::StreamExt;
use kube::{Api, Client};
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tracing::{level_filters::LevelFilter, warn};

use super::{
    pipeline::{Pipeline, Setup},
    say,
    sites::OneSite,
};
use crate::{
    api::{self, node::SdewanNode},
    cluster::{
        client, crd, lease,
        slim::{self, Ours},
    },
    cnf::Dialling,
    fleet::{Failure, Fault, Link, found},
    index::{Mode, Policy},
    inject,
    model::{CrdState, Key, Kind, LeadershipSource},
    observe::logging,
    replica::Settings,
    report::{self, Links, requests},
    text::{counted, joined},
};

/// How long the API server may stay silent or busy over a page.
const PATIENCE: Duration = Duration::from_secs(60);
const WRITES_AT_ONCE: usize = 16;

/// What could not be released, and why.
type Faults = BTreeMap<Key, String>;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("rules").required(true))]
pub struct Args {
    /// Leave the rules and declared routes on the CNFs. Needs only the API server
    #[arg(long, group = "rules")]
    keep_rules: bool,

    /// Remove the rules and declared routes first. Must run where the CNFs' pods can be reached, with the controller's flags
    #[arg(long, group = "rules")]
    remove_rules: bool,

    /// Leave the webhook on, and the pods that wait for their rules waiting, because the controller will be back
    #[arg(long)]
    keep_waiting: bool,

    /// The webhook's MutatingWebhookConfiguration, for an account that may not list them
    #[arg(long, value_name = "NAME", default_value = api::PROGRAM, value_parser = api::object_name)]
    webhook_configuration: String,

    /// How long to wait for the replicas. Applications with rules left keep their finalizer
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = super::duration)]
    timeout: Duration,

    #[command(flatten)]
    policy: Policy,

    #[command(flatten)]
    dialling: Dialling,

    #[command(flatten)]
    site: OneSite,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        logging::start(logging::Format::Text, LevelFilter::INFO);
        let client = self.site.connect().await?;
        match lease::live_leader(&client).await {
            Ok(None) => {}
            Ok(Some(namespace)) => {
                bail!("a controller is still running in namespace {namespace}, and would undo this; stop it first")
            }
            Err(error) if client::status_code(&error) == Some(403) && self.keep_rules => {
                warn!("you may not read the Lease, so be sure that the controller is stopped");
            }
            Err(error) => {
                bail!("cannot read the Lease, to see that no controller is running: {}", client::describe(&error))
            }
        }
        let applications = Held::<slim::Application>::read(&client).await?;
        let routes = Held::<slim::Route>::read(&client).await?;
        if self.remove_rules {
            applications.ensure_readable()?;
            // With no CRD, no route is declared, and none is removed.
            if routes.crd != CrdState::Missing {
                routes.ensure_readable()?;
            }
        }
        let (keep_rules, keep_waiting) = (self.keep_rules, self.keep_waiting);
        let webhook = self.webhook_configuration.clone();
        let mut faults = Faults::new();
        if self.remove_rules {
            faults = on_unnamed_cnfs(&client, &self.policy).await?;
            faults.append(&mut self.clear_replicas(&client).await?);
        }
        let left = faults.clone();
        let released = applications.free(&client, keep_rules, &left, &mut faults).await
            + routes.free(&client, keep_rules, &left, &mut faults).await;
        say(&format!("{released} released"));
        if !keep_waiting {
            warn_of_links(&client).await;
            release_webhook(&client, &webhook, &mut faults).await;
            release_pods(&client, &mut faults).await?;
        }
        let lines = joined(faults.iter().map(|(key, fault)| format!("{key}: {fault}")), "\n");
        ensure!(faults.is_empty(), "not all is released; correct the causes and run this again\n{lines}");
        Ok(())
    }

    /// Runs the controller's own stages with nothing wanted.
    async fn clear_replicas(self, client: &Client) -> anyhow::Result<Faults> {
        let (source, check_interval) = (LeadershipSource::default(), Duration::from_secs(5));
        let settings = Settings {
            check_interval,
            prune: Vec::new(),
            max_rules_per_namespace: 0,
            restore_routes: false,
            dry_run: false,
            counters: Arc::default(),
        };
        let setup = Setup {
            policy: self.policy,
            mode: Mode::Release,
            settings,
            dialling: self.dialling,
            links: Links::default(),
        };
        let mut pipeline = Pipeline::start(client, client.clone(), setup, source.subscribe());
        let listing = timeout(self.timeout, pipeline.run_until(Pipeline::has_listed)).await;
        listing.map_err(|_| anyhow!("the cluster cannot be listed; see above"))?;
        source.grant(None);
        let _ = timeout(self.timeout, pipeline.run_until(|pipeline| holdups(pipeline).is_empty())).await;
        let holdups = holdups(&pipeline);
        source.stop();
        pipeline.run_until(|_| false).await;
        Ok(holdups)
    }
}

/// The resources of one kind.
struct Held<K> {
    crd: CrdState,
    keys: Vec<Key>,
    kind: PhantomData<K>,
}

impl<K: Ours> Held<K> {
    async fn read(client: &Client) -> anyhow::Result<Self> {
        let crd = match K::definition().state(client).await {
            Ok(state) => state,
            Err(error) if client::status_code(&error) == Some(403) => {
                warn!("you may not read the CRD {}, so be sure that it is this release's", K::definition().name);
                CrdState::Fits
            }
            Err(error) => bail!("cannot read the CRD: {}", client::describe(&error)),
        };
        let keys = match list(client, |it: K| Some(slim::key(&it))).await {
            Err(failure) if failure.is(404) => Vec::new(),
            Err(failure) if failure.is(403) && K::KIND == Kind::Routes => {
                warn!("you may not list the routes, so any that there are keep their finalizer");
                Vec::new()
            }
            listed => {
                listed.map_err(|it| Fault::from(it).about(format!("cannot list the {}", <&str>::from(K::KIND))))?
            }
        };
        Ok(Self { crd, keys, kind: PhantomData })
    }

    fn ensure_readable(&self) -> anyhow::Result<()> {
        ensure!(matches!(self.crd, CrdState::Fits | CrdState::Deleting), K::definition().describe(self.crd));
        Ok(())
    }

    /// Returns how many have lost our finalizer. Those that are among the `left` keep it.
    async fn free(self, client: &Client, kept_rules: bool, left: &Faults, faults: &mut Faults) -> usize {
        let free = async |key: Key| {
            let name = fault_name(K::KIND, &key);
            let outcome = free::<K>(client, &key, self.crd, kept_rules, left.contains_key(&name)).await;
            (name, outcome)
        };
        let mut outcomes = futures::stream::iter(self.keys).map(free).buffered(WRITES_AT_ONCE);
        let mut released = 0;
        while let Some((name, outcome)) = outcomes.next().await {
            match outcome {
                Ok(false) => {}
                Ok(true) => {
                    say(&format!("released {name}"));
                    released += 1;
                }
                Err(fault) => {
                    faults.entry(name).or_insert(fault);
                }
            }
        }
        released
    }
}

/// A route may have the name of an application.
fn fault_name(kind: Kind, key: &Key) -> Key {
    if kind == Kind::Routes { Key::new(key.namespace(), &format!("route/{}", key.name())) } else { key.clone() }
}

/// The applications and routes whose CNF is outside `--cnf-namespaces`, and so is not cleared.
async fn on_unnamed_cnfs(client: &Client, policy: &Policy) -> anyhow::Result<Faults> {
    let cnfs = list(client, |it: slim::Deployment| Some((slim::key(&it), it.project()?.purpose))).await;
    let cnfs = cnfs.map_err(|failure| Fault::from(failure).about("cannot list the Deployments"))?;
    let is_named = |cnf: &Key| policy.cnf_namespaces().contains(cnf.namespace());
    let fault = |object: slim::Application| {
        let (key, reported) = (slim::key(&object), reported_cnf(&object));
        let application = object.project();
        let of_purpose = cnfs.iter().filter(|(_, purpose)| Some(&**purpose) == application.purpose());
        // With no status to go by, the controller took the CNF in the application's own namespace, or else the only one.
        let likeliest =
            of_purpose.map(|(cnf, _)| cnf).max_by_key(|cnf| (cnf.namespace() == key.namespace(), is_named(cnf)));
        let cnf = reported.filter(|it| cnfs.iter().any(|(cnf, _)| cnf == it)).or(likeliest.cloned())?;
        let remedy = format!("add {} to --cnf-namespaces, or give --keep-rules", cnf.namespace());
        (!is_named(&cnf)).then(|| (key, format!("any rules that it has on the CNF {cnf} are left; {remedy}")))
    };
    let of_route = |route: slim::Route| {
        let key = slim::key(&route);
        let has_cnf = cnfs
            .iter()
            .any(|(cnf, purpose)| cnf.namespace() == key.namespace() && route.project().purpose() == Some(purpose));
        let message = format!("its routes are left; add {} to --cnf-namespaces, or give --keep-rules", key.namespace());
        (has_cnf && !is_named(&key)).then(|| (fault_name(Kind::Routes, &key), message))
    };
    let faults = list(client, fault).await.map_err(|it| Fault::from(it).about("cannot list the applications"))?;
    let of_routes =
        found(list(client, of_route).await).map_err(|it| Fault::from(it).about("cannot list the routes"))?;
    Ok(faults.into_iter().chain(of_routes.into_iter().flatten()).collect())
}

fn reported_cnf(resource: &impl Ours) -> Option<Key> {
    let status = resource.status()?;
    Some(Key::new(status.cnf_namespace.as_ref()?, status.cnf.as_ref()?))
}

/// By application and route; and by CNF, for one that no application names but that may hold records of ours.
fn holdups(pipeline: &Pipeline) -> Faults {
    let (facts, mut holdups) = (pipeline.facts(), Faults::new());
    for (key, cnf) in &facts.state.cnfs {
        let behind = facts.replicas(key).into_iter().filter(|view| !view.has_ended());
        let behind = behind.filter(|view| !pipeline.is_settled(&view.replica.identity));
        let holdup = joined(behind.map(|it| it.why_behind(it.any_fault())), " ");
        if !holdup.is_empty() {
            let concerned = cnf.applications.iter().chain(cnf.applications.is_empty().then_some(key));
            let routes = cnf.routes.resources.iter().map(|key| fault_name(Kind::Routes, key));
            holdups.extend(concerned.cloned().chain(routes).map(|key| (key, holdup.clone())));
        }
    }
    holdups
}

async fn list<K, T>(client: &Client, keep: impl Fn(K) -> Option<T>) -> Result<Vec<T>, Failure>
where
    K: kube::Resource<DynamicType = ()> + DeserializeOwned,
{
    let mut kept = Vec::new();
    let take = |object| {
        kept.extend(keep(object));
        Ok(())
    };
    Link::quiet(client, PATIENCE).each(&K::url_path(&(), None), take).await?;
    Ok(kept)
}

/// Leaves a status that is true, and takes our finalizer off unless rules are left. Returns whether it took it off.
async fn free<K: Ours>(
    client: &Client,
    key: &Key,
    crd: CrdState,
    kept_rules: bool,
    has_rules_left: bool,
) -> Result<bool, String> {
    let api = Api::<K>::namespaced(client.clone(), key.namespace());
    let mut is_told = crd == CrdState::Unfit;
    loop {
        let Some(object) = api.get_opt(key.name()).await.map_err(|it| client::describe(&it))? else { return Ok(false) };
        let (cnf, resource) = (reported_cnf(&object), object.project());
        if crd == CrdState::Unfit && resource.has_our_finalizer && !resource.deleting {
            return Err(format!("a write could erase its fields, since the CRD {}", crd::meaning(crd)));
        }
        let outcome = if !is_told && (resource.has_our_finalizer || resource.reported.reason.is_some()) {
            let mut status = report::released(&resource, K::KIND, kept_rules || has_rules_left, &requests::timestamp());
            // A later run must know where the rules were left.
            if let Some(cnf) = cnf.filter(|_| kept_rules || has_rules_left) {
                status.cnf = Some(cnf.name().into());
                status.cnf_namespace = Some(cnf.namespace().into());
            }
            requests::set_status(client, K::KIND, key, &resource.resource_version, &status)
                .await
                .map(|()| is_told = true)
        } else if resource.has_our_finalizer && !has_rules_left {
            let finalizers = report::finalizers_without(&resource, &[api::FINALIZER]);
            match requests::set_finalizers(client, K::KIND, key, &resource.resource_version, &finalizers).await {
                Ok(()) => return Ok(true),
                failure => failure,
            }
        } else {
            return Ok(false);
        };
        if let Some(error) = outcome.err().filter(|error| !matches!(client::status_code(error), Some(404 | 409))) {
            return Err(client::describe(&error));
        }
    }
}

/// A link outlives the controller, and drops its traffic once its replica has lost the pod's rule or has gone.
async fn warn_of_links(client: &Client) {
    let linked =
        list(client, |node: SdewanNode| Some((slim::key(&node), node.spec.pods.len())).filter(|it| it.1 > 0)).await;
    let linked = linked.unwrap_or_default();
    if let Some((node, _)) = linked.first() {
        warn!(
            "the links of {} stay, and will drop their traffic. While the agents still run, end them with `kubectl \
             delete sdewannodes --all --namespace {}` and wait 15 s; or else restart those pods",
            counted(linked.iter().map(|(_, pods)| pods).sum(), "pod"),
            node.namespace()
        );
    }
}

/// With no controller to answer it, the webhook would refuse every pod that must wait.
async fn release_webhook(client: &Client, name: &str, faults: &mut Faults) {
    match inject::release(client, name).await {
        Ok(still_refusing) => {
            for name in still_refusing {
                warn!("before Kubernetes 1.28, the webhook {name} refuses labelled pods until it is uninstalled");
            }
        }
        Err(error) if client::status_code(&error) == Some(403) => warn!(
            "a webhook of ours, if there is one, refuses pods until it is uninstalled: {}. If it is not called {name}, \
             give its name in --webhook-configuration",
            client::describe(&error)
        ),
        Err(error) => {
            let fault = format!("the webhook still refuses pods: {}", client::describe(&error));
            faults.insert(Key::new("mutatingwebhookconfigurations", name), fault);
        }
    }
}

/// With no controller, a gate would stay shut for ever, and so would the init container of a pod that starts again.
async fn release_pods(client: &Client, faults: &mut Faults) -> anyhow::Result<()> {
    let patches = |pod: slim::Pod| {
        let (key, pod) = (slim::key(&pod), pod.project(false));
        Some(report::release_pod(&pod).into_iter().map(|patch| (key.clone(), patch)).collect::<Vec<_>>())
    };
    let patches: Vec<_> = match list(client, |pod| patches(pod).filter(|patches| !patches.is_empty())).await {
        Ok(patches) => patches.into_iter().flatten().collect(),
        Err(failure) => {
            let is_forbidden = failure.is(403);
            let fault =
                Fault::from(failure).about("no pod is released, and those that wait for their rules go on waiting");
            ensure!(is_forbidden, "{fault}; run this again");
            warn!("{fault}");
            return Ok(());
        }
    };
    let send = async |(key, patch): &(Key, _)| {
        let error = requests::set_gate(client, key, patch, None)
            .await
            .err()
            .filter(|it| client::status_code(it) != Some(404))?;
        Some((key.clone(), client::describe(&error)))
    };
    let outcomes: Vec<_> = futures::stream::iter(&patches).map(send).buffer_unordered(WRITES_AT_ONCE).collect().await;
    let released = outcomes.iter().filter(|fault| fault.is_none()).count();
    faults.extend(outcomes.into_iter().flatten());
    if released > 0 {
        say(&format!("released {}, which will start without waiting for a rule", counted(released, "pod")));
    }
    Ok(())
}

//! Puts the manifests on one site, waits for its applications, and then prunes.

use std::{
    cell::OnceCell,
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use hyper::body::Bytes;
use kube::api::{Patch, PatchParams};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    Manifest, Visit, aftermath, delete, effect,
    fault::Fault,
    group::{self, Group},
    health::{Health, OVERRIDE},
    kind::Target,
    link::{Failure, Link, found},
    status,
};
use crate::{
    api::{self, State, Status},
    cluster::slim,
    model::Reason,
    text::{counted, some_of},
};

/// How long the controller may take to see a CNF's new Deployment.
const NEW_CNF: Duration = Duration::from_secs(3);

pub struct Apply {
    pub manifests: Vec<Manifest>,
    /// The group to prune.
    pub prune: Option<Group>,
    pub dry_run: bool,
    pub wait: bool,
    /// Whether a site fails if an application loses all its pods, or its route.
    pub guarded: bool,
}

#[derive(Deserialize)]
pub(super) struct Reply {
    pub metadata: Written,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Written {
    #[serde(default)]
    pub uid: String,
    generation: Option<i64>,
    deletion_timestamp: Option<IgnoredAny>,
}

impl Apply {
    pub async fn on(&self, visit: &Visit<'_>) -> Result<String, Fault> {
        let mut before = self.health(visit).await?;
        let is_guarded = self.guarded && !self.dry_run;
        let delay =
            self.manifests.iter().map(|it| aftermath::delay(&it.kind.group, &it.kind.kind)).max().unwrap_or_default();
        let may_touch_others = is_guarded && (self.prune.is_some() || !delay.is_zero());
        let all_before = if may_touch_others { aftermath::health(visit).await? } else { Default::default() };
        let (mut applications, mut kept, mut unchecked) = (Vec::new(), HashSet::new(), 0);
        let mut in_order: Vec<_> = self.manifests.iter().enumerate().collect();
        if self.prune.is_some() {
            // A pod that moves to a new application must be selected there before an edit lets it go.
            in_order.sort_by_key(|(position, _)| before.contains_key(position));
        }
        for (position, manifest) in in_order {
            let read = |reply: &[u8]| match serde_json::from_slice::<Reply>(reply)?.metadata {
                Written { deletion_timestamp: Some(_), .. } => Err(Fault::Pending("it is still being deleted".into())),
                written => Ok(written),
            };
            let Some(written) = visit.persist(async |link| self.write(visit, link, position, read).await).await? else {
                unchecked += 1;
                continue;
            };
            kept.extend(self.prune.is_some().then(|| visit.spool.digest(&written.uid)));
            if manifest.is_application() {
                applications.push((manifest, written.generation, before.remove(&position).filter(|_| self.guarded)));
            }
        }
        let objects = counted(self.manifests.len(), "object");
        if self.dry_run {
            let caveat = format!("; {unchecked} could not be checked until their namespace or CRD exists");
            let stale = self.stale(visit, &kept).await?;
            let names: String = stale.iter().rev().map(|target| format!("\nwould prune {target}")).collect();
            return Ok(format!("would apply {objects}{}{names}", if unchecked > 0 { &caveat } else { "" }));
        }
        let (mut done, mut new_and_idle) = (format!("applied {objects}"), None);
        if self.wait && !applications.is_empty() {
            for (manifest, generation, before) in &applications {
                let now = in_sync(visit, manifest, *generation, &before.clone().unwrap_or_default()).await?;
                new_and_idle = new_and_idle.or(now.idleness().filter(|_| before.is_none()).map(|why| (manifest, why)));
            }
            done += &format!("; {} In Sync", counted(applications.len(), "application"));
        }
        aftermath::watch(visit, &all_before, delay).await?;
        let stale = self.stale(visit, &kept).await?;
        if stale.is_empty() {
            return Ok(done);
        }
        // An application that is renamed and mistyped at once goes from some pods to none as well.
        if let Some((manifest, why)) = new_and_idle.filter(|_| self.guarded) {
            let effect = effect::of_removing(visit, &stale).await?;
            let losing = effect.lose.count + effect.change.count;
            if losing > 0 {
                return Err(Fault::Final(format!(
                    "{manifest} is new and {why}, and pruning would unsteer {}, so nothing was pruned; {OVERRIDE}",
                    counted(losing, "pod")
                )));
            }
        }
        delete::remove(visit, &stale).await?;
        let delays = stale.iter().map(|it| aftermath::delay(&it.kind.gvk.group, &it.kind.gvk.kind));
        aftermath::watch(visit, &all_before, delays.max().unwrap_or(Duration::ZERO)).await?;
        Ok(format!("{done}; pruned {}", some_of(&stale)))
    }

    /// Of each application in the input that the site has, by its position, before anything is written.
    async fn health(&self, visit: &Visit<'_>) -> Result<HashMap<usize, Health>, Fault> {
        let (is_needed, mut all) = ((self.guarded || self.prune.is_some()) && !self.dry_run, HashMap::new());
        for (position, manifest) in self.manifests.iter().enumerate().filter(|(_, it)| is_needed && it.is_application())
        {
            let read = async |link: Link<'_>| {
                let application = application(visit, link, manifest).await?;
                Ok(application.map(|it| it.status().map(Health::of).unwrap_or_default()))
            };
            all.extend(visit.persist(read).await?.map(|health| (position, health)));
        }
        Ok(all)
    }

    /// What `--prune` removes, given the digests of the uids of the input's objects.
    pub(super) async fn stale(&self, visit: &Visit<'_>, kept: &HashSet<u64>) -> Result<Vec<Target>, Fault> {
        let Some(prune) = &self.prune else { return Ok(Vec::new()) };
        visit.persist(async |link| group::stale(visit, link, prune, &self.manifests, kept).await).await
    }

    /// Nothing, if a dry run cannot get at the object for want of another in the input.
    pub(super) async fn write<T>(
        &self,
        visit: &Visit<'_>,
        link: Link<'_>,
        position: usize,
        read: impl FnOnce(&[u8]) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        let manifest = &self.manifests[position];
        let outcome = match visit.target(link, manifest).await {
            Ok(Some(target)) => self.patch(link, &target, position, read).await,
            Ok(None) => self.without_kind(position),
            Err(fault) => Err(fault),
        };
        outcome.map_err(|fault| fault.about(format!("{manifest} ({})", manifest.place)))
    }

    async fn patch<T>(
        &self,
        link: Link<'_>,
        target: &Target,
        position: usize,
        read: impl FnOnce(&[u8]) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        // The input is the truth, as it is for a GitOps tool, whoever last set a field.
        let params = PatchParams { dry_run: self.dry_run, ..PatchParams::apply(&format!("{}-apply", api::PROGRAM)) };
        let request =
            target.collection(link).patch(&target.name, &params.force().validation_strict(), &Patch::Apply(()));
        // Every site is sent the one copy.
        let status = match link.send(request?.map(|_| Bytes::clone(&self.manifests[position].json)), read).await {
            Err(Failure::Refused(status)) if status.code == 404 => status,
            outcome => return Ok(Some(outcome?)),
        };
        let Some(namespace) = status.details.filter(|it| it.kind == "namespaces").map(|it| it.name) else {
            return self.without_kind(position);
        };
        match self.dry_run && self.manifests.iter().any(|it| it.is_namespace() && it.name == namespace) {
            true => Ok(None),
            false => Err(Fault::Final(format!("the namespace {namespace} does not exist; add it to the input"))),
        }
    }

    fn without_kind<T>(&self, position: usize) -> Result<Option<T>, Fault> {
        let manifest = &self.manifests[position];
        match self.manifests[..position].iter().any(|earlier| earlier.defines(&manifest.kind)) {
            true if self.dry_run => Ok(None),
            true => Err(Fault::Pending("its CRD is not served yet".into())),
            false if manifest.is_application() => Err(Fault::missing_crd()),
            false => Err(Fault::Final(format!(
                "the site has no such kind in {}; install its CRD",
                manifest.kind.api_version()
            ))),
        }
    }
}

async fn application(
    visit: &Visit<'_>,
    link: Link<'_>,
    manifest: &Manifest,
) -> Result<Option<slim::Application>, Fault> {
    let target = visit.target(link, manifest).await?.ok_or_else(Fault::missing_crd)?;
    Ok(found(link.get(&target.path(link)).await)?)
}

/// Waits for the application, and fails if it has lost what it had `before`.
async fn in_sync(
    visit: &Visit<'_>,
    manifest: &Manifest,
    generation: Option<i64>,
    before: &Health,
) -> Result<Health, Fault> {
    let (start, since) = (Instant::now(), OnceCell::new());
    let has_no_cnf = |status: &Status| {
        status.observed_generation >= generation && status.ready().is_some_and(|it| Reason::NoCnf.is(&it.reason))
    };
    let look = async |link: Link<'_>| {
        let Some(found) = application(visit, link, manifest).await?.filter(|it| it.metadata.generation >= generation)
        else {
            return Err(Fault::Final(format!("{manifest} was deleted meanwhile; apply it again")));
        };
        visit.has_controller(link).await?;
        match (status::current_state(&found), found.status()) {
            ((State::InSync, _), Some(status)) => {
                let settled = since.get_or_init(Instant::now).elapsed();
                let now = Health::of(status);
                before.is_kept_in(&now, settled).map(|()| now).map_err(|fault| fault.about(manifest))
            }
            // Its rules have gone, so there is nothing to wait for but a CNF that came with the same input.
            ((_, message), Some(status)) if before.pods > 0 && has_no_cnf(status) && start.elapsed() > NEW_CNF => {
                let pods = counted(before.pods, "pod");
                Err(Fault::Final(format!("{manifest}: {message} It went from {pods} to none; {OVERRIDE}")))
            }
            ((state, message), _) => Err(Fault::Pending(format!("{manifest}: {state}: {message}"))),
        }
    };
    visit.persist(look).await
}

//! `apply` on one site: looks at the effect, writes the manifests, waits for ours, and then prunes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::Value;

use super::{
    Group, Input, Visit, delete,
    effect::{self, Effect},
    fault::Fault,
    health::{self, Health},
    kind::{Kind, Target},
    preview::Preview,
    settle::{self, Awaited, Expectations, OTHER_KINDS_DELAY, ROUTES_DELAY, RouteExpectations, STATUS_DELAY},
    write::Writer,
};
use crate::{
    model::Key,
    text::{counted, joined, some_of},
};

/// How many applications one object's annotation `UNCHECKED` names.
const MOST_UNCHECKED: usize = 200;

pub struct Apply {
    pub input: Input,
    pub group: Option<Group>,
    pub prune: bool,
    pub dry_run: bool,
    pub wait: bool,
    pub is_staged: bool,
    pub allow_unsteering: bool,
}

/// What is left to check after the write.
#[derive(Default)]
struct Checks {
    /// The applications that are steering, where it cannot be told beforehand that they will go on doing so.
    watched: BTreeSet<Key>,
    /// Whether it could not be told beforehand that pruning unsteers no pod.
    pruning: bool,
}

/// The outcome of the writes.
#[derive(Default)]
struct Writes {
    applications: Vec<Awaited>,
    routes: Vec<Awaited>,
    /// How many objects a dry run could not check.
    skipped: usize,
    changed_controller: bool,
}

impl Apply {
    pub(super) fn writer<'a, 'v>(&'a self, visit: &'a Visit<'v>) -> Writer<'a, 'v> {
        Writer { visit, manifests: self.input.of(visit.site), group: self.group.as_ref(), dry_run: self.dry_run }
    }

    pub async fn on(&self, visit: &Visit<'_>) -> Result<String, Fault> {
        let writer = self.writer(visit);
        let mut preview = Preview::read(writer).await?;
        let checks = if self.allow_unsteering { Checks::default() } else { self.guard(visit, &mut preview).await? };
        let unchecked = unchecked_annotations(&preview, &checks.watched);
        let writes = self.write_all(writer, &preview, &unchecked).await?;
        let objects = counted(writer.manifests.len(), "object");
        if self.dry_run {
            let caveat = format!("; {} could not be checked until other objects of the input exist", writes.skipped);
            let stale = self.stale(visit).await?;
            let names: String = stale.iter().rev().map(|target| format!("\nwould prune {target}")).collect();
            return Ok(format!("would apply {objects}{}{names}", if writes.skipped > 0 { &caveat } else { "" }));
        }
        let mut done = format!("applied {objects}");
        if !self.wait {
            return Ok(done);
        }

        let expected = self.expectations(&preview, &checks, &writes);
        // A new CNF in the input may be what brings a route's device, and a pruned route may be what is in its way.
        let may_bring_device = preview.others.iter().any(|position| !preview.routes.contains_key(position));
        let of_routes = RouteExpectations { grace: expected.grace, may_bring_device, tolerates_rivals: self.prune };
        let mut advice = settle::routes_in_sync(visit, &writes.routes, of_routes).await?;
        advice.extend(settle::in_sync(visit, &writes.applications, &expected).await?);
        for (count, noun) in [(writes.routes.len(), "route"), (writes.applications.len(), "application")] {
            done.extend((count > 0).then(|| format!("; {} In Sync", counted(count, noun))));
        }
        if !preview.others.is_empty() {
            let delay = if preview.changes_routes { ROUTES_DELAY } else { OTHER_KINDS_DELAY };
            settle::watch(visit, &checks.watched, delay).await?;
        }
        for &position in unchecked.keys() {
            writer.write(position, None, |_| Ok(())).await?;
        }
        let stale = self.stale(visit).await?;
        if !stale.is_empty() {
            self.remove_stale(visit, &stale, writes.applications, &checks).await?;
            done += &format!("; pruned {}", some_of(&stale));
        }
        if self.prune {
            let grace = if stale.iter().any(|it| it.kind.may_route()) { ROUTES_DELAY } else { OTHER_KINDS_DELAY };
            settle::routes_in_sync(
                visit,
                &writes.routes,
                RouteExpectations { grace, tolerates_rivals: false, ..of_routes },
            )
            .await?;
        }
        Ok(joined(effect::first_few(advice).into_iter().chain([done]), "\n"))
    }

    /// Refuses a change that is known to do harm.
    async fn guard(&self, visit: &Visit<'_>, preview: &mut Preview) -> Result<Checks, Fault> {
        let stale = self.stale_of(visit, Some(Kind::all_that_steer)).await?;
        let mut edits = std::mem::take(&mut preview.edits);
        edits.extend(effect::removals(&stale));
        let effect = effect::harm_of(visit, &edits).await?;
        let harms = effect.harms(preview.changes_routes);
        if !harms.is_empty() {
            let remedy = "correct the input, or give --allow-unsteering if it is meant";
            return Err(Fault::Final(format!("nothing was written, since {}; {remedy}", harms.join("; "))));
        }
        if self.dry_run || !self.wait {
            return Ok(Checks::default());
        }
        let watched = self.watched(visit, preview, &effect).await?;
        Ok(Checks { watched, pruning: !effect.in_doubt.is_empty() })
    }

    async fn watched(&self, visit: &Visit<'_>, preview: &Preview, effect: &Effect) -> Result<BTreeSet<Key>, Fault> {
        let mut watched = preview.unchecked.clone();
        // A change to routes can leave any application without one.
        let doubts_all = self.is_staged && (preview.changes_routes || preview.changes_declared_routes);
        if doubts_all || !effect.in_doubt.is_empty() {
            let steering = steering(visit, &effect.in_doubt).await?.into_iter();
            watched.extend(steering.filter(|key| doubts_all || effect.in_doubt.contains(key)));
        }
        Ok(watched)
    }

    async fn write_all(
        &self,
        writer: Writer<'_, '_>,
        preview: &Preview,
        unchecked: &BTreeMap<usize, String>,
    ) -> Result<Writes, Fault> {
        let mut positions = Vec::from_iter(0..writer.manifests.len());
        // A pod that moves to a new application must be selected there before an edit lets it go.
        positions.sort_by_key(|&position| preview.is_existing_application(position));
        let read = |object: Value| match &object["metadata"] {
            metadata if metadata["deletionTimestamp"].is_string() => {
                Err(Fault::Pending("it is still being deleted".into()))
            }
            metadata => Ok(metadata["generation"].as_i64()),
        };
        let mut writes = Writes::default();
        for position in positions {
            let written = writer.write(position, unchecked.get(&position).map(String::as_str), read).await?;
            writes.skipped += usize::from(written.after.is_none());
            writes.changed_controller |= writer.manifests[position].is_controller && written.before != written.after;
            if let Some(key) = preview.routes.get(&position) {
                writes.routes.push(Awaited {
                    key: key.clone(),
                    generation: written.after.flatten(),
                    was_routed: false,
                });
            }
            if let Some((key, before)) = preview.applications.get(&position) {
                let was_routed = before.as_ref().is_some_and(|health| health.routed == Some(true));
                writes.applications.push(Awaited { key: key.clone(), generation: written.after.flatten(), was_routed });
            }
        }
        Ok(writes)
    }

    fn expectations<'a>(&self, preview: &Preview, checks: &'a Checks, writes: &Writes) -> Expectations<'a> {
        let grace = match preview.others.is_empty() {
            // A controller with other flags may allow what this one refuses.
            _ if writes.changed_controller => Duration::MAX,
            true => STATUS_DELAY,
            false => OTHER_KINDS_DELAY,
        };
        let routes_grace = match preview.changes_declared_routes {
            _ if preview.changes_routes => ROUTES_DELAY,
            true => OTHER_KINDS_DELAY,
            false => Duration::ZERO,
        };
        Expectations { needs_routes: !self.allow_unsteering, watched: &checks.watched, grace, routes_grace }
    }

    async fn remove_stale(
        &self,
        visit: &Visit<'_>,
        stale: &[Target],
        mut applications: Vec<Awaited>,
        checks: &Checks,
    ) -> Result<(), Fault> {
        if checks.pruning {
            settle::pods_have_moved(visit, stale, &applications).await?;
        }
        let changes_routes = !self.allow_unsteering && stale.iter().any(|target| target.kind.may_route());
        let deletes_route = !self.allow_unsteering && stale.iter().any(|target| target.kind.is_route());
        let watched = if (changes_routes || deletes_route) && self.is_staged {
            steering(visit, &BTreeSet::new()).await?
        } else {
            BTreeSet::new()
        };
        delete::remove(visit, stale).await?;
        if self.allow_unsteering {
            return Ok(());
        }
        // A renamed application loses to its older self, so its table may be named by a rule, and be listed, only now.
        if changes_routes || stale.iter().any(|target| target.kind.is_ours()) {
            applications.iter_mut().for_each(|application| application.was_routed = false);
            tokio::time::sleep(if changes_routes { ROUTES_DELAY } else { STATUS_DELAY }).await;
            let expected = Expectations {
                needs_routes: true,
                watched: &checks.watched,
                grace: Duration::ZERO,
                routes_grace: Duration::ZERO,
            };
            settle::in_sync(visit, &applications, &expected).await?;
        }
        settle::watch(visit, &watched, Duration::ZERO).await
    }

    /// What `--prune` removes.
    pub(super) async fn stale(&self, visit: &Visit<'_>) -> Result<Vec<Target>, Fault> {
        self.stale_of(visit, None).await
    }

    /// Of the given kinds, or of all that the site has.
    async fn stale_of(&self, visit: &Visit<'_>, kinds: Option<fn() -> Vec<Vec<Kind>>>) -> Result<Vec<Target>, Fault> {
        let Some(group) = self.group.as_ref().filter(|_| self.prune) else { return Ok(Vec::new()) };
        let find = async |link: super::Link<'_>| {
            let kinds = match kinds {
                Some(kinds) => kinds(),
                None => Kind::all(link).await?,
            };
            group.stale(visit, link, kinds, self.input.of(visit.site)).await
        };
        visit.with_retries(find).await
    }
}

/// The applications that steer some pod. A user who may not list them all looks in the namespaces of `near`.
async fn steering(visit: &Visit<'_>, near: &BTreeSet<Key>) -> Result<BTreeSet<Key>, Fault> {
    let healths = health::read_all(visit, &near.iter().map(Key::namespace).collect(), Health::of).await?;
    Ok(healths.into_iter().filter(|(_, health)| health.is_steering()).map(|(key, _)| key).collect())
}

/// The annotation `UNCHECKED` of each object, by position. It is written with the change and taken off once the check
/// has passed, so that a second run still knows which applications were steering before the first.
fn unchecked_annotations(preview: &Preview, watched: &BTreeSet<Key>) -> BTreeMap<usize, String> {
    let (mut annotations, mut outside_input) = (BTreeMap::new(), watched.clone());
    for (&position, (key, _)) in &preview.applications {
        if outside_input.remove(key) {
            annotations.insert(position, key.to_string());
        }
    }
    let names = joined(outside_input.iter().take(MOST_UNCHECKED), ",");
    annotations.extend(preview.others.iter().filter(|_| !names.is_empty()).map(|&position| (position, names.clone())));
    annotations
}

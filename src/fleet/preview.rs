//! What `apply` finds out about a site before it writes anything there.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    Stored,
    diff::comparable,
    fault::Fault,
    health::Health,
    link::Link,
    marks::UNCHECKED,
    survey::Edit,
    takeover,
    write::{Writer, parse},
};
use crate::model::Key;

/// Objects are known by their positions in the input.
#[derive(Default)]
pub struct Preview {
    /// The changes to objects that decide which pods are steered.
    pub edits: Vec<Edit>,
    /// Whether one of upstream's kinds changes, which may do anything to the routing tables.
    pub changes_routes: bool,
    pub changes_declared_routes: bool,
    /// The input's `SdewanRoute`s.
    pub routes: BTreeMap<usize, Key>,
    /// The input's applications, each with its health if the site has it.
    pub applications: BTreeMap<usize, (Key, Option<Health>)>,
    /// The other objects that may affect steering, and that change or have the annotation `UNCHECKED`.
    pub others: Vec<usize>,
    /// The applications that an earlier run left unchecked.
    pub unchecked: BTreeSet<Key>,
}

struct Live {
    before: Stored,
    after: Stored,
    health: Option<Health>,
    unchecked: Vec<Key>,
}

impl Preview {
    /// It asks for no dry run, which could fail for want of another object of the input.
    pub async fn read(writer: Writer<'_, '_>) -> Result<Self, Fault> {
        let (visit, mut preview) = (writer.visit, Self::default());
        for (position, manifest) in writer.manifests.iter().enumerate() {
            let look = |live: Value| {
                let predicted = takeover::predict(&live, &parse(&manifest.json)?, manifest.is_ours());
                let application =
                    manifest.is_application().then(|| serde_json::from_str(&live.to_string())).transpose()?;
                let unchecked = live["metadata"]["annotations"][UNCHECKED].as_str().unwrap_or("").split(',');
                Ok(Live {
                    health: application.as_ref().map(Health::of),
                    unchecked: unchecked.filter_map(|it| it.split_once('/')).map(|it| Key::new(it.0, it.1)).collect(),
                    after: comparable(visit.spool, manifest, predicted)?,
                    before: comparable(visit.spool, manifest, live)?,
                })
            };
            let read = async |link: Link<'_>| {
                let target = visit.target(link, manifest).await?;
                let Some(target) = target.filter(|it| it.kind.may_steer() || it.kind.may_route()) else {
                    return Ok(None);
                };
                let live = writer.read(link, &target, look).await.map_err(|it| Fault::from(it).about(manifest))?;
                Ok(Some((Key::new(target.namespace(link), &target.name), target, live)))
            };
            let Some((key, target, live)) = visit.with_retries(read).await? else { continue };
            let is_changed = live.as_ref().is_none_or(|live| live.before != live.after);
            let unchecked = live.as_ref().map_or(&[][..], |live| &live.unchecked);
            preview.unchecked.extend(unchecked.iter().cloned());
            preview.changes_routes |= is_changed && target.kind.may_route();
            if target.kind.is_route() {
                preview.changes_declared_routes |= is_changed;
                preview.routes.insert(position, key.clone());
            }
            if manifest.is_application() {
                preview.applications.insert(position, (key, live.as_ref().and_then(|live| live.health.clone())));
            } else if is_changed || !unchecked.is_empty() {
                preview.others.push(position);
            }
            if is_changed && target.kind.may_steer() {
                let after = match live {
                    Some(live) => live.after,
                    None => comparable(visit.spool, manifest, parse(&manifest.json)?)?,
                };
                preview.edits.push(Edit { target, after: Some(after) });
            }
        }
        Ok(preview)
    }

    pub fn is_existing_application(&self, position: usize) -> bool {
        self.applications.get(&position).is_some_and(|(_, health)| health.is_some())
    }
}

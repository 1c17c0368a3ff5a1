//! What `apply` would change on one site, found by asking its server for a dry run.

use std::collections::HashSet;

use kube::api::GetParams;
use serde_json::{Value, value::RawValue};

use super::{
    Manifest, Spool, Stored, Visit,
    apply::{Apply, Reply},
    effect::{self, Effect},
    fault::Fault,
    fields,
    link::{Link, found},
    manifest,
    survey::Edit,
};

pub struct Diff {
    /// Each changed object's lines, as one text. Sites with the same changes have equal lists.
    pub changes: Vec<Stored>,
    pub effect: Effect,
}

/// `apply` must be a dry run.
pub async fn on(apply: &Apply, visit: &Visit<'_>) -> Result<Diff, Fault> {
    let (spool, mut kept, mut changes, mut edits) = (visit.spool, HashSet::new(), Vec::new(), Vec::new());
    for (position, manifest) in apply.manifests.iter().enumerate() {
        let compare = async |link: Link<'_>| {
            let (target, mut before) = (visit.target(link, manifest).await?, None);
            if let Some(target) = &target {
                let request = target.collection(link).get(&target.name, &GetParams::default())?;
                let outcome = link.send(request, |reply| comparable(spool, manifest, reply)).await;
                before = found(outcome).map_err(|failure| Fault::from(failure).about(manifest))?;
            }
            let read = |reply: &[u8]| {
                Ok((comparable(spool, manifest, reply)?, serde_json::from_slice::<Reply>(reply)?.metadata.uid))
            };
            Ok((target, before, apply.write(visit, link, position, read).await?))
        };
        let (target, before, checked) = visit.persist(compare).await?;
        let caveat = if checked.is_none() { " (as written: its namespace or CRD is not there yet)" } else { "" };
        let after = match checked {
            Some((after, uid)) => {
                kept.extend(apply.prune.is_some().then(|| spool.digest(&uid)));
                after
            }
            None => comparable(spool, manifest, &manifest.json)?,
        };
        if before == Some(after) {
            continue;
        }
        let title = target.as_ref().map_or(manifest.to_string(), ToString::to_string);
        let heading = format!("{} {title}{caveat}", if before.is_some() { "change" } else { "create" });
        let [old, new] =
            [before, Some(after)].map(|stored| stored.map(|it| spool.get::<Box<RawValue>>(it)).transpose());
        let mut lines = fields::changes(old?.as_deref(), new?.as_deref());
        lines.retain(|line| line != "+ metadata: {}");
        changes.push(spool.put(&lines.iter().fold(heading, |text, line| text + "\n  " + line))?);
        edits.extend(target.filter(|it| Edit::may_steer(&it.kind)).map(|target| Edit { target, after: Some(after) }));
    }
    for target in apply.stale(visit, &kept).await?.into_iter().rev() {
        changes.push(spool.put(&format!("prune {target}"))?);
        edits.extend(Edit::may_steer(&target.kind).then_some(Edit { target, after: None }));
    }
    Ok(Diff { changes, effect: effect::of(visit, &edits).await? })
}

/// Without what names the object, what the server and controllers set, and the values of a Secret.
fn comparable(spool: &Spool, manifest: &Manifest, json: &[u8]) -> Result<Stored, Fault> {
    let mut object = Value::Object(serde_json::from_slice(json)?);
    manifest::strip(&mut object);
    for (parent, field) in [("", "apiVersion"), ("", "kind"), ("/metadata", "name"), ("/metadata", "namespace")] {
        object.pointer_mut(parent).and_then(Value::as_object_mut).map(|fields| fields.remove(field));
    }
    if manifest.kind.group.is_empty() && manifest.kind.kind == "Secret" {
        let hide = |value: &mut Value| *value = format!("hidden {:016x}", spool.digest(&value.to_string())).into();
        for field in ["data", "stringData"] {
            match object.get_mut(field) {
                Some(Value::Object(values)) => values.values_mut().for_each(hide),
                other => other.into_iter().for_each(hide),
            }
        }
    }
    Ok(spool.put(&object)?)
}

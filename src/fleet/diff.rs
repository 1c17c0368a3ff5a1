//! What `apply` would change on one site, found by asking its server for a dry run.

use serde_json::{Value, value::RawValue};

use super::{
    Manifest, Spool, Stored, Visit,
    apply::Apply,
    effect::{self, Effect},
    fault::Fault,
    fields, manifest,
    marks::{GROUP_ANNOTATIONS, GROUP_LABEL},
    secret,
    survey::Edit,
    write::{Written, parse},
};

pub struct Diff {
    /// Each changed object's lines, as one text. Sites with the same changes have equal lists.
    pub changes: Vec<Stored>,
    pub effect: Effect,
    /// Why `apply` would refuse the change.
    pub harms: Vec<String>,
}

/// `apply` must be a dry run.
pub async fn on(apply: &Apply, visit: &Visit<'_>) -> Result<Diff, Fault> {
    let (writer, spool) = (apply.writer(visit), visit.spool);
    let (mut changes, mut edits, mut changes_routes) = (Vec::new(), Vec::new(), false);
    for (position, manifest) in writer.manifests.iter().enumerate() {
        let Written { target, before, after } =
            writer.write(position, None, |it| comparable(spool, manifest, it)).await?;
        let caveat = if after.is_none() { " (as written: it needs another object of the input)" } else { "" };
        let after = match after {
            Some(after) => after,
            None => {
                let marks = Vec::from_iter(apply.group.as_ref().map(|it| ("labels", GROUP_LABEL, it.name.clone())));
                comparable(spool, manifest, parse(&manifest.with(&marks)?)?)?
            }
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
        changes_routes |= target.as_ref().is_some_and(|target| target.kind.may_route());
        edits.extend(target.filter(|it| it.kind.may_steer()).map(|target| Edit { target, after: Some(after) }));
    }
    let stale = apply.stale(visit).await?;
    for target in stale.iter().rev() {
        changes.push(spool.put(&format!("prune {target}"))?);
    }
    edits.extend(effect::removals(&stale));
    let effect = effect::of(visit, &edits).await?;
    let harms = if apply.allow_unsteering { Vec::new() } else { effect.harms(changes_routes) };
    Ok(Diff { changes, effect, harms })
}

/// Without what names the object, what the server, controllers and this program set, and the values of a Secret.
pub(super) fn comparable(spool: &Spool, manifest: &Manifest, mut object: Value) -> Result<Stored, Fault> {
    if let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") {
        annotations.retain(|key, _| !GROUP_ANNOTATIONS.contains(&key.as_str()));
    }
    manifest::strip(&mut object);
    for (parent, field) in [("", "apiVersion"), ("", "kind"), ("/metadata", "name"), ("/metadata", "namespace")] {
        if let Some(fields) = object.pointer_mut(parent).and_then(Value::as_object_mut) {
            fields.remove(field);
        }
    }
    if secret::is_secret(&manifest.kind) {
        secret::hide_values(&mut object, spool);
    }
    Ok(spool.put(&object)?)
}

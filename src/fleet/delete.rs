//! Takes objects off one site in reverse order, and waits for our rules and routes to go.

use kube::api::DeleteParams;

use super::{
    Group, Input, Visit, effect,
    fault::Fault,
    kind::Target,
    link::{Link, found},
};
use crate::{
    api::State,
    cluster::slim::{self, Ours},
    text::{counted, joined},
};

pub struct Delete {
    pub objects: Objects,
    pub keep_namespaces: bool,
    pub dry_run: bool,
}

pub enum Objects {
    Manifests(Input),
    Group(Group),
}

impl Delete {
    pub async fn on(&self, visit: &Visit<'_>) -> Result<String, Fault> {
        let targets = visit.with_retries(async |link| self.targets(visit, link).await).await?;
        let is_kept = |target: &Target| target.kind.is_crd() || self.keep_namespaces && target.kind.is_namespace();
        let (kept, targets): (Vec<_>, Vec<_>) = targets.into_iter().partition(is_kept);
        let done = if self.dry_run {
            preview(visit, targets).await?
        } else {
            let deleted = remove(visit, &targets).await?;
            (deleted > 0).then(|| format!("deleted {}", counted(deleted, "object")))
        };
        let why_kept = |target: &Target| match target.kind.is_crd() {
            true => format!("kept {target}, since every object of its kind would go with it; kubectl can delete it"),
            false => {
                format!("kept {target}, since all that it holds would go with it; --keep-namespaces=false deletes it")
            }
        };
        Ok(joined(kept.iter().map(why_kept).chain([done.unwrap_or("nothing to delete".into())]), "\n"))
    }

    /// The objects to delete, in the order in which they were applied.
    async fn targets(&self, visit: &Visit<'_>, link: Link<'_>) -> Result<Vec<Target>, Fault> {
        let manifests = match &self.objects {
            Objects::Manifests(input) => input.of(visit.site),
            Objects::Group(group) => return group.everything(visit, link).await,
        };
        let mut targets = Vec::new();
        for manifest in manifests {
            targets.extend(visit.target(link, manifest).await?);
        }
        Ok(targets)
    }
}

async fn preview(visit: &Visit<'_>, targets: Vec<Target>) -> Result<Option<String>, Fault> {
    let mut present = Vec::new();
    for target in targets.into_iter().rev() {
        if delete(visit, &target, DeleteParams::background().dry_run()).await? {
            present.push(target);
        }
    }
    if present.is_empty() {
        return Ok(None);
    }
    let effect = effect::of(visit, &Vec::from_iter(effect::removals(&present))).await?;
    let line = |target: &Target| {
        format!("would delete {target}{}", if target.kind.is_namespace() { ", with all that it holds" } else { "" })
    };
    Ok(Some(joined(present.iter().map(line).chain(effect.lines()), "\n")))
}

/// Deletes the targets, last first, and returns how many existed.
pub(super) async fn remove(visit: &Visit<'_>, targets: &[Target]) -> Result<usize, Fault> {
    let (mut deleted, mut leaving) = (0, Vec::new());
    for target in targets.iter().rev() {
        // What came before a resource of ours may be its CNF, its controller or its namespace.
        if !target.kind.is_ours() {
            wait_for(visit, leaving.drain(..)).await?;
        }
        deleted += usize::from(delete(visit, target, DeleteParams::background()).await?);
        leaving.extend(target.kind.is_ours().then_some(target));
    }
    wait_for(visit, leaving).await?;
    Ok(deleted)
}

/// Returns whether the target existed.
async fn delete(visit: &Visit<'_>, target: &Target, params: DeleteParams) -> Result<bool, Fault> {
    let delete = async |link: Link<'_>| {
        let outcome = link.send(target.collection(link).delete(&target.name, &params)?, |_| Ok(())).await;
        Ok(found(outcome).map_err(|failure| Fault::from(failure).about(target))?.is_some())
    };
    visit.with_retries(delete).await
}

/// A route has the metadata and the status that this reads of an application.
async fn wait_for(visit: &Visit<'_>, ours: impl IntoIterator<Item = &Target>) -> Result<(), Fault> {
    for target in ours {
        let is_gone = async |link: Link<'_>| {
            let Some(found) = found(link.get::<slim::Application>(&target.path(link)).await)? else { return Ok(()) };
            visit.check_controller(link).await?;
            let message = found.status().filter(|it| it.state == State::Deleting).and_then(|it| it.message.as_deref());
            match found.metadata.deletion_timestamp {
                Some(_) => Err(Fault::Pending(
                    message.unwrap_or("its finalizers are still on; is the controller running?").into(),
                )),
                None => Err(Fault::Final("it was created again meanwhile; stop what applies it".into())),
            }
        };
        visit.with_retries(async |link| is_gone(link).await.map_err(|fault| fault.about(target))).await?;
    }
    Ok(())
}

//! Writes one object of the input to one site, or asks what the site would store.

use hyper::body::Bytes;
use kube::{
    api::{GetParams, Patch, PatchParams},
    core::Status,
};
use serde_json::Value;
use tokio::sync::Semaphore;

use super::{
    Group, Manifest, Manifests, Visit,
    fault::Fault,
    group,
    kind::Target,
    link::{Failure, Link, found},
    marks::{Marks, UNCHECKED},
    secret,
    takeover::{self, MANAGER},
};

/// Each site may get its own copy of an object, so only a few copies of a long one exist at once.
const LONG_OBJECT: usize = 64 << 10;
static LONG_WRITES: Semaphore = Semaphore::const_new(8);

#[derive(Clone, Copy)]
pub struct Writer<'a, 'v> {
    pub visit: &'a Visit<'v>,
    pub manifests: &'a Manifests,
    pub group: Option<&'a Group>,
    pub dry_run: bool,
}

/// One object's write: what the caller took from the object before it, and after.
pub struct Written<T> {
    /// Nothing, in a dry run, for a kind whose CRD is in the input.
    pub target: Option<Target>,
    pub before: Option<T>,
    /// Nothing, if a dry run cannot get at the object for want of another in the input.
    pub after: Option<T>,
}

/// What must be done beside the server-side apply, because others have written to the object.
enum Takeover {
    Nothing,
    /// A merge patch that does the whole change to an application.
    Patch(Value),
    /// A merge patch of `managedFields`.
    Handover(Value),
    /// A dry run cannot hand over. This is the stored object, from which the result is worked out.
    Simulate(Bytes),
}

impl Writer<'_, '_> {
    /// The stored object as `read` takes it. Nothing if there is none, or the user may only write it.
    pub async fn read<T>(
        &self,
        link: Link<'_>,
        target: &Target,
        read: impl FnOnce(Value) -> Result<T, Fault>,
    ) -> Result<Option<T>, Failure> {
        let request = target.collection(link).get(&target.name, &GetParams::default())?;
        match found(link.send(request, |reply| read(parse(reply)?)).await) {
            Err(failure) if failure.is(403) => Ok(None),
            outcome => outcome,
        }
    }

    /// Without `--group`, an object stays in the group that it is in.
    pub fn marks(&self, link: Link<'_>, position: usize, target: &Target, live: Option<&Value>) -> Marks {
        match (self.group, live) {
            (Some(group), _) => group.marks(link, target, position),
            (None, Some(live)) => group::marks_of(&target.kind, &live["metadata"]),
            (None, None) => Marks::new(),
        }
    }

    /// `unchecked` is the value of that annotation.
    pub async fn write<T>(
        &self,
        position: usize,
        unchecked: Option<&str>,
        read: impl Fn(Value) -> Result<T, Fault>,
    ) -> Result<Written<T>, Fault> {
        let manifest = &self.manifests[position];
        let attempt = async |link: Link<'_>| {
            let Some(target) = self.visit.target(link, manifest).await? else {
                return self.without_kind(position).map(|()| Written { target: None, before: None, after: None });
            };
            let marks_for = |live: Option<&Value>| {
                let mut marks = self.marks(link, position, &target, live);
                marks.extend(unchecked.map(|value| ("annotations", UNCHECKED, value.into())));
                marks
            };
            let look = |live: Value| {
                let marks = marks_for(Some(&live));
                Ok((self.takeover(manifest, &marks, &live)?, marks, Some(read(live)?)))
            };
            let (takeover, marks, before) =
                self.read(link, &target, look).await?.unwrap_or_else(|| (Takeover::Nothing, marks_for(None), None));
            let after = match Box::pin(self.send(link, &target, manifest, &marks, takeover, &read)).await {
                Ok(after) => Some(after),
                Err(Failure::Refused(status)) => self.excuse(position, *status).map(|()| None)?,
                Err(failure) => return Err(failure.into()),
            };
            Ok(Written { target: Some(target), before, after })
        };
        let named = |fault: Fault| fault.about(format!("{manifest} ({})", manifest.place));
        self.visit.with_retries(async |link| attempt(link).await.map_err(named)).await
    }

    fn takeover(&self, manifest: &Manifest, marks: &Marks, live: &Value) -> Result<Takeover, Fault> {
        if manifest.is_ours() {
            let patch = takeover::spec_patch(live, &parse(&manifest.with(marks)?)?);
            return Ok(patch.map_or(Takeover::Nothing, Takeover::Patch));
        }
        Ok(match takeover::handover(live) {
            None => Takeover::Nothing,
            Some(_) if self.dry_run => Takeover::Simulate(live.to_string().into()),
            Some(patch) => Takeover::Handover(patch),
        })
    }

    async fn send<T>(
        &self,
        link: Link<'_>,
        target: &Target,
        manifest: &Manifest,
        marks: &Marks,
        takeover: Takeover,
        read: impl Fn(Value) -> Result<T, Fault>,
    ) -> Result<T, Failure> {
        let _turn = if manifest.json.len() > LONG_OBJECT { Some(LONG_WRITES.acquire().await) } else { None };
        let params = PatchParams { dry_run: self.dry_run, ..PatchParams::apply(MANAGER) }.validation_strict();
        let merge = |patch: &Value| target.collection(link).patch(&target.name, &params, &Patch::Merge(patch));
        // The input is the truth, as it is for a GitOps tool, whoever last set a field.
        let apply = target.collection(link).patch(&target.name, &params.clone().force(), &Patch::Apply(()))?;
        let body = manifest.with(marks)?;
        let (apply, read) = (apply.map(|_| body), |reply: &[u8]| read(parse(reply)?));
        match takeover {
            Takeover::Nothing => link.send(apply, read).await,
            Takeover::Patch(patch) if self.dry_run => link.send(merge(&patch)?, read).await,
            Takeover::Patch(patch) | Takeover::Handover(patch) => {
                link.send(merge(&patch)?, |_| Ok(())).await?;
                link.send(apply, read).await
            }
            Takeover::Simulate(live) => {
                let as_patch = |reply: &[u8]| {
                    let (mut applied, live) = (parse(reply)?, parse(&live)?);
                    takeover::remove_leftovers(&mut applied, &live);
                    Ok(merge(&takeover::merge_patch(&live, &applied))?)
                };
                // The server gives some of the removed fields their defaults again.
                link.send(link.send(apply, as_patch).await?, read).await
            }
        }
    }

    /// Succeeds if a dry run was refused only for want of another object of the input, such as a binding's Role.
    fn excuse(&self, position: usize, mut status: Status) -> Result<(), Fault> {
        let manifest = &self.manifests[position];
        let words: Vec<_> = status.message.split([' ', '"']).collect();
        let is_named = |other: &Manifest| {
            let is_of_kind = status.message.to_lowercase().contains(&other.kind.kind.to_lowercase());
            other.kind != manifest.kind && is_of_kind && words.contains(&other.name.as_str())
        };
        let is_missing = matches!(status.code, 403 | 404) && words.contains(&"found");
        let missing = status.details.as_ref().filter(|details| status.code == 404 && !details.name.is_empty());
        let is_provided = match missing {
            Some(details) if details.kind == "namespaces" => {
                self.manifests.iter().any(|other| other.is_namespace() && other.name == details.name)
            }
            Some(details) => self.manifests.iter().any(|it| it.kind != manifest.kind && it.name == details.name),
            None => is_missing && self.manifests.iter().any(|other| is_named(other)),
        };
        match missing {
            _ if self.dry_run && is_provided => Ok(()),
            Some(details) if details.kind == "namespaces" => {
                Err(Fault::Final(format!("the namespace {} does not exist; add it to the input", details.name)))
            }
            Some(_) if is_provided => Err(Fault::Final(format!("{}; put it earlier in the input", status.message))),
            None if status.code == 404 => self.without_kind(position),
            _ => {
                if secret::is_secret(&manifest.kind) {
                    status.message = secret::redact(&status.message, &parse(&manifest.json)?);
                }
                status.message = without_patterns(&status.message);
                Err(kube::Error::Api(status.boxed()).into())
            }
        }
    }

    /// Succeeds in a dry run if the kind's CRD is in the input.
    fn without_kind(&self, position: usize) -> Result<(), Fault> {
        let manifest = &self.manifests[position];
        match self.manifests[..position].iter().any(|earlier| earlier.defines(&manifest.kind)) {
            true if self.dry_run => Ok(()),
            true => Err(Fault::Pending("its CRD is not served yet".into())),
            false if manifest.is_ours() => Err(Fault::missing_crd_of(&manifest.kind.kind)),
            false => Err(Fault::Final(format!(
                "the site has no such kind in {}; install its CRD",
                manifest.kind.api_version()
            ))),
        }
    }
}

/// The server describes a bad name or label in words, and then adds the regular expression that it used.
fn without_patterns(message: &str) -> String {
    let mut parts = message.split("regex used for validation is '");
    let first = parts.next().unwrap_or_default();
    let rest = parts.map(|part| part.split_once("')").map_or("", |(_, after)| after));
    rest.fold(first.into(), |words: String, after| format!("{}){after}", words.trim_end_matches([',', ' '])))
}

pub fn parse(json: &[u8]) -> Result<Value, Fault> {
    Ok(Value::Object(serde_json::from_slice(json)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_servers_refusal_keeps_its_words_and_loses_its_patterns() {
        let refusal = "[a: bad (e.g. 'x', regex used for validation is '[a-z]([-a-z]*)?'), b: bad (e.g. 'y',  regex used for \
                       validation is '(a)?')]";
        assert_eq!(without_patterns(refusal), "[a: bad (e.g. 'x'), b: bad (e.g. 'y')]");
    }
}

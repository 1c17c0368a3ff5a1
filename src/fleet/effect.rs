//! What a change does to a site's running pods, and whether `apply` must refuse it.

use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::Semaphore;

use super::{
    Stored, Visit,
    comparison::Comparison,
    fault::Fault,
    kind::Target,
    link::Link,
    survey::{Edit, Reach, Survey},
};
use crate::{
    model::Key,
    text::{counted, joined},
};

/// A survey holds a site's applications, so only this many are made at once.
const MOST_SURVEYS: usize = 8;
static SURVEYS: Semaphore = Semaphore::const_new(MOST_SURVEYS);
/// A survey counts once more for each so many bytes of edited objects.
const SURVEY_BYTES: usize = 128 << 10;
const EXAMPLES: usize = 3;
const MOST_LINES: usize = 20;

#[derive(Default)]
pub struct Effect {
    pub(super) lose: Pods,
    pub(super) change: Pods,
    pub(super) gain: Pods,
    /// How many pods each of these befalls, such as "lose 10.0.0.0/8 (table 40)".
    pub(super) ranges: BTreeMap<String, usize>,
    pub(super) notes: Vec<String>,
    /// Applications that would be left with no pod, or be pruned, while some pod loses steering by that.
    pub(super) emptied: Vec<String>,
    /// Applications that would send pods to a table that has no route for them.
    pub(super) unrouted: Vec<String>,
    /// The applications that the change touches, if the user may not see enough to tell what it does to them.
    pub(super) in_doubt: BTreeSet<Key>,
    /// Whether no status that was read reports the controller's flags, or the routes of a table that pods would use.
    pub(super) lacks_facts: bool,
}

#[derive(Default)]
pub(super) struct Pods {
    count: usize,
    examples: Vec<Key>,
}

impl Pods {
    pub fn add(&mut self, pod: &Key) {
        self.count += 1;
        if self.examples.len() < EXAMPLES {
            self.examples.push(pod.clone());
        }
    }

    fn line(&self, verb: &str) -> Option<String> {
        let such_as = if self.count > self.examples.len() { ", such as" } else { ":" };
        let (count, examples) = (counted(self.count, "pod"), joined(&self.examples, ", "));
        (self.count > 0).then(|| format!("{count} would {verb} steering{such_as} {examples}"))
    }
}

impl Effect {
    /// Equal for sites that differ only in their examples.
    pub fn summary(&self) -> String {
        format!("{:?}", (self.lose.count, self.change.count, self.gain.count, &self.ranges, &self.notes))
    }

    pub fn lines(&self) -> Vec<String> {
        let verdicts = [self.lose.line("lose"), self.change.line("change"), self.gain.line("gain")];
        let mut lines: Vec<_> = verdicts.into_iter().flatten().collect();
        if lines.is_empty() && self.in_doubt.is_empty() {
            lines.push("no pod's steering would change".into());
        }
        let ranges = self.ranges.iter().map(|(what, &count)| format!("  {} to {what}", counted(count, "pod")));
        let notes = self.notes.iter().map(|note| format!("note: {note}"));
        lines.extend(first_few(ranges.collect()));
        lines.extend(first_few(notes.collect()));
        lines
    }

    /// Why `apply` refuses the change. An input that changes routes may bring the ones that are missing.
    pub fn harms(&self, changes_routes: bool) -> Vec<String> {
        first_few(self.emptied.iter().chain(self.unrouted.iter().filter(|_| !changes_routes)).cloned().collect())
    }
}

pub(super) fn first_few(mut lines: Vec<String>) -> Vec<String> {
    if lines.len() > MOST_LINES {
        let more = lines.drain(MOST_LINES..).count();
        lines.push(format!("and {more} more"));
    }
    lines
}

pub(super) fn removals(targets: &[Target]) -> impl Iterator<Item = Edit> {
    targets.iter().filter(|target| target.kind.may_steer()).map(|target| Edit { target: target.clone(), after: None })
}

pub(super) async fn of(visit: &Visit<'_>, edits: &[Edit]) -> Result<Effect, Fault> {
    within(visit, edits, Reach::Site).await
}

/// Exact only as to harm. Another namespace's application can save a pod from an edit, but not make the edit harmful, so
/// the rest of the site is read only if the edited namespaces show harm or do not know the flags and routes.
pub(super) async fn harm_of(visit: &Visit<'_>, edits: &[Edit]) -> Result<Effect, Fault> {
    if edits.iter().all(|edit| edit.target.kind.is_application()) {
        let effect = within(visit, edits, Reach::EditedNamespaces).await?;
        if effect.harms(false).is_empty() && !effect.lacks_facts {
            return Ok(effect);
        }
    }
    of(visit, edits).await
}

async fn within(visit: &Visit<'_>, edits: &[Edit], reach: Reach) -> Result<Effect, Fault> {
    if edits.is_empty() {
        return Ok(Effect::default());
    }
    let bytes: usize = edits.iter().filter_map(|edit| edit.after).map(Stored::length).sum();
    let measure = async |link: Link<'_>| {
        let _turn = SURVEYS.acquire_many(MOST_SURVEYS.min(1 + bytes / SURVEY_BYTES) as u32).await;
        let (survey, changes) = Survey::read(link, visit.spool, edits, reach).await?;
        Comparison::new(survey, changes).effect(link).await
    };
    // Boxed, or every site would carry the room for it from the start.
    Box::pin(visit.with_retries(measure)).await
}

//! How many pods a change would give steering to, take it from, or steer another way.

use std::collections::BTreeSet;

use tokio::sync::Semaphore;

use super::{
    Spool, Stored, Visit,
    fault::Fault,
    kind::Target,
    link::Link,
    steering::{Placed, steering},
    survey::{Edit, Survey},
};
use crate::{
    cluster::slim,
    model::{Key, Pod},
    text::{counted, joined},
};

/// A survey holds a site's affected pods and their applications, so only this many are made at once.
const MOST_SURVEYS: usize = 8;
static SURVEYS: Semaphore = Semaphore::const_new(MOST_SURVEYS);
/// A survey counts once more for each so many bytes of edited objects.
const SURVEY_BYTES: usize = 128 << 10;
const EXAMPLES: usize = 3;
const MOST_NOTES: usize = 10;

#[derive(Default)]
pub struct Effect {
    pub lose: Pods,
    pub change: Pods,
    gain: Pods,
    notes: Vec<String>,
    is_partial: bool,
}

#[derive(Default)]
pub struct Pods {
    pub count: usize,
    examples: Vec<Key>,
}

impl Effect {
    /// The same but for the examples.
    pub fn is_like(&self, other: &Self) -> bool {
        let counts = |it: &Self| [it.lose.count, it.change.count, it.gain.count];
        counts(self) == counts(other) && self.notes == other.notes
    }

    pub fn lines(&self) -> Vec<String> {
        let line = |(pods, verb): (&Pods, &str)| {
            let such_as = if pods.count > pods.examples.len() { ", such as" } else { ":" };
            let (count, examples) = (counted(pods.count, "pod"), joined(&pods.examples, ", "));
            (pods.count > 0).then(|| format!("{count} would {verb} steering{such_as} {examples}"))
        };
        let kinds = [(&self.lose, "lose"), (&self.change, "change"), (&self.gain, "gain")];
        let mut lines: Vec<_> = kinds.into_iter().filter_map(line).collect();
        if lines.is_empty() && !self.is_partial {
            lines.push("no pod's steering would change".into());
        }
        lines.into_iter().chain(self.notes.iter().map(|note| format!("note: {note}"))).collect()
    }
}

pub(super) async fn of_removing(visit: &Visit<'_>, targets: &[Target]) -> Result<Effect, Fault> {
    let targets = targets.iter().filter(|target| Edit::may_steer(&target.kind));
    of(visit, &Vec::from_iter(targets.map(|target| Edit { target: target.clone(), after: None }))).await
}

pub(super) async fn of(visit: &Visit<'_>, edits: &[Edit]) -> Result<Effect, Fault> {
    if edits.is_empty() {
        return Ok(Effect::default());
    }
    let bytes: usize = edits.iter().filter_map(|edit| edit.after).map(Stored::length).sum();
    let measure = async |link: Link<'_>| {
        let _turn = SURVEYS.acquire_many(MOST_SURVEYS.min(1 + bytes / SURVEY_BYTES) as u32).await;
        let mut before = Survey::read(link, visit.spool, edits).await?;
        let mut after = before.edited(link, visit.spool, edits)?;
        if before.selects_nodes() || after.selects_nodes() {
            before.read_nodes(link).await?;
            after = before.edited(link, visit.spool, edits)?;
        }
        // Boxed, or every site would carry the room for it from the start.
        Box::pin(Comparison { before: Side::new(before), after: Side::new(after) }.effect(link, visit.spool)).await
    };
    visit.persist(measure).await
}

struct Side {
    survey: Survey,
    /// The applications that the change touches.
    touched: Vec<Placed>,
}

impl Side {
    fn new(survey: Survey) -> Self {
        Self { survey, touched: Vec::new() }
    }

    fn selects(&self, application: &Placed, key: &Key, pod: &Pod) -> bool {
        application.selection.membership(key, pod, self.survey.surroundings(key, pod)).is_some()
    }

    fn touches(&self, key: &Key, pod: &Pod) -> bool {
        self.survey.pod(key, pod).is_some_and(|pod| self.touched.iter().any(|it| self.selects(it, key, &pod)))
    }
}

struct Comparison {
    before: Side,
    after: Side,
}

impl Comparison {
    async fn effect(mut self, link: Link<'_>, spool: &Spool) -> Result<Effect, Fault> {
        let mut effect = Effect { notes: self.before.survey.notes.clone(), ..Effect::default() };
        let untouched = self.sort_applications(spool, &mut effect.notes)?;
        effect.notes.truncate(MOST_NOTES);
        let pods = self.touched_pods(link, &mut effect).await?;
        let (before, after, mut others) = (&self.before, &self.after, Vec::new());
        for key in untouched.iter().filter(|_| !pods.is_empty()) {
            let placed = before.survey.placement(key).map(|it| before.survey.placed(spool, key, it)).transpose()?;
            let matters = |other: &Placed| pods.iter().any(|(key, pod)| before.selects(other, key, pod));
            others.extend(placed.and_then(Result::ok).filter(matters));
        }
        for (key, pod) in &pods {
            let [old, mut new] = [before, after].map(|Side { survey, touched }| {
                let of = |pod: Pod| steering(key, &pod, survey.surroundings(key, &pod), touched.iter().chain(&others));
                survey.pod(key, pod).map(of).unwrap_or_default()
            });
            let has_namespace = |side: &Side| side.survey.namespaces.contains_key(key.namespace());
            if has_namespace(before) && !has_namespace(after) {
                new.clear();
            }
            let tally = match (old.is_empty(), new.is_empty()) {
                _ if old == new => continue,
                (true, _) => &mut effect.gain,
                (_, true) => &mut effect.lose,
                _ => &mut effect.change,
            };
            tally.count += 1;
            tally.examples.extend((tally.count <= EXAMPLES).then(|| key.clone()));
        }
        Ok(effect)
    }

    /// Gives each side its touched applications, and returns the rest.
    fn sort_applications(&mut self, spool: &Spool, notes: &mut Vec<String>) -> Result<Vec<Key>, Fault> {
        let (before, after) = (&self.before.survey, &self.after.survey);
        let touches_all =
            before.namespaces != after.namespaces || before.nodes != after.nodes || !after.edited_pods.is_empty();
        let mut untouched = Vec::new();
        for key in before.applications.keys().chain(after.applications.keys()).collect::<BTreeSet<_>>() {
            let [old, new] = [before, after].map(|survey| survey.placement(key));
            let [old_purpose, new_purpose] = [before, after].map(|it| it.applications.get(key).map(|it| &it.purpose));
            let is_edited = old != new || old_purpose != new_purpose;
            if !is_edited && !touches_all {
                untouched.push(key.clone());
                continue;
            }
            let old = old.map(|it| before.placed(spool, key, it)).transpose()?.and_then(Result::ok);
            let lack = || Err("no CNF has its purpose, or several do".into());
            match new.map(|it| after.placed(spool, key, it)).transpose()?.unwrap_or_else(lack) {
                Ok(placed) if is_edited => {
                    let (name, table) = (key.name(), placed.traffic.table);
                    let flag = "among the controller's --routing-tables";
                    match after.allows(table) {
                        Some(true) => {}
                        Some(false) => notes.push(format!(
                            "{name} would steer no new pod, and change no rule: table {table} is not {flag}"
                        )),
                        None => {
                            notes.push(format!("{name} needs table {table} to be {flag}, which no status shows yet"))
                        }
                    }
                    // Under a table that is refused, the pods that it still selects keep the rules that they have.
                    let kept = |placed| old.as_ref().map(|old| Placed { traffic: old.traffic.clone(), ..placed });
                    self.after.touched.extend(if after.allows(table) == Some(false) {
                        kept(placed)
                    } else {
                        Some(placed)
                    });
                }
                Ok(placed) => self.after.touched.push(placed),
                Err(cause) if is_edited && new_purpose.is_some() => {
                    notes.push(format!("{} would steer nothing: {cause}", key.name()));
                }
                Err(_) => {}
            }
            self.before.touched.extend(old);
        }
        Ok(untouched)
    }

    async fn touched_pods(&self, link: Link<'_>, effect: &mut Effect) -> Result<Vec<(Key, Pod)>, Fault> {
        let touched = self.before.touched.iter().chain(&self.after.touched);
        let reach: BTreeSet<_> = touched.map(|application| application.selection.scope.namespace.as_deref()).collect();
        let (reach, mut pods) = (if reach.contains(&None) { [None].into() } else { reach }, Vec::new());
        for namespace in reach {
            let add = |object: slim::Pod| {
                let (key, pod) = (slim::key(&object), object.project(true));
                if self.before.touches(&key, &pod) || self.after.touches(&key, &pod) {
                    pods.push((key, pod));
                }
                Ok(())
            };
            let path = namespace.map_or("/api/v1/pods".into(), |it| format!("/api/v1/namespaces/{it}/pods"));
            if !link.each_if_allowed(&path, add).await? {
                let within = namespace.unwrap_or("every namespace");
                effect.notes.push(format!("you may not list the pods in {within}, so they are not counted"));
                effect.is_partial = true;
            }
        }
        Ok(pods)
    }
}

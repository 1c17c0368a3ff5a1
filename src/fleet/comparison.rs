//! Compares how the controller's own index steers each pod before a change and after it.
//!
//! The pods pass through the two indexes one at a time, so memory does not grow with their number.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use ipnet::Ipv4Net;

use super::{
    effect::Effect,
    fault::Fault,
    link::Link,
    ranges,
    rerouting::Rerouting,
    survey::{Changes, Survey, UNSEEN},
};
use crate::{
    api::PURPOSE_LABEL,
    cluster::slim,
    index::Index,
    model::{Event, Key, Placement, Pod, Table},
    text::{counted, joined},
};

/// A pod's rules on each CNF, for each of its addresses. An empty list stands for rules that a faulty application
/// keeps as they are, whatever they are.
type Rules = BTreeMap<(Key, Ipv4Addr), Vec<(Ipv4Net, Table)>>;

type RulesByCnf = BTreeMap<Key, Vec<(Ipv4Net, Table)>>;

/// Between a pod's rules before and after.
struct Difference {
    /// The ranges that it loses and gains, in words.
    lines: Vec<String>,
    /// Whether some destination is steered before and not after.
    unsteers: bool,
}

#[derive(Default)]
struct Steering {
    rules: Rules,
    /// The applications that the pod has rules for.
    applications: BTreeSet<Key>,
}

/// What the change does to one application's pods.
#[derive(Default)]
struct Tally {
    steered_after: usize,
    /// Its pods of today that would lose steering for some destination.
    losing: usize,
    /// The pods that it would newly send to a table with no route for them.
    sent_nowhere: usize,
    rerouting: Rerouting,
}

pub struct Comparison {
    survey: Survey,
    changes: Changes,
    before: Index,
    after: Index,
    /// The applications whose pods the change may affect.
    touched: BTreeMap<Key, Tally>,
    /// The CNFs that an application would move to, and that have no ready replica.
    down: BTreeSet<Key>,
    /// Most pods have the same rules as others, and a difference takes long to work out.
    differences: BTreeMap<[RulesByCnf; 2], Difference>,
    effect: Effect,
}

fn placement<'a>(index: &'a Index, application: &Key) -> Option<&'a Placement> {
    index.state().applications.get(application).map(|tracked| &tracked.placement)
}

impl Comparison {
    pub fn new(survey: Survey, changes: Changes) -> Self {
        let [before, after] = survey.indexes(&changes);
        let (old, new) = (before.state(), after.state());
        let touches_all = old.namespaces.iter().any(|(key, labels)| new.namespaces.get(key) != Some(labels))
            || new.nodes != old.nodes
            || survey.hides_namespaces && new.namespaces != old.namespaces
            || !changes.pods.is_empty()
            || !changes.deleted_namespaces.is_empty();
        let has_other_routes =
            |cnf: &Key| old.cnfs.get(cnf).map(|it| &it.routes) != new.cnfs.get(cnf).map(|it| &it.routes);
        let is_rerouted = |key: &Key| placement(&after, key).and_then(Placement::cnf).is_some_and(has_other_routes);
        let is_touched =
            |key: &&Key| touches_all || placement(&before, key) != placement(&after, key) || is_rerouted(key);
        let touched = old.applications.keys().chain(new.applications.keys()).filter(is_touched);
        let tally =
            |key: &Key| Tally { rerouting: Rerouting::new(&survey, [&before, &after], key), ..Tally::default() };
        let touched = touched.map(|key| (key.clone(), tally(key))).collect();
        Self {
            survey,
            changes,
            before,
            after,
            touched,
            down: BTreeSet::new(),
            differences: BTreeMap::new(),
            effect: Effect::default(),
        }
    }

    pub async fn effect(mut self, link: Link<'_>) -> Result<Effect, Fault> {
        self.effect.notes = std::mem::take(&mut self.survey.notes);
        let mut is_certain = self.note_applications();
        self.find_cnfs_that_are_down(link).await?;
        for namespace in self.namespaces_in_reach() {
            let path = namespace.as_ref().map_or("/api/v1/pods".into(), |it| format!("/api/v1/namespaces/{it}/pods"));
            let compare = |object: slim::Pod| {
                self.compare(slim::key(&object), object.project(true));
                Ok(())
            };
            if !link.each_if_allowed(&path, compare).await? {
                let within = namespace.as_deref().unwrap_or("every namespace");
                self.effect.notes.push(format!("you may not list the pods in {within}, so they are not counted"));
                is_certain = false;
            }
        }
        self.find_harms(is_certain);
        Ok(self.effect)
    }

    /// Notes each edited application's fault or advice. Returns whether the user may see all that they select by.
    fn note_applications(&mut self) -> bool {
        let mut unseen = BTreeSet::new();
        for key in self.touched.keys() {
            let Some(tracked) = self.after.state().applications.get(key) else { continue };
            let (application, after) = (&tracked.application, &tracked.placement);
            if let Some(scope) = application.scope() {
                unseen.extend((self.survey.hides_namespaces && scope.namespaces.is_some()).then_some("namespaces"));
                unseen.extend((self.survey.hides_nodes && scope.nodes.is_some()).then_some("nodes"));
            }
            unseen.extend(after.cnfs.iter().any(|cnf| cnf.namespace() == UNSEEN).then_some("Deployments"));
            if placement(&self.before, key) != Some(after) {
                let advice = application.spec.as_ref().ok().and_then(|spec| spec.advice.as_ref());
                let sentences = after.problem.iter().map(|problem| &problem.message).chain(advice);
                self.effect.notes.extend(sentences.map(|sentence| format!("{}: {sentence}", key.name())));
            }
        }
        if !unseen.is_empty() {
            self.effect.notes.push(format!("you may not list {}, so the counts may be wrong", joined(&unseen, " or ")));
        }
        if !self.touched.is_empty() && !self.survey.knows_flags() {
            self.effect
                .notes
                .push("no status reports the controller's flags yet, so they are taken to allow this".into());
        }
        unseen.is_empty()
    }

    async fn find_cnfs_that_are_down(&mut self, link: Link<'_>) -> Result<(), Fault> {
        let mut moved_to = BTreeSet::new();
        for key in self.touched.keys() {
            if let (Some(before), Some(after)) = (placement(&self.before, key), placement(&self.after, key)) {
                moved_to.extend(after.cnf().filter(|cnf| before.cnf().is_some_and(|old| old != *cnf)).cloned());
            }
        }
        for cnf in moved_to.into_iter().filter(|cnf| cnf.namespace() != UNSEEN) {
            let mut is_up = false;
            let look = |object: slim::Pod| {
                is_up |=
                    object.project(false).replica().is_some_and(|it| it.identity.deployment == cnf && it.life.ready);
                Ok(())
            };
            if link.each_if_allowed(&format!("/api/v1/namespaces/{}/pods", cnf.namespace()), look).await? && !is_up {
                self.effect.notes.push(format!("the CNF {cnf} has no ready pod with the label {PURPOSE_LABEL}"));
                self.down.insert(cnf);
            }
        }
        Ok(())
    }

    /// `None` stands for every namespace.
    fn namespaces_in_reach(&self) -> BTreeSet<Option<String>> {
        let placements =
            self.touched.keys().flat_map(|key| [placement(&self.before, key), placement(&self.after, key)]);
        let selections = placements.flatten().filter_map(|placement| placement.selection.as_ref());
        let reach: BTreeSet<_> = selections.map(|selection| selection.scope.namespace.clone()).collect();
        if reach.contains(&None) { [None].into() } else { reach }
    }

    fn compare(&mut self, key: Key, pod: Pod) {
        let edited = match self.changes.pods.get(&key) {
            _ if self.changes.deleted_namespaces.contains(key.namespace()) => None,
            Some(labels) => labels.clone().map(|labels| Pod { labels, ..pod.clone() }),
            None => Some(pod.clone()),
        };
        let stays = edited.is_some();
        let is_reported = |application: &Key| self.survey.steering.contains(application);
        let old = steering(&mut self.before, &key, Some(pod), |_, application| is_reported(application).then(Vec::new));
        let mut new = steering(&mut self.after, &key, edited, |place, _| old.rules.get(place).cloned());
        new.rules.retain(|place, _| !self.down.contains(&place.0) || old.rules.contains_key(place));
        let is_down =
            |key: &Key| placement(&self.after, key).and_then(Placement::cnf).is_some_and(|it| self.down.contains(it));
        new.applications.retain(|application| !is_down(application));
        let mut rerouted = BTreeSet::new();
        for application in &new.applications {
            let Some(Tally { steered_after, sent_nowhere, rerouting, .. }) = self.touched.get_mut(application) else {
                continue;
            };
            *steered_after += 1;
            rerouted.extend(rerouting.lines.iter().cloned());
            let is_changed = old.rules != new.rules || !rerouting.lines.is_empty();
            let is_old_lack = rerouting.is_old_lack && old.applications.contains(application);
            *sent_nowhere += usize::from(is_changed && rerouting.lack.is_some() && !is_old_lack);
        }
        if old.rules == new.rules && rerouted.is_empty() {
            return;
        }
        match (old.rules.is_empty(), new.rules.is_empty()) {
            (true, _) => self.effect.gain.add(&key),
            (_, true) => self.effect.lose.add(&key),
            _ => self.effect.change.add(&key),
        }
        let rules = [&old.rules, &new.rules]
            .map(|rules| rules.iter().map(|((cnf, _), it)| (cnf.clone(), it.clone())).collect());
        let difference = self.differences.entry(rules).or_insert_with_key(|[old, new]| Difference::between(old, new));
        for line in difference.lines.iter().chain(&rerouted) {
            *self.effect.ranges.entry(line.clone()).or_default() += 1;
        }
        if stays && difference.unsteers {
            for application in &old.applications {
                self.touched.entry(application.clone()).and_modify(|tally| tally.losing += 1);
            }
        }
    }

    fn find_harms(&mut self, is_certain: bool) {
        self.effect.lacks_facts = !self.survey.knows_flags();
        for (key, tally) in &self.touched {
            self.effect.lacks_facts |= tally.steered_after > 0 && !tally.rerouting.is_known;
            if !is_certain {
                self.effect.in_doubt.insert(key.clone());
            } else if tally.steered_after == 0 && tally.losing > 0 {
                let fate = if placement(&self.after, key).is_some() { "would steer no pod" } else { "would be pruned" };
                let pods = counted(tally.losing, "pod");
                self.effect.emptied.push(format!("SdewanApplication {key} {fate}, which unsteers {pods}"));
            }
            if let Some(lack) = tally.rerouting.lack.as_ref().filter(|_| tally.sent_nowhere > 0) {
                let pods = counted(tally.sent_nowhere, "pod");
                self.effect.unrouted.push(format!("SdewanApplication {key} would steer {pods}, but {lack}"));
            }
        }
    }
}

/// Passes the pod through the index. `kept` gives the rules at a place where a faulty application lets them stay.
fn steering(
    index: &mut Index,
    key: &Key,
    pod: Option<Pod>,
    kept: impl Fn(&(Key, Ipv4Addr), &Key) -> Option<Vec<(Ipv4Net, Table)>>,
) -> Steering {
    let mut steering = Steering::default();
    for membership in index.apply(Event::Pod(key.clone(), pod)).memberships {
        for name in placement(index, &membership.application).iter().flat_map(|placement| &placement.cnfs) {
            for &address in membership.addresses.iter() {
                let place = (name.clone(), address);
                let demand = index.state().cnfs.get(name).and_then(|cnf| cnf.addresses.get(&address));
                let rules = demand.and_then(|demand| match demand.steered() {
                    Some(paths) => Some(paths.entries().to_vec()),
                    None => kept(&place, &membership.application),
                });
                if let Some(rules) = rules {
                    steering.rules.insert(place, rules);
                    steering.applications.insert(membership.application.clone());
                }
            }
        }
    }
    index.apply(Event::Pod(key.clone(), None));
    steering
}

impl Difference {
    fn between(old: &RulesByCnf, new: &RulesByCnf) -> Self {
        let names_cnfs = old.keys().chain(new.keys()).collect::<BTreeSet<_>>().len() > 1;
        let mut lines = Vec::new();
        for (verb, one, other) in [("lose", old, new), ("gain", new, old)] {
            for (cnf, entries) in one {
                let on_cnf = if names_cnfs { format!(", on the CNF {cnf}") } else { String::new() };
                for (table, ranges) in ranges::only_in(entries, other.get(cnf).map_or(&[], Vec::as_slice)) {
                    lines.push(format!("{verb} {} (table {table}{on_cnf})", ranges.in_words()));
                }
            }
        }
        let remaining: Vec<_> = new.values().map(Vec::as_slice).collect();
        let unsteers = remaining.is_empty() || old.values().any(|it| ranges::is_any_unsteered(it, &remaining));
        Self { lines, unsteers }
    }
}

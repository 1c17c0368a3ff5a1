//! How each event changes the index. `None` stands for an object that is gone.

use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::watch;

use super::{
    Application, Changes, Cnf, Deployment, Doubt, Goal, Index, Key, Labels, Mode, Placement, Pod, Standing, Tracked,
};
use crate::plan::Desire;

impl Index {
    pub fn set_pod(&mut self, key: Key, mut pod: Option<Pod>) {
        let known = self.pods.get_key_value(&key);
        if !changes_anything(known.map(|(_, before)| before), pod.as_ref()) {
            return;
        }
        let key = known.map_or(key, |(shared, _)| shared.clone());
        if let Some(pod) = &mut pod {
            pod.labels = self.interner.intern(std::mem::take(&mut pod.labels));
        }
        let before = match pod.clone() {
            Some(pod) => self.pods.insert(key.clone(), pod),
            None => self.pods.remove(&key),
        };
        let versions = || before.iter().chain(&pod);
        let candidates: BTreeSet<_> =
            versions().flat_map(|version| self.lookup.candidates(&key, &version.labels)).cloned().collect();
        for application in candidates {
            self.judge(&application, &key);
        }
        self.track_gate(&key, before.as_ref(), pod.as_ref());
        if pod.as_ref().and_then(Pod::replica).is_some() {
            self.replica_pods.insert(key);
        } else {
            self.replica_pods.remove(&key);
        }
        for replica in versions().filter_map(Pod::replica) {
            self.find_replicas(&replica.identity.deployment);
        }
    }

    pub fn set_application(&mut self, key: Key, application: Option<Application>) {
        let Some(mut application) = application else { return self.remove_application(&key) };
        if let Some(Tracked { application: before, .. }) = self.applications.get_mut(&key) {
            let turned_unreadable = application.spec.is_err() && application.uid == before.uid;
            let kept = (turned_unreadable || application.was_pruned_from(before)).then(|| before.spec.clone());
            application.spec = kept.unwrap_or(application.spec);
            *before = application;
        } else {
            let tracked = Tracked {
                application,
                placement: Placement::default(),
                selected: BTreeMap::new(),
                epoch: 0,
                former: BTreeMap::new(),
            };
            self.applications.insert(key.clone(), tracked);
        }
        self.place(&key);
        self.touch(&key);
    }

    pub fn set_deployment(&mut self, key: Key, deployment: Option<Deployment>) {
        let allowed = &self.policy.cnf_namespaces;
        let deployment =
            deployment.filter(|_| allowed.is_empty() || allowed.iter().any(|name| name == key.namespace()));
        if self.cnfs.get(&key).map(|cnf| &cnf.deployment) == deployment.as_ref() {
            return;
        }
        match (deployment, self.cnfs.get_mut(&key)) {
            (None, _) => drop(self.cnfs.remove(&key)),
            (Some(deployment), Some(cnf)) => cnf.deployment = deployment,
            (Some(deployment), None) => {
                self.epoch += 1;
                let goal = watch::Sender::new(Goal::default());
                goal.send_modify(|goal| goal.epoch = self.epoch);
                self.cnfs.insert(key.clone(), Cnf { deployment, applications: BTreeSet::new(), goal });
                self.publish_pause();
            }
        }
        self.place_all();
        self.find_replicas(&key);
    }

    pub fn set_namespace(&mut self, key: Key, labels: Option<Labels>) {
        let before = match labels.clone() {
            Some(labels) => self.namespaces.insert(key.clone(), labels),
            None => self.namespaces.remove(&key),
        };
        let name = key.name();
        let is_affected = |tracked: &Tracked| {
            let selection = tracked.placement.selection.as_ref();
            selection.is_some_and(|it| it.covers(name, before.as_ref()) != it.covers(name, labels.as_ref()))
        };
        let affected = self.applications.iter().filter(|(_, tracked)| is_affected(tracked));
        for application in affected.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            for pod in self.pods.range(Key::range(Some(name))).map(|(key, _)| key.clone()).collect::<Vec<_>>() {
                self.judge(&application, &pod);
            }
        }
    }

    pub fn forget_former_cnfs(&mut self, application: &Key, is_clear: impl Fn(&Self, &Key, u64) -> bool) {
        let Some(mut former) = self.applications.get(application).map(|tracked| tracked.former.clone()) else { return };
        former.retain(|cnf, &mut epoch| !is_clear(self, cnf, epoch));
        self.applications.entry(application.clone()).and_modify(|tracked| tracked.former = former);
    }

    /// While there is any doubt, no rule is removed.
    pub fn set_doubt(&mut self, doubt: Doubt, doubted: bool) {
        let changed = if doubted { self.doubts.insert(doubt) } else { self.doubts.remove(&doubt) };
        if !changed {
            return;
        }
        self.publish_pause();
        if doubt == Doubt::ListingPods && !doubted {
            self.repack();
        }
        if Doubt::CRD.contains(&doubt) {
            self.place_all();
            self.changes.applications.extend(self.applications.keys().cloned());
            self.changed.notify_one();
        }
    }

    /// A list comes sorted, and a B-tree that is filled in order is left half empty. One that is collected is full.
    fn repack(&mut self) {
        fn repack<V>(map: &mut BTreeMap<Key, V>) {
            *map = std::mem::take(map).into_iter().collect();
        }
        repack(&mut self.pods);
        repack(&mut self.applications);
        self.applications.values_mut().for_each(|tracked| repack(&mut tracked.selected));
        self.cnfs.values().for_each(|cnf| cnf.goal.send_modify(|goal| goal.wanted.repack()));
    }

    fn publish_pause(&self) {
        let counts = |doubt| self.mode != Mode::Release || Doubt::LISTS.contains(doubt);
        let paused = self.doubts.iter().any(counts);
        for cnf in self.cnfs.values() {
            cnf.goal.send_if_modified(|goal| std::mem::replace(&mut goal.wanted.paused, paused) != paused);
        }
    }

    fn remove_application(&mut self, key: &Key) {
        let Some(tracked) = self.applications.get(key) else { return };
        let mut gated: Vec<_> =
            tracked.selected.keys().filter(|pod| self.gated_pods.contains_key(pod)).cloned().collect();
        self.replace_placement(key, Placement::default());
        self.applications.remove(key);
        gated.retain(|pod| !self.doubts_the_crd() && self.selecting(pod).is_empty());
        self.gated_pods.extend(gated.into_iter().map(|pod| (pod, true)));
    }

    fn place_all(&mut self) {
        for key in self.applications.keys().cloned().collect::<Vec<_>>() {
            self.place(&key);
        }
    }

    fn place(&mut self, key: &Key) {
        let Some(Tracked { application, placement: before, .. }) = self.applications.get(key) else { return };
        // Deleting the CRD deletes every application, which is never what is meant for the rules.
        let deleted = application.deleting && !self.doubts.contains(&Doubt::CrdDeleting);
        let desire = match self.mode {
            Mode::Release => None,
            _ if deleted => None,
            Mode::Run if !application.has_finalizer() => Some(Desire::Keep),
            Mode::Run | Mode::DryRun => Some(Desire::Steer),
        };
        let placement = Placement::new(key, application, desire, &self.cnfs, &self.policy);
        if placement != *before {
            self.replace_placement(key, placement);
        }
    }

    fn replace_placement(&mut self, key: &Key, placement: Placement) {
        self.epoch += 1;
        self.enrol(key, false);
        let Some(tracked) = self.applications.get_mut(key) else { return };
        let before = std::mem::replace(&mut tracked.placement, placement);
        tracked.epoch = self.epoch;
        tracked.former.extend(before.cnfs.into_iter().map(|cnf| (cnf, self.epoch)));
        tracked.former.retain(|cnf, _| !tracked.placement.cnfs.contains(cnf));
        if before.selection != tracked.placement.selection {
            tracked.selected.clear();
            if let Some(selection) = &before.selection {
                self.lookup.remove(key, selection);
            }
            if let Some(selection) = &tracked.placement.selection {
                self.lookup.insert(key, selection);
                let in_reach = self.pods.range(Key::range(selection.namespace.as_deref()));
                let judge = |(key, pod): (&Key, &Pod)| {
                    Some((key.clone(), selection.judge(key, pod, labels_of(&self.namespaces, key))?))
                };
                tracked.selected =
                    in_reach.filter(|(_, pod)| selection.pods.matches(&pod.labels)).filter_map(judge).collect();
            }
        }
        self.enrol(key, true);
        self.touch(key);
    }

    /// Puts an application's members on its CNFs, or takes them off. Workers see only the sum of both.
    fn enrol(&mut self, key: &Key, joining: bool) {
        let Some(tracked) = self.applications.get(key) else { return };
        for (pod, standing) in &tracked.selected {
            vote(&self.cnfs, key, &tracked.placement, standing, if joining { 1 } else { -1 });
            touch_gate(&mut self.gated_pods, &mut self.changes, pod);
        }
        for cnf in &tracked.placement.cnfs {
            let Some(cnf) = self.cnfs.get_mut(cnf) else { continue };
            let _ = if joining { cnf.applications.insert(key.clone()) } else { cnf.applications.remove(key) };
            cnf.goal.send_modify(|goal| (goal.epoch, goal.was_ever_named) = (self.epoch, true));
        }
    }

    fn judge(&mut self, application: &Key, key: &Key) {
        let Some(tracked) = self.applications.get_mut(application) else { return };
        let both = tracked.placement.selection.as_ref().zip(self.pods.get(key));
        let standing = both.and_then(|(selection, pod)| selection.judge(key, pod, labels_of(&self.namespaces, key)));
        if tracked.selected.get(key) == standing.as_ref() {
            return;
        }
        let before = match standing {
            Some(standing) => {
                vote(&self.cnfs, application, &tracked.placement, &standing, 1);
                tracked.selected.insert(key.clone(), standing)
            }
            None => tracked.selected.remove(key),
        };
        if let Some(standing) = before {
            vote(&self.cnfs, application, &tracked.placement, &standing, -1);
        }
        touch_gate(&mut self.gated_pods, &mut self.changes, key);
        self.touch(application);
    }

    fn track_gate(&mut self, key: &Key, before: Option<&Pod>, pod: Option<&Pod>) {
        let uid = |pod: Option<&Pod>| Some(pod?.gate()?.uid.clone());
        if uid(before) != uid(pod) {
            self.gated_pods.remove(key);
            self.gated_pods.extend(uid(pod).map(|_| (key.clone(), false)));
        }
        if uid(before).or(uid(pod)).is_some() {
            self.changes.gated_pods.insert(key.clone());
            self.changed.notify_one();
        }
    }

    fn find_replicas(&mut self, key: &Key) {
        let Some(cnf) = self.cnfs.get(key) else { return };
        let pods = self.replica_pods.range(Key::range(Some(key.namespace()))).filter_map(|pod| self.pods.get(pod));
        let replicas = pods.filter(|pod| cnf.deployment.selector.matches(&pod.labels)).filter_map(Pod::replica);
        let replicas: Vec<_> = replicas.filter(|replica| replica.identity.deployment == *key).cloned().collect();
        if cnf.goal.borrow().replicas != replicas {
            cnf.goal.send_modify(|goal| goal.replicas = replicas);
            self.changes.applications.extend(cnf.applications.iter().cloned());
            self.changes.gated_pods.extend(self.gated_pods.keys().cloned());
            self.changed.notify_one();
            self.replicas_changed.notify_one();
        }
    }

    fn touch(&mut self, application: &Key) {
        self.changes.applications.insert(application.clone());
        self.changed.notify_one();
    }
}

/// The pod predicate: most events, such as a probe's result or a new annotation, change nothing that is kept.
fn changes_anything(before: Option<&Pod>, after: Option<&Pod>) -> bool {
    before != after
}

/// An application has to do with the pod, so it is not abandoned.
fn touch_gate(gated_pods: &mut BTreeMap<Key, bool>, changes: &mut Changes, pod: &Key) {
    if let Some(abandoned) = gated_pods.get_mut(pod) {
        *abandoned = false;
        changes.gated_pods.insert(pod.clone());
    }
}

fn labels_of<'a>(namespaces: &'a BTreeMap<Key, Labels>, pod: &Key) -> Option<&'a Labels> {
    namespaces.get(&Key::new("", pod.namespace()))
}

fn vote(cnfs: &BTreeMap<Key, Cnf>, application: &Key, placement: &Placement, standing: &Standing, change: i32) {
    let (Some(desire), Ok(addresses)) = (placement.desire, standing) else { return };
    for cnf in placement.cnfs.iter().filter_map(|cnf| cnfs.get(cnf)) {
        for &address in addresses {
            cnf.goal.send_if_modified(|goal| goal.vote(application, address, desire, change));
        }
    }
}

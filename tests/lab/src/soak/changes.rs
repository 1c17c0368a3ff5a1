//! What users do in the soak.

use std::time::Duration;

use serde_json::json;

use super::{
    Soak,
    checks::AwaitedGate,
    model::{Application, CNFS, EVERYWHERE, Flow, LABELS, Model, NAMESPACES, Pod, SECOND_TABLE, SOME_RANGES},
};
use crate::{app_path, cnf::WAN_TABLE, ip};

/// Few, so that addresses are often reused.
const ADDRESSES: u32 = 90;
const MOST_PODS: usize = 60;
const MOST_APPLICATIONS: usize = 8;

impl Soak {
    pub(super) fn churn(&mut self) {
        match self.random.u32(..12) {
            _ if self.model.pods.len() < 10 => self.add_pod(),
            _ if self.model.pods.len() >= MOST_PODS => self.delete_pod(),
            0..5 => self.add_pod(),
            5..9 => self.delete_pod(),
            9 => self.change_pod("finish", |pod| pod.finished = true),
            10 => {
                let number = self.free_number();
                self.change_pod("new sandbox for", |pod| pod.number = number);
            }
            _ => (0..8).for_each(|_| {
                self.add_pod();
                self.delete_pod();
            }),
        }
    }

    pub(super) fn add_pod(&mut self) {
        let (namespace, label, number) = (self.pick(&NAMESPACES), self.pick(&LABELS), self.free_number());
        let pod = Pod { namespace, number, label, gated: self.random.u32(..3) == 0, finished: false };
        let name = self.new_name(&format!("{namespace}/pod"));
        self.update(format!("add {name} at {}", ip(number)), |model| _ = model.pods.insert(name.clone(), pod.clone()));
        self.tally.pod_changes += 1;
        self.site.pod_with(&name, number, pod.changes());
        if pod.gated {
            let (mut needs, at_first) = (self.model.policy.ways_of(&pod), self.round.model.policy.ways_of(&pod));
            needs.retain(|flow, table| at_first.get(flow) == Some(table));
            self.round.gates.push(AwaitedGate::new(name, needs, &self.replicas));
            // Looks closely while the gate is likeliest to open too soon.
            for _ in 0..8 {
                std::thread::sleep(Duration::from_millis(5));
                self.check_gates();
            }
        }
    }

    pub(super) fn relabel_pod(&mut self) {
        let label = self.pick(&LABELS);
        self.change_pod("relabel", |pod| pod.label = label);
    }

    pub(super) fn relabel_namespace(&mut self) {
        let namespace = self.pick(&NAMESPACES);
        let joins = !self.model.policy.wan_namespaces.contains(namespace);
        self.update(format!("namespace {namespace} wan={joins}"), |model| {
            _ = if joins {
                model.policy.wan_namespaces.insert(namespace)
            } else {
                model.policy.wan_namespaces.remove(namespace)
            }
        });
        self.tally.edits += 1;
        let labels = json!({"metadata": {"labels": {"wan": joins.then_some("yes")}}});
        self.site.patch(&format!("/api/v1/namespaces/{namespace}"), labels);
    }

    pub(super) fn edit_applications(&mut self) {
        let names: Vec<_> = self.model.policy.applications.keys().cloned().collect();
        let (name, choice) = (self.pick(&names), self.random.u32(..4));
        if choice < 2 && names.len() < MOST_APPLICATIONS {
            return self.add_application(choice == 0);
        }
        if choice == 2 && names.len() > 2 {
            self.tally.edits += 1;
            self.update(format!("delete {name}"), |model| _ = model.policy.applications.remove(&name));
            self.site.delete(&app_path(&name));
            self.round.deleted_applications.push(name);
        } else {
            let (other, known) = (self.random_application(), self.model.policy.applications[&name].clone());
            // Half of the edits keep the pods and change only their ways, which is where the order of writes matters.
            let same_pods = Application { ranges: other.ranges, table: other.table, ..known };
            let edited = self.pick(&[other, same_pods]);
            self.edit_application(&name, edited);
        }
    }

    pub(super) fn edit_application(&mut self, name: &str, application: Application) {
        self.set_application("edit", name, &application);
        self.site.patch(&app_path(name), application.changes());
    }

    fn set_application(&mut self, verb: &str, name: &str, application: &Application) {
        self.tally.edits += 1;
        let what = format!("{verb} {name}: {}", application.changes()["spec"]);
        self.update(what, |model| _ = model.policy.applications.insert(name.into(), application.clone()));
    }

    pub(super) fn add_application(&mut self, with_upstreams_list: bool) {
        let (name, mut application) = (self.new_name("app"), self.random_application());
        if with_upstreams_list {
            (application.ranges, application.table) = (EVERYWHERE, WAN_TABLE);
        }
        self.set_application("add", &name, &application);
        if !with_upstreams_list {
            return self.site.app_with(&name, application.changes());
        }
        self.count_fault("list of upstream's to take over");
        let (cnf, mut alone) = (application.cnf, self.model.clone());
        alone.policy.applications.retain(|other, _| *other == name);
        let listed: Vec<_> = alone.members(cnf).into_keys().chain([ip(5000 + self.serial)]).collect();
        let flows = listed.iter().flat_map(|&address| Flow::all_from(cnf, address));
        self.round.allowed.add(flows.map(|flow| (flow, WAN_TABLE)).collect());
        self.round.allowed.note(&self.model);
        for (_, replica) in self.replicas.iter().filter(|(of, _)| *of == cnf) {
            replica.between_writes(|router| router.add_list(&name, listed.clone()));
        }
        self.site.app_with(&name, application.changes());
        // An edit could move the application off this CNF, and a second list would block the file generation's store.
        self.settle_and_check();
    }

    fn delete_pod(&mut self) {
        let name = self.some_pod();
        self.update(format!("delete {name}"), |model| _ = model.pods.remove(&name));
        self.tally.pod_changes += 1;
        self.site.delete_pod(&name);
    }

    fn change_pod(&mut self, verb: &str, change: impl FnOnce(&mut Pod)) {
        let name = self.some_pod();
        let (before, mut pod) = (self.model.pods[&name].clone(), self.model.pods[&name].clone());
        if before.finished {
            return;
        }
        change(&mut pod);
        self.update(format!("{verb} {name}"), |model| _ = model.pods.insert(name.clone(), pod.clone()));
        self.tally.pod_changes += 1;
        self.site.patch(&crate::pod_path(&name), json!({"metadata": pod.changes()["metadata"]}));
        self.site.pod_status(
            &name,
            json!({"phase": if pod.finished { "Succeeded" } else { "Running" }, "podIP": ip(pod.number)}),
        );
    }

    /// Call before the cluster is changed, so that what may lose its rule is known first.
    fn update(&mut self, what: String, change: impl FnOnce(&mut Model)) {
        self.tell(what);
        change(&mut self.model);
        self.round.allowed.note(&self.model);
        for gate in &mut self.round.gates {
            gate.narrow(&self.model);
        }
    }

    pub(super) fn random_application(&mut self) -> Application {
        let is_plain = self.random.bool();
        Application {
            cnf: self.pick(&CNFS),
            label: self.pick(&LABELS),
            negated: self.random.bool(),
            namespace: self.pick(&[Some("default"), Some("shop"), None, None]),
            secondary: self.random.u32(..4) == 0,
            ranges: if is_plain { EVERYWHERE } else { self.pick(&SOME_RANGES) },
            table: if is_plain || self.random.bool() { WAN_TABLE } else { SECOND_TABLE },
        }
    }

    fn some_pod(&mut self) -> String {
        self.pick(&self.model.pods.keys().cloned().collect::<Vec<_>>())
    }

    fn free_number(&mut self) -> u32 {
        let is_free = |number: &u32| self.model.pods.values().all(|pod| pod.finished || pod.number != *number);
        self.pick(&(0..ADDRESSES).filter(is_free).collect::<Vec<_>>())
    }

    fn new_name(&mut self, prefix: &str) -> String {
        self.serial += 1;
        format!("{prefix}{:06}", self.serial)
    }
}

//! A round in which pods come and go faster than a CNF can follow, beside an application that is quiet.

use std::time::{Duration, Instant};

use serde_json::json;

use super::{
    Soak,
    model::{Application, NAMESPACES},
    options,
};
use crate::{app_path, cnf::Costs, ip};

/// Its pod is outside the model, which is why it lacks the label that the model's applications go by.
pub const QUIET_ADDRESS: u32 = 3000;
const SHORTEST: Duration = Duration::from_secs(10);
/// It may have to wait its turn behind every rule of every other pod, at 165 ms each.
const LONGEST_WAIT: Duration = Duration::from_secs(90);

const CASES: [(&str, Costs, &str); 4] = [
    ("cnf1", Costs::MEASURED, "overload: uci, empty"),
    ("cnf2", Costs::FULL, "overload: file, 3,000 records"),
    ("cnf1", Costs::FULL, "overload: uci, 3,000 records"),
    ("cnf2", Costs::MEASURED, "overload: file, empty"),
];

impl Soak {
    pub(super) fn overload(&mut self, number: usize) {
        let (cnf, costs, kind) = CASES[number % CASES.len()];
        let names: Vec<_> = self.model.policy.applications.keys().cloned().collect();
        for (name, namespace) in names.iter().zip(NAMESPACES) {
            let wide = Application { cnf, negated: true, namespace: Some(namespace), ..self.random_application() };
            self.edit_application(name, wide);
        }
        self.settle_and_check();

        self.count_fault(kind);
        self.set_costs(cnf, costs);
        let start = Instant::now();
        self.churn_until("the churn has built a backlog", |_| start.elapsed() > SHORTEST / 2);
        let labels = json!({"app": null, "quiet": "yes"});
        self.site.pod_with("quiet", QUIET_ADDRESS, json!({"metadata": {"labels": labels}}));
        self.site.app_with("quiet", json!({"spec": {"cnfPurpose": cnf, "podSelector": {"matchLabels": labels}}}));
        let steering = |soak: &Self| {
            let replicas = soak.replicas.iter().filter(|(of, _)| *of == cnf);
            replicas.filter(|(_, replica)| replica.router().kernel.steers(ip(QUIET_ADDRESS))).count()
        };
        self.churn_until("the quiet application is steered and In Sync", |soak| {
            soak.site.status("quiet")["state"] == "In Sync" && steering(soak) == 2
        });
        self.site.delete(&app_path("quiet"));
        self.churn_until("the quiet application and its rules are gone", |soak| {
            soak.site.get(&app_path("quiet")).is_none() && steering(soak) == 0
        });
        self.site.delete_pod("quiet");
        self.churn_until("the overload has lasted", |_| start.elapsed() > SHORTEST);
        self.set_costs(cnf, options(cnf).costs);
    }

    fn set_costs(&self, cnf: &str, costs: Costs) {
        self.replicas.iter().filter(|(of, _)| *of == cnf).for_each(|(_, replica)| replica.options().costs = costs);
    }

    fn churn_until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !holds(self) {
            if start.elapsed() > LONGEST_WAIT {
                return self.tally.starved.push(format!("waited in vain until {what}"));
            }
            self.churn();
            self.check_gates();
        }
        self.tell(format!("after {:.1?}, {what}", start.elapsed()));
    }
}

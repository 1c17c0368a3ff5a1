//! An application, with what the controller last said of it.

use crate::{
    api::Status,
    cluster::slim::{self, Ours},
    model::{Application, Key, Reason, Traffic},
};

pub struct Reported {
    pub application: Application,
    pub status: Status,
}

impl Reported {
    pub fn of(object: slim::Application) -> (Key, Self) {
        let (key, status) = (slim::key(&object), object.status().cloned().unwrap_or_default());
        (key, Self { application: object.project(), status })
    }

    /// Its status, unless that is of an earlier version of it.
    pub fn current(&self) -> Option<&Status> {
        Some(&self.status).filter(|status| status.describes(&self.application))
    }

    /// Whether its own status shows that no controller keeps it up to date.
    pub fn is_unkept(&self) -> bool {
        let ready = self.current().and_then(Status::ready);
        ready.is_none_or(|it| Reason::NoController.is(&it.reason) || Reason::ControllerBlind.is(&it.reason))
    }

    pub fn cnf(&self) -> Option<Key> {
        Some(Key::new(self.status.cnf_namespace.as_ref()?, self.status.cnf.as_ref()?))
    }

    /// What it asks for, unless the controller refuses that.
    pub fn traffic(&self) -> Option<&Traffic> {
        let is_refused =
            self.current().and_then(Status::ready).is_some_and(|it| Reason::TableNotAllowed.is(&it.reason));
        self.application.spec.as_ref().ok()?.traffic.as_deref().ok().filter(|_| !is_refused)
    }
}

#[cfg(test)]
impl Reported {
    /// In sync on the replica `cnf1-a`, with the member `default/web-1`, but for these changes to its manifest.
    pub fn example(name: &str, changes: &serde_json::Value) -> (Key, Self) {
        use serde_json::json;
        let mut manifest = lab::manifest_of_app(
            name,
            &json!({"metadata": {"generation": 1}, "status": {
                "state": "In Sync", "observedGeneration": 1, "cnf": "cnf1", "cnfNamespace": "default",
                "conditions": Self::conditions("InSync", "Routed"), "policy": {"confined": false},
                "memberPods": 1, "steeredPods": 1, "replicas": Self::replicas(json!({})),
                "members": [{"namespace": "default", "name": "web-1", "addresses": [lab::ip(1)], "steered": true}],
            }}),
        );
        json_patch::merge(&mut manifest, changes);
        Self::of(serde_json::from_str(&manifest.to_string()).unwrap())
    }

    /// `Ready` and `Routed`, by their reasons.
    pub fn conditions(ready: &str, routed: &str) -> serde_json::Value {
        let condition = |(kind, reason): (&str, &str)| {
            let status = match reason {
                "InSync" | "Routed" => "True",
                "RoutesUnknown" => "Unknown",
                _ => "False",
            };
            serde_json::json!({
                "type": kind, "status": status, "reason": reason, "message": format!("About {reason}."),
                "observedGeneration": 1, "lastTransitionTime": "",
            })
        };
        [("Ready", ready), ("Routed", routed)].into_iter().map(condition).collect()
    }

    pub fn replicas(changes: serde_json::Value) -> serde_json::Value {
        let mut replica = serde_json::json!({"name": "cnf1-a", "address": "", "ready": true, "state": "InSync"});
        json_patch::merge(&mut replica, &changes);
        vec![replica].into()
    }
}

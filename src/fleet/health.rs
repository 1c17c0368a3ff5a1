//! What a staged `apply` compares before and after: `In Sync` is also true of an application that steers nothing.

use std::time::Duration;

use super::fault::Fault;
use crate::{api::Status, text::counted};

pub const OVERRIDE: &str = "undo the change there, or give --allow-unsteering if it is meant";
/// How long `Routed` may be unknown once the rules are in place.
const ROUTE_CHECK: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Default)]
pub struct Health {
    pub pods: usize,
    routed: bool,
}

fn routed(status: &Status) -> Option<&crate::api::Condition> {
    status.conditions.iter().find(|condition| condition.kind == "Routed")
}

impl Health {
    pub fn of(status: &Status) -> Self {
        let pods = status.member_pods.max(status.steered_pods).and_then(|pods| pods.try_into().ok());
        Self { pods: pods.unwrap_or(0), routed: routed(status).is_some_and(|it| it.status == "True") }
    }

    /// `status` has been `In Sync` for `settled`.
    pub fn is_kept_in(self, status: &Status, settled: Duration) -> Result<(), Fault> {
        let now = Self::of(status);
        if self.pods > 0 && now.pods == 0 {
            return Err(Fault::Final(format!("it went from {} to none; {OVERRIDE}", counted(self.pods, "pod"))));
        }
        if !self.routed || now.routed {
            return Ok(());
        }
        let (state, cause) = routed(status).map_or(("", "not reported"), |it| (&it.status, &it.message));
        Err(if state == "False" || settled > ROUTE_CHECK {
            Fault::Final(format!("it is no longer Routed ({cause}); {OVERRIDE}"))
        } else {
            Fault::Pending(format!("it is not known to be Routed ({cause})"))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn status((pods, routed): (u32, &str)) -> Status {
        let condition = json!({
            "type": "Routed", "status": routed, "reason": "", "message": "", "observedGeneration": 1, "lastTransitionTime": "",
        });
        serde_json::from_value(json!({"state": "In Sync", "memberPods": pods, "conditions": [condition]})).unwrap()
    }

    #[test]
    fn only_losing_every_pod_or_the_route_fails() {
        for (before, after, seconds, verdict) in [
            ((5, "True"), (1, "True"), 0, "Ok"),
            ((0, "False"), (0, "False"), 0, "Ok"),
            ((5, "Unknown"), (5, "False"), 0, "Ok"),
            ((5, "True"), (0, "True"), 0, "Final(\"it went from 5 pods to none"),
            ((5, "True"), (5, "False"), 0, "Final(\"it is no longer Routed"),
            ((5, "True"), (5, "Unknown"), 1, "Pending"),
            ((5, "True"), (5, "Unknown"), 16, "Final(\"it is no longer Routed"),
        ] {
            let outcome = Health::of(&status(before)).is_kept_in(&status(after), Duration::from_secs(seconds));
            assert!(format!("{outcome:?}").contains(verdict), "{before:?} to {after:?}: {outcome:?}");
        }
    }
}

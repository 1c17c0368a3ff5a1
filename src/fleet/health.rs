//! What a staged `apply` compares before and after: `In Sync` is also true of an application that steers nothing.

use std::time::Duration;

use super::fault::Fault;
use crate::{
    api::{Condition, Status},
    text::counted,
};

pub const OVERRIDE: &str = "undo the change there, or give --allow-unsteering if it is meant";
/// How long `Routed` may be unknown once the rules are in place.
const ROUTE_CHECK: Duration = Duration::from_secs(15);

#[derive(Clone, Default)]
pub struct Health {
    pub pods: usize,
    routed: Option<bool>,
    /// Why it is not known to be routed.
    cause: Option<String>,
}

impl Health {
    pub fn of(status: &Status) -> Self {
        let pods = status.member_pods.max(status.steered_pods).and_then(|pods| pods.try_into().ok());
        let routed = status.routed().and_then(Condition::holds);
        let cause = status.routed().filter(|_| routed != Some(true)).map(|condition| condition.message.clone());
        Self { pods: pods.unwrap_or(0), routed, cause }
    }

    pub fn has_something_to_lose(&self) -> bool {
        self.pods > 0 || self.routed == Some(true)
    }

    /// Why it steers no packet, if that is known.
    pub fn idleness(&self) -> Option<&'static str> {
        (self.pods == 0).then_some("has no pods").or((self.routed == Some(false)).then_some("is not Routed"))
    }

    /// Fails only on what is certain.
    pub fn is_not_lost_in(&self, now: &Self) -> Result<(), Fault> {
        match (self.routed, now.routed) {
            _ if self.pods > 0 && now.pods == 0 => {
                Err(Fault::Final(format!("it went from {} to none; {OVERRIDE}", counted(self.pods, "pod"))))
            }
            (Some(true), Some(false)) => Err(now.no_longer_routed()),
            _ => Ok(()),
        }
    }

    /// The application has been `In Sync` for `settled`.
    pub fn is_kept_in(&self, now: &Self, settled: Duration) -> Result<(), Fault> {
        self.is_not_lost_in(now)?;
        match (self.routed, now.routed) {
            (Some(true), None) if settled > ROUTE_CHECK => Err(now.no_longer_routed()),
            (Some(true), None) => Err(Fault::Pending(format!("it is not known to be Routed ({})", now.cause()))),
            _ => Ok(()),
        }
    }

    fn cause(&self) -> &str {
        self.cause.as_deref().unwrap_or("not reported")
    }

    fn no_longer_routed(&self) -> Fault {
        Fault::Final(format!("it is no longer Routed ({}); {OVERRIDE}", self.cause()))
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
            let outcome =
                Health::of(&status(before)).is_kept_in(&Health::of(&status(after)), Duration::from_secs(seconds));
            assert!(format!("{outcome:?}").contains(verdict), "{before:?} to {after:?}: {outcome:?}");
        }
    }
}

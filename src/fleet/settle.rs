//! After the write: waits for the input's routes and applications, and checks what could not be known before it.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{
    Visit,
    fault::Fault,
    health::{self, Health},
    kind::{Kind, Target},
    link::{Link, found},
    status,
};
use crate::{
    api::{Condition, State},
    cluster::slim::{self, Ours},
    model::{Key, Reason},
    text::some_of,
};

pub const UNDO: &str = "undo the change there, or give --allow-unsteering if it is meant";
/// How long the controller may take to see a change to another kind, such as a CNF's new Deployment.
pub const OTHER_KINDS_DELAY: Duration = Duration::from_secs(3);
/// How long upstream's manager may take to write a route, and the controller to read it.
pub const ROUTES_DELAY: Duration = Duration::from_secs(10);
/// How long an agent that is starting, or a link whose first probes were lost, may take.
const LINKS_DELAY: Duration = Duration::from_secs(20);
/// How long status may take to follow a change that raises no generation.
pub const STATUS_DELAY: Duration = Duration::from_secs(1);
/// Only another change mends these.
const LASTING: [Reason; 9] = [
    Reason::InvalidSpec,
    Reason::TableNotAllowed,
    Reason::CrossNamespaceRefused,
    Reason::SecondaryNetworksOff,
    Reason::NoPurpose,
    Reason::AmbiguousCnf,
    Reason::RangesUnsupported,
    Reason::RoutesUnsupported,
    Reason::TooManyRoutes,
];

/// An application or a route of the input, as it was written.
pub struct Awaited {
    pub key: Key,
    pub generation: Option<i64>,
    /// Whether its pods had a route before. It may then not be left unknown whether they still have.
    pub was_routed: bool,
}

pub struct Expectations<'a> {
    /// Whether an application fails if its pods have no route, or no link.
    pub needs_routes: bool,
    /// The applications that must still have pods.
    pub watched: &'a BTreeSet<Key>,
    /// For this long a fault may yet be mended by the other objects of the input.
    pub grace: Duration,
    /// The same, for a missing route.
    pub routes_grace: Duration,
}

#[derive(Clone, Copy)]
pub struct RouteExpectations {
    /// As for applications.
    pub grace: Duration,
    /// Whether a device that is missing or down is waited for.
    pub may_bring_device: bool,
    /// Whether a route passes although another has its destination.
    pub tolerates_rivals: bool,
}

/// Returns the controller's advice.
pub async fn in_sync(visit: &Visit<'_>, all: &[Awaited], expected: &Expectations<'_>) -> Result<Vec<String>, Fault> {
    until_judged(visit, all, |stored, awaited, waited| judge(stored, awaited, expected, waited)).await
}

pub async fn routes_in_sync(
    visit: &Visit<'_>,
    all: &[Awaited],
    expected: RouteExpectations,
) -> Result<Vec<String>, Fault> {
    until_judged(visit, all, |stored, _, waited| judge_route(stored, expected, waited)).await
}

/// Each round looks at every resource, so none hides another's lasting fault.
async fn until_judged<K: Ours>(
    visit: &Visit<'_>,
    all: &[Awaited],
    judge: impl Fn(&K, &Awaited, Duration) -> Result<Option<String>, Fault>,
) -> Result<Vec<String>, Fault> {
    if all.is_empty() {
        return Ok(Vec::new());
    }
    let (start, unsettled, advice) = (Instant::now(), RefCell::new(Vec::from_iter(all)), RefCell::new(Vec::new()));
    let round = async |link: Link<'_>| {
        let (mut waiting_for, resources) = (None, unsettled.borrow().clone());
        for awaited in resources {
            let (key, subject) = (&awaited.key, format!("{} {}", K::kind(&()), awaited.key.name()));
            let path = format!("{}/{}", Kind::of::<K>().path(Some(key.namespace())), key.name());
            let stored = found(link.get::<K>(&path).await)?;
            let Some(stored) = stored.filter(|it| it.meta().generation >= awaited.generation) else {
                return Err(Fault::Final(format!("{subject} was deleted meanwhile; apply it again")));
            };
            visit.check_controller(link).await?;
            match judge(&stored, awaited, start.elapsed()).map_err(|fault| fault.about(&subject)) {
                Ok(message) => {
                    unsettled.borrow_mut().retain(|other| other.key != *key);
                    advice.borrow_mut().extend(message.map(|message| format!("note: {subject}: {message}")));
                }
                Err(fault @ Fault::Pending(_)) => waiting_for = waiting_for.or(Some(fault)),
                Err(fault) => return Err(fault),
            }
        }
        waiting_for.map_or(Ok(()), Err)
    };
    visit.with_retries(round).await?;
    Ok(advice.take())
}

fn judge_route(stored: &slim::Route, expected: RouteExpectations, waited: Duration) -> Result<Option<String>, Fault> {
    let (state, message) = status::current_state(stored);
    let reason = stored.current_status().and_then(|status| status.ready()?.reason.parse().ok());
    let is_lasting = match reason {
        _ if state == State::InSync => return Ok(Some(message).filter(|advice| !advice.is_empty())),
        Some(Reason::RouteConflict | Reason::DestinationTaken) if expected.tolerates_rivals => return Ok(None),
        Some(Reason::RouteConflict) => true,
        Some(Reason::DestinationTaken | Reason::NoSuchDevice | Reason::RouteNotAdded) => !expected.may_bring_device,
        reason => reason.is_some_and(|reason| LASTING.contains(&reason)),
    };
    let cause = format!("{state}: {message}");
    Err(if is_lasting && waited >= expected.grace { Fault::Final(cause) } else { Fault::Pending(cause) })
}

/// Succeeds, with any advice, once there is nothing more to wait for.
fn judge(
    stored: &slim::Application,
    awaited: &Awaited,
    expected: &Expectations,
    waited: Duration,
) -> Result<Option<String>, Fault> {
    let ((state, message), health) = (status::current_state(stored), Health::of(stored));
    let ready = stored.status().and_then(|status| status.ready()).filter(|_| state != State::Unknown);
    let has_reason = |reason: &Reason| ready.is_some_and(|ready| reason.is(&ready.reason));
    let fail_after = |grace, cause| Err(if waited >= grace { Fault::Final(cause) } else { Fault::Pending(cause) });
    let has_lost_pods = expected.watched.contains(&awaited.key) && health.pods == 0;
    // A label that gives the purpose raises no generation, so `NoPurpose` may be from before it.
    let is_outdated = has_reason(&Reason::NoPurpose) && stored.project().purpose().is_some();
    if LASTING.iter().any(has_reason) && !is_outdated {
        fail_after(expected.grace, message)
    } else if has_lost_pods && (state == State::InSync || has_reason(&Reason::NoCnf)) {
        fail_after(expected.grace, format!("it had pods, and now steers none ({message}); {UNDO}"))
    } else if state != State::InSync {
        Err(Fault::Pending(format!("{state}: {message}")))
    } else if let Some(Condition { reason, message, .. }) = health.unattached.filter(|_| expected.needs_routes) {
        let grace = match reason.parse() {
            Ok(Reason::Syncing) => Duration::MAX,
            Ok(Reason::AgentOff) => expected.grace,
            _ => expected.grace.max(LINKS_DELAY),
        };
        fail_after(grace, format!("it is not Attached: {message}"))
    } else if !expected.needs_routes || health.pods == 0 {
        Ok(Some(message).filter(|advice| !advice.is_empty()))
    } else if health.awaits_routes {
        Err(Fault::Pending("its routes are being written".into()))
    } else if let Some(lack) = health.missing_route {
        fail_after(
            expected.routes_grace,
            format!("its pods' traffic is not steered: {}; {UNDO}", lack.trim_end_matches('.')),
        )
    } else if awaited.was_routed && health.routed.is_none() {
        fail_after(Duration::from_secs(15), format!("it is no longer known to be Routed; {UNDO}"))
    } else {
        Ok(Some(message).filter(|advice| !advice.is_empty()))
    }
}

/// Fails if one of these applications is not steering after `delay`. No generation tells when a change to another kind
/// has shown in their status.
pub async fn watch(visit: &Visit<'_>, watched: &BTreeSet<Key>, delay: Duration) -> Result<(), Fault> {
    if watched.is_empty() {
        return Ok(());
    }
    tokio::time::sleep(delay).await;
    let healths = health::read_all(visit, &watched.iter().map(Key::namespace).collect(), Health::of).await?;
    let mut healths = healths.iter().filter(|(key, _)| watched.contains(key));
    let Some((key, cause)) = healths.find_map(|(key, health)| Some((key, health.why_not_steering()?))) else {
        return Ok(());
    };
    Err(Fault::Final(format!(
        "SdewanApplication {key} was steering, and now is not: {}; {UNDO}",
        cause.trim_end_matches('.')
    )))
}

/// For a user who may not list pods: fails if status shows that a pod has no application but those that are `stale`.
pub async fn pods_have_moved(visit: &Visit<'_>, stale: &[Target], input: &[Awaited]) -> Result<(), Fault> {
    let home = visit.site.client().await?.default_namespace().to_owned();
    let stale = stale.iter().filter(|target| target.kind.is_application());
    let stale: BTreeSet<_> = stale.map(|it| Key::new(it.namespace.as_deref().unwrap_or(&home), &it.name)).collect();
    let members = |application: &slim::Application| {
        let listed = application.status().into_iter().flat_map(|status| &status.members);
        let listed: Vec<_> = listed.map(|pod| Key::new(&pod.namespace, &pod.name)).collect();
        (Health::of(application).pods.saturating_sub(listed.len()), listed)
    };
    let namespaces = stale.iter().chain(input.iter().map(|it| &it.key)).map(Key::namespace).collect();
    let all = health::read_all(visit, &namespaces, members).await?;
    let staying: BTreeSet<_> = all.iter().filter(|(key, _)| !stale.contains(key)).flat_map(|(_, it)| &it.1).collect();
    let leaving: BTreeSet<_> = stale.iter().filter_map(|key| all.get(key)).flat_map(|(_, listed)| listed).collect();
    let stranded: Vec<_> = leaving.difference(&staying).collect();
    // Status lists only the first members, so the input's applications may have these among the rest.
    let unlisted: usize = input.iter().filter_map(|it| all.get(&it.key)).map(|(unlisted, _)| unlisted).sum();
    if stranded.len() <= unlisted {
        return Ok(());
    }
    Err(Fault::Final(format!("pruning would unsteer {}, so nothing was pruned; {UNDO}", some_of(&stranded))))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_waiting_can_mend_is_waited_for() {
        let key = Key::new("default", "web");
        // Ready's reason, member pods and Routed; whether it is watched; seconds waited; and the verdict.
        for ((reason, pods, routed), is_watched, seconds, verdict) in [
            (("InSync", 1, "True"), true, 0, "Ok"),
            (("InSync", 0, "False"), false, 0, "Ok"),
            (("InSync", 0, "True"), true, 3, "Final(\"it had pods"),
            (("InSync", 1, "False"), false, 0, "Final(\"its pods' traffic is not steered"),
            (("InSync", 1, "Unknown"), false, 1, "Pending"),
            (("InSync", 1, "Unknown"), false, 16, "Final(\"it is no longer known"),
            (("NoCnf", 0, "Unknown"), false, 60, "Pending"),
            (("NoCnf", 0, "Unknown"), true, 3, "Final(\"it had pods"),
            (("Unreachable", 1, "Unknown"), true, 60, "Pending"),
            (("TableNotAllowed", 1, "True"), false, 1, "Pending"),
            (("TableNotAllowed", 1, "True"), false, 3, "Final"),
            (("InvalidSpec", 0, "Unknown"), false, 3, "Final"),
        ] {
            let condition = |kind, status| json!({"type": kind, "status": status, "reason": reason, "message": "", "observedGeneration": 1, "lastTransitionTime": ""});
            let status = json!({
                "state": if reason == "InSync" { "In Sync" } else { "Trying to apply" }, "observedGeneration": 1,
                "cnf": "cnf1", "memberPods": pods, "conditions": [condition("Ready", ""), condition("Routed", routed)],
            });
            let stored = serde_json::from_str(&json!({"metadata": {"generation": 1}, "status": status}).to_string());
            let watched = &is_watched.then(|| key.clone()).into_iter().collect();
            let expected =
                Expectations { needs_routes: true, watched, grace: OTHER_KINDS_DELAY, routes_grace: Duration::ZERO };
            let awaited = Awaited { key: key.clone(), generation: Some(1), was_routed: true };
            let outcome = judge(&stored.unwrap(), &awaited, &expected, Duration::from_secs(seconds));
            assert!(format!("{outcome:?}").contains(verdict), "{reason} {pods} {routed}: {outcome:?}");
        }
    }
}

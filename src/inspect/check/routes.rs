//! The declared routes, and their CRD.

use super::{
    Finding,
    Severity::{Error, Ok, Warning},
    Subject,
    facts::Facts,
};
use crate::{
    api::State,
    cluster::slim::{self, Ours},
    model::{CrdState, Reason},
};

pub fn findings(facts: &Facts) -> Vec<Finding> {
    if let Some(state) = facts.route_crd.filter(|state| *state != CrdState::Fits) {
        let message = format!("Routes are frozen, since {}.", slim::Route::definition().describe(state));
        return vec![Subject::Crd.says(Error, message)];
    }
    let believed = facts.routes.iter().filter(|_| facts.liveness.absence().is_none());
    believed.map(|route| of_route(route).named(slim::key(route))).collect()
}

pub fn is_settling(route: &slim::Route) -> bool {
    route.current_status().and_then(|status| status.ready()).is_none_or(|ready| Reason::Syncing.is(&ready.reason))
}

fn of_route(route: &slim::Route) -> Finding {
    let if_staying = if route.metadata.deletion_timestamp.is_some() { Warning } else { Error };
    let Some((status, ready)) = route.current_status().and_then(|status| Some((status, status.ready()?))) else {
        let message = "The controller has not reported on this version of it. Check that one is running, and its log.";
        return Subject::Route.says(if_staying, message).because(Reason::Waiting);
    };
    match (status.state, &status.message) {
        (State::InSync, None) => Subject::Route.says(Ok, "It is In Sync."),
        (State::InSync, Some(advice)) => Subject::Route.says(Warning, advice),
        _ if Reason::Syncing.is(&ready.reason) => Subject::Route.says(Warning, &ready.message).because(&ready.reason),
        _ => Subject::Route.says(if_staying, &ready.message).because(&ready.reason),
    }
}

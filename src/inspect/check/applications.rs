//! Each application, and the pods that a readiness gate holds.

use std::collections::BTreeMap;

use super::{
    Finding,
    Severity::{Error, Ok, Warning},
    Subject,
    facts::Facts,
};
use crate::{
    api::{self, State, Status},
    inspect::Reported,
    model::{Key, Reason},
    text::{counted, some_of},
};

pub fn findings(facts: &Facts) -> Vec<Finding> {
    let says = |severity, message: &str| vec![Subject::Application.says(severity, message)];
    let mut findings = match &facts.applications {
        None => says(Error, "You may not list them, so none was checked. Give a namespace of yours with -n."),
        Some(all) if all.is_empty() => {
            says(Warning, "There is none, so no pod is steered. Create an SdewanApplication.")
        }
        Some(all) if facts.liveness.absence().is_some() => {
            let names = some_of(&Vec::from_iter(all.keys()));
            says(Warning, &format!("Until a controller keeps their status, nothing is known of {names}."))
        }
        Some(all) => {
            all.iter().flat_map(|(key, it)| of_application(it).into_iter().map(move |it| it.named(key))).collect()
        }
    };
    findings.extend(of_held_pods(facts));
    findings.extend(of_pods_without_image(&facts.without_image));
    findings
}

fn of_application(reported: &Reported) -> Vec<Finding> {
    let says = |severity, message: &str| Subject::Application.says(severity, message);
    let Some(status) = reported.current() else {
        let message = "The controller has not reported on this version of it. Check that one is running, and its log.";
        return vec![
            says(if reported.application.deleting { Warning } else { Error }, message).because(Reason::Waiting),
        ];
    };
    let (members, steered) = (status.member_pods.unwrap_or(0), status.steered_pods.unwrap_or(0));
    let mut findings = Vec::new();
    if status.state != State::InSync {
        let ready = status.ready();
        let reason = ready.map_or(status.state.to_string(), |ready| ready.reason.clone());
        let is_harmless = [Reason::Syncing, Reason::StaleRules].iter().any(|it| it.is(&reason)) && steered >= members;
        let severity = if is_harmless || reported.application.deleting { Warning } else { Error };
        let message = ready.map(|ready| &ready.message).or(status.message.as_ref());
        findings.push(says(severity, message.map_or("", String::as_str)).because(reason));
    } else {
        findings.extend(advice(status).map(|advice| says(Warning, &advice)));
    }
    match status.routed() {
        Some(routed) if routed.holds() == Some(false) => {
            findings.push(says(Error, &routed.message).because(&routed.reason));
        }
        Some(routed) if routed.holds().is_none() && status.state == State::InSync && members > 0 => {
            let message = format!("{} Check its routing table on the CNF by hand.", routed.message);
            findings.push(says(Warning, &message).because(&routed.reason));
        }
        _ => {}
    }
    if let Some(attached) = status.attached().filter(|attached| attached.holds() == Some(false)) {
        let severity = if Reason::Syncing.is(&attached.reason) { Warning } else { Error };
        findings.push(says(severity, &attached.message).because(&attached.reason));
    }
    findings.extend(of_excluded_pods(status));
    let is_overridden = status.replicas.iter().flat_map(|it| &it.notes).any(|it| Reason::Overridden.is(&it.reason));
    if findings.is_empty() && !is_overridden {
        findings.push(says(Ok, &format!("It is In Sync, and steers {}.", counted(steered as usize, "pod"))));
    }
    findings
}

/// What the message says beyond the notes on replicas, which have lines of their own.
fn advice(status: &Status) -> Option<String> {
    let mut message = status.message.clone()?;
    for replica in &status.replicas {
        for note in &replica.notes {
            message = message.replace(&format!("Replica {}: {}", replica.name, note.message), "");
        }
    }
    Some(message.trim().to_owned()).filter(|message| !message.is_empty())
}

/// Those that send traffic which is not steered.
fn of_excluded_pods(status: &Status) -> Vec<Finding> {
    let is_idle = |reason| [Reason::Finished, Reason::NoAddress, Reason::CnfPod].iter().any(|it| it.is(reason));
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    for pod in status.excluded.iter().filter(|pod| !is_idle(&pod.reason)) {
        by_cause.entry((&pod.reason, &pod.message)).or_default().push(Key::new(&pod.namespace, &pod.name));
    }
    let finding = |((reason, message), pods): (_, Vec<_>)| {
        let message = format!("It selects {}, and cannot steer that. {message}", some_of(&pods));
        Subject::Application.says(Warning, message).because(reason)
    };
    by_cause.into_iter().map(finding).collect()
}

/// A held pod leaks nothing. If a fault holds it, the fault has a line of its own.
fn of_held_pods(facts: &Facts) -> Vec<Finding> {
    let untold = (Reason::Waiting.to_string(), "The controller has not reported on them. Check that one is running.");
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    for held in &facts.held {
        let cause = held.condition.as_ref().map_or((&*untold.0, untold.1), |it| (&it.reason, &it.message));
        by_cause.entry((held.gate, cause)).or_default().push(&held.pod);
    }
    let finding = |((gate, (reason, message)), pods): (_, Vec<_>)| {
        let message =
            format!("The readiness gate {gate} has held {}: {}. {message}", counted(pods.len(), "pod"), some_of(&pods));
        Subject::Pods.says(Warning, message).because(reason)
    };
    by_cause.into_iter().map(finding).collect()
}

fn of_pods_without_image(pods: &[Key]) -> Option<Finding> {
    let message = format!(
        "The image of the init container {} cannot be pulled for {}: {}. Set the chart value webhook.imagePullSecrets to \
         a Secret that their namespace has, or webhook.image to an image that every node can pull. Then create them again.",
        api::WAIT_CONTAINER,
        counted(pods.len(), "pod"),
        some_of(pods)
    );
    (!pods.is_empty()).then(|| Subject::Pods.says(Error, message).because(Reason::CannotPullImage))
}

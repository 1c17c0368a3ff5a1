//! The CRD, the controller and the webhook.

use super::{
    Finding,
    Severity::{self, Error, Ok, Warning},
    Subject,
    facts::{Controller, Facts, Webhook},
};
use crate::{
    cluster::{crd, lease::Liveness},
    model::{CrdState, Reason},
    text::joined,
};

pub fn findings(facts: &Facts) -> Vec<Finding> {
    let mut findings = Vec::from_iter(facts.crd.map(of_crd));
    findings.extend(of_lease(&facts.liveness));
    match facts.controllers.as_deref() {
        Some([]) => findings.push(Subject::Controller.says(
            Warning,
            "It has no Deployment, so nothing restarts it. Install the chart, unless it runs from a shell on purpose.",
        )),
        all => findings.extend(all.into_iter().flatten().flat_map(|it| of_deployment(it, &facts.liveness))),
    }
    match facts.webhooks.as_deref() {
        Some([]) => findings.push(Subject::Webhook.says(
            Warning,
            "There is none, so a new pod can send before it is steered. Install the chart with webhook.enabled.",
        )),
        all => findings.extend(all.into_iter().flatten().map(of_webhook)),
    }
    findings
}

fn of_crd(state: CrdState) -> Finding {
    let severity = if state == CrdState::Fits { Ok } else { Error };
    Subject::Crd.says(severity, format!("It {}.", crd::meaning(state)))
}

fn of_lease(liveness: &Liveness) -> Option<Finding> {
    let (severity, message) = match liveness {
        Liveness::Stopped { .. } => {
            return Some(Subject::Controller.says(Error, liveness.absence()?).because(Reason::NoController));
        }
        Liveness::Blind { cause } => {
            return Some(Subject::Controller.says(Error, cause).because(Reason::ControllerBlind));
        }
        Liveness::AtWork { namespace } => (Ok, format!("It is at work, with its Lease in {namespace}.")),
        Liveness::Unknown => {
            let message = "There is no Lease to go by, or you may not read it, so a dead controller would go unseen. Do \
                           not turn off --leader-elect (chart value leaderElection).";
            (Warning, message.into())
        }
    };
    Some(Subject::Controller.says(severity, message))
}

fn of_deployment(controller: &Controller, liveness: &Liveness) -> Vec<Finding> {
    let Controller { key, wanted, account, .. } = controller;
    let mut findings = Vec::new();
    let mut add =
        |severity: Severity, message: String| findings.push(Subject::Controller.says(severity, message).named(key));
    // Where the Lease tells, it has the last word: another copy may be at work, from a shell or another release.
    let if_alone = if *liveness == Liveness::Unknown { Error } else { Warning };
    match controller.available {
        _ if *wanted == 0 => add(if_alone, "Its Deployment is scaled to 0. Scale it up.".into()),
        None => add(Warning, "Kubernetes has not reported on its Deployment. Check its pods.".into()),
        Some(available) if available < *wanted => add(
            if available == 0 { if_alone } else { Warning },
            format!("{available} of {wanted} pods are available. Check the others, and their log."),
        ),
        Some(available) => add(Ok, format!("{available} of {wanted} pods are available.")),
    }
    if controller.is_dry_run {
        add(if_alone, "It runs with --dry-run, so it steers nothing. Turn off the chart value dryRun.".into());
    }
    if controller.lacks_account {
        add(
            Error,
            format!("Its ServiceAccount {account} does not exist, so it cannot restart. Apply the chart again."),
        );
    }
    if !controller.denied.is_empty() {
        let (severity, outcome) = match controller.denied.iter().all(|need| need.is_optional) {
            true => (Warning, "though it steers without that"),
            false => (Error, "so it fails by its next restart"),
        };
        let denied = joined(&controller.denied, ", ");
        add(
            severity,
            format!(
                "Its ServiceAccount {account} may not {denied}, {outcome}. Apply the chart again, with each CNF's \
                 namespace in cnfNamespaces."
            ),
        );
    }
    findings
}

fn of_webhook(webhook: &Webhook) -> Finding {
    let refused = "so pods that must wait cannot be created. Check the controller's pods and their log.";
    let (severity, message) = match &webhook.dead_service {
        _ if webhook.is_released => {
            (Warning, "`release` has switched it off, so no pod waits. Start the controller, or uninstall it.".into())
        }
        Some(service) => (Warning, format!("No pod is ready behind its Service {service}, {refused}")),
        None if !webhook.has_ca => (Warning, format!("It has no caBundle, {refused}")),
        None if !webhook.holds_selected_pods => {
            let message = "Only pods with the label sdewan.akraino.org/wait=true wait, so any other can send before it is \
                           steered. Turn on the chart value webhook.selectedPods.";
            (Warning, message.into())
        }
        None => (Ok, "It is in order.".into()),
    };
    Subject::Webhook.says(severity, message).named(&webhook.name)
}

//! Each CNF's replicas and Secrets, and what the applications' statuses say of each replica.

use super::{
    Finding,
    Severity::{self, Error, Ok, Warning},
    Subject,
    facts::{Cnf, Facts},
};
use crate::{
    api::{self, Note, ReplicaStatus, Status},
    cluster::secrets::NO_CERT_LABEL,
    model::{Key, Reason},
    text::{counted, some_of},
};

pub fn findings(facts: &Facts) -> Vec<Finding> {
    let mut findings = Vec::new();
    if facts.cnfs.as_ref().is_some_and(|cnfs| cnfs.is_empty()) {
        let message = "None was found. Give the CNF's Deployment, and its pods, the label sdewanPurpose.";
        findings.push(Subject::Cnf.says(Warning, message));
    }
    findings.extend(facts.cnfs.iter().flatten().flat_map(|(key, cnf)| of_cnf(facts, key, cnf)));
    findings.extend(of_replicas(facts));
    findings
}

fn of_cnf(facts: &Facts, key: &Key, cnf: &Cnf) -> Vec<Finding> {
    let says = |severity, message: &str| Subject::Cnf.says(severity, message).named(key);
    if facts.applications.is_some() && facts.users(key, cnf).next().is_none() {
        return vec![says(Ok, &format!("No application uses it. Its purpose is {}.", cnf.purpose))];
    }
    let mut findings = Vec::new();
    if let Some(replicas) = &cnf.replicas {
        let ready = replicas.iter().filter(|replica| replica.life.ready && !replica.terminating).count();
        let count = format!("{ready} of {} ready", counted(cnf.wanted.try_into().unwrap_or(0), "replica"));
        findings.push(match ready {
            0 => says(Error, &format!("It has {count}. Check its pods, which must carry the sdewanPurpose label too."))
                .because(Reason::NoReadyReplica),
            _ if ready < cnf.wanted as usize => says(Warning, &format!("It has {count}. Check its other pods.")),
            _ => says(Ok, &format!("It has {} ready.", counted(ready, "replica"))),
        });
    }
    let at_restart =
        |fault: &str| says(Error, &format!("Steering stops at the next restart, if it has not yet: {fault}."));
    if !cnf.labels.contains_key(api::PURPOSE_LABEL) {
        findings.push(at_restart("its pod template lacks the label sdewanPurpose; add it"));
    }
    match cnf.next_secrets() {
        [Some(_), None] => findings.push(at_restart(NO_CERT_LABEL).because(Reason::SecretUnavailable)),
        [None, None] => findings.push(says(
            Warning,
            "It is called over plain HTTP, with no password. Give its pod template the labels cnf-account-secret and \
             cnf-cert-secret.",
        )),
        _ => {}
    }
    let faults = cnf.secrets(key.namespace()).into_iter().filter_map(|secret| facts.secret_faults.get(&secret));
    findings.extend(faults.map(|fault| at_restart(fault).because(Reason::SecretUnavailable)));
    findings
}

/// Nothing, for a note that is no cause for concern.
fn severity(note: &Note, replica: &ReplicaStatus, status: &Status) -> Option<Severity> {
    Some(match note.reason.parse() {
        // The application's own finding says the same.
        _ if replica.ready && status.routed().is_some_and(|routed| routed.reason == note.reason) => return None,
        Result::Ok(Reason::NoRoute | Reason::DestinationNotRouted | Reason::Overridden) if replica.ready => Error,
        Result::Ok(Reason::RestartNeeded) => Error,
        // The message repeats only those rules that could send a packet another way.
        Result::Ok(Reason::RuleAhead) if !status.message.as_ref()?.contains(&note.message) => return None,
        _ => Warning,
    })
}

/// Many applications say the same of one replica, and it is said once, with their names.
fn of_replicas(facts: &Facts) -> Vec<Finding> {
    let mut said: Vec<(Finding, Vec<&Key>)> = Vec::new();
    let believed = facts.applications.iter().flatten().filter(|_| facts.liveness.absence().is_none());
    for (key, status) in believed.filter_map(|(key, reported)| Some((key, reported.current()?))) {
        for replica in &status.replicas {
            let name = Key::new(status.cnf_namespace.as_deref().unwrap_or(""), &replica.name);
            let says = |severity, reason: &str, message: &str| {
                Subject::Replica.says(severity, message).named(&name).because(reason)
            };
            // A ready replica's fault is its applications' fault too, and is said there.
            let fault = replica.reason.as_ref().zip(replica.message.as_ref()).filter(|_| !replica.ready);
            let fault = fault.map(|(reason, message)| says(Warning, reason, message));
            let notes = replica
                .notes
                .iter()
                .filter_map(|it| Some(says(severity(it, replica, status)?, &it.reason, &it.message)));
            for finding in fault.into_iter().chain(notes) {
                match said.iter_mut().find(|(earlier, _)| *earlier == finding) {
                    Some((_, applications)) => applications.push(key),
                    None => said.push((finding, vec![key])),
                }
            }
        }
    }
    let with_names = |(finding, applications): (Finding, Vec<_>)| Finding {
        message: format!("{} It concerns {}.", finding.message, some_of(&applications)),
        ..finding
    };
    said.into_iter().map(with_names).collect()
}

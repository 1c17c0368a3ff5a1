//! What is wrong on one site, from the API server alone. `read` gathers the `facts`, and the rest judge them.
//!
//! An error is what stops steering now, or will at the next restart. The rest are warnings.

mod applications;
mod cnfs;
mod facts;
mod installation;
mod permissions;
mod read;
mod routes;
#[cfg(test)]
mod tests;

use std::time::Duration;

use facts::Facts;
use serde::{Deserialize, Serialize};

use crate::fleet::{Fault, Link, Site};

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    Ok,
    Warning,
    Error,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Subject {
    Site,
    Crd,
    Controller,
    Webhook,
    Cnf,
    Replica,
    Route,
    Application,
    Pods,
}

/// The JSON form is part of the interface: fields may be added, never changed.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub subject: Subject,
    pub name: Option<String>,
    /// Status's word for it, where there is one.
    pub reason: Option<String>,
    pub message: String,
}

impl Subject {
    fn says(self, severity: Severity, message: impl Into<String>) -> Finding {
        Finding { severity, subject: self, name: None, reason: None, message: message.into() }
    }
}

impl Finding {
    fn named(self, name: impl ToString) -> Self {
        Self { name: Some(name.to_string()), ..self }
    }

    fn because(self, reason: impl ToString) -> Self {
        Self { reason: Some(reason.to_string()), ..self }
    }
}

/// With a namespace, only its applications and pods are looked at, and only the CNFs that they use.
pub async fn on(site: &Site, namespace: Option<&str>, patience: Duration) -> Vec<Finding> {
    let read = async { Facts::read(Link::quiet(&site.client_within(patience).await?, patience), namespace).await };
    let facts: Result<_, Fault> = Box::pin(read).await;
    site.disconnect();
    match facts {
        Ok(facts) => judge(&facts),
        Err(fault) => {
            let message = format!("It could not be checked: {fault}. Check its API server and its kubeconfig entry.");
            vec![Subject::Site.says(Severity::Error, message).named(&site.name)]
        }
    }
}

fn judge(facts: &Facts) -> Vec<Finding> {
    let unchecked =
        |what| Subject::Site.says(Severity::Warning, format!("You may not {what}. Ask for that permission."));
    let mut findings = installation::findings(facts);
    findings.extend(cnfs::findings(facts));
    findings.extend(routes::findings(facts));
    findings.extend(applications::findings(facts));
    findings.extend(facts.forbidden.iter().map(unchecked));
    findings
}

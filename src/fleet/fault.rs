//! A site's errors, sorted by whether trying again can help.

use crate::{cluster::client, text};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("unreachable: {0}")]
    Unreachable(String),
    /// The site answers, but what is awaited has not happened yet.
    #[error("{0}")]
    Pending(String),
    #[error("{0}")]
    Final(String),
}

impl Fault {
    pub fn about(self, subject: impl std::fmt::Display) -> Self {
        match self {
            Self::Unreachable(_) => self,
            Self::Pending(cause) => Self::Pending(format!("{subject}: {cause}")),
            Self::Final(cause) => Self::Final(format!("{subject}: {cause}")),
        }
    }

    pub fn missing_crd() -> Self {
        Self::missing_crd_of("SdewanApplication")
    }

    pub fn missing_crd_of(kind: &str) -> Self {
        Self::Final(format!("the {kind} CRD is missing; {}", client::INSTALL_CRD))
    }
}

impl From<kube::Error> for Fault {
    fn from(error: kube::Error) -> Self {
        let cause = client::describe(&error);
        let is_refused_in_tls = text::causes(&error).any(|cause| {
            use rustls::{AlertDescription::*, Error::*};
            matches!(
                cause.downcast_ref(),
                Some(
                    InvalidCertificate(_)
                        | AlertReceived(BadCertificate | CertificateExpired | CertificateRequired | UnknownCA)
                )
            )
        });
        match (&error, client::status_code(&error)) {
            // Server-side apply reports a field that does not fit the schema as an internal error.
            (_, Some(500)) if cause.contains("typed patch object") => Self::Final(cause),
            (_, Some(408 | 409 | 429 | 500..)) => Self::Pending(cause),
            (_, Some(_)) => Self::Final(cause),
            _ if is_refused_in_tls => Self::Final(format!("{cause}; check the certificates in the kubeconfig")),
            _ if text::causes(&error).any(|cause| cause.is::<client::Unusable>()) => Self::Final(cause),
            (kube::Error::Auth(_) | kube::Error::BuildRequest(_) | kube::Error::SerdeError(_), _) => Self::Final(cause),
            _ => Self::Unreachable(cause),
        }
    }
}

impl From<kube::core::request::Error> for Fault {
    fn from(error: kube::core::request::Error) -> Self {
        Self::Final(error.to_string())
    }
}

impl From<serde_json::Error> for Fault {
    fn from(error: serde_json::Error) -> Self {
        Self::Final(format!("its reply cannot be read: {}", text::excerpt(&error.to_string(), 200)))
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::Final(error.to_string())
    }
}

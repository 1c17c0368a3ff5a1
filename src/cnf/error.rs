//! How a request to a replica fails. Each message completes "Replica X: ...".

use crate::{
    model::{Problem, Reason},
    text,
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it cannot be reached ({0}); check the pod, and any NetworkPolicy between it and the controller")]
    Unreachable(String),

    #[error(
        "its certificate does not verify ({0}); check ca.crt in the Secret that its cnf-cert-secret label names, \
         restart the pod if that Secret changed, and set --cnf-server-name (chart value cnfServerName) if the \
         certificate has another name"
    )]
    Certificate(String),

    #[error(
        "its TLS key, signature or ciphers are of a kind that cannot be used; issue its certificate with SHA-256, and \
         with RSA of 2048 bits or more, P-256 or P-384"
    )]
    Algorithm,

    #[error(
        "it refuses the login; check the password in the Secret that its cnf-account-secret label names, and \
         restart the pod if that Secret changed, since a CNF reads it only as it starts"
    )]
    Login,

    #[error(
        "its web server refuses this caller before any login, as uhttpd does when a private address calls a public \
         one such as 100.64.x.x; set `option rfc1918_filter 0` in the CNF's /etc/config/uhttpd, or give its pods \
         private addresses"
    )]
    CallerRefused,

    #[error("it has no device {0}; correct spec.device, or give the CNF's pod that network")]
    NoSuchDevice(String),

    #[error("it answers {request} with status {status}; check the CNF's log and version")]
    Status { request: String, status: u16 },

    #[error("its reply to {request} {problem}; check that the pod is a CNF, and its log")]
    Nonsense { request: String, problem: String },
}

impl Error {
    pub fn reason(&self) -> Reason {
        match self {
            Self::Unreachable(_) | Self::CallerRefused => Reason::Unreachable,
            Self::Certificate(_) | Self::Algorithm => Reason::BadCertificate,
            Self::Login => Reason::LoginRefused,
            Self::NoSuchDevice(_) => Reason::NoSuchDevice,
            Self::Status { .. } | Self::Nonsense { .. } => Reason::BadReply,
        }
    }

    /// The label under which the request is counted.
    pub fn outcome(&self) -> &'static str {
        match self {
            Self::Unreachable(_) => "unreachable",
            Self::Certificate(_) | Self::Algorithm => "bad_certificate",
            Self::Login => "login_refused",
            Self::Status { .. } | Self::CallerRefused | Self::NoSuchDevice(_) => "error_status",
            Self::Nonsense { .. } => "bad_reply",
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self::new(error.reason(), error.to_string())
    }
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        use rustls::{
            AlertDescription::HandshakeFailure,
            CertificateError::*,
            Error::{AlertReceived, InvalidCertificate},
        };
        match text::causes(&error).find_map(|cause| cause.downcast_ref()) {
            // These two quote the current time, which would rewrite status on every attempt.
            Some(InvalidCertificate(ExpiredContext { .. })) => Self::Certificate("it has expired".into()),
            Some(InvalidCertificate(NotValidYetContext { .. })) => Self::Certificate("it is not valid yet".into()),
            Some(InvalidCertificate(Other(other)))
                if other.0.downcast_ref() == Some(&webpki::Error::UnsupportedCertVersion) =>
            {
                Self::Certificate("it is X.509 v1, which has no subjectAltName; issue one that has".into())
            }
            Some(
                InvalidCertificate(
                    UnsupportedSignatureAlgorithmContext { .. }
                    | UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
                )
                | AlertReceived(HandshakeFailure),
            ) => Self::Algorithm,
            Some(InvalidCertificate(_)) => Self::Certificate(text::root_cause(&error)),
            _ if error.is_timeout() => Self::Unreachable("no answer in time".into()),
            _ => Self::Unreachable(text::root_cause(&error)),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    #[tokio::test]
    async fn a_server_that_can_agree_on_no_algorithm_is_not_called_unreachable() {
        const HANDSHAKE_FAILURE: [u8; 7] = [21, 3, 3, 0, 2, 2, 40];
        crate::choose_cryptography();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let request = client.get(format!("https://{}", listener.local_addr().unwrap())).send();
        let refuse = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.read_u8().await.unwrap();
            stream.write_all(&HANDSHAKE_FAILURE).await.unwrap();
            stream
        };
        let (outcome, _open) = tokio::join!(request, refuse);
        assert!(matches!(outcome.unwrap_err().into(), Error::Algorithm));
    }
}

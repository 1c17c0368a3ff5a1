//! Verifies a replica's certificate against its `ca.crt`, and no other authority.

use std::{net::Ipv4Addr, sync::Arc};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

use super::Error;

fn unusable(cause: &dyn ToString) -> Error {
    Error::Certificate(cause.to_string())
}

fn provider() -> Result<Arc<CryptoProvider>, Error> {
    CryptoProvider::get_default().cloned().ok_or_else(|| unusable(&"no cryptography is installed"))
}

pub fn config(pem: &[u8]) -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(provider()?).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| unusable(&error))?.dangerous();
    Ok(builder.with_custom_certificate_verifier(Arc::new(verifier(pem)?)).with_no_client_auth())
}

/// Why a replica that served this chain would be refused, whatever its name. It completes "The certificate ...".
pub fn fault_of_chain(ca: &[u8], chain: &[u8]) -> Option<&'static str> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(chain).flatten().collect();
    let (certificate, intermediates) = chain.split_first()?;
    // The name is checked last.
    let any_name = ServerName::from(Ipv4Addr::UNSPECIFIED);
    match verifier(ca).ok()?.verify_server_cert(certificate, intermediates, &any_name, &[], UnixTime::now()) {
        Err(rustls::Error::InvalidCertificate(error)) => match error {
            CertificateError::ExpiredContext { .. } => Some("has expired"),
            CertificateError::UnknownIssuer | CertificateError::BadSignature => Some("is not signed by its ca.crt"),
            _ => None,
        },
        _ => None,
    }
}

fn verifier(pem: &[u8]) -> Result<Verifier, Error> {
    let trusted: Vec<_> = CertificateDer::pem_slice_iter(pem).flatten().collect();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let chain = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()?).build();
    Ok(Verifier { chain: chain.map_err(|_| unusable(&"ca.crt holds no PEM certificate"))?, trusted })
}

/// `openssl req -x509` marks a self-signed certificate as an authority's, and rustls refuses that of any server.
#[derive(Debug)]
struct Verifier {
    chain: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.chain.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            // The dates are checked before this error can arise, and the name after.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(error)))
                if error.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity) =>
            {
                if !self.trusted.contains(certificate) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chain.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chain.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chain.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use lab::pki::Certificate;

    use super::*;

    #[test]
    fn a_chain_is_judged_by_its_dates_and_its_issuer_and_not_by_its_name() {
        crate::choose_cryptography();
        let kinds = [Certificate::issue, Certificate::self_signed, Certificate::self_signed_ca];
        for (own, other) in kinds.map(|make| (make("cnf.example"), make("cnf.example"))) {
            assert_eq!(fault_of_chain(own.ca.as_bytes(), own.leaf.as_bytes()), None);
            assert_eq!(fault_of_chain(own.ca.as_bytes(), other.leaf.as_bytes()), Some("is not signed by its ca.crt"));
        }
        let old = Certificate::expired_self_signed_ca("cnf.example");
        assert_eq!(fault_of_chain(old.ca.as_bytes(), old.leaf.as_bytes()), Some("has expired"));
    }
}

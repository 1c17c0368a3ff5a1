//! The webhook's certificate. It is self-signed, so the API server trusts it by having it in `caBundle`.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use rustls::{
    RootCertStore, ServerConfig,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};

use crate::api;

const DAY: Duration = Duration::from_secs(24 * 3600);
const LIFETIME: Duration = DAY.saturating_mul(365);
const RENEWED_WITH: Duration = DAY.saturating_mul(90);

/// Both in PEM.
#[derive(Clone, PartialEq)]
pub struct Certificate {
    pub public: String,
    pub key: String,
}

impl Certificate {
    /// Valid from long ago, so that an API server whose clock is behind accepts it.
    pub fn issue(host: &str, now: UnixTime) -> Result<Self, rcgen::Error> {
        let (key, mut params) = (KeyPair::generate()?, CertificateParams::new([host.to_owned()])?);
        params.distinguished_name.push(DnType::CommonName, api::PROGRAM);
        params.is_ca = IsCa::ExplicitNoCa;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(now.as_secs()) + LIFETIME;
        Ok(Self { public: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// Fails unless it is whole, is for `host`, and is valid both now and well into the future.
    pub fn check(&self, host: &str, now: UnixTime) -> anyhow::Result<()> {
        self.server_config()?;
        let (certificate, mut roots) =
            (CertificateDer::from_pem_slice(self.public.as_bytes())?, RootCertStore::empty());
        roots.add(certificate.clone())?;
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), cryptography()?).build()?;
        for at in [now, UnixTime::since_unix_epoch(Duration::from_secs(now.as_secs()) + RENEWED_WITH)] {
            verifier.verify_server_cert(&certificate, &[], &ServerName::try_from(host)?, &[], at)?;
        }
        Ok(())
    }

    pub fn server_config(&self) -> anyhow::Result<Arc<ServerConfig>> {
        let certificate = CertificateDer::from_pem_slice(self.public.as_bytes())?;
        // The parser's error may quote the key.
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).map_err(|_| anyhow!("no key in PEM"))?;
        let builder = ServerConfig::builder_with_provider(cryptography()?).with_safe_default_protocol_versions()?;
        Ok(Arc::new(builder.with_no_client_auth().with_single_cert(vec![certificate], key)?))
    }

    /// A `caBundle` with this one first, or nothing if `bundle` has it. The one that was first stays, since other
    /// controller pods still serve it.
    pub fn added_to(&self, bundle: &[u8]) -> Option<String> {
        const END: &str = "-----END CERTIFICATE-----";
        let bundle = String::from_utf8_lossy(bundle);
        let previous = bundle.split_once(END).map(|(first, _)| format!("{first}{END}\n")).unwrap_or_default();
        (!bundle.contains(self.public.trim_end())).then(|| format!("{}\n{previous}", self.public.trim_end()))
    }
}

fn cryptography() -> anyhow::Result<Arc<CryptoProvider>> {
    CryptoProvider::get_default().cloned().context("no cryptography was chosen")
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "sync-webhook.edge.svc";

    fn day(n: u32) -> UnixTime {
        UnixTime::since_unix_epoch(DAY * (20_000 + n))
    }

    fn issued() -> Certificate {
        crate::choose_cryptography();
        Certificate::issue(HOST, day(0)).unwrap()
    }

    #[test]
    fn a_certificate_is_given_up_ninety_days_before_it_expires() {
        let certificate = issued();
        assert_eq!([0, 274, 276, 400].map(|n| certificate.check(HOST, day(n)).is_ok()), [true, true, false, false]);
    }

    #[test]
    fn a_certificate_for_another_name_or_key_is_given_up() {
        assert!(issued().check("other.edge.svc", day(0)).is_err());
        assert!(Certificate { key: issued().key, ..issued() }.check(HOST, day(0)).is_err());
    }

    #[test]
    fn a_bundle_keeps_the_previous_certificate_and_no_older_one() {
        let [first, second, third] = [(); 3].map(|()| issued());
        let bundle = second.added_to(first.added_to(b"").unwrap().as_bytes()).unwrap();
        assert_eq!([&first, &second].map(|it| it.added_to(bundle.as_bytes())), [None, None]);
        assert_eq!(third.added_to(bundle.as_bytes()), Some(third.public + &second.public));
    }
}

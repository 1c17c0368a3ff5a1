//! Throwaway certificates.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ECDSA_P256_SHA256};
use rustls::{
    NamedGroup, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

#[allow(deprecated, reason = "the same provider as the product's")]
pub(crate) fn choose_cryptography() -> Arc<CryptoProvider> {
    let _ = rustls::crypto::ring::default_provider().install_default();
    CryptoProvider::get_default().unwrap().clone()
}

/// A real CNF has cert-manager's RSA key, which ring cannot make. P-256 is about as quick to verify; rcgen's default,
/// P-384, takes milliseconds.
fn new_key() -> KeyPair {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap()
}

/// All in PEM.
#[derive(Clone)]
pub struct Certificate {
    pub ca: String,
    pub leaf: String,
    pub key: String,
}

impl Certificate {
    /// From a CA of its own.
    pub fn issue(name: &str) -> Self {
        let (ca_key, key) = (new_key(), new_key());
        let mut ca = CertificateParams::default();
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca.distinguished_name.push(DnType::CommonName, format!("lab CA {}", fastrand::u64(..)));
        let leaf = CertificateParams::new([name.to_owned()]).unwrap();
        Self {
            ca: ca.self_signed(&ca_key).unwrap().pem(),
            leaf: leaf.signed_by(&key, &Issuer::new(ca, ca_key)).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }

    /// Its own CA, as cert-manager's self-signing issuer makes them.
    pub fn self_signed(name: &str) -> Self {
        Self::signed_by_itself(name, |params| params.is_ca = IsCa::ExplicitNoCa)
    }

    /// With `CA:TRUE`, as `openssl req -x509` makes them.
    pub fn self_signed_ca(name: &str) -> Self {
        Self::signed_by_itself(name, |params| params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained))
    }

    pub fn expired_self_signed_ca(name: &str) -> Self {
        Self::signed_by_itself(name, |params| {
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params.not_after = rcgen::date_time_ymd(2020, 1, 1);
        })
    }

    fn signed_by_itself(name: &str, adjust: impl FnOnce(&mut CertificateParams)) -> Self {
        let (key, mut params) = (new_key(), CertificateParams::new([name.to_owned()]).unwrap());
        adjust(&mut params);
        let leaf = params.self_signed(&key).unwrap().pem();
        Self { ca: leaf.clone(), leaf, key: key.serialize_pem() }
    }

    pub fn server_config(&self) -> Arc<ServerConfig> {
        let mut provider = Arc::unwrap_or_clone(choose_cryptography());
        // rustls would insist on P-384, whichever key share the client has sent.
        provider.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
        let builder = ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
        let leaf = CertificateDer::from_pem_slice(self.leaf.as_bytes()).unwrap();
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap();
        Arc::new(builder.unwrap().with_no_client_auth().with_single_cert(vec![leaf], key).unwrap())
    }
}

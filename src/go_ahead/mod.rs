//! The go-ahead: a signed copy of a pod's `steered` annotation, sent to its `wait` in one UDP datagram. Uses no stage.
//!
//! The kubelet often takes a second to put the annotation in `wait`'s file. That file stays the way that always
//! works, so nothing here is retried, and no fault here stops a pod.

mod listen;
mod send;

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
pub use listen::Listener;
use ring::{
    hmac,
    signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey},
};
pub use send::{PodSpec, PodStatus};

const PORT: u16 = 29443;
/// The variables of a container whose `wait` takes a go-ahead.
pub const KEY_VARIABLE: &str = "SDEWAN_GO_AHEAD_KEY";
pub const UID_VARIABLE: &str = "POD_UID";
const SIGNATURE_BYTES: usize = 64;

/// Nothing, while there is no webhook to give pods the key.
pub type CurrentSigner = tokio::sync::watch::Receiver<Option<Arc<Signer>>>;

pub struct Signer {
    pair: Ed25519KeyPair,
    public_key: String,
}

impl Signer {
    /// The same secret gives the same key, so the leader can sign for a pod that a standby admitted.
    pub fn derived_from(secret: &str) -> Option<Self> {
        let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), KEY_VARIABLE.as_bytes());
        let pair = Ed25519KeyPair::from_seed_unchecked(seed.as_ref()).ok()?;
        Some(Self { public_key: BASE64_STANDARD.encode(pair.public_key()), pair })
    }

    pub fn public_key(&self) -> &str {
        &self.public_key
    }

    fn datagram(&self, uid: &str, annotation: &str) -> Vec<u8> {
        [self.pair.sign(&signed(uid, annotation)).as_ref(), annotation.as_bytes()].concat()
    }
}

/// The uid keeps a pod from passing its go-ahead on to the next owner of its address.
fn signed(uid: &str, annotation: &str) -> Vec<u8> {
    format!("{uid}\n{annotation}").into()
}

/// The annotation, if the datagram was signed for this pod.
fn opened<'a>(datagram: &'a [u8], public_key: &[u8], uid: &str) -> Option<&'a str> {
    let (signature, annotation) = datagram.split_at_checked(SIGNATURE_BYTES)?;
    let annotation = str::from_utf8(annotation).ok()?;
    UnparsedPublicKey::new(&ED25519, public_key).verify(&signed(uid, annotation), signature).ok().map(|()| annotation)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_signed_for_this_pod_with_this_secret_opens() {
        let signer = |secret| Signer::derived_from(secret).unwrap();
        let key = BASE64_STANDARD.decode(signer("shared").public_key()).unwrap();
        let genuine = signer("shared").datagram("uid-1", "10.0.0.1");
        assert_eq!(opened(&genuine, &key, "uid-1"), Some("10.0.0.1"));
        for (why, datagram) in [
            ("another pod's", signer("shared").datagram("uid-2", "10.0.0.1")),
            ("another secret's", signer("other").datagram("uid-1", "10.0.0.1")),
            ("lengthened", [&genuine, b",released".as_slice()].concat()),
            ("cut short", genuine[..genuine.len() - 1].into()),
            ("unsigned", b"10.0.0.1".into()),
            ("empty", Vec::new()),
        ] {
            assert_eq!(opened(&datagram, &key, "uid-1"), None, "{why}");
        }
    }
}

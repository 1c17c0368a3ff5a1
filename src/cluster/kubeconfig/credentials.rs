//! The credentials that can change while the program runs: those in files, and a plugin's.

use std::{
    fs,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::AuthInfo;

use super::plugin::Plugin;

/// How often files are read again, as by kubectl.
const FILE_LIFETIME: Duration = Duration::from_secs(60);

pub enum Source {
    Files(Box<AuthInfo>),
    Plugin(Arc<Plugin>),
}

/// Certificate and key are in PEM.
#[derive(Clone, Default, PartialEq)]
pub struct Credential {
    pub(super) token: Option<String>,
    pub(super) certificate: Option<Vec<u8>>,
    pub(super) key: Option<Vec<u8>>,
}

/// With the time at which to ask again, if ever.
pub type Issued = (Credential, Option<SystemTime>);

impl Source {
    /// `last` is the credential that has expired or was refused.
    pub async fn fetch(&self, last: Option<&Credential>) -> anyhow::Result<Issued> {
        match self {
            Self::Plugin(plugin) => plugin.credential(last).await,
            Self::Files(user) => {
                // A file may be missing for a moment while it is replaced.
                let credential = read_files(user).or_else(|error| last.cloned().ok_or(error))?;
                Ok((credential, Some(SystemTime::now() + FILE_LIFETIME)))
            }
        }
    }
}

fn read_files(user: &AuthInfo) -> anyhow::Result<Credential> {
    let read = |field: &str, path: Option<&String>| {
        path.map(|path| fs::read(path).with_context(|| format!("cannot read {field} {path}"))).transpose()
    };
    let token = read("tokenFile", user.token_file.as_ref());
    // An inline token stands in for a file that cannot be read.
    let token = if user.token.is_some() { token.unwrap_or_default() } else { token? };
    let certificate = user.client_certificate.as_ref().filter(|_| user.client_certificate_data.is_none());
    let has_certificate = certificate.is_some() || user.client_certificate_data.is_some();
    Ok(Credential {
        token: token.map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned()).filter(|it| !it.is_empty()),
        certificate: read("client-certificate", certificate)?,
        key: read(
            "client-key",
            user.client_key.as_ref().filter(|_| has_certificate && user.client_key_data.is_none()),
        )?,
    })
}

impl Credential {
    /// Puts itself inline, in place of where it came from.
    pub fn fill_in(&self, user: &mut AuthInfo) {
        if let Some(token) = &self.token {
            user.token = Some(token.as_str().into());
        }
        if let Some(certificate) = &self.certificate {
            user.client_certificate_data = Some(BASE64_STANDARD.encode(certificate));
        }
        if let Some(key) = &self.key {
            user.client_key_data = Some(BASE64_STANDARD.encode(key).into());
        }
        // kubectl passes over a key that has no certificate.
        if user.client_certificate_data.is_none() {
            (user.client_key, user.client_key_data) = (None, None);
        }
    }
}

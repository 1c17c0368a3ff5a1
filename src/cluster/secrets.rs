//! A replica's credentials, from the Secrets that its labels name.

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

use super::client;
use crate::model::{Credentials, Identity, Key};

/// What a shell splits words at.
const BLANKS: [char; 3] = [' ', '\t', '\n'];

/// Each completes "Replica X: ...", and never holds a Secret's content.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Faulty(String),
    #[error(
        "the controller may not read its Secret {0}; add {namespace} to the chart value cnfNamespaces, or grant `get` \
         on Secrets there",
        namespace = .0.namespace()
    )]
    Forbidden(Key),
    #[error("its Secret {0} cannot be read ({1}); check the API server")]
    Unreadable(Key, String),
}

pub const PASSWORD_KEY: &str = "password";
pub const CA_KEY: &str = "ca.crt";
/// Beside `ca.crt` where cert-manager fills the Secret. The CNF reads it when it starts.
pub const CHAIN_KEY: &str = "tls.crt";
pub const NO_CERT_LABEL: &str = "it has a cnf-account-secret label but no cnf-cert-secret, and a password is never \
                                 sent without a verified certificate; add that label to the CNF's pod template";

pub async fn credentials(client: &Client, replica: &Identity) -> Result<Credentials, Error> {
    let namespace = replica.pod.namespace();
    let value = async |secret: &Option<String>, key| match secret {
        Some(name) => read(client, namespace, name, key).await.map(Some),
        None => Ok(None),
    };
    // One after the other, since every replica's are read at the start, and each read at once opens a connection.
    let password = value(&replica.account_secret, PASSWORD_KEY).await?;
    let ca = value(&replica.cert_secret, CA_KEY).await?;
    if password.is_some() && ca.is_none() {
        return Err(Error::Faulty(NO_CERT_LABEL.into()));
    }
    let password = String::from_utf8(password.unwrap_or_default())
        .map_err(|_| Error::Faulty("the password in its account Secret is not UTF-8 text; set it again".into()))?;
    Ok(Credentials { password: as_the_cnf_sets_it(&password), ca })
}

/// The CNF's start-up script runs `echo root:$pass | chpasswd`, unquoted. So the shell drops the spaces, tabs and
/// newlines at the end, and makes one space of every other run of them.
fn as_the_cnf_sets_it(password: &str) -> String {
    let words: Vec<_> = password.split(BLANKS).filter(|word| !word.is_empty()).collect();
    let indent = if password.starts_with(BLANKS) && !words.is_empty() { " " } else { "" };
    format!("{indent}{}", words.join(" "))
}

pub async fn read(client: &Client, namespace: &str, name: &str, key: &str) -> Result<Vec<u8>, Error> {
    let secret = Key::new(namespace, name);
    match Api::<Secret>::namespaced(client.clone(), namespace).get(name).await {
        Ok(found) => match found.data.and_then(|mut data| data.remove(key)) {
            Some(value) => Ok(value.0),
            None => Err(Error::Faulty(format!("its Secret {secret} has no key {key}; add it"))),
        },
        Err(error) => Err(match client::status_code(&error) {
            Some(404) => {
                Error::Faulty(format!("its Secret {secret} does not exist; create it, or correct the pod's label"))
            }
            Some(403) => Error::Forbidden(secret),
            _ => Error::Unreadable(secret, client::describe(&error)),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_what_a_shell_makes_of_it() {
        for password in
            ["root1", "root1\n\n", "root1 \n", "two words", "a  b\tc\nd", "  a", "a\r\n", "a\u{a0}", " ", ""]
        {
            let mut shell = std::process::Command::new("sh");
            let line = shell.args(["-c", "echo root:$pass"]).env("pass", password).output().unwrap().stdout;
            assert_eq!(format!("root:{}\n", as_the_cnf_sets_it(password)), String::from_utf8(line).unwrap());
        }
    }
}

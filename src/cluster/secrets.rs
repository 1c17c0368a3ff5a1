//! A replica's credentials, from the Secrets that its labels name.

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

use super::client;
use crate::model::{Credentials, Identity};

/// What a shell splits words at.
const BLANKS: [char; 3] = [' ', '\t', '\n'];

/// An error completes "Replica X: ...", and never holds a Secret's content.
pub async fn credentials(client: &Client, replica: &Identity) -> Result<Credentials, String> {
    let namespace = replica.pod.namespace();
    let value = async |secret: &Option<String>, key| match secret {
        Some(name) => read(client, namespace, name, key).await.map(Some),
        None => Ok(None),
    };
    let (password, ca) =
        tokio::try_join!(value(&replica.account_secret, "password"), value(&replica.cert_secret, "ca.crt"))?;
    if password.is_some() && ca.is_none() {
        return Err("it has a cnf-account-secret label but no cnf-cert-secret, and a password is never sent \
                    without a verified certificate; add that label to the CNF's pod template"
            .into());
    }
    let password = String::from_utf8(password.unwrap_or_default())
        .map_err(|_| "the password in its account Secret is not UTF-8 text; set it again")?;
    Ok(Credentials { password: as_the_cnf_sets_it(&password), ca })
}

/// The CNF's start-up script runs `echo root:$pass | chpasswd`, unquoted. So the shell drops the spaces, tabs and
/// newlines at the end, and makes one space of every other run of them.
fn as_the_cnf_sets_it(password: &str) -> String {
    let words: Vec<_> = password.split(BLANKS).filter(|word| !word.is_empty()).collect();
    let indent = if password.starts_with(BLANKS) && !words.is_empty() { " " } else { "" };
    format!("{indent}{}", words.join(" "))
}

async fn read(client: &Client, namespace: &str, name: &str, key: &str) -> Result<Vec<u8>, String> {
    let subject = format!("its Secret {namespace}/{name}");
    match Api::<Secret>::namespaced(client.clone(), namespace).get(name).await {
        Ok(secret) => match secret.data.and_then(|mut data| data.remove(key)) {
            Some(value) => Ok(value.0),
            None => Err(format!("{subject} has no key {key}; add it")),
        },
        Err(error) => Err(match client::status_code(&error) {
            Some(404) => format!("{subject} does not exist; create it, or correct the pod's label"),
            Some(403) => format!(
                "the controller may not read {subject}; add {namespace} to the chart value cnfNamespaces, or grant \
                 `get` on Secrets there"
            ),
            _ => format!("{subject} cannot be read ({}); check the API server", client::describe(&error)),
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

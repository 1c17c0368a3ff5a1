//! Kubeconfigs, read as kubectl reads them.
//!
//! kube's own reader refuses the whole list for one missing file or one half-made entry. Here an entry is decoded only
//! when a context uses it.

mod credentials;
mod plugin;
mod proxy;

use std::{
    collections::HashMap,
    env, fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
pub use credentials::{Credential, Source};
use kube::{
    Config,
    config::{AuthInfo, Cluster, Context},
};
pub use proxy::socks_account;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Stands for the pod's service account, where there is no kubeconfig.
const IN_CLUSTER: &str = "in-cluster";
const PATH_FIELDS: [&str; 4] = ["certificate-authority", "client-certificate", "client-key", "tokenFile"];
const SWITCHES: [&str; 3] = ["disable-compression", "insecure-skip-tls-verify", "provideClusterInfo"];

#[derive(Default)]
pub struct Kubeconfig {
    /// The contexts, in the order of the files.
    pub names: Vec<String>,
    pub current: Option<String>,
    contexts: HashMap<String, Value>,
    clusters: HashMap<String, Value>,
    users: HashMap<String, Value>,
    plugins: plugin::Plugins,
}

/// All that it takes to reach one context's server.
pub struct Access {
    pub config: Config,
    pub credentials: Source,
}

impl Kubeconfig {
    /// From `file`, `KUBECONFIG`, `~/.kube/config` or the pod's service account.
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let unusable = |cause| {
            anyhow!("no usable kubeconfig ({cause}); set KUBECONFIG to one, or run in a pod with a service account")
        };
        let (paths, mut kubeconfig) = (file.map_or_else(default_paths, |file| vec![file.into()]), Self::default());
        let mut lack = "it has no contexts".to_owned();
        for path in paths {
            match fs::read(&path) {
                Ok(bytes) => kubeconfig.add(&path, &bytes).map_err(unusable)?,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    lack = format!("there is no {}", path.display());
                }
                Err(error) => return Err(unusable(format!("cannot read {}: {error}", path.display()))),
            }
        }
        if kubeconfig.names.is_empty() {
            if file.is_some() || Config::incluster().is_err() {
                return Err(unusable(lack));
            }
            (kubeconfig.names, kubeconfig.current) = (vec![IN_CLUSTER.into()], Some(IN_CLUSTER.into()));
        }
        Ok(kubeconfig)
    }

    /// The first file to give a name, or a current context, wins.
    fn add(&mut self, path: &Path, mut bytes: &[u8]) -> Result<(), String> {
        let options = serde_saphyr::options! {
            duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
            strict_booleans: true,
            leading_zero_numbers_as_strings: true,
            budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
        };
        for document in serde_saphyr::read_with_options::<_, Value>(&mut bytes, options) {
            // The parser's own message quotes the lines around a fault, and they may hold a token.
            let mut document = document.map_err(|error| {
                format!("{} is not valid near line {}", path.display(), error.location().map_or(1, |it| it.line()))
            })?;
            tidy("", &mut document, path.parent().unwrap_or(path));
            self.current = self.current.take().or(document["current-context"].as_str().map(String::from));
            for (kind, known) in
                [("context", &mut self.contexts), ("cluster", &mut self.clusters), ("user", &mut self.users)]
            {
                for entry in document[format!("{kind}s")].as_array().into_iter().flatten() {
                    if let Some(name) = entry["name"].as_str().filter(|name| !known.contains_key(*name)) {
                        known.insert(name.into(), entry[kind].clone());
                        self.names.extend((kind == "context").then(|| name.to_owned()));
                    }
                }
            }
        }
        Ok(())
    }

    /// The context's server, as written, and its namespace.
    pub fn location(&self, name: &str) -> Option<(&str, &str)> {
        let context = self.contexts.get(name)?;
        let server = self.clusters.get(context["cluster"].as_str()?)?["server"].as_str()?;
        Some((server, context["namespace"].as_str().unwrap_or("default")))
    }

    pub fn access(&self, name: &str) -> anyhow::Result<Access> {
        if self.contexts.is_empty() {
            let mut config = Config::incluster()?;
            config.proxy_url = proxy::choose(None, &config.cluster_url, |name| env::var(name).ok())?;
            return Ok(Access { config, credentials: Source::Files(Box::default()) });
        }
        let context: Context = decode("context", name, &self.contexts)?;
        let cluster: Cluster = decode("cluster", &context.cluster, &self.clusters)?;
        let mut user: AuthInfo = match context.user.filter(|user| self.users.get(user).is_some_and(Value::is_object)) {
            Some(user) => decode("user", &user, &self.users)?,
            None => AuthInfo::default(),
        };
        let server =
            cluster.server.as_ref().with_context(|| format!("the cluster {:?} has no server", context.cluster))?;
        let (roots, insecure) = (roots(&cluster)?, cluster.insecure_skip_tls_verify == Some(true));
        let has_certificate = user.client_certificate.is_some() || user.client_certificate_data.is_some();
        let has_own = has_certificate || user.token.is_some() || user.token_file.is_some() || user.username.is_some();
        // A bare `localhost:8001` is plain HTTP, as for kubectl, but a guess must not send credentials in the clear.
        let scheme = if roots.is_some() || insecure || has_own || user.exec.is_some() { "https" } else { "http" };
        let mut config = Config::new(with_scheme(server, scheme).parse().context("the cluster's server is no URL")?);
        config.proxy_url =
            proxy::choose(cluster.proxy_url.as_deref(), &config.cluster_url, |name| env::var(name).ok())?;
        config.default_namespace = context.namespace.unwrap_or(config.default_namespace);
        // It goes into each URL's path.
        let is_word = config.default_namespace.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        ensure!(is_word, "the context's namespace {:?} is no namespace name", config.default_namespace);
        // With no roots at all, kube loads the system's, and a machine may have none.
        config.root_cert = roots.or(insecure.then(Vec::new));
        config.accept_invalid_certs = insecure;
        config.tls_server_name = cluster.tls_server_name.clone();

        let credentials = match user.exec.take().filter(|_| !has_own) {
            Some(exec) => Source::Plugin(self.plugins.shared(exec, &cluster)?),
            None => Source::Files(Box::new(user.clone())),
        };
        config.auth_info = user;
        Ok(Access { config, credentials })
    }
}

fn default_paths() -> Vec<PathBuf> {
    match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect(),
        None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    }
}

/// Leaves out what is empty, as Go does, and makes paths independent of the file that names them.
fn tidy(field: &str, value: &mut Value, folder: &Path) {
    match value {
        Value::Array(items) => {
            items.retain(|item| field != "extensions" || item["name"].is_string() && !item["extension"].is_null());
            items.iter_mut().for_each(|item| tidy("", item, folder));
        }
        Value::Object(fields) if field != "extension" => {
            fields.retain(|_, value| !value.is_null() && value != "");
            fields.iter_mut().for_each(|(field, value)| tidy(field, value, folder));
        }
        Value::String(text) if SWITCHES.contains(&field) => {
            *value = ["true", "yes", "on", "y"].contains(&text.to_lowercase().as_str()).into();
        }
        Value::String(path) if PATH_FIELDS.contains(&field) || field == "command" && path.contains('/') => {
            *path = folder.join(&path).to_string_lossy().into();
        }
        Value::String(text) if field.ends_with("-data") || field == "token" => {
            text.retain(|c| !c.is_ascii_whitespace());
        }
        Value::Number(_) | Value::Bool(_) if !SWITCHES.contains(&field) => *value = value.to_string().into(),
        _ => {}
    }
}

fn decode<T: DeserializeOwned>(kind: &str, name: &str, entries: &HashMap<String, Value>) -> anyhow::Result<T> {
    let Some(entry) = entries.get(name) else { bail!("the kubeconfig has no {kind} {name:?}") };
    T::deserialize(entry).map_err(|error| match error.to_string() {
        cause if cause.starts_with("missing field") => anyhow!("the {kind} {name:?} is incomplete: {cause}"),
        // Any other cause quotes the value, which may be a secret.
        _ => anyhow!("the {kind} {name:?} is empty, or has a field of the wrong type"),
    })
}

fn with_scheme(address: &str, scheme: &str) -> String {
    if address.contains("://") { address.into() } else { format!("{scheme}://{address}") }
}

fn roots(cluster: &Cluster) -> anyhow::Result<Option<Vec<Vec<u8>>>> {
    let pem = match (&cluster.certificate_authority_data, &cluster.certificate_authority) {
        (Some(data), _) => BASE64_STANDARD.decode(data).context("certificate-authority-data is not base64")?,
        (None, Some(path)) => fs::read(path).with_context(|| format!("cannot read certificate-authority {path}"))?,
        (None, None) => return Ok(None),
    };
    Ok(Some(CertificateDer::pem_slice_iter(&pem).flatten().map(|root| root.to_vec()).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[&str]) -> Kubeconfig {
        let mut kubeconfig = Kubeconfig::default();
        files.iter().for_each(|text| kubeconfig.add(Path::new("/home/config"), text.as_bytes()).unwrap());
        kubeconfig
    }

    #[test]
    fn the_first_file_to_say_something_wins() {
        let kubeconfig = read(&[
            "{current-context: '', contexts: [{name: a, context: {cluster: c, namespace: no}}]}",
            "{current-context: a, contexts: [{name: b}, {name: a}], clusters: [{name: c, cluster: {server: one}}]}",
            "{current-context: b, clusters: [{name: c, cluster: {server: two}}]}",
        ]);
        assert_eq!((kubeconfig.current.as_deref(), kubeconfig.location("a")), (Some("a"), Some(("one", "no"))));
        assert_eq!(kubeconfig.names, ["a", "b"]);
    }

    #[test]
    fn a_broken_entry_fails_its_own_context_by_name_and_shows_no_secret() {
        let kubeconfig = read(&["
contexts:
- {name: lost, context: {cluster: gone}}
- {name: half, context: {user: odd}}
- {name: odd, context: {cluster: c, user: odd}}
- {name: path, context: {cluster: c, namespace: a/b}}
- {name: 7, context: {cluster: c, user: gone}}
clusters: [{name: c, cluster: {server: 'localhost:6443', insecure-skip-tls-verify: yes}}]
users: [{name: odd, user: {as-groups: Zq7secret}}]"]);
        for (context, cause) in
            [("path", "\"a/b\" is no"), ("lost", "no cluster \"gone\""), ("half", "`cluster`"), ("odd", "user \"odd\"")]
        {
            let fault = kubeconfig.access(context).err().unwrap().to_string();
            assert!(fault.contains(cause) && !fault.contains("Zq7"), "{fault}");
        }
        assert_eq!(kubeconfig.access("7").unwrap().config.cluster_url, "https://localhost:6443/");
    }
}

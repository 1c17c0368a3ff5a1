//! Reads kubeconfigs into kube's `Kubeconfig`, and a context into its `Config`.
//!
//! The manual promises kubectl's reading. kube's own loaders refuse the whole list for one missing file, half-made
//! entry, empty field or long comment, and choose the proxy by other rules (see `proxy`).

use std::{
    env, fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, anyhow, bail, ensure};
use kube::{
    Config,
    config::{AuthInfo, Cluster, Context, ExecAuthCluster, Kubeconfig, NamedContext},
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::proxy;

/// The one context where there is no kubeconfig. It stands for the pod's service account.
const IN_CLUSTER: &str = "in-cluster";
/// Marks an entry that could not be decoded. It fails only the contexts that use it.
const BROKEN: &str = "broken";
const PATH_FIELDS: [&str; 4] = ["certificate-authority", "client-certificate", "client-key", "tokenFile"];
const SWITCHES: [&str; 3] = ["disable-compression", "insecure-skip-tls-verify", "provideClusterInfo"];

/// From `file`, `KUBECONFIG`, `~/.kube/config` or the pod's service account.
pub fn load(file: Option<&Path>) -> anyhow::Result<Kubeconfig> {
    let unusable = |cause| {
        anyhow!("no usable kubeconfig ({cause}); set KUBECONFIG to one, or run in a pod with a service account")
    };
    let (mut merged, mut lack) = (Kubeconfig::default(), "it has no contexts".to_owned());
    for path in file.map_or_else(default_paths, |file| vec![file.into()]) {
        match fs::read(&path) {
            Ok(bytes) => merged = add(merged, &path, &bytes).map_err(|error| unusable(error.to_string()))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => lack = format!("there is no {}", path.display()),
            Err(error) => return Err(unusable(format!("cannot read {}: {error}", path.display()))),
        }
    }
    if merged.contexts.is_empty() {
        ensure!(file.is_none() && Config::incluster().is_ok(), unusable(lack));
        merged.contexts = vec![NamedContext { name: IN_CLUSTER.into(), ..NamedContext::default() }];
        merged.current_context = Some(IN_CLUSTER.into());
    }
    Ok(merged)
}

fn default_paths() -> Vec<PathBuf> {
    match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect(),
        None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    }
}

fn add(mut merged: Kubeconfig, path: &Path, mut bytes: &[u8]) -> anyhow::Result<Kubeconfig> {
    let options = serde_saphyr::options! {
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        emit_comments: false,
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    for document in serde_saphyr::read_with_options::<_, Value>(&mut bytes, options) {
        // The parser's own message quotes the lines around a fault, and they may hold a token.
        let mut document = document.map_err(|error| {
            anyhow!("{} is not valid near line {}", path.display(), error.location().map_or(1, |it| it.line()))
        })?;
        tidy("", &mut document, path.parent().unwrap_or(path));
        merged = merged.merge(Kubeconfig {
            current_context: document["current-context"].as_str().map(String::from),
            contexts: entries(&document["contexts"]),
            clusters: entries(&document["clusters"]),
            auth_infos: entries(&document["users"]),
            ..Kubeconfig::default()
        })?;
    }
    Ok(merged)
}

fn entries<T: DeserializeOwned>(list: &Value) -> Vec<T> {
    let broken = |entry: &Value| T::deserialize(json!({"name": entry["name"], BROKEN: true}));
    list.as_array().into_iter().flatten().flat_map(|entry| T::deserialize(entry).or_else(|_| broken(entry))).collect()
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

pub fn lookup<'a>(kubeconfig: &'a Kubeconfig, name: &str) -> anyhow::Result<(&'a Context, &'a Cluster)> {
    let context = kubeconfig.contexts.iter().find(|it| it.name == name).and_then(|it| it.context.as_ref());
    let context = context.with_context(|| format!("the context {name:?} is missing, or names no cluster"))?;
    let cluster = kubeconfig.clusters.iter().find(|it| it.name == context.cluster).and_then(|it| it.cluster.as_ref());
    Ok((context, cluster.with_context(|| format!("the cluster {:?} is missing or incomplete", context.cluster))?))
}

pub fn config(kubeconfig: &Kubeconfig, name: &str) -> anyhow::Result<Config> {
    let environment = |name: &str| env::var(name).ok();
    if name == IN_CLUSTER && kubeconfig.clusters.is_empty() {
        let mut config = Config::incluster()?;
        config.proxy_url = proxy::choose(None, &config.cluster_url, environment)?;
        return Ok(config);
    }
    let (context, cluster) = lookup(kubeconfig, name)?;
    let server = cluster.server.as_ref().with_context(|| format!("the cluster {:?} has no server", context.cluster))?;
    let (details, insecure) = (ExecAuthCluster::try_from(cluster)?, cluster.insecure_skip_tls_verify == Some(true));
    let user = user(kubeconfig, context, &details)?;
    let has_certificate = user.client_certificate.is_some() || user.client_certificate_data.is_some();
    let is_secure = details.certificate_authority_data.is_some() || insecure || has_certificate;
    let url = match server.contains("://") {
        true => server.clone(),
        false => format!("{}://{server}", if is_secure { "https" } else { "http" }),
    };
    let mut config = Config::new(url.parse().context("the cluster's server is no URL")?);
    config.auth_info = match config.cluster_url.scheme_str() {
        Some("https") => user,
        // Like kubectl, send no credentials in the clear, but still act as whom the user impersonates.
        _ => AuthInfo {
            impersonate: user.impersonate,
            impersonate_uid: user.impersonate_uid,
            impersonate_groups: user.impersonate_groups,
            impersonate_user_extra: user.impersonate_user_extra,
            ..AuthInfo::default()
        },
    };
    config.proxy_url = proxy::choose(cluster.proxy_url.as_deref(), &config.cluster_url, environment)?;
    config.default_namespace = context.namespace.clone().unwrap_or(config.default_namespace);
    // The namespace goes into each URL's path.
    let is_word = config.default_namespace.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    ensure!(is_word, "the context's namespace {:?} is no namespace name", config.default_namespace);
    let roots = |pem: Vec<u8>| CertificateDer::pem_slice_iter(&pem).flatten().map(|root| root.to_vec()).collect();
    // With no roots at all, kube loads the system's, and a machine may have none.
    config.root_cert = details.certificate_authority_data.map(roots).or(insecure.then(Vec::new));
    config.accept_invalid_certs = insecure;
    config.tls_server_name = cluster.tls_server_name.clone();
    Ok(config)
}

/// Without what kubectl passes over: a key that has no certificate, and a plugin beside another credential.
fn user(kubeconfig: &Kubeconfig, context: &Context, cluster: &ExecAuthCluster) -> anyhow::Result<AuthInfo> {
    let mut user = match kubeconfig.auth_infos.iter().find(|it| Some(&it.name) == context.user.as_ref()) {
        Some(entry) if entry.other.contains_key(BROKEN) => {
            bail!("the user {:?} is incomplete, or has a field of the wrong type", entry.name)
        }
        entry => entry.and_then(|it| it.auth_info.clone()).unwrap_or_default(),
    };
    let has_certificate = user.client_certificate.is_some() || user.client_certificate_data.is_some();
    if !has_certificate {
        user.client_key = None;
        user.client_key_data = None;
    }
    if has_certificate || user.token.is_some() || user.token_file.is_some() || user.username.is_some() {
        user.exec = None;
    }
    if let Some(exec) = user.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
        exec.cluster = Some(cluster.clone());
    }
    Ok(user)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[&str]) -> Kubeconfig {
        files.iter().fold(Kubeconfig::default(), |all, text| add(all, Path::new("/config"), text.as_bytes()).unwrap())
    }

    #[test]
    fn the_first_file_to_say_something_wins() {
        let kubeconfig = read(&[
            "{current-context: '', contexts: [{name: a, context: {cluster: c, namespace: no}}]}",
            "{current-context: a, contexts: [{name: b}, {name: a}], clusters: [{name: c, cluster: {server: one}}]}",
            "{current-context: b, clusters: [{name: c, cluster: {server: two}}]}",
        ]);
        let config = config(&kubeconfig, kubeconfig.current_context.as_ref().unwrap()).unwrap();
        assert_eq!((config.cluster_url.host(), &*config.default_namespace), (Some("one"), "no"));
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
            [("path", "\"a/b\" is no"), ("lost", "cluster \"gone\""), ("half", "no cluster"), ("odd", "user \"odd\"")]
        {
            let fault = config(&kubeconfig, context).unwrap_err().to_string();
            assert!(fault.contains(cause) && !fault.contains("Zq7"), "{fault}");
        }
        assert_eq!(config(&kubeconfig, "7").unwrap().cluster_url, "https://localhost:6443/");
    }

    #[test]
    fn credentials_go_only_over_tls_and_comments_may_be_long() {
        for (server, is_sent) in [("https://a", true), ("HTTPS://a", true), ("http://a", false), ("a:8001", false)] {
            let kubeconfig = read(&[&format!(
                "contexts:\n{}- {{name: it, context: {{cluster: c, user: u}}}}\n\
                 clusters: [{{name: c, cluster: {{server: '{server}'}}}}]\nusers: [{{name: u, user: {{token: t, as: me}}}}]",
                "# - name: retired\n".repeat(200)
            )]);
            let user = config(&kubeconfig, "it").unwrap().auth_info;
            assert_eq!((user.token.is_some(), user.impersonate.as_deref()), (is_sent, Some("me")), "{server}");
        }
    }
}

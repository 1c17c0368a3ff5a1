//! The clusters that a command is for.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use tokio::sync::OnceCell;

use super::fault::Fault;
use crate::{
    cluster::client,
    text::{root_cause, some_of},
};

pub struct Site {
    /// The context's.
    pub name: String,
    /// This context alone.
    kubeconfig: Kubeconfig,
    client: OnceCell<Client>,
}

/// With no names and not `all`, the current context.
pub fn sites(file: Option<&Path>, names: &[String], all: bool) -> anyhow::Result<Vec<Site>> {
    let kubeconfig =
        file.map_or_else(Kubeconfig::read, Kubeconfig::read_from).map_err(|error| client::kubeconfig_error(&error))?;
    let known: Vec<_> = kubeconfig.contexts.iter().map(|context| context.name.clone()).collect();
    ensure!(!known.is_empty(), "the kubeconfig has no contexts");
    let current = kubeconfig.current_context.clone().filter(|name| !name.is_empty());
    let chosen = match names {
        _ if all => known.clone(),
        [] => vec![current.context("the kubeconfig has no current context; give --context or --all-contexts")?],
        names => names.to_vec(),
    };
    let mut sites: Vec<Site> = Vec::new();
    for name in chosen {
        let Some(named) = kubeconfig.contexts.iter().find(|context| context.name == name) else {
            bail!("the kubeconfig has no context {name:?}; it has {}", some_of(&known));
        };
        let context = named.context.clone().unwrap_or_default();
        let alone = Kubeconfig {
            clusters: kubeconfig.clusters.iter().filter(|it| it.name == context.cluster).cloned().collect(),
            auth_infos: kubeconfig
                .auth_infos
                .iter()
                .filter(|it| Some(&it.name) == context.user.as_ref())
                .cloned()
                .collect(),
            contexts: vec![named.clone()],
            current_context: Some(name.clone()),
            ..Kubeconfig::default()
        };
        if sites.iter().all(|site| site.name != name) {
            sites.push(Site { name, kubeconfig: alone, client: OnceCell::new() });
        }
    }
    Ok(sites)
}

impl Site {
    pub(super) async fn client(&self) -> Result<&Client, Fault> {
        let unusable = |cause| Fault::Final(format!("its kubeconfig entry cannot be used: {cause}"));
        let connect = async || {
            let config = Config::from_custom_kubeconfig(self.kubeconfig.clone(), &KubeConfigOptions::default()).await;
            let config = config.map_err(|error| unusable(error.to_string()))?;
            // A credential plugin runs here, and one that hangs must not hold up the other sites.
            let client = tokio::task::spawn_blocking(|| client::with_timeouts(config)).await;
            client.map_err(|error| unusable(error.to_string()))?.map_err(|error| unusable(root_cause(&error)))
        };
        self.client.get_or_try_init(connect).await
    }
}

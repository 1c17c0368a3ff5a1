//! For `release`: stops the webhook's entries from refusing pods, now that no controller answers them.

use kube::{Client, ResourceExt, api::ListParams};

use super::configurations::{self, Configuration, Configurations, LABELLED_SUFFIX, SELECTED_SUFFIX};
use crate::cluster::client;

/// Returns the names of the configurations that still refuse pods, because the API server is too old to switch them
/// off. An account that may not list configurations, as the chart's, gets those that are called `name`.
pub async fn release(client: &Client, name: &str) -> kube::Result<Vec<String>> {
    let api = Configurations::new(client.clone());
    let mut still_refusing = Vec::new();
    for configuration in find(&api, name).await? {
        let entries = configurations::entries(&configuration);
        if entries.iter().any(|entry| entry.name.ends_with(SELECTED_SUFFIX)) {
            api.replace_entries(&configuration, Vec::new()).await?;
        } else if entries.iter().any(|entry| entry.name.ends_with(LABELLED_SUFFIX)) {
            api.switch_off(&configuration).await?;
            let stored = api.0.get(&configuration.name_any()).await?;
            if !configurations::entries(&stored).iter().any(configurations::is_switched_off) {
                still_refusing.push(stored.name_any());
            }
        }
    }
    Ok(still_refusing)
}

async fn find(api: &Configurations, name: &str) -> kube::Result<Vec<Configuration>> {
    let is_forbidden = |error: &kube::Error| client::status_code(error) == Some(403);
    match api.0.list(&ListParams::default()).await {
        Err(error) if is_forbidden(&error) => {}
        listed => return Ok(listed?.items),
    }
    let labelled = api.0.get_opt(name).await?;
    // The chart grants nothing for the second configuration unless it has made one.
    let selected = match api.0.get_opt(&format!("{name}-selected")).await {
        Err(error) if is_forbidden(&error) => None,
        found => found?,
    };
    Ok(labelled.into_iter().chain(selected).collect())
}

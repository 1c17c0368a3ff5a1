//! The clusters that a command is for.

use std::{cell::Cell, collections::HashSet, path::Path, rc::Rc, time::Duration};

use anyhow::{Context, ensure};
use glob::Pattern;
use kube::{Client, config::Kubeconfig};

use super::fault::Fault;
use crate::{
    cluster::{client, kubeconfig},
    text::some_of,
};

pub struct Site {
    /// The name of its context.
    pub name: String,
    choice: Rc<Choice>,
    client: Cell<Option<Client>>,
}

struct Choice {
    kubeconfig: Kubeconfig,
    chosen: HashSet<String>,
}

/// The sites that the patterns match. With no patterns and not `all`, that is the current context.
pub fn sites(file: Option<&Path>, patterns: &[String], all: bool) -> anyhow::Result<Vec<Site>> {
    let kubeconfig = kubeconfig::load(file)?;
    let known: Vec<_> = kubeconfig.contexts.iter().map(|context| context.name.clone()).collect();
    let mut names = match patterns {
        _ if all => known.clone(),
        [] => {
            let current = kubeconfig.current_context.as_ref();
            let current = current.context("the kubeconfig has no current context; give --context or --all-contexts")?;
            ensure!(known.contains(current), no_such(current, &known));
            vec![current.clone()]
        }
        _ => patterns.iter().map(|it| matching(it, &known)).collect::<Result<Vec<_>, _>>()?.concat(),
    };
    let mut chosen = HashSet::new();
    names.retain(|name| chosen.insert(name.clone()));
    let choice = Rc::new(Choice { kubeconfig, chosen });
    Ok(names.into_iter().map(|name| Site { name, choice: choice.clone(), client: Cell::default() }).collect())
}

fn no_such(name: &str, known: &[String]) -> String {
    format!("the kubeconfig has no context {name:?}; it has {}", some_of(known))
}

/// A context of exactly this name, or else each part between commas as a name or a glob.
fn matching(text: &str, known: &[String]) -> anyhow::Result<Vec<String>> {
    if known.iter().any(|name| name == text) {
        return Ok(vec![text.into()]);
    }
    let names = if text.contains(',') {
        let parts = text.split(',').map(str::trim).filter(|part| !part.is_empty());
        parts.map(|part| matching(part, known)).collect::<Result<Vec<_>, _>>()?.concat()
    } else {
        // A shell negates a set with `[^` or `[!`, and the glob library only with `[!`.
        let pattern = Pattern::new(&text.replace("[^", "[!")).with_context(|| no_such(text, known))?;
        known.iter().filter(|name| pattern.matches(name)).cloned().collect()
    };
    ensure!(!names.is_empty(), no_such(text, known));
    Ok(names)
}

impl Site {
    pub async fn client(&self) -> Result<Client, Fault> {
        let client = match self.client.take() {
            Some(client) => client,
            None => client::connect_to(&self.choice.kubeconfig, &self.name)
                .await
                .map_err(|error| Fault::Final(format!("its kubeconfig entry cannot be used: {error:#}")))?,
        };
        self.client.set(Some(client.clone()));
        Ok(client)
    }

    /// Like `client`, but fails if the credentials take longer than `patience` to get.
    pub async fn client_within(&self, patience: Duration) -> Result<Client, Fault> {
        let silence = |_| Fault::Unreachable(format!("no answer in {patience:?}"));
        tokio::time::timeout(patience, self.client()).await.map_err(silence)?
    }

    /// Frees the site's connections and their buffers. The next request connects again.
    pub fn disconnect(&self) {
        self.client.take();
    }

    /// The namespaces of the other contexts on this site's server that the command is for.
    pub(super) fn chosen_neighbours(&self) -> Vec<&str> {
        let Choice { kubeconfig, chosen } = &*self.choice;
        let location = |name: &str| {
            let (context, cluster) = kubeconfig::lookup(kubeconfig, name).ok()?;
            Some((&cluster.server, context.namespace.as_deref().unwrap_or("default")))
        };
        let Some((server, own)) = location(&self.name) else { return Vec::new() };
        let neighbours = chosen.iter().filter_map(|name| location(name)).filter(|it| it.0 == server && it.1 != own);
        neighbours.map(|(_, namespace)| namespace).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exact_name_wins_over_commas_and_globs() {
        let known = ["edge-2", "edge-1", "hub", "hub,edge-1", "edge-?", "arn:eks/west", "[odd"].map(String::from);
        for (text, chosen) in [
            ("edge-[0-9]", "edge-2 edge-1"),
            ("edge-[^1?]", "edge-2"),
            ("edge-1, hub,", "edge-1 hub"),
            ("hub,edge-1", "hub,edge-1"),
            ("edge-?", "edge-?"),
            ("[odd,*west", "[odd arn:eks/west"),
        ] {
            assert_eq!(matching(text, &known).unwrap().join(" "), chosen);
        }
        for (text, named) in [("hub,egde-*", "egde-*"), ("", ""), (",", ","), ("edge", "edge"), ("[", "[")] {
            assert!(matching(text, &known).unwrap_err().to_string().contains(&format!("no context {named:?}")));
        }
    }
}

//! Where applications stand on each site, as rows.

use std::{collections::BTreeMap, time::Duration};

use futures::StreamExt;
use kube::{
    Api, Client, ResourceExt,
    api::ListParams,
    runtime::watcher::{self, Event},
};
use serde::Serialize;

use super::{GROUP_LABEL, Site, fault::Fault};
use crate::{
    api::{Member, ReplicaState, State},
    cluster::{self, client::status_code, slim},
    index::Key,
    text::joined,
};

const RETRY: Duration = Duration::from_secs(2);

/// The JSON form is part of the interface: fields may be added, never changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub site: String,
    /// False if the site could not be read.
    pub read: bool,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub state: String,
    pub message: String,
    pub cnf: Option<String>,
    pub steered_pods: Option<i64>,
    pub selected_pods: Option<i64>,
    pub replicas_in_sync: Option<usize>,
    pub replicas: Option<usize>,
    pub members: Vec<Member>,
}

/// A stored status says nothing of an edit that the controller has not seen.
pub fn current_state(application: &slim::Application) -> (State, String) {
    let is_deleting = application.metadata.deletion_timestamp.is_some();
    let current = application.status().filter(|status| application.clone().project().is_described_by(status));
    let unseen = || "The controller has not reported on this version. If that lasts, check that it is running.".into();
    match current {
        Some(status) => (status.state, status.message.clone().unwrap_or_default()),
        None => (if is_deleting { State::Deleting } else { State::Unknown }, unseen()),
    }
}

impl Row {
    fn of_application(site: &Site, application: &slim::Application) -> Self {
        let ((state, message), status) =
            (current_state(application), application.status().cloned().unwrap_or_default());
        Self {
            site: site.name.clone(),
            read: true,
            namespace: application.namespace(),
            name: Some(application.name_any()),
            state: state.to_string(),
            message,
            cnf: status.cnf,
            steered_pods: status.steered_pods,
            selected_pods: status.selected_pods,
            replicas_in_sync: Some(
                status.replicas.iter().filter(|replica| replica.state == ReplicaState::InSync).count(),
            ),
            replicas: Some(status.replicas.len()),
            members: status.members,
        }
    }

    fn of_site(site: &Site, state: &str, message: String) -> Self {
        Self { site: site.name.clone(), state: state.into(), message, ..Self::default() }
    }

    fn of_fault(site: &Site, fault: Fault) -> Self {
        match fault {
            Fault::Unreachable(cause) | Fault::Pending(cause) => Self::of_site(site, "Unreachable", cause),
            Fault::Final(cause) => Self::of_site(site, "Error", cause),
        }
    }

    fn deleted(self) -> Self {
        Self {
            site: self.site,
            read: true,
            namespace: self.namespace,
            name: self.name,
            state: "Deleted".into(),
            ..Self::default()
        }
    }
}

pub struct Query {
    pub name: Option<String>,
    pub selector: Option<String>,
    pub group: Option<String>,
    /// With none, the context's.
    pub namespace: Option<String>,
    pub all_namespaces: bool,
}

fn fault(error: kube::Error) -> Fault {
    if status_code(&error) == Some(404) { Fault::missing_crd() } else { error.into() }
}

impl Query {
    /// At least one row, so that no site goes unmentioned.
    pub async fn rows(&self, site: &Site, timeout: Duration) -> Vec<Row> {
        let list = async {
            let params =
                ListParams { label_selector: self.labels(), field_selector: self.fields(), ..ListParams::default() };
            self.api(site.client().await?).list(&params).await.map_err(fault)
        };
        let silence = Fault::Unreachable(format!("no answer in {timeout:?}"));
        match tokio::time::timeout(timeout, list).await.unwrap_or(Err(silence)) {
            Ok(list) if list.items.is_empty() => vec![self.absent(site)],
            Ok(list) => list.iter().map(|application| Row::of_application(site, application)).collect(),
            Err(fault) => vec![Row::of_fault(site, fault)],
        }
    }

    /// Shows each row when it changes, and all of a site's when it returns. Ends only if `show` fails.
    pub async fn watch(&self, site: &Site, show: &impl Fn(&Row) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let (mut rows, mut trouble) = (BTreeMap::<Key, Row>::new(), None);
        loop {
            let row = match site.client().await {
                Ok(client) => Row::of_fault(site, self.follow(site, client, &mut rows, &mut trouble, show).await?),
                Err(fault) => Row::of_fault(site, fault),
            };
            if trouble.replace(row.state.clone()).as_ref() != Some(&row.state) {
                show(&row)?;
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Until the watch fails. A watch that resumes gives no sign of it, so the caller starts another.
    async fn follow(
        &self,
        site: &Site,
        client: &Client,
        rows: &mut BTreeMap<Key, Row>,
        trouble: &mut Option<String>,
        show: &impl Fn(&Row) -> anyhow::Result<()>,
    ) -> anyhow::Result<Fault> {
        let config =
            watcher::Config { label_selector: self.labels(), field_selector: self.fields(), ..Default::default() };
        let (mut events, mut listed) = (std::pin::pin!(cluster::events(self.api(client), config)), BTreeMap::new());
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => {
                    drop(listed.insert(slim::key(&object), Row::of_application(site, &object)))
                }
                Ok(Event::InitDone) => {
                    let (before, has_returned) =
                        (std::mem::replace(rows, std::mem::take(&mut listed)), trouble.take().is_some());
                    rows.iter()
                        .filter(|(key, row)| has_returned || before.get(key) != Some(row))
                        .try_for_each(|(_, row)| show(row))?;
                    if rows.is_empty() && before.is_empty() {
                        show(&self.absent(site))?;
                    }
                    before
                        .into_iter()
                        .filter(|(key, _)| !rows.contains_key(key))
                        .try_for_each(|(_, row)| show(&row.deleted()))?;
                }
                Ok(Event::Apply(object)) => {
                    let row = Row::of_application(site, &object);
                    if rows.insert(slim::key(&object), row.clone()).as_ref() != Some(&row) {
                        show(&row)?;
                    }
                }
                Ok(Event::Delete(object)) => {
                    rows.remove(&slim::key(&object)).into_iter().try_for_each(|row| show(&row.deleted()))?
                }
                // The server has let our place in the stream expire, and a new list follows.
                Err(watcher::Error::WatchError(_)) => {}
                Err(error) => return Ok(cluster::client_error(error).map_or_else(Fault::Unreachable, fault)),
            }
        }
        Ok(Fault::Unreachable("the watch ended".into()))
    }

    fn absent(&self, site: &Site) -> Row {
        Row { read: true, name: self.name.clone(), ..Row::of_site(site, "Absent", "No application matches.".into()) }
    }

    fn api(&self, client: &Client) -> Api<slim::Application> {
        if self.all_namespaces || self.group.is_some() && self.namespace.is_none() {
            Api::all(client.clone())
        } else {
            Api::namespaced(client.clone(), self.namespace.as_deref().unwrap_or(client.default_namespace()))
        }
    }

    fn labels(&self) -> Option<String> {
        let group = self.group.as_ref().map(|group| format!("{GROUP_LABEL}={group}"));
        Some(joined(self.selector.iter().chain(&group), ",")).filter(|labels| !labels.is_empty())
    }

    fn fields(&self) -> Option<String> {
        self.name.as_ref().map(|name| format!("metadata.name={name}"))
    }
}

//! Where applications and routes stand on each site, as rows.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    time::Duration,
};

use futures::{StreamExt, stream::LocalBoxStream};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::ListParams,
    core::Request,
    runtime::watcher::{self, Event},
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::Semaphore;

use super::{
    LEASE_POLL_INTERVAL, Site,
    fault::Fault,
    link::{Failure, Link, found},
    marks::GROUP_LABEL,
};
use crate::{
    api::{Condition, Member, MemberLink, ReplicaState, State},
    cluster::{
        self,
        client::status_code,
        lease::liveness,
        slim::{self, Ours},
    },
    model::{self, Key},
    text::joined,
};

const RETRY: Duration = Duration::from_secs(2);
/// A watch holds a page of its list whole, so only this many sites list at once.
static FIRST_LISTS: Semaphore = Semaphore::const_new(16);

/// The JSON form is part of the interface: fields may be added, never changed.
#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub site: String,
    /// False if the site could not be read.
    pub read: bool,
    /// `SdewanApplication` or `SdewanRoute`. Nothing, in a row about a whole site.
    pub kind: Option<String>,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub state: String,
    pub message: String,
    pub cnf: Option<String>,
    pub steered_pods: Option<i64>,
    pub selected_pods: Option<i64>,
    /// Only where some selected pods have finished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub live_pods: Option<String>,
    pub replicas_in_sync: Option<usize>,
    pub replicas: Option<usize>,
    pub routed: Option<bool>,
    /// Only for an application that has `attach`, and while it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attached: Option<bool>,
    pub members: Vec<RowMember>,
    /// How many members there are, only where `members` does not list them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub member_pods: Option<i64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub members_truncated: bool,
}

#[derive(Clone, Debug, Deserialize, Hash, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RowMember {
    namespace: String,
    name: String,
    addresses: Vec<String>,
    /// Nothing, if the stored status cannot be believed.
    steered: Option<bool>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    missing_on: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    link: Option<MemberLink>,
}

impl RowMember {
    fn new(Member { namespace, name, addresses, steered, missing_on, link }: Member) -> Self {
        Self { namespace, name, addresses, steered: Some(steered), missing_on, link }
    }

    fn forget_steering(&mut self) {
        self.steered = None;
        self.missing_on.clear();
        self.link = None;
    }
}

/// A stored status says nothing of an edit that the controller has not seen.
pub fn current_state(resource: &impl Ours) -> (State, String) {
    let unseen = "The controller has not reported on this version. If that lasts, run `sdewan-sync check`.";
    match resource.current_status() {
        Some(status) => (status.state, status.message.clone().unwrap_or_default()),
        None if resource.meta().deletion_timestamp.is_some() => (State::Deleting, unseen.into()),
        None => (State::Unknown, unseen.into()),
    }
}

/// A row's kind, and its resource.
type RowKey = (model::Kind, Key);

/// What a watch on either kind says.
enum Seen {
    Listing,
    Listed,
    Applied(Key, Box<Row>),
    Deleted(Key),
}

impl Row {
    fn of_resource<K: Ours>(site: &Site, resource: &K) -> Self {
        let ((state, message), status) = (current_state(resource), resource.status().cloned().unwrap_or_default());
        let member_pods = status.member_pods.filter(|&all| all > status.members.len() as i64);
        let attached = status.attached().filter(|_| state != State::Unknown);
        // `In Sync` is only about rules, so a row must not look healthy while its pods have no link.
        let message = match attached.filter(|it| it.holds() == Some(false)) {
            Some(unattached) => format!("Not attached: {} {message}", unattached.message).trim_end().into(),
            None => message,
        };
        let mut row = Self {
            attached: attached.and_then(Condition::holds),
            site: site.name.clone(),
            read: true,
            kind: Some(K::kind(&()).into()),
            namespace: resource.namespace(),
            name: Some(resource.name_any()),
            state: state.to_string(),
            message,
            routed: status.routed().filter(|_| state != State::Unknown).and_then(Condition::holds),
            live_pods: status.live_pods.filter(|live| Some(live) != status.pods.as_ref()),
            cnf: status.cnf,
            steered_pods: status.steered_pods,
            selected_pods: status.selected_pods,
            replicas_in_sync: Some(
                status.replicas.iter().filter(|replica| replica.state == ReplicaState::InSync).count(),
            ),
            replicas: Some(status.replicas.len()),
            members: status.members.into_iter().map(RowMember::new).collect(),
            member_pods,
            members_truncated: member_pods.is_some(),
        };
        if resource.current_status().is_none() || state == State::Unknown {
            row.members.iter_mut().for_each(RowMember::forget_steering);
        }
        row
    }

    /// With no controller at work, an application's stored status is only what was true once.
    pub fn given(mut self, absence: Option<&str>) -> Self {
        let Some(absence) = absence.filter(|_| self.kind.is_some()) else { return self };
        self.members.iter_mut().for_each(RowMember::forget_steering);
        let (state, message) = (State::Unknown.to_string(), absence.into());
        Self {
            state,
            message,
            routed: None,
            attached: None,
            steered_pods: None,
            live_pods: None,
            replicas_in_sync: None,
            ..self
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

    pub fn is_of_route(&self) -> bool {
        self.kind.as_deref() == Some(&slim::Route::kind(&()))
    }

    fn deleted(site: &Site, (kind, key): &RowKey) -> Self {
        let kind = if *kind == model::Kind::Routes { slim::Route::kind(&()) } else { slim::Application::kind(&()) };
        let (namespace, name) = (Some(key.namespace().into()), Some(key.name().into()));
        Self { read: true, kind: Some(kind.into()), namespace, name, ..Self::of_site(site, "Deleted", String::new()) }
    }

    /// A watch keeps only this of each row, to tell whether the row has changed.
    fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }
}

pub struct Query {
    pub name: Option<String>,
    pub selector: Option<String>,
    pub group: Option<String>,
    /// `None` stands for the context's namespace.
    pub namespace: Option<String>,
    pub all_namespaces: bool,
}

fn fault(error: kube::Error) -> Fault {
    if status_code(&error) == Some(404) { Fault::missing_crd() } else { error.into() }
}

/// Nothing, for routes that the site does not serve or the user may not list. A tenant has none, and need not ask.
fn unless_hidden<T>(outcome: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match found(outcome) {
        Err(failure) if failure.is(403) => Ok(None),
        outcome => outcome,
    }
}

impl Query {
    /// At least one row, so that no site goes unmentioned. Each page of rows is given to `keep` as it comes.
    /// Also returns what to say if no controller is at work, for `Row::given`.
    pub async fn rows<T>(
        &self,
        site: &Site,
        patience: Duration,
        keep: impl Fn(Vec<Row>) -> io::Result<T>,
    ) -> io::Result<(Vec<T>, Option<String>)> {
        let mut pages = Vec::new();
        let list = async {
            let client = &site.client_within(patience).await?;
            let link = Link::quiet(client, patience);
            let (applications, routes) = tokio::join!(
                self.pages::<slim::Application, T>(site, link, &keep),
                self.pages::<slim::Route, T>(site, link, &keep)
            );
            pages = found(applications)?.ok_or_else(Fault::missing_crd)?;
            pages.extend(unless_hidden(routes)?.into_iter().flatten());
            if pages.is_empty() {
                pages.push(keep(vec![self.absent(site, client)])?);
                return Ok(None);
            }
            Ok(Box::pin(liveness(client)).await.absence())
        };
        let outcome = list.await;
        site.disconnect();
        Ok(match outcome {
            Ok(absence) => (pages, absence),
            Err(fault) => (vec![keep(vec![Row::of_fault(site, fault)])?], None),
        })
    }

    async fn pages<K: Ours, T>(
        &self,
        site: &Site,
        link: Link<'_>,
        keep: &impl Fn(Vec<Row>) -> io::Result<T>,
    ) -> Result<Vec<T>, Failure> {
        let mut pages = Vec::new();
        let collection = Request::new(self.api::<K>(link.client).resource_url());
        let take = |page: &[&RawValue]| {
            let row = |item: &&RawValue| Ok(Row::of_resource::<K>(site, &serde_json::from_str(item.get())?));
            let rows = page.iter().map(row).collect::<Result<Vec<_>, Fault>>()?;
            pages.extend((!rows.is_empty()).then(|| keep(rows)).transpose()?);
            Ok(())
        };
        link.pages(|params| collection.list(params), self.params(), take).await?;
        Ok(pages)
    }

    /// Shows each row when it changes, and all of a site's when it returns. Ends only if `show` fails.
    pub async fn watch(&self, site: &Site, show: &impl Fn(&Row) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let (mut rows, mut shown_fault) = (BTreeMap::<RowKey, u64>::new(), None);
        loop {
            let row = match site.client().await {
                Ok(client) => match self.follow(site, &client, &mut rows, &mut shown_fault, show).await? {
                    Some(fault) => Row::of_fault(site, fault),
                    None => continue,
                },
                Err(fault) => Row::of_fault(site, fault),
            };
            if shown_fault.replace(row.state.clone()).as_ref() != Some(&row.state) {
                show(&row)?;
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Shows changes until the watch fails. kube's watcher gives no sign when it recovers, so the caller starts another.
    /// This also returns, with no fault, when the controller stops or returns, since every row changes then.
    async fn follow(
        &self,
        site: &Site,
        client: &Client,
        rows: &mut BTreeMap<RowKey, u64>,
        shown_fault: &mut Option<String>,
        show: &impl Fn(&Row) -> anyhow::Result<()>,
    ) -> anyhow::Result<Option<Fault>> {
        let link = Link::quiet(client, Duration::MAX);
        // Ask for one object first, so that a site that is down or busy holds no permit of `FIRST_LISTS`.
        let first = |url: &str| Request::new(url).list(&self.params().limit(1));
        match found(link.send(first(self.api::<slim::Application>(client).resource_url())?, |_| Ok(())).await) {
            Ok(Some(())) => {}
            Ok(None) => return Ok(Some(Fault::missing_crd())),
            Err(failure) => return Ok(Some(failure.into())),
        }
        let mut watches = vec![self.changes::<slim::Application>(site, client)];
        match unless_hidden(link.send(first(self.api::<slim::Route>(client).resource_url())?, |_| Ok(())).await) {
            Ok(served) => watches.extend(served.map(|()| self.changes::<slim::Route>(site, client))),
            Err(failure) => return Ok(Some(failure.into())),
        }
        let absence = Box::pin(liveness(client)).await.absence();
        let mut controller_changes = Box::pin(async {
            tokio::time::sleep(LEASE_POLL_INTERVAL).await;
            while liveness(client).await.absence().is_some() == absence.is_some() {
                tokio::time::sleep(LEASE_POLL_INTERVAL).await;
            }
        });
        let mut turn = Some(FIRST_LISTS.acquire().await);
        let mut lists_under_way = watches.len();
        let mut events = futures::stream::select_all(watches);
        let mut listed = BTreeSet::<RowKey>::new();
        loop {
            let (kind, event) = tokio::select! {
                Some(event) = events.next() => event,
                fault = link.until_unreachable() => return Ok(Some(fault)),
                () = &mut controller_changes => return Ok(None),
            };
            match event {
                Ok(Seen::Listing) => listed.retain(|(other, _)| *other != kind),
                Ok(Seen::Applied(key, row)) => {
                    let row = row.given(absence.as_deref());
                    listed.insert((kind, key.clone()));
                    if rows.insert((kind, key), row.digest()) != Some(row.digest()) || shown_fault.is_some() {
                        show(&row)?;
                    }
                }
                Ok(Seen::Listed) => {
                    lists_under_way = lists_under_way.saturating_sub(1);
                    if lists_under_way == 0 {
                        *shown_fault = None;
                        turn.take();
                        if rows.is_empty() {
                            show(&self.absent(site, client))?;
                        }
                    }
                    let mut gone = rows.extract_if(.., |key, _| key.0 == kind && !listed.contains(key));
                    gone.try_for_each(|(key, _)| show(&Row::deleted(site, &key)))?;
                }
                Ok(Seen::Deleted(key)) => {
                    let key = (kind, key);
                    listed.remove(&key);
                    if rows.remove(&key).is_some() {
                        show(&Row::deleted(site, &key))?;
                    }
                }
                // The server has let our place in the stream expire, and a new list follows.
                Err(watcher::Error::WatchError(_)) => {}
                Err(error) => return Ok(Some(cluster::client_error(error).map_or_else(Fault::Unreachable, fault))),
            }
        }
    }

    fn changes<'a, K: Ours>(
        &self,
        site: &'a Site,
        client: &Client,
    ) -> LocalBoxStream<'a, (model::Kind, watcher::Result<Seen>)> {
        let config =
            watcher::Config { label_selector: self.labels(), field_selector: self.fields(), ..Default::default() };
        let seen = move |event: Event<K>| match event {
            Event::Init => Seen::Listing,
            Event::InitDone => Seen::Listed,
            Event::InitApply(it) | Event::Apply(it) => {
                Seen::Applied(slim::key(&it), Row::of_resource(site, &it).into())
            }
            Event::Delete(object) => Seen::Deleted(slim::key(&object)),
        };
        cluster::events(self.api::<K>(client), config).map(move |event| (K::KIND, event.map(seen))).boxed_local()
    }

    fn absent(&self, site: &Site, client: &Client) -> Row {
        let namespace = self.searched_namespace(client);
        let message = match namespace {
            Some(namespace) => {
                format!("Nothing matches in namespace {namespace}. Give another with -n, or -A for all.")
            }
            None => "Nothing matches in any namespace.".into(),
        };
        let (namespace, name) = (namespace.map(String::from), self.name.clone());
        Row { read: true, namespace, name, ..Row::of_site(site, "Absent", message) }
    }

    /// Nothing stands for every namespace.
    fn searched_namespace<'a>(&'a self, client: &'a Client) -> Option<&'a str> {
        let is_everywhere = self.all_namespaces || self.group.is_some() && self.namespace.is_none();
        (!is_everywhere).then(|| self.namespace.as_deref().unwrap_or(client.default_namespace()))
    }

    fn api<K: Ours>(&self, client: &Client) -> Api<K> {
        match self.searched_namespace(client) {
            Some(namespace) => Api::namespaced(client.clone(), namespace),
            None => Api::all(client.clone()),
        }
    }

    fn params(&self) -> ListParams {
        ListParams { label_selector: self.labels(), field_selector: self.fields(), ..ListParams::default() }
    }

    fn labels(&self) -> Option<String> {
        let group = self.group.as_ref().map(|group| format!("{GROUP_LABEL}={group}"));
        Some(joined(self.selector.iter().chain(&group), ",")).filter(|labels| !labels.is_empty())
    }

    fn fields(&self) -> Option<String> {
        self.name.as_ref().map(|name| format!("metadata.name={name}"))
    }
}

//! The three requests that following a kind takes: a page of its list, a watch, and the cluster's present version.

use std::time::{Duration, Instant};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::{
    Api, Client,
    api::{ListParams, WatchEvent, WatchParams},
    core::Request,
    runtime::watcher::Config,
};
use serde::de::{DeserializeOwned, IgnoredAny};
use tracing::warn;

use super::{
    RETRY, SILENCE,
    reply::{Failure, Reply},
};
use crate::cluster::client;

const PAGE_SIZE: u32 = 250;
/// The API server gives up on a list by itself after this long.
const SLOWEST_LIST: Duration = Duration::from_secs(60);

/// After a timeout, the next try waits longer: the server may be slow rather than gone.
pub fn more_patience(patience: Duration) -> Duration {
    (patience * 5 / 2).min(SLOWEST_LIST)
}

#[derive(Clone)]
pub struct Source {
    client: Client,
    path: String,
    selectors: ListParams,
}

impl Source {
    pub fn new<K: kube::Resource>(api: Api<K>, config: Config) -> Self {
        let Config { label_selector, field_selector, .. } = config;
        let selectors = ListParams { label_selector, field_selector, ..ListParams::default() };
        Self { path: api.resource_url().into(), client: api.into_client(), selectors }
    }

    pub async fn page(&self, token: Option<String>, patience: Duration) -> Result<Page, Failure> {
        let params = ListParams { continue_token: token, limit: Some(PAGE_SIZE), ..self.selectors.clone() };
        let request = Request::new(&self.path).list(&params).map_err(kube::Error::BuildRequest)?;
        Page::open(Reply::to(&self.client, request, patience).await?).await
    }

    /// The server ends it after `length`.
    pub async fn watch(&self, version: &str, length: Duration) -> Result<Watch, Failure> {
        let ListParams { label_selector, field_selector, .. } = self.selectors.clone();
        let params = WatchParams { label_selector, field_selector, ..WatchParams::default() };
        let request = Request::new(&self.path).watch(&params.timeout(length.as_secs() as u32), version);
        let ends = Instant::now() + length;
        let reply = Reply::to(&self.client, request.map_err(kube::Error::BuildRequest)?, SILENCE).await?;
        Ok(Watch { reply, ends, waiting_since: None, was_silent: true })
    }

    /// What a list would be as of now, if that is a number. It keeps trying until the server answers.
    pub async fn present_version(self) -> Option<u64> {
        let (mut patience, mut has_warned) = (SILENCE, false);
        loop {
            let failure = match self.read_version(patience).await {
                Ok(version) => return version?.parse().ok(),
                Err(failure) => failure,
            };
            if !std::mem::replace(&mut has_warned, true) {
                warn!("cannot list {}, and will keep trying: {}", self.path, client::describe(&failure.error));
            }
            if failure.is_timeout() {
                patience = more_patience(patience);
            }
            tokio::time::sleep(failure.retry_after.max(RETRY)).await;
        }
    }

    async fn read_version(&self, patience: Duration) -> Result<Option<String>, Failure> {
        let request = Request::new(&self.path).list_metadata(&self.selectors.clone().limit(1));
        let reply = Reply::to(&self.client, request.map_err(kube::Error::BuildRequest)?, patience).await?;
        let mut page = Page::open(reply).await?;
        while page.next::<IgnoredAny>().await?.is_some() {}
        Ok(page.metadata.resource_version)
    }
}

/// One page of a list, an item at a time.
pub struct Page {
    reply: Reply,
    is_among_items: bool,
    /// Known once `next` has returned none: custom resources have it after their items.
    pub metadata: ListMeta,
}

impl Page {
    async fn open(mut reply: Reply) -> Result<Self, Failure> {
        reply.require(b'{').await?;
        Ok(Self { reply, is_among_items: false, metadata: ListMeta::default() })
    }

    pub async fn next<K: DeserializeOwned>(&mut self) -> Result<Option<K>, Failure> {
        loop {
            self.reply.skip(b',').await?;
            if self.is_among_items {
                if !self.reply.skip(b']').await? {
                    return self.reply.value().await.map(Some);
                }
                self.is_among_items = false;
            } else if self.reply.skip(b'}').await? {
                return self.reply.finish().await.map(|()| None);
            } else {
                let field: String = self.reply.value().await?;
                self.reply.require(b':').await?;
                match field.as_str() {
                    "items" if self.reply.skip(b'[').await? => self.is_among_items = true,
                    "metadata" => self.metadata = self.reply.value().await?,
                    _ => drop(self.reply.value::<IgnoredAny>().await?),
                }
            }
        }
    }
}

pub struct Watch {
    reply: Reply,
    /// When the server is to end it.
    pub ends: Instant,
    /// Since when the next object has been asked for in vain.
    pub waiting_since: Option<Instant>,
    /// No object has come at all.
    pub was_silent: bool,
}

impl Watch {
    /// Safe to cancel.
    pub async fn next<K: DeserializeOwned>(&mut self) -> Result<Option<WatchEvent<K>>, Failure> {
        self.waiting_since.get_or_insert_with(Instant::now);
        let event = self.reply.line().await?;
        if !matches!(event, None | Some(WatchEvent::Bookmark(_))) {
            (self.waiting_since, self.was_silent) = (None, false);
        }
        Ok(event)
    }
}

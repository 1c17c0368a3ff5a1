//! Keeps one good certificate in a Secret that all controller pods share, in the API server's `caBundle`, and in use.

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use futures::{FutureExt, StreamExt, stream};
use k8s_openapi::{
    ByteString,
    api::{admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Secret},
};
use kube::{
    Api, Client, Resource,
    api::{ObjectMeta, Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use rustls::pki_types::UnixTime;
use serde_json::json;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Webhook, certificate::Certificate};
use crate::{api, go_ahead::Signer, text::excerpt};

/// Finds a coming expiry, and whatever the watches missed.
const CHECK_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// API servers learn of a new `caBundle` through a watch of their own.
const TRUST_DELAY: Duration = Duration::from_secs(2);
const PUBLIC: &str = "tls.crt";
const KEY: &str = "tls.key";

pub struct Renewal {
    configurations: Api<MutatingWebhookConfiguration>,
    configuration: String,
    secrets: Api<Secret>,
    secret: String,
    webhook: Arc<Webhook>,
    served: Option<Certificate>,
}

impl Renewal {
    pub fn new(client: Client, configuration: String, namespace: &str, webhook: Arc<Webhook>) -> Self {
        Self {
            configurations: Api::all(client.clone()),
            secrets: Api::namespaced(client, namespace),
            secret: format!("{configuration}-webhook"),
            configuration,
            webhook,
            served: None,
        }
    }

    pub async fn run(mut self) {
        let named = |name: &str| watcher::Config::default().fields(&format!("metadata.name={name}")).timeout(55);
        let mut changes = pin!(stream::select(
            watcher(self.configurations.clone(), named(&self.configuration)).default_backoff().map(drop),
            watcher(self.secrets.clone(), named(&self.secret)).default_backoff().map(drop),
        ));
        let mut last_fault = None;
        loop {
            let fault = self.renew().await.err().map(|error| excerpt(&format!("{error:#}"), 600));
            if let Some(fault) = fault.as_ref().filter(|_| fault != last_fault) {
                warn!("cannot keep the webhook's certificate, and will keep trying: {fault}");
            }
            last_fault = fault;
            sleep(RETRY_DELAY).await;
            if last_fault.is_none() {
                let _ = timeout(CHECK_INTERVAL, changes.next()).await;
            }
            while let Some(Some(())) = changes.next().now_or_never() {}
        }
    }

    /// In this order no call meets a certificate that is not trusted yet. Pods that race end on the Secret's last.
    async fn renew(&mut self) -> anyhow::Result<()> {
        let configuration = self.configurations.get(&self.configuration).await.map_err(refusal)?;
        let certificate = self.stored_or_new(&configuration).await?;
        self.have_trusted(&certificate, &configuration).await?;
        if self.served.as_ref() != Some(&certificate) {
            if self.served.is_some() {
                sleep(TRUST_DELAY).await;
            }
            self.webhook.signer.send_replace(Signer::derived_from(&certificate.key).map(Arc::new));
            *self.webhook.tls.lock() = Some(certificate.server_config()?.into());
            self.served = Some(certificate);
            info!(secret = self.secret, "the webhook serves the Secret's certificate");
        }
        Ok(())
    }

    async fn stored_or_new(&self, configuration: &MutatingWebhookConfiguration) -> anyhow::Result<Certificate> {
        let host = host(configuration).context("the MutatingWebhookConfiguration names no service or URL")?;
        let data = self.secrets.get_opt(&self.secret).await.map_err(refusal)?.and_then(|secret| secret.data);
        let field = |name| String::from_utf8(data.as_ref()?.get(name)?.0.clone()).ok();
        let stored = field(PUBLIC).zip(field(KEY)).map(|(public, key)| Certificate { public, key });
        let cause = match stored.context("there is none").and_then(|it| it.check(&host, UnixTime::now()).map(|()| it)) {
            Ok(stored) => return Ok(stored),
            Err(cause) => excerpt(&cause.to_string(), 300),
        };

        let certificate = Certificate::issue(&host, UnixTime::now())?;
        let fields = [(PUBLIC, &certificate.public), (KEY, &certificate.key)];
        let secret = Secret {
            // The owner takes the Secret with it when the chart is uninstalled.
            metadata: ObjectMeta {
                name: Some(self.secret.clone()),
                owner_references: configuration.owner_ref(&()).map(|owner| vec![owner]),
                ..ObjectMeta::default()
            },
            data: Some(BTreeMap::from(fields.map(|(name, pem)| (name.into(), ByteString(pem.clone().into()))))),
            ..Secret::default()
        };
        let params = PatchParams::apply(api::PROGRAM).force();
        self.secrets.patch(&self.secret, &params, &Patch::Apply(secret)).await.map_err(refusal)?;
        info!(secret = self.secret, cause, "made a certificate for the webhook");
        Ok(certificate)
    }

    async fn have_trusted(
        &self,
        certificate: &Certificate,
        configuration: &MutatingWebhookConfiguration,
    ) -> anyhow::Result<()> {
        let changed = configuration.webhooks.iter().flatten().filter_map(|webhook| {
            let bundle = certificate.added_to(webhook.client_config.ca_bundle.as_ref().map_or(&[], |it| &it.0))?;
            Some(json!({"name": webhook.name, "clientConfig": {"caBundle": ByteString(bundle.into())}}))
        });
        let webhooks: Vec<_> = changed.collect();
        if !webhooks.is_empty() {
            let params = PatchParams { field_manager: Some(api::PROGRAM.into()), ..PatchParams::default() };
            let patch = Patch::Strategic(json!({"webhooks": webhooks}));
            self.configurations.patch(&self.configuration, &params, &patch).await.map_err(refusal)?;
        }
        Ok(())
    }
}

/// The name that the API server expects in the certificate.
fn host(configuration: &MutatingWebhookConfiguration) -> Option<String> {
    let target = &configuration.webhooks.as_ref()?.first()?.client_config;
    match &target.service {
        Some(service) => Some(format!("{}.{}.svc", service.name, service.namespace)),
        None => Some(target.url.as_ref()?.parse::<http::Uri>().ok()?.host()?.trim_matches(['[', ']']).into()),
    }
}

fn refusal(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if matches!(status.code, 403 | 404) => {
            anyhow!("{}; apply the chart or config/default again", status.message)
        }
        kube::Error::Api(status) => anyhow!("{}", status.message),
        error => anyhow!(crate::text::root_cause(&error)),
    }
}

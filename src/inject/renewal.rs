//! Keeps one good certificate in a Secret that all controller pods share, in the API server's `caBundle`, and in use.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Context;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, Resource, ResourceExt,
    api::{ObjectMeta, Patch, PatchParams},
};
use rustls::pki_types::UnixTime;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{
    CHECK_INTERVAL, RETRY_DELAY, Webhook,
    certificate::Certificate,
    configurations::{self, Configuration, Configurations, Failure},
};
use crate::{api, cluster::client, go_ahead::Signer, text::excerpt};

/// API servers learn of a new `caBundle` through a watch of their own.
const TRUST_DELAY: Duration = Duration::from_secs(2);
const PUBLIC: &str = "tls.crt";
const KEY: &str = "tls.key";

pub struct Renewal {
    pub api: Configurations,
    pub labelled: String,
    pub selected: Option<String>,
    pub secrets: Api<Secret>,
    pub secret: String,
    pub webhook: Arc<Webhook>,
}

impl Renewal {
    /// Never ends.
    pub async fn run(self, mut changes: watch::Receiver<()>) {
        let (mut served, mut last_fault) = (None, None);
        loop {
            changes.mark_unchanged();
            let outcome = self.renew(&mut served).await;
            let has_failed = outcome.is_err();
            let fault = outcome.err().and_then(Failure::in_words);
            if let Some(fault) = fault.as_ref().filter(|_| fault != last_fault) {
                warn!("cannot keep the webhook's certificate, and will keep trying: {fault}");
            }
            last_fault = fault;
            sleep(RETRY_DELAY).await;
            if !has_failed {
                let _ = timeout(CHECK_INTERVAL, changes.changed()).await;
            }
        }
    }

    /// In this order no call meets a certificate that is not trusted yet.
    async fn renew(&self, served: &mut Option<Certificate>) -> Result<(), Failure> {
        let labelled = self.api.0.get(&self.labelled).await?;
        let certificate = self.stored_or_new(&labelled).await?;
        self.have_trusted(&certificate, &labelled).await?;
        if served.as_ref() != Some(&certificate) {
            if served.is_some() {
                sleep(TRUST_DELAY).await;
            }
            self.webhook.signer.send_replace(Signer::derived_from(&certificate.key).map(Arc::new));
            *self.webhook.tls.lock() = Some(certificate.server_config()?.into());
            *served = Some(certificate);
            info!(secret = self.secret, "the webhook serves the Secret's certificate");
        }
        Ok(())
    }

    async fn stored_or_new(&self, labelled: &Configuration) -> Result<Certificate, Failure> {
        let host = host(labelled).context("the MutatingWebhookConfiguration names no service or URL")?;
        let secret = self.secrets.get_opt(&self.secret).await?;
        let field = |name| String::from_utf8(secret.as_ref()?.data.as_ref()?.get(name)?.0.clone()).ok();
        let stored = field(PUBLIC).zip(field(KEY)).map(|(public, key)| Certificate { public, key });
        let cause = match stored.context("there is none").and_then(|it| it.check(&host, UnixTime::now()).map(|()| it)) {
            Ok(stored) => return Ok(stored),
            Err(cause) => excerpt(&cause.to_string(), 300),
        };
        let certificate = Certificate::issue(&host, UnixTime::now()).context("cannot make a certificate")?;
        self.store(&certificate, secret.as_ref(), labelled).await?;
        info!(secret = self.secret, cause, "made a certificate for the webhook");
        Ok(certificate)
    }

    /// Of several pods that try at once, one succeeds and the others get a conflict. A second new certificate would
    /// push the one that is still served out of the `caBundle`.
    async fn store(&self, new: &Certificate, before: Option<&Secret>, owner: &Configuration) -> kube::Result<()> {
        let fields = [(PUBLIC, &new.public), (KEY, &new.key)];
        let secret = Secret {
            metadata: ObjectMeta {
                name: Some(self.secret.clone()),
                resource_version: before.and_then(ResourceExt::resource_version),
                // The owner takes the Secret with it when the chart is uninstalled.
                owner_references: owner.owner_ref(&()).map(|owner| vec![owner]),
                ..ObjectMeta::default()
            },
            data: Some(BTreeMap::from(fields.map(|(name, pem)| (name.into(), ByteString(pem.clone().into()))))),
            ..Secret::default()
        };
        let params = match before {
            Some(_) => PatchParams::apply(api::PROGRAM).force(),
            // RBAC can hold an apply to one name, but not a create. Applies conflict only between different managers.
            None => PatchParams::apply(&format!("{}-{}", api::PROGRAM, super::fingerprint(&new.public))),
        };
        self.secrets.patch(&self.secret, &params, &Patch::Apply(secret)).await.map(drop)
    }

    async fn have_trusted(&self, certificate: &Certificate, labelled: &Configuration) -> kube::Result<()> {
        let before = configurations::ca_bundle(labelled).cloned().unwrap_or_default();
        let bundle = certificate.added_to(&before.0).map_or(before, |bundle| ByteString(bundle.into()));
        self.api.set_ca_bundle(labelled, &bundle).await?;
        let Some(name) = &self.selected else { return Ok(()) };
        let selected = async { self.api.set_ca_bundle(&self.api.0.get(name).await?, &bundle).await };
        match selected.await {
            // The applications' status reports these, and the controller must turn ready to say so.
            Err(error) if matches!(client::status_code(&error), Some(400 | 403 | 404 | 422)) => Ok(()),
            outcome => outcome,
        }
    }
}

/// The name that the API server expects in the certificate.
fn host(configuration: &Configuration) -> Option<String> {
    let target = &configurations::entries(configuration).first()?.client_config;
    match &target.service {
        Some(service) => Some(format!("{}.{}.svc", service.name, service.namespace)),
        None => Some(target.url.as_ref()?.parse::<http::Uri>().ok()?.host()?.trim_matches(['[', ']']).into()),
    }
}

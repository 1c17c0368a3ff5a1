//! What a staged `apply` of other kinds does to a site's applications, whether or not they are in the input.
//!
//! A namespace's label can take all of an application's pods, and an mwan3 policy can empty its routing table. No
//! generation tells when that has shown, so the applications are watched for as long as it can take.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{Visit, fault::Fault, health::Health, kind::Kind, link::Link};
use crate::{cluster::slim, model::Key};

const POLL: Duration = Duration::from_secs(1);

/// How long after a write to an object of this kind an application's status may still change.
pub fn delay(group: &str, kind: &str) -> Duration {
    let ours = Kind::application().gvk;
    Duration::from_secs(match (group, kind) {
        ("", "Namespace" | "Node" | "Pod") | ("apps", "Deployment") => 2,
        // Upstream's manager writes it to the CNF, and the controller reads the routes every few seconds.
        _ if group == ours.group && kind != ours.kind => 8,
        _ => 0,
    })
}

/// Of the applications that the user may list, and that are staying.
pub async fn health(visit: &Visit<'_>) -> Result<BTreeMap<Key, Health>, Fault> {
    let read = async |link: Link<'_>| {
        let (kind, mut all) = (Kind::application(), BTreeMap::new());
        let mut add = |object: slim::Application| {
            let status = object.status().filter(|_| object.metadata.deletion_timestamp.is_none());
            all.extend(status.map(|status| (slim::key(&object), Health::of(status))));
            Ok(())
        };
        if !link.each_if_allowed(&kind.path(None), &mut add).await? {
            link.each_if_allowed(&kind.path(Some(link.client.default_namespace())), &mut add).await?;
        }
        Ok(all)
    };
    visit.persist(read).await
}

/// Fails as soon as an application has lost what it had `before`.
pub async fn watch(visit: &Visit<'_>, before: &BTreeMap<Key, Health>, delay: Duration) -> Result<(), Fault> {
    let start = Instant::now();
    while start.elapsed() < delay && before.values().any(|health| health.has_something_to_lose()) {
        tokio::time::sleep(POLL).await;
        for (key, now) in health(visit).await? {
            let outcome = before.get(&key).map_or(Ok(()), |before| before.is_not_lost_in(&now));
            outcome.map_err(|fault| fault.about(format!("SdewanApplication {key}")))?;
        }
    }
    Ok(())
}

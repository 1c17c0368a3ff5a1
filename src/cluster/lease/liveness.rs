//! What the Lease tells a command about the controller: its `renewTime`, against the API server's `Date`.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::{
    api::coordination::v1::Lease,
    jiff::{SignedDuration, Timestamp},
};
use kube::{
    Api, Client, CustomResourceExt, Resource, ResourceExt,
    api::{ObjectList, PostParams},
};
use tokio::time::sleep;
use tracing::{debug, warn};

use super::{
    BLIND, SEAL, SLOWEST_READ, SLOWEST_WRITE, UNELECTED, dated, duration, get, holder, seal, timing::RENEW_EVERY,
    within,
};
use crate::{
    api::{PROGRAM, SdewanApplication},
    cluster::{client, crd::Crd},
    text::excerpt,
};

const USUAL_NAMESPACE: &str = "sdewan-system";
/// A renewal may seem to lie this far in the future, since API servers' clocks differ a little.
const CLOCK_SLACK: SignedDuration = SignedDuration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub enum Liveness {
    /// With the Lease's namespace.
    AtWork {
        namespace: String,
    },
    /// One holds the Lease, and says why it cannot keep status true.
    Blind {
        cause: String,
    },
    Stopped {
        since: Timestamp,
    },
    /// There is no Lease, no right to read one, or a controller that runs without election.
    Unknown,
}

impl Liveness {
    /// What to say, if status cannot be believed.
    pub fn absence(&self) -> Option<String> {
        match self {
            Self::AtWork { .. } | Self::Unknown => None,
            Self::Blind { cause } => Some(cause.clone()),
            Self::Stopped { since } => Some(format!(
                "There has been no controller at work since {since:.0}, so the rules follow no pod and what is steered \
                 cannot be known. Check the controller's pods and their log."
            )),
        }
    }
}

fn renewed_at(lease: &Lease) -> Option<Timestamp> {
    Some(lease.spec.as_ref()?.renew_time.as_ref()?.0)
}

fn is_held(lease: &Lease, now: Timestamp) -> bool {
    let longest = SignedDuration::try_from(duration(lease)).unwrap_or_default();
    let is_recent = |time| (-CLOCK_SLACK..=longest).contains(&now.duration_since(time));
    holder(lease).is_some() && renewed_at(lease).is_some_and(is_recent)
}

pub async fn liveness(client: &Client) -> Liveness {
    let Ok(leases) = look(client, client.default_namespace()).await else { return Liveness::Unknown };
    if let Some((lease, _)) = leases.iter().find(|(lease, now)| is_held(lease, *now)) {
        return match lease.annotations().get(BLIND) {
            Some(cause) => Liveness::Blind { cause: excerpt(cause, 400) },
            None => Liveness::AtWork { namespace: lease.namespace().unwrap_or_default() },
        };
    }
    if leases.iter().any(|(lease, _)| lease.annotations().contains_key(UNELECTED)) {
        return Liveness::Unknown;
    }
    let last_renewal = leases.iter().filter_map(|(lease, _)| renewed_at(lease)).max();
    last_renewal.map_or(Liveness::Unknown, |since| Liveness::Stopped { since })
}

/// The namespace of a Lease whose holder is at work, or may be. It waits for each Lease to be renewed or to expire.
pub async fn live_leader(client: &Client) -> kube::Result<Option<String>> {
    for (first, _) in look(client, client.default_namespace()).await?.iter().filter(|it| holder(&it.0).is_some()) {
        let namespace = first.namespace().unwrap_or_default();
        // A leader works on while admission webhooks delay or refuse its renewals. They do the same to a dry run of one.
        let dry_run = replace(client, first, &PostParams { dry_run: true, ..PostParams::default() }).await;
        if dry_run.is_err_and(|error| !matches!(client::status_code(&error), Some(403 | 404 | 409))) {
            return Ok(Some(namespace));
        }
        loop {
            sleep(RENEW_EVERY + Duration::from_millis(500)).await;
            match within(SLOWEST_READ, get(client, &namespace)).await? {
                (Some(lease), _) if holder(&lease).is_some() && lease.spec != first.spec => return Ok(Some(namespace)),
                (Some(lease), now) if is_held(&lease, now) => {}
                _ => break,
            }
        }
    }
    Ok(None)
}

/// Marks the Leases that are left from elected controllers, so that they are not taken for a controller that died.
pub async fn declare_unelected(client: &Client, namespace: &str) {
    let mark = async || {
        for (mut lease, _) in look(client, namespace).await? {
            if lease.annotations_mut().insert(UNELECTED.into(), "true".into()).is_none() {
                replace(client, &lease, &PostParams::default()).await?;
            }
        }
        Ok(())
    };
    let retries = backon::ConstantBuilder::new().with_max_times(5);
    let is_forbidden = |error: &kube::Error| client::status_code(error) == Some(403);
    match backon::Retryable::retry(mark, retries).when(|error| !is_forbidden(error)).await {
        Ok(()) => {}
        Err(error) if is_forbidden(&error) => debug!("no right to mark a Lease, should one be left from before"),
        Err(error) => warn!(
            "cannot mark the Lease {PROGRAM} as unused ({}); if commands say that no controller is at work, delete it",
            client::describe(&error)
        ),
    }
}

async fn replace(client: &Client, lease: &Lease, params: &PostParams) -> kube::Result<Lease> {
    let api = Api::namespaced(client.clone(), &lease.namespace().unwrap_or_default());
    within(SLOWEST_WRITE, api.replace(PROGRAM, params, lease)).await
}

/// Our Leases, each with the API server's time. They are the sealed ones and the usual namespace's; or, if there is
/// none of those, the one in `home`, since the user may be unable to check its seal.
async fn look(client: &Client, home: &str) -> kube::Result<Vec<(Lease, Timestamp)>> {
    let mut leases = within(SLOWEST_READ, readable(client, home)).await?;
    let is_in = |lease: &Lease, namespace: &str| lease.metadata.namespace.as_deref() == Some(namespace);
    if leases.iter().all(|(lease, _)| is_in(lease, USUAL_NAMESPACE)) {
        return Ok(leases);
    }
    let crds = Api::<Crd>::all(client.clone());
    let crd_uid = match within(SLOWEST_READ, crds.get(SdewanApplication::crd_name())).await {
        Err(error) if matches!(client::status_code(&error), Some(403 | 404)) => None,
        crd => crd?.uid(),
    };
    let is_ours = |lease: &Lease| {
        let expected = crd_uid.as_ref().map(|uid| seal(uid, &lease.namespace().unwrap_or_default()));
        is_in(lease, USUAL_NAMESPACE) || expected.is_some_and(|seal| lease.annotations().get(SEAL) == Some(&seal))
    };
    let has_ours = leases.iter().any(|(lease, _)| is_ours(lease));
    leases.retain(|(lease, _)| if has_ours { is_ours(lease) } else { is_in(lease, home) });
    Ok(leases)
}

/// In every namespace. Without that right, in `home` and the usual one; it fails if neither can be read.
async fn readable(client: &Client, home: &str) -> kube::Result<Vec<(Lease, Timestamp)>> {
    let everywhere = format!("{}?fieldSelector=metadata.name%3D{PROGRAM}", Lease::url_path(&(), None));
    let refusal = match dated::<ObjectList<Lease>>(client, everywhere).await {
        Ok((list, now)) => return Ok(list.into_iter().flatten().map(|lease| (lease, now)).collect()),
        Err(error) if client::status_code(&error) == Some(403) => error,
        Err(error) => return Err(error),
    };
    let mut readable: Option<Vec<_>> = None;
    for namespace in BTreeSet::from([home, USUAL_NAMESPACE]) {
        match get(client, namespace).await {
            Err(error) if client::status_code(&error) == Some(403) => {}
            Err(error) => return Err(error),
            Ok((lease, now)) => readable.get_or_insert_default().extend(lease.map(|lease| (lease, now))),
        }
    }
    readable.ok_or(refusal)
}

//! What the Lease tells a command about the controller. The caller's own clock is never asked for the time of day.

use std::time::{Duration, Instant};

use futures::future::join_all;
use http::header::DATE;
use http_body_util::BodyExt;
use k8s_openapi::{
    api::coordination::v1::Lease,
    jiff::{SignedDuration, Timestamp, fmt::rfc2822},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, ObjectList, PostParams},
    core::{Request, Status, params::GetParams},
};
use serde::de::DeserializeOwned;
use tokio::time::sleep;
use tracing::{debug, warn};

use super::{SLOWEST_READ, SLOWEST_WRITE, UNELECTED, duration, holder, timing::RENEW_EVERY, within};
use crate::{api::PROGRAM, cluster::client};

const USUAL_NAMESPACE: &str = "sdewan-system";
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// How long to watch for a renewal when the Lease's two times disagree.
const SECOND_LOOK: Duration = Duration::from_secs(6);
/// `Date` and the API server's own stamps are in whole seconds.
const ROUNDING: SignedDuration = SignedDuration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub enum Liveness {
    /// With the Lease's namespace.
    AtWork {
        namespace: String,
    },
    Stopped {
        since: Timestamp,
    },
    /// There is no Lease, no right to read one, or a controller that runs without election.
    Unknown,
}

impl Liveness {
    /// What to say, if no controller is at work.
    pub fn absence(&self) -> Option<String> {
        let Self::Stopped { since } = self else { return None };
        Some(format!(
            "There has been no controller at work since {since:.0}, so the rules follow no pod and what is steered \
             cannot be known. Check the controller's pods and their log."
        ))
    }
}

/// A Lease, with the API server's time when it was read.
struct Sighting {
    lease: Lease,
    now: Option<Timestamp>,
}

impl Sighting {
    /// By the leader's clock, and by the API server's.
    fn renewal_times(&self) -> [Option<Timestamp>; 2] {
        let own = self.lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref()).map(|time| time.0);
        let renewers = self.lease.managed_fields().iter().filter(|manager| {
            manager.fields_v1.as_ref().is_some_and(|fields| fields.0.pointer("/f:spec/f:renewTime").is_some())
        });
        [own, renewers.filter_map(|manager| Some(manager.time.as_ref()?.0)).max()]
    }

    /// None if the clocks disagree, so that only a second look can tell.
    fn is_being_renewed(&self) -> Option<bool> {
        if holder(&self.lease).is_none() {
            return Some(false);
        }
        let (now, longest) = (self.now?, SignedDuration::try_from(duration(&self.lease)).ok()?);
        let is_recent = |time: Timestamp| (-ROUNDING..=longest).contains(&now.duration_since(time));
        match self.renewal_times().map(|time| time.map(is_recent)) {
            [Some(true), Some(true) | None] => Some(true),
            [Some(false) | None, Some(false)] => Some(false),
            _ => None,
        }
    }

    fn was_renewed_since(&self, earlier: &[Sighting]) -> bool {
        holder(&self.lease).is_some() && earlier.iter().all(|earlier| earlier.lease.spec != self.lease.spec)
    }

    fn at_work(&self) -> Liveness {
        Liveness::AtWork { namespace: self.lease.namespace().unwrap_or_default() }
    }
}

pub async fn liveness(client: &Client) -> Liveness {
    let Ok(first) = look(client).await else { return Liveness::Unknown };
    if let Some(live) = first.iter().find(|it| it.is_being_renewed() == Some(true)) {
        return live.at_work();
    }
    let start = Instant::now();
    while first.iter().any(|it| it.is_being_renewed().is_none()) && start.elapsed() < SECOND_LOOK {
        sleep(LOOK_EVERY).await;
        let Ok(again) = look(client).await else { return Liveness::Unknown };
        if let Some(live) = again.iter().find(|it| it.was_renewed_since(&first)) {
            return live.at_work();
        }
    }
    if first.iter().any(|it| it.lease.annotations().contains_key(UNELECTED)) {
        return Liveness::Unknown;
    }
    let last_renewal = first.iter().filter_map(|it| it.renewal_times().into_iter().flatten().min()).max();
    last_renewal.map_or(Liveness::Unknown, |since| Liveness::Stopped { since })
}

/// The namespace of a Lease whose holder is at work, or may be. It takes a few seconds and goes by no clock.
pub async fn live_leader(client: &Client) -> kube::Result<Option<String>> {
    let first = look(client).await?;
    if first.is_empty() {
        return Ok(None);
    }
    let renewed = async || {
        kube::Result::<_>::Ok(
            look(client).await?.into_iter().find(|it| it.was_renewed_since(&first)).map(|it| it.lease),
        )
    };
    sleep(RENEW_EVERY + LOOK_EVERY).await;
    if let Some(lease) = renewed().await? {
        return Ok(lease.namespace());
    }
    // A leader has sent a renewal by now, and a dry run of one waits for the same admission webhooks.
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    for Sighting { lease, .. } in first.iter().filter(|it| holder(&it.lease).is_some()) {
        let api = api_of(client, lease);
        match within(SLOWEST_WRITE, api.replace(PROGRAM, &dry_run, lease)).await.map_err(|it| client::status_code(&it))
        {
            Ok(_) | Err(Some(404 | 409)) => {}
            Err(Some(403)) => sleep(duration(lease)).await,
            // No renewal can go through, and a leader works on without one.
            Err(_) => return Ok(lease.namespace()),
        }
    }
    sleep(RENEW_EVERY).await;
    Ok(renewed().await?.and_then(|lease| lease.namespace()))
}

/// Marks the Leases that are left from elected controllers, so that they are not taken for a controller that died.
pub async fn declare_unelected(client: &Client, namespace: &str) {
    let mark = async || {
        let unmarked = look_in(client, namespace).await?.into_iter().map(|it| it.lease);
        for mut lease in unmarked.filter(|lease| !lease.annotations().contains_key(UNELECTED)) {
            lease.annotations_mut().insert(UNELECTED.into(), "true".into());
            within(SLOWEST_WRITE, api_of(client, &lease).replace(PROGRAM, &PostParams::default(), &lease)).await?;
        }
        Ok(())
    };
    let retries = backon::ConstantBuilder::new().with_delay(LOOK_EVERY).with_max_times(5);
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

fn api_of(client: &Client, lease: &Lease) -> Api<Lease> {
    Api::namespaced(client.clone(), &lease.namespace().unwrap_or_default())
}

async fn look(client: &Client) -> kube::Result<Vec<Sighting>> {
    look_in(client, client.default_namespace()).await
}

/// In every namespace. Without that right, in this one and the usual one; it fails if neither can be read.
async fn look_in(client: &Client, namespace: &str) -> kube::Result<Vec<Sighting>> {
    let ours = ListParams::default().fields(&format!("metadata.name={PROGRAM}"));
    let everywhere = Request::new(Lease::url_path(&(), None)).list(&ours).map_err(kube::Error::BuildRequest)?;
    let refusal = match dated::<ObjectList<Lease>>(client, everywhere).await {
        Ok((list, now)) => return Ok(list.items.into_iter().map(|lease| Sighting { lease, now }).collect()),
        Err(error) if client::status_code(&error) == Some(403) => error,
        Err(error) => return Err(error),
    };
    let get = async |namespace| {
        let request = Request::new(Lease::url_path(&(), Some(namespace))).get(PROGRAM, &GetParams::default());
        dated(client, request.map_err(kube::Error::BuildRequest)?).await.map(|(lease, now)| Sighting { lease, now })
    };
    let namespaces = std::collections::BTreeSet::from([namespace, USUAL_NAMESPACE]);
    let mut readable: Option<Vec<_>> = None;
    for found in join_all(namespaces.into_iter().map(get)).await {
        match found {
            Err(error) if client::status_code(&error) == Some(403) => {}
            Err(error) if client::status_code(&error) != Some(404) => return Err(error),
            found => readable.get_or_insert_default().extend(found.ok()),
        }
    }
    readable.ok_or(refusal)
}

/// A reply with its `Date`, which kube's own request methods drop.
async fn dated<T: DeserializeOwned>(
    client: &Client,
    request: http::Request<Vec<u8>>,
) -> kube::Result<(T, Option<Timestamp>)> {
    within(SLOWEST_READ, async {
        let (head, body) = client.send(request.map(Into::into)).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        if !head.status.is_success() {
            let status =
                serde_json::from_slice(&body).unwrap_or_else(|_| Status::failure(&head.status.to_string(), ""));
            return Err(kube::Error::Api(status.with_code(head.status.as_u16()).boxed()));
        }
        let date = head.headers.get(DATE).and_then(|date| rfc2822::DateTimeParser::new().parse_timestamp(date).ok());
        Ok((serde_json::from_slice(&body).map_err(kube::Error::SerdeError)?, date))
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    };

    use axum::{Router, routing::get};
    use http::StatusCode;
    use parking_lot::Mutex;
    use serde_json::{Value, json};

    use super::*;

    /// The API server's time, which is years from this machine's.
    const DATE_HEADER: &str = "Sun, 09 Sep 2001 01:46:40 GMT";

    fn ago(seconds: i64) -> Timestamp {
        Timestamp::from_second(1_000_000_000 - seconds).unwrap()
    }

    /// Renewed this many seconds ago by the leader's clock, and by the API server's.
    fn lease(own: i64, stamped: i64, seconds: u32) -> Value {
        let manager = json!({"time": ago(stamped), "fieldsV1": {"f:spec": {"f:renewTime": {}}}});
        json!({
            "metadata": {"namespace": "edge", "managedFields": [manager]},
            "spec": {"holderIdentity": "a", "leaseDurationSeconds": seconds, "renewTime": ago(own)},
        })
    }

    /// Each read gets the leases for its number. Returns the verdict and the number of reads.
    async fn verdict(leases: impl Fn(i64) -> Vec<Value> + Clone + Send + Sync + 'static) -> (Liveness, i64) {
        let reads = Arc::new(AtomicI64::new(0));
        let counted = reads.clone();
        let list = move || json!({"metadata": {}, "items": leases(counted.fetch_add(1, Relaxed))}).to_string();
        let server = Router::new().fallback(async move || ([(DATE, DATE_HEADER)], list()));
        (liveness(&Client::new(server, "default")).await, reads.load(Relaxed))
    }

    fn at_work() -> Liveness {
        Liveness::AtWork { namespace: "edge".into() }
    }

    #[tokio::test]
    async fn one_read_tells_when_the_clocks_agree() {
        let (mut given_up, mut marked) = (lease(1, 1, 15), lease(60, 60, 15));
        given_up["spec"]["holderIdentity"].take();
        marked["metadata"]["annotations"][UNELECTED] = "true".into();
        for (leases, expected) in [
            (vec![], Liveness::Unknown),
            (vec![lease(1, 1, 15)], at_work()),
            (vec![lease(16, 16, 15)], Liveness::Stopped { since: ago(16) }),
            (vec![lease(40, 40, 65)], at_work()),
            (vec![lease(900, 900, 15), lease(1, 1, 15)], at_work()),
            (vec![lease(-3600, 30, 15)], Liveness::Stopped { since: ago(30) }),
            (vec![given_up], Liveness::Stopped { since: ago(1) }),
            (vec![marked], Liveness::Unknown),
        ] {
            let story = format!("{leases:?}");
            assert_eq!(verdict(move |_| leases.clone()).await, (expected, 1), "{story}");
        }
    }

    #[tokio::test]
    async fn a_leader_with_a_wrong_clock_is_judged_by_whether_it_renews() {
        let (renewing, dead) =
            tokio::join!(verdict(|read| vec![lease(3600 - read, 1, 15)]), verdict(|_| vec![lease(1, 3600, 15)]));
        assert_eq!((renewing, dead.0), ((at_work(), 2), Liveness::Stopped { since: ago(3600) }));
    }

    #[tokio::test]
    async fn with_the_right_to_one_lease_alone_it_is_found_and_can_be_marked() {
        let mut left_behind = lease(60, 60, 15);
        left_behind["metadata"]["namespace"] = USUAL_NAMESPACE.into();
        let stored = Arc::new(Mutex::new(left_behind.to_string()));
        let written = stored.clone();
        let handlers =
            get(async move || ([(DATE, DATE_HEADER)], stored.lock().clone())).put(async move |body: String| {
                written.lock().clone_from(&body);
                body
            });
        let refusing = Router::new().fallback(async || StatusCode::FORBIDDEN);
        assert_eq!(liveness(&Client::new(refusing.clone(), "default")).await, Liveness::Unknown);

        let path = format!("{}/{PROGRAM}", Lease::url_path(&(), Some(USUAL_NAMESPACE)));
        let client = Client::new(refusing.route(&path, handlers), "default");
        assert_eq!(liveness(&client).await, Liveness::Stopped { since: ago(60) });
        declare_unelected(&client, "default").await;
        assert_eq!(liveness(&client).await, Liveness::Unknown);
    }
}

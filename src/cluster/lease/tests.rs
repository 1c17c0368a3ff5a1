//! The election, and what commands make of it, on a paused clock. `tests/e2e/election.rs` has a real API server.

use std::{collections::BTreeMap, sync::Arc};

use axum::Router;
use http::{Method, StatusCode, Uri};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep},
};

use super::*;
use crate::{
    cluster::Sight,
    model::{Leadership, LeadershipSource},
};

const CRD_UID: &str = "uid-of-the-crd";
const STEP: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Stored {
    /// By namespace.
    leases: BTreeMap<String, Value>,
    /// What admission webhooks do to each write.
    write_seconds: u64,
    refuses_writes: bool,
    refuses_lists: bool,
}

#[derive(Clone)]
struct Server {
    stored: Arc<Mutex<Stored>>,
    started: Instant,
}

struct Candidate {
    leadership: Leadership,
    sight: watch::Sender<Sight>,
    campaign: JoinHandle<()>,
}

impl Server {
    fn new() -> Self {
        Self { stored: Arc::default(), started: Instant::now() }
    }

    /// Its clock is years from this machine's.
    fn now(&self) -> Timestamp {
        Timestamp::from_second(1_000_000_000).unwrap() + self.started.elapsed()
    }

    /// For a kubeconfig whose namespace is `default`.
    fn client(&self) -> Client {
        let server = self.clone();
        let routes = Router::new().fallback(async move |method: Method, uri: Uri, body: String| {
            let answer = if method == Method::GET { server.read(&uri) } else { server.write(&uri, &body).await };
            let date = rfc2822::DateTimePrinter::new().timestamp_to_rfc9110_string(&server.now()).unwrap();
            ([(DATE, date)], answer.map(|it| it.to_string()))
        });
        Client::new(routes, "default")
    }

    fn read(&self, uri: &Uri) -> Result<Value, StatusCode> {
        let stored = self.stored.lock();
        match uri.path().split('/').collect::<Vec<_>>()[4..] {
            ["customresourcedefinitions", _] => Ok(json!({"metadata": {"uid": CRD_UID}, "spec": {}})),
            ["namespaces", namespace, ..] => stored.leases.get(namespace).cloned().ok_or(StatusCode::NOT_FOUND),
            _ if stored.refuses_lists => Err(StatusCode::FORBIDDEN),
            _ => Ok(json!({"metadata": {}, "items": Vec::from_iter(stored.leases.values())})),
        }
    }

    async fn write(&self, uri: &Uri, body: &str) -> Result<Value, StatusCode> {
        let seconds = self.stored.lock().write_seconds;
        sleep(Duration::from_secs(seconds)).await;
        let (namespace, mut stored) = (uri.path().split('/').nth(5).unwrap(), self.stored.lock());
        let mut lease: Value = serde_json::from_str(body).unwrap();
        let version = |lease: &Value| lease["metadata"]["resourceVersion"].clone();
        if stored.refuses_writes {
            return Err(StatusCode::INTERNAL_SERVER_ERROR);
        } else if stored.leases.get(namespace).map(version).unwrap_or_default() != version(&lease) {
            return Err(StatusCode::CONFLICT);
        }
        lease["metadata"]["namespace"] = namespace.into();
        lease["metadata"]["resourceVersion"] = format!("{}+", version(&lease).as_str().unwrap_or("")).into();
        if !uri.to_string().contains("dryRun") {
            stored.leases.insert(namespace.into(), lease.clone());
        }
        Ok(lease)
    }

    async fn candidate(&self, namespace: &str) -> Candidate {
        let (sight, seen) = watch::channel(Sight { crd_uid: Some(CRD_UID.into()), blindness: None });
        let (mut election, source) = (Election::new(self.client(), namespace, seen), LeadershipSource::default());
        let leadership = source.subscribe();
        let campaign = tokio::spawn(async move { election.campaign(&source).await });
        pass(1).await;
        Candidate { leadership, sight, campaign }
    }

    async fn verdict(&self) -> String {
        match liveness(&self.client()).await {
            Liveness::AtWork { namespace } => namespace,
            Liveness::Blind { cause } => cause,
            Liveness::Stopped { .. } => "stopped".into(),
            Liveness::Unknown => "unknown".into(),
        }
    }

    async fn blocks_release(&self) -> bool {
        live_leader(&self.client()).await.unwrap().is_some()
    }
}

impl Candidate {
    fn leads(&self) -> bool {
        self.leadership.term().is_some()
    }

    async fn seconds_until_it_leads(&self) -> u64 {
        let start = Instant::now();
        while !self.leads() && start.elapsed().as_secs() < 600 {
            sleep(STEP).await;
        }
        start.elapsed().as_secs()
    }
}

async fn pass(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

#[tokio::test(start_paused = true)]
async fn a_dead_leader_is_replaced_once_its_last_write_must_have_ended() {
    let server = Server::new();
    let (leader, standby) = (server.candidate("ops").await, server.candidate("ops").await);
    pass(130).await;
    assert_eq!([leader.leads(), standby.leads()], [true, false]);
    leader.campaign.abort();
    assert!((14..=18).contains(&standby.seconds_until_it_leads().await));
}

#[tokio::test(start_paused = true)]
async fn a_leader_keeps_its_term_and_blocks_release_while_its_writes_hang_or_are_refused() {
    for (write_seconds, refuses_writes) in [(10, false), (34, false), (0, true)] {
        let server = Server::new();
        let (leader, standby) = (server.candidate("ops").await, server.candidate("ops").await);
        let term = leader.leadership.term();
        server.stored.lock().write_seconds = write_seconds;
        server.stored.lock().refuses_writes = refuses_writes;
        pass(20).await;
        assert!(server.blocks_release().await, "{write_seconds} s");
        for _ in 0..1500 {
            assert!(term.is_some() && leader.leadership.term() == term && !standby.leads(), "{write_seconds} s");
            sleep(STEP).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_finds_another_holder_writes_nothing_while_that_one_could() {
    let server = Server::new();
    let leader = server.candidate("ops").await;
    let taken = json!({"metadata": {"resourceVersion": "other"}, "spec": {"holderIdentity": "another"}});
    json_patch::merge(server.stored.lock().leases.get_mut("ops").unwrap(), &taken);
    pass(3).await;
    assert!((13..=18).contains(&leader.seconds_until_it_leads().await));
}

#[tokio::test(start_paused = true)]
async fn commands_follow_the_leader_by_the_servers_clock() {
    for (namespace, refuses_lists) in [("ops", false), ("sdewan-system", true), ("default", true)] {
        let server = Server::new();
        server.stored.lock().refuses_lists = refuses_lists;
        assert_eq!(server.verdict().await, "unknown");
        let leader = server.candidate(namespace).await;
        assert_eq!((server.verdict().await.as_str(), server.blocks_release().await), (namespace, true));
        for blindness in [Some("It cannot see."), None] {
            leader.sight.send_modify(|sight| sight.blindness = blindness.map(String::from));
            pass(3).await;
            assert_eq!(server.verdict().await, blindness.unwrap_or(namespace));
        }
        leader.campaign.abort();
        let died = Instant::now();
        assert!(!server.blocks_release().await && died.elapsed().as_secs() < 20);
        assert_eq!(server.verdict().await, "stopped");
        declare_unelected(&server.client(), "default").await;
        assert_eq!(server.verdict().await, "unknown");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenants_copy_of_the_lease_counts_for_nothing() {
    let server = Server::new();
    server.candidate("ops").await.campaign.abort();
    let mut copy = server.stored.lock().leases["ops"].clone();
    let tenants = server.clone();
    tokio::spawn(async move {
        loop {
            for namespace in ["shop", "default"] {
                copy["metadata"]["namespace"] = namespace.into();
                copy["metadata"]["annotations"][UNELECTED] = "true".into();
                copy["spec"]["renewTime"] = format!("{:.6}", tenants.now()).into();
                tenants.stored.lock().leases.insert(namespace.into(), copy.clone());
            }
            pass(1).await;
        }
    });
    pass(20).await;
    assert_eq!((server.verdict().await.as_str(), server.blocks_release().await), ("stopped", false));
}

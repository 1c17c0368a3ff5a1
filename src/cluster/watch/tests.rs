//! A watch and the probe, on a paused clock, against an API server that answers from a script.
//! `tests/e2e/api_server.rs` has the real one.

use std::{collections::VecDeque, convert::Infallible, sync::Arc};

use axum::{Router, body::Body, extract::Request, response::Response};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::watch::channel, time::sleep};

use super::*;
use crate::cluster::client::Pauses;

enum Answer {
    Text(String),
    Refusal(u16),
    /// A watch that gives these at once, and ends on time.
    Events(Vec<Value>),
    /// Comes after this many seconds of silence.
    Late(u64, Box<Answer>),
    /// Comes after the server has asked for a pause of this many seconds.
    Paused(u64, Box<Answer>),
}
use Answer::*;

fn object(name: &str) -> Value {
    json!({"metadata": {"name": name, "resourceVersion": "1"}})
}

fn page_of(items: Vec<Value>, version: u32, token: &str) -> Answer {
    Text(json!({"items": items, "metadata": {"resourceVersion": version.to_string(), "continue": token}}).to_string())
}

fn page(names: &[&str], token: &str) -> Answer {
    page_of(names.iter().map(|name| object(name)).collect(), 1, token)
}

fn event(kind: &str, name: &str) -> Value {
    json!({"type": kind, "object": object(name)})
}

#[derive(Default)]
struct Script {
    lists: VecDeque<Answer>,
    /// Once these run out, watches are silent.
    watches: VecDeque<Answer>,
    /// Once these run out, pings are answered.
    pings: VecDeque<Answer>,
    present_version: u32,
    /// The `continue` and `limit` of each request for a page.
    pages_asked: Vec<String>,
    lists_and_watches: usize,
}

impl Script {
    fn answer(&mut self, uri: &http::Uri) -> Answer {
        let Some(query) = uri.query() else { return self.pings.pop_front().unwrap_or(Text("ok".into())) };
        let parameter = |name: &str| query.split('&').find_map(|pair| pair.strip_prefix(name)).unwrap_or("");
        self.lists_and_watches += 1;
        if parameter("watch=") == "true" {
            self.watches.pop_front().unwrap_or(Events(Vec::new()))
        } else if uri.path().ends_with("namespaces") {
            page_of(Vec::new(), self.present_version, "")
        } else {
            self.pages_asked.push(format!("{}/{}", parameter("continue="), parameter("limit=")));
            self.lists.pop_front().expect("a list that the story does not call for")
        }
    }
}

async fn respond(mut answer: Answer, pauses: Option<Pauses>) -> Response {
    loop {
        let (seconds, next) = match answer {
            Text(text) => return Response::new(text.into()),
            Refusal(code) => return Response::builder().status(code).body("no".into()).unwrap(),
            Events(events) => {
                let lines = stream::iter(events).map(|event| Ok::<_, Infallible>(format!("{event}\n")));
                let end = sleep(Duration::from_secs(WATCH_SECONDS.into()));
                return Response::new(Body::from_stream(lines.chain(stream::pending()).take_until(end)));
            }
            Late(seconds, next) => (seconds, next),
            Paused(seconds, next) => {
                pauses.as_ref().unwrap().0.send(Duration::from_secs(seconds)).unwrap();
                (seconds, next)
            }
        };
        sleep(Duration::from_secs(seconds)).await;
        answer = *next;
    }
}

struct Story {
    script: Arc<Mutex<Script>>,
    changes: BoxStream<'static, Change<ConfigMap>>,
}

impl Story {
    fn new(lists: impl Into<VecDeque<Answer>>, watches: impl Into<VecDeque<Answer>>) -> Self {
        let script = Script { lists: lists.into(), watches: watches.into(), present_version: 9, ..Script::default() };
        let script = Arc::new(Mutex::new(script));
        let shared = script.clone();
        let server = Router::new()
            .fallback(move |it: Request| respond(shared.lock().answer(it.uri()), it.extensions().get().cloned()));
        let (client, (answers, probe)) = (Client::new(server, "default"), channel(true));
        let changes = follow(&client, Config::default(), probe);
        tokio::spawn(async move { probe::run(&client, &client, &answers).await });
        Self { script, changes }
    }

    /// Returns how many seconds that took.
    async fn goes(&mut self, expected: &str) -> u64 {
        let start = Instant::now();
        let mut words = Vec::new();
        while words.len() < expected.split(' ').count()
            && let Ok(Some(change)) = timeout(Duration::from_secs(600), self.changes.next()).await
        {
            words.push(match change {
                Change::Listing => "Listing".into(),
                Change::Listed => "Listed".into(),
                Change::Applied(object) => format!("+{}", object.name_any()),
                Change::Deleted(object) => format!("-{}", object.name_any()),
                Change::Behind => "Behind".into(),
                Change::CaughtUp => "CaughtUp".into(),
            });
            words.dedup();
        }
        assert_eq!(words.join(" "), expected);
        start.elapsed().as_secs()
    }

    fn pages_asked(&self) -> String {
        self.script.lock().pages_asked.join(" ")
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_or_unanswered_page_is_asked_for_again_and_an_expired_one_starts_the_list_over() {
    let silence = Late(3600, Refusal(500).into());
    let lists = [page(&["a"], "2"), Refusal(500), silence, page(&["b"], "3"), Refusal(410), page(&["c"], "")];
    let mut story = Story::new(lists, []);
    assert!(story.goes("Listing +a +b Behind Listing +c Listed").await < 8);
    assert_eq!(story.pages_asked(), "/250 2/250 2/250 2/250 3/250 /250");
}

#[tokio::test(start_paused = true)]
async fn a_slow_server_is_waited_for_and_what_happened_meanwhile_comes_before_the_list_is_complete() {
    let slow = || Late(20, page(&["a"], "").into());
    let mut story = Story::new([slow(), slow(), slow()], [Events(vec![event("ADDED", "b")])]);
    story.goes("Listing +a +b Listed").await;
}

#[tokio::test(start_paused = true)]
async fn pages_shrink_among_large_objects_and_grow_after_them() {
    let large = |token| {
        let mut object = object("large");
        object["data"] = json!({"text": "x".repeat(3 << 20)});
        page_of(vec![object], 1, token)
    };
    let mut story = Story::new([large(""), large(""), large(""), large("2"), page(&["a"], "3"), page(&[], "")], []);
    story.goes("Listing +large +a Listed").await;
    assert_eq!(story.pages_asked(), "/250 /32 /4 /1 2/1 3/250");
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_is_no_list_is_not_taken_for_an_empty_one() {
    let lists = [Text("<html>".into()), Text(r#"{"ok": true}"#.into()), page(&["a"], "")];
    Story::new(lists, []).goes("Listing Behind Listing Behind Listing +a Listed").await;
}

#[tokio::test(start_paused = true)]
async fn a_list_counts_for_nothing_until_its_watch_is_open() {
    let mut story = Story::new([page(&["a"], ""), page(&["b"], "")], [Refusal(403)]);
    story.goes("Listing +a Behind Listing +b Listed").await;
}

#[tokio::test(start_paused = true)]
async fn a_busy_server_is_given_no_new_list_and_one_that_was_away_is() {
    let backlog = Events(vec![event("DELETED", "a"), event("ADDED", "b")]);
    let watches = [Events(vec![]), Paused(30, backlog.into()), Refusal(503)];
    let mut story = Story::new([page(&["a"], ""), page(&["c"], "")], watches);
    story.goes("Listing +a Listed Behind -a +b CaughtUp Behind Listing +c Listed").await;
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_and_a_restored_etcd_are_noticed_in_time() {
    let mut story = Story::new([page(&["a"], ""), page(&["b"], ""), page(&["c"], "")], []);
    story.goes("Listing +a Listed").await;
    story.script.lock().pings.push_back(Late(3600, Refusal(500).into()));
    assert!(story.goes("Behind Listing +b Listed").await < 13);
    story.script.lock().present_version = 3;
    assert!(story.goes("Behind Listing +c Listed").await < 30);
}

#[tokio::test(start_paused = true)]
async fn at_rest_the_probe_and_a_watch_ask_little() {
    let mut story = Story::new([page(&[], "")], []);
    story.goes("Listing Listed").await;
    story.script.lock().lists_and_watches = 0;
    assert!(timeout(Duration::from_secs(600), story.changes.next()).await.is_err());
    assert!((50..=54).contains(&story.script.lock().lists_and_watches), "4 a minute, and 4 in 3 minutes");
}

#[tokio::test]
async fn a_command_is_told_to_start_again_unless_a_new_list_follows() {
    for (code, list_follows) in [(410, true), (504, false)] {
        let refusal = Events(vec![json!({"type": "ERROR", "object": {"status": "Failure", "code": code}})]);
        let script = Script { lists: [page(&[], "")].into(), watches: [refusal].into(), ..Script::default() };
        let script = Arc::new(Mutex::new(script));
        let server = Router::new().fallback(move |it: Request| respond(script.lock().answer(it.uri()), None));
        let events = events(Api::<ConfigMap>::all(Client::new(server, "default")), Config::default());
        let error = events.filter_map(async |event| event.err()).boxed().next().await;
        assert_eq!(matches!(error.unwrap(), watcher::Error::WatchError(_)), list_follows);
    }
}

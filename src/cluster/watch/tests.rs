//! The follower against an API server that answers from a script. `tests/e2e/api_server.rs` has the real one.

use std::{collections::VecDeque, convert::Infallible, sync::Arc, time::Instant};

use axum::{Router, body::Body, extract::Request, response::Response};
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::*;

enum Answer {
    /// In pieces of seven bytes, so that values are cut at every kind of place.
    Text(String),
    Refusal {
        code: u16,
        retry_after: u64,
    },
    /// A watch that gives these at once, and ends on time.
    Events(Vec<Value>),
}

fn object(name: &str, version: u32) -> Value {
    json!({"metadata": {"name": name, "resourceVersion": version.to_string(), "generation": 1234567}, "data": {"a": "é\"]}"}})
}

fn page(names: &[&str], version: u32, token: &str) -> Answer {
    let items = Value::from_iter(names.iter().map(|name| object(name, 1)));
    let metadata = json!({"resourceVersion": version.to_string(), "continue": token});
    Answer::Text(format!("{:#}\n", json!({"items": items, "kind": "List", "metadata": metadata})))
}

fn event(kind: &str, name: &str, version: u32) -> Value {
    json!({"type": kind, "object": object(name, version)})
}

#[derive(Default)]
struct Script {
    lists: VecDeque<Answer>,
    /// Once these run out, watches are silent.
    watches: VecDeque<Answer>,
    present_version: u32,
    /// The time of each request for a page, and its `continue`.
    pages_asked: Vec<(Instant, String)>,
}

fn answer(script: &mut Script, query: &str) -> Response {
    let parameter = |name: &str| query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    let answer = if parameter("watch").is_some() {
        script.watches.pop_front().unwrap_or(Answer::Events(Vec::new()))
    } else if parameter("limit") == Some("1") {
        page(&["any"], script.present_version, "")
    } else {
        script.pages_asked.push((Instant::now(), parameter("continue").unwrap_or("").into()));
        script.lists.pop_front().expect("a list that the story does not call for")
    };
    let body = |pieces: BoxStream<'static, Vec<u8>>| Response::new(Body::from_stream(pieces.map(Ok::<_, Infallible>)));
    match answer {
        Answer::Text(text) => body(stream::iter(text.as_bytes().chunks(7).map(Vec::from).collect::<Vec<_>>()).boxed()),
        Answer::Refusal { code, retry_after } => {
            Response::builder().status(code).header("Retry-After", retry_after).body("try later".into()).unwrap()
        }
        Answer::Events(events) => {
            let end = tokio::time::sleep(Duration::from_secs(parameter("timeoutSeconds").unwrap().parse().unwrap()));
            let lines = stream::iter(events).map(|event| format!("{event}\n").into_bytes());
            body(lines.chain(stream::pending()).take_until(end).boxed())
        }
    }
}

struct Story {
    script: Arc<Mutex<Script>>,
    changes: BoxStream<'static, Change<ConfigMap>>,
}

impl Story {
    fn new(lists: impl Into<VecDeque<Answer>>, watches: impl Into<VecDeque<Answer>>, present_version: u32) -> Self {
        let script = Script { lists: lists.into(), watches: watches.into(), present_version, ..Script::default() };
        let script = Arc::new(Mutex::new(script));
        let shared = script.clone();
        let server =
            Router::new().fallback(async move |it: Request| answer(&mut shared.lock(), it.uri().query().unwrap()));
        let changes = logged(Api::all(Client::new(server, "default")), watcher::Config::default()).boxed();
        Self { script, changes }
    }

    async fn goes(&mut self, expected: &str) {
        let words = self.changes.by_ref().take(expected.split(' ').count()).map(|change| match change {
            Change::Listing => "Listing".into(),
            Change::Listed => "Listed".into(),
            Change::Applied(object) => format!("+{}", object.name_any()),
            Change::Deleted(object) => format!("-{}", object.name_any()),
            Change::Behind => "Behind".into(),
            Change::CaughtUp => "CaughtUp".into(),
        });
        let words: Vec<String> = words.take_until(tokio::time::sleep(Duration::from_secs(40))).collect().await;
        assert_eq!(words.join(" "), expected);
    }

    fn tokens(&self) -> Vec<String> {
        self.script.lock().pages_asked.iter().map(|(_, token)| token.clone()).collect()
    }
}

#[tokio::test]
async fn a_failed_page_is_asked_for_again_no_sooner_than_the_server_allows() {
    let (busy, cut) = (Answer::Refusal { code: 429, retry_after: 2 }, Answer::Text(r#"{"items": [{"meta"#.into()));
    let mut story = Story::new([page(&["a", "b"], 5, "two"), busy, cut, page(&["c"], 5, "")], [], 5);
    story.goes("Listing +a +b Behind +c Listed").await;
    assert_eq!(story.tokens(), ["", "two", "two", "two"]);
    let asked = &story.script.lock().pages_asked;
    assert!(asked[2].0 - asked[1].0 >= Duration::from_secs(2));
}

#[tokio::test]
async fn an_expired_page_starts_the_list_over() {
    let expired = Answer::Refusal { code: 410, retry_after: 0 };
    let mut story = Story::new([page(&["a"], 5, "two"), expired, page(&["b"], 9, "")], [], 9);
    story.goes("Listing +a Behind Listing +b Listed").await;
    assert_eq!(story.tokens(), ["", "two", ""]);
}

#[tokio::test]
async fn a_reply_that_is_no_list_is_not_taken_for_an_empty_one() {
    let [html, other] = ["<html>", r#"{"ok": true}"#].map(|text| Answer::Text(text.into()));
    Story::new([html, other, page(&["a"], 5, "")], [], 5).goes("Behind Listing Listing +a Listed").await;
}

#[tokio::test]
async fn a_list_that_was_held_up_is_complete_only_after_what_happened_meanwhile() {
    let lists = [page(&["a"], 5, "two"), Answer::Refusal { code: 500, retry_after: 0 }, page(&[], 5, "")];
    let mut story = Story::new(lists, [Answer::Events(vec![event("ADDED", "b", 6)])], 6);
    story.goes("Listing +a Behind +b Listed").await;
}

#[tokio::test]
async fn after_a_refused_watch_the_backlog_comes_before_caught_up() {
    // Another kind made version 9, so only the quiet that follows can show that the backlog has ended.
    for present_version in [7, 9] {
        let backlog = Answer::Events(vec![event("DELETED", "a", 6), event("ADDED", "b", 7)]);
        let watches = [Answer::Refusal { code: 429, retry_after: 0 }, backlog];
        let mut story = Story::new([page(&["a"], 5, "")], watches, present_version);
        story.goes("Listing +a Listed Behind -a +b CaughtUp").await;
    }
}

#[tokio::test]
async fn a_freeze_is_told_before_anything_that_waited() {
    let watch = Answer::Events(vec![event("ADDED", "b", 6), event("DELETED", "a", 7), event("ADDED", "a", 8)]);
    let mut story = Story::new([page(&["a"], 5, ""), page(&["a", "b"], 8, "")], [watch], 8);
    story.goes("Listing +a Listed +b").await;
    std::thread::sleep(Duration::from_millis(2200));
    story.goes("Behind Listing +a +b Listed").await;
}

#[tokio::test]
async fn a_reader_that_pauses_is_not_frozen() {
    let mut story = Story::new([page(&[], 5, "")], [Answer::Events(vec![event("ADDED", "a", 6)])], 6);
    story.goes("Listing Listed").await;
    tokio::time::sleep(Duration::from_millis(2500)).await;
    story.goes("+a").await;
}

#[tokio::test]
async fn a_version_that_has_gone_back_brings_a_new_list() {
    let lists = || [page(&["a"], 500, ""), page(&["b"], 20, "")];
    let (mut cut_off, mut silent) =
        (Story::new(lists(), [Answer::Text(String::new())], 20), Story::new(lists(), [], 20));
    let expected = "Listing +a Listed Behind Listing +b Listed";
    tokio::join!(cut_off.goes(expected), silent.goes(expected));
}

#[tokio::test]
async fn a_long_outage_brings_a_new_list_even_if_the_version_is_ahead_of_ours() {
    let away = Answer::Refusal { code: 503, retry_after: 2 };
    let mut story = Story::new([page(&["a"], 500, ""), page(&["b"], 600, "")], [away], 600);
    story.goes("Listing +a Listed Behind Listing +b Listed").await;
}

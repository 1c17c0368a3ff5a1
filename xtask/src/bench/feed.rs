//! A synthetic API server, for sizes that a real one cannot hold on a small machine. It lists, watches and echoes.

use std::{collections::HashMap, convert::Infallible, path::Path, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::{Query, State},
    http::{Method, StatusCode, Uri},
};
use futures::{StreamExt, stream};
use lab::cluster::{Context, write_kubeconfig};
use serde_json::{Value, json};
use tokio::sync::watch;

/// Objects are made as they are asked for, by number.
pub struct Kind {
    count: u32,
    make: Box<dyn Fn(u32) -> Value + Send + Sync>,
    /// Each line's resource version is its place here, plus two.
    events: watch::Sender<Vec<String>>,
}

pub struct Feed(HashMap<&'static str, Kind>);

impl Kind {
    pub fn new(count: u32, make: impl Fn(u32) -> Value + Send + Sync + 'static) -> Self {
        Self { count, make: Box::new(make), events: watch::Sender::default() }
    }

    fn object(&self, n: u32) -> Value {
        let mut object = (self.make)(n);
        object["metadata"]["resourceVersion"] = "1".into();
        object
    }

    fn publish(&self, change: &str, mut object: Value) -> String {
        self.events.send_modify(|events| {
            object["metadata"]["resourceVersion"] = (events.len() + 2).to_string().into();
            events.push(format!("{{\"type\":\"{change}\",\"object\":{object}}}\n"));
        });
        object.to_string()
    }

    fn page(&self, first: u32, limit: u32) -> String {
        let end = self.count.min(first.saturating_add(limit));
        // A list shows the objects as they began, but a page of one is how the probe asks for the present version.
        let version = if limit == 1 { self.events.borrow().len() + 1 } else { 1 };
        let metadata =
            json!({"resourceVersion": version.to_string(), "continue": (end < self.count).then(|| end.to_string())});
        json!({"apiVersion": "v1", "kind": "List", "metadata": metadata, "items": Value::from_iter((first..end).map(|n| self.object(n)))}).to_string()
    }

    fn watch(&self, version: u32, seconds: u32) -> Body {
        let lines = stream::unfold((self.events.subscribe(), version as usize - 1), |(mut events, next)| async move {
            let line = events.wait_for(|events| events.len() > next).await.ok()?[next].clone();
            Some((Ok::<_, Infallible>(line), (events, next + 1)))
        });
        Body::from_stream(lines.take_until(tokio::time::sleep(Duration::from_secs(seconds.into()))))
    }
}

impl Feed {
    /// Kinds go by their plurals. An object is found by the number at the end of its name.
    pub fn serve(kinds: impl IntoIterator<Item = (&'static str, Kind)>, kubeconfig: &Path) -> Arc<Self> {
        let feed = Arc::new(Self(kinds.into_iter().collect()));
        let routes = Router::new().fallback(answer).with_state(feed.clone());
        lab::block_on(async {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let cluster = json!({"server": format!("http://{}", listener.local_addr().unwrap())});
            write_kubeconfig(
                kubeconfig,
                &[Context { name: "feed".into(), cluster, token: "none".into(), namespace: None }],
            );
            tokio::spawn(axum::serve(listener, routes).into_future());
        });
        feed
    }

    pub fn publish(&self, kind: &str, change: &str, object: Value) {
        self.0[kind].publish(change, object);
    }

    pub fn events(&self, kind: &str) -> usize {
        self.0[kind].events.borrow().len()
    }
}

async fn answer(
    State(feed): State<Arc<Feed>>,
    method: Method,
    uri: Uri,
    Query(query): Query<HashMap<String, String>>,
    body: String,
) -> Result<Body, (StatusCode, String)> {
    let number = |name: &str| query.get(name).and_then(|text| text.parse().ok());
    let object = |kind: &str, name: &str| feed.0[kind].object(name.rsplit('-').next().unwrap().parse().unwrap_or(0));
    Ok(match (method, &uri.path().rsplit('/').collect::<Vec<_>>()[..]) {
        (Method::PATCH, ["status", name, "pods", ..]) => {
            let (mut updated, patch) = (object("pods", name), serde_json::from_str::<Value>(&body).unwrap());
            updated["metadata"]["annotations"] = patch["metadata"]["annotations"].clone();
            updated["metadata"]["annotations"].as_object_mut().unwrap().retain(|_, value| !value.is_null());
            updated["status"]["conditions"] = patch["status"]["conditions"].clone();
            // Every event is kept, so these go without the pod's bulk.
            updated["spec"]["containers"] = json!([]);
            feed.0["pods"].publish("MODIFIED", updated).into()
        }
        (Method::PATCH, ["status", name, kind, ..]) => {
            let mut updated = object(kind, name);
            updated["status"] = serde_json::from_str::<Value>(&body).unwrap()[1]["value"].take();
            feed.0[kind].publish("MODIFIED", updated).into()
        }
        (Method::GET, [kind, ..]) if query.contains_key("watch") && feed.0.contains_key(kind) => {
            feed.0[kind].watch(number("resourceVersion").unwrap(), number("timeoutSeconds").unwrap())
        }
        (Method::GET, [kind, ..]) if feed.0.contains_key(kind) => {
            feed.0[kind].page(number("continue").unwrap_or(0), number("limit").unwrap_or(u32::MAX)).into()
        }
        (Method::GET, [name, kind, ..]) if feed.0.contains_key(kind) => object(kind, name).to_string().into(),
        (Method::GET, _) => {
            let status = json!({"kind": "Status", "status": "Failure", "reason": "NotFound", "code": 404});
            return Err((StatusCode::NOT_FOUND, status.to_string()));
        }
        _ => body.into(),
    })
}

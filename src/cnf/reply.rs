//! A replica's reply, received within bounds.

use std::time::Duration;

use reqwest::{RequestBuilder, StatusCode, header::HeaderMap};
use serde::de::DeserializeOwned;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout_at},
};

use super::Error;
use crate::model::Reading;

const LARGEST_REPLY: usize = Reading::LARGEST_REPLY;
/// Room for 8,000 pins, which is past what a CNF can serve.
const USUAL_REPLY: usize = 1 << 20;
/// Longer replies than that take turns, so that many odd CNFs together cannot use up the memory.
static LONG_REPLIES: Semaphore = Semaphore::const_new(4);
/// Large replies take brief turns, so that many replicas that are read at once are not all in memory at once. The turn
/// is taken before any of the body, since the connection's buffer grows with each part that is read.
static BRIEF_TURNS: Semaphore = Semaphore::const_new(4);
/// A reply that takes longer goes on without its turn, so that a slow CNF holds up no other.
const BRIEF_TURN: Duration = Duration::from_millis(100);

pub struct Reply {
    request: String,
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    turn: Option<SemaphorePermit<'static>>,
}

impl Reply {
    /// `label` names the request in an error.
    pub async fn receive(request: RequestBuilder, label: String, is_large: bool) -> Result<Self, Error> {
        let mut response = request.send().await?;
        let headers = std::mem::take(response.headers_mut());
        let mut reply = Self { request: label, status: response.status(), headers, body: Vec::new(), turn: None };
        let cut_short = |reply: &Self, error: reqwest::Error| {
            if error.is_timeout() { error.into() } else { reply.nonsense("breaks off before its end") }
        };
        let mut brief_turn = match is_large {
            true => Some((BRIEF_TURNS.acquire().await, Instant::now() + BRIEF_TURN)),
            false => None,
        };
        loop {
            let next = match &brief_turn {
                Some((_, end)) => timeout_at(*end, response.chunk()).await,
                None => Ok(response.chunk().await),
            };
            let Ok(chunk) = next else {
                brief_turn = None;
                continue;
            };
            let Some(chunk) = chunk.map_err(|error| cut_short(&reply, error))? else { break };
            if reply.body.len() + chunk.len() > LARGEST_REPLY {
                return Err(reply.nonsense(&format!("is longer than {} MiB", LARGEST_REPLY >> 20)));
            }
            if reply.body.len() > USUAL_REPLY && reply.turn.is_none() {
                brief_turn = None;
                reply.turn = LONG_REPLIES.acquire().await.ok();
            }
            // Many replicas may be read at once, so a reply takes no more room than it needs.
            reply.body.reserve_exact(chunk.len());
            reply.body.extend_from_slice(&chunk);
        }
        let asks_for_login = || reply.headers.contains_key("x-luci-login-required") || reply.says("luci_password");
        match reply.status {
            StatusCode::FORBIDDEN if !asks_for_login() => Err(Error::CallerRefused),
            StatusCode::FORBIDDEN | StatusCode::UNAUTHORIZED => Err(Error::Login),
            _ => Ok(reply),
        }
    }

    pub fn says(&self, words: &str) -> bool {
        String::from_utf8_lossy(&self.body).contains(words)
    }

    pub fn nonsense(&self, problem: &str) -> Error {
        Error::Nonsense { request: self.request.clone(), problem: problem.into() }
    }

    pub fn unexpected(&self) -> Error {
        Error::Status { request: self.request.clone(), status: self.status.as_u16() }
    }

    /// The reply's own text is never quoted: a server could echo the password or the cookie.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        if !self.status.is_success() {
            return Err(self.unexpected());
        }
        let problem = || format!("is not the JSON that a CNF sends, or has over {} entries", Reading::MOST_ENTRIES);
        serde_json::from_slice(&self.body).map_err(|_| self.nonsense(&problem()))
    }
}

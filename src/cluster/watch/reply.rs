//! An API server's reply, decoded as it arrives, so that memory follows the largest object and not the page.

use std::{io, time::Duration};

use http::header::RETRY_AFTER;
use http_body_util::BodyExt;
use kube::{Client, client::Body, core::Status};
use serde::de::{DeserializeOwned, Error as _};
use tokio::time::timeout;

/// etcd takes objects of 1.5 MB, which JSON's escapes can make six times as long.
const LARGEST_OBJECT: usize = 16 << 20;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

pub struct Failure {
    pub error: kube::Error,
    /// How long the server asks to be left alone.
    pub retry_after: Duration,
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        let seconds = match &error {
            kube::Error::Api(status) => status.details.as_ref().map_or(0, |details| details.retry_after_seconds),
            _ => 0,
        };
        Self { error, retry_after: Duration::from_secs(seconds.into()).min(LONGEST_RETRY_AFTER) }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        kube::Error::ReadEvents(error).into()
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        kube::Error::SerdeError(error).into()
    }
}

impl Failure {
    pub fn is_timeout(&self) -> bool {
        matches!(&self.error, kube::Error::ReadEvents(error) if error.kind() == io::ErrorKind::TimedOut)
    }
}

pub struct Reply {
    body: Body,
    buffer: Vec<u8>,
    /// How much of the buffer has been decoded.
    used: usize,
    /// The longest silence on a connection that is still taken for alive.
    patience: Duration,
}

impl Reply {
    /// kube's own request methods would lose `Retry-After`.
    pub async fn to(client: &Client, request: http::Request<Vec<u8>>, patience: Duration) -> Result<Self, Failure> {
        let sent = timeout(patience, client.send(request.map(Body::from)));
        let (head, body) = sent.await.map_err(io::Error::from)??.into_parts();
        let mut reply = Self { body, buffer: Vec::new(), used: 0, patience };
        if head.status.is_success() {
            return Ok(reply);
        }
        // A proxy, or the API server's own limit on requests in flight, answers in plain text.
        let mut status: Status = reply.value().await.unwrap_or_default();
        status.code = head.status.as_u16();
        if status.message.is_empty() {
            status.message = head.status.to_string();
        }
        let mut failure = Failure::from(kube::Error::Api(status.boxed()));
        if let Some(seconds) = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok()) {
            failure.retry_after = Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER);
        }
        Err(failure)
    }

    /// The value on the next line, or none at the end. It waits for nothing past that line, and is safe to cancel.
    pub async fn line<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Failure> {
        let mut searched = 0;
        loop {
            if let Some(offset) = self.unused()[searched..].iter().position(|&byte| byte == b'\n') {
                let line = serde_json::from_slice(&self.unused()[..searched + offset])?;
                self.used += searched + offset + 1;
                return Ok(Some(line));
            }
            searched = self.unused().len();
            if !self.receive().await? {
                return if searched == 0 { Ok(None) } else { Err(cut_short()) };
            }
        }
    }

    /// The next JSON value.
    pub async fn value<T: DeserializeOwned>(&mut self) -> Result<T, Failure> {
        loop {
            let mut values = serde_json::Deserializer::from_slice(self.unused()).into_iter();
            match values.next() {
                Some(Ok(value)) => {
                    self.used += values.byte_offset();
                    return Ok(value);
                }
                Some(Err(error)) if !error.is_eof() => return Err(error.into()),
                _ => {}
            }
            // Each try starts from the value's beginning, so double what there is to keep the work linear.
            let tried = self.unused().len();
            while self.unused().len() <= (2 * tried).min(LARGEST_OBJECT) && self.receive().await? {}
            if self.unused().len() == tried {
                return Err(cut_short());
            }
        }
    }

    /// Passes over this punctuation mark, if it is what comes next.
    pub async fn skip(&mut self, mark: u8) -> Result<bool, Failure> {
        loop {
            self.used = self.buffer.len() - self.unused().trim_ascii_start().len();
            if let Some(&next) = self.unused().first() {
                self.used += usize::from(next == mark);
                return Ok(next == mark);
            }
            if !self.receive().await? {
                return Err(cut_short());
            }
        }
    }

    pub async fn require(&mut self, mark: u8) -> Result<(), Failure> {
        match self.skip(mark).await? {
            true => Ok(()),
            false => Err(serde_json::Error::custom("the reply is not a list of objects").into()),
        }
    }

    /// Reads to the end, which lets the connection serve the next request.
    pub async fn finish(&mut self) -> Result<(), Failure> {
        while self.receive().await? {}
        Ok(())
    }

    fn unused(&self) -> &[u8] {
        &self.buffer[self.used..]
    }

    /// False at the end of the reply.
    async fn receive(&mut self) -> Result<bool, Failure> {
        self.buffer.drain(..std::mem::take(&mut self.used));
        if self.buffer.len() > LARGEST_OBJECT {
            return Err(io::Error::other(format!("an object is larger than {} MiB", LARGEST_OBJECT >> 20)).into());
        }
        let Some(frame) = timeout(self.patience, self.body.frame()).await.map_err(io::Error::from)? else {
            return Ok(false);
        };
        self.buffer.extend_from_slice(&frame?.into_data().unwrap_or_default());
        Ok(true)
    }
}

fn cut_short() -> Failure {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the reply was cut short").into()
}

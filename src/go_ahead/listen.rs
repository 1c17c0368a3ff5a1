//! `wait`'s end. It never answers, so the pod sends nothing before it is steered.

use std::net::IpAddr;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::net::UdpSocket;

use super::{KEY_VARIABLE, PORT, opened};

pub struct Listener {
    socket: UdpSocket,
    public_key: Vec<u8>,
    uid: String,
}

impl Listener {
    pub async fn bind(address: IpAddr, public_key: &str, uid: &str) -> anyhow::Result<Self> {
        let public_key = BASE64_STANDARD.decode(public_key).with_context(|| format!("{KEY_VARIABLE} is no key"))?;
        let socket =
            UdpSocket::bind((address, PORT)).await.with_context(|| format!("cannot listen on UDP port {PORT}"))?;
        Ok(Self { socket, public_key, uid: uid.into() })
    }

    /// The annotation in the next genuine go-ahead. Nothing is lost if it is dropped.
    pub async fn next(&self) -> Option<String> {
        let mut datagram = [0; 2048];
        loop {
            let length = self.socket.recv(&mut datagram).await.ok()?;
            if let Some(annotation) = opened(&datagram[..length], &self.public_key, &self.uid) {
                return Some(annotation.into());
            }
        }
    }
}

//! The CNF's HTTP API: session, TLS and every generation. Uses `model`, and knows nothing of Kubernetes.
//!
//! docs/cnf.md describes the API and its traps.

mod error;
mod pool;
mod reply;
mod session;
#[cfg(test)]
pub mod simulated;
mod tls;
pub mod wire;

use std::net::{IpAddr, SocketAddr};

pub use error::Error;
pub use session::Session;
pub use tls::fault_of_chain;

use crate::model::Credentials;

/// How to reach any replica.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Reaching the CNF")]
pub struct Dialling {
    /// The API's port on replicas that have Secret labels
    #[arg(long, value_name = "PORT", default_value_t = 443)]
    cnf_https_port: u16,

    /// The API's port on replicas that have none
    #[arg(long, value_name = "PORT", default_value_t = 80)]
    cnf_http_port: u16,

    /// The name that a replica's certificate must have; {ip} is its address with dashes. It is never looked up
    #[arg(long, value_name = "NAME", default_value = "{ip}.{namespace}.pod.cluster.local", value_parser = name_template)]
    cnf_server_name: String,
}

fn fill(template: &str, address: IpAddr, namespace: &str) -> String {
    template.replace("{ip}", &address.to_string().replace(['.', ':'], "-")).replace("{namespace}", namespace)
}

fn name_template(template: &str) -> Result<String, &'static str> {
    let example = fill(template, [10, 0, 0, 1].into(), "default");
    match rustls::pki_types::DnsName::try_from(example) {
        Ok(_) => Ok(template.to_owned()),
        Err(_) => Err("expected a DNS name, such as {ip}.default.pod.cluster.local"),
    }
}

pub struct Endpoint {
    address: IpAddr,
    server_name: String,
    https_port: u16,
    http_port: u16,
}

impl Endpoint {
    /// The port that a replica with these credentials is called on.
    pub fn port(&self, credentials: &Credentials) -> u16 {
        if credentials.ca.is_some() { self.https_port } else { self.http_port }
    }

    /// The same replica, under the same name, behind the near end of a tunnel.
    pub fn through(self, tunnel: SocketAddr) -> Self {
        Self { address: tunnel.ip(), https_port: tunnel.port(), http_port: tunnel.port(), ..self }
    }
}

/// Whether a replica's certificate could be verified against this `ca.crt`.
pub fn is_usable_ca(pem: &[u8]) -> bool {
    tls::config(pem).is_ok()
}

impl Dialling {
    pub fn endpoint(&self, address: IpAddr, namespace: &str) -> Endpoint {
        let server_name = fill(&self.cnf_server_name, address, namespace);
        Endpoint { address, server_name, https_port: self.cnf_https_port, http_port: self.cnf_http_port }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_server_name_is_a_dns_name_and_nothing_more() {
        assert_eq!(fill("{ip}.{namespace}.pod", [10, 1, 2, 3].into(), "edge"), "10-1-2-3.edge.pod");
        for bad in ["", "10.0.0.1", "cnf/path", "user@cnf", "cnf:443", "{pod}.local"] {
            assert!(name_template(bad).is_err(), "{bad}");
        }
    }
}

//! Where the packet goes that `explain --to` follows.

use std::{fmt, net::Ipv4Addr, num::NonZeroU16, str::FromStr};

use crate::model::Protocol;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Destination {
    pub address: Ipv4Addr,
    /// Nothing stands for any port.
    pub port: Option<u16>,
    /// Nothing stands for any protocol.
    pub protocol: Option<Protocol>,
}

impl FromStr for Destination {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (address, service) = text.split_once(':').map_or((text, None), |(address, rest)| (address, Some(rest)));
        let address = address.parse().map_err(
            |_| "expected one IPv4 address, such as 10.20.0.1 or 10.20.0.1:5432; host names and IPv6 are not steered",
        )?;
        let Some(service) = service else { return Ok(Self { address, port: None, protocol: None }) };
        let (port, protocol) = service.split_once('/').map_or((service, None), |(port, name)| (port, Some(name)));
        let port: NonZeroU16 = port.parse().map_err(|_| "expected a port from 1 to 65535 after the colon")?;
        let named = |name: &str| name.to_uppercase().parse().map_err(|_| "expected tcp, udp or sctp after the slash");
        Ok(Self { address, port: Some(port.get()), protocol: protocol.map(named).transpose()? })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", self.address)?;
        if let Some(port) = self.port {
            write!(formatter, ":{port}")?;
        }
        self.protocol.map_or(Ok(()), |protocol| write!(formatter, "/{}", protocol.to_string().to_lowercase()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_an_address_and_a_fault_names_the_part_that_is_wrong() {
        for text in ["10.20.0.1", "10.20.0.1:5432", "10.20.0.1:53/udp"] {
            assert_eq!(text.parse::<Destination>().unwrap().to_string(), text);
        }
        for (text, words) in [
            ("db.example.com:5432", "host names"),
            ("fd00::1", "IPv6"),
            ("10.20.0.0/16", "one IPv4 address"),
            ("10.20.0.1:0", "1 to 65535"),
            ("10.20.0.1:65536", "1 to 65535"),
            ("10.20.0.1:53/icmp", "tcp, udp or sctp"),
        ] {
            assert!(text.parse::<Destination>().unwrap_err().contains(words), "{text}");
        }
    }
}

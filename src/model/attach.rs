//! Which of an attached application's traffic enters its pods' links.

use std::{fmt, ops::RangeInclusive};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::text::some_of;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attach {
    /// With none, every protocol and port enters.
    pub ports: Vec<PortRange>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PortRange {
    /// TCP, UDP or SCTP.
    pub protocol: Protocol,
    /// The first port.
    #[schemars(range(min = 1))]
    pub port: u16,
    /// The last port, which may be the first. A whole protocol is 1 to 65535.
    #[schemars(range(min = 1))]
    pub end_port: u16,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    Deserialize,
    Eq,
    Hash,
    JsonSchema,
    Ord,
    PartialEq,
    PartialOrd,
    Serialize,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

impl PortRange {
    pub const ALL: RangeInclusive<u16> = 1..=u16::MAX;

    fn numbers(self) -> RangeInclusive<u16> {
        self.port..=self.end_port
    }
}

impl Attach {
    pub fn admits(&self, protocol: Protocol, port: u16) -> bool {
        self.ports.is_empty() || self.ports.iter().any(|it| it.protocol == protocol && it.numbers().contains(&port))
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (self.port, self.end_port) {
            _ if self.numbers() == Self::ALL => write!(formatter, "{}", self.protocol),
            (first, last) if first == last => write!(formatter, "{} {first}", self.protocol),
            (first, last) => write!(formatter, "{} {first}-{last}", self.protocol),
        }
    }
}

impl fmt::Display for Attach {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.ports.as_slice() {
            [] => formatter.write_str("attached"),
            ports => write!(formatter, "attached for {}", some_of(ports)),
        }
    }
}

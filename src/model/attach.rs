//! Which of an attached application's traffic enters its pods' links.

use std::{fmt, ops::RangeInclusive};

use crate::text::some_of;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attach {
    /// With none, every protocol and port enters.
    pub ports: Vec<Ports>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ports {
    pub protocol: Protocol,
    pub numbers: RangeInclusive<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Ports {
    pub const ALL: RangeInclusive<u16> = 1..=u16::MAX;
}

impl Attach {
    pub fn admits(&self, protocol: Protocol, port: u16) -> bool {
        self.ports.is_empty() || self.ports.iter().any(|it| it.protocol == protocol && it.numbers.contains(&port))
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (self.numbers.start(), self.numbers.end()) {
            _ if self.numbers == Self::ALL => write!(formatter, "{}", self.protocol),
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

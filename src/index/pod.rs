//! All that is kept of a pod. An event that leaves this unchanged causes no work.

use std::net::{IpAddr, Ipv4Addr};

use super::{Attachments, Key, Labels};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub labels: Labels,
    pub address: Option<Ipv4Addr>,
    pub host_network: bool,
    pub finished: bool,
    /// Boxed, since most pods have none.
    pub extras: Option<Box<Extras>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Extras {
    /// Set on a running pod that has the purpose label and belongs to a Deployment.
    pub replica: Option<Replica>,
    pub gate: Option<Gate>,
    pub attachments: Attachments,
}

impl Pod {
    pub fn replica(&self) -> Option<&Replica> {
        self.extras.as_ref()?.replica.as_ref()
    }

    pub fn gate(&self) -> Option<&Gate> {
        self.extras.as_ref()?.gate.as_ref()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Replica {
    pub identity: Identity,
    pub life: Life,
}

/// A change to any of this makes it another replica.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Identity {
    pub pod: Key,
    pub uid: String,
    pub deployment: Key,
    pub address: IpAddr,
    pub account_secret: Option<String>,
    pub cert_secret: Option<String>,
}

/// A change to this means that the replica may have lost its rules.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Life {
    pub ready: bool,
    pub restarts: u32,
}

/// A pod that lists our readiness gate, and what it has been told so far.
#[derive(Clone, Debug, PartialEq)]
pub struct Gate {
    pub uid: String,
    pub primary: Option<IpAddr>,
    pub condition: Option<GateCondition>,
    pub annotation: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GateCondition {
    pub open: bool,
    pub reason: String,
    pub message: String,
}

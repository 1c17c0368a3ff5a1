//! A pod's readiness gate `steered`. Every member has one, so it is kept in a form that takes 32 bytes.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use super::Interner;

/// A pod that lists the readiness gate `steered`, and what it has been told so far.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Gate {
    pub uid: String,
    /// In seconds since 1970.
    pub created: i64,
    pub primary: Option<IpAddr>,
    pub condition: Option<GateCondition>,
    pub annotation: Option<String>,
    /// Nothing, if the pod's owner wrote its `wait`, or it has none.
    pub injected: Option<Injected>,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct GateCondition {
    pub open: bool,
    pub reason: String,
    pub message: String,
}

/// The state of the init container that the webhook added.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Injected {
    InOrder,
    CannotPullImage,
}

/// A `Gate`, split into what is the pod's own and what it has in common with others.
#[derive(Clone, Debug, PartialEq)]
pub struct PackedGate {
    uuid: [u8; 16],
    created: u32,
    /// Whether the gate's primary address, and its annotation, are just the pod's IPv4 address.
    is_primary_own: bool,
    is_annotation_own: bool,
    /// The gate with those parts blanked. A uid that is no UUID stays here.
    common: Arc<Gate>,
}

fn uuid_text(uuid: [u8; 16]) -> String {
    let mut text = format!("{:032x}", u128::from_be_bytes(uuid));
    for position in [8, 13, 18, 23] {
        text.insert(position, '-');
    }
    text
}

impl PackedGate {
    /// `address` is the pod's, and `unpack` needs it again.
    pub fn new(mut gate: Gate, address: Option<Ipv4Addr>) -> Self {
        let uuid = u128::from_str_radix(&gate.uid.replace('-', ""), 16).unwrap_or(0).to_be_bytes();
        if uuid_text(uuid) == gate.uid {
            gate.uid = String::new();
        }
        let created = u32::try_from(std::mem::take(&mut gate.created)).unwrap_or(0);
        let is_primary_own = gate.primary.take_if(|primary| address.is_some_and(|it| *primary == it)).is_some();
        let is_annotation_own =
            gate.annotation.take_if(|text| address.is_some_and(|it| *text == it.to_string())).is_some();
        Self { uuid, created, is_primary_own, is_annotation_own, common: Arc::new(gate) }
    }

    pub fn unpack(&self, address: Option<Ipv4Addr>) -> Gate {
        let mut gate = Gate { created: self.created.into(), ..Gate::clone(&self.common) };
        if gate.uid.is_empty() {
            gate.uid = uuid_text(self.uuid);
        }
        if self.is_primary_own {
            gate.primary = address.map(IpAddr::V4);
        }
        if self.is_annotation_own {
            gate.annotation = address.map(|address| address.to_string());
        }
        gate
    }

    pub fn share(&mut self, known: &mut Interner<Arc<Gate>>) {
        self.common = known.intern(self.common.clone());
    }

    pub fn is_open(&self) -> bool {
        self.common.condition.as_ref().is_some_and(|condition| condition.open)
    }

    pub fn is_of_same_pod(&self, other: &Self) -> bool {
        self.uuid == other.uuid && self.common.uid == other.common.uid
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gate_unpacks_as_it_was_and_steered_pods_share_the_rest() {
        let steered = |n: u8| Gate {
            uid: format!("0000000{n}-0a0b-4000-8000-00000000000f"),
            created: 1_800_000_000 + i64::from(n),
            primary: Some([10, 244, 0, n].into()),
            condition: Some(GateCondition { open: true, reason: "Steered".into(), message: "All is well.".into() }),
            annotation: Some(format!("10.244.0.{n}")),
            injected: Some(Injected::InOrder),
        };
        let address = |n| Some(Ipv4Addr::new(10, 244, 0, n));
        for gate in [
            steered(1),
            Gate { uid: "no-uuid".into(), annotation: Some("10.244.0.1,released".into()), ..steered(1) },
            Gate { uid: steered(1).uid.to_uppercase(), primary: "fd00::1".parse().ok(), ..steered(1) },
            Gate { primary: None, condition: None, annotation: None, ..steered(1) },
        ] {
            for address in [address(1), address(2), None] {
                assert_eq!(PackedGate::new(gate.clone(), address).unpack(address), gate);
            }
        }
        let mut known = Interner::default();
        let mut packed = [1, 2].map(|n| PackedGate::new(steered(n), address(n)));
        packed.iter_mut().for_each(|gate| gate.share(&mut known));
        assert!(Arc::ptr_eq(&packed[0].common, &packed[1].common) && !packed[0].is_of_same_pod(&packed[1]));
    }
}

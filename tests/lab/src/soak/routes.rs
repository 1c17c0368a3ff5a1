//! The soak's declared routes: each CNF has a default route, whose uplink changes and goes down.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Soak, model::CNFS};
use crate::{
    Replica,
    cnf::{Router, WAN_TABLE},
    route_path,
};

const UPLINKS: [(&str, &str); 2] = [("net1", "198.51.100.1"), ("net2", "192.0.2.1")];
/// One in each half of the default route.
const PROBES: [[u8; 4]; 2] = [[10, 20, 0, 1], [203, 0, 113, 1]];

#[derive(Default)]
pub struct Uplinks {
    /// For each CNF, by its position.
    chosen: [usize; CNFS.len()],
    leaks: Arc<Mutex<Vec<String>>>,
}

fn spec(cnf: &str, uplink: usize) -> Value {
    json!({"cnfPurpose": cnf, "device": UPLINKS[uplink].0, "gateway": UPLINKS[uplink].1})
}

fn devices(router: &Router) -> [Option<&str>; 2] {
    PROBES.map(|probe| router.routes.to(WAN_TABLE, probe.into()).map(|route| route.device.as_str()))
}

impl Soak {
    pub(super) fn declare_routes(&mut self) {
        CNFS.into_iter().for_each(|cnf| self.site.route(cnf, spec(cnf, 0)));
        for (_, replica) in &self.replicas {
            let (leaks, pod) = (self.uplinks.leaks.clone(), replica.pod.clone());
            let mut was_covered = false;
            let mut router = replica.router();
            router.routes.clear(WAN_TABLE);
            // A fault takes the table away whole. Anything else that takes the dead end is a write of the controller's.
            router.on_change = Some(Box::new(move |router| {
                let is_covered = router.routes.of(WAN_TABLE).iter().any(|route| route.device == "lo");
                if was_covered && !is_covered && router.routes.tables.contains_key(&WAN_TABLE) {
                    leaks.lock().push(format!("{pod} lost its dead end, and has {:?}", devices(router)));
                }
                was_covered = is_covered;
            }));
        }
    }

    pub(super) fn change_uplink(&mut self) {
        let position = self.random.usize(..CNFS.len());
        let (cnf, uplink) = (CNFS[position], 1 - self.uplinks.chosen[position]);
        self.uplinks.chosen[position] = uplink;
        self.tell(format!("{cnf} now leaves by {}", UPLINKS[uplink].0));
        self.site.patch(&route_path(cnf), json!({"spec": spec(cnf, uplink)}));
        self.tally.edits += 1;
    }

    /// It returns when the replica is healed.
    pub(super) fn take_uplink_down(&mut self, replica: &Replica) {
        let (device, _) = self.pick(&UPLINKS);
        replica.router().routes.take_down(device);
    }

    pub(super) fn wrong_routes(&self) -> Vec<String> {
        let mut wrong = Vec::new();
        for (cnf, replica) in &self.replicas {
            let (wanted, _) = UPLINKS[self.uplinks.chosen[CNFS.iter().position(|it| it == cnf).unwrap()]];
            let router = replica.router();
            // With no rule for the table, the controller cannot see what it lacks.
            let is_listed = router.kernel.all().iter().any(|rule| rule.table == WAN_TABLE);
            if is_listed && (devices(&router) != [Some(wanted); 2] || router.routes.of(WAN_TABLE).len() != 3) {
                wrong.push(format!("{} should leave by {wanted}: {:?}", replica.pod, router.routes.of(WAN_TABLE)));
            }
        }
        wrong
    }

    pub(super) fn check_route_history(&mut self) {
        self.tally.gaps.append(&mut self.uplinks.leaks.lock());
    }
}

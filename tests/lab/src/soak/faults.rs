//! What goes wrong in the soak. An outage lasts until the next fault on that replica, or the end of the round.

use std::{
    rc::Rc,
    thread::sleep,
    time::{Duration, Instant},
};

use super::{Soak, model::SECOND_TABLE, options};
use crate::{
    Controller, Replica, SlowWebhook,
    cnf::{LISTS, Nonsense, Route, SINGLE_RULES},
    ip, until, until_it,
};

impl Soak {
    pub(super) fn fault(&mut self) {
        let position = self.random.usize(..self.replicas.len());
        let (cnf, replica) = self.replicas[position].clone();
        self.tell(format!("fault on {}:", replica.pod));
        heal(&replica);
        let kind = match self.random.u32(..74) {
            70.. => {
                self.take_uplink_down(&replica);
                "uplink down"
            }
            0..6 => {
                replica.stop();
                "replica unreachable"
            }
            6..12 => {
                replica.hang(true);
                "replica hung"
            }
            12..17 => {
                replica.talk(Some(self.pick(&Nonsense::ALL)));
                "replica talks nonsense"
            }
            17..23 => {
                self.excuse_from_gates(&replica);
                let start_up = Duration::from_millis(self.random.u64(..200));
                self.site.restart_container(&replica, || sleep(start_up));
                "container restart"
            }
            23..26 => {
                replica.router().restart_mwan3();
                "mwan3 restart"
            }
            26..31 => {
                let mut lost = replica.router().kernel.all();
                lost.retain(|_| self.random.u32(..4) == 0);
                replica.router().kernel.lose_if(|rule| lost.contains(rule));
                "rules lost"
            }
            31..34 => {
                delete_records(&replica);
                "records deleted by someone else"
            }
            34..36 => {
                // If a pod leaves and the controller dies before the next reading, no one knows whose rule it was.
                self.settle_and_check();
                replica.between_writes(|router| router.lose_records());
                self.churn();
                self.settle_and_check();
                "records lost and rules kept"
            }
            36..40 => {
                replica.expire_sessions();
                "login expired"
            }
            40..43 => {
                let password = format!("p&ss={}", self.random.u32(..));
                self.site.secret(&format!("{cnf}-account"), "password", &password);
                for (_, replica) in self.replicas.iter().filter(|(of, _)| *of == cnf) {
                    replica.options().password.clone_from(&password);
                    replica.expire_sessions();
                }
                "password rotated"
            }
            43..46 => {
                let password = replica.options().password.clone();
                let new = self.site.replica(cnf, crate::cnf::Options { password, ..options(cnf) });
                new.require_login();
                self.excuse_from_gates(&replica);
                self.site.delete_pod(&replica.pod);
                self.check_history(cnf, &replica);
                self.replicas[position].1 = Rc::new(new);
                "replica replaced"
            }
            46..48 => {
                self.site.stop_api();
                sleep(Duration::from_millis(self.random.u64(..3000)));
                self.site.start_api();
                self.site.serves_applications();
                "API server outage"
            }
            60..63 => {
                self.slow_api.set_delay(Duration::from_millis(self.random.u64(500..6000)));
                self.churn_for(Duration::from_secs(3));
                "slow API writes"
            }
            63..65 => {
                self.slow_tenant.set_delay(SlowWebhook::HANG);
                "hung webhook in one namespace"
            }
            65..68 => {
                replica.router().short_listings = 1;
                self.churn_for(Duration::from_secs(1));
                "short kernel listing"
            }
            68..70 => {
                let addresses = self.model.members(cnf).into_keys().chain((0..90).map(ip));
                replica.router().refused = addresses.filter(|_| self.random.u32(..10) == 0).collect();
                "writes refused for some addresses"
            }
            // With an election these two wait for the lease to expire, so they are rarer there.
            48 if self.elects => self.freeze_leader(),
            49.. if !self.elects && self.random.u32(..4) > 0 => self.replace_leader(false),
            49 => self.replace_leader(false),
            _ => self.replace_leader(true),
        };
        self.count_fault(kind);
    }

    pub(super) fn count_fault(&mut self, kind: &'static str) {
        self.tell(kind.into());
        *self.tally.faults.entry(kind).or_default() += 1;
    }

    pub(super) fn heal(&self) {
        self.replicas.iter().for_each(|(_, replica)| heal(replica));
    }

    /// Slow writes last until the end of the round.
    pub(super) fn heal_api(&self) {
        [&self.slow_api, &self.slow_tenant].into_iter().for_each(|webhook| webhook.set_delay(Duration::ZERO));
    }

    fn churn_for(&mut self, time: Duration) {
        let start = Instant::now();
        while start.elapsed() < time {
            self.churn();
            self.check_gates();
            sleep(Duration::from_millis(200));
        }
    }

    fn leader(&self) -> usize {
        let find = || self.controllers.iter().position(Controller::leads);
        until_it("a controller leads", find, Option::is_some).unwrap()
    }

    fn replace_leader(&mut self, gently: bool) -> &'static str {
        let leader = self.leader();
        // A change just before makes it likely that a write is in flight.
        self.churn();
        let mut old = self.controllers.remove(leader);
        if gently {
            self.heal();
            old.process.signal("TERM");
            assert!(old.process.ends().success(), "{}", old.log());
        }
        drop(old);
        self.controllers.push(self.start_controller());
        if gently { "controller stopped" } else { "controller killed" }
    }

    fn freeze_leader(&mut self) -> &'static str {
        // A write that a hung replica sat on would land in the next leader's term.
        self.heal();
        let leader = self.leader();
        self.churn();
        self.controllers[leader].process.signal("STOP");
        self.churn();
        until("the standby leads", || self.controllers[1 - leader].leads());
        self.churn();
        self.controllers[leader].process.signal("CONT");
        "leader frozen"
    }
}

fn heal(replica: &Replica) {
    replica.resume();
    replica.hang(false);
    replica.talk(None);
    let mut router = replica.router();
    router.refused.clear();
    router.tears_records = Some(0);
    router.routes.down.clear();
    router.routes.add(SECOND_TABLE, Route::default_by("net2"));
}

/// With their rules, which is a loss by a fault and not by the controller.
fn delete_records(replica: &Replica) {
    replica.between_writes(|router| {
        router.kernel.flush(..);
        let lists = router.lists().into_iter().map(|(name, _)| format!("{LISTS}/{name}"));
        let names = router.single_rules.iter().filter_map(|rule| rule["name"].as_str());
        let pins =
            names.filter(|name| !router.torn_names().contains(name)).map(|name| format!("{SINGLE_RULES}/{name}"));
        lists.chain(pins).collect::<Vec<_>>().into_iter().for_each(|path| _ = router.call("DELETE", &path, ""));
    });
}

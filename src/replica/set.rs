//! Keeps a driver on every replica, and passes each change to those that it concerns.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    sync::Arc,
    time::Instant,
};

use tokio::sync::mpsc;

use super::{
    Desired, ReadSecrets, Settings,
    driver::{Driver, Message, Outbox},
    machine::{Event, Outcome},
};
use crate::{
    cnf::Dialling,
    model::{Change, DesiredState, Identity, Key, Leadership, News, Replica, Reports},
};

/// What every driver shares.
pub struct Environment {
    pub settings: Settings,
    pub dialling: Dialling,
    pub leadership: Leadership,
    pub read_secrets: ReadSecrets,
}

pub struct Replicas {
    environment: Arc<Environment>,
    drivers: BTreeMap<u64, Driver>,
    /// Drivers whose pod has gone in the middle of a write. A pod that inherits the address waits for that to end.
    finishing: BTreeMap<u64, Driver>,
    /// For each CNF, the addresses that a limit kept from their rules on the last of its replicas to go.
    over_limit: BTreeMap<Key, BTreeSet<Ipv4Addr>>,
    last_number: u64,
    outbox: mpsc::UnboundedSender<(u64, Message)>,
    inbox: mpsc::UnboundedReceiver<(u64, Message)>,
    news: Vec<(Identity, News)>,
}

/// What `Replicas::wake` has waited for.
pub struct Wake(Option<(u64, Message)>);

fn desired<'a>(state: &'a DesiredState, cnf: &Key) -> Option<Desired<'a>> {
    Some(Desired { state, cnf: state.cnfs.get(cnf)? })
}

fn find<'a>(state: &'a DesiredState, identity: &Identity) -> Option<&'a Replica> {
    state.cnfs.get(&identity.deployment)?.replicas.iter().find(|replica| replica.identity == *identity)
}

/// Tells the driver something, and lets it act on that.
fn drive(
    driver: &mut Driver,
    state: &DesiredState,
    news: &mut Vec<(Identity, News)>,
    tell: impl FnOnce(&mut Driver, Desired),
) {
    let Some(desired) = desired(state, &driver.identity.deployment) else { return };
    tell(driver, desired);
    driver.act(desired);
    let of_driver = driver.machine.take_news();
    if of_driver != News::default() {
        news.push((driver.identity.clone(), of_driver));
    }
}

impl Replicas {
    pub fn new(environment: Environment) -> Self {
        let (outbox, inbox) = mpsc::unbounded_channel();
        Self {
            environment: Arc::new(environment),
            drivers: BTreeMap::new(),
            finishing: BTreeMap::new(),
            over_limit: BTreeMap::new(),
            last_number: 0,
            outbox,
            inbox,
            news: Vec::new(),
        }
    }

    pub fn reports(&self) -> Reports<'_> {
        self.drivers.values().map(|driver| (&driver.identity.pod, driver.machine.report())).collect()
    }

    pub fn take_news(&mut self) -> Vec<(Identity, News)> {
        std::mem::take(&mut self.news)
    }

    pub fn is_writing(&self) -> bool {
        !self.finishing.is_empty() || self.drivers.values().any(|driver| driver.machine.is_writing())
    }

    /// Whether the replica has been read, and has nothing left to do.
    pub fn is_settled(&self, replica: &Identity) -> bool {
        self.drivers.values().any(|driver| driver.identity == *replica && driver.machine.is_settled())
    }

    pub fn follow(&mut self, change: &Change, state: &DesiredState) {
        if change.replicas {
            self.match_pods(state);
        }
        if change.cnfs.is_empty() && !change.pause {
            return;
        }
        for driver in self.drivers.values_mut() {
            let of_cnf = change.cnfs.get(&driver.identity.deployment);
            if of_cnf.is_some() || change.pause {
                let events = of_cnf.map(Event::Desire).into_iter().chain(change.pause.then_some(Event::Pause));
                drive(driver, state, &mut self.news, |it, desired| events.for_each(|event| it.handle(event, desired)));
            }
        }
    }

    /// Call when leadership has changed.
    pub fn act(&mut self, state: &DesiredState) {
        for driver in self.drivers.values_mut() {
            drive(driver, state, &mut self.news, |_, _| {});
        }
    }

    /// Waits until a request has ended or a machine's time has come. Nothing is lost if it is dropped.
    pub async fn wake(&mut self) -> Wake {
        match self.drivers.values().filter_map(|driver| driver.wake_at).min() {
            Some(at) => Wake(tokio::time::timeout_at(at.into(), self.inbox.recv()).await.ok().flatten()),
            None => Wake(self.inbox.recv().await),
        }
    }

    pub fn advance(&mut self, Wake(message): Wake, state: &DesiredState) {
        match message {
            Some((number, Message::Done(Outcome::Written | Outcome::Failed(_))))
                if self.finishing.contains_key(&number) =>
            {
                self.finishing.remove(&number);
                self.match_pods(state);
            }
            Some((number, message)) => {
                if let Some(driver) = self.drivers.get_mut(&number) {
                    drive(driver, state, &mut self.news, |driver, desired| driver.receive(message, desired));
                }
            }
            None => {}
        }
        // One at a time, so that no reply waits for the timers of every replica.
        let now = Instant::now();
        let due = self.drivers.values_mut().filter(|driver| driver.wake_at.is_some_and(|at| at <= now));
        if let Some(driver) = due.min_by_key(|driver| driver.wake_at) {
            drive(driver, state, &mut self.news, |_, _| {});
        }
    }

    fn start_driver(&mut self, identity: &Identity) {
        let sibling = self.drivers.values().find(|driver| driver.identity.deployment == identity.deployment);
        let over_limit = match sibling {
            Some(sibling) => sibling.machine.over_limit(),
            None => self.over_limit.get(&identity.deployment).cloned().unwrap_or_default(),
        };
        self.last_number += 1;
        let outbox = Outbox(self.last_number, self.outbox.clone());
        let mut driver = Driver::new(identity.clone(), self.environment.clone(), outbox);
        driver.machine.put_last(over_limit);
        self.drivers.insert(self.last_number, driver);
    }

    fn match_pods(&mut self, state: &DesiredState) {
        for (number, driver) in self.drivers.extract_if(.., |_, driver| find(state, &driver.identity).is_none()) {
            let applications = driver.machine.report().unconfirmed.clone();
            self.news.push((driver.identity.clone(), News { applications, ..News::default() }));
            self.over_limit.insert(driver.identity.deployment.clone(), driver.machine.over_limit());
            if driver.machine.is_writing() {
                self.finishing.insert(number, driver);
            }
        }
        self.over_limit.retain(|cnf, _| state.cnfs.contains_key(cnf));
        for Replica { identity, .. } in state.cnfs.values().flat_map(|cnf| &cnf.replicas) {
            if self.drivers.values().chain(self.finishing.values()).all(|it| it.identity.address != identity.address) {
                self.start_driver(identity);
            }
        }
        for driver in self.drivers.values_mut() {
            let Some(&Replica { life, terminating, .. }) = find(state, &driver.identity) else { continue };
            drive(driver, state, &mut self.news, |it, desired| it.handle(Event::Pod { life, terminating }, desired));
        }
    }
}

//! What the workers know of their replicas, for status, gates and metrics to read.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::Ipv4Addr,
};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use crate::{
    index::{Identity, Index, Key, Life, Problem, Replica},
    plan::{Generation, Refusal},
};

#[derive(Default)]
pub struct Report {
    /// The life of the replica in which the rest was learnt.
    pub life: Life,
    /// The wanted addresses that it steered at the last contact. One is taken out before its rule is.
    pub steered: BTreeSet<Ipv4Addr>,
    /// The last epoch at which a reading showed nothing left to do.
    pub settled: u64,
    pub fault: Option<Problem>,
    pub advice: Advice,
}

#[derive(Clone, Default, PartialEq)]
pub struct Advice {
    pub generation: Option<Generation>,
    pub lacks_route: bool,
    pub needs_restart: bool,
    pub unknown_rules: Vec<Ipv4Addr>,
    pub refused_lists: Vec<(String, Refusal)>,
}

/// How far a change to a report reaches.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub enum News {
    /// Only what was waiting on the CNF can be affected.
    Progress,
    Anything,
}

#[derive(Default)]
pub struct Reports {
    board: Mutex<Board>,
    pub changed: Notify,
}

#[derive(Default)]
pub struct Board {
    reports: HashMap<Identity, Report>,
    news: BTreeMap<Key, News>,
}

/// A replica with its report, if there is one from its present life.
pub struct ReplicaView<'a> {
    pub replica: Replica,
    pub report: Option<&'a Report>,
}

impl Reports {
    pub fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock()
    }

    /// `change` says whom it may concern, if anyone. A report from another life starts over.
    pub(super) fn update(&self, replica: &Identity, life: Life, change: impl FnOnce(&mut Report) -> Option<News>) {
        let mut board = self.board.lock();
        let is_new = board.reports.get(replica).is_none_or(|report| report.life != life);
        if is_new {
            board.reports.insert(replica.clone(), Report { life, ..Report::default() });
        }
        let news = board.reports.get_mut(replica).and_then(change).max(is_new.then_some(News::Anything));
        if let Some(news) = news {
            let known = board.news.entry(replica.deployment.clone()).or_insert(news);
            *known = news.max(*known);
            self.changed.notify_one();
        }
    }

    pub(super) fn withdraw(&self, replica: &Identity) {
        self.board.lock().reports.remove(replica);
    }
}

impl Board {
    pub fn take_news(&mut self) -> BTreeMap<Key, News> {
        std::mem::take(&mut self.news)
    }

    pub fn replicas(&self, index: &Index, cnf: &Key) -> Vec<ReplicaView<'_>> {
        let replicas = index.cnfs().get(cnf).map(|cnf| cnf.goal.borrow().replicas.clone()).unwrap_or_default();
        let view = |replica: Replica| ReplicaView {
            report: self.reports.get(&replica.identity).filter(|report| report.life == replica.life),
            replica,
        };
        replicas.into_iter().map(view).collect()
    }
}

impl ReplicaView<'_> {
    pub fn name(&self) -> &str {
        self.replica.identity.pod.name()
    }

    pub fn is_ready(&self) -> bool {
        self.replica.life.ready
    }

    pub fn fault(&self) -> Option<&Problem> {
        self.report?.fault.as_ref()
    }

    pub fn steers(&self, addresses: &[Ipv4Addr]) -> bool {
        self.report.is_some_and(|report| addresses.iter().all(|address| report.steered.contains(address)))
    }

    pub fn has_settled(&self, epoch: u64) -> bool {
        self.report.is_some_and(|report| report.settled >= epoch)
    }

    /// Why it is behind, as a sentence.
    pub fn holdup(&self) -> String {
        match self.fault() {
            Some(fault) => format!("Replica {}: {}.", self.name(), fault.message),
            None => format!("Replica {} is catching up.", self.name()),
        }
    }
}

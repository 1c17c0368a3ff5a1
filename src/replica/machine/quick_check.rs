//! The cheap read between full readings. It runs beside the writes, and notices a lost route or a silent flush.
//!
//! The CNF lists the routes of only those tables that some rule names, so a flush takes our tables off that list. A
//! rule that is added afterwards puts its table back, so a quick check that follows a write reads the kernel too.

use std::{
    collections::BTreeSet,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use tracing::{debug, info, warn};

use super::{Action, Desired, Machine, RETRY, Request};
use crate::model::{Generation, QuickCheck, Routes, Table, Write};

const PERIOD: Duration = Duration::from_secs(4);
/// A replica that has listed its routes is asked this many times more before they count as unknown, which opens gates.
const RETRIES: u8 = 2;

pub struct QuickChecks {
    at: Instant,
    under_way: Option<UnderWay>,
    follows_write: bool,
    /// Whether the last quick check found that the CNF cannot list its routes.
    is_blind: bool,
    retries_left: u8,
    /// Tables that were not listed although rules of ours seemed to name them.
    absent: BTreeSet<Table>,
}

struct UnderWay {
    since: Instant,
    expected: BTreeSet<Table>,
    /// The addresses that were being written meanwhile, of which the listing may show any state.
    written: BTreeSet<Ipv4Addr>,
    is_obsolete: bool,
}

impl QuickChecks {
    pub fn new(now: Instant) -> Self {
        Self {
            at: now,
            under_way: None,
            follows_write: false,
            is_blind: false,
            retries_left: 0,
            absent: BTreeSet::new(),
        }
    }

    pub fn start_over(&mut self, now: Instant) {
        let under_way = self.under_way.take().map(|quick_check| UnderWay { is_obsolete: true, ..quick_check });
        *self = Self { under_way, retries_left: self.retries_left, ..Self::new(now) };
    }

    pub fn since(&self) -> Option<Instant> {
        self.under_way.as_ref().map(|quick_check| quick_check.since)
    }

    pub fn hurry(&mut self, now: Instant) {
        self.at = now;
    }

    pub fn note_write(&mut self, write: &Write) {
        self.follows_write = true;
        self.under_way.iter_mut().for_each(|quick_check| quick_check.written.extend(write.addresses()));
    }

    /// A flush explains why tables were absent.
    pub fn note_loss(&mut self) {
        self.absent.clear();
    }
}

impl Machine {
    /// Nothing, while no quick check is to be made.
    pub(super) fn quick_check_at(&self, desired: Desired) -> Option<Instant> {
        let is_possible =
            self.has_quick_check() && self.link.is_open && !self.schedule.is_distrusted() && !self.is_stopping;
        let is_of_use = !desired.cnf.applications.is_empty() || self.planner.awaits_tables();
        (is_possible && is_of_use && self.quick_checks.under_way.is_none()).then_some(self.quick_checks.at)
    }

    pub(super) fn start_quick_check(&mut self, desired: Desired, now: Instant) -> Option<Action> {
        self.quick_check_at(desired).filter(|&at| at <= now)?;
        let written = match &self.request {
            Some(Request { action: Action::Write(write), .. }) => write.addresses().iter().copied().collect(),
            // The CNF runs three handlers at once, and a reading takes them all.
            Some(Request { action: Action::Read | Action::Connect, .. }) => return None,
            _ => BTreeSet::new(),
        };
        let with_rules = self.quick_checks.follows_write || !self.quick_checks.absent.is_empty();
        self.quick_checks.follows_write = !written.is_empty();
        self.quick_checks.at = now + PERIOD;
        self.quick_checks.under_way =
            Some(UnderWay { since: now, expected: self.planner.tables(), written, is_obsolete: false });
        Some(Action::QuickCheck { with_rules })
    }

    pub(super) fn finish_quick_check(&mut self, quick_check: Option<QuickCheck>, now: Instant) {
        let Some(UnderWay { expected, written, is_obsolete: false, .. }) = self.quick_checks.under_way.take() else {
            return;
        };
        // A reading finds the cause of a failure, and has the last word on a loss.
        let Some(QuickCheck { mut routes, rules }) = quick_check else { return self.schedule.distrust() };
        if rules.is_some_and(|rules| self.planner.differs_from_kernel(&rules, |address| !written.contains(&address))) {
            debug!("the quick check shows rules that are missing or new");
            self.schedule.distrust();
        }
        if self.request.is_none() && self.link.failures == 0 {
            self.note_success(now);
        }
        if routes.is_some() {
            self.quick_checks.retries_left = RETRIES;
        } else if self.quick_checks.retries_left > 0 {
            self.quick_checks.retries_left -= 1;
            return self.quick_checks.hurry(now + RETRY);
        }
        self.planner.learn_tables(routes.iter().flat_map(Routes::keys).copied());
        if let Some(routes) = &mut routes {
            let absent =
                self.planner.tables().into_iter().filter(|it| expected.contains(it) && !routes.contains_key(it));
            let absent: BTreeSet<_> = absent.collect();
            for table in &absent {
                if self.quick_checks.absent.contains(table) {
                    // The reading since found every rule, so this CNF leaves an empty table out.
                    routes.insert(*table, Vec::new());
                } else {
                    self.schedule.distrust();
                }
            }
            self.quick_checks.absent = absent;
        }
        self.quick_checks.is_blind = routes.is_none();
        self.publish_routes(routes, now);
    }

    pub(super) fn note_tables_named(&mut self, write: &Write, now: Instant) {
        match write {
            Write::AddList(_) | Write::AddPin(_) => self.await_routes([Table::WAN].into(), now),
            Write::AddRange(pin) if pin.table != Table::MAIN && !pin.is_guess => {
                self.await_routes([pin.table].into(), now)
            }
            _ => {}
        }
    }

    /// A table's routes can be read only once a rule names it, and the first pod's gate must wait for that.
    pub(super) fn await_routes(&mut self, mut tables: BTreeSet<Table>, now: Instant) {
        if !self.has_quick_check() || self.quick_checks.is_blind {
            return;
        }
        let routes = &mut self.report.routes;
        tables.retain(|table| routes.tables.as_ref().is_none_or(|listed| !listed.contains_key(table)));
        if !tables.is_subset(&routes.pending) {
            routes.pending.extend(tables);
            self.quick_checks.at = now;
        }
    }

    pub(super) fn has_quick_check(&self) -> bool {
        self.report.is_read && self.planner.generation() != Generation::ListsOnly && !self.settings.dry_run
    }

    fn publish_routes(&mut self, tables: Option<Routes>, now: Instant) {
        let in_use = self.planner.tables();
        let is_empty =
            |routes: &Option<Routes>, table| routes.as_ref().and_then(|it| it.get(table)).is_some_and(Vec::is_empty);
        for table in &in_use {
            match (is_empty(&self.report.routes.tables, table), is_empty(&tables, table)) {
                (false, true) => warn!("routing table {table} has no route, so its rules steer nothing"),
                (true, false) => info!("routing table {table} is no longer known to be empty"),
                _ => {}
            }
        }
        if let Some(routes) = tables.as_ref().and_then(|tables| tables.get(&Table::WAN)) {
            self.check_routes(routes, now);
        }
        let mut routes = self.report.routes.clone();
        routes.is_unread = false;
        // Its first rule is newer than the listing, or it has just been flushed. Either way no gate may open yet.
        let is_unlisted = |table: &Table| tables.as_ref().is_some_and(|listed| !listed.contains_key(table));
        routes.pending = in_use.into_iter().filter(is_unlisted).collect();
        // The main table changes with every neighbour, and is no application's.
        routes.tables = tables.map(|tables| tables.into_iter().filter(|(table, _)| table.is_for_uplinks()).collect());
        if !routes.pending.is_empty() {
            self.quick_checks.at = now;
        }
        self.news.every_application |= routes != self.report.routes;
        self.report.routes = routes;
    }
}

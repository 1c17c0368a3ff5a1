//! When a replica is read, and how far what was read can be trusted.
//!
//! A full reading fetches every record and rule, in place of a write. A quick check runs beside the writes, and fetches
//! the routes. The CNF lists only the tables that some rule names, so a flush of the rules shows there too. A rule that
//! is added afterwards puts its table back on that list, so a quick check that follows a write fetches the rules too.

use std::{
    collections::BTreeSet,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use tracing::debug;

use super::connection::RETRY;
use crate::{
    model::{QuickCheck, Reading, RouteTable, Routes, Rule, Table, Write},
    plan::RulePlanner,
};

/// For this long after a full reading, a deletion may rely on it.
const FRESH: Duration = Duration::from_secs(1);
/// While writes are waiting, full readings are on average three times their own length apart, within these bounds.
const LEAST_SPACING: Duration = Duration::from_secs(1);
const MOST_SPACING: Duration = Duration::from_secs(4);
/// This many may come closer together than that, since one small edit needs two or three.
const BURST: u32 = 4;
const QUICK_CHECK_PERIOD: Duration = Duration::from_secs(4);
/// A replica that has listed its routes is asked this many times more before they count as unknown, which opens gates.
const ROUTE_RETRIES: u8 = 2;

struct Timers {
    /// The periodic full reading is due.
    full_reading: Instant,
    /// The next quick check is due.
    quick_check: Instant,
    /// The last full reading stops being fresh.
    stale: Instant,
    /// The full readings so far have had their spacing. Each moves this on by its own.
    spaced: Instant,
}

struct QuickCheckUnderWay {
    since: Instant,
    /// The tables that rules of ours named when it began.
    expected: BTreeSet<Table>,
    /// The addresses that were being written meanwhile, of which the listing may show any state.
    written: BTreeSet<Ipv4Addr>,
    is_obsolete: bool,
}

/// What a quick check has found.
pub enum Checked {
    /// It failed, or the replica has restarted since.
    Nothing,
    /// The replica answered, but not with its routes. It will be asked again.
    NoRoutesYet,
    /// Nothing, if the replica cannot list them.
    Routes(Option<Routes>),
}

pub struct Reads {
    interval: Duration,
    timers: Timers,
    spacing: Duration,
    /// The replica may hold anything, so nothing is written until it is read in full.
    is_reading_required: bool,
    /// A listing that seemed to lack rules, while a second is made.
    first_listing: Option<Vec<Rule>>,
    quick_check: Option<QuickCheckUnderWay>,
    has_written_since_check: bool,
    cannot_list_routes: bool,
    route_retries: u8,
    /// Tables that the last quick check did not list although rules of ours seemed to name them.
    absent_tables: BTreeSet<Table>,
}

impl Reads {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self {
            interval,
            timers: Timers { full_reading: now + interval, quick_check: now, stale: now, spaced: now },
            spacing: LEAST_SPACING,
            is_reading_required: true,
            first_listing: None,
            quick_check: None,
            has_written_since_check: false,
            cannot_list_routes: false,
            route_retries: 0,
            absent_tables: BTreeSet::new(),
        }
    }

    /// Call when the replica has restarted or turned ready, or another process has led.
    pub fn start_over(&mut self, now: Instant) {
        let quick_check = self.quick_check.take().map(|check| QuickCheckUnderWay { is_obsolete: true, ..check });
        *self = Self { quick_check, route_retries: self.route_retries, ..Self::new(self.interval, now) };
    }

    pub fn require_reading(&mut self) {
        self.is_reading_required = true;
    }

    pub fn note_failure(&mut self) {
        self.first_listing = None;
        self.require_reading();
    }

    pub fn is_reading_required(&self) -> bool {
        self.is_reading_required
    }

    pub fn is_fresh(&self, now: Instant) -> bool {
        !self.is_reading_required && now < self.timers.stale
    }

    pub fn periodic_reading_at(&self) -> Instant {
        self.timers.full_reading
    }

    /// Whether a full reading that is wanted goes ahead of the writes that are waiting.
    pub fn may_go_first(&self, now: Instant) -> bool {
        self.timers.spaced <= now + self.spacing * (BURST - 1)
    }

    /// Returns the reading to go by. A rule counts as lost only if two in a row lack it, so there may be none yet.
    pub fn finish_reading(
        &mut self,
        mut reading: Reading,
        seems_lost: impl Fn(&Reading) -> bool,
        took: Duration,
        now: Instant,
    ) -> Option<Reading> {
        if let Some(mut first) = self.first_listing.take() {
            let second: BTreeSet<_> = reading.rules.iter().collect();
            first.retain(|rule| !second.contains(rule));
            reading.rules.extend(first);
            reading.rules.sort_by_key(|rule| rule.priority);
        } else if seems_lost(&reading) {
            debug!("rules seem to be missing; reading again");
            self.first_listing = Some(reading.rules);
            self.require_reading();
            return None;
        }
        self.is_reading_required = false;
        self.spacing = (took * 3).clamp(LEAST_SPACING, MOST_SPACING);
        self.timers.full_reading = now + self.interval;
        self.timers.stale = now + FRESH;
        self.timers.spaced = (self.timers.spaced.max(now) + self.spacing).min(now + self.spacing * BURST);
        Some(reading)
    }

    /// Nothing, while one is under way or a full reading must come first.
    pub fn quick_check_at(&self) -> Option<Instant> {
        (self.quick_check.is_none() && !self.is_reading_required).then_some(self.timers.quick_check)
    }

    pub fn quick_check_since(&self) -> Option<Instant> {
        self.quick_check.as_ref().map(|check| check.since)
    }

    pub fn hurry_quick_check(&mut self, now: Instant) {
        self.timers.quick_check = now;
    }

    pub fn cannot_list_routes(&self) -> bool {
        self.cannot_list_routes
    }

    pub fn note_write(&mut self, write: &Write) {
        self.has_written_since_check = true;
        if let Some(check) = &mut self.quick_check {
            check.written.extend(write.addresses());
        }
    }

    /// A flush explains why tables were absent.
    pub fn note_lost_rules(&mut self) {
        self.absent_tables.clear();
    }

    /// Returns whether it must fetch the kernel's rules too.
    pub fn begin_quick_check(&mut self, in_flight: Option<&Write>, planner: &RulePlanner, now: Instant) -> bool {
        let with_rules = self.has_written_since_check || !self.absent_tables.is_empty();
        let written = in_flight.into_iter().flat_map(Write::addresses).copied().collect();
        self.has_written_since_check = in_flight.is_some();
        self.timers.quick_check = now + QUICK_CHECK_PERIOD;
        self.quick_check =
            Some(QuickCheckUnderWay { since: now, expected: planner.tables(), written, is_obsolete: false });
        with_rules
    }

    /// Whatever looks wrong requires a full reading, which finds the cause and has the last word.
    pub fn finish_quick_check(&mut self, found: Option<QuickCheck>, planner: &RulePlanner, now: Instant) -> Checked {
        let Some(check) = self.quick_check.take().filter(|check| !check.is_obsolete) else { return Checked::Nothing };
        let Some(QuickCheck { mut routes, rules }) = found else {
            self.require_reading();
            return Checked::Nothing;
        };
        if rules.is_some_and(|rules| planner.differs_from_kernel(&rules, |address| !check.written.contains(&address))) {
            debug!("the quick check shows rules that are missing or new");
            self.require_reading();
        }
        match &mut routes {
            Some(routes) => {
                self.route_retries = ROUTE_RETRIES;
                self.check_tables(routes, &check.expected & &planner.tables());
            }
            None if self.route_retries > 0 => {
                self.route_retries -= 1;
                self.timers.quick_check = now + RETRY;
                return Checked::NoRoutesYet;
            }
            None => {}
        }
        self.cannot_list_routes = routes.is_none();
        Checked::Routes(routes)
    }

    fn check_tables(&mut self, routes: &mut Routes, mut in_use: BTreeSet<Table>) {
        in_use.retain(|table| !routes.contains_key(table));
        let absent_before = std::mem::replace(&mut self.absent_tables, in_use);
        for &table in &self.absent_tables {
            if absent_before.contains(&table) {
                // The full reading in between found every rule, so this CNF leaves an empty table out.
                routes.insert(table, RouteTable::default());
            } else {
                self.is_reading_required = true;
            }
        }
    }
}

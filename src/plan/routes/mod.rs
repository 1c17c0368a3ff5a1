//! Plans the writes to table 40. Today that is putting back a lost route whose record is still on the replica.
//!
//! A listing of the table that looks wrong starts a round: read the records, put one missing route back, and repeat
//! until each has had its try. The next listing shows which of them took. Each route backs off by itself.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use ipnet::Ipv4Net;

use crate::model::RouteRecord;

const FIRST_BACKOFF: Duration = Duration::from_secs(2);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// A route can be added and lost between two listings, so the records are also read this often with no sign of a loss.
const RECHECK: Duration = Duration::from_secs(60);

/// The next request that the routes need.
#[derive(Clone, Debug, PartialEq)]
pub enum RouteStep {
    /// The records are read before each PUT, since a PUT would make again a record that has been deleted.
    ReadRecords,
    Put(RouteRecord),
}

/// A route that was put back, and that no listing has shown since.
struct Attempt {
    destination: Ipv4Net,
    count: u32,
    retry_at: Instant,
}

#[derive(Default)]
pub struct RoutePlanner {
    /// The destinations in the table's last listing.
    listed: BTreeSet<Ipv4Net>,
    /// Nothing, between rounds.
    step: Option<RouteStep>,
    /// The destinations that this round has put back.
    tried: BTreeSet<Ipv4Net>,
    /// By the record's name.
    attempts: BTreeMap<String, Attempt>,
    /// When a listing starts a round even though the table has not changed. Nothing stands for at once.
    next_round_at: Option<Instant>,
    failed_reads: u32,
}

fn backoff(attempts: u32) -> Duration {
    FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(attempts - 1)).min(LONGEST_BACKOFF)
}

impl RoutePlanner {
    /// Takes a listing of the table, and returns the names of the records whose routes it shows to be restored.
    pub fn observe_table(&mut self, routes: &[Ipv4Net], now: Instant) -> Vec<String> {
        let listed: BTreeSet<_> = routes.iter().copied().collect();
        let has_lost_a_route = !self.listed.is_subset(&listed);
        let is_due = self.next_round_at.is_none_or(|at| at <= now);
        if has_lost_a_route || is_due {
            self.step.get_or_insert(RouteStep::ReadRecords);
        }
        self.listed = listed;
        let restored = self.attempts.extract_if(.., |_, attempt| self.listed.contains(&attempt.destination));
        restored.map(|(name, _)| name).collect()
    }

    pub fn next_step(&self) -> Option<&RouteStep> {
        self.step.as_ref()
    }

    /// Takes the records. Returns whether that ends a round which has written, so that the table should be listed.
    pub fn observe_records(&mut self, records: Vec<RouteRecord>, now: Instant) -> bool {
        self.failed_reads = 0;
        self.attempts.retain(|name, _| records.iter().any(|record| record.name == *name));
        let missing: Vec<_> = records.into_iter().filter(|it| !self.listed.contains(&it.destination)).collect();
        let retry_at = |record: &RouteRecord| self.attempts.get(&record.name).map_or(now, |it| it.retry_at);
        let count = |record: &&RouteRecord| self.attempts.get(&record.name).map_or(0, |it| it.count);
        let due = missing.iter().filter(|it| retry_at(it) <= now && !self.tried.contains(&it.destination));
        if let Some(record) = due.min_by_key(count) {
            self.step = Some(RouteStep::Put(record.clone()));
            return false;
        }
        self.next_round_at = missing.iter().map(retry_at).chain([now + RECHECK]).min();
        self.step = None;
        !std::mem::take(&mut self.tried).is_empty()
    }

    pub fn fail_to_read_records(&mut self, now: Instant) {
        self.failed_reads += 1;
        self.abandon_round();
        self.next_round_at = Some(now + backoff(self.failed_reads));
    }

    /// Call when a PUT has ended, however: the CNF confirms one that adds no route, so only a listing can tell.
    pub fn finish_put(&mut self, record: &RouteRecord, now: Instant) {
        let count = self.attempts.get(&record.name).map_or(0, |attempt| attempt.count) + 1;
        let attempt = Attempt { destination: record.destination, count, retry_at: now + backoff(count) };
        self.attempts.insert(record.name.clone(), attempt);
        self.tried.insert(record.destination);
        self.step = Some(RouteStep::ReadRecords);
    }

    /// Call when the next step cannot be taken at once. The next listing starts the round again.
    pub fn abandon_round(&mut self) {
        if self.step.take().is_some() {
            self.tried.clear();
            self.next_round_at = None;
        }
    }
}

//! Addresses whose writes fail or have no effect. They are tried again apart, so that they hold up no others.

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use crate::{
    model::{Problem, Reason},
    plan::LIST_SIZE,
};

const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(4);
/// An address that has given up on deleting its list tries that again after this long.
const FORGET_AFTER: Duration = Duration::from_secs(60);
/// Fewer failures than this can be an expired login, a restart, or another address in the same write.
const REPORTED_FROM: u32 = 3;

struct Failures {
    count: u32,
    retry_at: Instant,
    problem: Problem,
}

#[derive(Default)]
pub struct Backoff {
    by_address: BTreeMap<Ipv4Addr, Failures>,
    /// Keeps many failing addresses together from taking all of the replica's time.
    retry_at: Option<Instant>,
}

impl Backoff {
    pub fn note_failure(&mut self, address: Ipv4Addr, problem: &Problem, took: Duration, now: Instant) {
        let new = || Failures { count: 0, retry_at: now, problem: problem.clone() };
        let failures = self.by_address.entry(address).or_insert_with(new);
        failures.count += 1;
        if failures.count <= REPORTED_FROM || failures.problem.reason != problem.reason {
            failures.problem = problem.clone();
        }
        if failures.count > 1 {
            let delay = (FIRST_DELAY * failures.count.min(8).pow(2) / 8).min(LONGEST_DELAY);
            // A write that hangs holds up all the others, so it is tried seldom.
            failures.retry_at = now + delay.max(took * 4);
            self.retry_at = Some(now + FIRST_DELAY);
        }
    }

    pub fn note_no_effect(&mut self, address: Ipv4Addr, now: Instant) {
        let message = "it confirms writes that do not show when it is read again; check the CNF's log, and that its \
                       container may run `ip rule` (NET_ADMIN)";
        self.note_failure(address, &Problem::new(Reason::WritesHaveNoEffect, message), Duration::ZERO, now);
    }

    /// Call after a reading, with whether an address has nothing left to do even if it may share lists.
    pub fn forget_settled(&mut self, now: Instant, mut is_settled: impl FnMut(Ipv4Addr) -> bool) {
        self.by_address.retain(|&address, failures| now < failures.retry_at + FORGET_AFTER && !is_settled(address));
    }

    pub fn failures(&self, address: Ipv4Addr) -> u32 {
        self.by_address.get(&address).map_or(0, |failures| failures.count)
    }

    /// Each failure halves the list that the address may share, until the one that is refused stands alone.
    pub fn list_room(&self, address: Ipv4Addr) -> usize {
        LIST_SIZE.checked_shr(self.failures(address)).unwrap_or(0).max(1)
    }

    pub fn avoids_shared_lists(&self, address: Ipv4Addr) -> bool {
        self.failures(address) > 1
    }

    pub fn must_wait(&self, address: Ipv4Addr, now: Instant) -> bool {
        let Some(failures) = self.by_address.get(&address).filter(|failures| failures.count > 1) else { return false };
        now < failures.retry_at || self.retry_at.is_some_and(|at| now < at)
    }

    /// Nothing, until the address has failed often enough to be the one at fault.
    pub fn problem(&self, address: Ipv4Addr) -> Option<&Problem> {
        self.by_address.get(&address).filter(|it| it.count >= REPORTED_FROM).map(|failures| &failures.problem)
    }

    pub fn problems(&self) -> impl Iterator<Item = (Ipv4Addr, &Problem)> {
        self.by_address.keys().filter_map(|&address| Some((address, self.problem(address)?)))
    }
}

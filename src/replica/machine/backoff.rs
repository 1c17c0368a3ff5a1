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

struct Refusal {
    attempts: u32,
    retry_at: Instant,
    problem: Problem,
}

#[derive(Default)]
pub struct Backoff {
    by_address: BTreeMap<Ipv4Addr, Refusal>,
    /// Keeps many refused addresses together from taking all of the replica's time.
    retry_at: Option<Instant>,
}

impl Backoff {
    pub fn note(&mut self, address: Ipv4Addr, problem: &Problem, took: Duration, now: Instant) {
        let new = || Refusal { attempts: 0, retry_at: now, problem: problem.clone() };
        let refusal = self.by_address.entry(address).or_insert_with(new);
        refusal.attempts += 1;
        if refusal.attempts <= REPORTED_FROM || refusal.problem.reason != problem.reason {
            refusal.problem = problem.clone();
        }
        if refusal.attempts > 1 {
            // A write that hangs holds up all the others, so it is tried seldom.
            let delay = (FIRST_DELAY * refusal.attempts.pow(2).min(64) / 8).min(LONGEST_DELAY).max(took * 4);
            (refusal.retry_at, self.retry_at) = (now + delay, Some(now + FIRST_DELAY));
        }
    }

    pub fn note_no_effect(&mut self, address: Ipv4Addr, now: Instant) {
        let message = "it confirms writes that do not show when it is read again; check the CNF's log, and that its \
                       container may run `ip rule` (NET_ADMIN)";
        self.note(address, &Problem::new(Reason::WritesHaveNoEffect, message), Duration::ZERO, now);
    }

    /// Call after a reading, with whether an address has nothing left to do even if it does not go alone.
    pub fn forget_settled(&mut self, now: Instant, mut is_settled: impl FnMut(Ipv4Addr) -> bool) {
        self.by_address.retain(|&address, refusal| now < refusal.retry_at + FORGET_AFTER && !is_settled(address));
    }

    pub fn attempts(&self, address: Ipv4Addr) -> u32 {
        self.by_address.get(&address).map_or(0, |refusal| refusal.attempts)
    }

    /// Each failure halves the list that the address may share, until the one that is refused stands alone.
    pub fn list_room(&self, address: Ipv4Addr) -> usize {
        LIST_SIZE.checked_shr(self.attempts(address)).unwrap_or(0).max(1)
    }

    pub fn goes_alone(&self, address: Ipv4Addr) -> bool {
        self.attempts(address) > 1
    }

    pub fn must_wait(&self, address: Ipv4Addr, now: Instant) -> bool {
        self.by_address
            .get(&address)
            .is_some_and(|it| it.attempts > 1 && Some(now) < self.retry_at.max(Some(it.retry_at)))
    }

    pub fn problem(&self, address: Ipv4Addr) -> Option<&Problem> {
        self.by_address.get(&address).filter(|it| it.attempts >= REPORTED_FROM).map(|refusal| &refusal.problem)
    }

    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.by_address.keys().copied()
    }
}

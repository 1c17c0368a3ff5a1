//! When a replica is next read in full, and how far the last reading can be trusted.

use std::time::{Duration, Instant};

/// For this long after a reading, a deletion may rely on it.
const FRESH: Duration = Duration::from_secs(1);
/// While writes are waiting, readings are three times their own length apart, within these bounds.
const LEAST_SPACING: Duration = Duration::from_secs(1);
const MOST_SPACING: Duration = Duration::from_secs(4);

pub struct Schedule {
    interval: Duration,
    /// When the last reading ended, and how long it took.
    last: (Instant, Duration),
    /// The replica may hold anything, so nothing is written until it is read.
    is_distrusted: bool,
    slowest_answer: Duration,
}

impl Schedule {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self { interval, last: (now, Duration::ZERO), is_distrusted: true, slowest_answer: Duration::ZERO }
    }

    pub fn distrust(&mut self) {
        self.is_distrusted = true;
    }

    pub fn is_distrusted(&self) -> bool {
        self.is_distrusted
    }

    pub fn note_reading(&mut self, took: Duration, now: Instant) {
        (self.last, self.is_distrusted) = ((now, took), false);
    }

    pub fn is_fresh(&self, now: Instant) -> bool {
        !self.is_distrusted && now - self.last.0 < FRESH
    }

    pub fn check_at(&self) -> Instant {
        self.last.0 + self.interval
    }

    /// Whether a reading that is wanted goes ahead of the writes that are waiting.
    pub fn is_readings_turn(&self, now: Instant) -> bool {
        now - self.last.0 >= (self.last.1 * 3).clamp(LEAST_SPACING, MOST_SPACING)
    }

    /// A slow answer is forgotten over the next few.
    pub fn note_answer(&mut self, took: Duration) {
        self.slowest_answer = took.max(self.slowest_answer * 3 / 4);
    }

    pub fn slowest_answer(&self) -> Duration {
        self.slowest_answer
    }
}

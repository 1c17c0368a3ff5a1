//! When to take the Lease and how long it allows writing. Pure, and timed on this process's clock alone.
//!
//! A leader has two proofs that nobody else writes. After a renewal, a standby must see the Lease stand still and then
//! wait out its takeover. After a read that shows the Lease as ours, it must still wait out its takeover. The second
//! needs no write, so admission webhooks that delay or refuse renewals do not stop a leader.
//!
//! A leader survives Lease writes of up to 34 s, the API server's own limit, while reads take under 3 s. It then promises
//! a longer Lease, so a dead one is replaced later. A standby that was itself cut off or frozen takes no Lease for 13 s,
//! so that it does not act on stale caches. A write in flight to a hung replica delays a handover by up to its 30 s.

use std::time::Duration;

use tokio::time::Instant;

/// What a Lease promises observers while writes are quick: its holder renews it within this time.
pub const DURATION: Duration = Duration::from_secs(15);
/// Enough for writes that take the API server's limit of 34 s.
pub const LONGEST_DURATION: Duration = Duration::from_secs(75);
pub const RENEW_EVERY: Duration = Duration::from_secs(2);
/// How long after the start of a renewal, and of a read, the leader may still start a write.
const AFTER_RENEWAL: Duration = Duration::from_secs(10);
const AFTER_READ: Duration = Duration::from_secs(3);
/// Whoever takes the Lease from a holder writes nothing for this long.
const TAKEOVER_WAIT: Duration = Duration::from_millis(7500);
/// A standby takes the Lease this long before it expires, so that the wait adds little to a handover.
const HEAD_START: Duration = Duration::from_secs(6);
/// By then a watch that died in the same outage has been noticed.
const RECOVERY: Duration = Duration::from_secs(13);

#[derive(Clone, Debug, PartialEq)]
pub enum Holder {
    Us,
    Other {
        version: String,
        duration: Duration,
    },
    /// The last holder gave it up, with no write in flight.
    Nobody,
    NoLease,
}

#[derive(Default)]
pub struct Timing {
    /// Another holder's version of the Lease, and when it may be taken if it stays so.
    rival: Option<(String, Instant)>,
    /// While the Lease is ours: from when until when writes may start.
    tenure: Option<(Instant, Instant)>,
    last_outage: Option<Instant>,
    last_suspension: Option<Instant>,
    last_write_took: Duration,
}

impl Timing {
    pub fn read(&mut self, holder: Holder, asked: Instant, answered: Instant) {
        match holder {
            Holder::Us => self.hold(asked, AFTER_READ, answered),
            Holder::Other { version, duration } => {
                self.tenure = None;
                self.rival.take_if(|(known, _)| *known != version);
                let stands_still = duration.clamp(DURATION, LONGEST_DURATION) - HEAD_START;
                self.rival.get_or_insert((version, answered + stands_still));
            }
            Holder::Nobody => (self.tenure, self.rival) = (None, None),
            // The last holder of a deleted Lease may be writing yet, be that a rival or we.
            Holder::NoLease => {}
        }
    }

    pub fn read_failed(&mut self, now: Instant) {
        self.last_outage = Some(now);
    }

    pub fn wrote(&mut self, asked: Instant, answered: Instant) {
        self.last_write_took = answered - asked;
        self.hold(asked, AFTER_RENEWAL, answered);
    }

    /// The clock has missed an unknown time, so nothing that was asked before now proves anything.
    pub fn was_suspended(&mut self, now: Instant) {
        self.last_suspension = Some(now);
        self.tenure = self.tenure.map(|(from, _)| (from, now));
    }

    fn hold(&mut self, asked: Instant, good_for: Duration, now: Instant) {
        let until = if Some(asked) < self.last_suspension { asked } else { asked + good_for };
        let from = if self.rival.take().is_some() { now + TAKEOVER_WAIT } else { now };
        let tenure = self.tenure.get_or_insert((from, until));
        tenure.1 = tenure.1.max(until);
    }

    pub fn is_holder(&self) -> bool {
        self.tenure.is_some()
    }

    pub fn may_take(&self, now: Instant) -> bool {
        self.rival.as_ref().is_none_or(|(_, takeable)| now >= *takeable)
            && self.last_outage.is_none_or(|outage| now >= outage + RECOVERY)
    }

    /// Until when writes may start, if they may now.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        self.tenure.filter(|&(from, until)| from <= now && now < until).map(|(_, until)| until)
    }

    /// Giving the Lease up lets the next holder write at once, which the one before us may not be ready for.
    pub fn may_give_up(&self, now: Instant) -> bool {
        self.rival.is_none() && self.tenure.is_none_or(|(from, _)| from <= now)
    }

    /// When to renew next, after a renewal that began at `last`.
    pub fn next_renewal(&self, last: Instant) -> Instant {
        let start_of_writing = self.tenure.map(|(from, _)| from).filter(|&from| from > last + self.last_write_took);
        start_of_writing.map_or(last + RENEW_EVERY, |from| from.min(last + RENEW_EVERY))
    }

    /// A renewal's time is stamped as it is sent, and shows until the next one has gone through.
    pub fn duration(&self) -> Duration {
        (2 * self.last_write_took + Duration::from_secs(5)).clamp(DURATION, LONGEST_DURATION)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Leadership;

    /// Times are seconds from the start of a story.
    #[derive(Clone, Copy, Debug)]
    enum Event {
        Wrote(f64, f64),
        Ours(f64, f64),
        /// With the version and the duration of the Lease.
        Rival(f64, u32, u64),
        GivenUp(f64),
        Deleted(f64),
        Outage(f64),
        Suspended(f64),
    }
    use Event::*;

    fn after(story: &[Event]) -> (Timing, impl Fn(f64) -> Instant) {
        let (mut timing, start) = (Timing::default(), Instant::now());
        let at = move |seconds| start + Duration::from_secs_f64(seconds);
        for &event in story {
            match event {
                Wrote(asked, answered) => timing.wrote(at(asked), at(answered)),
                Ours(asked, answered) => timing.read(Holder::Us, at(asked), at(answered)),
                Rival(time, version, seconds) => {
                    let rival = Holder::Other { version: version.to_string(), duration: Duration::from_secs(seconds) };
                    timing.read(rival, at(time), at(time));
                }
                GivenUp(time) => timing.read(Holder::Nobody, at(time), at(time)),
                Deleted(time) => timing.read(Holder::NoLease, at(time), at(time)),
                Suspended(time) => timing.was_suspended(at(time)),
                Outage(time) => timing.read_failed(at(time)),
            }
        }
        (timing, at)
    }

    #[test]
    fn a_standby_takes_the_lease_at_these_times_and_no_sooner() {
        let cases: [(&[Event], f64); 9] = [
            (&[Deleted(1.)], 1.),
            (&[Rival(0., 1, 15), GivenUp(1.)], 1.),
            (&[Rival(0., 1, 15), Rival(5., 1, 15)], 9.),
            (&[Rival(0., 1, 15), Rival(5., 2, 15)], 14.),
            (&[Rival(0., 1, 15), Deleted(1.)], 9.),
            (&[Rival(0., 1, 45)], 39.),
            (&[Rival(0., 1, 1)], 9.),
            (&[Rival(0., 1, 86_400)], 69.),
            (&[Outage(2.), GivenUp(3.)], 15.),
        ];
        for (story, time) in cases {
            let (timing, at) = after(story);
            assert!(timing.may_take(at(time)) && (time == 1. || !timing.may_take(at(time - 0.1))), "{story:?}");
        }
    }

    #[test]
    fn writes_may_start_until_these_deadlines() {
        let cases: [(&[Event], f64, Option<f64>); 14] = [
            (&[Wrote(0., 0.1)], 0.1, Some(10.)),
            (&[Wrote(0., 4.)], 4., Some(10.)),
            (&[Wrote(0., 0.1)], 10., None),
            (&[Wrote(0., 0.1), Ours(1., 1.1)], 2., Some(10.)),
            (&[Wrote(0., 0.1), Ours(31., 31.1), Wrote(2., 32.)], 32., Some(34.)),
            (&[Wrote(0., 0.1), Ours(9., 60.)], 60., None),
            (&[Wrote(0., 0.1), Rival(1., 2, 15)], 1., None),
            (&[Wrote(0., 0.1), GivenUp(1.)], 1., None),
            (&[Rival(0., 1, 15), GivenUp(1.), Wrote(1., 1.1)], 1.1, Some(11.)),
            (&[Rival(0., 1, 15), Wrote(9., 10.), Wrote(16., 16.)], 17.4, None),
            (&[Rival(0., 1, 15), Wrote(9., 10.), Wrote(16., 16.)], 17.5, Some(26.)),
            (&[Wrote(0., 0.1), Suspended(3.), Wrote(2., 3.1)], 3.1, None),
            (&[Wrote(0., 0.1), Suspended(3.), Wrote(4., 4.1)], 4.1, Some(14.)),
            // A takeover whose answer was lost.
            (&[Rival(0., 1, 15), Ours(20., 20.)], 20., None),
        ];
        for (story, now, deadline) in cases {
            let (timing, at) = after(story);
            assert_eq!(timing.deadline(at(now)), deadline.map(&at), "{story:?} at {now}");
        }
    }

    #[test]
    fn a_leaders_last_write_ends_before_its_successors_first() {
        assert!(AFTER_READ + Leadership::GRACE < TAKEOVER_WAIT);
        assert!(AFTER_RENEWAL + Leadership::GRACE < DURATION - HEAD_START + TAKEOVER_WAIT);
    }

    #[test]
    fn a_lease_that_was_just_taken_from_a_holder_is_not_given_up() {
        let (timing, at) = after(&[Rival(0., 1, 15), Wrote(9., 9.)]);
        assert_eq!([16., 16.5].map(|now| timing.may_give_up(at(now))), [false, true]);
        assert_eq!([9., 15., 16.5].map(|last| timing.next_renewal(at(last))), [11., 16.5, 18.5].map(&at));
    }

    #[test]
    fn slow_writes_lengthen_the_duration() {
        for (took, seconds) in [(0.1, 15), (4., 15), (10., 25), (30., 65), (600., 75)] {
            assert_eq!(after(&[Wrote(0., took)]).0.duration().as_secs(), seconds);
        }
    }
}

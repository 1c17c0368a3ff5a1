//! Which replicas answer a pod's probes, and which of them a link should use. No I/O, and the caller has the clock.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::Duration,
};

use tokio::time::Instant;

const INTERVAL: Duration = Duration::from_secs(1);
/// A replica that no link uses is probed only once in this many intervals, and whenever another misses a probe.
const STANDBY_INTERVALS: u32 = 5;
/// A probe with no answer is repeated this soon, and then half as late again each time. A new link thus turns green
/// just after its other end is set up.
const FIRST_RETRY: Duration = Duration::from_millis(10);
/// This many take 2.6 s. Counting probes and not time means that an agent which was frozen blames no replica.
const LOST_FOR_SILENCE: u32 = 12;

/// Ordered from the best choice to the worst.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Health {
    Answers,
    /// Its first probes are under way.
    Unknown,
    Silent,
}

#[derive(Clone, Debug)]
struct Probed {
    health: Health,
    /// Probes sent since the last answer.
    unanswered: u32,
    due: Instant,
    is_in_use: bool,
}

/// The state of one pod's probes. Every listed replica is probed, so that a move goes to one that is known to answer.
#[derive(Clone, Debug)]
pub struct Probes {
    /// Regular probes are due a whole number of intervals after this. All pods share it, since sending their probes
    /// together costs far less than waking up for each.
    epoch: Instant,
    replicas: BTreeMap<Ipv4Addr, Probed>,
}

impl Probes {
    pub fn new(epoch: Instant) -> Self {
        Self { epoch, replicas: BTreeMap::new() }
    }

    pub fn aim_at(&mut self, listed: &BTreeSet<Ipv4Addr>, in_use: &[Option<Ipv4Addr>], now: Instant) {
        self.replicas.retain(|replica, _| listed.contains(replica));
        for &replica in listed {
            let unknown = Probed { health: Health::Unknown, unanswered: 0, due: now, is_in_use: false };
            let probed = self.replicas.entry(replica).or_insert(unknown);
            let is_in_use = in_use.contains(&Some(replica));
            if is_in_use && !probed.is_in_use {
                probed.due = now;
            }
            probed.is_in_use = is_in_use;
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.replicas.values().map(|it| it.due).min()
    }

    /// The replicas to which a probe must be sent now.
    pub fn take_due(&mut self, now: Instant) -> Vec<Ipv4Addr> {
        // What has silenced one replica may have silenced the others, and that must be known before a move.
        if self.replicas.values().any(|probed| probed.due <= now && probed.unanswered == 1) {
            for probed in self.replicas.values_mut().filter(|probed| probed.unanswered == 0) {
                probed.due = now;
            }
        }
        let mut due = Vec::new();
        for (&replica, probed) in self.replicas.iter_mut().filter(|(_, probed)| probed.due <= now) {
            if probed.unanswered == LOST_FOR_SILENCE {
                probed.health = Health::Silent;
            }
            probed.due = now + FIRST_RETRY.mul_f64(1.5_f64.powi(probed.unanswered.cast_signed())).min(INTERVAL);
            probed.unanswered = LOST_FOR_SILENCE.min(probed.unanswered + 1);
            due.push(replica);
        }
        due
    }

    pub fn answered(&mut self, replica: Ipv4Addr, now: Instant) {
        if let Some(probed) = self.replicas.get_mut(&replica) {
            let passed = (now - self.epoch).div_duration_f64(INTERVAL) as u32;
            let ahead = if probed.is_in_use { 1 } else { STANDBY_INTERVALS };
            let due = self.epoch + INTERVAL * passed.saturating_add(ahead);
            *probed = Probed { health: Health::Answers, unanswered: 0, due, ..*probed };
        }
    }

    pub fn health(&self, replica: Ipv4Addr) -> Health {
        self.replicas.get(&replica).map_or(Health::Unknown, |it| it.health)
    }

    /// A move breaks the connections that the CNF translates, so a link stays while its replica is listed, unless that
    /// is silent and another answers.
    pub fn choose(&self, listed: &[Ipv4Addr], in_use: Option<Ipv4Addr>) -> Option<Ipv4Addr> {
        let best = listed.iter().copied().min_by_key(|&replica| self.health(replica))?;
        let should_leave = |replica| self.health(replica) == Health::Silent && self.health(best) == Health::Answers;
        Some(in_use.filter(|replica| listed.contains(replica) && !should_leave(*replica)).unwrap_or(best))
    }
}

#[cfg(test)]
mod tests {
    use super::{Health::*, *};

    const A: Ipv4Addr = Ipv4Addr::new(10, 244, 0, 1);
    const B: Ipv4Addr = Ipv4Addr::new(10, 244, 0, 2);
    const GONE: Ipv4Addr = Ipv4Addr::new(10, 244, 0, 3);

    #[test]
    fn a_link_stays_put_while_its_replica_works() {
        for (a, b, in_use, expected) in [
            (Unknown, Unknown, None, A),
            (Silent, Unknown, None, B),
            (Answers, Answers, Some(B), B),
            // As just after the agent has started.
            (Answers, Unknown, Some(B), B),
            (Answers, Silent, Some(B), A),
            (Unknown, Silent, Some(B), B),
            (Silent, Silent, Some(B), B),
            (Unknown, Answers, Some(GONE), B),
            (Silent, Silent, Some(GONE), A),
        ] {
            let probed = |health| Probed { health, unanswered: 0, due: Instant::now(), is_in_use: false };
            let probes = Probes { epoch: Instant::now(), replicas: [(A, probed(a)), (B, probed(b))].into() };
            assert_eq!(probes.choose(&[A, B], in_use), Some(expected), "{a:?} {b:?} {in_use:?}");
        }
        assert_eq!(Probes::new(Instant::now()).choose(&[], Some(A)), None);
    }

    #[test]
    fn silence_shows_within_four_seconds_of_the_last_answer_and_one_answer_ends_it() {
        let start = Instant::now();
        let mut probes = Probes::new(start);
        probes.aim_at(&[A].into(), &[Some(A)], start);
        probes.answered(A, start);
        let mut now = start;
        while probes.health(A) == Answers {
            now = probes.next_due().unwrap();
            assert_eq!(probes.take_due(now), [A]);
        }
        assert!((3.0..4.0).contains(&(now - start).as_secs_f64()), "{:?}", now - start);
        assert_eq!(probes.next_due(), Some(now + INTERVAL));
        probes.answered(A, now);
        assert_eq!(probes.health(A), Answers);
    }

    #[test]
    fn a_standby_is_probed_seldom_until_the_replica_in_use_misses_a_probe() {
        let start = Instant::now();
        let mut probes = Probes::new(start);
        probes.aim_at(&[A, B].into(), &[Some(A)], start);
        probes.answered(A, start + INTERVAL / 3);
        probes.answered(B, start + INTERVAL / 3);
        assert_eq!(probes.next_due(), Some(start + INTERVAL));
        assert_eq!(probes.take_due(start + INTERVAL), [A]);
        assert_eq!(probes.take_due(start + INTERVAL + FIRST_RETRY), [A, B]);
    }

    #[test]
    fn an_agent_that_was_frozen_blames_no_replica() {
        let start = Instant::now();
        let mut probes = Probes::new(start);
        probes.aim_at(&[A].into(), &[Some(A)], start);
        probes.answered(A, start);
        probes.take_due(start + INTERVAL);
        probes.take_due(start + 600 * INTERVAL);
        assert_eq!(probes.health(A), Answers);
    }
}

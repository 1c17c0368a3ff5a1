//! Notices that this process was stopped, starved of CPU or suspended with its machine.

use std::{
    sync::LazyLock,
    thread,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;

const LOOK_EVERY: Duration = Duration::from_millis(400);
const SHORTEST_FREEZE: Duration = Duration::from_secs(2);
/// Less than the margin between a leader's last write and its successor's first.
const SHORTEST_SUSPENSION: Duration = Duration::from_millis(400);

/// A thread keeps looking at the clock, so that a process that is only busy is not taken for frozen.
static CLOCK: LazyLock<Mutex<Clock>> = LazyLock::new(|| {
    thread::spawn(|| {
        loop {
            thread::sleep(LOOK_EVERY);
            Freezes::so_far();
        }
    });
    Mutex::new(Clock { monotonic: Instant::now(), wall: SystemTime::now(), freezes: Freezes::default() })
});

/// How often the process has stood still. Compare with an earlier value to learn whether it has since.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Freezes {
    pub count: u64,
    /// The times that the monotonic clock stood still as well, so that its deadlines prove nothing.
    pub suspensions: u64,
}

impl Freezes {
    /// Looks at the clock itself, since the thread may not be the first to wake.
    pub fn so_far() -> Self {
        CLOCK.lock().look(Instant::now(), SystemTime::now())
    }
}

struct Clock {
    monotonic: Instant,
    wall: SystemTime,
    freezes: Freezes,
}

impl Clock {
    fn look(&mut self, monotonic: Instant, wall: SystemTime) -> Freezes {
        let monotonic_gap = monotonic - self.monotonic;
        let wall_gap = wall.duration_since(self.wall).unwrap_or_default();
        self.monotonic = monotonic;
        self.wall = wall;
        self.freezes.count += u64::from(monotonic_gap.max(wall_gap) > SHORTEST_FREEZE);
        self.freezes.suspensions += u64::from(wall_gap > monotonic_gap + SHORTEST_SUSPENSION);
        self.freezes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_on_either_clock_is_a_freeze_and_one_on_the_wall_clock_alone_a_suspension() {
        let (monotonic, wall) = (Instant::now(), SystemTime::now());
        for (gaps, expected) in
            [([1, 1], (0, 0)), ([3, 3], (1, 0)), ([3, 0], (1, 0)), ([0, 1], (0, 1)), ([0, 9], (1, 1))]
        {
            let [monotonic_gap, wall_gap] = gaps.map(Duration::from_secs);
            let mut clock = Clock { monotonic, wall, freezes: Freezes::default() };
            let freezes = clock.look(monotonic + monotonic_gap, wall + wall_gap);
            assert_eq!((freezes.count, freezes.suspensions), expected, "{gaps:?}");
        }
    }
}

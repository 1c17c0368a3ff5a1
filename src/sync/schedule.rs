//! When a replica is next read.

use std::time::Duration;

use tokio::time::Instant;

/// The CNF ignores the result of `ip rule`, so writes are read back once they pause.
const READ_BACK_AFTER: Duration = Duration::from_millis(500);
/// Under the 20 s for which the CNF keeps an idle connection.
const KEEP_WARM: Duration = Duration::from_secs(15);

pub struct Schedule {
    interval: Duration,
    check: Instant,
    read_back: Option<Instant>,
    routes: Option<Instant>,
}

impl Schedule {
    pub fn new(interval: Duration) -> Self {
        Self { interval, check: Instant::now(), read_back: None, routes: None }
    }

    /// The routes are read between checks, which keeps a connection open for the next pod at no extra request.
    pub fn checked(&mut self) {
        let now = Instant::now();
        self.check = now + self.interval;
        self.read_back = None;
        self.routes.get_or_insert(now + KEEP_WARM.min(self.interval / 2));
    }

    pub fn wrote(&mut self) {
        self.read_back = Some(Instant::now() + READ_BACK_AFTER);
    }

    pub fn has_unread_writes(&self) -> bool {
        self.read_back.is_some()
    }

    pub fn is_check_due(&self) -> bool {
        self.next_check() <= Instant::now()
    }

    pub fn take_routes_if_due(&mut self) -> bool {
        self.routes.take_if(|due| *due <= Instant::now()).is_some()
    }

    pub fn next_read(&self) -> Instant {
        self.routes.map_or(self.next_check(), |routes| routes.min(self.next_check()))
    }

    fn next_check(&self) -> Instant {
        self.read_back.map_or(self.check, |read_back| read_back.min(self.check))
    }
}

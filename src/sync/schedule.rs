//! When a replica is next read.

use std::time::Duration;

use tokio::time::Instant;

/// The CNF ignores the result of `ip rule`, so a first fill or a repair is read back once its writes pause.
const READ_BACK_AFTER: Duration = Duration::from_millis(500);
/// Under the 20 s for which the CNF keeps an idle connection.
const KEEP_WARM: Duration = Duration::from_secs(15);

pub struct Schedule {
    interval: Duration,
    check: Instant,
    routes: Option<Instant>,
    last_unread_write: Option<Instant>,
    is_repairing: bool,
}

impl Schedule {
    pub fn new(interval: Duration) -> Self {
        Self { interval, check: Instant::now(), routes: None, last_unread_write: None, is_repairing: false }
    }

    /// The routes are read between checks, which keeps a connection open for the next pod at no extra request.
    pub fn checked(&mut self) {
        let now = Instant::now();
        self.check = now + self.interval;
        self.last_unread_write = None;
        self.routes.get_or_insert(now + KEEP_WARM.min(self.interval / 2));
    }

    /// Writes for pods that come and go wait for the next check, since a reading costs as much as the CNF holds.
    pub fn set_repairing(&mut self, is_repairing: bool) {
        self.is_repairing = is_repairing;
    }

    pub fn wrote(&mut self) {
        self.last_unread_write = Some(Instant::now());
    }

    pub fn has_unread_writes(&self) -> bool {
        self.last_unread_write.is_some()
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
        let read_back = self.last_unread_write.filter(|_| self.is_repairing).map(|wrote| wrote + READ_BACK_AFTER);
        read_back.map_or(self.check, |read_back| read_back.min(self.check))
    }
}

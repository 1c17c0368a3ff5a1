//! Notices that this process was stopped, starved of CPU or suspended with its machine.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;

const LOOK_EVERY: Duration = Duration::from_millis(400);
const SHORTEST_FREEZE: Duration = Duration::from_secs(2);

struct Clock {
    /// The monotonic clock stands still while the machine is suspended, and the wall clock can be set back.
    last_look: (Instant, SystemTime),
    unreported: Duration,
    waiter: Option<Waker>,
}

impl Clock {
    fn look(&mut self) {
        let (monotonic, wall) = std::mem::replace(&mut self.last_look, (Instant::now(), SystemTime::now()));
        let gap = (self.last_look.0 - monotonic).max(self.last_look.1.duration_since(wall).unwrap_or_default());
        if gap > SHORTEST_FREEZE {
            self.unreported += gap;
            self.waiter.take().into_iter().for_each(Waker::wake);
        }
    }
}

pub struct Freezes(Arc<Mutex<Clock>>);

impl Freezes {
    /// A task keeps looking at the clock, so that an owner who is busy elsewhere is not taken for frozen.
    pub fn start() -> Self {
        let clock = Clock { last_look: (Instant::now(), SystemTime::now()), unreported: Duration::ZERO, waiter: None };
        let clock = Arc::new(Mutex::new(clock));
        let while_owned = Arc::downgrade(&clock);
        tokio::spawn(async move {
            while while_owned.upgrade().map(|clock| clock.lock().look()).is_some() {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        });
        Self(clock)
    }

    /// The length of the next freeze. Each poll looks at the clock, since the task may not be the first to wake.
    pub async fn next(&self) -> Duration {
        poll_fn(|task| {
            let mut clock = self.0.lock();
            clock.look();
            if clock.unreported.is_zero() {
                clock.waiter = Some(task.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(std::mem::take(&mut clock.unreported))
        })
        .await
    }
}

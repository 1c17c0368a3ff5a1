//! Decides which object is looked at next. Each has its own pace, and a namespace whose writes are slow or hang, as
//! under a policy webhook, holds up no other.
//!
//! kube-runtime's `Controller` would cache every application whole, and its debounce starves under steady churn.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    ops::Bound::{Excluded, Unbounded},
    time::{Duration, Instant},
};

use crate::model::{Key, repack};

/// A write that has taken this long is waiting and not working, so it no longer counts against `MOST_WORKING`.
const SLOW: Duration = Duration::from_millis(500);
const MOST_WORKING: usize = 12;
/// For one kind of write in one namespace.
const MOST_WORKING_IN_LANE: usize = 6;
const MOST_IN_LANE: usize = 24;
/// Each write in flight holds a connection. Past this many, only a lane that has none may start one.
const CROWDED: usize = 128;
/// Past this many jobs, a pod goes to its lane's backlog, where it takes a tenth of the room. Filling a large cluster's
/// CNFs opens gates far faster than they can be written.
const MOST_TIMED: usize = 8192;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Kind {
    Node,
    Pod,
    Application,
    Route,
    Event,
}

pub type Job = (Kind, Key);

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// The job becomes ready at this time.
    Due(Instant),
    Ready,
    Running {
        is_wanted_again: bool,
    },
    /// The job was just written, and does not run again before this time.
    Resting(Instant),
}

/// The jobs of one kind in one namespace.
#[derive(Default)]
struct Lane {
    ready: VecDeque<Key>,
    /// Looked at while nothing is ready. They have no state or timer, since there may be one for each pod in the cluster.
    backlog: BTreeSet<Key>,
    /// The backlog is gone through in a circle from here, so that its end is reached however often it is refilled.
    last_from_backlog: Option<Key>,
    running: Vec<(Key, Instant)>,
    /// When it last had a turn, by the count of turns.
    served: u64,
}

impl Lane {
    fn working(&self, now: Instant) -> usize {
        self.running.iter().filter(|(_, since)| now - *since < SLOW).count()
    }

    fn has_jobs(&self) -> bool {
        !self.ready.is_empty() || !self.backlog.is_empty()
    }

    fn take_from_backlog(&mut self) -> Option<Key> {
        let following =
            self.last_from_backlog.as_ref().and_then(|last| self.backlog.range((Excluded(last), Unbounded)).next());
        self.last_from_backlog = following.or(self.backlog.first()).cloned();
        self.backlog.take(self.last_from_backlog.as_ref()?)
    }

    fn has_room(&self, is_crowded: bool, now: Instant) -> bool {
        let most = if is_crowded { 1 } else { MOST_IN_LANE };
        self.has_jobs() && self.running.len() < most && self.working(now) < MOST_WORKING_IN_LANE
    }

    /// Lanes that are known to be slow take what the others leave.
    fn rank(&self, now: Instant) -> (bool, u64) {
        (self.working(now) < self.running.len(), self.served)
    }
}

#[derive(Default)]
pub struct Queue {
    states: HashMap<Job, State>,
    timers: BTreeSet<(Instant, Job)>,
    lanes: BTreeMap<(Kind, String), Lane>,
    turns: u64,
}

impl Queue {
    /// The job runs by `at`, however often it is asked for meanwhile, and never twice at once.
    pub fn ask(&mut self, job: Job, at: Instant) {
        let is_long = self.states.len() >= MOST_TIMED;
        let at = match self.states.get_mut(&job) {
            Some(State::Running { is_wanted_again }) => {
                *is_wanted_again = true;
                return;
            }
            Some(State::Ready) => return,
            Some(State::Due(due)) if *due <= at || job.0 != Kind::Pod => return,
            Some(State::Resting(until)) => at.max(*until),
            None if job.0 == Kind::Pod && is_long => return self.ask_when_idle(job),
            Some(State::Due(_)) | None => at,
        };
        self.set(job, State::Due(at));
    }

    /// The job runs once its lane has nothing that was asked for by a time.
    pub fn ask_when_idle(&mut self, job: Job) {
        self.lane(&job).backlog.insert(job.1);
    }

    /// Call after asking for every pod, which is done in order.
    pub fn repack(&mut self) {
        for lane in self.lanes.values_mut() {
            repack(&mut lane.backlog);
        }
    }

    /// The next job to look at. Call `start` if it turns out to need a write.
    pub fn pop(&mut self, now: Instant) -> Option<Job> {
        loop {
            let job = self.pop_from_a_lane(now)?;
            // One from a backlog may be running or resting.
            if !self.states.contains_key(&job) {
                return Some(job);
            }
            self.ask(job, now);
        }
    }

    fn pop_from_a_lane(&mut self, now: Instant) -> Option<Job> {
        while self.timers.first().is_some_and(|(at, _)| *at <= now)
            && let Some((_, job)) = self.timers.pop_first()
        {
            if let Some(State::Due(_)) = self.states.remove(&job) {
                self.lane(&job).ready.push_back(job.1.clone());
                self.states.insert(job, State::Ready);
            }
        }
        self.lanes.retain(|_, lane| lane.has_jobs() || !lane.running.is_empty());
        if self.lanes.values().map(|lane| lane.working(now)).sum::<usize>() >= MOST_WORKING {
            return None;
        }
        let is_crowded = self.lanes.values().map(|lane| lane.running.len()).sum::<usize>() >= CROWDED;
        let ((kind, _), lane) =
            self.lanes.iter_mut().filter(|(_, it)| it.has_room(is_crowded, now)).min_by_key(|(_, it)| it.rank(now))?;
        self.turns += 1;
        lane.served = self.turns;
        let Some(key) = lane.ready.pop_front() else { return Some((*kind, lane.take_from_backlog()?)) };
        let job = (*kind, key);
        self.states.remove(&job);
        Some(job)
    }

    pub fn start(&mut self, job: Job, now: Instant) {
        self.lane(&job).running.push((job.1.clone(), now));
        self.states.insert(job, State::Running { is_wanted_again: false });
    }

    /// The job rests until `until`, and then runs again if it must be retried or has been asked for.
    pub fn finish(&mut self, job: Job, until: Instant, must_retry: bool) {
        self.lane(&job).running.retain(|(key, _)| *key != job.1);
        let is_wanted = must_retry || self.states.get(&job) == Some(&State::Running { is_wanted_again: true });
        self.set(job, if is_wanted { State::Due(until) } else { State::Resting(until) });
    }

    /// When `pop` may have a job, if no write ends before then.
    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let is_held_up = self.lanes.values().any(Lane::has_jobs);
        self.timers.first().map(|(at, _)| *at).into_iter().chain(is_held_up.then_some(now + SLOW / 4)).min()
    }

    fn set(&mut self, job: Job, state: State) {
        if let Some(State::Due(at) | State::Resting(at)) = self.states.insert(job.clone(), state) {
            self.timers.remove(&(at, job.clone()));
        }
        if let State::Due(at) | State::Resting(at) = state {
            self.timers.insert((at, job));
        }
    }

    fn lane(&mut self, (kind, key): &Job) -> &mut Lane {
        self.lanes.entry((*kind, key.namespace().into())).or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(namespace: &str, n: usize) -> Job {
        (Kind::Pod, Key::new(namespace, &n.to_string()))
    }

    fn start_all(queue: &mut Queue, now: Instant) -> Vec<Job> {
        std::iter::from_fn(|| queue.pop(now).inspect(|job| queue.start(job.clone(), now))).collect()
    }

    #[test]
    fn a_flood_of_pods_takes_bounded_room_and_each_has_its_turn() {
        let (mut queue, now) = (Queue::default(), Instant::now());
        (0..3 * MOST_TIMED).for_each(|n| queue.ask(pod("default", n), now));
        assert_eq!(queue.states.len(), MOST_TIMED);
        assert_eq!(std::iter::from_fn(|| queue.pop(now)).collect::<BTreeSet<_>>().len(), 3 * MOST_TIMED);
    }

    #[test]
    fn namespaces_whose_writes_hang_hold_up_no_other() {
        let (mut queue, mut now) = (Queue::default(), Instant::now());
        (0..1000).for_each(|n| queue.ask(pod(&format!("hung-{}", n % 10), n), now));
        for round in 0..40 {
            start_all(&mut queue, now);
            queue.ask(pod("healthy", round), now);
            now += SLOW;
            assert!(start_all(&mut queue, now).contains(&pod("healthy", round)), "round {round}");
            queue.finish(pod("healthy", round), now, false);
        }
        assert!(queue.lanes.values().all(|lane| lane.running.len() <= MOST_IN_LANE));
        assert!(queue.lanes.values().map(|lane| lane.running.len()).sum::<usize>() <= CROWDED);
    }

    #[test]
    fn a_backlog_gives_way_to_a_new_pod_and_runs_no_job_twice_at_once() {
        let (mut queue, now, job) = (Queue::default(), Instant::now(), |n| pod("default", n));
        (1..4).for_each(|n| queue.ask_when_idle(job(n)));
        queue.ask(job(3), now);
        assert_eq!(start_all(&mut queue, now), [3, 1, 2].map(job));
        [1, 2, 3].into_iter().for_each(|n| queue.finish(job(n), now, false));
        assert_eq!(start_all(&mut queue, now), [job(3)]);
    }

    #[test]
    fn a_job_that_is_asked_for_while_it_runs_runs_again_after_its_rest() {
        let (mut queue, now, job) = (Queue::default(), Instant::now(), pod("default", 1));
        queue.ask(job.clone(), now);
        assert_eq!(start_all(&mut queue, now), std::slice::from_ref(&job));
        queue.ask(job.clone(), now);
        assert_eq!(queue.pop(now), None);
        queue.finish(job.clone(), now + SLOW, false);
        assert_eq!([queue.pop(now), queue.pop(now + SLOW), queue.pop(now + SLOW)], [None, Some(job), None]);
    }
}

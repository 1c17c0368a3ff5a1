//! Says whose turn it is on a replica, which takes one request at a time. It does not know what a job or an owner is.
//!
//! The choice has three levels:
//!
//! 1. The classes share the replica's time, as `class_order` sets out.
//! 2. Within a class the owners take turns, one request each.
//! 3. An owner's jobs are served oldest first. A job stays in front, over many turns, until the caller removes it.
//!
//! Call `push` and `remove` as work comes and goes, `next` to choose, and `end_turn` after every request.

use std::{
    collections::{HashMap, VecDeque},
    hash::Hash,
    time::Duration,
};

use strum::EnumCount;

/// A share goes ahead of other work only once it is owed this many seconds, so one cleanup does not delay one new pod.
const DUE: f64 = 0.05;
/// Bounds both the run that a share gets after a slow request, and the wait that its own slow request costs it.
const MOST_OWED: f64 = 2.0;
/// Shares, bulk jobs and the caller's own requests could otherwise all have their turns ahead of one interactive job.
const MOST_PASSED_OVER: usize = 2;

/// How a job is to be served.
#[derive(Clone, Copy, Debug, EnumCount, PartialEq)]
pub enum Class {
    /// Goes ahead of everything, but lets one interactive request through after each of its own.
    Critical,
    /// Someone is waiting for this one job. It takes turns with `Bulk`, and the two get the time that is not owed.
    /// Once two requests in a row have passed it over, only `Critical` goes ahead of it.
    Interactive,
    /// One of many jobs that came at once.
    Bulk,
    /// Takes turns with `ExpiringCleanup`. The two get a third of the time, or a half while they are overdue.
    Cleanup,
    /// Any job that can be done only for a short while, and so must not queue behind the rest. Most are cleanup.
    ExpiringCleanup,
    /// Gets a ninth of the time.
    Background,
}

const CLEANUPS: [Class; 2] = [Class::ExpiringCleanup, Class::Cleanup];

/// Stands for a job's place in the scheduler.
#[derive(Clone, Debug)]
pub struct Ticket<Owner> {
    pub class: Class,
    pub owner: Owner,
    number: u32,
}

/// The jobs of one class.
struct Queue<Job, Owner> {
    /// The owners that have jobs. The one in front has the next turn.
    rotation: VecDeque<Owner>,
    /// Each owner's jobs with their tickets' numbers, oldest first.
    jobs: HashMap<Owner, VecDeque<(u32, Job)>>,
}

/// The seconds that some classes are owed, for having waited while others were served. Below zero, they have overspent.
#[derive(Default)]
struct Share {
    owed: f64,
}

impl Share {
    fn is_due(&self) -> bool {
        self.owed > DUE
    }

    fn wait(&mut self, seconds: f64) {
        self.owed = (self.owed + seconds).min(MOST_OWED);
    }

    /// A turn that was not due was one that no other work wanted. It costs the credit saved so far, but runs up no debt.
    fn spend(&mut self, seconds: f64) {
        self.owed = if self.is_due() { (self.owed - seconds).max(-MOST_OWED) } else { self.owed.min(0.0) };
    }
}

pub struct Scheduler<Job, Owner> {
    queues: [Queue<Job, Owner>; Class::COUNT],
    cleanup: Share,
    background: Share,
    /// The classes that have had a turn, the most recent last.
    served: Vec<Class>,
    /// How many requests in a row have ended while an interactive job was waiting.
    passed_over: usize,
}

impl<Job, Owner> Default for Scheduler<Job, Owner> {
    fn default() -> Self {
        Self {
            queues: std::array::from_fn(|_| Queue { rotation: VecDeque::new(), jobs: HashMap::new() }),
            cleanup: Share::default(),
            background: Share::default(),
            served: Vec::new(),
            passed_over: 0,
        }
    }
}

impl<Job: Copy, Owner: Clone + Eq + Hash> Scheduler<Job, Owner> {
    pub fn push(&mut self, job: Job, class: Class, owner: Owner) -> Ticket<Owner> {
        let queue = &mut self.queues[class as usize];
        let jobs = queue.jobs.entry(owner.clone()).or_default();
        if jobs.is_empty() {
            queue.rotation.push_back(owner.clone());
        }
        let number = jobs.back().map_or(0, |(last, _)| last + 1);
        jobs.push_back((number, job));
        Ticket { class, owner, number }
    }

    pub fn remove(&mut self, ticket: Ticket<Owner>) {
        let queue = &mut self.queues[ticket.class as usize];
        let Some(jobs) = queue.jobs.get_mut(&ticket.owner) else { return };
        if let Ok(position) = jobs.binary_search_by_key(&ticket.number, |(number, _)| *number) {
            jobs.remove(position);
        }
        if jobs.is_empty() {
            queue.jobs.remove(&ticket.owner);
            queue.rotation.retain(|owner| *owner != ticket.owner);
        }
    }

    /// The job whose turn it is. It is the same one until a turn ends or the jobs change.
    pub fn next(&self) -> Option<(Job, Ticket<Owner>)> {
        self.class_order().into_iter().find_map(|class| {
            let queue = &self.queues[class as usize];
            let owner = queue.rotation.front()?;
            let &(number, job) = queue.jobs.get(owner)?.front()?;
            Some((job, Ticket { class, owner: owner.clone(), number }))
        })
    }

    /// Call after every request, with its ticket if it was a job's turn. The owner then goes behind the others.
    pub fn end_turn(&mut self, turn: Option<&Ticket<Owner>>, took: Duration, is_cleanup_overdue: bool) {
        let class = turn.map(|ticket| ticket.class);
        let is_interactive = class == Some(Class::Interactive);
        // If a turn that was taken out of order earned the shares time, they could stay due for good and starve `Bulk`.
        let earns_nothing = is_interactive && self.is_interactive_due() && self.has(Class::Bulk);
        let seconds = if earns_nothing { 0.0 } else { took.as_secs_f64() };
        self.passed_over = if is_interactive || !self.has(Class::Interactive) { 0 } else { self.passed_over + 1 };
        // To earn half a second for each second of waiting is to get a third of the time, and so on.
        if !CLEANUPS.iter().any(|&class| self.has(class)) {
            self.cleanup = Share::default();
        } else if class.is_some_and(|class| CLEANUPS.contains(&class)) {
            self.cleanup.spend(seconds);
        } else {
            self.cleanup.wait(if is_cleanup_overdue { seconds } else { seconds / 2.0 });
        }
        if !self.has(Class::Background) {
            self.background = Share::default();
        } else if class == Some(Class::Background) {
            self.background.spend(seconds);
        } else {
            self.background.wait(seconds / 8.0);
        }

        let Some(Ticket { class, owner, .. }) = turn else { return };
        self.served.retain(|served| served != class);
        self.served.push(*class);
        let rotation = &mut self.queues[*class as usize].rotation;
        if rotation.front() == Some(owner) {
            rotation.rotate_left(1);
        }
    }

    /// The first `count` jobs of the class, as they would be served if each took one turn.
    pub fn upcoming(&self, class: Class, count: usize) -> Vec<Job> {
        let queue = &self.queues[class as usize];
        let owners = queue.rotation.iter().take(count);
        let mut remaining: VecDeque<_> = owners.filter_map(|owner| Some(queue.jobs.get(owner)?.iter())).collect();
        let mut upcoming = Vec::new();
        while upcoming.len() < count
            && let Some(mut jobs) = remaining.pop_front()
        {
            if let Some(&(_, job)) = jobs.next() {
                upcoming.push(job);
                remaining.push_back(jobs);
            }
        }
        upcoming
    }

    /// Whether an interactive job has waited long enough, so that the caller should make no request of its own first.
    pub fn is_interactive_due(&self) -> bool {
        self.passed_over >= MOST_PASSED_OVER && self.has(Class::Interactive)
    }

    pub fn has_jobs_of(&self, owner: &Owner) -> bool {
        self.queues.iter().any(|queue| queue.jobs.contains_key(owner))
    }

    fn has(&self, class: Class) -> bool {
        !self.queues[class as usize].rotation.is_empty()
    }

    /// The first of these classes that has a job gets the turn.
    fn class_order(&self) -> Vec<Class> {
        let mut order = Vec::new();
        if self.served.last() == Some(&Class::Critical) && self.has(Class::Critical) {
            order.push(Class::Interactive);
        }
        order.push(Class::Critical);
        if self.is_interactive_due() {
            order.push(Class::Interactive);
        }
        if self.background.is_due() {
            order.push(Class::Background);
        }
        if self.cleanup.is_due() {
            order.extend(self.in_turn(CLEANUPS));
        }
        order.extend(self.in_turn([Class::Interactive, Class::Bulk]));
        order.extend(self.in_turn(CLEANUPS));
        order.push(Class::Background);
        order
    }

    /// The one that was served longer ago comes first.
    fn in_turn(&self, mut pair: [Class; 2]) -> [Class; 2] {
        pair.sort_by_key(|class| self.served.iter().position(|served| served == class));
        pair
    }
}

#[cfg(test)]
mod tests {
    use super::{Class::*, *};

    /// Each job is a class, an owner, a letter and the number of turns that it needs. Every turn takes 0.1 s.
    fn served(jobs: &[(Class, u8, char, usize)], is_overdue: bool) -> String {
        let mut scheduler = Scheduler::default();
        for (index, &(class, owner, ..)) in jobs.iter().enumerate() {
            scheduler.push(index, class, owner);
        }
        let mut order = String::new();
        while let Some((index, ticket)) = scheduler.next() {
            let (_, _, letter, turns) = jobs[index];
            order.push(letter);
            scheduler.end_turn(Some(&ticket), Duration::from_millis(100), is_overdue);
            if order.matches(letter).count() == turns {
                scheduler.remove(ticket);
            }
        }
        order
    }

    #[test]
    fn owners_take_turns_by_request_and_each_finishes_its_oldest_job_first() {
        assert_eq!(served(&[(Bulk, 1, 'a', 3), (Bulk, 1, 'b', 2), (Bulk, 2, 'x', 2)], false), "axaxabb");
    }

    #[test]
    fn the_classes_share_the_time() {
        for (first, second, is_overdue, expected) in [
            (Bulk, Interactive, false, "babaaaaaaa"),
            (Critical, Interactive, false, "ababaaaaaa"),
            (Critical, Bulk, false, "aaaaaaaabb"),
            (Cleanup, ExpiringCleanup, false, "babaaaaaaa"),
            (Interactive, Cleanup, false, "aabaabaaaa"),
            (Interactive, Cleanup, true, "ababaaaaaa"),
            (Interactive, Background, false, "aaaaabaaab"),
        ] {
            assert_eq!(
                served(&[(first, 1, 'a', 8), (second, 1, 'b', 2)], is_overdue),
                expected,
                "{first:?} {second:?}"
            );
        }
    }

    #[test]
    fn an_interactive_job_waits_for_two_requests_at_most_and_starves_no_class() {
        let jobs = [(Interactive, 1, 'i', 40), (Bulk, 1, 'b', 40), (Cleanup, 1, 'c', 40), (Background, 1, 'g', 40)];
        for is_overdue in [false, true] {
            let order = served(&jobs, is_overdue);
            let while_it_waits = &order[..order.rfind('i').unwrap()];
            assert!(while_it_waits.split('i').all(|others| others.len() <= 2), "{order}");
            assert!(order[..30].matches('c').count() >= 8, "{order}");
            assert!(order.as_bytes()[..60].chunks(20).all(|it| it.contains(&b'b') && it.contains(&b'g')), "{order}");
        }
    }

    #[test]
    fn overdue_cleanup_keeps_its_half_where_it_takes_two_turns_for_each_interactive_one() {
        let mut scheduler = Scheduler::default();
        scheduler.push('i', Interactive, 1);
        scheduler.push('c', Cleanup, 1);
        let turn = |_| {
            let (job, ticket) = scheduler.next().unwrap();
            scheduler.end_turn(Some(&ticket), Duration::from_millis(if job == 'i' { 200 } else { 100 }), true);
            job
        };
        assert_eq!(String::from_iter((0..9).map(turn)), "icciccicc");
    }

    #[test]
    fn the_callers_own_requests_count_as_passing_over() {
        let mut scheduler = Scheduler::default();
        scheduler.end_turn(None, Duration::ZERO, false);
        scheduler.push('a', Interactive, 1);
        let is_due = [(); 2].map(|()| {
            scheduler.end_turn(None, Duration::ZERO, false);
            scheduler.is_interactive_due()
        });
        assert_eq!(is_due, [false, true]);
    }

    #[test]
    fn upcoming_jobs_alternate_between_owners() {
        let mut scheduler = Scheduler::default();
        for (job, owner) in [('a', 1), ('b', 1), ('c', 1), ('x', 2)] {
            scheduler.push(job, Bulk, owner);
        }
        assert_eq!(scheduler.upcoming(Bulk, 3), ['a', 'x', 'b']);
    }
}

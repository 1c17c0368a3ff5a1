//! Who waits, and for how long, on a replica that has more to do than it can. Times are on the bench's own clock.

use super::*;

const QUIET: &str = "quiet";

/// Replaces pods of the first application at twice the rate at which the replica takes writes.
struct Churn {
    bench: Bench,
    oldest: u32,
    due: Instant,
}

impl Churn {
    const PODS: u32 = 300;

    fn new(generation: cnf::Generation) -> Self {
        let mut bench = Bench::steering(generation, 0..Self::PODS);
        bench.latency = Duration::from_millis(100);
        bench.app(QUIET, json!({}));
        bench.pod(9000, &[QUIET]);
        bench.settle();
        let mut churn = Self { due: bench.now, bench, oldest: 0 };
        churn.run_until(seconds(10), |_| false);
        churn.bench.actions.clear();
        churn
    }

    fn run_until(&mut self, limit: Duration, holds: impl Fn(&Bench) -> bool) -> bool {
        let Self { bench, oldest, due } = self;
        let observed = bench.run_until(limit, |bench| {
            while *due <= bench.now {
                bench.want(*oldest, false);
                bench.want(*oldest + Self::PODS, true);
                (*oldest, *due) = (*oldest + 1, *due + bench.latency / 2);
            }
            holds(bench)
        });
        observed.is_some()
    }
}

#[test]
fn a_quiet_application_is_steered_confirmed_and_deleted_beside_anothers_churn() {
    for generation in [Uci, File] {
        let mut churn = Churn::new(generation);
        let is_confirmed = |bench: &Bench| !bench.report().unconfirmed.contains(&key(QUIET));
        churn.bench.pod(9001, &[QUIET]);
        assert!(churn.run_until(seconds(1), |bench| bench.steers(9001)), "{generation:?}");
        churn.bench.app(QUIET, json!({"destinations": ["10.0.0.0/8"]}));
        assert!(churn.run_until(seconds(10), is_confirmed), "{generation:?}");
        assert!(!churn.bench.steers(9000) && !churn.bench.report().overdue.contains_key(&key(QUIET)));
        churn.bench.delete_app(QUIET);
        assert!(churn.run_until(seconds(5), is_confirmed), "{generation:?}");
        assert_eq!(churn.bench.router.kernel.rules_of(ip(9000)).count(), 0);
    }
}

/// At the real CNF's costs: 20 ms for a request, 0.03 ms more for each record that it holds, and 2.9 ms for a rule.
fn measured_cost(bench: &Bench, rules: usize) -> Duration {
    Duration::from_micros((20_000 + 30 * bench.router.record_count() + 2900 * rules) as u64)
}

#[test]
fn beside_30_pods_replaced_a_second_a_quiet_pod_waits_at_most_10_times_the_floor() {
    const QUIET_PERIOD: Duration = Duration::from_millis(197);
    let mut bench = Bench::steering(Uci, 0..Churn::PODS);
    bench.app(QUIET, json!({}));
    bench.settle();
    let (start, floor) = (bench.now, measured_cost(&bench, 1));
    let (mut replaced, mut arrived, mut waits) = (0, 0, Vec::new());
    while waits.len() < 120 {
        let action = bench.machine.next(desired(&bench.world), bench.now);
        bench.now += match &action {
            None => Duration::from_millis(1),
            Some(Action::QuickCheck { .. }) => Duration::ZERO,
            Some(Action::Write(write)) => measured_cost(&bench, write.addresses().len()),
            Some(_) => measured_cost(&bench, 0),
        };
        let outcome = action.map(|action| bench.perform(&action));
        while start + seconds(1) * replaced / 30 <= bench.now {
            bench.want(replaced, false);
            bench.want(replaced + Churn::PODS, true);
            replaced += 1;
        }
        while start + QUIET_PERIOD * arrived <= bench.now {
            bench.pod(9000 + arrived, &[QUIET]);
            arrived += 1;
        }
        outcome.into_iter().for_each(|outcome| bench.tell(Event::Done(outcome)));
        while bench.steers(9000 + waits.len() as u32) {
            waits.push(bench.now - start - QUIET_PERIOD * waits.len() as u32);
        }
    }
    waits.sort();
    assert!(waits[118] <= floor * 10, "p99 {:?}, floor {floor:?}", waits[118]);
}

fn ranges(count: u32) -> Value {
    json!({"destinations": Vec::from_iter((0..count).map(|n| format!("172.20.{n}.0/24")))})
}

#[test]
fn the_repair_of_many_ranges_takes_no_reading_for_each() {
    let mut bench = Bench::steering(Uci, 0..1);
    bench.app("branches", ranges(64));
    bench.pod(1, &["branches"]);
    bench.settle();
    let rules = bench.router.kernel.all().len();
    bench.router.kernel.flush(..);
    bench.actions.clear();
    assert!(bench.run_until(seconds(60), |bench| bench.router.kernel.all().len() == rules).is_some());
    let readings = bench.actions.iter().filter(|action| **action == Action::Read).count();
    assert!(readings < 16, "{readings} readings");
}

#[test]
fn a_quiet_pod_waits_for_one_write_of_a_neighbour_and_not_for_all_of_its_rules() {
    let mut bench = Bench::steering(Uci, 0..1);
    bench.app("hog", ranges(64));
    bench.settle();
    (10..12).for_each(|n| bench.pod(n, &["hog"]));
    bench.run_for(Duration::from_millis(100));
    bench.actions.clear();
    bench.want(1, true);
    bench.run_until(seconds(5), |bench| bench.steers(1));
    assert_eq!(bench.writes().len(), 2);
}

#[test]
fn a_small_edit_is_confirmed_beside_a_fill_in_at_most_four_times_as_long_as_alone() {
    let time_of_edit = |filled: u32| {
        let mut bench = Bench::steering(Uci, 0..2);
        bench.app("hog", json!({"destinations": ["10.0.0.0/8"]}));
        (10..10 + filled).for_each(|n| bench.pod(n, &["hog"]));
        bench.settle();
        bench.app("hog", ranges(64));
        bench.run_for(Duration::from_millis(500));
        bench.app(UPSTREAMS, ranges(2));
        bench.run_until(seconds(20), |bench| !bench.report().unconfirmed.contains(&key(UPSTREAMS))).unwrap()
    };
    let [alone, beside_fill] = [0, 20].map(time_of_edit);
    assert!(beside_fill <= alone * 4, "{beside_fill:?} against {alone:?}");
}

#[test]
fn removals_and_readings_get_their_turn_and_the_overload_is_reported() {
    let mut churn = Churn::new(File);
    churn.run_until(CHECK_INTERVAL + seconds(5), |_| false);
    let Churn { bench, .. } = &churn;
    let removals = bench.writes().into_iter().filter(|write| matches!(write, Write::DeletePin(_))).count();
    assert!(4 * removals >= bench.writes().len(), "{removals} of {}", bench.writes().len());
    assert!(bench.actions.contains(&Action::Read));
    assert!(bench.report().advice.overload.is_some() && bench.report().oldest_waiting.is_some());
    assert_eq!(bench.report().delayed, [key(UPSTREAMS)].into());
    churn.bench.settle();
    let report = churn.bench.report();
    assert_eq!((report.advice.overload, report.stale, report.overdue.len()), (None, 0, 0));
}

#[test]
fn a_replica_that_hangs_is_not_called_overloaded() {
    let mut bench = Bench::steering(Uci, 0..1);
    bench.want(1, true);
    assert!(matches!(bench.machine.next(desired(&bench.world), bench.now), Some(Action::Write(_))));
    while bench.report().fault.is_none() {
        bench.now += Duration::from_millis(250);
        bench.machine.next(desired(&bench.world), bench.now);
        assert_eq!(bench.report().advice.overload, None);
    }
}

#[test]
fn a_long_backlog_is_looked_over_less_often() {
    let next_look = |pods| {
        let mut bench = Bench::new(Uci, 220);
        (0..pods).for_each(|n| bench.want(n, true));
        bench.run_until(seconds(1), |bench| bench.report().is_read);
        while bench.machine.next(desired(&bench.world), bench.now).is_some() {}
        bench.machine.wake_at(desired(&bench.world), bench.now).unwrap() - bench.now
    };
    assert_eq!([10, 3000].map(next_look), [250, 1500].map(Duration::from_millis));
}

#[test]
fn pods_of_one_application_are_steered_in_the_order_in_which_they_came() {
    let mut bench = Bench::steering(File, 0..1);
    let order = [7, 3, 9, 5];
    order.into_iter().for_each(|n| bench.want(n, true));
    bench.cost();
    assert_eq!(Vec::from_iter(bench.writes().iter().map(|write| write.addresses()[0])), order.map(ip));
}

#[test]
fn a_new_address_goes_before_removals_and_before_the_filling_of_a_replica() {
    for generation in [Uci, File] {
        let mut bench = Bench::new(generation, 220);
        (0..200).for_each(|n| bench.want(n, true));
        bench.run_until(seconds(1), |bench| bench.writes().len() == 2);
        bench.want(0, false);
        bench.want(900, true);
        bench.cost();
        assert_eq!(bench.writes()[0].addresses()[0], ip(900));
    }
}

#[test]
fn an_application_is_overdue_only_while_the_rules_of_its_own_pods_wait() {
    let mut bench = Bench::steering(Uci, 0..3);
    bench.app(QUIET, json!({}));
    bench.pause(true);
    bench.want(0, false);
    for (wait, overdue) in [(2, vec![]), (2, vec![(key(UPSTREAMS), 1)])] {
        bench.run_for(seconds(wait));
        assert_eq!((bench.report().stale, Vec::from_iter(bench.report().overdue.clone())), (1, overdue));
    }
}

#[test]
fn an_address_that_is_refused_holds_up_no_other_and_is_reported_to_its_application_alone() {
    for generation in [Uci, File] {
        let mut bench = Bench::steering(generation, 0..30);
        bench.app(QUIET, json!({}));
        bench.router.refused.insert(ip(40));
        bench.pod(40, &[QUIET]);
        (41..60).for_each(|n| bench.want(n, true));
        bench.run_for(seconds(5));
        assert!((41..60).all(|n| bench.steers(n)), "{generation:?}");
        assert_eq!((Vec::from_iter(bench.report().refused.keys()), &bench.report().fault), (vec![&key(QUIET)], &None));
        bench.router.refused.clear();
        assert!(bench.run_until(seconds(6), |bench| bench.steers(40) && bench.report().refused.is_empty()).is_some());
    }
}

#[test]
fn a_list_that_repeats_an_address_is_deleted_soon_after_failures() {
    for (list, failures) in [(vec![1, 1, 2, 2], 1), (vec![1, 1], 2)] {
        let mut bench = Bench::steering(File, 1..3);
        bench.router.add_list(UPSTREAMS, list.iter().map(|&n| ip(n)));
        bench.restart();
        for _ in 0..failures {
            bench.cut = Some(0);
            assert!(bench.run_until(seconds(5), |bench| bench.cut.is_none()).is_some(), "{list:?}");
            assert!(matches!(bench.writes().last(), Some(Write::DeleteList(_))), "{:?}", bench.writes());
        }
        bench.run_for(seconds(5));
        assert!(bench.router.recorded(|name| name == UPSTREAMS).is_empty(), "{list:?}");
        assert!(bench.steers(1) && bench.steers(2));
    }
}

#[test]
fn an_address_that_waits_for_others_in_its_list_is_not_blamed_for_it() {
    let mut bench = Bench::new(File, 30);
    bench.router.add_list(UPSTREAMS, [1, 2].map(ip));
    (1..3).for_each(|n| bench.want(n, true));
    bench.restart();
    let is_pinned = |bench: &mut Bench| bench.writes().len() == 2;
    assert!(bench.run_until(seconds(5), is_pinned).is_some());
    // The rules go and the record stays, so each address needs another rule before the next try.
    bench.cut = Some(2);
    bench.run_for(seconds(5));
    assert!(bench.router.recorded(|name| name == UPSTREAMS).is_empty(), "{:?}", bench.writes());
    assert!(bench.steers(1) && bench.steers(2));
}

#[test]
fn a_list_that_was_cut_short_goes_at_once_if_its_pods_have_left() {
    let mut bench = Bench::new(Uci, 30);
    bench.settle();
    bench.cut = Some(1);
    (1..3).for_each(|n| bench.want(n, true));
    assert!(bench.run_until(seconds(1), |bench| bench.router.record_count() == 1).is_some());
    (1..3).for_each(|n| bench.want(n, false));
    assert!(bench.run_until(seconds(5), |bench| bench.router.record_count() == 0).is_some());
}

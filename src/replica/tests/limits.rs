//! The bounds on a namespace's rules, and on all of a replica's.

use super::*;
use crate::model::{Naming, Reading, Slot, Table};

const HOG: &str = "tenant/hog";

fn ranges(numbers: std::ops::Range<u32>) -> Value {
    json!({"destinations": Vec::from_iter(numbers.map(|n| format!("172.20.{n}.0/24")))})
}

/// A tenant may have 10 rules, and these pods of its own, which ask for 4 each, come in this order.
fn tenant_with(pods: &[u32]) -> Bench {
    let mut bench = Bench::new(Uci, 220);
    bench.settings.max_rules_per_namespace = 10;
    bench.app(HOG, ranges(0..4));
    bench.restart();
    bench.settle();
    for &n in pods {
        bench.pod(n, &[HOG]);
    }
    bench.settle();
    bench
}

fn counts(bench: &Bench) -> [usize; 4] {
    [0, 1, 2, 3].map(|n| bench.router.kernel.rules_of(ip(n)).count())
}

fn refusal(bench: &Bench, application: &str) -> Option<Reason> {
    bench.report().refused.get(&key(application)).map(|problem| problem.reason)
}

#[test]
fn a_pod_gets_all_of_its_rules_or_none_and_the_oldest_waiter_gets_the_room_that_comes_free() {
    let mut bench = tenant_with(&[3, 2, 1, 0]);
    assert_eq!((counts(&bench), refusal(&bench, HOG)), ([0, 0, 4, 4], Some(Reason::TooManyRules)));
    assert!(bench.report().refused[&key(HOG)].message.contains("--max-rules-per-namespace"));
    bench.pod(3, &[]);
    assert_eq!(bench.run_until(seconds(5), |bench| counts(bench).iter().sum::<usize>() > 10), None);
    assert_eq!(counts(&bench), [0, 4, 4, 0]);
    bench.pod(0, &[]);
    bench.run_for(seconds(1));
    assert_eq!(refusal(&bench, HOG), None);
}

#[test]
fn the_limit_holds_up_no_other_namespace_and_no_application_of_the_operators() {
    let mut bench = tenant_with(&[0, 1, 2]);
    bench.app("shop/web2", ranges(0..4));
    bench.pod(3, &["shop/web2"]);
    (10..40).for_each(|n| bench.want(n, true));
    bench.settle();
    assert_eq!((counts(&bench), bench.router.kernel.steered().len()), ([4, 4, 0, 4], 30));
    assert_eq!(Vec::from_iter(bench.report().refused.keys()), [&key(HOG)]);
}

#[test]
fn the_pods_that_had_rules_are_the_ones_that_have_them_after_a_restart_a_flush_or_a_lower_limit() {
    let faults: [fn(&mut Bench); 4] = [
        Bench::restart,
        |bench| bench.router.kernel.flush(..),
        |bench| {
            bench.settings.max_rules_per_namespace = 3;
            bench.restart();
        },
        |bench| {
            let over_limit = bench.machine.over_limit();
            bench.router = Router::new(Uci, 220);
            bench.restart();
            bench.machine.put_last(over_limit);
        },
    ];
    for (index, fault) in faults.into_iter().enumerate() {
        let mut bench = tenant_with(&[3, 2, 1, 0]);
        fault(&mut bench);
        bench.settle();
        assert_eq!(counts(&bench), [0, 0, 4, 4], "fault {index}");
    }
}

#[test]
fn a_pod_that_a_restart_finds_half_done_is_finished_first() {
    let mut bench = tenant_with(&[3]);
    [2, 0].into_iter().for_each(|n| bench.pod(n, &[HOG]));
    bench.run_until(seconds(1), |bench| counts(bench)[2] == 1);
    bench.restart();
    bench.settle();
    assert_eq!(counts(&bench), [0, 0, 4, 4]);
}

#[test]
fn at_the_limit_an_edit_may_change_ranges_but_not_add_to_them() {
    let mut bench = tenant_with(&[0, 1]);
    bench.app(HOG, ranges(10..14));
    bench.settle();
    assert_eq!(refusal(&bench, HOG), None);
    let before = bench.router.kernel.all();
    assert!(before.iter().all(|rule| rule.destination.unwrap().addr().octets()[2] >= 10));
    bench.app(HOG, ranges(20..28));
    bench.settle();
    assert_eq!((bench.router.kernel.all(), refusal(&bench, HOG)), (before, Some(Reason::TooManyRules)));
}

#[test]
fn a_pod_over_the_limit_does_not_keep_the_rules_that_it_inherits() {
    let mut bench = tenant_with(&[0, 1]);
    bench.want(2, true);
    bench.settle();
    bench.want(2, false);
    bench.pod(2, &[HOG]);
    // The bench would take the removal for a third way, since it does not know of the limit.
    bench.oracle.set_pod(2, &[]);
    bench.settle();
    assert_eq!(counts(&bench), [4, 4, 0, 0]);
}

#[test]
fn with_no_limit_set_a_replica_still_gets_no_more_than_can_be_read_back() {
    let mut bench = Bench::new(Uci, 220);
    bench.settings.max_rules_per_namespace = 0;
    bench.app(HOG, ranges(0..4));
    (0..3).for_each(|n| bench.pod(n, &[HOG]));
    bench.restart();
    bench.step();
    assert_eq!(bench.machine.next(desired(&bench.world), bench.now), Some(Action::Read));
    let mut reading = simulated::read(&mut bench.router);
    reading.records = vec![model::Record { name: "".into(), rule: reading.rules[0] }; 17_990];
    bench.tell(Event::Done(Outcome::Read(reading)));
    bench.run_until(seconds(1), |bench| counts(bench).iter().sum::<usize>() == 8);
    assert_eq!((counts(&bench), bench.machine.over_limit()), ([4, 4, 0, 0], [ip(2)].into()));
    assert_eq!(refusal(&bench, HOG), Some(Reason::TooManyRules));

    let slot = Slot::pair([255; 4].into(), "255.255.255.254/31".parse().unwrap())[0];
    let longest = Pin { target: Pinned::Range(slot, Table(u32::MAX)), naming: Naming::Nth(9) };
    let mut router = Router::new(Uci, 220);
    simulated::steps_of(&router, &Write::AddPin(longest)).0.into_iter().for_each(|step| router.perform(step));
    assert!(router.call("GET", wire::SINGLE_RULES, "").body.len() * 20_000 < Reading::LARGEST_REPLY);
}

#[test]
fn over_1000_rules_the_application_that_has_most_is_named() {
    let mut bench = Bench::steering(Uci, 0..20);
    bench.app("split", ranges(0..49));
    let mut add_pods = |numbers: std::ops::Range<u32>| {
        numbers.for_each(|n| bench.pod(n, &["split"]));
        bench.settle();
        bench.report().advice.largest_application.clone()
    };
    assert_eq!([add_pods(100..120), add_pods(120..121)], [None, Some(key("split"))]);
}

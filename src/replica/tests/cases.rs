//! What particular situations cost, and how they end.

use super::*;

#[test]
fn a_new_address_costs_one_write_and_no_read() {
    for generation in [Uci, File] {
        let mut bench = Bench::steering(generation, 0..200);
        bench.want(200, true);
        assert_eq!(bench.cost(), (1, 0));
    }
}

#[test]
fn a_new_address_with_ranges_costs_one_write_for_each() {
    let mut bench = Bench::steering(Uci, 0..3);
    bench.app(
        UPSTREAMS,
        json!({"destinations": ["10.0.0.0/8", "192.168.0.0/16"], "excludedDestinations": ["10.64.0.0/10"]}),
    );
    bench.settle();
    bench.want(3, true);
    assert_eq!(bench.cost(), (3, 0));
    bench.assert_at_rest();
}

#[test]
fn an_address_leaves_a_list_in_two_writes_and_returns_in_one() {
    let mut bench = Bench::steering(Uci, 0..200);
    for n in [30, 150] {
        bench.want(n, false);
        assert_eq!((bench.cost(), bench.steers(n)), ((2, 0), false));
        bench.want(n, true);
        assert_eq!((bench.cost(), bench.steers(n)), ((1, 0), true));
    }
}

#[test]
fn addresses_scattered_over_many_lists_leave_together() {
    let mut bench = Bench::steering(Uci, 0..600);
    (150..550).step_by(10).for_each(|n| bench.want(n, false));
    assert_eq!(bench.cost(), (4, 0));
    bench.assert_at_rest();
}

#[test]
fn while_paused_rules_are_added_and_restored_but_not_removed() {
    let mut bench = Bench::steering(Uci, 0..3);
    bench.pause(true);
    bench.want(1, false);
    bench.want(3, true);
    bench.router.kernel.lose(ip(0));
    bench.settle();
    assert_eq!(bench.router.kernel.steered(), (0..4).map(ip).collect());
}

#[test]
fn an_address_that_is_only_kept_neither_gains_nor_loses_a_rule() {
    let mut bench = Bench::steering(Uci, 0..2);
    bench.app(UPSTREAMS, json!({"routingTable": 3}));
    bench.want(2, true);
    bench.settle();
    assert_eq!(bench.writes().len(), 0);
}

#[test]
fn rules_that_lost_their_records_go_with_their_pods_even_before_a_check() {
    let mut bench = Bench::steering(Uci, 0..3);
    bench.router.lose_records();
    (0..3).for_each(|n| bench.want(n, false));
    bench.settle();
    assert!(bench.router.kernel.steered().is_empty());
}

#[test]
fn a_members_rule_with_no_record_goes_even_if_it_leaves_before_adoption() {
    let mut bench = Bench::new(Uci, 220);
    bench.router.add_list("my-app", [ip(1), ip(1)]);
    bench.want(1, true);
    bench.run_until(seconds(1), |bench| bench.report().is_read);
    bench.want(1, false);
    bench.settle();
    assert!(bench.router.kernel.steered().is_empty());
}

fn pruning(mut bench: Bench) -> Bench {
    bench.settings.prune = vec!["10.244.0.0/24".parse().unwrap()];
    bench.restart();
    bench
}

#[test]
fn a_rule_of_no_known_owner_is_reported_and_stays_unless_it_is_pruned() {
    let mut bench = Bench::steering(Uci, 0..1);
    [7, 300].into_iter().for_each(|n| bench.router.kernel.add(ip(n), None));
    bench.settle();
    assert_eq!(bench.report().advice.unknown_rules, [ip(7), ip(300)]);
    let mut bench = pruning(bench);
    bench.settle();
    assert_eq!(bench.router.kernel.steered(), [ip(0), ip(300)].into());
}

#[test]
fn a_rule_for_another_table_is_found_out_and_not_fought() {
    for priority in [0, 50, 100, 5000] {
        let mut bench = Bench::new(Uci, 220);
        bench.add_lookalike(1, priority);
        bench.want(1, true);
        bench.settle();
        assert!(bench.steers(1), "at {priority}");
        bench.want(1, false);
        bench.settle();
        assert_eq!((bench.steers(1), &bench.report().advice.unknown_rules), (false, &vec![ip(1)]), "at {priority}");
    }
}

#[test]
fn a_rule_for_another_table_behind_one_of_upstreams_is_not_fought_either() {
    for (generation, priority) in [(Uci, 50), (Uci, 100), (File, 50), (File, 5000)] {
        let mut bench = Bench::new(generation, 30);
        bench.add_lookalike(1, priority);
        bench.router.add_list(UPSTREAMS, [ip(1)]);
        bench.settle();
        assert_eq!((bench.steers(1), bench.router.record_count()), (false, 0), "at {priority}");
    }
}

#[test]
fn a_rule_for_another_table_in_a_departed_pods_place_shows_only_where_tables_are_listed() {
    for lists_tables in [false, true] {
        let [mut healthy, mut disguised] = [(); 2].map(|()| Bench::steering(Uci, 0..4));
        (healthy.router.lists_tables, disguised.router.lists_tables) = (lists_tables, lists_tables);
        disguised.want(1, false);
        disguised.settle();
        disguised.add_lookalike(1, healthy.router.kernel.priorities(ip(1))[0]);
        let replies = |bench: &mut Bench| {
            [wire::LISTS, wire::SINGLE_RULES, wire::KERNEL].map(|path| simulated::get::<Value>(&mut bench.router, path))
        };
        assert_eq!(replies(&mut healthy) != replies(&mut disguised), lists_tables);

        disguised.restart();
        disguised.actions.clear();
        disguised.want(1, true);
        disguised.settle();
        // Where no table is listed, the two replicas reply alike, so the other table's rule passes for the pod's.
        let writes = disguised.writes().len();
        assert_eq!((disguised.steers(1), writes > 0), (lists_tables, lists_tables));
        assert_eq!(disguised.report().advice.rules_ahead.contains_key(&key(UPSTREAMS)), lists_tables);
    }
}

#[test]
fn a_rule_that_either_of_two_records_may_explain_is_not_deleted_with_our_list() {
    let mut bench = Bench::steering(Uci, 0..2);
    bench.want(1, false);
    bench.settle();
    bench.add_their_rule("lost", ip(1), "172.16.0.0/12", "main", 5000);
    bench.router.kernel.lose(ip(1));
    bench.add_their_rule("present", ip(1), "172.16.0.0/12", "40", 5000);
    bench.restart();
    bench.want(0, false);
    bench.settle();
    assert_eq!(bench.router.kernel.table_for(ip(1), [172, 16, 0, 1].into()), 40);
}

#[test]
fn pruning_gives_up_on_a_rule_for_another_table() {
    for priority in [0, 50] {
        let mut bench = pruning(Bench::new(Uci, 220));
        bench.add_lookalike(1, priority);
        bench.settle();
        assert_eq!((&bench.report().advice.unknown_rules, bench.router.record_count()), (&vec![ip(1)], 0));
    }
}

#[test]
fn an_operators_exception_stays_ahead_of_rules_that_were_there_before_it() {
    let mut bench = Bench::steering(Uci, 0..60);
    bench.router.call(
        "POST",
        wire::SINGLE_RULES,
        &json!({"name": "services", "src": "10.244.0.0/16", "dst": "10.96.0.0/12", "table": "main", "prio": "90"})
            .to_string(),
    );
    bench.settle();
    bench.want(60, true);
    bench.cost();
    for n in 0..=60 {
        let ways = [[10, 96, 0, 1], [192, 0, 2, 1]].map(|to| bench.router.kernel.table_for(ip(n), to.into()));
        assert_eq!(ways, [254, 40], "for {n}");
    }
    assert_eq!(bench.report().advice.rules_ahead[&key(UPSTREAMS)][0].record.as_deref(), Some("services"));
}

#[test]
fn a_replica_that_is_still_starting_keeps_room_for_its_own_two_rules() {
    let mut bench = Bench::new(Uci, 30);
    bench.tell(Event::Pod { life: Life::default(), terminating: false });
    (0..100).for_each(|n| bench.want(n, true));
    bench.settle();
    assert_eq!(bench.router.kernel.steered().len(), 100);
    assert!(bench.router.kernel.rules().all(|(priority, _)| priority > 2));
}

#[test]
fn one_listing_that_leaves_rules_out_costs_no_write() {
    let mut bench = Bench::steering(Uci, 0..40);
    bench.restart();
    bench.step();
    assert_eq!(bench.machine.next(desired(&bench.world), bench.now), Some(Action::Read));
    let Outcome::Read(mut reading) = bench.read() else { unreachable!() };
    reading.rules.retain(|rule| rule.address().is_none_or(|address| address < ip(19)));
    bench.tell(Event::Done(Outcome::Read(reading)));
    assert_eq!(bench.cost(), (0, 1));
}

#[test]
fn a_flush_is_mended_within_seconds_even_if_a_new_rule_hides_it() {
    for is_hidden in [false, true] {
        let mut bench = Bench::steering(Uci, 0..3);
        bench.router.kernel.flush(..);
        bench.want(3, is_hidden);
        assert!(bench.run_until(seconds(5), |bench| (0..3).all(|n| bench.steers(n))).is_some());
        assert_eq!(bench.notices, [Notice::RulesLost { application: key(UPSTREAMS), addresses: 3 }]);
    }
}

#[test]
fn a_lost_route_is_reported_and_is_put_back_unless_that_is_turned_off() {
    for restores in [false, true] {
        let mut bench = Bench::steering(Uci, 0..1);
        let route = json!({"name": "branch", "dst": "10.0.0.0/8", "dev": "#default", "table": "cnf"});
        bench.router.call("POST", wire::ROUTE_RECORDS, &route.to_string());
        bench.settings.restore_routes = restores;
        bench.restart();
        bench.settle();
        bench.router.restart_mwan3();
        let routes = |bench: &Bench| bench.report().routes.tables.as_ref().unwrap()[&model::Table::WAN].routes().len();
        assert!(bench.run_until(seconds(5), |bench| routes(bench) == 0).is_some());
        bench.run_for(seconds(2));
        assert_eq!((routes(&bench), bench.notices.len()), (restores.into(), restores.into()));
    }
}

/// Whether a shut gate would stay shut: for want of the rule, of a route, or of knowing about one.
fn holds_gate(bench: &Bench, n: u32) -> bool {
    let (report, wan) = (bench.report(), &model::Table::WAN);
    let is_empty =
        report.routes.tables.as_ref().and_then(|tables| tables.get(wan)).is_some_and(|it| it.routes().is_empty());
    report.lacking.contains_key(&ip(n)) || report.routes.pending.contains(wan) || is_empty
}

fn without_routes() -> Bench {
    let mut bench = Bench::steering(Uci, 0..2);
    bench.router.restart_mwan3();
    bench.run_until(seconds(5), |bench| holds_gate(bench, 1)).unwrap();
    bench
}

#[test]
fn an_empty_table_holds_a_gate_through_a_flush_and_its_repair() {
    let mut bench = without_routes();
    bench.router.kernel.flush(..);
    assert_eq!(bench.run_until(seconds(15), |bench| !holds_gate(bench, 1)), None);
    assert!(bench.steers(1));
}

#[test]
fn an_empty_table_holds_a_gate_through_a_failed_listing_but_not_for_ever() {
    let mut bench = without_routes();
    let fail = |bench: &mut Bench| bench.router.canned.insert(cnf::ROUTES, "nonsense".into());
    fail(&mut bench);
    assert_eq!(bench.run_until(Duration::from_millis(5500), |bench| !holds_gate(bench, 1)), None);
    bench.router.canned.clear();
    assert_eq!(bench.run_until(seconds(10), |bench| !holds_gate(bench, 1)), None);
    fail(&mut bench);
    assert!(bench.run_until(seconds(7), |bench| !holds_gate(bench, 1)).is_some());
}

#[test]
fn a_quick_check_after_a_write_starts_a_reading_only_for_someones_new_rule() {
    let mut bench = Bench::steering(Uci, 0..1);
    bench.add_their_rule("known", ip(50), "10.96.0.0/12", "main", 5000);
    bench.restart();
    for (n, is_there_an_exception) in [(1, false), (2, true)] {
        bench.settle();
        bench.run_until(CHECK_INTERVAL, |bench| bench.actions.last() == Some(&Action::Read));
        bench.actions.clear();
        if is_there_an_exception {
            bench.add_their_rule("services", ip(n), "10.96.0.0/12", "main", 99);
        }
        bench.want(n, true);
        bench.run_for(seconds(6));
        assert_eq!(bench.actions.contains(&Action::Read), is_there_an_exception);
    }
    let ways = [[10, 96, 0, 1], [192, 0, 2, 1]].map(|to| bench.router.kernel.table_for(ip(2), to.into()));
    assert_eq!(ways, [254, 40]);
}

#[test]
fn the_oldest_generation_keeps_one_list_and_never_writes_beside_another() {
    let mut bench = Bench::steering(Oldest, 0..30);
    bench.want(0, false);
    bench.settle();
    assert_eq!((bench.router.lists().len(), bench.router.kernel.steered()), (1, (1..30).map(ip).collect()));
    bench.router.add_list(THEIRS, [ip(99)]);
    bench.want(1, false);
    assert_eq!(bench.cost().0, 0);
    assert_eq!(bench.report().fault.as_ref().map(|fault| fault.reason), Some(Reason::ListBlocked));
}

#[test]
fn a_stop_between_the_two_writes_of_the_oldest_generation_still_makes_the_second() {
    let mut bench = Bench::steering(Oldest, 0..3);
    bench.want(0, false);
    bench.run_until(seconds(1), |bench| bench.writes().len() == 1);
    bench.tell(Event::Stop);
    assert!(bench.machine.is_writing());
    assert_eq!((bench.cost(), bench.machine.is_writing()), ((1, 0), false));
    assert_eq!(bench.router.kernel.steered(), [ip(1), ip(2)].into());
}

#[test]
fn a_slow_replica_is_no_fault_and_a_silent_one_is() {
    let mut bench = Bench::steering(Uci, 0..1);
    bench.now += CHECK_INTERVAL;
    assert!(bench.step() && matches!(bench.actions[..], [Action::QuickCheck { .. }]));
    assert_eq!(bench.machine.next(desired(&bench.world), bench.now), Some(Action::Read));
    for (wait, fault) in [(9, None), (2, Some(Reason::Unreachable))] {
        bench.now += seconds(wait);
        bench.machine.next(desired(&bench.world), bench.now);
        assert_eq!(bench.report().fault.as_ref().map(|fault| fault.reason), fault);
    }
}

#[test]
fn a_replica_that_is_down_is_tried_once_a_second_and_caught_up_at_once() {
    let mut bench = Bench::steering(Uci, 0..1);
    bench.is_down = true;
    for n in 1..100 {
        bench.want(n, true);
        bench.run_for(Duration::from_millis(100));
    }
    assert!(bench.actions.len() <= 13, "{:?}", bench.actions);
    bench.is_down = false;
    assert!(bench.run_until(seconds(2), |bench| bench.report().lacking.is_empty() && bench.steers(99)).is_some());
}

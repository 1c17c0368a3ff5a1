//! What particular situations cost, and how they end.

use super::*;

#[test]
fn a_new_address_costs_one_write_and_no_read() {
    for generation in [cnf::Generation::Uci, cnf::Generation::File] {
        let mut bench = Bench::steering(generation, 0..200);
        bench.want(200, true);
        assert_eq!(bench.cost(), (1, 0));
    }
}

#[test]
fn an_address_leaves_a_list_in_two_writes_and_returns_in_one() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..200);
    for n in [30, 150] {
        bench.want(n, false);
        assert_eq!((bench.cost(), bench.router.kernel.steers(ip(n))), ((2, 0), false));
        bench.want(n, true);
        assert_eq!((bench.cost(), bench.router.kernel.steers(ip(n))), ((1, 0), true));
    }
}

#[test]
fn addresses_scattered_over_many_lists_leave_together() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..600);
    (150..550).step_by(10).for_each(|n| bench.want(n, false));
    assert_eq!(bench.cost(), (4, 0));
    bench.assert_at_rest();
}

#[test]
fn new_addresses_go_before_removals() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..50);
    bench.want(3, false);
    bench.want(60, true);
    bench.step(None);
    assert_eq!(bench.writes[0].addresses(), [ip(60)]);
}

#[test]
fn a_new_address_does_not_queue_behind_a_backlog() {
    for generation in [cnf::Generation::Uci, cnf::Generation::File] {
        let mut bench = Bench::steering(generation, 0..1);
        (1..200).for_each(|n| bench.want(n, true));
        bench.step(None);
        bench.want(900, true);
        bench.step(None);
        assert_eq!(bench.writes[1].addresses()[0], ip(900));
    }
}

#[test]
fn while_paused_rules_are_added_and_restored_but_not_removed() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..3);
    bench.wanted.paused = true;
    bench.want(1, false);
    bench.want(3, true);
    bench.router.kernel.lose(ip(0));
    bench.settle();
    assert_eq!(bench.router.kernel.steered(), (0..4).map(ip).collect());
}

#[test]
fn an_address_that_is_only_kept_neither_gains_nor_loses_a_rule() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..2);
    for n in 0..3 {
        bench.want(n, false);
        bench.wanted.vote(ip(n), Desire::Keep, 1);
    }
    bench.settle();
    assert_eq!(bench.writes, []);
}

#[test]
fn rules_that_lost_their_records_go_with_their_pods_even_before_a_check() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..3);
    bench.router.lose_records();
    (0..3).for_each(|n| bench.want(n, false));
    bench.settle();
    assert!(bench.router.kernel.steered().is_empty());
}

#[test]
fn a_members_rule_with_no_record_goes_even_if_it_leaves_before_adoption() {
    let mut bench = Bench::new(cnf::Generation::Uci, 220);
    bench.router.add_list("my-app", [ip(1), ip(1)]);
    bench.want(1, true);
    bench.read();
    bench.want(1, false);
    bench.settle();
    assert!(bench.router.kernel.steered().is_empty());
}

#[test]
fn a_rule_of_no_known_owner_is_reported_and_stays_unless_it_is_pruned() {
    let mut bench = Bench::steering(cnf::Generation::Uci, 0..1);
    [7, 300].into_iter().for_each(|n| bench.router.kernel.add(ip(n), None));
    bench.settle();
    assert_eq!(bench.planner.unknown_rules(&bench.wanted), [ip(7), ip(300)]);
    bench.planner = Planner::new(vec!["10.244.0.0/24".parse().unwrap()]);
    bench.settle();
    assert_eq!(bench.router.kernel.steered(), [ip(0), ip(300)].into());
}

#[test]
fn a_rule_for_another_table_is_found_out_and_not_fought() {
    for priority in [0, 50, 100, 5000] {
        let mut bench = Bench::new(cnf::Generation::Uci, 220);
        bench.router.kernel.lookalikes.push((priority, ip(1)));
        bench.want(1, true);
        bench.settle();
        bench.assert_at_rest();
        bench.want(1, false);
        bench.settle();
        assert!(!bench.router.kernel.steers(ip(1)), "at {priority}");
        assert_eq!(bench.planner.unknown_rules(&bench.wanted), [ip(1)], "at {priority}");
    }
}

#[test]
fn pruning_gives_up_on_a_rule_for_another_table() {
    for priority in [0, 50] {
        let mut bench = Bench::new(cnf::Generation::Uci, 220);
        bench.planner = Planner::new(vec!["10.244.0.0/24".parse().unwrap()]);
        bench.router.kernel.lookalikes.push((priority, ip(1)));
        bench.settle();
        assert_eq!((bench.planner.unknown_rules(&bench.wanted), bench.router.record_count()), (vec![ip(1)], 0));
    }
}

#[test]
fn the_oldest_generation_keeps_one_list_and_never_writes_beside_another() {
    let mut bench = Bench::steering(cnf::Generation::Oldest, 0..30);
    bench.want(0, false);
    bench.settle();
    assert_eq!((bench.router.lists().len(), bench.router.kernel.steered()), (1, (1..30).map(ip).collect()));
    bench.router.add_list(THEIRS, [ip(99)]);
    bench.want(1, false);
    bench.cost();
    assert_eq!(bench.planner.next(&bench.wanted), Next::Blocked(Blocked::ForeignList));
}

//! Which routes are put back, and when.

use super::*;

/// Runs the round that a listing starts, if it starts one. Returns the names that it puts, in order.
///
/// A record is `NAME=N` and a route is `N`, both for the range `10.N.0.0/16`.
fn round(planner: &mut RoutePlanner, listed: &[u8], records: &[&str], now: Instant) -> String {
    let range = |n: u8| Ipv4Net::new_assert([10, n, 0, 0].into(), 16);
    let record = |text: &&str| {
        let (name, n) = text.split_once('=').unwrap();
        RouteRecord { name: name.into(), destination: range(n.parse().unwrap()), json: String::new() }
    };
    planner.observe_table(&Vec::from_iter(listed.iter().copied().map(range)), now);
    let mut names = Vec::new();
    while let Some(step) = planner.next_step().cloned() {
        match step {
            RouteStep::ReadRecords => _ = planner.observe_records(records.iter().map(record).collect(), now),
            RouteStep::Put(record) => {
                planner.finish_put(&record, now);
                names.push(record.name);
            }
        }
    }
    names.join(" ")
}

/// Each row is the second at which the table is listed, its routes, the records, and the names that are then put.
#[track_caller]
fn assert_rounds(rows: &[(u64, &[u8], &[&str], &str)]) {
    let start = Instant::now();
    let mut planner = RoutePlanner::default();
    for &(second, listed, records, expected) in rows {
        let now = start + Duration::from_secs(second);
        assert_eq!(round(&mut planner, listed, records, now), expected, "at second {second}");
    }
}

#[test]
fn only_routes_that_are_missing_are_put_back() {
    let records = &["a=1", "b=2"];
    assert_rounds(&[(0, &[1, 2], records, ""), (4, &[2], records, "a"), (5, &[1, 2], records, "")]);
}

#[test]
fn a_route_that_does_not_take_backs_off_and_delays_no_other() {
    let records = &["bad=1", "good=2"];
    assert_rounds(&[
        (0, &[2], records, "bad"),
        (1, &[2], records, ""),
        (2, &[2], records, "bad"),
        (6, &[2], records, "bad"),
        (7, &[], records, "good"),
        (8, &[2], records, ""),
        (14, &[], records, "good bad"),
    ]);
}

#[test]
fn of_two_records_for_one_destination_the_second_is_tried_only_if_the_first_does_not_take() {
    let records = &["a=1", "b=1"];
    assert_rounds(&[(0, &[], records, "a"), (1, &[1], records, "")]);
    assert_rounds(&[(0, &[], records, "a"), (1, &[], records, "b")]);
}

#[test]
fn a_route_that_came_and_went_between_two_listings_is_found_within_a_minute() {
    assert_rounds(&[(0, &[], &[], ""), (4, &[], &["a=1"], ""), (60, &[], &["a=1"], "a")]);
}

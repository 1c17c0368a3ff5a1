//! Each scheme by example: what the table holds, what is declared, and the writes that follow.

use super::*;
use crate::{
    model::{Declaration, Key, OtherRoute, OwnRoute, RouteRecords, Uplink},
    text::joined,
};

/// A replica that takes every route, unless it is by the device `down`.
#[derive(Default)]
struct Replica {
    held: BTreeSet<Route>,
    records: RouteRecords,
}

impl Replica {
    /// Each route is `RANGE DEVICE`, after a `+` if we have its record, or a `*` if someone else has, with a further `?`
    /// if there is only the record.
    fn holding(routes: &str) -> Self {
        let mut replica = Self::default();
        for text in routes.split_terminator(", ") {
            let route = Route::from_words(text.trim_start_matches(['+', '*', '?']));
            replica.held.extend((!text.contains('?')).then(|| route.clone()));
            match text.chars().next() {
                Some('+') => replica.records.own.push(OwnRoute { route, attempt: 1 }),
                Some('*') => {
                    replica.records.others.push(OtherRoute { name: text.into(), route, json: Some("{}".into()) })
                }
                _ => {}
            }
        }
        replica
    }

    fn take(&mut self, write: &RouteWrite) {
        let route = write.route();
        match write {
            RouteWrite::Add(own) => self.records.own.push(own.clone()),
            RouteWrite::Delete(own) => {
                self.records.own.retain(|other| other != own);
                return self.held.retain(|held| !route.deletion_matches(held));
            }
            RouteWrite::Renew(_) | RouteWrite::Restore(_) => {}
        }
        if route.next_hop.device != "down" && self.held.iter().all(|held| held.destination != route.destination) {
            self.held.insert(route.clone());
        }
    }

    /// Lets the planner work until it has nothing to do just now, and returns its writes.
    fn serve(&mut self, planner: &mut RoutePlanner, now: Instant) -> String {
        let mut writes = Vec::new();
        while let Some(step) = planner.next_step(now) {
            match step {
                RouteStep::Read => {
                    let table = Some(RouteTable::new(self.held.iter().cloned().collect()));
                    planner.observe(RouteReading { records: self.records.clone(), table }, now);
                }
                RouteStep::Write(write) => {
                    self.take(&write);
                    let sign = match write {
                        RouteWrite::Add(_) => '+',
                        RouteWrite::Delete(_) => '-',
                        RouteWrite::Renew(_) | RouteWrite::Restore(_) => '=',
                    };
                    writes.push(format!("{sign}{}", write.route()).replace(" by ", " "));
                    planner.confirm_write(write);
                }
            }
            assert!(writes.len() < 50, "{writes:?}");
        }
        joined(writes, ", ")
    }
}

/// Each declaration is `RANGE DEVICE`, after a `~` for `FallThrough`.
fn planner(declared: &str) -> RoutePlanner {
    let declare = |text: &str| {
        let Route { destination, next_hop } = Route::from_words(text.trim_start_matches('~'));
        let uplink = Uplink { destinations: vec![destination], next_hop, drops_when_down: !text.starts_with('~') };
        (destination, Declaration { owner: Key::new("default", "wan"), uplink: Arc::new(uplink) })
    };
    let by_destination = declared.split_terminator(", ").map(declare).collect();
    let situation = RouteSituation { may_remove: true, restores_others: true, knows_declared: true, is_dry_run: false };
    let mut planner = RoutePlanner::default();
    planner.follow(&Arc::new(DeclaredRoutes { by_destination, ..DeclaredRoutes::default() }), situation);
    planner
}

#[track_caller]
fn assert_writes(rows: &[(&str, &str, &str)]) {
    for &(held, declared, writes) in rows {
        assert_eq!(
            Replica::holding(held).serve(&mut planner(declared), Instant::now()),
            writes,
            "{declared} on {held}"
        );
    }
}

const BY_A: &str = "+10.0.0.0/8 lo, +10.0.0.0/9 a, +10.128.0.0/9 a";

#[test]
fn a_range_is_a_dead_end_and_then_its_halves() {
    assert_writes(&[
        ("", "10.0.0.0/8 a", BY_A),
        (BY_A, "10.0.0.0/8 a", ""),
        ("", "~10.0.0.0/8 a", "+10.0.0.0/8 a"),
        ("", "10.0.0.1/32 a", "+10.0.0.1/32 a"),
        // Inside a route that works, the halves come first, so that no packet is dropped.
        ("*0.0.0.0/0 b", "10.0.0.0/8 a", "+10.0.0.0/9 a, +10.128.0.0/9 a, +10.0.0.0/8 lo"),
        (BY_A, "", "-10.0.0.0/8 lo, -10.0.0.0/9 a, -10.128.0.0/9 a"),
    ]);
}

#[test]
fn a_change_of_way_always_has_something_behind_it() {
    assert_writes(&[
        (BY_A, "10.0.0.0/8 b", "-10.0.0.0/9 a, +10.0.0.0/9 b, -10.128.0.0/9 a, +10.128.0.0/9 b"),
        (
            "+10.0.0.0/8 a",
            "~10.0.0.0/8 b",
            "+10.0.0.0/9 b, +10.128.0.0/9 b, -10.0.0.0/8 a, +10.0.0.0/8 b, -10.0.0.0/9 b, -10.128.0.0/9 b",
        ),
        (BY_A, "~10.0.0.0/8 a", "-10.0.0.0/8 lo, +10.0.0.0/8 a, -10.0.0.0/9 a, -10.128.0.0/9 a"),
    ]);
}

#[test]
fn a_route_with_no_record_is_ours_only_if_it_is_a_declared_one() {
    assert_writes(&[
        (
            "10.0.0.0/8 a",
            "10.0.0.0/8 a",
            "+10.0.0.0/9 a, +10.128.0.0/9 a, +10.0.0.0/8 a, -10.0.0.0/8 a, +10.0.0.0/8 lo",
        ),
        ("10.0.0.0/8 a", "~10.0.0.0/8 a", "+10.0.0.0/8 a"),
        ("10.0.0.0/8 b", "10.0.0.0/8 a", ""),
    ]);
}

#[test]
fn the_table_is_planned_as_a_whole_and_other_peoples_routes_stay() {
    assert_writes(&[
        (BY_A, "10.0.0.0/8 a, 10.0.0.0/9 b", "+10.0.0.0/10 b, +10.64.0.0/10 b, -10.0.0.0/9 a, +10.0.0.0/9 lo"),
        (BY_A, "10.0.0.0/8 a, ~10.0.0.0/9 b", "+10.0.0.0/10 b, +10.64.0.0/10 b"),
        ("*10.0.0.0/8 a", "10.0.0.0/8 a", ""),
        ("*10.0.0.0/9 b", "10.0.0.0/8 a", "+10.0.0.0/8 lo, +10.128.0.0/9 a"),
        // Deleting our record, which has no gateway, would take their route.
        ("+?10.0.0.0/8 a, 10.0.0.0/8 a 192.0.2.1", "", ""),
    ]);
}

#[test]
fn lost_routes_are_put_back_whoever_has_their_record() {
    assert_writes(&[
        ("+?10.0.0.0/8 lo, +?10.0.0.0/9 a, +?10.128.0.0/9 a", "10.0.0.0/8 a", &BY_A.replace('+', "=")),
        ("*?10.0.0.0/8 a, *10.1.0.0/16 a", "", "=10.0.0.0/8 a"),
        ("*?10.0.0.0/8 down, *?10.0.0.0/8 b, *?10.0.0.0/8 c", "", "=10.0.0.0/8 down, =10.0.0.0/8 b"),
    ]);
}

#[test]
fn someone_elses_route_that_does_not_take_backs_off() {
    let (mut replica, mut planner, start) = (Replica::holding("*?10.0.0.0/8 down"), planner(""), Instant::now());
    let is_tried = |&second: &u64| !replica.serve(&mut planner, start + Duration::from_secs(second)).is_empty();
    assert_eq!(Vec::from_iter((0..130).filter(is_tried)), [0, 2, 6, 14, 30, 62, 122]);
}

#[test]
fn a_route_that_came_and_went_between_two_listings_is_found_within_a_minute() {
    let (mut planner, start) = (planner(""), Instant::now());
    Replica::default().serve(&mut planner, start);
    for (second, writes) in [(4, ""), (60, "=10.0.0.0/8 a")] {
        let now = start + Duration::from_secs(second);
        planner.notice(Some(&RouteTable::default()), now);
        assert_eq!(Replica::holding("*?10.0.0.0/8 a").serve(&mut planner, now), writes);
    }
}

#[test]
fn the_report_names_what_keeps_each_destination_from_its_way() {
    let mut planner = planner("10.1.0.0/16 down, 10.2.0.0/16 a, 10.3.0.0/16 a, 10.4.0.0/16 a");
    Replica::holding("*10.2.0.0/16 b, 10.3.0.0/17 b").serve(&mut planner, Instant::now());
    let report = planner.report(true);
    let reason =
        |lack: &RouteLack| if let RouteLack::Failing(problem) = lack { problem.reason } else { Reason::Syncing };
    let lacks = joined(report.lacking.iter().map(|(range, lack)| format!("{range} {}", reason(lack))), ", ");
    assert_eq!(lacks, "10.1.0.0/16 RouteNotAdded, 10.2.0.0/16 DestinationTaken");
    assert_eq!(joined(report.advice.keys(), ", "), "10.3.0.0/16");
}

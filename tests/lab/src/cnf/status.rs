//! The two handlers that show the kernel: its rules, and the routes of the tables that they name.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::{
    kernel::{ALL, MAIN_TABLE, Rule, range_name, table_name},
    router::{Handled, Reply, Router, store},
    routes::Route,
};

/// What the rule at the floor looks up, as strongSwan's does.
const FLOOR_TABLE: u32 = 220;
const SHORT_LISTING: usize = 5;

impl Router {
    fn every_rule(&self) -> Vec<Rule> {
        let standing = [(0, 255), (self.kernel.floor, FLOOR_TABLE), (32766, MAIN_TABLE), (32767, 253)];
        let mut rules =
            standing.map(|(priority, table)| Rule { priority, source: ALL, destination: None, table }).to_vec();
        rules.extend(self.kernel.all());
        rules.sort_by_key(|rule| rule.priority);
        rules
    }

    pub(super) fn list_kernel(&self) -> Handled {
        let is_short = self.short_listings > 0;
        // Written by hand, since a `Value` for each of thousands of rules is slow in a debug build.
        let view = |rule: &Rule| {
            let member = |name, value: Option<String>| value.map_or(String::new(), |it| format!(r#","{name}":"{it}""#));
            let destination = member("dst", rule.destination.map(|range| range_name(range, "all")));
            let table = member("table", self.lists_tables.then(|| table_name(rule.table)));
            let (source, priority) = (range_name(rule.source, "all"), rule.priority);
            format!(r#"{{"src":"{source}","not":"false","prio":"{priority}"{destination}{table}}}"#)
        };
        let rules: Vec<_> =
            self.every_rule().iter().take(if is_short { SHORT_LISTING } else { usize::MAX }).map(view).collect();
        let body = format!(r#"{{"name":"rule","status":[{}]}}"#, rules.join(","));
        let count = is_short.then(|| store(|router| router.short_listings = router.short_listings.saturating_sub(1)));
        (count.into_iter().collect(), Reply { body, ..Reply::json(200, Value::Null) })
    }

    pub(super) fn list_routes(&self) -> Reply {
        if self.routes.unreadable {
            return Reply::html(500);
        }
        let named: BTreeSet<_> = self.every_rule().iter().map(|rule| rule.table).collect();
        let view = |table| {
            (table_name(table), json!({"item": Value::from_iter(self.routes.of(table).iter().map(Route::view))}))
        };
        Reply::json(200, json!({"name": "route", "status": Map::from_iter(named.into_iter().map(view))}))
    }
}

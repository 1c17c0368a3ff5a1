//! The API's paths and JSON, to and from `plan`'s values.

use std::net::Ipv4Addr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use crate::{
    plan::{Generation, List, ListName, Rule, Snapshot, Write},
    text::joined,
};

pub const LISTS: &str = "sdewan/application/v1/applications";
pub const SINGLE_RULES: &str = "sdewan/rule/v1/rules";
pub const KERNEL: &str = "sdewan/v1/status/rule";
pub const ROUTES: &str = "sdewan/v1/status/route";
const TABLE: &str = "40";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');

pub fn encode(write: &Write) -> (Method, String, Option<Value>) {
    let delete = |base, name: &str| (Method::DELETE, format!("{base}/{}", utf8_percent_encode(name, ESCAPED)), None);
    match write {
        Write::AddList(list) => {
            let body = json!({"name": list.name.as_str(), "iplist": joined(&list.addresses, ",")});
            (Method::POST, LISTS.into(), Some(body))
        }
        Write::AddPin(pin) => {
            let mut body = json!({"name": pin.pin_name(), "src": pin.address, "table": TABLE});
            if pin.priority > 0 {
                body["prio"] = pin.priority.to_string().into();
            }
            (Method::POST, SINGLE_RULES.into(), Some(body))
        }
        Write::DeleteList(list) => delete(LISTS, list.name.as_str()),
        Write::DeletePin(pin) => delete(SINGLE_RULES, &pin.pin_name()),
    }
}

#[derive(Deserialize)]
pub struct Lists {
    applications: Vec<Line>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Line {
    List { name: String, iplist: Option<String> },
    Blank([IgnoredAny; 0]),
}

#[derive(Default, Deserialize)]
pub struct SingleRules {
    rules: Vec<Entry>,
}

#[derive(Default, Deserialize)]
pub struct Kernel {
    status: Vec<Entry>,
}

/// A single-rule record or a kernel rule; they share their fields.
#[derive(Deserialize)]
struct RuleFields {
    name: Option<String>,
    src: Option<String>,
    dst: Option<String>,
    prio: Option<String>,
    table: Option<String>,
    fwmark: Option<String>,
    #[serde(alias = "flag")]
    not: Option<Value>,
}

/// The same, cut down as it is decoded: a reading has thousands.
#[derive(Deserialize)]
#[serde(from = "RuleFields")]
struct Entry {
    /// Nothing, unless only its table could set it apart from a rule of ours.
    address: Option<Ipv4Addr>,
    priority: Option<u32>,
    /// Nothing, if no table is given.
    is_for_our_table: Option<bool>,
    is_pin: bool,
}

fn given(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|text| !text.is_empty())
}

impl From<RuleFields> for Entry {
    fn from(fields: RuleFields) -> Self {
        let is_negated = fields.not.is_some_and(|not| not == true || not == "true");
        let is_plain = !is_negated && given(&fields.dst).is_none() && given(&fields.fwmark).is_none();
        let mut entry = Self {
            address: given(&fields.src).filter(|_| is_plain).and_then(|it| it.trim_end_matches("/32").parse().ok()),
            priority: given(&fields.prio).and_then(|priority| priority.parse().ok()),
            is_for_our_table: given(&fields.table).map(|table| table == TABLE),
            is_pin: false,
        };
        entry.is_pin = fields.name.zip(entry.rule()).is_some_and(|(name, rule)| name == rule.pin_name());
        entry
    }
}

impl Entry {
    fn rule(&self) -> Option<Rule> {
        Some(Rule { address: self.address?, priority: self.priority.unwrap_or(0) })
    }
}

impl Kernel {
    /// Every kernel has rules of its own, and every rule has a priority.
    pub fn is_credible(&self) -> bool {
        !self.status.is_empty() && self.status.iter().all(|rule| rule.priority.is_some())
    }
}

pub fn decode(generation: Generation, lists: Lists, single_rules: SingleRules, kernel: Kernel) -> Snapshot {
    let mut snapshot = Snapshot { generation, ..Snapshot::default() };
    for line in lists.applications {
        let Line::List { name, iplist } = line else { continue };
        let words = iplist.iter().flat_map(|iplist| iplist.split(',')).map(str::trim).filter(|word| !word.is_empty());
        let parsed: Vec<Option<Ipv4Addr>> = words.map(|word| word.parse().ok()).collect();
        snapshot.lists_are_garbled |= parsed.contains(&None);
        snapshot.lists.push(List { name: ListName::as_read(name), addresses: parsed.into_iter().flatten().collect() });
    }

    // The kernel's listing can leave the table out, but a record tells that its rule is for another one.
    let mut for_other_tables = Vec::new();
    for record in single_rules.rules {
        match record.rule() {
            Some(rule) if record.is_pin => snapshot.pins.push(rule),
            Some(rule) if record.is_for_our_table == Some(true) => snapshot.foreign.push(rule.address),
            Some(rule) if rule.priority > 0 => for_other_tables.push(rule),
            _ => {}
        }
    }

    for (position, entry) in kernel.status.iter().enumerate() {
        let may_be_ours = entry
            .is_for_our_table
            .unwrap_or_else(|| for_other_tables.extract_if(.., |other| Some(*other) == entry.rule()).next().is_none());
        match entry.rule() {
            Some(rule) if may_be_ours => snapshot.rules.push(rule),
            _ if position > 0 => snapshot.floor = snapshot.floor.or(entry.priority),
            _ => {}
        }
    }
    snapshot
}

#[derive(Deserialize)]
pub struct Routes {
    status: serde_json::Map<String, Value>,
}

impl Routes {
    pub fn has_wan_route(&self) -> bool {
        self.status.get(TABLE).and_then(|table| table["item"].as_array()).is_some_and(|routes| !routes.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lists: Value, rules: Value, kernel: Value) -> Snapshot {
        decode(
            Generation::Uci,
            serde_json::from_value(json!({"applications": lists})).unwrap(),
            serde_json::from_value(json!({"rules": rules})).unwrap(),
            serde_json::from_value(json!({"status": kernel})).unwrap(),
        )
    }

    #[test]
    fn released_record_names_are_still_ours() {
        let pin = json!({"name": "sdewansync_pin_10_0_0_1_at_100", "src": "10.0.0.1", "prio": "100", "flag": false});
        let snapshot = read(json!([{"name": "sdewansync_list_7", "iplist": "10.0.0.2"}]), json!([pin]), json!([]));
        assert_eq!(snapshot.pins, [Rule { address: [10, 0, 0, 1].into(), priority: 100 }]);
        assert!(snapshot.lists[0].name.is_ours());
    }

    #[test]
    fn lists_may_be_blank_empty_spaced_or_merged() {
        let lists = json!([[], {"name": "a"}, {"name": "b", "iplist": "10.0.0.1, ,10.0.0.2"}]);
        let snapshot = read(lists, json!([]), json!([]));
        assert_eq!(snapshot.lists.iter().map(|list| list.addresses.len()).collect::<Vec<_>>(), [0, 2]);
        assert!(!snapshot.lists_are_garbled);
        assert!(read(json!([{"name": "b", "iplist": "10.0.0.2c"}]), json!([]), json!([])).lists_are_garbled);
    }

    #[test]
    fn rules_that_cannot_be_ours_only_set_the_floor() {
        let record = json!({"name": "theirs", "src": "10.0.0.4", "prio": "60", "table": "main"});
        let kernel = json!([
            {"src": "all", "prio": "0"},
            {"src": "10.0.0.0/24", "prio": "30"},
            {"src": "10.0.0.1", "prio": "40", "table": "main"},
            {"src": "10.0.0.2", "prio": "41", "dst": "192.0.2.1"},
            {"src": "10.0.0.3", "prio": "42", "not": "true"},
            {"src": "10.0.0.4", "prio": "60"},
            {"src": "10.0.0.5", "prio": "70", "not": "false"},
        ]);
        let snapshot = read(json!([]), json!([record]), kernel);
        assert_eq!(snapshot.rules, [Rule { address: [10, 0, 0, 5].into(), priority: 70 }]);
        assert_eq!(snapshot.floor, Some(30));
        let tables =
            json!([{"src": "10.0.0.1"}, {"src": "10.0.0.2", "table": "main"}, {"src": "10.0.0.3", "table": "40"}]);
        assert_eq!(read(json!([]), tables, json!([])).foreign, [Ipv4Addr::new(10, 0, 0, 3)]);
    }

    #[test]
    fn a_name_stays_one_path_segment() {
        let list = List { name: ListName::as_read("a/../b?c".into()), addresses: vec![] };
        assert_eq!(encode(&Write::DeleteList(list)).1, format!("{LISTS}/a%2F..%2Fb%3Fc"));
    }
}

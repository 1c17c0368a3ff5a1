//! The API's paths and JSON, to and from `model`'s values.

mod routes;

use std::{borrow::Cow, fmt, marker::PhantomData, net::Ipv4Addr};

use ipnet::Ipv4Net;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde::{Deserialize, Deserializer, de};
use serde_json::{Value, json, value::RawValue};

pub use self::routes::{Route, RouteListing, RouteRecords, Routes, encode_route};
use crate::{
    model::{Generation, List, ListName, Reading, Record, Rule, Table, Write},
    text::joined,
};

pub const LISTS: &str = "sdewan/application/v1/applications";
pub const SINGLE_RULES: &str = "sdewan/rule/v1/rules";
pub const KERNEL: &str = "sdewan/v1/status/rule";
pub const ROUTES: &str = "sdewan/v1/status/route";
pub const ROUTE_RECORDS: &str = "sdewan/route/v1/routes";
const MOST_ENTRIES: usize = Reading::MOST_ENTRIES;
/// Past the longest name of ours or of an application.
const LONGEST_NAME: usize = 256;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');

pub fn path_of(base: &str, name: &str) -> String {
    format!("{base}/{}", utf8_percent_encode(name, ESCAPED))
}

pub fn encode(write: &Write) -> (Method, String, Option<Value>) {
    let delete = |base, name: &str| (Method::DELETE, path_of(base, name), None);
    match write {
        Write::AddList(list) => {
            let body = json!({"name": list.name.as_str(), "iplist": joined(&list.addresses, ",")});
            (Method::POST, LISTS.into(), Some(body))
        }
        Write::AddPin(pin) => {
            let rule = pin.target.rule();
            let table = pin.target.table().to_string();
            let mut body = json!({"name": pin.name(), "src": rule.source.addr(), "table": table});
            if rule.has_destination() {
                body["dst"] = rule.destination.to_string().into();
            }
            if rule.priority > 0 {
                body["prio"] = rule.priority.to_string().into();
            }
            (Method::POST, SINGLE_RULES.into(), Some(body))
        }
        Write::DeleteList(list) => delete(LISTS, list.name.as_str()),
        Write::DeletePin(pin) => delete(SINGLE_RULES, &pin.name()),
    }
}

/// An array of at most `MOST_ENTRIES`. Lua cannot tell an empty array from an empty object, so either will do.
struct Entries<T>(Vec<T>);

impl<T> Default for Entries<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Entries<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EntriesVisitor(PhantomData))
    }
}

struct EntriesVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> de::Visitor<'de> for EntriesVisitor<T> {
    type Value = Entries<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "at most {MOST_ENTRIES} entries")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let entries = std::iter::from_fn(|| items.next_element().transpose()).take(MOST_ENTRIES);
        entries.collect::<Result<_, _>>().map(Entries)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, _: A) -> Result<Self::Value, A::Error> {
        Ok(Entries::default())
    }
}

/// Borrowed from the reply, which serde does not do for a `Cow` inside an `Option`.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl AsRef<str> for Text<'_> {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

fn given(field: &Option<impl AsRef<str>>) -> Option<&str> {
    field.as_ref().map(AsRef::as_ref).filter(|text| !text.is_empty())
}

fn short_name(name: &str) -> &str {
    &name[..name.floor_char_boundary(LONGEST_NAME)]
}

fn range(field: &Option<impl AsRef<str>>) -> Option<Ipv4Net> {
    let parsed = match given(field) {
        None | Some("all" | "default") => Ipv4Net::default(),
        Some(text) => text.parse::<Ipv4Addr>().map(Ipv4Net::from).or_else(|_| text.parse()).ok()?,
    };
    Some(if parsed.prefix_len() == 0 { Ipv4Net::default() } else { parsed })
}

#[derive(Deserialize)]
pub struct Lists {
    applications: Entries<Line>,
}

/// A blank line of the file store comes as `[]`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Line {
    name: Option<String>,
    iplist: Option<String>,
}

impl Lists {
    pub fn is_within_limit(&self) -> bool {
        let iplists = self.applications.0.iter().filter_map(|line| line.iplist.as_ref());
        iplists.flat_map(|iplist| iplist.split(',')).nth(MOST_ENTRIES).is_none()
    }
}

#[derive(Default, Deserialize)]
pub struct SingleRules {
    rules: Entries<Entry>,
}

#[derive(Default, Deserialize)]
pub struct Kernel {
    status: Entries<KernelRule>,
}

/// A single-rule record or a kernel rule; they share their fields.
#[derive(Deserialize)]
struct RuleFields<'a> {
    name: Option<Text<'a>>,
    src: Option<Text<'a>>,
    dst: Option<Text<'a>>,
    prio: Option<Text<'a>>,
    table: Option<Text<'a>>,
    fwmark: Option<Text<'a>>,
    #[serde(alias = "flag", borrow)]
    not: Option<&'a RawValue>,
}

/// The same, cut down as it is decoded: a reading has thousands.
#[derive(Deserialize)]
#[serde(from = "RuleFields")]
struct Entry {
    record: Record,
    has_priority: bool,
}

impl From<RuleFields<'_>> for Entry {
    fn from(fields: RuleFields) -> Self {
        let (source, destination) = (range(&fields.src), range(&fields.dst));
        let priority = given(&fields.prio).and_then(|priority| priority.parse().ok());
        let is_negated = fields.not.is_some_and(|not| not.get().trim_matches('"') == "true");
        let rule = Rule {
            priority: priority.unwrap_or(0),
            source: source.unwrap_or_default(),
            destination: destination.unwrap_or_default(),
            table: given(&fields.table).map(|table| table.parse().unwrap_or(Table::OTHER)),
            is_conditional: is_negated || given(&fields.fwmark).is_some() || source.and(destination).is_none(),
        };
        let name = short_name(given(&fields.name).unwrap_or("")).into();
        Self { record: Record { name, rule }, has_priority: priority.is_some() }
    }
}

/// Nothing, if it has no priority.
#[derive(Deserialize)]
#[serde(from = "Entry")]
struct KernelRule(Option<Rule>);

impl From<Entry> for KernelRule {
    fn from(entry: Entry) -> Self {
        Self(entry.has_priority.then_some(entry.record.rule))
    }
}

impl Kernel {
    /// Nothing, unless every rule has a priority and the listing gets as far as the kernel's own last rules.
    pub fn rules(self) -> Option<Vec<Rule>> {
        let mut rules = self.status.0.into_iter().map(|rule| rule.0).collect::<Option<Vec<_>>>()?;
        rules.shrink_to_fit();
        rules.iter().any(|rule| rule.priority >= Rule::MAIN_PRIORITY).then_some(rules)
    }
}

pub fn decode(generation: Generation, lists: Lists, single_rules: SingleRules, rules: Vec<Rule>) -> Reading {
    let mut reading = Reading { generation, rules, ..Reading::default() };
    for Line { name, iplist } in lists.applications.0 {
        let Some(name) = name else { continue };
        let words = iplist.iter().flat_map(|iplist| iplist.split(',')).map(str::trim).filter(|word| !word.is_empty());
        let parsed: Vec<Option<Ipv4Addr>> = words.map(|word| word.parse().ok()).collect();
        reading.lists_are_garbled |= parsed.contains(&None);
        let (name, addresses) = (ListName::as_read(short_name(&name).into()), parsed.into_iter().flatten().collect());
        reading.lists.push(List { name, addresses });
    }
    for Entry { mut record, .. } in single_rules.rules.0 {
        record.rule.table.get_or_insert(Table::MAIN);
        reading.records.push(record);
    }
    reading
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::RecordKind;

    fn parse<T: de::DeserializeOwned>(value: Value) -> Option<T> {
        serde_json::from_str(&value.to_string()).ok()
    }

    fn read(lists: Value, rules: Value) -> Reading {
        let (lists, rules) = (parse(json!({"applications": lists})).unwrap(), parse(json!({"rules": rules})).unwrap());
        decode(Generation::Uci, lists, rules, Vec::new())
    }

    #[test]
    fn a_record_of_ours_that_lacks_any_field_is_torn() {
        let name = "sdewansync_pin_10_0_0_1_to_10_9_0_0_16_in_40_at_152";
        let whole = json!({"name": name, "src": "10.0.0.1", "dst": "10.9.0.0/16", "prio": "152", "table": "40"});
        let kind_without = |field| {
            let mut record = whole.clone();
            record.as_object_mut().unwrap().remove(field);
            RecordKind::of(&read(json!([]), json!([record])).records[0])
        };
        assert!(matches!(kind_without("flag"), RecordKind::Ours(_)));
        assert_eq!(kind_without("name"), RecordKind::Nameless);
        for field in ["src", "dst", "prio", "table"] {
            assert!(matches!(kind_without(field), RecordKind::Torn(_)), "{field}");
        }
    }

    #[test]
    fn lists_may_be_blank_empty_spaced_or_merged() {
        let reading = read(json!([[], {"name": "a"}, {"name": "b", "iplist": "10.0.0.1, ,10.0.0.2"}]), json!({}));
        assert_eq!(reading.lists.iter().map(|list| list.addresses.len()).collect::<Vec<_>>(), [0, 2]);
        assert!(!reading.lists_are_garbled);
        assert!(read(json!([{"name": "b", "iplist": "10.0.0.2c"}]), json!([])).lists_are_garbled);
    }

    #[test]
    fn a_reading_keeps_every_rule_and_refuses_a_listing_that_breaks_off() {
        let mut listing = vec![
            json!({"src": "10.0.0.0/24", "prio": "30", "table": "40"}),
            json!({"src": "10.0.0.2", "prio": "41", "dst": "192.0.2.1"}),
            json!({"src": "10.0.0.3", "prio": "42", "not": "true"}),
            json!({"src": "all", "prio": "32766", "table": "main"}),
        ];
        assert_eq!(
            joined(parse::<Kernel>(json!({"status": listing})).unwrap().rules().unwrap(), "; "),
            "from 10.0.0.0/24 lookup 40 at priority 30; from 10.0.0.2 to 192.0.2.1 at priority 41; \
             from 10.0.0.3 (negated or marked) at priority 42; from all lookup main at priority 32766"
        );
        listing.pop();
        assert_eq!(parse::<Kernel>(json!({"status": listing})).unwrap().rules(), None);
    }

    #[test]
    fn a_slash_may_be_escaped_as_the_cnf_writes_it() {
        let listing = r#"{"status": [{"src": "10.0.0.0\/24", "prio": "32766"}]}"#;
        let rules = serde_json::from_str::<Kernel>(listing).unwrap().rules().unwrap();
        assert_eq!(joined(rules, ""), "from 10.0.0.0/24 at priority 32766");
    }

    #[test]
    fn a_reply_with_too_many_entries_is_refused() {
        let entries = |count| Value::from(vec![json!({}); count]);
        assert!(parse::<SingleRules>(json!({"rules": entries(MOST_ENTRIES)})).is_some());
        assert!(parse::<SingleRules>(json!({"rules": entries(MOST_ENTRIES + 1)})).is_none());
        assert!(parse::<Routes>(json!({"status": {"40": {"item": entries(MOST_ENTRIES)}}})).is_none());
        assert!(parse::<SingleRules>(json!({"rules": {"a": 1}})).is_none());
        let list = |count| json!({"applications": [{"name": "a", "iplist": vec!["10.0.0.1"; count].join(",")}]});
        assert_eq!(
            [0, 1].map(|more| parse::<Lists>(list(MOST_ENTRIES + more)).unwrap().is_within_limit()),
            [true, false]
        );
    }

    #[test]
    fn a_name_stays_one_path_segment() {
        let list = List { name: ListName::as_read("a/../b?c".into()), addresses: vec![] };
        assert_eq!(encode(&Write::DeleteList(list)).1, format!("{LISTS}/a%2F..%2Fb%3Fc"));
    }
}

//! Whose each of a replica's rules is. The kernel does not say, so each record is matched to the rule that it made.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::Ipv4Net;
use serde::Serialize;

use super::PodsByAddress;
use crate::{
    cnf::wire,
    model::{Generation, Reading, RecordKind, RouteRecords, Rule, Table},
};

/// The kernel's own rules for `main` and `default`.
const KERNELS_PRIORITIES: [u32; 2] = [32766, 32767];

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Owner {
    SdewanSync,
    Other,
    /// No record explains it.
    Unknown,
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub replica: String,
    pub source: String,
    pub destination: Option<String>,
    pub table: Option<String>,
    pub priority: Option<u32>,
    /// It is negated, or matches on something more, such as a firewall mark.
    pub conditional: bool,
    pub owner: Owner,
    pub record: Option<String>,
    /// The pod that has the source address now.
    pub pod: Option<String>,
}

/// A single rule's record, or one address of a list.
struct Claim<'a> {
    name: &'a str,
    owner: Owner,
    rule: Rule,
    is_taken: bool,
}

/// By source and destination, with the surest first: an exact priority, and then our own.
fn claims(reading: &Reading) -> BTreeMap<(Ipv4Net, Ipv4Net), Vec<Claim<'_>>> {
    let owner = |is_ours| if is_ours { Owner::SdewanSync } else { Owner::Other };
    let single = reading.records.iter().filter_map(|record| match RecordKind::of(record) {
        RecordKind::Ours(_) => Some((&*record.name, Owner::SdewanSync, record.rule)),
        RecordKind::Others => Some((&*record.name, Owner::Other, record.rule)),
        RecordKind::Torn(_) | RecordKind::Nameless => None,
    });
    let listed = reading.lists.iter().flat_map(|list| {
        let (destination, table) = (Ipv4Net::default(), Some(Table::WAN));
        let rule = move |source| Rule { priority: 0, source, destination, table, is_conditional: false };
        list.addresses.iter().map(move |&it| (list.name.as_str(), owner(list.name.is_ours()), rule(it.into())))
    });
    let mut claims = BTreeMap::<_, Vec<_>>::new();
    for (name, owner, rule) in single.chain(listed) {
        claims.entry((rule.source, rule.destination)).or_default().push(Claim { name, owner, rule, is_taken: false });
    }
    claims.values_mut().for_each(|claims| claims.sort_by_key(|claim| (claim.rule.priority == 0, claim.owner)));
    claims
}

/// The names of the records that lack fields, which explain no rule. One that lacks even its name has an empty one.
pub fn torn(reading: &Reading) -> BTreeSet<&str> {
    let is_torn = |record: &&_| matches!(RecordKind::of(record), RecordKind::Torn(_) | RecordKind::Nameless);
    reading.records.iter().filter(is_torn).map(|record| &*record.name).collect()
}

/// Whose a route of table 40 is, and the name of its record.
pub fn of_route(route: &wire::Route, records: &RouteRecords) -> (Owner, Option<String>) {
    let route = route.decode();
    let other = records.others.iter().find(|other| Some(&other.route) == route.as_ref());
    match (other, records.own.iter().find(|own| Some(&own.route) == route.as_ref())) {
        (Some(other), _) => (Owner::Other, Some(other.name.clone())),
        (None, Some(own)) => (Owner::SdewanSync, Some(own.name())),
        (None, None) => (Owner::Unknown, None),
    }
}

fn is_the_kernels(position: usize, rule: &Rule) -> bool {
    let is_for_all = rule.source.prefix_len() == 0 && !rule.has_destination() && !rule.is_conditional;
    let is_in_place = position == 0 && rule.priority == 0 || KERNELS_PRIORITIES.contains(&rule.priority);
    is_for_all && is_in_place && rule.table.is_none_or(|table| !table.is_for_uplinks())
}

/// The kernel's rules but its own three, and then the records that have no rule.
pub fn rows(replica: &str, reading: &Reading, pods: &PodsByAddress) -> (Vec<Row>, Vec<Row>) {
    let row = |rule: &Rule, priority: Option<u32>, claim: Option<&Claim>| Row {
        replica: replica.into(),
        source: Rule::range_text(rule.source),
        destination: rule.has_destination().then(|| Rule::range_text(rule.destination)),
        table: rule
            .table
            .or(claim.and_then(|it| it.rule.table))
            .filter(|it| *it != Table::OTHER)
            .map(|it| it.to_string()),
        priority,
        conditional: rule.is_conditional,
        owner: claim.map_or(Owner::Unknown, |claim| claim.owner),
        record: claim.map(|claim| claim.name.into()),
        pod: rule.address().and_then(|address| pods.get(&address)).map(ToString::to_string),
    };
    let (mut claims, mut held) = (claims(reading), Vec::new());
    for (_, rule) in reading.rules.iter().enumerate().filter(|(position, rule)| !is_the_kernels(*position, rule)) {
        let candidates = claims.get_mut(&(rule.source, rule.destination)).into_iter().flatten();
        let mut claim = candidates.into_iter().find(|claim| !claim.is_taken && claim.rule.explains(rule));
        claim.iter_mut().for_each(|claim| claim.is_taken = true);
        held.push(row(rule, Some(rule.priority), claim.as_deref()));
    }
    // Two records can stand for one rule, since the kernel refuses a second that is just the same.
    let has_no_rule = |claim: &&Claim| !claim.is_taken && !reading.rules.iter().any(|rule| claim.rule.explains(rule));
    let of_record = |claim: &Claim| row(&claim.rule, Some(claim.rule.priority).filter(|&it| it > 0), Some(claim));
    let rest = claims.values().flatten().filter(has_no_rule).map(of_record).collect();
    if reading.generation == Generation::ListsOnly { (rest, Vec::new()) } else { (held, rest) }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{model::Key, text::joined};

    /// Each kernel rule is `priority source [destination [table]]`. Returns the rows held, and those missing.
    fn read(generation: Generation, lists: Value, records: Value, kernel: &[&str]) -> [String; 2] {
        fn parse<T: serde::de::DeserializeOwned>(value: Value) -> T {
            serde_json::from_str(&value.to_string()).unwrap()
        }
        let rule = |text: &&str| Value::from_iter(["prio", "src", "dst", "table"].into_iter().zip(text.split(' ')));
        let listing = Value::from_iter(["0 all"].iter().chain(kernel).chain(&["32766 all", "32767 all"]).map(rule));
        let rules = parse::<wire::Kernel>(json!({"status": listing})).rules().unwrap();
        let (lists, records) = (parse(json!({"applications": lists})), parse(json!({"rules": records})));
        let pods = [([10, 0, 0, 1].into(), Key::new("shop", "web"))].into();
        let (held, missing) = rows("a", &wire::decode(generation, lists, records, rules), &pods);
        let text = |row: Row| {
            let known = [row.destination, row.table, row.record.map(|name| name.replace("sdewansync_", "")), row.pod];
            joined([row.source, row.owner.to_string()].into_iter().chain(known.into_iter().flatten()), " ")
        };
        [held, missing].map(|rows| joined(rows.into_iter().map(text), "; "))
    }

    #[test]
    fn a_record_explains_one_rule_and_gives_it_its_table() {
        let list = |name: &str| json!({"name": name, "iplist": "10.0.0.2"});
        let pin = json!({"name": "sdewansync_pin_10_0_0_1_at_100", "src": "10.0.0.1", "prio": "100", "table": "40"});
        let theirs = json!({"name": "dns", "src": "10.0.0.0/16", "dst": "10.96.0.10", "prio": "50"});
        let forged = json!({"name": "sdewansync_pin_x", "src": "10.0.0.2", "prio": "7", "table": "2"});
        let ours = "10.0.0.1 sdewan-sync 40 pin_10_0_0_1_at_100 shop/web";
        for (lists, records, kernel, held, missing) in [
            (json!([]), json!([pin]), &["100 10.0.0.1"][..], ours, ""),
            (json!([]), json!([pin]), &["99 10.0.0.1"], "10.0.0.1 unknown shop/web", ours),
            (json!([]), json!([pin]), &["100 10.0.0.1 all 2"], "10.0.0.1 unknown 2 shop/web", ours),
            (json!([]), json!([theirs]), &["50 10.0.0.0/16 10.96.0.10"], "10.0.0.0/16 other 10.96.0.10 main dns", ""),
            (json!([]), json!([{"name": pin["name"]}]), &["220 all"], "all unknown", ""),
            (json!([]), json!([]), &["220 all"], "all unknown", ""),
            (json!([list("a")]), json!([]), &["8 10.0.0.2", "9 10.0.0.2"], "10.0.0.2 other 40 a; 10.0.0.2 unknown", ""),
            (
                json!([list("a"), list("sdewansync_list_1")]),
                json!([]),
                &["0 10.0.0.2"],
                "10.0.0.2 sdewan-sync 40 list_1",
                "",
            ),
            (
                json!([list("a")]),
                json!([forged]),
                &["7 10.0.0.2", "9 10.0.0.2"],
                "10.0.0.2 other 2 pin_x; 10.0.0.2 other 40 a",
                "",
            ),
        ] {
            assert_eq!(read(Generation::Uci, lists, records, kernel), [held, missing], "{kernel:?}");
        }
    }

    #[test]
    fn where_the_kernel_cannot_be_seen_the_lists_are_all_that_is_known() {
        let lists = json!([{"name": "printers", "iplist": "10.0.0.2"}]);
        assert_eq!(read(Generation::ListsOnly, lists, json!([]), &[]), ["10.0.0.2 other 40 printers", ""]);
    }
}

//! The handlers that keep their records in uci: the newer generation's lists, and single rules.

use serde_json::{Value, json};

use super::{
    kernel::{ALL, MAIN_TABLE, Pattern, parse_range},
    router::{Handled, Reply, Router, Step, addresses, field, is_valid, refuse, store},
};

/// The `ip rule` command that a single rule's record stands for, or the field at fault and why.
fn pattern_of(record: &Value) -> Result<Pattern, (&'static str, &'static str)> {
    let range = |name, fault| match field(record, name) {
        "" => Ok(None),
        text => parse_range(text).map(Some).ok_or((name, fault)),
    };
    let number = |name, fault| field(record, name).parse().ok().filter(|&number: &u32| number > 0).ok_or((name, fault));
    Ok(Pattern {
        source: range("src", "Invalid Source IP Address")?.unwrap_or(ALL),
        destination: range("dst", "Invalid Destination IP Address")?,
        priority: record.get("prio").map(|_| number("prio", "Invalid Prioroty")).transpose()?,
        table: match field(record, "table") {
            "" | "main" => MAIN_TABLE,
            "default" => 253,
            _ => number("table", "Invalid Table")?,
        },
    })
}

fn view((name, iplist): &(String, String)) -> Value {
    if iplist.is_empty() { json!({"name": name}) } else { json!({"name": name, "iplist": iplist}) }
}

fn with_flag(record: &Value) -> Value {
    let mut record = record.clone();
    record["flag"] = false.into();
    record
}

impl Router {
    fn store_list(&self, list: Option<(String, String)>) -> Vec<Step> {
        let Some((name, iplist)) = list.clone().filter(|_| self.tears_records.is_some()) else {
            return vec![store(|router| router.uci_lists.extend(list))];
        };
        let store_addresses = move |router: &mut Router| {
            if let Some((_, stored)) = router.uci_lists.last_mut() {
                *stored = iplist;
            }
        };
        vec![store(|router| router.uci_lists.push((name, String::new()))), store(store_addresses)]
    }

    fn store_rule(&self, record: Value) -> Vec<Step> {
        let Some(first) = self.tears_records else { return vec![store(|router| router.single_rules.push(record))] };
        let mut fields =
            Vec::from_iter(["name", "src", "dst", "prio", "table"].into_iter().filter(|it| record[it].is_string()));
        let count = fields.len();
        fields.rotate_left(first % count);
        let with_fields = |stored: usize| {
            let partial = Value::from_iter(fields[..stored].iter().map(|&name| (name, record[name].clone())));
            let so_far = if stored == count { record.clone() } else { partial };
            store(move |router| match router.single_rules.last_mut() {
                Some(last) if stored > 0 => *last = so_far,
                _ => router.single_rules.push(so_far),
            })
        };
        (0..=count).map(with_fields).collect()
    }

    pub(super) fn uci_list(&self, method: &str, name: &str, body: &Value) -> Handled {
        let name = if method == "POST" { field(body, "name") } else { name };
        let (found, iplist) = (self.uci_lists.iter().find(|(known, _)| known == name), field(body, "iplist"));
        let delete = |(name, iplist): &(String, String)| {
            let (name, rules) = (name.clone(), addresses(iplist).map(Step::remove));
            rules.chain([store(move |router| router.uci_lists.retain(|(known, _)| *known != name))]).collect::<Vec<_>>()
        };
        let reply = match (method, found) {
            ("GET", _) if name.is_empty() => {
                Reply::json(200, json!({"applications": Value::from_iter(self.uci_lists.iter().map(view))}))
            }
            ("GET", Some(list)) => Reply::json(200, view(list)),
            ("GET", None) => Reply::message(404, format!("Cannot find application[{name}]")),
            ("DELETE", Some(list)) => return (delete(list), Reply::message(200, "success")),
            ("DELETE", None) => Reply::message(404, format!("application {name} is not defined")),
            _ if !is_valid(iplist) => return refuse("iplist", "Invalid Source IP Address"),
            _ if name.is_empty() => return refuse("name", "required"),
            ("POST", Some(_)) => Reply::message(409, "Conflict"),
            _ => {
                // uci drops any other name without a word, and the rules are added all the same.
                let is_storable = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
                let list = is_storable.then(|| (name.to_owned(), iplist.to_owned()));
                let reply =
                    Reply::json(if method == "POST" { 201 } else { 200 }, list.as_ref().map_or(Value::Null, view));
                let mut steps = found.map(delete).unwrap_or_default();
                let rules = addresses(iplist).map(Step::add);
                steps.extend(self.create(self.store_list(list), rules));
                return (steps, reply);
            }
        };
        (Vec::new(), reply)
    }

    pub(super) fn single_rule(&self, method: &str, name: &str, body: &Value) -> Handled {
        let name = if method == "POST" { field(body, "name") } else { name };
        let found = self.single_rules.iter().find(|rule| rule["name"] == name);
        // Every record of the name goes, but only the first one's rule.
        let delete = |record: &Value| {
            let (name, rule) = (name.to_owned(), pattern_of(record).map(Step::RemoveRule));
            rule.into_iter()
                .chain([store(move |router| router.single_rules.retain(|rule| rule["name"] != name))])
                .collect::<Vec<_>>()
        };
        let reply = match (method, found) {
            ("GET", _) if name.is_empty() => {
                Reply::json(200, json!({"rules": Value::from_iter(self.single_rules.iter().map(with_flag))}))
            }
            ("GET", Some(record)) => Reply::json(200, with_flag(record)),
            ("GET", None) => Reply::message(404, format!("Cannot find rule[{name}]")),
            ("DELETE", Some(record)) => return (delete(record), Reply::message(200, "success")),
            ("DELETE", None) => Reply::message(404, format!("rule {name} is not defined")),
            _ if let Err((field, why)) = pattern_of(body) => return refuse(field, why),
            _ if name.is_empty() => return refuse("name", "required"),
            _ => {
                assert_ne!(body["flag"], true, "negated rules are not simulated");
                let mut record = body.clone();
                (record["name"], record["flag"]) = (name.into(), false.into());
                let (mut steps, reply) = match method {
                    "POST" => (Vec::new(), Reply::json(201, found.unwrap_or(&record).clone())),
                    _ => (found.map(delete).unwrap_or_default(), Reply::json(200, record.clone())),
                };
                let rule = pattern_of(body).map(Step::AddRule);
                steps.extend(self.create(self.store_rule(record), rule.into_iter()));
                return (steps, reply);
            }
        };
        (Vec::new(), reply)
    }
}

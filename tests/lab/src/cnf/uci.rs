//! The handlers that keep their records in uci: the newer generation's lists, and single rules.

use serde_json::{Value, json};

use super::router::{Handled, Reply, Router, Step, addresses, field, is_valid, store};

fn refuse(field: &str, why: &str) -> Handled {
    (Vec::new(), Reply::message(400, format!("Field[{field}] checked failed: {why}")))
}

fn view((name, iplist): &(String, String)) -> Value {
    if iplist.is_empty() { json!({"name": name}) } else { json!({"name": name, "iplist": iplist}) }
}

impl Router {
    pub(super) fn uci_list(&self, method: &str, name: &str, body: &Value) -> Handled {
        let name = if method == "POST" { field(body, "name") } else { name };
        let (found, iplist) = (self.uci_lists.iter().find(|(known, _)| known == name), field(body, "iplist"));
        let delete = |(name, iplist): &(String, String)| {
            let (name, rules) = (name.clone(), addresses(iplist).map(|address| Step::RemoveRule(address, None)));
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
                let rules = addresses(iplist).map(|address| Step::AddRule(address, None));
                steps.extend(self.create(store(|router| router.uci_lists.extend(list)), rules));
                return (steps, reply);
            }
        };
        (Vec::new(), reply)
    }

    pub(super) fn single_rule(&self, method: &str, name: &str, body: &Value) -> Handled {
        let name = if method == "POST" { field(body, "name") } else { name };
        let found = self.single_rules.iter().find(|rule| rule["name"] == name);
        let rule_of = |record: &Value| Some((field(record, "src").parse().ok()?, field(record, "prio").parse().ok()));
        // Every record of the name goes, but only the first one's rule.
        let delete = |record: &Value| {
            let (name, rule) =
                (name.to_owned(), rule_of(record).map(|(address, priority)| Step::RemoveRule(address, priority)));
            rule.into_iter()
                .chain([store(move |router| router.single_rules.retain(|rule| rule["name"] != name))])
                .collect::<Vec<_>>()
        };
        let reply = match (method, found) {
            ("GET", _) if name.is_empty() => Reply::json(200, json!({"rules": self.single_rules})),
            ("GET", Some(record)) => Reply::json(200, record.clone()),
            ("GET", None) => Reply::message(404, format!("Cannot find rule[{name}]")),
            ("DELETE", Some(record)) => return (delete(record), Reply::message(200, "success")),
            ("DELETE", None) => Reply::message(404, format!("rule {name} is not defined")),
            _ if rule_of(body).is_none() => return refuse("src", "Invalid Source IP Address"),
            _ if !body["prio"].is_null() && !field(body, "prio").parse().is_ok_and(|priority: u32| priority > 0) => {
                return refuse("prio", "Invalid Prioroty");
            }
            _ if name.is_empty() => return refuse("name", "required"),
            _ => {
                assert_eq!(body["table"], "40", "only rules for table 40 are simulated");
                let mut record = body.clone();
                (record["name"], record["flag"]) = (name.into(), false.into());
                let (mut steps, reply) = match method {
                    "POST" => (Vec::new(), Reply::json(201, found.unwrap_or(&record).clone())),
                    _ => (found.map(delete).unwrap_or_default(), Reply::json(200, record.clone())),
                };
                let rule = rule_of(body).map(|(address, priority)| Step::AddRule(address, priority));
                steps.extend(self.create(store(|router| router.single_rules.push(record)), rule.into_iter()));
                return (steps, reply);
            }
        };
        (Vec::new(), reply)
    }
}

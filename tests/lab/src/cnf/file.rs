//! The older generations' lists: a line each in one file, which every PUT and DELETE mangles.

use serde_json::{Value, json};

use super::router::{Handled, Reply, Router, Step, addresses, field, is_valid, store, words};

const CRASH: &str = "a Lua stack traceback";

impl Router {
    pub(super) fn file_lines(&self) -> impl Iterator<Item = (String, String)> {
        self.file.lines().map(|line| {
            let mut fields = line.split_whitespace().map(String::from);
            (fields.next().unwrap_or_default(), fields.next().unwrap_or_default())
        })
    }

    pub(super) fn file_list(&self, method: &str, name: &str, body: &Value) -> Handled {
        let name = if method == "POST" { field(body, "name") } else { name };
        let view = |(name, iplist): (String, String)| {
            if name.is_empty() { json!([]) } else { json!({"name": name, "iplist": iplist}) }
        };
        let (found, iplist) =
            (self.file_lines().find(|(known, _)| known == name && !name.is_empty()), field(body, "iplist"));
        let line = format!("{name} {}", words(iplist).collect::<Vec<_>>().join(",")).trim_end().to_owned() + "\n";
        let additions = || addresses(iplist).map(Step::add);
        let reply = match (method, found) {
            ("GET", _) if name.is_empty() => {
                Reply::json(200, json!({"applications": Value::from_iter(self.file_lines().map(view))}))
            }
            ("GET", Some(list)) => Reply::json(200, view(list)),
            ("GET", None) => Reply::message(404, format!("Cannot find application CR [{name}]")),
            _ if !is_valid(iplist) => Reply::message(400, "Invalid IP Address"),
            ("POST", Some(_)) => Reply::message(409, "Duplicated Application Configuration"),
            ("POST", None) if body["name"].is_null() => return (additions().collect(), Reply::text(500, CRASH)),
            ("POST", None) => {
                return (
                    self.create(vec![store(move |router| router.file += &line)], additions()),
                    Reply::json(200, body.clone()),
                );
            }
            ("PUT", _) if body["name"] != name => Reply::message(400, "Application CR name mismatch"),
            ("PUT", _) if body["iplist"].is_null() => Reply::text(500, CRASH),
            (_, found) => {
                let old = found.iter().flat_map(|(_, iplist)| addresses(iplist));
                let mut steps: Vec<_> = old.map(Step::remove).collect();
                steps.extend(additions().filter(|_| found.is_some()));
                // The other lines are written back without their ends.
                let replacement = if method == "PUT" { line.as_str() } else { "" };
                let rewrite = |old| if str::split_whitespace(old).next() == Some(name) { replacement } else { old };
                let file: String = self.file.lines().map(rewrite).collect();
                steps.push(store(|router| router.file = file));
                return (steps, if method == "PUT" { Reply::json(200, body.clone()) } else { Reply::empty(200) });
            }
        };
        (Vec::new(), reply)
    }
}

//! The CNF's handlers, quirks included, with no I/O. A request becomes steps, so that a caller can cut it short.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use serde_json::{Value, json};

use super::{Kernel, Pattern, Routes};

pub const LISTS: &str = "sdewan/application/v1/applications";
pub const SINGLE_RULES: &str = "sdewan/rule/v1/rules";
pub const KERNEL: &str = "sdewan/v1/status/rule";
pub const ROUTES: &str = "sdewan/v1/status/route";
pub const ROUTE_RECORDS: &str = "sdewan/route/v1/routes";
const MWAN3: &str = "sdewan/v1/service/mwan3";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Generation {
    #[default]
    Uci,
    File,
    /// The file store, with no single rules and no status.
    Oldest,
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub status: u16,
    pub content_type: Option<&'static str>,
    pub body: String,
}

impl Reply {
    pub(super) fn json(status: u16, body: Value) -> Self {
        Self { status, content_type: Some("application/json"), body: body.to_string() }
    }

    pub(super) fn text(status: u16, body: impl Into<String>) -> Self {
        Self { status, content_type: Some("text/plain"), body: body.into() }
    }

    pub(super) fn message(status: u16, message: impl Into<String>) -> Self {
        Self::text(status, json!({"message": message.into()}).to_string())
    }

    pub(super) fn html(status: u16) -> Self {
        Self { status, content_type: Some("text/html"), body: "<html>".into() }
    }

    pub(super) fn empty(status: u16) -> Self {
        Self { status, content_type: None, body: String::new() }
    }
}

pub enum Step {
    AddRule(Pattern),
    RemoveRule(Pattern),
    Store(Box<dyn FnOnce(&mut Router) + Send>),
}

impl Step {
    pub(super) fn add(address: Ipv4Addr) -> Self {
        Self::AddRule(Pattern::plain(address, None))
    }

    pub(super) fn remove(address: Ipv4Addr) -> Self {
        Self::RemoveRule(Pattern::plain(address, None))
    }
}

pub type Hook = Box<dyn FnMut(&Router) + Send>;

pub(super) type Handled = (Vec<Step>, Reply);

pub(super) fn store(change: impl FnOnce(&mut Router) + Send + 'static) -> Step {
    Step::Store(Box::new(change))
}

pub(super) fn refuse(field: &str, why: &str) -> Handled {
    (Vec::new(), Reply::message(400, format!("Field[{field}] checked failed: {why}")))
}

pub(super) fn words(iplist: &str) -> impl Iterator<Item = &str> {
    iplist.split(',').map(str::trim).filter(|word| !word.is_empty())
}

pub(super) fn addresses(iplist: &str) -> impl Iterator<Item = Ipv4Addr> {
    words(iplist).filter_map(|word| word.parse().ok())
}

pub(super) fn is_valid(iplist: &str) -> bool {
    words(iplist).count() == addresses(iplist).count()
}

pub(super) fn field<'a>(body: &'a Value, name: &str) -> &'a str {
    body[name].as_str().unwrap_or("")
}

/// A reply always has `flag`. In the store it is set last, and so marks the record as whole.
fn is_torn(record: &Value) -> bool {
    record["flag"].is_null()
}

#[derive(Default)]
pub struct Router {
    pub generation: Generation,
    pub kernel: Kernel,
    pub routes: Routes,
    /// Whether a POST that is cut short has added its rules and not its record, or the other way round.
    pub records_last: bool,
    /// Makes a POST store its record one field at a time, as uci does, so that one which is cut short tears it. The
    /// fields are stored in turn, starting from this one.
    pub tears_records: Option<usize>,
    /// As in a container that may not run `ip rule`.
    pub ignores_rules: bool,
    /// Whether the kernel's listing shows each rule's table, as it does with busybox and older iproute2.
    pub lists_tables: bool,
    /// A write that would add or remove a rule of one of these gets 500, and does nothing.
    pub refused: BTreeSet<Ipv4Addr>,
    /// This many of the kernel's next listings stop after five rules.
    pub short_listings: u32,
    /// What a GET of each of these paths gets, in place of the truth.
    pub canned: BTreeMap<&'static str, String>,
    /// Called after each step of a request, before its reply, and after each change through [`super::Cnf::router`].
    pub on_change: Option<Hook>,
    pub(super) uci_lists: Vec<(String, String)>,
    pub(super) file: String,
    pub single_rules: Vec<Value>,
    pub route_records: Vec<Value>,
}

impl Router {
    pub fn new(generation: Generation, floor: u32) -> Self {
        let mut router = Self { generation, ..Self::default() };
        router.kernel.floor = floor;
        router
    }

    /// Names with their addresses, as stored.
    pub fn lists(&self) -> Vec<(String, String)> {
        match self.generation {
            Generation::Uci => self.uci_lists.clone(),
            Generation::File | Generation::Oldest => self.file_lines().filter(|(name, _)| !name.is_empty()).collect(),
        }
    }

    pub fn record_count(&self) -> usize {
        self.uci_lists.len() + self.file.lines().count() + self.single_rules.len()
    }

    /// The names of the single-rule records that lack fields. One that lacks even its name has an empty one.
    pub fn torn_names(&self) -> Vec<&str> {
        self.single_rules.iter().filter(|record| is_torn(record)).map(|record| field(record, "name")).collect()
    }

    /// The addresses in whole records whose name passes the test.
    pub fn recorded(&self, test: impl Fn(&str) -> bool) -> BTreeSet<Ipv4Addr> {
        let singles = self
            .single_rules
            .iter()
            .filter(|rule| !is_torn(rule))
            .map(|rule| (field(rule, "name").into(), field(rule, "src").into()));
        let records = self.lists().into_iter().chain(singles).filter(|(name, _)| test(name));
        records.flat_map(|(_, iplist)| addresses(&iplist).collect::<Vec<_>>()).collect()
    }

    pub fn lose_records(&mut self) {
        (self.uci_lists, self.file, self.single_rules, self.route_records) = Default::default();
        self.changed();
    }

    /// It takes the rules from 1000 to 3999 and empties tables 1 to 60. The records stay.
    pub fn restart_mwan3(&mut self) {
        self.kernel.restart_mwan3();
        (1..=60).for_each(|table| self.routes.clear(table));
        self.changed();
    }

    pub(super) fn changed(&mut self) {
        if let Some(mut hook) = self.on_change.take() {
            hook(self);
            self.on_change = Some(hook);
        }
    }

    /// A whole request, at once.
    pub fn call(&mut self, method: &str, path: &str, body: &str) -> Reply {
        let (steps, reply) = self.handle(method, path, body);
        steps.into_iter().for_each(|step| self.perform(step));
        reply
    }

    pub fn add_list(&mut self, name: &str, addresses: impl IntoIterator<Item = Ipv4Addr>) -> Reply {
        let iplist = addresses.into_iter().map(|address| address.to_string()).collect::<Vec<_>>().join(",");
        self.call("POST", LISTS, &json!({"name": name, "iplist": iplist}).to_string())
    }

    pub fn perform(&mut self, step: Step) {
        match step {
            Step::Store(change) => change(self),
            _ if self.ignores_rules => {}
            Step::AddRule(rule) => self.kernel.insert(rule.source, rule.destination, rule.table, rule.priority),
            Step::RemoveRule(rule) => self.kernel.delete(rule),
        }
        self.changed();
    }

    pub fn handle(&self, method: &str, path: &str, body: &str) -> (Vec<Step>, Reply) {
        if let Some(canned) = self.canned.get(path).filter(|_| method == "GET") {
            return (Vec::new(), Reply { body: canned.clone(), ..Reply::json(200, Value::Null) });
        }
        let (steps, reply) = self.dispatch(method, path, body);
        let is_refused = |step: &Step| match step {
            Step::AddRule(rule) | Step::RemoveRule(rule) => self.refused.contains(&rule.source.addr()),
            Step::Store(_) => false,
        };
        if steps.iter().any(is_refused) { (Vec::new(), Reply::html(500)) } else { (steps, reply) }
    }

    fn dispatch(&self, method: &str, path: &str, body: &str) -> Handled {
        let name_under =
            |base| path.strip_prefix(base).and_then(|rest| rest.strip_prefix('/').or(rest.is_empty().then_some("")));
        let is_modern = self.generation != Generation::Oldest;
        let reply =
            match (method, serde_json::from_str(if method == "POST" || method == "PUT" { body } else { "null" })) {
                ("GET" | "POST" | "PUT" | "DELETE", Ok(body)) => match (name_under(LISTS), name_under(SINGLE_RULES)) {
                    (Some(name), _) if self.generation == Generation::Uci => return self.uci_list(method, name, &body),
                    (Some(name), _) => return self.file_list(method, name, &body),
                    (_, Some(name)) if is_modern => return self.single_rule(method, name, &body),
                    _ if is_modern && let Some(name) = name_under(ROUTE_RECORDS) => {
                        return self.route_record(method, name, &body);
                    }
                    _ if path == MWAN3 && body["action"] == "restart" => {
                        return (vec![store(Self::restart_mwan3)], Reply::message(200, "success"));
                    }
                    _ if path == KERNEL && is_modern => return self.list_kernel(),
                    _ if path == ROUTES && is_modern => self.list_routes(),
                    _ => Reply::html(404),
                },
                ("POST" | "PUT", Err(_)) => {
                    let mut reply = Reply::message(400, "Body parse error: unexpected end of data");
                    if self.generation != Generation::Uci && name_under(LISTS).is_some() {
                        reply.body += "Status: 400 No Application Data\r\n{\"message\":\"No Application Data\"}";
                    }
                    reply
                }
                _ => Reply::message(405, "Method Not Allowed"),
            };
        (Vec::new(), reply)
    }

    pub(super) fn create(&self, record: Vec<Step>, rules: impl Iterator<Item = Step>) -> Vec<Step> {
        if self.records_last { rules.chain(record).collect() } else { record.into_iter().chain(rules).collect() }
    }
}

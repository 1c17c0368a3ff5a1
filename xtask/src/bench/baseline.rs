//! What the controller is compared with, in milliseconds: the CNF's floor, and upstream's method as a baseline.
//!
//! The floor is one POST of one address, on an open and idle connection, until its rule is in the kernel. Upstream's
//! method is to GET the list and PUT all of it, over a new connection. It is run once at each size, with the new pod in
//! the middle of the list, and is charged no watch and no login.

use std::{
    net::Ipv4Addr,
    ops::Range,
    time::{Duration, Instant},
};

use lab::{
    block_on,
    cnf::{Change, Cnf, LISTS, Options, SINGLE_RULES},
    ip, until_it,
};
use reqwest::{Client, Method};
use serde_json::{Value, json};

/// Longer than the delayed ACK, so that the connection is idle and does not stall.
pub const IDLE: Duration = Duration::from_millis(150);

pub fn millis(from: Instant, to: Instant) -> f64 {
    to.saturating_duration_since(from).as_secs_f64() * 1000.0
}

/// Waits for the address's last change to be this one, and says when that was.
pub fn moment(cnf: &Cnf, address: Ipv4Addr, change: Change) -> Instant {
    let last = || cnf.router().kernel.history.iter().rfind(|it| it.address == address).copied();
    until_it("the rule changes", last, |last| last.is_some_and(|last| last.change == change)).unwrap().at
}

fn request((client, base): &(Client, String), method: Method, name: &str, numbers: Option<Range<u32>>) {
    let path = if method == Method::POST { format!("{base}{LISTS}") } else { format!("{base}{LISTS}/{name}") };
    let list = |numbers: Range<u32>| json!({"name": name, "iplist": numbers.map(|n| ip(n).to_string()).collect::<Vec<_>>().join(",")});
    let body = numbers.map(list).as_ref().map(Value::to_string).unwrap_or_default();
    block_on(async { client.request(method, path).body(body).send().await?.bytes().await }).unwrap();
}

/// From one POST on an open and idle connection until its last rule. Call only while the controller is idle.
pub fn floor(cnf: &Cnf, numbers: Range<u32>) -> f64 {
    let connection = cnf.client();
    request(&connection, Method::GET, "floor", None);
    std::thread::sleep(IDLE);
    let start = Instant::now();
    request(&connection, Method::POST, "floor", Some(numbers.clone()));
    let floor = millis(start, moment(cnf, ip(numbers.end - 1), Change::Steered));
    request(&connection, Method::DELETE, "floor", None);
    floor
}

/// One POST of a rule with a destination, on an open and idle connection, until its reply.
pub fn one_rule(cnf: &Cnf) -> f64 {
    let (client, base) = cnf.client();
    let time = |request: reqwest::RequestBuilder| {
        let start = Instant::now();
        block_on(async { request.send().await?.error_for_status()?.bytes().await }).unwrap();
        millis(start, Instant::now())
    };
    time(client.get(format!("{base}{LISTS}")));
    std::thread::sleep(IDLE);
    let rule = json!({"name": "floor", "src": ip(20_000), "dst": "10.0.0.0/8", "prio": "168", "table": "40"});
    let write = time(client.post(format!("{base}{SINGLE_RULES}")).body(rule.to_string()));
    time(client.delete(format!("{base}{SINGLE_RULES}/floor")));
    write
}

pub struct Baseline {
    pub time_to_steer: f64,
    /// How long each running pod had no rule, on average.
    pub gap: f64,
}

/// On each change, GET the record and PUT the whole list, over a new connection. It is charged no watch and no login.
pub fn upstreams_method(options: Options, members: u32) -> Baseline {
    let cnf = Cnf::start(options);
    // Upstream's list is in no order, so the new pod is taken to be in the middle.
    let new = members / 2;
    cnf.router().add_list("web", (0..=members).filter(|&n| n != new).map(ip));
    let (connection, start) = (cnf.client(), Instant::now());
    request(&connection, Method::GET, "web", None);
    request(&connection, Method::PUT, "web", Some(0..members + 1));
    let history = cnf.router().kernel.history.clone();
    let gap = |address| {
        millis(
            history.iter().rfind(|it| it.address == address && it.change == Change::Removed).unwrap().at,
            moment(&cnf, address, Change::Steered),
        )
    };
    let gaps: f64 = (0..=members).filter(|&n| n != new).map(ip).map(gap).sum();
    Baseline { time_to_steer: millis(start, moment(&cnf, ip(new), Change::Steered)), gap: gaps / f64::from(members) }
}

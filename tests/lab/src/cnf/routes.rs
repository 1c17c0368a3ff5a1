//! The kernel's routing tables, and the handler of the records that put routes there.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::Ipv4Addr,
};

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::{
    kernel::{ALL, MAIN_TABLE, WAN_TABLE, parse_range, range_name},
    router::{Handled, Reply, Router, Step, field, refuse, store},
};

/// Each device's address and link.
const DEVICES: [(&str, &str); 4] =
    [("eth0", "10.233.64.2/24"), ("net1", "198.51.100.2/24"), ("net2", "192.0.2.2/24"), ("lo", "127.0.0.1/8")];
/// In the order in which a record that is torn gets them, starting from `Router::tears_records`.
const FIELDS: [&str; 6] = ["name", "dst", "gw", "dev", "dev_val", "table"];

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub destination: Ipv4Net,
    pub gateway: Option<Ipv4Addr>,
    pub device: String,
}

impl Route {
    pub fn default_by(device: &str) -> Self {
        Self::to(ALL, device)
    }

    pub fn to(destination: Ipv4Net, device: &str) -> Self {
        Self { destination, gateway: None, device: device.into() }
    }

    pub(super) fn view(&self) -> Value {
        let mut view = json!({"destination": range_name(self.destination, "default"), "device": self.device});
        match self.gateway {
            Some(gateway) => view["gateway"] = json!(gateway),
            None => view["scope"] = "link".into(),
        }
        view
    }
}

/// As `ip route` prints it.
impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (destination, device) = (range_name(self.destination, "default"), &self.device);
        match self.gateway {
            Some(gateway) => write!(f, "{destination} via {gateway} dev {device}"),
            None => write!(f, "{destination} dev {device} scope link"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Routes {
    pub tables: BTreeMap<u32, Vec<Route>>,
    /// A device is here once for each of its addresses.
    pub addresses: Vec<(String, Ipv4Net)>,
    /// The devices that take no route.
    pub down: BTreeSet<String>,
    /// `status/route` answers 500.
    pub unreadable: bool,
}

/// Table 40 has a default route with no record, so that a test of rules need declare none.
impl Default for Routes {
    fn default() -> Self {
        Self {
            tables: [(WAN_TABLE, vec![Route::default_by("net1")])].into(),
            addresses: DEVICES.map(|(device, address)| (device.into(), address.parse().unwrap())).into(),
            down: BTreeSet::new(),
            unreadable: false,
        }
    }
}

impl Routes {
    pub fn of(&self, table: u32) -> &[Route] {
        self.tables.get(&table).map_or(&[], Vec::as_slice)
    }

    /// `ip route add`, which fails if the table has a route to that destination.
    pub fn add(&mut self, table: u32, route: Route) {
        let routes = self.tables.entry(table).or_default();
        if let Err(place) = routes.binary_search_by_key(&route.destination, |known| known.destination) {
            routes.insert(place, route);
        }
    }

    /// The same, with the kernel's other reasons to refuse a route.
    fn try_to_add(&mut self, table: u32, route: Route) {
        let is_on_link = |gateway: Ipv4Addr| {
            let of_device = self.addresses.iter().filter(|(device, _)| *device == route.device).map(|(_, link)| link);
            let direct = self.of(table).iter().filter(|it| it.device == route.device && it.gateway.is_none());
            of_device.chain(direct.map(|it| &it.destination)).any(|link| link.contains(&gateway))
        };
        let has_host_bits = route.destination != route.destination.trunc();
        if !has_host_bits && !self.down.contains(&route.device) && route.gateway.is_none_or(is_on_link) {
            self.add(table, route);
        }
    }

    /// `ip route del`, for which no gateway means any.
    pub fn remove(&mut self, table: u32, route: &Route) {
        let matches = |known: &Route| Route { gateway: route.gateway.and(known.gateway), ..known.clone() } == *route;
        self.tables.entry(table).or_default().retain(|known| !matches(known));
    }

    pub fn clear(&mut self, table: u32) {
        self.tables.remove(&table);
    }

    /// The device loses its routes, and takes no new one until it is out of `down`.
    pub fn take_down(&mut self, device: &str) {
        self.down.insert(device.into());
        self.tables.values_mut().for_each(|routes| routes.retain(|route| route.device != device));
    }

    /// The route of the table that a packet takes.
    pub fn to(&self, table: u32, destination: Ipv4Addr) -> Option<&Route> {
        let fitting = self.of(table).iter().filter(|route| route.destination.contains(&destination));
        fitting.max_by_key(|route| route.destination.prefix_len())
    }

    /// A record may also name a device as `#default`, or as `#` and its address.
    fn device(&self, name: &str) -> Option<&str> {
        let is_meant = |(device, address): &&(String, Ipv4Net)| {
            name == device || name == format!("#{}", address.addr()) || name == "#default" && device == "eth0"
        };
        self.addresses.iter().find(is_meant).map(|(device, _)| device.as_str())
    }
}

/// Nothing, for a record that lacks a field which the handler needs.
fn route_of(record: &Value) -> Option<(u32, Route)> {
    let destination = if record["dst"] == "default" { ALL } else { parse_range(field(record, "dst"))? };
    let route =
        Route { destination, gateway: field(record, "gw").parse().ok(), device: record["dev_val"].as_str()?.into() };
    Some((if record["table"] == "cnf" { WAN_TABLE } else { MAIN_TABLE }, route))
}

fn crash() -> Reply {
    Reply::text(500, "a Lua stack traceback")
}

impl Router {
    /// The device that a packet leaves by. `lo` is a dead end, and a table with no route for it leads to `eth0`.
    pub fn device_for(&self, source: Ipv4Addr, destination: Ipv4Addr) -> &str {
        self.routes.to(self.kernel.table_for(source, destination), destination).map_or("eth0", |route| &route.device)
    }

    pub(super) fn route_record(&self, method: &str, name: &str, body: &Value) -> Handled {
        let name = if method == "POST" { field(body, "name") } else { name };
        let found = self.route_records.iter().find(|record| record["name"] == name);
        let reply = match (method, found) {
            ("GET", _) if name.is_empty() => Reply::json(200, json!({"routes": self.route_records})),
            ("GET", Some(record)) => Reply::json(200, record.clone()),
            ("GET", None) => Reply::message(404, format!("Cannot find route[{name}]")),
            ("DELETE", None) => Reply::message(404, format!("route {name} is not defined")),
            ("DELETE", Some(record)) => match delete(record) {
                Some(steps) => return (steps, Reply::message(200, "success")),
                None => crash(),
            },
            _ => return self.write_route(method, name, body, found),
        };
        (Vec::new(), reply)
    }

    fn write_route(&self, method: &str, name: &str, body: &Value, found: Option<&Value>) -> Handled {
        let is_given = |name: &str| !body[name].is_null() && body[name] != "";
        if name.is_empty() {
            return refuse("name", "required");
        } else if is_given("dst") && body["dst"] != "default" && parse_range(field(body, "dst")).is_none() {
            return refuse("dst", "Invalid Destination IP Address");
        } else if is_given("gw") && field(body, "gw").parse::<Ipv4Addr>().is_err() {
            return refuse("gw", "Invalid Gateway IP Address");
        } else if is_given("table") && body["table"] != "default" && body["table"] != "cnf" {
            return refuse("table", "Bad route table");
        } else if !is_given("dev") {
            return (Vec::new(), crash());
        }
        let Some(device) = self.routes.device(field(body, "dev")) else {
            return (Vec::new(), Reply::message(428, "Field[dev] checked failed: Invalid interface"));
        };
        let mut record =
            Value::from_iter(FIELDS.into_iter().filter(|it| is_given(it)).map(|it| (it, body[it].clone())));
        record["name"] = name.into();
        record["dev_val"] = device.into();
        let replaced = found.filter(|_| method == "PUT");
        let Some(mut steps) = replaced.map_or(Some(Vec::new()), delete) else { return (Vec::new(), crash()) };
        steps.extend(self.store_route(&record));
        let Some((table, route)) = route_of(&record) else { return (steps, crash()) };
        steps.push(store(move |router| router.routes.try_to_add(table, route)));
        // The reply is the first record of the name.
        let first = found.filter(|_| method == "POST").cloned().unwrap_or(record);
        (steps, Reply::json(if method == "POST" { 201 } else { 200 }, first))
    }

    fn store_route(&self, record: &Value) -> Vec<Step> {
        let mut fields = Vec::from_iter(FIELDS.into_iter().filter(|it| record[it].is_string()));
        let count = fields.len();
        fields.rotate_left(self.tears_records.unwrap_or(0) % count);
        let first = if self.tears_records.is_some() { 0 } else { count };
        let with_fields = |stored: usize| {
            let so_far = Value::from_iter(fields[..stored].iter().map(|&name| (name, record[name].clone())));
            store(move |router| match router.route_records.last_mut() {
                Some(last) if stored > first => *last = so_far,
                _ => router.route_records.push(so_far),
            })
        };
        (first..=count).map(with_fields).collect()
    }
}

/// Deletes the record's route, and then every record of its name. Nothing, if the handler would crash.
fn delete(record: &Value) -> Option<Vec<Step>> {
    let (name, (table, route)) = (record["name"].clone(), route_of(record)?);
    let from_kernel = store(move |router| router.routes.remove(table, &route));
    Some(vec![from_kernel, store(move |router| router.route_records.retain(|record| record["name"] != name))])
}

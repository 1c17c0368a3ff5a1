//! The kernel's routing tables, and the handler of the records that put routes there.

use std::{collections::BTreeMap, fmt, net::Ipv4Addr};

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::{
    kernel::{ALL, MAIN_TABLE, WAN_TABLE, parse_range, range_name},
    router::{Handled, Reply, Router, field, refuse, store},
};

/// A record may name a device as `#` and its address.
const DEVICES: [(&str, &str); 3] = [("#default", "eth0"), ("#198.51.100.2", "net1"), ("#203.0.113.2", "net2")];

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
    /// `status/route` answers 500.
    pub unreadable: bool,
}

/// Table 40 has a default route, with no record, as the IPsec script leaves it.
impl Default for Routes {
    fn default() -> Self {
        Self { tables: [(WAN_TABLE, vec![Route::default_by("net1")])].into(), unreadable: false }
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

    pub fn remove(&mut self, table: u32, route: &Route) {
        self.tables.entry(table).or_default().retain(|known| known != route);
    }

    pub fn clear(&mut self, table: u32) {
        self.tables.remove(&table);
    }
}

fn route_of(record: &Value) -> Option<(u32, Route)> {
    let destination = if record["dst"] == "default" { ALL } else { parse_range(field(record, "dst"))? };
    let route =
        Route { destination, gateway: field(record, "gw").parse().ok(), device: field(record, "dev_val").into() };
    Some((if record["table"] == "cnf" { WAN_TABLE } else { MAIN_TABLE }, route))
}

impl Router {
    pub(super) fn route_record(&self, method: &str, name: &str, body: &Value) -> Handled {
        let name = if method == "POST" { field(body, "name") } else { name };
        let found = self.route_records.iter().find(|record| record["name"] == name);
        let delete = |record: &Value| {
            let (name, (table, route)) = (name.to_owned(), route_of(record).unwrap());
            store(move |router| {
                router.routes.remove(table, &route);
                router.route_records.retain(|record| record["name"] != name);
            })
        };
        let device = match field(body, "dev") {
            alias if alias.starts_with('#') => DEVICES.iter().find(|it| it.0 == alias).map(|it| it.1),
            device => Some(device),
        };
        let reply = match (method, found) {
            ("GET", _) if name.is_empty() => Reply::json(200, json!({"routes": self.route_records})),
            ("GET", Some(record)) => Reply::json(200, record.clone()),
            ("GET", None) => Reply::message(404, format!("Cannot find route[{name}]")),
            ("DELETE", Some(record)) => return (vec![delete(record)], Reply::message(200, "success")),
            ("DELETE", None) => Reply::message(404, format!("route {name} is not defined")),
            _ if route_of(body).is_none() => return refuse("dst", "Invalid Destination IP Address"),
            _ if !["", "default", "cnf"].contains(&field(body, "table")) => return refuse("table", "Bad route table"),
            _ if device == Some("") => return refuse("dev", "required"),
            _ if device.is_none() => Reply::message(428, "Field[dev] checked failed: Invalid interface"),
            _ => {
                let mut record = body.clone();
                (record["name"], record["dev_val"]) = (name.into(), device.into());
                let reply = Reply::json(if method == "POST" { 201 } else { 200 }, record.clone());
                let (table, route) = route_of(&record).unwrap();
                let create = store(move |router| {
                    router.route_records.push(record);
                    router.routes.add(table, route);
                });
                return (found.filter(|_| method == "PUT").map(delete).into_iter().chain([create]).collect(), reply);
            }
        };
        (Vec::new(), reply)
    }
}

//! The kernel's routes and their records, to and from `model`'s values.

use std::{collections::BTreeMap, fmt};

use reqwest::Method;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{json, value::RawValue};

use super::{Entries, MOST_ENTRIES, ROUTE_RECORDS, given, path_of, range};
use crate::{
    model::{self, NextHop, OtherRoute, OwnRoute, RouteTable, RouteWrite},
    text::excerpt,
};

/// What the route API calls table 40.
const WAN: &str = "cnf";

pub fn encode_route(write: &RouteWrite) -> (Method, String, Option<String>) {
    let body = |own: &OwnRoute| {
        let model::Route { destination, next_hop } = &own.route;
        let mut body = json!({"name": own.name(), "dst": destination, "dev": *next_hop.device, "table": WAN});
        if let Some(gateway) = next_hop.gateway {
            body["gw"] = json!(gateway);
        }
        Some(body.to_string())
    };
    match write {
        RouteWrite::Add(own) => (Method::POST, ROUTE_RECORDS.into(), body(own)),
        RouteWrite::Renew(own) => (Method::PUT, path_of(ROUTE_RECORDS, &own.name()), body(own)),
        RouteWrite::Delete(own) => (Method::DELETE, path_of(ROUTE_RECORDS, &own.name()), None),
        RouteWrite::Restore(other) => (Method::PUT, path_of(ROUTE_RECORDS, &other.name), other.json.clone()),
    }
}

fn next_hop(device: Option<&str>, gateway: &Option<String>) -> NextHop {
    let device = excerpt(device.unwrap_or("no device"), 32).into();
    NextHop { device, gateway: given(gateway).and_then(|gateway| gateway.parse().ok()) }
}

#[derive(Deserialize)]
pub struct Routes {
    status: Tables,
}

#[derive(Default)]
struct Tables(model::Routes);

#[derive(Default, Deserialize)]
#[serde(default)]
struct TableRoutes {
    item: Entries<Route>,
}

#[derive(Deserialize, Serialize)]
pub struct Route {
    pub destination: Option<String>,
    pub gateway: Option<String>,
    pub device: Option<String>,
}

impl Route {
    /// The first word of `unreachable default` is no destination, and no such route carries a packet.
    pub fn decode(&self) -> Option<model::Route> {
        Some(next_hop(given(&self.device), &self.gateway).to(range(&self.destination)?))
    }
}

/// The same reply as `Routes`, as the CNF words it.
#[derive(Deserialize)]
pub struct RouteListing {
    status: BTreeMap<String, TableRoutes>,
}

impl RouteListing {
    pub fn tables(self) -> Vec<(String, Vec<Route>)> {
        self.status.into_iter().map(|(table, routes)| (table, routes.item.0)).collect()
    }
}

impl<'de> Deserialize<'de> for Tables {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> de::Visitor<'de> for Tables {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("routes by table")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut tables: A) -> Result<Self, A::Error> {
        let mut room = MOST_ENTRIES;
        while let Some((name, routes)) = tables.next_entry::<String, TableRoutes>()? {
            room = room.checked_sub(1 + routes.item.0.len()).ok_or_else(|| de::Error::custom("too many routes"))?;
            let routes = routes.item.0.iter().filter_map(Route::decode);
            self.0.extend(name.parse().map(|table| (table, RouteTable::new(routes.collect()))));
        }
        Ok(self)
    }
}

impl From<Routes> for model::Routes {
    fn from(routes: Routes) -> Self {
        routes.status.0
    }
}

#[derive(Deserialize)]
pub struct RouteRecords {
    routes: Entries<Box<RawValue>>,
}

#[derive(Deserialize)]
struct RouteFields {
    name: Option<String>,
    dst: Option<String>,
    gw: Option<String>,
    dev: Option<String>,
    /// The device that `dev` stood for when the record was made. A DELETE goes by this.
    dev_val: Option<String>,
    table: Option<String>,
}

impl RouteFields {
    /// Nothing, unless the record is whole and could have made a route in table 40.
    fn route(&self) -> Option<model::Route> {
        let is_whole = given(&self.dst).is_some() && given(&self.dev).is_some() && given(&self.table) == Some(WAN);
        let destination = range(&self.dst).filter(|range| is_whole && *range == range.trunc())?;
        Some(next_hop(Some(given(&self.dev_val)?), &self.gw).to(destination))
    }
}

impl From<RouteRecords> for model::RouteRecords {
    fn from(reply: RouteRecords) -> Self {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for json in reply.routes.0 {
            let Ok(mut fields) = serde_json::from_str::<RouteFields>(json.get()) else { continue };
            // The CNF refuses an empty name, so a record that has none is torn, and has made no route.
            let Some(name) = fields.name.take().filter(|name| !name.is_empty()) else { continue };
            by_name.entry(name).or_default().push((fields.route(), json));
        }
        let mut records = Self::default();
        for (name, namesakes) in by_name {
            match OwnRoute::named(&name) {
                Some(own) if namesakes.iter().all(|(route, _)| route.as_ref() == Some(&own.route)) => {
                    records.own.push(own)
                }
                Some(own) => records.torn.push(own),
                None => {
                    // A PUT first deletes every record of the name, and a path takes dots alone for a folder.
                    let may_be_put = namesakes.len() == 1 && !name.trim_matches('.').is_empty();
                    records.others.extend(namesakes.into_iter().filter_map(|(route, json)| {
                        Some(OtherRoute {
                            name: name.clone(),
                            route: route?,
                            json: may_be_put.then(|| json.get().into()),
                        })
                    }));
                }
            }
        }
        records
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn records(records: Value) -> model::RouteRecords {
        serde_json::from_str::<RouteRecords>(&json!({"routes": records}).to_string()).unwrap().into()
    }

    #[test]
    fn an_empty_table_is_listed_in_any_of_luas_forms() {
        let status = json!({"1": [], "2": {}, "3": {"item": {}}, "40": {"item": [{"destination": "default"}]}});
        let routes = serde_json::from_str::<Routes>(&json!({"status": status}).to_string()).unwrap();
        assert_eq!(Vec::from_iter(model::Routes::from(routes).values().map(|it| it.routes().len())), [0, 0, 0, 1]);
    }

    #[test]
    fn someone_elses_record_that_is_torn_or_shares_its_name_is_never_put() {
        let route =
            |name: &str| json!({"name": name, "dst": "default", "dev": "net1", "dev_val": "net1", "table": "cnf"});
        let torn = json!({"name": "torn", "table": "cnf"});
        let others = records(json!([torn, route("twice"), route("twice"), route("whole")])).others;
        let may_be_put = Vec::from_iter(others.iter().map(|other| (other.name.as_str(), other.json.is_some())));
        assert_eq!(may_be_put, [("twice", false), ("twice", false), ("whole", true)]);
    }

    #[test]
    fn a_record_of_ours_that_lacks_any_field_is_torn() {
        let own = OwnRoute { route: model::Route::from_words("0.0.0.0/1 net1 198.51.100.1"), attempt: 1 };
        let mut whole: Value = serde_json::from_str(&encode_route(&RouteWrite::Add(own.clone())).2.unwrap()).unwrap();
        whole["dev_val"] = "net1".into();
        assert_eq!(records(json!([whole])).own, std::slice::from_ref(&own));
        for field in ["dst", "gw", "dev", "dev_val", "table"] {
            let mut record = whole.clone();
            record.as_object_mut().unwrap().remove(field);
            let expected = model::RouteRecords { torn: vec![own.clone()], ..Default::default() };
            assert_eq!(records(json!([record, whole])), expected, "{field}");
        }
    }
}

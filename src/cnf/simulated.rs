//! For tests: the requests of a `Session`, made of the lab's model of the CNF with no network between.

use lab::cnf::{self, Reply, Router, Step};
use serde::de::DeserializeOwned;

use super::wire;
use crate::model::{Generation, Reading, RouteReading, RouteWrite, Routes, Rule, Table, Write};

pub fn get<T: DeserializeOwned>(router: &mut Router, path: &str) -> Option<T> {
    serde_json::from_str(&router.call("GET", path, "").body).ok()
}

pub fn kernel(router: &mut Router) -> Vec<Rule> {
    get::<wire::Kernel>(router, wire::KERNEL).unwrap().rules().unwrap()
}

pub fn read(router: &mut Router) -> Reading {
    let lists = get(router, wire::LISTS).unwrap();
    let generation = match router.generation {
        cnf::Generation::Oldest => return wire::decode(Generation::ListsOnly, lists, Default::default(), Vec::new()),
        cnf::Generation::File => Generation::File,
        cnf::Generation::Uci => Generation::Uci,
    };
    wire::decode(generation, lists, get(router, wire::SINGLE_RULES).unwrap(), kernel(router))
}

/// The steps that the CNF's handler would take, so that the caller can cut them short.
pub fn steps_of(router: &Router, write: &Write) -> (Vec<Step>, Reply) {
    let (method, path, body) = wire::encode(write);
    router.handle(method.as_str(), &path, &body.unwrap_or_default().to_string())
}

pub fn read_routes(router: &mut Router, with_table: bool) -> Option<RouteReading> {
    let records = get::<wire::RouteRecords>(router, wire::ROUTE_RECORDS)?.into();
    let mut tables = if with_table { get::<wire::Routes>(router, wire::ROUTES)?.into() } else { Routes::new() };
    Some(RouteReading { records, table: tables.remove(&Table::WAN) })
}

pub fn steps_of_route(router: &Router, write: &RouteWrite) -> (Vec<Step>, Reply) {
    let (method, path, body) = wire::encode_route(write);
    router.handle(method.as_str(), &path, &body.unwrap_or_default())
}

//! What the simulator offers to tests beyond the recorded behaviour: its faults, its hook and its view of packets.

use std::sync::mpsc;

use lab::{
    block_on,
    cnf::{ALL, Cnf, Generation, KERNEL, LISTS, MAIN_TABLE, Options, ROUTES, Route, Router, WAN_TABLE},
    ip,
};
use serde_json::{Value, json};

fn read(router: &mut Router, path: &str) -> Value {
    serde_json::from_str::<Value>(&router.call("GET", path, "").body).unwrap()["status"].take()
}

#[test]
fn a_packet_takes_the_table_of_the_first_rule_that_applies() {
    let mut kernel = Router::new(Generation::Uci, 220).kernel;
    kernel.add(ip(1), None);
    kernel.insert(ip(1).into(), "10.9.0.0/16".parse().ok(), 2, Some(150));
    kernel.insert(ALL, "10.9.9.0/24".parse().ok(), MAIN_TABLE, Some(50));
    kernel.insert("10.244.1.0/24".parse().unwrap(), None, 3, Some(500));
    for (source, destination, table) in [
        (1, "192.0.2.1", WAN_TABLE),
        (1, "10.9.0.1", 2),
        (1, "10.9.9.1", MAIN_TABLE),
        (2, "10.9.0.1", MAIN_TABLE),
        (300, "10.9.0.1", 3),
    ] {
        assert_eq!(kernel.table_for(ip(source), destination.parse().unwrap()), table, "{source} to {destination}");
    }
}

#[test]
fn routes_are_listed_only_for_tables_that_a_rule_names() {
    let mut router = Router::new(Generation::Uci, 220);
    router.routes.add(2, Route::default_by("net2"));
    router.add_list("web", [ip(1)]);
    let tables = read(&mut router, ROUTES);
    assert_eq!((&tables["40"]["item"][0]["device"], &tables["2"]), (&json!("net1"), &Value::Null));
    router.restart_mwan3();
    assert_eq!(read(&mut router, ROUTES)["40"], json!({"item": []}));
}

#[test]
fn listings_can_be_short_or_show_tables() {
    let mut router = Router::new(Generation::Uci, 220);
    router.add_list("web", (0..10).map(ip));
    (router.short_listings, router.lists_tables) = (1, true);
    assert_eq!([(); 2].map(|()| read(&mut router, KERNEL).as_array().unwrap().len()), [5, 14]);
    assert_eq!(read(&mut router, KERNEL)[1]["table"], "40");
}

#[test]
fn a_write_with_a_refused_address_does_nothing() {
    let mut router = Router::new(Generation::Uci, 220);
    router.refused.insert(ip(2));
    assert_eq!(router.add_list("both", [ip(1), ip(2)]).status, 500);
    assert_eq!(router.add_list("other", [ip(3)]).status, 201);
    assert_eq!((router.kernel.steered(), router.record_count()), ([ip(3)].into(), 1));
}

#[test]
fn the_hook_sees_each_step_and_each_fault() {
    let (cnf, (sender, seen)) = (Cnf::start(Options::default()), mpsc::channel());
    cnf.router().on_change = Some(Box::new(move |router| sender.send(router.kernel.all().len()).unwrap()));
    let (client, base) = cnf.client();
    let list = json!({"name": "web", "iplist": "10.244.0.1,10.244.0.2"}).to_string();
    block_on(async { client.post(base + LISTS).body(list).send().await }).unwrap();
    cnf.router().kernel.flush(..);
    assert_eq!(seen.try_iter().collect::<Vec<_>>(), [0, 0, 1, 2, 0]);
}

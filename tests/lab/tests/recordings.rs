//! Replays exchanges with the real CNF against the simulator, over TLS, so that it keeps the real one's quirks.

use std::collections::BTreeSet;

use lab::{
    block_on,
    cnf::{Cnf, Generation, Options, ROUTES, Router, WAN_TABLE},
};
use serde_json::{Value, json};

fn as_json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

/// Each recording notes one or two of these views of the kernel.
fn assert_kernel(router: &Router, line: &Value) {
    let views = [
        ("kernel", json!(router.kernel.rules().collect::<Vec<_>>())),
        ("rules", router.kernel.all().iter().map(ToString::to_string).collect()),
        ("table_40", router.routes.of(WAN_TABLE).iter().map(ToString::to_string).collect()),
    ];
    let noted: Vec<_> = views.iter().filter_map(|(name, view)| Some((view, line.get(name)?))).collect();
    assert!(!noted.is_empty() && noted.iter().all(|(view, recorded)| view == recorded), "{views:?}\n{line}");
}

/// Returns the number of exchanges.
fn replay(generation: Generation, recording: &str) -> usize {
    let cnf = Cnf::start(Options::of(generation));
    let ((client, base), mut case, mut exchanges) = (cnf.client(), Value::Null, 0);
    for line in recording.lines().map(as_json) {
        if std::mem::replace(&mut case, line["case"].clone()) != case {
            *cnf.router() = Router::new(generation, 1001);
            cnf.router().routes.clear(WAN_TABLE);
        }
        let text = |field: &str| line[field].as_str().unwrap_or("");
        match text("action") {
            "floor" => cnf.router().kernel.floor = line["priority"].as_u64().unwrap() as u32,
            "restart-container" => cnf.router().lose_records(),
            _ => {
                let request = client.request(text("method").parse().unwrap(), format!("{base}{}", text("path")));
                let reply = block_on(async { request.body(text("body").to_owned()).send().await }).unwrap();
                let header =
                    |name: &str| reply.headers().get(name).map_or("", |value| value.to_str().unwrap()).to_owned();
                assert_eq!(reply.status().as_u16(), line["status"], "{line}");
                assert_eq!(header("Content-Type"), text("content_type").split(';').next().unwrap(), "{line}");
                for (name, recorded) in line["headers"].as_object().into_iter().flatten() {
                    let around_token: Vec<_> = recorded.as_str().unwrap().split("<token>").collect();
                    assert!(around_token.iter().all(|part| header(name).contains(part)), "{line}");
                }
                // A crash's text is a Lua traceback, which the simulator does not imitate.
                if line["status"] != 500 {
                    assert_eq!(as_json(&block_on(reply.text()).unwrap()), as_json(text("reply")), "{line}");
                }
                assert_kernel(&cnf.router(), &line);
                exchanges += 1;
            }
        }
    }
    exchanges
}

#[test]
fn the_uci_generation_answers_as_recorded() {
    assert!(replay(Generation::Uci, include_str!("../recordings/uci.jsonl")) > 90);
}

#[test]
fn the_file_generation_answers_as_recorded() {
    assert!(replay(Generation::File, include_str!("../recordings/file.jsonl")) > 90);
}

#[test]
fn destinations_and_tables_behave_as_recorded() {
    assert_eq!(replay(Generation::Uci, include_str!("../recordings/destinations.jsonl")), 157);
}

#[test]
fn routes_are_lost_and_put_back_as_recorded() {
    assert_eq!(replay(Generation::Uci, include_str!("../recordings/routes.jsonl")), 12);
}

/// We send none of these, so the simulator leaves them out: an octal address, a source address, and other status.
const NOT_SIMULATED: [&str; 4] = ["010.9.0.0", "\"src\":", "status/interface", "status/wan"];

fn undergo(router: &mut Router, event: &str) {
    match Vec::from_iter(event.split([' ', ';']))[..] {
        ["ip", "link", "set", device, "down"] => router.routes.take_down(device),
        ["ip", "link", "set", device, "up"] => assert!(router.routes.down.remove(device)),
        ["ip", "a", "a", address, "dev", device, ..] => {
            router.routes.addresses.push((device.into(), address.parse().unwrap()))
        }
        ["ip", "a", "d", address, ..] => router.routes.addresses.retain(|(_, it)| it.to_string() != address),
        ["restart-container"] => {
            router.lose_records();
            router.routes.clear(WAN_TABLE);
        }
        _ => panic!("no such event: {event}"),
    }
}

#[test]
fn the_route_api_answers_and_fails_as_recorded() {
    let lines = include_str!("../recordings/route-api.jsonl").lines().map(as_json);
    let (mut router, mut case, mut compared) = (Router::default(), Value::Null, 0);
    let mut is_left_out = false;
    for line in lines.filter(|line| line["case"] != "DELETE of a torn rule record") {
        let text = |field: &str| line[field].as_str().unwrap_or("");
        if std::mem::replace(&mut case, line["case"].clone()) != case {
            router = Router::new(Generation::Uci, 1001);
            router.routes.clear(WAN_TABLE);
            // The real CNF's start-up adds a rule for table 40, so that it lists that table.
            router.kernel.insert("10.233.84.0/24".parse().unwrap(), None, WAN_TABLE, None);
        }
        let is_of_routes = !text("path").contains("/rules");
        let request = format!("{} {}", text("path"), text("body"));
        // The DELETE that follows a POST which is left out goes with it.
        let was_post_left_out = std::mem::take(&mut is_left_out);
        if is_of_routes && NOT_SIMULATED.iter().any(|words| request.contains(words)) || was_post_left_out {
            is_left_out = line["method"] == "POST";
            continue;
        }
        if line["event"].is_string() {
            undergo(&mut router, text("event"));
        } else {
            let reply = router.call(text("method"), text("path"), text("body"));
            assert_eq!(reply.status, line["status"], "{line}");
            let part = if text("path") == ROUTES { "/status/40" } else { "" };
            assert_eq!(as_json(&reply.body).pointer(part), as_json(text("reply")).pointer(part), "{line}");
        }
        // A lost carrier shows in `ip route`, and nowhere in the API.
        let recorded =
            line["table_40"].as_array().unwrap().iter().map(|it| it.as_str().unwrap().replace(" linkdown", ""));
        let simulated = BTreeSet::from_iter(router.routes.of(WAN_TABLE).iter().map(ToString::to_string));
        assert_eq!(simulated, recorded.collect(), "{line}");
        compared += 1;
    }
    assert_eq!(compared, 106);
}

//! Replays exchanges with the real CNF against the simulator, over TLS, so that it keeps the real one's quirks.

use lab::{
    block_on,
    cnf::{Cnf, Generation, Options, Router},
};
use serde_json::{Value, json};

fn as_json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

fn replay(generation: Generation, recording: &str) {
    let cnf = Cnf::start(Options::of(generation));
    let ((client, base), mut case, mut exchanges) = (cnf.client(), Value::Null, 0);
    for line in recording.lines().map(as_json) {
        if std::mem::replace(&mut case, line["case"].clone()) != case {
            *cnf.router() = Router::new(generation, 1001);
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
                assert_eq!(json!(cnf.router().kernel.rules().collect::<Vec<_>>()), line["kernel"], "{line}");
                exchanges += 1;
            }
        }
    }
    assert!(exchanges > 90);
}

#[test]
fn the_uci_generation_answers_as_recorded() {
    replay(Generation::Uci, include_str!("../recordings/uci.jsonl"));
}

#[test]
fn the_file_generation_answers_as_recorded() {
    replay(Generation::File, include_str!("../recordings/file.jsonl"));
}

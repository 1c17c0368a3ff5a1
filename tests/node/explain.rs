//! Holds `explain --to` to where real packets go. The other tests call this at each fault that they cause.

use lab::{
    cnf::MAIN_TABLE,
    node::{Edge, traffic::SECOND_UPLINK},
    until_it,
};
use serde_json::Value;

use crate::CONTROLLERS;

#[derive(Debug, PartialEq)]
pub enum Fate {
    /// The packet reaches the far end of this table.
    Arrives(u32),
    Dropped,
    Unknown,
}

fn predicted(answer: &Value) -> Fate {
    let last = answer["hops"].as_array().unwrap().iter().rfind(|hop| hop["hop"] == "route");
    match (answer["steered"].as_bool(), last) {
        (None, _) => Fate::Unknown,
        (Some(false), Some(route)) if route["reason"] == "DeadEnd" => Fate::Dropped,
        (Some(false), _) => Fate::Arrives(MAIN_TABLE),
        // In the lab, `net2` leads to the second uplink's far end from any table.
        (Some(true), Some(route)) if route["device"] == "net2" => Fate::Arrives(SECOND_UPLINK),
        (Some(true), route) => Fate::Arrives(route.unwrap()["table"].as_str().unwrap().parse().unwrap()),
    }
}

/// Waits until `explain` tells what the pod's packets were seen to do. With no controller it must say that it cannot.
#[track_caller]
pub fn agrees(edge: &Edge, pod: &str, destination: &str, seen: Fate) {
    let expected = if edge.list(CONTROLLERS).is_empty() { Fate::Unknown } else { seen };
    let what = format!("explain says {expected:?} of {pod} to {destination}");
    until_it(&what, || ask(edge, pod, destination), |answer| predicted(answer) == expected);
}

/// Waits until `explain` gives an attached pod's link this state and reason. Only a sound link counts as steered.
#[track_caller]
pub fn says_of_link(edge: &Edge, pod: &str, destination: &str, state: &str, reason: Option<&str>) {
    let is_expected = |answer: &Value| {
        let link = &answer["hops"][0];
        link["hop"] == "link"
            && (link["state"].as_str(), link["reason"].as_str()) == (Some(state), reason)
            && answer["steered"] == (state == "ok")
    };
    let what = format!("explain says that the link of {pod} to {destination} is {state}, for the reason {reason:?}");
    until_it(&what, || ask(edge, pod, destination), is_expected);
}

fn ask(edge: &Edge, pod: &str, destination: &str) -> Value {
    let ran = edge.run("sdewan-sync", &["explain", pod, "--namespace=shop", "--to", destination, "-o=json"]);
    serde_json::from_str(&ran.succeeds()).unwrap()
}

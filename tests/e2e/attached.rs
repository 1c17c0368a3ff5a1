//! What the commands and a waiting pod are told of an attached application that has no agent. `tests/node` has agents.

use lab::{app_path, until_it};
use serde_json::{Value, json};

use crate::{
    gates::{gate, gated},
    running,
};

#[test]
fn with_no_agent_nothing_is_green_and_no_pod_starts() {
    let (site, _cnf, controller) = running([1]);
    site.patch(&app_path("web"), json!({"spec": {"attach": true}}));
    site.status_says("web", "AgentOff");
    site.pod_with("web-2", 2, gated());
    until_it("the pod is told why it waits", || gate(&site, "web-2"), |gate| *gate == ["False", "AgentOff", ""]);

    controller.exports("sdewan_unattached_pods 2");
    site.cli(&["check"]).fails_with("agent.enabled");
    assert!(site.kubectl(&["get", "sdapp"]).succeeds().trim_end().ends_with("False"));
    let rows: Value = serde_json::from_str(&site.cli(&["status", "-o", "json"]).succeeds()).unwrap();
    assert_eq!(rows["items"][0]["attached"], false);
    assert!(site.cli(&["status"]).succeeds().contains("Not attached: No agent is installed"));
}

//! Each known way to make a member's packets leak: it is mended, or `check` names it.

use std::time::Duration;

use lab::{
    Ran,
    cnf::{MAIN_TABLE, ROUTE_RECORDS, SINGLE_RULES, WAN_TABLE},
    node::{
        CNF_PODS, Edge, WAIT,
        traffic::{FAR as FAR_RANGE, SECOND_UPLINK},
    },
    until, until_it,
};
use serde_json::{Value, json};

use crate::{
    CONTROLLERS, ENDLESS, FAR, PODS, all_in_sync, edit_web,
    explain::{self, Fate},
    goes_by, on_the_node, start_the_controller, stop_the_controller, tables,
};

/// Returns its address.
fn start_member(edge: &Edge) -> String {
    edge.create("shop", Edge::sender("member", ENDLESS, FAR, json!({})));
    goes_by(edge, "member", WAN_TABLE);
    edge.get(&format!("{PODS}/member")).unwrap()["status"]["podIP"].as_str().unwrap().into()
}

/// A member that does not wait for its rule.
fn start_hasty(edge: &Edge, name: &str) {
    edge.create("shop", Edge::sender(name, ENDLESS, FAR, json!({"metadata": {"labels": {WAIT: "false"}}})));
}

fn set_values(edge: &Edge, values: &str) {
    edge.helm("upgrade", &format!("--reuse-values --set={values}"));
    until("the old pod is gone", || edge.list(CONTROLLERS).len() == 1);
    check_passes(edge);
}

#[track_caller]
fn check_passes(edge: &Edge) {
    until_it("check passes", || edge.run("sdewan-sync", &["check"]), |ran| ran.success);
}

/// The pod leaks, and a line of `check` has this severity and these words. Only an error makes it fail.
/// `explain` knows of the leak too.
#[track_caller]
fn is_named(edge: &Edge, pod: &str, severity: &str, words: &str) {
    goes_by(edge, pod, MAIN_TABLE);
    let names_it = |ran: &Ran| {
        ran.success == (severity == "warning")
            && ran.stdout.lines().any(|line| line.starts_with(severity) && line.contains(words))
    };
    until_it(&format!("check has the {severity} {words:?}"), || edge.run("sdewan-sync", &["check"]), names_it);
    explain::agrees(edge, pod, FAR[0], Fate::Arrives(MAIN_TABLE));
}

#[track_caller]
fn recovers(edge: &Edge, pod: &str) {
    goes_by(edge, pod, WAN_TABLE);
    check_passes(edge);
    explain::agrees(edge, pod, FAR[0], Fate::Arrives(WAN_TABLE));
}

#[test]
fn rules_shows_the_cnfs_kernel_through_the_api_server() {
    on_the_node(|edge| {
        let address = start_member(edge);
        let printer = json!({"name": "printer", "src": "10.9.9.9", "prio": "500", "table": "40"});
        edge.cnf_suffers(&format!("call POST {SINGLE_RULES} '{printer}'"));
        // As on a laptop, this user's own packets to a pod are refused.
        let barrier = "OUTPUT --destination 10.244.0.0/24 --match owner --gid-owner 4242 --jump REJECT";
        edge.shell(&format!("iptables --insert {barrier}"));
        let rules = |options: &str| {
            let command = format!("setpriv --regid=4242 --clear-groups sdewan-sync rules --cnf cnf1 {options}");
            edge.run("sh", &["-c", &command])
        };
        let listing: Value = serde_json::from_str(&rules("-o json").succeeds()).unwrap();
        assert!(!rules("--direct").success);
        edge.shell(&format!("iptables --delete {barrier}"));
        edge.cnf_suffers(&format!("call DELETE {SINGLE_RULES}/printer"));

        let item =
            |source: &str| listing["items"].as_array().unwrap().iter().find(|it| it["source"] == source).unwrap();
        assert_eq!([&item(&address)["owner"], &item("10.9.9.9")["owner"]], ["sdewan-sync", "other"]);
        assert!(item(&address)["pod"].to_string().contains("member"), "{listing}");
    });
}

#[test]
fn what_the_cnf_loses_is_put_back() {
    on_the_node(|edge| {
        // With no periodic check, only the pulse and the pod's status can tell of a loss.
        set_values(edge, "checkInterval=1h");
        let address = start_member(edge);
        let is_mended = |way: &str, fault: &dyn Fn()| {
            edge.forget_packets();
            fault();
            until(&format!("{way} leaks"), || tables(edge, "member").contains(&MAIN_TABLE));
            recovers(edge, "member");
            let leaked: Vec<_> = edge.packets("member").into_iter().filter(|it| it.table == MAIN_TABLE).collect();
            let time: Duration = leaked[leaked.len() - 1].sent - leaked[0].sent;
            eprintln!("{way} leaked for {:.1} s", time.as_secs_f64());
        };
        is_mended("a flush", &|| edge.cnf_suffers("flush"));
        is_mended("a restart of the container", &|| edge.kill_container(CNF_PODS));
        // Whether a new replica leaks first is a race between its rules and the route to it.
        edge.shell("kubectl delete pods --selector=sdewanPurpose");
        edge.route_to_cnf();
        recovers(edge, "member");

        let route = json!({"name": "wan", "dst": "default", "dev": "net1", "table": "cnf"});
        edge.cnf_suffers(&format!("call POST {ROUTE_RECORDS} '{route}'"));
        is_mended("a restart of mwan3", &|| edge.cnf_suffers("restart-mwan3"));
        edge.cnf_suffers(&format!("add-route {SECOND_UPLINK} 0.0.0.0/0"));

        // The other pod keeps the table in use, and the new controller has made no write to follow up.
        start_hasty(edge, "other");
        goes_by(edge, "other", WAN_TABLE);
        set_values(edge, "checkInterval=8s,restoreRoutes=false");
        is_mended("the loss of one rule of two", &|| edge.cnf_suffers(&format!("lose-rule {address}")));

        // The node is kept for the next test, whose own route this record would stand in the way of.
        edge.cnf_suffers(&format!("call DELETE {ROUTE_RECORDS}/wan"));
        edge.cnf_suffers("add-route 40 0.0.0.0/0");
    });
}

#[test]
fn check_names_a_fault_on_the_cnf() {
    on_the_node(|edge| {
        let address = start_member(edge);
        check_passes(edge);

        edge.cnf_suffers("restart-mwan3");
        is_named(edge, "member", "error", "NoRoute");
        edge.cnf_suffers("add-route 40 0.0.0.0/0");
        recovers(edge, "member");

        edit_web(edge, json!({"routingTable": SECOND_UPLINK}));
        is_named(edge, "member", "error", "table 2");
        edge.cnf_suffers(&format!("add-route {SECOND_UPLINK} 10.20.0.0/16"));
        edit_web(edge, json!({"destinations": [FAR_RANGE]}));
        is_named(edge, "member", "error", "DestinationNotRouted");
        edge.cnf_suffers(&format!("add-route {SECOND_UPLINK} 0.0.0.0/0"));
        edit_web(edge, json!({"routingTable": null, "destinations": null}));
        all_in_sync(edge);
        recovers(edge, "member");

        let detour = json!({"name": "detour", "src": address, "prio": "50", "table": "main"});
        edge.cnf_suffers(&format!("call POST {SINGLE_RULES} '{detour}'"));
        is_named(edge, "member", "error", "Overridden");
        edge.cnf_suffers(&format!("call DELETE {SINGLE_RULES}/detour"));
        recovers(edge, "member");
        let exception = json!({"name": "exception", "src": address, "dst": FAR_RANGE, "prio": "50", "table": "main"});
        edge.cnf_suffers(&format!("call POST {SINGLE_RULES} '{exception}'"));
        is_named(edge, "member", "warning", "RuleAhead");
        edge.cnf_suffers(&format!("call DELETE {SINGLE_RULES}/exception"));
        recovers(edge, "member");

        for (fault, pod, words) in
            [("ignore-writes", "ignored", "WritesHaveNoEffect"), ("hang", "unheard", "Unreachable")]
        {
            edge.cnf_suffers(&format!("{fault} true"));
            start_hasty(edge, pod);
            is_named(edge, pod, "error", words);
            edge.cnf_suffers(&format!("{fault} false"));
            recovers(edge, pod);
        }
    });
}

#[test]
fn check_names_a_fault_in_the_cluster() {
    on_the_node(|edge| {
        start_member(edge);
        check_passes(edge);

        edit_web(edge, json!({"podSelector": {"matchLabels": {"app": "wbe"}}}));
        is_named(edge, "member", "warning", "no pod");
        edit_web(edge, json!({"podSelector": {"matchLabels": {"app": "web"}}, "cnfPurpose": "base"}));
        is_named(edge, "member", "error", "NoCnf");
        edit_web(edge, json!({"cnfPurpose": null, "routingTable": 7}));
        is_named(edge, "member", "error", "TableNotAllowed");
        edit_web(edge, json!({"routingTable": null}));
        recovers(edge, "member");

        stop_the_controller(edge);
        start_hasty(edge, "orphan");
        is_named(edge, "orphan", "error", "controller");
        edge.shell("sdewan-sync release --remove-rules --keep-waiting");
        is_named(edge, "member", "error", "controller");

        let secret = edge.get("/api/v1/namespaces/default/secrets/cnf1").unwrap();
        edge.delete("/api/v1/namespaces/default/secrets/cnf1");
        start_the_controller(edge);
        is_named(edge, "member", "error", "SecretUnavailable");
        edge.post("/api/v1/namespaces/default/secrets", json!({"metadata": {"name": "cnf1"}, "data": secret["data"]}));
        recovers(edge, "member");
    });
}

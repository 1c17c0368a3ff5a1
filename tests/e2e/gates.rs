//! Pods that wait for their rules.

use lab::{
    Site, SlowWebhook, app_path,
    cnf::{Cnf, Options, WAN_TABLE},
    ip, pod_path, until, until_it,
};
use serde_json::{Value, json};

use crate::running;

const STEERED: &str = "sdewan.akraino.org/steered";

pub fn gated() -> Value {
    json!({"spec": {"readinessGates": [{"conditionType": STEERED}]}, "status": {"phase": "Pending"}})
}

/// The condition's status and reason, and the annotation.
pub fn gate(site: &Site, pod: &str) -> [String; 3] {
    condition(site, pod, STEERED)
}

fn condition(site: &Site, pod: &str, kind: &str) -> [String; 3] {
    let pod = site.get(&pod_path(pod)).unwrap();
    let condition = pod["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|it| it["type"] == kind)
        .unwrap_or(&Value::Null);
    [&condition["status"], &condition["reason"], &pod["metadata"]["annotations"][STEERED]]
        .map(|it| it.as_str().unwrap_or("").into())
}

/// Returns the annotation.
#[track_caller]
pub fn opens(site: &Site, pod: &str, reason: &str) -> String {
    let [.., annotation] = until_it("the gate opens", || gate(site, pod), |gate| gate[..2] == ["True", reason]);
    annotation
}

#[track_caller]
fn becomes(site: &Site, pod: &str, expected: [&str; 3]) {
    until_it(&format!("the gate is {expected:?}"), || gate(site, pod), |gate| *gate == expected);
}

#[test]
fn the_gate_waits_for_every_ready_replica_of_every_cnf_and_other_pods_are_not_written_to() {
    let (site, one, _controller) = running([1]);
    let (unready, other) = (site.replica("cnf1", Options::default()), site.cnf("cnf2"));
    site.set_ready(&unready, false);
    unready.stop();
    site.app_with("elsewhere", json!({"spec": {"cnfPurpose": "cnf2"}}));
    site.reports("elsewhere", "InSync");
    let bystander = site.get(&pod_path("web-1"));
    other.hang(true);
    let mut copied_from_a_template = gated();
    copied_from_a_template["metadata"] = json!({"annotations": {STEERED: ip(2)}});
    site.pod_with("gated", 2, copied_from_a_template);
    one.steers([1, 2]);
    becomes(&site, "gated", ["False", "Unreachable", ""]);
    other.hang(false);
    assert_eq!(opens(&site, "gated", "Steered"), ip(2).to_string());
    assert!(other.steered().contains(&ip(2)));
    assert_eq!(site.get(&pod_path("web-1")), bystander);
}

#[test]
fn an_outage_leaves_the_gate_open_and_withdraws_the_annotation_with_the_last_replica() {
    let (site, one, _controller) = running([]);
    let (two, address) = (site.replica("cnf1", Options::default()), ip(2).to_string());
    site.pod_with("gated", 2, gated());
    opens(&site, "gated", "Steered");
    one.stop();
    site.reports("web", "Unreachable");
    assert_eq!(gate(&site, "gated"), ["True", "Steered", &address]);
    site.delete_pod(&two.pod);
    becomes(&site, "gated", ["True", "Steered", ""]);
    site.pod_status("gated", json!({"podIP": ip(3)}));
    one.resume();
    becomes(&site, "gated", ["True", "Steered", &ip(3).to_string()]);
}

#[test]
fn a_waiting_pod_is_released_with_its_last_application() {
    let (site, cnf, controller) = running([]);
    site.app("again");
    site.reports("again", "InSync");
    site.delete_pod(&cnf.pod);
    site.reports("web", "NoReadyReplica");
    site.pod_with("gated", 2, gated());
    site.pod_with("shop/unselected", 3, gated());
    site.delete_app("again");
    becomes(&site, "gated", ["False", "NoReadyReplica", ""]);
    drop(controller);
    site.delete(&app_path("web"));
    let _controller = site.controller(&[]);
    site.app_goes("web");
    assert_eq!(gate(&site, "gated"), ["True", "Released", &format!("{},released", ip(2))]);
    becomes(&site, "shop/unselected", ["False", "NotSelected", ""]);
}

#[test]
fn a_broken_application_holds_its_pods_and_its_deletion_releases_none_that_another_steers() {
    let (site, _cnf, _controller) = running([]);
    site.app_with("broken", json!({"spec": {"cnfPurpose": "absent"}}));
    site.reports("broken", "NoCnf");
    site.pod_with("gated", 2, gated());
    becomes(&site, "gated", ["False", "NoCnf", ""]);
    site.delete_app("broken");
    opens(&site, "gated", "Steered");
    site.label_pod("gated", json!({"app": "other"}));
    becomes(&site, "gated", ["True", "Steered", ""]);
}

#[test]
fn a_new_replica_is_held_back_until_it_has_every_rule() {
    let (site, _old, _controller) = running(1..30);
    let filled = "sdewan.akraino.org/filled";
    let cnf = Cnf::start(Options::default());
    cnf.router().refused.insert(ip(29));
    let new = site.replica_with("cnf1", cnf, json!({"spec": {"readinessGates": [{"conditionType": filled}]}}));
    let says = |expected: [&str; 2]| {
        until_it(&format!("the gate is {expected:?}"), || condition(&site, &new.pod, filled), |it| it[..2] == expected);
    };
    says(["False", "BadReply"]);
    new.router().routes.clear(WAN_TABLE);
    new.router().refused.clear();
    says(["True", "Filled"]);
    assert_eq!(new.steered().len(), 29);
}

#[test]
fn a_webhook_that_hangs_in_one_namespace_shuts_no_gate_in_another() {
    let (site, _cnf, _controller) = running([]);
    site.namespace("slow");
    let webhook = site.slow_webhook(&["sdewanapplications", "sdewanapplications/status"], &["slow"], SlowWebhook::HANG);
    (0..40).for_each(|n| site.app(&format!("slow/app-{n}")));
    until("writes are held", || webhook.delayed() > 10);
    site.pod_with("gated", 2, gated());
    opens(&site, "gated", "Steered");
    site.delete_app("web");
    assert!(
        site.get(&app_path("slow/app-0")).unwrap()["metadata"]["finalizers"].is_null(),
        "the writes ended too soon"
    );
    webhook.set_delay(std::time::Duration::ZERO);
    site.reports("slow/app-39", "InSync");
}

#[test]
fn release_frees_the_pods_that_wait_unless_the_controller_will_be_back() {
    let (site, _cnf, controller) = running([]);
    site.pod_with("shop/unselected", 3, gated());
    becomes(&site, "shop/unselected", ["False", "NotSelected", ""]);
    drop(controller);
    site.cli(&["release", "--keep-rules", "--keep-waiting"]).succeeds();
    assert_eq!(gate(&site, "shop/unselected")[0], "False");
    site.cli(&["release", "--keep-rules"]).succeeds();
    assert_eq!(gate(&site, "shop/unselected"), ["True", "Released", &format!("{},any,released", ip(3))]);
}

use serde_json::{Value, json};

use super::{
    facts::{Cnf, Controller, Held, Webhook},
    *,
};
use crate::{
    api,
    cluster::lease::Liveness,
    inspect::Reported,
    model::{CrdState, Identity, Key, Life, Replica},
    text::joined,
    world::key,
};

fn healthy() -> Facts {
    let mut facts = Facts::new(Some(CrdState::Fits), Liveness::AtWork { namespace: "default".into() });
    let (account, denied) = (key("account"), Vec::new());
    let (is_dry_run, lacks_account) = (false, false);
    facts.controllers = Some(vec![Controller {
        key: key("sync"),
        wanted: 1,
        available: Some(1),
        is_dry_run,
        account,
        lacks_account,
        setup: Default::default(),
        denied,
    }]);
    facts.webhooks = Some(vec![Webhook {
        name: "sync".into(),
        has_ca: true,
        dead_service: None,
        holds_selected_pods: true,
        is_released: false,
    }]);
    let identity = Identity {
        pod: key("cnf1-a"),
        uid: String::new(),
        deployment: key("cnf1"),
        address: [127, 0, 0, 1].into(),
        account_secret: None,
        cert_secret: Some("old-cert".into()),
    };
    let replica = Replica { identity, life: Life { ready: true, restarts: 0 }, terminating: false, created: 0 };
    let labels =
        [api::PURPOSE_LABEL, api::ACCOUNT_SECRET_LABEL, api::CERT_SECRET_LABEL].map(|it| (it.into(), "cnf1".into()));
    let cnf = Cnf { purpose: "cnf1".into(), wanted: 1, labels: labels.into(), replicas: Some(vec![replica]) };
    facts.cnfs = Some([(key("cnf1"), cnf)].into());
    facts.applications = Some([Reported::example("web", &json!({}))].into());
    facts
}

/// All that is not `ok`.
fn verdict(facts: &Facts) -> String {
    let faults = judge(facts).into_iter().filter(|finding| finding.severity != Severity::Ok);
    joined(
        faults.map(|it| format!("{} {} {}", it.severity, it.subject, it.reason.unwrap_or_default()).trim().to_owned()),
        "; ",
    )
}

fn controller(facts: &mut Facts) -> &mut Controller {
    &mut facts.controllers.as_mut().unwrap()[0]
}

fn cnf(facts: &mut Facts) -> &mut Cnf {
    facts.cnfs.as_mut().unwrap().get_mut(&key("cnf1")).unwrap()
}

fn lose_secret(facts: &mut Facts, name: &str) {
    facts.secret_faults.insert((Key::new("default", name), "ca.crt"), "it is gone".into());
}

#[test]
fn only_what_stops_steering_now_or_at_the_next_restart_is_an_error() {
    type Fault = fn(&mut Facts);
    let cases: &[(Fault, &str)] = &[
        (|_| {}, ""),
        (|it| it.crd = Some(CrdState::Unfit), "error crd"),
        (|it| it.liveness = Liveness::Unknown, "warning controller"),
        (
            |it| it.liveness = Liveness::Blind { cause: "".into() },
            "error controller ControllerBlind; warning application",
        ),
        (
            |it| it.liveness = Liveness::Stopped { since: Default::default() },
            "error controller NoController; warning application",
        ),
        (|it| it.controllers = Some(Vec::new()), "warning controller"),
        (|it| controller(it).available = Some(0), "warning controller"),
        (
            |it| (controller(it).available, it.liveness) = (Some(0), Liveness::Unknown),
            "warning controller; error controller",
        ),
        (
            |it| (controller(it).is_dry_run, it.liveness) = (true, Liveness::Unknown),
            "warning controller; error controller",
        ),
        (|it| controller(it).lacks_account = true, "error controller"),
        (|it| controller(it).denied.push(Default::default()), "error controller"),
        (|it| it.webhooks = Some(Vec::new()), "warning webhook"),
        (|it| it.webhooks.as_mut().unwrap()[0].has_ca = false, "warning webhook"),
        (|it| it.webhooks.as_mut().unwrap()[0].holds_selected_pods = false, "warning webhook"),
        (|it| it.webhooks.as_mut().unwrap()[0].is_released = true, "warning webhook"),
        (|it| it.without_image.push(key("new")), "error pods CannotPullImage"),
        (|it| cnf(it).wanted = 2, "warning cnf"),
        (|it| cnf(it).replicas = Some(Vec::new()), "error cnf NoReadyReplica"),
        (|it| drop(cnf(it).labels.remove(api::PURPOSE_LABEL)), "error cnf"),
        (|it| drop(cnf(it).labels.remove(api::CERT_SECRET_LABEL)), "error cnf SecretUnavailable"),
        (|it| lose_secret(it, "cnf1"), "error cnf SecretUnavailable"),
        (|it| lose_secret(it, "old-cert"), "error cnf SecretUnavailable"),
        (|it| (cnf(it).replicas, it.applications) = (Some(Vec::new()), Some([].into())), "warning application"),
        (|it| it.applications = None, "error application"),
        (|it| it.held.push(Held { pod: key("new"), gate: api::STEERED, condition: None }), "warning pods Waiting"),
        (|it| it.forbidden.extend(["read it".into()]), "warning site"),
    ];
    for (position, (fault, expected)) in cases.iter().enumerate() {
        let mut facts = healthy();
        fault(&mut facts);
        assert_eq!(verdict(&facts), *expected, "case {position}");
    }
}

#[test]
fn each_status_is_judged_by_whether_packets_leak() {
    let behind = |reason, steered: u32| json!({"state": "Trying to apply", "steeredPods": steered, "conditions": Reported::conditions(reason, "Routed")});
    let noted = |reason: &str, ready: bool, message: Option<&str>| {
        let replicas = Reported::replicas(json!({"ready": ready, "notes": [{"reason": reason, "message": "Look."}]}));
        json!({"replicas": replicas, "message": message})
    };
    let excluded =
        |reason: &str| json!({"excluded": [{"namespace": "a", "name": "b", "reason": reason, "message": ""}]});
    let repeated = Some("Replica cnf1-a: Look.");
    let cases: [(Value, &str); 16] = [
        (json!({"observedGeneration": 0}), "error application Waiting"),
        (behind("Unreachable", 0), "error application Unreachable"),
        (behind("Syncing", 0), "error application Syncing"),
        (behind("Syncing", 1), "warning application Syncing"),
        (behind("StaleRules", 1), "warning application StaleRules"),
        (json!({"conditions": Reported::conditions("InSync", "NoRoute")}), "error application NoRoute"),
        (json!({"conditions": Reported::conditions("InSync", "RoutesUnknown")}), "warning application RoutesUnknown"),
        (json!({"message": "It selects no pod."}), "warning application"),
        (noted("NoRoute", true, repeated), "error replica NoRoute"),
        (noted("NoRoute", false, None), "warning replica NoRoute"),
        (noted("Overridden", true, repeated), "error replica Overridden"),
        (noted("RestartNeeded", true, repeated), "error replica RestartNeeded"),
        (noted("RuleAhead", true, repeated), "warning replica RuleAhead"),
        (noted("RuleAhead", true, None), ""),
        (excluded("HostNetwork"), "warning application HostNetwork"),
        (excluded("Finished"), ""),
    ];
    for (status, expected) in cases {
        let applications = Some([Reported::example("web", &json!({"status": status}))].into());
        assert_eq!(verdict(&Facts { applications, ..healthy() }), expected, "{status}");
    }
}

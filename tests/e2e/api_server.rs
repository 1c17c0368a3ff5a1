//! An API server that is slow, busy or restored from a backup.

use std::time::Duration;

use lab::{SlowWebhook, app_path, cnf::Options, pod_path, until};

use serde_json::json;

use crate::{NO_CHECKS, running_with, site};

#[test]
fn the_labs_webhook_holds_only_the_chosen_writes() {
    let site = site();
    ["web", "slow/web"].into_iter().for_each(|name| site.app(name));
    let webhook = site.slow_webhook(&["sdewanapplications"], &["slow"], SlowWebhook::HANG);
    let label = |namespace| site.kubectl(&["label", "-n", namespace, "sdewanapplication/web", "seen=yes"]).succeeds();
    let is_labelled = || site.get(&app_path("slow/web")).unwrap()["metadata"]["labels"]["seen"] == "yes";
    std::thread::scope(|scope| {
        scope.spawn(|| label("slow"));
        until("the write is held", || webhook.delayed() == 1);
        label("default");
        site.app("slow/other");
        assert!(!is_labelled());
        webhook.set_delay(Duration::ZERO);
    });
    assert!(is_labelled() && webhook.delayed() == 1);
}

fn other_pods(site: &lab::Site, numbers: std::ops::Range<u32>) {
    numbers.for_each(|n| site.pod_with(&format!("other-{n}"), n, json!({"metadata": {"labels": {"app": "other"}}})));
}

#[test]
fn a_restored_etcd_is_noticed_whether_or_not_its_version_has_passed_ours() {
    let (site, cnf, controller) = running_with(Options::default(), &[NO_CHECKS], [1]);
    site.back_up_etcd();
    other_pods(&site, 100..200);
    site.pod("web-2", 2);
    cnf.steers([1, 2]);
    site.restore_etcd();
    site.pod("web-3", 3);
    cnf.steers([1, 3]);

    other_pods(&site, 100..120);
    site.pod("web-4", 4);
    cnf.steers([1, 3, 4]);
    controller.process.signal("STOP");
    site.restore_etcd();
    site.pod("web-5", 5);
    other_pods(&site, 100..200);
    controller.process.signal("CONT");
    cnf.steers([1, 5]);
    cnf.never_dropped([1]);
}

#[test]
fn a_controller_that_wakes_removes_nothing_that_the_rest_of_its_backlog_wants() {
    let (site, cnf, controller) = running_with(Options::default(), &[NO_CHECKS], 0..10);
    controller.process.signal("STOP");
    let frozen = std::time::Instant::now();
    (0..10).for_each(|n| site.label_pod(&format!("web-{n}"), json!({"app": "none"})));
    // Megabytes between the two halves, and more time than a hiccup takes.
    for round in (0..).take_while(|&round| round < 100 || frozen.elapsed() < Duration::from_secs(3)) {
        let padding = format!("{round}{}", "x".repeat(100_000));
        site.patch(&pod_path("web-0"), json!({"metadata": {"annotations": {"padding": padding}}}));
    }
    (1..10).for_each(|n| site.label_pod(&format!("web-{n}"), json!({"app": "web"})));
    controller.process.signal("CONT");
    cnf.steers(1..10);
    cnf.never_dropped(1..10);
}

#[test]
fn a_list_of_several_pages_with_large_pods_arrives_whole() {
    let site = site();
    let cnf = site.cnf("cnf1");
    let large = json!({"spec": {"containers": [{"name": "main", "image": "app", "args": ["<".repeat(1_000_000)]}]}});
    site.pod_with("large", 0, large);
    (1..300).for_each(|n| site.pod(&format!("web-{n}"), n));
    site.app("web");
    let _controller = site.controller(&[]);
    cnf.steers(0..300);
}

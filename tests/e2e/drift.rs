//! A CNF that changes behind the controller's back.

use lab::{
    cnf::{LISTS, Options},
    ip,
};

use crate::{NO_CHECKS, running, running_with, site};

#[test]
fn lost_rules_and_deleted_records_come_back() {
    let (_site, cnf, controller) = running(1..6);
    cnf.router().kernel.lose(ip(3));
    cnf.steers(1..6);
    controller.exports("sdewan_repairs_total 1");
    cnf.never_dropped(1..6);
    cnf.between_writes(|router| {
        router.lists().iter().for_each(|(name, _)| _ = router.call("DELETE", &format!("{LISTS}/{name}"), ""))
    });
    cnf.steers(1..6);
}

#[test]
fn a_restarted_container_is_refilled_at_once_even_if_its_start_up_flushes_again() {
    let (site, cnf, _controller) = running_with(Options::default(), &[NO_CHECKS], 1..30);
    site.restart_container(&cnf, || cnf.steers(1..30));
    cnf.steers(1..30);
    site.delete_app("web");
    assert!(cnf.steered().is_empty());
}

#[test]
fn rules_behind_mwan3_move_ahead_and_its_restart_takes_none() {
    let site = site();
    let cnf = site.cnf_with("cnf1", Options { floor: 32766, ..Options::default() });
    cnf.router().add_list("sdewansync_list_1", [ip(1), ip(2)]);
    cnf.router().kernel.floor = 1001;
    (1..6).for_each(|n| site.pod(&format!("web-{n}"), n));
    site.app("web");
    let _controller = site.controller(&[]);
    site.reports("web", "InSync");
    cnf.never_dropped(1..6);
    assert!(cnf.router().kernel.rules().all(|(priority, _)| priority < 220));
    cnf.router().kernel.restart_mwan3();
    assert_eq!(cnf.steered().len(), 5);
}

#[test]
fn churn_stays_gapless_once_priorities_have_run_down_to_zero() {
    let (site, cnf, _controller) = running_with(Options { floor: 5, ..Options::default() }, &[], 0..20);
    for n in 0..30 {
        site.pod(&format!("web-{}", n + 20), n + 20);
        site.delete_pod(&format!("web-{n}"));
        cnf.steers(n + 1..n + 21);
        cnf.never_dropped(n + 1..n + 21);
    }
    assert!(cnf.router().kernel.rules().all(|(priority, _)| priority == 0));
}

#[test]
fn rules_that_lost_their_records_go_with_their_pods() {
    let (site, cnf, _controller) = running_with(Options::default(), &[NO_CHECKS], 1..4);
    cnf.router().lose_records();
    site.delete_pod("web-1");
    site.delete_app("web");
    assert!(cnf.steered().is_empty());
}

#[test]
fn a_rule_of_no_known_owner_is_reported_and_goes_only_if_it_is_pruned() {
    let (site, cnf, controller) = running([1]);
    [7, 300].into_iter().for_each(|n| cnf.router().kernel.add(ip(n), None));
    assert_eq!(site.status_says("web", &format!("{}, {}", ip(7), ip(300)))["state"], "In Sync");
    cnf.rests();
    cnf.steers([1, 7, 300]);
    drop(controller);
    let _controller = site.controller(&["--prune-cidrs=10.244.0.0/24"]);
    cnf.steers([1, 300]);
}

#[test]
fn a_cnf_that_confirms_writes_and_adds_no_rule_is_found_out() {
    let (site, cnf, _controller) = running([1]);
    cnf.router().ignores_rules = true;
    site.pod("web-2", 2);
    site.reports("web", "WritesHaveNoEffect");
    cnf.router().ignores_rules = false;
    site.reports("web", "InSync");
    assert_eq!(cnf.steered().len(), 2);
}

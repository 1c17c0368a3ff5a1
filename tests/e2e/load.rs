//! A replica that is busy, slow or on its way out.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use lab::{
    cnf::{Costs, Generation, Options},
    ip, until,
};
use serde_json::json;

use crate::{
    NO_CHECKS,
    gates::{gated, opens},
    running, running_with,
};

/// Ends the churn even if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_quiet_application_syncs_opens_its_gate_and_goes_while_another_overloads_the_replica() {
    let (site, cnf, controller) = running_with(Options::of(Generation::File), &[], 0..20);
    cnf.options().costs = Costs::FULL;
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            // Far more pods live at once than the replica can keep up with.
            for n in (20..).take_while(|_| !is_over.load(Relaxed)) {
                site.pod(&format!("web-{n}"), n);
                if n % 2 == 0 {
                    site.delete_pod(&format!("web-{}", n / 2 - 10));
                }
                std::thread::sleep(Duration::from_millis(50));
            }
        });
        assert!(site.status_says("web", "Overloaded")["message"].to_string().contains("backlog"));
        assert!(!controller.metrics().contains(r#"sdewan_oldest_waiting_change_seconds{cnf="default/cnf1"} 0"#));

        let mut pod = gated();
        pod["metadata"] = json!({"labels": {"app": "quiet"}});
        site.pod_with("quiet", 9000, pod);
        site.app_with("quiet", json!({"spec": {"podSelector": {"matchLabels": {"app": "quiet"}}}}));
        opens(&site, "quiet", "Steered");
        site.reports("quiet", "InSync");
        site.delete_app("quiet");
        assert!(!cnf.steered().contains(&ip(9000)));
        until("removals have had their turn", || !cnf.steered().contains(&ip(10)));
    });
}

#[test]
fn an_address_that_is_refused_holds_up_no_other() {
    let (site, cnf, _controller) = running([1]);
    cnf.router().refused.insert(ip(2));
    site.pod("web-2", 2);
    assert!(site.reports("web", "BadReply")["message"].to_string().contains(&ip(2).to_string()));
    site.pod("web-3", 3);
    site.delete_pod("web-1");
    cnf.steers([3]);
    cnf.router().refused.clear();
    site.reports("web", "InSync");
    cnf.steers([2, 3]);
}

#[test]
fn a_listing_that_breaks_off_costs_no_rule() {
    let (_site, cnf, _controller) = running(0..40);
    cnf.take_requests();
    cnf.router().short_listings = 1;
    until("it has been served", || cnf.router().short_listings == 0);
    cnf.rests();
    assert_eq!(cnf.writes(), 0);
}

#[test]
fn a_lingering_replica_gets_no_write_once_another_cnf_has_its_address() {
    let (site, old, _controller) = running([1]);
    site.delete_pod(&site.cnf("cnf2").pod);
    site.pod_with("api", 2, json!({"metadata": {"labels": {"app": "api"}}}));
    site.app_with("api", json!({"spec": {"cnfPurpose": "cnf2", "podSelector": {"matchLabels": {"app": "api"}}}}));
    site.linger(&old.pod);
    let new = site.replica_with("cnf2", old.cnf.clone(), json!({}));
    site.reports("api", "InSync");
    assert!(site.reports("web", "NoReadyReplica")["replicas"].is_null());
    new.rests();
    new.steers([2]);
}

#[test]
fn a_terminating_replica_that_has_ended_holds_up_no_gate_and_no_deletion() {
    let (site, old, _controller) = running_with(Options::default(), &[NO_CHECKS], [1]);
    let new = site.replica("cnf1", Options::default());
    site.linger(&old.pod);
    old.hang(true);
    site.pod_with("gated", 2, gated());
    opens(&site, "gated", "Steered");
    site.delete_app("web");
    assert!(new.steered().is_empty());
}

#[test]
fn a_replica_that_takes_seconds_over_a_reading_raises_no_fault() {
    let (site, cnf, controller) = running([1]);
    cnf.options().read_delay = Duration::from_millis(3500);
    cnf.rests();
    controller.exports(r#"sdewan_failing_replicas{cnf="default/cnf1"} 0"#);
    assert!(!site.events().to_string().contains("Warning"));
}

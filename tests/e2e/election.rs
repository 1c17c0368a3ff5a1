//! Several controllers, of which one writes.

use lab::{Controller, Site, cnf::Options, until};

use crate::running_with;

const ELECT: [&str; 2] = ["--leader-elect", "--leader-election-namespace=default"];

fn standby(site: &Site) -> Controller {
    let standby = site.controller(&ELECT);
    until("its caches are warm", || standby.probe("/readyz") == Some(200));
    standby.exports("sdewan_leader 0");
    standby
}

#[test]
fn a_stopped_leader_gives_up_the_lease() {
    let (site, cnf, mut leader) = running_with(Options::default(), &ELECT, [1]);
    let standby = standby(&site);
    standby.process.signal("STOP");
    leader.process.signal("TERM");
    assert!(leader.process.ends().success());
    let lease = site.get("/apis/coordination.k8s.io/v1/namespaces/default/leases/sdewan-sync").unwrap();
    assert!(lease["spec"]["holderIdentity"].is_null());
    standby.process.signal("CONT");
    site.pod("web-2", 2);
    cnf.steers([1, 2]);
    cnf.never_dropped([1]);
}

#[test]
fn a_frozen_leader_is_replaced_and_writes_nothing_when_it_wakes() {
    let (site, cnf, leader) = running_with(Options::default(), &ELECT, [1]);
    let standby = standby(&site);
    leader.process.signal("STOP");
    site.pod("web-2", 2);
    site.delete_pod("web-1");
    cnf.steers([2]);
    let log = standby.log();
    assert!(log.find("leading") < log.find("steer:") && log.contains("leading"));

    let before = leader.log().len();
    leader.process.signal("CONT");
    site.pod("web-3", 3);
    cnf.steers([2, 3]);
    leader.logs("lost the lease");
    cnf.rests();
    assert!(!leader.log()[before..].contains("addresses="));
    assert_eq!(cnf.take_overlaps(), 0);
}

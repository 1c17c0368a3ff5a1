//! Several controllers, of which one writes.

use std::time::{Duration, Instant};

use lab::{Controller, Site, cnf::Options, until};
use serde_json::Value;

use crate::running_with;

const ELECT: [&str; 2] = ["--leader-elect", "--leader-election-namespace=default"];

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases/sdewan-sync";

fn lease(site: &Site) -> Value {
    site.get(LEASE).unwrap()
}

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
    assert!(lease(&site)["spec"]["holderIdentity"].is_null());
    standby.process.signal("CONT");
    site.pod("web-2", 2);
    cnf.steers([1, 2]);
    cnf.never_dropped([1]);
}

#[test]
fn a_frozen_leader_is_replaced_and_writes_nothing_when_it_wakes() {
    let (site, cnf, leader) = running_with(Options::default(), &ELECT, [1]);
    let standby = standby(&site);
    let first = lease(&site)["spec"]["holderIdentity"].take();
    cnf.take_requests();
    leader.process.signal("STOP");
    let frozen = Instant::now();
    site.pod("web-2", 2);
    site.delete_pod("web-1");
    cnf.steers([2]);
    assert_ne!(lease(&site)["spec"]["holderIdentity"], first);
    // The old leader's writes could have lasted until 14 s after its last renewal, which was at most 2 s old.
    let writes: Vec<_> = cnf.take_requests().into_iter().filter(|request| request.is_write()).collect();
    assert!(writes[0].at - frozen > Duration::from_secs(12), "{writes:?}");

    // With the new leader held still, any write would be the old one's, which has a new pod and a deleted one to act on.
    site.reports("web", "InSync");
    standby.process.signal("STOP");
    cnf.take_requests();
    site.pod("web-3", 3);
    leader.process.signal("CONT");
    leader.exports("sdewan_leader 0");
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(cnf.writes(), 0);
    standby.process.signal("CONT");
    cnf.steers([2, 3]);
    assert_eq!(cnf.take_overlaps(), 0);
}

//! The simulated CNF with uplinks of its own, for attached pods. Its pod must be privileged.
//!
//! `net1` leads to the far end `wan`, and `net2`, by which `main` routes the far ranges, to the far end `main`.

use std::{fs, net::Ipv4Addr, path::Path, process::Command};

use lab::{
    cnf::{Cnf, Router, WAN_TABLE},
    node::far_end::{self, MAIN, RANGES, WAN, ip},
};

use crate::cnf;

fn wanted(router: &Router) -> Vec<(&'static str, String)> {
    let routes = router.routes.of(WAN_TABLE).iter().map(|route| {
        let uplink = [WAN, MAIN].into_iter().find(|it| it.device == route.device);
        let gateway = uplink.map_or(String::new(), |it| format!(" via {}", it.gateway()));
        ("route", format!("{}{gateway} dev {} table {WAN_TABLE}", route.destination, route.device))
    });
    cnf::rules(router).chain(routes).collect()
}

pub fn run(secret: &Path, log: &Path) {
    // As netifd does when it starts, which takes the agent's rules too.
    ip("rule flush");
    ip("rule add priority 32766 lookup main");
    // This fails while the table has never been used.
    let _ = Command::new("ip").args(["route", "flush", "table", &WAN_TABLE.to_string()]).status();
    fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
    for uplink in [WAN, MAIN] {
        far_end::start(uplink, log);
    }
    for range in RANGES {
        ip(&format!("route add {range} via {}", MAIN.gateway()));
    }
    let cnf = Cnf::listen((Ipv4Addr::UNSPECIFIED, 443).into(), cnf::options(secret));
    cnf.between_writes(|router| {
        router.routes.clear(WAN_TABLE);
        router.on_change = Some(Box::new(cnf::mirror(wanted)));
    });
    crate::fault::serve(&cnf);
}

//! The simulated CNF, with its rules and routes put into the pod's own kernel before each reply.

use std::{collections::BTreeSet, fs, net::Ipv4Addr, path::Path, process::Command, time::Duration};

use lab::{
    cnf::{Cnf, Costs, MAIN_TABLE, Options, Route, Router},
    node::traffic::{FAR, FAR_ENDS, SECOND_UPLINK, now},
    pki::Certificate,
    tools,
};

/// The arguments of `ip rule`.
pub fn rules(router: &Router) -> impl Iterator<Item = (&'static str, String)> {
    router.kernel.all().into_iter().map(|rule| {
        let to = rule.destination.map_or("all".into(), |range| range.to_string());
        ("rule", format!("priority {} from {} to {to} lookup {}", rule.priority, rule.source, rule.table))
    })
}

/// The arguments of `ip rule` and `ip route`. `lo` is a real dead end, and `net2` leads to the second uplink's far
/// end. Any other device leads to the far end of the route's table.
fn wanted(router: &Router) -> Vec<(&'static str, String)> {
    let routes = FAR_ENDS.into_iter().flat_map(|(table, far_end)| {
        router.routes.of(table).iter().map(move |route| {
            // With no device named, the kernel looks for the gateway in the same table, and may find a dead end.
            let way = match route.device.as_str() {
                "lo" => "dev lo".into(),
                "net2" => {
                    format!("via {} dev eth0", FAR_ENDS.iter().find(|(table, _)| *table == SECOND_UPLINK).unwrap().1)
                }
                _ => format!("via {far_end} dev eth0"),
            };
            ("route", format!("{} {way} table {table}", route.destination))
        })
    });
    rules(router).chain(routes).collect()
}

fn ip(verb: &str, (kind, words): &(&str, String)) {
    tools::run(Command::new("/bin/ip").args([kind, verb]).args(words.split(' ')));
    println!("{} {kind} {verb} {words}", now().as_micros());
}

pub fn options(secret: &Path) -> Options {
    let read = |name| fs::read_to_string(secret.join(name)).unwrap();
    Options {
        certificate: Some(Certificate { ca: read("ca.crt"), leaf: read("tls.crt"), key: read("tls.key") }),
        password: read("password"),
        // Each rule costs an `ip` process, as on the real one.
        costs: Costs { request: Duration::from_millis(20), ..Costs::default() },
        ..Options::default()
    }
}

/// Keeps the kernel equal to what `wanted` makes of the simulator's state.
pub fn mirror(wanted: fn(&Router) -> Vec<(&'static str, String)>) -> impl FnMut(&Router) {
    let mut present = BTreeSet::new();
    move |router| {
        let wanted = wanted(router);
        present.extract_if(.., |entry| !wanted.contains(entry)).for_each(|entry| ip("delete", &entry));
        wanted.into_iter().filter(|entry| present.insert(entry.clone())).for_each(|entry| ip("add", &entry));
    }
}

pub fn run(secret: &Path) {
    // A restarted container finds the last one's rules and routes. The real one's start-up clears them too.
    tools::run(Command::new("/bin/ip").args(["rule", "flush"]));
    ip("add", &("rule", "priority 32766 lookup main".into()));
    for (table, far_end) in FAR_ENDS {
        // This fails while the table has never been used.
        let routes =
            if table == MAIN_TABLE { format!("via {far_end} table {table}") } else { format!("table {table}") };
        let _ = Command::new("/bin/ip").args(format!("route flush {routes}").split(' ')).status();
    }
    let cnf = Cnf::listen((Ipv4Addr::UNSPECIFIED, 443).into(), options(secret));
    cnf.between_writes(|router| {
        router.routes.add(SECOND_UPLINK, Route::default_by("net2"));
        router.routes.add(MAIN_TABLE, Route::to(FAR.parse().unwrap(), "eth0"));
        router.on_change = Some(Box::new(mirror(wanted)));
    });
    crate::fault::serve(&cnf);
}

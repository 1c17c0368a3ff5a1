//! The built binary against a real kube-apiserver and etcd, with a simulated CNF and kubelet. Each test has them to itself while it runs.

#![cfg(test)]

mod api_server;
mod attached;
mod changes;
mod check;
mod crashes;
mod crd;
mod declared_routes;
mod destinations;
mod discovery;
mod drift;
mod election;
mod explain;
mod fleet;
mod gates;
mod generations;
mod injection;
mod install;
mod kubeconfig;
mod load;
mod membership;
mod monitoring;
mod networks;
mod operating;
mod outages;
mod routes;
mod rules;
mod selected;
mod status;
mod takeover;
mod tenancy;
mod tls;
mod upgrades;

use lab::{Cluster, Controller, Replica, Site, cnf::Options};

const BINARY: &str = env!("CARGO_BIN_EXE_sdewan-sync");
/// With this, nothing that happens can be the work of a periodic check.
const NO_CHECKS: &str = "--check-interval=1h";

fn site() -> Site {
    Site::new(Cluster::shared(), BINARY)
}

/// The application `web`, in sync with the pods `web-N` at these addresses.
fn running_with(
    options: Options,
    flags: &[&str],
    numbers: impl IntoIterator<Item = u32> + Clone,
) -> (Site, Replica, Controller) {
    let site = site();
    let cnf = site.cnf_with("cnf1", options);
    numbers.clone().into_iter().for_each(|n| site.pod(&format!("web-{n}"), n));
    site.app("web");
    let controller = site.controller(flags);
    site.reports("web", "InSync");
    assert_eq!(cnf.steered(), numbers.into_iter().map(lab::ip).collect(), "In Sync was not true");
    (site, cnf, controller)
}

fn running(numbers: impl IntoIterator<Item = u32> + Clone) -> (Site, Replica, Controller) {
    running_with(Options::default(), &[], numbers)
}

//! Each scheme by example, against a kernel that only remembers. `tests/node/agent` sends real packets.

use ipnet::Ipv4Net;

use super::{pod::PodEnd, state::MainRoute, *};
use crate::api::node::{AGENT_RULE_PRIORITIES, AttachedPod, Link, LinkTraffic, PortRange, Protocol, ServingReplica};

const POD: Ipv4Addr = Ipv4Addr::new(10, 244, 0, 5);
const A: Ipv4Addr = Ipv4Addr::new(10, 244, 1, 1);
const B: Ipv4Addr = Ipv4Addr::new(10, 244, 1, 2);

fn range(text: &str) -> Ipv4Net {
    text.parse().unwrap()
}

/// A namespace as a network plugin leaves it.
fn fresh() -> Observed {
    let eth0 = Device { index: 2, name: "eth0".into(), mtu: 1500, addresses: vec![POD], ..Device::default() };
    let default = MainRoute { to: Ipv4Net::default(), device: 2, mtu: None };
    Observed { devices: vec![eth0], main_routes: vec![default], ..Observed::default() }
}

fn link(cnf: &str, destination: &str, ports: &[(u16, u16)], replicas: &[Ipv4Addr]) -> Link {
    let ports = ports.iter().map(|&(port, end_port)| PortRange { protocol: Protocol::Tcp, port, end_port }).collect();
    let traffic = vec![LinkTraffic { destinations: vec![range(destination)], ports }];
    Link { cnf: cnf.into(), traffic, replicas: replicas.into() }
}

fn to_branch(replicas: &[Ipv4Addr]) -> Link {
    link("cnf1", "10.20.0.0/16", &[], replicas)
}

/// Each link uses its first replica.
fn pod_end(links: &[Link], observed: &Observed) -> Wanted {
    let chosen: Vec<_> = links.iter().map(|link| link.replicas.first().copied()).collect();
    let [uid, namespace, name, revision] = ["uid", "shop", "web", "1"].map(String::from);
    let pod = AttachedPod { uid, namespace, name, address: POD, revision, links: links.into() };
    let end = PodEnd { pod: &pod, port: 4790, excluded: &[range("10.244.0.0/16")], chosen: &chosen };
    end.wanted(&observed.devices[0], observed)
}

fn replica_end(pods: &[Ipv4Addr], observed: &Observed) -> Wanted {
    let [uid, namespace, name] = ["uid", "default", "cnf1"].map(String::from);
    let replica = ServingReplica { uid, namespace, name, address: POD, devices: vec![], pods: pods.into() };
    replica::wanted(&replica, 4790, &observed.devices[0], observed)
}

fn make(observed: &mut Observed, change: &Change) {
    fn named<'a>(observed: &'a mut Observed, name: &str) -> &'a mut Device {
        observed.devices.iter_mut().find(|device| device.name == name).unwrap()
    }
    match change.clone() {
        Change::CreateDevice { port } => {
            observed.devices.push(Device { name: LINK_DEVICE.into(), port: Some(port), ..Device::default() });
        }
        Change::ConfigureDevice(settings) => {
            let device = named(observed, LINK_DEVICE);
            device.addresses = vec![settings.address];
            device.accepts_local = settings.accepts_local;
            device.rp_filter = LOOSE;
        }
        Change::SetAlias(alias) => named(observed, LINK_DEVICE).alias = alias,
        Change::BringUp { mtu } => {
            assert!(observed.filter.is_some(), "the device listens with no filter");
            named(observed, LINK_DEVICE).is_up = true;
            named(observed, LINK_DEVICE).mtu = mtu;
        }
        Change::BringDown => {
            named(observed, LINK_DEVICE).is_up = false;
            observed.routes.retain(|route| route.target == Target::DeadEnd);
        }
        Change::DeleteDevice => {
            make(observed, &Change::BringDown);
            observed.devices.retain(|device| device.name != LINK_DEVICE);
        }
        Change::SetRpFilter { device, value } => named(observed, &device).rp_filter = value,
        Change::WriteFilter(rules) => {
            observed.filter.insert(rules.iter().map(FilterRule::digest).collect()).sort();
        }
        Change::EditPeers { added, removed } => {
            observed.peers.extend(added);
            observed.peers.retain(|peer| !removed.contains(peer));
        }
        Change::DeleteFilter => {
            assert!(!observed.device(LINK_DEVICE).is_some_and(|it| it.is_up), "the device listens with no filter");
            observed.filter = None;
            observed.peers.clear();
        }
        Change::PutRoute(route) => {
            observed.routes.retain(|other| !route.replaces(other));
            observed.routes.insert(route);
        }
        Change::DeleteRoute(route) => observed.routes.retain(|other| *other != route),
        Change::AddRule(rule) => assert!(observed.rules.insert(rule)),
        Change::DeleteRule(rule) => assert!(observed.rules.remove(&rule)),
    }
}

fn after(mut observed: Observed, changes: &[Change]) -> Observed {
    changes.iter().for_each(|change| make(&mut observed, change));
    observed
}

fn linked(links: &[Link], observed: Observed) -> Observed {
    let changes = changes(&pod_end(links, &observed), &observed);
    after(observed, &changes)
}

/// Where an unmarked TCP packet goes, or `None` if it goes as it would with no link.
fn way(observed: &Observed, to: &str, port: u16) -> Option<Target> {
    let to: Ipv4Addr = to.parse().unwrap();
    let has_port = |it: PortRange| it.protocol == Protocol::Tcp && (it.port..=it.end_port).contains(&port);
    let matches = |rule: &&Rule| {
        rule.mark.is_none() && rule.to.is_none_or(|range| range.contains(&to)) && rule.ports.is_none_or(has_port)
    };
    let rule = observed.rules.iter().filter(matches).min_by_key(|rule| rule.priority)?;
    let Action::Lookup(table) = rule.action else { return None };
    observed.routes.iter().filter(|route| route.table == table).map(|route| route.target).min()
}

fn by(peer: Ipv4Addr) -> Option<Target> {
    Some(Target::Peer { peer, source: POD })
}

#[test]
fn what_enters_a_link() {
    let refused = Some(Target::Refused { source: POD });
    let outside_the_cluster = Ipv4Addr::new(172, 16, 0, 1);
    for (links, to, port, expected) in [
        (vec![to_branch(&[A])], "10.20.0.1", 80, by(A)),
        (vec![to_branch(&[A])], "10.21.0.1", 80, None),
        (vec![to_branch(&[])], "10.20.0.1", 80, refused),
        (vec![link("cnf1", "10.20.0.0/16", &[(5432, 5439)], &[A])], "10.20.0.1", 5439, by(A)),
        (vec![link("cnf1", "10.20.0.0/16", &[(5432, 5439)], &[A])], "10.20.0.1", 5440, None),
        (vec![link("cnf1", "0.0.0.0/0", &[], &[A])], "203.0.113.1", 80, by(A)),
        (vec![link("cnf1", "0.0.0.0/0", &[], &[A])], "10.244.0.9", 80, None),
        (vec![link("cnf1", "0.0.0.0/0", &[], &[A])], "224.0.0.251", 80, None),
        (vec![link("cnf1", "0.0.0.0/0", &[], &[outside_the_cluster])], "172.16.0.1", 80, None),
        (vec![to_branch(&[A]), link("cnf2", "10.30.0.0/16", &[], &[B])], "10.30.0.1", 80, by(B)),
    ] {
        assert_eq!(way(&linked(&links, fresh()), to, port), expected, "{links:?} {to}:{port}");
    }
}

#[test]
fn a_move_is_one_change() {
    let observed = linked(&[to_branch(&[A, B])], fresh());
    assert_eq!(pod::replica_in_use(&to_branch(&[]), &observed), Some(A));
    let changes = changes(&pod_end(&[to_branch(&[B, A])], &observed), &observed);
    assert!(matches!(changes[..], [Change::PutRoute(route)] if Some(route.target) == by(B)), "{changes:?}");
}

#[test]
fn no_step_of_an_edit_leaks_and_an_agent_that_is_stopped_at_any_step_loses_nothing() {
    let all = [
        vec![to_branch(&[A])],
        vec![to_branch(&[B])],
        vec![to_branch(&[])],
        vec![link("cnf1", "0.0.0.0/0", &[], &[A, B])],
        vec![link("cnf1", "10.20.0.0/24", &[(80, 65535)], &[A])],
        vec![link("cnf0", "10.30.0.0/16", &[], &[B]), to_branch(&[A])],
        vec![link("cnf2", "10.20.0.0/16", &[], &[B])],
    ];
    let strict = Observed { shared_rp_filter: STRICT, ..fresh() };
    for (old, new) in all.iter().flat_map(|old| all.iter().map(move |new| (old, new))) {
        for port in [4790, 4791] {
            let start = linked(old, strict.clone());
            let wanted = Wanted { port, ..pod_end(new, &start) };
            let steps = changes(&wanted, &start);
            for made in 0..=steps.len() {
                let part_way = after(start.clone(), &steps[..made]);
                assert_ne!(way(&part_way, "10.20.0.1", 80), None, "{old:?} to {new:?} after {:?}", &steps[..made]);
                let end = after(part_way.clone(), &changes(&wanted, &part_way));
                assert_eq!(changes(&wanted, &end), []);
                assert!(is_guarded(&wanted, &end) && end.routes == wanted.routes && end.rules == wanted.rules);
            }
        }
    }
}

#[test]
fn a_pod_that_is_let_go_is_as_it_was_however_far_its_link_had_come() {
    for (shared, own) in [(0, 0), (1, 0), (0, 1), (2, 1)] {
        let mut before = Observed { shared_rp_filter: shared, ..fresh() };
        before.devices[0].rp_filter = own;
        let steps = changes(&pod_end(&[to_branch(&[A])], &before), &before);
        assert_ne!(after(before.clone(), &steps).devices[0].rp_filter.max(shared), STRICT);
        for made in 1..=steps.len() {
            let part_way = after(before.clone(), &steps[..made]);
            let releasing = release(&part_way);
            for undone in 0..releasing.len() {
                let left = after(part_way.clone(), &releasing[..undone]);
                assert!(left.has_link(), "a later agent would not find {left:?}");
                assert_eq!(after(left.clone(), &release(&left)), before);
            }
        }
    }
}

#[test]
fn a_kernel_that_cannot_make_the_device_drops_the_traffic() {
    let wanted = pod_end(&[to_branch(&[A])], &fresh());
    assert!(!is_guarded(&wanted, &fresh()));
    let possible: Vec<_> = changes(&wanted, &fresh()).into_iter().filter(Change::prevents_leaks).collect();
    let observed = after(fresh(), &possible);
    assert!(is_guarded(&wanted, &observed));
    assert_eq!(way(&observed, "10.20.0.1", 80), Some(Target::DeadEnd));
    assert_eq!(after(observed.clone(), &release(&observed)), fresh());
}

#[test]
fn the_mtu_is_that_of_the_narrowest_route_to_a_peer() {
    let mut observed = fresh();
    observed.main_routes.push(MainRoute { to: B.into(), device: 2, mtu: Some(1400) });
    for (peers, expected) in [(&[][..], 1464), (&[A], 1464), (&[A, B], 1364)] {
        assert_eq!(pod_end(&[to_branch(peers)], &observed).mtu, expected, "{peers:?}");
    }
}

#[test]
fn a_replica_gets_back_what_was_flushed_and_a_new_pod_costs_it_two_changes() {
    let wanted = replica_end(&[A], &fresh());
    assert!(wanted.rules.iter().map(|rule| rule.priority).all(|it| AGENT_RULE_PRIORITIES.contains(&it)));
    let whole = after(fresh(), &changes(&wanted, &fresh()));

    let flushed = Observed { rules: Default::default(), ..whole.clone() };
    assert_eq!(changes(&wanted, &flushed), Vec::from_iter(wanted.rules.iter().cloned().map(Change::AddRule)));

    let added = changes(&replica_end(&[A, B], &whole), &whole);
    assert!(matches!(added[..], [Change::EditPeers { .. }, Change::PutRoute(_)]), "{added:?}");
}

//! Each scheme by example: what a replica holds, what is wanted, and the steps that lead there.

use lab::{
    cnf::{Generation as Kind, Router},
    ip,
};
use serde_json::{Value, json};

use super::*;
use crate::{
    cnf::{simulated, wire},
    index::Policy,
    model::Lack,
    world::{World, key},
};

/// The replica's own address is that of this pod.
const OWN: u32 = 9;

/// A planner, a simulated CNF, and the application `web`.
struct Example {
    world: World,
    router: Router,
    planner: RulePlanner,
}

impl Example {
    /// These pods are steered as `spec` asks. strongSwan's rule is at `floor`.
    fn new(kind: Kind, floor: u32, spec: Value, pods: &[u32]) -> Self {
        let planner = RulePlanner::new(ip(OWN).into(), Vec::new(), 0);
        let mut example = Self { world: World::new(Policy::default()), router: Router::new(kind, floor), planner };
        example.world.app("web", spec);
        example.planner.set_replica_ready(true);
        example.add(pods).steps();
        example
    }

    fn plain(pods: &[u32]) -> Self {
        Self::new(Kind::Uci, 220, json!({}), pods)
    }

    fn with(spec: Value) -> Self {
        Self::new(Kind::Uci, 220, spec, &[1])
    }

    fn add(&mut self, pods: &[u32]) -> &mut Self {
        for &n in pods {
            self.world.pod(&format!("pod-{n}"), n, json!({}));
        }
        self
    }

    fn remove(&mut self, n: u32) -> &mut Self {
        self.world.remove_pod(&format!("pod-{n}"));
        self
    }

    fn edit(&mut self, spec: Value) -> &mut Self {
        self.world.app("web", spec);
        self
    }

    fn suffer(&mut self, fault: impl FnOnce(&mut Router)) -> &mut Self {
        fault(&mut self.router);
        self
    }

    fn restart(&mut self, prune: &[&str]) -> &mut Self {
        self.planner = RulePlanner::new(ip(OWN).into(), prune.iter().map(|it| it.parse().unwrap()).collect(), 0);
        self.planner.set_replica_ready(true);
        self.planner.learn_tables([Table(2)].into());
        self
    }

    fn plan(&self) -> Plan<'_> {
        self.planner.plan(&self.world.state().cnfs[&key("cnf1")])
    }

    fn read(&mut self) {
        let takeover = |list: &List| if list.name.as_str() == "web" { Takeover::Allowed } else { Takeover::None };
        self.planner.observe(simulated::read(&mut self.router), &self.world.state().cnfs[&key("cnf1")], takeover);
    }

    /// The next write, with all the addresses that need the same list. Nothing, if a reading must come first.
    fn next(&self) -> Option<Option<(Purpose, Write)>> {
        let mut plan = self.plan();
        let needs: Vec<_> = (0..=OWN).filter_map(|n| Some((ip(n), plan.next_step(ip(n), false)?))).collect();
        let &(address, need) = needs.first()?;
        if plan.evidence(address, need, false) == Evidence::NeedsReading {
            return Some(None);
        }
        let batch = needs.iter().filter(|(_, other)| *other == need).map(|&(address, _)| address).collect();
        Some(plan.write(need.1, batch, false).unwrap().map(|write| (need.0, write)))
    }

    /// Reads the replica, and takes every step. Each is `PURPOSE: WRITE [PODS]`, or `read`.
    fn steps(&mut self) -> Vec<String> {
        self.read();
        let mut steps = Vec::new();
        while let Some(next) = self.next() {
            assert!(steps.len() < 50, "it never ends: {steps:#?}");
            let Some((purpose, write)) = next else {
                self.read();
                steps.push("read".into());
                continue;
            };
            self.planner.begin(&write);
            for step in simulated::steps_of(&self.router, &write).0 {
                self.router.perform(step);
            }
            self.planner.confirm(&write);
            let pods = Vec::from_iter(write.addresses().iter().map(|address| address.octets()[3]));
            steps.push(format!("{purpose}: {write} {pods:?}").replace("sdewansync_list_", ""));
        }
        steps
    }

    fn kernel(&self) -> Vec<String> {
        self.router.kernel.all().iter().map(ToString::to_string).collect()
    }
}

fn branch(table: u32) -> Value {
    json!({"destinations": ["10.20.0.0/16"], "routingTable": table})
}

/// Stores the record of a single rule, and adds the rule that its fields spell out.
fn post(router: &mut Router, record: Value) {
    router.call("POST", wire::SINGLE_RULES, &record.to_string());
}

#[test]
fn the_first_plain_rule_is_a_pin_so_that_lists_land_ahead_of_it() {
    assert_eq!(Example::plain(&[]).add(&[1, 2, 3]).steps(), ["steer: add pin at 100 [1]", "steer: add list 1 [2, 3]"]);
}

#[test]
fn a_file_store_gets_pins_alone_and_a_lists_only_cnf_gets_its_one_list_again() {
    for (kind, steps) in [
        (Kind::File, &["steer: add pin at 100 [2]", "steer: add pin at 100 [3]"][..]),
        (Kind::Oldest, &["steer: delete list 1 [1]", "read", "steer: add list 1 [1, 2, 3]"]),
    ] {
        assert_eq!(Example::new(kind, 220, json!({}), &[1]).add(&[2, 3]).steps(), steps, "{kind:?}");
    }
}

#[test]
fn a_pod_leaves_a_shared_list_by_a_claim_and_the_last_one_takes_the_list_with_it() {
    let mut example = Example::plain(&[1, 2, 3]);
    assert_eq!(example.remove(2).steps(), ["evict: add pin at 99 [2]", "remove: delete pin at 99 [2]"]);
    assert_eq!(example.remove(3).steps(), ["remove: delete list 1 [2, 3]"]);
}

#[test]
fn at_priority_zero_one_list_claims_the_rules_of_all_the_pods_that_left() {
    let mut example = Example::new(Kind::Uci, 1, json!({}), &[1, 2, 3]);
    assert_eq!(example.remove(1).remove(2).steps(), ["evict: add list 2 [1, 2]", "remove: delete list 2 [1, 2]"]);
}

#[test]
fn a_record_that_has_lost_its_rule_is_made_again_and_a_rule_that_has_lost_its_record_is_claimed() {
    let lose_rule: fn(&mut Router) = |router| router.kernel.lose(ip(1));
    let range = "pin to 10.20.0.0/16 by table 2 at 152 [1]";
    for (spec, fault, steps) in [
        (json!({}), lose_rule, ["restore: delete pin at 100 [1]".into(), "steer: add pin at 100 [1]".into()]),
        (json!({}), Router::lose_records, ["adopt: add pin at 100 [1]".into(), "read".into()]),
        (branch(2), lose_rule, [format!("restore: delete {range}"), format!("steer: add {range}")]),
        (branch(2), Router::lose_records, [format!("adopt: add {range}"), "read".into()]),
    ] {
        assert_eq!(Example::with(spec).suffer(fault).restart(&[]).steps(), steps);
    }
}

#[test]
fn upstreams_list_goes_once_each_member_has_a_second_rule() {
    let mut example = Example::plain(&[]);
    example.router.add_list("web", [ip(1), ip(2)]);
    let steps = example.add(&[1]).steps();
    assert_eq!(steps[..3], ["take-over: add pin at 100 [1]", "read", "take-over: delete list web [1, 2]"]);
    // The list's DELETE took the lower of the two rules, so it is upstream's that is left, and that becomes ours.
    assert_eq!(steps[3..5], ["adopt: add pin at 219 [1]", "tidy: delete pin at 100 [1]"]);
    // It is behind the place of the agent's rules, where it would not be met if the pod were attached.
    assert_eq!(steps[5..], ["tidy: add pin at 100 [1]", "read", "tidy: delete pin at 219 [1]"]);
}

#[test]
fn a_rule_behind_mwan3_or_ahead_of_an_exception_is_moved_to_100() {
    let mut example = Example::plain(&[1, 2]);
    post(&mut example.router, json!({"name": "dns", "src": "10.244.0.0/16", "dst": "10.96.0.10", "prio": "99"}));
    let steps = ["tidy: add pin at 100 [2]", "tidy: add pin at 99 [2]", "read", "tidy: delete pin at 99 [2]"];
    assert_eq!(example.steps(), steps);
}

#[test]
fn ranges_are_added_narrowest_first_and_then_the_old_ones_go_from_the_last_to_the_first() {
    let mut example = Example::with(json!({"destinations": ["10.0.0.0/8", "192.168.0.0/16"]}));
    assert_eq!(
        example.edit(json!({"destinations": ["10.0.0.0/8"], "excludedDestinations": ["10.64.0.0/10"]})).steps(),
        [
            "steer: add pin to 10.0.0.0/10 by table 40 at 164 [1]",
            "steer: add pin to 10.128.0.0/9 by table 40 at 166 [1]",
            "read",
            "remove: delete pin to 10.0.0.0/8 by table 40 at 168 [1]",
            "remove: delete pin to 192.168.0.0/16 by table 40 at 152 [1]",
        ]
    );
}

#[test]
fn a_change_of_table_uses_the_second_slot_and_a_plain_rule_is_the_switch_between_the_schemes() {
    let old = "pin to 10.20.0.0/16 by table 40 at 152 [1]";
    for (from, to, added, removed) in [
        (branch(40), branch(2), "pin to 10.20.0.0/16 by table 2 at 153 [1]", old),
        (branch(40), json!({}), "pin at 100 [1]", old),
        (json!({}), branch(40), old, "pin at 100 [1]"),
    ] {
        let steps = [format!("steer: add {added}"), "read".into(), format!("remove: delete {removed}")];
        assert_eq!(Example::with(from).edit(to).steps(), steps);
    }
}

#[test]
fn a_stored_rule_to_main_goes_after_the_wider_rule_that_it_shields() {
    let mut example = Example::with(json!({"destinations": ["10.0.0.0/8"]}));
    let name = "sdewansync_pin_10_244_0_1_to_10_0_0_0_9_in_main_at_166";
    post(&mut example.router, json!({"name": name, "src": ip(1), "dst": "10.0.0.0/9", "prio": "166", "table": "main"}));
    assert_eq!(
        example.edit(json!({"destinations": ["10.0.0.0/8"], "excludedDestinations": ["10.0.0.0/9"]})).steps(),
        [
            "steer: add pin to 10.128.0.0/9 by table 40 at 166 [1]",
            "read",
            "remove: delete pin to 10.0.0.0/8 by table 40 at 168 [1]",
            "remove: delete pin to 10.0.0.0/9 by table main at 166 [1]",
        ]
    );
}

#[test]
fn a_stored_guess_is_cleared_without_a_gap_even_if_it_holds_the_only_rule() {
    let mut example = Example::new(Kind::Uci, 220, branch(40), &[]);
    let name = "sdewansync_guess_10_244_0_1_to_10_20_0_0_16_in_40_at_152";
    post(&mut example.router, json!({"name": name, "src": ip(1), "dst": "10.20.0.0/16", "prio": "152", "table": "40"}));
    assert_eq!(
        example.add(&[1]).steps(),
        [
            "steer: add pin to 10.20.0.0/16 by table 40 at 153 [1]",
            "read",
            "remove: delete pin to 10.20.0.0/16 by table 40 at 152 [1]",
            "read",
        ]
    );
    assert_eq!((example.kernel().len(), example.router.record_count()), (1, 1));
}

#[test]
fn a_rule_of_unknown_table_gets_one_claim_and_is_then_reported_and_left_unless_it_is_pruned() {
    let mut example = Example::with(branch(2));
    assert_eq!(
        example.suffer(Router::lose_records).edit(branch(40)).restart(&[]).steps(),
        [
            "adopt: add pin to 10.20.0.0/16 by table 40 at 152 [1]",
            "read",
            "steer: add pin to 10.20.0.0/16 by table 40 at 153 [1]",
            "read",
            "remove: delete pin to 10.20.0.0/16 by table 40 at 152 [1]",
            "read",
        ]
    );
    assert!(matches!(example.plan().obstacle(ip(1)), Some(Obstacle::DoubtfulRule(Rule { priority: 152, .. }))));
    assert_eq!(example.plan().lack(ip(1)), Some(Lack::OtherRules));

    example.restart(&["10.244.0.0/16"]).steps();
    assert_eq!(example.kernel(), ["153: from 10.244.0.1 to 10.20.0.0/16 lookup 40"]);
    assert_eq!((example.plan().obstacle(ip(1)), example.plan().lack(ip(1))), (None, None));
}

#[test]
fn a_torn_name_is_neither_used_nor_deleted_even_if_a_whole_record_shares_it() {
    let name = "sdewansync_pin_10_244_0_1_at_100";
    for is_shared in [false, true] {
        let mut example = Example::plain(&[]);
        example.router.single_rules.push(json!({"name": name}));
        if is_shared {
            post(&mut example.router, json!({"name": name, "src": ip(1), "prio": "100", "table": "40"}));
        } else {
            example.add(&[1]).steps();
            assert_eq!(example.router.single_rules[1]["name"], format!("{name}_try_2"));
        }
        example.remove(1).restart(&[]).steps();
        assert_eq!((example.kernel(), example.router.record_count()), (vec![], 1 + usize::from(is_shared)));
    }
}

#[test]
fn beside_a_refused_application_rules_are_only_added_and_only_where_they_override_none() {
    let mut example = Example::with(branch(2));
    example.world = World::new(Policy::default());
    example.world.app("other", json!({"destinations": ["10.20.1.0/24", "192.168.0.0/16"]}));
    let steps = example.edit(branch(7)).add(&[1]).restart(&[]).steps();
    assert_eq!(steps, ["steer: add pin to 192.168.0.0/16 by table 40 at 152 [1]"]);
    assert_eq!(example.plan().obstacle(ip(1)), Some(Obstacle::KeptRules));
}

#[test]
fn the_replicas_own_address_gets_no_rule_and_loses_one_that_it_was_given() {
    let mut example = Example::plain(&[1]);
    example.router.kernel.insert(ip(OWN).into(), None, 254, Some(219));
    let before = example.kernel();
    assert_eq!(example.add(&[OWN]).steps(), [""; 0]);
    example.router.add_list("sdewansync_list_7", [ip(OWN)]);
    example.steps();
    assert_eq!((example.kernel(), example.plan().lack(ip(OWN))), (before, None));
}

#[test]
fn a_deletion_in_flight_counts_as_done_for_a_pod_that_inherits_the_address() {
    for spec in [json!({}), branch(2)] {
        let mut example = Example::with(spec);
        example.remove(1).read();
        let (_, deletion) = example.next().flatten().unwrap();
        assert_eq!(example.add(&[1]).plan().lack(ip(1)), None);
        example.planner.begin(&deletion);
        assert_eq!(example.plan().lack(ip(1)), Some(Lack::OtherRules));
    }
}

//! From a spec as it was written to the checked values that the other stages use.

use std::{net::Ipv4Addr, slice, sync::Arc};

use ipnet::Ipv4Net;

use super::{
    LabelSelector, Spec,
    spec::{MOST_PORTS, MOST_RANGES, Port},
};
use crate::{
    model::{self, Attach, PortRange, Problem, Reason, Requirement, Scope, Selector, Table, Traffic},
    text::{excerpt, joined, some_of},
};

pub(super) fn invalid(message: impl Into<String>) -> Problem {
    Problem::new(Reason::InvalidSpec, message)
}

fn given(field: &Option<String>) -> Option<String> {
    field.clone().filter(|text| !text.is_empty())
}

/// Stricter than `Ipv4Net`'s own parser, which reads `010` as ten where `ip` reads it as eight.
fn range(text: &str) -> Option<Ipv4Net> {
    let (address, length) = text.split_once('/').unwrap_or((text, "32"));
    let length = length.parse().ok().filter(|parsed: &u8| parsed.to_string() == length)?;
    Ipv4Net::new(address.parse::<Ipv4Addr>().ok()?, length).ok()
}

fn list(field: &Option<Vec<String>>) -> &[String] {
    field.as_deref().unwrap_or_default()
}

pub(super) fn ranges(texts: &[String]) -> Vec<Ipv4Net> {
    let mut ranges: Vec<_> = texts.iter().filter_map(|text| range(text)).map(|range| range.trunc()).collect();
    ranges.sort_unstable();
    ranges.dedup();
    ranges
}

/// Names every entry of the list that is no range.
pub(super) fn fault_of_ranges(field: &str, texts: &[String]) -> Option<String> {
    if texts.len() > MOST_RANGES {
        return Some(format!("spec.{field} has over {MOST_RANGES} ranges. Merge them into wider ones."));
    }
    let bad = texts.iter().filter(|text| range(text).is_none());
    let bad = joined(bad.map(|text| format!("\"{}\"", excerpt(text, 80))), ", ");
    (!bad.is_empty()).then(|| {
        format!(
            "spec.{field} takes IPv4 ranges or addresses, such as 10.20.0.0/16, and no IPv6 or host names. Correct {bad}."
        )
    })
}

/// Advice on the first range that names an address inside itself.
pub(super) fn host_bits(texts: &[String]) -> Option<String> {
    let written = texts.iter().filter_map(|text| range(text)).find(|range| range.trunc() != *range)?;
    Some(format!("The range {written} is read as {}; for one address, write {}.", written.trunc(), written.addr()))
}

impl LabelSelector {
    pub fn parse(&self) -> Result<Selector, String> {
        let labels = self.match_labels.iter().flatten();
        let labels = labels.map(|(key, value)| Requirement::new(key, "In", slice::from_ref(value)));
        let expressions = self.match_expressions.iter().flatten();
        let expressions =
            expressions.map(|it| Requirement::new(&it.key, &it.operator, it.values.as_deref().unwrap_or_default()));
        labels.chain(expressions).collect()
    }
}

impl Port {
    fn parse(&self) -> Result<PortRange, &'static str> {
        let protocol = self.protocol.as_deref().unwrap_or("TCP").parse();
        let protocol = protocol.map_err(|_| "spec.ports takes the protocols TCP, UDP and SCTP.")?;
        let number = |number: i64| u16::try_from(number).ok().filter(|number| PortRange::ALL.contains(number));
        let numbers = match (self.port, self.end_port) {
            (None, None) => Some(PortRange::ALL),
            (None, Some(_)) => None,
            (Some(first), last) => number(first).zip(number(last.unwrap_or(first))).map(|(first, last)| first..=last),
        };
        let numbers = numbers.filter(|numbers| !numbers.is_empty());
        let numbers = numbers.ok_or("spec.ports takes a port from 1 to 65535, and an endPort that is not below it.")?;
        Ok(PortRange { protocol, port: *numbers.start(), end_port: *numbers.end() })
    }
}

impl Spec {
    pub fn parse(&self) -> model::Spec {
        model::Spec {
            purpose: self.cnf_purpose.clone(),
            scope: self.scope(),
            traffic: self.traffic().map(Arc::new),
            advice: self.advice(),
        }
    }

    fn scope(&self) -> Result<Scope, Problem> {
        let selector = |field: &str, selector: &Option<LabelSelector>| {
            let parsed = selector.as_ref().map(LabelSelector::parse).transpose();
            parsed.map_err(|fault| invalid(format!("spec.{field} is not valid: {fault}.")))
        };
        let missing = || invalid("spec.podSelector is missing, so no pod is selected. Add one; {} selects every pod.");
        let scope = Scope {
            pods: selector("podSelector", &self.pod_selector)?.ok_or_else(missing)?,
            namespace: given(&self.app_namespace),
            namespaces: selector("namespaceSelector", &self.namespace_selector)?,
            nodes: selector("nodeSelector", &self.node_selector)?,
            network: given(&self.network),
        };
        match &scope.namespace {
            Some(_) if scope.namespaces.is_some() => {
                Err(invalid("Set spec.appNamespace or spec.namespaceSelector, not both."))
            }
            Some(name) if !name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-') => {
                Err(invalid(format!("spec.appNamespace \"{}\" is no namespace name.", excerpt(name, 63))))
            }
            _ => Ok(scope),
        }
    }

    fn traffic(&self) -> Result<Traffic, Problem> {
        let mut faults = Vec::from_iter(fault_of_ranges("destinations", list(&self.destinations)));
        faults.extend(fault_of_ranges("excludedDestinations", list(&self.excluded_destinations)));
        let mut traffic = Traffic { excluded: ranges(list(&self.excluded_destinations)), ..Traffic::default() };
        if self.destinations.is_some() {
            traffic.destinations = ranges(list(&self.destinations));
            traffic.lists_destinations = true;
        }
        if let Some(number) = self.routing_table {
            match u32::try_from(number).map(Table) {
                Ok(table) if table.is_for_uplinks() => traffic.table = table,
                _ => faults.push(format!("spec.routingTable is {number}, which is no table for an uplink.")),
            }
        }
        match self.attach() {
            Ok(attach) => traffic.attach = attach,
            Err(fault) => faults.push(fault),
        }
        if !faults.is_empty() {
            return Err(invalid(faults.join(" ")));
        }
        if traffic.destinations.is_empty() {
            Err(invalid("spec.destinations is empty. List a range, or leave the field out to steer all traffic."))
        } else if traffic.ranges().is_empty() {
            Err(invalid("spec.excludedDestinations covers all of the destinations. Narrow it."))
        } else {
            Ok(traffic)
        }
    }

    fn attach(&self) -> Result<Option<Attach>, String> {
        let ports = self.ports.as_deref().unwrap_or_default();
        match self.attach {
            Some(true) if given(&self.network).is_some() => {
                Err("Set spec.attach or spec.network, not both: a link starts from the pod's primary address.".into())
            }
            Some(true) if ports.len() > MOST_PORTS => {
                Err(format!("spec.ports has over {MOST_PORTS} entries. Use endPort."))
            }
            Some(true) => Ok(Some(Attach { ports: ports.iter().map(Port::parse).collect::<Result<_, _>>()? })),
            _ if ports.is_empty() => Ok(None),
            _ => Err("spec.ports needs attach: true, since the CNF's rules cannot match a port.".into()),
        }
    }

    fn advice(&self) -> Option<String> {
        let sentences = [
            host_bits(list(&self.destinations)),
            host_bits(list(&self.excluded_destinations)),
            self.covered_destinations(),
            self.idle_ports(),
        ];
        Some(joined(sentences.into_iter().flatten(), " ")).filter(|advice| !advice.is_empty())
    }

    fn covered_destinations(&self) -> Option<String> {
        self.traffic().ok()?;
        let excluded = Ipv4Net::aggregate(&ranges(list(&self.excluded_destinations)));
        let mut covered = ranges(list(&self.destinations));
        covered.retain(|range| excluded.iter().any(|exclusion| exclusion.contains(range)));
        (!covered.is_empty()).then(|| {
            format!("Listing {} has no effect, since spec.excludedDestinations covers that.", some_of(&covered))
        })
    }

    fn idle_ports(&self) -> Option<String> {
        let fields = match (given(&self.service_port), given(&self.cnf_port)) {
            (Some(_), Some(_)) => "spec.servicePort and spec.cnfPort have",
            (Some(_), None) => "spec.servicePort has",
            (None, Some(_)) => "spec.cnfPort has",
            (None, None) => return None,
        };
        Some(format!("{fields} no effect. To steer only some ports, use spec.attach and spec.ports."))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn traffic(spec: Value) -> Result<String, String> {
        let parsed = serde_json::from_value::<Spec>(spec).unwrap().parse();
        parsed.traffic.map(|traffic| traffic.to_string()).map_err(|problem| problem.message)
    }

    #[test]
    fn ranges_are_normalised() {
        let spec = json!({"destinations": ["10.9.1.7/16", "192.0.2.1", "10.9.0.0/16"], "excludedDestinations": []});
        assert_eq!(traffic(spec.clone()).unwrap(), "10.9.0.0/16, 192.0.2.1/32 by table 40");
        assert!(serde_json::from_value::<Spec>(spec).unwrap().parse().advice.unwrap().contains("read as 10.9.0.0/16"));
        assert_eq!(traffic(json!({"routingTable": 2})).unwrap(), "everywhere by table 2");
        let ports = json!([{"port": 80}, {"protocol": "UDP"}, {"protocol": "SCTP", "port": 5432, "endPort": 5439}]);
        let attached = traffic(json!({"attach": true, "ports": ports})).unwrap();
        assert_eq!(attached, "everywhere by table 40, attached for TCP 80, UDP, SCTP 5432-5439");
    }

    #[test]
    fn what_has_no_effect_gets_advice() {
        let (two, halves) = (["10.20.0.0/16", "192.0.2.0/24"], ["10.20.0.0/17", "10.20.128.0/17"]);
        for (spec, advice) in [
            (json!({"servicePort": "80"}), "spec.servicePort has no effect"),
            (json!({"servicePort": "80", "cnfPort": "81"}), "spec.cnfPort have no effect"),
            (json!({"destinations": two, "excludedDestinations": ["10.0.0.0/8"]}), "10.20.0.0/16 has no effect"),
            (json!({"destinations": two, "excludedDestinations": halves}), "10.20.0.0/16 has no effect"),
            (json!({"destinations": two, "excludedDestinations": [halves[0]], "cnfPort": ""}), "none"),
        ] {
            let given = serde_json::from_value::<Spec>(spec).unwrap().parse().advice.unwrap_or("none".into());
            assert!(given.contains(advice), "{given}");
        }
    }

    #[test]
    fn a_faulty_or_empty_list_is_never_read_as_everywhere() {
        let faulty = ["10.0.0.0/8 lookup main", "10.0.0.0/33", "10.0.0.0/+8", "010.0.0.1", "fd00::/8", "a.example", ""];
        let lists = faulty.map(|text| json!([text])).into_iter();
        for list in lists.chain([json!([]), Value::Null, Value::from_iter(["10.0.0.1"; MOST_RANGES + 1])]) {
            assert!(traffic(json!({"destinations": list})).unwrap_err().contains("spec.destinations"), "{list}");
        }
        for (spec, field) in [
            (json!({"excludedDestinations": ["0.0.0.0/0"]}), "excludedDestinations"),
            (json!({"excludedDestinations": ["10/8"]}), "excludedDestinations"),
            (json!({"routingTable": 254}), "routingTable"),
            (json!({"routingTable": -1}), "routingTable"),
            (json!({"attach": true, "network": "lan"}), "spec.attach"),
            (json!({"attach": false, "ports": [{"port": 80}]}), "spec.ports needs"),
            (json!({"attach": true, "ports": [{"port": 0}]}), "spec.ports"),
            (json!({"attach": true, "ports": [{"endPort": 80}]}), "spec.ports"),
            (json!({"attach": true, "ports": [{"port": 81, "endPort": 80}]}), "spec.ports"),
            (json!({"attach": true, "ports": [{"protocol": "ICMP"}]}), "spec.ports"),
            (json!({"attach": true, "ports": vec![json!({"port": 80}); MOST_PORTS + 1]}), "spec.ports"),
        ] {
            assert!(traffic(spec).unwrap_err().contains(field), "{field}");
        }
    }
}

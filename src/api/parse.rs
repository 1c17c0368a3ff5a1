//! From a spec as it was written to the checked values that the other stages use.

use std::{net::Ipv4Addr, slice, sync::Arc};

use ipnet::Ipv4Net;

use super::{LabelSelector, Spec, spec::MOST_RANGES};
use crate::{
    model::{self, Problem, Reason, Requirement, Scope, Selector, Table, Traffic},
    text::excerpt,
};

fn invalid(message: impl Into<String>) -> Problem {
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

fn ranges(field: &str, texts: &[String]) -> Result<Vec<Ipv4Net>, Problem> {
    if texts.len() > MOST_RANGES {
        return Err(invalid(format!("spec.{field} has over {MOST_RANGES} ranges. Merge them into wider ones.")));
    }
    let parse = |text: &String| {
        let fault = || format!("spec.{field}: \"{}\" is no IPv4 range, such as 10.20.0.0/16.", excerpt(text, 40));
        range(text).map(|range| range.trunc()).ok_or_else(|| invalid(fault()))
    };
    let mut ranges = texts.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    ranges.sort_unstable();
    ranges.dedup();
    Ok(ranges)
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

impl Spec {
    pub fn parse(&self) -> model::Spec {
        model::Spec {
            purpose: self.cnf_purpose.clone(),
            scope: self.scope(),
            traffic: self.traffic().map(Arc::new),
            advice: self.host_bits(),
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
        let mut traffic = Traffic::default();
        if let Some(texts) = &self.destinations {
            traffic.destinations = ranges("destinations", texts)?;
        }
        traffic.excluded = ranges("excludedDestinations", self.excluded_destinations.as_deref().unwrap_or_default())?;
        if let Some(number) = self.routing_table {
            let fault = || invalid(format!("spec.routingTable is {number}, which is no table for an uplink."));
            traffic.table = u32::try_from(number).map(Table).ok().filter(|it| it.is_for_uplinks()).ok_or_else(fault)?;
        }
        if traffic.destinations.is_empty() {
            Err(invalid("spec.destinations is empty. List a range, or leave the field out to steer all traffic."))
        } else if traffic.destinations.iter().all(|&range| traffic.precision(range).is_none()) {
            Err(invalid("spec.excludedDestinations covers all of the destinations. Narrow it."))
        } else {
            Ok(traffic)
        }
    }

    fn host_bits(&self) -> Option<String> {
        let texts = self.destinations.iter().chain(&self.excluded_destinations).flatten();
        let written = texts.filter_map(|text| range(text)).find(|range| range.trunc() != *range)?;
        Some(format!("The range {written} is read as {}; for one address, write {}.", written.trunc(), written.addr()))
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
        ] {
            assert!(traffic(spec).unwrap_err().contains(field), "{field}");
        }
    }
}

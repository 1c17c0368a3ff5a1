//! The size of the init container.
//!
//! A pod is charged the larger of its containers' sum and any one init container. So ours is small, or no autoscaler
//! could shrink the pod. It sets only what another container sets, which keeps the QoS class and satisfies quotas.

use serde::{Deserialize, Serialize};

/// `wait` starts about as fast in these as with no limit. `cargo xtask bench-node` measures that.
const CPU: &str = "50m";
const MEMORY: &str = "32Mi";

/// Devices and huge pages are left out: `wait` needs none, and no QoS class counts them.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Resources {
    #[serde(skip_serializing_if = "Quantities::is_empty")]
    requests: Quantities,
    #[serde(skip_serializing_if = "Quantities::is_empty")]
    limits: Quantities,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Quantities {
    #[serde(skip_serializing_if = "Option::is_none")]
    cpu: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ephemeral_storage: Option<String>,
}

impl Resources {
    /// The result lies between the LimitRanges' minimums and what another container has, so it is under every maximum.
    /// Its limit is no further above its request than that container's, so it also keeps every ratio.
    pub fn fitted(others: &[&Self], minimums: &Quantities) -> Self {
        let fit = |part: fn(&Self) -> &Quantities| {
            let largest = Quantities::largest(others.iter().map(|other| part(other)));
            Quantities {
                cpu: largest.cpu.map(|largest| between(CPU, minimums.cpu.as_deref(), &largest)),
                memory: largest.memory.map(|largest| between(MEMORY, minimums.memory.as_deref(), &largest)),
                ephemeral_storage: largest.ephemeral_storage,
            }
        };
        Self { requests: fit(|it| &it.requests), limits: fit(|it| &it.limits) }
    }
}

impl Quantities {
    pub fn largest<'a>(all: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let largest = |field: fn(&Self) -> &Option<String>| {
            let set = all.clone().filter_map(|quantities| field(quantities).as_deref());
            set.reduce(larger).map(String::from)
        };
        Self {
            cpu: largest(|it| &it.cpu),
            memory: largest(|it| &it.memory),
            ephemeral_storage: largest(|it| &it.ephemeral_storage),
        }
    }

    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

fn larger<'a>(one: &'a str, other: &'a str) -> &'a str {
    if amount(other) > amount(one) { other } else { one }
}

fn between(wanted: &str, least: Option<&str>, most: &str) -> String {
    let raised = least.map_or(wanted, |least| larger(wanted, least));
    if amount(raised) > amount(most) { most.into() } else { raised.into() }
}

/// The value of a Kubernetes quantity, near enough to compare two.
pub fn amount(quantity: &str) -> Option<f64> {
    let number = quantity.trim_end_matches(char::is_alphabetic);
    let suffix = &quantity[number.len()..];
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].into_iter().zip(-3..);
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..);
    let decimal = decimal.map(|(suffix, power)| (suffix, 1000f64.powi(power)));
    let binary = binary.map(|(suffix, power)| (suffix, 1024f64.powi(power)));
    let (_, factor) = decimal.chain(binary).find(|(known, _)| *known == suffix)?;
    Some(number.parse::<f64>().ok()? * factor)
}

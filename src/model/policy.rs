//! The controller's flags that decide which pods an application may steer.

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::{CnfNamespaces, Table};
use crate::text::object_name;

#[derive(Clone, Copy, Debug, Default, Deserialize, Hash, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum CrossNamespace {
    /// Every application may, as with upstream's manager
    Any,
    /// Only those in their CNF's namespace may
    #[default]
    CnfNamespace,
    /// None may
    None,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Tenancy")]
pub struct Policy {
    /// Which applications may select pods outside their own namespace
    #[arg(long, value_enum, value_name = "WHO", default_value_t)]
    pub cross_namespace: CrossNamespace,

    /// The namespaces in which a Deployment can be a CNF, or * for all. Whoever can create one there can steer any pod
    #[arg(long, value_name = "NAMESPACES", value_delimiter = ',', default_value = "default", value_parser = cnf_namespace)]
    pub cnf_namespaces: Vec<String>,

    /// The ranges in which an address on a secondary network counts. Without them spec.network steers nothing
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    pub secondary_cidrs: Vec<Ipv4Net>,

    /// The routing tables that spec.routingTable may name
    #[arg(long, value_name = "TABLES", value_delimiter = ',', default_value = "40", value_parser = uplink_table)]
    pub routing_tables: Vec<Table>,
}

impl Policy {
    /// A command that does not know the controller's flags has an empty list, and looks in every namespace.
    pub fn cnf_namespaces(&self) -> CnfNamespaces {
        let names = &self.cnf_namespaces;
        if names.is_empty() || names.iter().any(|name| name == CnfNamespaces::EVERY) {
            CnfNamespaces::Every
        } else {
            CnfNamespaces::Listed(names.clone())
        }
    }
}

fn cnf_namespace(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        CnfNamespaces::EVERY => Ok(CnfNamespaces::EVERY.into()),
        name => object_name(name),
    }
}

fn uplink_table(text: &str) -> Result<Table, &'static str> {
    let table = text.trim().parse().ok().filter(|table: &Table| table.is_for_uplinks());
    table.ok_or("expected a table's number above 0, other than the kernel's own 253 to 255")
}

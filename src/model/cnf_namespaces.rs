//! The namespaces in which a Deployment can be a CNF.

#[derive(Clone, Debug)]
pub enum CnfNamespaces {
    Every,
    Listed(Vec<String>),
}

impl CnfNamespaces {
    /// How a user asks for every namespace.
    pub const EVERY: &str = "*";

    pub fn contains(&self, namespace: &str) -> bool {
        matches!(self, Self::Every) || self.lists(namespace)
    }

    /// Whether the operator has named this very namespace.
    pub fn lists(&self, namespace: &str) -> bool {
        matches!(self, Self::Listed(names) if names.iter().any(|name| name == namespace))
    }

    /// Nothing, for every namespace.
    pub fn listed(&self) -> Option<Vec<&str>> {
        let Self::Listed(names) = self else { return None };
        Some(names.iter().map(String::as_str).collect())
    }
}

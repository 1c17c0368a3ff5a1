//! The name of a namespaced object, cheap to copy.

use std::{fmt, ops::Range};

use arcstr::ArcStr;

/// `namespace/name` behind one thin pointer, so that keys sort by namespace and take little room.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Key(ArcStr);

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    /// Of a namespace or a node.
    pub fn cluster_wide(name: &str) -> Self {
        Self::new("", name)
    }

    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, name)| name)
    }

    /// Every key in the namespace, or every key at all.
    pub fn range(namespace: Option<&str>) -> Range<Self> {
        let (prefix, last) = (namespace.map_or(String::new(), |namespace| format!("{namespace}/")), char::MAX);
        Self(prefix.as_str().into())..Self(format!("{prefix}{last}").into())
    }
}

impl AsRef<ArcStr> for Key {
    fn as_ref(&self) -> &ArcStr {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

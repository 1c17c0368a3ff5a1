//! Which applications' new pods the webhook holds back until they are steered.

use std::collections::BTreeMap;

use super::{Key, Scope};

/// The pods that each application selects, within what the controller's flags allow it.
pub type Scopes = BTreeMap<Key, Scope>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holding {
    /// The scopes that the API server has webhook entries for.
    pub scopes: Scopes,
    /// Why the entries cannot be read or written.
    pub fault: Option<String>,
}

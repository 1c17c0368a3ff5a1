//! Every word that a condition, a note or an Event gives as its reason.

#[derive(
    Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, strum::Display, strum::EnumIter, strum::EnumString,
)]
pub enum Reason {
    // Of an application.
    InSync,
    Syncing,
    Deleting,
    InvalidSpec,
    CrossNamespaceRefused,
    SecondaryNetworksOff,
    TableNotAllowed,
    FinalizerRefused,
    NotHeld,
    NoPurpose,
    NoCnf,
    AmbiguousCnf,
    NoReadyReplica,
    StaleRules,
    NoController,
    ControllerBlind,
    // Of the condition `Routed`.
    Routed,
    NoRoute,
    DestinationNotRouted,
    DeadEnd,
    RoutesUnknown,
    // Of the condition `Attached`.
    Attached,
    AgentOff,
    NoAgent,
    NoReplica,
    ProbesLost,
    CannotAttach,
    // Of a route.
    RouteConflict,
    DestinationTaken,
    RouteNotAdded,
    NoSuchDevice,
    RoutesUnsupported,
    TooManyRoutes,
    // Of Events alone.
    NoPods,
    RulesLost,
    RoutesRestored,
    // Of a failing replica.
    Unreachable,
    BadCertificate,
    LoginRefused,
    SecretUnavailable,
    BadReply,
    WritesHaveNoEffect,
    ListBlocked,
    RangesUnsupported,
    TooManyRules,
    RulesKept,
    // Notes on a replica.
    Overloaded,
    RuleAhead,
    Overridden,
    PartlyRouted,
    RestartNeeded,
    UnknownRules,
    ManyRules,
    ListsOnly,
    AnotherController,
    RecordNotAdopted,
    // Of a pod.
    HostNetwork,
    Finished,
    NoAddress,
    CnfPod,
    NotOnNetwork,
    BadAnnotation,
    OutsideSecondaryCidrs,
    NotSelected,
    Waiting,
    Steered,
    Released,
    CannotPullImage,
    // Of a CNF's pod.
    Starting,
    Filling,
    Filled,
    NothingToFill,
}

impl Reason {
    pub fn is(self, word: &str) -> bool {
        self.to_string() == word
    }
}

/// A fault, with its cause and what to do.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

impl Problem {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn every_reason_has_an_entry_in_the_manual() {
        let manual = include_str!("../../docs/troubleshooting.md");
        assert_eq!(
            Reason::iter().filter(|reason| !manual.contains(&format!("| `{reason}` |"))).collect::<Vec<_>>(),
            []
        );
    }
}
